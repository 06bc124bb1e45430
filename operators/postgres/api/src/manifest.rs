//! Zalando's `postgresql`. Under their CRD nothing here is checked at `apply`, so the types are no
//! narrower than theirs, and the operator checks the values again.

use std::collections::BTreeMap;

use windvane::{
    k8s_openapi::{
        api::core::v1::{
            Container, ContainerPort, EnvFromSource, EnvVar, NodeAffinity, ResourceRequirements, Toleration,
            TopologySpreadConstraint,
        },
        apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
    },
    serde_json::Value,
};

use crate::{
    PostgresqlStatus, Unheeded,
    unheeded::{self, accept},
};

/// A replicated PostgreSQL, with its users and databases.
#[windvane::resource(
    group = "acid.zalan.do",
    version = "v1",
    kind = "postgresql",
    root = "Postgresql",
    plural = "postgresqls",
    status = PostgresqlStatus,
    shortname = "pg",
    category = "all",
    column("Team", string, ".spec.teamId"),
    column("Version", string, ".status.version"),
    column("Pods", integer, ".spec.numberOfInstances"),
    column("Volume", string, ".spec.volume.size"),
    column("Primary", string, ".status.primary"),
    column("Status", string, ".status.PostgresClusterStatus"),
    scale(".spec.numberOfInstances", ".status.replicas"),
    open_to(view, edit),
    rule(
        "self.metadata.name.matches('^[a-z]([-a-z0-9]{0,56}[a-z0-9])?$')",
        "the name is also a Service's: start it with a letter, and use at most 58 letters, digits and `-`"
    )
)]
#[schemars(transform = accept(unheeded::SPEC))]
pub struct PostgresqlSpec {
    /// The value of the label `team`.
    pub team_id: String,
    /// How many instances: a primary, and its replicas. With 0 the volumes stay, and nothing runs.
    #[schemars(range(min = 0, max = 9))]
    pub number_of_instances: u32,
    /// The version and its settings.
    pub postgresql: Server,
    /// Each instance's own volume.
    pub volume: Volume,
    /// Roles, each with flags such as `createdb` or `nologin`, and with a Secret. One that is removed stays in the database.
    pub users: Option<BTreeMap<String, Option<Vec<String>>>>,
    /// Databases, each with its owner. One that is removed is not dropped.
    pub databases: Option<BTreeMap<String, String>>,
    /// Databases that come with an owner, a reader and a writer role. Empty, it means one that is named after the cluster.
    pub prepared_databases: Option<BTreeMap<String, Option<PreparedDatabase>>>,
    /// Replication and access.
    pub patroni: Option<Patroni>,
    /// A server certificate of your own. Default: one that the operator issues and renews.
    pub tls: Option<Tls>,
    /// What a new cluster starts with.
    pub clone: Option<CloneFrom>,
    /// Makes a new cluster follow another PostgreSQL. Removing this promotes it.
    pub standby: Option<Standby>,
    /// In place of the official image. It needs PostgreSQL's programs on its PATH. One of Spilo is not acted on.
    pub docker_image: Option<String>,
    /// Of PostgreSQL's container. Default: it requests 100m of CPU and 256Mi of memory.
    pub resources: Option<ResourceRequirements>,
    /// More variables for PostgreSQL's container.
    pub env: Option<Vec<EnvVar>>,
    /// Sources of more.
    pub env_from: Option<Vec<EnvFromSource>>,
    /// More containers. They get the data volume, `POSTGRES_USER`, `POSTGRES_PASSWORD`, `POD_NAME` and `POD_NAMESPACE`.
    pub sidecars: Option<Vec<Sidecar>>,
    /// Containers that run first.
    pub init_containers: Option<Vec<Container>>,
    /// More volumes.
    pub additional_volumes: Option<Vec<AdditionalVolume>>,
    /// Whether `/dev/shm` is a volume in memory, as parallel queries need. Default: true.
    pub enable_shm_volume: Option<bool>,
    /// The nodes that the pods may run on.
    pub node_affinity: Option<NodeAffinity>,
    /// The taints that are tolerated.
    pub tolerations: Option<Vec<Toleration>>,
    /// Replaces the default, which spreads instances over nodes and zones where it can.
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,
    /// The pods' priority class.
    pub pod_priority_class_name: Option<String>,
    /// The pods' scheduler.
    pub scheduler_name: Option<String>,
    /// Annotations for the pods.
    pub pod_annotations: Option<BTreeMap<String, String>>,
    /// The user to run as. Default: 65532, or what the platform assigns.
    #[schemars(range(min = 1, max = 2147483647))]
    pub spilo_run_as_user: Option<u32>,
    /// The group to run as. Default: the user's number.
    pub spilo_run_as_group: Option<u32>,
    /// The group of the volumes. Default: the user's number.
    #[serde(rename = "spiloFSGroup")]
    pub spilo_fs_group: Option<u32>,
    /// Makes the primary's Service a LoadBalancer.
    pub enable_master_load_balancer: Option<bool>,
    /// Makes the replicas' Service a LoadBalancer.
    pub enable_replica_load_balancer: Option<bool>,
    /// Whom a LoadBalancer lets in, as CIDRs. Default: nobody.
    pub allowed_source_ranges: Option<Vec<String>>,
    /// Annotations for both Services.
    pub service_annotations: Option<BTreeMap<String, String>>,
    /// More for the primary's.
    pub master_service_annotations: Option<BTreeMap<String, String>>,
    /// More for the replicas'.
    pub replica_service_annotations: Option<BTreeMap<String, String>>,
    /// The rest.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unheeded: Unheeded,
}

