//! What is done while a primary serves: replicas are brought in, restarted and removed.

use windvane_stateful::rolling::{self, Member, Turn};

use super::{
    Awaited, Change, Closed, ForkCause, Report, Scene, State, Step, SwitchoverCause, TO_OBEY, TO_RECOVER,
    Task, View, Volume, Wish, quorum, witnesses,
};
use crate::ledger::{Phase, Seat};

pub fn next(scene: Scene) -> Step {
    let Scene { wish, view, ledger } = scene;
    let Some(leader) = scene.leader() else { return Step::Wait(Awaited::ToStart(ledger.primary.seat)) };
    let hand_over = |heir: Seat, request: Option<&String>, cause: SwitchoverCause| {
        let next = ledger.amended(|it| {
            it.phase = Phase::Electing { heir: Some(heir) };
            it.switchover = request.or(ledger.switchover.as_ref()).cloned();
        });
        Step::Record(next, Change::Switchover(cause))
    };
    if ledger.is_standby && !wish.follows {
        return hand_over(ledger.primary.seat, None, SwitchoverCause::StandbyPromoted);
    }
    // Or the annotation would apply to the next failover, about which the user has said nothing.
    if scene.is_forced() {
        return Step::Record(ledger.amended(|_| ()), Change::ForceWithdrawn);
    }

    let chore = chore(scene);
    let next_out = match chore {
        Step::DeletePod(seat) | Step::DeleteVolume(seat) | Step::Assign(seat, _) => Some(seat),
        _ => None,
    };
    // Or one that has just been let go would be taken back while the news of that is on its way.
    let admits = !matches!(chore, Step::Wait(Awaited::Orders(_))) || view.age > TO_OBEY;
    if let Some(step) = quorum::adjust(scene, leader, next_out, admits) {
        return step;
    }
    if let Some(step) = witnesses::adjust(scene, leader).or_else(|| fork_archive(scene)) {
        return step;
    }
    if let Some(step) = scene.replicas().find_map(|replica| mend(scene, leader, replica)) {
        return step;
    }

    let request = wish.switchover.as_ref().filter(|(request, _)| Some(request) != ledger.switchover.as_ref());
    let seat = ledger.primary.seat;
    match request {
        Some((request, Some(named))) if *named == seat => {
            return Step::Record(ledger.amended(|it| it.switchover = Some(request.clone())), Change::Met);
        }
        Some((request, named)) if let Some(heir) = heir(scene, *named) => {
            return hand_over(heir, Some(request), SwitchoverCause::Requested);
        }
        _ if !scene.is_staying(seat)
            && let Some(heir) = heir(scene, None) =>
        {
            let cause =
                if seat < wish.instances { SwitchoverCause::Leaving } else { SwitchoverCause::ScaledAway };
            return hand_over(heir, None, cause);
        }
        _ => {}
    }

    // Strict with one replica, that one stays required through its restart.
    let is_released = |seat| !ledger.proven.has_seat(seat) || ledger.required.has_seat(seat);
    match chore {
        Step::DeletePod(due) if due == seat && wish.instances > 1 => heir(scene, None)
            .map_or(Step::Wait(Awaited::Heir), |heir| hand_over(heir, None, SwitchoverCause::Rollout)),
        _ if next_out.is_some_and(|seat| !is_released(seat)) => Step::Wait(Awaited::Quorum),
        Step::Done if ledger.proven != ledger.required => Step::Wait(Awaited::Quorum),
        Step::Done if request.is_some() => Step::Wait(Awaited::Heir),
        chore => chore,
    }
}

/// Moves to a new folder if the current one has WAL of another history. A deposed primary also finds such WAL, but it is
/// the one that has diverged.
fn fork_archive(scene: Scene) -> Option<Step> {
    let Scene { wish, view, ledger } = scene;
    let has_conflict = |report: &&Report| {
        let conflict = report.archive.as_ref().and_then(|archive| archive.conflict.as_ref());
        report.term == Some(ledger.term)
            && conflict.is_some_and(|conflict| conflict.archive_uid == ledger.archive_uid())
    };
    let seat = view.reports().find(has_conflict)?.holder.seat;
    let forked = ledger.amended(|next| next.founder = format!("{}-r{}", wish.uid, next.revision));
    Some(Step::Record(forked, Change::ArchiveForked(ForkCause::Conflict(seat))))
}

