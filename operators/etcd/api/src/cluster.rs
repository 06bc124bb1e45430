use std::collections::BTreeMap;

use windvane::k8s_openapi::{
    api::core::v1::ResourceRequirements, apimachinery::pkg::util::intstr::IntOrString,
};
pub use windvane_stateful::binding::Binding;
use windvane_stateful::{pods::PodSettings, store::Location, volume::Storage};

/// An EtcdCluster runs an etcd cluster with mutual TLS and one PVC for each member.
#[windvane::resource(
    group = "etcd.windvane.dev",
    version = "v1alpha1",
    status = EtcdClusterStatus,
    shortname = "etcd",
    column("Replicas", integer, ".spec.replicas"),
    column("Serving", integer, ".status.readyReplicas"),
    column("Version", string, ".status.version"),
    column("Leader", string, ".status.leader"),
    scale(".spec.replicas", ".status.replicas"),
    open_to(view, edit),
    rule(
        "!has(self.spec.restore) || has(oldSelf.spec.restore) && self.spec.restore == oldSelf.spec.restore || !has(oldSelf.status) || !has(oldSelf.status.epoch) || oldSelf.status.epoch == 0",
        "this cluster has data, and a restore makes a new cluster"
    )
)]
pub struct EtcdClusterSpec {
    /// The number of etcd members. Three members tolerate the loss of one, and five tolerate the loss of two. An even
    /// number adds no fault tolerance.
    #[default(3)]
    #[schemars(range(min = 1, max = 9))]
    pub replicas: u8,
    /// The etcd version, as a quoted string: `"3.6"`, `"3.7"`, or a patch release such as `"3.6.18"`. Without a patch
    /// number, the cluster stays on the patch release that it already runs. You can upgrade by one minor version at a
    /// time.
    #[default("3.6")]
    #[schemars(length(max = 9), regex(pattern = r"^3\.[0-9]{1,2}(\.[0-9]{1,3})?$"))]
    #[rule("self.split('.')[1] in ['6', '7']", "etcd 3.6 and 3.7 are supported")]
    #[rule("!self.matches('^3[.]6[.]([0-9]|10)$')", "etcd before 3.6.11 could not be upgraded to 3.7")]
    #[rule(
        "int(self.split('.')[1]) >= int(oldSelf.split('.')[1])",
        "etcd cannot go back to an earlier minor version"
    )]
    #[rule("int(self.split('.')[1]) <= int(oldSelf.split('.')[1]) + 1", "etcd cannot skip a minor version")]
    pub version: String,
    /// A container image to use instead of the official etcd image. The image must contain the etcd version in
    /// `spec.version`, with `etcd` and `etcdutl` on its `PATH`.
    #[schemars(length(min = 1))]
    pub image: Option<String>,
    /// The persistent storage of the cluster, with one PVC for each member.
    #[rule("quantity(self.size).compareTo(quantity('1Gi')) >= 0", "etcd needs at least 1Gi")]
    pub storage: Storage,
    /// The compute resources of each member. Default: requests of 100m of CPU and 256Mi of memory.
    pub resources: Option<ResourceRequirements>,
    /// Command-line flags for etcd, without the leading dashes. `quota-backend-bytes` defaults to a quarter of the
    /// volume's size, up to 8 GiB. `auto-compaction-retention` defaults to `1h`.
    #[schemars(extend("maxProperties" = 32))]
    #[rule(
        "self.all(flag, flag in ['auto-compaction-mode', 'auto-compaction-retention', 'backend-batch-interval', 'backend-batch-limit', 'compaction-batch-limit', 'compaction-sleep-interval', 'election-timeout', 'grpc-keepalive-interval', 'grpc-keepalive-min-time', 'grpc-keepalive-timeout', 'heartbeat-interval', 'log-level', 'max-concurrent-streams', 'max-request-bytes', 'max-txn-ops', 'max-wals', 'metrics', 'quota-backend-bytes', 'snapshot-count', 'tls-min-version', 'warning-apply-duration', 'warning-unary-request-duration', 'watch-progress-notify-interval'])",
        "only these can be set: auto-compaction-mode, auto-compaction-retention, backend-batch-interval, backend-batch-limit, compaction-batch-limit, compaction-sleep-interval, election-timeout, grpc-keepalive-interval, grpc-keepalive-min-time, grpc-keepalive-timeout, heartbeat-interval, log-level, max-concurrent-streams, max-request-bytes, max-txn-ops, max-wals, metrics, quota-backend-bytes, snapshot-count, tls-min-version, warning-apply-duration, warning-unary-request-duration, watch-progress-notify-interval"
    )]
    #[rule(
        "!('auto-compaction-mode' in self) || 'auto-compaction-retention' in self",
        "auto-compaction-mode needs auto-compaction-retention"
    )]
    pub settings: Option<BTreeMap<String, IntOrString>>,
    /// Scheduling settings, labels and annotations for the members' pods.
    pub pods: Option<PodSettings>,
    /// The operator image that provides the agent, the process that manages etcd in each pod. If unset, a member gets
    /// the running operator's agent the next time its pod is recreated for another reason.
    #[schemars(length(min = 1))]
    pub agent_image: Option<String>,
    /// The number of seconds that a member's node may be unavailable before the operator replaces the member and
    /// deletes its PVC.
    #[default(300)]
    #[schemars(range(min = 1))]
    pub replace_after_seconds: u32,
    /// Whether the operator rebuilds the cluster when so many members have lost their data that quorum cannot return.
    /// The operator rebuilds from the most up-to-date surviving member, or else from the last backup. Writes that this
    /// member or backup does not have are lost.
    #[default(false)]
    pub recover_lost_quorum: bool,
    /// The snapshot from which a new cluster is restored.
    pub restore: Option<Restore>,
}

