use std::collections::BTreeMap;

use windvane::k8s_openapi::apimachinery::pkg::{apis::meta::v1::Time, util::intstr::IntOrString};

use crate::{NAME, Reference, Version};

/// Keeps so many Machines in a HostedCluster, and replaces those that are outdated or have failed.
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
    /// A HostedCluster.
    #[schemars(length(max = 40), regex(pattern = NAME))]
    #[rule("self == oldSelf", "machines cannot move to another cluster")]
    pub cluster_name: String,
    /// How many.
    #[default(1)]
    #[schemars(range(max = 5000))]
    pub replicas: u16,
    /// A change replaces them all.
    pub template: Template,
    /// How they are replaced.
    #[serde(default)]
    pub strategy: Strategy,
    /// A machine whose node has not been Ready for this long is replaced.
    #[default(300)]
    #[schemars(range(min = 1))]
    pub replace_after_seconds: u32,
}

/// What a MachineDeployment's machines are.
#[windvane::schema]
pub struct Template {
    /// Each one's.
    pub spec: Worker,
}

/// A node, and what it runs on.
#[windvane::schema]
pub struct Worker {
    /// The kubelet's version. It waits until the control plane has that minor version.
    #[rule("int(self.split('.')[1]) >= 33", "the earliest version is 1.33")]
    pub version: Version,
    /// Its provider.
    pub infrastructure: Infrastructure,
    /// Labels for the node.
    #[schemars(extend("maxProperties" = 64))]
    pub node_labels: Option<BTreeMap<String, String>>,
    /// After this long, a drain stops waiting for pods and for disruption budgets. Default: never.
    pub node_drain_timeout_seconds: Option<u32>,
}

/// One provider.
#[windvane::schema]
#[rule("has(self.ssh)", "give ssh")]
pub struct Infrastructure {
    /// A host of the pool.
    pub ssh: Option<SshPool>,
}

/// Some SshHosts.
#[windvane::schema]
pub struct SshPool {
    /// The labels that they must have. Default: any will do.
    #[schemars(extend("maxProperties" = 64))]
    pub match_labels: Option<BTreeMap<String, String>>,
}

/// As Cluster API has it.
#[windvane::schema]
#[derive(Default)]
pub struct Strategy {
    /// The limits of a replacement.
    #[serde(default)]
    pub rolling_update: RollingUpdate,
}

/// Each is a number, or a percentage of `replicas`. If both come to 0, `maxUnavailable` is 1.
#[windvane::schema]
#[derive(Default)]
pub struct RollingUpdate {
    /// How many more machines there may be, rounded up. Default: 1.
    #[rule("type(self) == int ? self >= 0 : self.matches('^[0-9]{1,3}%$')", "give a number or a percentage")]
    pub max_surge: Option<IntOrString>,
    /// How many fewer may be ready, rounded down. Default: 0.
    #[rule("type(self) == int ? self >= 0 : self.matches('^[0-9]{1,3}%$')", "give a number or a percentage")]
    pub max_unavailable: Option<IntOrString>,
}

/// What a MachineDeployment has.
#[windvane::status]
pub struct MachineDeploymentStatus {
    /// How many machines, with those that are leaving.
    pub replicas: u16,
    /// How many have a node that is Ready.
    pub ready_replicas: u16,
    /// How many are as the template has it.
    pub up_to_date_replicas: u16,
    /// The number in the newest one's name. None is used twice.
    pub last_number: u32,
}

/// One node of a HostedCluster, of this name. Deleting it drains the node and gives the host back.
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
    /// A HostedCluster.
    #[schemars(length(max = 40), regex(pattern = NAME))]
    pub cluster_name: String,
    /// What it is.
    #[serde(flatten)]
    pub worker: Worker,
}

/// How far a Machine is.
#[windvane::status]
pub struct MachineStatus {
    /// How far it is.
    pub phase: MachinePhase,
    /// What its SshHost knows it by: the UID that it was first created with. A restore does not change it.
    pub id: Option<String>,
    /// Its cluster, with the cluster's `status.id` as `uid`.
    pub cluster: Option<Reference>,
    /// The host that it has, or asks for.
    pub host: Option<String>,
    /// The URL that its kubelet was given.
    pub endpoint: Option<String>,
    /// The host's addresses. Its kubelet gets a certificate for no other.
    pub addresses: Vec<String>,
    /// Since when it has had a host and no Ready node, while its cluster has answered.
    pub not_ready_since: Option<Time>,
}

/// How far a Machine is.
#[windvane::schema]
#[derive(Copy, Default, PartialOrd)]
pub enum MachinePhase {
    /// It has no host.
    #[default]
    Pending,
    /// Its kubelet is being installed.
    Provisioning,
    /// Its kubelet is to join.
    Provisioned,
    /// Its node has registered.
    Running,
    /// Its node is drained, and its host is being cleaned.
    Releasing,
}
