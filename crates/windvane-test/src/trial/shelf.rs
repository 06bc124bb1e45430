//! Objects in memory, behind just the requests that the SDK makes.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Method, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tower::BoxError;
use windvane::{
    Kind,
    kube::{Client, core::SelectorExt},
    parse_selector,
};

use crate::Request;

/// The UID of the parent's Namespace, which exists even if it was not given.
pub(super) const NAMESPACE_UID: &str = "uid-namespace";

#[derive(Default)]
pub(super) struct Shelf {
    pub home_namespace: String,
    objects: BTreeMap<Route, Value>,
    kinds: Vec<Kind>,
    pub uninstalled: Vec<Kind>,
    pub writes: Vec<Request>,
    version: u64,
}

/// A path of the API, taken apart.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Route {
    api_version: String,
    plural: Option<String>,
    namespace: Option<String>,
    pub name: Option<String>,
}

impl Route {
    /// A subresource is taken for its object.
    pub fn parse(path: &str) -> Option<Self> {
        let (api_version, rest) = match path.split('/').collect::<Vec<_>>()[..] {
            ["", "api", version, ref rest @ ..] => (version.to_owned(), rest.to_vec()),
            ["", "apis", group, version, ref rest @ ..] => (format!("{group}/{version}"), rest.to_vec()),
            _ => return None,
        };
        let (namespace, rest) = match &rest[..] {
            ["namespaces", namespace, rest @ ..] if !matches!(rest, [] | ["status"]) => {
                (Some(*namespace), rest)
            }
            rest => (None, rest),
        };
        let part = |at: usize| {
            form_urlencoded::parse(rest.get(at)?.as_bytes()).next().map(|(text, _)| text.into_owned())
        };
        Some(Self { api_version, plural: part(0), namespace: namespace.map(Into::into), name: part(1) })
    }

    fn of(kind: &Kind, namespace: Option<&str>, name: Option<&str>) -> Self {
        let (api_version, plural) =
            (kind.resource().api_version.clone(), Some(kind.resource().plural.clone()));
        Self { api_version, plural, namespace: namespace.map(Into::into), name: name.map(Into::into) }
    }

    pub fn is(&self, kind: &Kind) -> bool {
        self.api_version == kind.resource().api_version
            && self.plural.as_ref() == Some(&kind.resource().plural)
    }
}

impl Shelf {
    pub fn put(&mut self, kind: &Kind, object: Value) -> Value {
        self.kinds.push(kind.clone());
        let route =
            Route::of(kind, object["metadata"]["namespace"].as_str(), object["metadata"]["name"].as_str());
        self.store(route, object)
    }

    pub fn get(&self, kind: &Kind, namespace: Option<&str>, name: &str) -> Option<&Value> {
        self.objects.get(&Route::of(kind, namespace, Some(name)))
    }

    pub fn serve(self) -> (Client, Arc<Mutex<Self>>) {
        let shelf = Arc::new(Mutex::new(self));
        let served = shelf.clone();
        let service = tower::service_fn(move |request| {
            let shelf = served.clone();
            async move {
                let (request, _) = Request::read(request).await?;
                let (code, answer) = shelf
                    .lock()
                    .answer(&request)
                    .map_or_else(|status| (status["code"].as_u64(), status), |ok| (None, ok));
                // Nobody else writes, so a watch has nothing to tell.
                let body = match request.is_watch() && code.is_none() {
                    true => stream::pending().boxed(),
                    false => stream::iter([Ok::<_, BoxError>(Frame::data(Bytes::from(answer.to_string())))])
                        .boxed(),
                };
                Ok::<_, BoxError>(
                    Response::builder()
                        .status(u16::try_from(code.unwrap_or(200))?)
                        .body(StreamBody::new(body))?,
                )
            }
        });
        (Client::new(service, "default"), shelf)
    }

    /// An object, or else a `Status`.
    fn answer(&mut self, request: &Request) -> Result<Value, Value> {
        let route =
            Route::parse(&request.path).filter(|route| !self.uninstalled.iter().any(|kind| route.is(kind)));
        let route = route.ok_or_else(|| json!({"code": 404}))?;
        let absent = json!({"code": 404, "details": {"name": route.name}});
        let old = self.objects.get(&route).cloned();
        match (&request.method, &route.plural, &route.name) {
            (&Method::GET, None, _) => return Ok(self.discover(&route)),
            (&Method::GET, _, None) => {
                return Ok(self.list(&route, request.param("labelSelector").unwrap_or_default()));
            }
            (&Method::GET, Some(plural), Some(name))
                if plural == "namespaces" && *name == self.home_namespace =>
            {
                return Ok(old.unwrap_or_else(|| json!({"metadata": {"name": name, "uid": NAMESPACE_UID}})));
            }
            (&Method::GET, ..) => return old.ok_or(absent),
            // A create-only apply of what exists changes nothing, so it is not a write to report.
            _ if old.is_some() && request.body["metadata"]["resourceVersion"] == "1" => {
                return Err(json!({"code": 409}));
            }
            _ => self.writes.push(request.clone()),
        }
        let body = request.body.clone();
        let new = match (&request.method, request.param("force").and(request.param("fieldManager"))) {
            (&Method::DELETE, _) => return self.objects.remove(&route).ok_or(absent),
            (&Method::PATCH, Some(manager)) => apply(old.unwrap_or_else(|| json!({})), manager, body),
            (&Method::PATCH, None) => patch(old.ok_or(absent)?, body),
            _ => return Ok(body),
        };
        Ok(self.store(route, new))
    }

