//! What the operator and its agents agree on: paths, ports and messages.
//!
//! A running copy keeps the agent that it started with, so fields may be added here, and none removed.

use std::{collections::BTreeMap, path::Path};

use copies_api::Engine;
use serde::{Deserialize, Serialize};
use windvane::{k8s_openapi::apimachinery::pkg::apis::meta::v1::Time, serde_json::Value};
use windvane_stateful::certificates::Authority;

/// An agent takes the operator's orders here, over mutual TLS.
pub const PORT: u16 = 7470;
/// A pool sends its images to other pools here.
pub const SENDING_PORT: u16 = 7472;
pub const PROBE_PORT: u16 = 7473;
/// The name in every agent's certificate. Each pool and each copy has an authority of its own.
pub const HOST: &str = "agent.invalid";
/// The authority of each.
pub const AUTHORITY: Authority =
    Authority { name: "database copies", keys: ["authority.crt", "authority.key"] };
/// An agent's Secret.
pub const KEYS: &str = "/keys";

/// On a node, and in a pool's pod: a folder for each pool.
pub const POOLS: &str = "/var/lib/windvane/pools";
/// In a pool's pod: the claim or the folder that has its file.
pub const DISK: &str = "/disk";

/// In the pod of a copy or of a build: its volume, in which only [`OWN`] can be written.
pub const VOLUME: &str = "/volume";
/// In a volume: the agent. An init container would cost a second at each start.
pub const PROGRAM: &str = "agent";
/// In a volume: its subvolume, which a reset exchanges for another while the pod runs.
pub const LIVE: &str = "live";
/// In that: a link whose target is the number. It has no data that could be lost apart from its name.
pub const EPOCH: &str = "epoch";
/// In that too: the folder that belongs to the pod's user. It is locked while an engine may run, and while it is
/// exchanged.
pub const OWN: &str = "own";
/// The engine's files.
pub const DATA: &str = "/volume/live/own/data";
/// In a build's pod: its scripts, or the Secret of a live database.
pub const SOURCE: &str = "/source";
pub const MASK: &str = "/mask";

/// An engine may fail to start in a pool that has fewer bytes free than this.
pub const ROOM_TO_START: u64 = 128 << 20;

/// Where a pool is mounted. Nothing is below it while it is not, so no pod can start then.
pub fn mount_point(pool: &str) -> String {
    format!("{POOLS}/{pool}/mount")
}

/// Of a volume's subvolume.
pub fn epoch_of(live: &Path) -> Option<u32> {
    std::fs::read_link(live.join(EPOCH)).ok()?.to_str()?.parse().ok()
}

/// A folder of subvolumes, each named by the ID of its object's [`Record`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Shelf {
    /// Those of copies and of builds, which can be written.
    Volumes,
    /// Images and revisions.
    Snapshots,
    /// The images of other pools.
    Replicas,
}

impl Shelf {
    pub const ALL: [Self; 3] = [Self::Volumes, Self::Snapshots, Self::Replicas];

    pub fn folder(self) -> &'static str {
        match self {
            Self::Volumes => "volumes",
            Self::Snapshots => "snapshots",
            Self::Replicas => "replicas",
        }
    }
}

/// Has a pool mounted, and grown. Answered with a [`PoolState`].
#[derive(Serialize, Deserialize)]
pub struct Upkeep {
    /// None until it has one. Only then may it be formatted.
    pub filesystem: Option<String>,
    pub bytes: u64,
    /// Otherwise it takes what a disk of its own has, if that is less.
    pub is_exact: bool,
    /// Whether the spec gives no size.
    #[serde(default)]
    pub is_default: bool,
}

#[derive(Serialize, Deserialize)]
pub struct PoolState {
    pub filesystem: String,
    pub capacity: u64,
    pub free: u64,
    /// How many volumes and snapshots it has.
    pub holdings: usize,
    pub replicas: Vec<String>,
    /// Why it is smaller than asked.
    pub shortfall: Option<String>,
    /// Says how much it has taken of a file system that holds other data too.
    pub sharing: Option<String>,
    /// The volumes that have reached a quota.
    #[serde(default)]
    pub full_volumes: Vec<String>,
}

impl PoolState {
    /// The last of the free space, which is for the copies that exist.
    pub fn reserve(capacity: u64) -> u64 {
        (capacity / 10).clamp(256 << 20, 50 << 30)
    }

