//! Real nodes, and what runs beside the control plane only when there are some.

mod disk;
mod host;
pub(crate) mod namespace;
pub(crate) mod network;
mod node;
pub(crate) mod storage;
mod system;

use std::{
    fs,
    path::{Path, PathBuf},
};

use kube::{Api, Client};

use crate::{
    Cut, Error, Nodes, Programs, Result,
    error::IoContext,
    group::{Group, Process},
    image::{self, ImageBuilder},
};
use disk::Disk;
pub use host::SpareHost;
use node::{Kit, Node};
pub(crate) use system::preflight;
pub use system::static_busybox;

const OWN_IMAGES: &str = "busybox.tar";
const PAUSE_IMAGE: &str = "lab.local/pause:1";

/// An image that every node has: busybox with all its programs, as root.
pub const BUSYBOX_IMAGE: &str = "lab.local/busybox:1";

pub(crate) struct Fleet<'a> {
    kit: Kit<'a>,
    nodes: Vec<Node>,
    api_port: u16,
    archives: usize,
    hub: Vec<Process>,
}

impl<'a> Fleet<'a> {
    /// Starts all the programs, and does not wait for the nodes to be ready.
    pub fn start(
        group: &'a Group,
        kubernetes: &'a Programs,
        nodes: &'a Nodes,
        api_port: u16,
    ) -> Result<Self> {
        let kit = Kit { group, kubernetes, runtime: &nodes.programs, count: nodes.count };
        // Each node has folders of its own under these names.
        let is_hidden =
            |path: &&Path| ["/run", "/var/lib", "/var/log"].iter().any(|own| path.starts_with(own));
        if let Some(path) =
            [group.folder(), kubernetes.folder(), nodes.programs.folder()].into_iter().find(is_hidden)
        {
            return Err(Error::Unfit(format!(
                "nodes cannot see {}: point WINDVANE_HOME and TMPDIR elsewhere",
                path.display()
            )));
        }
        network::furnish_hub(group, kit.count)?;
        let archive = own_images(group)?;
        let mut fleet = Self { kit, nodes: Vec::new(), api_port, archives: 0, hub: Vec::new() };
        for number in 1..=kit.count {
            let mut node = Node::new(kit, number)?;
            node.unloaded.push(archive.clone());
            node.boot(kit)?;
            fleet.nodes.push(node);
        }
        fleet.nodes.iter_mut().try_for_each(|node| node.start_kubelet(kit))?;

        let mut scheduler = kubernetes.command("kube-scheduler");
        scheduler.args(["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]);
        fleet.hub.push(group.spawn("kube-scheduler", &mut scheduler)?);
        group.write(
            "Corefile",
            ". {\n kubernetes cluster.local {\n  kubeconfig kubeconfig windvane-lab\n  ttl 1\n }\n}\n",
        )?;
        fleet.hub.push(group.spawn("coredns", &mut kit.runtime.command("coredns"))?);
        // The hub has a proxy of its own, so that its Services depend on no node. It must go by some node's name.
        let mut proxy = kubernetes.command("kube-proxy");
        proxy.env("PATH", system::path()).args(node::proxy_flags(group)).arg("--hostname-override=node-1");
        fleet.hub.push(group.spawn("kube-proxy", &mut proxy)?);
        Ok(fleet)
    }

    /// Waits until `ready` holds for the name of each node.
    pub fn wait_until(&mut self, mut ready: impl FnMut(&str) -> bool) -> Result<()> {
        for node in &mut self.nodes {
            let name = node.name.clone();
            node.wait_until(|| ready(&name))?;
        }
        self.hub.iter_mut().try_for_each(Process::check)
    }

    /// Starts more, until there are `count`.
    pub fn hosts(&mut self, count: u8, openssh: &Programs) -> Result<Vec<SpareHost>> {
        if count > SpareHost::MAX {
            return Err(Error::Refused(format!("a lab has at most {} spare hosts", SpareHost::MAX)));
        }
        let kit = self.kit;
        for number in host::numbers().take(count.into()).skip(self.nodes.len() - usize::from(kit.count)) {
            let mut node = Node::new(kit, number)?;
            host::furnish(kit, &node, openssh)?;
            node.unloaded.push(kit.group.folder().join(OWN_IMAGES));
            node.boot(kit).and_then(|()| node.start_kubelet(kit))?;
            self.nodes.push(node);
        }
        self.nodes
            .iter()
            .filter(|node| node.is_host())
            .take(count.into())
            .map(|node| SpareHost::of(kit, node))
            .collect()
    }

    pub fn cut(&mut self, name: &str, cut: Option<Cut>) -> Result<()> {
        let node = self.node(name)?;
        node.cut = cut;
        let plugged = node.is_on().then_some(node.number);
        network::filter(self.api_port, self.nodes.iter().filter_map(|node| Some((node.number, node.cut?))))?;
        plugged.map_or(Ok(()), |number| network::plug(number, cut))
    }

    pub fn power(&mut self, name: &str, on: bool) -> Result<()> {
        let (kit, node) = (self.kit, self.node(name)?);
        match (node.is_on(), on) {
            (false, true) => {
                node.boot(kit).and_then(|()| node.start_kubelet(kit)).inspect_err(|_| drop(node.power_off()))
            }
            (true, false) => node.power_off(),
            _ => Ok(()),
        }
    }

    pub fn run_on(&mut self, name: &str, script: &str) -> Result<String> {
        system::run(self.node(name)?.inside("sh")?.args(["-c", script]))
    }

    /// The file of a node's network namespace.
    pub fn network_of(&mut self, name: &str) -> Result<String> {
        Ok(format!("/proc/{}/ns/net", self.node(name)?.init_id()?))
    }

    pub fn load(&mut self, archive: &Path) -> Result<Vec<String>> {
        let refuse =
            |why: &dyn std::fmt::Display| Error::Refused(format!("cannot load {}: {why}", archive.display()));
        let names = image::names_in(archive)
            .map_err(|_| refuse(&"it is not an uncompressed OCI or Docker archive"))?;
        if names.is_empty() {
            return Err(refuse(&"it gives no image a name"));
        }
        // A node sees only some of the host's folders, and one that is off needs it later.
        self.archives += 1;
        let copy = self.kit.group.folder().join(format!("archive-{}.tar", self.archives));
        fs::copy(archive, &copy).doing(|| format!("read {}", archive.display()))?;

        let (on, off): (Vec<_>, Vec<_>) = self.nodes.iter_mut().partition(|node| node.is_on());
        for node in on {
            node.unloaded.push(copy.clone());
            node.import().map_err(|error| refuse(&error))?;
        }
        if off.is_empty() {
            fs::remove_file(&copy).doing(|| format!("remove {}", copy.display()))?;
        }
        off.into_iter().for_each(|node| node.unloaded.push(copy.clone()));
        Ok(names)
    }

    /// Makes the disk, or grows it.
    fn ensure_disk(&mut self, node: &str, name: &str, size: u64) -> Result<&Disk> {
        let node = self.node(node)?;
        if let Some(at) = node.disks.iter().position(|disk| disk.name == name) {
            return node.disks[at].grow(node, size).map(|()| &node.disks[at]);
        }
        let disk = Disk::format(node, name, size)?;
        if node.is_on() {
            disk.mount(node)?;
        }
        Ok(node.disks.push_mut(disk))
    }

    fn destroy_disk(&mut self, name: &str) -> Result<()> {
        for node in &mut self.nodes {
            node.disks.iter().filter(|disk| disk.name == name).try_for_each(|disk| disk.destroy(node))?;
            node.disks.retain(|disk| disk.name != name);
        }
        Ok(())
    }

    fn node(&mut self, name: &str) -> Result<&mut Node> {
        let unknown = Error::Refused(format!(
            "there is no node {name:?}: this lab has node-1 to node-{}",
            self.kit.count
        ));
        self.nodes.iter_mut().find(|node| node.name == name).ok_or(unknown)
    }
}

/// Writes the archive of the lab's own two images, which are one under two names.
fn own_images(group: &Group) -> Result<PathBuf> {
    let mut image = ImageBuilder::default();
    image.add_busybox(&static_busybox()?)?;
    image.command = vec!["sleep".into(), "inf".into()];
    let archive = group.folder().join(OWN_IMAGES);
    image.build(false)?.write_archive(&[PAUSE_IMAGE, BUSYBOX_IMAGE], &archive)?;
    Ok(archive)
}

/// Ready, and rid of the taint that a new node starts with.
pub(crate) async fn is_schedulable(client: &Client, name: &str) -> bool {
    let Ok(node) = Api::<k8s_openapi::api::core::v1::Node>::all(client.clone()).get(name).await else {
        return false;
    };
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
        && node.spec.is_some_and(|spec| spec.taints.unwrap_or_default().is_empty())
}
