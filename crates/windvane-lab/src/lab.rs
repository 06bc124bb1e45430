use std::{
    env,
    ops::Deref,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread,
};

use kube::Config;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::{
    Controls, Error, Programs, Result,
    controls::Order,
    error::IoContext,
    keeper::{self, Errand, Started},
};

/// How to start a [`Lab`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LabOptions {
    /// The Kubernetes programs.
    pub programs: Programs,
    /// Real nodes, which need Linux and root. Default: none.
    pub nodes: Option<Nodes>,
    /// Whether, with no nodes, pods are marked as running and ready. Default: yes.
    pub mark_pods: bool,
    /// Where the lab makes its folder. Default: the system's temporary folder.
    pub parent: PathBuf,
    /// More flags for kube-apiserver, such as feature gates or admission plugins. Default: none.
    pub api_server_flags: Vec<String>,
}

/// The nodes of a lab.
#[derive(Clone, Debug)]
pub struct Nodes {
    pub(crate) count: u8,
    pub(crate) programs: Programs,
}

impl Nodes {
    /// The most nodes that a lab can have.
    pub const MAX: u8 = 32;

    /// Checks that this machine can run nodes. The error names all that is lacking, and the mend.
    pub fn check() -> Result<()> {
        crate::nodes::preflight()
    }

    /// This many nodes, with the programs of [`Toolset::Nodes`](crate::Toolset::Nodes).
    pub fn new(count: u8, programs: Programs) -> Result<Self> {
        if !(1..=Self::MAX).contains(&count) {
            return Err(Error::Refused(format!("a lab has 1 to {} nodes, not {count}", Self::MAX)));
        }
        Self::check().map(|()| Self { count, programs })
    }
}

impl LabOptions {
    /// The defaults.
    pub fn new(programs: Programs) -> Self {
        Self { programs, nodes: None, mark_pods: true, parent: env::temp_dir(), api_server_flags: Vec::new() }
    }
}

/// A running cluster that is reached on loopback, with RBAC, garbage collection and namespace
/// deletion. It dereferences to its [`Controls`].
///
/// Dropping it stops everything and removes its data.
pub struct Lab {
    kubeconfig: PathBuf,
    config: Config,
    controls: Controls,
    /// The only strong sender: the keeper stops when it is gone.
    errands: Option<UnboundedSender<Errand>>,
    keeper: Option<thread::JoinHandle<()>>,
}

impl Lab {
    /// Starts a lab, and blocks until pods can be made in it, and its nodes are ready.
    ///
    /// The lab has a thread and a runtime of its own, so it may be called from async code, and
    /// shared between tests that each have their own runtime.
    pub fn start(options: LabOptions) -> Result<Self> {
        let (started, result) = mpsc::channel();
        let (errands, inbox) = unbounded_channel();
        let keep = move || {
            if let Err(error) = keeper::keep(&options, &started, inbox) {
                let _ = started.send(Err(error));
            }
        };
        let keeper = thread::Builder::new()
            .name("windvane-lab".into())
            .spawn(keep)
            .doing(|| "start the lab's thread".into())?;
        let Started { kubeconfig, config, namespaces } =
            result.recv().map_err(|_| Error::Connect("its thread panicked".into()))??;

        let outbox = errands.downgrade();
        let courier = Arc::new(move |order: Order| {
            let (reply, answer) = mpsc::channel();
            let _ = outbox.upgrade().map(move |outbox| outbox.send((order, reply)).is_ok());
            answer.recv().unwrap_or_else(|_| Err("the lab has stopped".to_owned()))
        });
        Ok(Self {
            kubeconfig,
            config,
            controls: Controls { courier, namespaces },
            errands: Some(errands),
            keeper: Some(keeper),
        })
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

impl Deref for Lab {
    type Target = Controls;

    fn deref(&self) -> &Controls {
        &self.controls
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        drop(self.errands.take());
        if let Some(keeper) = self.keeper.take() {
            let _ = keeper.join();
        }
    }
}
