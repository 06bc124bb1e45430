//! The life of a lab, on a thread of its own.
//!
//! With nodes, this thread moves into new namespaces before anything else, and so all that it starts
//! is in the lab's closed network. One port, bound beforehand, leads in from loopback.

use std::{
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    pin::pin,
    sync::mpsc,
    time::Duration,
};

use futures::StreamExt;
use kube::{Client, Config, config::Kubeconfig};
use tokio::{net::TcpStream, runtime::Runtime, sync::mpsc::UnboundedReceiver};

use crate::{
    Error, LabOptions, Result, collector,
    control_plane::{ControlPlane, spawn_controllers},
    controls::{NO_NODES, Order},
    error::IoContext,
    group::{Group, with_free_ports},
    nodes::{self, Fleet, namespace, storage},
    pods,
};

const CRASH_CHECK: Duration = Duration::from_millis(500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// An order, and where to answer it.
pub(crate) type Errand = (Order, mpsc::Sender<Result<Vec<String>, String>>);

pub(crate) struct Started {
    pub kubeconfig: PathBuf,
    pub config: Config,
    pub namespaces: Option<PathBuf>,
}

pub(crate) fn keep(
    options: &LabOptions,
    started: &mpsc::Sender<Result<Started>>,
    inbox: UnboundedReceiver<Errand>,
) -> Result<()> {
    let (mut door, mut namespaces) = (None, None);
    if options.nodes.is_some() {
        door = Some(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).doing(|| "listen on 127.0.0.1".into())?);
        namespaces = Some(
            namespace::isolate()
                .doing(|| "make network and mount namespaces, which takes CAP_SYS_ADMIN".into())?,
        );
        nodes::network::make_hub()?;
    }
    // The worker keeps connections moving while this thread waits for a program.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.doing(|| "start the lab's runtime".into())?;
    let port =
        door.map(|door| open(&runtime, door)).transpose().doing(|| "forward the API server's port".into())?;

    let (group, plane, config, client) = with_free_ports(|[api, etcd, peer]| {
        let group = Group::new(&options.parent, "windvane-lab-")?;
        let mut plane = ControlPlane::spawn(&group, options, [port.unwrap_or(api), etcd, peer])?;
        let (config, client) = runtime.block_on(connect(&plane.kubeconfig))?;
        plane.wait_until(|| answers(&runtime, &client, "/readyz"))?;
        Ok((group, plane, config, client))
    })?;
    let mut controllers = spawn_controllers(&group, &options.programs)?;
    let mut fleet = options
        .nodes
        .as_ref()
        .map(|nodes| Fleet::start(&group, &options.programs, nodes, plane.port))
        .transpose()?;
    // Admission refuses pods until the controllers have made this account.
    controllers.wait_until(|| {
        Ok(answers(&runtime, &client, "/api/v1/namespaces/default/serviceaccounts/default"))
    })?;
    if let Some(fleet) = &mut fleet {
        runtime.block_on(storage::make_class(&client)).map_err(|error| Error::Connect(error.to_string()))?;
        fleet.wait_until(|name| runtime.block_on(nodes::is_schedulable(&client, name)))?;
    }
    let _ = started.send(Ok(Started { kubeconfig: plane.kubeconfig.clone(), config, namespaces }));

    let mut duties = Duties { runtime: &runtime, client: &client, group: &group, plane, fleet };
    runtime.block_on(async {
        tokio::select! {
            // Half a lab would pass for a whole one, so the rest goes too.
            ended = duties.serve(inbox) => ended.unwrap_or_else(|error| eprintln!("the lab has stopped: {error}")),
            () = collector::follow_new_kinds(&client, &group, &options.programs, controllers) => {}
            () = pods::mark_running(&client), if options.mark_pods && options.nodes.is_none() => {}
        }
    });
    Ok(())
}