/// Removes what can hold no data any more, whatever the primary is doing.
pub fn tidy(wish: &Wish, view: &View) -> Option<Step> {
    let has_leader = view.ledger.iter().any(|ledger| Scene { wish, view, ledger }.leader().is_some());
    let primary = view.ledger.as_ref().map(|ledger| ledger.primary.seat);
    view.places.iter().find_map(|(seat, place)| {
        // The pod is all that keeps a deleted claim, which may be the only copy.
        let is_spare =
            place.report.iter().any(|report| report.term.is_none()) || has_leader && Some(*seat) != primary;
        let is_over = |pod: &super::Pod| {
            let has_no_volume =
                matches!(place.volume, Volume::Leaving | Volume::Absent) && (is_spare || !pod.is_running);
            // Its node may be gone, or its settings may be why it does not start.
            let is_stillborn =
                pod.is_outdated && !pod.is_ready && place.report.is_none() && Some(*seat) != primary;
            !pod.is_ending && (pod.has_finished || has_no_volume || is_stillborn)
        };
        match place.volume {
            Volume::Lost | Volume::Mistaken => Some(Step::DeleteVolume(*seat)),
            _ => place.pod.filter(is_over).map(|_| Step::DeletePod(*seat)),
        }
    })
}

/// What brings a replica's data into this term. The primary has every commit, so none is lost by it.
fn mend(scene: Scene, leader: &Report, replica: &Report) -> Option<Step> {
    let (ledger, seat) = (scene.ledger, replica.holder.seat);
    let is_free =
        !matches!(replica.state, State::Working | State::Stopping) && scene.view.place(seat).is_informed;
    // Its next pod may be what it needs.
    let is_outdated = scene.view.place(seat).pod.is_some_and(|pod| pod.is_outdated);
    if !is_free || is_outdated || seat >= scene.wish.instances {
        return None;
    }
    // Until the primary has proved a quorum without it, it may be the only replica that has some commit.
    if ledger.proven.members.contains(&replica.holder) && !ledger.required.members.contains(&replica.holder) {
        return None;
    }
    // An agent of release 0.1.0 also calls a replica stuck that merely has WAL left to replay.
    let may_be_replaying =
        replica.is_from_release_0_1_0() && replica.state == State::Following && !replica.has_replayed;
    let is_stuck = replica.is_stuck && !may_be_replaying && !scene.is_ahead(replica);
    let is_still = matches!(replica.state, State::Stopped | State::Detached);
    let task = match replica.term {
        None => Task::Copy,
        Some(term) if term < ledger.earliest => Task::Copy,
        Some(term) if term == ledger.term => is_stuck.then_some(Task::Copy)?,
        Some(_) if !is_still && is_stuck => Task::Copy,
        Some(_) if !is_still && replica.is_from_release_0_1_0() && scene.view.age > TO_RECOVER => Task::Copy,
        Some(_) if !is_still => return None,
        Some(_) if ledger.is_standby => Task::Attach,
        Some(term) if term + 1 == ledger.term && replica.position.is_some_and(|end| end <= ledger.fork) => {
            Task::Attach
        }
        Some(_) => (leader.can_rewind && (replica.state == State::Stopped || replica.has_replayed))
            .then_some(Task::Rewind)?,
    };
    Some(Step::Assign(seat, task))
}

/// A replica that can take over now, even if the primary should vanish halfway.
fn heir(scene: Scene, named: Option<Seat>) -> Option<Seat> {
    let fit = scene.in_step().into_iter().map(|holder| holder.seat).filter(|seat| scene.is_staying(*seat));
    let is_outdated = |seat: &Seat| scene.view.place(*seat).pod.is_some_and(|pod| pod.is_outdated);
    // One that is closed would first have to rebuild its indexes.
    let is_closed =
        |seat: &Seat| scene.view.place(*seat).report.as_ref().is_some_and(|report| report.closed.is_some());
    fit.filter(|seat| named.is_none_or(|named| named == *seat))
        .min_by_key(|seat| (is_closed(seat), is_outdated(seat)))
        .filter(|_| scene.ledger.proven == scene.ledger.required)
}

