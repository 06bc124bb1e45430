//! Whether a change to a CRD leaves every stored object valid.
//!
//! A CRD becomes an *outline*: the path of each field, with what the schema asks of it. Two outlines are
//! compared rule by rule. A rule that cannot be shown to be looser counts as a break.

pub mod reference;

use serde_json::{Map, Value, json};

/// Compiles the Rust in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/tutorial.md")]
struct Manual;

/// Rules by path.
pub type Outline = Map<String, Value>;

/// Of the CRDs in a `List`.
pub fn outline(manifests: &Value) -> Outline {
    let mut outline = Outline::new();
    for crd in list(&manifests["items"]).iter().filter(|it| it["kind"] == "CustomResourceDefinition") {
        let (name, spec) = (crd["metadata"]["name"].as_str().unwrap_or_default(), &crd["spec"]);
        for version in list(&spec["versions"]).iter().filter(|version| version["served"] == true) {
            let path = format!("{name}/{}", version["name"].as_str().unwrap_or_default());
            walk(&version["schema"]["openAPIV3Schema"], &path, &mut outline);
            let root = &mut outline[&path];
            (root["kind"], root["scope"]) = (spec["names"]["kind"].clone(), spec["scope"].clone());
        }
    }
    outline.sort_keys();
    outline.values_mut().for_each(Value::sort_all_objects);
    outline
}

fn walk(schema: &Value, path: &str, outline: &mut Outline) {
    let mut rules = Map::new();
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        match &**keyword {
            "description" | "title" | "example" => {}
            "properties" => {
                let fields = value.as_object().into_iter().flatten();
                fields.for_each(|(name, field)| walk(field, &format!("{path}.{name}"), outline));
            }
            "items" | "additionalProperties" if value.is_object() => {
                walk(value, &format!("{path}[]"), outline)
            }
            "x-kubernetes-validations" => {
                rules.insert("rules".into(), list(value).iter().map(|it| it["rule"].clone()).collect());
            }
            _ => drop(rules.insert(keyword.clone(), value.clone())),
        }
    }
    outline.insert(path.into(), rules.into());
}

/// A sentence for each way in which `new` would refuse, cut or change an object that `old` has taken.
pub fn breaks(old: &Outline, new: &Outline) -> Vec<String> {
    let mut breaks = Vec::new();
    for (path, before) in old {
        let Some(after) = new.get(path) else {
            breaks.push(format!("{path} is gone"));
            continue;
        };
        let keywords = [before, after].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
        for keyword in std::collections::BTreeSet::from_iter(keywords) {
            let (was, is) = (&before[keyword], &after[keyword]);
            let is_within =
                |part: &Value, whole: &Value| list(part).iter().all(|it| list(whole).contains(it));
            let is_defaulted = |field: &Value| {
                let field = new.get(&format!("{path}.{}", field.as_str().unwrap_or_default()));
                field.is_some_and(|field| field.get("default").is_some())
            };
            let is_looser = match &**keyword {
                "required" => list(is).iter().all(|field| list(was).contains(field) || is_defaulted(field)),
                "rules" => is_within(is, was),
                "nullable" | "x-kubernetes-preserve-unknown-fields" => *was != json!(true),
                "pattern" | "format" => is.is_null(),
                "enum" => is.is_null() || !was.is_null() && is_within(was, is),
                max if max.starts_with("max") => {
                    is.is_null() || !was.is_null() && is.as_f64() >= was.as_f64()
                }
                min if min.starts_with("min") => {
                    is.is_null() || !was.is_null() && is.as_f64() <= was.as_f64()
                }
                _ => false,
            };
            if was != is && !is_looser {
                breaks.push(format!("{path}: {keyword} was {was}, and is {is}"));
            }
        }
    }
    breaks
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(spec: &Value) -> Outline {
        let version = json!({"name": "v1", "served": true, "schema": {"openAPIV3Schema": spec}});
        outline(&json!({"items": [{"kind": "CustomResourceDefinition", "spec": {"versions": [version]}}]}))
    }

    #[test]
    fn a_change_passes_in_the_direction_that_loosens_and_fails_in_the_other() {
        let field = |rules: Value| json!({"properties": {"a": {"items": rules}}});
        for (tight, loose) in [
            (json!({}), json!({"properties": {"a": {"type": "string"}}})),
            (json!({"required": ["a"]}), json!({})),
            (field(json!({"maxLength": 5})), field(json!({"maxLength": 6}))),
            (field(json!({"maximum": 5})), field(json!({}))),
            (field(json!({"minimum": 1})), field(json!({"minimum": 0}))),
            (field(json!({"enum": ["a"]})), field(json!({"enum": ["a", "b"]}))),
            (field(json!({"enum": ["a"]})), field(json!({}))),
            (field(json!({"pattern": "a"})), field(json!({}))),
            (field(json!({})), field(json!({"nullable": true}))),
            (json!({"x-kubernetes-validations": [{"rule": "self.a"}]}), json!({})),
        ] {
            assert_eq!(breaks(&of(&tight), &of(&loose)), [""; 0], "{tight} to {loose}");
            assert_ne!(breaks(&of(&loose), &of(&tight)), [""; 0], "{loose} to {tight}");
        }
    }

    #[test]
    fn a_type_or_a_default_cannot_change_and_a_new_field_with_a_default_can_be_required() {
        let breaks = |old: Value, new: Value| breaks(&of(&old), &of(&new));
        assert_eq!(breaks(json!({"type": "a"}), json!({"type": "b"})), [r#"/v1: type was "a", and is "b""#]);
        assert_eq!(breaks(json!({"default": 1}), json!({"default": 2})).len(), 1);
        assert!(
            breaks(json!({}), json!({"required": ["a"], "properties": {"a": {"default": 1}}})).is_empty()
        );
    }
}
