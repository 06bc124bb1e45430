//! The status of an operator's own kinds: the author's fields beside the SDK's.

use std::ops::{Deref, DerefMut};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{Object, controller::READY};

/// A kind made by [`#[windvane::resource]`](crate::resource).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a kind of this operator's own",
    note = "define it with `#[windvane::resource]`, or add `foreign` to `#[windvane::reconciler(…)]` to reconcile somebody else's kind"
)]
pub trait Managed: Object + CustomResourceExt {
    /// The author's part of the status.
    type Status: Default + Serialize + DeserializeOwned;

    /// The built-in roles that gain this kind.
    #[doc(hidden)]
    const OPEN_TO: &'static [&'static str];

    /// The status, if it has one.
    fn reported(&self) -> Option<&Status<Self::Status>>;

    /// Whether it is `Ready` for its latest spec.
    fn is_ready(&self) -> bool {
        let ready = self.reported().and_then(|status| status.condition(READY));
        ready.is_some_and(|ready| {
            ready.status == "True" && ready.observed_generation == self.meta().generation
        })
    }

    /// Its kind, its name, and what it says of not being ready. For the message of whatever waits for it.
    fn why_not_ready(&self) -> String {
        let ready = self.reported().and_then(|status| status.condition(READY));
        let why =
            ready.filter(|ready| ready.status == "False").map_or("it is not ready", |ready| &ready.message);
        format!("{} {}: {why}", Self::kind(&()), self.meta().name.as_deref().unwrap_or_default())
    }
}

/// The `status` of a [`Managed`] kind. Dereferences to the author's fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "What the operator last observed.")]
#[non_exhaustive]
pub struct Status<T = NoFields> {
    /// The `metadata.generation` that the operator last reconciled, or -1 before the first reconcile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The object's conditions: `Ready`, `Reconciling`, `Stalled`, and any others that the operator reports.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "valid_conditions")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The most recent run-once child objects, such as Jobs. The operator does not create a listed child again after
    /// the child is deleted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ran_once: Vec<String>,
    /// The author's fields.
    #[serde(flatten)]
    pub fields: T,
}

/// `Condition` would deserialize without some of these, and the API server would then refuse it.
const REQUIRED_IN_CONDITION: [&str; 5] = ["type", "status", "reason", "message", "lastTransitionTime"];

/// An older operator's CRD may have allowed conditions that lack a required field. They must not stop the reconcile.
fn valid_conditions<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Condition>, D::Error> {
    let stored = Vec::<Value>::deserialize(deserializer)?;
    Ok(stored.iter().filter_map(parse_condition).collect())
}

/// Returns `None` for a condition that the SDK's schema would refuse.
pub(crate) fn parse_condition(stored: &Value) -> Option<Condition> {
    let has_required_fields = REQUIRED_IN_CONDITION.iter().all(|field| stored[field].is_string());
    Condition::deserialize(stored).ok().filter(|_| has_required_fields)
}

/// The author's part of a status that has only the SDK's fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NoFields {}

impl<T> Status<T> {
    /// The condition of this type.
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }
}

impl<T> Deref for Status<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.fields
    }
}

impl<T> DerefMut for Status<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.fields
    }
}

pub(crate) type JsonMap = Map<String, Value>;

/// Picks the author's fields out of a stored status, as the author's type would write them.
#[derive(Clone, Copy)]
pub(crate) struct StatusCodec(pub fn(&JsonMap) -> JsonMap);

impl StatusCodec {
    pub fn of<S: Default + Serialize + DeserializeOwned>() -> Self {
        Self(|stored| to_map(&S::deserialize(stored).unwrap_or_default()).unwrap_or_default())
    }
}

pub(crate) fn to_map(fields: &impl Serialize) -> serde_json::Result<JsonMap> {
    let mut value = serde_json::to_value(fields)?;
    drop_nulls(&mut value);
    serde_json::from_value(value)
}

/// The server drops a null or refuses it, so either way it would never read back as written.
pub(crate) fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            members.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
