//! One cluster as the operator sees it: its API server, its cache, and writes that keep the two in step.

mod fault;
mod health;
mod kubeconfig;
mod namespaces;
mod server;
mod transport;

use std::{collections::HashMap, sync::Arc};

use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use kube::{
    api::PropagationPolicy,
    core::{ApiResource, GroupVersionKind, ListMeta, ObjectMeta, Selector},
};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;

pub(crate) use fault::Fault;
pub(crate) use health::{Health, Sufferer};
pub(crate) use kubeconfig::{connect, from_secret};
pub(crate) use namespaces::TerminatingNamespaces;
pub(crate) use server::{Call, Server, UNTIL};
pub(crate) use transport::{Fence, wrap};

use crate::{
    Error, Key, Kind, Result,
    cache::{self, Mirror, Sources, Stored},
    names,
};

pub(crate) struct Cluster {
    pub server: Server,
    /// The namespaces that the operator watches. Empty means all.
    namespaces: Vec<Arc<str>>,
    optional: Vec<Kind>,
    sources: Mutex<HashMap<Kind, Arc<Sources>>>,
    discovered: Mutex<HashMap<GroupVersionKind, Kind>>,
}

/// How to delete.
pub(crate) struct Manner {
    pub propagation: PropagationPolicy,
    /// The decision rests on this version of the object, so a later one is refused with 409.
    pub unchanged: bool,
    /// With no grace period.
    pub forced: bool,
}

impl Manner {
    pub fn if_unchanged(propagation: PropagationPolicy) -> Self {
        Self { propagation, unchanged: true, forced: false }
    }
}

/// What a delete has done so far.
pub(crate) enum Deletion {
    Gone,
    /// Finalizers or a grace period keep it for now.
    Lingering(Arc<Stored>),
}

impl Cluster {
    pub fn new(server: Server, namespaces: &[String], optional: Vec<Kind>) -> Arc<Self> {
        let mut namespaces: Vec<Arc<str>> =
            namespaces.iter().map(|namespace| namespace.as_str().into()).collect();
        namespaces.sort();
        namespaces.dedup();
        Arc::new(Self {
            server,
            namespaces,
            optional,
            sources: Mutex::default(),
            discovered: Mutex::default(),
        })
    }

    pub fn sources(&self, kind: &Kind) -> Arc<Sources> {
        let new = || Arc::new(Sources::new(self.server.clone(), kind.clone(), self.optional.contains(kind)));
        self.sources.lock().entry(kind.clone()).or_insert_with(new).clone()
    }

    /// The namespaces in which to watch a kind, where `None` is the whole cluster.
    pub fn watched(&self, kind: &Kind) -> Vec<Option<Arc<str>>> {
        match kind.is_namespaced() && !self.namespaces.is_empty() {
            true => self.namespaces.iter().cloned().map(Some).collect(),
            false => vec![None],
        }
    }

    /// The one of [`Self::watched`] that holds a namespace.
    pub fn watched_for(&self, kind: &Kind, namespace: Option<&str>) -> Result<Option<Arc<str>>> {
        let holds = |watched: &Option<Arc<str>>| watched.is_none() || watched.as_deref() == namespace;
        self.watched(kind).into_iter().find(holds).ok_or_else(|| {
            let (namespace, watched) = (namespace.unwrap_or_default(), self.namespaces.join(", "));
            Error::invalid(format_args!(
                "namespace {namespace} is not one that this operator watches ({watched})"
            ))
            .with_reason("NamespaceNotWatched")
        })
    }

    /// Completes and checks a key that an author, or an author's user, has given.
    pub fn locate(&self, kind: &Kind, key: Key, default_namespace: Option<&Arc<str>>) -> Result<Key> {
        let name = key.name();
        if matches!(name, "" | "." | "..") || name.contains(['/', '%']) {
            return Err(Error::invalid(format_args!("{name:?} cannot be the name of a {kind}")));
        }
        if !kind.is_namespaced() {
            return Ok(Key { namespace: None, ..key });
        }
        let Some(namespace) = key.namespace.as_ref().or(default_namespace).cloned() else {
            return Err(Error::invalid(format_args!(
                "{kind} {name} needs a namespace, and there is none to inherit"
            )));
        };
        check_namespace(&namespace)?;
        self.watched_for(kind, Some(&namespace))?;
        Ok(Key { namespace: Some(namespace), ..key })
    }

    /// Mirrors of what matches `selector` in all the watched namespaces.
    pub fn mirrors(&self, kind: &Kind, selector: &Selector) -> Vec<Arc<Mirror>> {
        let sources = self.sources(kind);
        self.watched(kind).into_iter().map(|namespace| sources.mirror(namespace, selector)).collect()
    }

    /// Lists from the API server what matches `selector` in all the watched namespaces.
    pub async fn list(&self, kind: &Kind, selector: &Selector) -> Result<Vec<Arc<Stored>>, Fault> {
        let mut objects = Vec::new();
        for watched in self.watched(kind) {
            objects.extend(cache::list(&self.sources(kind).target(watched, selector), false).await?.0);
        }
        Ok(objects)
    }

    /// Lists from the API server the metadata, with `managedFields`, of all objects in one namespace or in all.
    pub async fn list_metadata(
        &self,
        kind: &Kind,
        namespace: Option<&str>,
    ) -> Result<Vec<ObjectMeta>, Fault> {
        #[derive(Deserialize)]
        struct Page {
            metadata: ListMeta,
            items: Option<Vec<Item>>,
        }
        #[derive(Deserialize)]
        struct Item {
            metadata: ObjectMeta,
        }

        let mut found = Vec::new();
        let mut next = String::new();
        loop {
            let call = Call::list(kind, namespace).param("limit", cache::PAGE).param("continue", &next);
            let text = self.server.send(call.only("PartialObjectMetadataList")).await?;
            let page: Page = serde_json::from_str(&text).map_err(|error| self.server.garbled(&error))?;
            found.extend(page.items.into_iter().flatten().map(|item| item.metadata));
            next = page.metadata.continue_.unwrap_or_default();
            if next.is_empty() {
                return Ok(found);
            }
        }
    }

