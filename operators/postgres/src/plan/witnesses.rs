//! Making sure that a primary which is out of reach has stopped, where no quorum of replicas proves it.

use std::time::Duration;

use super::{Change, Durability, Report, Scene, State, Step, Volume};
use crate::{
    agent::protocol::LEASE,
    ledger::{Holder, Seat, Witnesses},
};

/// The lease, the time that the agent has to act on its end, and a margin for a busy node.
const UNTIL_FENCED: Duration = LEASE.saturating_add(Duration::from_secs(5));

/// A change to the witnesses, if one is due. Synchronous commits need none.
pub fn adjust(scene: Scene, leader: &Report) -> Option<Step> {
    let Scene { wish, view, ledger } = scene;
    let current = &ledger.witnesses;
    let is_present = |member: &Holder| {
        view.reports().any(|report| report.holder == *member) || leader.in_step.contains(&member.to_string())
    };
    let mut members = scene.in_step();
    members.extend(current.members.iter().copied().filter(is_present));
    let wanted = if ledger.is_standby || matches!(wish.durability, Durability::Synchronous { .. }) {
        Witnesses::default()
    } else if members.is_empty() {
        // Whichever replica comes back must be able to keep the primary serving.
        Witnesses::default()
    } else if members == current.members {
        Witnesses { members, is_in_force: current.is_in_force || scene.is_current(leader) }
    } else {
        Witnesses { members, is_in_force: false }
    };
    (wanted != *current)
        .then(|| Step::Record(ledger.amended(|next| next.witnesses = wanted), Change::Witnesses))
}

/// A replica that may be extending the primary's lease, and that the operator cannot detach.
pub fn silent_witness(scene: Scene) -> Option<Seat> {
    let Scene { view, ledger, .. } = scene;
    let Witnesses { members, is_in_force } = &ledger.witnesses;
    let may_count =
        |seat: Seat| !is_in_force || members.is_empty() || members.iter().any(|member| member.seat == seat);
    let is_silent = |seat: Seat| {
        let place = view.place(seat);
        let has_obeyed = place.report.as_ref().is_some_and(|report| scene.is_current(report));
        matches!(place.volume, Volume::Bound | Volume::Leaving) && !has_obeyed
    };
    view.places
        .keys()
        .copied()
        .find(|seat| *seat != ledger.primary.seat && may_count(*seat) && is_silent(*seat))
}

/// In an election: whether the primary says that it has stopped.
pub fn has_primary_stopped(scene: Scene) -> bool {
    let has_stopped = |primary: &Report| matches!(primary.state, State::Stopped | State::Detached);
    scene.ledger.is_electing()
        && scene.primary().is_some_and(|primary| scene.is_current(primary) && has_stopped(primary))
}

/// In an election: whether neither the operator nor a replica that answers has renewed the lease for long enough.
pub fn has_lease_ended(scene: Scene) -> bool {
    let is_long_detached = |replica: &Report| replica.detached_for.is_none_or(|time| time >= UNTIL_FENCED);
    scene.view.age >= UNTIL_FENCED && scene.replicas().all(is_long_detached)
}
