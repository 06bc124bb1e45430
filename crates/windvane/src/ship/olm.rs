//! An OLM bundle. OLM chooses the namespaces, and issues the webhooks' certificates.

use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    Install, Package,
    blueprint::{Blueprint, Site},
    folder::Files,
    labels,
    reference::members,
    usage::{COMPOSITION_ANNOTATION, USAGE_ANNOTATION},
    workload::{WEBHOOK_PORT, variable, without_empty},
    yaml,
};
use crate::{
    Result, names,
    webhook::{CONFIGURATION_ANNOTATION, CONVERSION_PATH, Stage},
};

/// Where OLM mounts them.
const TLS_FOLDER: &str = "/tmp/k8s-webhook-server/serving-certs";
const CHANNEL: &str = "stable";

/// Whether a bundle can do without an object from `Operator::ship`. OLM cannot install an admission policy, and one
/// whose bindings only warn changes nothing that is stored.
pub(super) fn can_omit(object: &Value) -> bool {
    match object["kind"].as_str() {
        Some("ValidatingAdmissionPolicy") => true,
        Some("ValidatingAdmissionPolicyBinding") => object["spec"]["validationActions"] == json!(["Warn"]),
        _ => false,
    }
}

pub(super) fn files(blueprint: &Blueprint, install: &Install, package: &Package) -> Result<Files> {
    let (install, home) = (
        &Install { cert_manager: false, skip_crds: Vec::new(), webhook_address: None, ..install.clone() },
        blueprint.default_home(),
    );
    let (site, name) = (Site { blueprint, install, home: &home }, blueprint.name);
    let annotations = [
        ("mediatype.v1", "registry+v1"),
        ("manifests.v1", "manifests/"),
        ("metadata.v1", "metadata/"),
        ("package.v1", name),
        ("channels.v1", CHANNEL),
        ("channel.default.v1", CHANNEL),
    ]
    .map(|(key, value)| (format!("operators.operatorframework.io.bundle.{key}"), value));
    let image_labels: String =
        annotations.iter().map(|(key, value)| format!("LABEL {key}={value}\n")).collect();
    let metadata = json!({"name": blueprint.workload(), "labels": labels(name, None)});
    let service =
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": site.service(false)});

    let mut files = Files::from([
        (
            "bundle.Dockerfile".into(),
            format!("FROM scratch\n{image_labels}COPY manifests /manifests/\nCOPY metadata /metadata/\n"),
        ),
        ("metadata/annotations.yaml".into(), yaml(&json!({"annotations": Value::from_iter(annotations)}))?),
        (format!("manifests/{name}.clusterserviceversion.yaml"), yaml(&service_version(site, package))?),
        (format!("manifests/{name}.service.yaml"), yaml(&service)?),
    ]);
    // OLM replaces the Service that a conversion names. With none named, an upgrade would for a
    // moment store objects unconverted.
    for mut crd in site.crds()? {
        // Both name a namespace, which OLM has yet to choose.
        crd.annotations_mut()
            .retain(|name, _| ![CONFIGURATION_ANNOTATION, USAGE_ANNOTATION].contains(&&**name));
        files.insert(format!("manifests/{}.crd.yaml", crd.name_any()), yaml(&json!(crd))?);
    }
    Ok(files)
}

