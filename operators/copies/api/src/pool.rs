use windvane_stateful::pods::PodSettings;

use crate::{NAME, SIZE};

/// The pool of whatever names none. It is made when it is first needed.
pub const DEFAULT_POOL: &str = "default";

/// Where images and copies are kept: a copy-on-write file system, on one node at a time. It is for admins,
/// since its agent is privileged.
#[windvane::resource(
    group = "copies.windvane.dev",
    version = "v1alpha1",
    cluster_scoped,
    status = DataPoolStatus,
    rule("self.metadata.name.size() <= 40 && !self.metadata.name.contains('.')", "a pool's name has at most 40 characters, and no dot"),
    column("Node", string, ".status.node"),
    column("Capacity", string, ".status.capacity"),
    column("Free", string, ".status.free"),
)]
#[derive(Default)]
#[rule("!has(self.volume) || !has(self.node)", "give volume or node, and not both")]
#[rule(
    "has(self.volume) == has(oldSelf.volume) && has(self.node) == has(oldSelf.node)",
    "a pool cannot move"
)]
pub struct DataPoolSpec {
    /// How large it is, such as `200Gi`. It can grow, and never shrinks. A device is used whole. Default: 50Gi.
    #[schemars(length(max = 16), regex(pattern = SIZE))]
    #[rule("quantity(self).compareTo(quantity('1G')) >= 0", "a pool needs at least 1G")]
    pub size: Option<String>,
    /// On a PersistentVolumeClaim. Default: a new one, of the default class.
    #[rule("self == oldSelf", "a pool cannot move")]
    pub volume: Option<PoolClaim>,
    /// On a node's own disk.
    #[rule("self == oldSelf", "a pool cannot move")]
    pub node: Option<NodePath>,
    /// The agent's image, which must have `btrfs`, `mkfs.btrfs`, `mount`, `umount` and `losetup`.
    /// Default: `docker:28-dind`, an official image that has them.
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    /// Where the agent may run, and how it is marked.
    pub pods: Option<PodSettings>,
}

/// A claim in the pools' namespace. The pool is one file on it.
#[windvane::schema]
#[rule("!has(self.claimName) || !has(self.storageClassName)", "a claim that exists has its class already")]
pub struct PoolClaim {
    /// One that exists. It stays when the pool is deleted.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub claim_name: Option<String>,
    /// The StorageClass of a new one.
    #[schemars(length(max = 253))]
    pub storage_class_name: Option<String>,
}

/// A place on a node.
#[windvane::schema]
pub struct NodePath {
    /// The node.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub name: String,
    /// A folder, in which the pool is one file; or below `/dev`, a blank block device.
    #[schemars(length(max = 512), regex(pattern = "^/[^/]"))]
    pub path: String,
}

/// What a pool has.
#[windvane::status]
pub struct DataPoolStatus {
    /// Where its agent, its keys and its claim are.
    pub namespace: Option<String>,
    /// The node that has it, and so all its copies.
    pub node: Option<String>,
    /// That node's label `kubernetes.io/hostname`.
    pub hostname: Option<String>,
    /// The UUID of its file system. Once this is set, nothing is formatted again.
    pub filesystem: Option<String>,
    /// The address of its agent, while that answers.
    pub agent: Option<String>,
    /// Its size.
    pub capacity: Option<String>,
    /// What is left of that, rounded down to two digits.
    pub free: Option<String>,
    /// The IDs of the copies and builds that have reached a quota, and so refuse writes.
    pub full_volumes: Option<Vec<String>>,
    /// The subvolumes that no object refers to, at most 100 of them. The operator keeps them.
    pub unreferenced: Option<Vec<UnreferencedSubvolume>>,
}

/// A subvolume whose object was orphaned, or has not been restored.
#[windvane::schema]
pub struct UnreferencedSubvolume {
    /// Its path in the pool.
    pub path: String,
    /// The kind of the object that had it, if the pool has a record of that object.
    pub kind: Option<String>,
    /// That object's namespace.
    pub namespace: Option<String>,
    /// That object's name.
    pub name: Option<String>,
}

/// The pool that holds something.
#[windvane::schema]
pub struct Home {
    /// Its name.
    pub name: String,
    /// Its file system. A later pool of that name has another.
    pub filesystem: String,
}