/// The next removal or restart, as if the quorum were no concern.
fn chore(scene: Scene) -> Step {
    let Scene { wish, view, ledger } = scene;
    let (primary, in_step) = (ledger.primary.seat, scene.in_step());
    let closed = |seat: Seat| view.place(seat).report.as_ref().and_then(|report| report.closed.as_ref());
    let serves = |seat: Seat| {
        let is_ready = view.place(seat).pod.is_some_and(|pod| pod.is_ready && !pod.is_ending);
        is_ready
            && closed(seat).is_none()
            && (seat == primary || in_step.iter().any(|holder| holder.seat == seat))
    };
    let is_outdated = |seat: Seat| view.place(seat).pod.is_some_and(|pod| pod.is_outdated && !pod.is_ending);

    let mut surplus =
        view.places.iter().rev().filter(|(seat, _)| **seat >= wish.instances && **seat != primary);
    if let Some((seat, place)) = surplus.next() {
        match place.volume {
            Volume::Leaving | Volume::Absent => return Step::Wait(Awaited::ToGo(*seat)),
            // It is the only good replica.
            _ if ledger.required.members.len() == 1
                && ledger.required.has_seat(*seat)
                && !(0..wish.instances).all(serves) => {}
            _ => return Step::DeleteVolume(*seat),
        }
    }
    // Restarting one that does not serve disturbs nobody, and may be what it needs.
    let is_idle =
        |seat: &Seat| !serves(*seat) && view.place(*seat).report.iter().all(|it| it.state != State::Working);
    if let Some(seat) =
        (0..wish.instances).filter(is_idle).find(|seat| *seat != primary && is_outdated(*seat))
    {
        return Step::DeletePod(seat);
    }
    // The user has taken back the image for which it is rebuilding its indexes.
    if is_outdated(primary) && matches!(closed(primary), Some(Closed::Reindexing(_))) {
        return Step::DeletePod(primary);
    }
    if let Some(seat) = std::iter::once(primary).chain(0..wish.instances).find(|seat| closed(*seat).is_some())
    {
        return Step::Wait(Awaited::ToOpen(seat));
    }
    if let Some(seat) = (0..wish.instances).find(|seat| !serves(*seat)) {
        let is_up = view.place(seat).report.iter().any(|report| report.state == State::Following);
        return Step::Wait(if is_up { Awaited::ToCatchUp(seat) } else { Awaited::ToStart(seat) });
    }
    // A replica's limits must be raised before the primary's are, so all must have said what they need.
    let needs_restart = |seat: Seat| view.place(seat).report.as_ref().and_then(|report| report.needs_restart);
    if let Some(seat) =
        (0..wish.instances).find(|it| !view.place(*it).is_informed || needs_restart(*it).is_none())
    {
        return Step::Wait(Awaited::Orders(seat));
    }
    // Some parameters are found to be bad only by a start. What one instance has rejected, the next is not restarted for.
    let is_refused = |seat: Seat| {
        let own = view.place(seat).report.as_ref().map(|report| &report.rejected_parameters);
        view.reports().any(|other| match other.is_from_release_0_1_0() {
            true => other.refusal.is_some(),
            false => own.is_some_and(|own| !other.rejected_parameters.is_subset(own)),
        })
    };
    let member = |seat: Seat| Member {
        key: seat,
        is_due: is_outdated(seat) || !is_refused(seat) && needs_restart(seat) == Some(true),
        serves: true,
        leads: seat == primary,
    };
    let seat = match rolling::next(&Vec::from_iter((0..wish.instances).map(member))) {
        None if primary >= wish.instances => return Step::Wait(Awaited::Heir),
        None => return Step::Done,
        Some(Turn::Of(seat) | Turn::Await(seat)) => seat,
        Some(Turn::HandOverTo(_)) => primary,
    };
    // A limit can be lowered only by the primary's own restart: a replica must keep up with the old one.
    if is_outdated(seat) { Step::DeletePod(seat) } else { Step::Assign(seat, Task::Restart) }
}
