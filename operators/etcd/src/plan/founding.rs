//! With no quorum in sight: beginning a cluster, or beginning it again.

use super::{
    Awaited, Data, Impasse, Place, PodCause, Seat, Seed, Step, View, Volume, VolumeCause, Wish, quorum,
};

pub fn next(wish: &Wish, view: &View) -> Step {
    let find = |test: &dyn Fn(&Place) -> bool| {
        view.places.iter().find(|(_, place)| test(place)).map(|(seat, _)| *seat)
    };
    if view.epoch == 0 {
        // Any volume may have a cluster on it, unless it is new and no pod can even be given it.
        let is_untouched =
            |place: &Place| !wish.inherits && place.pod.is_some_and(|pod| pod.is_unschedulable);
        return match find(&|place| {
            !(place.is_gone() || is_untouched(place)) || place.data() == Some(Data::Damaged)
        }) {
            Some(seat) => Step::Wait(Awaited::ToStart(seat)),
            // Always the same seat, so that an order whose answer was lost founds no second cluster.
            None if view.place(0).is_blank() => {
                from_outside(wish, view, 0).unwrap_or(Step::Found(0, Seed::Nothing))
            }
            None => Step::Wait(Awaited::ToStart(0)),
        };
    }
    if let Some(seat) = find(&|place| place.data() == Some(Data::Arriving)) {
        return Step::Wait(Awaited::ToStart(seat));
    }

    if let Some(step) = discard_interrupted_bootstrap(wish, view) {
        return step;
    }

    // A partition ends here: whoever is silent may have the freshest data, or a quorum of their own.
    let mut survivors = Vec::new();
    for (seat, place) in view.places.iter().filter(|(_, place)| !place.is_gone()) {
        let freshness = place.report.as_ref().and_then(|report| Some((report.epoch, report.revision?)));
        let Some((freshness, voters)) = freshness.zip(place.voters.as_ref()) else {
            return Step::Wait(Awaited::Quorum);
        };
        survivors.push((freshness, *seat, voters));
    }
    // A change of members makes no revision, so any of those with the highest may know of the last.
    let highest = survivors.iter().map(|(freshness, ..)| *freshness).max();
    let could_meet = survivors.iter().filter(|(freshness, ..)| Some(*freshness) == highest).any(
        |((epoch, _), _, voters)| {
            let is_left =
                |seat: &&Seat| survivors.iter().any(|(other, left, _)| left == *seat && other.0 == *epoch);
            !voters.is_empty() && voters.iter().filter(is_left).count() >= quorum(voters.len())
        },
    );
    if could_meet {
        return Step::Wait(Awaited::Quorum);
    }
    if !wish.recovers {
        return Step::Stuck(Impasse::RecoveryNotAllowed);
    }
    // One that knows of no voter has joined, and been sent nothing yet.
    if let Some((_, seat, _)) = survivors.into_iter().filter(|(.., voters)| !voters.is_empty()).max() {
        return Step::Found(seat, Seed::OwnData);
    }
    let open = view.places.iter().filter(|(_, place)| place.can_take_orders() && place.is_gone());
    // Damaged data is written over last.
    match open.min_by_key(|(_, place)| !place.is_blank()) {
        _ if wish.snapshot.is_none() => Step::Stuck(Impasse::NothingToRecoverFrom),
        Some((seat, _)) => from_outside(wish, view, *seat).unwrap_or(Step::Wait(Awaited::Quorum)),
        None => Step::Wait(Awaited::ToStart(0)),
    }
}

/// The agent of release 0.1.0 can be left with a WAL that has no entry, on which etcd never elects a leader. A first
/// member that knows of no voter, not even itself, and is at revision 1 has never acknowledged a write.
fn discard_interrupted_bootstrap(wish: &Wish, view: &View) -> Option<Step> {
    let place = view.place(0);
    let is_alone = view.places.iter().all(|(seat, other)| *seat == 0 || other.is_gone());
    let is_blank = place.voters.as_ref()?.is_empty() && place.report.as_ref()?.revision? <= 1;
    if wish.has_formed || view.epoch != 1 || !is_alone || !is_blank {
        return None;
    }
    Some(match place.volume {
        Volume::Leaving if place.pod?.is_ending => Step::Wait(Awaited::ToStart(0)),
        Volume::Leaving => Step::DeletePod(0, PodCause::VolumeDeleted),
        _ => Step::DeleteVolume(0, VolumeCause::BootstrapInterrupted),
    })
}

/// `None` if there is no snapshot to start from.
fn from_outside(wish: &Wish, view: &View, seat: Seat) -> Option<Step> {
    let staged = view.place(seat).report.as_ref().and_then(|report| report.staged.as_ref());
    Some(if staged == Some(wish.snapshot.as_ref()?) {
        Step::Found(seat, Seed::Snapshot)
    } else {
        Step::Deliver(seat)
    })
}
