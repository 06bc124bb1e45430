//! One pass of a DataPool: keep its agent running on one node, and ask it how the pool is.

mod annotation;
mod audit;
mod objects;

use std::net::IpAddr;

use clap::Args;
use copies_api::{DataContainer, DataImage, DataPool, DataRevision};
pub use objects::HOSTNAME;
use objects::Objects;
use windvane::{prelude::*, tracing};
use windvane_stateful::{
    agent::Flags,
    certificates::{Identity, Subject},
    pods::{PodReading, refusal},
    volume::{Storage, WhenDeleted},
};

use crate::{
    link::{Linking, call, secret_name},
    protocol::{AUTHORITY, HOST, Order, PoolState, Reply, Task, Upkeep},
    record,
    sizes::{bytes, human},
    teardown::{ObservedPool, PoolStep, plan_pool},
};

const DEFAULT_SIZE: &str = "50Gi";
const SOON: Duration = Duration::from_millis(500);
const NOW_AND_THEN: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct PoolFlags {
    #[command(flatten)]
    pub agent: Flags,

    /// Where new pools' agents run. It must allow privileged pods. Default: the operator's own
    #[arg(long, env = "WINDVANE_POOL_NAMESPACE", value_name = "NAMESPACE")]
    pool_namespace: Option<String>,
}

impl PoolFlags {
    /// The namespace in which a new pool's agent runs.
    pub fn namespace<'a, A>(&'a self, cx: &'a Context<A>) -> &'a str {
        self.pool_namespace.as_deref().unwrap_or(cx.own_namespace())
    }
}

pub struct Pools {
    flags: PoolFlags,
    audits: audit::Schedule,
}

type Cx = Context<Pools>;

/// An agent whose pod is running.
struct Agent {
    address: IpAddr,
    identity: Identity,
    /// Why its claim is smaller than asked.
    shortfall: Option<String>,
    node_uid: Option<String>,
}

// The children are retained and deleted here: after a deletion in the foreground, the copies still need them.
#[windvane::reconciler(
    owns(Deployment, PersistentVolumeClaim, Secret),
    reads(DataContainer, DataImage, DataPool, DataRevision, Node, Pod),
    uses(Linking)
)]
impl Reconciler for Pools {
    type Resource = DataPool;

    async fn reconcile(&self, pool: &DataPool, cx: &Context<Self>) -> Result<Next> {
        annotation::restore_status(pool, cx).await?;
        let agent = self.provide(pool, cx).await?;
        let state = agent.upkeep(pool, cx).await?;
        annotation::save(pool, agent.node_uid, cx).await?;
        audit::run(pool, &state.filesystem, &self.audits, cx).await;
        Ok(Next::After(NOW_AND_THEN))
    }

    async fn cleanup(&self, pool: &DataPool, cx: &Context<Self>) -> Result<Next> {
        let is_orphaned = record::is_orphaned(cx);
        if !is_orphaned {
            annotation::restore_status(pool, cx).await?;
        }
        loop {
            let filesystem = cx.status(|status| status.filesystem.clone());
            let has_unopened_pvc = has_unopened_claim(pool, cx).await?;
            let observed =
                ObservedPool { is_orphaned, has_unopened_pvc, has_filesystem: filesystem.is_some() };
            match plan_pool(observed) {
                PoolStep::Keep => break,
                PoolStep::OpenPvc => drop(self.provide(pool, cx).await?.upkeep(pool, cx).await?),
                PoolStep::EraseIfEmpty => self.erase(pool, &filesystem.unwrap_or_default(), cx).await?,
                PoolStep::DeleteObjects => {
                    tracing::info!(?observed, "deleting the agent, the PVC and the Secrets of an empty pool");
                    delete_objects(cx).await?;
                    break;
                }
            }
        }
        self.audits.remove(pool);
        Ok(Next::Done)
    }
}

async fn delete_objects(cx: &Cx) -> Result<()> {
    for deployment in cx.children::<Deployment>().await? {
        cx.delete(&deployment).await?;
    }
    for claim in cx.children::<PersistentVolumeClaim>().await? {
        cx.delete(&claim).await?;
    }
    for secret in cx.children::<Secret>().await? {
        cx.delete(&secret).await?;
    }
    Ok(())
}

