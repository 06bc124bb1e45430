//! One EtcdBackupSchedule: it makes EtcdBackups, and expires them.

use std::collections::BTreeMap;

use etcd_api::{BackupPhase, EtcdBackup, EtcdBackupSchedule, EtcdBackupSpec};
use serde::{Deserialize, Serialize};
use windvane::{
    jiff::Timestamp, k8s_openapi::apimachinery::pkg::apis::meta::v1::Time, prelude::*, tracing::info,
};
use windvane_stateful::{
    annotations,
    schedule::{self, Times},
};

use crate::backup_record::BackupRecord;

/// Those that have failed are kept for their messages.
const KEEP_FAILED: usize = 3;

const LAST_RUN_ANNOTATION: &str = "etcd.windvane.dev/last-run";

/// Lets a restored schedule make up a backup that it has missed, and not repeat one that it has made.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LastRun {
    scheduled_for: Timestamp,
}

pub struct Schedules;

#[windvane::reconciler(owns(EtcdBackup))]
impl Reconciler for Schedules {
    type Resource = EtcdBackupSchedule;

    async fn reconcile(&self, plan: &EtcdBackupSchedule, cx: &Context<Self>) -> Result<Next> {
        let spec = &plan.spec;
        let Times { last: due, next } = schedule::around(&spec.schedule, cx.now())?;
        let mut backups = cx.children::<EtcdBackup>().await?;
        // An earlier schedule of this name may have been for another cluster.
        backups.retain(|backup| backup.spec.cluster_name == spec.cluster_name);
        // A backup whose record is unreadable says so itself, and is neither counted nor expired.
        backups.retain(|backup| BackupRecord::of(backup).is_ok());
        let in_phase = |phase| {
            let all = backups.iter().filter(move |backup| phase_of(backup) == phase && !backup.spec.expired);
            all.map(|backup| (time_of(backup), backup))
        };
        let last_run = annotations::read::<LastRun>(plan, LAST_RUN_ANNOTATION)?;
        let success = in_phase(BackupPhase::Succeeded).map(|(time, _)| time).max();
        let last = cx.status(|status| {
            status.last_success_time = success.map(Time).or(status.last_success_time.take());
            let recorded = last_run.map(|run| Time(run.scheduled_for));
            status.last_schedule_time = status.last_schedule_time.take().max(recorded);
            status.last_schedule_time.clone().or(plan.creation_timestamp())
        });

        if !spec.suspend
            && last.is_none_or(|last| last.0 < due)
            && in_phase(BackupPhase::Running).next().is_none()
        {
            // The name comes from the time, so one that is asked for twice is made once.
            let name = names::child(&plan.name_any(), &due.strftime("%Y%m%d-%H%M").to_string());
            if backups.iter().all(|backup| backup.name_any() != name) {
                let (cluster_name, to, timeout_seconds) =
                    (spec.cluster_name.clone(), spec.to.clone(), spec.timeout_seconds);
                cx.apply(EtcdBackup::new(
                    &name,
                    EtcdBackupSpec { cluster_name, to, timeout_seconds, expired: false },
                ))
                .retained()
                .await?;
            }
            cx.status(|status| status.last_schedule_time = Some(Time(due)));
        }
        if let Some(Time(scheduled_for)) = cx.status(|status| status.last_schedule_time.clone()) {
            annotations::write(cx, plan, LAST_RUN_ANNOTATION, &LastRun { scheduled_for }).await?;
        }

        // An empty successor of a lost cluster must not push that one's backups out.
        let mut by_cluster = BTreeMap::<_, Vec<_>>::new();
        for (time, backup) in in_phase(BackupPhase::Succeeded) {
            let cluster_uid = BackupRecord::of(backup)?.status.cluster_uid;
            by_cluster.entry(cluster_uid).or_default().push((time, backup));
        }
        // One at a time, or a store that refuses deletes would gather a failing pod for each.
        let expiring =
            backups.iter().find(|backup| backup.spec.expired && phase_of(backup) == BackupPhase::Succeeded);
        let mut surplus =
            by_cluster.into_values().flat_map(|backups| schedule::expired(backups, spec.keep.into()));
        if let Some(backup) = surplus.next().filter(|_| expiring.is_none()) {
            let succeeded = in_phase(BackupPhase::Succeeded).map(|(time, backup)| (backup.name_any(), time));
            let succeeded = Vec::from_iter(succeeded);
            info!(keep = spec.keep, ?succeeded, "expiring EtcdBackup {}", backup.name_any());
            expire(cx, backup).await?;
        }
        let spent = backups.iter().filter(|backup| phase_of(backup) == BackupPhase::Expired);
        for backup in spent.chain(schedule::expired(in_phase(BackupPhase::Failed), KEEP_FAILED)) {
            cx.delete(backup).await?;
        }

        let failed = in_phase(BackupPhase::Failed)
            .filter(|(time, _)| Some(*time) > success)
            .max_by_key(|(time, _)| *time);
        let Some(troubled) = failed.map(|(_, backup)| backup).or(expiring) else { return Ok(Next::At(next)) };
        let ready = troubled.status.as_ref().and_then(|status| status.condition("Ready"));
        let why =
            ready.filter(|ready| ready.status == "False").map_or("it is expiring", |ready| &ready.message);
        Ok(Next::poll(
            format_args!("EtcdBackup {}: {why}", troubled.name_any()),
            cx.now().duration_until(next).unsigned_abs(),
        ))
    }
}

async fn expire(cx: &Context<Schedules>, backup: &EtcdBackup) -> Result<()> {
    // This deletes a file, so it must not rest on an old `keep`, or on a newer backup that has been deleted.
    cx.confirm().await?;
    let spec = EtcdBackupSpec { expired: true, ..backup.spec.clone() };
    cx.apply(EtcdBackup::new(&backup.name_any(), spec)).retained().await.map(drop)
}

fn phase_of(backup: &EtcdBackup) -> BackupPhase {
    BackupRecord::of(backup).map(|record| record.status.phase).unwrap_or_default()
}

/// When it was taken, or else when it was asked for.
fn time_of(backup: &EtcdBackup) -> Timestamp {
    BackupRecord::of(backup).map_or(Timestamp::MAX, |record| record.time())
}
