//! Finding, and on a primary rebuilding, the indexes that were sorted by another version of libc or ICU.
//!
//! Such an index misses rows and lets duplicates in. PostgreSQL records each collation's version, and only warns when
//! it differs. It records none for a database's default collation before version 15, nor for `C.UTF-8`. The versions
//! of the other libc collations then stand in.

use std::time::Duration;

use tokio::{sync::watch, time::sleep};
use windvane::{Error, Result, serde_json};

use super::{protocol::Closed, session::Session};

const RETRY: Duration = Duration::from_secs(5);
/// A replica gets indexes from a primary or a source that may have other libraries.
const REPLICA_PERIOD: Duration = Duration::from_secs(60);
const MAX_NAMED: usize = 3;

const IS_STALE: &str =
    "collprovider <> 'd' and collversion is distinct from pg_collation_actual_version(oid)";

/// `None` until the first check has ended, and then why clients must be kept out, if they must.
pub type Verdict = Option<Option<Closed>>;

pub async fn watch_as_replica(superuser: String, major: u8, tell: watch::Sender<Verdict>) {
    loop {
        let survey = survey(&superuser, major).await;
        let mismatch = survey.describe();
        let pause = if mismatch.is_none() && survey.is_complete { REPLICA_PERIOD } else { RETRY };
        if survey.is_complete || mismatch.is_some() || tell.borrow().is_none() {
            tell.send_replace(Some(mismatch.map(Closed::Collations)));
        }
        sleep(pause).await;
    }
}

pub async fn repair_as_primary(superuser: String, major: u8, tell: watch::Sender<Verdict>) {
    let mut failure = String::new();
    loop {
        let survey = survey(&superuser, major).await;
        let mismatch = survey.describe();
        tell.send_replace(Some(
            mismatch.as_ref().map(|indexes| Closed::Reindexing(format!("{indexes}{failure}"))),
        ));
        match repair(&superuser, major, &survey).await {
            Ok(()) if mismatch.is_some() => continue,
            Ok(()) if survey.is_complete => return,
            Ok(()) => {}
            Err(error) => {
                eprintln!("agent: {error}");
                failure = format!("; the last attempt has failed: {error}");
            }
        }
        sleep(RETRY).await;
    }
}

struct Survey {
    /// Each database that could be checked, with its indexes that depend on a collation of another version.
    databases: Vec<(String, Vec<String>)>,
    is_complete: bool,
}

impl Survey {
    fn describe(&self) -> Option<String> {
        let qualified = self.databases.iter().flat_map(|(database, indexes)| {
            indexes.iter().map(move |index| format!("{index} in the database {database}"))
        });
        let mut names = Vec::from_iter(qualified);
        if names.len() > MAX_NAMED {
            let others = names.split_off(MAX_NAMED).len();
            names.push(format!("{others} more"));
        }
        (!names.is_empty()).then(|| names.join(", "))
    }
}

/// A database that cannot be checked, for example because its locale is missing, does not keep clients from the others.
async fn survey(superuser: &str, major: u8) -> Survey {
    // `postgres` comes last because `repair` takes its versions as the sign that there is work left.
    const DATABASES: &str = "select datname::text from pg_database
                             where datallowconn and datconnlimit <> -2 order by datname = 'postgres', datname";
    let names = loop {
        match strings(superuser, "postgres", DATABASES).await {
            Ok(names) => break names,
            Err(_) => sleep(Duration::from_millis(200)).await,
        }
    };
    let mut survey = Survey { databases: Vec::new(), is_complete: true };
    for name in names {
        match strings(superuser, &name, &misordered_indexes(major)).await {
            Ok(indexes) => survey.databases.push((name, indexes)),
            Err(error) => {
                eprintln!("agent: cannot check the collations of the database {name}: {error}");
                survey.is_complete = false;
            }
        }
    }
    survey
}

/// A query for the indexes of the current database that depend on a collation of another version. The default collation
/// is not in `pg_depend`, so every index with an expression or a predicate counts as using it.
fn misordered_indexes(major: u8) -> String {
    let (is_recorded_as_stale, is_unrecorded) = match major {
        15.. => (
            "datcollversion is distinct from pg_database_collation_actual_version(oid)",
            "datcollversion is null and datlocprovider = 'c'",
        ),
        _ => ("false", "true"),
    };
    format!(
        "with uses as materialized (
             select indexrelid, unnest(indcollation::oid[]) as used from pg_index
             union select indexrelid, 100 from pg_index where indexprs is not null or indpred is not null
             union select objid, refobjid from pg_depend
                   where classid = 'pg_class'::regclass and refclassid = 'pg_collation'::regclass),
         used as materialized (select * from pg_collation where oid in (select used from uses)),
         libc as materialized (select * from pg_collation where collprovider = 'c'),
         stale as (
             select oid from used where {IS_STALE}
             union select 100 from pg_database where datname = current_database() and ({is_recorded_as_stale}
                 or {is_unrecorded} and datcollate not in ('C', 'POSIX') and exists(select from libc where {IS_STALE})))
         select distinct indexrelid::regclass::text from uses join pg_class on pg_class.oid = indexrelid
         where used in (select oid from stale) and relkind = 'i' and relpersistence <> 't' order by 1"
    )
}

/// Rebuilds each database's indexes, and only then records the current versions in it.
async fn repair(superuser: &str, major: u8, survey: &Survey) -> Result<()> {
    let postgres = Session::open(superuser, "postgres").await?;
    let refresh =
        format!("update pg_collation set collversion = pg_collation_actual_version(oid) where {IS_STALE}");
    // A new database inherits its template's versions, and its indexes would look stale.
    if postgres.run(&format!("select from pg_collation where {IS_STALE} limit 1")).await?.is_some() {
        postgres.run("alter database template0 allow_connections true").await?;
        let refreshed = async { Session::open(superuser, "template0").await?.run(&refresh).await }.await;
        postgres.run("alter database template0 allow_connections false").await?;
        refreshed?;
    }
    for (database, indexes) in survey.databases.iter().filter(|(database, _)| database != "template0") {
        let session = Session::open(superuser, database).await?;
        for index in indexes {
            eprintln!("agent: rebuilding {index} in the database {database}, whose collation has changed");
            let rebuilt = session.run(&format!("reindex index {index}")).await;
            rebuilt.map_err(|error| error.context(format_args!("cannot rebuild {index} in {database}")))?;
        }
        session.run(&refresh).await?;
        if major >= 15 {
            // `ALTER DATABASE … REFRESH COLLATION VERSION` refuses a change from or to no version, as with musl.
            const REFRESH: &str = "
                update pg_database set datcollversion = pg_database_collation_actual_version(oid)
                where datname = current_database()
                  and datcollversion is distinct from pg_database_collation_actual_version(oid)";
            session.run(REFRESH).await?;
        }
    }
    Ok(())
}

/// The rows of a query that has one column. On a large catalog it may take longer than [`Session::rows`] allows.
async fn strings(superuser: &str, database: &str, query: &str) -> Result<Vec<String>> {
    let session = Session::open(superuser, database).await?;
    let json = session.run(&format!("select to_json(array({query}))")).await?;
    Ok(serde_json::from_str(&json.ok_or_else(|| Error::failed("the query has returned no row"))?)?)
}
