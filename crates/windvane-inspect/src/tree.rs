//! What an object is made of.
//!
//! The search goes one level at a time, and lists each kind at most once for each namespace. Children that can be
//! anywhere take one more list a level, by the SDK's label. It lists only metadata, and from the API server's
//! cache. So it never holds a Secret's content.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::Serialize;
use windvane::{
    __private::{DELETION_MARKER_LABEL, PARENT_LABEL},
    Error, PARENT_ANNOTATION, Result,
    futures::{StreamExt, TryStreamExt, stream},
    kube::{ResourceExt, api::ListParams, core::ObjectMeta},
    names,
    serde_json::json,
};

use crate::{
    Inspector, ServedKind, annotation,
    inspector::{Right, check_name, if_visible},
    is_the_sdks, readiness,
};

const MAX_OBJECTS: usize = 20_000;
const MAX_DEPTH: usize = 200;
const AT_ONCE: usize = 16;
/// As many as a label selector names.
const PARENTS_A_LIST: usize = 100;

/// What Kubernetes' own controllers make. It stands in for an annotation, below a kind that has one.
const BUILT_IN: [(&str, &str); 9] = [
    ("CronJob", "Job"),
    ("DaemonSet", "Pod, ControllerRevision"),
    ("Deployment", "ReplicaSet"),
    ("Job", "Pod"),
    ("Pod", "PersistentVolumeClaim"),
    ("ReplicaSet", "Pod"),
    ("ReplicationController", "Pod"),
    ("Service", "EndpointSlice"),
    ("StatefulSet", "Pod, ControllerRevision, PersistentVolumeClaim"),
];

/// An object, and those that it owns.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Node {
    /// As in a manifest.
    pub api_version: String,
    /// As in a manifest.
    pub kind: String,
    /// Its name.
    pub name: String,
    /// Its namespace.
    pub namespace: Option<String>,
    /// Its UID.
    pub uid: String,
    /// `None` if it does not say.
    pub ready: Option<bool>,
    /// Why it is not ready.
    pub reason: Option<String>,
    /// Its `status.phase`.
    pub phase: Option<String>,
    /// By kind, namespace and name.
    pub children: Vec<Node>,
}

/// The trees that were asked for. No object is in them twice.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Forest {
    /// By name.
    pub roots: Vec<Node>,
    /// The kinds that could not be listed, so that objects of theirs may be missing.
    pub unlisted: BTreeSet<String>,
}

impl Node {
    /// Itself, and then all that is below it.
    pub fn walk(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.children.iter().flat_map(Self::walk)).collect()
    }
}

#[derive(Clone)]
struct Found<'a> {
    kind: &'a ServedKind,
    metadata: ObjectMeta,
    parent: Option<usize>,
    /// Whether an annotation has narrowed the search, here or above.
    is_narrowed: bool,
}

/// One list.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Shelf<'a> {
    kind: &'a ServedKind,
    namespace: Option<String>,
    selector: Option<String>,
}

/// What a kind's CRD says.
struct Recipe<'a> {
    kinds: Option<Vec<&'a ServedKind>>,
    /// Whether its children all have the SDK's label.
    is_the_sdks: bool,
    is_built_in: bool,
}

/// A list's objects, by the UID of each owner and by the SDK's name for a parent.
type Index = HashMap<String, Vec<ObjectMeta>>;

impl Found<'_> {
    fn identity(&self) -> String {
        let (resource, ObjectMeta { namespace, name, .. }) = (&self.kind.resource, &self.metadata);
        [&*resource.group, &resource.kind, namespace.as_deref().unwrap_or(""), name.as_deref().unwrap_or("")]
            .join("/")
    }
}

