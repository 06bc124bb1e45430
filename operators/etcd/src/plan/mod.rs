//! From what is wanted and what is seen to the next step. All that can lose data is decided here.
//!
//! 1. A voter is removed or disturbed only if those that serve are a quorum without it. One or two
//!    voters have none to spare, and are restarted all the same.
//! 2. A volume is deleted only when a quorum has said that its seat is no member's, or if it provably never
//!    held a write.
//! 3. An empty volume joins only as a learner that has never started.
//! 4. A cluster that has been founded is founded again only if the user allows it, every volume is
//!    accounted for, and those that are gone put a quorum out of reach for good.
//! 5. A member with data is replaced only on evidence that a new volume would help: see [`View::beyond_repair`].
//! 6. The cluster is done, and so Ready, only while it commits writes and has room for more.

mod founding;
mod membership;
#[cfg(test)]
mod tests;
mod upkeep;
mod view;

use std::collections::BTreeSet;

pub use view::*;

/// What the spec asks for.
#[derive(Clone, Debug, Default)]
pub struct Wish {
    pub replicas: u8,
    pub recovers: bool,
    /// Whether the volumes may have a cluster on them that the status knows nothing of.
    pub inherits: bool,
    /// Whether the cluster is known to have had a quorum at some time.
    pub has_formed: bool,
    /// The id of the snapshot to found the cluster from: the one to restore, or later the last backup.
    pub snapshot: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Send the snapshot to this seat.
    Deliver(Seat),
    /// Make this seat the one member of the next epoch.
    Found(Seat, Seed),
    AddLearner(Seat),
    Join(Seat),
    Promote(Seat),
    HandOverTo(Seat),
    Remove(Seat, Cause),
    DeleteVolume(Seat, VolumeCause),
    DeletePod(Seat, PodCause),
    /// Without waiting for its node.
    AbandonPod(Seat),
    Defragment(Seat),
    Disarm(Alarm),
    Wait(Awaited),
    /// Only a human can go on from here.
    Stuck(Impasse),
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seed {
    Nothing,
    Snapshot,
    OwnData,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Surplus,
    DataLost,
    Corrupt,
    NodeGone,
    Unschedulable,
    VolumeDeleted,
    VolumeFull,
    KeepsFailing,
    NeverCaughtUp,
}

/// Why a PVC is deleted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum VolumeCause {
    NotAMember,
    /// It was never bound, and its size or its StorageClass is not what the spec now asks for.
    NeverBound,
    /// etcd was killed before it had saved its first entry, and cannot start on what it left.
    BootstrapInterrupted,
}

