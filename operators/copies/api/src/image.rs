use windvane::k8s_openapi::api::core::v1::ResourceRequirements;
use windvane_stateful::{pods::PodSettings, store::Location};

use crate::{Home, NAME, Phase, RecordStatus, Reference, SIZE};

/// A database's contents, sealed, from which copies are made. Only `tags` and `sharedWith` can change, and
/// what its build runs with.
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
    /// The database system.
    #[rule("self == oldSelf", "an image cannot change")]
    pub engine: Option<Engine>,
    /// The version of its official image. Default: 18, 9.6, 8.0 and 9.1, in the order of the engines.
    #[schemars(length(max = 16), regex(pattern = r"^[0-9]+(\.[0-9]+){0,2}$"))]
    #[rule("self == oldSelf", "an image cannot change")]
    pub version: Option<String>,
    /// A container image to run instead, such as one with extensions.
    #[schemars(length(min = 1, max = 512))]
    #[rule("self == oldSelf", "an image cannot change")]
    pub engine_image: Option<String>,
    /// The database that scripts run in, and that URLs name. Default: `app`.
    #[schemars(length(max = 63), regex(pattern = "^[A-Za-z_][A-Za-z0-9_-]*$"))]
    #[rule("self == oldSelf", "an image cannot change")]
    pub database: Option<String>,
    /// Where the contents come from. Default: it is empty.
    #[rule("self == oldSelf", "an image cannot change")]
    pub source: Option<Source>,
    /// Scripts that run last. The contents are then written anew, so that no file has an old value.
    #[rule("self == oldSelf", "an image cannot change")]
    pub mask: Option<Scripts>,
    /// More names. A tag means the newest Ready image of this namespace that has it.
    #[schemars(length(max = 32), inner(length(max = 253), regex(pattern = NAME)))]
    pub tags: Option<Vec<String>>,
    /// The other namespaces that may make copies of it.
    #[schemars(length(max = 1000), inner(length(max = 63), regex(pattern = NAME)))]
    pub shared_with: Option<Vec<String>>,
    /// Its DataPool. Default: `default`.
    #[schemars(length(max = 40), regex(pattern = NAME))]
    #[rule("self == oldSelf", "an image cannot change")]
    pub pool: Option<String>,
    /// The most that its build may hold: the largest file, unpacked, beside the database. Default: 100Gi.
    #[schemars(length(max = 16), regex(pattern = SIZE))]
    #[rule("self == oldSelf", "an image cannot change")]
    pub build_space: Option<String>,
    /// The CPU and memory of its build.
    pub resources: Option<ResourceRequirements>,
    /// How the pod of its build is marked, and what it tolerates.
    pub pods: Option<PodSettings>,
}

/// A database system.
#[windvane::schema]
#[derive(Copy)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    /// Scripts are for `psql`, and dumps are of `pg_dump` or `pg_dumpall`.
    Postgresql,
    /// Scripts and dumps are for `mysql`.
    Mysql,
    /// Scripts are for `mongosh`, and dumps are of `mongodump --archive`.
    Mongodb,
    /// Scripts are for `valkey-cli`, and dumps are RDB files.
    Valkey,
}

/// One way to fill an image.
#[windvane::schema]
#[derive(Default)]
#[rule(
    "[has(self.script), has(self.configMap), has(self.dump), has(self.live), has(self.revision), has(self.upload)].exists_one(it, it)",
    "give one of script, configMap, dump, live, revision and upload"
)]
pub struct Source {
    /// A script.
    #[schemars(length(max = 65536))]
    pub script: Option<String>,
    /// A ConfigMap of scripts, which run in the order of their keys.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub config_map: Option<String>,
    /// Files in a volume or in S3.
    pub dump: Option<Dump>,
    /// A running PostgreSQL.
    pub live: Option<Live>,
    /// A DataRevision in this namespace.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub revision: Option<String>,
    /// Files that `windvane db image create` sends.
    #[rule("self", "leave upload out, or make it true")]
    pub upload: Option<bool>,
}

/// Scripts in the engine's own language.
#[windvane::schema]
#[rule("has(self.script) != has(self.configMap)", "give either script or configMap")]
pub struct Scripts {
    /// One.
    #[schemars(length(max = 65536))]
    pub script: Option<String>,
    /// A ConfigMap of them, which run in the order of their keys.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub config_map: Option<String>,
}

/// Dumps or scripts, each plain or packed with gzip.
#[windvane::schema]
pub struct Dump {
    /// Where they are.
    pub from: Location,
    /// A file, or a folder whose files are loaded in the order of their names.
    #[schemars(length(max = 1024))]
    pub path: String,
}

/// A database to dump.
#[windvane::schema]
pub struct Live {
    /// A Secret in the form of servicebinding.io: `host`, `username` and `password`, and perhaps `port`,
    /// `database`, `ca.crt` and `sslmode`.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub binding_secret: String,
    /// Which of the server's databases. Default: that of the Secret.
    #[schemars(length(min = 1, max = 63))]
    pub database: Option<String>,
}

/// How far an image is.
#[windvane::status]
pub struct DataImageStatus {
    /// How far it is.
    pub phase: Phase,
    /// Why it failed.
    pub failure: Option<String>,
    /// What it holds, once it is built.
    pub contents: Option<Contents>,
    /// The size of its files.
    pub size: Option<String>,
    /// Where it is.
    pub pool: Option<Home>,
    /// The revision that it is made from.
    pub revision: Option<Reference>,
    /// The pod that builds it.
    pub pod: Option<String>,
    /// The pool's record of it.
    pub record: Option<RecordStatus>,
}

/// What is needed to open an image's files.
#[windvane::schema]
pub struct Contents {
    /// The database system.
    pub engine: Engine,
    /// The version that wrote them.
    pub version: String,
    /// The container image that did.
    pub engine_image: String,
    /// The database that URLs name.
    pub database: String,
    /// Their size.
    pub bytes: u64,
}

/// Whether a file in a folder of scripts is one. Hidden files and notes are not.
pub fn is_script(name: &str) -> bool {
    !name.starts_with('.') && !name.to_lowercase().ends_with(".md")
}
