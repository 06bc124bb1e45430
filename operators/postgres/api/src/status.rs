pub use windvane_stateful::binding::Binding;

/// The observed state of a `postgresql` cluster.
#[windvane::status]
pub struct PostgresqlStatus {
    /// The state of the cluster in one word, with the same values as in Zalando's operator.
    #[serde(rename = "PostgresClusterStatus")]
    pub phase: Option<Phase>,
    /// The PostgreSQL major version of the cluster's data.
    pub version: Option<String>,
    /// The name of the primary, the instance that accepts writes.
    pub primary: Option<String>,
    /// The number of instances, including the primary.
    pub replicas: u8,
    /// The number of instances that are serving, as the primary or as a replica that follows the primary.
    pub ready_replicas: u8,
    /// The state of each instance.
    pub members: Vec<MemberStatus>,
    /// The Secret with the superuser's connection details.
    pub binding: Option<Binding>,
    /// The name of the directory that holds this cluster's files in its archive. To clone from those files, set the new
    /// cluster's `spec.clone.uid` to this value.
    pub archive_uid: Option<String>,
}

/// The state of a cluster in one word.
#[windvane::schema]
#[derive(Copy)]
pub enum Phase {
    /// The cluster's data has not been initialized or copied yet.
    Creating,
    /// The cluster's data cannot be initialized or copied until a problem is fixed.
    CreateFailed,
    /// The cluster matches its manifest.
    Running,
    /// The operator is changing the cluster to match its manifest.
    Updating,
    /// Part of the manifest cannot be applied. The rest of the manifest is in effect.
    UpdateFailed,
    /// No instance is allowed to accept writes.
    SyncFailed,
    /// Any other value that Zalando's operator wrote.
    #[serde(other)]
    Invalid,
}

/// The observed state of one PostgreSQL instance.
#[windvane::schema]
pub struct MemberStatus {
    /// The name of the instance's pod.
    pub name: String,
    /// The current role or state of the instance.
    pub state: MemberState,
    /// A description of the instance's problem, if known.
    pub message: Option<String>,
}

/// The current role or state of a PostgreSQL instance.
#[windvane::schema]
#[derive(Copy)]
pub enum MemberState {
    /// The instance accepts writes. In a standby cluster, the instance replicates from the source server instead.
    Primary,
    /// The instance is a synchronous replica: it follows the primary, and commits wait for it.
    Synchronous,
    /// The instance is a replica that follows the primary.
    Replica,
    /// The instance is being copied, rewound or started.
    Joining,
    /// The instance does not respond, or is not running.
    Down,
}
