//! The ways in which PostgreSQL's folder is filled. Each leaves it durable, or unfinished.

use std::{fs, time::Duration};

use tokio::time::sleep;
use windvane::{Error, Result, jiff::Timestamp};

use super::{
    archive, backups,
    config::{self, Config},
    disk::{self, data},
    postmaster::Postmaster,
    programs::{self, Source, output},
    protocol::{DATA_FOLDER, Origin},
    session::Session,
};

/// `config` is for a recovery.
pub async fn found(origin: &Origin, config: Config<'_>) -> Result<()> {
    let (ledger, superuser) = (&config.standing.ledger, config::superuser(config.standing));
    disk::clear()?;
    disk::make_private()?;
    match origin {
        Origin::Nothing(arguments) => {
            let mut initdb = programs::command("initdb");
            output(initdb.args(["--encoding=UTF8", "--auth=reject"]).args(arguments).args([
                "--no-sync",
                "--username",
                superuser,
            ]))
            .await?;
            config::adopt_fresh()?;
        }
        Origin::Server(address, login) => {
            copy(&Source { address, login, is_ours: false }).await?;
            check_major(ledger.major)?;
            config::adopt()?;
            match ledger.is_standby {
                true => make_replica().await?,
                false => disk::remove(data("standby.signal"))?,
            }
        }
        Origin::Archive { uid, moment } => {
            let folder = backups::unpack(uid.as_deref(), *moment).await?;
            check_major(ledger.major)?;
            config::adopt()?;
            recover(config, &folder, *moment).await?;
        }
    }
    disk::sync().await
}

pub async fn copy(source: &Source<'_>) -> Result<()> {
    disk::make_private()?;
    let mut copy = source.command("pg_basebackup", "--dbname", &[]);
    copy.args(["--pgdata", DATA_FOLDER, "--checkpoint=fast", "--no-sync", "--no-manifest", "--no-password"]);
    output(copy.args(source.address.slot.iter().map(|slot| format!("--slot={slot}")))).await.map(drop)
}

pub async fn rewind(source: &Source<'_>) -> Result<()> {
    let mut rewind = source.command("pg_rewind", "--source-server", &[("dbname", "postgres")]);
    output(rewind.args(["--target-pgdata", DATA_FOLDER, "--no-sync"])).await.map(drop)
}

pub async fn make_replica() -> Result<()> {
    if !disk::is_replica() {
        fs::write(data("standby.signal"), "")?;
    }
    disk::sync().await
}

/// Replays the archive up to a moment, or to its end, with no client let in.
async fn recover(config: Config<'_>, folder: &str, moment: Option<Timestamp>) -> Result<()> {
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
    fs::write(data("recovery.signal"), "")?;
    let (last, mut postmaster) = (backups::last_segment(folder).await?, Postmaster::start()?);
    let reached = loop {
        if let Ok(session) = Session::open(superuser, "postgres").await {
            break session.run("select pg_walfile_name(pg_last_wal_replay_lsn() - 1)").await;
        }
        match postmaster.ending().await? {
            Some(cause) if cause.contains("before configured recovery target") => {
                return Err(Error::failed(
                    "the archive has no commit after clone.timestamp, so it may lack some before: wait, or name an earlier moment",
                ));
            }
            Some(cause) => return Err(Error::failed(cause).context("cannot restore")),
            None => sleep(Duration::from_millis(200)).await,
        }
    };
    postmaster.stop(true).await;
    // PostgreSQL takes a missing segment for the end.
    match reached?.zip(last).filter(|(reached, last)| moment.is_none() && archive::has_gap(reached, last)) {
        Some((reached, last)) => Err(Error::failed(format_args!(
            "the archive goes on to {last}, but lacks the WAL after {reached}: name a moment before that in clone.timestamp"
        ))),
        None => Ok(()),
    }
}

fn check_major(wanted: u8) -> Result<()> {
    match fs::read_to_string(data("PG_VERSION"))?.trim() {
        found if found == wanted.to_string() => Ok(()),
        found => Err(Error::failed(format_args!(
            "the source is of PostgreSQL {found}: set postgresql.version to that"
        ))),
    }
}