impl Pools {
    pub fn new(flags: PoolFlags) -> Self {
        Self { flags, audits: audit::Schedule::default() }
    }

    /// Waits until the pool is empty, and keeps it running meanwhile.
    async fn erase(&self, pool: &DataPool, filesystem: &str, cx: &Cx) -> Result<()> {
        let agent = self.provide(pool, cx).await?;
        if let Reply::Later(why) = agent.order(filesystem, Task::Dissolve).await? {
            agent.upkeep(pool, cx).await?;
            audit::run(pool, filesystem, &self.audits, cx).await;
            return Err(Error::poll(why, SOON * 2));
        }
        cx.status(|status| status.filesystem = None);
        cx.checkpoint().await
    }

    async fn provide(&self, pool: &DataPool, cx: &Cx) -> Result<Agent> {
        let namespace = self.flags.namespace(cx);
        let namespace = &cx.status(|status| {
            status.agent = None;
            status.namespace.get_or_insert(namespace.into()).clone()
        });
        let objects = Objects { pool, namespace, flags: &self.flags.agent };
        let (identity, shortfall) = (identity(cx, &objects).await?, claim(cx, &objects).await?);

        // The first pod goes where the scheduler puts it. From then on the pool stays, since its copies
        // have the disk in use, unless that node is deleted.
        let pods = cx.list(objects.pods()).await?;
        let mut pods = Vec::from_iter(pods.iter().filter(|pod| !pod.is_deleted()));
        pods.sort_by_key(|pod| pod.creation_timestamp());
        let scheduled = pods.iter().find_map(|pod| pod.spec.as_ref()?.node_name.clone());
        let node = match (&pool.spec.node, cx.status(|status| status.node.clone()).or(scheduled)) {
            (Some(given), _) => Some(cx.require::<Node>(&given.name).await?),
            (None, Some(name)) => cx.get::<Node>(name).await?,
            (None, None) => None,
        };
        let hostname = node.as_ref().and_then(|node| node.labels().get(HOSTNAME));
        cx.status(|status| {
            (status.node, status.hostname) = (node.as_ref().map(ResourceExt::name_any), hostname.cloned())
        });

        let deployment = cx.apply(objects.deployment(hostname)?).retained().await?;
        let newest = pods.iter().rfind(|pod| !pod.has_finished());
        match newest.and_then(|pod| pod.address()).filter(|_| deployment.is_ready() && hostname.is_some()) {
            Some(address) => {
                Ok(Agent { address, identity, shortfall, node_uid: node.and_then(|node| node.uid()) })
            }
            None => {
                Err(Error::waiting(match refusal(&deployment).or(newest.and_then(|pod| pod.obstacle())) {
                    Some(why) => format!("its agent cannot start: {why}"),
                    None => "its agent is not running yet".to_owned(),
                }))
            }
        }
    }
}

impl Agent {
    async fn upkeep(&self, pool: &DataPool, cx: &Cx) -> Result<PoolState> {
        let upkeep = Upkeep {
            filesystem: cx.status(|status| status.filesystem.clone()),
            bytes: bytes(pool.spec.size.as_deref().unwrap_or(DEFAULT_SIZE))?,
            is_exact: pool.spec.node.is_some(),
            is_default: pool.spec.size.is_none(),
        };
        let answer = call::<PoolState>(self.address, &self.identity, "/upkeep", &upkeep).await;
        let state = answer.map_err(|error| Error::poll(error, SOON))?;
        cx.status(|status| {
            (status.filesystem, status.agent) =
                (Some(state.filesystem.clone()), Some(self.address.to_string()));
            (status.capacity, status.free) = (Some(human(state.capacity)), Some(human(state.free)));
            status.full_volumes = Some(state.full_volumes.clone()).filter(|volumes| !volumes.is_empty());
        });
        match PoolState::is_nearly_full(state.capacity, state.free) {
            true => cx.condition(
                "HasRoom",
                false,
                "NearlyFull",
                "new images and copies wait: grow it, or delete some",
            ),
            false => cx.condition("HasRoom", true, "HasRoom", ""),
        }
        match self.shortfall.as_ref().or(state.shortfall.as_ref()) {
            Some(why) => cx.condition("VolumesSized", false, "SizeRefused", why),
            None => cx.remove_condition("VolumesSized"),
        }
        match &state.sharing {
            Some(message) => cx.condition("SharesDisk", true, "SharedFilesystem", message),
            None => cx.remove_condition("SharesDisk"),
        }
        Ok(state)
    }

