//! One pass of a HostedCluster: its keys, then etcd, then the programs, and then what is inside it.

mod addons;
mod deletion;
mod objects;
mod observe;
mod plan;
mod record;
mod revoke;
mod secrets;
mod service;

use addons::Addons;
pub use deletion::is_ending;
use etcd_api::EtcdCluster;
use hosted_cluster_api::{HostedCluster, Machine, MachineDeployment, Network, Snapshot};
pub use objects::service_address;
use objects::{API_SERVER, CONTROLLER_MANAGER, Objects};
use observe::{Address, MACHINES};
pub use plan::KUBELET_SKEW;
use record::{ClusterRecord, RestoreRecord, RestoreStage};
pub use record::{identity, identity_in};
use secrets::{Digests, Issuer};
use windvane::{
    Credentials, futures::future::try_join_all, k8s_openapi::api::core::v1::ServiceAccount, kube::Api,
    prelude::*, tracing,
};
use windvane_stateful::pods::{PodReading, Users, refusal};

use crate::{keys, tenant, vault};

/// The EtcdCluster's name.
pub const ETCD: &str = "etcd";
const RESTORE: &str = "restore";
/// Nothing watches what is inside a cluster, or what its name resolves to.
const ADDONS_AGAIN: Duration = Duration::from_secs(300);
/// How often a cluster that refuses its `restore` is reconciled, so that it goes on serving the data it has.
const REFUSED_AGAIN: Duration = Duration::from_secs(30);

pub struct Clusters {
    pub flags: Users,
}

type Cx = Context<Clusters>;

#[windvane::reconciler(
    owns(Deployment, optional(EtcdCluster), Namespace, PodDisruptionBudget, Secret, Service),
    reads(Pod),
    deletes(Machine, MachineDeployment)
)]
impl Reconciler for Clusters {
    type Resource = HostedCluster;

    async fn reconcile(&self, cluster: &HostedCluster, cx: &Context<Self>) -> Result<Next> {
        let objects = &Objects::new(cluster, &self.flags);
        if !cx.is_installed::<EtcdCluster>().await? {
            return Err(
                Error::waiting("the etcd operator is not installed").with_reason("EtcdOperatorMissing")
            );
        }
        let machines = &cx.list(Query::<Machine>::all().indexed(&MACHINES, &cluster.name_any())).await?;
        let record = &mut ClusterRecord::open(objects, machines, cx).await?;
        if record.network != cluster.spec.network {
            return Err(Error::invalid(format_args!(
                "the data in its namespace has the pods {} and the services {}: delete this HostedCluster with \
                 `--cascade=orphan`, and apply it with that network",
                record.network.pods, record.network.services
            ))
            .with_reason("NetworkRefused"));
        }
        let keys = &keys(objects, record, cx).await?;
        let address = &Address::of(cluster, service::apply(objects, record, cx).await?)?;
        let etcd = etcd(objects, record, cx).await?;
        let is_isolated = record.restore_stage() == RestoreStage::RevokingCredentials
            || observe::pods(cluster, cx)
                .await?
                .iter()
                .any(|pod| revoke::is_isolated(pod) && !pod.has_finished());
        let issuer = Issuer { cx, objects, keys, address, machines, is_isolated };
        let digests = issuer.provide().await?;
        cx.status(|status| {
            status.endpoint = address.outer.as_ref().map(observe::Outer::url);
            status.kubeconfig_secret =
                (address.outer.is_some() && !is_isolated).then(|| objects.kubeconfig());
        });
        let next = match etcd {
            Some(etcd) => serve(&issuer, &etcd, &digests, record).await,
            None => hibernate(objects, cx).await,
        };
        if next.as_ref().err().is_none_or(Error::is_waiting) {
            check_restore(objects, record, cx)?;
        }
        next
    }

    async fn cleanup(&self, cluster: &HostedCluster, cx: &Context<Self>) -> Result<Next> {
        deletion::clean_up(cluster, cx).await
    }
}