struct Duties<'a> {
    runtime: &'a Runtime,
    client: &'a Client,
    group: &'a Group,
    plane: ControlPlane,
    fleet: Option<Fleet<'a>>,
}

impl Duties<'_> {
    /// Returns when the lab is dropped, or a server has crashed.
    async fn serve(&mut self, mut inbox: UnboundedReceiver<Errand>) -> Result<()> {
        let mut claims = pin!(storage::changes(self.client));
        let mut checks = tokio::time::interval(CRASH_CHECK);
        loop {
            tokio::select! {
                errand = inbox.recv() => {
                    let Some((order, reply)) = errand else { return Ok(()) };
                    let _ = reply.send(tokio::task::block_in_place(|| self.obey(order)).map_err(|error| error.to_string()));
                }
                _ = claims.next(), if self.fleet.is_some() => {
                    if let Some(fleet) = &mut self.fleet {
                        storage::provide(self.client, fleet).await;
                    }
                }
                _ = checks.tick() => self.plane.check()?,
            }
        }
    }

    fn obey(&mut self, order: Order) -> Result<Vec<String>> {
        let fleet = self.fleet.as_mut().ok_or_else(|| Error::Refused(NO_NODES.into()));
        match order {
            Order::Load(archive) => return fleet?.load(&archive),
            Order::Hosts(count, openssh) => {
                let hosts =
                    fleet?.hosts(count, &crate::Programs::in_folder(crate::Toolset::Hosts, openssh)?)?;
                return Ok(hosts.iter().map(|host| serde_json::json!(host).to_string()).collect());
            }
            Order::Run(node, script) => return Ok(vec![fleet?.run_on(&node, &script)?]),
            Order::Network(node) => return Ok(vec![fleet?.network_of(&node)?]),
            Order::Cut(node, cut) => fleet?.cut(&node, cut)?,
            Order::Power(node, on) => fleet?.power(&node, on)?,
            Order::ApiServer(false) => self.plane.kill_api_server(),
            Order::ApiServer(true) => {
                self.plane.start_api_server(self.group)?;
                self.plane.wait_until(|| answers(self.runtime, self.client, "/readyz"))?;
            }
        }
        Ok(Vec::new())
    }
}

/// Forwards a port of the machine's loopback to the same port of the lab's, and returns it.
fn open(runtime: &Runtime, door: TcpListener) -> std::io::Result<u16> {
    let (address, _context) = (door.local_addr()?, runtime.enter());
    door.set_nonblocking(true)?;
    let door = tokio::net::TcpListener::from_std(door)?;
    runtime.spawn(async move {
        loop {
            let Ok((mut outside, _)) = door.accept().await else {
                tokio::time::sleep(CRASH_CHECK).await;
                continue;
            };
            tokio::spawn(async move {
                let mut inside = TcpStream::connect(address).await?;
                outside.set_nodelay(true).and(inside.set_nodelay(true))?;
                tokio::io::copy_bidirectional(&mut outside, &mut inside).await
            });
        }
    });
    Ok(address.port())
}

async fn connect(kubeconfig: &Path) -> Result<(Config, Client)> {
    let failed = |error: &dyn std::error::Error| Error::Connect(error.to_string());
    let file = Kubeconfig::read_from(kubeconfig).map_err(|error| failed(&error))?;
    let mut config =
        Config::from_custom_kubeconfig(file, &Default::default()).await.map_err(|error| failed(&error))?;
    // A proxy in the environment cannot reach this machine's loopback.
    config.proxy_url = None;
    let client = Client::try_from(config.clone()).map_err(|error| failed(&error))?;
    Ok((config, client))
}

fn answers(runtime: &Runtime, client: &Client, path: &str) -> bool {
    let Ok(request) = http::Request::get(path).body(Vec::new()) else { return false };
    runtime.block_on(async {
        matches!(tokio::time::timeout(PROBE_TIMEOUT, client.request_text(request)).await, Ok(Ok(_)))
    })
}
