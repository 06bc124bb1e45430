//! What the statuses of several kinds have.

use windvane::kube::ResourceExt;

/// The progress of an operation that runs once.
#[windvane::schema]
#[derive(Copy, Default)]
pub enum Phase {
    /// The operation is in progress, or is waiting for its turn.
    #[default]
    Running,
    /// The operation has finished, and its result is stored.
    Succeeded,
    /// The operation has failed, and will not be retried.
    Failed,
}

/// A reference to one object. A later object with the same name does not match the reference.
#[windvane::schema]
pub struct Reference {
    /// The name of the referenced object.
    pub name: String,
    /// The UID that the referenced object had when it was first created. Restoring the object from a backup does not
    /// change this value.
    pub uid: String,
}

impl Reference {
    /// To this object.
    pub fn to(object: &impl ResourceExt) -> Self {
        Self { name: object.name_any(), uid: object.uid().unwrap_or_default() }
    }
}