/// New ones, or those of the backup. The record says that there are some before any data depends on them.
async fn keys(objects: &Objects<'_>, record: &mut ClusterRecord, cx: &Cx) -> Result<Credentials> {
    let now = cx.now();
    let restored = if record.keys_made { None } else { begin_restore(objects, record, cx).await? };
    let make = move || restored.map_or_else(|| keys::generate(now), Ok);
    let secret = (&*objects.namespace, keys::SECRET);
    let keys = cx.credentials(secret).generate(keys::ALL, make).in_use(record.keys_made).await?;
    if !record.keys_made {
        // From here on the API server refuses a change of `restore`, so there must have been none meanwhile.
        cx.checkpoint().await?;
        record.update(objects, cx, |record| record.keys_made = true).await?;
        cx.checkpoint().await?;
    }
    Ok(keys)
}

/// Records the backup that a new cluster starts from, if any, and returns the keys that the cluster gets.
async fn begin_restore(
    objects: &Objects<'_>,
    record: &mut ClusterRecord,
    cx: &Cx,
) -> Result<Option<[Vec<u8>; 6]>> {
    let spec = &objects.cluster.spec;
    let name = objects.cluster.name_any();
    let restored = match &spec.restore {
        Some(restore) => {
            Some((restore, vault::Opened::new(&restore.from, cx).await?.read(&restore.file).await?))
        }
        None => None,
    };
    let contents = restored.as_ref().map(|(_, contents)| contents);
    if let Some(Network { pods, services }) =
        contents.map(|contents| &contents.network).filter(|network| **network != spec.network)
    {
        return Err(Error::invalid(format_args!(
            "its network must be the backup's, with pods {pods} and services {services}"
        )));
    }
    // Keys from a reconcile that was cut off may be those of another `restore`. No data depends on them yet.
    if let Some(contents) = contents
        && let Some(secret) = cx.fetch::<Secret>((&*objects.namespace, keys::SECRET)).await?
        && !contents.has_given(&name, &secret.clone().into())
    {
        tracing::info!(snapshot = contents.snapshot, "deleting unused keys that are not those of the backup");
        cx.delete(&secret).await?;
        return Err(Error::poll("its keys are being restored", Duration::ZERO));
    }
    let restore = restored.as_ref().map(|(restore, contents)| RestoreRecord {
        file: Some(restore.file.clone()),
        snapshot: Snapshot { from: vault::as_lent(&restore.from, RESTORE), file: contents.snapshot.clone() },
        stage: if contents.is_of(&name) {
            RestoreStage::RemovingNodes
        } else {
            RestoreStage::RevokingCredentials
        },
    });
    let change = |record: &mut ClusterRecord| {
        record.api_server_version = contents.map(|contents| contents.version);
        record.restore = restore;
    };
    record.update(objects, cx, change).await?;
    contents.map(|contents| contents.keys_for(&name, cx.now())).transpose()
}

/// Fails if `spec.restore` names a backup that the data did not come from. The API server cannot refuse that when
/// the HostedCluster is re-created over a namespace that has data.
fn check_restore(objects: &Objects<'_>, record: &ClusterRecord, cx: &Cx) -> Result<()> {
    let Some(wanted) = &objects.cluster.spec.restore else { return Ok(()) };
    if record.restore.as_ref().is_some_and(|restore| restore.file.as_ref() == Some(&wanted.file)) {
        return Ok(());
    }
    cx.wake_by(cx.now() + REFUSED_AGAIN);
    Err(Error::invalid(format_args!(
        "the namespace {} has data that is not from {}: remove `restore` to keep that data, or delete this \
         HostedCluster with its data and apply it again",
        objects.namespace, wanted.file
    ))
    .with_reason("RestoreRefused"))
}