impl Inspector {
    /// The tree of the object with that name, or of each in the namespace. What may not be read is left
    /// out, with all that is below it.
    pub async fn trees(&self, kind: &ServedKind, namespace: &str, name: Option<&str>) -> Result<Forest> {
        let (mut forest, mut recipes, mut shelves) =
            (Forest::default(), HashMap::new(), HashMap::<_, Index>::new());
        // So that a bad annotation is told of even where there is no object.
        recipes.insert(kind, self.recipe(kind).await?);
        let roots = self.roots(kind, check_name("a namespace", namespace)?, name, &mut forest).await?;
        let mut seen = HashSet::<_>::from_iter(roots.iter().map(|root| root.uid.clone()));
        let mut found = Vec::from_iter(roots.into_iter().map(|metadata| Found {
            kind,
            metadata,
            parent: None,
            is_narrowed: false,
        }));

        let mut level = 0..found.len();
        for depth in 1.. {
            if level.is_empty() {
                break;
            }
            let mut wanted = Vec::new();
            for start in level.clone().step_by(PARENTS_A_LIST) {
                let batch = start..level.end.min(start + PARENTS_A_LIST);
                let marks =
                    Vec::from_iter(found[batch.clone()].iter().map(|it| names::digest(it.identity())));
                let marked = format!("{PARENT_LABEL} in ({})", marks.join(","));
                for at in batch {
                    let parent = &mut found[at];
                    if !recipes.contains_key(parent.kind) {
                        recipes.insert(parent.kind, self.recipe(parent.kind).await?);
                    }
                    let shelves = self.shelves(parent, &recipes[parent.kind], &marked);
                    wanted.extend(shelves.into_iter().map(|shelf| (at, shelf)));
                }
            }
            let new =
                wanted.iter().map(|(_, shelf)| shelf.clone()).filter(|shelf| !shelves.contains_key(shelf));
            let lists =
                Vec::from_iter(HashSet::<_>::from_iter(new).into_iter().map(|shelf| self.index(shelf)));
            for (shelf, index) in
                stream::iter(lists).buffer_unordered(AT_ONCE).try_collect::<Vec<_>>().await?
            {
                forest.unlisted.extend(index.is_none().then(|| shelf.kind.qualified()));
                shelves.insert(shelf, index.unwrap_or_default());
            }

            for (at, shelf) in wanted {
                let keys = [found[at].metadata.uid.clone().unwrap_or_default(), found[at].identity()];
                let children =
                    Vec::from_iter(keys.iter().filter_map(|key| shelves[&shelf].get(key)).flatten());
                for child in children {
                    let name = child.name.as_deref().unwrap_or_default();
                    if !seen.contains(&child.uid)
                        && self.may_read(shelf.kind, child.namespace.as_deref(), name).await?
                    {
                        seen.insert(child.uid.clone());
                        let is_narrowed = found[at].is_narrowed;
                        found.push(Found {
                            kind: shelf.kind,
                            metadata: child.clone(),
                            parent: Some(at),
                            is_narrowed,
                        });
                    }
                }
            }
            if found.len() > MAX_OBJECTS || depth > MAX_DEPTH {
                return Err(Error::invalid(format_args!(
                    "a tree may have {MAX_OBJECTS} objects and {MAX_DEPTH} levels"
                )));
            }
            level = level.end..found.len();
        }

        let described = Vec::from_iter(found.iter().map(|it| self.describe(it)));
        let mut nodes: Vec<Node> = stream::iter(described).buffered(AT_ONCE).try_collect().await?;
        // Each comes after its parent.
        while let Some(mut node) = nodes.pop() {
            node.children
                .sort_by_key(|child| (child.kind.clone(), child.namespace.clone(), child.name.clone()));
            found[nodes.len()]
                .parent
                .map_or(&mut forest.roots, |parent| &mut nodes[parent].children)
                .push(node);
        }
        forest.roots.sort_by_key(|root| root.name.clone());
        Ok(forest)
    }

    async fn roots(
        &self,
        kind: &ServedKind,
        namespace: &str,
        name: Option<&str>,
        forest: &mut Forest,
    ) -> Result<Vec<ObjectMeta>> {
        let name = name.map(|name| check_name("a name", name)).transpose()?;
        // First, or the time that an answer takes would tell what there is.
        let (group, resource) = (&*kind.resource.group, &*kind.resource.plural);
        let list = Right {
            verb: "list",
            group,
            resource,
            namespace: kind.is_namespaced.then_some(namespace),
            name: None,
        };
        if !self.allows(list).await? && !self.allows(Right { verb: "get", name, ..list }).await? {
            return Ok(Vec::new());
        }
        let api = self.api(kind, Some(namespace));
        let answer = match name {
            Some(name) => api.get_metadata(name).await.map(|root| vec![root]),
            None => api.list_metadata(&ListParams::default().match_any()).await.map(|list| list.items),
        };
        if matches!(&answer, Err(windvane::kube::Error::Api(status)) if status.code == 403) {
            forest.unlisted.insert(kind.qualified());
        }
        Ok(if_visible(answer)?.into_iter().flatten().map(|root| root.metadata).collect())
    }

