//! All the SQL. Values are parameters, and names are quoted [`Identifier`]s.

use std::{fmt, time::Duration};

use deadpool_postgres::{Client, Manager, ManagerConfig, Pool, RecyclingMethod, Runtime, Transaction};
use tokio_postgres::GenericClient;
use windvane::{Error, Result};

use crate::{PostgresWriterSpec, connection::Connection};

/// PostgreSQL silently cuts longer names, so that two could mean one table.
const MAX_IDENTIFIER: usize = 63;
const CONNECTIONS: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

const COLUMNS: [(&str, &str); 4] =
    [("id", "text"), ("name", "text"), ("age", "integer"), ("country", "text")];

/// The name of a table or a schema. It displays quoted, so it is one name whatever it holds.
#[derive(Clone, Debug)]
pub(crate) struct Identifier(String);

impl Identifier {
    pub fn new(name: &str) -> Result<Self> {
        if name.is_empty() || name.len() > MAX_IDENTIFIER || name.contains('\0') {
            return Err(Error::invalid(format_args!(
                "{name:?} is not a name of 1 to {MAX_IDENTIFIER} bytes without NUL"
            )));
        }
        Ok(Self(name.to_owned()))
    }
}

impl fmt::Display for Identifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.replace('"', "\"\""))
    }
}

pub(crate) struct Database {
    pool: Pool,
    schema: Identifier,
}

pub(crate) struct Session<'a> {
    client: Client,
    schema: &'a Identifier,
}

/// What is found under a table's name.
enum Relation {
    Missing,
    /// A view or a foreign table could lead out of the schema.
    NotATable,
    /// With what it lacks for the operator to keep a row in it.
    Table(Vec<String>),
}

impl Database {
    /// Connects on first use, so the operator starts while the database is down.
    pub fn new(connection: Connection, schema: Identifier) -> Result<Self> {
        let config = ManagerConfig { recycling_method: RecyclingMethod::Verified };
        let pool = Pool::builder(Manager::from_config(connection.config, connection.tls, config))
            .max_size(CONNECTIONS)
            .create_timeout(Some(CONNECT_TIMEOUT))
            .recycle_timeout(Some(CONNECT_TIMEOUT))
            .runtime(Runtime::Tokio1)
            .build()?;
        Ok(Self { pool, schema })
    }

    pub async fn session(&self) -> Result<Session<'_>> {
        let client = self.pool.get().await.map_err(|error| {
            match error {
                deadpool_postgres::PoolError::Backend(error) => Error::from(error),
                error => error.into(),
            }
            .context("cannot connect to PostgreSQL")
            .with_reason("DatabaseUnreachable")
        })?;
        Ok(Session { client, schema: &self.schema })
    }
}

impl Session<'_> {
    /// Creates the table if it is missing, and fails if something else has its name.
    pub async fn ensure_table(&mut self, table: &Identifier) -> Result<()> {
        let qualified = format!("{}.{table}", self.schema);
        if let Relation::Missing = inspect(&**self.client, self.schema, table).await? {
            // `IF NOT EXISTS` alone fails when two sessions create the table at once.
            let transaction = begin(&mut self.client, &qualified).await?;
            let columns = COLUMNS.map(|(name, type_)| format!("{name} {type_} NOT NULL")).join(", ");
            transaction
                .execute(
                    &format!("CREATE TABLE IF NOT EXISTS {qualified} ({columns}, PRIMARY KEY (id))"),
                    &[],
                )
                .await?;
            transaction.commit().await?;
        }
        let problem = match inspect(&**self.client, self.schema, table).await? {
            Relation::Table(lacks) if lacks.is_empty() => return Ok(()),
            Relation::Table(lacks) => format!("lacks {}", lacks.join(", ")),
            Relation::Missing | Relation::NotATable => "is not an ordinary table".to_owned(),
        };
        Err(Error::failed(format_args!("{qualified} {problem}")).with_reason("TableUnfit"))
    }

    /// In one transaction, removes a row from `others` and makes it be as wanted in its own table.
    /// Returns whether that took a write.
    pub async fn place(
        &mut self,
        id: &str,
        wanted: Option<(&Identifier, &PostgresWriterSpec)>,
        others: &[Identifier],
    ) -> Result<bool> {
        let schema = self.schema;
        // A killed operator's commit may still be on its way. The lock makes this come after it.
        let transaction = begin(&mut self.client, id).await?;
        for table in others {
            if matches!(inspect(&*transaction, schema, table).await?, Relation::Table(lacks) if !lacks.contains(&column(COLUMNS[0])))
            {
                transaction
                    .execute(&format!("DELETE FROM ONLY {schema}.{table} WHERE id = $1"), &[&id])
                    .await?;
            }
        }
        let mut written = 0;
        if let Some((table, PostgresWriterSpec { name, age, country, .. })) = wanted {
            let upsert = format!(
                "INSERT INTO {schema}.{table} (id, name, age, country) SELECT $1::text, $2::text, $3::integer, $4::text
                 WHERE NOT EXISTS (SELECT FROM ONLY {schema}.{table} WHERE (id, name, age, country) = ($1, $2, $3, $4))
                 ON CONFLICT (id) DO UPDATE SET name = excluded.name, age = excluded.age, country = excluded.country"
            );
            written = transaction.execute(&upsert, &[&id, name, age, country]).await?;
        }
        transaction.commit().await?;
        Ok(written > 0)
    }
}

/// A transaction that has waited for all others on the same subject.
async fn begin<'a>(client: &'a mut Client, subject: &str) -> Result<Transaction<'a>> {
    let transaction = client.transaction().await?;
    transaction
        .batch_execute(
            "SET LOCAL statement_timeout = '20s'; SET LOCAL idle_in_transaction_session_timeout = '20s'",
        )
        .await?;
    transaction.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", &[&subject]).await?;
    Ok(transaction)
}

async fn inspect(client: &impl GenericClient, schema: &Identifier, table: &Identifier) -> Result<Relation> {
    const QUERY: &str = "
        SELECT relkind = 'r',
            ARRAY(SELECT 'the column ' || attname || ' ' || replace(format_type(atttypid, NULL), 'character varying', 'text')
                  FROM pg_catalog.pg_attribute WHERE attrelid = class.oid AND NOT attisdropped),
            ARRAY(SELECT 'the privilege ' || privilege FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
                  WHERE relkind = 'r' AND NOT has_table_privilege(class.oid, privilege)),
            EXISTS(SELECT FROM pg_catalog.pg_index JOIN pg_catalog.pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
                   WHERE indrelid = class.oid AND indisunique AND indnkeyatts = 1 AND indpred IS NULL AND attname = 'id')
        FROM pg_catalog.pg_class class JOIN pg_catalog.pg_namespace namespace ON namespace.oid = relnamespace
        WHERE nspname = $1 AND relname = $2";
    let Some(row) = client.query_opt(QUERY, &[&schema.0, &table.0]).await? else {
        return Ok(Relation::Missing);
    };
    if !row.try_get::<_, bool>(0)? {
        return Ok(Relation::NotATable);
    }
    let (columns, privileges, has_key): (Vec<String>, Vec<String>, bool) =
        (row.try_get(1)?, row.try_get(2)?, row.try_get(3)?);
    let lacks = COLUMNS.into_iter().map(column).filter(|column| !columns.contains(column));
    Ok(Relation::Table(
        lacks.chain(privileges).chain((!has_key).then(|| "a unique key on id".to_owned())).collect(),
    ))
}

fn column((name, type_): (&str, &str)) -> String {
    format!("the column {name} {type_}")
}
