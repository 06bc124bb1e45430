//! Reading many objects, by label or by index.

use std::{marker::PhantomData, sync::Arc};

use kube::core::{Expression, Selector, SelectorExt};
use serde::de::DeserializeOwned;

use super::{Context, Site};
use crate::{
    Error, Kind, Object, Result,
    access::Reads,
    cache::{IndexBy, Mirror, Stored},
    cluster::{Cluster, check_namespace},
    selector,
};

/// Which objects of kind `K` to list. By default: all in the parent's namespace, or all that the
/// operator watches if there is no such namespace.
#[must_use]
pub struct Query<K> {
    pub(crate) filter: Filter,
    kind: PhantomData<fn() -> K>,
}

#[derive(Clone, Default)]
pub(crate) struct Filter {
    place: Place,
    selector: Selector,
    index: Option<(IndexBy, String)>,
}

#[derive(Clone, Default)]
enum Place {
    #[default]
    BesideParent,
    Namespace(Arc<str>),
    Everywhere,
}

/// Finds objects by a value that is not a label, without decoding the others.
///
/// ```
/// # use windvane::prelude::*;
/// const BY_NODE: Index<Pod> = Index::new("node", |pod| pod.spec.iter().flat_map(|s| s.node_name.clone()).collect());
/// let query = Query::all().everywhere().indexed(&BY_NODE, "node-1");
/// ```
pub struct Index<K> {
    name: &'static str,
    values: fn(&K) -> Vec<String>,
}

impl<K> Index<K> {
    /// `values` must depend on the object alone, and `name` must be unique among the kind's indexes.
    pub const fn new(name: &'static str, values: fn(&K) -> Vec<String>) -> Self {
        Self { name, values }
    }
}

impl<K: DeserializeOwned + 'static> Query<K> {
    /// No conditions.
    pub fn all() -> Self {
        Self { filter: Filter::default(), kind: PhantomData }
    }

    /// Only in this namespace.
    pub fn in_namespace(mut self, namespace: &str) -> Self {
        self.filter.place = Place::Namespace(namespace.into());
        self
    }

    /// In all the namespaces that the operator watches.
    pub fn everywhere(mut self) -> Self {
        self.filter.place = Place::Everywhere;
        self
    }

    /// Only those with this label.
    pub fn label(self, key: &str, value: &str) -> Self {
        self.selector(Expression::Equal(key.into(), value.into()).into())
    }

    /// Only those that match this selector.
    pub fn selector(mut self, selector: Selector) -> Self {
        self.filter.selector.extend(selector);
        self
    }

    /// Only those for which the index gives this value. A query has at most one index.
    pub fn indexed(mut self, index: &Index<K>, value: &str) -> Self {
        let values = index.values;
        let extract =
            move |object: &Stored| object.decode().map(|object| values(&object)).unwrap_or_default();
        self.filter.index = Some((IndexBy::new(format!("index {}", index.name), extract), value.to_owned()));
        self
    }
}

impl Filter {
    /// The mirrors that hold the answer, and the namespace to look for it in.
    pub(crate) fn mirrors(
        &self,
        cluster: &Cluster,
        kind: &Kind,
        parents: Option<&Arc<str>>,
    ) -> Result<(Vec<Arc<Mirror>>, Option<Arc<str>>)> {
        selector::check(&self.selector).map_err(Error::invalid)?;
        let namespace = match &self.place {
            _ if !kind.is_namespaced() => None,
            Place::BesideParent => parents.cloned(),
            Place::Namespace(namespace) => Some(namespace.clone()),
            Place::Everywhere => None,
        };
        let sources = cluster.sources(kind);
        let mirror = |namespace, watched| sources.mirror_with(namespace, &self.selector, watched);
        let mirrors = match &namespace {
            Some(name) => {
                check_namespace(name)?;
                vec![mirror(namespace.clone(), cluster.watched_for(kind, Some(name))?)]
            }
            None => {
                cluster.watched(kind).into_iter().map(|watched| mirror(watched.clone(), watched)).collect()
            }
        };
        Ok((mirrors, namespace))
    }

    /// A mirror may be wider than the query.
    pub(crate) fn matches(&self, object: &Stored, namespace: Option<&str>) -> bool {
        namespace.is_none_or(|namespace| object.key.namespace() == Some(namespace))
            && (self.selector.selects_all()
                || self.selector.matches(&object.meta().labels.unwrap_or_default()))
            && self.index.as_ref().is_none_or(|(index, value)| index.values(object).contains(value))
    }

    /// The index that narrows the search, and the wake-ups, the most.
    fn narrowest_index(&self) -> (IndexBy, String) {
        let label = self.selector.clone().into_iter().find_map(|term| match term {
            Expression::Equal(key, value) => Some((IndexBy::label(&key), value)),
            _ => None,
        });
        self.index.clone().or(label).unwrap_or_else(|| (IndexBy::nothing(), String::new()))
    }
}

impl<A> Context<A> {
    /// Lists objects from the cache, by namespace and then by name. The parent runs again when one
    /// of them changes or goes, or another comes to match.
    ///
    /// Only the objects that match the query's namespace and labels are cached. One that does not
    /// decode is logged and left out.
    pub async fn list<K: Object>(&self, query: Query<K>) -> Result<Vec<K>>
    where
        A: Reads<K>,
    {
        self.site.list(&Kind::of::<K>(), query.filter).await
    }
}

impl Site {
    pub(super) async fn list<K: DeserializeOwned>(&self, kind: &Kind, filter: Filter) -> Result<Vec<K>> {
        let decode = |object: &Arc<Stored>| {
            self.hand_out(kind, object)
                .inspect_err(|error| tracing::warn!("left out of a list: {error}"))
                .ok()
        };
        Ok(self.find(kind, filter).await?.iter().filter_map(decode).collect())
    }

    async fn find(&self, kind: &Kind, filter: Filter) -> Result<Vec<Arc<Stored>>> {
        let (mirrors, namespace) =
            filter.mirrors(&self.cluster, kind, self.pass.parent.key.namespace.as_ref())?;
        let (index, value) = filter.narrowest_index();
        let term = index.equals(&value, namespace.clone());
        self.cluster.sources(kind).resolve_doubts().await?;
        let mut found = Vec::new();
        for mirror in mirrors {
            self.pass.hold(mirror.subscribe(&term, &self.pass.waker).await);
            mirror.ready().await?;
            found.extend(
                mirror.find(&term).into_iter().filter(|object| filter.matches(object, namespace.as_deref())),
            );
        }
        found.sort_by(|one, other| one.key.cmp(&other.key));
        Ok(found)
    }
}
