use std::collections::BTreeMap;

use windvane::k8s_openapi::api::core::v1::ResourceRequirements;
use windvane_stateful::{pods::PodSettings, store::Location};

use crate::{Vault, Version};

/// A HostedCluster is a Kubernetes cluster whose control plane runs as pods in the namespace `hosted-<name>`. Deleting
/// a HostedCluster deletes its Machines and its data, unless you use `--cascade=orphan`.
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
    /// The Kubernetes version of the control plane. You can upgrade by one minor version at a time.
    #[rule("int(self.split('.')[1]) >= 33", "the earliest version is 1.33")]
    pub version: Version,
    /// The number of replicas of each control plane component.
    #[default(1)]
    #[schemars(range(min = 1, max = 9))]
    pub replicas: u8,
    /// Whether all pods of the control plane are stopped. The cluster's data, keys, address and Machines are kept.
    #[default(false)]
    pub hibernate: bool,
    /// The Service through which users and nodes reach the control plane.
    #[serde(default)]
    pub expose: Expose,
    /// The IP address ranges for pods and Services in the hosted cluster.
    #[default(Network::default())]
    #[rule("self == oldSelf", "a cluster's network cannot change")]
    pub network: Network,
    /// Settings for the EtcdCluster that stores the hosted cluster's data.
    #[serde(default)]
    pub etcd: Etcd,
    /// The registry that the cluster's container images are pulled from. The images must have the same paths as in the
    /// official registry. Default: `registry.k8s.io`.
    #[schemars(length(max = 255), regex(pattern = r"^[^\s@]*[^\s@/]$"))]
    pub image_repository: Option<String>,
    /// The compute resources of each API server. Default: requests of 100m of CPU and 256Mi of memory.
    pub resources: Option<ResourceRequirements>,
    /// The compute resources of each controller manager and each scheduler. Their memory use depends on the objects in
    /// the hosted cluster.
    pub controller_resources: Option<ResourceRequirements>,
    /// Scheduling settings, labels and annotations for the control plane's pods, including the etcd pods.
    pub pods: Option<PodSettings>,
    /// The backup from which a new cluster is restored.
    pub restore: Option<Restore>,
}

/// Settings for the Service that exposes the API server and Konnectivity.
#[windvane::schema]
#[derive(Default)]
#[rule(
    "!has(self.type) || self.type != 'NodePort' || has(self.address)",
    "NodePort needs an address that leads to the nodes"
)]
pub struct Expose {
    /// The type of the control plane's Service. Default: `ClusterIP`.
    #[serde(rename = "type")]
    pub type_: Option<ServiceType>,
    /// The IPv4 address or DNS name at which clients reach the control plane's Service. Default: the address of the
    /// load balancer, or of the Service itself.
    #[schemars(length(max = 253), regex(pattern = crate::NAME))]
    pub address: Option<String>,
    /// Additional IP addresses or DNS names for the API server's certificate.
    #[schemars(length(max = 32), inner(length(max = 253), regex(pattern = crate::NAME)))]
    pub other_names: Option<Vec<String>>,
    /// Annotations for the control plane's Service, such as those that a load balancer needs.
    pub annotations: Option<BTreeMap<String, String>>,
}

/// The type of a Kubernetes Service.
#[windvane::schema]
#[derive(Copy)]
pub enum ServiceType {
    /// The control plane is reachable from inside the management cluster.
    ClusterIP,
    /// The control plane is reachable on two ports of each node of the management cluster.
    NodePort,
    /// The control plane is reachable through a load balancer of the management cluster.
    LoadBalancer,
}

/// The IPv4 address ranges for pods and Services in a hosted cluster.
#[windvane::schema]
#[rule(
    "!isCIDR(self.pods) || !isCIDR(self.services) || !cidr(self.pods).containsCIDR(self.services) && !cidr(self.services).containsCIDR(self.pods)",
    "the ranges of pods and of Services overlap"
)]
pub struct Network {
    /// The IPv4 range for pods, as a CIDR. Each node gets a /24 from this range.
    #[default("10.244.0.0/16")]
    #[schemars(length(max = 18), regex(pattern = r"^[0-9.]+/([89]|1[0-9]|2[0-3])$"))]
    #[rule("isCIDR(self) && cidr(self) == cidr(self).masked()", "give a range such as 10.244.0.0/16")]
    pub pods: String,
    /// The IPv4 range for Services, as a CIDR. The first address belongs to the API server, and the tenth to DNS.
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

/// The settings that are passed to the etcd operator.
#[windvane::schema]
#[derive(Default)]
pub struct Etcd {
    /// The number of etcd members. Default: 1 if `spec.replicas` is 1, and otherwise 3.
    #[schemars(range(min = 1, max = 9))]
    pub replicas: Option<u8>,
    /// The persistent storage of etcd, with one PVC for each member.
    pub storage: Option<EtcdStorage>,
    /// A container image to use instead of the official etcd image.
    #[schemars(length(min = 1, max = 512))]
    pub image: Option<String>,
}

/// The persistent storage of each etcd member.
#[windvane::schema]
#[derive(Default)]
pub struct EtcdStorage {
    /// The size of each etcd member's PVC. Default: 8Gi.
    #[schemars(length(max = 16), regex(pattern = r"^[0-9]+(\.[0-9]+)?([KMGT]i|[kMGT])$"))]
    pub size: Option<String>,
    /// The StorageClass of new etcd PVCs.
    #[schemars(length(max = 253))]
    pub storage_class_name: Option<String>,
}

/// The backup from which a new cluster is restored.
#[windvane::schema]
pub struct Restore {
    /// The location of the backup to restore. The Secrets that this field names must be in the operator's namespace.
    pub from: Vault,
    /// The path of the backup to restore, from the `status.file` of its HostedClusterBackup.
    #[schemars(length(min = 1, max = 1024))]
    pub file: String,
}

/// The observed state of a HostedCluster.
#[windvane::status]
pub struct HostedClusterStatus {
    /// The ID by which Machines and SshHosts refer to the cluster. The ID is the UID that the HostedCluster was first
    /// created with, and a restore does not change it.
    pub id: Option<String>,
    /// The namespace in which the control plane runs.
    pub namespace: Option<String>,
    /// The name of the Secret whose `value` key holds an admin kubeconfig. The Secret is in the namespace that
    /// `status.namespace` names.
    pub kubeconfig_secret: Option<String>,
    /// The URL of the hosted cluster's API server.
    pub endpoint: Option<String>,
    /// The Kubernetes version that every control plane component has reached.
    pub version: Option<Version>,
    /// The newest version of the API server that has served the cluster's data.
    pub api_server_version: Option<Version>,
    /// The number of API server replicas.
    pub replicas: u8,
    /// The number of API server replicas that are serving.
    pub ready_replicas: u8,
    /// Whether the cluster's keys have been generated. The operator never generates them a second time.
    pub keys_made: bool,
    /// The snapshot from which the cluster's etcd was restored.
    pub restored_from: Option<Snapshot>,
}

/// An etcd snapshot in a backup.
#[windvane::schema]
pub struct Snapshot {
    /// The location of the etcd snapshot. The Secret names refer to Secrets in the control plane's namespace.
    pub from: Location,
    /// The path of the etcd snapshot in the location that `from` specifies.
    pub file: String,
}
