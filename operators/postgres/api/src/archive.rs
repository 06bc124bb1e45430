use windvane_stateful::store::Location;

/// Where the `postgresql` of the same name keeps its WAL and its base backups. It may outlive that, for
/// clones to restore from. Deleting it deletes no file.
#[windvane::resource(
    group = "postgres.windvane.dev",
    version = "v1alpha1",
    column("Bucket", string, ".spec.to.s3.bucket"),
    column("Schedule", string, ".spec.schedule"),
    column("Keep", integer, ".spec.keep"),
    open_to(view, edit)
)]
pub struct PostgresArchiveSpec {
    /// A bucket, and a folder in it.
    #[rule("has(self.s3)", "every instance must reach the archive, so it must be in S3")]
    pub to: Location,
    /// When to take a base backup: cron's five fields in UTC, or a name such as `@daily`. The first is taken at once.
    #[default("0 3 * * *")]
    #[schemars(length(max = 128))]
    pub schedule: String,
    /// How many base backups to keep, with the WAL from the oldest of them on.
    #[default(7)]
    #[schemars(range(min = 1, max = 1000))]
    pub keep: u16,
}
