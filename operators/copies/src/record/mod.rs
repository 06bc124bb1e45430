//! Ties an object to its data across a restore, which gives the object a new UID and no status.
//!
//! ```text
//! status ──save──▶ record in the pool ──open──▶ status of the restored object
//!    └─────save──▶ annotation ──────────────▶ which record to look for
//! ```
//!
//! A record names its owner by kind, namespace and name, and holds a copy of the owner's status. Only the operator
//! writes records, and it gives an object only those that the object owns. A reconciler calls [`open`] first, and
//! [`save`] after each change to the status and before it acts on that change.

mod annotation;
mod decide;
mod kinds;
mod search;

use annotation::{Annotation, Location, Provenance};
use copies_api::{DataPool, Home, RECORD_ANNOTATION, RecordStatus, Recorded};
use decide::{Decision, Wanted, decide};
pub use kinds::{RecordedKind, RecordedStatus};
use windvane::{
    WritesStatus,
    access::Uses,
    k8s_openapi::apimachinery::pkg::apis::meta::v1::Time,
    prelude::*,
    serde_json::{self, json},
    tracing,
};
use windvane_stateful::pods::digest;

use crate::{
    link::{DATA_NOT_FOUND, Link, Linking, unready},
    protocol::{Owner, Record, Shelf, Task},
};

/// How soon an object from release 0.1.0 tries again to write its first record.
const UPGRADE_RETRY: Duration = Duration::from_secs(2);

/// The reconciler of kind `K`.
pub trait Recorder<K: RecordedKind>: WritesStatus<Status = K::Status> + Uses<Linking> {}
impl<K: RecordedKind, A: WritesStatus<Status = K::Status> + Uses<Linking>> Recorder<K> for A {}

/// Shows that an object has no record yet, and may [`begin`](Self::begin) one.
pub struct Unrecorded {
    /// The pools that have no record of the object, or `None` if the object is annotated with `new`.
    searched: Option<Vec<Home>>,
}

impl Unrecorded {
    pub fn is_annotated_as_new(&self) -> bool {
        self.searched.is_none()
    }

    /// Names a new record in the status. The caller then sets the status's pool, and saves the status.
    pub async fn begin<K: RecordedKind>(
        &self,
        object: &K,
        home: &Home,
        cx: &Context<impl Recorder<K>>,
    ) -> Result<()> {
        if self.searched.as_ref().is_some_and(|searched| !searched.contains(home)) {
            // The pool may have data of this object that it could not be asked about.
            return Err(unready(&cx.using::<Linking>().require::<DataPool>(&home.name).await?));
        }
        name_record_by_uid(object, cx);
        Ok(())
    }
}

/// Makes the status name the object's record, from the pool if the object has been restored. Returns `Some` if the
/// object is new, and fails with the reason `DataNotFound` if the object had data that no pool has.
///
/// `accepts` gets the status in each record that would be taken over by its name alone.
pub async fn open<K: RecordedKind>(
    object: &K,
    cx: &Context<impl Recorder<K>>,
    accepts: impl Fn(&K::Status) -> Result<bool>,
) -> Result<Option<Unrecorded>> {
    if has_own_record(object, cx) {
        return Ok(None);
    }
    let provenance = search::provenance(object, cx).await?;
    if provenance == Provenance::Manifest {
        // Without the annotation, a backup that is taken from now on would look like one of release 0.1.0.
        annotate(object, None, cx).await?;
    }
    let search = search_accepted(object, &provenance, cx, accepts).await?;
    if let Provenance::Backup(location) = &provenance
        && search.pools.is_empty()
    {
        let Home { name, filesystem } = &location.pool;
        let why = format!("it was restored, and no DataPool {name} with the file system {filesystem} exists");
        return Err(not_found::<K>(&why, cx));
    }
    match decide_and_log(object, &provenance, &search) {
        Decision::StartFresh => {
            Ok(Some(Unrecorded { searched: (provenance != Provenance::New).then_some(search.pools) }))
        }
        Decision::TakeOver(record) => {
            take_over(object, record, &provenance, cx)?;
            cx.checkpoint().await?;
            cx.event("DataFound", format_args!("it has taken over its record {} in the pool", record.id));
            Ok(None)
        }
        Decision::Incomplete(record) => {
            let why = format!("its DataPool has its record {}, but not the data that it had", record.id);
            Err(not_found::<K>(&why, cx))
        }
        Decision::NotFound(why) => Err(not_found::<K>(&why, cx)),
    }
}

