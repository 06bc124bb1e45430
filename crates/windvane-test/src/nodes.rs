//! Tests on real nodes.

use std::{
    io::Write,
    net::ToSocketAddrs,
    path::Path,
    process::{Command, Stdio},
    sync::LazyLock,
    thread,
    time::Duration,
};

use tokio::{net::TcpStream, sync::Mutex};
use windvane::k8s_openapi::api::core::v1::Node;
use windvane_lab::{Controls, Lab, LabOptions, Nodes, Programs, Toolset, windvane_command};

use crate::{TestCluster, cluster::expect, wait::poll};

const NODES: [&str; 3] = ["node-1", "node-2", "node-3"];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Never dropped, like the lab without nodes.
static SHARED: LazyLock<windvane_lab::Result<Lab>> = LazyLock::new(|| {
    let mut options = LabOptions::new(Programs::obtain(Toolset::Kubernetes)?);
    options.nodes = Some(Nodes::new(NODES.len() as u8, Programs::obtain(Toolset::Nodes)?)?);
    Lab::start(options)
});

/// One test's faults would be every other's too.
static TURN: Mutex<()> = Mutex::const_new(());

/// Whether this machine can run nodes. If not, it says that the calling test is left out, and why.
///
/// # Panics
///
/// If it can't and `WINDVANE_REQUIRE_NODES` is set, as it should be in CI.
pub fn nodes_can_run() -> bool {
    let Err(why) = Nodes::check() else { return true };
    assert!(std::env::var_os("WINDVANE_REQUIRE_NODES").is_none(), "{why}");
    // Past the test runner's capture, which shows nothing of a test that passes.
    let _ = writeln!(std::io::stderr(), "LEFT OUT {}: {why}", thread::current().name().unwrap_or("a test"));
    false
}

impl TestCluster {
    /// A namespace in a shared lab of three real nodes, or `None` unless [`nodes_can_run`].
    ///
    /// Such tests take turns, and each starts with all faults mended.
    pub async fn with_nodes() -> Option<Self> {
        if !nodes_can_run() {
            return None;
        }
        let turn = TURN.lock().await;
        let lab = SHARED.as_ref().unwrap_or_else(|error| panic!("{error}"));
        let mend = |node: &str| lab.heal(node).and_then(|()| lab.start(node));
        expect("mend the lab", lab.start_api_server().and_then(|()| NODES.into_iter().try_for_each(mend)));
        let mut cluster = Self::on(lab).await;
        cluster.turn = Some(turn);
        for node in NODES {
            cluster.until::<Node>(node, |node| node.spec.iter().all(|spec| spec.taints.is_none())).await;
        }
        Some(cluster)
    }

    /// The lab's faults. A lab without nodes is shared by tests that run at once: to stop its API
    /// server, start one of the test's own.
    pub fn lab(&self) -> &Controls {
        &self.controls
    }

    /// Assembles a stand-in image from its recipe, unless it is cached, and loads it into the nodes.
    pub fn load_stand_in(&self, recipe: impl AsRef<Path>) {
        let mut windvane = Command::new(windvane_command().expect("`windvane` is on PATH"));
        let output = expect(
            "run windvane",
            windvane.args(["lab", "assemble"]).arg(recipe.as_ref()).stdin(Stdio::null()).output(),
        );
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        expect(
            "load the image",
            self.lab().load(Path::new(String::from_utf8_lossy(&output.stdout).trim_end())),
        );
    }

    /// Runs a closure in the lab's network, with whatever threads and programs it starts.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter_and_work = || {
            expect("enter the lab", self.lab().enter());
            work()
        };
        thread::scope(|scope| scope.spawn(enter_and_work).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Connects once to `host:port`, where the host is a pod's address, a Service's, or a DNS name.
    pub fn try_connect(&self, address: &str) -> std::io::Result<std::net::TcpStream> {
        // Outside a lab's own network, these addresses would lead off the machine.
        assert!(self.lab().has_nodes(), "only a lab with nodes has a network");
        self.inside(|| {
            let address = address.to_socket_addrs()?.next().ok_or(std::io::ErrorKind::NotFound)?;
            std::net::TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)
        })
    }

    /// The same, but waits until it can.
    pub async fn connect(&self, address: &str) -> TcpStream {
        let stream = poll(&format!("a connection to {address}"), async || {
            self.try_connect(address).map_err(|error| error.to_string())
        })
        .await;
        expect("use the connection", stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream)))
    }
}
