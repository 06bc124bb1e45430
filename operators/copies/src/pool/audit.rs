//! Compares a pool's subvolumes with the objects. It reports those that no object refers to, and deletes only
//! replicas of images that have been deleted.

use std::collections::{BTreeSet, HashMap};

use copies_api::{
    DataContainer, DataContainerStatus, DataImage, DataPool, DataRevision, Home, Recorded,
    UnreferencedSubvolume,
};
use parking_lot::Mutex;
use windvane::{jiff::Timestamp, prelude::*, serde_json, tracing};

use super::Cx;
use crate::{
    link::Link,
    protocol::{Shelf, Subvolume, Task},
};

const CONDITION: &str = "SubvolumesReferenced";
const REASON: &str = "UnreferencedSubvolumes";
/// The status lists at most this many. The condition has the full count.
const MAX_LISTED: usize = 100;
/// An audit lists all objects, so a change to any of them starts a reconcile of the pool. This keeps that reconcile
/// from auditing again. It also gives the objects of a restored pool time to find their data.
const INTERVAL: Duration = Duration::from_secs(5);

/// When each pool's next audit is due, by the pool's UID.
#[derive(Default)]
pub struct Schedule(Mutex<HashMap<String, Timestamp>>);

impl Schedule {
    fn is_due(&self, pool: &DataPool, now: Timestamp) -> bool {
        let mut schedule = self.0.lock();
        let due = schedule.entry(pool.uid().unwrap_or_default()).or_insert(now + INTERVAL);
        let is_due = *due <= now;
        if is_due {
            *due = now + INTERVAL;
        }
        is_due
    }

    pub fn remove(&self, pool: &DataPool) {
        self.0.lock().remove(&pool.uid().unwrap_or_default());
    }
}

/// Audits the pool if that is due. The pool works without an audit, so a failure is only logged.
pub async fn run(pool: &DataPool, filesystem: &str, schedule: &Schedule, cx: &Cx) {
    let home = Home { name: pool.name_any(), filesystem: filesystem.into() };
    let result =
        if schedule.is_due(pool, cx.now()) { audit(&home, cx).await } else { drop_taken_over(cx).await };
    if let Err(error) = result {
        tracing::info!("cannot look for unreferenced subvolumes: {error}");
    }
}

async fn audit(home: &Home, cx: &Cx) -> Result<()> {
    let link = Link::open(cx, home).await?;
    // An object may be deleted just before the subvolumes are listed, or created just after. So the objects are
    // listed on both sides.
    let mut referenced = referenced_ids(cx).await?;
    let mut subvolumes = link.subvolumes().await?;
    referenced.extend(referenced_ids(cx).await?);
    subvolumes.retain(|subvolume| !referenced.contains(&subvolume.name));

    let (replicas, mut unreferenced): (Vec<_>, Vec<_>) =
        subvolumes.into_iter().partition(|subvolume| subvolume.shelf == Shelf::Replicas);
    for replica in replicas {
        if is_replica_needed(&replica.name, &unreferenced, &link, cx).await? {
            unreferenced.push(replica);
        } else {
            tracing::info!(image = replica.name, "deleting a replica whose image no object and no pool has");
            link.order(Task::Remove { shelf: Shelf::Replicas, name: replica.name }).await?;
        }
    }
    report(unreferenced, cx);
    Ok(())
}

/// Between audits, removes from the report each subvolume that an object has taken over.
async fn drop_taken_over(cx: &Cx) -> Result<()> {
    let Some(mut listed) = cx.status(|status| status.unreferenced.clone()) else { return Ok(()) };
    // A list that has been cut short does not tell how many are left.
    if listed.len() < MAX_LISTED {
        let referenced = referenced_ids(cx).await?;
        listed.retain(|entry| entry.path.rsplit('/').next().is_none_or(|id| !referenced.contains(id)));
        set_status(listed.len(), listed, cx);
    }
    Ok(())
}

/// The names of the subvolumes that objects have, or that copies were made from.
async fn referenced_ids(cx: &Cx) -> Result<BTreeSet<String>> {
    let images = cx.list(Query::<DataImage>::all().everywhere()).await?;
    let revisions = cx.list(Query::<DataRevision>::all().everywhere()).await?;
    let containers = cx.list(Query::<DataContainer>::all().everywhere()).await?;
    let mut ids = BTreeSet::from_iter(images.iter().map(Recorded::record_id));
    ids.extend(revisions.iter().map(Recorded::record_id));
    ids.extend(containers.iter().map(Recorded::record_id));
    ids.extend(containers.iter().filter_map(|copy| Some(copy.status.as_ref()?.image.as_ref()?.uid.clone())));
    Ok(ids)
}

/// Whether the image of a replica, or a copy of that image, may have been orphaned or not be restored yet.
async fn is_replica_needed(image: &str, unreferenced: &[Subvolume], link: &Link, cx: &Cx) -> Result<bool> {
    let volumes = unreferenced.iter().filter(|subvolume| subvolume.shelf == Shelf::Volumes);
    for owner in volumes.filter_map(|volume| volume.owner.clone()) {
        for found in link.records_of(owner).await? {
            let status = serde_json::from_value::<DataContainerStatus>(found.record.status);
            if status.is_ok_and(|status| status.image.is_some_and(|origin| origin.uid == image)) {
                return Ok(true);
            }
        }
    }
    for pool in cx.list(Query::<DataPool>::all()).await? {
        let Some(filesystem) = pool.status.as_ref().and_then(|status| status.filesystem.clone()) else {
            continue;
        };
        let Some(other) = Link::find(cx, &Home { name: pool.name_any(), filesystem }).await? else {
            continue;
        };
        // A pool that does not answer may have the image.
        if other.has(Shelf::Snapshots, image).await.unwrap_or(true) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn report(unreferenced: Vec<Subvolume>, cx: &Cx) {
    let count = unreferenced.len();
    let listed = Vec::from_iter(unreferenced.into_iter().take(MAX_LISTED).map(|subvolume| {
        let owner = subvolume.owner.as_ref();
        UnreferencedSubvolume {
            path: format!("{}/{}", subvolume.shelf.folder(), subvolume.name),
            kind: owner.map(|owner| owner.kind.clone()),
            namespace: owner.map(|owner| owner.namespace.clone()),
            name: owner.map(|owner| owner.name.clone()),
        }
    }));
    let known = cx.status(|status| status.unreferenced.clone()).unwrap_or_default();
    if listed.iter().any(|entry| !known.contains(entry)) {
        cx.warning(REASON, message(count));
    }
    set_status(count, listed, cx);
}

fn set_status(count: usize, listed: Vec<UnreferencedSubvolume>, cx: &Cx) {
    cx.status(|status| status.unreferenced = (count > 0).then_some(listed));
    if count > 0 {
        cx.condition(CONDITION, false, REASON, message(count));
    } else {
        cx.remove_condition(CONDITION);
    }
}

fn message(count: usize) -> String {
    format!(
        "no object refers to {count} of the pool's subvolumes; they are kept, and status.unreferenced lists them"
    )
}
