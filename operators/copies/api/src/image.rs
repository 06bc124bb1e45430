use windvane::k8s_openapi::api::core::v1::ResourceRequirements;
use windvane_stateful::{pods::PodSettings, store::Location};

use crate::{Home, NAME, Phase, RecordStatus, Reference, SIZE};

/// A DataImage is a read-only snapshot of a database, from which DataContainers are created. Only `tags`, `sharedWith`,
/// `resources` and `pods` can be changed after creation.
#[windvane::resource(
    group = "copies.windvane.dev",
    version = "v1alpha1",
    status = DataImageStatus,
    column("Engine", string, ".status.contents.engine"),
    column("Version", string, ".status.contents.version"),
    column("Size", string, ".status.size"),
    column("Tags", string, ".spec.tags"),
    open_to(view, edit)
)]
#[derive(Default)]
#[rule("has(self.engine) || self.?source.?revision.hasValue()", "give an engine")]
#[rule(
    "!self.?source.?revision.hasValue() || !(has(self.version) || has(self.engineImage) || has(self.database) || has(self.pool))",
    "an image of a revision has that revision's version, database and pool"
)]
#[rule(
    "!self.?source.?live.hasValue() || has(self.engine) && self.engine == 'postgresql'",
    "only PostgreSQL can be copied live"
)]
#[rule(
    "[has(self.engine), has(self.version), has(self.engineImage), has(self.database), has(self.source), \
      has(self.mask), has(self.pool), has(self.buildSpace)] \
     == [has(oldSelf.engine), has(oldSelf.version), has(oldSelf.engineImage), has(oldSelf.database), \
      has(oldSelf.source), has(oldSelf.mask), has(oldSelf.pool), has(oldSelf.buildSpace)]",
    "an image cannot change: make another, and give it the same tag"
)]
pub struct DataImageSpec {
    /// The database engine. Required unless `source.revision` is set.
    #[rule("self == oldSelf", "an image cannot change")]
    pub engine: Option<Engine>,
    /// The version of the engine's official container image. Default: 18 for PostgreSQL, 9.6 for MySQL, 8.0 for MongoDB
    /// and 9.1 for Valkey.
    #[schemars(length(max = 16), regex(pattern = r"^[0-9]+(\.[0-9]+){0,2}$"))]
    #[rule("self == oldSelf", "an image cannot change")]
    pub version: Option<String>,
    /// A container image to use instead of the engine's official image, such as an image with extensions.
    #[schemars(length(min = 1, max = 512))]
    #[rule("self == oldSelf", "an image cannot change")]
    pub engine_image: Option<String>,
    /// The name of the database that scripts run in and that connection URLs refer to. Default: `app`.
    #[schemars(length(max = 63), regex(pattern = "^[A-Za-z_][A-Za-z0-9_-]*$"))]
    #[rule("self == oldSelf", "an image cannot change")]
    pub database: Option<String>,
    /// The source of the DataImage's data. Default: an empty database.
    #[rule("self == oldSelf", "an image cannot change")]
    pub source: Option<Source>,
    /// Scripts that mask sensitive data, which run after the source is loaded. The data is then rewritten to new files,
    /// so that no file contains an unmasked value.
    #[rule("self == oldSelf", "an image cannot change")]
    pub mask: Option<Scripts>,
    /// Additional names by which DataContainers can refer to the DataImage. A tag resolves to the newest Ready
    /// DataImage in the namespace that has the tag.
    #[schemars(length(max = 32), inner(length(max = 253), regex(pattern = NAME)))]
    pub tags: Option<Vec<String>>,
    /// The other namespaces that may create DataContainers from this DataImage.
    #[schemars(length(max = 1000), inner(length(max = 63), regex(pattern = NAME)))]
    pub shared_with: Option<Vec<String>>,
    /// The name of the DataPool that stores the DataImage. Default: `default`.
    #[schemars(length(max = 40), regex(pattern = NAME))]
    #[rule("self == oldSelf", "an image cannot change")]
    pub pool: Option<String>,
    /// The maximum disk space that building the DataImage may use. The space must fit the database plus the largest
    /// source file, uncompressed. Default: 100Gi.
    #[schemars(length(max = 16), regex(pattern = SIZE))]
    #[rule("self == oldSelf", "an image cannot change")]
    pub build_space: Option<String>,
    /// The compute resources of the pod that builds the DataImage.
    pub resources: Option<ResourceRequirements>,
    /// Labels, annotations, tolerations and other settings for the pod that builds the DataImage.
    pub pods: Option<PodSettings>,
}

