//! Changes which field manager owns what, so that the next apply removes the right fields.
//!
//! Server-side apply removes a field only when its last owner stops setting it. That is wrong in three cases:
//!
//! - The operator that this one replaces will never apply again, so its fields would stay for ever.
//! - An adopted or restored child shares its fields with whoever created it, so the reconciler could not remove them.
//! - `spec.replicas` must not be removed when the reconciler makes way for an autoscaler. It would be reset to 1.

use serde_json::{Value, json};

use super::{
    PARENT_ANNOTATION,
    drift::{follow, is_contested},
    fold::{is_applied_by, take},
};

/// Owns `spec.replicas` from the moment that the reconciler stops setting it until something scales the child.
const REPLICAS_MANAGER: &str = "windvane-replicas-handover";

const REPLICAS: [&str; 2] = ["f:spec", "f:replicas"];

/// The steps from the root of a `fieldsV1` to one of its nodes.
type Path = Vec<String>;

/// The `managedFields` of one object, as `manager` sees them.
pub(crate) struct ManagedFields<'a> {
    pub entries: Vec<Value>,
    manager: &'a str,
    api_version: &'a str,
}

impl<'a> ManagedFields<'a> {
    pub fn of(object: &'a Value, manager: &'a str) -> Self {
        let entries = object["metadata"]["managedFields"].as_array().cloned().unwrap_or_default();
        Self { entries, manager, api_version: object["apiVersion"].as_str().unwrap_or_default() }
    }

    /// Makes the fields of the `previous` managers ours, except for the top-level fields in `spared`.
    pub fn inherit(&mut self, previous: &[String], spared: &[&str]) {
        let mut inherited = json!({});
        for entry in self.others_mut() {
            if !previous.iter().any(|name| entry["manager"] == **name) {
                continue;
            }
            let Some(fields) = entry["fieldsV1"].as_object_mut() else { continue };
            let is_spared = |step: &str| spared.iter().any(|name| step.strip_prefix("f:") == Some(name));
            let (kept, taken) = std::mem::take(fields).into_iter().partition(|(step, _)| is_spared(step));
            *fields = kept;
            json_patch::merge(&mut inherited, &Value::Object(taken));
        }
        self.drop_empty_entries();
        if inherited == json!({}) {
            return;
        }
        match self.entries.iter().position(|entry| is_applied_by(entry, self.manager)) {
            Some(ours) => json_patch::merge(&mut self.entries[ours]["fieldsV1"], &inherited),
            None => self.add_entry(self.manager, "Apply", inherited),
        }
    }

    /// Whether we own `spec.replicas`, and `wanted` no longer sets it.
    pub fn drops_replicas(&self, wanted: &Value) -> bool {
        wanted["spec"]["replicas"].is_null()
            && self.ours().is_some_and(|ours| node(ours, &REPLICAS).is_some())
    }

    /// Gives `spec.replicas` to a manager that never writes, so that the field keeps its value.
    pub fn hand_over_replicas(&mut self) {
        let path = REPLICAS.map(str::to_owned);
        for entry in self.entries.iter_mut().filter(|entry| is_applied_by(entry, self.manager)) {
            take(&mut entry["fieldsV1"], &path);
        }
        if !self.entries.iter().any(|entry| node(&entry["fieldsV1"], &REPLICAS).is_some()) {
            self.add_entry(REPLICAS_MANAGER, "Update", json!({"f:spec": {"f:replicas": {}}}));
        }
    }

    /// If the child was adopted or restored, takes from the other managers what we own and `wanted` no longer sets.
    ///
    /// On a child that we created, a second owner of a field has asked for that field on purpose, and keeps it.
    pub fn unshare_dropped(&mut self, wanted: &Value) {
        let mark = ["f:metadata", "f:annotations", &format!("f:{PARENT_ANNOTATION}")];
        let was_adopted = self.others_mut().any(|entry| node(&entry["fieldsV1"], &mark).is_some());
        let Some(ours) = self.ours().filter(|_| was_adopted) else { return };
        let dropped = dropped(wanted, ours);
        for entry in self.others_mut() {
            for path in &dropped {
                take(&mut entry["fieldsV1"], path);
            }
        }
        self.drop_empty_entries();
    }

