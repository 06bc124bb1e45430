use std::collections::BTreeMap;

use windvane::k8s_openapi::{
    api::core::v1::ResourceRequirements,
    apimachinery::pkg::{apis::meta::v1::Time, util::intstr::IntOrString},
};
pub use windvane_stateful::binding::Binding;
use windvane_stateful::pods::PodSettings;

use crate::{Contents, Home, NAME, RecordStatus, Reference, SIZE};

/// A DataContainer is a private, running copy of the database in a DataImage. Deleting a DataContainer deletes its data
/// and its DataRevisions.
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
    /// The name or tag of the DataImage to copy, or `namespace/name` for a DataImage that another namespace shares. A
    /// tag is resolved only once, when the copy is created.
    #[schemars(length(max = 317), regex(pattern = "^([a-z0-9][-a-z0-9]*/)?[a-z0-9][-a-z0-9.]*$"))]
    #[rule("self == oldSelf", "a copy's image cannot change")]
    pub image: String,
    /// The time after its first creation at which the DataContainer is deleted, such as `8h` or `90m`. Default: the
    /// DataContainer does not expire.
    #[schemars(length(max = 32), regex(pattern = "^([0-9]+h)?([0-9]+m)?([0-9]+s)?$"))]
    #[rule(
        "self != '' && duration(self) > duration('0s') && duration(self) <= duration('87600h')",
        "give a time above zero, of at most ten years"
    )]
    pub lifetime: Option<String>,
    /// Configuration parameters for the database engine. Changing them restarts the database.
    #[schemars(extend("maxProperties" = 200))]
    #[rule(
        "self.all(name, name.matches('^[A-Za-z][A-Za-z0-9_.-]*$'))",
        "a setting's name has only letters, digits, `_`, `.` and `-`"
    )]
    pub settings: Option<BTreeMap<String, IntOrString>>,
    /// The name of a Secret with the database admin's `password` and, optionally, `username`. Default: a password that
    /// is unique to this DataContainer.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub credentials_secret: Option<String>,
    /// The name of the DataPool that stores the DataContainer. Default: the DataImage's pool. The first copy in a
    /// different pool waits until the DataImage has been transferred to that pool.
    #[schemars(length(max = 40), regex(pattern = NAME))]
    #[rule("self == oldSelf", "a copy cannot move")]
    pub pool: Option<String>,
    /// The maximum size of the DataContainer's files, including data that it shares with its DataImage or
    /// DataRevisions. Default: the DataImage's size plus 10Gi.
    #[schemars(length(max = 16), regex(pattern = SIZE))]
    pub size: Option<String>,
    /// The compute resources of the database's pod.
    pub resources: Option<ResourceRequirements>,
    /// Labels, annotations, tolerations and other settings for the database's pod. The pod always runs on its
    /// DataPool's node.
    pub pods: Option<PodSettings>,
}

/// The observed state of a DataContainer.
#[windvane::status]
pub struct DataContainerStatus {
    /// The DataImage that the DataContainer was created from.
    pub image: Option<Origin>,
    /// The DataPool that stores the DataContainer's data.
    pub pool: Option<Home>,
    /// The DataRevision that was last saved or loaded. By default, a DataReset returns to this revision, or to the
    /// DataImage if this field is unset.
    pub revision: Option<Reference>,
    /// The number of times that the DataContainer's data has been loaded. The epoch starts at 1, and increases by one
    /// with each reset.
    pub epoch: u32,
    /// The state of the DataContainer's volume, as last confirmed by the DataPool.
    pub placed: Option<Placement>,
    /// The most recent save (DataRevision) or reset (DataReset) of the DataContainer.
    pub operation: Option<Operation>,
    /// The name of the pod that runs the database.
    pub pod: Option<String>,
    /// The Secret that clients connect with.
    pub binding: Option<Binding>,
    /// The time when the DataContainer will be deleted.
    pub expires_at: Option<Time>,
    /// The record that the DataPool keeps of this DataContainer, by which a restored DataContainer finds its data.
    pub record: Option<RecordStatus>,
}

/// The DataImage that a DataContainer was created from.
#[windvane::schema]
pub struct Origin {
    /// The namespace of the DataImage.
    pub namespace: String,
    /// The name of the DataImage.
    pub name: String,
    /// The `status.record.id` of the DataImage. It equals the DataImage's UID, unless the DataImage has been restored.
    pub uid: String,
    /// The DataPool that stores the DataImage.
    pub pool: Home,
    /// The engine, version and size of the database in the DataImage.
    pub contents: Contents,
}

/// The state of a DataContainer's volume in a DataPool.
#[windvane::schema]
#[derive(Copy)]
pub struct Placement {
    /// The `status.epoch` of the DataContainer that the volume's data belongs to.
    pub epoch: u32,
    /// The maximum size of the volume, in bytes.
    pub limit: u64,
    /// The ID of the user who owns the volume's files.
    pub owner: Option<u32>,
}

/// A save (DataRevision) or reset (DataReset) that a DataContainer has started.
#[windvane::schema]
pub struct Operation {
    /// The `status.record.id` of the DataRevision or DataReset that requested the operation.
    pub uid: String,
    /// The progress of the save or reset.
    pub stage: Stage,
    /// For a save, the previous DataRevision. For a reset, the DataRevision to load. If unset, the DataImage takes the
    /// place of that revision.
    pub revision: Option<Reference>,
    /// The reason why the save or reset failed.
    pub failure: Option<String>,
}

/// The progress of a save or reset.
#[windvane::schema]
#[derive(Copy)]
pub enum Stage {
    /// The snapshot has not been taken yet.
    Saving,
    /// The DataRevision to load is now protected from deletion.
    Holding,
    /// The data is being replaced, and the database engine is being started.
    Loading,
    /// The operation has ended, and its DataRevision or DataReset can report the result.
    Ended,
}
