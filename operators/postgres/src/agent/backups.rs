//! Base backups in a store. Each is `<cluster's folder>/base/<time>.tar.gz`, and counts once `<time>.json`
//! is beside it. Later releases must go on reading both.

use std::{io, process::Stdio, sync::Arc, time::Duration};

use flate2::read::GzDecoder;
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWriteExt, sync::watch, time::sleep};
use tokio_util::io::{StreamReader, SyncIoBridge};
use windvane::{Error, Result, futures::TryStreamExt, jiff::Timestamp, serde_json};
use windvane_stateful::{
    object_store::{ObjectStore, ObjectStoreExt, buffered::BufWriter, path::Path},
    program, schedule, store,
};

use super::{
    archive, disk,
    programs::{self, Control},
    protocol::{ARCHIVE, ArchiveReport, Backups, DATA_FOLDER, ORIGIN, RUN_FOLDER},
};

const FIRST_RETRY: Duration = Duration::from_secs(5);
const LAST_RETRY: Duration = Duration::from_secs(600);
/// S3 takes 10,000 parts, of at least 5 MiB.
const MOST_PARTS: u64 = 9000;
const LEAST_PART: u64 = 8 << 20;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Backup {
    started: Timestamp,
    finished: Timestamp,
    /// It needs no WAL from before this segment.
    first_segment: String,
}

impl Backup {
    fn file(folder: &str, started: Timestamp, ending: &str) -> Result<Path> {
        store::path(&format!("{folder}/base/{}.{ending}", started.strftime("%Y%m%dT%H%M%SZ")))
    }
}

/// Takes one whenever the schedule has come round since the last, and drops what has expired.
pub async fn keep_taking(
    folder: String,
    plan: Backups,
    superuser: String,
    bytes: u64,
    tell: watch::Sender<ArchiveReport>,
) {
    let mut retry = FIRST_RETRY;
    loop {
        let round = async {
            let store = store::open_mounted(ARCHIVE)?;
            let (mut all, times) =
                (list(&*store, &folder).await?, schedule::around(&plan.schedule, Timestamp::now())?);
            tell.send_modify(|report| report.last_backup = all.last().map(|last| last.finished));
            if all.last().is_none_or(|last| last.started < times.last) {
                all.push(take(&store, &folder, &superuser, bytes).await?);
                tell.send_modify(|report| report.last_backup = all.last().map(|last| last.finished));
            }
            expire(&*store, &folder, &all[all.len().saturating_sub(plan.keep.max(1).into())]).await?;
            Ok::<_, Error>(Timestamp::now().duration_until(times.next).try_into().unwrap_or_default())
        };
        let result = round.await;
        tell.send_modify(|report| report.backup_trouble = result.as_ref().err().map(store::plain));
        let pause = result.as_ref().copied().unwrap_or(retry);
        retry = if result.is_ok() { FIRST_RETRY } else { (retry * 2).min(LAST_RETRY) };
        sleep(pause).await;
    }
}

/// Fills PostgreSQL's folder from the last backup before a moment, and returns the folder of its WAL.
pub async fn unpack(uid: Option<&str>, moment: Option<Timestamp>) -> Result<String> {
    let (store, mut found) = (store::open_mounted(ORIGIN)?, Vec::new());
    let folders = store
        .list_with_delimiter(None)
        .await
        .map_err(|error| Error::failed(store::plain(&error.into())))?
        .common_prefixes;
    // The name goes into a command.
    let is_plain = |name: &&str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    for folder in folders
        .iter()
        .filter_map(Path::filename)
        .filter(is_plain)
        .filter(|it| uid.is_none_or(|uid| it.starts_with(uid)))
    {
        found.extend(list(&*store, folder).await?.into_iter().map(|backup| (backup, folder)));
    }
    let first = found.iter().map(|(backup, _)| backup.finished).min();
    found.retain(|(backup, _)| moment.is_none_or(|moment| backup.finished <= moment));
    let (backup, folder) =
        found.into_iter().max_by_key(|(backup, _)| backup.finished).ok_or_else(|| match first {
            Some(first) => Error::failed(format_args!(
                "the archive's first base backup is of {first}, after clone.timestamp"
            )),
            None => Error::failed("the archive has no base backup of that cluster"),
        })?;

    let chunks = store.get(&Backup::file(folder, backup.started, "tar.gz")?).await?.into_stream();
    let packed = SyncIoBridge::new(StreamReader::new(chunks.map_err(io::Error::other)));
    let unpack = move || {
        let mut files = tar::Archive::new(GzDecoder::new(packed));
        files.unpack(DATA_FOLDER)?;
        // The checksum is at the very end.
        io::copy(&mut files.into_inner(), &mut io::sink())
    };
    tokio::task::spawn_blocking(unpack)
        .await?
        .map_err(|error| Error::from(error).context("cannot unpack the base backup"))?;
    disk::remove(disk::data("backup_manifest"))?;
    Ok(folder.to_owned())
}

