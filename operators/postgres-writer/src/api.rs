//! The PostgresWriter kind.

/// PostgreSQL's text cannot hold a NUL.
const NO_NUL: &str = r"^[^\x00]*$";

/// A PostgresWriter maintains one row in a PostgreSQL table. The row's primary key, `id`, is the `<namespace>/<name>`
/// of the PostgresWriter.
#[windvane::resource(
    group = "demo.windvane.dev",
    version = "v1",
    status = PostgresWriterStatus,
    column("Table", string, ".spec.table"),
    // Whoever may create one can write to the database, which is for an admin to grant.
    open_to(view)
)]
pub struct PostgresWriterSpec {
    /// The name of the table, in the PostgreSQL schema that the operator is configured with. The operator creates the
    /// table if it does not exist. The name is used exactly as written, including case, dots and quotes.
    #[schemars(length(min = 1, max = 63), pattern(NO_NUL))]
    #[rule("size(bytes(self)) <= 63", "must be at most 63 bytes, or PostgreSQL would cut it short")]
    pub table: String,
    /// The value of the row's `name` column.
    #[schemars(pattern(NO_NUL))]
    pub name: String,
    /// The value of the row's `age` column.
    #[schemars(range(min = 0, max = 2_147_483_647))]
    pub age: i32,
    /// The value of the row's `country` column.
    #[schemars(pattern(NO_NUL))]
    pub country: String,
}

/// The location of a PostgresWriter's row.
#[windvane::status]
pub struct PostgresWriterStatus {
    /// The tables that may contain the row. The list has one entry, except while the row is moving to another table.
    pub tables: Vec<String>,
    /// The PostgreSQL schema that contains the tables in `status.tables`.
    pub schema: String,
}
