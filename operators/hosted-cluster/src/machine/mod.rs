//! One pass of a Machine: a host, a kubelet on it, and its node. And the same backwards.

mod deletion;
mod drain;
mod joining;
mod provider;
mod record;

use clap::Args;
use hosted_cluster_api::{HostedCluster, Machine, MachinePhase, SshHost, Version};
use joining::Joining;
pub use joining::{JOINERS, absent_is_fine};
pub use provider::{Join, Provider};
pub use record::state;
use windvane::{
    Credentials,
    k8s_openapi::{api::core::v1::NodeCondition, apimachinery::pkg::apis::meta::v1::Time},
    kube::Client,
    prelude::*,
    serde_json::json,
};

use crate::{
    cluster::{self, KUBELET_SKEW, service_address},
    tenant::{self, briefly},
};

const SOON: Duration = Duration::from_secs(1);
/// A kubelet asks for its next serving certificate months before it needs that.
const NOW_AND_THEN: Duration = Duration::from_secs(300);

#[derive(Args)]
pub struct MachineFlags {
    /// Where hosts download `v<version>/bin/linux/<architecture>/kubelet` from, and its `.sha256`
    #[arg(
        long,
        env = "WINDVANE_KUBERNETES_RELEASES",
        default_value = "https://dl.k8s.io/release",
        value_name = "URL"
    )]
    kubernetes_releases: String,
}

pub struct Machines {
    pub flags: MachineFlags,
}

pub type Cx = Context<Machines>;

#[windvane::reconciler(reads(HostedCluster, Namespace, Secret, SshHost))]
impl Reconciler for Machines {
    type Resource = Machine;

    async fn reconcile(&self, machine: &Machine, cx: &Context<Self>) -> Result<Next> {
        cx.status(|status| *status = state(machine));
        record::save(machine, cx).await?;
        // Only what is seen through an API that answers counts against a node.
        let unready_since = cx.status(|status| status.not_ready_since.take()).unwrap_or(Time(cx.now()));
        let is_unready = || cx.status(|status| status.not_ready_since = Some(unready_since.clone()));
        let (name, cluster) =
            (&machine.name_any(), &cx.require::<HostedCluster>(&machine.spec.cluster_name).await?);
        let identity = cluster::identity(cluster).ok_or_else(|| Error::waiting(cluster.why_not_ready()))?;
        if cx.status(|status| *status.cluster.get_or_insert(identity.clone()) != identity) {
            return Err(Error::invalid(format_args!(
                "it belongs to an earlier HostedCluster {}: restore that cluster with its namespace, or delete \
                 this Machine to have its host wiped",
                identity.name
            ))
            .with_reason("ClusterReplaced"));
        }
        let provider = provider::of(machine, cx)?;
        let has_host = phase(cx) != MachinePhase::Pending || provider.find_own().await?;
        if !tenant::is_serving(cluster) {
            return Err(Error::waiting(format_args!("HostedCluster {} does not serve", cluster.name_any())));
        }
        let tenant = tenant::open(cx, &cluster.name_any()).await?;
        if phase(cx) == MachinePhase::Pending {
            admit(cluster, machine.spec.worker.version)?;
            let node = briefly(tenant.get::<Node>(name)).await?;
            match node.filter(|node| kubelet_version(node).is_some()) {
                Some(node) => take_over_node(machine, cluster, &node, has_host, cx).await?,
                None => {
                    provider.acquire().await?;
                    advance(machine, cx, MachinePhase::Provisioning).await?;
                }
            }
        }
        let joining = joining(machine, tenant.client(), cx);
        if phase(cx) == MachinePhase::Provisioning {
            let token = briefly(joining.token()).await?;
            cx.conceal(&token);
            let (join, endpoint) = self.join(machine, cluster, &token, cx).await?;
            is_unready();
            let addresses = provider.install(&join).await?;
            cx.status(|status| (status.addresses, status.endpoint) = (addresses, Some(endpoint)));
            advance(machine, cx, MachinePhase::Provisioned).await?;
        }

        let addresses = cx.status(|status| status.addresses.clone());
        let (has_asked, node) =
            briefly(async { Ok((joining.approve(&addresses).await?, tenant.get::<Node>(name).await?)) })
                .await?;
        let Some(node) = node.filter(|_| has_asked || phase(cx) == MachinePhase::Running) else {
            is_unready();
            return Ok(Next::poll("its kubelet has not joined", SOON));
        };
        if phase(cx) == MachinePhase::Provisioned {
            briefly(joining.withdraw_token()).await?;
            advance(machine, cx, MachinePhase::Running).await?;
        }
        let labels = machine.spec.worker.node_labels.iter().flatten();
        briefly(tenant.edit::<Node>(name, |_| {
            labels.clone().fold(Fields::new(), |all, (key, value)| all.label(key, value))
        }))
        .await?;
        match trouble(&node) {
            Some(why) => {
                // No other host would have the network that the tenant has yet to install.
                if !why.contains("NetworkPluginNotReady") {
                    is_unready();
                }
                Ok(Next::wait(format_args!("its node is not Ready: {why}")))
            }
            None => Ok(Next::After(NOW_AND_THEN)),
        }
    }

