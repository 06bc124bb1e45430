//! Every choice of the agent that can lose a write or move a primary, as functions with no I/O.
//!
//! - [`start`] decides which identity Valkey starts with.
//! - [`primary`] fences a primary that may have been replaced, and decides whether a restarted primary resumes.
//! - [`replica`] measures how far a replica is behind, and decides whether it asks to be elected.
//! - [`space`] decides when a volume is full.
//!
//! All times are durations since the agent started. A *sibling* is another member of the same shard.

mod primary;
mod replica;
mod space;
mod start;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub use primary::Fence;
pub use space::Space;
pub use start::{Start, VolumeContents, decide_start};

use crate::plan::{Id, Link, Node, Peer};

/// A sibling's answer that is older than this no longer says what the sibling is doing now.
const FRESH: Duration = Duration::from_secs(2);
/// The pause before an election, or a rewrite of the append-only file, is asked for again.
const RETRY: Duration = Duration::from_secs(3);

/// What the agent has seen in one round.
pub struct Observed<'a> {
    pub now: Duration,
    /// The Valkey in this pod.
    pub node: &'a Node,
    /// The latest answer of each sibling that has given one.
    pub siblings: &'a BTreeMap<Id, Sibling>,
    /// When the operator last saw this member and confirmed it as its shard's primary.
    pub leased_at: Option<Duration>,
    /// `None` for a cache.
    pub space: Option<Space>,
}

/// What a sibling has answered.
#[derive(Clone, Debug, Default)]
pub struct Sibling {
    pub asked_at: Duration,
    pub is_primary: bool,
    /// Whether it is a replica of this member.
    pub follows_me: bool,
    pub is_fenced: bool,
    /// Whether its own agent finds it recent enough to be promoted.
    pub is_candidate: bool,
    pub link: Link,
    pub replication_id: String,
    pub offset: u64,
}

/// What the agent keeps on the volume.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stored {
    /// The siblings that may have writes which this member's volume would lack after a crash.
    pub in_sync: BTreeSet<Id>,
    /// Whether this member has ever copied a primary. If it has no keys, then its shard had none.
    pub has_synced: bool,
    /// Whether Valkey started with data and without its `nodes.conf`, and has not been admitted since.
    pub is_identity_lost: bool,
}

/// What the agent remembers from one round to the next. It starts anew with each Valkey process.
#[derive(Clone, Debug, Default)]
pub struct AgentState {
    pub stored: Stored,
    /// When Valkey first answered.
    first_round: Option<Duration>,
    last_round: Duration,
    last_request: Option<Duration>,
    primary: primary::State,
    replica: replica::State,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decision {
    /// Why Valkey must refuse writes, if it must.
    pub fence: Option<Fence>,
    /// For a replica that may be promoted: how long ago it last had every write of its primary.
    pub behind: Option<Duration>,
    pub is_volume_full: bool,
    pub action: Option<Action>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Let the shard's replicas copy this member. They drop whatever this member lacks.
    Open,
    /// Ask the other primaries to elect this replica.
    Elect,
    /// Have this sibling elected in place of this primary, which has restarted and may have less.
    Yield(Id),
    /// Start Valkey again under a new id, because it is a primary that has lost its keys.
    RestartAsNewNode,
    /// Rewrite the append-only file while there is still room to do so.
    Compact,
}

impl AgentState {
    pub fn new(stored: Stored) -> Self {
        Self { stored, ..Self::default() }
    }
}

/// Decides one round, and updates `state` for the next.
pub fn decide(state: &mut AgentState, observed: &Observed) -> Decision {
    let Observed { now, node, .. } = *observed;
    let is_first = state.first_round.is_none();
    let round = Round {
        observed,
        elapsed: if is_first { Duration::ZERO } else { now - state.last_round },
        uptime: now - *state.first_round.get_or_insert(now),
    };
    state.last_round = now;
    state.stored.has_synced |= node.link == Link::Up;
    state.stored.is_identity_lost &= !node.is_open;

    let is_volume_full = observed.space.is_some_and(|space| space.is_full(node));
    let mut decision = Decision { is_volume_full, ..Decision::default() };
    if node.is_primary() {
        state.replica = replica::State::default();
        state.primary.track(&round, &mut state.stored);
        decision.fence = state.primary.fence(&round, is_volume_full);
        decision.action = primary::resume(&round, &state.stored);
    } else {
        state.primary.stand_by(&round, &mut state.stored);
        state.replica.track(&round);
        decision.behind = state.replica.behind(&round);
        if !node.is_open && state.stored.has_synced && !node.peers.is_empty() {
            decision.action = Some(Action::Open);
        } else if state.replica.should_run_for_election(&round) {
            decision.action = Some(Action::Elect);
        }
    }
    if decision.action.is_none() && observed.space.is_some_and(|space| space.needs_compaction(node)) {
        decision.action = Some(Action::Compact);
    }

    // Asking again would start an election anew.
    if matches!(decision.action, Some(Action::Elect | Action::Yield(_) | Action::Compact)) {
        if state.last_request.is_some_and(|asked_at| now - asked_at < RETRY) {
            decision.action = None;
        } else {
            state.last_request = Some(now);
        }
    }
    decision
}

/// Whether a Valkey that has shut down in good order has left every write of its shard on its volume.
pub fn has_saved_everything(last_seen: &Node) -> bool {
    last_seen.is_primary() && last_seen.is_open && !last_seen.has_disk_error
}

/// One round's observation, and the questions that both roles ask of it.
struct Round<'a> {
    observed: &'a Observed<'a>,
    /// Since the previous round.
    elapsed: Duration,
    /// Since the first round.
    uptime: Duration,
}

impl Round<'_> {
    /// Valkey treats the peers in `nodes.conf` as if they had answered at its start, so such answers do not count.
    fn hears(&self, peer: &Peer) -> bool {
        peer.silent_for <= self.observed.node.timing.lease() && peer.silent_for < self.uptime
    }

    /// How many members this one is in touch with, and how many there are. Both numbers include this member.
    fn members_heard(&self) -> (usize, usize) {
        let peers = &self.observed.node.peers;
        (1 + peers.values().filter(|peer| self.hears(peer)).count(), 1 + peers.len())
    }

    fn hears_majority(&self) -> bool {
        let (heard, members) = self.members_heard();
        heard * 2 > members
    }

    /// Whether the other primaries that match `is_counted` have enough votes to elect a replica.
    fn is_quorum(&self, is_counted: impl Fn(&Peer) -> bool) -> bool {
        let node = self.observed.node;
        let voters = node.peers.values().filter(|peer| !peer.slots.is_empty() && is_counted(peer));
        voters.count() >= node.quorum()
    }

    /// The sibling's latest answer, unless it is older than `max_age`.
    fn answer(&self, id: &Id, max_age: Duration) -> Option<&Sibling> {
        self.observed.siblings.get(id).filter(|answer| self.age(answer) <= max_age)
    }

    fn age(&self, answer: &Sibling) -> Duration {
        self.observed.now.saturating_sub(answer.asked_at)
    }
}
