//! Moves fields between field managers before a child is updated. [`ManagedFields`] has the rules.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Site, apply::Wish};
use crate::{
    Result,
    cache::Stored,
    child::{ManagedFields, dropped_fields},
    cluster::Call,
};

impl Site {
    /// Returns the merge patch that must precede the apply of `wish`, if there is one.
    pub(super) async fn field_ownership_patch(
        &self,
        wish: &Wish,
        live: &Arc<Stored>,
    ) -> Result<Option<Value>> {
        let server = &self.cluster.server;
        let previous = &self.pass.controller.runtime.previous;
        let drops_fields = live
            .applied_by(&server.operator)
            .is_some_and(|owned| !dropped_fields(&wish.body, &owned).is_empty());
        if !drops_fields && !previous.is_declared() {
            return Ok(None);
        }
        // The cache drops other managers' `managedFields`, so this reads past it.
        let whole: Value = match server.send(Call::get(&wish.kind, &wish.key)).await {
            // The apply that follows will find that out too.
            Err(fault) if fault.code() == Some(404) => return Ok(None),
            answer => serde_json::from_str(&answer?)?,
        };
        let mut fields = ManagedFields::of(&whole, &server.operator);
        let before = fields.entries.clone();
        fields.inherit(&previous.field_managers, spared_fields(wish));
        if fields.drops_replicas(&wish.body) && self.cluster.is_scalable(&wish.kind).await? {
            fields.hand_over_replicas();
        }
        fields.unshare_dropped(&wish.body);

        let finalizers = previous.remove_finalizers(&live.meta_member::<Vec<String>>("finalizers"));
        if fields.entries == before && finalizers.is_none() {
            return Ok(None);
        }
        let mut metadata =
            json!({"resourceVersion": live.version.to_string(), "managedFields": fields.entries});
        if let Some(finalizers) = finalizers {
            metadata["finalizers"] = json!(finalizers);
        }
        Ok(Some(json!({"metadata": metadata})))
    }
}

/// The top-level fields in which what the previous operator has set stays, although the reconciler does not set it.
fn spared_fields(wish: &Wish) -> &'static [&'static str] {
    if wish.kind.is_core("PersistentVolumeClaim") {
        // Nearly all of a PVC's spec is immutable.
        return &["status", "spec"];
    }
    if wish.kind.is_core("Secret") && (wish.retained || wish.holds_credentials) {
        // A password that the reconciler does not know of may still open the data.
        return &["status", "data", "stringData", "type"];
    }
    &["status"]
}
