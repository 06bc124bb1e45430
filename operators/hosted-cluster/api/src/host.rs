use crate::{NAME, Reference};

/// An SshHost is a Linux host that a Machine can run on. The host needs systemd, containerd and curl.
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
    /// The address at which the operator reaches the host's SSH server.
    #[schemars(length(min = 1, max = 253))]
    pub address: String,
    /// The port of the host's SSH server.
    #[default(22)]
    #[schemars(range(min = 1))]
    pub port: u16,
    /// The user that the operator logs in as: `root`, or a user who can run `sudo` without a password.
    #[default("root")]
    #[schemars(length(min = 1, max = 64))]
    pub user: String,
    /// The host's public SSH key, as in its `.pub` file or as `ssh-keyscan` prints it. The key must be Ed25519 or
    /// ECDSA.
    #[schemars(length(min = 1, max = 4096))]
    pub host_key: String,
    /// The name of a Secret in the operator's namespace whose `ssh-privatekey` key holds the private key to log in
    /// with. The private key must be Ed25519 or ECDSA, and have no passphrase.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub credentials_secret: String,
    /// A confirmation that the host has been reinstalled. After you reinstall the host, set this field to the value of
    /// `status.lastUse`. Only then can a different cluster use the host.
    #[schemars(length(max = 16))]
    pub fresh_after: Option<String>,
}

/// The current and previous use of an SshHost.
#[windvane::status]
pub struct SshHostStatus {
    /// The Machine that is using the host. `uid` is the Machine's `status.id`.
    pub machine: Option<Reference>,
    /// The HostedCluster that has had root access to the host since the host was last installed. `uid` is the cluster's
    /// `status.id`. `name` is `(unknown)` if the host does not match what the operator recorded about it.
    pub used_by: Option<Reference>,
    /// The number of times that a Machine has released the host.
    pub uses: u32,
    /// A token that changes each time a Machine releases the host. Copy the token to `spec.freshAfter` after you
    /// reinstall the host.
    pub last_use: Option<String>,
    /// Whether the host may still have a kubelet that the operator installed.
    pub dirty: bool,
}
