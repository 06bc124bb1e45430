//! One pass of a HostedCluster: its keys, then etcd, then the programs, and then what is inside it.

mod addons;
mod objects;
mod observe;
mod plan;
mod secrets;

use addons::Addons;
use etcd_api::EtcdCluster;
use hosted_cluster_api::{HostedCluster, Machine, MachineDeployment, Snapshot};
pub use objects::service_address;
use objects::{API_SERVER, CONTROLLER_MANAGER, Objects};
use observe::{Address, MACHINES};
pub use plan::KUBELET_SKEW;
use secrets::{Digests, Issuer};
use windvane::{Credentials, k8s_openapi::api::core::v1::ServiceAccount, kube::Api, prelude::*};
use windvane_stateful::pods::{PodReading, Users, refusal};

use crate::{keys, tenant, vault};

/// The EtcdCluster's name.
pub const ETCD: &str = "etcd";
const RESTORE: &str = "restore";
/// Nothing watches what is inside a cluster, or what its name resolves to.
const ADDONS_AGAIN: Duration = Duration::from_secs(300);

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
        cx.apply(objects.own_namespace()).await?;
        cx.status(|status| status.namespace = Some(objects.namespace.clone()));
        let keys = &keys(objects, cx).await?;
        let (service, etcd) = tokio::try_join!(cx.apply(objects.service()).into_future(), etcd(objects, cx))?;
        let address = &Address::of(cluster, service)?;
        let machines = &cx.list(Query::<Machine>::all().indexed(&MACHINES, &cluster.name_any())).await?;
        let digests = Issuer { cx, objects, keys, address, machines }.provide().await?;
        cx.status(|status| {
            status.endpoint = address.outer.as_ref().map(observe::Outer::url);
            status.kubeconfig_secret = address.outer.as_ref().map(|_| objects.kubeconfig());
        });
        match etcd {
            Some(etcd) => serve(objects, &etcd, address, &digests, machines, cx).await,
            None => hibernate(objects, cx).await,
        }
    }

    async fn cleanup(&self, cluster: &HostedCluster, cx: &Context<Self>) -> Result<Next> {
        let name = cluster.name_any();
        for deployment in cx.list(Query::<MachineDeployment>::all()).await? {
            if deployment.spec.cluster_name == name && !deployment.is_deleted() {
                cx.delete(&deployment).await?;
            }
        }
        let machines = cx.fetch_list(Query::<Machine>::all().indexed(&MACHINES, &name)).await?;
        for machine in machines.iter().filter(|machine| !machine.is_deleted()) {
            cx.delete(machine).await?;
        }
        if let Some(machine) = machines.first() {
            return Ok(Next::poll(
                format_args!("Machine {} is being released", machine.name_any()),
                Duration::from_secs(2),
            ));
        }
        cx.status(|status| (status.replicas, status.ready_replicas) = (0, 0));
        // An API server that loses its etcd first takes all its time of grace to stop.
        for deployment in cx.children::<Deployment>().await? {
            cx.delete(&deployment).await?;
        }
        if !observe::pods(cluster, cx).await?.is_empty() {
            return Ok(Next::wait("its programs are stopping"));
        }
        let Some(namespace) = cx.child::<Namespace>(tenant::namespace(&name)).await? else {
            return Ok(Next::Done);
        };
        cx.delete(&namespace).await.and(Ok(Next::wait("its namespace is being deleted")))
    }
}

