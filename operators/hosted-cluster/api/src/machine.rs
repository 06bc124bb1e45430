use std::collections::BTreeMap;

use windvane::k8s_openapi::apimachinery::pkg::{apis::meta::v1::Time, util::intstr::IntOrString};

use crate::{NAME, Reference, Version};

/// A MachineDeployment maintains a number of Machines in a HostedCluster, and replaces Machines that are outdated or
/// have failed.
#[windvane::resource(
    group = "hosted.windvane.dev",
    version = "v1alpha1",
    cluster_scoped,
    status = MachineDeploymentStatus,
    column("Cluster", string, ".spec.clusterName"),
    column("Replicas", integer, ".spec.replicas"),
    column("Serving", integer, ".status.readyReplicas"),
    column("Updated", integer, ".status.upToDateReplicas"),
    column("Version", string, ".spec.template.spec.version"),
    scale(".spec.replicas", ".status.replicas"),
)]
pub struct MachineDeploymentSpec {
    /// The name of the HostedCluster that the Machines join.
    #[schemars(length(max = 40), regex(pattern = NAME))]
    #[rule("self == oldSelf", "machines cannot move to another cluster")]
    pub cluster_name: String,
    /// The desired number of Machines.
    #[default(1)]
    #[schemars(range(max = 5000))]
    pub replicas: u16,
    /// The template for the Machines. Changing the template replaces all Machines.
    pub template: Template,
    /// The strategy for replacing Machines.
    #[serde(default)]
    pub strategy: Strategy,
    /// The number of seconds that a Machine's node may be not Ready before the operator replaces the Machine.
    #[default(300)]
    #[schemars(range(min = 1))]
    pub replace_after_seconds: u32,
}

/// The template for the Machines of a MachineDeployment.
#[windvane::schema]
pub struct Template {
    /// The spec of each Machine.
    pub spec: Worker,
}

/// The settings of a worker node, and the infrastructure that the node runs on.
#[windvane::schema]
pub struct Worker {
    /// The Kubernetes version of the kubelet. A Machine waits until the control plane has reached the same minor
    /// version.
    #[rule("int(self.split('.')[1]) >= 33", "the earliest version is 1.33")]
    pub version: Version,
    /// The infrastructure provider that supplies the Machine's host.
    pub infrastructure: Infrastructure,
    /// Labels for the Machine's node.
    #[schemars(extend("maxProperties" = 64))]
    pub node_labels: Option<BTreeMap<String, String>>,
    /// The number of seconds after which a drain of the node stops waiting for pods and PodDisruptionBudgets.
    /// Default: no time limit.
    pub node_drain_timeout_seconds: Option<u32>,
}

/// The infrastructure provider of a Machine.
#[windvane::schema]
#[rule("has(self.ssh)", "give ssh")]
pub struct Infrastructure {
    /// The SshHosts from which the Machine's host is chosen.
    pub ssh: Option<SshPool>,
}

/// A selection of SshHosts.
#[windvane::schema]
pub struct SshPool {
    /// The labels that an SshHost must have to be chosen. Default: any SshHost can be chosen.
    #[schemars(extend("maxProperties" = 64))]
    pub match_labels: Option<BTreeMap<String, String>>,
}

/// The strategy for replacing Machines, as in Cluster API.
#[windvane::schema]
#[derive(Default)]
pub struct Strategy {
    /// The limits of a rolling replacement of Machines. If `maxSurge` and `maxUnavailable` both come to 0,
    /// `maxUnavailable` is treated as 1.
    #[serde(default)]
    pub rolling_update: RollingUpdate,
}

/// The limits of a rolling replacement of Machines, each a number or a percentage of `replicas`. If both limits come to
/// 0, `maxUnavailable` is treated as 1.
#[windvane::schema]
#[derive(Default)]
pub struct RollingUpdate {
    /// The maximum number of Machines above `replicas` during a replacement. The value is a number, or a percentage of
    /// `replicas` that is rounded up. Default: 1.
    #[rule("type(self) == int ? self >= 0 : self.matches('^[0-9]{1,3}%$')", "give a number or a percentage")]
    pub max_surge: Option<IntOrString>,
    /// The maximum number by which the ready Machines may fall below `replicas` during a replacement. The value is a
    /// number, or a percentage of `replicas` that is rounded down. Default: 0.
    #[rule("type(self) == int ? self >= 0 : self.matches('^[0-9]{1,3}%$')", "give a number or a percentage")]
    pub max_unavailable: Option<IntOrString>,
}

/// The observed state of a MachineDeployment.
#[windvane::status]
pub struct MachineDeploymentStatus {
    /// The number of Machines, including Machines that are being deleted.
    pub replicas: u16,
    /// The number of Machines whose node is Ready.
    pub ready_replicas: u16,
    /// The number of Machines that match `spec.template`.
    pub up_to_date_replicas: u16,
    /// The sequence number in the name of the newest Machine. Numbers are never reused.
    pub last_number: u32,
}

/// A Machine is one node of a HostedCluster, and the node has the Machine's name. Deleting a Machine drains the node
/// and releases its host.
#[windvane::resource(
    group = "hosted.windvane.dev",
    version = "v1alpha1",
    cluster_scoped,
    status = MachineStatus,
    column("Cluster", string, ".spec.clusterName"),
    column("Host", string, ".status.host"),
    column("Phase", string, ".status.phase"),
    column("Version", string, ".spec.version"),
    rule("self.metadata.name.size() <= 63", "a machine's name has at most 63 characters"),
)]
#[rule(
    "self.clusterName == oldSelf.clusterName && self.version == oldSelf.version && self.infrastructure == oldSelf.infrastructure",
    "a machine cannot change: make another"
)]
pub struct MachineSpec {
    /// The name of the HostedCluster that the Machine joins.
    #[schemars(length(max = 40), regex(pattern = NAME))]
    pub cluster_name: String,
    /// The settings of the Machine's node, and the infrastructure that the node runs on.
    #[serde(flatten)]
    pub worker: Worker,
}

/// The observed state of a Machine.
#[windvane::status]
pub struct MachineStatus {
    /// The lifecycle phase of the Machine.
    pub phase: MachinePhase,
    /// The ID by which an SshHost refers to the Machine. The ID is the UID that the Machine was first created with, and
    /// a restore does not change it.
    pub id: Option<String>,
    /// The HostedCluster that the Machine belongs to. `uid` is the cluster's `status.id`.
    pub cluster: Option<Reference>,
    /// The name of the host that the Machine is using or has requested.
    pub host: Option<String>,
    /// The API server URL that the Machine's kubelet was configured with.
    pub endpoint: Option<String>,
    /// The addresses of the Machine's host. The kubelet can get a certificate only for these addresses.
    pub addresses: Vec<String>,
    /// The time since which the Machine has had a host but no Ready node, while the hosted cluster has been reachable.
    pub not_ready_since: Option<Time>,
}

/// The lifecycle phase of a Machine.
#[windvane::schema]
#[derive(Copy, Default, PartialOrd)]
pub enum MachinePhase {
    /// The Machine has no host.
    #[default]
    Pending,
    /// The kubelet is being installed on the host.
    Provisioning,
    /// The kubelet is installed, and has not joined the cluster yet.
    Provisioned,
    /// The Machine's node has registered with the cluster.
    Running,
    /// The Machine's node has been drained, and its host is being cleaned.
    Releasing,
}