/// As [`open`], for `cleanup`: an object that is deleted before it has found its data still deletes that data.
pub async fn open_for_deletion<K: RecordedKind>(
    object: &K,
    cx: &Context<impl Recorder<K>>,
    accepts: impl Fn(&K::Status) -> Result<bool>,
) -> Result<()> {
    if has_own_record(object, cx) || is_orphaned(cx) {
        return Ok(());
    }
    let provenance = search::provenance(object, cx).await?;
    let search = search_accepted(object, &provenance, cx, accepts).await?;
    if let Decision::TakeOver(record) | Decision::Incomplete(record) =
        decide_and_log(object, &provenance, &search)
    {
        take_over(object, record, &provenance, cx)?;
        cx.checkpoint().await?;
    }
    Ok(())
}

/// Brings the record and the annotation up to date with the status. It asks nothing of the pool if they are.
pub async fn save<K: RecordedKind>(object: &K, cx: &Context<impl Recorder<K>>) -> Result<()> {
    match write_record(object, cx).await {
        Ok(Some(location)) => annotate(object, Some(location), cx).await,
        Ok(None) => Ok(()),
        // The pool's agent is upgraded after the operator. Until then, the object goes on as it did.
        Err(error) if error.is_waiting() && is_from_before_records(object) => {
            cx.wake_by(cx.now() + UPGRADE_RETRY);
            Ok(())
        }
        Err(error) => Err(error),
    }
}

/// Saves the record of an object that is deleted with `--cascade=orphan`, whose data stays.
pub async fn keep<K: RecordedKind>(object: &K, cx: &Context<impl Recorder<K>>) -> Result<()> {
    match write_record(object, cx).await {
        // An invalid error means that the pool or the data no longer exists.
        Err(error) if !error.is_invalid() => Err(error),
        _ => Ok(()),
    }
}

pub fn is_orphaned<A>(cx: &Context<A>) -> bool {
    cx.deletion_policy() == Some(PropagationPolicy::Orphan)
}

/// Deletes the object's subvolume in the folder `shelf`.
pub async fn delete_subvolume<K: RecordedKind>(
    object: &K,
    shelf: Shelf,
    cx: &Context<impl Recorder<K>>,
) -> Result<()> {
    order_if_pool_exists::<K>(Task::Remove { shelf, name: id(object, cx) }, cx).await
}

/// Deletes the object's record.
pub async fn delete<K: RecordedKind>(object: &K, cx: &Context<impl Recorder<K>>) -> Result<()> {
    order_if_pool_exists::<K>(Task::RemoveRecord { id: id(object, cx) }, cx).await
}

async fn order_if_pool_exists<K: RecordedKind>(task: Task, cx: &Context<impl Recorder<K>>) -> Result<()> {
    let Some(home) = cx.status(|status| status.pool().cloned()) else { return Ok(()) };
    let Some(link) = Link::find(cx, &home).await? else { return Ok(()) };
    link.order(task).await
}

/// The name of the object's record and subvolume, as of this reconcile.
pub fn id<K: RecordedKind>(object: &K, cx: &Context<impl Recorder<K>>) -> String {
    let named = cx.status(|status| status.record_mut().as_ref().map(|record| record.id.clone()));
    named.or(object.uid()).unwrap_or_default()
}

/// Whether the pool's record of another object has all that the object's status says.
pub fn is_saved(object: &impl Recorded) -> bool {
    object.record().is_some_and(|record| record.digest.is_some()) && !has_restored_status(object)
}

/// Whether the status was written for an earlier object. A backup tool can be told to restore statuses.
pub fn has_restored_status(object: &impl Recorded) -> bool {
    object.record().is_some_and(|record| object.meta().uid.as_ref() != Some(&record.object_uid))
}

/// Reports that the object's data cannot be found. The next reconcile looks again, since a pool may arrive later.
pub fn not_found<K: RecordedKind>(why: &str, cx: &Context<impl Recorder<K>>) -> Error {
    let message =
        format!("{why}. To start fresh instead, delete it and create it without annotations and finalizers");
    cx.status(|status| status.fail(&message));
    Error::invalid(message).with_reason(DATA_NOT_FOUND)
}

