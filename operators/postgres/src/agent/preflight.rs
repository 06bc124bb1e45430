//! Asking PostgreSQL about parameters without starting it.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    process::Stdio,
};

use windvane::{Error, Result};
use windvane_stateful::program;

use super::{
    config::{self, Files},
    disk, programs,
};

/// Returns PostgreSQL's error for the parameters in `files`, if it has one.
///
/// From version 15 on, PostgreSQL computes `shared_memory_size` only after it has loaded the preloaded libraries and
/// checked the parameters against each other. It locks the data directory for that, so it gets a stand-in.
pub async fn check(files: &Files, major: u8) -> Result<Option<String>> {
    let folder = config::run("trial");
    DirBuilder::new().recursive(true).mode(0o700).create(folder.join("global"))?;
    for name in ["PG_VERSION", "global/pg_control"] {
        fs::copy(disk::data(name), folder.join(name))?;
    }
    // If this file is missing, PostgreSQL says so before it says anything else.
    fs::write(folder.join("postgresql.auto.conf"), "")?;
    files.write_for_trial(&folder)?;
    let mut postgres = programs::command("postgres");
    postgres.env("PGDATA", &folder).args(["-C", if major >= 15 { "shared_memory_size" } else { "port" }]);
    let ended =
        program::spawn(postgres.stdout(Stdio::null()).stderr(Stdio::piped()))?.wait_with_output().await?;
    match ended.status.code() {
        Some(0) => Ok(None),
        Some(_) => {
            let log = String::from_utf8_lossy(&ended.stderr);
            let first = log.lines().next().map(programs::without_prefix).unwrap_or_default();
            // The file is the stand-in's, and would only mislead.
            Ok(Some(program::shortened(first.split(" in file \"").next().unwrap_or(first))))
        }
        None => {
            Err(Error::failed(format_args!("the check of the parameters has ended with {}", ended.status)))
        }
    }
}

/// The parameters that take effect without a restart.
pub async fn reloadable_parameters() -> Result<BTreeSet<String>> {
    let table = programs::output(programs::command("postgres").arg("--describe-config")).await?;
    let name_if_reloadable = |row: &str| {
        let (name, rest) = row.split_once('\t')?;
        (!rest.starts_with("postmaster")).then(|| name.to_ascii_lowercase())
    };
    Ok(table.lines().filter_map(name_if_reloadable).collect())
}
