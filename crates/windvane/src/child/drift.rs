//! Whether anyone has changed the fields that we applied, told without asking the server.
//!
//! Comparing values can't tell: the server fills in defaults and turns `1000m` into `1`. But whoever
//! changes or removes a field takes it out of our `managedFields` entry. So an object is intact if
//! that entry still covers all that we want, and our list items are still in our order.
//!
//! In an entry, `f:name` is a field, `k:{…}` a list item by its key, `v:…` a member of a set, and
//! an empty node something that is owned as a whole.

use serde_json::{Value, json};

use crate::status::JsonMap;

/// A spot where the live object is no longer ours.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Damage {
    /// The path through our entry to the map or list that is damaged.
    pub place: Vec<String>,
    /// The field that it has lost, or `None` for a list's items.
    pub field: Option<String>,
}

/// Fields that name the object, which no manager owns.
const UNOWNED: [&str; 2] = ["apiVersion", "kind"];
const UNOWNED_METADATA: [&str; 2] = ["name", "namespace"];

pub(crate) fn damage(wanted: &Value, live: &Value, owned: &Value) -> Vec<Damage> {
    let mut walk = Walk { place: Vec::new(), found: Vec::new() };
    walk.value(wanted, live, owned);
    walk.found
}

/// The converse, for objects that can carry no digest of what we last applied: whether all that we
/// own is still wanted, with the value that it has.
pub(crate) fn is_all_wanted(wanted: &Value, live: &Value, owned: &Value) -> bool {
    !any_leaf(wanted, live, owned, &|wanted, live| wanted.is_null() || !is_same(wanted, live))
}

/// Whether we want another value for something that is in somebody else's entry.
pub(crate) fn is_contested(wanted: &Value, live: &Value, theirs: &Value) -> bool {
    *theirs != json!({})
        && any_leaf(wanted, live, theirs, &|wanted, live| !wanted.is_null() && !is_same(wanted, live))
}

/// Whether `test` holds for anything in `owned`. What is not wanted, or not there, is null.
fn any_leaf(wanted: &Value, live: &Value, owned: &Value, test: &impl Fn(&Value, &Value) -> bool) -> bool {
    let mut steps = owned.as_object().into_iter().flatten().filter(|(step, _)| *step != ".").peekable();
    if steps.peek().is_none() {
        return test(wanted, live);
    }
    steps.any(|(step, owned)| any_leaf(follow(wanted, step), follow(live, step), owned, test))
}

pub(super) fn follow<'a>(value: &'a Value, step: &str) -> &'a Value {
    if let Some(name) = step.strip_prefix("f:") {
        return &value[name];
    }
    let key: Option<Value> = step.get(2..).and_then(|key| serde_json::from_str(key).ok());
    let mut items = value.as_array().into_iter().flatten();
    key.and_then(|key| items.find(|item| contains(item, &key) || agrees(item, &key))).unwrap_or(&Value::Null)
}

fn is_same(one: &Value, other: &Value) -> bool {
    contains(one, other) && contains(other, one)
}

/// A merge patch that removes the keys that we do not want from the maps at `paths`, if there are any.
pub(crate) fn strays(wanted: &Value, live: &Value, paths: &[Vec<String>]) -> Option<Value> {
    let mut patch = Value::Null;
    for path in paths {
        let (wanted, live) =
            path.iter().fold((wanted, live), |(wanted, live), step| (&wanted[step], &live[step]));
        for key in
            live.as_object().into_iter().flat_map(JsonMap::keys).filter(|key| wanted.get(key).is_none())
        {
            path.iter().fold(&mut patch, |node, step| &mut node[step])[key] = Value::Null;
        }
    }
    patch.is_object().then_some(patch)
}

struct Walk {
    place: Vec<String>,
    found: Vec<Damage>,
}

impl Walk {
    fn value(&mut self, wanted: &Value, live: &Value, owned: &Value) {
        let is_whole = owned.as_object().is_none_or(|node| node.keys().all(|key| key == "."));
        match wanted {
            // An empty node is also what remains of some maps when all our keys are taken from them.
            Value::Object(_) if is_whole && !contains(live, wanted) => self.report(None),
            Value::Object(fields) if !is_whole => self.fields(fields, live, owned),
            Value::Array(items) if !is_whole => self.items(items, live, owned),
            _ => {}
        }
    }

    fn fields(&mut self, fields: &JsonMap, live: &Value, owned: &Value) {
        for (name, wanted) in fields {
            let unowned = match &self.place[..] {
                [] => UNOWNED.contains(&&**name),
                [only] => only == "f:metadata" && UNOWNED_METADATA.contains(&&**name),
                _ => false,
            };
            let step = format!("f:{name}");
            match owned.get(&step) {
                Some(owned) => self.enter(step, wanted, &live[name], owned),
                None if unowned || is_hollow(wanted) => {}
                None => self.report(Some(step)),
            }
        }
    }

