//! Schemas: what the macros expand to, and fitting the result into a cluster.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use crate::status::drop_nulls;

/// Adds a CEL rule.
pub fn add_rule(schema: &mut Schema, rule: &str, message: &str) {
    let rules = schema.ensure_object().entry("x-kubernetes-validations").or_insert_with(|| json!([]));
    if let Value::Array(rules) = rules {
        rules.push(json!({"rule": rule, "message": message}));
    }
}

/// The schema of a whole object.
pub fn root_schema<Spec: JsonSchema, Status: JsonSchema>(
    generator: &mut SchemaGenerator,
    about: &str,
) -> Schema {
    json_schema!({
        "type": "object",
        "description": about,
        "required": ["spec"],
        "properties": {"spec": generator.subschema_for::<Spec>(), "status": generator.subschema_for::<Status>()},
    })
}

/// Plain `kubectl apply` keeps a copy of the CRD in an annotation, and those end at 256 KiB.
const MAX_CRD: usize = 240 * 1024;

/// Drops descriptions from a CRD that is too large, the deepest first, until it fits. It takes an
/// embedded pod template to get there, and those parts are documented elsewhere.
pub(crate) fn fit(crd: CustomResourceDefinition) -> crate::Result<CustomResourceDefinition> {
    const DEEPEST: usize = 12;
    let mut crd = serde_json::to_value(crd)?;
    for version in crd["spec"]["versions"].as_array_mut().into_iter().flatten() {
        prune_null_enums(&mut version["schema"]["openAPIV3Schema"]);
    }
    for depth in (1..=DEEPEST).rev() {
        if crd.to_string().len() <= MAX_CRD {
            break;
        }
        for version in crd["spec"]["versions"].as_array_mut().into_iter().flatten() {
            undescribe(&mut version["schema"]["openAPIV3Schema"], depth);
        }
    }
    Ok(serde_json::from_value(crd)?)
}

/// The server holds a null against an enum's values even if that is nullable, and so would refuse a `None`.
/// Where it is not nullable, it drops the null.
fn prune_null_enums(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        // kubectl refuses a List that has one.
        values.retain(|value| !value.is_null());
        schema.remove("nullable");
    }
    for (keyword, inner) in schema {
        match (&**keyword, inner) {
            ("properties", Value::Object(fields)) => fields.values_mut().for_each(prune_null_enums),
            ("items" | "additionalProperties", inner) => prune_null_enums(inner),
            // A default is checked as it stands.
            ("default", inner) => drop_nulls(inner),
            _ => {}
        }
    }
}

fn undescribe(schema: &mut Value, from_depth: usize) {
    let Some(schema) = schema.as_object_mut() else { return };
    if from_depth == 0 {
        schema.remove("description");
    }
    for (keyword, inner) in schema {
        match (&**keyword, inner) {
            ("properties", Value::Object(fields)) => {
                fields.values_mut().for_each(|field| undescribe(field, from_depth.saturating_sub(1)));
            }
            ("items" | "additionalProperties", inner) => undescribe(inner, from_depth),
            _ => {}
        }
    }
}
