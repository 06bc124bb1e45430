//! Who the primary is, and where every acknowledged commit is known to be.
//!
//! The invariant: each acknowledged commit is on the primary, and on at least `proven.acks` of
//! `proven.members`. It holds because the primary waits for `required`, which is never weaker:
//!
//! - Before `required` changes, `proven` becomes what the old and the new [both imply](Quorum::or).
//! - `proven` becomes `required` only once the primary has that in force, and enough members have all
//!   the WAL from before.
//!
//! A failover first has replicas detach. Once [enough](Quorum::is_covered_by) have, the rest are too
//! few to acknowledge anything, and every acknowledged commit is on one of those detached. Their WAL
//! is all a prefix of the primary's, so the longest has everything.
//!
//! Without synchronous commits, nothing in PostgreSQL stops a deposed primary. It stops by itself when its lease ends,
//! and a failover waits for that. See [`Witnesses`].
//!
//! It is stored in clusters and on volumes: later releases must go on reading it.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

/// The number in the name of an instance's pod and claim.
pub type Seat = u8;

/// A position in the WAL.
pub type Lsn = u64;

/// One copy of the data. A seat's next copy is another holder: it has acknowledged nothing, and
/// the earlier one may still be running somewhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Holder {
    pub seat: Seat,
    pub life: u32,
}

/// Any `acks` of `members`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quorum {
    pub members: BTreeSet<Holder>,
    pub acks: usize,
}

/// The replicas whose replies extend the primary's lease. With no members, every replica's do.
///
/// A failover that does not rest on a [`Quorum`] detaches all witnesses, and then waits until the lease has ended. A
/// replica that has gone silent is taken off the list, so that it does not block a later failover.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Witnesses {
    pub members: BTreeSet<Holder>,
    /// Whether the primary is known to have this list. Until then it may count any replica.
    pub is_in_force: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ledger {
    /// Rises with every change.
    pub revision: u64,
    /// Rises with every new primary. Data *is of* a term if its WAL is a prefix of that primary's.
    pub term: u32,
    pub primary: Holder,
    pub phase: Phase,
    pub required: Quorum,
    pub proven: Quorum,
    #[serde(default)]
    pub witnesses: Witnesses,
    /// The end of the last term's WAL that this term has.
    pub fork: Lsn,
    /// Data of an earlier term may be on a timeline whose number has been used again, so it is never rewound.
    pub earliest: u32,
    /// Whether the primary itself follows a PostgreSQL elsewhere.
    pub is_standby: bool,
    /// The major version of the data.
    pub major: u8,
    /// Names this history of the data in the archive. It starts as the UID of the manifest that created the data, and
    /// changes when the volumes have been restored or rolled back.
    pub founder: String,
    /// The last request for a switchover that has been met.
    pub switchover: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    /// The primary is getting its data. No client is sent to it.
    #[default]
    Founding,
    Ruling,
    /// The primary must stop, and the replicas detach. With an heir it is a switchover, which never loses a commit.
    Electing {
        heir: Option<Seat>,
    },
}

impl Quorum {
    /// What is known of a commit that has met this quorum or that one.
    pub fn or(&self, other: &Self) -> Self {
        match self.acks.min(other.acks) {
            0 => Self::default(),
            acks => Self { members: &self.members | &other.members, acks },
        }
    }

    /// Whether it cannot be met without one of those for which `is_in` holds.
    pub fn is_covered_by(&self, is_in: impl Fn(&Holder) -> bool) -> bool {
        self.members.iter().filter(|member| !is_in(member)).count() < self.acks
            && self.members.iter().any(is_in)
    }

    pub fn has_seat(&self, seat: Seat) -> bool {
        self.members.iter().any(|member| member.seat == seat)
    }
}

impl Witnesses {
    pub fn counts(&self, replica: &Holder) -> bool {
        self.members.is_empty() || self.members.contains(replica)
    }
}

impl Ledger {
    /// The next revision.
    pub fn amended(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut next = Self { revision: self.revision + 1, ..self.clone() };
        change(&mut next);
        next
    }

    pub fn is_electing(&self) -> bool {
        matches!(self.phase, Phase::Electing { .. })
    }

    /// The folder in the archive. Timelines of one number must not meet in one.
    pub fn archive_uid(&self) -> String {
        match self.earliest {
            0 | 1 => self.founder.clone(),
            term => format!("{}-{term}", self.founder),
        }
    }

    /// A replica's slot. With the term in its name, no other primary will serve that replica.
    pub fn slot(&self, seat: Seat) -> String {
        format!("windvane_{}_{seat}", self.term)
    }
}

impl Holder {
    /// Reads an `application_name`.
    pub fn from_name(name: &str) -> Option<Self> {
        let (seat, life) = name.strip_prefix("instance_")?.split_once('_')?;
        Some(Self { seat: seat.parse().ok()?, life: u32::from_str_radix(life, 16).ok()? })
    }
}

/// Its `application_name`.
impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "instance_{}_{:08x}", self.seat, self.life)
    }
}