/// A database engine.
#[windvane::schema]
#[derive(Copy)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    /// PostgreSQL. Scripts run in `psql`, and dumps come from `pg_dump` or `pg_dumpall`.
    Postgresql,
    /// MySQL. Scripts and dumps run in `mysql`.
    Mysql,
    /// MongoDB. Scripts run in `mongosh`, and dumps come from `mongodump --archive`.
    Mongodb,
    /// Valkey. Scripts are `valkey-cli` commands, and dumps are RDB files.
    Valkey,
}

/// The source of a DataImage's data. Set exactly one field.
#[windvane::schema]
#[derive(Default)]
#[rule(
    "[has(self.script), has(self.configMap), has(self.dump), has(self.live), has(self.revision), has(self.upload)].exists_one(it, it)",
    "give one of script, configMap, dump, live, revision and upload"
)]
pub struct Source {
    /// An inline script that creates the data, in the database engine's own language.
    #[schemars(length(max = 65536))]
    pub script: Option<String>,
    /// The name of a ConfigMap of scripts that create the data. The scripts run in the order of their keys.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub config_map: Option<String>,
    /// Dump files or scripts to load from a PVC or an S3 bucket. Each file can be plain or compressed with gzip.
    pub dump: Option<Dump>,
    /// A running PostgreSQL server to copy a database from.
    pub live: Option<Live>,
    /// The name of a DataRevision in the same namespace to create the DataImage from.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub revision: Option<String>,
    /// Whether the data comes from files that `windvane db image create` uploads. If set, the value must be true.
    #[rule("self", "leave upload out, or make it true")]
    pub upload: Option<bool>,
}

/// Scripts in the database engine's own language.
#[windvane::schema]
#[rule("has(self.script) != has(self.configMap)", "give either script or configMap")]
pub struct Scripts {
    /// An inline script, in the database engine's own language. Set exactly one of `script` and `configMap`.
    #[schemars(length(max = 65536))]
    pub script: Option<String>,
    /// The name of a ConfigMap of scripts, which run in the order of their keys. Set exactly one of `script` and
    /// `configMap`.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub config_map: Option<String>,
}

/// Dump files or scripts to load. Each file can be plain or compressed with gzip.
#[windvane::schema]
pub struct Dump {
    /// The location of the files to load.
    pub from: Location,
    /// The path of a file or directory in the location that `from` specifies. The files in a directory are loaded in
    /// the order of their names.
    #[schemars(length(max = 1024))]
    pub path: String,
}

/// A database on a running PostgreSQL server, which is dumped into the DataImage.
#[windvane::schema]
pub struct Live {
    /// The name of a Secret with the server's connection details, in the servicebinding.io format. The keys `host`,
    /// `username` and `password` are required, and `port`, `database`, `ca.crt` and `sslmode` are optional.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub binding_secret: String,
    /// The name of the database to copy from the server. Default: the database that the Secret names.
    #[schemars(length(min = 1, max = 63))]
    pub database: Option<String>,
}

/// The observed state of a DataImage.
#[windvane::status]
pub struct DataImageStatus {
    /// The progress of the DataImage's build.
    pub phase: Phase,
    /// The reason why the DataImage failed.
    pub failure: Option<String>,
    /// The engine, version and size of the database in the DataImage. Set once the DataImage is built.
    pub contents: Option<Contents>,
    /// The size of the DataImage's files.
    pub size: Option<String>,
    /// The DataPool that stores the DataImage.
    pub pool: Option<Home>,
    /// The DataRevision that the DataImage was created from.
    pub revision: Option<Reference>,
    /// The name of the pod that builds the DataImage.
    pub pod: Option<String>,
    /// The record that the DataPool keeps of this DataImage, by which a restored DataImage finds its data.
    pub record: Option<RecordStatus>,
}

/// The information needed to run a database on a DataImage's files.
#[windvane::schema]
pub struct Contents {
    /// The database engine that wrote the DataImage's files.
    pub engine: Engine,
    /// The version of the database engine that wrote the DataImage's files.
    pub version: String,
    /// The container image of the database engine that wrote the DataImage's files.
    pub engine_image: String,
    /// The name of the database that connection URLs refer to.
    pub database: String,
    /// The size of the DataImage's files, in bytes.
    pub bytes: u64,
}

/// Whether a file in a folder of scripts is one. Hidden files and notes are not.
pub fn is_script(name: &str) -> bool {
    !name.starts_with('.') && !name.to_lowercase().ends_with(".md")
}