/// PostgreSQL itself.
#[windvane::schema]
pub struct Server {
    /// The major version, from 14 to 18. A cluster keeps the one that it began with.
    #[rule("string(self) in ['14', '15', '16', '17', '18']", "the major versions 14 to 18 are supported")]
    #[schemars(extend("maxLength" = 8))]
    pub version: IntOrString,
    /// As in postgresql.conf. Those on which replication and durability rest are not acted on.
    pub parameters: Option<BTreeMap<String, IntOrString>>,
}

/// A volume for each instance.
#[windvane::schema]
#[schemars(transform = accept(unheeded::VOLUME))]
pub struct Volume {
    /// Such as `10Gi`. A larger one grows the volumes, if their class allows. They never shrink.
    #[schemars(length(max = 16), regex(pattern = r"^[0-9]+(\.[0-9]+)?(e[0-9]+|[KMGTP]i|[kMGTP])?$"))]
    pub size: String,
    /// The StorageClass of new volumes. Default: the cluster's own.
    pub storage_class: Option<String>,
    /// The labels that a new claim's PersistentVolume must have.
    pub selector: Option<LabelSelector>,
    /// The folder of the volume to use.
    pub sub_path: Option<String>,
    /// Whether `$(NAME)` in that stands for a variable.
    pub is_sub_path_expr: Option<bool>,
    /// The rest.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unheeded: Unheeded,
}

/// A database with the roles `<name>_owner`, `<name>_reader` and `<name>_writer`.
#[windvane::schema]
#[derive(Default)]
#[schemars(transform = accept(unheeded::PREPARED))]
pub struct PreparedDatabase {
    /// Gives each role a member that can log in, whose name ends in `_user`.
    pub default_users: Option<bool>,
    /// Extensions, each with its schema.
    pub extensions: Option<BTreeMap<String, String>>,
    /// Default: one named `data`.
    pub schemas: Option<BTreeMap<String, Option<PreparedSchema>>>,
    /// The rest.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unheeded: Unheeded,
}

/// A schema of a prepared database.
#[windvane::schema]
#[derive(Default)]
pub struct PreparedSchema {
    /// Whether it has three roles of its own, such as `<database>_<schema>_owner`. Default: true.
    pub default_roles: Option<bool>,
    /// Gives each of those a member that can log in.
    pub default_users: Option<bool>,
}

