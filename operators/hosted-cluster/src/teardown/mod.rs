//! What happens, and in which order, when a HostedCluster, a Machine or an SshHost is deleted. Nothing here does I/O.

#[cfg(test)]
mod tests;

use std::time::Duration;

/// For how long a drain is tried on a node that has fallen silent, or in a cluster that is being deleted.
pub const SILENT_DRAIN: Duration = Duration::from_secs(60);

/// A deleted HostedCluster.
#[derive(Clone, Debug)]
pub struct ObservedCluster {
    /// Whether it was deleted with `--cascade=orphan`.
    pub is_orphaned: bool,
    /// Whether it has a MachineDeployment that has not been deleted, and so may still create Machines.
    pub has_machine_deployment: bool,
    /// The name of one of its Machines.
    pub machine: Option<String>,
    pub has_control_plane_pod: bool,
    pub has_namespace: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ClusterStep {
    /// Say in the status that the control plane is being deleted, which the Machines read.
    MarkDeleting,
    /// Delete the MachineDeployments and the Machines.
    DeleteMachines,
    WaitForMachines,
    DeleteControlPlane,
    WaitForControlPlane,
    /// Delete the namespace, with etcd's volumes and the cluster's keys, and wait until it is gone.
    DeleteNamespace,
}

pub fn plan_cluster(observed: &ObservedCluster) -> Vec<ClusterStep> {
    use ClusterStep::*;
    if observed.is_orphaned {
        Vec::new()
    } else if observed.has_machine_deployment || observed.machine.is_some() {
        // Nodes can be drained only while the control plane runs.
        vec![MarkDeleting, DeleteMachines, WaitForMachines]
    } else if observed.has_control_plane_pod {
        // An API server that loses its etcd first takes its whole grace period to stop.
        vec![MarkDeleting, DeleteControlPlane, WaitForControlPlane]
    } else if observed.has_namespace {
        vec![MarkDeleting, DeleteControlPlane, DeleteNamespace]
    } else {
        Vec::new()
    }
}

/// A deleted Machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct ObservedMachine {
    pub is_orphaned: bool,
    pub has_host: bool,
    /// Whether it has already given up its host.
    pub is_releasing: bool,
    /// Whether the operator has a client for the control plane that the Machine has joined.
    pub is_cluster_serving: bool,
    /// Whether that control plane is gone, or is being deleted.
    pub is_cluster_ending: bool,
    /// Whether its node has not been Ready for [`SILENT_DRAIN`].
    pub is_node_lost: bool,
    pub deleted_for: Duration,
    /// The spec's `nodeDrainTimeoutSeconds`.
    pub drain_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MachineStep {
    WaitForCluster,
    /// Move the node's pods away, and wait until they are gone.
    Drain(Drain),
    /// Try that once more, and go on whatever the result.
    TryToDrain(Drain),
    /// Have the host wiped.
    ReleaseHost,
    /// Delete the Node and its bootstrap token in the hosted cluster.
    DeleteNode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drain {
    /// When the whole cluster is deleted, no PodDisruptionBudget could ever be met.
    pub respects_budgets: bool,
    /// A lost node never reports that a pod has ended, so there it is enough that each pod is deleted.
    pub is_node_lost: bool,
}

pub fn plan_machine(observed: ObservedMachine) -> Vec<MachineStep> {
    let ObservedMachine { is_cluster_ending, is_node_lost, deleted_for, .. } = observed;
    if observed.is_orphaned {
        return Vec::new();
    }
    if !observed.has_host || is_cluster_ending && !observed.is_cluster_serving {
        return vec![MachineStep::ReleaseHost];
    }
    if !observed.is_cluster_serving {
        return vec![MachineStep::WaitForCluster];
    }
    let drain = Drain { respects_budgets: !is_cluster_ending, is_node_lost };
    // A tenant cannot keep its cluster from being deleted.
    let has_timed_out = observed.drain_timeout.is_some_and(|timeout| deleted_for >= timeout)
        || (is_node_lost || is_cluster_ending) && deleted_for >= SILENT_DRAIN;
    let mut steps = Vec::new();
    if !observed.is_releasing {
        steps.push(if has_timed_out { MachineStep::TryToDrain(drain) } else { MachineStep::Drain(drain) });
    }
    steps.push(MachineStep::ReleaseHost);
    if !is_cluster_ending {
        steps.push(MachineStep::DeleteNode);
    }
    steps
}

/// A deleted SshHost.
#[derive(Clone, Copy, Debug, Default)]
pub struct ObservedHost {
    pub is_orphaned: bool,
    /// Whether its record names a Machine.
    pub is_held: bool,
    /// Whether that Machine exists, and may have pods on the host.
    pub is_machine_present: bool,
    /// Whether it still has a kubelet's files.
    pub is_dirty: bool,
    /// Whether a tenant has had root on it since it was last installed.
    pub has_tenant: bool,
    /// Whether this reconcile has already tried to reach the host. One that does not answer is given up.
    pub was_visited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostStep {
    Keep,
    WaitForMachine,
    /// End the Machine's use of the host.
    Release,
    /// Check the record against the host, and wipe the host if that is due.
    Visit,
    /// Without its record, the host would count as fresh if it were added again.
    WaitForReinstall,
    DeleteRecord,
}

pub fn plan_host(observed: ObservedHost) -> HostStep {
    match observed {
        ObservedHost { is_orphaned: true, .. } => HostStep::Keep,
        ObservedHost { is_held: true, is_machine_present: true, .. } => HostStep::WaitForMachine,
        ObservedHost { is_held: true, .. } => HostStep::Release,
        _ if !observed.was_visited && (observed.is_dirty || !observed.has_tenant) => HostStep::Visit,
        ObservedHost { has_tenant: true, .. } => HostStep::WaitForReinstall,
        _ => HostStep::DeleteRecord,
    }
}