    /// How many objects of each resource its mirrors hold.
    pub fn sizes(&self) -> Vec<(String, usize)> {
        let size = |sources: &Arc<Sources>| {
            (sources.kind.qualified(), sources.mirrors().iter().map(|mirror| mirror.size()).sum())
        };
        self.sources.lock().values().map(size).collect()
    }

    /// See [`Mirror::catch_up`].
    pub fn catch_up(&self) {
        self.sources
            .lock()
            .values()
            .flat_map(|sources| sources.mirrors())
            .for_each(|mirror| mirror.catch_up());
    }

    /// Sends a write whose answer is the object, and puts that in the cache.
    pub async fn write(&self, key: &Key, call: Call) -> Result<Arc<Stored>, Fault> {
        let sources = self.sources(&call.kind);
        let object = doubting(&sources, key, self.server.object(call)).await?;
        sources.learn(&object);
        Ok(object)
    }

    /// Deletes this very object, and no other that has taken its name.
    pub async fn delete(
        &self,
        kind: &Kind,
        object: &Arc<Stored>,
        Manner { propagation, unchanged, forced }: Manner,
    ) -> Result<Deletion, Fault> {
        let preconditions =
            json!({"uid": object.uid, "resourceVersion": unchanged.then(|| object.version.to_string())});
        let options = json!({
            "preconditions": preconditions, "propagationPolicy": propagation, "gracePeriodSeconds": forced.then_some(0),
        });
        let sources = self.sources(kind);
        let remains = match self
            .send_write(&object.key, Call::get(kind, &object.key).json(Method::DELETE, &options))
            .await
        {
            Ok(answer) => Some(self.server.parse(kind, &answer)?).filter(|answer| lingers(kind, answer)),
            Err(fault) if fault.code() == Some(404) => None,
            Err(fault) if fault.code() == Some(409) => match sources.fetch(&object.key).await? {
                Some(now) if now.uid == object.uid => return Err(fault),
                _ => None,
            },
            Err(fault) => return Err(fault),
        };
        match &remains {
            Some(remains) => sources.learn(remains),
            None => sources.learn_removal(object),
        }
        Ok(remains.map_or(Deletion::Gone, Deletion::Lingering))
    }

    /// Sends a write whose answer is not for the cache.
    pub async fn send_write(&self, key: &Key, call: Call) -> Result<String, Fault> {
        doubting(&self.sources(&call.kind), key, self.server.send(call)).await
    }

    /// Asks the server for a kind's plural and scope, once.
    pub async fn discover(&self, wanted: &GroupVersionKind) -> Result<Kind, Fault> {
        if let Some(kind) = self.discovered.lock().get(wanted) {
            return Ok(kind.clone());
        }
        let guess = Kind::new(ApiResource::from_gvk(wanted), true);
        let served = self.served_beside(&guess).await?;
        let found =
            served.resources.iter().find(|served| served.kind == wanted.kind && !served.name.contains('/'));
        let found = found.ok_or(Fault::KindMissing(guess))?;
        let kind = Kind::new(ApiResource::from_gvk_with_plural(wanted, &found.name), found.namespaced);
        self.discovered.lock().insert(wanted.clone(), kind.clone());
        Ok(kind)
    }

    /// Whether a kind has the `scale` subresource, through which an autoscaler sets the number of replicas.
    pub async fn is_scalable(&self, kind: &Kind) -> Result<bool, Fault> {
        let scale = format!("{}/scale", kind.resource().plural);
        Ok(self.served_beside(kind).await?.resources.iter().any(|served| served.name == scale))
    }

    /// The resources of the group and version of `kind`.
    async fn served_beside(&self, kind: &Kind) -> Result<APIResourceList, Fault> {
        let answer = self.server.send(Call::discover(kind)).await?;
        serde_json::from_str(&answer).map_err(|error| self.server.garbled(&error))
    }
}

/// If a write ends with no clear answer, or is cancelled, its object is in doubt.
async fn doubting<T>(
    sources: &Sources,
    key: &Key,
    write: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    struct Doubt<'a>(Option<&'a Sources>, &'a Key);
    impl Drop for Doubt<'_> {
        fn drop(&mut self) {
            self.0.iter().for_each(|sources| sources.doubt(self.1));
        }
    }

    let mut doubt = Doubt(Some(sources), key);
    let answer = write.await;
    if answer.as_ref().err().is_none_or(Fault::is_definite) {
        doubt.0 = None;
    }
    answer
}

pub(crate) fn check_namespace(namespace: &str) -> Result<()> {
    match names::is_dns_label(namespace) {
        true => Ok(()),
        false => Err(Error::invalid(format_args!("{namespace:?} cannot be the name of a namespace"))),
    }
}

/// Whether the answer to a delete shows that the object is still there.
fn lingers(kind: &Kind, answer: &Stored) -> bool {
    let meta = answer.meta();
    let is_held = meta.finalizers.is_some_and(|finalizers| !finalizers.is_empty());
    // A namespace has finalizers of its own, in its spec.
    answer.deleting && (is_held || meta.deletion_grace_period_seconds > Some(0) || kind.is_core("Namespace"))
}