    fn store(&mut self, route: Route, mut object: Value) -> Value {
        self.version += 1;
        let respecified = self.objects.get(&route).is_some_and(|old| old["spec"] != object["spec"]);
        let metadata = &mut object["metadata"];
        // Version 1 would mean "create only" when it came back as a precondition.
        metadata["resourceVersion"] = json!((self.version + 1).to_string());
        metadata["generation"] = json!(metadata["generation"].as_i64().unwrap_or(1) + i64::from(respecified));
        if metadata["uid"].is_null() {
            metadata["uid"] = json!(format!("uid-{}", self.version));
        }
        self.objects.insert(route, object.clone());
        object
    }

    fn list(&self, wanted: &Route, selector: &str) -> Value {
        let selector = parse_selector(selector).unwrap_or_default();
        let matches = |(route, object): &(&Route, &Value)| {
            (&route.api_version, &route.plural) == (&wanted.api_version, &wanted.plural)
                && (wanted.namespace.is_none() || wanted.namespace == route.namespace)
                && selector.matches(
                    &serde_json::from_value(object["metadata"]["labels"].clone()).unwrap_or_default(),
                )
        };
        let items: Vec<&Value> = self.objects.iter().filter(matches).map(|(_, object)| object).collect();
        json!({"metadata": {"resourceVersion": (self.version + 1).to_string()}, "items": items})
    }

    /// A run-time kind is known if an object of it was given.
    fn discover(&self, wanted: &Route) -> Value {
        let kinds = self.kinds.iter().filter(|kind| kind.resource().api_version == wanted.api_version);
        let describe = |kind: &Kind| json!({"name": kind.resource().plural, "kind": kind.to_string(), "namespaced": kind.is_namespaced()});
        json!({"resources": kinds.map(describe).collect::<Vec<_>>()})
    }
}

/// Server-side apply, with every list taken as one value.
fn apply(mut object: Value, manager: &str, body: Value) -> Value {
    let mut entries: Vec<Value> =
        serde_json::from_value(object["metadata"]["managedFields"].take()).unwrap_or_default();
    for entry in entries.extract_if(.., |entry| entry["manager"] == manager) {
        withdraw(&mut object, &entry["fieldsV1"]);
    }
    entries.push(applied_by(manager, &body));
    merge(&mut object, body);
    object["metadata"]["managedFields"] = entries.into();
    object
}

/// The `managedFields` entry that an apply of `body` leaves.
pub(super) fn applied_by(manager: &str, body: &Value) -> Value {
    fn fields(value: &Value, depth: usize) -> Value {
        const IDENTITY: [&[&str]; 2] =
            [&["apiVersion", "kind"], &["name", "namespace", "uid", "resourceVersion"]];
        let members = value.as_object().into_iter().flatten();
        let is_identity = |name: &str| IDENTITY.get(depth).is_some_and(|names| names.contains(&name));
        let owned = members.filter(|(name, _)| !is_identity(name)).map(|(name, value)| {
            (
                format!("f:{name}"),
                fields(value, if depth == 0 && name == "metadata" { 1 } else { IDENTITY.len() }),
            )
        });
        owned
            .filter(|(name, fields)| name != "f:metadata" || *fields != json!({}))
            .collect::<Map<_, _>>()
            .into()
    }
    json!({"manager": manager, "operation": "Apply", "fieldsV1": fields(body, 0)})
}

fn withdraw(object: &mut Value, owned: &Value) {
    for (step, owned) in owned.as_object().into_iter().flatten() {
        let (Some(name), Some(members)) = (step.strip_prefix("f:"), object.as_object_mut()) else { continue };
        match members.get_mut(name) {
            Some(member) if *owned != json!({}) => withdraw(member, owned),
            _ => drop(members.remove(name)),
        }
    }
}

/// A merge patch, or a JSON patch that sets whole members.
fn patch(mut object: Value, patch: Value) -> Value {
    match patch {
        Value::Array(operations) => {
            for mut operation in operations {
                let value = operation["value"].take();
                let path = operation["path"].as_str().unwrap_or_default().split('/').skip(1);
                *path.fold(&mut object, |node, step| &mut node[step]) = value;
            }
        }
        patch => merge(&mut object, patch),
    }
    object
}

fn merge(into: &mut Value, from: Value) {
    match (into, from) {
        (Value::Object(into), Value::Object(from)) => {
            from.into_iter().for_each(|(name, value)| merge(into.entry(name).or_insert(Value::Null), value));
        }
        (into, from) => *into = from,
    }
}
