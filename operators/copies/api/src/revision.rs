use windvane::k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::{Contents, Home, NAME, Phase, RecordStatus, Reference};

/// A save of a DataContainer. It holds all that was committed before this object was made.
#[windvane::resource(
    group = "copies.windvane.dev",
    version = "v1alpha1",
    status = DataRevisionStatus,
    column("Container", string, ".spec.container"),
    column("Parent", string, ".status.parent.name"),
    column("Note", string, ".spec.note"),
    open_to(view, edit)
)]
pub struct DataRevisionSpec {
    /// A DataContainer in this namespace.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    #[rule("self == oldSelf", "a revision's container cannot change")]
    pub container: String,
    /// What it is, for people.
    #[schemars(length(max = 1024))]
    pub note: Option<String>,
}

/// How a save went.
#[windvane::status]
pub struct DataRevisionStatus {
    /// How far it is.
    pub phase: Phase,
    /// Why it failed.
    pub failure: Option<String>,
    /// The `status.record.id` of its container, which is the container's UID until that is restored.
    pub container_uid: Option<String>,
    /// The revision that its container had last saved or loaded. None is the image.
    pub parent: Option<Reference>,
    /// When it was seen to be done.
    pub saved_at: Option<Time>,
    /// Where it is.
    pub pool: Option<Home>,
    /// What the image held that it comes from.
    pub contents: Option<Contents>,
    /// The epoch of its container when it was accepted.
    pub epoch: Option<u32>,
    /// The pool's record of it.
    pub record: Option<RecordStatus>,
}

/// Replaces a DataContainer's data, once. What was not saved is lost. Deleting this object undoes nothing.
#[windvane::resource(
    group = "copies.windvane.dev",
    version = "v1alpha1",
    status = DataResetStatus,
    column("Container", string, ".spec.container"),
    column("Revision", string, ".status.revision.name"),
    open_to(view, edit)
)]
#[rule("self == oldSelf", "a reset happens once: make another")]
#[rule("!has(self.revision) || !self.toImage", "give revision or toImage, and not both")]
pub struct DataResetSpec {
    /// A DataContainer in this namespace.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub container: String,
    /// One of its DataRevisions. Default: the one that it last saved or loaded, or else its image.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub revision: Option<String>,
    /// Goes back to the image, past every revision.
    #[default(false)]
    pub to_image: bool,
}

/// How a reset went.
#[windvane::status]
pub struct DataResetStatus {
    /// How far it is.
    pub phase: Phase,
    /// Why it failed.
    pub failure: Option<String>,
    /// The `status.record.id` of its container, which is the container's UID until that is restored.
    pub container_uid: Option<String>,
    /// The revision that was loaded. None is the image.
    pub revision: Option<Reference>,
    /// The pool of its container.
    pub pool: Option<Home>,
    /// The epoch of its container when it was accepted.
    pub epoch: Option<u32>,
    /// The pool's record of it.
    pub record: Option<RecordStatus>,
}
