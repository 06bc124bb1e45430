//! An object as the cache holds it.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    sync::OnceLock,
};

use kube::core::ObjectMeta;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::{
    Raw,
    pack::Packed,
    raw::{Managed, Metadata},
};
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
    /// A hash of a wish that this version is known to fulfil, so that it need not be looked at again.
    pub fulfils: OnceLock<u64>,
    /// The object without `managedFields`, which is often half of it. Then, each after a [`GAP`],
    /// the name of each of this operator's managers and the fields that it has applied.
    text: Packed,
    metadata: Range<usize>,
    end_of_object: usize,
}

/// It cannot occur in JSON or in a manager's name.
const GAP: &str = "\0";

impl Stored {
    pub fn new(
        kind: &Kind,
        raw: &Raw<'_>,
        operator: &str,
        exemplars: Option<&super::Exemplars>,
    ) -> serde_json::Result<Self> {
        let (header, resource) = (&raw.inner, kind.resource());
        let mut text = String::with_capacity(2 * (raw.length() + header.length()));
        // The items of a list come without their type, so it is always written afresh.
        text.extend([r#"{"apiVersion":""#, &resource.api_version, r#"","kind":""#, &resource.kind]);
        text.push_str(r#"","metadata":{"#);
        let start = text.len() - 1;
        header.close(&mut text, &[]);
        let metadata = start..text.len();
        raw.close(&mut text, &["apiVersion", "kind"]);
        let end_of_object = text.len();

        let is_ours = |entry: &&Managed| {
            let rest = entry.manager.strip_prefix(operator);
            let named = rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
            named && entry.operation == "Apply" && entry.subresource.is_none()
        };
        for entry in header.inner.iter().flatten().filter(is_ours) {
            text.extend(entry.fields_v1.iter().flat_map(|fields| [GAP, &entry.manager, GAP, fields.get()]));
        }
        let word = |name| header.get::<String>(name);
        Ok(Self {
            key: Key::new(word("namespace")?.as_deref(), &word("name")?.unwrap_or_default()),
            uid: word("uid")?.unwrap_or_default().into(),
            version: word("resourceVersion")?.and_then(|version| version.parse().ok()).unwrap_or(0),
            generation: header.get("generation")?,
            deleting: header.get::<IgnoredAny>("deletionTimestamp")?.is_some(),
            fulfils: OnceLock::new(),
            text: match exemplars {
                Some(exemplars) => exemplars.pack(kind, text),
                None => Packed::plain(text),
            },
            metadata,
            end_of_object,
        })
    }

    pub fn revision(&self) -> Revision {
        Revision::new(&self.uid, self.version)
    }

    /// The server has validated metadata, so it always decodes.
    pub fn meta(&self) -> ObjectMeta {
        serde_json::from_str(&self.text.text()[self.metadata.clone()]).unwrap_or_default()
    }

    /// One member of the metadata.
    pub fn meta_member<T: DeserializeOwned + Default>(&self, name: &str) -> T {
        let text = self.text.text();
        let found =
            serde_json::from_str::<Metadata>(&text[self.metadata.clone()]).and_then(|all| all.get(name));
        found.ok().flatten().unwrap_or_default()
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        self.meta_member("labels")
    }

    pub fn label(&self, key: &str) -> Option<String> {
        self.labels().remove(key)
    }

    pub fn is_applied_by(&self, manager: &str) -> bool {
        self.applied(&self.text.text()).any(|(name, _)| name == manager)
    }

    /// The `fieldsV1` that one of this operator's managers has applied.
    pub fn applied_by(&self, manager: &str) -> Option<Value> {
        let text = self.text.text();
        let (_, fields) = self.applied(&text).find(|(name, _)| *name == manager)?;
        serde_json::from_str(fields).ok()
    }

    /// What the operator's other managers have applied.
    pub fn applied_by_others(&self, manager: &str) -> Vec<Value> {
        let text = self.text.text();
        let others = self.applied(&text).filter(|(name, _)| *name != manager);
        others.filter_map(|(_, fields)| serde_json::from_str(fields).ok()).collect()
    }

    fn applied<'a>(&self, text: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let mut parts = text[self.end_of_object..].split(GAP).skip(1);
        std::iter::from_fn(move || parts.next().zip(parts.next()))
    }

    /// One top-level member other than the metadata, such as `status`, even if the rest doesn't decode.
    pub fn member<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let text = self.text.text();
        serde_json::from_str::<Raw>(&text[..self.end_of_object]).ok()?.get(name).ok()?
    }

    pub fn decode<K: DeserializeOwned>(&self) -> Result<K> {
        let json = &self.text.text()[..self.end_of_object];
        serde_json::from_str(json).or_else(|_| {
            // Tracking the path costs time, so only a failure pays for it.
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(|error| {
                let kind: String = self.member("kind").unwrap_or_default();
                let (path, cause) = (error.path(), error.inner().to_string());
                let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
                Error::invalid(format_args!("{kind} {} does not decode: {path}: {cause}", self.key))
                    .with_reason("Undecodable")
            })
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
        Stored::new(&Kind::of::<ConfigMap>(), &serde_json::from_str(json).unwrap(), "op", None).unwrap()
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
