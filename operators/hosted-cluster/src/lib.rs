//! An operator for Kubernetes control planes as pods, with workers from machines.
//! `docs/operators/hosted-cluster.md` is its manual.
//!
//! ```text
//! management cluster, namespace hosted-<name>            │ the tenant's hosts
//!                                                        │
//! EtcdCluster ◀── API server ◀────── Service ◀───────────┼── kubelet, kube-proxy
//!                  ▲      │            │  ▲              │      ▲
//!  controller-manager     └─▶ Konnectivity └─────────────┼── its agent
//!  scheduler                                             │
//! ```
//!
//! Every connection is opened from the right. The one other way there is the operator's, by SSH.

mod backup;
mod cluster;
mod deployment;
mod keys;
mod machine;
mod record;
mod ssh;
mod teardown;
mod tenant;
mod vault;

use windvane::prelude::*;

/// The operator, with its five kinds.
pub fn operator() -> Operator {
    Operator::new("hosted-cluster")
        .control_with(|flags| Ok(cluster::Clusters { flags }))
        .control(backup::Backups)
        .control(deployment::Deployments)
        .control_with(|flags| Ok(machine::Machines { flags }))
        .control(ssh::Hosts)
        .except(
            "namespaced",
            "a cluster and a host grant more than a namespace may, so its kinds are for admins",
        )
        .except("all-secrets", "it keeps each cluster's keys in a namespace that it makes for that cluster")
}
