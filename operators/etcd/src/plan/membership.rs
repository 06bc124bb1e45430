//! With a quorum: who is a member.

use super::{CORRUPT, Cause, Data, Member, PodCause, Seat, Step, View, Volume, VolumeCause, Wish, quorum};

/// Long enough to be sent the largest database over a slow network.
const LEARNING_SECONDS: u64 = 3600;

/// Removes a member that will never serve again. [`grow`] then fills its seat.
///
/// Removing comes first, since a dead voter raises the quorum, and etcd adds nobody beside one.
pub fn heal(wish: &Wish, view: &View) -> Option<Step> {
    view.members().find_map(|(seat, member)| remove(view, seat, ailment(wish, view, seat, member)?))
}

fn ailment(wish: &Wish, view: &View, seat: Seat, member: Member) -> Option<Cause> {
    let place = view.place(seat);
    let awaits_order = !member.votes && !member.has_started && place.data() == Some(Data::Empty);
    if place.is_gone() && !awaits_order {
        return Some(if place.volume == Volume::Absent { Cause::VolumeDeleted } else { Cause::DataLost });
    }
    if let Some(cause) = view.beyond_repair(seat) {
        return Some(cause);
    }
    let corrupt = Vec::from_iter(view.alarms.iter().filter(|alarm| alarm.kind == CORRUPT));
    if corrupt.iter().any(|alarm| alarm.member_id == member.id) && 2 * corrupt.len() < view.voters().count() {
        return Some(Cause::Corrupt);
    }
    if member.votes {
        // The kubelet starts no pod whose PVC is being deleted, so waiting for this member could be in vain.
        let is_down = !view.serves(seat) && place.pod.is_none_or(|pod| !pod.is_ready);
        return (is_down && place.volume == Volume::Leaving).then_some(Cause::VolumeDeleted);
    }
    if seat >= wish.replicas {
        return Some(Cause::Surplus);
    }
    if place.volume != Volume::Bound {
        return Some(Cause::VolumeDeleted);
    }
    let has_had_time = place.report.as_ref().is_some_and(|report| report.uptime > LEARNING_SECONDS);
    (has_had_time && view.leader().is_some() && !view.has_caught_up(seat)).then_some(Cause::NeverCaughtUp)
}

/// `None` unless the rest is a quorum without it.
fn remove(view: &View, seat: Seat, cause: Cause) -> Option<Step> {
    let others = Vec::from_iter(view.voters().filter(|other| *other != seat));
    let serving = Vec::from_iter(others.iter().copied().filter(|other| view.serves(*other)));
    if serving.len() < quorum(others.len()) {
        return None;
    }
    Some(if view.leader() == Some(seat) { Step::HandOverTo(serving[0]) } else { Step::Remove(seat, cause) })
}

/// Deletes what is left in a seat that is no member's, unless it can be a new one's.
///
/// The claim goes first. It lasts as long as the pod, and shows meanwhile that the pod must go too.
pub fn clear_out(wish: &Wish, view: &View) -> Option<Step> {
    view.places.iter().filter(|(seat, _)| view.member(**seat).is_none()).find_map(|(&seat, place)| {
        let is_spent = seat >= wish.replicas
            || matches!(place.data(), Some(Data::Present | Data::Damaged))
            || place.volume == Volume::Lost
            || view.beyond_repair(seat).is_some();
        match place.volume {
            Volume::Unbound | Volume::Mistaken | Volume::Bound | Volume::Lost => {
                is_spent.then_some(Step::DeleteVolume(seat, VolumeCause::NotAMember))
            }
            Volume::Leaving | Volume::Absent if view.beyond_repair(seat) == Some(Cause::NodeGone) => {
                Some(Step::AbandonPod(seat))
            }
            Volume::Leaving | Volume::Absent => {
                let must_go = is_spent || place.volume == Volume::Leaving || place.report.is_some();
                place
                    .pod
                    .filter(|pod| must_go && !pod.is_ending)
                    .map(|_| Step::DeletePod(seat, PodCause::NotAMember))
            }
        }
    })
}

/// Adds members one at a time, each as a learner that is promoted once it has caught up.
pub fn grow(wish: &Wish, view: &View) -> Option<Step> {
    let is_new = |seat: &Seat| view.member(*seat).is_some_and(|member| !member.has_started);
    if let Some(seat) = view.learners().find(is_new) {
        // It must find the members just as its order lists them, so nothing else changes meanwhile.
        return view.place(seat).is_blank().then_some(Step::Join(seat));
    }
    let (voters, serving) = (view.voters().count(), view.voters().filter(|seat| view.serves(*seat)).count());
    let vacant = Vec::from_iter((0..wish.replicas).filter(|seat| view.member(*seat).is_none()));
    // Two voters stop when either does. So a lone one gathers two learners, and they are promoted in a row.
    let has_room = view.learners().count() < if voters == 1 { 2 } else { 1 };
    if has_room && !vacant.is_empty() {
        let seat = vacant.into_iter().find(|seat| view.place(*seat).is_blank())?;
        return (serving >= quorum(voters + 1) || voters == 1).then_some(Step::AddLearner(seat));
    }
    let seat = view.learners().next().filter(|_| view.learners().all(|seat| view.has_caught_up(seat)))?;
    // The new voter is not counted on, unless the only other one must.
    (serving >= quorum(voters + 1) || voters == 1).then_some(Step::Promote(seat))
}

/// Removes a voter that is not wanted, or whose volume a user has deleted.
pub fn shrink(wish: &Wish, view: &View) -> Option<Step> {
    let is_too_many = view.voters().count() > usize::from(wish.replicas);
    let surplus = view.voters().rev().filter(|seat| is_too_many && *seat >= wish.replicas);
    // One that is down goes at once, and one that serves only while all do.
    let surplus = surplus.min_by_key(|seat| view.serves(*seat)).map(|seat| (seat, Cause::Surplus));
    let is_whole = view.learners().count() == 0 && view.voters().count() >= usize::from(wish.replicas);
    let doomed = view.voters().find(|seat| is_whole && view.place(*seat).volume == Volume::Leaving);
    let (seat, cause) = doomed.map(|seat| (seat, Cause::VolumeDeleted)).or(surplus)?;
    let all_serve = view.voters().all(|seat| view.serves_clients(seat));
    remove(view, seat, cause).filter(|_| all_serve || cause == Cause::Surplus && !view.serves(seat))
}
