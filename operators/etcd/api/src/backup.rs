use windvane::k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windvane_stateful::store::Location;

/// One snapshot of an EtcdCluster. Deleting this object leaves the file.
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
    /// An EtcdCluster in this namespace.
    #[schemars(length(min = 1, max = 253))]
    #[rule("self == oldSelf", "a backup's cluster cannot change")]
    pub cluster_name: String,
    /// Where the file goes.
    #[rule("self == oldSelf", "a backup cannot move")]
    pub to: Location,
    /// It fails if it has not succeeded this long after it was made.
    #[default(3600)]
    #[schemars(range(min = 1))]
    pub timeout_seconds: u32,
    /// Setting this deletes the file.
    #[rule("self || !oldSelf", "the file of an expired backup may be gone already")]
    #[default(false)]
    pub expired: bool,
}

/// How a backup went.
#[windvane::status]
pub struct EtcdBackupStatus {
    /// How far it is.
    pub phase: BackupPhase,
    /// The file's path, below the prefix.
    pub file: Option<String>,
    /// Identifies the data that it is of: the UID that the EtcdCluster had at first. A cluster that is
    /// restored, or created again on the same volumes, keeps it.
    pub cluster_uid: Option<String>,
    /// What is in the file.
    pub snapshot: Option<Snapshot>,
    /// Why it failed.
    pub failure: Option<String>,
}

/// How far a backup is.
#[windvane::schema]
#[derive(Copy, Default)]
pub enum BackupPhase {
    /// It is being taken, or waits to be.
    #[default]
    Running,
    /// The file is stored, and has been read back.
    Succeeded,
    /// It will not be tried again.
    Failed,
    /// The file has been deleted.
    Expired,
}

/// A file that has been verified.
#[windvane::schema]
pub struct Snapshot {
    /// When etcd was asked for it.
    pub taken_at: Time,
    /// It has every write up to this revision, and may have later ones.
    pub revision: i64,
    /// The version of etcd that made it.
    pub version: String,
    /// Its size.
    pub bytes: u64,
    /// The SHA-256 of all but its last 32 bytes, which are that hash.
    pub sha256: String,
}

/// Makes EtcdBackups on a schedule, and expires the old ones. They stay when this object is deleted.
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
    /// An EtcdCluster in this namespace.
    #[schemars(length(min = 1, max = 253))]
    #[rule("self == oldSelf", "a schedule's cluster cannot change")]
    pub cluster_name: String,
    /// Cron's five fields, in UTC, or a name such as `@daily`. A time that was missed is made up once.
    #[schemars(length(min = 1, max = 256))]
    pub schedule: String,
    /// Where the files go.
    pub to: Location,
    /// How many that have succeeded to keep: those that were taken last. Those of an earlier cluster of
    /// the same name are counted apart.
    #[default(7)]
    #[schemars(range(min = 1, max = 1000))]
    pub keep: u16,
    /// How long each may take.
    #[default(3600)]
    #[schemars(range(min = 1))]
    pub timeout_seconds: u32,
    /// Starts no more backups.
    #[default(false)]
    pub suspend: bool,
}

/// What a schedule has done.
#[windvane::status]
pub struct EtcdBackupScheduleStatus {
    /// The latest time for which a backup was made.
    pub last_schedule_time: Option<Time>,
    /// When the latest that succeeded was taken.
    pub last_success_time: Option<Time>,
}