/// Replication and access, under the name that they have in Zalando's manifest. No Patroni runs.
#[windvane::schema]
#[derive(Default)]
#[serde(rename_all = "snake_case")]
#[schemars(transform = accept(unheeded::PATRONI))]
pub struct Patroni {
    /// Whether commits wait for a replica. Default: true. Without it, a failover can lose some.
    pub synchronous_mode: Option<bool>,
    /// Whether they wait even while there is no replica.
    pub synchronous_mode_strict: Option<bool>,
    /// For how many replicas they wait. Default: 1.
    pub synchronous_node_count: Option<u32>,
    /// With `synchronous_mode: false`: by how many bytes of WAL a promoted replica may lag. Default: 32 MiB.
    pub maximum_lag_on_failover: Option<u64>,
    /// Lines of pg_hba.conf, in place of the default, which lets in everyone who has a password and TLS.
    pub pg_hba: Option<Vec<String>>,
    /// Options of `initdb`, without their dashes. One that takes no value is "true" or "false".
    pub initdb: Option<BTreeMap<String, String>>,
    /// The rest.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unheeded: Unheeded,
}

/// A server certificate. A file's name may also be a whole path.
#[windvane::schema]
pub struct Tls {
    /// The Secret, which is mounted at `/tls`. Empty, it means none.
    pub secret_name: String,
    /// Default: `tls.crt`.
    pub certificate_file: Option<String>,
    /// Default: `tls.key`.
    pub private_key_file: Option<String>,
    /// The authority of clients' certificates.
    pub ca_file: Option<String>,
    /// The Secret that has `caFile`, if that is another. It is mounted at `/tlsca`.
    pub ca_secret_name: Option<String>,
}

/// Another cluster, to start as a copy of.
#[windvane::schema]
#[serde(rename_all = "snake_case")]
#[schemars(transform = accept(unheeded::CLONE))]
pub struct CloneFrom {
    /// Its name, in this namespace. With no `timestamp` it is copied as it runs, or if it is gone, as far as it is archived.
    pub cluster: String,
    /// The moment to restore from its archive, such as `2030-01-31T12:40:33+01:00`.
    pub timestamp: Option<String>,
    /// Its `status.archiveUid`. It is required if the archive has several histories under that name.
    pub uid: Option<String>,
    /// In place of its PostgresArchive: `s3://<bucket>/<prefix>/<namespace>/<cluster>`.
    pub s3_wal_path: Option<String>,
    /// The server of that. Default: AWS.
    pub s3_endpoint: Option<String>,
    /// The credentials for that.
    pub s3_access_key_id: Option<String>,
    /// The credentials for that.
    pub s3_secret_access_key: Option<String>,
    /// The rest.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unheeded: Unheeded,
}

/// A PostgreSQL to follow. The Secret of this cluster's user `standby` must have a replication login of it.
#[windvane::schema]
#[serde(rename_all = "snake_case")]
#[schemars(transform = accept(unheeded::STANDBY))]
pub struct Standby {
    /// Its name or address.
    pub standby_host: Option<String>,
    /// Default: 5432.
    pub standby_port: Option<IntOrString>,
    /// A physical slot there, which keeps the WAL that this cluster has yet to get.
    pub standby_primary_slot_name: Option<String>,
    /// The rest.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unheeded: Unheeded,
}

/// A container beside PostgreSQL.
#[windvane::schema]
pub struct Sidecar {
    /// Default: `sidecar-<index>`.
    pub name: Option<String>,
    /// Its image.
    pub image: Option<String>,
    /// In place of the image's entry point.
    pub command: Option<Vec<String>>,
    /// Its arguments.
    pub args: Option<Vec<String>>,
    /// Its variables.
    pub env: Option<Vec<EnvVar>>,
    /// Its ports.
    pub ports: Option<Vec<ContainerPort>>,
    /// Its requests and limits.
    pub resources: Option<ResourceRequirements>,
}

/// A volume of the pod, and where it is mounted.
#[windvane::schema]
pub struct AdditionalVolume {
    /// Its name.
    pub name: String,
    /// The path in the containers.
    pub mount_path: String,
    /// The folder or file of it to mount.
    pub sub_path: Option<String>,
    /// Whether `$(NAME)` in that stands for a variable.
    pub is_sub_path_expr: Option<bool>,
    /// The containers that get it, or `all`, which leaves out the init container `install-agent`. Default: `postgres`.
    pub target_containers: Option<Vec<String>>,
    /// As in a pod's volume, such as `{emptyDir: {}}`.
    #[schemars(schema_with = "unheeded::any_object")]
    pub volume_source: Value,
}
