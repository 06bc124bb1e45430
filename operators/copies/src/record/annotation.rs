//! What an object's metadata says about where the object comes from.
//!
//! A namespace's user can write the annotation, so it only says which record to look for. Whose a record is, the
//! pool decides.

use copies_api::{Home, RECORD_ANNOTATION, RECORD_BY_NAME, RECORD_NEW};
use serde::{Deserialize, Serialize};
use windvane::{kube::core::ObjectMeta, serde_json};

use crate::{FINALIZER, NAME};

/// Velero puts this label on every object that it restores.
const VELERO_RESTORE_LABEL: &str = "velero.io/restore-name";

/// The value of [`RECORD_ANNOTATION`], as the operator writes it.
#[derive(Serialize, Deserialize)]
pub struct Annotation {
    /// The object that it was written on. A copy of the YAML under another name is a new object.
    pub name: String,
    /// Absent until the object has a record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<Location>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Location {
    pub pool: Home,
    pub id: String,
    /// Whether the build, the save or the reset had ended.
    pub finished: bool,
}

/// Where an object comes from whose status names no record.
#[derive(Clone, Debug, PartialEq)]
pub enum Provenance {
    /// It is annotated with `new`.
    New,
    /// It is new, or it has been re-created from its manifest.
    Manifest,
    /// It is annotated with `by-name`.
    ByName,
    /// It has been restored from a backup, and had this data.
    Backup(Location),
    /// It has been restored from a backup that does not say which data it had, as those of release 0.1.0 do not.
    UnannotatedBackup,
}

/// Reads the annotation. Returns `None` if the object has none.
pub fn annotated_provenance(metadata: &ObjectMeta) -> Option<Provenance> {
    let text = metadata.annotations.as_ref()?.get(RECORD_ANNOTATION)?;
    Some(match &**text {
        RECORD_NEW => Provenance::New,
        RECORD_BY_NAME => Provenance::ByName,
        json => match serde_json::from_str(json) {
            Ok(Annotation { name, data: Some(location) }) if metadata.name.as_ref() == Some(&name) => {
                Provenance::Backup(location)
            }
            Ok(_) => Provenance::Manifest,
            Err(_) => Provenance::UnannotatedBackup,
        },
    })
}

/// Whether an object without the annotation has been restored. `metadata` must have its `managedFields`.
///
/// A restore brings the operator's finalizer with it, and a manifest does not. The operator may also have added the
/// finalizer itself and then been interrupted: in that case it became the finalizer's manager after the object was
/// created. Restored `managedFields` name the operator too, but with an earlier time.
pub fn is_restored(metadata: &ObjectMeta) -> bool {
    if metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(VELERO_RESTORE_LABEL)) {
        return true;
    }
    let has_finalizer = metadata.finalizers.iter().flatten().any(|finalizer| finalizer == FINALIZER);
    let finalizer_field = format!("v:\"{FINALIZER}\"");
    let operator_added_it = metadata.managed_fields.iter().flatten().any(|entry| {
        let fields = entry.fields_v1.as_ref();
        entry.manager.as_deref() == Some(NAME)
            && entry.time >= metadata.creation_timestamp
            && fields
                .is_some_and(|fields| fields.0["f:metadata"]["f:finalizers"][&finalizer_field].is_object())
    });
    has_finalizer && !operator_added_it
}

#[cfg(test)]
mod tests {
    use windvane::serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn a_finalizer_that_the_operator_did_not_add_to_this_object_shows_a_restore() {
        let metadata = |manager: &str, time: &str| -> ObjectMeta {
            let fields = json!({"f:metadata": {"f:finalizers": {"v:\"windvane.dev/copies\"": {}}}});
            let metadata = json!({
                "creationTimestamp": "2026-01-02T00:00:00Z", "finalizers": [FINALIZER],
                "managedFields": [{"manager": manager, "time": time, "fieldsV1": fields}],
            });
            from_value(metadata).unwrap()
        };
        assert!(!is_restored(&metadata("copies", "2026-01-02T00:00:00Z")));
        assert!(is_restored(&metadata("copies", "2026-01-01T00:00:00Z")));
        assert!(is_restored(&metadata("velero", "2026-01-02T00:00:00Z")));
        assert!(!is_restored(&ObjectMeta::default()));
        assert!(is_restored(&from_value(json!({"labels": {VELERO_RESTORE_LABEL: "monday"}})).unwrap()));
    }

    #[test]
    fn the_annotation_counts_only_on_an_object_of_the_same_name() {
        let provenance = |name: &str, annotation: Value| {
            let metadata = json!({"name": name, "annotations": {RECORD_ANNOTATION: annotation.to_string()}});
            annotated_provenance(&from_value(metadata).unwrap()).unwrap()
        };
        let data = json!({"pool": {"name": "default", "filesystem": "f"}, "id": "1", "finished": true});
        let annotation = json!({"name": "mine", "data": data});
        assert_eq!(provenance("mine", annotation.clone()), Provenance::Backup(from_value(data).unwrap()));
        assert_eq!(provenance("twin", annotation), Provenance::Manifest);
        assert_eq!(provenance("mine", json!({"name": "mine"})), Provenance::Manifest);
        assert_eq!(provenance("mine", json!("garbled")), Provenance::UnannotatedBackup);
    }
}
