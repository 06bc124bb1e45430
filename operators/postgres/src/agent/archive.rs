//! WAL in a store, as `<cluster's folder>/wal/<name>.gz`.

use std::{
    fs,
    io::{Read, Write},
    path::Path,
};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use windvane::{Error, Result};
use windvane_stateful::{
    object_store::{self, ObjectStore, ObjectStoreExt},
    store,
};

use super::{
    config, disk,
    protocol::{ARCHIVE, ORIGIN},
};

/// With segments of 16 MiB, which `patroni.initdb` cannot change.
const SEGMENTS_PER_LOG: u64 = 256;
/// Why the last attempt has failed, for the agent to report.
const TROUBLE: &str = "archive-trouble";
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

pub fn trouble() -> Option<String> {
    fs::read_to_string(config::run(TROUBLE)).ok().filter(|trouble| !trouble.is_empty())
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

/// Every instance sends every file, and all but the first find it there.
async fn put(folder: &str, file: &Path) -> Result<()> {
    let (store, name) =
        (store::open_mounted(ARCHIVE)?, file.file_name().unwrap_or_default().to_string_lossy());
    let path = store::path(&format!("{folder}/wal/{name}.gz"))?;
    match store.head(&path).await {
        Err(object_store::Error::NotFound { .. }) => {}
        found => return Ok(found.map(drop)?),
    }
    let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
    packer.write_all(&fs::read(file)?)?;
    Ok(store.put(&path, packer.finish()?.into()).await.map(drop)?)
}

async fn get(store: &dyn ObjectStore, folder: &str, name: &str) -> Result<Option<Vec<u8>>> {
    let packed = match store.get(&store::path(&format!("{folder}/wal/{name}.gz"))?).await {
        Err(object_store::Error::NotFound { .. }) => return Ok(None),
        found => found?.bytes().await?,
    };
    let mut bytes = Vec::new();
    GzDecoder::new(&packed[..])
        .read_to_end(&mut bytes)
        .map_err(|error| Error::from(error).context("it is damaged"))?;
    Ok(Some(bytes))
}

/// Whether a file is a segment, or about one, from before `first`. The timeline does not count, and its history stays.
pub fn is_before(name: &str, first: &str) -> bool {
    number(name).zip(number(first)).is_some_and(|(number, first)| number < first)
}

/// Whether there is a whole segment between two. The last may hold no more than the start of a record.
pub fn has_gap(reached: &str, last: &str) -> bool {
    number(reached).zip(number(last)).is_some_and(|(reached, last)| reached + 1 < last)
}

fn number(name: &str) -> Option<u64> {
    let part = |range| u64::from_str_radix(name.get(range)?, 16).ok();
    Some(part(8..16)? * SEGMENTS_PER_LOG + part(16..24)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_segments_before_a_backups_first_expire_on_any_timeline() {
        let expires = |name| is_before(name, "0000000200000001000000A0");
        assert!(expires("00000001000000010000009F.gz") && expires("0000000300000000000000FF.partial.gz"));
        assert!(!expires("0000000100000001000000A0.gz") && !expires("000000010000000200000000.gz"));
        assert!(!expires("00000002.history.gz"));
    }

    #[test]
    fn a_restore_that_ends_early_is_noticed() {
        let ends_early = |last| has_gap("0000000100000000000000FF", last);
        assert!(!ends_early("000000010000000100000000") && ends_early("000000020000000100000001"));
    }
}
