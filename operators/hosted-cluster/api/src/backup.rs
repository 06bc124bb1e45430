use windvane_stateful::store::Location;

use crate::{BackupPhase, NAME};

/// A HostedClusterBackup takes one backup of a HostedCluster's API objects and keys. Deleting the HostedClusterBackup
/// does not delete the backup's files.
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
    /// The name of the HostedCluster to back up.
    #[schemars(length(max = 40), regex(pattern = NAME))]
    pub cluster_name: String,
    /// The location where the backup is stored. The Secrets that this field names must be in the operator's namespace.
    pub to: Vault,
    /// The time limit of the etcd snapshot, in seconds from when the snapshot is requested. The backup fails if the
    /// snapshot has not succeeded by then.
    #[default(3600)]
    #[schemars(range(min = 1))]
    pub timeout_seconds: u32,
}

/// The location and passphrase of HostedCluster backups. The Secrets that it names must be in the operator's namespace.
#[windvane::schema]
#[rule(
    "self.?s3.?credentialsSecret.hasValue()",
    "give s3 with a credentialsSecret: a volume or an account would go with the cluster's namespace"
)]
pub struct Vault {
    /// The S3 bucket that holds the backups.
    #[serde(flatten)]
    pub location: Location,
    /// The name of a Secret in the operator's namespace whose `passphrase` key encrypts the cluster's keys in the
    /// backup. A backup cannot be restored without the passphrase.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub passphrase_secret: String,
}

/// The observed state of a HostedClusterBackup.
#[windvane::status]
pub struct HostedClusterBackupStatus {
    /// The progress of the backup.
    pub phase: BackupPhase,
    /// The path of the backup, relative to `spec.to.prefix`. Set once the backup is stored and has been read back.
    pub file: Option<String>,
    /// The reason why the backup failed.
    pub failure: Option<String>,
}
