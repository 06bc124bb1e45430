use std::collections::BTreeMap;

use windvane::k8s_openapi::api::core::v1::ResourceRequirements;
use windvane_stateful::{pods::PodSettings, store::Location};

use crate::{Vault, Version};

/// A Kubernetes cluster whose control plane runs as pods, in the namespace `hosted-<name>`. Deleting it deletes
/// its machines and its data, unless it is deleted with `--cascade=orphan`.
#[windvane::resource(
    group = "hosted.windvane.dev",
    version = "v1alpha1",
    cluster_scoped,
    status = HostedClusterStatus,
    column("Version", string, ".status.version"),
    column("Endpoint", string, ".status.endpoint"),
    scale(".spec.replicas", ".status.replicas"),
    rule("self.metadata.name.size() <= 40 && !self.metadata.name.contains('.')", "a cluster's name has at most 40 characters, and no dot"),
    rule(
        "self.spec.version == oldSelf.spec.version || !oldSelf.?status.?apiServerVersion.hasValue() \
         || int(self.spec.version.split('.')[1]) <= int(oldSelf.status.apiServerVersion.split('.')[1]) + 1",
        "Kubernetes cannot skip a minor version"
    ),
    rule(
        "self.spec.version == oldSelf.spec.version || !oldSelf.?status.?apiServerVersion.hasValue() \
         || int(self.spec.version.split('.')[1]) * 1000 + int(self.spec.version.split('.')[2]) \
         >= int(oldSelf.status.apiServerVersion.split('.')[1]) * 1000 + int(oldSelf.status.apiServerVersion.split('.')[2])",
        "Kubernetes cannot go back to an earlier version"
    ),
    rule(
        "!has(self.spec.restore) || has(oldSelf.spec.restore) && self.spec.restore == oldSelf.spec.restore || !oldSelf.?status.?keysMade.orValue(false)",
        "this cluster has its keys, and a restore makes a new cluster"
    ),
)]
pub struct HostedClusterSpec {
    /// The version of Kubernetes. It can rise by one minor version at a time.
    #[rule("int(self.split('.')[1]) >= 33", "the earliest version is 1.33")]
    pub version: Version,
    /// How many of each of the control plane's programs.
    #[default(1)]
    #[schemars(range(min = 1, max = 9))]
    pub replicas: u8,
    /// Stops all its pods. Its data, its keys, its address and its machines stay.
    #[default(false)]
    pub hibernate: bool,
    /// How its users and its nodes reach it.
    #[serde(default)]
    pub expose: Expose,
    /// The addresses inside it.
    #[default(Network::default())]
    #[rule("self == oldSelf", "a cluster's network cannot change")]
    pub network: Network,
    /// Its EtcdCluster.
    #[serde(default)]
    pub etcd: Etcd,
    /// Where its images come from, under their paths in the official registry. Default: registry.k8s.io.
    #[schemars(length(max = 255), regex(pattern = r"^[^\s@]*[^\s@/]$"))]
    pub image_repository: Option<String>,
    /// Of each API server. Default: it requests 100m of CPU and 256Mi of memory.
    pub resources: Option<ResourceRequirements>,
    /// Of each controller-manager and each scheduler. A tenant's objects decide how much memory they take.
    pub controller_resources: Option<ResourceRequirements>,
    /// Where the control plane's pods run, etcd's too, and how they are marked.
    pub pods: Option<PodSettings>,
    /// What a new cluster starts with.
    pub restore: Option<Restore>,
}

/// The Service of the API server and of Konnectivity.
#[windvane::schema]
#[derive(Default)]
#[rule(
    "!has(self.type) || self.type != 'NodePort' || has(self.address)",
    "NodePort needs an address that leads to the nodes"
)]
pub struct Expose {
    /// Its type. Default: ClusterIP.
    #[serde(rename = "type")]
    pub type_: Option<ServiceType>,
    /// The IPv4 address or the name that leads to it. Default: the load balancer's, or the Service's own.
    #[schemars(length(max = 253), regex(pattern = crate::NAME))]
    pub address: Option<String>,
    /// More addresses or names for its certificate.
    #[schemars(length(max = 32), inner(length(max = 253), regex(pattern = crate::NAME)))]
    pub other_names: Option<Vec<String>>,
    /// The Service's, as a load balancer may need them.
    pub annotations: Option<BTreeMap<String, String>>,
}

