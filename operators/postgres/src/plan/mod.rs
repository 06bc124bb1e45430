//! The next safe step. Everything that can lose data is decided here, from plain values.

mod election;
mod quorum;
mod settings;
#[cfg(test)]
mod tests;
mod upkeep;
mod view;
mod witnesses;

use std::{collections::BTreeSet, time::Duration};

pub use settings::good_settings;
pub use view::*;

pub use crate::agent::protocol::Task;
use crate::ledger::{Ledger, Lsn, Phase, Quorum, Seat};

/// How long an agent that answers is given to obey a ledger, and a primary to stop cleanly.
const TO_OBEY: Duration = Duration::from_secs(10);
const TO_STOP: Duration = Duration::from_secs(70);
/// A replica of an earlier term that has not opened by then is copied anew, if its agent is of release 0.1.0 and so
/// cannot tell whether it is making progress.
const TO_RECOVER: Duration = Duration::from_secs(900);
/// The default of `maximum_lag_on_failover`.
pub const DEFAULT_MAX_LAG: u64 = 32 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Replace the ledger, if it is still the one that was seen.
    Record(Ledger, Change),
    Assign(Seat, Task),
    DeletePod(Seat),
    DeleteVolume(Seat),
    Wait(Awaited),
    /// No instance may take writes until something changes.
    Stuck(Impasse),
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Founding,
    Founded,
    /// The ledger was missing or old, and the agents' is taken.
    Recovered,
    Required,
    Proven,
    Witnesses,
    Failover(Failure),
    Switchover(SwitchoverCause),
    /// With what may have been lost.
    Promoted(Option<Loss>),
    /// The election is off, and the primary goes on.
    Reinstated,
    /// A switchover was asked for to the primary itself.
    Met,
    /// A failover was forced, and the primary has come back first.
    ForceWithdrawn,
    /// The cluster gets a new folder in its archive.
    ArchiveForked(ForkCause),
}

/// Why the primary is being replaced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    DataLost,
    PodDeleted,
    PodEvicted,
    /// Its pod exists, and the kubelet says that its container is not running.
    ContainerDown,
    /// Its agent answers, and PostgreSQL does not serve.
    PostgresDown,
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SwitchoverCause {
    Requested,
    /// Its node is being drained or has lost the control plane, or its pod or PVC is being deleted.
    Leaving,
    ScaledAway,
    Rollout,
    StandbyPromoted,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ForkCause {
    Restored,
    /// The instance in this seat has found another history's WAL in the folder.
    Conflict(Seat),
}

/// Bytes of WAL that the old primary was seen to have, and the new one lacks. It may have written more. `None` if its
/// position was never recorded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Loss(pub Option<u64>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Awaited {
    ToStart(Seat),
    ToCatchUp(Seat),
    /// It runs, and lets no client in.
    ToOpen(Seat),
    ToGo(Seat),
    /// The ledger is missing, and this one's copy may be the latest.
    ToTell(Seat),
    Orders(Seat),
    Quorum,
    Detachment,
    /// The old primary may be running out of reach, until its lease ends.
    LeaseEnd,
    Heir,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Impasse {
    /// Only the primary is known to have every commit.
    NoneProven,
    /// Too many of the synchronous replicas are silent.
    TooFewAnswer,
    NoReplica,
    /// The cluster had data, and no volume has any.
    NoData,
    /// By this many bytes.
    Lagging(u64),
    /// The primary's position was never recorded.
    LagUnknown,
    /// This silent replica may still be following the primary, which would then still take writes.
    MayStillServe(Seat),
}

pub fn next(wish: &Wish, view: &View) -> Step {
    if wish.instances == 0 {
        // The primary first, while the replicas can still take its last words.
        let primary = view.ledger.as_ref().map(|ledger| ledger.primary.seat);
        let pods = view.places.iter().filter_map(|(seat, place)| Some((*seat, place.pod?)));
        return match pods.min_by_key(|(seat, _)| Some(*seat) != primary) {
            Some((seat, pod)) if pod.is_ending => Step::Wait(Awaited::ToGo(seat)),
            Some((seat, _)) => Step::DeletePod(seat),
            None => Step::Done,
        };
    }
    let known = view.ledger.as_ref().map_or(0, |ledger| ledger.revision);
    let step = match &view.ledger {
        Some(ledger) if view.reports().all(|report| report.revision() <= known) => {
            let scene = Scene { wish, view, ledger };
            match ledger.phase {
                Phase::Founding => found(scene),
                _ if view.shares_archive => {
                    let forked = ledger.amended(|next| next.founder.clone_from(&wish.uid));
                    Step::Record(forked, Change::ArchiveForked(ForkCause::Restored))
                }
                Phase::Electing { heir } => election::decide(scene, heir),
                Phase::Ruling if scene.leader().is_none() => election::consider(scene),
                Phase::Ruling => upkeep::next(scene),
            }
        }
        _ => begin(wish, view),
    };
    let is_empty = |place: &Place| place.report.as_ref().is_some_and(|report| report.term.is_none());
    let step = match step {
        // An empty database, or the `clone` of long ago, must not take the place of the data.
        Step::Record(_, Change::Founding) if view.had_data => Step::Stuck(Impasse::NoData),
        Step::Stuck(_) if view.places.values().all(is_empty) => Step::Stuck(Impasse::NoData),
        step => step,
    };
    match step {
        Step::Wait(_) | Step::Stuck(_) | Step::Done => upkeep::tidy(wish, view).unwrap_or(step),
        step => step,
    }
}

/// The seats that should have a claim and a pod.
pub fn seats(wish: &Wish, view: &View) -> BTreeSet<Seat> {
    let held = view.places.iter().filter(|(_, place)| place.volume == Volume::Bound).map(|(seat, _)| *seat);
    let is_founded = view.ledger.as_ref().is_some_and(|ledger| ledger.phase != Phase::Founding);
    (0..if is_founded { wish.instances } else { wish.instances.min(1) }).chain(held).collect()
}

/// Whether an agent may be sent the ledger now. In a switchover the replicas stay attached until the
/// primary has stopped, so that they get all its WAL. A restored pod starts archiving at its first order.
pub fn may_inform(view: &View, ledger: &Ledger, seat: Seat) -> bool {
    if view.shares_archive && view.ledger.as_ref().is_none_or(|seen| seen.founder == ledger.founder) {
        return false;
    }
    let is_stopping = |report: &Report| matches!(report.state, State::Leading | State::Stopping);
    let is_overdue = view.age > TO_STOP && view.ledger.as_ref() == Some(ledger);
    let primary = view.place(ledger.primary.seat).report.as_ref();
    seat == ledger.primary.seat
        || !matches!(ledger.phase, Phase::Electing { heir: Some(_) })
        || !primary.is_some_and(is_stopping)
        || is_overdue
}

/// The instance whose lease the operator renews under `ledger`, if any.
pub fn lease_holder<'a>(view: &'a View, ledger: &Ledger) -> Option<&'a Report> {
    let is_known_to_be_latest = view.reports().all(|report| report.revision() <= ledger.revision);
    let primary = view.reports().find(|report| report.holder == ledger.primary);
    primary.filter(|_| is_known_to_be_latest && !ledger.is_electing())
}

