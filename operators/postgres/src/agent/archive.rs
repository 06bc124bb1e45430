//! WAL in a store, as `<cluster's folder>/wal/<name>.gz`.

use std::{
    fs,
    io::{Read, Write},
    path::Path,
};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use windvane::{Error, Result, futures::TryStreamExt, serde_json};
use windvane_stateful::{
    object_store::{self, ObjectStore, ObjectStoreExt},
    store,
};

use super::{
    config, disk,
    protocol::{ARCHIVE, ArchiveConflict, ArchiveReport, ORIGIN},
    wal::{self, TimelineHistory},
};

/// `archive_command` is a process of its own, and leaves these files for the agent to report: why its last attempt has
/// failed, and the last conflict.
const TROUBLE: &str = "archive-trouble";
const CONFLICT: &str = "archive-conflict";
/// Any status up to 125 tells PostgreSQL that the archive ends here.
const BROKEN: i32 = 200;

pub async fn archive_command(folder: &str, file: &Path) -> Result<()> {
    let result = put(folder, file).await;
    match &result {
        Ok(()) => disk::remove(config::run(TROUBLE))?,
        Err(error) => fs::write(config::run(TROUBLE), store::plain(error))?,
    }
    result
}

/// How archiving WAL goes on this instance.
pub fn report() -> ArchiveReport {
    ArchiveReport {
        wal_trouble: fs::read_to_string(config::run(TROUBLE)).ok().filter(|trouble| !trouble.is_empty()),
        conflict: fs::read(config::run(CONFLICT)).ok().and_then(|json| serde_json::from_slice(&json).ok()),
        ..ArchiveReport::default()
    }
}

/// Tells the operator that `file` in `folder` belongs to another history, and returns that as an error.
pub fn report_conflict(folder: &str, file: &str) -> Error {
    let archive_uid = folder.rsplit('/').next().unwrap_or(folder).to_owned();
    let conflict = serde_json::json!(ArchiveConflict { archive_uid, file: file.to_owned() });
    match fs::write(config::run(CONFLICT), conflict.to_string()) {
        Ok(()) => Error::failed(format_args!("the archive's {file} is not from this cluster's history")),
        Err(error) => error.into(),
    }
}

pub async fn restore_command(folder: &str, name: &str, to: &Path) -> Result<()> {
    let fetch = async {
        get(&*store::open_mounted(ORIGIN)?, folder, name)
            .await?
            .map(|bytes| Ok(fs::write(to, bytes)?))
            .transpose()
    };
    let fetched: Result<Option<()>> = fetch.await;
    match fetched {
        Ok(found) => std::process::exit(found.is_none().into()),
        Err(error) => {
            eprintln!("cannot fetch {name}: {error}");
            std::process::exit(BROKEN)
        }
    }
}

/// The names of the WAL files in a cluster's folder, in order.
pub async fn list(store: &dyn ObjectStore, folder: &str) -> Result<Vec<String>> {
    let files = files(store, folder, "wal").await?;
    Ok(files.iter().filter_map(|file| Some(file.filename()?.strip_suffix(".gz")?.to_owned())).collect())
}

/// The history of the latest timeline among `names`, which [`list`] has returned.
pub async fn history(store: &dyn ObjectStore, folder: &str, names: &[String]) -> Result<TimelineHistory> {
    let Some(name) = names.iter().rfind(|name| wal::is_history(name)) else {
        return Ok(TimelineHistory::default());
    };
    let text = get(store, folder, name).await?.unwrap_or_default();
    Ok(TimelineHistory::parse(name, &String::from_utf8_lossy(&text)))
}

/// The files in the `base` or `wal` part of a cluster's folder, in order.
pub async fn files(
    store: &dyn ObjectStore,
    folder: &str,
    part: &str,
) -> Result<Vec<object_store::path::Path>> {
    let listed = store.list(Some(&store::path(&format!("{folder}/{part}"))?));
    let mut files: Vec<_> = listed.map_ok(|file| file.location).try_collect().await?;
    files.sort();
    Ok(files)
}

/// Every instance sends every file, and all but the first find it there with the same content.
async fn put(folder: &str, file: &Path) -> Result<()> {
    let store = store::open_mounted(ARCHIVE)?;
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let content = fs::read(file)?;
    if let Some(stored) = get(&*store, folder, &name).await? {
        // After the end of a timeline, each instance has its own leftovers in the last segment.
        let is_stored = stored == content || local_history()?.supersedes(&name);
        return if is_stored { Ok(()) } else { Err(report_conflict(folder, &name)) };
    }
    let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
    packer.write_all(&content)?;
    Ok(store.put(&path(folder, &name)?, packer.finish()?.into()).await.map(drop)?)
}

fn local_history() -> Result<TimelineHistory> {
    let names = disk::names("pg_wal")?;
    let Some(name) = names.iter().rfind(|name| wal::is_history(name)) else {
        return Ok(TimelineHistory::default());
    };
    Ok(TimelineHistory::parse(name, &fs::read_to_string(disk::data("pg_wal").join(name))?))
}

async fn get(store: &dyn ObjectStore, folder: &str, name: &str) -> Result<Option<Vec<u8>>> {
    let packed = match store.get(&path(folder, name)?).await {
        Err(object_store::Error::NotFound { .. }) => return Ok(None),
        found => found?.bytes().await?,
    };
    let mut bytes = Vec::new();
    GzDecoder::new(&packed[..])
        .read_to_end(&mut bytes)
        .map_err(|error| Error::from(error).context(format_args!("the archive's {name} is damaged")))?;
    Ok(Some(bytes))
}

pub fn path(folder: &str, name: &str) -> Result<object_store::path::Path> {
    store::path(&format!("{folder}/wal/{name}.gz"))
}
