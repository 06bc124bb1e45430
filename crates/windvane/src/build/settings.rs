use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Affinity, LocalObjectReference, Toleration, TopologySpreadConstraint};

// A field of a spec, for `Workload::settings`. Its comments are for the kind's users.
/// Scheduling settings, labels and annotations for the pods that the operator creates.
#[crate::schema]
#[derive(Default)]
#[non_exhaustive]
pub struct PodSettings {
    /// Additional labels for the pods. Labels that the operator sets cannot be overridden.
    pub labels: Option<BTreeMap<String, String>>,
    /// Additional annotations for the pods.
    pub annotations: Option<BTreeMap<String, String>>,
    /// The labels that a node must have for the pods to be scheduled on it.
    pub node_selector: Option<BTreeMap<String, String>>,
    /// The tolerations of the pods.
    pub tolerations: Option<Vec<Toleration>>,
    /// The affinity rules of the pods. Unless you set `podAntiAffinity`, the pods prefer to run on different nodes.
    pub affinity: Option<Affinity>,
    /// The topology spread constraints of the pods. They replace the default constraints, which spread the pods over
    /// nodes and zones where possible.
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,
    /// The name of the pods' PriorityClass.
    pub priority_class_name: Option<String>,
    /// The Secrets used to pull the pods' container images.
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,
    /// The user ID and group ID that the pods run as. Default: an ID that the operator chooses or the platform assigns.
    #[schemars(range(min = 1, max = 2147483647))]
    pub user: Option<u32>,
}
