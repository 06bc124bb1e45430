//! The next safe step. Everything that can lose data is decided here, from plain values.

mod election;
mod quorum;
#[cfg(test)]
mod tests;
mod upkeep;
mod view;

use std::{collections::BTreeSet, time::Duration};

pub use view::*;

pub use crate::agent::protocol::Task;
use crate::ledger::{Ledger, Lsn, Phase, Quorum, Seat};

/// How long an agent that answers is given to obey a ledger, and a primary to stop cleanly.
const TO_OBEY: Duration = Duration::from_secs(10);
const TO_STOP: Duration = Duration::from_secs(70);
/// A replica of an earlier term that has not opened by then is copied anew.
const TO_RECOVER: Duration = Duration::from_secs(900);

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
    Failover,
    Switchover,
    /// With what may have been lost.
    Promoted(Option<Loss>),
    /// The election is off, and the primary goes on.
    Reinstated,
    /// A switchover was asked for to the primary itself.
    Met,
}

/// Bytes of WAL that the old primary was seen to have, and the new one lacks. It may have written more.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Loss(pub u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Awaited {
    ToStart(Seat),
    ToCatchUp(Seat),
    ToGo(Seat),
    /// The ledger is missing, and this one's copy may be the latest.
    ToTell(Seat),
    Orders(Seat),
    Quorum,
    Detachment,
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
/// primary has stopped, so that they get all its WAL.
pub fn may_inform(view: &View, ledger: &Ledger, seat: Seat) -> bool {
    let is_stopping = |report: &Report| matches!(report.state, State::Leading | State::Stopping);
    let is_overdue = view.age > TO_STOP && view.ledger.as_ref() == Some(ledger);
    let primary = view.place(ledger.primary.seat).report.as_ref();
    seat == ledger.primary.seat
        || !matches!(ledger.phase, Phase::Electing { heir: Some(_) })
        || !primary.is_some_and(is_stopping)
        || is_overdue
}

/// What to keep as [`View::last_seen`]. It moves in strides, since each costs a write.
pub fn last_seen(wish: &Wish, view: &View) -> Lsn {
    let (Some(ledger), Durability::Asynchronous { max_lag }) = (&view.ledger, wish.durability) else {
        return 0;
    };
    let position = Scene { wish, view, ledger }.leader().and_then(|leader| leader.position);
    position.filter(|position| position.abs_diff(view.last_seen) > max_lag / 8).unwrap_or(view.last_seen)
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
    match latest {
        // Unless its last reader has lost that volume. So nothing is taken as proven.
        Some(latest) => Step::Record(latest.amended(|it| it.proven = Quorum::default()), Change::Recovered),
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
