//! One EtcdBackup: an errand that takes it, and later one that deletes its file.

use etcd_api::{BackupPhase, EtcdBackup, EtcdCluster, Snapshot};
use windvane::{prelude::*, tracing::info};
use windvane_stateful::{
    agent::Flags,
    errand::{self, Progress},
};

use crate::{
    backup_record::BackupRecord,
    history::History,
    objects::Objects,
    source::{Errand, Source},
};

const ATTEMPTS: i32 = 3;
const RETRY: Duration = Duration::from_secs(5);

pub struct Backups {
    pub flags: Flags,
}

#[windvane::reconciler(owns(Pod), reads(EtcdCluster))]
impl Reconciler for Backups {
    type Resource = EtcdBackup;

    async fn reconcile(&self, backup: &EtcdBackup, cx: &Context<Self>) -> Result<Next> {
        let mut record = BackupRecord::of(backup)?;
        let file = record.status.file.get_or_insert_with(|| file_name(backup, cx)).clone();
        if record.was_interrupted_by_restore(backup) {
            record.status.phase = BackupPhase::Failed;
            record.status.failure = Some(format!(
                "it was still running when it was backed up, and was then restored; {file} exists only if it had finished"
            ));
        }
        cx.status(|status| status.clone_from(&record.status));
        let source = Source { location: backup.spec.to.clone(), file, sha256: None };

        let waiting = match record.status.phase {
            BackupPhase::Running => self.take(backup, &source, &record, cx).await?,
            BackupPhase::Succeeded | BackupPhase::Failed if backup.spec.expired => {
                self.discard(backup, &source, cx).await?
            }
            _ => None,
        };
        if let Some(waiting) = waiting {
            return Ok(waiting);
        }
        // Once the pod is gone, only the record has its report.
        save_status(backup, &record, cx).await?;
        for pod in &cx.children::<Pod>().await? {
            cx.delete(pod).await?;
        }
        match cx.status(|status| (status.phase, status.failure.clone())) {
            (BackupPhase::Succeeded | BackupPhase::Failed, _) if backup.spec.expired => {
                Ok(Next::poll("its file is to be deleted", Duration::ZERO))
            }
            (BackupPhase::Failed, why) => {
                Err(Error::invalid(why.unwrap_or_default()).with_reason("BackupFailed"))
            }
            _ => Ok(Next::Done),
        }
    }
}

impl Backups {
    /// Returns what it waits for, unless it has succeeded or failed.
    async fn take(
        &self,
        backup: &EtcdBackup,
        source: &Source,
        record: &BackupRecord,
        cx: &Context<Self>,
    ) -> Result<Option<Next>> {
        let progress = self.attempt(backup, source, record, cx).await.or_else(|error| match error {
            error if error.is_invalid() => Ok(Progress::Refused(error.to_string())),
            error if error.is_outdated() => Err(error),
            // Such as a pod that a quota refuses. It must run into the timeout, or its schedule would wait for ever.
            error => Ok(Progress::Running { failures: 0, trouble: Some(error.to_string()) }),
        })?;
        let age = cx.now().duration_since(record.created_at);
        let left = i64::from(backup.spec.timeout_seconds) - age.as_secs();
        let failure = match progress {
            Progress::Done(snapshot) => {
                cx.status(|status| {
                    (status.phase, status.snapshot) = (BackupPhase::Succeeded, Some(snapshot))
                });
                return Ok(None);
            }
            Progress::Refused(why) => why,
            Progress::Running { failures, trouble } => {
                let why = trouble.unwrap_or_else(|| "the snapshot is being taken".to_owned());
                if left > 0 && failures < ATTEMPTS {
                    return Ok(Some(Next::poll(why, Duration::from_secs(left.unsigned_abs()).min(RETRY))));
                }
                format!("gave up after {}: {why}", if left > 0 { "three attempts" } else { "timeoutSeconds" })
            }
        };
        cx.status(|status| (status.phase, status.failure) = (BackupPhase::Failed, Some(failure)));
        Ok(None)
    }

    async fn attempt(
        &self,
        backup: &EtcdBackup,
        source: &Source,
        record: &BackupRecord,
        cx: &Context<Self>,
    ) -> Result<Progress<Snapshot>> {
        if let Some(pod) = cx.children::<Pod>().await?.pop() {
            // Its report holds, whatever has become of the cluster.
            return errand::follow(cx, &pod).await;
        }
        let name = &backup.spec.cluster_name;
        let cluster = cx.require::<EtcdCluster>(name).await?;
        if cluster.status.iter().all(|status| status.ready_replicas == 0) {
            return Err(Error::waiting(format_args!("EtcdCluster {name} has no quorum")));
        }
        let cluster_uid = History::read(&cluster)?.map(|history| history.cluster_uid).or(cluster.uid());
        cx.status(|status| status.cluster_uid = cluster_uid);
        save_status(backup, record, cx).await?;
        let objects = Objects { cluster: &cluster, flags: &self.flags };
        let (secret, settings) = (Some(objects.name("binding")), cluster.spec.pods.as_ref());
        errand::run(
            cx,
            source.pod(
                backup,
                &self.flags,
                Errand { command: &["back-up", &objects.host()], secret, settings },
            )?,
        )
        .await
    }

    async fn discard(
        &self,
        backup: &EtcdBackup,
        source: &Source,
        cx: &Context<Self>,
    ) -> Result<Option<Next>> {
        let cluster = cx.get::<EtcdCluster>(&backup.spec.cluster_name).await?;
        let settings = cluster.as_ref().and_then(|cluster| cluster.spec.pods.as_ref());
        let pod =
            source.pod(backup, &self.flags, Errand { command: &["discard"], secret: None, settings })?;
        match errand::run(cx, pod).await? {
            Progress::Done(()) => {
                info!(file = source.file, "deleted the snapshot, because the backup's `expired` is set");
                cx.status(|status| status.phase = BackupPhase::Expired);
            }
            Progress::Refused(why) => return Err(Error::invalid(why).context("cannot delete the file")),
            Progress::Running { trouble, .. } => {
                return Ok(Some(Next::wait(
                    trouble.unwrap_or_else(|| "its file is being deleted".to_owned()),
                )));
            }
        }
        Ok(None)
    }
}

fn file_name(backup: &EtcdBackup, cx: &Context<Backups>) -> String {
    let namespace = backup.namespace().unwrap_or_default();
    let created = backup.creation_timestamp().map_or(cx.now(), |time| time.0).strftime("%Y%m%dT%H%M%SZ");
    let name = names::label_value(&backup.name_any());
    // Another Kubernetes cluster may have the same manifests and the same bucket.
    let unique = names::digest(backup.uid().unwrap_or_default());
    format!("{namespace}/{}/{created}-{name}-{}.db", backup.spec.cluster_name, &unique[..8])
}

/// Copies the status, as this reconcile has left it so far, to the backup's record.
async fn save_status(backup: &EtcdBackup, record: &BackupRecord, cx: &Context<Backups>) -> Result<()> {
    let status = cx.status(|status| status.clone());
    BackupRecord { uid: record.uid.clone(), created_at: record.created_at, status }.save(cx, backup).await
}
