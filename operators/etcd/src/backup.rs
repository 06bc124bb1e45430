//! One EtcdBackup: an errand that takes it, and later one that deletes its file.

use etcd_api::{BackupPhase, EtcdBackup, EtcdCluster};
use windvane::{jiff::Timestamp, prelude::*};
use windvane_stateful::{
    agent::Flags,
    errand::{self, Progress},
};

use crate::{
    objects::Objects,
    source::{Errand, Source},
};

const ATTEMPTS: i32 = 3;

pub struct Backups {
    pub flags: Flags,
}

#[windvane::reconciler(owns(Pod), reads(EtcdCluster))]
impl Reconciler for Backups {
    type Resource = EtcdBackup;

    async fn reconcile(&self, backup: &EtcdBackup, cx: &Context<Self>) -> Result<Next> {
        let created = backup.creation_timestamp().map_or(cx.now(), |time| time.0);
        let (namespace, stamp) = (backup.namespace().unwrap_or_default(), created.strftime("%Y%m%dT%H%M%SZ"));
        // A file's name has 255 bytes at most. The time sets it apart from a deleted backup's of the same name.
        let file = format!(
            "{namespace}/{}/{stamp}-{}.db",
            backup.spec.cluster,
            names::label_value(&backup.name_any())
        );
        let (phase, file) = cx.status(|status| (status.phase, status.file.get_or_insert(file).clone()));
        let source = Source { location: backup.spec.to.clone(), file };

        let waiting = match phase {
            BackupPhase::Running => self.take(backup, &source, created, cx).await?,
            BackupPhase::Succeeded | BackupPhase::Failed if backup.spec.expired => {
                self.discard(backup, &source, cx).await?
            }
            _ => None,
        };
        if let Some(waiting) = waiting {
            return Ok(waiting);
        }
        let pods = cx.children::<Pod>().await?;
        if !pods.is_empty() {
            // Once the pod is gone, only the status has its report.
            cx.checkpoint().await?;
        }
        for pod in &pods {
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
        created: Timestamp,
        cx: &Context<Self>,
    ) -> Result<Option<Next>> {
        let name = &backup.spec.cluster;
        let is_quorate =
            |cluster: &EtcdCluster| cluster.status.iter().any(|status| status.ready_replicas > 0);
        let has_begun = !cx.children::<Pod>().await?.is_empty();
        let progress = match cx.get::<EtcdCluster>(name).await? {
            Some(cluster) if has_begun || is_quorate(&cluster) => {
                cx.status(|status| {
                    status.cluster_uid = status.cluster_uid.take().filter(|_| has_begun).or(cluster.uid())
                });
                let objects = Objects { cluster: &cluster, flags: &self.flags };
                let (secret, settings) = (Some(objects.name("binding")), cluster.spec.pods.as_ref());
                match source.pod(
                    backup,
                    &self.flags,
                    Errand { command: &["back-up", &objects.host()], secret, settings },
                ) {
                    Ok(pod) => errand::run(cx, pod).await?,
                    Err(error) => Progress::Refused(error.to_string()),
                }
            }
            found => {
                let lack = if found.is_some() { "has no quorum" } else { "does not exist" };
                Progress::Running { failures: 0, trouble: Some(format!("EtcdCluster {name} {lack}")) }
            }
        };
        let left = i64::from(backup.spec.timeout_seconds) - cx.now().duration_since(created).as_secs();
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
                    return Ok(Some(Next::poll(why, Duration::from_secs(left.unsigned_abs()))));
                }
                format!("gave up after {}: {why}", if left > 0 { "three attempts" } else { "timeoutSeconds" })
            }
        };
        cx.status(|status| (status.phase, status.failure) = (BackupPhase::Failed, Some(failure)));
        Ok(None)
    }

    async fn discard(
        &self,
        backup: &EtcdBackup,
        source: &Source,
        cx: &Context<Self>,
    ) -> Result<Option<Next>> {
        let cluster = cx.get::<EtcdCluster>(&backup.spec.cluster).await?;
        let settings = cluster.as_ref().and_then(|cluster| cluster.spec.pods.as_ref());
        let pod =
            source.pod(backup, &self.flags, Errand { command: &["discard"], secret: None, settings })?;
        if cx.child::<Pod>(pod.name_any()).await?.is_none() {
            // The user may have taken it back, and the cache not have heard.
            cx.checkpoint().await?;
        }
        match errand::run(cx, pod).await? {
            Progress::Done(()) => cx.status(|status| status.phase = BackupPhase::Expired),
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
