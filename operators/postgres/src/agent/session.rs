//! The agent's own connections.

use std::time::Duration;

use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::timeout;
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage};
use tokio_util::task::AbortOnDropHandle;
use windvane::{Error, Result, serde_json};

use super::protocol::{PORT, RUN_FOLDER};

const PATIENCE: Duration = Duration::from_secs(3);

/// Whatever a user has set for the server, a database or the role, these come first. Its commits wait for
/// no replica, since it may be what brings one in.
const OPTIONS: [&str; 13] = [
    r"default_transaction_isolation=read\ committed",
    "default_transaction_read_only=off",
    "idle_session_timeout=0",
    "lock_timeout=10s",
    "log_min_duration_statement=-1",
    "log_min_error_statement=panic",
    "log_statement=none",
    "local_preload_libraries=",
    "role=none",
    "search_path=pg_catalog,pg_temp",
    "session_preload_libraries=",
    "statement_timeout=0",
    "synchronous_commit=local",
];

/// The parameters that name libraries which PostgreSQL loads only when a session starts. [`OPTIONS`] turns them off.
pub const PRELOAD_PARAMETERS: [&str; 2] = ["local_preload_libraries", "session_preload_libraries"];
/// The classes of SQLSTATE for a login that is refused, for too many connections, and for a server that is stopping.
const UNRELATED_TO_LIBRARIES: [&str; 3] = ["28", "53", "57"];

pub struct Session {
    client: Client,
    _connection: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

impl Session {
    pub async fn open(user: &str, database: &str) -> Result<Self> {
        let config = config(user, database, OPTIONS);
        let (client, connection) = timeout(PATIENCE, config.connect(NoTls)).await?.map_err(plain)?;
        let session = Self { client, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) };
        // Before version 17 there is none.
        let unlimited = "select set_config('transaction_timeout', '0', false) where current_setting('transaction_timeout', true) <> '0'";
        session.rows::<IgnoredAny>(unlimited).await.map(|_| session)
    }

    /// Returns the first column of the last row, if there is one. It takes as long as it takes.
    pub async fn run(&self, sql: &str) -> Result<Option<String>> {
        let messages = self.client.simple_query(sql).await.map_err(plain)?;
        Ok(messages.iter().rev().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => {
                Some(row.try_get(0).ok().flatten().unwrap_or_default().to_owned())
            }
            _ => None,
        }))
    }

    /// The rows of a quick query.
    pub async fn rows<T: DeserializeOwned>(&self, query: &str) -> Result<Vec<T>> {
        let sql = format!("select coalesce(json_agg(it), '[]') from ({query}) it");
        let json = timeout(PATIENCE, self.run(&sql))
            .await
            .map_err(|_| Error::failed("PostgreSQL does not answer"))??;
        Ok(serde_json::from_str(&json.unwrap_or_default())?)
    }

    pub async fn row<T: DeserializeOwned>(&self, query: &str) -> Result<T> {
        self.rows(query).await?.pop().ok_or_else(|| Error::failed(format_args!("{query} gives no row")))
    }
}

/// Returns PostgreSQL's error if no session can start with the server's value of one of the [`PRELOAD_PARAMETERS`].
pub async fn preload_error(user: &str, parameter: &str) -> Result<Option<String>> {
    let config =
        config(user, "postgres", OPTIONS.into_iter().filter(|option| !option.starts_with(parameter)));
    let Err(error) = timeout(PATIENCE, config.connect(NoTls)).await? else { return Ok(None) };
    match error.as_db_error() {
        Some(refusal)
            if !UNRELATED_TO_LIBRARIES.iter().any(|class| refusal.code().code().starts_with(class)) =>
        {
            Ok(Some(refusal.message().to_owned()))
        }
        _ => Err(plain(error)),
    }
}

fn config(user: &str, database: &str, options: impl IntoIterator<Item = &'static str>) -> Config {
    let options = Vec::from_iter(options.into_iter().map(|option| format!("-c {option}")));
    let mut config = Config::new();
    config.host_path(RUN_FOLDER).port(PORT).user(user).dbname(database);
    config.application_name("windvane").options(options.join(" "));
    config
}

fn plain(error: tokio_postgres::Error) -> Error {
    error.as_db_error().map(|refusal| Error::failed(refusal.message())).unwrap_or_else(|| error.into())
}
