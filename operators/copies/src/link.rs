//! The way from a reconciler to a pool's agent.

use std::net::IpAddr;

use copies_api::{DEFAULT_POOL, DataPool, DataPoolSpec, DataPoolStatus, Home};
use windvane::{
    access::Uses,
    k8s_openapi::api::core::v1::Toleration,
    kube::{self, Api},
    prelude::*,
    serde::{Serialize, de::DeserializeOwned},
};
use windvane_stateful::{
    agent::{Caller, within},
    certificates::Identity,
    pods::PodSettings,
};

use crate::protocol::{
    FoundRecord, HOST, Order, Owner, PORT, Peer, RecordQuery, Reply, Shelf, Subvolume, Task,
};

/// The agent goes on with an order that takes longer, and the next one waits behind it.
const PATIENCE: Duration = Duration::from_secs(45);
const RETRY: Duration = Duration::from_secs(1);
/// The reason of an object whose data is not in its pool.
pub const DATA_NOT_FOUND: &str = "DataNotFound";

#[windvane::access(
    reads(DataPool, Secret),
    raw(group = "copies.windvane.dev", resources = ["datapools"], verbs = ["create"])
)]
pub struct Linking;

/// A pool that has its file system. Its agent may be away.
pub struct Link {
    cx: Context<Linking>,
    pool: DataPool,
    pub home: Home,
}

/// The Secret of a pool's agent.
pub fn secret_name(pool: &str) -> String {
    names::child(&format!("pool-{pool}"), "tls")
}

impl Link {
    /// Returns the pool for a new object. `pool_namespace` is where the agent of a new default pool would run.
    pub async fn choose(cx: &Context<impl Uses<Linking>>, name: &str, pool_namespace: &str) -> Result<Home> {
        let cx = cx.using::<Linking>();
        if name == DEFAULT_POOL && cx.get::<DataPool>(name).await?.is_none() {
            // A pool with the default spec would take the name, and could not be changed to the one that is to return.
            let secret = secret_name(name);
            if cx.get::<Secret>((pool_namespace, &*secret)).await?.is_some() {
                return Err(Error::waiting(format_args!(
                    "DataPool {name} does not exist, but an earlier one has left Secret {pool_namespace}/{secret} \
                     and may have left data: an admin must create the pool again"
                )));
            }
            let pool = DataPool::new(name, DataPoolSpec::default());
            match Api::all(cx.client()).create(&Default::default(), &pool).await {
                Err(kube::Error::Api(refusal)) if refusal.code == 409 => {}
                created => drop(created?),
            }
            return Err(Error::waiting("the default DataPool is being made"));
        }
        let pool = cx.require::<DataPool>(name).await?;
        if pool.is_deleted() {
            return Err(Error::waiting(format_args!("DataPool {name} is being deleted")));
        }
        let filesystem = pool.status.as_ref().and_then(|status| status.filesystem.clone());
        Ok(Home { name: name.into(), filesystem: filesystem.ok_or_else(|| unready(&pool))? })
    }

    /// None if the pool is gone, and so all that was in it.
    pub async fn find(cx: &Context<impl Uses<Linking>>, home: &Home) -> Result<Option<Self>> {
        let cx = cx.using::<Linking>();
        let is_it =
            |pool: &DataPool| pool.status.iter().any(|it| it.filesystem.as_ref() == Some(&home.filesystem));
        let pool = match cx.get(&home.name).await?.filter(is_it) {
            None => cx.fetch::<DataPool>(&home.name).await?,
            cached => cached,
        };
        // A pool that has been re-created does not know its file system until its agent has answered.
        if let Some(pool) = &pool
            && !pool.is_deleted()
            && pool.status.iter().all(|status| status.filesystem.is_none())
        {
            return Err(unready(pool));
        }
        Ok(pool.filter(is_it).map(|pool| Self { cx, pool, home: home.clone() }))
    }

    pub async fn open(cx: &Context<impl Uses<Linking>>, home: &Home) -> Result<Self> {
        let gone = || Error::invalid(format_args!("its data was in DataPool {}, which is gone", home.name));
        Self::find(cx, home).await?.ok_or_else(|| gone().with_reason("PoolGone"))
    }

