//! What the operator and a member's agent say to each other.
//!
//! Members keep their agent when the operator is upgraded, and a [`Task`] is stored on volumes. So
//! later releases must go on reading and writing all of this.

use etcd_api::Origin;
use serde::{Deserialize, Serialize};

pub const CLIENT_PORT: u16 = 2379;
pub const PEER_PORT: u16 = 2380;
/// Takes the peers' certificate.
pub const AGENT_PORT: u16 = 2382;
pub const PROBE_PORT: u16 = 2383;

pub const REPORT: &str = "/v1/report";
pub const ORDER: &str = "/v1/order";
/// With the snapshot's id after it.
pub const STAGE: &str = "/v1/stage/";

pub const DATA_FOLDER: &str = "/data";
/// An `emptyDir` in the pods that work on snapshots. It outlasts a container, and is empty in a restored pod.
pub const ATTEMPT_FOLDER: &str = "/attempt";
pub const TLS_FOLDER: &str = "/tls";
/// Before the keys of the peers' identity, in the Secret that is mounted there.
pub const PEER: &str = "peer-";

/// The longest honest text in a report is `spec.restore.file`.
const MAX_TEXT: usize = 1024;
/// etcd needs room for a WAL segment in order to begin the next one, and on XFS even to restart. It has no alarm for that.
pub const MIN_FREE_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// The member's. All have the same certificate, and one may get another's old address.
    pub name: String,
    /// Changes whenever the agent starts or takes an order.
    pub nonce: u32,
    /// Of the last order that this volume has had.
    pub epoch: u32,
    pub origin: Option<Origin>,
    pub data: Data,
    /// The id of a snapshot that has been delivered.
    pub staged: Option<String>,
    /// Why etcd is failing to run.
    pub trouble: Option<String>,
    /// For how many seconds it has run.
    pub uptime: u64,
    /// Of a running etcd that has had time to replay its log. It needs no quorum to tell.
    pub revision: Option<i64>,
    /// What is left on the volume. The agent of release 0.1.0 does not say.
    pub free_bytes: Option<u64>,
}

impl Report {
    /// Cuts every text to a length that a status can hold. A tenant chooses the image that the report comes from.
    pub fn bounded(mut self) -> Self {
        let from = self.origin.as_mut().map(|origin| &mut origin.from);
        for text in [self.staged.as_mut(), self.trouble.as_mut(), from].into_iter().flatten() {
            *text = text.chars().take(MAX_TEXT).collect();
        }
        self
    }

    /// Whether etcd has failed for lack of space, or is about to. Every release of the agent quotes etcd's error.
    pub fn is_volume_full(&self) -> bool {
        let has_failed = |trouble: &String| trouble.to_lowercase().contains("no space left on device");
        self.free_bytes.is_some_and(|free| free < MIN_FREE_BYTES)
            || self.trouble.as_ref().is_some_and(has_failed)
    }

    /// Whether etcd was last ended by SIGKILL, as by the OOM killer. Every release of the agent quotes the exit status.
    pub fn was_killed(&self) -> bool {
        self.trouble.as_ref().is_some_and(|trouble| trouble.contains("(SIGKILL)"))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Data {
    Empty,
    /// An order is being carried out.
    Arriving,
    #[default]
    Present,
    /// etcd will never start on it.
    Damaged,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    /// Of the report that it was decided on. An order that comes late is thus refused.
    pub nonce: u32,
    pub epoch: u32,
    pub task: Task,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    /// Be the one member of an empty cluster.
    Found,
    /// Be the one member of a cluster with the staged snapshot's data. `from` is what to call that.
    Restore { from: String },
    /// Be the one member of a new cluster with this volume's data.
    Rebuild,
    /// Be a learner that has been added. `cluster` is etcd's `--initial-cluster`.
    Join { cluster: String },
}

impl Data {
    pub fn is_gone(self) -> bool {
        matches!(self, Self::Empty | Self::Damaged)
    }
}

#[cfg(test)]
mod tests {
    use windvane::serde_json::{from_value, json, to_string};

    use super::*;

    #[test]
    fn a_report_with_long_texts_is_cut() {
        let long = "é".repeat(500_000);
        let origin = json!({"from": long, "revision": 1, "resumedRevision": 2});
        let report: Report = from_value(json!({"staged": long, "trouble": long, "origin": origin})).unwrap();
        assert!(to_string(&report.bounded()).unwrap().len() < 8000);
    }
}
