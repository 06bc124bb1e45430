//! Carrying out the [`plan_cluster`] of a deleted HostedCluster.

use hosted_cluster_api::{HostedCluster, Machine, MachineDeployment};
use windvane::{prelude::*, tracing};

use super::{API_SERVER, Cx, MACHINES, observe, report_replicas};
use crate::{
    teardown::{ClusterStep, ObservedCluster, plan_cluster},
    tenant,
};

/// The condition of a cluster that is being deleted together with its control plane.
const DELETING: &str = "Deleting";

/// Whether a cluster is being deleted together with its control plane, which an orphaned cluster is not.
pub fn is_ending(cluster: &HostedCluster) -> bool {
    cluster.is_deleted() && cluster.status.iter().any(|status| status.condition(DELETING).is_some())
}

pub async fn clean_up(cluster: &HostedCluster, cx: &Cx) -> Result<Next> {
    let name = cluster.name_any();
    let mut machine_deployments = cx.list(Query::<MachineDeployment>::all()).await?;
    machine_deployments.retain(|deployment| deployment.spec.cluster_name == name && !deployment.is_deleted());
    let machines = cx.fetch_list(Query::<Machine>::all().indexed(&MACHINES, &name)).await?;
    let namespace = cx.child::<Namespace>(tenant::namespace(&name)).await?;
    let observed = ObservedCluster {
        is_orphaned: cx.deletion_policy() == Some(PropagationPolicy::Orphan),
        has_machine_deployment: !machine_deployments.is_empty(),
        machine: machines.first().map(ResourceExt::name_any),
        has_control_plane_pod: !observe::pods(cluster, cx).await?.is_empty(),
        has_namespace: namespace.is_some(),
    };
    for step in plan_cluster(&observed) {
        match step {
            ClusterStep::MarkDeleting => {
                // The Machines read these two, to know whether and how their nodes can be drained.
                let api_server = cx.child::<Deployment>((&*tenant::namespace(&name), API_SERVER)).await?;
                report_replicas(api_server.as_ref(), cx);
                cx.condition(DELETING, true, "Deleted", "");
                cx.checkpoint().await?;
            }
            ClusterStep::DeleteMachines => {
                for deployment in &machine_deployments {
                    cx.delete(deployment).await?;
                }
                for machine in machines.iter().filter(|machine| !machine.is_deleted()) {
                    cx.delete(machine).await?;
                }
            }
            ClusterStep::WaitForMachines => {
                let message = match &observed.machine {
                    Some(machine) => format!("Machine {machine} is being released"),
                    None => "its MachineDeployments are being deleted".to_owned(),
                };
                return Ok(Next::poll(message, Duration::from_secs(2)));
            }
            ClusterStep::DeleteControlPlane => {
                cx.status(|status| (status.replicas, status.ready_replicas) = (0, 0));
                for deployment in cx.children::<Deployment>().await? {
                    cx.delete(&deployment).await?;
                }
            }
            ClusterStep::WaitForControlPlane => return Ok(Next::wait("its programs are stopping")),
            ClusterStep::DeleteNamespace => {
                if let Some(namespace) = namespace.filter(|namespace| !namespace.is_deleted()) {
                    tracing::info!(?observed, "deleting the namespace, with the cluster's data and keys");
                    cx.delete(&namespace).await?;
                }
                return Ok(Next::wait("its namespace is being deleted"));
            }
        }
    }
    Ok(Next::Done)
}
