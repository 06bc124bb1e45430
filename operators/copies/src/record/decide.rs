//! Which record, if any, belongs to an object whose status names none. Nothing here does I/O.

use copies_api::{RECORD_ANNOTATION, RECORD_BY_NAME};

use super::annotation::Provenance;
use crate::protocol::{FoundRecord, Record};

/// What the object asks for, in the form that a [`Record`] has it.
#[derive(Debug)]
pub struct Wanted {
    pub spec_digest: String,
    pub note: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Decision<'a> {
    /// The object has never had data.
    StartFresh,
    TakeOver(&'a Record),
    /// The record is the object's, but the data that the object had is not there.
    Incomplete(&'a Record),
    /// The object had data that cannot be found. The message says why.
    NotFound(String),
}

/// Decides among `found`, the records whose owner has the object's kind, namespace and name.
///
/// 1. A record that was written for another spec never counts. Otherwise an image that has gained a `mask` would take
///    over unmasked data.
/// 2. An object from a backup takes the record that its annotation names, and no other.
/// 3. An object from a backup without the annotation takes none, because the name may have been reused since.
/// 4. An object from a manifest takes the newest record with its note. Deleting an object deletes its record, so
///    there is one only if the earlier object was orphaned or lost.
pub fn decide<'a>(provenance: &Provenance, wanted: &Wanted, found: &'a [FoundRecord]) -> Decision<'a> {
    let mut same_spec = found.iter().filter(|found| found.record.spec_digest == wanted.spec_digest);
    let same_note = same_spec.clone().filter(|found| found.record.note == wanted.note);
    let newest = same_note.max_by_key(|found| (&found.record.created_at, &found.record.id));
    let take_over = |found: &'a FoundRecord, must_be_finished: bool| {
        if found.has_data && (found.record.is_finished || !must_be_finished) {
            Decision::TakeOver(&found.record)
        } else {
            Decision::Incomplete(&found.record)
        }
    };
    match (provenance, newest) {
        (Provenance::New, _) | (Provenance::Manifest, None) => Decision::StartFresh,
        (Provenance::Manifest | Provenance::ByName, Some(found)) => take_over(found, false),
        (Provenance::ByName, None) => {
            Decision::NotFound("no running DataPool has a record of an object with this name and spec".into())
        }
        (Provenance::Backup(location), _) => match same_spec.find(|found| found.record.id == location.id) {
            Some(found) => take_over(found, location.finished),
            None => Decision::NotFound(format!(
                "it was restored or copied, and DataPool {} has no record {} of an object with this namespace, \
                 name and spec",
                location.pool.name, location.id
            )),
        },
        (Provenance::UnannotatedBackup, None) => Decision::NotFound(
            "it was restored without a note of which data it had, and no running DataPool has a record of an \
             object with this name and spec"
                .into(),
        ),
        (Provenance::UnannotatedBackup, Some(found)) => Decision::NotFound(format!(
            "it was restored without a note of which data it had. A DataPool has the data of an object with this \
             name that was created at {}. If that is before the backup, annotate this object with \
             {RECORD_ANNOTATION}={RECORD_BY_NAME} to take that data over",
            found.record.created_at.0
        )),
    }
}

#[cfg(test)]
mod tests {
    use copies_api::Home;
    use windvane::{jiff::Timestamp, k8s_openapi::apimachinery::pkg::apis::meta::v1::Time, serde_json::json};

    use super::{super::annotation::Location, *};
    use crate::protocol::Owner;

    /// A finished record with its data. A higher number is a later one.
    fn found(number: i64) -> FoundRecord {
        let record = Record {
            id: number.to_string(),
            owner: Owner { kind: "DataRevision".into(), namespace: "team".into(), name: "one".into() },
            created_at: Time(Timestamp::from_second(number).unwrap()),
            spec_digest: "spec".into(),
            note: None,
            subvolume: None,
            is_finished: true,
            status: json!({}),
        };
        FoundRecord { record, has_data: true }
    }

    fn backup(id: &str) -> Provenance {
        let pool = Home { name: "default".into(), filesystem: "f".into() };
        Provenance::Backup(Location { pool, id: id.into(), finished: true })
    }

    fn wanted(spec_digest: &str, note: Option<&str>) -> Wanted {
        Wanted { spec_digest: spec_digest.into(), note: note.map(String::from) }
    }

    #[test]
    fn a_backup_takes_the_record_that_it_names_and_a_manifest_takes_the_newest() {
        let records = [found(1), found(2)];
        let decide = |provenance| decide(&provenance, &wanted("spec", None), &records);
        assert_eq!(decide(backup("1")), Decision::TakeOver(&records[0].record));
        assert_eq!(decide(Provenance::Manifest), Decision::TakeOver(&records[1].record));
        assert_eq!(decide(Provenance::ByName), Decision::TakeOver(&records[1].record));
        assert_eq!(decide(Provenance::New), Decision::StartFresh);
        assert!(matches!(decide(backup("3")), Decision::NotFound(_)));
        assert!(matches!(decide(Provenance::UnannotatedBackup), Decision::NotFound(_)));
    }

    #[test]
    fn another_spec_gets_no_data_and_another_note_only_by_the_annotation() {
        let records = [found(1)];
        let masked = wanted("masked", None);
        assert_eq!(decide(&Provenance::Manifest, &masked, &records), Decision::StartFresh);
        assert!(matches!(decide(&backup("1"), &masked, &records), Decision::NotFound(_)));
        assert!(matches!(decide(&Provenance::ByName, &masked, &records), Decision::NotFound(_)));
        let renamed = wanted("spec", Some("another note"));
        assert_eq!(decide(&Provenance::Manifest, &renamed, &records), Decision::StartFresh);
        assert_eq!(decide(&backup("1"), &renamed, &records), Decision::TakeOver(&records[0].record));
    }

    #[test]
    fn a_record_without_its_subvolume_or_from_before_the_save_is_incomplete() {
        let wanted = wanted("spec", None);
        let deleted = [FoundRecord { has_data: false, ..found(1) }];
        for provenance in [backup("1"), Provenance::Manifest] {
            assert_eq!(decide(&provenance, &wanted, &deleted), Decision::Incomplete(&deleted[0].record));
        }
        let mut unfinished = [found(1)];
        unfinished[0].record.is_finished = false;
        assert_eq!(decide(&backup("1"), &wanted, &unfinished), Decision::Incomplete(&unfinished[0].record));
    }
}
