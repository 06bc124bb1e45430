use windvane::k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::{Contents, Home, NAME, Phase, RecordStatus, Reference};

/// A DataRevision saves a snapshot of a DataContainer's data. The snapshot contains everything that was committed
/// before the DataRevision was created.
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
    /// The name of the DataContainer to save, in the same namespace.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    #[rule("self == oldSelf", "a revision's container cannot change")]
    pub container: String,
    /// A free-form description of the revision.
    #[schemars(length(max = 1024))]
    pub note: Option<String>,
}

/// The observed state of a DataRevision.
#[windvane::status]
pub struct DataRevisionStatus {
    /// The progress of the save.
    pub phase: Phase,
    /// The reason why the save failed.
    pub failure: Option<String>,
    /// The `status.record.id` of the DataContainer. It equals the DataContainer's UID, unless the DataContainer has
    /// been restored.
    pub container_uid: Option<String>,
    /// The DataRevision that the DataContainer had last saved or loaded before this save. If unset, the parent is the
    /// DataImage.
    pub parent: Option<Reference>,
    /// The time when the operator observed that the save had finished.
    pub saved_at: Option<Time>,
    /// The DataPool that stores the DataRevision.
    pub pool: Option<Home>,
    /// The engine, version and size of the DataImage that the saved DataContainer was created from.
    pub contents: Option<Contents>,
    /// The `status.epoch` of the DataContainer when the save was accepted.
    pub epoch: Option<u32>,
    /// The record that the DataPool keeps of this DataRevision, by which a restored DataRevision finds its data.
    pub record: Option<RecordStatus>,
}

/// A DataReset replaces a DataContainer's data, once, with a DataRevision or the DataImage. Unsaved changes are lost.
/// Deleting the DataReset does not undo the reset.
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
    /// The name of the DataContainer to reset, in the same namespace.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub container: String,
    /// The name of the DataRevision to load, which must belong to the DataContainer. Default: the revision that the
    /// DataContainer last saved or loaded, or else its DataImage.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub revision: Option<String>,
    /// Whether to reset the DataContainer to its DataImage instead of to a DataRevision.
    #[default(false)]
    pub to_image: bool,
}

/// The observed state of a DataReset.
#[windvane::status]
pub struct DataResetStatus {
    /// The progress of the reset.
    pub phase: Phase,
    /// The reason why the reset failed.
    pub failure: Option<String>,
    /// The `status.record.id` of the DataContainer. It equals the DataContainer's UID, unless the DataContainer has
    /// been restored.
    pub container_uid: Option<String>,
    /// The DataRevision that the reset loaded. Unset if the reset loaded the DataImage.
    pub revision: Option<Reference>,
    /// The DataPool that stores the DataContainer.
    pub pool: Option<Home>,
    /// The `status.epoch` of the DataContainer when the reset was accepted.
    pub epoch: Option<u32>,
    /// The record that the DataPool keeps of this DataReset, which prevents a finished reset from running again after a
    /// restore.
    pub record: Option<RecordStatus>,
}