/// New ones, or those of the backup. The status says that there are some before any data depends on them.
async fn keys(objects: &Objects<'_>, cx: &Cx) -> Result<Credentials> {
    let (spec, keys_made, now) = (&objects.cluster.spec, cx.status(|status| status.keys_made), cx.now());
    let (key, mut restored) = ((&*objects.namespace, keys::SECRET), None);
    if !keys_made {
        let contents = match &spec.restore {
            Some(restore) => {
                Some((restore, vault::Opened::new(&restore.from, cx).await?.read(&restore.file).await?))
            }
            None => None,
        };
        if let Some((_, contents)) =
            contents.as_ref().filter(|(_, contents)| contents.network != spec.network)
        {
            let (pods, services) = (&contents.network.pods, &contents.network.services);
            return Err(Error::invalid(format_args!(
                "its network must be the backup's, with pods {pods} and services {services}"
            )));
        }
        // Keys from a pass that was cut off may be those of another `restore`.
        if let Some(secret) = cx.child::<Secret>(key).await?
            && let Some((_, contents)) = &contents
            && Credentials::from(secret.clone()).text(keys::ALL[0]).ok() != Some(&contents.keys[0])
        {
            return cx
                .delete(&secret)
                .await
                .and(Err(Error::poll("its keys are being restored", Duration::ZERO)));
        }
        cx.status(|status| {
            status.api_server_version = contents.as_ref().map(|(_, contents)| contents.version);
            status.restored_from = contents.as_ref().map(|(restore, contents)| Snapshot {
                from: vault::as_lent(&restore.from, RESTORE),
                file: contents.snapshot.clone(),
            });
        });
        restored = contents.map(|(_, contents)| contents.keys.map(String::into_bytes));
    }
    let make = move || restored.map_or_else(|| keys::generate(now), Ok);
    let keys = cx.credentials(key).generate(keys::ALL, make).in_use(keys_made).await?;
    if !keys_made {
        cx.status(|status| status.keys_made = true);
        cx.checkpoint().await?;
    }
    Ok(keys)
}

/// None if it is to hibernate.
async fn etcd(objects: &Objects<'_>, cx: &Cx) -> Result<Option<EtcdCluster>> {
    let spec = &objects.cluster.spec;
    if spec.hibernate {
        return Ok(None);
    }
    if let Some(restore) = spec.restore.as_ref().filter(|_| cx.status(|status| status.version.is_none())) {
        vault::lend(&restore.from, &objects.namespace, RESTORE, cx).await?;
    }
    cx.apply(objects.etcd(cx.status(|status| status.restored_from.clone()))?).await.map(Some)
}

async fn serve(
    objects: &Objects<'_>,
    etcd: &EtcdCluster,
    address: &Address,
    digests: &Digests,
    machines: &[Machine],
    cx: &Cx,
) -> Result<Next> {
    let (cluster, namespace) = (objects.cluster, &*objects.namespace);
    cx.remove_condition("Hibernating");
    let pods = observe::pods(cluster, cx).await?;
    let live = cx.child::<Deployment>((namespace, API_SERVER)).await?;
    let servers = Vec::from_iter(pods.iter().filter(|pod| is_of(pod, API_SERVER)));
    let served = servers.iter().filter(|pod| pod.is_ready()).filter_map(|pod| observe::version(*pod)).max();
    let (served, reached) = cx.status(|status| {
        let existing = live.as_ref().and_then(|live| live.status.as_ref()?.replicas);
        status.replicas = existing.unwrap_or(0).try_into().unwrap_or(u8::MAX);
        status.ready_replicas =
            live.as_ref().map_or(0, |live| live.ready_replicas().try_into().unwrap_or(u8::MAX));
        status.api_server_version = status.api_server_version.max(served);
        (status.api_server_version, status.version)
    });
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
        reached,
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
    let deployments = <[Deployment; 3]>::from(tokio::try_join!(
        cx.apply(objects.api_server(versions.api_server, &digests.api_server, &binding.name, &endpoints))
            .into_future(),
        cx.apply(objects.controller_manager(versions.followers, &digests.controller_manager)).into_future(),
        cx.apply(objects.scheduler(versions.followers, &digests.scheduler)).into_future(),
    )?);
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
    let Some(outer) = &address.outer else { return Ok(Next::wait("its load balancer has no address")) };
    let tenant = tenant::open(cx, &cluster.name_any()).await?;
    if cx.status(|status| status.restored_from.is_some() && status.version.is_none()) {
        // They were the original's, and would keep their pods from going elsewhere. No machine has joined yet.
        let nodes = Api::<Node>::all(tenant.client());
        tenant::briefly(async {
            Ok(nodes.delete_collection(&Default::default(), &Default::default()).await?)
        })
        .await?;
    }
    if api_servers == Some(versions.followers) {
        cx.status(|status| status.version = api_servers);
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
        None if cx.status(|status| status.version) == Some(cluster.spec.version) => {
            Ok(Next::After(ADDONS_AGAIN))
        }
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
