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

/// A `postgresql` object runs a replicated PostgreSQL cluster, with its users and databases.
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
    /// The team that owns the cluster. The operator uses it as the value of the `team` label.
    pub team_id: String,
    /// The number of PostgreSQL instances: one primary and its replicas. With 0, no pods run and the PVCs are kept.
    #[schemars(range(min = 0, max = 9))]
    pub number_of_instances: u32,
    /// The PostgreSQL version and configuration parameters.
    pub postgresql: Server,
    /// The persistent storage of the cluster, with one PVC for each instance.
    pub volume: Volume,
    /// The PostgreSQL roles to create, as a map from a role's name to flags such as `createdb` or `nologin`. Each role
    /// gets a Secret. Removing an entry does not drop the role.
    pub users: Option<BTreeMap<String, Option<Vec<String>>>>,
    /// The databases to create, as a map from a database's name to its owner. Removing an entry does not drop the
    /// database.
    pub databases: Option<BTreeMap<String, String>>,
    /// Databases to create together with an owner, a reader and a writer role, keyed by database name. An empty map
    /// creates one database that is named after the cluster.
    pub prepared_databases: Option<BTreeMap<String, Option<PreparedDatabase>>>,
    /// Settings for replication, client authentication and `initdb`. The field has the name that Zalando's manifest
    /// uses, but Patroni does not run.
    pub patroni: Option<Patroni>,
    /// Your own TLS certificate for the PostgreSQL server. Default: a certificate that the operator issues and renews.
    pub tls: Option<Tls>,
    /// The cluster whose data a new cluster starts with.
    pub clone: Option<CloneFrom>,
    /// The PostgreSQL server that a new cluster replicates from, as a standby cluster. Removing this field promotes the
    /// cluster.
    pub standby: Option<Standby>,
    /// A container image to use instead of the official PostgreSQL image. The image must have the PostgreSQL binaries
    /// on its `PATH`. A Spilo image is ignored.
    pub docker_image: Option<String>,
    /// The compute resources of the PostgreSQL container. Default: requests of 100m of CPU and 256Mi of memory.
    pub resources: Option<ResourceRequirements>,
    /// Additional environment variables for the PostgreSQL container.
    pub env: Option<Vec<EnvVar>>,
    /// Sources of additional environment variables for the PostgreSQL container.
    pub env_from: Option<Vec<EnvFromSource>>,
    /// Additional containers for each pod. Each sidecar gets the data volume and the environment variables
    /// `POSTGRES_USER`, `POSTGRES_PASSWORD`, `POD_NAME` and `POD_NAMESPACE`.
    pub sidecars: Option<Vec<Sidecar>>,
    /// Additional init containers for each pod.
    pub init_containers: Option<Vec<Container>>,
    /// Additional volumes to mount in each pod.
    pub additional_volumes: Option<Vec<AdditionalVolume>>,
    /// Whether `/dev/shm` is a memory-backed volume, which parallel queries need. Default: true.
    pub enable_shm_volume: Option<bool>,
    /// The node affinity of the pods, which selects the nodes that they can run on.
    pub node_affinity: Option<NodeAffinity>,
    /// The tolerations of the pods.
    pub tolerations: Option<Vec<Toleration>>,
    /// The topology spread constraints of the pods. They replace the default constraints, which spread the instances
    /// over nodes and zones where possible.
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,
    /// The name of the pods' PriorityClass.
    pub pod_priority_class_name: Option<String>,
    /// The name of the scheduler that schedules the pods.
    pub scheduler_name: Option<String>,
    /// Additional annotations for the pods.
    pub pod_annotations: Option<BTreeMap<String, String>>,
    /// The user ID that the pods run as. Default: 65532, or the ID that the platform assigns.
    #[schemars(range(min = 1, max = 2147483647))]
    pub spilo_run_as_user: Option<u32>,
    /// The group ID that the pods run as. Default: the same number as the user ID.
    pub spilo_run_as_group: Option<u32>,
    /// The group ID that owns the pods' volumes (`fsGroup`). Default: the same number as the user ID.
    #[serde(rename = "spiloFSGroup")]
    pub spilo_fs_group: Option<u32>,
    /// Whether the primary's Service has the type `LoadBalancer`.
    pub enable_master_load_balancer: Option<bool>,
    /// Whether the replicas' Service has the type `LoadBalancer`.
    pub enable_replica_load_balancer: Option<bool>,
    /// The client address ranges, as CIDRs, that may connect through a `LoadBalancer` Service. Default: no client may
    /// connect.
    pub allowed_source_ranges: Option<Vec<String>>,
    /// Annotations for both the primary's Service and the replicas' Service.
    pub service_annotations: Option<BTreeMap<String, String>>,
    /// Annotations for the primary's Service, in addition to `serviceAnnotations`.
    pub master_service_annotations: Option<BTreeMap<String, String>>,
    /// Annotations for the replicas' Service, in addition to `serviceAnnotations`.
    pub replica_service_annotations: Option<BTreeMap<String, String>>,
    /// The other fields of the spec, which the operator accepts and ignores.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unheeded: Unheeded,
}

