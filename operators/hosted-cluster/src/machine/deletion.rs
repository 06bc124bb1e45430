//! Carrying out the [`plan_machine`] of a deleted Machine.

use hosted_cluster_api::{HostedCluster, Machine, MachinePhase, Reference};
use windvane::{
    kube::{Api, Client},
    prelude::*,
    tracing,
};

use super::{Cx, absent_is_fine, advance, drain::drain, joining, phase, provider, readiness, state, trouble};
use crate::{
    cluster,
    teardown::{MachineStep, ObservedMachine, SILENT_DRAIN, plan_machine},
    tenant::{self, briefly},
};

pub async fn clean_up(machine: &Machine, cx: &Cx) -> Result<Next> {
    let name = &machine.name_any();
    let (observed, client) = if cx.deletion_policy() == Some(PropagationPolicy::Orphan) {
        (ObservedMachine { is_orphaned: true, ..ObservedMachine::default() }, None)
    } else {
        observe(machine, cx).await?
    };
    let not_serving =
        || Error::waiting(format_args!("HostedCluster {} does not serve", machine.spec.cluster_name));
    let client = || client.clone().ok_or_else(not_serving);
    for step in plan_machine(observed) {
        match step {
            MachineStep::WaitForCluster => return Err(not_serving()),
            MachineStep::Drain(how) => briefly(drain(client()?, name, how)).await?,
            MachineStep::TryToDrain(how) => drop(briefly(drain(client()?, name, how)).await),
            MachineStep::ReleaseHost => {
                if !observed.is_releasing {
                    tracing::info!(?observed, "the machine gives up its host");
                    advance(machine, cx, MachinePhase::Releasing).await?;
                }
                provider::of(machine, cx)?.release().await?;
            }
            MachineStep::DeleteNode => {
                briefly(joining(machine, client()?, cx).withdraw_token()).await?;
                let nodes = Api::<Node>::all(client()?);
                briefly(async { absent_is_fine(nodes.delete(name, &Default::default()).await) }).await?;
            }
        }
    }
    Ok(Next::Done)
}

/// Also returns a client for the Machine's cluster, if that serves.
async fn observe(machine: &Machine, cx: &Cx) -> Result<(ObservedMachine, Option<Client>)> {
    cx.status(|status| *status = state(machine));
    let has_host = phase(cx) != MachinePhase::Pending || provider::of(machine, cx)?.find_own().await?;
    let ControlPlane { is_serving, is_ending } = ControlPlane::of(machine, cx).await?;
    let mut client = None;
    if has_host && is_serving {
        client = match tenant::open(cx, &machine.spec.cluster_name).await {
            Err(_) if is_ending => None,
            tenant => Some(tenant?.client()),
        };
    }
    let is_node_lost = match &client {
        // If the Node cannot be read, the drain fails too, and says why.
        Some(client) => briefly(is_node_lost(machine, client, cx)).await.unwrap_or(false),
        None => false,
    };
    let deleted_at = machine.metadata.deletion_timestamp.as_ref().map_or(cx.now(), |time| time.0);
    let observed = ObservedMachine {
        is_orphaned: false,
        has_host,
        is_releasing: phase(cx) == MachinePhase::Releasing,
        is_cluster_serving: client.is_some(),
        is_cluster_ending: is_ending,
        is_node_lost,
        deleted_for: cx.now().duration_since(deleted_at).try_into().unwrap_or_default(),
        drain_timeout: machine.spec.worker.node_drain_timeout_seconds.map(u64::from).map(Duration::from_secs),
    };
    Ok((observed, client))
}

async fn is_node_lost(machine: &Machine, client: &Client, cx: &Cx) -> Result<bool> {
    let Some(node) = Api::<Node>::all(client.clone()).get_opt(&machine.name_any()).await? else {
        return Ok(true);
    };
    let changed = readiness(&node).and_then(|ready| ready.last_transition_time.as_ref());
    Ok(trouble(&node).is_some() && changed.is_none_or(|since| since.0 + SILENT_DRAIN <= cx.now()))
}

/// The control plane that a deleted Machine has joined.
struct ControlPlane {
    is_serving: bool,
    /// Whether the control plane is gone, or is being deleted.
    is_ending: bool,
}

impl ControlPlane {
    async fn of(machine: &Machine, cx: &Cx) -> Result<Self> {
        const GONE: ControlPlane = ControlPlane { is_serving: false, is_ending: true };
        let name = &machine.spec.cluster_name;
        let own = cx.status(|status| status.cluster.clone());
        let is_another = |identity: Option<Reference>| identity.is_some() && identity != own;
        if let Some(cluster) = cx.get::<HostedCluster>(name).await? {
            if is_another(cluster::identity(&cluster)) {
                return Ok(GONE);
            }
            return Ok(Self {
                is_serving: tenant::is_serving(&cluster),
                is_ending: cluster::is_ending(&cluster),
            });
        }
        // The control plane of an orphaned cluster still runs, and its nodes are drained as usual.
        let namespace = cx.get::<Namespace>(tenant::namespace(name)).await?;
        let orphan = namespace.filter(|namespace| !namespace.is_deleted());
        match orphan.as_ref().and_then(cluster::identity_in) {
            Some(identity) if Some(&identity) == own.as_ref() => {
                Ok(Self { is_serving: true, is_ending: false })
            }
            _ => Ok(GONE),
        }
    }
}
