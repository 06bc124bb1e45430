//! Losing single objects and creating them again, in the order and with the contents that a test chooses.

use windvane::{
    Key, Kind, Object,
    kube::{
        Api,
        api::{DeleteParams, DynamicObject, Patch},
    },
    prelude::*,
    serde_json::{self, Value},
};
use windvane_test::{TestCluster, json};

fn api<K: Object>(cluster: &TestCluster, namespace: Option<&str>) -> Api<DynamicObject> {
    let kind = Kind::of::<K>();
    match namespace {
        Some(namespace) => Api::namespaced_with(cluster.client(), namespace, kind.resource()),
        None => Api::all_with(cluster.client(), kind.resource()),
    }
}

/// Removes an object with no cleanup, leaves its children, and returns it. The operator must be stopped.
pub async fn lose<K: Object>(cluster: &TestCluster, key: impl Into<Key>) -> K {
    let key = key.into();
    let object = cluster.exists::<K>(key.clone()).await;
    let api = api::<K>(cluster, key.namespace());
    let no_finalizers = Patch::Merge(json!({"metadata": {"finalizers": null}}));
    api.patch(key.name(), &Default::default(), &no_finalizers).await.unwrap();
    api.delete(key.name(), &DeleteParams::orphan()).await.unwrap();
    cluster.gone::<K>(key).await;
    object
}

/// Creates an object as a backup tool does: with its spec, labels, annotations and finalizers.
pub async fn restore<K: Object>(cluster: &TestCluster, object: &K) {
    let metadata = json!({"labels": object.labels(), "annotations": object.annotations(), "finalizers": object.finalizers()});
    create(cluster, object, metadata).await;
}

/// Creates an object as a GitOps controller does: with nothing that the operator has added.
pub async fn from_manifest<K: Object>(cluster: &TestCluster, object: &K) {
    create(cluster, object, json!({})).await;
}

async fn create<K: Object>(cluster: &TestCluster, object: &K, mut metadata: Value) {
    metadata["name"] = json!(object.name_any());
    let mut body = json!(object);
    body["metadata"] = metadata;
    body.as_object_mut().unwrap().remove("status");
    let api = api::<K>(cluster, object.namespace().as_deref());
    api.create(&Default::default(), &serde_json::from_value(body).unwrap()).await.unwrap();
}

/// Waits until the operator has reported on an object, and returns the object's status.
pub async fn reported<K: Managed>(cluster: &TestCluster, name: &str) -> Value {
    let has_report = |object: &K| object.reported().is_some_and(|status| status.condition("Ready").is_some());
    json!(cluster.until::<K>(name, has_report).await)["status"].take()
}