    /// Names the managers that have set a field to another value than `wanted` has. A manager that only removes or
    /// adds fields cannot be told by that, so failing those, this names the last one that has written.
    pub fn rivals(&self, wanted: &Value, live: &Value) -> Vec<&str> {
        let others = self
            .entries
            .iter()
            .filter(|entry| entry["manager"] != self.manager && !is_edit(entry, self.manager));
        let others = others.filter(|entry| entry["subresource"] != "status");
        let mut rivals =
            Vec::from_iter(others.clone().filter(|entry| is_contested(wanted, live, &entry["fieldsV1"])));
        if rivals.is_empty() {
            rivals.extend(others.max_by_key(|entry| entry["time"].as_str()));
        }
        rivals.into_iter().filter_map(|entry| entry["manager"].as_str()).collect()
    }

    fn ours(&self) -> Option<&Value> {
        self.entries.iter().find(|entry| is_applied_by(entry, self.manager)).map(|entry| &entry["fieldsV1"])
    }

    /// The other entries for the object itself.
    fn others_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        let manager = self.manager;
        self.entries.iter_mut().filter(move |entry| {
            entry["subresource"].is_null() && !is_applied_by(entry, manager) && !is_edit(entry, manager)
        })
    }

    fn add_entry(&mut self, manager: &str, operation: &str, fields: Value) {
        self.entries.push(json!({
            "manager": manager, "operation": operation, "apiVersion": self.api_version,
            "fieldsType": "FieldsV1", "fieldsV1": fields,
        }));
    }

    fn drop_empty_entries(&mut self) {
        self.entries.retain(|entry| entry["fieldsV1"] != json!({}));
    }
}

/// Lists what `owned` has and `wanted` no longer sets.
///
/// A list item, or a part of one, is listed as a whole: its creator also owns the defaults that the API server filled
/// in, and a probe that is left with only those is invalid. Elsewhere each of our fields is listed by itself, so that
/// the other keys of a map such as `data` stay.
pub(crate) fn dropped(wanted: &Value, owned: &Value) -> Vec<Path> {
    fn walk(wanted: &Value, owned: &Value, path: &mut Path, found: &mut Vec<Path>) {
        for (step, owned) in owned.as_object().into_iter().flatten().filter(|(step, _)| *step != ".") {
            let wanted = follow(wanted, step);
            path.push(step.clone());
            let is_in_list = path.iter().any(|step| !step.starts_with("f:"));
            if wanted.is_null() && (is_in_list || *owned == json!({})) {
                found.push(path.clone());
            } else {
                walk(wanted, owned, path, found);
            }
            path.pop();
        }
    }

    let mut found = Vec::new();
    walk(wanted, owned, &mut Vec::new(), &mut found);
    found
}

/// Whether it is the entry of one of this operator's parents that has set fields with `cx.edit`.
fn is_edit(entry: &Value, manager: &str) -> bool {
    let suffix = entry["manager"].as_str().and_then(|name| name.strip_prefix(manager));
    suffix.is_some_and(|suffix| suffix.starts_with('/'))
}

fn node<'a>(fields: &'a Value, path: &[&str]) -> Option<&'a Value> {
    path.iter().try_fold(fields, |node, step| node.get(step))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(manager: &str, operation: &str, fields: Value) -> Value {
        json!({"manager": manager, "operation": operation, "fieldsV1": fields})
    }

    #[test]
    fn a_dropped_field_is_taken_from_other_managers_only_on_an_adopted_child() {
        let ours = entry("op", "Apply", json!({"f:data": {"f:a": {}}}));
        let theirs = entry("old", "Update", json!({"f:data": {"f:a": {}, "f:b": {}}}));
        let handover = json!({"f:metadata": {"f:annotations": {"f:windvane.dev/parent": {}}}});
        let theirs_after = |entries: Value| {
            let object = json!({"metadata": {"managedFields": entries}});
            let mut fields = ManagedFields::of(&object, "op");
            fields.unshare_dropped(&json!({}));
            fields.entries[1]["fieldsV1"].clone()
        };
        assert_eq!(theirs_after(json!([ours, theirs])), theirs["fieldsV1"]);
        assert_eq!(
            theirs_after(json!([ours, theirs, entry("kubectl", "Update", handover)])),
            json!({"f:data": {"f:b": {}}})
        );
    }

    #[test]
    fn a_part_of_a_list_item_is_dropped_as_a_whole() {
        let item = r#"k:{"name":"a"}"#;
        let owned = json!({"f:containers": {item: {".": {}, "f:name": {}, "f:probe": {"f:exec": {}}}}});
        assert_eq!(
            dropped(&json!({"containers": [{"name": "a"}]}), &owned),
            [["f:containers", item, "f:probe"]]
        );
        assert_eq!(dropped(&json!({}), &owned), [["f:containers", item]]);
    }
}
