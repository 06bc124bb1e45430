//! The first process of a member's pod. It starts Valkey, sees to it that a node without its data is a new
//! node, answers the kubelet, and hands on renewed certificates and passwords.

pub mod config;

use std::{convert::Infallible, fs, net::IpAddr, path::Path, time::Duration};

use clap::{Args, Subcommand};
use config::{DATA_FOLDER, PROBE_PORT, RUN_FOLDER, SECRET_FOLDER, SOCKET, Secrets};
use redis::cmd;
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    net::UnixStream,
    process::Child,
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::sleep,
};
use windvane::{Error, Result};
use windvane_stateful::{
    agent::{answer, serve_plain},
    program,
};

use crate::{
    client::Client,
    plan::{Link, Node, Shard},
};

#[derive(Subcommand)]
pub enum Command {
    /// Run a member
    Member(Options),
}

#[derive(Args)]
pub struct Options {
    shard: Shard,
    /// Its name in DNS
    host: String,
    #[arg(long, env = "POD_IP")]
    address: IpAddr,
    /// Whether it has a volume
    #[arg(long)]
    durable: bool,
    /// Each as name=value
    #[arg(last = true)]
    settings: Vec<String>,
}

/// A file that says that this node has been in step with a primary. If it has no keys, its shard had none.
const HAS_SYNCED: &str = "has-synced";

/// Why Valkey must start again.
struct CameBackEmpty;

pub async fn run(Command::Member(options): Command) -> Result<()> {
    let (shard, mut terminate) = (options.shard, signal(SignalKind::terminate())?);
    // Whom Valkey knows, which lags behind the Secret.
    let secrets = watch::Sender::new(Secrets::read()?);
    let known = secrets.subscribe();
    let probes = serve_plain(PROBE_PORT, move |_| {
        let secrets = known.borrow().clone();
        async move { answer(is_ready(shard, &secrets).await) }
    });
    tokio::pin!(probes);

    let mut has_data = options.durable && Path::new(DATA_FOLDER).join("appendonlydir").exists();
    loop {
        if !has_data {
            forget_identity(&options)?;
        }
        let mut valkey = start(&options, &secrets.borrow())?;
        tokio::select! {
            ending = valkey.wait() => return Err(Error::failed(format_args!("Valkey has ended with {}", ending?))),
            Err(error) = &mut probes => return Err(error),
            _ = terminate.recv() => return stop(valkey).await,
            Err(CameBackEmpty) = attend(shard, &secrets) => {
                eprintln!("This primary has no keys, and its replicas may. It starts again as a new node.");
                valkey.kill().await?;
                has_data = false;
            }
        }
    }
}

/// A cache's folder outlasts its container, with the copy that it last had from its primary.
fn forget_identity(options: &Options) -> Result<()> {
    let files = ["nodes.conf", HAS_SYNCED].into_iter().chain((!options.durable).then_some("dump.rdb"));
    let mut present = files.map(|file| Path::new(DATA_FOLDER).join(file)).filter(|file| file.exists());
    Ok(present.try_for_each(fs::remove_file)?)
}

fn start(options: &Options, secrets: &Secrets) -> Result<Child> {
    let file = format!("{RUN_FOLDER}/valkey.conf");
    fs::write(&file, config::render(options, secrets))?;
    program::spawn(tokio::process::Command::new("valkey-server").arg(file))
}

/// A primary first hands over to a replica. Valkey refuses to end while its log is not yet whole, so it is asked again.
async fn stop(mut valkey: Child) -> Result<()> {
    while let Some(pid) = valkey.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
        kill_process(pid, Signal::TERM)?;
        let _ = tokio::time::timeout(Duration::from_secs(12), valkey.wait()).await;
    }
    Ok(())
}

async fn attend(shard: Shard, secrets: &watch::Sender<Secrets>) -> Result<Infallible, CameBackEmpty> {
    let (mut known, mark) = (secrets.borrow().clone(), Path::new(DATA_FOLDER).join(HAS_SYNCED));
    loop {
        if let Ok((client, node)) = consult(shard, &known).await {
            let has_replicas = node.peers.values().any(|peer| peer.primary.as_ref() == Some(&node.id));
            let has_slots = node.is_primary() && !node.me.slots.is_empty();
            // A primary takes no writes in its first two seconds.
            if has_slots && has_replicas && node.keys == 0 && !node.is_open {
                return Err(CameBackEmpty);
            }
            let has_part = !node.peers.is_empty() && (has_slots || !node.is_primary() && mark.exists());
            if !has_part || client.open(shard).await.is_ok() {
                break;
            }
        }
        sleep(Duration::from_millis(50)).await;
    }
    loop {
        sleep(Duration::from_secs(1)).await;
        if !mark.exists() && consult(shard, &known).await.is_ok_and(|(_, node)| node.link == Link::Up) {
            let _ = fs::write(&mark, "");
        }
        let Some(latest) = Secrets::read().ok().filter(|latest| *latest != known) else { continue };
        match hand_on(&known, &latest).await {
            Ok(()) => known = latest,
            Err(error) => eprintln!("The changed Secret is not in use yet: {error}"),
        }
        secrets.send_replace(known.clone());
    }
}

async fn hand_on(known: &Secrets, latest: &Secrets) -> Result<()> {
    let client = connect(known).await?;
    // Setting one file reads them all again.
    let reload =
        ["SET", "tls-cert-file", &format!("{SECRET_FOLDER}/tls.crt"), "primaryauth", &latest.admin_password];
    client.tell(cmd("CONFIG").arg(&reload)).await?;

    // Among them are those of the shards that have given it slots.
    let mut users: Vec<String> = client.ask(cmd("ACL").arg("USERS")).await?;
    // Last, so that an attempt that fails can be repeated.
    users.sort_by_key(|user| user == config::ADMIN);
    for user in users {
        let password = if user == "default" { &latest.password } else { &latest.admin_password };
        client.tell(cmd("ACL").arg(&["SETUSER", &user, "resetpass", &format!(">{password}")])).await?;
    }
    Ok(())
}

async fn is_ready(shard: Shard, secrets: &Secrets) -> Result<()> {
    let (_, node) = consult(shard, secrets).await?;
    let serves = node.is_up && node.is_open && (node.is_primary() || node.link == Link::Up);
    if serves { Ok(()) } else { Err(Error::failed("it is not in step with its cluster")) }
}

async fn consult(shard: Shard, secrets: &Secrets) -> Result<(Client, Node)> {
    let client = connect(secrets).await?;
    client.statement(shard, |_| None).await.map(|statement| (client, statement.node))
}

async fn connect(secrets: &Secrets) -> Result<Client> {
    Client::over(UnixStream::connect(SOCKET).await?, &secrets.admin_password).await
}
