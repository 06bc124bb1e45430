//! One HostedClusterBackup: an EtcdBackup, and then the file with the keys.

use etcd_api::{BackupPhase as SnapshotPhase, EtcdBackup, EtcdBackupSpec};
use hosted_cluster_api::{BackupPhase, HostedCluster, HostedClusterBackup};
use serde::{Deserialize, Serialize};
use windvane::{Credentials, prelude::*};

use crate::{
    cluster::ETCD,
    keys,
    record::{self, ANNOTATION},
    tenant,
    vault::{self, Contents, Opened},
};

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct BackupRecord {
    /// The UID of the HostedClusterBackup that asked for etcd's snapshot.
    started_by: Option<String>,
    outcome: Option<Outcome>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Outcome {
    File(String),
    Failure(String),
}

impl BackupRecord {
    async fn save(&self, backup: &HostedClusterBackup, cx: &Context<Backups>) -> Result<()> {
        cx.remember(ANNOTATION, &record::encode(&backup.name_any(), self)?).await
    }
}

pub struct Backups;

#[windvane::reconciler(owns(optional(EtcdBackup), Secret), reads(HostedCluster))]
impl Reconciler for Backups {
    type Resource = HostedClusterBackup;

    async fn reconcile(&self, backup: &HostedClusterBackup, cx: &Context<Self>) -> Result<Next> {
        let mut record: BackupRecord = record::read(backup).unwrap_or_default();
        // 0.1.0 kept the outcome in the status alone.
        let reported = cx.status(|status| {
            status.file.clone().map(Outcome::File).or(status.failure.clone().map(Outcome::Failure))
        });
        let Some(outcome) = reported.or(record.outcome.clone()) else {
            record.outcome = Some(take(backup, &mut record, cx).await?);
            record.save(backup, cx).await?;
            return Ok(Next::poll("it is being cleared up", Duration::ZERO));
        };
        record.outcome = Some(outcome.clone());
        record.save(backup, cx).await?;
        cx.prune().await?;
        match outcome {
            Outcome::File(file) => {
                cx.status(|status| (status.phase, status.file) = (BackupPhase::Succeeded, Some(file)));
                Ok(Next::Done)
            }
            Outcome::Failure(why) => {
                cx.status(|status| (status.phase, status.failure) = (BackupPhase::Failed, Some(why.clone())));
                Err(Error::invalid(why).with_reason("BackupFailed"))
            }
        }
    }
}

/// Returns once it has succeeded or failed.
async fn take(
    backup: &HostedClusterBackup,
    record: &mut BackupRecord,
    cx: &Context<Backups>,
) -> Result<Outcome> {
    let (name, vault) = (&backup.spec.cluster_name, &backup.spec.to);
    let namespace = &*tenant::namespace(name);
    let own = &names::child(&backup.name_any(), "backup");
    let is_restored = record.started_by.is_some() && record.started_by != backup.uid();
    if is_restored && cx.fetch::<EtcdBackup>((namespace, &**own)).await?.is_none() {
        return Ok(Outcome::Failure(
            "it was restored unfinished and without its EtcdBackup, and a snapshot taken now would be of other data"
                .into(),
        ));
    }
    let cluster = cx.require::<HostedCluster>(name).await?;
    // Until a restored cluster has a `version`, its data may have the original's credentials in it.
    let status = cluster.status.as_ref().filter(|status| status.version.is_some());
    let version = status.and_then(|status| status.api_server_version);
    let version = match version.filter(|_| !cluster.spec.hibernate) {
        Some(version) => version,
        None if cluster.spec.hibernate => {
            return Err(Error::waiting(format_args!("HostedCluster {name} hibernates")));
        }
        None => return Err(Error::waiting(cluster.why_not_ready())),
    };
    let opened = Opened::new(vault, cx).await?;
    record.started_by = record.started_by.take().or(backup.uid());
    record.save(backup, cx).await?;
    let to = vault::lend(vault, namespace, own, cx).await?;
    let timeout_seconds = backup.spec.timeout_seconds;
    let spec = EtcdBackupSpec { cluster_name: ETCD.into(), to, timeout_seconds, expired: false };
    let mut snapshot = EtcdBackup::new(own, spec);
    snapshot.metadata.namespace = Some(namespace.into());
    let snapshot = cx.apply(snapshot).await?;

    let status = snapshot.status.clone().unwrap_or_default().fields;
    match (status.phase, status.file) {
        (SnapshotPhase::Succeeded, Some(snapshot)) => {
            let held = Credentials::from(cx.require::<Secret>((namespace, keys::SECRET)).await?);
            let mut keys = keys::ALL.map(String::from);
            for key in &mut keys {
                *key = held.text(key)?.into();
            }
            let file = vault::file_beside(&snapshot);
            opened.write(&file, &Contents { version, network: cluster.spec.network, snapshot, keys }).await?;
            Ok(Outcome::File(file))
        }
        (SnapshotPhase::Running, _) => Err(Error::waiting(snapshot.why_not_ready())),
        _ => Ok(Outcome::Failure(snapshot.why_not_ready())),
    }
}
