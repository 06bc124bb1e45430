//! When a primary is replaced, and by whom.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Awaited, Change, Durability, Failure, Impasse, Loss, Report, Scene, State, Step, TO_OBEY, TO_STOP,
    quorum, witnesses,
};
use crate::ledger::{Holder, Lsn, Phase, Quorum, Seat, Witnesses};

/// Who may be promoted: those of `term` whose WAL reaches `position`.
struct Bar {
    term: u32,
    position: Lsn,
    may_lose: bool,
}

/// The primary does not serve. Nobody is detached unless one could then be promoted.
pub fn consider(scene: Scene) -> Step {
    let Scene { view, ledger, .. } = scene;
    let (seat, pod) = (ledger.primary.seat, view.place(ledger.primary.seat).pod);
    let state = scene.primary().map(|report| report.state);
    let is_leaving = pod.is_none_or(|pod| pod.is_ending || pod.has_finished);
    // While a replica hears from it, it is only the operator that does not.
    let is_lost = scene.is_primary_gone()
        || is_leaving && state.is_none_or(|state| state == State::Stopping)
        || state != Some(State::Restarting) && scene.replicas().all(|it| !it.hears_primary);
    let is_informing = scene.replicas().any(|it| !scene.is_current(it)) && view.age <= TO_OBEY;
    if !is_lost || is_informing {
        return Step::Wait(Awaited::ToStart(seat));
    }
    let able = Vec::from_iter(scene.replicas().filter(|it| it.position.is_some() && scene.is_current(it)));
    match bar(scene, &able, may_lose(scene, None)) {
        // One that is shutting down has yet to send its last WAL.
        Ok(_) if state == Some(State::Stopping) => Step::Wait(Awaited::ToGo(seat)),
        Ok(_) => {
            let next = ledger.amended(|it| it.phase = Phase::Electing { heir: None });
            Step::Record(next, Change::Failover(failure(scene)))
        }
        // A new pod may mend it.
        Err(_) if pod.is_some_and(|pod| pod.is_outdated && !pod.is_ending && !pod.is_ready) => {
            Step::DeletePod(seat)
        }
        Err(_) if state.is_some() || !scene.is_primary_gone() && pod.is_none_or(|pod| !pod.is_running) => {
            Step::Wait(Awaited::ToStart(seat))
        }
        Err(impasse) => Step::Stuck(impasse),
    }
}

fn failure(scene: Scene) -> Failure {
    let place = scene.view.place(scene.ledger.primary.seat);
    match place.pod {
        _ if scene.is_primary_gone() => Failure::DataLost,
        None => Failure::PodDeleted,
        Some(pod) if pod.has_finished => Failure::PodEvicted,
        Some(pod) if pod.is_ending => Failure::PodDeleted,
        Some(_) if place.report.is_some() => Failure::PostgresDown,
        Some(pod) if !pod.is_running => Failure::ContainerDown,
        Some(_) => Failure::Unreachable,
    }
}

/// Commits are not given up while the primary answers and may well come up again, as in its crash recovery.
fn may_lose(scene: Scene, heir: Option<Seat>) -> bool {
    scene.is_forced() || scene.primary().is_none_or(|primary| heir.is_none() && primary.trouble.is_some())
}

