//! An operator that keeps one PostgreSQL row for each [`PostgresWriter`].
//!
//! The row is outside the cluster, so no garbage collector knows of it. The status does: a table is
//! recorded there before the row is written to it, and forgotten only once the row has left it. So
//! wherever the operator is cut off, cleanup knows every table to look in.

mod api;
mod connection;
mod database;
mod tls;

pub use api::{PostgresWriter, PostgresWriterSpec, PostgresWriterStatus};
use database::{Database, Identifier};
use windvane::prelude::*;

/// The operator, with its flags.
pub fn operator() -> Operator {
    Operator::new("postgres-writer").control_with(Writers::new)
}

#[derive(clap::Args)]
struct Flags {
    /// A `postgres://` URL. What it leaves out comes from PGHOST, PGUSER and the other PG* variables
    #[arg(long, env = "DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,

    /// The schema that holds the tables. It must exist
    #[arg(long, env = "POSTGRES_WRITER_SCHEMA", default_value = "public", value_name = "NAME")]
    schema: String,

    /// How often to look for rows that were changed in the database
    #[arg(long, env = "POSTGRES_WRITER_CHECK_EVERY", default_value = "30s", value_parser = windvane::parse_duration, value_name = "TIME")]
    check_every: Duration,
}

struct Writers {
    database: Database,
    check_every: Duration,
}

impl Writers {
    fn new(flags: Flags) -> Result<Self> {
        let connection = connection::read(flags.database_url.as_deref(), |name| std::env::var(name).ok())?;
        let schema = Identifier::new(&flags.schema).map_err(|error| error.context("--schema"))?;
        Ok(Self { database: Database::new(connection, schema)?, check_every: flags.check_every })
    }
}

#[windvane::reconciler]
impl Reconciler for Writers {
    type Resource = PostgresWriter;

    async fn reconcile(&self, writer: &PostgresWriter, cx: &Context<Self>) -> Result<Next> {
        let (id, name) = (cx.parent().to_string(), &writer.spec.table);
        let table = Identifier::new(name)?;
        let mut session = self.database.session().await?;
        session.ensure_table(&table).await?;

        let recorded = cx.status(|status| status.tables.clone());
        let others: Vec<&String> = recorded.iter().filter(|other| *other != name).collect();
        if !recorded.contains(name) || !others.is_empty() {
            cx.status(|status| status.tables = others.iter().copied().chain([name]).cloned().collect());
            cx.checkpoint().await?;
        }
        let wrote = session.place(&id, Some((&table, &writer.spec)), &identifiers(others)).await?;
        cx.status(|status| status.tables = vec![name.clone()]);

        if wrote && writer.is_ready() {
            cx.warning("RowRestored", format_args!("the row in {table} had been changed or deleted"));
        }
        Ok(Next::After(self.check_every))
    }

    async fn cleanup(&self, _: &PostgresWriter, cx: &Context<Self>) -> Result<Next> {
        let tables = cx.status(|status| identifiers(&status.tables));
        // An object that never reached the database can go while the database is down.
        if !tables.is_empty() {
            self.database.session().await?.place(&cx.parent().to_string(), None, &tables).await?;
        }
        Ok(Next::Done)
    }
}

/// A name that no table can have holds no row.
fn identifiers<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<Identifier> {
    names.into_iter().filter_map(|name| Identifier::new(name).ok()).collect()
}