/// The snapshot from which a new cluster is restored.
#[windvane::schema]
#[rule("has(self.backup) != has(self.from)", "give either backup or from")]
#[rule("has(self.from) == has(self.file)", "from and file go together")]
pub struct Restore {
    /// The name of the EtcdBackup to restore, in the same namespace. Set exactly one of `backup` and `from`.
    #[schemars(length(min = 1, max = 253))]
    pub backup: Option<String>,
    /// The location of the snapshot file, for a snapshot that has no EtcdBackup. Set `file` too.
    pub from: Option<Location>,
    /// The path of the snapshot file in the location that `from` specifies. Files from `etcdctl snapshot save` can be
    /// restored too.
    #[schemars(length(min = 1, max = 1024))]
    pub file: Option<String>,
}

/// The observed state of an EtcdCluster.
#[windvane::status]
pub struct EtcdClusterStatus {
    /// The number of voting members.
    pub replicas: u8,
    /// The number of voting members that are serving.
    pub ready_replicas: u8,
    /// The oldest etcd version that any member runs.
    pub version: Option<String>,
    /// The name of the member that is the leader.
    pub leader: Option<String>,
    /// The members of the cluster, including members that are joining or leaving.
    pub members: Vec<MemberStatus>,
    /// The Secret that clients connect with.
    pub binding: Option<Binding>,
    /// The number of times that the cluster has formed. The epoch is 0 until the cluster first forms, then 1, and
    /// increases by one with each recovery from lost quorum.
    pub epoch: u32,
    /// The source of the data that the cluster was last restored or rebuilt from. Unset if the current `status.epoch`
    /// started with no data.
    pub origin: Option<Origin>,
}

/// The observed state of one etcd member.
#[windvane::schema]
pub struct MemberStatus {
    /// The name of the member, which is also the name of its pod and its PVC.
    pub name: String,
    /// The current state of the member.
    pub state: MemberState,
    /// The reason why the member is not serving, if known.
    pub message: Option<String>,
}

/// The current state of an etcd member.
#[windvane::schema]
#[derive(Copy)]
pub enum MemberState {
    /// The member votes, and is up to date.
    Serving,
    /// The member is a learner: it has joined the cluster, but does not vote yet.
    Learning,
    /// The member has not joined the cluster yet, or has left it.
    Outside,
    /// The member is not serving, but may still have its data.
    Down,
    /// The member has lost its data.
    Lost,
}

/// The source of the data that a cluster was restored or rebuilt from.
#[windvane::schema]
pub struct Origin {
    /// The path of the snapshot, or the name of the surviving member, that the data came from.
    pub from: String,
    /// The etcd revision of the restored data. Writes after this revision are not in the cluster.
    pub revision: i64,
    /// The etcd revision at which the cluster resumed. It is far higher than `revision`, so that watch clients list
    /// their keys again.
    pub resumed_revision: i64,
}
