//! Whether a replica is recent enough to be promoted.
//!
//! Valkey judges that by the time since the last byte from the primary, which a slow replica receives all the time,
//! and it starts that time anew when the connection times out. So Valkey's own elections are turned off. The agent
//! compares replication offsets instead, and starts the election itself.

use std::{collections::VecDeque, time::Duration};

use super::{FRESH, Round};
use crate::{
    plan::{Id, Link, Peer},
    slots::Slots,
};

/// A slow replica that is further behind than this many samples is stale in any case.
const MAX_SAMPLES: usize = 256;

/// The primary's replication offset at one moment.
#[derive(Clone, Copy, Debug)]
struct Sample {
    time: Duration,
    offset: u64,
    /// The value of [`State::primary_writable_for`] at that moment.
    primary_writable_for: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct State {
    /// A clock that runs while the primary may be taking writes.
    primary_writable_for: Duration,
    /// The samples that this replica has yet to reach.
    pending: VecDeque<Sample>,
    /// The latest sample that it has reached.
    reached: Option<Sample>,
    /// After a full sync, the volume has the new data only once the append-only file has been rewritten.
    is_volume_current: bool,
    primary_failed_since: Option<Duration>,
    /// The shard's slots, and when it last gained some.
    slots: Slots,
    gained_slots_at: Option<Duration>,
}

impl State {
    pub fn track(&mut self, round: &Round) {
        let node = round.observed.node;
        // Anything may have happened while Valkey or the agent was not running.
        if round.elapsed > FRESH || self.may_primary_write(round) {
            self.primary_writable_for += round.elapsed;
        }
        if primary(round).is_some_and(|(_, peer)| peer.is_failed) {
            self.primary_failed_since.get_or_insert(round.observed.now);
        } else {
            self.primary_failed_since = None;
        }
        if let Some((_, peer)) = primary(round).filter(|(_, peer)| !peer.slots.is_empty()) {
            if !peer.slots.without(&self.slots).is_empty() {
                self.gained_slots_at = Some(round.observed.now);
            }
            self.slots.clone_from(&peer.slots);
        }
        // A full sync that fails halfway leaves the replica empty.
        self.reached.take_if(|sample| node.offset < sample.offset);
        self.is_volume_current = node.link == Link::Up && (self.is_volume_current || !node.is_rewriting);
        if !self.is_volume_current {
            self.pending.clear();
            return;
        }

        let answer = primary(round).and_then(|(id, _)| round.answer(id, FRESH));
        if let Some(answer) = answer.filter(|answer| answer.replication_id == node.replication_id) {
            let primary_writable_for = self.primary_writable_for.saturating_sub(round.age(answer));
            self.pending.push_back(Sample {
                time: answer.asked_at,
                offset: answer.offset,
                primary_writable_for,
            });
        }
        while self.pending.front().is_some_and(|sample| sample.offset <= node.offset) {
            self.reached = self.pending.pop_front();
        }
        if self.pending.len() > MAX_SAMPLES {
            self.pending.pop_front();
        }
    }

    /// How long ago this replica last had every write, or `None` if it is stale.
    pub fn behind(&self, round: &Round) -> Option<Duration> {
        let reached = self.reached?;
        // The keys of slots that have just moved here may be of any age, and their former shard has deleted them.
        let may_lack_slots = self.gained_slots_at.is_some_and(|time| reached.time < time);
        if may_lack_slots && !is_replicating(round) {
            return None;
        }
        let missed = self.primary_writable_for - reached.primary_writable_for;
        (missed <= round.observed.node.timing.max_missed()).then(|| round.observed.now - reached.time)
    }

    pub fn should_run_for_election(&self, round: &Round) -> bool {
        let node = round.observed.node;
        let timing = node.timing;
        let (Some((id, peer)), Some(failed_since)) = (primary(round), self.primary_failed_since) else {
            return false;
        };
        // The other primaries had not heard from it for a node timeout when they marked it as failed.
        let is_fenced = silence(round, id, peer) >= timing.fenced_after()
            && timing.node_timeout + (round.observed.now - failed_since) >= timing.fenced_after();
        let is_better = |other: &Id| {
            round.answer(other, FRESH).is_some_and(|answer| {
                answer.is_primary && !node.peers[other].slots.is_empty()
                    || answer.is_candidate && (answer.offset, other) > (node.offset, &node.id)
            })
        };
        // Most primaries can be on a side of a partition that has few of the members. The operator replaces those
        // primaries on the other side. A replica that they had elected would undo that side's writes when it returns.
        is_fenced
            && round.hears_majority()
            && !peer.slots.is_empty()
            && self.behind(round).is_some_and(|behind| behind <= timing.election_window())
            && !node.siblings().any(|(other, _)| is_better(other))
    }

    /// A primary can also go on alone with the operator's lease. The operator records that, and a replica cannot know it.
    fn may_primary_write(&self, round: &Round) -> bool {
        let timing = round.observed.node.timing;
        let Some((id, peer)) = primary(round) else { return true };
        let fenced_ago =
            round.observed.siblings.get(id).filter(|answer| answer.is_fenced).map(|answer| round.age(answer));
        if fenced_ago.is_some_and(|age| age <= FRESH) {
            return false;
        }
        let was_last_seen_fenced = fenced_ago.is_some_and(|age| age <= peer.silent_for + FRESH);
        let may_have_lease = silence(round, id, peer) <= timing.lease() && !was_last_seen_fenced;
        let (heard, members) = round.members_heard();
        let may_have_majority = heard * 2 < members;
        // The other primaries would have marked it as failed by now, unless they still reach it.
        let is_reached_by_others = silence(round, id, peer) > timing.election_window()
            && !peer.is_failed
            && round.is_quorum(|voter| round.hears(voter));
        may_have_lease || may_have_majority || is_reached_by_others
    }
}

/// Whether the primary is there, and has not restarted since this replica connected.
fn is_replicating(round: &Round) -> bool {
    let node = round.observed.node;
    let answer = primary(round).and_then(|(id, _)| round.answer(id, FRESH));
    node.link == Link::Up && answer.is_some_and(|answer| answer.replication_id == node.replication_id)
}

fn primary<'a>(round: &'a Round) -> Option<(&'a Id, &'a Peer)> {
    let node = round.observed.node;
    node.peers.get_key_value(node.me.primary.as_ref()?)
}

/// For how long the primary has answered neither on the cluster bus nor to this agent.
fn silence(round: &Round, id: &Id, peer: &Peer) -> Duration {
    round.observed.siblings.get(id).map_or(peer.silent_for, |answer| round.age(answer).min(peer.silent_for))
}