/// None if it is to hibernate.
async fn etcd(objects: &Objects<'_>, record: &ClusterRecord, cx: &Cx) -> Result<Option<EtcdCluster>> {
    let spec = &objects.cluster.spec;
    if spec.hibernate {
        return Ok(None);
    }
    if let Some(restore) = spec.restore.as_ref().filter(|_| record.restore_stage() != RestoreStage::Finished)
    {
        vault::lend(&restore.from, &objects.namespace, RESTORE, cx).await?;
    }
    let snapshot = record.restore.as_ref().map(|restore| restore.snapshot.clone());
    cx.apply(objects.etcd(snapshot)?).await.map(Some)
}

fn report_replicas(api_server: Option<&Deployment>, cx: &Cx) {
    let existing = api_server.and_then(|deployment| deployment.status.as_ref()?.replicas);
    cx.status(|status| {
        status.replicas = existing.unwrap_or(0).try_into().unwrap_or(u8::MAX);
        status.ready_replicas =
            api_server.map_or(0, |deployment| deployment.ready_replicas().try_into().unwrap_or(u8::MAX));
    });
}

async fn serve(
    issuer: &Issuer<'_>,
    etcd: &EtcdCluster,
    digests: &Digests,
    record: &mut ClusterRecord,
) -> Result<Next> {
    let Issuer { cx, objects, address, machines, is_isolated, .. } = *issuer;
    let (cluster, namespace) = (objects.cluster, &*objects.namespace);
    cx.remove_condition("Hibernating");
    let pods = observe::pods(cluster, cx).await?;
    let live = cx.child::<Deployment>((namespace, API_SERVER)).await?;
    let servers = Vec::from_iter(pods.iter().filter(|pod| is_of(pod, API_SERVER)));
    let served = servers.iter().filter(|pod| pod.is_ready()).filter_map(|pod| observe::version(*pod)).max();
    report_replicas(live.as_ref(), cx);
    let served = served.max(record.api_server_version);
    record.update(objects, cx, |record| record.api_server_version = served).await?;
    // A pod that is leaving still answers those who are connected to it.
    let api_servers = live.as_ref().filter(|live| live.is_ready()).and_then(observe::version);
    let api_servers = api_servers
        .filter(|all| servers.iter().all(|pod| pod.has_finished() || observe::version(*pod) == Some(*all)));
    let seen = plan::Observed {
        served,
        api_servers,
        followers: cx
            .child::<Deployment>((namespace, CONTROLLER_MANAGER))
            .await?
            .as_ref()
            .and_then(observe::version),
        reached: record.version,
        oldest_kubelet: machines.iter().map(|machine| machine.spec.worker.version).min(),
    };
    let versions = plan::versions(cluster.spec.version, seen);

    let Some(binding) = etcd.status.as_ref().and_then(|status| status.binding.as_ref()) else {
        return Err(match etcd.status {
            None => Error::waiting("the etcd operator has not taken up its EtcdCluster: is it running?"),
            Some(_) => Error::waiting(etcd.why_not_ready()),
        });
    };
    // The first member answers by its own name before the Service leads to it. To name the others too would
    // restart the API servers whenever etcd is scaled.
    let ways = Credentials::from(cx.require::<Secret>((namespace, &*binding.name)).await?);
    let first = ways.text("endpoints")?.split(',').next().unwrap_or_default();
    let endpoints = format!("{first},{}", ways.text("uri")?);
    let is_revoking = record.restore_stage() == RestoreStage::RevokingCredentials;
    let api_server =
        objects.api_server(versions.api_server, &digests.api_server, &binding.name, &endpoints, is_revoking);
    let mut wanted = vec![api_server];
    // An isolated API server would admit the controllers' pods without the tenant's policies.
    if !is_isolated {
        wanted.push(objects.controller_manager(versions.followers, &digests.controller_manager));
        wanted.push(objects.scheduler(versions.followers, &digests.scheduler));
    }
    let deployments =
        try_join_all(wanted.into_iter().map(|deployment| cx.apply(deployment).into_future())).await?;
    cx.apply(objects.budget()).await?;
    cx.prune().await?;

    if let Some(deployment) = deployments.iter().find(|deployment| !deployment.is_ready()) {
        let name = deployment.name_any();
        return Ok(Next::wait(match obstacle(deployment, &pods) {
            _ if !etcd.is_ready() => etcd.why_not_ready(),
            Some(why) => format!("{name}: {why}"),
            None => format!("{name} is starting"),
        }));
    }
    if is_revoking {
        let tenant = tenant::open(cx, &cluster.name_any()).await?;
        tenant::briefly(revoke::revoke_credentials(tenant.client())).await?;
        record.update(objects, cx, |record| record.set_restore_stage(RestoreStage::RemovingNodes)).await?;
        cx.event(
            "CredentialsRevoked",
            "the tokens of the original cluster were removed from the restored data",
        );
        return Ok(Next::poll("its API servers are being restarted", Duration::ZERO));
    }
    if is_isolated {
        return Ok(Next::wait("its API servers are being restarted"));
    }
    let Some(outer) = &address.outer else { return Ok(Next::wait("its load balancer has no address")) };
    let tenant = tenant::open(cx, &cluster.name_any()).await?;
    if record.restore_stage() == RestoreStage::RemovingNodes {
        // They were the original's, and would keep their pods from going elsewhere. No machine has joined yet.
        let nodes = Api::<Node>::all(tenant.client());
        tenant::briefly(async {
            Ok(nodes.delete_collection(&Default::default(), &Default::default()).await?)
        })
        .await?;
        record.update(objects, cx, |record| record.set_restore_stage(RestoreStage::Finished)).await?;
    }
    if api_servers == Some(versions.followers) {
        record.update(objects, cx, |record| record.version = api_servers).await?;
    }
    tenant::briefly(async {
        Addons::new(objects, outer, versions.followers).await?.apply(tenant.client()).await
    })
    .await?;
    // No pod is admitted until the controller-manager has come so far.
    let accounts = Api::<ServiceAccount>::namespaced(tenant.client(), "kube-system");
    if tenant::briefly(async { Ok(accounts.get_metadata_opt("default").await?) }).await?.is_none() {
        return Ok(Next::poll("its controllers are starting", Duration::from_millis(500)));
    }
    match versions.refusal {
        Some(why) => {
            cx.wake_by(cx.now() + ADDONS_AGAIN);
            Err(Error::invalid(why).with_reason("VersionRefused"))
        }
        None if record.version == Some(cluster.spec.version) => Ok(Next::After(ADDONS_AGAIN)),
        None => Ok(Next::poll("it is being upgraded", Duration::from_secs(2))),
    }
}

