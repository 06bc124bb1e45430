use std::{
    env,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::Duration,
};

use kube::{Client, Config, config::Kubeconfig};
use tokio::sync::oneshot;

use crate::{
    Error, Programs, Result, collector,
    control_plane::{ControlPlane, spawn_controllers},
    error::IoContext,
    group::{Group, with_free_ports},
    pods,
};

const CRASH_CHECK: Duration = Duration::from_millis(500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// How to start a [`Lab`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LabOptions {
    /// The Kubernetes programs.
    pub programs: Programs,
    /// Whether pods are marked as running and ready, though nothing runs them. Default: yes.
    pub mark_pods: bool,
    /// Where the lab makes its folder. Default: the system's temporary folder.
    pub parent: PathBuf,
    /// More flags for kube-apiserver, such as feature gates or admission plugins. Default: none.
    pub api_server_flags: Vec<String>,
}

impl LabOptions {
    /// The defaults.
    pub fn new(programs: Programs) -> Self {
        Self { programs, mark_pods: true, parent: env::temp_dir(), api_server_flags: Vec::new() }
    }
}

/// A running control plane on loopback, with RBAC, garbage collection and namespace deletion.
///
/// Dropping it stops the servers and removes their data.
pub struct Lab {
    kubeconfig: PathBuf,
    config: Config,
    stop: Option<oneshot::Sender<()>>,
    keeper: Option<thread::JoinHandle<()>>,
}

impl Lab {
    /// Starts a lab, and blocks until pods can be made in it.
    ///
    /// The lab has a thread and a runtime of its own, so it may be called from async code, and
    /// shared between tests that each have their own runtime.
    pub fn start(options: LabOptions) -> Result<Self> {
        let (started, result) = mpsc::channel();
        let (stop, stopped) = oneshot::channel();
        let keeper = thread::Builder::new()
            .name("windvane-lab".into())
            .spawn(move || {
                if let Err(error) = keep(&options, &started, stopped) {
                    let _ = started.send(Err(error));
                }
            })
            .doing(|| "start the lab's thread".to_owned())?;
        let (kubeconfig, config) =
            result.recv().map_err(|_| Error::Connect("its thread panicked".into()))??;
        Ok(Self { kubeconfig, config, stop: Some(stop), keeper: Some(keeper) })
    }

    /// The admin's kubeconfig file. The servers' logs are in the same folder.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// The admin's client settings.
    pub fn config(&self) -> Config {
        self.config.clone()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        drop(self.stop.take());
        if let Some(keeper) = self.keeper.take() {
            let _ = keeper.join();
        }
    }
}

/// The life of a lab, on its own thread.
fn keep(
    options: &LabOptions,
    started: &mpsc::Sender<Result<(PathBuf, Config)>>,
    stopped: oneshot::Receiver<()>,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .doing(|| "start the lab's runtime".to_owned())?;

    let (group, mut plane, config, client) = with_free_ports(|ports| {
        let group = Group::new(&options.parent, "windvane-lab-")?;
        let mut plane = ControlPlane::spawn(&group, options, ports)?;
        let (config, client) = runtime.block_on(connect(&plane.kubeconfig))?;
        let etcd = &mut plane.etcd;
        plane.api_server.wait_until(|| {
            etcd.check()?;
            Ok(runtime.block_on(answers(&client, "/readyz")))
        })?;
        Ok((group, plane, config, client))
    })?;
    let mut controllers = spawn_controllers(&group, &options.programs)?;
    // Admission refuses pods until the controllers have made this account.
    let account = "/api/v1/namespaces/default/serviceaccounts/default";
    controllers.wait_until(|| Ok(runtime.block_on(answers(&client, account))))?;

    let _ = started.send(Ok((plane.kubeconfig.clone(), config)));
    let crash = async {
        loop {
            tokio::time::sleep(CRASH_CHECK).await;
            if let Err(error) = plane.etcd.check().and_then(|()| plane.api_server.check()) {
                return error;
            }
        }
    };
    runtime.block_on(async {
        tokio::select! {
            // Half a lab would pass for a whole one, so the rest goes too.
            error = crash => eprintln!("the lab has stopped: {error}"),
            _ = stopped => {}
            () = collector::follow_new_kinds(&client, &group, &options.programs, controllers) => {}
            () = pods::mark_running(&client), if options.mark_pods => {}
        }
    });
    Ok(())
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

async fn answers(client: &Client, path: &str) -> bool {
    let Ok(request) = http::Request::get(path).body(Vec::new()) else { return false };
    matches!(tokio::time::timeout(PROBE_TIMEOUT, client.request_text(request)).await, Ok(Ok(_)))
}
