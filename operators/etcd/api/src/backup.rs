use windvane::k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windvane_stateful::store::Location;

/// An EtcdBackup takes one snapshot of an EtcdCluster. Deleting the EtcdBackup does not delete the snapshot file.
#[windvane::resource(
    group = "etcd.windvane.dev",
    version = "v1alpha1",
    status = EtcdBackupStatus,
    column("Cluster", string, ".spec.clusterName"),
    column("Phase", string, ".status.phase"),
    column("Revision", integer, ".status.snapshot.revision"),
    column("Taken", date, ".status.snapshot.takenAt"),
    open_to(view, edit)
)]
pub struct EtcdBackupSpec {
    /// The name of the EtcdCluster to back up, in the same namespace.
    #[schemars(length(min = 1, max = 253))]
    #[rule("self == oldSelf", "a backup's cluster cannot change")]
    pub cluster_name: String,
    /// The location where the snapshot file is stored.
    #[rule("self == oldSelf", "a backup cannot move")]
    pub to: Location,
    /// The time limit of the backup, in seconds from the creation of the EtcdBackup. The backup fails if it has not
    /// succeeded by then.
    #[default(3600)]
    #[schemars(range(min = 1))]
    pub timeout_seconds: u32,
    /// Whether the backup has expired. Setting this field to true deletes the snapshot file, and cannot be undone.
    #[rule("self || !oldSelf", "the file of an expired backup may be gone already")]
    #[default(false)]
    pub expired: bool,
}

/// The observed state of an EtcdBackup.
#[windvane::status]
pub struct EtcdBackupStatus {
    /// The progress of the backup.
    pub phase: BackupPhase,
    /// The path of the snapshot file, relative to `spec.to.prefix`.
    pub file: Option<String>,
    /// The UID that the EtcdCluster had when it was first created, which identifies the data that was backed up. A
    /// cluster that is restored, or created again on the same volumes, keeps this ID.
    pub cluster_uid: Option<String>,
    /// Details of the snapshot in the file.
    pub snapshot: Option<Snapshot>,
    /// The reason why the backup failed.
    pub failure: Option<String>,
}

/// The progress of a backup.
#[windvane::schema]
#[derive(Copy, Default)]
pub enum BackupPhase {
    /// The backup is in progress, or is waiting to start.
    #[default]
    Running,
    /// The snapshot file is stored, and has been verified by reading it back.
    Succeeded,
    /// The backup has failed, and will not be retried.
    Failed,
    /// The snapshot file has been deleted.
    Expired,
}

/// Details of a snapshot file that has been verified.
#[windvane::schema]
pub struct Snapshot {
    /// The time when the snapshot was requested from etcd.
    pub taken_at: Time,
    /// The etcd revision of the snapshot. The snapshot contains every write up to this revision, and may contain later
    /// writes.
    pub revision: i64,
    /// The version of etcd that created the snapshot.
    pub version: String,
    /// The size of the snapshot file, in bytes.
    pub bytes: u64,
    /// The SHA-256 hash of the snapshot file without its last 32 bytes. Those 32 bytes contain the same hash.
    pub sha256: String,
}

/// An EtcdBackupSchedule creates EtcdBackups on a schedule, and expires old ones. Deleting the schedule does not delete
/// its EtcdBackups.
#[windvane::resource(
    group = "etcd.windvane.dev",
    version = "v1alpha1",
    status = EtcdBackupScheduleStatus,
    column("Cluster", string, ".spec.clusterName"),
    column("Schedule", string, ".spec.schedule"),
    column("Last success", date, ".status.lastSuccessTime"),
    open_to(view, edit)
)]
pub struct EtcdBackupScheduleSpec {
    /// The name of the EtcdCluster to back up, in the same namespace.
    #[schemars(length(min = 1, max = 253))]
    #[rule("self == oldSelf", "a schedule's cluster cannot change")]
    pub cluster_name: String,
    /// The backup schedule, as a five-field cron expression in UTC or a name such as `@daily`. If scheduled times are
    /// missed, the operator takes one backup to catch up.
    #[schemars(length(min = 1, max = 256))]
    pub schedule: String,
    /// The location where the snapshot files are stored.
    pub to: Location,
    /// The number of successful backups to keep. The most recently taken backups are kept, and older ones expire.
    /// Backups of an earlier cluster with the same name but other data are counted separately.
    #[default(7)]
    #[schemars(range(min = 1, max = 1000))]
    pub keep: u16,
    /// The time limit of each backup, in seconds.
    #[default(3600)]
    #[schemars(range(min = 1))]
    pub timeout_seconds: u32,
    /// Whether the schedule is suspended. A suspended schedule starts no new backups.
    #[default(false)]
    pub suspend: bool,
}

/// The observed state of an EtcdBackupSchedule.
#[windvane::status]
pub struct EtcdBackupScheduleStatus {
    /// The most recent scheduled time for which an EtcdBackup was created.
    pub last_schedule_time: Option<Time>,
    /// The time when the most recent successful backup was taken.
    pub last_success_time: Option<Time>,
}