    fn items(&mut self, items: &[Value], live: &Value, owned: &Value) {
        let mut keys: Vec<(&String, Value)> = (owned.as_object().into_iter().flat_map(JsonMap::keys))
            .filter_map(|step| Some((step, serde_json::from_str(step.get(2..)?).ok()?)))
            .collect();
        let live = live.as_array().map_or(&[][..], Vec::as_slice);
        let mut last = None;
        for item in items {
            // A key may have defaulted parts, such as a port's protocol. Of those that fit, this
            // item's is none that a sibling spells out in full.
            let is_siblings = |key: &Value| items.iter().any(|other| other != item && contains(other, key));
            let fits =
                |(_, key): &(&String, Value)| contains(item, key) || agrees(item, key) && !is_siblings(key);
            let Some((step, key)) = keys.iter().position(fits).map(|at| keys.swap_remove(at)) else {
                self.report(None);
                continue;
            };
            let position = live.iter().position(|live| contains(live, &key));
            if let Some(at) = position {
                if position < last {
                    self.report(None);
                }
                last = position;
                self.enter(step.clone(), item, &live[at], &owned[step]);
            }
        }
    }

    fn enter(&mut self, step: String, wanted: &Value, live: &Value, owned: &Value) {
        self.place.push(step);
        self.value(wanted, live, owned);
        self.place.pop();
    }

    fn report(&mut self, field: Option<String>) {
        self.found.push(Damage { place: self.place.clone(), field });
    }
}

/// Whether it is nothing but empty maps and lists, of which the server may record no owner.
fn is_hollow(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_hollow),
        Value::Array(items) => items.is_empty(),
        _ => false,
    }
}

/// Whether `item` has no part that differs from `key`.
fn agrees(item: &Value, key: &Value) -> bool {
    key.as_object()
        .is_some_and(|key| key.iter().all(|(name, part)| item.get(name).is_none_or(|ours| ours == part)))
}

/// Whether `whole` has all of `part`. The server leaves zero values out, and adds defaults.
fn contains(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (_, Value::Object(fields)) => fields.iter().all(|(name, part)| contains(&whole[name], part)),
        (Value::Array(all), Value::Array(items)) => {
            all.len() == items.len() && all.iter().zip(items).all(|(whole, part)| contains(whole, part))
        }
        (Value::Number(whole), Value::Number(part)) if part.is_f64() => whole.as_f64() == part.as_f64(),
        (Value::Null, part) => is_hollow(part) || *part == false || *part == 0 || *part == "",
        _ => whole == part,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn intact(wanted: Value, live: Value, owned: Value) -> bool {
        damage(&wanted, &live, &owned).is_empty()
    }

    #[test]
    fn an_owned_field_is_intact_whatever_the_server_made_of_it() {
        assert!(intact(json!({"cpu": "1000m"}), json!({"cpu": "1", "more": 1}), json!({"f:cpu": {}})));
        assert!(!intact(json!({"cpu": "1", "b": 1}), json!({"cpu": "1", "b": 1}), json!({"f:b": {}})));
    }

    #[test]
    fn a_port_without_a_protocol_is_not_mistaken_for_its_udp_twin() {
        let (tcp, udp) = (json!({"port": 53, "protocol": "TCP"}), json!({"port": 53, "protocol": "UDP"}));
        let wanted = json!([{"port": 53}, udp]);
        let node = json!({".": {}, "f:port": {}, "f:protocol": {}});
        assert!(intact(
            wanted.clone(),
            json!([tcp, udp]),
            json!({format!("k:{udp}"): node, format!("k:{tcp}"): node})
        ));
        assert!(!intact(wanted, json!([udp]), json!({format!("k:{udp}"): node})));
    }

    #[test]
    fn our_items_must_keep_their_order_among_others() {
        let owned = json!({r#"v:"a""#: {}, r#"v:"b""#: {}});
        assert!(intact(json!(["a", "b"]), json!(["a", "theirs", "b"]), owned.clone()));
        assert!(!intact(json!(["a", "b"]), json!(["b", "a"]), owned));
    }

    #[test]
    fn a_map_that_lost_all_our_keys_is_not_mistaken_for_an_atomic_one() {
        let (wanted, owned) = (json!({"map": {"a": "1"}}), json!({"f:map": {}}));
        assert!(intact(wanted.clone(), json!({"map": {"a": "1"}}), owned.clone()));
        assert!(!intact(wanted, json!({"map": {"a": "2"}}), owned));
    }
}