/// Whether the status can be trusted to name the object's record. If it cannot, it is cleared.
fn has_own_record<K: RecordedKind>(object: &K, cx: &Context<impl Recorder<K>>) -> bool {
    if object.record().is_some() && !has_restored_status(object) {
        return true;
    }
    if object.record().is_none() && cx.status(|status| status.has_begun()) {
        // Release 0.1.0 named each subvolume by its object's UID.
        name_record_by_uid(object, cx);
        return true;
    }
    cx.status(|status| *status = K::Status::default());
    false
}

fn is_from_before_records<K: RecordedKind>(object: &K) -> bool {
    let has_begun = object.reported().is_some_and(|status| status.has_begun());
    has_begun && !is_saved(object) && !object.annotations().contains_key(RECORD_ANNOTATION)
}

fn name_record_by_uid<K: RecordedKind>(object: &K, cx: &Context<impl Recorder<K>>) {
    let uid = object.uid().unwrap_or_default();
    let created_at = object.creation_timestamp().unwrap_or_else(|| Time(cx.now()));
    let record =
        RecordStatus { id: uid.clone(), created_at, object_uid: uid, digest: None, taken_over_at: None };
    cx.status(|status| *status.record_mut() = Some(record));
}

async fn search_accepted<K: RecordedKind>(
    object: &K,
    provenance: &Provenance,
    cx: &Context<impl Uses<Linking>>,
    accepts: impl Fn(&K::Status) -> Result<bool>,
) -> Result<search::Search> {
    let mut search = search::search(object, provenance, cx).await?;
    if matches!(provenance, Provenance::Manifest | Provenance::ByName) {
        for found in std::mem::take(&mut search.found) {
            if accepts(&serde_json::from_value(found.record.status.clone())?)? {
                search.found.push(found);
            }
        }
    }
    Ok(search)
}

fn decide_and_log<'a>(
    object: &impl RecordedKind,
    provenance: &Provenance,
    search: &'a search::Search,
) -> Decision<'a> {
    let wanted = wanted(object);
    let decision = decide(provenance, &wanted, &search.found);
    if decision != Decision::StartFresh || !search.found.is_empty() {
        tracing::info!(?provenance, ?wanted, found = ?search.found, ?decision, "looked for the object's record");
    }
    decision
}

fn take_over<K: RecordedKind>(
    object: &K,
    record: &Record,
    provenance: &Provenance,
    cx: &Context<impl Recorder<K>>,
) -> Result<()> {
    let mut recorded: K::Status = serde_json::from_value(record.status.clone())?;
    *recorded.record_mut() = Some(RecordStatus {
        id: record.id.clone(),
        created_at: record.created_at.clone(),
        object_uid: object.uid().unwrap_or_default(),
        digest: None,
        taken_over_at: (*provenance == Provenance::ByName).then(|| Time(cx.now())),
    });
    cx.status(|status| *status = recorded);
    Ok(())
}

/// Returns where the record is, or `None` if the object has no pool yet.
async fn write_record<K: RecordedKind>(
    object: &K,
    cx: &Context<impl Recorder<K>>,
) -> Result<Option<Location>> {
    let mut status = cx.status(|status| status.clone());
    let (Some(named), Some(home)) = (status.record_mut().take(), status.pool().cloned()) else {
        return Ok(None);
    };
    let location = Location { pool: home, id: named.id.clone(), finished: status.is_finished() };
    let Wanted { spec_digest, note } = wanted(object);
    let record = Record {
        id: named.id.clone(),
        owner: owner(object),
        created_at: named.created_at.clone(),
        spec_digest,
        note,
        subvolume: status.subvolume(),
        is_finished: status.is_finished(),
        status: json!(status.for_record()),
    };
    let digest = Some(digest(json!(record)));
    if named.digest != digest {
        Link::open(cx, &location.pool).await?.order(Task::WriteRecord(record)).await?;
        cx.status(|status| *status.record_mut() = Some(RecordStatus { digest, ..named }));
    }
    Ok(Some(location))
}

async fn annotate<K: RecordedKind>(
    object: &K,
    data: Option<Location>,
    cx: &Context<impl Recorder<K>>,
) -> Result<()> {
    let annotation = serde_json::to_string(&Annotation { name: object.name_any(), data })?;
    cx.remember(RECORD_ANNOTATION, &annotation).await
}

fn wanted(object: &impl RecordedKind) -> Wanted {
    Wanted { spec_digest: digest(object.fixed_spec()), note: object.note() }
}

fn owner<K: RecordedKind>(object: &K) -> Owner {
    Owner {
        kind: K::kind(&()).into(),
        namespace: object.namespace().unwrap_or_default(),
        name: object.name_any(),
    }
}