/// The PostgreSQL version and configuration parameters.
#[windvane::schema]
pub struct Server {
    /// The PostgreSQL major version, from 14 to 18. A cluster stays on the major version that it was created with.
    #[rule("string(self) in ['14', '15', '16', '17', '18']", "the major versions 14 to 18 are supported")]
    #[schemars(extend("maxLength" = 8))]
    pub version: IntOrString,
    /// PostgreSQL configuration parameters, as in `postgresql.conf`. The operator ignores parameters that replication
    /// or durability depends on.
    pub parameters: Option<BTreeMap<String, IntOrString>>,
}

/// The persistent storage of a cluster, with one PVC for each instance.
#[windvane::schema]
#[schemars(transform = accept(unheeded::VOLUME))]
pub struct Volume {
    /// The size of each instance's PVC, such as `10Gi`. Raising the size expands the PVCs, if their StorageClass allows
    /// expansion. PVCs never shrink.
    #[schemars(length(max = 16), regex(pattern = r"^[0-9]+(\.[0-9]+)?(e[0-9]+|[KMGTP]i|[kMGTP])?$"))]
    pub size: String,
    /// The StorageClass of new PVCs. Default: the Kubernetes cluster's default StorageClass.
    pub storage_class: Option<String>,
    /// A label selector for the PersistentVolumes that a new PVC can bind to.
    pub selector: Option<LabelSelector>,
    /// The directory in the volume to mount, instead of the volume's root.
    pub sub_path: Option<String>,
    /// Whether `$(NAME)` in `subPath` is expanded as an environment variable.
    pub is_sub_path_expr: Option<bool>,
    /// The other fields of `volume`, which the operator accepts and ignores.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unheeded: Unheeded,
}

/// A database that is created with the roles `<name>_owner`, `<name>_reader` and `<name>_writer`.
#[windvane::schema]
#[derive(Default)]
#[schemars(transform = accept(unheeded::PREPARED))]
pub struct PreparedDatabase {
    /// Whether each of the database's owner, reader and writer roles gets a member role that can log in. The names of
    /// the login roles end in `_user`.
    pub default_users: Option<bool>,
    /// The extensions to create in the database, as a map from an extension's name to its schema.
    pub extensions: Option<BTreeMap<String, String>>,
    /// The schemas to create in the database, keyed by name. Default: one schema named `data`.
    pub schemas: Option<BTreeMap<String, Option<PreparedSchema>>>,
    /// The other fields of a prepared database, which the operator accepts and ignores.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unheeded: Unheeded,
}

/// A schema in a prepared database.
#[windvane::schema]
#[derive(Default)]
pub struct PreparedSchema {
    /// Whether the schema gets its own owner, reader and writer roles, such as `<database>_<schema>_owner`.
    /// Default: true.
    pub default_roles: Option<bool>,
    /// Whether each of the schema's owner, reader and writer roles gets a member role that can log in.
    pub default_users: Option<bool>,
}

/// Settings for replication, client authentication and `initdb`. The name comes from Zalando's manifest, and Patroni
/// does not run.
#[windvane::schema]
#[derive(Default)]
#[serde(rename_all = "snake_case")]
#[schemars(transform = accept(unheeded::PATRONI))]
pub struct Patroni {
    /// Whether commits wait for a replica. If false, a failover can lose commits. Default: true.
    pub synchronous_mode: Option<bool>,
    /// Whether commits wait for a replica even while no replica is available.
    pub synchronous_mode_strict: Option<bool>,
    /// The number of replicas that a commit waits for. Default: 1.
    pub synchronous_node_count: Option<u32>,
    /// The maximum number of bytes of WAL by which a replica may lag and still be promoted. Applies only with
    /// `synchronous_mode: false`. Default: 32 MiB.
    pub maximum_lag_on_failover: Option<u64>,
    /// The lines of `pg_hba.conf`. They replace the default rules, which allow any client that has a password and uses
    /// TLS.
    pub pg_hba: Option<Vec<String>>,
    /// Options for `initdb`, without the leading dashes. Set an option that takes no value to `"true"` or `"false"`.
    pub initdb: Option<BTreeMap<String, String>>,
    /// The other fields of `patroni`, which the operator accepts and ignores.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unheeded: Unheeded,
}

