//! All that a plan is made from.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub use crate::agent::protocol::{Closed, Report, State};
use crate::ledger::{Holder, Ledger, Lsn, Seat};

/// What the manifest asks for.
#[derive(Clone, Debug, Default)]
pub struct Wish {
    pub instances: u8,
    pub durability: Durability,
    /// Whether it is to follow a PostgreSQL elsewhere.
    pub follows: bool,
    pub major: u8,
    pub uid: String,
    /// The latest request, and the seat that it names.
    pub switchover: Option<(String, Option<Seat>)>,
    /// The revision of the ledger at which a user has accepted any loss in order to get a primary.
    pub forced_revision: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Durability {
    Synchronous { acks: usize, is_strict: bool },
    Asynchronous { max_lag: u64 },
}

#[derive(Clone, Debug, Default)]
pub struct View {
    pub ledger: Option<Ledger>,
    /// For how long it has been as it is. That only ever ends a wait.
    pub age: Duration,
    /// Where the primary's WAL was last seen to end.
    pub last_seen: Option<Lsn>,
    /// Whether the cluster has been restored from a backup, and the original may still be using its archive folder.
    pub shares_archive: bool,
    /// Whether the cluster is known to have had data, even if the ledger is missing or old.
    pub had_data: bool,
    pub places: BTreeMap<Seat, Place>,
}

/// One seat.
#[derive(Clone, Debug, Default)]
pub struct Place {
    pub volume: Volume,
    pub pod: Option<Pod>,
    /// `None` if its agent is silent.
    pub report: Option<Report>,
    /// Whether the agent has the order that it would be sent now.
    pub is_informed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pod {
    pub is_ready: bool,
    /// As its node last said.
    pub is_running: bool,
    pub is_outdated: bool,
    pub is_ending: bool,
    pub has_finished: bool,
    /// Its node is being drained, or has lost the control plane.
    pub is_unwelcome: bool,
}

pub use windvane_stateful::volume::ClaimState as Volume;

impl Default for Durability {
    fn default() -> Self {
        Self::Synchronous { acks: 1, is_strict: false }
    }
}

impl View {
    pub fn place(&self, seat: Seat) -> &Place {
        const EMPTY: &Place = &Place { volume: Volume::Absent, pod: None, report: None, is_informed: false };
        self.places.get(&seat).unwrap_or(EMPTY)
    }

    pub fn reports(&self) -> impl Iterator<Item = &Report> + Clone {
        self.places.values().filter_map(|place| place.report.as_ref())
    }
}

/// A view that has a ledger, with the wish.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub wish: &'a Wish,
    pub view: &'a View,
    pub ledger: &'a Ledger,
}

impl<'a> Scene<'a> {
    /// The primary's report, if it still has the data.
    pub fn primary(&self) -> Option<&'a Report> {
        self.view.reports().find(|report| report.holder == self.ledger.primary && report.term.is_some())
    }

    /// The same, while it serves in this term.
    pub fn leader(&self) -> Option<&'a Report> {
        self.primary()
            .filter(|report| report.state == State::Leading && report.term == Some(self.ledger.term))
    }

    /// Whether the primary's data is known not to come back.
    pub fn is_primary_gone(&self) -> bool {
        let place = self.view.place(self.ledger.primary.seat);
        self.primary().is_none() && (place.report.is_some() || place.volume != Volume::Bound)
    }

    /// Those in the other seats that answer.
    pub fn replicas(&self) -> impl Iterator<Item = &'a Report> + Clone + use<'a> {
        let primary = self.ledger.primary.seat;
        self.view.reports().filter(move |report| report.holder.seat != primary)
    }

    /// Whether a report was made under this very ledger.
    pub fn is_current(&self, report: &Report) -> bool {
        report.revision() == self.ledger.revision
    }

    /// The replicas that stream and have caught up.
    pub fn in_step(&self) -> BTreeSet<Holder> {
        let streaming = self.leader().map(|leader| &leader.in_step);
        let holders = self.replicas().map(|report| report.holder);
        holders.filter(|holder| streaming.is_some_and(|names| names.contains(&holder.to_string()))).collect()
    }

    /// Whether a user has asked for this failover whatever it loses. Detaching the replicas takes one revision.
    pub fn is_forced(&self) -> bool {
        let revision = self.ledger.revision;
        let asked = self.wish.forced_revision;
        asked == Some(revision) || self.ledger.is_electing() && asked == revision.checked_sub(1)
    }

    /// Whether a replica that cannot follow has WAL beyond the primary's, as after a rollback of the primary's volume.
    pub fn is_ahead(&self, replica: &Report) -> bool {
        let is_comparable = replica.is_stuck && replica.term == Some(self.ledger.term);
        is_comparable && self.leader().is_some_and(|leader| replica.position > leader.position)
    }

    /// Whether it is not about to go, nor should be.
    pub fn is_staying(&self, seat: Seat) -> bool {
        let place = self.view.place(seat);
        seat < self.wish.instances
            && place.volume == Volume::Bound
            && place.pod.is_some_and(|pod| !pod.is_ending && !pod.is_unwelcome)
    }
}
