use windvane::{Managed, k8s_openapi::apimachinery::pkg::apis::meta::v1::Time};

use crate::{DataContainer, DataImage, DataReset, DataRevision};

/// The annotation in which the operator notes where an object's data is, so that a backup of the object has it.
/// A user may set it to [`RECORD_NEW`] or [`RECORD_BY_NAME`] until the object has data.
pub const RECORD_ANNOTATION: &str = "copies.windvane.dev/record";
/// The object starts fresh, even if an earlier object of its name has left data in a pool.
pub const RECORD_NEW: &str = "new";
/// The object takes over the data that an earlier object of its name has left, or fails if there is none.
pub const RECORD_BY_NAME: &str = "by-name";

/// The record that a DataPool keeps of an object. An object that is restored from a backup finds its data by this
/// record.
#[windvane::schema]
pub struct RecordStatus {
    /// The name of the object's record and btrfs subvolume in the DataPool. The ID is the UID that the object was first
    /// created with, and the statuses of other objects refer to the object by this ID.
    pub id: String,
    /// The time when the object was first created. A restore does not change this time.
    pub created_at: Time,
    /// The UID of the object that this status was written for.
    pub object_uid: String,
    /// A digest of the record in the DataPool. Unset while the record has not caught up with this status.
    pub digest: Option<String>,
    /// The time when the object took over an earlier object's data because of the annotation
    /// `copies.windvane.dev/record: by-name`.
    pub taken_over_at: Option<Time>,
}

/// A kind whose objects have a record in a pool.
pub trait Recorded: Managed {
    /// Returns `status.record`.
    fn record(&self) -> Option<&RecordStatus>;

    /// Returns the ID by which other objects' statuses refer to this one. Unlike the UID, it survives a restore.
    fn record_id(&self) -> String {
        match self.record() {
            Some(record) => record.id.clone(),
            None => self.meta().uid.clone().unwrap_or_default(),
        }
    }

    /// Returns when the object was first created. Unlike the creation timestamp, it survives a restore.
    fn first_created(&self) -> Option<Time> {
        match self.record() {
            Some(record) => Some(record.created_at.clone()),
            None => self.meta().creation_timestamp.clone(),
        }
    }
}

macro_rules! recorded {
    ($($kind:ty),*) => {$(
        impl Recorded for $kind {
            fn record(&self) -> Option<&RecordStatus> {
                self.status.as_ref()?.record.as_ref()
            }
        }
    )*};
}

recorded!(DataImage, DataContainer, DataRevision, DataReset);
