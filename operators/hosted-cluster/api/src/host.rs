use crate::{NAME, Reference};

/// A Linux host that Machines may have. It needs systemd, containerd and curl.
#[windvane::resource(
    group = "hosted.windvane.dev",
    version = "v1alpha1",
    cluster_scoped,
    status = SshHostStatus,
    column("Address", string, ".spec.address"),
    column("Machine", string, ".status.machine.name"),
    column("Used by", string, ".status.usedBy.name"),
    column("Last use", string, ".status.lastUse"),
)]
pub struct SshHostSpec {
    /// Where the operator reaches its sshd.
    #[schemars(length(min = 1, max = 253))]
    pub address: String,
    /// The port there.
    #[default(22)]
    #[schemars(range(min = 1))]
    pub port: u16,
    /// Root, or a user whom `sudo` asks for no password.
    #[default("root")]
    #[schemars(length(min = 1, max = 64))]
    pub user: String,
    /// Its public key, Ed25519 or ECDSA, as in its `.pub` file or as `ssh-keyscan` prints it.
    #[schemars(length(min = 1, max = 4096))]
    pub host_key: String,
    /// A Secret in the operator's namespace, whose `ssh-privatekey` is Ed25519 or ECDSA and has no passphrase.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub credentials_secret: String,
    /// Set this to `status.lastUse` once you have installed the host anew. Only then may another cluster have it.
    #[schemars(length(max = 16))]
    pub fresh_after: Option<String>,
}

/// Who has a host, and who has had it.
#[windvane::status]
pub struct SshHostStatus {
    /// The Machine that has it, with the Machine's `status.id` as `uid`.
    pub machine: Option<Reference>,
    /// The cluster that has had root on it since it was last fresh, with the cluster's `status.id` as `uid`.
    /// The name is `(unknown)` if the host does not match what is recorded about it.
    pub used_by: Option<Reference>,
    /// How often it has been given back.
    pub uses: u32,
    /// A word that is another each time that it is given back.
    pub last_use: Option<String>,
    /// Whether it may still have a kubelet of ours.
    pub dirty: bool,
}
