//! What the record of each kind holds.

use copies_api::{
    DataContainer, DataContainerStatus, DataImage, DataImageSpec, DataImageStatus, DataReset,
    DataResetStatus, DataRevision, DataRevisionStatus, Home, Phase, RecordStatus, Recorded, Stage,
};
use windvane::{
    serde::{Serialize, de::DeserializeOwned},
    serde_json::{Value, json},
};

use crate::protocol::Shelf;

pub trait RecordedKind: Recorded<Status: RecordedStatus> {
    /// The fields of the spec that cannot change, and that decide what the data is. Their digest is stored in pools,
    /// so the same spec must give the same value in every release.
    fn fixed_spec(&self) -> Value;

    fn note(&self) -> Option<String> {
        None
    }
}

pub trait RecordedStatus: Clone + Default + Send + Sync + Serialize + DeserializeOwned {
    fn record_mut(&mut self) -> &mut Option<RecordStatus>;

    fn pool(&self) -> Option<&Home>;

    /// Whether the object may have data. Release 0.1.0 stored such statuses without `record`.
    fn has_begun(&self) -> bool {
        self.pool().is_some()
    }

    /// Whether the build, the save or the reset has ended.
    fn is_finished(&self) -> bool;

    /// Where the object's subvolume must be by now.
    fn subvolume(&self) -> Option<Shelf>;

    /// Leaves out what a restored object must not start from.
    fn for_record(self) -> Self {
        self
    }

    /// Reports a failure in the fields that the kind has for that.
    fn fail(&mut self, why: &str);
}

impl RecordedKind for DataImage {
    fn fixed_spec(&self) -> Value {
        json!(DataImageSpec {
            tags: None,
            shared_with: None,
            resources: None,
            pods: None,
            ..self.spec.clone()
        })
    }
}

impl RecordedStatus for DataImageStatus {
    fn record_mut(&mut self) -> &mut Option<RecordStatus> {
        &mut self.record
    }

    fn pool(&self) -> Option<&Home> {
        self.pool.as_ref()
    }

    fn is_finished(&self) -> bool {
        self.phase != Phase::Running
    }

    fn subvolume(&self) -> Option<Shelf> {
        (self.phase == Phase::Succeeded).then_some(Shelf::Snapshots)
    }

    fn fail(&mut self, why: &str) {
        self.phase = Phase::Failed;
        self.failure = Some(why.into());
    }
}

impl RecordedKind for DataContainer {
    fn fixed_spec(&self) -> Value {
        json!({"image": self.spec.image, "pool": self.spec.pool})
    }
}

impl RecordedStatus for DataContainerStatus {
    fn record_mut(&mut self) -> &mut Option<RecordStatus> {
        &mut self.record
    }

    fn pool(&self) -> Option<&Home> {
        self.pool.as_ref()
    }

    fn is_finished(&self) -> bool {
        false
    }

    fn subvolume(&self) -> Option<Shelf> {
        self.placed.map(|_| Shelf::Volumes)
    }

    /// An operation that has not changed the data yet is left out: its request, if that is restored, begins it again.
    fn for_record(self) -> Self {
        let operation =
            self.operation.filter(|operation| matches!(operation.stage, Stage::Loading | Stage::Ended));
        Self { operation, pod: None, binding: None, expires_at: None, ..self }
    }

    fn fail(&mut self, _: &str) {}
}

impl RecordedKind for DataRevision {
    fn fixed_spec(&self) -> Value {
        json!({"container": self.spec.container})
    }

    fn note(&self) -> Option<String> {
        self.spec.note.clone().filter(|note| !note.is_empty())
    }
}

impl RecordedStatus for DataRevisionStatus {
    fn record_mut(&mut self) -> &mut Option<RecordStatus> {
        &mut self.record
    }

    fn pool(&self) -> Option<&Home> {
        self.pool.as_ref()
    }

    fn is_finished(&self) -> bool {
        self.phase != Phase::Running
    }

    fn subvolume(&self) -> Option<Shelf> {
        (self.phase == Phase::Succeeded).then_some(Shelf::Snapshots)
    }

    fn fail(&mut self, why: &str) {
        self.phase = Phase::Failed;
        self.failure = Some(why.into());
    }
}

impl RecordedKind for DataReset {
    fn fixed_spec(&self) -> Value {
        json!({"container": self.spec.container, "revision": self.spec.revision, "toImage": self.spec.to_image})
    }
}

impl RecordedStatus for DataResetStatus {
    fn record_mut(&mut self) -> &mut Option<RecordStatus> {
        &mut self.record
    }

    fn pool(&self) -> Option<&Home> {
        self.pool.as_ref()
    }

    /// Release 0.1.0 did not store a reset's pool.
    fn has_begun(&self) -> bool {
        self.container_uid.is_some()
    }

    fn is_finished(&self) -> bool {
        self.phase != Phase::Running
    }

    fn subvolume(&self) -> Option<Shelf> {
        None
    }

    fn fail(&mut self, why: &str) {
        self.phase = Phase::Failed;
        self.failure = Some(why.into());
    }
}
