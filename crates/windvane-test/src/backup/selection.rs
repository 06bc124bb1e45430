//! Which objects a backup covers, and finding them.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use http::{Request, header::ACCEPT};
use serde_json::{Value, json};
use windvane::{
    Error, Key, Result,
    kube::{
        self, Api, Client,
        api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
    },
};

/// Asks for every group's resources in one answer, with the preferred version of each group first.
const AGGREGATED_DISCOVERY: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
/// On the roles and other objects with which a Windvane operator is installed.
const INSTALLATION_LABEL: &str = "windvane.dev/part-of";
const CONCURRENT_LISTS: usize = 8;

/// Whole namespaces, and single objects.
#[derive(Clone, Default)]
pub(crate) struct Selection {
    namespaces: BTreeSet<String>,
    objects: Vec<(ApiResource, Key)>,
}

/// An object, with the resource that serves it.
#[derive(Clone)]
pub(super) struct Item {
    pub resource: ApiResource,
    pub object: Value,
}

impl Selection {
    pub fn add_contents_of(&mut self, namespace: &str) {
        self.namespaces.insert(namespace.to_owned());
    }

    pub fn add_object(&mut self, resource: ApiResource, key: Key) {
        if resource.group.is_empty() && resource.plural == "namespaces" {
            self.add_contents_of(key.name());
        }
        self.objects.push((resource, key));
    }

    /// Reads the selected objects as they are now.
    pub(super) async fn list(&self, client: &Client) -> Result<Vec<Item>> {
        let resources = namespaced_resources(client).await?;
        let mut lists = Vec::new();
        for namespace in &self.namespaces {
            lists.extend(resources.iter().map(|resource| list(client, resource, namespace)));
        }
        let mut items: Vec<Item> = stream::iter(lists).buffered(CONCURRENT_LISTS).try_concat().await?;
        for (resource, key) in &self.objects {
            if key.namespace().is_some_and(|namespace| self.namespaces.contains(namespace)) {
                continue;
            }
            let found = api(client, resource, key.namespace()).get_opt(key.name()).await?;
            items.extend(found.map(|object| Item::new(resource, &object)));
        }
        items.retain(|item| !is_infrastructure(&item.object));
        Ok(items)
    }
}

impl Item {
    pub fn new(resource: &ApiResource, object: &DynamicObject) -> Self {
        let mut object = json!(object);
        // The items of a list of a built-in kind have neither field.
        object["apiVersion"] = json!(resource.api_version);
        object["kind"] = json!(resource.kind);
        Self { resource: resource.clone(), object }
    }

    pub fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn api(&self, client: &Client) -> Api<DynamicObject> {
        api(client, &self.resource, self.object["metadata"]["namespace"].as_str())
    }
}

impl std::fmt::Display for Item {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.resource.kind, self.name())
    }
}

/// Turns "not found" into `None`.
pub(super) fn if_found<T>(answer: kube::Result<T>) -> kube::Result<Option<T>> {
    match answer {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        answer => answer.map(Some),
    }
}

/// Whether the object is there before a restore begins: Kubernetes puts it in every namespace, or it
/// is part of an operator's installation.
fn is_infrastructure(object: &Value) -> bool {
    let metadata = &object["metadata"];
    let is = |kind: &str, name: &str| object["kind"] == kind && metadata["name"] == name;
    is("ServiceAccount", "default")
        || is("ConfigMap", "kube-root-ca.crt")
        || metadata["labels"][INSTALLATION_LABEL].is_string()
}

fn api(client: &Client, resource: &ApiResource, namespace: Option<&str>) -> Api<DynamicObject> {
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, resource),
        None => Api::all_with(client.clone(), resource),
    }
}

async fn list(client: &Client, resource: &ApiResource, namespace: &str) -> Result<Vec<Item>> {
    // Another test may have deleted the CRD since discovery.
    let listed = if_found(api(client, resource, Some(namespace)).list(&ListParams::default()).await)
        .map_err(|error| Error::from(error).context(format_args!("cannot list {}", resource.plural)))?;
    Ok(listed.into_iter().flatten().map(|object| Item::new(resource, &object)).collect())
}

/// Every namespaced resource that can be restored, at its preferred version.
async fn namespaced_resources(client: &Client) -> Result<Vec<ApiResource>> {
    let mut resources = Vec::<ApiResource>::new();
    for root in ["/api", "/apis"] {
        let request = Request::get(root).header(ACCEPT, AGGREGATED_DISCOVERY).body(Vec::new())?;
        let discovery: Value = client.request(request).await?;
        for group in elements(&discovery["items"]) {
            let name = text(&group["metadata"]["name"]);
            for version in elements(&group["versions"]) {
                for served in elements(&version["resources"]).filter(|served| is_restorable(served)) {
                    let plural = text(&served["resource"]);
                    if !resources.iter().any(|known| known.group == name && known.plural == plural) {
                        let kind = text(&served["responseKind"]["kind"]);
                        let kind = GroupVersionKind::gvk(name, text(&version["version"]), kind);
                        resources.push(ApiResource::from_gvk_with_plural(&kind, plural));
                    }
                }
            }
        }
    }
    Ok(resources)
}

fn is_restorable(served: &Value) -> bool {
    let allows = |verb: &str| elements(&served["verbs"]).any(|allowed| allowed == verb);
    served["scope"] == "Namespaced"
        && served["resource"] != "events"
        && ["list", "create", "delete"].into_iter().all(allows)
}

pub(super) fn elements(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
