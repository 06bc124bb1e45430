//! When a primary may take writes.
//!
//! A primary is *confirmed* while one of these has been true within the [lease](crate::timing::Timing::lease):
//!
//! 1. Every sibling has answered that it follows this primary, so none of them can have been promoted.
//! 2. Most of the cluster's members have answered. The operator promotes nobody against such a majority.
//! 3. The operator has confirmed it, or it has just been promoted.
//!
//! The last two count only while the primaries that are out of touch are too few to elect a replica.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use super::{Action, FRESH, Round, Stored};
use crate::plan::{Id, Link};

/// After a partition ends, news of a new primary can arrive a moment later than the first answers do.
const REJOIN_DELAY: Duration = Duration::from_secs(2);
/// A crash loses up to two seconds of the append-only file. A replica that lags by more than this has less than that file.
const IN_SYNC_WITHIN: Duration = Duration::from_secs(5);

/// Why a primary refuses writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fence {
    /// It has restarted, and a replica may have writes that it has lost.
    Restarted,
    /// Another member may have been promoted.
    Unconfirmed,
    VolumeFull,
}

#[derive(Clone, Debug, Default)]
pub struct State {
    last_seen_as_replica: Option<Duration>,
    confirmed_since: Option<Duration>,
    /// A clock that runs only while this primary takes writes.
    writable_for: Duration,
    /// The recent replication offsets of this primary, each with its time on that clock.
    offsets: VecDeque<(Duration, u64)>,
    /// For each sibling, the latest time on that clock up to which it has every write.
    replicated_until: BTreeMap<Id, Duration>,
}

impl State {
    /// A replica can be promoted at any moment, and its siblings then have all that it has.
    pub fn stand_by(&mut self, round: &Round, stored: &mut Stored) {
        let now = round.observed.now;
        let confirmed_since = now.checked_sub(REJOIN_DELAY);
        *self = Self { last_seen_as_replica: Some(now), confirmed_since, ..Self::default() };
        stored.in_sync = round.observed.node.siblings().map(|(id, _)| id.clone()).collect();
    }

    pub fn track(&mut self, round: &Round, stored: &mut Stored) {
        if self.is_confirmed(round) {
            self.confirmed_since.get_or_insert(round.observed.now);
        } else {
            self.confirmed_since = None;
        }
        if round.observed.node.is_open {
            self.track_replicas(round, stored);
        }
    }

    pub fn fence(&self, round: &Round, is_volume_full: bool) -> Option<Fence> {
        let node = round.observed.node;
        let delay = if node.is_fenced { REJOIN_DELAY } else { Duration::ZERO };
        if node.me.slots.is_empty() {
            None
        } else if !node.is_open {
            Some(Fence::Restarted)
        } else if is_volume_full {
            Some(Fence::VolumeFull)
        } else if self.confirmed_since.is_none_or(|since| round.observed.now - since < delay) {
            Some(Fence::Unconfirmed)
        } else {
            None
        }
    }

    fn is_confirmed(&self, round: &Round) -> bool {
        let node = round.observed.node;
        let lease = node.timing.lease();
        if node.siblings().all(|(id, _)| round.answer(id, lease).is_some_and(|answer| answer.follows_me)) {
            return true;
        }
        let leased_at = round.observed.leased_at.max(self.last_seen_as_replica);
        let has_lease = leased_at.is_some_and(|time| round.observed.now.saturating_sub(time) <= lease);
        (round.hears_majority() || has_lease) && !round.is_quorum(|voter| !round.hears(voter))
    }

    fn track_replicas(&mut self, round: &Round, stored: &mut Stored) {
        let node = round.observed.node;
        if !node.is_fenced {
            self.writable_for += round.elapsed;
        }
        let oldest = self.writable_for.saturating_sub(IN_SYNC_WITHIN);
        self.offsets.retain(|(time, _)| (oldest..self.writable_for).contains(time));
        self.offsets.push_back((self.writable_for, node.offset));

        for id in &stored.in_sync {
            self.replicated_until.entry(id.clone()).or_insert(self.writable_for);
        }
        for (id, answer) in round.observed.siblings {
            let is_replicating = answer.link == Link::Up && answer.replication_id == node.replication_id;
            let reached = self.offsets.iter().rfind(|(_, offset)| *offset <= answer.offset);
            // An idle primary's offset hardly changes, so an old answer would match it for ever.
            if let Some((time, _)) = reached.filter(|_| is_replicating && round.age(answer) <= FRESH) {
                self.replicated_until.insert(id.clone(), *time);
            }
        }
        self.replicated_until.retain(|id, time| *time >= oldest && node.peers.contains_key(id));
        stored.in_sync = self.replicated_until.keys().cloned().collect();
    }
}

/// What a primary does that has slots and has not been opened since it started.
///
/// Its replicas would copy it, and so drop the writes that its volume has lost. So it resumes only once it knows
/// that no replica has more. If a replica that may have more does not answer, the operator decides how long to wait.
pub fn resume(round: &Round, stored: &Stored) -> Option<Action> {
    let node = round.observed.node;
    if node.is_open || node.me.slots.is_empty() || stored.is_identity_lost {
        return None;
    }
    if node.keys == 0 && node.peers.values().any(|peer| peer.primary.as_ref() == Some(&node.id)) {
        return Some(Action::RestartAsNewNode);
    }

    let mut best = None;
    let mut must_wait = false;
    for (id, peer) in node.siblings().filter(|(id, _)| stored.in_sync.contains(*id)) {
        match round.answer(id, FRESH) {
            None => must_wait = true,
            // The cluster bus is about to turn one of the two into a replica.
            Some(answer) if answer.is_primary => return None,
            // The agent of release 0.1.0 does not say when its replica has restarted.
            Some(answer) if answer.is_candidate && (peer.has_fencing || answer.link != Link::Never) => {
                best = best.max(Some((answer.offset, id)));
            }
            Some(_) => {}
        }
    }
    match best {
        Some((_, id)) => Some(Action::Yield(id.clone())),
        None => (!must_wait).then_some(Action::Open),
    }
}
