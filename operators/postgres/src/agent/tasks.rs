//! The ways in which PostgreSQL's folder is filled. Each leaves it durable, or unfinished.

use std::{fs, path::Path};

use windvane::{Error, Result};

use super::{
    config::{self, Config},
    disk::{self, COPY_FOLDER, data},
    programs::{self, Source, output},
    protocol::{DATA_FOLDER, Origin, Parameters, Restored},
    restore,
};

/// The parameters that decide how a server reads and writes text, dates and numbers. A server that is moved here keeps
/// them, or the same query would give another result.
const LOCALE_PARAMETERS: [&str; 8] = [
    "datestyle",
    "default_text_search_config",
    "intervalstyle",
    "lc_monetary",
    "lc_numeric",
    "lc_time",
    "timezone",
    "timezone_abbreviations",
];

/// `config` is for a recovery. Returns which backup has been restored, if any.
pub async fn found(origin: &Origin, config: Config<'_>) -> Result<Option<Restored>> {
    let (ledger, superuser) = (&config.standing.ledger, config::superuser(config.standing));
    disk::clear()?;
    disk::make_private()?;
    let mut restored = None;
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
            let source = Source { address, login, is_ours: false };
            copy(&source, DATA_FOLDER).await?;
            check_major(ledger.major)?;
            adopt_with_locale_of(&source, &config.standing.settings.parameters).await?;
            match ledger.is_standby {
                true => make_replica().await?,
                false => disk::remove(data("standby.signal"))?,
            }
        }
        Origin::Archive { uid, moment } => {
            let backup = restore::unpack(uid.as_deref(), *moment).await?;
            check_major(ledger.major)?;
            config::adopt("")?;
            let last_commit = restore::recover(config, &backup.archive_uid, *moment).await?;
            restored = Some(Restored { last_commit, ..backup });
        }
    }
    disk::sync().await?;
    Ok(restored)
}

/// `overridden` are the manifest's parameters.
async fn adopt_with_locale_of(source: &Source<'_>, overridden: &Parameters) -> Result<()> {
    if config::is_adopted() {
        return config::adopt("");
    }
    let mut defaults = String::new();
    for name in LOCALE_PARAMETERS.into_iter().filter(|name| !overridden.contains_key(*name)) {
        let value = source.show(name).await?;
        let check = output(programs::command("postgres").args([
            "-C",
            "port",
            "--config-file=/dev/null",
            "-c",
            &format!("{name}={value}"),
        ]))
        .await;
        check.map_err(|error| {
            error.context(format_args!(
                "the source has {name} = '{value}', so set another value in postgresql.parameters"
            ))
        })?;
        defaults += &config::line(name, &value);
    }
    config::adopt(&defaults)
}

/// Makes a complete and durable replica in [`COPY_FOLDER`]. After a failure, what it has copied is still there.
pub async fn copy_beside(source: &Source<'_>) -> Result<()> {
    copy(source, COPY_FOLDER).await?;
    fs::write(Path::new(COPY_FOLDER).join("standby.signal"), "")?;
    disk::sync().await
}

async fn copy(source: &Source<'_>, folder: &str) -> Result<()> {
    let mut copy = source.command("pg_basebackup", "--dbname", &[]);
    copy.args([
        "--pgdata",
        folder,
        "--checkpoint=fast",
        "--no-clean",
        "--no-sync",
        "--no-manifest",
        "--no-password",
    ]);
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

fn check_major(wanted: u8) -> Result<()> {
    match fs::read_to_string(data("PG_VERSION"))?.trim() {
        found if found == wanted.to_string() => Ok(()),
        found => Err(Error::failed(format_args!(
            "the source is of PostgreSQL {found}: set postgresql.version to that"
        ))),
    }
}
