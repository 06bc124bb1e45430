//! What a restore keeps of an object. The rules are those of Velero's restore and its built-in actions.

use serde_json::Value;
use windvane::kube::api::ApiResource;

use super::selection::elements;

/// These resources are restored first, in this order. The others follow by name.
const FIRST: [&str; 16] = [
    "customresourcedefinitions.apiextensions.k8s.io",
    "namespaces",
    "storageclasses.storage.k8s.io",
    "persistentvolumes",
    "persistentvolumeclaims",
    "clusterroles.rbac.authorization.k8s.io",
    "roles.rbac.authorization.k8s.io",
    "serviceaccounts",
    "clusterrolebindings.rbac.authorization.k8s.io",
    "rolebindings.rbac.authorization.k8s.io",
    "secrets",
    "configmaps",
    "pods",
    "replicasets.apps",
    "endpoints",
    "services",
];

const SERVER_METADATA: [&str; 6] =
    ["uid", "resourceVersion", "generation", "generateName", "creationTimestamp", "ownerReferences"];

/// The labels by which a Job selects its pods. The API server sets them from the new UID.
const JOB_UID_LABELS: [&str; 2] = ["controller-uid", "batch.kubernetes.io/controller-uid"];

/// The annotations that tell how a PVC was provisioned and bound.
pub(crate) const PVC_BINDING_ANNOTATIONS: [&str; 5] = [
    "pv.kubernetes.io/bind-completed",
    "pv.kubernetes.io/bound-by-controller",
    "volume.kubernetes.io/storage-provisioner",
    "volume.beta.kubernetes.io/storage-provisioner",
    "volume.kubernetes.io/selected-node",
];

pub(super) fn restore_order(resource: &ApiResource) -> (usize, String) {
    let name = format!("{}.{}", resource.plural, resource.group).trim_end_matches('.').to_owned();
    (FIRST.iter().position(|first| *first == name).unwrap_or(FIRST.len()), name)
}

/// Whether a restore leaves the object out because it has run to its end. A failed Job is restored.
pub(crate) fn is_completed(object: &Value) -> bool {
    match type_of(object) {
        ("v1", "Pod") => matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed")),
        ("batch/v1", "Job") => object["status"]["completionTime"].is_string(),
        _ => false,
    }
}

pub(super) fn is_restored(object: &Value) -> bool {
    // Kubernetes derives these from the Service again. Until then, restored ones would send
    // connections to addresses that may now belong to the pods of another test.
    let is_derived =
        matches!(type_of(object), ("v1", "Endpoints") | ("discovery.k8s.io/v1", "EndpointSlice"))
            && elements(&object["metadata"]["managedFields"])
                .any(|entry| entry["manager"] == "kube-controller-manager");
    object["metadata"]["deletionTimestamp"].is_null() && !is_completed(object) && !is_derived
}

/// Removes all that the API server or a controller has assigned to the original.
pub(crate) fn reset(object: &mut Value) {
    remove(object, "", &["status"]);
    remove(object, "/metadata", &SERVER_METADATA);
    match type_of(object) {
        ("v1", "Pod") => remove(object, "/spec", &["nodeName", "priority", "ephemeralContainers"]),
        ("v1", "PersistentVolumeClaim") => remove(object, "/metadata/annotations", &PVC_BINDING_ANNOTATIONS),
        ("v1", "PersistentVolume") => remove(object, "/spec/claimRef", &["uid", "resourceVersion"]),
        ("v1", "Service") => reset_service(object),
        ("v1", "Secret") if object["type"] == "kubernetes.io/service-account-token" => {
            remove(object, "/metadata/annotations", &["kubernetes.io/service-account.uid"]);
            remove(object, "/data", &["token", "ca.crt"]);
        }
        ("batch/v1", "Job") if object["spec"]["manualSelector"] != true => {
            remove(object, "/spec/selector/matchLabels", &JOB_UID_LABELS);
            remove(object, "/spec/template/metadata/labels", &JOB_UID_LABELS);
        }
        _ => {}
    }
}

/// A node port is kept if a client has chosen it, which `managedFields` shows.
fn reset_service(service: &mut Value) {
    if service["spec"]["clusterIP"] != "None" {
        remove(service, "/spec", &["clusterIP", "clusterIPs"]);
    }
    let managers = service["metadata"]["managedFields"].clone();
    let specs = || elements(&managers).map(|entry| &entry["fieldsV1"]["f:spec"]);
    if !specs().any(|spec| spec["f:healthCheckNodePort"].is_object()) {
        remove(service, "/spec", &["healthCheckNodePort"]);
    }
    for port in service.pointer_mut("/spec/ports").and_then(Value::as_array_mut).into_iter().flatten() {
        let key = format!(r#"k:{{"port":{},"protocol":{}}}"#, port["port"], port["protocol"]);
        if !specs().any(|spec| spec["f:ports"][&key]["f:nodePort"].is_object()) {
            remove(port, "", &["nodePort"]);
        }
    }
}

/// Removes members of the map at a JSON pointer, if there is one.
pub(super) fn remove(object: &mut Value, pointer: &str, names: &[&str]) {
    if let Some(members) = object.pointer_mut(pointer).and_then(Value::as_object_mut) {
        members.retain(|name, _| !names.contains(&name.as_str()));
    }
}

pub(super) fn type_of(object: &Value) -> (&str, &str) {
    (object["apiVersion"].as_str().unwrap_or_default(), object["kind"].as_str().unwrap_or_default())
}
