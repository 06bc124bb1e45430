//! An operator that keeps one PostgreSQL row for each [`PostgresWriter`].
//!
//! The row is outside the cluster, so no garbage collector knows of it. A table is recorded in an annotation
//! before the row is written to it, and forgotten only once the row has left it. So `cleanup` knows every table
//! to look in, wherever the operator was interrupted, and also after a restore, which drops the status.

mod api;
mod connection;
mod database;
mod tls;

use std::collections::BTreeSet;

pub use api::{PostgresWriter, PostgresWriterSpec, PostgresWriterStatus};
use database::{Database, Identifier};
use windvane::{prelude::*, serde_json};

/// On a PostgresWriter: the schema and the tables that may hold its row, as JSON in the shape of the status.
const ROW_LOCATION_ANNOTATION: &str = "demo.windvane.dev/row-location";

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
    #[arg(long, env = "WINDVANE_SCHEMA", default_value = "public", value_name = "NAME")]
    schema: String,

    /// How often to look for rows that were changed in the database
    #[arg(long, env = "WINDVANE_CHECK_EVERY", default_value = "30s", value_parser = windvane::parse_duration, value_name = "TIME")]
    check_every: Duration,
}

struct Writers {
    database: Database,
    schema: String,
    check_every: Duration,
}

impl Writers {
    fn new(flags: Flags) -> Result<Self> {
        let connection = connection::read(flags.database_url.as_deref(), |name| std::env::var(name).ok())?;
        let schema = Identifier::new(&flags.schema).map_err(|error| error.context("--schema"))?;
        Ok(Self {
            database: Database::new(connection, schema)?,
            schema: flags.schema,
            check_every: flags.check_every,
        })
    }

    /// The tables that may hold an object's row.
    ///
    /// The status counts too. Release 0.1.0 wrote only the status, and `kubectl replace` drops annotations.
    fn recorded(&self, writer: &PostgresWriter, cx: &Context<Self>) -> Result<BTreeSet<String>> {
        let annotated =
            writer.annotations().get(ROW_LOCATION_ANNOTATION).map(|json| serde_json::from_str(json));
        let annotated = annotated.transpose().map_err(|error| {
            Error::invalid(format_args!(
                "the annotation {ROW_LOCATION_ANNOTATION} is damaged, so remove it: {error}"
            ))
        })?;
        let mut recorded = BTreeSet::new();
        for PostgresWriterStatus { tables, schema } in
            annotated.into_iter().chain([cx.status(|status| status.clone())])
        {
            if !tables.is_empty() && schema != self.schema {
                let message = format!(
                    "the row is in the schema {schema:?}, but the operator now runs with --schema {:?}",
                    self.schema
                );
                return Err(Error::invalid(message).with_reason("SchemaChanged"));
            }
            recorded.extend(tables);
        }
        Ok(recorded)
    }

    /// Records the tables that may hold the row, and reports them in the status.
    async fn record(&self, tables: Vec<String>, cx: &Context<Self>) -> Result<()> {
        let location = PostgresWriterStatus { tables, schema: self.schema.clone() };
        cx.remember(ROW_LOCATION_ANNOTATION, &serde_json::to_string(&location)?).await?;
        cx.status(|status| *status = location);
        Ok(())
    }
}

#[windvane::reconciler]
impl Reconciler for Writers {
    type Resource = PostgresWriter;

    async fn reconcile(&self, writer: &PostgresWriter, cx: &Context<Self>) -> Result<Next> {
        let (id, name) = (cx.parent().to_string(), &writer.spec.table);
        let table = Identifier::new(name)?;
        let mut others = self.recorded(writer, cx)?;
        others.remove(name);
        let mut session = self.database.session().await?;
        session.ensure_table(&table).await?;

        self.record(others.iter().chain([name]).cloned().collect(), cx).await?;
        let wrote = session.place(&id, Some((&table, &writer.spec)), &identifiers(&others)).await?;
        self.record(vec![name.clone()], cx).await?;

        if wrote && writer.is_ready() {
            cx.warning("RowRestored", format_args!("the row in {table} had been changed or deleted"));
        }
        Ok(Next::After(self.check_every))
    }

    async fn cleanup(&self, writer: &PostgresWriter, cx: &Context<Self>) -> Result<Next> {
        if cx.deletion_policy() == Some(PropagationPolicy::Orphan) {
            return Ok(Next::Done);
        }
        let recorded = identifiers(&self.recorded(writer, cx)?);
        let remove_from = async |tables: &[Identifier]| {
            self.database.session().await?.place(&cx.parent().to_string(), None, tables).await
        };
        if recorded.is_empty() {
            // The object has never reached the database, so its deletion does not wait for the database.
            // An earlier object of this name may have left a row, so look where that would be.
            let _ = remove_from(&identifiers([&writer.spec.table])).await;
        } else {
            remove_from(&recorded).await?;
        }
        Ok(Next::Done)
    }
}

/// A name that no table can have holds no row.
fn identifiers<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<Identifier> {
    names.into_iter().filter_map(|name| Identifier::new(name).ok()).collect()
}
