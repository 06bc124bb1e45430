//! One pass of a Machine: a host, a kubelet on it, and its node. And the same backwards.

mod drain;
mod joining;
mod provider;
mod record;

use clap::Args;
use drain::Manner;
use hosted_cluster_api::{HostedCluster, Machine, MachinePhase, Reference, SshHost, Version};
use joining::Joining;
pub use joining::{JOINERS, absent_is_fine};
pub use provider::{Join, Provider};
pub use record::state;
use windvane::{
    Credentials,
    k8s_openapi::{api::core::v1::NodeCondition, apimachinery::pkg::apis::meta::v1::Time},
    kube::{Api, Client, api::PropagationPolicy},
    prelude::*,
    serde_json::json,
    tracing,
};

use crate::{
    cluster::{self, KUBELET_SKEW, service_address},
    tenant::{self, briefly},
};

const SOON: Duration = Duration::from_secs(1);
/// A kubelet asks for its next serving certificate months before it needs that.
const NOW_AND_THEN: Duration = Duration::from_secs(300);
/// How long a node that has fallen silent keeps its pods' budgets from being overruled.
const SILENT_DRAIN: Duration = Duration::from_secs(60);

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
        if cx.deletion_policy() == Some(PropagationPolicy::Orphan) {
            return Ok(Next::Done);
        }
        cx.status(|status| *status = state(machine));
        let name = &machine.name_any();
        let provider = provider::of(machine, cx)?;
        let has_host = phase(cx) != MachinePhase::Pending || provider.find_own().await?;
        let ControlPlane { is_serving, is_ending } = ControlPlane::of(machine, cx).await?;
        let waited = |limit: Duration| {
            let deleted = [machine.metadata.deletion_timestamp.as_ref()].into_iter().flatten();
            deleted.map(|time| time.0 + limit).any(|end| end <= cx.now())
        };
        let cluster = &machine.spec.cluster_name;
        let client = if has_host && is_serving {
            match tenant::open(cx, cluster).await {
                Err(_) if is_ending => None,
                tenant => Some(tenant?.client()),
            }
        } else if has_host && !is_ending {
            return Err(Error::waiting(format_args!("HostedCluster {cluster} does not serve")));
        } else {
            None
        };

        if let Some(client) = client.as_ref().filter(|_| phase(cx) != MachinePhase::Releasing) {
            let drained = briefly(async {
                let node = Api::<Node>::all(client.clone()).get_opt(name).await?;
                let is_ready = node.as_ref().is_some_and(|node| trouble(node).is_none());
                let changed = node.as_ref().and_then(|node| readiness(node)?.last_transition_time.clone());
                let is_lost = !is_ready && changed.is_none_or(|since| since.0 + SILENT_DRAIN <= cx.now());
                let drained = drain::drain(
                    client.clone(),
                    name,
                    if is_ending { Manner::Delete } else { Manner::Evict },
                    !is_lost,
                )
                .await;
                if is_lost && waited(SILENT_DRAIN) { Ok(()) } else { drained }
            });
            let limit = machine
                .spec
                .worker
                .node_drain_timeout_seconds
                .map(|seconds| Duration::from_secs(seconds.into()));
            // A tenant cannot keep its cluster from being deleted.
            if !(limit.is_some_and(waited) || is_ending && waited(SILENT_DRAIN)) {
                drained.await?;
            }
        }
        if phase(cx) != MachinePhase::Releasing {
            tracing::info!(has_host, is_serving, is_ending, "the machine gives up its host");
            advance(machine, cx, MachinePhase::Releasing).await?;
        }
        provider.release().await?;
        if let Some(client) = client.filter(|_| !is_ending) {
            briefly(async {
                joining(machine, client.clone(), cx).withdraw_token().await?;
                absent_is_fine(Api::<Node>::all(client).delete(name, &Default::default()).await)
            })
            .await?;
        }
        Ok(Next::Done)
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