/// etcd goes last. Its volumes and its authority are retained, and the next EtcdCluster takes them back.
async fn hibernate(objects: &Objects<'_>, cx: &Cx) -> Result<Next> {
    cx.status(|status| (status.replicas, status.ready_replicas) = (0, 0));
    let pods = observe::pods(objects.cluster, cx).await?;
    if !pods.is_empty() {
        cx.keep::<EtcdCluster>((&*objects.namespace, ETCD))?;
    }
    cx.prune().await?;
    let is_asleep = pods.is_empty()
        && cx.fetch_list(Query::<Pod>::all().in_namespace(&objects.namespace)).await?.is_empty();
    cx.condition("Hibernating", is_asleep, if is_asleep { "Asleep" } else { "Stopping" }, "");
    Ok(if is_asleep { Next::Done } else { Next::poll("its pods are stopping", Duration::from_secs(1)) })
}

fn is_of(pod: &Pod, program: &str) -> bool {
    pod.labels().get("app.kubernetes.io/component").is_some_and(|component| component == program)
}

fn obstacle(deployment: &Deployment, pods: &[Pod]) -> Option<String> {
    refusal(deployment)
        .or_else(|| pods.iter().filter(|pod| is_of(pod, &deployment.name_any())).find_map(Pod::obstacle))
}
