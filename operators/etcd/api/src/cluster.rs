use std::collections::BTreeMap;

use windvane::k8s_openapi::{
    api::core::v1::ResourceRequirements, apimachinery::pkg::util::intstr::IntOrString,
};
pub use windvane_stateful::binding::Binding;
use windvane_stateful::{pods::PodSettings, store::Location, volume::Storage};

/// A cluster of etcd, with mutual TLS and a volume for each member.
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
    /// How many members. Three outlast the loss of one, and five of two. An even number adds no safety.
    #[default(3)]
    #[schemars(range(min = 1, max = 9))]
    pub replicas: u8,
    /// The version of etcd, in quotes: "3.6" or "3.7", or a patch release such as "3.6.18". Without a
    /// patch, the cluster stays on the one that it has. It can rise by one minor version at a time.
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
    /// In place of the official image. It must hold that version, with `etcd` and `etcdutl` on its PATH.
    #[schemars(length(min = 1))]
    pub image: Option<String>,
    /// Each member's own volume.
    #[rule("quantity(self.size).compareTo(quantity('1Gi')) >= 0", "etcd needs at least 1Gi")]
    pub storage: Storage,
    /// Of each member. Default: it requests 100m of CPU and 256Mi of memory.
    pub resources: Option<ResourceRequirements>,
    /// etcd's own flags, without their dashes. `quota-backend-bytes` is by default a quarter of the volume, up
    /// to 8 GiB, and `auto-compaction-retention` is 1h.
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
    /// Where the pods run, and how they are marked.
    pub pods: Option<PodSettings>,
    /// The operator's image to take the members' agent from. Unset, a member takes the operator's current
    /// one whenever its pod is made for another reason.
    #[schemars(length(min = 1))]
    pub agent_image: Option<String>,
    /// A member whose node has been gone for this long is replaced, and its volume deleted.
    #[default(300)]
    #[schemars(range(min = 1))]
    pub replace_after_seconds: u32,
    /// When so many members have lost their data that quorum cannot return, rebuild from the freshest
    /// that is left, or else from the last backup. Writes that it had not applied are then gone.
    #[default(false)]
    pub recover_lost_quorum: bool,
    /// What a new cluster starts with.
    pub restore: Option<Restore>,
}

/// A snapshot to start from.
#[windvane::schema]
#[rule("has(self.backup) != has(self.from)", "give either backup or from")]
#[rule("has(self.from) == has(self.file)", "from and file go together")]
pub struct Restore {
    /// An EtcdBackup in this namespace.
    #[schemars(length(min = 1, max = 253))]
    pub backup: Option<String>,
    /// Where the snapshot is, if no EtcdBackup stands for it.
    pub from: Option<Location>,
    /// Its path there. `etcdctl snapshot save` makes such files too.
    #[schemars(length(min = 1, max = 1024))]
    pub file: Option<String>,
}

/// What the operator last saw of a cluster.
#[windvane::status]
pub struct EtcdClusterStatus {
    /// How many members vote.
    pub replicas: u8,
    /// How many of those serve.
    pub ready_replicas: u8,
    /// The oldest version that a member runs.
    pub version: Option<String>,
    /// The member that leads.
    pub leader: Option<String>,
    /// The members, and those that are coming or going.
    pub members: Vec<MemberStatus>,
    /// What clients connect with.
    pub binding: Option<Binding>,
    /// 0 until the cluster has formed, then 1, and one more for each recovery from lost quorum.
    pub epoch: u32,
    /// What this epoch started from, unless that was nothing.
    pub origin: Option<Origin>,
}

/// One member.
#[windvane::schema]
pub struct MemberStatus {
    /// Also that of its pod and of its claim.
    pub name: String,
    /// What it is doing.
    pub state: MemberState,
    /// Why it does not serve, where that is known.
    pub message: Option<String>,
}

/// What a member is doing.
#[windvane::schema]
#[derive(Copy)]
pub enum MemberState {
    /// It votes, and is up to date.
    Serving,
    /// It is in the cluster and has no vote yet.
    Learning,
    /// It has yet to join, or has left.
    Outside,
    /// It does not serve, and may well have its data.
    Down,
    /// Its data is gone.
    Lost,
}

/// Where a cluster's data came from.
#[windvane::schema]
pub struct Origin {
    /// A snapshot's path, or the member that was left.
    pub from: String,
    /// The revision of that data. Later writes are not in the cluster.
    pub revision: i64,
    /// The revision at which the cluster went on. It is far higher, so that watchers list afresh.
    pub resumed_revision: i64,
}
