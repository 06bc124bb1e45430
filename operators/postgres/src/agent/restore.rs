//! Creating a new cluster's data from an archive.

use std::{fs, io, time::Duration};

use flate2::read::GzDecoder;
use serde::Deserialize;
use tokio::time::sleep;
use tokio_util::io::{StreamReader, SyncIoBridge};
use windvane::{Error, Result, futures::TryStreamExt, jiff::Timestamp};
use windvane_stateful::{
    object_store::{ObjectStore, ObjectStoreExt, path::Path},
    store,
};

use super::{
    archive,
    backups::{self, Backup},
    config::{self, Config},
    disk,
    postmaster::Postmaster,
    protocol::{DATA_FOLDER, ORIGIN, Restored},
    session::Session,
    wal,
};

const MAX_LISTED: usize = 10;

/// One folder under a cluster's name. Each cluster that has had the name has its own, and so has each fork.
struct History {
    archive_uid: String,
    /// The backups that can be restored, the oldest first.
    backups: Vec<Backup>,
}

/// Fills the data directory from the last base backup before `moment`.
pub async fn unpack(uid: Option<&str>, moment: Option<Timestamp>) -> Result<Restored> {
    let store = store::open_mounted(ORIGIN)?;
    let histories = histories(&*store).await.map_err(|error| Error::failed(store::plain(&error)))?;
    let (archive_uid, backup) = choose(&histories, uid, moment)?;
    eprintln!(
        "agent: restoring {backup:?} of {archive_uid}, for clone.uid {uid:?} and clone.timestamp {moment:?}"
    );

    let chunks = store.get(&Backup::file(archive_uid, backup.started, "tar.gz")?).await?.into_stream();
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
    Ok(Restored { archive_uid: archive_uid.to_owned(), backup_finished: backup.finished, last_commit: None })
}

async fn histories(store: &dyn ObjectStore) -> Result<Vec<History>> {
    // The name goes into a shell command.
    let is_plain = |name: &&str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let folders = store.list_with_delimiter(None).await?.common_prefixes;
    let mut histories = Vec::new();
    for folder in folders.iter().filter_map(Path::filename).filter(is_plain) {
        let backups = backups::restorable(store, folder, &archive::list(store, folder).await?).await?;
        histories.push(History { archive_uid: folder.to_owned(), backups });
    }
    histories.sort_by_key(|history| history.backups.last().map(|last| last.finished));
    Ok(histories)
}

/// Never guesses among several histories: the newest may be that of a cluster that was created again empty.
fn choose<'a>(
    histories: &'a [History],
    uid: Option<&str>,
    moment: Option<Timestamp>,
) -> Result<(&'a str, &'a Backup)> {
    let matching = histories.iter().filter(|history| uid.is_none_or(|uid| uid == history.archive_uid));
    let history = match Vec::from_iter(matching)[..] {
        [history] => history,
        _ if histories.is_empty() => {
            return Err(Error::failed("the archive has no base backup of that cluster"));
        }
        _ => {
            let listed = Vec::from_iter(histories.iter().rev().take(MAX_LISTED).map(describe));
            return Err(Error::failed(format_args!(
                "set clone.uid to one of the {} histories that the archive has under that name: {}",
                histories.len(),
                listed.join(", ")
            )));
        }
    };
    let Some(first) = history.backups.first() else {
        return Err(Error::failed(format_args!("the archive has no base backup of {}", history.archive_uid)));
    };
    match history.backups.iter().rfind(|backup| moment.is_none_or(|moment| backup.finished <= moment)) {
        Some(backup) => Ok((&history.archive_uid, backup)),
        None => Err(Error::failed(format_args!(
            "the archive's first base backup is of {}, after clone.timestamp",
            first.finished
        ))),
    }
}

fn describe(history: &History) -> String {
    let uid = &history.archive_uid;
    match history.backups.first().zip(history.backups.last()) {
        Some((first, last)) => {
            format!("{uid} (base backups from {:.0} to {:.0})", first.finished, last.finished)
        }
        None => format!("{uid} (no base backup)"),
    }
}

