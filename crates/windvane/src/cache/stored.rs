//! An object as the cache holds it.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
};

use kube::core::ObjectMeta;
use serde::{Deserialize, de::DeserializeOwned, de::IgnoredAny};
use serde_json::{Value, value::RawValue};

use crate::{Error, Key, Kind, Result};

/// A `resourceVersion`. Those of one kind are integers that only grow.
pub(crate) type Version = u64;

/// Names one write to one object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Revision(u64);

impl Revision {
    pub fn new(uid: &str, version: Version) -> Self {
        let mut hasher = DefaultHasher::new();
        (uid, version).hash(&mut hasher);
        Self(hasher.finish())
    }

    /// The write that removed an object, whose version a delete's answer does not tell.
    pub fn removal(uid: &str) -> Self {
        Self::new(uid, Version::MAX)
    }
}

/// An object as JSON text, decoded only when it is read.
///
/// Text is several times smaller than the typed value, and an object that doesn't fit its type
/// fails for its own reader, not for the watch that brought it.
pub(crate) struct Stored {
    pub key: Key,
    pub uid: Box<str>,
    pub version: Version,
    pub generation: Option<i64>,
    pub deleting: bool,
    /// The object without `managedFields`, which is often half of it.
    json: Box<str>,
    metadata: Range<usize>,
    /// The field sets that this operator has applied, by manager.
    applied: Box<[(Box<str>, Box<str>)]>,
}

type Members<'a> = BTreeMap<Cow<'a, str>, &'a RawValue>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header<'a> {
    #[serde(default)]
    name: Cow<'a, str>,
    namespace: Option<Cow<'a, str>>,
    #[serde(default)]
    uid: Box<str>,
    #[serde(default)]
    resource_version: Cow<'a, str>,
    generation: Option<i64>,
    deletion_timestamp: Option<IgnoredAny>,
    #[serde(default, borrow)]
    managed_fields: Vec<Managed<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Managed<'a> {
    #[serde(default)]
    manager: Cow<'a, str>,
    #[serde(default)]
    operation: Cow<'a, str>,
    subresource: Option<IgnoredAny>,
    #[serde(borrow)]
    fields_v1: Option<&'a RawValue>,
}

impl Stored {
    pub fn parse(kind: &Kind, text: &str, operator: &str) -> serde_json::Result<Self> {
        let mut members: Members = serde_json::from_str(text)?;
        let metadata = members.remove("metadata").map_or("{}", RawValue::get);
        let header: Header = serde_json::from_str(metadata)?;
        let mut metadata: Members = serde_json::from_str(metadata)?;
        metadata.remove("managedFields");

        // The items of a list come without their type, so it is always written afresh.
        members.retain(|name, _| name != "apiVersion" && name != "kind");
        let (api_version, kind) =
            (Value::from(&*kind.resource().api_version), Value::from(&*kind.resource().kind));
        let mut json = format!(r#"{{"apiVersion":{api_version},"kind":{kind},"metadata":"#);
        let start = json.len();
        json.push_str(&serde_json::to_string(&metadata)?);
        let metadata = start..json.len();
        if !members.is_empty() {
            json.push(',');
        }
        json.push_str(&serde_json::to_string(&members)?[1..]);

        let is_ours = |entry: &&Managed| {
            let rest = entry.manager.strip_prefix(operator);
            let named = rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
            named && entry.operation == "Apply" && entry.subresource.is_none()
        };
        let applied = header.managed_fields.iter().filter(is_ours);
        Ok(Self {
            key: Key::new(header.namespace.as_deref(), &header.name),
            version: header.resource_version.parse().unwrap_or(0),
            generation: header.generation,
            deleting: header.deletion_timestamp.is_some(),
            applied: applied
                .filter_map(|entry| Some(((*entry.manager).into(), entry.fields_v1?.get().into())))
                .collect(),
            uid: header.uid,
            json: json.into(),
            metadata,
        })
    }

    pub fn revision(&self) -> Revision {
        Revision::new(&self.uid, self.version)
    }

    /// The server has validated metadata, so it always decodes.
    pub fn meta(&self) -> ObjectMeta {
        serde_json::from_str(&self.json[self.metadata.clone()]).unwrap_or_default()
    }

    /// The `fieldsV1` that one of this operator's managers has applied.
    pub fn applied_by(&self, manager: &str) -> Option<Value> {
        let (_, fields) = self.applied.iter().find(|(name, _)| **name == *manager)?;
        serde_json::from_str(fields).ok()
    }

    /// What the operator's other managers have applied.
    pub fn applied_by_others(&self, manager: &str) -> impl Iterator<Item = Value> {
        let others = self.applied.iter().filter(move |(name, _)| **name != *manager);
        others.filter_map(|(_, fields)| serde_json::from_str(fields).ok())
    }

    /// One top-level member, such as `status`, even if the rest doesn't decode.
    pub fn member<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_str(serde_json::from_str::<Members>(&self.json).ok()?.get(name)?.get()).ok()
    }

    pub fn decode<K: DeserializeOwned>(&self) -> Result<K> {
        serde_json::from_str(&self.json).or_else(|_| {
            // Tracking the path costs time, so only a failure pays for it.
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&self.json)).map_err(
                |error| {
                    let kind: String = self.member("kind").unwrap_or_default();
                    let (path, cause) = (error.path(), error.inner().to_string());
                    let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
                    Error::invalid(format_args!("{kind} {} does not decode: {path}: {cause}", self.key))
                        .with_reason("Undecodable")
                },
            )
        })
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::sync::Arc;

    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;

    pub fn object(name: &str, uid: &str, version: Version, labels: Value) -> Arc<Stored> {
        let metadata =
            json!({"name": name, "uid": uid, "resourceVersion": version.to_string(), "labels": labels});
        Arc::new(parse(&json!({"metadata": metadata}).to_string()))
    }

    fn parse(json: &str) -> Stored {
        Stored::parse(&Kind::of::<ConfigMap>(), json, "op").unwrap()
    }

    #[test]
    fn only_this_operators_applied_fields_are_kept() {
        let entry = |manager, operation| json!({"manager": manager, "operation": operation, "fieldsV1": {"f:data": {}}});
        let entries =
            [entry("op", "Apply"), entry("op/1", "Update"), entry("op/2", "Apply"), entry("opera", "Apply")];
        let stored = parse(
            &json!({"data": {"a": "b"}, "metadata": {"name": "x", "managedFields": entries}}).to_string(),
        );
        assert_eq!(
            ["op", "op/1", "op/2", "opera"].map(|name| stored.applied_by(name).is_some()),
            [true, false, true, false]
        );
        assert_eq!(
            stored.decode::<Value>().unwrap(),
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "x"}, "data": {"a": "b"}})
        );
    }

    #[test]
    fn an_object_too_deep_to_decode_is_still_stored() {
        let stored = parse(&format!(
            r#"{{"metadata":{{"name":"x"}},"data":{}{}}}"#,
            "[".repeat(5000),
            "]".repeat(5000)
        ));
        assert_eq!(stored.meta().name.as_deref(), Some("x"));
        assert_eq!(stored.decode::<Value>().unwrap_err().reason(), "Undecodable");
    }
}
