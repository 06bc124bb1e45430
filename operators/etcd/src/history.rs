//! What an EtcdCluster remembers of its data, in an annotation that survives a restore.

use etcd_api::{EtcdCluster, Origin};
use serde::{Deserialize, Serialize};
use windvane::prelude::*;
use windvane_stateful::annotations;

use crate::cluster::Cx;

const ANNOTATION: &str = "etcd.windvane.dev/history";

/// Exists once the cluster has formed. A cluster that has a history is never bootstrapped or restored again.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct History {
    /// Identifies the data, and ties EtcdBackups to it. It is the UID that the EtcdCluster had at first.
    pub cluster_uid: String,
    pub epoch: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

impl History {
    pub fn read(cluster: &EtcdCluster) -> Result<Option<Self>> {
        annotations::read(cluster, ANNOTATION)
    }

    /// Fills in the status of a restored EtcdCluster.
    pub fn restore_status(&self, cx: &Cx) {
        cx.status(|status| {
            if status.epoch < self.epoch {
                status.epoch = self.epoch;
                status.origin.clone_from(&self.origin);
            }
        });
    }

    /// Records the epoch and the origin that the status has.
    pub async fn record(cx: &Cx, cluster: &EtcdCluster, cluster_uid: &str) -> Result<()> {
        let history = cx.status(|status| Self {
            cluster_uid: cluster_uid.to_owned(),
            epoch: status.epoch,
            origin: status.origin.clone(),
        });
        annotations::write(cx, cluster, ANNOTATION, &history).await
    }
}
