//! What must be known about a cluster's data before any binary is started on it.
//!
//! The record is on the cluster's Namespace, beside the data, where a HostedCluster that was re-created from its
//! manifest finds it. The HostedCluster has a copy, so that one that is restored without its namespace waits
//! for its keys and does not start again empty.

use etcd_api::EtcdCluster;
use hosted_cluster_api::{HostedCluster, Machine, Network, Reference, Snapshot, Version};
use serde::{Deserialize, Serialize};
use windvane::{prelude::*, serde_json::json};

use super::{
    Cx, ETCD,
    objects::{API_SERVER, CONTROLLER_MANAGER, Objects},
    observe,
    service::ServiceAddress,
};
use crate::{
    keys, machine,
    record::{self, ANNOTATION, Named},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterRecord {
    /// The UID of the HostedCluster that created the data.
    pub id: String,
    pub network: Network,
    /// Whether data may depend on the Secret `keys`.
    pub keys_made: bool,
    /// The newest API server that has served the data.
    pub api_server_version: Option<Version>,
    /// The version that the whole control plane has reached.
    pub version: Option<Version>,
    pub restore: Option<RestoreRecord>,
    pub address: Option<ServiceAddress>,
}

/// The HostedClusterBackup that the data came from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RestoreRecord {
    /// `spec.restore.file`, or `None` if `spec.restore` was removed under 0.1.0.
    pub file: Option<String>,
    pub snapshot: Snapshot,
    pub stage: RestoreStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RestoreStage {
    /// The data is another cluster's, and still has that cluster's tokens in it.
    RevokingCredentials,
    /// The data still has the Nodes that it had when the backup was taken.
    RemovingNodes,
    Finished,
}

/// What Machines and SshHosts know a cluster by, or `None` until the cluster has been reconciled. It is the same
/// after a restore, and different for a later cluster of the same name.
pub fn identity(cluster: &HostedCluster) -> Option<Reference> {
    let status = cluster.status.as_ref()?;
    // 0.1.0 reported no `id`, and used the UID.
    let id = status.id.clone().or(cluster.uid().filter(|_| status.keys_made))?;
    Some(Reference { name: cluster.name_any(), uid: id })
}

/// The [`identity`] of the cluster whose data is in a namespace, even if its HostedCluster was orphaned.
pub fn identity_in(namespace: &Namespace) -> Option<Reference> {
    let Named { name, record } = stored_on(namespace)?;
    Some(Reference { name, uid: record.id })
}

fn stored_on(namespace: &Namespace) -> Option<Named<ClusterRecord>> {
    record::decode(namespace.annotations().get(ANNOTATION)?)
}

impl ClusterRecord {
    /// Reads the record or starts one, and applies the Namespace with it.
    pub async fn open(objects: &Objects<'_>, machines: &[Machine], cx: &Cx) -> Result<Self> {
        let cluster = objects.cluster;
        let namespace = cx.get::<Namespace>(&objects.namespace).await?;
        let stored = match namespace.as_ref().and_then(stored_on) {
            Some(Named { name, .. }) if name != cluster.name_any() => {
                return Err(Error::invalid(format_args!(
                    "the namespace {} is a copy of the cluster {name}, and has its keys: to copy a cluster, \
                     delete that namespace and restore from a HostedClusterBackup",
                    objects.namespace
                ))
                .with_reason("Conflict"));
            }
            Some(named) => Some(named.record),
            None => record::read(cluster).or_else(|| Self::from_status(cluster)),
        };
        let mut record = match stored {
            Some(record) => record,
            None if namespace.is_some() => Self::from_namespace_contents(objects, machines, cx).await?,
            None => Self::new(cluster),
        };
        let reported = cx.status(|status| status.api_server_version);
        record.api_server_version = record.api_server_version.max(reported);
        if !record.keys_made {
            record.network = cluster.spec.network.clone();
        }
        // The cache may lack a namespace that has just been restored, whose record must not be overwritten.
        cx.apply(record.namespace(objects)?).based_on(namespace.as_ref()).await?;
        record.copy_to_cluster(objects, cx).await?;
        Ok(record)
    }

    /// Changes the record, and stores it if it differs.
    pub async fn update(
        &mut self,
        objects: &Objects<'_>,
        cx: &Cx,
        change: impl FnOnce(&mut Self),
    ) -> Result<()> {
        let before = self.clone();
        change(self);
        if *self != before {
            cx.apply(self.namespace(objects)?).await?;
            self.copy_to_cluster(objects, cx).await?;
        }
        Ok(())
    }

    pub fn restore_stage(&self) -> RestoreStage {
        self.restore.as_ref().map_or(RestoreStage::Finished, |restore| restore.stage)
    }

    pub fn set_restore_stage(&mut self, stage: RestoreStage) {
        if let Some(restore) = &mut self.restore {
            restore.stage = stage;
        }
    }

    fn new(cluster: &HostedCluster) -> Self {
        Self {
            id: cluster.uid().unwrap_or_default(),
            network: cluster.spec.network.clone(),
            ..Self::default()
        }
    }

    /// 0.1.0 kept these facts in the status alone.
    fn from_status(cluster: &HostedCluster) -> Option<Self> {
        let status = cluster.status.as_ref().filter(|status| status.keys_made)?;
        let restore = status.restored_from.clone().map(|snapshot| RestoreRecord {
            file: cluster.spec.restore.as_ref().map(|restore| restore.file.clone()),
            snapshot,
            stage: if status.version.is_some() {
                RestoreStage::Finished
            } else {
                RestoreStage::RemovingNodes
            },
        });
        Some(Self {
            id: identity(cluster)?.uid,
            keys_made: true,
            version: status.version,
            restore,
            ..Self::new(cluster)
        })
    }

    /// For a namespace that 0.1.0 created, and whose HostedCluster has lost its status since.
    async fn from_namespace_contents(objects: &Objects<'_>, machines: &[Machine], cx: &Cx) -> Result<Self> {
        let namespace = &*objects.namespace;
        let mut record = Self::new(objects.cluster);
        if cx.fetch::<Secret>((namespace, keys::SECRET)).await?.is_none() {
            return Ok(record);
        }
        record.keys_made = true;
        if let Some(cluster) = machines.iter().find_map(|machine| machine::state(machine).cluster) {
            record.id = cluster.uid;
        }
        // The controller-manager is never given a version that no API server has served.
        let controller_manager = cx.fetch::<Deployment>((namespace, CONTROLLER_MANAGER)).await?;
        record.version = controller_manager.as_ref().and_then(observe::version);
        let api_server = cx.fetch::<Deployment>((namespace, API_SERVER)).await?;
        record.api_server_version = api_server.as_ref().and_then(observe::version).max(record.version);

        let etcd = cx.fetch::<EtcdCluster>((namespace, ETCD)).await?;
        if let Some(restore) = etcd.and_then(|etcd| etcd.spec.restore) {
            let snapshot = Snapshot::deserialize(json!(restore))?;
            record.restore = Some(RestoreRecord {
                file: Some(crate::vault::file_beside(&snapshot.file)),
                snapshot,
                stage: if api_server.is_some() {
                    RestoreStage::Finished
                } else {
                    RestoreStage::RemovingNodes
                },
            });
        }
        Ok(record)
    }

    fn namespace(&self, objects: &Objects) -> Result<Namespace> {
        let mut namespace = objects.own_namespace();
        namespace
            .annotations_mut()
            .insert(ANNOTATION.into(), record::encode(&objects.cluster.name_any(), self)?);
        Ok(namespace)
    }

    async fn copy_to_cluster(&self, objects: &Objects<'_>, cx: &Cx) -> Result<()> {
        cx.remember(ANNOTATION, &record::encode(&objects.cluster.name_any(), self)?).await?;
        cx.status(|status| {
            status.namespace = Some(objects.namespace.clone());
            status.id = Some(self.id.clone());
            status.keys_made = self.keys_made;
            status.api_server_version = self.api_server_version;
            status.version = self.version;
            status.restored_from = self.restore.as_ref().map(|restore| restore.snapshot.clone());
        });
        Ok(())
    }
}
