use windvane_stateful::store::Location;

/// A PostgresArchive specifies where the `postgresql` cluster with the same name stores its WAL and base backups. The
/// PostgresArchive can outlive the cluster, so that clones can restore from it. Deleting the PostgresArchive deletes no
/// files.
#[windvane::resource(
    group = "postgres.windvane.dev",
    version = "v1alpha1",
    column("Bucket", string, ".spec.to.s3.bucket"),
    column("Schedule", string, ".spec.schedule"),
    column("Keep", integer, ".spec.keep"),
    open_to(view, edit)
)]
pub struct PostgresArchiveSpec {
    /// The S3 bucket, and the directory in the bucket, where WAL and base backups are stored.
    #[rule("has(self.s3)", "every instance must reach the archive, so it must be in S3")]
    pub to: Location,
    /// The schedule of base backups, as a five-field cron expression in UTC or a name such as `@daily`. The first base
    /// backup is taken immediately.
    #[default("0 3 * * *")]
    #[schemars(length(max = 128))]
    pub schedule: String,
    /// The number of base backups to keep. WAL is kept from the oldest of those backups onwards.
    #[default(7)]
    #[schemars(range(min = 1, max = 1000))]
    pub keep: u16,
}
