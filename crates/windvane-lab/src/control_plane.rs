//! The three servers and their flags.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::{
    LabOptions, Programs, Result,
    group::{Group, Process},
    nodes::network::{HUB, SERVICES},
    pki::{Authority, IdentityFiles},
};

/// What the API server is called, from outside the lab and from its pods.
const API_HOSTS: [&str; 5] =
    ["127.0.0.1", HUB, "10.96.0.1", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"];

pub(crate) struct ControlPlane {
    pub kubeconfig: PathBuf,
    pub port: u16,
    etcd: Process,
    api_command: Command,
    /// `None` while it is stopped on purpose.
    api_server: Option<Process>,
}

impl ControlPlane {
    /// Starts etcd and the API server, and does not wait for them.
    pub fn spawn(group: &Group, options: &LabOptions, [api, client, peer]: [u16; 3]) -> Result<Self> {
        let programs = &options.programs;
        // Loopback is open to every user of the machine, so etcd too asks for a certificate. Its
        // authority is its own, or any certificate that the cluster signs would open it.
        let etcd_authority = Authority::new("windvane-lab-etcd")?;
        let etcd_ca = group.write("etcd-ca.crt", etcd_authority.certificate())?;
        let etcd_identity = etcd_authority.issue("etcd", None)?.write(group, "etcd")?;
        let (client, peer) = (url(client), url(peer));
        let etcd = spawn_etcd(group, programs, &client, &peer, &etcd_ca, &etcd_identity)?;

        let authority = Authority::new("windvane-lab")?;
        let ca = group.write("ca.crt", authority.certificate())?;
        let serving =
            authority.issue_for(&API_HOSTS, "kube-apiserver", None)?.write(group, "kube-apiserver")?;
        let to_kubelets =
            authority.issue("kube-apiserver", Some("system:masters"))?.write(group, "kubelet-client")?;
        // Whoever has a certificate of this one may tell an aggregated API server who asks.
        let proxy_authority = Authority::new("windvane-lab-front-proxy")?;
        let proxy_ca = group.write("front-proxy-ca.crt", proxy_authority.certificate())?;
        let proxy = proxy_authority.issue("front-proxy", None)?.write(group, "front-proxy")?;
        let accounts = crate::pki::new_key()?;
        let accounts_key = group.write("accounts.key", accounts.serialize_pem())?;
        let accounts_public = group.write("accounts.pub", accounts.public_key_pem())?;
        let mut api_command = programs.command("kube-apiserver");
        api_command.args(match options.nodes {
            // In the lab's own network, every address is the lab's.
            Some(_) => [
                "--bind-address=0.0.0.0".into(),
                flag("advertise-address", HUB),
                flag("endpoint-reconciler-type", "lease"),
            ],
            // Endpoints may not be loopback addresses, so the `kubernetes` Service gets none.
            None => [
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
            ]
            .map(Into::into),
        });
        api_command.args([
            flag("secure-port", api.to_string()),
            flag("service-cluster-ip-range", SERVICES),
            // Without this, a webhook that names a Service is dialled at its cluster address, which
            // in a lab with no nodes would leave the machine.
            flag("enable-aggregator-routing", "true"),
            flag("proxy-client-cert-file", &proxy.certificate),
            flag("proxy-client-key-file", &proxy.key),
            flag("requestheader-client-ca-file", &proxy_ca),
            flag("requestheader-allowed-names", "front-proxy"),
            flag("requestheader-username-headers", "X-Remote-User"),
            flag("requestheader-group-headers", "X-Remote-Group"),
            flag("requestheader-extra-headers-prefix", "X-Remote-Extra-"),
            flag("authorization-mode", "RBAC"),
            flag("allow-privileged", "true"),
            flag("etcd-servers", &client),
            flag("etcd-cafile", &etcd_ca),
            flag("etcd-certfile", &etcd_identity.certificate),
            flag("etcd-keyfile", &etcd_identity.key),
            flag("client-ca-file", &ca),
            flag("tls-cert-file", &serving.certificate),
            flag("tls-private-key-file", &serving.key),
            flag("kubelet-client-certificate", &to_kubelets.certificate),
            flag("kubelet-client-key", &to_kubelets.key),
            flag("kubelet-preferred-address-types", "InternalIP"),
            flag("service-account-issuer", "https://kubernetes.default.svc"),
            flag("service-account-key-file", &accounts_public),
            flag("service-account-signing-key-file", &accounts_key),
        ]);
        api_command.args(&options.api_server_flags);

        let kubeconfig = group.write("kubeconfig", admin_kubeconfig(&authority, &url(api))?)?;
        if options.nodes.is_some() {
            group
                .write("inside.kubeconfig", admin_kubeconfig(&authority, &format!("https://{HUB}:{api}"))?)?;
        }
        let mut plane = Self { kubeconfig, port: api, etcd, api_command, api_server: None };
        plane.start_api_server(group).map(|()| plane)
    }

    pub fn start_api_server(&mut self, group: &Group) -> Result<()> {
        if self.api_server.is_none() {
            self.api_server = Some(group.spawn("kube-apiserver", &mut self.api_command)?);
        }
        Ok(())
    }

    pub fn kill_api_server(&mut self) {
        self.api_server = None;
    }

    pub fn wait_until(&mut self, mut ready: impl FnMut() -> bool) -> Result<()> {
        self.api_server
            .iter_mut()
            .try_for_each(|server| server.wait_until(|| self.etcd.check().map(|()| ready())))
    }

    /// Fails if a server has crashed.
    pub fn check(&mut self) -> Result<()> {
        self.api_server.iter_mut().chain([&mut self.etcd]).try_for_each(Process::check)
    }
}

fn spawn_etcd(
    group: &Group,
    programs: &Programs,
    client: &str,
    peer: &str,
    ca: &Path,
    identity: &IdentityFiles,
) -> Result<Process> {
    let mut command = programs.command("etcd");
    // etcd reads `ETCD_*` variables, and refuses to start if one repeats a flag.
    command.env_clear().args([
        flag("data-dir", group.folder().join("etcd")),
        flag("logger", "zap"),
        flag("listen-client-urls", client),
        flag("advertise-client-urls", client),
        flag("listen-peer-urls", peer),
        flag("initial-advertise-peer-urls", peer),
        flag("initial-cluster", format!("default={peer}")),
    ]);
    for side in ["", "peer-"] {
        command.args([
            flag(&format!("{side}client-cert-auth"), "true"),
            flag(&format!("{side}trusted-ca-file"), ca),
            flag(&format!("{side}cert-file"), &identity.certificate),
            flag(&format!("{side}key-file"), &identity.key),
        ]);
    }
    if cfg!(target_arch = "aarch64") {
        // Releases before 3.5 start on Arm only when told so.
        command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
    }
    group.spawn("etcd", &mut command)
}

/// Starts kube-controller-manager for a [`ControlPlane`] in the same group.
pub(crate) fn spawn_controllers(group: &Group, programs: &Programs) -> Result<Process> {
    let file = |name: &str| group.folder().join(name);
    group.spawn(
        "kube-controller-manager",
        programs.command("kube-controller-manager").args([
            flag("kubeconfig", file("kubeconfig")),
            flag("root-ca-file", file("ca.crt")),
            flag("service-account-private-key-file", file("accounts.key")),
            // As root it would otherwise make a folder under /usr/libexec.
            flag("flex-volume-plugin-dir", file("volume-plugins")),
            flag("leader-elect", "false"),
            flag("secure-port", "0"),
            flag("kube-api-qps", "500"),
            flag("kube-api-burst", "1000"),
        ]),
    )
}

fn admin_kubeconfig(authority: &Authority, server: &str) -> Result<String> {
    let admin = authority.issue("admin", Some("system:masters"))?;
    let data = |pem: &str| BASE64_STANDARD.encode(pem);
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "windvane-lab",
        "contexts": [{"name": "windvane-lab", "context": {"cluster": "windvane-lab", "user": "admin"}}],
        "clusters": [{"name": "windvane-lab", "cluster": {
            "server": server,
            "certificate-authority-data": data(&authority.certificate()),
        }}],
        "users": [{"name": "admin", "user": {
            "client-certificate-data": data(&admin.certificate),
            "client-key-data": data(&admin.key),
        }}],
    });
    Ok(format!("{config:#}\n"))
}

fn url(port: u16) -> String {
    format!("https://127.0.0.1:{port}")
}

fn flag(name: &str, value: impl Into<OsString>) -> OsString {
    let mut flag = OsString::from(format!("--{name}="));
    flag.push(value.into());
    flag
}
