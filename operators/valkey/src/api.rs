//! The ValkeyCluster kind.

use std::collections::BTreeMap;

use windvane::k8s_openapi::{
    api::core::v1::ResourceRequirements, apimachinery::pkg::util::intstr::IntOrString,
};
use windvane_stateful::{binding::Binding, pods::PodSettings, volume::Storage};

/// A ValkeyCluster runs Valkey in cluster mode, with TLS and a password. Redis Cluster clients can connect to it.
#[windvane::resource(
    group = "valkey.windvane.dev",
    version = "v1alpha1",
    status = ValkeyClusterStatus,
    shortname = "valkey",
    column("Shards", integer, ".spec.shards"),
    column("Replicas", integer, ".spec.replicasPerShard"),
    column("Slots to move", integer, ".status.slotsToMove"),
    column("Version", string, ".status.version"),
    scale(".spec.shards", ".status.shards"),
    open_to(view, edit),
    rule("has(self.spec.storage) == has(oldSelf.spec.storage)", "storage cannot be added or removed")
)]
pub struct ValkeyClusterSpec {
    /// The number of shards. Each shard has one primary, and the primaries share the 16,384 hash slots. With fewer than
    /// three shards, only the operator can replace a primary that crashes.
    #[default(3)]
    #[schemars(range(min = 1, max = 100))]
    pub shards: u8,
    /// The number of replicas in each shard, in addition to the primary. The members of a shard run on different nodes,
    /// unless `shareNodes` is true.
    #[default(1)]
    #[schemars(range(max = 4))]
    pub replicas_per_shard: u8,
    /// Whether members of the same shard may run on the same node. Set this field if the Kubernetes cluster has fewer
    /// nodes than a shard has members.
    #[default(false)]
    pub share_nodes: bool,
    /// The Valkey version, as a quoted string such as `"9.1"` or `"9.1.0"`. The value is used as the tag of the
    /// official image.
    #[default("9.1")]
    #[schemars(length(max = 9), regex(pattern = r"^[0-9]{1,2}\.[0-9]{1,2}(\.[0-9]{1,3})?$"))]
    #[rule("self.startsWith('9.')", "Valkey 9 is supported")]
    #[rule(
        "int(self.split('.')[1]) >= int(oldSelf.split('.')[1])",
        "Valkey cannot go back to an earlier minor version"
    )]
    pub version: String,
    /// A container image to use instead of the official Valkey image. The image must have `valkey-server` on its
    /// `PATH`.
    #[schemars(length(min = 1))]
    pub image: Option<String>,
    /// The persistent storage of the cluster, with one PVC for each member. Without storage the cluster is a cache: if
    /// all members of a shard stop, the shard comes back empty.
    pub storage: Option<Storage>,
    /// The compute resources of each member. Default: requests of 100m of CPU and 256Mi of memory.
    pub resources: Option<ResourceRequirements>,
    /// Valkey configuration parameters, except those for addresses, files, users and modules. `maxmemory` defaults to
    /// 70% of the memory limit. Quote the values `"yes"` and `"no"`.
    #[schemars(extend("maxProperties" = 32))]
    #[rule(
        "self.all(name, name.matches('^(maxmemory|maxclients|timeout|tcp-keepalive|appendfsync|auto-aof-|no-appendfsync|notify-|lazyfree-|active|hash-max-|list-|set-max-|zset-|stream-|hll-|io-threads|hz|loglevel|slowlog-|commandlog-|latency-|lfu-|min-replicas-|repl-backlog-|repl-timeout|client-|proto-|busy-|tracking-|cluster-node-timeout|cluster-require-|cluster-allow-reads-)[a-z-]*$'))",
        "a setting is unknown, or is the operator's to make: the manual lists those that can be set"
    )]
    pub settings: Option<BTreeMap<String, IntOrString>>,
    /// Scheduling settings, labels and annotations for the members' pods.
    pub pods: Option<PodSettings>,
    /// The operator image that provides the agent, the process that manages Valkey in each pod. If unset, a member gets
    /// the running operator's agent the next time its pod is recreated for another reason.
    #[schemars(length(min = 1))]
    pub agent_image: Option<String>,
    /// The number of seconds that a member's node may be unavailable before the operator replaces the member. A member
    /// is not replaced while its volume may hold the most recent copy of the shard's data.
    #[default(300)]
    #[schemars(range(min = 1))]
    pub replace_after_seconds: u32,
    /// Whether the operator serves a shard's hash slots again, with no data, after all volumes of the shard are lost. A
    /// cluster without `storage` always does so.
    #[default(false)]
    pub recover_lost_shards: bool,
}

/// The observed state of a ValkeyCluster.
#[windvane::status]
pub struct ValkeyClusterStatus {
    /// The number of shards that own hash slots.
    pub shards: u8,
    /// The number of hash slots that must still move before the shards are balanced.
    pub slots_to_move: u16,
    /// The oldest Valkey version that any member runs.
    pub version: Option<String>,
    /// The members of the cluster, including members that are joining or leaving.
    pub members: Vec<MemberStatus>,
    /// The Secret that clients connect with.
    pub binding: Option<Binding>,
    /// Whether the cluster has ever served all hash slots. Once this field is true, a slot without an owner means that
    /// data was lost.
    pub formed: bool,
}

/// The observed state of one Valkey member.
#[windvane::schema]
pub struct MemberStatus {
    /// The name of the member, which is also the name of its pod and its PVC.
    pub name: String,
    /// The current role or state of the member.
    pub state: MemberState,
    /// The hash slots for which the member is the primary, such as `0-5460`.
    pub slots: Option<String>,
    /// The reason why the member is not serving, if known.
    pub message: Option<String>,
}

/// The current role or state of a Valkey member.
#[windvane::schema]
#[derive(Copy)]
pub enum MemberState {
    /// The member accepts its shard's writes.
    Primary,
    /// The member replicates from its shard's primary.
    Replica,
    /// The member has not finished copying its primary's data, or has lost its connection to the primary.
    Syncing,
    /// The member is running, but has no role in the cluster yet.
    Outside,
    /// The member does not respond.
    Down,
}