fn service_version(site: Site, package: &Package) -> Value {
    let (blueprint, name, image) = (site.blueprint, site.blueprint.name, &site.install.image);
    let targets = json!({"fieldRef": {"fieldPath": "metadata.annotations['olm.targetNamespaces']"}});
    let mut env = vec![json!({"name": "WINDVANE_NAMESPACES", "valueFrom": targets})];
    env.extend(blueprint.has_webhooks().then(|| variable("WINDVANE_WEBHOOK_CERT_PATH", TLS_FOLDER)));
    let grant = |rules: Vec<_>| {
        Value::from_iter((!rules.is_empty()).then(|| json!({"serviceAccountName": name, "rules": rules})))
    };
    let strategy = without_empty(json!({
        "deployments": [{"name": blueprint.workload(), "label": labels(name, None), "spec": site.deployment(env, None)}],
        "permissions": grant([blueprint.rules(Some(true)), blueprint.lease_rules()].concat()),
        "clusterPermissions": grant(blueprint.rules(Some(false))),
    }));

    // OLM lets only an operator that watches everything convert.
    let can_narrow = blueprint.converted().next().is_none();
    let modes = ["OwnNamespace", "SingleNamespace", "MultiNamespace", "AllNamespaces"]
        .map(|mode| json!({"type": mode, "supported": can_narrow || mode == "AllNamespaces"}));
    let owned = blueprint.crds.iter().flat_map(|crd| {
        crd.spec.versions.iter().map(move |version| {
            let (kind, schema) = (&crd.spec.names.kind, &json!(version.schema)["openAPIV3Schema"]);
            let descriptors = |part: &str| {
                let fields = members(&schema["properties"][part]).into_iter();
                Value::from_iter(fields.map(|(name, field)| {
                    without_empty(json!({"path": name, "displayName": name, "description": field["description"]}))
                }))
            };
            let children = crd.annotations().get(COMPOSITION_ANNOTATION).into_iter().flat_map(|all| all.split(", "));
            let children = children.filter_map(|kind| kind.split('.').next()).filter(|kind| !kind.is_empty());
            without_empty(json!({
                "name": crd.name_any(), "version": version.name, "kind": kind, "displayName": kind,
                "description": schema["description"],
                "resources": Value::from_iter(children.map(|kind| json!({"kind": kind, "name": "", "version": "v1"}))),
                "specDescriptors": descriptors("spec"), "statusDescriptors": descriptors("status"),
            }))
        })
    });
    let is_own = |sample: &&Value| {
        blueprint.crds.iter().any(|crd| {
            let group = sample["apiVersion"]
                .as_str()
                .and_then(|version| version.split_once('/'))
                .map(|(group, _)| group);
            sample["kind"] == crd.spec.names.kind && group == Some(&crd.spec.group)
        })
    };
    let examples = super::sorted(site.install.samples.iter().filter(is_own).cloned().collect());
    let maintainers = package
        .maintainers
        .iter()
        .filter_map(|(name, email)| Some(json!({"name": name, "email": email.as_ref()?})));
    let mut annotations = without_empty(json!({
        "alm-examples": format!("{examples:#}"),
        "capabilities": "Basic Install",
        "olm.skipRange": format!("<{}", package.version),
        "containerImage": image,
        "description": package.description,
        "repository": package.repository,
    }));
    json_patch::merge(&mut annotations, &json!(blueprint.exceptions));
    json!({
        "apiVersion": "operators.coreos.com/v1alpha1",
        "kind": "ClusterServiceVersion",
        "metadata": {
            "name": format!("{name}.v{}", package.version.replace('+', "-").to_lowercase()),
            "annotations": annotations,
        },
        "spec": without_empty(json!({
            "displayName": name,
            "description": package.description,
            "version": package.version,
            "minKubeVersion": "1.30.0",
            "provider": {"name": package.maintainers.first().map_or(name, |(name, _)| name)},
            "maintainers": Value::from_iter(maintainers),
            "links": Value::from_iter(package.repository.iter().map(|url| json!({"name": "Source", "url": url}))),
            "installModes": modes,
            "install": {"strategy": "deployment", "spec": strategy},
            "customresourcedefinitions": without_empty(json!({"owned": Value::from_iter(owned)})),
            "webhookdefinitions": webhooks(blueprint),
            "relatedImages": [{"name": "operator", "image": image}],
        })),
    })
}

fn webhooks(blueprint: &Blueprint) -> Vec<Value> {
    let define = |mut fields: Value, type_: &str, name: String, path: &str| {
        // It becomes the value of a label.
        let name = if name.len() > 63 { format!("{}.windvane.dev", names::digest(name)) } else { name };
        let common = json!({
            "type": type_, "generateName": name, "webhookPath": path, "deploymentName": blueprint.workload(),
            "containerPort": 443, "targetPort": WEBHOOK_PORT,
        });
        json_patch::merge(&mut fields, &common);
        fields
    };
    let admissions = blueprint.admissions.iter().map(|hook| {
        let type_ = if hook.stage == Stage::Default {
            "MutatingAdmissionWebhook"
        } else {
            "ValidatingAdmissionWebhook"
        };
        let mut fields = hook.fixed_fields();
        if blueprint.can_lock_out(hook) {
            // OLM has no `matchConditions`, with which this would hold for the operator's namespace alone.
            let term = json!({"key": super::PART_OF_LABEL, "operator": "NotIn", "values": [blueprint.name]});
            fields["objectSelector"] = json!({"matchExpressions": [term]});
        }
        define(fields, type_, hook.name(), &format!("/{}", hook.name()))
    });
    let conversions = blueprint.converted().map(|crd| {
        let fields = json!({"admissionReviewVersions": ["v1"], "sideEffects": "None", "conversionCRDs": [crd.name_any()]});
        define(fields, "ConversionWebhook", format!("convert.{}", crd.name_any()), CONVERSION_PATH)
    });
    admissions.chain(conversions).collect()
}