/// The last segment of the last timeline in the origin's archive.
pub async fn last_segment(folder: &str) -> Result<Option<String>> {
    let files = files(&*store::open_mounted(ORIGIN)?, folder, "wal").await?;
    Ok(files
        .iter()
        .rev()
        .filter_map(|file| file.filename()?.strip_suffix(".gz"))
        .find(|name| name.len() == 24)
        .map(Into::into))
}

/// The oldest first.
async fn list(store: &dyn ObjectStore, folder: &str) -> Result<Vec<Backup>> {
    let mut all = Vec::<Backup>::new();
    for file in files(store, folder, "base").await?.iter().filter(|file| file.extension() == Some("json")) {
        all.push(serde_json::from_slice(&store.get(file).await?.bytes().await?)?);
    }
    all.sort_by_key(|backup| backup.started);
    Ok(all)
}

async fn take(store: &Arc<dyn ObjectStore>, folder: &str, superuser: &str, bytes: u64) -> Result<Backup> {
    let (started, control) = (Timestamp::now(), Control::read().await?);
    let first_segment = control.field("Latest checkpoint's REDO WAL file").unwrap_or_default().to_owned();
    // With no WAL of its own, it ends only once the archive has all that it needs.
    let mut command = programs::command("pg_basebackup");
    command.args([
        "--host",
        RUN_FOLDER,
        "--username",
        superuser,
        "--pgdata=-",
        "--format=tar",
        "--compress=1",
    ]);
    command.args(["--wal-method=none", "--checkpoint=fast", "--no-manifest"]);
    let mut child = program::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()))?;
    let mut packed = child.stdout.take().ok_or_else(|| Error::failed("pg_basebackup has no output"))?;

    let part = (bytes / MOST_PARTS).max(LEAST_PART).try_into()?;
    let mut upload = BufWriter::with_capacity(store.clone(), Backup::file(folder, started, "tar.gz")?, part)
        .with_max_concurrency(1);
    let sent = tokio::try_join!(tokio::io::copy(&mut packed, &mut upload), child.wait_with_output());
    let outcome =
        sent.map_err(Error::from).and_then(|(_, ended)| program::check(&command, &ended, programs::cause));
    if let Err(error) = outcome {
        let _ = upload.abort().await;
        return Err(error);
    }
    upload.shutdown().await?;
    let backup = Backup { started, finished: Timestamp::now(), first_segment };
    store.put(&Backup::file(folder, started, "json")?, serde_json::to_vec(&backup)?.into()).await?;
    Ok(backup)
}

/// Drops all that `oldest` does not need. In the order of names, a backup stops counting before it loses a file.
async fn expire(store: &dyn ObjectStore, folder: &str, oldest: &Backup) -> Result<()> {
    let kept = Backup::file(folder, oldest.started, "")?;
    let backups = files(store, folder, "base").await?.into_iter().filter(|file| *file < kept);
    let is_unneeded =
        |file: &Path| file.filename().is_some_and(|name| archive::is_before(name, &oldest.first_segment));
    for file in backups.chain(files(store, folder, "wal").await?.into_iter().filter(is_unneeded)) {
        store.delete(&file).await?;
    }
    Ok(())
}

async fn files(store: &dyn ObjectStore, folder: &str, part: &str) -> Result<Vec<Path>> {
    let listed = store.list(Some(&store::path(&format!("{folder}/{part}"))?));
    let mut files: Vec<Path> = listed.map_ok(|file| file.location).try_collect().await?;
    files.sort();
    Ok(files)
}
