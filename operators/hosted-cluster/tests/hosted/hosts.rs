//! The lab's spare hosts, as a pool for Machines.

use std::{fs, os::unix::fs::symlink, process::Command};

use hosted_cluster_api::SshHost;
use windvane::prelude::*;
use windvane_lab::{Programs, SpareHost, Toolset};
use windvane_test::json;

use crate::rig::{Rig, inside};

/// Removes the operator's marker from a host, as a reinstall does, or a tenant who has root.
pub const REMOVE_MARKER: &str = "rm -rf /var/lib/windvane";

impl Rig {
    /// Returns hosts without anything that an earlier test left on them, and stores their SSH key.
    pub async fn spare_hosts(&self, count: u8) -> Vec<SpareHost> {
        let hosts = self.lab().hosts(count, &Programs::obtain(Toolset::Hosts).unwrap()).unwrap();
        for host in &hosts {
            self.connect(&format!("{}:22", host.address)).await;
            self.ssh(host, include_str!("../../src/ssh/clean.sh")).unwrap();
            self.ssh(host, REMOVE_MARKER).unwrap();
        }
        let key = fs::read(&hosts[0].key_file).unwrap();
        self.apply(build::secret("root", [("ssh-privatekey", key)])).await;
        hosts
    }

    /// Runs a script as root on a host.
    pub fn ssh(&self, host: &SpareHost, script: &str) -> Result<String, String> {
        let mut ssh = Programs::obtain(Toolset::Hosts).unwrap().command("ssh");
        ssh.args(["-F", "none", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-i"]);
        inside(self.lab(), ssh.arg(&host.key_file).args([&host.address, script]), "")
    }

    /// Applies the SshHost of a host.
    pub async fn offer(&self, host: &SpareHost, host_key: &str) {
        let spec = json!({"address": host.address, "hostKey": host_key, "credentialsSecret": "root"});
        self.make::<SshHost>(&host.name, spec).await;
    }

    /// Lets hosts download a kubelet, from a folder that is laid out as the official releases are.
    pub fn publish(&self, toolset: Toolset) {
        let architecture = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };
        let folder = self.folder.path().join(format!("v{}/bin/linux/{architecture}", toolset.version()));
        fs::create_dir_all(&folder).unwrap();
        symlink(Programs::obtain(toolset).unwrap().folder().join("kubelet"), folder.join("kubelet")).unwrap();
        let sum = Command::new("sha256sum").arg(folder.join("kubelet")).output().unwrap().stdout;
        fs::write(folder.join("kubelet.sha256"), &sum[..64]).unwrap();
    }
}
