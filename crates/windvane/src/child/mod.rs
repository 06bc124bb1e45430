//! The pure rules about children: whose an object is, whether it has drifted, and how to mend it.

mod deletion_policy;
pub(crate) mod drift;
pub(crate) mod fold;
mod managed_fields;
mod marks;
mod owners;
mod parent_record;
mod tracking;

pub(crate) use deletion_policy::{DeletionEvidence, MarkerState, NamespaceState};
pub(crate) use managed_fields::{ManagedFields, dropped as dropped_fields};
pub(crate) use marks::{
    Bond, Claim, Lineage, MANAGEMENT_CLUSTER_ANNOTATION, Marks, SHARD_LABEL, children_selector,
};
pub use marks::{PARENT_ANNOTATION, PARENT_LABEL, PAUSED_ANNOTATION, REGENERATE_ANNOTATION};
pub(crate) use owners::DEFAULT_NAMESPACE;
pub use owners::DELETION_MARKER_LABEL;
pub(crate) use parent_record::ParentRecord;

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Result;

/// No object has this version, so an apply that demands it can only create.
pub(crate) const CREATE_ONLY: &str = "1";

/// Moves a Secret's `stringData` into `data`, and returns that. The server stores only `data`, so a
/// key sent the other way could be neither checked nor removed.
pub(crate) fn inline_string_data(secret: &mut Value) -> Result<BTreeMap<String, ByteString>> {
    let mut data = Option::<BTreeMap<String, ByteString>>::deserialize(&secret["data"])?.unwrap_or_default();
    let text = Option::<BTreeMap<String, String>>::deserialize(secret["stringData"].take())?;
    data.extend(text.into_iter().flatten().map(|(key, value)| (key, ByteString(value.into()))));
    secret["data"] = json!(data);
    Ok(data)
}
