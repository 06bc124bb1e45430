//! What can be done to a running lab, whether it is in this process or another.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::{Error, Programs, Result, SpareHost, error::IoContext, nodes::namespace};

pub(crate) const NO_NODES: &str = "this lab has no nodes: take it down, and start it with `--nodes`";

/// Whom a node is cut off from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Cut {
    /// The other nodes, the control plane, and programs in the lab's network.
    Everything,
    /// The API server alone, for the node's pods too.
    ApiServer,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Cut(String, Option<Cut>),
    Power(String, bool),
    ApiServer(bool),
    /// Runs a shell script on a node.
    Run(String, String),
    /// Asks for the file of a node's network namespace.
    Network(String),
    Load(PathBuf),
    /// With the folder of OpenSSH.
    Hosts(u8, PathBuf),
}

/// Carries an order to the lab, and returns its words or why it failed.
pub(crate) type Courier = Arc<dyn Fn(Order) -> Result<Vec<String>, String> + Send + Sync>;

/// Faults, images and the network of a lab. Each call blocks until it has taken effect.
///
/// Nodes are named `node-1`, `node-2` and so on. Doing what is done already is no error.
#[derive(Clone)]
pub struct Controls {
    pub(crate) courier: Courier,
    /// The `/proc` folder with the lab's namespaces, if it has nodes.
    pub(crate) namespaces: Option<PathBuf>,
}

impl Controls {
    /// Whether the lab has nodes, and so a network of its own.
    pub fn has_nodes(&self) -> bool {
        self.namespaces.is_some()
    }

    /// Partitions a node. Its packets vanish, and nothing tells either side.
    pub fn cut(&self, node: &str, from: Cut) -> Result<()> {
        self.order(Order::Cut(node.to_owned(), Some(from))).map(drop)
    }

    /// Ends a partition.
    pub fn heal(&self, node: &str) -> Result<()> {
        self.order(Order::Cut(node.to_owned(), None)).map(drop)
    }

    /// Cuts a node's power. What its volumes had not synced is lost.
    pub fn kill(&self, node: &str) -> Result<()> {
        self.order(Order::Power(node.to_owned(), false)).map(drop)
    }

    /// Restores a node's power.
    pub fn start(&self, node: &str) -> Result<()> {
        self.order(Order::Power(node.to_owned(), true)).map(drop)
    }

    /// Kills the API server. Its data stays.
    pub fn kill_api_server(&self) -> Result<()> {
        self.order(Order::ApiServer(false)).map(drop)
    }

    /// Starts it again, and waits until it is ready.
    pub fn start_api_server(&self) -> Result<()> {
        self.order(Order::ApiServer(true)).map(drop)
    }

    /// Loads the images of an OCI or Docker archive into every node, and returns their names. A node
    /// that is off gets them when it starts.
    pub fn load(&self, archive: &Path) -> Result<Vec<String>> {
        self.order(Order::Load(archive.canonicalize().doing(|| format!("read {}", archive.display()))?))
    }

    /// The first `count` spare hosts, which are started if they are new. They have no kubelet, and only the images
    /// that are loaded from then on. `openssh` is of [`Toolset::Hosts`](crate::Toolset::Hosts).
    pub fn hosts(&self, count: u8, openssh: &Programs) -> Result<Vec<SpareHost>> {
        let read =
            |host: &String| serde_json::from_str(host).map_err(|error| Error::Refused(error.to_string()));
        self.order(Order::Hosts(count, openssh.folder().to_owned()))?.iter().map(read).collect()
    }

    /// Moves the calling thread, for good, into the lab's network, with the threads and programs
    /// that it goes on to start. There pod addresses, Services, cluster DNS names and the kubeconfig
    /// all work, and nothing else does. Without nodes there is no such network, and this does nothing.
    pub fn enter(&self) -> Result<()> {
        self.namespaces
            .as_deref()
            .map_or(Ok(()), |folder| namespace::join(folder).doing(|| "enter the lab's network".into()))
    }

    /// The same, but with a node's network, so that the thread is on that node's side of a partition. A node has a new
    /// network each time it starts.
    pub fn enter_node(&self, node: &str) -> Result<()> {
        let network = self.order(Order::Network(node.into()))?.concat();
        self.enter()?;
        namespace::join_network(Path::new(&network)).doing(|| format!("enter the network of {node}"))
    }

    /// Runs a shell script as root on a node, where it sees that node's processes and volumes. Returns its output.
    pub fn run_on(&self, node: &str, script: &str) -> Result<String> {
        Ok(self.order(Order::Run(node.into(), script.into()))?.concat())
    }

    fn order(&self, order: Order) -> Result<Vec<String>> {
        (self.courier)(order).map_err(Error::Refused)
    }
}