    async fn cleanup(&self, machine: &Machine, cx: &Context<Self>) -> Result<Next> {
        deletion::clean_up(machine, cx).await
    }
}

impl Machines {
    /// With the URL that it has.
    async fn join(
        &self,
        machine: &Machine,
        cluster: &HostedCluster,
        token: &str,
        cx: &Cx,
    ) -> Result<(Join, String)> {
        let endpoint = cluster.status.as_ref().and_then(|status| status.endpoint.clone());
        let (endpoint, name) =
            (endpoint.ok_or_else(|| Error::waiting(cluster.why_not_ready()))?, cluster.name_any());
        let own =
            Credentials::from(cx.require::<Secret>((&*tenant::namespace(&name), tenant::SECRET)).await?);
        let settings = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "clusterDNS": [service_address(&cluster.spec.network, 10)?], "clusterDomain": "cluster.local",
            "rotateCertificates": true, "serverTLSBootstrap": true, "failSwapOn": false,
        });
        let join = Join {
            node: machine.name_any(),
            version: machine.spec.worker.version,
            releases: self.flags.kubernetes_releases.trim_end_matches('/').into(),
            authority: own.text("ca.crt")?.into(),
            kubeconfig: tenant::kubeconfig(&name, &endpoint, own.text("ca.crt")?, json!({"token": token})),
            settings: settings.to_string(),
        };
        Ok((join, endpoint))
    }
}

/// Takes back a Node that has joined already, for a Machine that was re-created without its record. The Machine
/// must not get another host, since two kubelets would then share one Node.
async fn take_over_node(
    machine: &Machine,
    cluster: &HostedCluster,
    node: &Node,
    has_host: bool,
    cx: &Cx,
) -> Result<()> {
    let provider = provider::of(machine, cx)?;
    let reported = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    let reported = Vec::from_iter(reported.filter_map(|address| address.address.parse().ok()));
    if !has_host && !provider.find_at(&reported).await? {
        return Err(Error::waiting(
            "its cluster has a Node of this name, and no SshHost has that Node's host: restore the SshHost or \
             apply it again, or delete the Node to have another host used",
        )
        .with_reason("NodeExists"));
    }
    let Some(addresses) = provider.installed().await? else {
        return advance(machine, cx, MachinePhase::Provisioning).await;
    };
    let running = kubelet_version(node).and_then(|version| version.parse::<Version>().ok());
    if let Some(running) = running.filter(|running| *running != machine.spec.worker.version) {
        return Err(Error::invalid(format_args!(
            "its host runs the kubelet {running}: delete this Machine to have the node replaced, or orphan it and \
             apply it with that version"
        ))
        .with_reason("VersionRefused"));
    }
    cx.status(|status| {
        status.addresses = addresses;
        status.endpoint = cluster.status.as_ref().and_then(|status| status.endpoint.clone());
    });
    advance(machine, cx, MachinePhase::Running).await
}

/// `None` for a Node that no kubelet has registered.
fn kubelet_version(node: &Node) -> Option<&str> {
    Some(&*node.status.as_ref()?.node_info.as_ref()?.kubelet_version).filter(|version| !version.is_empty())
}

fn joining<'a>(machine: &'a Machine, client: Client, cx: &Cx) -> Joining<'a> {
    Joining { machine, id: cx.status(|status| status.id.clone()).unwrap_or_default(), client }
}

/// Waits until the version skew policy lets a kubelet join.
pub fn admit(cluster: &HostedCluster, kubelet: Version) -> Result<()> {
    match cluster.status.as_ref().and_then(|status| status.version).filter(|_| !cluster.is_deleted()) {
        None => Err(Error::waiting(cluster.why_not_ready())),
        Some(plane) if kubelet.minor > plane.minor => {
            Err(Error::waiting(format_args!("the control plane is at {plane}, and no kubelet may be newer")))
        }
        Some(plane) if kubelet.minor + KUBELET_SKEW < plane.minor => {
            Err(Error::invalid(format_args!("{kubelet} is too old for a control plane of {plane}")))
        }
        Some(_) => Ok(()),
    }
}

fn phase(cx: &Cx) -> MachinePhase {
    cx.status(|status| status.phase)
}

async fn advance(machine: &Machine, cx: &Cx, phase: MachinePhase) -> Result<()> {
    cx.status(|status| status.phase = phase);
    cx.checkpoint().await?;
    record::save(machine, cx).await
}

fn readiness(node: &Node) -> Option<&NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")
}

/// Why it is not Ready.
fn trouble(node: &Node) -> Option<String> {
    match readiness(node) {
        Some(ready) if ready.status == "True" => None,
        ready => Some(ready.and_then(|ready| ready.message.clone()).unwrap_or_default()),
    }
}