    /// The label of the node that has it.
    pub fn hostname(&self) -> Result<String> {
        self.status().hostname.ok_or_else(|| unready(&self.pool))
    }

    /// Whether the pool has last seen this volume at its quota.
    pub fn is_full(&self, volume: &str) -> bool {
        self.status().full_volumes.iter().flatten().any(|full| full == volume)
    }

    /// A user's settings, for a pod that must get onto the pool's node.
    pub fn admit(&self, settings: Option<&PodSettings>) -> PodSettings {
        let mut settings = settings.cloned().unwrap_or_default();
        let tolerated = self.pool.spec.pods.iter().flat_map(|pods| pods.tolerations.iter().flatten());
        // It can run on no other node, so it waits for this one however long that is away.
        let patient = ["not-ready", "unreachable"].map(|taint| Toleration {
            key: Some(format!("node.kubernetes.io/{taint}")),
            operator: Some("Exists".into()),
            effect: Some("NoExecute".into()),
            ..Toleration::default()
        });
        settings.tolerations.get_or_insert_default().extend(tolerated.cloned().chain(patient));
        settings
    }

    pub async fn order(&self, task: Task) -> Result<()> {
        if self.try_order(task).await? {
            return Ok(());
        }
        let message = format!("its subvolume is not in DataPool {}", self.home.name);
        Err(Error::invalid(message).with_reason(DATA_NOT_FOUND))
    }

    /// Whether the pool has this subvolume.
    pub async fn has(&self, shelf: Shelf, name: &str) -> Result<bool> {
        self.try_order(Task::Check { shelf, name: name.into() }).await
    }

    pub async fn records_of(&self, owner: Owner) -> Result<Vec<FoundRecord>> {
        self.ask("/records", &RecordQuery { filesystem: self.home.filesystem.clone(), owner }).await
    }

    pub async fn subvolumes(&self) -> Result<Vec<Subvolume>> {
        self.ask("/subvolumes", &self.home.filesystem).await
    }

    /// Returns false if the subvolume that the task names does not exist.
    async fn try_order(&self, task: Task) -> Result<bool> {
        match self.ask("/order", &Order { filesystem: self.home.filesystem.clone(), task }).await? {
            Reply::Done => Ok(true),
            Reply::Missing => Ok(false),
            Reply::Later(why) => Err(self.retry(why)),
        }
    }

    async fn ask<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        let (address, identity) = self.agent().await?;
        call(address, &identity, path, body).await.map_err(|error| self.retry(error))
    }

    /// Nothing that a watch sees would end a failure, and backing off would delay what a user waits for.
    fn retry(&self, why: impl std::fmt::Display) -> Error {
        Error::poll(format_args!("DataPool {}: {why}", self.home.name), RETRY)
    }

    /// How another pool fetches so many bytes from this one.
    pub async fn as_peer(&self, bytes: u64) -> Result<Peer> {
        let (address, Identity { authority, certificate, key }) = self.agent().await?;
        Ok(Peer { address, identity: [authority, certificate, key], bytes })
    }

    async fn agent(&self) -> Result<(IpAddr, Identity)> {
        let DataPoolStatus { agent: Some(address), namespace: Some(namespace), .. } = self.status() else {
            return Err(unready(&self.pool));
        };
        let secret = self.cx.require::<Secret>((&*namespace, &*secret_name(&self.home.name))).await?;
        Ok((address.parse()?, Identity::from_secret(&secret, "").ok_or_else(|| unready(&self.pool))?))
    }

    fn status(&self) -> DataPoolStatus {
        self.pool.status.clone().unwrap_or_default().fields
    }
}

pub async fn call<T: DeserializeOwned>(
    address: IpAddr,
    identity: &Identity,
    path: &str,
    body: &impl Serialize,
) -> Result<T> {
    within(PATIENCE, Caller::new(identity, HOST, Some(address))?.send(PORT, path, body)).await
}

/// Waiting for another object, with what that says of itself.
pub fn unready(object: &impl Managed) -> Error {
    Error::waiting(object.why_not_ready())
}