/// Whether the primary needs a lease: only if there is, or is going to be, another instance that could replace it.
pub fn needs_lease(ledger: &Ledger, seats: &BTreeSet<Seat>) -> bool {
    seats.len() > 1 && !ledger.is_standby
}

/// What to keep as [`View::last_seen`] after `step`. Each change costs a write, so it moves in strides while every
/// replica is in step.
pub fn last_seen(wish: &Wish, view: &View, step: &Step) -> Option<Lsn> {
    if let Step::Record(next, Change::Promoted(_)) = step {
        return Some(next.fork);
    }
    let scene = Scene { wish, view, ledger: view.ledger.as_ref()? };
    let Some(position) = scene.leader().and_then(|leader| leader.position) else { return view.last_seen };
    if view.places.len() == 1 {
        return None;
    }
    let stride = match wish.durability {
        _ if scene.in_step().len() + 1 < view.places.len() => 0,
        Durability::Asynchronous { max_lag } => max_lag / 8,
        Durability::Synchronous { .. } => DEFAULT_MAX_LAG / 8,
    };
    view.last_seen.filter(|last| last.abs_diff(position) <= stride).or(Some(position))
}

/// With no ledger, or with one that is behind an agent's, as after the API server's own restore.
fn begin(wish: &Wish, view: &View) -> Step {
    if let Some((seat, _)) =
        view.places.iter().find(|(_, it)| it.volume == Volume::Bound && it.report.is_none())
    {
        let is_first = view.places.len() == 1 && view.ledger.is_none();
        return Step::Wait(if is_first { Awaited::ToStart(*seat) } else { Awaited::ToTell(*seat) });
    }
    // A later ledger than any of these has reached nobody, and so has had no effect.
    let latest = view.reports().filter_map(|report| report.ledger.as_ref()).max_by_key(|it| it.revision);
    let Some(first) = view.reports().next() else { return Step::Wait(Awaited::ToStart(0)) };
    let forget_proofs = |ledger: &mut Ledger| {
        ledger.proven = Quorum::default();
        ledger.witnesses.is_in_force = false;
    };
    match latest {
        // Unless its last reader has lost that volume. So nothing is taken as proven.
        Some(latest) => Step::Record(latest.amended(forget_proofs), Change::Recovered),
        None => Step::Record(founding(wish, &Ledger::default(), first), Change::Founding),
    }
}

fn founding(wish: &Wish, before: &Ledger, founder: &Report) -> Ledger {
    let is_strict = matches!(wish.durability, Durability::Synchronous { is_strict: true, .. });
    Ledger {
        revision: before.revision + 1,
        term: 1,
        earliest: 1,
        primary: founder.holder,
        required: Quorum { members: BTreeSet::new(), acks: usize::from(is_strict && !wish.follows) },
        is_standby: wish.follows,
        major: wish.major,
        founder: wish.uid.clone(),
        switchover: wish.switchover.clone().map(|(request, _)| request),
        ..Ledger::default()
    }
}

fn found(scene: Scene) -> Step {
    let Scene { wish, view, ledger } = scene;
    let (seat, place) = (ledger.primary.seat, view.place(ledger.primary.seat));
    if scene.leader().is_some() {
        return Step::Record(ledger.amended(|it| it.phase = Phase::Ruling), Change::Founded);
    }
    let differs = |report: &&Report| {
        report.term.is_none()
            && (report.holder, wish.major, wish.follows) != (ledger.primary, ledger.major, ledger.is_standby)
    };
    match place.report.as_ref().filter(differs) {
        Some(founder) => Step::Record(founding(wish, ledger, founder), Change::Founding),
        None if place.pod.is_some_and(|pod| pod.is_outdated && !pod.is_ending) => Step::DeletePod(seat),
        None => Step::Wait(Awaited::ToStart(seat)),
    }
}
