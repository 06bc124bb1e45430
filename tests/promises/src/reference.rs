//! Renders the manual's field reference from an operator's CRDs.

use serde_json::Value;

/// These fields have types of Kubernetes' own API, so the reference does not list what is inside them.
const KUBERNETES_FIELDS: [&str; 14] = [
    "affinity",
    "conditions",
    "controllerResources",
    "env",
    "envFrom",
    "imagePullSecrets",
    "initContainers",
    "nodeAffinity",
    "ports",
    "resources",
    "selector",
    "tolerations",
    "topologySpreadConstraints",
    "valueFrom",
];

/// Returns the Markdown page for one operator. `operator` is the name of its directory and of its page in the manual.
pub fn page(operator: &str, crds: &[Value]) -> String {
    let mut page = format!(
        "# Field reference of the {operator} operator\n\n\
         This page is generated from the CRDs, and `kubectl explain` shows the same text. \
         [The operator's page](../operators/{operator}.md) has examples.\n"
    );
    for crd in crds {
        let spec = &crd["spec"];
        for version in items(&spec["versions"]).filter(|version| version["served"] == true) {
            page += &section(spec, version);
        }
    }
    page
}

fn section(crd_spec: &Value, version: &Value) -> String {
    let schema = &version["schema"]["openAPIV3Schema"];
    let scope = if crd_spec["scope"] == "Namespaced" { "namespaced" } else { "cluster-scoped" };
    let mut section = format!(
        "\n## {}\n\n{}\n\nThe API version is `{}/{}`, and the kind is {scope}.\n\n\
         | Field | Type | Description |\n|---|---|---|\n",
        text(&crd_spec["names"]["kind"]),
        text(&schema["description"]),
        text(&crd_spec["group"]),
        text(&version["name"]),
    );
    for name in ["spec", "status"] {
        add_rows(&mut section, name, &schema["properties"][name]);
    }
    section
}

/// Adds a row for each field below `path`. A list's items are written as `[]`, and a map's values as `.*`.
fn add_rows(table: &mut String, path: &str, schema: &Value) {
    if schema["items"].is_object() {
        return add_rows(table, &format!("{path}[]"), &schema["items"]);
    }
    if schema["additionalProperties"].is_object() {
        return add_rows(table, &format!("{path}.*"), &schema["additionalProperties"]);
    }
    let mut fields = Vec::from_iter(schema["properties"].as_object().into_iter().flatten());
    fields.sort_by_key(|(name, _)| *name);
    for (name, field) in fields {
        let path = format!("{path}.{name}");
        let is_required = items(&schema["required"]).any(|required| required == name);
        let description = description(field, is_required).replace('|', "\\|");
        *table += &format!("| `{path}` | {} | {description} |\n", type_name(field));
        if !KUBERNETES_FIELDS.contains(&name.as_str()) {
            add_rows(table, &path, field);
        }
    }
}

fn type_name(schema: &Value) -> String {
    if schema["x-kubernetes-int-or-string"] == true {
        "integer or string".to_owned()
    } else if schema["items"].is_object() {
        format!("list of {}", type_name(&schema["items"]))
    } else if schema["additionalProperties"].is_object() {
        format!("map of {}", type_name(&schema["additionalProperties"]))
    } else {
        schema["type"].as_str().unwrap_or("any").to_owned()
    }
}

/// The field's own description on one line, followed by its allowed values and its default.
fn description(schema: &Value, is_required: bool) -> String {
    let mut parts = Vec::from_iter(text(&schema["description"]).split_whitespace().map(str::to_owned));
    let allowed = items(&schema["enum"]).filter(|value| !value.is_null());
    let allowed = Vec::from_iter(allowed.map(|value| format!("`{}`", text(value))));
    if !allowed.is_empty() {
        parts.push(format!("One of {}.", allowed.join(", ")));
    }
    match &schema["default"] {
        Value::Null if is_required => parts.push("Required.".to_owned()),
        Value::Null => {}
        default => parts.push(format!("Default: `{default}`.")),
    }
    parts.join(" ")
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
