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

pub struct Session {
    client: Client,
    _connection: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

impl Session {
    pub async fn open(user: &str, database: &str) -> Result<Self> {
        let mut config = Config::new();
        config.host_path(RUN_FOLDER).port(PORT).user(user).dbname(database).application_name("windvane");
        let connect = config.options(OPTIONS.map(|option| format!("-c {option}")).join(" ")).connect(NoTls);
        let (client, connection) = timeout(PATIENCE, connect).await?.map_err(plain)?;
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

fn plain(error: tokio_postgres::Error) -> Error {
    error.as_db_error().map(|refusal| Error::failed(refusal.message())).unwrap_or_else(|| error.into())
}
