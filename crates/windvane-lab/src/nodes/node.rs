//! One node: a set of namespaces with containerd, kube-proxy and a kubelet in it.
//!
//! Its processes share a PID namespace, so ending the first of them ends them all at once, pods
//! included, and frees every mount. That is the power switch.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::json;

use super::{
    PAUSE_IMAGE,
    disk::Disk,
    host,
    network::{self, HUB, PODS},
    system::{self, run, tool},
};
use crate::{
    Cut, Error, Programs, Result,
    error::IoContext,
    group::{Group, Process},
};

/// The first process says that the namespaces are there, and then reaps orphans for ever.
const INIT: &str = r#": >"$1"; while :; do sleep 3600 & wait; done"#;

pub(super) struct Node {
    pub number: u8,
    pub name: String,
    pub cut: Option<Cut>,
    pub disks: Vec<Disk>,
    /// Archives that it has yet to import.
    pub unloaded: Vec<PathBuf>,
    folder: PathBuf,
    power: Option<Power>,
}

struct Power {
    init: Process,
    services: Vec<Process>,
}

/// What all nodes are made from.
#[derive(Clone, Copy)]
pub(super) struct Kit<'a> {
    pub group: &'a Group,
    pub kubernetes: &'a Programs,
    pub runtime: &'a Programs,
    pub count: u8,
}

impl Node {
    pub fn new(kit: Kit, number: u8) -> Result<Self> {
        let name = if number > host::BASE {
            format!("host-{}", number - host::BASE)
        } else {
            format!("node-{number}")
        };
        let folder = kit.group.folder().join(&name);
        let node =
            Self { number, name, cut: None, disks: Vec::new(), unloaded: Vec::new(), folder, power: None };
        node.configure(kit).doing(|| format!("write the settings of {}", node.name))?;
        Ok(node)
    }

    pub fn is_host(&self) -> bool {
        self.number > host::BASE
    }

    pub fn is_on(&self) -> bool {
        self.power.is_some()
    }

    /// Boots it as far as containerd, and does not wait for that. See [`Self::start_kubelet`].
    pub fn boot(&mut self, kit: Kit) -> Result<()> {
        let up = self.folder.join("up");
        let _ = fs::remove_file(&up);
        let mut unshare = tool("unshare");
        unshare.args([
            "--net",
            "--mount",
            "--uts",
            "--ipc",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
        ]);
        let mut init = kit.group.spawn(&self.name, unshare.args(["sh", "-c", INIT, "init"]).arg(&up))?;
        init.wait_until(|| Ok(up.exists()))?;
        network::lay_cable(self.number, init.id())?;
        network::plug(self.number, self.cut)?;
        self.power = Some(Power { init, services: Vec::new() });

        let mut boot = self.inside("sh")?;
        boot.args(["-c", include_str!("boot.sh"), "boot", &self.name]).arg(&self.folder);
        boot.args([&network::address(self.number), HUB, &self.cgroup(kit)]);
        let peers =
            if self.is_host() { Vec::from_iter(host::numbers()) } else { Vec::from_iter(1..=kit.count) };
        let others = peers.into_iter().filter(|other| *other != self.number);
        run(boot.args(others.flat_map(|other| [network::pods(other), network::address(other)])))?;
        self.disks.iter().try_for_each(|disk| disk.mount(self))?;
        if self.is_host() {
            return self.spawn(kit, "systemd", &mut host::manager(kit, self)?);
        }

        let mut containerd = self.inside("containerd")?;
        // containerd finds runc by name.
        let mut path = kit.runtime.folder().as_os_str().to_owned();
        path.extend([":".into(), system::path()]);
        self.spawn(
            kit,
            "containerd",
            containerd.env("PATH", path).args(["--config", "/var/lib/containerd.toml"]),
        )?;
        let mut proxy = self.inside(kit.kubernetes.folder().join("kube-proxy"))?;
        self.spawn(kit, "kube-proxy", proxy.args(proxy_flags(kit.group)))
    }

    pub fn start_kubelet(&mut self, kit: Kit) -> Result<()> {
        if let Some(Power { init, services }) = &mut self.power {
            let socket = PathBuf::from(format!("/proc/{}/root/run/containerd/containerd.sock", init.id()));
            services[0].wait_until(|| Ok(socket.exists()))?;
        }
        self.import()?;
        if self.is_host() {
            return Ok(());
        }
        let mut kubelet = self.inside(kit.kubernetes.folder().join("kubelet"))?;
        kubelet.args(["--config", "/var/lib/kubelet.json", "--node-ip", &network::address(self.number)]);
        kubelet.arg(format!("--node-labels=topology.kubernetes.io/zone=zone-{}", self.number));
        self.spawn(
            kit,
            "kubelet",
            kubelet.arg("--kubeconfig").arg(kit.group.folder().join("inside.kubeconfig")),
        )
    }

