//! What the schema macros expand to.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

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
