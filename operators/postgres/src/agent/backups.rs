//! Base backups in a store. Each is `<cluster's folder>/base/<time>.tar.gz`, and counts once `<time>.json`
//! is beside it. Later releases must go on reading both.

use std::{process::Stdio, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    io::AsyncWriteExt,
    sync::watch,
    time::{sleep, timeout},
};
use windvane::{Error, Result, jiff::Timestamp, serde_json};
use windvane_stateful::{
    object_store::{ObjectStore, ObjectStoreExt, buffered::BufWriter, path::Path},
    program, schedule, store,
};

use super::{
    archive,
    programs::{self, Control},
    protocol::{ARCHIVE, ArchiveReport, Backups, RUN_FOLDER},
    session::Session,
    wal::{self, TimelineHistory},
};
use crate::ledger::Lsn;

const FIRST_RETRY: Duration = Duration::from_secs(5);
const LAST_RETRY: Duration = Duration::from_secs(600);
/// If the replicas take longer to catch up with a new backup, old ones expire after the next.
const TO_REPLICATE: Duration = Duration::from_secs(30);
/// S3 takes 10,000 parts, of at least 5 MiB.
const MOST_PARTS: u64 = 9000;
const LEAST_PART: u64 = 8 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    pub started: Timestamp,
    pub finished: Timestamp,
    /// It needs no WAL from before this segment.
    pub first_segment: String,
    /// Release 0.1.0 did not record this.
    #[serde(default)]
    pub end: Option<WalEnd>,
}

/// Where a primary's WAL ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WalEnd {
    pub segment: String,
    pub position: Lsn,
}

impl Backup {
    pub fn file(folder: &str, started: Timestamp, ending: &str) -> Result<Path> {
        store::path(&format!("{folder}/base/{}.{ending}", started.strftime("%Y%m%dT%H%M%SZ")))
    }

    /// Whether it can be recovered along `history`. One that a cut-off primary took cannot.
    fn is_on(&self, history: &TimelineHistory) -> bool {
        let (segment, position) = match &self.end {
            Some(end) => (&end.segment, Some(end.position)),
            None => (&self.first_segment, wal::start(&self.first_segment)),
        };
        wal::timeline(segment)
            .zip(position)
            .is_none_or(|(timeline, position)| history.includes(timeline, position))
    }
}

/// The primary that takes the backups.
pub struct Primary {
    pub folder: String,
    pub superuser: String,
    pub volume_bytes: u64,
    /// The position up to which a failover would keep its WAL.
    pub replicated: watch::Receiver<Lsn>,
}

/// Takes one whenever the schedule has come round since the last, and drops what has expired.
pub async fn keep_taking(mut primary: Primary, plan: Backups, tell: watch::Sender<ArchiveReport>) {
    let mut retry = FIRST_RETRY;
    loop {
        let result = primary.round(&plan, &tell).await;
        tell.send_modify(|report| report.backup_trouble = result.as_ref().err().map(store::plain));
        let pause = result.as_ref().copied().unwrap_or(retry);
        retry = if result.is_ok() { FIRST_RETRY } else { (retry * 2).min(LAST_RETRY) };
        sleep(pause).await;
    }
}

/// The backups in a folder that can be restored, the oldest first. `wal` is the folder's list of WAL files.
pub async fn restorable(store: &dyn ObjectStore, folder: &str, wal: &[String]) -> Result<Vec<Backup>> {
    let history = archive::history(store, folder, wal).await?;
    let mut all = Vec::<Backup>::new();
    for file in archive::files(store, folder, "base").await? {
        if file.extension() == Some("json") {
            all.push(serde_json::from_slice(&store.get(&file).await?.bytes().await?)?);
        }
    }
    all.retain(|backup| backup.is_on(&history));
    all.sort_by_key(|backup| backup.started);
    Ok(all)
}

impl Primary {
    /// Returns how long it is until the next backup is due.
    async fn round(&mut self, plan: &Backups, tell: &watch::Sender<ArchiveReport>) -> Result<Duration> {
        let store = store::open_mounted(ARCHIVE)?;
        let mut backups = self.own_backups(&*store).await?;
        let times = schedule::around(&plan.schedule, Timestamp::now())?;
        tell.send_modify(|report| report.last_backup = backups.last().map(|last| last.finished));
        if backups.last().is_none_or(|last| last.started < times.last) {
            let backup = self.take(&store).await?;
            tell.send_modify(|report| report.last_backup = Some(backup.finished));
            let end = backup.end.map_or(0, |end| end.position);
            let _ = timeout(TO_REPLICATE, self.replicated.wait_for(|replicated| *replicated >= end)).await;
            backups = self.own_backups(&*store).await?;
        }
        let replicated = *self.replicated.borrow();
        if let Some(oldest) = oldest_to_keep(&backups, plan.keep.into(), replicated) {
            expire(&*store, &self.folder, oldest).await?;
        }
        Ok(Timestamp::now().duration_until(times.next).try_into().unwrap_or_default())
    }