/// A TLS certificate for the PostgreSQL server. Each file name can also be an absolute path.
#[windvane::schema]
pub struct Tls {
    /// The name of the Secret that holds the server's certificate and private key. The Secret is mounted at `/tls`. An
    /// empty name is the same as leaving `tls` unset.
    pub secret_name: String,
    /// The file that holds the server's certificate, as a key of the Secret or an absolute path. Default: `tls.crt`.
    pub certificate_file: Option<String>,
    /// The file that holds the server's private key, as a key of the Secret or an absolute path. Default: `tls.key`.
    pub private_key_file: Option<String>,
    /// The file that holds the CA that verifies client certificates, as a key of the Secret or an absolute path.
    pub ca_file: Option<String>,
    /// The name of the Secret that holds `caFile`, if different from `secretName`. The Secret is mounted at `/tlsca`.
    pub ca_secret_name: Option<String>,
}

/// The source cluster whose data a new cluster starts with.
#[windvane::schema]
#[serde(rename_all = "snake_case")]
#[schemars(transform = accept(unheeded::CLONE))]
pub struct CloneFrom {
    /// The name of the source cluster, in the same namespace. Without `timestamp` or `s3_wal_path`, the operator copies
    /// the running source cluster. If the source cluster no longer exists, the operator restores everything in its
    /// archive.
    pub cluster: String,
    /// The point in time to restore from the source cluster's archive, such as `2030-01-31T12:40:33+01:00`.
    pub timestamp: Option<String>,
    /// The `status.archiveUid` of the source cluster. Required if the archive holds the files of several clusters that
    /// had the same name.
    pub uid: Option<String>,
    /// The location of the source cluster's archive, as `s3://<bucket>/<prefix>/<namespace>/<cluster>`. If set, this
    /// location is used instead of the source cluster's PostgresArchive.
    pub s3_wal_path: Option<String>,
    /// The URL of the S3 server for `s3_wal_path`. Default: AWS.
    pub s3_endpoint: Option<String>,
    /// The S3 access key ID. Required with `s3_wal_path`.
    pub s3_access_key_id: Option<String>,
    /// The S3 secret access key. Required with `s3_wal_path`.
    pub s3_secret_access_key: Option<String>,
    /// The other fields of `clone`, which the operator accepts and ignores.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unheeded: Unheeded,
}

/// The source server that a standby cluster replicates from. The Secret of this cluster's `standby` user must hold the
/// credentials of a replication role on the source server.
#[windvane::schema]
#[serde(rename_all = "snake_case")]
#[schemars(transform = accept(unheeded::STANDBY))]
pub struct Standby {
    /// The host name or IP address of the source server. The Secret of this cluster's `standby` user must hold the
    /// credentials of a replication role on that server.
    pub standby_host: Option<String>,
    /// The port of the source server. Default: 5432.
    pub standby_port: Option<IntOrString>,
    /// The name of a physical replication slot on the source server. The slot retains the WAL that this cluster has not
    /// received yet.
    pub standby_primary_slot_name: Option<String>,
    /// The other fields of `standby`, which the operator accepts and ignores.
    #[serde(flatten)]
    #[schemars(skip)]
    pub unheeded: Unheeded,
}

/// An additional container that runs in each PostgreSQL pod.
#[windvane::schema]
pub struct Sidecar {
    /// The name of the sidecar container. Default: `sidecar-<index>`.
    pub name: Option<String>,
    /// The container image of the sidecar.
    pub image: Option<String>,
    /// The command that the sidecar runs instead of its image's entrypoint.
    pub command: Option<Vec<String>>,
    /// The arguments of the sidecar's command.
    pub args: Option<Vec<String>>,
    /// The environment variables of the sidecar.
    pub env: Option<Vec<EnvVar>>,
    /// The ports that the sidecar exposes.
    pub ports: Option<Vec<ContainerPort>>,
    /// The resource requests and limits of the sidecar.
    pub resources: Option<ResourceRequirements>,
}

/// An additional volume for each pod, and where the volume is mounted.
#[windvane::schema]
pub struct AdditionalVolume {
    /// The name of the volume.
    pub name: String,
    /// The path at which the volume is mounted in the containers.
    pub mount_path: String,
    /// The directory or file in the volume to mount, instead of the volume's root.
    pub sub_path: Option<String>,
    /// Whether `$(NAME)` in `subPath` is expanded as an environment variable.
    pub is_sub_path_expr: Option<bool>,
    /// The names of the containers that mount the volume. The value `all` selects every container except the init
    /// container `install-agent`. Default: `postgres`.
    pub target_containers: Option<Vec<String>>,
    /// The source of the volume, as in a pod's `volumes`, such as `{emptyDir: {}}`.
    #[schemars(schema_with = "unheeded::any_object")]
    pub volume_source: Value,
}
