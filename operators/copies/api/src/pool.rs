use windvane_stateful::pods::PodSettings;

use crate::{NAME, SIZE};

/// The pool of whatever names none. It is made when it is first needed.
pub const DEFAULT_POOL: &str = "default";

/// A DataPool is a copy-on-write file system that stores DataImages and DataContainers, and is mounted on one node at a
/// time. DataPools are for administrators, because the agent pod that manages a pool is privileged.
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
    /// The size of the pool, such as `200Gi`. A pool can grow, but never shrinks, and a pool on a block device uses the
    /// whole device. Default: 50Gi.
    #[schemars(length(max = 16), regex(pattern = SIZE))]
    #[rule("quantity(self).compareTo(quantity('1G')) >= 0", "a pool needs at least 1G")]
    pub size: Option<String>,
    /// The PVC that stores the pool, as a single file. If neither `volume` nor `node` is set, the operator creates a
    /// PVC of the default StorageClass.
    #[rule("self == oldSelf", "a pool cannot move")]
    pub volume: Option<PoolClaim>,
    /// The directory or block device on a node that stores the pool, instead of a PVC.
    #[rule("self == oldSelf", "a pool cannot move")]
    pub node: Option<NodePath>,
    /// The container image of the pool's agent pod, which must contain `btrfs`, `mkfs.btrfs`, `mount`, `umount` and
    /// `losetup`. Default: `docker:28-dind`, an official image that contains these tools.
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
    /// Scheduling settings, labels and annotations for the pool's agent pod.
    pub pods: Option<PodSettings>,
}

/// The PVC that stores a pool as a single file. The PVC is in the namespace that the operator uses for pools.
#[windvane::schema]
#[rule("!has(self.claimName) || !has(self.storageClassName)", "a claim that exists has its class already")]
pub struct PoolClaim {
    /// The name of an existing PVC, in the namespace that the operator uses for pools. The PVC is kept when the
    /// DataPool is deleted.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub claim_name: Option<String>,
    /// The StorageClass of the PVC that the operator creates. Cannot be set together with `claimName`.
    #[schemars(length(max = 253))]
    pub storage_class_name: Option<String>,
}

/// A directory or block device on a node.
#[windvane::schema]
pub struct NodePath {
    /// The name of the node that stores the pool.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub name: String,
    /// The path on the node: either a directory, in which the pool is stored as a single file, or a blank block device
    /// under `/dev`.
    #[schemars(length(max = 512), regex(pattern = "^/[^/]"))]
    pub path: String,
}

/// The observed state of a DataPool.
#[windvane::status]
pub struct DataPoolStatus {
    /// The namespace that contains the pool's agent pod, keys and PVC.
    pub namespace: Option<String>,
    /// The name of the node on which the pool is mounted. All DataContainers in the pool run on this node.
    pub node: Option<String>,
    /// The value of the `kubernetes.io/hostname` label of the pool's node.
    pub hostname: Option<String>,
    /// The UUID of the pool's file system. Once this field is set, the operator never formats the pool's storage again.
    pub filesystem: Option<String>,
    /// The address of the pool's agent pod. Set only while the agent responds.
    pub agent: Option<String>,
    /// The total size of the pool.
    pub capacity: Option<String>,
    /// The free space in the pool, rounded down to two significant digits.
    pub free: Option<String>,
    /// The IDs of the DataContainers and DataImage builds that have reached a quota, and therefore refuse writes.
    pub full_volumes: Option<Vec<String>>,
    /// The btrfs subvolumes in the pool that no object refers to, up to 100 entries. The operator does not delete these
    /// subvolumes.
    pub unreferenced: Option<Vec<UnreferencedSubvolume>>,
}

/// A btrfs subvolume whose object was orphaned, or has not been restored.
#[windvane::schema]
pub struct UnreferencedSubvolume {
    /// The path of the subvolume in the pool.
    pub path: String,
    /// The kind of the object that the subvolume belonged to, if the pool has a record of that object.
    pub kind: Option<String>,
    /// The namespace of the object that the subvolume belonged to.
    pub namespace: Option<String>,
    /// The name of the object that the subvolume belonged to.
    pub name: Option<String>,
}

/// A reference to the DataPool that stores an object's data.
#[windvane::schema]
pub struct Home {
    /// The name of the DataPool.
    pub name: String,
    /// The UUID of the DataPool's file system. A later DataPool with the same name has a different file system.
    pub filesystem: String,
}