/// Replays the archive up to a moment, or to its end, with no client let in. Returns the time of the last commit.
pub async fn recover(
    config: Config<'_>,
    folder: &str,
    moment: Option<Timestamp>,
) -> Result<Option<Timestamp>> {
    #[derive(Deserialize)]
    struct Reached {
        segment: String,
        last_commit: Option<Timestamp>,
    }
    const REACHED: &str = "select pg_walfile_name(pg_last_wal_replay_lsn() - 1) as segment,
                                  pg_last_xact_replay_timestamp() as last_commit";

    let target = moment.map(|moment| moment.strftime("%F %T%.6f+00").to_string());
    let overrides = [
        ("listen_addresses", String::new()),
        // It then opens only when it is through, and needs none of the source's limits.
        ("hot_standby", "off".to_owned()),
        ("max_prepared_transactions", "1000".to_owned()),
        ("restore_command", config::own_command(&format!("fetch {folder} %f %p"))),
        ("recovery_target_time", target.unwrap_or_default()),
        ("recovery_target_action", "promote".to_owned()),
    ];
    let superuser = config::superuser(config.standing);
    Config { overrides: &overrides, ..config }.render()?.write()?;
    fs::write(disk::data("recovery.signal"), "")?;
    let names = archive::list(&*store::open_mounted(ORIGIN)?, folder).await?;
    let mut postmaster = Postmaster::start()?;
    let reached = loop {
        if let Ok(session) = Session::open(superuser, "postgres").await {
            break session.row::<Reached>(REACHED).await;
        }
        match postmaster.ending().await? {
            Some(ending) if ending.cause.contains("before configured recovery target") => {
                return Err(Error::failed(
                    "the archive has no commit after clone.timestamp, so it may lack some before: wait, or name an earlier moment",
                ));
            }
            Some(ending) => return Err(Error::failed(ending.cause).context("cannot restore")),
            None => sleep(Duration::from_millis(200)).await,
        }
    };
    postmaster.stop(true).await;
    let Reached { segment, last_commit } = reached?;
    // PostgreSQL takes a missing segment for the end.
    match names.iter().rfind(|name| wal::is_segment(name)) {
        Some(last) if moment.is_none() && wal::has_gap(&segment, last) => Err(Error::failed(format_args!(
            "the archive goes on to {last}, but lacks the WAL after {segment}: name a moment before that in clone.timestamp"
        ))),
        _ => Ok(last_commit),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history(archive_uid: &str, seconds: &[i64]) -> History {
        let backup = |second: &i64| {
            let time = Timestamp::from_second(*second).unwrap();
            Backup { started: time, finished: time, first_segment: String::new(), end: None }
        };
        History { archive_uid: archive_uid.into(), backups: seconds.iter().map(backup).collect() }
    }

    #[test]
    fn among_several_histories_only_the_one_that_is_named_is_restored() {
        let histories = [history("old", &[10, 20]), history("old-3", &[30]), history("young", &[])];
        let chosen = |histories, uid, second: Option<i64>| {
            let moment = second.map(|second| Timestamp::from_second(second).unwrap());
            let chosen = choose(histories, uid, moment).map_err(|error| error.to_string())?;
            Ok::<_, String>(chosen.1.finished.as_second())
        };
        for (uid, second) in [(None, None), (None, Some(15)), (Some("ol"), None)] {
            let refusal = chosen(&histories[..], uid, second).unwrap_err();
            assert!(refusal.contains("old (base backups from") && refusal.contains("young (no base backup)"));
        }
        assert_eq!(chosen(&histories[..], Some("old"), None), Ok(20));
        assert_eq!(chosen(&histories[..], Some("old"), Some(15)), Ok(10));
        assert_eq!(chosen(&histories[..1], None, None), Ok(20));
        assert!(chosen(&histories[..], Some("young"), None).unwrap_err().contains("no base backup"));
        assert!(chosen(&histories[..1], None, Some(5)).unwrap_err().contains("first base backup"));
    }
}
