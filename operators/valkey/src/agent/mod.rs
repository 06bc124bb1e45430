//! The first process of a member's pod.
//!
//! It starts Valkey with the right identity, fences a primary that may have been replaced, starts elections, answers
//! the kubelet and the operator, and hands renewed certificates and passwords to Valkey. Its choices are in [`decide`].

pub mod api;
pub mod config;
pub mod decide;
mod siblings;
mod supervisor;
mod volume;

use std::{fs, net::IpAddr, process::ExitStatus, time::Duration};

use api::Shared;
use clap::{Args, Subcommand};
use config::{DATA_FOLDER, PROBE_PORT, RUN_FOLDER, Secrets};
use decide::{Start, decide_start};
use rustix::process::{Pid, Signal, kill_process};
use supervisor::{RestartAsNewNode, Supervisor};
use tokio::{
    process::Child,
    signal::unix::{self, SignalKind},
    time::timeout,
};
use volume::Volume;
use windvane::{Error, Result, tracing::info};
use windvane_stateful::{
    agent::{answer, serve_plain},
    program,
};

use crate::plan::Shard;

/// How often the agent looks at Valkey, and at the other members of its shard.
const ROUND: Duration = Duration::from_millis(500);
/// The pod is unready once Valkey has not answered for this long.
const READY_FOR: Duration = Duration::from_secs(3);
/// Valkey waits for up to ten seconds for its replicas before it exits.
const SHUTDOWN_RETRY: Duration = Duration::from_secs(12);

#[derive(Subcommand)]
pub enum Command {
    /// Run a member
    Member(Options),
}

/// A user can pin the agent of release 0.1.0, so the operator must pass no argument that it lacks.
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

pub async fn run(Command::Member(options): Command) -> Result<()> {
    tracing_subscriber::fmt().with_ansi(false).with_target(false).init();
    let shared = Shared::new();
    let probed = shared.clone();
    let probes = serve_plain(PROBE_PORT, move |_| std::future::ready(answer(readiness(&probed))));
    tokio::select! {
        Err(error) = probes => Err(error),
        Err(error) = api::serve(shared.clone()) => Err(error),
        result = run_valkey(&options, &shared) => result,
    }
}

async fn run_valkey(options: &Options, shared: &Shared) -> Result<()> {
    let mut terminate = unix::signal(SignalKind::terminate())?;
    let volume = Volume::new(DATA_FOLDER, options.durable);
    let contents =
        volume.inspect().map_err(|error| Error::from(error).context("cannot prepare the volume"))?;
    let mut start = decide_start(contents);
    info!(?start, ?contents, "decided how Valkey starts");
    loop {
        let stored = volume.prepare(start)?;
        let secrets = Secrets::read()?;
        let mut valkey = spawn(options, &secrets)?;
        let mut supervisor = Supervisor::new(options, shared, &volume, secrets, stored)?;
        let ending = tokio::select! {
            ending = wait(&mut valkey, &mut terminate) => Ok(ending?),
            restart = supervisor.run() => Err(restart),
        };
        match ending {
            Ok(status) => return supervisor.finish(status.success()).await,
            Err(RestartAsNewNode) => {
                valkey.kill().await?;
                supervisor.finish(false).await?;
                start = Start::NewNode;
            }
        }
    }
}

fn spawn(options: &Options, secrets: &Secrets) -> Result<Child> {
    let file = format!("{RUN_FOLDER}/valkey.conf");
    fs::write(&file, config::render(options, secrets))?;
    program::spawn(tokio::process::Command::new("valkey-server").arg(file))
}

/// Fails if Valkey ends by itself. When the pod is terminated, it stops Valkey and returns how that has ended.
///
/// Valkey refuses to stop while it writes its first append-only file, so it is asked again.
async fn wait(valkey: &mut Child, terminate: &mut unix::Signal) -> Result<ExitStatus> {
    tokio::select! {
        status = valkey.wait() => return Err(Error::failed(format_args!("Valkey has ended with {}", status?))),
        _ = terminate.recv() => {}
    }
    loop {
        if let Some(pid) = valkey.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            kill_process(pid, Signal::TERM)?;
        }
        if let Ok(status) = timeout(SHUTDOWN_RETRY, valkey.wait()).await {
            return Ok(status?);
        }
    }
}

fn readiness(shared: &Shared) -> Result<()> {
    if shared.status.lock().ready_at.is_some_and(|time| time.elapsed() < READY_FOR) {
        return Ok(());
    }
    Err(Error::failed("the member is fenced, or is not in sync with its cluster"))
}