    async fn order(&self, filesystem: &str, task: Task) -> Result<Reply> {
        let order = Order { filesystem: filesystem.into(), task };
        call(self.address, &self.identity, "/order", &order).await.map_err(|error| Error::poll(error, SOON))
    }
}

async fn identity(cx: &Cx, objects: &Objects<'_>) -> Result<Identity> {
    let (now, name) = (cx.now(), secret_name(&objects.pool.name_any()));
    let keys = cx.credentials((objects.namespace, &*objects.name("ca")));
    let keys = keys.generate(AUTHORITY.keys, || AUTHORITY.generate(now)).retained().in_use(false).await?;
    let subject = Subject { name: "pool", group: None, hosts: &[HOST.into()] };
    let identity = AUTHORITY.keep(cx, &keys, (objects.namespace, &*name), "", &subject).await?;
    let secret = Secret { metadata: objects.metadata(&name), ..build::secret(&name, identity.entries("")) };
    cx.apply(secret).retained().await?;
    Ok(identity)
}

/// Whether the pool has taken over the PVC of an earlier pool, and its agent has yet to look at what that holds.
async fn has_unopened_claim(pool: &DataPool, cx: &Cx) -> Result<bool> {
    if cx.status(|status| status.filesystem.is_some() || status.capacity.is_some()) {
        return Ok(false);
    }
    Ok(cx.children::<PersistentVolumeClaim>().await?.iter().any(|claim| {
        let is_bound = claim.spec.as_ref().is_some_and(|spec| spec.volume_name.is_some());
        is_bound && !claim.is_deleted() && claim.creation_timestamp() < pool.creation_timestamp()
    }))
}

/// Makes or grows the claim, if the pool has one of its own. Returns why it cannot grow.
async fn claim(cx: &Cx, objects: &Objects<'_>) -> Result<Option<String>> {
    let (spec, given) = (&objects.pool.spec, objects.pool.spec.volume.as_ref());
    if spec.node.is_some() || given.is_some_and(|claim| claim.claim_name.is_some()) {
        return Ok(None);
    }
    let storage = Storage {
        size: spec.size.clone().unwrap_or(DEFAULT_SIZE.into()),
        storage_class_name: given.and_then(|claim| claim.storage_class_name.clone()),
        when_deleted: WhenDeleted::Retain,
    };
    let key = Key::from((objects.namespace, &*objects.name("")));
    let mut existing = cx.child::<PersistentVolumeClaim>(key.clone()).await?;
    let has_data = !objects.pool.is_deleted() && cx.status(|status| status.filesystem.is_some());
    if existing.is_none() && has_data {
        // An admin who restores the PVC by hand gives it none of the labels by which children are watched.
        existing = cx.get(key).await?;
    }
    if existing.is_none() && has_data {
        // An empty PVC would be of no use, and a backup tool would not restore the real one over it.
        return Err(Error::waiting(format_args!(
            "PersistentVolumeClaim {}/{}, which holds its data, does not exist: restore it, or delete this pool",
            objects.namespace,
            objects.name("")
        ))
        .with_reason("InputMissing"));
    }
    if existing.iter().any(|claim| claim.is_deleted()) {
        // It lasts as long as the agent's pod, and so the copies may go on.
        return Ok(Some("its claim is being deleted".into()));
    }
    let template =
        PersistentVolumeClaim { metadata: objects.metadata(&objects.name("")), spec: None, status: None };
    storage.provide(cx, template, existing.as_ref()).await
}
