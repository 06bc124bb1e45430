//! With the members as they should be: restarts, defragmentation and alarms.

use windvane_stateful::rolling::{self, Turn};

use super::{Awaited, CORRUPT, Data, Impasse, NO_SPACE, Seat, Step, View, Vitals, Volume, Wish};

/// A pod that is surely not serving, and that a new one may mend. So it needs no turn, nor a quorum.
pub fn broken_pod(view: &View) -> Option<Seat> {
    let (seat, _) = view.places.iter().find(|(_, place)| {
        let Some(pod) = place.pod.filter(|pod| !pod.is_ending) else { return false };
        let is_idle = match &place.report {
            Some(report) => report.data == Data::Empty || report.trouble.is_some(),
            None => !pod.is_running,
        };
        let is_mendable =
            pod.is_outdated && is_idle && place.vitals.is_none() && place.volume != Volume::Leaving;
        let holds_back_nothing = place.volume == Volume::Leaving && place.data().is_some_and(Data::is_gone);
        pod.has_finished || is_mendable || holds_back_nothing
    })?;
    Some(*seat)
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
    let is_bloated = |seat| view.vitals(seat).is_some_and(|vitals| is_bloated(vitals, can_spare_one));
    in_turn(view, is_outdated, Step::DeletePod).or_else(|| in_turn(view, is_bloated, Step::Defragment))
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
