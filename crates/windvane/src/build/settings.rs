use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Affinity, LocalObjectReference, Toleration, TopologySpreadConstraint};

// A field of a spec, for `Workload::settings`. Its comments are for the kind's users.
/// Where pods run, and how they are marked.
#[crate::schema]
#[derive(Default)]
#[non_exhaustive]
pub struct PodSettings {
    /// More labels. Those that the operator sets cannot be changed.
    pub labels: Option<BTreeMap<String, String>>,
    /// More annotations.
    pub annotations: Option<BTreeMap<String, String>>,
    /// The labels that a node must have.
    pub node_selector: Option<BTreeMap<String, String>>,
    /// The taints that are tolerated.
    pub tolerations: Option<Vec<Toleration>>,
    /// Unless it has a `podAntiAffinity`, the pods keep off each other's nodes where they can.
    pub affinity: Option<Affinity>,
    /// Replaces the default, which spreads the pods over nodes and zones where it can.
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,
    /// The pods' priority class.
    pub priority_class_name: Option<String>,
    /// Secrets for pulling the images.
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,
    /// The user and group to run as. Default: the operator's choice, or what the platform assigns.
    #[schemars(range(min = 1, max = 2147483647))]
    pub user: Option<u32>,
}