/// Why a pod is deleted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodCause {
    /// It is the member's turn in a rolling restart.
    NewSettings,
    /// The member is down, and the spec has other settings for it.
    DownWithOldSettings,
    Finished,
    VolumeDeleted,
    NotAMember,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Awaited {
    ToStart(Seat),
    ToServe(Seat),
    ToCatchUp(Seat),
    ToGo(Seat),
    Quorum,
    Commit,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Impasse {
    /// Quorum cannot return, and the user has not allowed a recovery.
    RecoveryNotAllowed,
    NothingToRecoverFrom,
    /// etcd has found that the members differ, and not which of them are right.
    Corrupt,
    NoSpace,
    /// The volume of the only member is being deleted.
    LastVolumeDeleted,
    /// There is no quorum, and only a pod that does not answer keeps this deleted PVC and its data in existence.
    VolumeHeldByPod(Seat),
    VolumeFull(Seat),
    /// The API server refuses pods with the settings that the spec asks for.
    PodRefused,
}

impl Step {
    /// Whether it changes the cluster, and so must be logged with its inputs.
    pub fn is_change(&self) -> bool {
        !matches!(self, Self::Deliver(_) | Self::Wait(_) | Self::Stuck(_) | Self::Done)
    }
}

/// The seats that should have a volume and a pod. Making those harms nothing, so it is not a step.
pub fn seats(wish: &Wish, view: &View) -> BTreeSet<Seat> {
    let others = match &view.roster {
        Some(roster) => Vec::from_iter(roster.keys()),
        None => Vec::from_iter(view.places.keys()),
    };
    let is_open = |seat: &Seat| match view.place(*seat).volume {
        Volume::Leaving => false,
        // A claim of the same name would hide that this pod's is gone.
        Volume::Absent => {
            *seat < wish.replicas && view.place(*seat).pod.is_none_or(|pod| !pod.is_running && !pod.is_ending)
        }
        _ => true,
    };
    (0..wish.replicas).chain(others.into_iter().copied()).filter(is_open).collect()
}

pub fn next(wish: &Wish, view: &View) -> Step {
    let step = choose(wish, view);
    if !matches!(step, Step::Wait(_) | Step::Done) {
        return step;
    }
    // etcd raises no alarm for a full volume. It exits at the next write that needs space.
    if let Some((seat, _)) = view.places.iter().find(|(_, place)| place.is_volume_full()) {
        return Step::Stuck(Impasse::VolumeFull(*seat));
    }
    let is_held_by_pod = |place: &Place| {
        let is_down = place.report.is_none() && place.pod.is_some_and(|pod| !pod.is_ready && !pod.is_ending);
        view.roster.is_none() && place.volume == Volume::Leaving && is_down
    };
    let held = view.places.iter().find(|(_, place)| is_held_by_pod(place));
    held.map_or(step, |(seat, _)| Step::Stuck(Impasse::VolumeHeldByPod(*seat)))
}

fn choose(wish: &Wish, view: &View) -> Step {
    if let Some(step) = upkeep::broken_pod(view) {
        return step;
    }
    if let Some((seat, _)) = view.places.iter().find(|(_, place)| place.volume == Volume::Mistaken) {
        return Step::DeleteVolume(*seat, VolumeCause::NeverBound);
    }
    if view.roster.is_none() {
        return founding::next(wish, view);
    }
    (membership::heal(wish, view))
        .or_else(|| membership::clear_out(wish, view))
        .or_else(|| upkeep::settle_corruption(view))
        .or_else(|| membership::grow(wish, view))
        .or_else(|| membership::shrink(wish, view))
        .or_else(|| upkeep::maintain(wish, view))
        .unwrap_or_else(|| rest(wish, view))
}

fn rest(wish: &Wish, view: &View) -> Step {
    let wanted = || 0..wish.replicas;
    let awaited = (view.voters().find(|seat| !view.serves_clients(*seat)).map(Awaited::ToServe))
        .or(view.learners().find(|seat| !view.has_caught_up(*seat)).map(Awaited::ToCatchUp))
        .or(wanted().find(|seat| view.member(*seat).is_none()).map(Awaited::ToStart))
        .or(view.learners().next().map(Awaited::ToCatchUp))
        .or(view.places.keys().copied().find(|seat| !wanted().contains(seat)).map(Awaited::ToGo))
        .or((!view.commits).then_some(Awaited::Commit));
    // etcd raises its alarm only once it has refused a write.
    let is_over_quota =
        |seat| view.vitals(seat).is_some_and(|vitals| vitals.quota > 0 && vitals.size >= vitals.quota);
    match awaited {
        Some(awaited) => Step::Wait(awaited),
        None if view.places.values().any(|place| place.volume == Volume::Leaving) => {
            Step::Stuck(Impasse::LastVolumeDeleted)
        }
        None if view.alarms.iter().any(|alarm| alarm.kind == NO_SPACE) => Step::Stuck(Impasse::NoSpace),
        None if view.voters().any(is_over_quota) => Step::Stuck(Impasse::NoSpace),
        None if view.places.values().any(|place| place.pod.is_some_and(|pod| pod.is_refused)) => {
            Step::Stuck(Impasse::PodRefused)
        }
        None => Step::Done,
    }
}