    async fn recipe(&self, kind: &ServedKind) -> Result<Recipe<'_>> {
        let metadata = self.definition_metadata(kind).await?;
        let named = annotation(&metadata["annotations"], "composition").map(|value| {
            let blame = format!("the composition annotation {value:?} of {}", kind.qualified());
            self.kinds_named(value).map_err(|error| error.context(blame))
        });
        Ok(Recipe {
            kinds: named.transpose()?,
            is_the_sdks: is_the_sdks(&metadata),
            is_built_in: metadata.is_null(),
        })
    }

    /// One that is given with its group need not be installed.
    fn kinds_named(&self, list: &str) -> Result<Vec<&ServedKind>> {
        let mut kinds = Vec::new();
        for name in list.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            let before = kinds.len();
            kinds.extend(self.catalog.0.iter().filter(|kind| kind.answers_to(name)));
            if kinds.len() == before && !name.contains('.') {
                return Err(Error::invalid(format_args!("the cluster has no kind {name:?}")));
            }
        }
        Ok(kinds)
    }

    /// Where an object's children can be.
    fn shelves<'a>(&'a self, parent: &mut Found<'a>, recipe: &Recipe<'a>, marked: &str) -> Vec<Shelf<'a>> {
        let resource = &parent.kind.resource;
        let usual = BUILT_IN.iter().find(|(kind, _)| *kind == resource.kind).map_or("", |(_, kinds)| kinds);
        let usual = self.kinds_named(usual).ok().filter(|_| recipe.is_built_in && parent.is_narrowed);
        let kinds = recipe.kinds.clone().or(usual);
        parent.is_narrowed = kinds.is_some();
        let is_ownable = |kind: &&ServedKind| {
            kind.resource.kind != "Event" && !kind.resource.group.ends_with("metrics.k8s.io")
        };
        let kinds = kinds.unwrap_or_else(|| self.catalog.0.iter().filter(is_ownable).collect());

        // The SDK puts its finalizer on a parent before it makes a child that it cannot own.
        let has_finalizer =
            parent.metadata.finalizers.iter().flatten().any(|name| name.starts_with("windvane.dev/"));
        let marked = recipe.is_the_sdks.then(|| marked.to_owned());
        let mut shelves = Vec::new();
        for kind in kinds {
            let shelf = |namespace, selector| Shelf { kind, namespace, selector };
            match &parent.metadata.namespace {
                None => shelves.push(shelf(None, marked.clone())),
                namespace => {
                    shelves.extend(kind.is_namespaced.then(|| shelf(namespace.clone(), None)));
                    shelves
                        .extend((has_finalizer && recipe.is_the_sdks).then(|| shelf(None, marked.clone())));
                }
            }
        }
        shelves
    }

    /// One kind that is forbidden, or whose server is down, should not hide the rest.
    async fn index<'a>(&self, shelf: Shelf<'a>) -> Result<(Shelf<'a>, Option<Index>)> {
        let params =
            ListParams { label_selector: shelf.selector.clone(), ..ListParams::default().match_any() };
        let list = match self.api(shelf.kind, shelf.namespace.as_deref()).list_metadata(&params).await {
            // An aggregated API or a conversion webhook can fail in any way.
            Err(_) if shelf.kind.may_be_custom() => None,
            answer => if_visible(answer)?,
        };
        let index = list.map(|list| {
            let mut index = Index::new();
            // The SDK's deletion marker is bookkeeping, and no part of what the parent is made of.
            let parts =
                list.items.into_iter().filter(|object| !object.labels().contains_key(DELETION_MARKER_LABEL));
            for mut metadata in parts.map(|object| object.metadata) {
                // An annotation of kubectl's has a Secret's content.
                let parent = metadata.annotations.take().and_then(|mut all| all.remove(PARENT_ANNOTATION));
                metadata.managed_fields = None;
                for key in
                    metadata.owner_references.iter().flatten().map(|owner| owner.uid.clone()).chain(parent)
                {
                    index.entry(key).or_default().push(metadata.clone());
                }
            }
            index
        });
        Ok((shelf, index))
    }

    async fn describe(&self, Found { kind, metadata, .. }: &Found<'_>) -> Result<Node> {
        let (resource, name) = (&kind.resource, metadata.name.clone().unwrap_or_default());
        let has_status =
            !["Secret", "ConfigMap", "EndpointSlice", "ControllerRevision"].contains(&&*resource.kind);
        let whole = match has_status && check_name("a name", &name).is_ok() {
            true => if_visible(self.api(kind, metadata.namespace.as_deref()).get(&name).await)?,
            false => None,
        };
        let object = whole.map(|whole| json!(whole));
        let readiness = object.as_ref().and_then(|object| readiness::of(&resource.kind, object));
        Ok(Node {
            api_version: resource.api_version.clone(),
            kind: resource.kind.clone(),
            name,
            namespace: metadata.namespace.clone(),
            uid: metadata.uid.clone().unwrap_or_default(),
            ready: readiness.as_ref().map(Result::is_ok),
            reason: readiness.and_then(Result::err),
            phase: object.and_then(|object| Some(object["status"]["phase"].as_str()?.to_owned())),
            children: Vec::new(),
        })
    }
}
