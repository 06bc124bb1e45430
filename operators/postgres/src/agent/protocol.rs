//! What the operator and its agents say to each other. A newer operator must understand an older
//! agent, and the [`Standing`] is stored on volumes: fields may only be added, with defaults.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use windvane::jiff::Timestamp;

use crate::ledger::{Holder, Ledger, Lsn, Seat};

pub const PORT: u16 = 5432;
pub const AGENT_PORT: u16 = 8432;
/// The readiness probe and the metrics, in plain HTTP.
pub const PLAIN_PORT: u16 = 8433;

/// Where Spilo has it, since sidecars know that.
pub const VOLUME_FOLDER: &str = "/home/postgres/pgdata";
pub const DATA_FOLDER: &str = "/home/postgres/pgdata/pgroot/data";
/// The socket and the configuration, which need no room on the volume.
pub const RUN_FOLDER: &str = "/var/run/postgresql";
pub const IDENTITY_FOLDER: &str = "/identity";

/// The names of the stores that a pod may have.
pub const ARCHIVE: &str = "archive";
pub const ORIGIN: &str = "origin";

pub const REPORT: &str = "/report";
pub const ORDER: &str = "/order";
pub const ASSIGNMENT: &str = "/assignment";
pub const RENEWAL: &str = "/renewal";

/// A primary that has replicas serves for this long after it last heard from the operator or from a replica.
pub const LEASE: Duration = Duration::from_secs(10);

/// The operator's word that the primary of `term` had not been deposed when its agent's clock read `clock`. The lease
/// runs from that reading, so a request that was held up in the network extends nothing.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Renewal {
    pub term: u32,
    pub clock: Duration,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// A digest of the rest.
    pub id: String,
    pub standing: Standing,
    /// For the founder.
    pub origin: Option<Origin>,
    /// For the primary.
    pub catalog: Vec<Statement>,
}

/// All that it takes to run an instance.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Standing {
    pub ledger: Ledger,
    /// `None` while its Secret is lost: the last one stays.
    pub replication: Option<Login>,
    pub superuser: Option<String>,
    /// The primary's address and name. For the primary of a standby cluster, the source.
    pub upstream: Option<Address>,
    /// Those for which the primary keeps WAL.
    pub seats: BTreeSet<Seat>,
    pub settings: Settings,
    /// The settings that the whole cluster last ran with, if it has run with any.
    pub good_settings: Option<Settings>,
    /// Whether the primary may serve only while it has a [`LEASE`].
    pub needs_lease: bool,
    pub volume_bytes: u64,
    pub backups: Option<Backups>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub name: String,
    pub password: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Address {
    /// Tried in turn.
    pub hosts: Vec<String>,
    pub port: u16,
    pub slot: Option<String>,
}

pub type Parameters = BTreeMap<String, String>;

/// What a user can get wrong.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub parameters: Parameters,
    pub hba: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Backups {
    pub schedule: String,
    pub keep: u16,
}

/// Where a new cluster's data comes from.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    /// `initdb`, with these arguments.
    Nothing(Vec<String>),
    Server(Address, Login),
    /// The store named [`ORIGIN`].
    Archive {
        uid: Option<String>,
        moment: Option<Timestamp>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Statement {
    /// What to call it if it fails.
    pub about: String,
    pub database: String,
    pub sql: String,
    /// A query that has a row if there is nothing to do.
    pub unless: Option<String>,
    /// Its SCRAM verifier ends the statement.
    pub password: Option<String>,
}

/// A task, for an agent that is still as it reported.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Assignment {
    pub nonce: u32,
    pub revision: u64,
    pub task: Task,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    /// Its data is of this term as it is.
    Attach,
    /// Undo what this term lacks, or failing that have no data.
    Rewind,
    /// Replace its data with the primary's.
    Copy,
    Restart,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub holder: Holder,
    /// Changes with each task.
    pub nonce: u32,
    /// The id of the order, and the ledger, that it was under when it found the rest.
    pub order: Option<String>,
    pub ledger: Option<Ledger>,
    /// That of its data, if it has any.
    pub term: Option<u32>,
    pub state: State,
    /// Where its WAL ends, if that is known.
    pub position: Option<Lsn>,
    /// `None` until the settings are in force.
    pub needs_restart: Option<bool>,
    /// Quotes the settings that are not in force, with PostgreSQL's errors.
    pub refusal: Option<String>,
    pub rejected_parameters: BTreeSet<String>,
    pub is_hba_rejected: bool,
    pub trouble: Option<String>,
    /// Why PostgreSQL runs and lets no client in.
    pub closed: Option<Closed>,
    pub is_volume_full: bool,
    /// The agent's clock, for a [`Renewal`]. An agent of release 0.1.0 has none.
    pub clock: Option<Duration>,
    /// How long ago it could last have replied to a primary.
    pub detached_for: Option<Duration>,
    pub archive: Option<ArchiveReport>,
    pub restored: Option<Restored>,

    /// Of a replica: whether the primary has said anything lately, or has had no time to.
    pub hears_primary: bool,
    /// Of a replica: whether it has replayed all its WAL. `pg_rewind` overlooks the rest.
    pub has_replayed: bool,
    /// Of a replica: it can reach the primary, and yet cannot follow.
    pub is_stuck: bool,

    /// Of the primary: the `application_name`s of those that stream and have caught up.
    pub in_step: BTreeSet<String>,
    /// Of the primary: the required that have been silent for too long.
    pub absent: BTreeSet<Holder>,
    /// Of the primary: `required` is in force, and enough of its members have all the WAL from before.
    pub has_proof: bool,
    pub can_rewind: bool,
    /// Of the primary: how the order's catalog went, once that is known.
    pub catalog: Option<Result<(), String>>,
}

/// Why an instance lets in only its agent, its replicas and the superuser on the local socket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Closed {
    /// It has yet to check its collations, or to load `pg_hba`.
    Starting,
    /// A primary that hears from neither the operator nor a replica.
    NoLease,
    /// A replica on which these indexes are sorted by another version of their collation.
    Collations(String),
    /// A primary that is rebuilding such indexes.
    Reindexing(String),
}

/// Which backup a cluster was created from. It is stored, so later releases must go on reading it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Restored {
    pub archive_uid: String,
    pub backup_finished: Timestamp,
    /// `None` if the WAL after the backup had no commit.
    pub last_commit: Option<Timestamp>,
}

/// A file in the cluster's folder that its instances cannot have written in their current history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArchiveConflict {
    pub archive_uid: String,
    pub file: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ArchiveReport {
    pub conflict: Option<ArchiveConflict>,
    pub wal_trouble: Option<String>,
    pub backup_trouble: Option<String>,
    pub last_backup: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum State {
    #[default]
    Stopped,
    /// On a task, or getting a new cluster's data.
    Working,
    /// It runs, and does not answer or is not yet in its role.
    Starting,
    /// The same for a short while after [`Task::Restart`].
    Restarting,
    Stopping,
    Leading,
    /// A replica that streams, or may.
    Following,
    /// A replica that does not stream, and cannot until it has another ledger.
    Detached,
}

impl Report {
    pub fn is_from_release_0_1_0(&self) -> bool {
        self.clock.is_none()
    }

    pub fn revision(&self) -> u64 {
        self.ledger.as_ref().map_or(0, |ledger| ledger.revision)
    }
}
