//! What an EtcdBackup remembers of its file, in an annotation that survives a restore.

use etcd_api::{BackupPhase, EtcdBackup, EtcdBackupStatus};
use serde::{Deserialize, Serialize};
use windvane::{jiff::Timestamp, prelude::*};
use windvane_stateful::annotations;

const ANNOTATION: &str = "etcd.windvane.dev/backup";

/// The status of a backup, and what a restore would change in its metadata.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupRecord {
    /// The UID that the EtcdBackup was first created with.
    pub uid: String,
    /// When it was first created.
    pub created_at: Timestamp,
    pub status: EtcdBackupStatus,
}

impl BackupRecord {
    /// Read a backup through this function: the status of a restored one is empty until it has been reconciled.
    pub fn of(backup: &EtcdBackup) -> Result<Self> {
        let status = backup.status.clone().unwrap_or_default().fields;
        let recorded = annotations::read::<Self>(backup, ANNOTATION)
            .map_err(|error| error.context(format_args!("EtcdBackup {}", backup.name_any())))?;
        let Some(recorded) = recorded else {
            let created_at = backup.creation_timestamp().map_or(Timestamp::MAX, |time| time.0);
            return Ok(Self { uid: backup.uid().unwrap_or_default(), created_at, status });
        };
        // Applying an old export of the object brings an old annotation back.
        if progress(status.phase) > progress(recorded.status.phase) {
            return Ok(Self { status, ..recorded });
        }
        Ok(recorded)
    }

    pub async fn save<A>(&self, cx: &Context<A>, backup: &EtcdBackup) -> Result<()> {
        annotations::write(cx, backup, ANNOTATION, self).await
    }

    /// Whether the EtcdBackup is a restored one whose pod had been started, and had not yet reported.
    pub fn was_interrupted_by_restore(&self, backup: &EtcdBackup) -> bool {
        self.status.phase == BackupPhase::Running && backup.metadata.uid.as_ref() != Some(&self.uid)
    }

    /// When the snapshot was taken, or else when it was asked for.
    pub fn time(&self) -> Timestamp {
        self.status.snapshot.as_ref().map_or(self.created_at, |snapshot| snapshot.taken_at.0)
    }
}

fn progress(phase: BackupPhase) -> u8 {
    match phase {
        BackupPhase::Running => 0,
        BackupPhase::Succeeded | BackupPhase::Failed => 1,
        BackupPhase::Expired => 2,
    }
}