    pub fn is_nearly_full(capacity: u64, free: u64) -> bool {
        free < Self::reserve(capacity)
    }
}

/// Answered with a [`Reply`], once it is on disk. Each is safe to repeat.
#[derive(Serialize, Deserialize)]
pub struct Order {
    /// No other file system obeys.
    pub filesystem: String,
    pub task: Task,
}

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Makes a volume, or replaces its data if that is of an earlier epoch and unlocked, and sets its limit and its owner.
    Place {
        volume: String,
        from: Option<(Shelf, String)>,
        epoch: u32,
        limit: u64,
        owner: Option<u32>,
    },
    /// Replaces any snapshot of that name.
    Snapshot {
        volume: String,
        name: String,
    },
    /// Makes a replica.
    Fetch {
        image: String,
        from: Peer,
    },
    Remove {
        shelf: Shelf,
        name: String,
    },
    /// Answered with [`Reply::Missing`] if the subvolume does not exist.
    Check {
        shelf: Shelf,
        name: String,
    },
    /// Creates or replaces a record. Answered with [`Reply::Missing`] if the record's subvolume does not exist.
    WriteRecord(Record),
    RemoveRecord {
        id: String,
    },
    /// Gives the disk back, if the pool is empty.
    Dissolve,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// Ask again.
    Later(String),
    /// The subvolume that the task names does not exist.
    Missing,
}

/// What a pool stores about one object. Pools keep these, so later releases must go on reading them.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// The UID that the object had at first.
    pub id: String,
    pub owner: Owner,
    pub created_at: Time,
    /// A digest of the fields of the spec that decide what the data is.
    pub spec_digest: String,
    /// The note of a DataRevision.
    pub note: Option<String>,
    /// The folder that has the object's subvolume, once that exists.
    pub subvolume: Option<Shelf>,
    /// Whether the build, the save or the reset has ended.
    pub is_finished: bool,
    /// The status that a restored object starts from.
    pub status: Value,
}

/// The identity of an object, which a restore keeps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

/// Asks for one owner's records. Answered with a list of [`FoundRecord`].
#[derive(Serialize, Deserialize)]
pub struct RecordQuery {
    pub filesystem: String,
    pub owner: Owner,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FoundRecord {
    pub record: Record,
    /// False if the record names a subvolume that does not exist.
    pub has_data: bool,
}

/// An entry in the list of a pool's subvolumes.
#[derive(Serialize, Deserialize)]
pub struct Subvolume {
    pub shelf: Shelf,
    pub name: String,
    /// `None` if the pool has no record of that name.
    pub owner: Option<Owner>,
}

/// Another pool's agent.
#[derive(Serialize, Deserialize)]
pub struct Peer {
    pub address: std::net::IpAddr,
    /// The authority, the certificate and the key that it accepts.
    pub identity: [String; 3],
    pub bytes: u64,
}

/// The argument of a copy's agent.
#[derive(Serialize, Deserialize)]
pub struct Duty {
    pub engine: Engine,
    pub database: String,
    pub settings: BTreeMap<String, String>,
    /// Tells this pod from the copy's earlier ones.
    pub incarnation: String,
}

/// What a copy's agent answers.
#[derive(Serialize, Deserialize)]
pub struct CopyState {
    pub incarnation: String,
    /// Of the data that the engine has, or is to have.
    pub epoch: u32,
    pub engine: EngineState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum EngineState {
    Starting,
    Serving,
    /// It does not start, and says this.
    Failed(String),
}

/// The argument of a build's agent.
#[derive(Serialize, Deserialize)]
pub struct Build {
    /// The ID of the image's record.
    pub id: String,
    pub engine: Engine,
    pub database: String,
    pub input: Input,
    pub is_masked: bool,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub enum Input {
    Nothing,
    /// In [`SOURCE`].
    Scripts,
    /// A path in the pod's store.
    Stored(String),
    /// With the database, unless it is that of the Secret.
    Live(Option<String>),
    Upload,
    /// The volume begins with its files.
    Revision,
}

/// A build's report.
#[derive(Serialize, Deserialize)]
pub struct Built {
    pub id: String,
    pub version: String,
    pub bytes: u64,
}
