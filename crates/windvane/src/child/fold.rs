//! Mends the hand edits that a forced apply cannot.
//!
//! Somebody changes a Service's port from 80 to 81, or an env `value` to `valueFrom`. An apply puts
//! ours back but may not remove theirs, and the two together are invalid for ever. Moving their
//! fields into our `managedFields` entry lets the next apply remove them. Only fields at the spot
//! that the server complains of are moved, so an autoscaler's replicas and an injected sidecar stay.

use serde_json::{Value, json};

use super::drift::Damage;
use crate::status::JsonMap;

/// Rewrites `entries`, and returns whether anything moved. `causes` are paths like `spec.ports[1].name`.
pub(crate) fn fold(entries: &mut Vec<Value>, manager: &str, damage: &[Damage], causes: &[&str]) -> bool {
    let Some(ours) = entries.iter().position(|entry| is_applied_by(entry, manager)) else {
        return false;
    };
    let mut moved = false;
    for spot in causes.iter().filter_map(|cause| spot(damage, cause)) {
        for at in 0..entries.len() {
            if at == ours || !entries[at]["subresource"].is_null() {
                continue;
            }
            if let Some(theirs) = take(&mut entries[at]["fieldsV1"], &spot) {
                json_patch::merge(
                    spot.iter().fold(&mut entries[ours]["fieldsV1"], |node, step| &mut node[step]),
                    &theirs,
                );
                moved = true;
            }
        }
    }
    entries.retain(|entry| entry["fieldsV1"] != json!({}));
    moved
}

/// Whether it is the entry of what `manager` has applied to the object itself.
pub(super) fn is_applied_by(entry: &Value, manager: &str) -> bool {
    entry["manager"] == manager && entry["operation"] == "Apply" && entry["subresource"].is_null()
}

/// The narrowest part of the object that holds both some damage and what the server complains of.
fn spot(damage: &[Damage], cause: &str) -> Option<Vec<String>> {
    // The indexes in a cause are those of the merged object, which we never see.
    let cause: Vec<String> =
        cause.split('.').map(|step| format!("f:{}", step.split('[').next().unwrap_or(step))).collect();
    let spots = damage.iter().filter_map(|Damage { place, field }| {
        let fields: Vec<String> = place.iter().filter(|step| step.starts_with("f:")).cloned().collect();
        let branch = cause.strip_prefix(&fields[..])?.first();
        match branch {
            Some(branch) if Some(branch) == field.as_ref() || place.len() == 1 => {
                Some(place.iter().chain([branch]).cloned().collect())
            }
            // One of several alternatives was swapped for another, or a list's items were.
            _ => (place.len() > 1).then(|| place.clone()),
        }
    });
    spots.max_by_key(Vec::len)
}

/// Removes the node at `path`, and those above it that this leaves empty, which would mean "owned".
pub(super) fn take(node: &mut Value, path: &[String]) -> Option<Value> {
    let (step, rest) = path.split_first()?;
    let node = node.as_object_mut()?;
    if rest.is_empty() {
        return node.remove(step);
    }
    let taken = take(node.get_mut(step)?, rest)?;
    if node[step].as_object().is_some_and(JsonMap::is_empty) {
        node.remove(step);
    }
    Some(taken)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_fields_complained_of_change_hands() {
        let entry = |manager, operation, spec| json!({"manager": manager, "operation": operation, "fieldsV1": {"f:spec": spec}});
        let mut entries = vec![
            entry("op", "Apply", json!({"f:selector": {}})),
            entry("kubectl", "Update", json!({"f:ports": {"k:81": {}}, "f:sessionAffinity": {}})),
        ];
        let damage = [Damage { place: vec!["f:spec".into()], field: Some("f:ports".into()) }];
        assert!(!fold(&mut entries, "op", &damage, &["metadata.name", "spec.clusterIP"]));
        assert!(fold(&mut entries, "op", &damage, &["spec.ports[1].name"]));
        assert_eq!(
            entries,
            [
                entry("op", "Apply", json!({"f:selector": {}, "f:ports": {"k:81": {}}})),
                entry("kubectl", "Update", json!({"f:sessionAffinity": {}})),
            ]
        );
    }
}