/// As a Service has it.
#[windvane::schema]
#[derive(Copy)]
pub enum ServiceType {
    /// From inside the management cluster.
    ClusterIP,
    /// On two ports of each of its nodes.
    NodePort,
    /// Through its load balancer.
    LoadBalancer,
}

/// Two ranges of IPv4.
#[windvane::schema]
#[rule(
    "!isCIDR(self.pods) || !isCIDR(self.services) || !cidr(self.pods).containsCIDR(self.services) && !cidr(self.services).containsCIDR(self.pods)",
    "the ranges of pods and of Services overlap"
)]
pub struct Network {
    /// Each node gets a /24 of it.
    #[default("10.244.0.0/16")]
    #[schemars(length(max = 18), regex(pattern = r"^[0-9.]+/([89]|1[0-9]|2[0-3])$"))]
    #[rule("isCIDR(self) && cidr(self) == cidr(self).masked()", "give a range such as 10.244.0.0/16")]
    pub pods: String,
    /// Its first address is the API server's, and its tenth that of DNS.
    #[default("10.96.0.0/16")]
    #[schemars(length(max = 18), regex(pattern = r"^[0-9.]+/(1[2-9]|2[0-7])$"))]
    #[rule("isCIDR(self) && cidr(self) == cidr(self).masked()", "give a range such as 10.96.0.0/16")]
    pub services: String,
}

impl Default for Network {
    fn default() -> Self {
        Self { pods: "10.244.0.0/16".into(), services: "10.96.0.0/16".into() }
    }
}

/// What is passed on to the etcd operator.
#[windvane::schema]
#[derive(Default)]
pub struct Etcd {
    /// How many members. Default: one with one replica, and otherwise three.
    #[schemars(range(min = 1, max = 9))]
    pub replicas: Option<u8>,
    /// Each member's own volume.
    pub storage: Option<EtcdStorage>,
    /// In place of etcd's official image.
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
}

/// The volume of a member of etcd.
#[windvane::schema]
#[derive(Default)]
pub struct EtcdStorage {
    /// Its size. Default: 8Gi.
    #[schemars(length(max = 16), regex(pattern = r"^[0-9]+(\.[0-9]+)?([KMGT]i|[kMGT])$"))]
    pub size: Option<String>,
    /// The StorageClass of new volumes.
    #[schemars(length(max = 253))]
    pub storage_class_name: Option<String>,
}

/// A backup to start from.
#[windvane::schema]
pub struct Restore {
    /// Where it is.
    pub from: Vault,
    /// Its `status.file`.
    #[schemars(length(min = 1, max = 1024))]
    pub file: String,
}

/// What the operator last saw of a cluster.
#[windvane::status]
pub struct HostedClusterStatus {
    /// What Machines and SshHosts know it by: the UID that it was first created with. A restore does not change it.
    pub id: Option<String>,
    /// Where its control plane is.
    pub namespace: Option<String>,
    /// The Secret there whose key `value` is an admin's kubeconfig.
    pub kubeconfig_secret: Option<String>,
    /// The URL of its API.
    pub endpoint: Option<String>,
    /// The version that all of its control plane has reached.
    pub version: Option<Version>,
    /// The newest version that has served its data.
    pub api_server_version: Option<Version>,
    /// How many API servers there are.
    pub replicas: u8,
    /// How many of those serve.
    pub ready_replicas: u8,
    /// Whether its keys have been made. They are not made twice.
    pub keys_made: bool,
    /// The snapshot that its etcd started from.
    pub restored_from: Option<Snapshot>,
}

/// A snapshot of etcd in a backup.
#[windvane::schema]
pub struct Snapshot {
    /// Where it is, with the Secrets as they are named in the control plane's namespace.
    pub from: Location,
    /// Its path there.
    pub file: String,
}
