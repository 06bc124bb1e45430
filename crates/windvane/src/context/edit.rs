//! Setting fields on objects that others own.
//!
//! Each parent edits under a field manager of its own, so the server keeps track of whose field is
//! whose: two parents can label one Node, and each withdraws only its own label.

use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Context, Site, contention::Repair, read::absent};
use crate::{
    Error, Key, Kind, Object, Result, access::Edits, cache::Stored, child::drift, cluster::Call,
    status::drop_nulls,
};

const ATTEMPTS: usize = 10;

/// The fields that a parent sets on somebody else's object.
///
/// ```
/// # use windvane::prelude::*;
/// let fields = Fields::new().label("tier", "gold").set(["spec", "unschedulable"], true);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Fields(Result<Value, String>);

impl Default for Fields {
    fn default() -> Self {
        Self(Ok(json!({})))
    }
}

impl Fields {
    /// None.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a label.
    pub fn label(self, key: &str, value: &str) -> Self {
        self.set(["metadata", "labels", key], value)
    }

    /// Sets an annotation.
    pub fn annotation(self, key: &str, value: &str) -> Self {
        self.set(["metadata", "annotations", key], value)
    }

    /// Sets the field at a path. Lists that Kubernetes merges by key, such as `containers`, get just
    /// the items given; any other list is replaced whole.
    pub fn set<'a>(self, path: impl IntoIterator<Item = &'a str>, value: impl Serialize) -> Self {
        Self(self.0.and_then(|mut fields| {
            let mut node = &mut fields;
            for step in path {
                if !node.is_object() && !node.is_null() {
                    return Err(format!("`{step}` is set inside a field that is not a map"));
                }
                node = &mut node[step];
            }
            *node = serde_json::to_value(value).map_err(|error| error.to_string())?;
            Ok(fields)
        }))
    }

    pub(super) fn into_value(self) -> Result<Value> {
        let mut fields = self.0.map_err(Error::invalid)?;
        drop_nulls(&mut fields);
        let is_object = fields.is_object() && fields.get("metadata").is_none_or(Value::is_object);
        if is_object { Ok(fields) } else { Err(Error::invalid("an object and its `metadata` must be maps")) }
    }
}

impl<A> Context<A> {
    /// Sets fields on an object that somebody else owns, and returns it. The object is never
    /// created: while it is absent, the parent waits.
    ///
    /// `fields` gets the object as it is, and is called again if that changes before the write
    /// lands. What it returns is *all* that this parent sets there: a field that it set before and
    /// now leaves out is withdrawn. A field that somebody else has set is taken over, unless that
    /// is this operator for another parent, which is a `Conflict`.
    pub async fn edit<K: Object>(
        &self,
        key: impl Into<Key>,
        fields: impl Fn(&K) -> Fields + Sync,
    ) -> Result<K>
    where
        A: Edits<K>,
    {
        self.site.edit(&Kind::of::<K>(), key.into(), &fields).await
    }

    /// Removes all the fields that this parent has set on an object, if it is still there. Fields
    /// with a default go back to it. Nothing does this for you: call it from `cleanup`.
    pub async fn withdraw<K: Object>(&self, key: impl Into<Key>) -> Result<()>
    where
        A: Edits<K>,
    {
        self.site.set_fields(&Kind::of::<K>(), key.into(), &|_| Ok(Fields::new())).await.map(drop)
    }
}

impl Site {
    pub(super) async fn edit<K: DeserializeOwned>(
        &self,
        kind: &Kind,
        key: Key,
        fields: &(impl Fn(&K) -> Fields + Sync),
    ) -> Result<K> {
        let key = self.locate(kind, key)?;
        let edited =
            self.set_fields(kind, key.clone(), &|live| Ok(fields(&self.hand_out(kind, live)?))).await?;
        self.hand_out_any(kind, edited)?.ok_or_else(|| absent(kind, &key))
    }

    pub(super) async fn set_fields(
        &self,
        kind: &Kind,
        key: Key,
        fields: &(dyn Fn(&Stored) -> Result<Fields> + Sync),
    ) -> Result<Option<Arc<Stored>>> {
        let key = self.locate(kind, key)?;
        let manager = format!("{}/{}", self.cluster.server.operator, self.lineage.id);
        let mut cached = self.read_unrecorded(kind, &key).await??;
        for _ in 0..ATTEMPTS {
            let Some(live) = cached else { return Ok(None) };
            let mut body = fields(&live)?.into_value()?;
            let whole: Value = live.decode()?;
            if is_set(&body, &whole, live.applied_by(&manager)) {
                return Ok(Some(live));
            }
            // Taking it would wake the other parent, which would take it back, without end.
            if live
                .applied_by_others(&manager)
                .iter()
                .any(|theirs| drift::is_contested(&body, &whole, theirs))
            {
                let message = format!(
                    "this operator sets the same field of {kind} {key} to another value, for another object"
                );
                return Err(Error::invalid(message).with_reason("Conflict"));
            }
            let desired = body.clone();
            let repair = Repair { kind, key: &key, desired: &desired };
            if let Some(wait) = self.repair_pause(repair).await? {
                return Err(wait);
            }
            body["apiVersion"] = json!(kind.resource().api_version);
            body["kind"] = json!(kind.resource().kind);
            // The UID keeps the apply from creating the object if it has just been deleted.
            for (name, value) in
                [("name", key.name()), ("uid", &live.uid), ("resourceVersion", &live.version.to_string())]
            {
                body["metadata"][name] = json!(value);
            }
            let fault = match self.write(&key, Call::apply(kind, &key, &manager, &body)).await? {
                Ok(edited) => {
                    if edited.version != live.version {
                        self.count_repair(repair);
                    }
                    return Ok(Some(edited));
                }
                Err(fault) => fault,
            };
            // Which refusal a lost race gets depends on the race, so look for the race itself.
            cached = self.cluster.sources(kind).fetch(&key).await?;
            if cached.as_ref().is_some_and(|now| now.revision() == live.revision()) || !fault.is_definite() {
                return Err(Error::from(fault).context(format_args!("cannot edit {kind} {key}")));
            }
        }
        Err(Error::stale(format_args!("{kind} {key}")))
    }
}

/// Whether just these fields are owned, with these values.
fn is_set(fields: &Value, live: &Value, owned: Option<Value>) -> bool {
    match owned.filter(|owned| *owned != json!({})) {
        Some(owned) => {
            drift::damage(fields, live, &owned).is_empty() && drift::is_all_wanted(fields, live, &owned)
        }
        None => *fields == json!({}),
    }
}