pub fn decide(scene: Scene, heir: Option<Seat>) -> Step {
    let Scene { wish, view, ledger } = scene;
    let is_detached = |report: &&Report| {
        scene.is_current(report) && report.state == State::Detached && report.position.is_some()
    };
    // A standby cluster's primary is a replica too, and so is one that was never promoted.
    let mut detached = Vec::from_iter(view.reports().filter(is_detached));
    // Only these have been seen to follow this term's WAL, so only their positions are known to be on it.
    let is_vouched = |it: &&Report| {
        ledger.proven.members.contains(&it.holder)
            || it.holder == ledger.primary
            || Some(it.holder.seat) == heir
    };
    if matches!(wish.durability, Durability::Synchronous { .. }) && !ledger.is_standby && !scene.is_forced() {
        detached.retain(is_vouched);
    }
    let is_on_its_way = |report: &Report| match report.state {
        _ if report.holder == ledger.primary && heir.is_none() => false,
        State::Stopping | State::Leading | State::Following => true,
        _ => !scene.is_current(report),
    };
    if view.reports().any(is_on_its_way)
        && view.age < if heir.is_some() { TO_STOP + TO_OBEY } else { TO_OBEY }
    {
        return Step::Wait(Awaited::Detachment);
    }

    let chosen = bar(scene, &detached, may_lose(scene, heir)).and_then(|bar| {
        let fit = detached.iter().filter(|it| it.term == Some(bar.term) && it.position >= Some(bar.position));
        let rank = |report: &&&Report| {
            let seat = report.holder.seat;
            (
                Some(seat) == heir && !bar.may_lose,
                report.position,
                scene.is_staying(seat),
                std::cmp::Reverse(seat),
            )
        };
        Ok((*fit.max_by_key(rank).ok_or(Impasse::NoReplica)?, bar))
    });
    let is_standby = ledger.is_standby && wish.follows;
    let reinstate = || Step::Record(ledger.amended(|it| it.phase = Phase::Ruling), Change::Reinstated);
    let (winner, bar) = match chosen {
        Ok(chosen) => chosen,
        Err(_) if scene.primary().is_some() => return reinstate(),
        Err(impasse) => return Step::Stuck(impasse),
    };

    if bar.may_lose && !witnesses::has_primary_stopped(scene) && !witnesses::has_lease_ended(scene) {
        return Step::Wait(Awaited::LeaseEnd);
    }

    let fork = winner.position.unwrap_or_default();
    // These can follow at once, so commits need not go unreplicated meanwhile.
    let ready = view.reports().filter(|report| {
        let is_behind = report.term == Some(bar.term) && report.position.is_some_and(|end| end <= fork);
        is_behind
            && report.holder != winner.holder
            && scene.is_current(report)
            && scene.is_staying(report.holder.seat)
    });
    let ready = BTreeSet::from_iter(ready.map(|report| report.holder));
    let next = ledger.amended(|it| {
        (it.term, it.primary, it.phase) = (ledger.term + 1, winner.holder, Phase::Ruling);
        (it.fork, it.is_standby, it.proven) = (fork, is_standby, Quorum::default());
        it.witnesses = match wish.durability {
            Durability::Asynchronous { .. } if !is_standby && !ready.is_empty() => {
                Witnesses { members: ready.clone(), is_in_force: true }
            }
            _ => Witnesses::default(),
        };
        it.required = if is_standby { Quorum::default() } else { quorum::of(wish.durability, ready) };
        // One that has none of the last primary's own WAL may not know of its timeline.
        if bar.may_lose && !ledger.is_standby && (bar.term < ledger.term || fork <= ledger.fork) {
            it.earliest = it.term;
        }
    });
    Step::Record(next, Change::Promoted(bar.may_lose.then(|| Loss(lag(scene, fork)))))
}

/// What a new primary must have, given that these take no more WAL.
fn bar(scene: Scene, detached: &[&Report], may_lose: bool) -> Result<Bar, Impasse> {
    let Scene { wish, view, ledger } = scene;
    let current = detached.iter().filter(|report| report.term == Some(ledger.term));
    let ends = BTreeMap::<Holder, Lsn>::from_iter(current.filter_map(|it| Some((it.holder, it.position?))));
    let reach = ends.values().copied().max();

    let by_quorum = (ledger.proven.is_covered_by(|member| ends.contains_key(member)))
        .then(|| ledger.proven.members.iter().filter_map(|member| ends.get(member).copied()).max());
    // A primary that has stopped cleanly says where its WAL ends.
    let by_primary =
        scene.primary().filter(|_| witnesses::has_primary_stopped(scene)).and_then(|it| it.position);
    // Its WAL is all a copy of the source's, so a standby cluster has nothing to lose.
    let by_source = reach.filter(|_| ledger.is_standby);
    let proofs = [by_source, by_quorum.flatten(), by_primary];
    if let Some(position) = proofs.into_iter().flatten().find(|position| Some(*position) <= reach) {
        return Ok(Bar { term: ledger.term, position, may_lose: false });
    }

    let best = detached.iter().filter_map(|it| it.term.zip(it.position)).max();
    if scene.is_forced() {
        let (term, position) = best.ok_or(Impasse::NoReplica)?;
        return Ok(Bar { term, position, may_lose: true });
    }
    let Durability::Asynchronous { max_lag } = wish.durability else {
        return Err(match ledger.proven.acks {
            _ if view.places.len() < 2 => Impasse::NoReplica,
            0 => Impasse::NoneProven,
            _ => Impasse::TooFewAnswer,
        });
    };
    // An earlier term's data is the last resort.
    let oldest = if scene.is_primary_gone() { ledger.earliest } else { ledger.term };
    let (term, position) = best.filter(|(term, _)| may_lose && *term >= oldest).ok_or(Impasse::NoReplica)?;
    match (lag(scene, position), witnesses::silent_witness(scene)) {
        (None, _) => Err(Impasse::LagUnknown),
        (Some(lag), _) if lag > max_lag => Err(Impasse::Lagging(lag)),
        (_, Some(seat)) if scene.primary().is_none() => Err(Impasse::MayStillServe(seat)),
        _ => Ok(Bar { term, position, may_lose: true }),
    }
}

/// How many bytes of WAL the primary is known to have beyond `position`.
fn lag(scene: Scene, position: Lsn) -> Option<u64> {
    let reported = scene.primary().and_then(|primary| primary.position);
    Some(scene.view.last_seen.max(reported)?.saturating_sub(position))
}
