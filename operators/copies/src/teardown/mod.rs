//! What happens, and in which order, when an object is deleted. The plans do no I/O.

#[cfg(test)]
mod tests;

use windvane::{prelude::*, tracing};

use crate::{
    protocol::Shelf,
    record::{self, RecordedKind, Recorder},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Image,
    Container,
    Revision,
    Reset,
}

/// A deleted object, and what depends on it.
#[derive(Clone, Debug)]
pub struct Observed {
    pub kind: Kind,
    /// Whether it was deleted with `--cascade=orphan`.
    pub is_orphaned: bool,
    /// Says which other object needs its subvolume.
    pub needed_by: Option<String>,
    pub has_pod: bool,
    /// The name of one of a container's DataRevisions.
    pub revision: Option<String>,
}

/// Each step is safe to repeat. A wait ends the reconcile.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Bring the pool's record up to date, so that the object can be taken back.
    KeepData,
    WaitWhileInUse(String),
    /// Delete a container's DataResets and DataRevisions, and stop pinning a revision.
    DeleteRequests,
    /// Delete its pods, PVCs and PersistentVolumes, none of which holds the data.
    DeletePods,
    WaitForPods,
    DeleteSubvolume(Shelf),
    DeleteRecord,
    WaitForRevision(String),
}

impl Observed {
    /// An object that nothing depends on.
    pub fn of<A>(kind: Kind, cx: &Context<A>) -> Self {
        Self { kind, is_orphaned: record::is_orphaned(cx), needed_by: None, has_pod: false, revision: None }
    }
}

pub fn plan(observed: &Observed) -> Vec<Step> {
    if observed.is_orphaned {
        return vec![Step::KeepData];
    }
    if let Some(why) = &observed.needed_by {
        return vec![Step::WaitWhileInUse(why.clone())];
    }
    let (mut steps, shelves) = match observed.kind {
        Kind::Image => (vec![Step::DeletePods], &[Shelf::Volumes, Shelf::Snapshots][..]),
        Kind::Container => (vec![Step::DeleteRequests, Step::DeletePods], &[Shelf::Volumes][..]),
        Kind::Revision => (Vec::new(), &[Shelf::Snapshots][..]),
        Kind::Reset => (Vec::new(), &[][..]),
    };
    if observed.has_pod {
        steps.push(Step::WaitForPods);
        return steps;
    }
    steps.extend(shelves.iter().copied().map(Step::DeleteSubvolume));
    // Without its record, nothing would tell whose a subvolume is.
    steps.push(Step::DeleteRecord);
    steps.extend(observed.revision.clone().map(Step::WaitForRevision));
    steps
}

/// [`plan`], with a line in the log if data is to be deleted.
pub fn plan_and_log(observed: &Observed) -> Vec<Step> {
    let steps = plan(observed);
    if steps.contains(&Step::DeleteRecord) {
        tracing::info!(?observed, ?steps, "deleting the data of a deleted object");
    }
    steps
}

/// Carries out a step that is the same for every kind.
pub async fn execute<K: RecordedKind>(step: Step, object: &K, cx: &Context<impl Recorder<K>>) -> Result<()> {
    match step {
        Step::KeepData => record::keep(object, cx).await,
        Step::WaitWhileInUse(why) => Err(Error::waiting(why).with_reason("InUse")),
        Step::WaitForPods => Err(Error::waiting("its pod is stopping")),
        Step::DeleteSubvolume(shelf) => record::delete_subvolume(object, shelf, cx).await,
        Step::DeleteRecord => record::delete(object, cx).await,
        Step::WaitForRevision(name) => {
            Err(Error::waiting(format_args!("DataRevision {name} is being deleted")))
        }
        Step::DeleteRequests | Step::DeletePods => {
            Err(Error::failed("this kind has no pods and no requests"))
        }
    }
}

/// A deleted DataPool.
#[derive(Clone, Copy, Debug)]
pub struct ObservedPool {
    pub is_orphaned: bool,
    /// Whether it has taken over the PVC of an earlier pool, and its agent has yet to look at what that holds.
    pub has_unopened_pvc: bool,
    pub has_filesystem: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PoolStep {
    Keep,
    OpenPvc,
    /// Ask the agent to erase the file system. It refuses while that has a volume or a snapshot.
    EraseIfEmpty,
    /// Delete the agent, the PVC and the Secrets.
    DeleteObjects,
}

pub fn plan_pool(observed: ObservedPool) -> PoolStep {
    if observed.is_orphaned {
        PoolStep::Keep
    } else if observed.has_filesystem {
        PoolStep::EraseIfEmpty
    } else if observed.has_unopened_pvc {
        PoolStep::OpenPvc
    } else {
        PoolStep::DeleteObjects
    }
}
