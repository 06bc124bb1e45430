use std::collections::BTreeMap;

use windvane::k8s_openapi::{
    api::core::v1::ResourceRequirements,
    apimachinery::pkg::{apis::meta::v1::Time, util::intstr::IntOrString},
};
pub use windvane_stateful::binding::Binding;
use windvane_stateful::pods::PodSettings;

use crate::{Contents, Home, NAME, RecordStatus, Reference, SIZE};

/// A private, running copy of a DataImage. Deleting it deletes its data and its revisions.
#[windvane::resource(
    group = "copies.windvane.dev",
    version = "v1alpha1",
    status = DataContainerStatus,
    column("Image", string, ".status.image.name"),
    column("Revision", string, ".status.revision.name"),
    column("Expires", string, ".status.expiresAt"),
    open_to(view, edit)
)]
#[derive(Default)]
#[rule("has(self.pool) == has(oldSelf.pool)", "a copy cannot move")]
#[rule("self.?pods.?user.orValue(-1) == oldSelf.?pods.?user.orValue(-1)", "a copy's user cannot change")]
pub struct DataContainerSpec {
    /// An image's name or tag, or `namespace/name` for one that is shared. A tag is looked up once.
    #[schemars(length(max = 317), regex(pattern = "^([a-z0-9][-a-z0-9]*/)?[a-z0-9][-a-z0-9.]*$"))]
    #[rule("self == oldSelf", "a copy's image cannot change")]
    pub image: String,
    /// It is deleted this long after it was first created, such as `8h` or `90m`. Default: never.
    #[schemars(length(max = 32), regex(pattern = "^([0-9]+h)?([0-9]+m)?([0-9]+s)?$"))]
    #[rule(
        "self != '' && duration(self) > duration('0s') && duration(self) <= duration('87600h')",
        "give a time above zero, of at most ten years"
    )]
    pub lifetime: Option<String>,
    /// The engine's own settings. A change restarts it.
    #[schemars(extend("maxProperties" = 200))]
    #[rule(
        "self.all(name, name.matches('^[A-Za-z][A-Za-z0-9_.-]*$'))",
        "a setting's name has only letters, digits, `_`, `.` and `-`"
    )]
    pub settings: Option<BTreeMap<String, IntOrString>>,
    /// A Secret with the admin's `password`, and perhaps `username`. Default: a password for this copy alone.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub credentials_secret: Option<String>,
    /// Its DataPool. Default: the image's. The first copy in another pool waits until the image is sent there.
    #[schemars(length(max = 40), regex(pattern = NAME))]
    #[rule("self == oldSelf", "a copy cannot move")]
    pub pool: Option<String>,
    /// The most that its files may come to, with those that it shares. Default: the image's size and 10Gi.
    #[schemars(length(max = 16), regex(pattern = SIZE))]
    pub size: Option<String>,
    /// Its CPU and memory.
    pub resources: Option<ResourceRequirements>,
    /// How its pod is marked, and what it tolerates. It runs on its pool's node.
    pub pods: Option<PodSettings>,
}

/// What a copy is of, and what is being done to it.
#[windvane::status]
pub struct DataContainerStatus {
    /// The image that it was made from.
    pub image: Option<Origin>,
    /// Where it is.
    pub pool: Option<Home>,
    /// The revision that was last saved or loaded. A reset returns to it, or with none to the image.
    pub revision: Option<Reference>,
    /// How often its data has been set: 1 at first, and one more for each reset.
    pub epoch: u32,
    /// What the pool last confirmed.
    pub placed: Option<Placement>,
    /// The latest save or reset.
    pub operation: Option<Operation>,
    /// The pod that runs it.
    pub pod: Option<String>,
    /// The Secret that clients connect with.
    pub binding: Option<Binding>,
    /// When it is deleted.
    pub expires_at: Option<Time>,
    /// The pool's record of it.
    pub record: Option<RecordStatus>,
}

/// The image of a copy.
#[windvane::schema]
pub struct Origin {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its `status.record.id`, which is its UID until it is restored.
    pub uid: String,
    /// Its pool.
    pub pool: Home,
    /// What it holds.
    pub contents: Contents,
}

/// A volume in a pool.
#[windvane::schema]
#[derive(Copy)]
pub struct Placement {
    /// The epoch of its data.
    pub epoch: u32,
    /// The most that it may hold, in bytes.
    pub limit: u64,
    /// The user who owns its files.
    pub owner: Option<u32>,
}

/// A save or a reset that has had its turn.
#[windvane::schema]
pub struct Operation {
    /// The `status.record.id` of the DataRevision or the DataReset.
    pub uid: String,
    /// How far it is.
    pub stage: Stage,
    /// For a save, the revision before it; for a reset, the one that it loads. None is the image.
    pub revision: Option<Reference>,
    /// Why it failed.
    pub failure: Option<String>,
}

/// How far a save or a reset is.
#[windvane::schema]
#[derive(Copy)]
pub enum Stage {
    /// The snapshot is to be taken.
    Saving,
    /// The revision to load can no longer be deleted.
    Holding,
    /// The data is being replaced, and the engine started.
    Loading,
    /// Its own object may now say how it went.
    Ended,
}
