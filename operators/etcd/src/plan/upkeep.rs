//! With the members as they should be: restarts, defragmentation and alarms.

use windvane_stateful::rolling::{self, Turn};

use super::{Awaited, CORRUPT, Data, Impasse, NO_SPACE, PodCause, Seat, Step, View, Vitals, Volume, Wish};
use crate::agent::protocol::MIN_FREE_BYTES;

/// Deletes a pod that is not serving, and that a new one may fix. So it needs no turn, nor a quorum.
pub fn broken_pod(view: &View) -> Option<Step> {
    view.places.keys().find_map(|seat| Some(Step::DeletePod(*seat, defect(view, *seat)?)))
}

fn defect(view: &View, seat: Seat) -> Option<PodCause> {
    let place = view.place(seat);
    let pod = place.pod.filter(|pod| !pod.is_ending)?;
    if pod.has_finished {
        return Some(PodCause::Finished);
    }
    if place.volume == Volume::Leaving {
        // The pod is all that keeps the volume, so it stays as long as the volume may have data.
        return place.data().is_some_and(Data::is_gone).then_some(PodCause::VolumeDeleted);
    }
    if pod.is_ready || place.vitals.is_some_and(|vitals| vitals.is_in_sync) || place.is_node_lost() {
        return None;
    }
    if pod.has_last_good_settings && view.needs_last_good_settings(seat) {
        return None;
    }
    // A pod with good settings may only be booting or waiting for a quorum, and the new settings may be bad.
    let has_nothing_to_lose = !pod.has_last_good_settings
        || place.is_failing()
        || pod.is_long_unready
        || place.data() == Some(Data::Empty);
    (pod.is_outdated && has_nothing_to_lose).then_some(PodCause::DownWithOldSettings)
}

/// An alarm of corruption stops all writes. It is cleared once the member that it names is gone.
pub fn settle_corruption(view: &View) -> Option<Step> {
    let alarm = view.alarms.iter().find(|alarm| alarm.kind == CORRUPT)?;
    let is_open = alarm.member_id == 0 || view.members().any(|(_, member)| member.id == alarm.member_id);
    Some(if is_open { Step::Stuck(Impasse::Corrupt) } else { Step::Disarm(*alarm) })
}

pub fn maintain(wish: &Wish, view: &View) -> Option<Step> {
    let has_room = |seat| view.vitals(seat).is_some_and(|vitals| vitals.size < vitals.quota / 10 * 9);
    if let Some(alarm) =
        view.alarms.iter().find(|alarm| alarm.kind == NO_SPACE && view.voters().all(has_room))
    {
        return Some(Step::Disarm(*alarm));
    }
    let can_spare_one = view.voters().count() > 2;
    // A seat may be vacant for the very settings that a restart would spread.
    let is_whole = view.voters().count() >= usize::from(wish.replicas);
    let is_outdated = |seat| {
        let place = view.place(seat);
        is_whole && place.volume == Volume::Bound && place.pod.is_some_and(|pod| pod.is_outdated)
    };
    let needs_defragmenting = |seat| {
        // The new file is written beside the old one, and must not fill the volume.
        let free = view.place(seat).report.as_ref().and_then(|report| report.free_bytes).unwrap_or(u64::MAX);
        view.vitals(seat).is_some_and(|vitals| {
            is_bloated(vitals, can_spare_one) && free.saturating_sub(vitals.size_in_use) >= MIN_FREE_BYTES
        })
    };
    in_turn(view, is_outdated, |seat| Step::DeletePod(seat, PodCause::NewSettings))
        .or_else(|| in_turn(view, needs_defragmenting, Step::Defragment))
}

/// A member serves nothing while it is defragmented, so that must be worth it.
fn is_bloated(Vitals { size, size_in_use, quota, .. }: Vitals, can_spare_one: bool) -> bool {
    let free = size.saturating_sub(size_in_use);
    quota > 0 && free > quota / 10 && (size > quota / 10 * 8 || can_spare_one && free > size / 2)
}

fn in_turn(view: &View, is_due: impl Fn(Seat) -> bool, step: fn(Seat) -> Step) -> Option<Step> {
    let members = Vec::from_iter(view.voters().map(|seat| rolling::Member {
        key: seat,
        is_due: is_due(seat),
        serves: view.serves_clients(seat),
        leads: view.leader() == Some(seat),
    }));
    Some(match rolling::next(&members)? {
        Turn::Of(seat) => step(seat),
        Turn::HandOverTo(seat) => Step::HandOverTo(seat),
        Turn::Await(seat) => Step::Wait(Awaited::ToServe(seat)),
    })
}
