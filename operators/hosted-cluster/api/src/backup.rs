use windvane_stateful::store::Location;

use crate::{BackupPhase, NAME};

/// One backup of a HostedCluster's objects and keys. Deleting this object leaves its files.
#[windvane::resource(
    group = "hosted.windvane.dev",
    version = "v1alpha1",
    cluster_scoped,
    status = HostedClusterBackupStatus,
    column("Cluster", string, ".spec.clusterName"),
    column("Phase", string, ".status.phase"),
    column("File", string, ".status.file"),
)]
#[rule("self == oldSelf", "a backup happens once: make another")]
pub struct HostedClusterBackupSpec {
    /// A HostedCluster.
    #[schemars(length(max = 40), regex(pattern = NAME))]
    pub cluster_name: String,
    /// Where it goes.
    pub to: Vault,
    /// It fails if etcd's snapshot has not succeeded this long after it was asked for.
    #[default(3600)]
    #[schemars(range(min = 1))]
    pub timeout_seconds: u32,
}

/// Where backups are kept. The Secrets that it names are in the operator's namespace.
#[windvane::schema]
#[rule(
    "self.?s3.?credentialsSecret.hasValue()",
    "give s3 with a credentialsSecret: a volume or an account would go with the cluster's namespace"
)]
pub struct Vault {
    /// The bucket.
    #[serde(flatten)]
    pub location: Location,
    /// A Secret whose `passphrase` seals the cluster's keys. Without it no backup can be restored.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub passphrase_secret: String,
}

/// How a backup went.
#[windvane::status]
pub struct HostedClusterBackupStatus {
    /// How far it is.
    pub phase: BackupPhase,
    /// Its path below the prefix, once it is stored and has been read back.
    pub file: Option<String>,
    /// Why it failed.
    pub failure: Option<String>,
}
