//! The time limits that keep two primaries of one shard from taking writes at once, and that bound what a failover loses.
//!
//! The operator and the agents both derive them from Valkey's `cluster-node-timeout`. The figures in the comments are
//! for its default of 15 seconds.

use std::time::Duration;

/// A replica is in sync while it has every write that its primary had this long ago.
pub const MAX_LAG: Duration = Duration::from_secs(10);
/// Covers the agent's polling interval, and the time that it takes to fence Valkey.
const MARGIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub node_timeout: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self { node_timeout: Duration::from_secs(15) }
    }
}

impl Timing {
    /// For how long a primary takes writes after it was last confirmed in its role: 10 seconds.
    ///
    /// Valkey pings a peer after half of the node timeout, so a healthy peer can be silent for that long.
    pub fn lease(self) -> Duration {
        (self.node_timeout / 2 + Duration::from_millis(2500)).max(Duration::from_secs(10))
    }

    /// After how much silence a primary is certain to have stopped taking writes: 12 seconds.
    pub fn fenced_after(self) -> Duration {
        self.lease() + MARGIN
    }

    /// How far behind a replica must be before the operator promotes it: 22 seconds. The operator may have renewed
    /// the primary's lease for as long as the replica was in sync.
    pub fn takeover_after(self) -> Duration {
        MAX_LAG + self.fenced_after()
    }

    /// A replica that may have missed writes for longer than this is stale, and is not promoted: 20 seconds.
    pub fn max_missed(self) -> Duration {
        self.lease() * 2
    }

    /// A replica asks for votes only until it is this far behind: 35 seconds. Later only the operator promotes it,
    /// because only the operator knows whether the primary has gone on alone.
    pub fn election_window(self) -> Duration {
        self.node_timeout + self.lease() + MAX_LAG
    }
}