    /// Imports the archives that wait.
    pub fn import(&mut self) -> Result<()> {
        for archive in std::mem::take(&mut self.unloaded) {
            run(self.inside("ctr")?.args(["--namespace", "k8s.io", "images", "import"]).arg(archive))?;
        }
        Ok(())
    }

    /// The cable goes first, so that no process lives to tell anyone of its disks failing.
    pub fn power_off(&mut self) -> Result<()> {
        if !self.is_on() {
            return Ok(());
        }
        let cut = network::remove_cable(self.number)
            .and_then(|()| self.disks.iter().try_for_each(|disk| disk.crash(self)));
        if let Some(Power { init, services }) = self.power.take() {
            drop(init);
            // They end by themselves now, and it is they that must reap their children.
            services.into_iter().for_each(|service| drop(service.finish()));
        }
        self.disks.iter().try_for_each(Disk::wait_until_free).and(cut)
    }

    /// Fails, with its log, if one of the node's programs has ended.
    pub fn wait_until(&mut self, mut ready: impl FnMut() -> bool) -> Result<()> {
        let Some((kubelet, others)) = self.power.as_mut().and_then(|power| power.services.split_last_mut())
        else {
            return Ok(());
        };
        kubelet.wait_until(|| others.iter_mut().try_for_each(Process::check).map(|()| ready()))
    }

    /// The ID of the node's first process. That is our child and not yet reaped, so the ID is still its own.
    pub fn init_id(&self) -> Result<u32> {
        let power = self.power.as_ref().ok_or_else(|| Error::Refused(format!("{} is off", self.name)))?;
        Ok(power.init.id())
    }

    /// A command that runs in the node.
    pub fn inside(&self, program: impl AsRef<Path>) -> Result<Command> {
        let id = self.init_id()?;
        let mut command = tool("nsenter");
        command.args(["--net", "--mount", "--uts", "--ipc", &format!("--target={id}")]);
        command.arg(format!("--pid=/proc/{id}/ns/pid_for_children")).arg("--").arg(program.as_ref());
        Ok(command)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn spawn(&mut self, kit: Kit, name: &str, command: &mut Command) -> Result<()> {
        let service = kit.group.spawn(&format!("{}-{name}", self.name), command)?;
        self.power.iter_mut().zip([service]).for_each(|(power, service)| power.services.push(service));
        Ok(())
    }

    /// Named after the lab's folder, by which the sweeper finds it.
    pub fn cgroup(&self, kit: Kit) -> String {
        format!("/{}/{}", kit.group.folder().file_name().unwrap_or_default().display(), self.name)
    }

    /// `lib` and `log` become the node's `/var/lib` and `/var/log`.
    fn configure(&self, kit: Kit) -> std::io::Result<()> {
        let lib = self.folder.join("lib");
        [&lib.join("cni/config"), &self.folder.join("log")].into_iter().try_for_each(fs::create_dir_all)?;
        let ipam = json!({"type": "host-local", "subnet": network::pods(self.number), "routes": [{"dst": "0.0.0.0/0"}]});
        let cni = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]});
        fs::write(lib.join("cni/config/pods.conflist"), cni.to_string())?;

        // A JSON string is a TOML string. Lowering an OOM score takes a capability that may be lacking.
        let plugins = json!(kit.runtime.folder().join("../lib/cni").to_string_lossy());
        let containerd = format!(
            r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = {plugins}, conf_dir = "/var/lib/cni/config" }}
"#
        );
        fs::write(lib.join("containerd.toml"), containerd)?;

        let mut kubelet = self.kubelet_settings(kit);
        kubelet["authentication"] =
            json!({"x509": {"clientCAFile": kit.group.folder().join("ca.crt").to_string_lossy()}});
        (kubelet["clusterDNS"], kubelet["clusterDomain"], kubelet["resolvConf"]) =
            (json!([HUB]), json!("cluster.local"), json!(""));
        fs::write(lib.join("kubelet.json"), kubelet.to_string())
    }

    /// What any kubelet needs on this machine, whichever cluster it is in.
    pub fn kubelet_settings(&self, kit: Kit) -> serde_json::Value {
        json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "cgroupfs",
            "cgroupRoot": self.cgroup(kit),
            "volumePluginDir": "/var/lib/volume-plugins",
            "oomScoreAdj": 0,
            "failSwapOn": false,
            "makeIPTablesUtilChains": false,
            // The disk is the host's, and an image that is collected can't be pulled again.
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
        })
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.power_off();
    }
}

/// The size of the connection table is the whole machine's, so kube-proxy must leave it.
pub(super) fn proxy_flags(group: &Group) -> Vec<std::ffi::OsString> {
    let flags = [
        "--proxy-mode=nftables",
        "--conntrack-max-per-core=0",
        "--oom-score-adj=0",
        "--cluster-cidr",
        PODS,
        "--kubeconfig",
    ];
    flags.into_iter().map(Into::into).chain([group.folder().join("inside.kubeconfig").into()]).collect()
}