    /// Fails if the folder is ahead of this primary: it has been deposed, or its volume has been rolled back.
    async fn own_backups(&self, store: &dyn ObjectStore) -> Result<Vec<Backup>> {
        let names = archive::list(store, &self.folder).await?;
        let current = self.wal_end().await?.segment;
        if let Some(name) = names.iter().find(|name| wal::is_in_the_future(name, &current)) {
            return Err(archive::report_conflict(&self.folder, name));
        }
        restorable(store, &self.folder, &names).await
    }

    async fn wal_end(&self) -> Result<WalEnd> {
        const END: &str = "select pg_walfile_name(pg_current_wal_insert_lsn()) as segment,
                                  (pg_current_wal_flush_lsn() - '0/0')::int8 as position";
        Session::open(&self.superuser, "postgres").await?.row(END).await
    }

    async fn take(&self, store: &Arc<dyn ObjectStore>) -> Result<Backup> {
        let started = Timestamp::now();
        let first_segment = Control::read().await?.redo_segment().unwrap_or_default().to_owned();
        // With no WAL of its own, it ends only once the archive has all that it needs.
        let mut command = programs::command("pg_basebackup");
        command.args(["--host", RUN_FOLDER, "--username", &self.superuser]);
        command.args(["--pgdata=-", "--format=tar", "--compress=1"]);
        command.args(["--wal-method=none", "--checkpoint=fast", "--no-manifest"]);
        let mut child = program::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()))?;
        let mut packed = child.stdout.take().ok_or_else(|| Error::failed("pg_basebackup has no output"))?;

        let part = (self.volume_bytes / MOST_PARTS).max(LEAST_PART).try_into()?;
        let file = Backup::file(&self.folder, started, "tar.gz")?;
        let mut upload = BufWriter::with_capacity(store.clone(), file, part).with_max_concurrency(1);
        let sent = tokio::try_join!(tokio::io::copy(&mut packed, &mut upload), child.wait_with_output());
        let outcome = sent
            .map_err(Error::from)
            .and_then(|(_, ended)| program::check(&command, &ended, programs::cause));
        if let Err(error) = outcome {
            let _ = upload.abort().await;
            return Err(error);
        }
        upload.shutdown().await?;
        let end = Some(self.wal_end().await?);
        let backup = Backup { started, finished: Timestamp::now(), first_segment, end };
        store.put(&Backup::file(&self.folder, started, "json")?, serde_json::to_vec(&backup)?.into()).await?;
        Ok(backup)
    }
}

/// A backup counts towards `keep` only once the replicas have its WAL. Until then a failover could make it useless,
/// and this primary may have been cut off already.
fn oldest_to_keep(restorable: &[Backup], keep: usize, replicated: Lsn) -> Option<&Backup> {
    let is_safe = |backup: &&Backup| backup.end.as_ref().is_none_or(|end| end.position <= replicated);
    let safe = Vec::from_iter(restorable.iter().take_while(is_safe));
    safe.get(safe.len().saturating_sub(keep.max(1))).copied()
}

/// Drops all that `oldest` does not need. In the order of names, a backup stops counting before it loses a file.
async fn expire(store: &dyn ObjectStore, folder: &str, oldest: &Backup) -> Result<()> {
    let kept = Backup::file(folder, oldest.started, "")?;
    for file in archive::files(store, folder, "base").await?.iter().filter(|file| **file < kept) {
        eprintln!(
            "agent: deleting {file}, since the oldest backup to keep was started at {}",
            oldest.started
        );
        store.delete(file).await?;
    }
    for name in archive::list(store, folder).await? {
        if wal::is_before(&name, &oldest.first_segment) {
            store.delete(&archive::path(folder, &name)?).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A backup that lies within one segment.
    fn backup(timeline: u32, segment: u64) -> Backup {
        let name = format!("{timeline:08X}{segment:016X}");
        let end = Some(WalEnd { segment: name.clone(), position: (segment << 24) + 0x100 });
        Backup { started: Timestamp::UNIX_EPOCH, finished: Timestamp::UNIX_EPOCH, first_segment: name, end }
    }

    #[test]
    fn a_cut_off_primarys_backup_cannot_be_restored() {
        let history =
            TimelineHistory::parse("00000002.history", "1\t0/5000080\tno recovery target specified\n");
        assert!(backup(1, 4).is_on(&history) && backup(2, 5).is_on(&history));
        assert!(!backup(1, 5).is_on(&history));
        let of_0_1_0 = |segment| Backup { end: None, ..backup(1, segment) };
        assert!(of_0_1_0(4).is_on(&history) && !of_0_1_0(6).is_on(&history));
    }

    #[test]
    fn a_backup_that_no_replica_has_reached_expires_no_other() {
        let backups = [backup(1, 2), backup(1, 4), backup(1, 6)];
        assert_eq!(oldest_to_keep(&backups, 1, 5 << 24), Some(&backups[1]));
        assert_eq!(oldest_to_keep(&backups, 1, 7 << 24), Some(&backups[2]));
        assert_eq!(oldest_to_keep(&backups, 2, 5 << 24), Some(&backups[0]));
        assert_eq!(oldest_to_keep(&backups, 1, 0), None);
    }
}
