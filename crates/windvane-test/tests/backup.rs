//! `TestCluster`'s backup and restore, against the real API server.

#![allow(clippy::unwrap_used, reason = "clippy's exemption for tests does not reach their helpers")]

use windvane::{
    Object,
    k8s_openapi::api::{
        apps::v1::Deployment,
        batch::v1::Job,
        core::v1::{ConfigMap, Namespace, PersistentVolume, PersistentVolumeClaim, Pod, Service},
    },
    kube::ResourceExt,
    serde_json::Value,
};
use windvane_test::{BUSYBOX_IMAGE, PropagationPolicy, TestCluster, json};

async fn apply<K: Object>(cluster: &TestCluster, object: Value) -> K {
    cluster.try_apply(&object).await.unwrap()
}

/// Creates the ConfigMap `parent`, which has a finalizer that nothing removes, and its child `child`.
async fn parent_and_child(cluster: &TestCluster) -> ConfigMap {
    let metadata = json!({"name": "parent", "finalizers": ["example.com/held"], "annotations": {"a": "b"}});
    let parent: ConfigMap = apply(cluster, json!({"metadata": metadata, "data": {"key": "value"}})).await;
    let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "parent", "uid": parent.uid()});
    apply::<ConfigMap>(cluster, json!({"metadata": {"name": "child", "ownerReferences": [owner]}})).await;
    parent
}

fn managers(object: &impl ResourceExt) -> Vec<String> {
    object.managed_fields().iter().filter_map(|entry| entry.manager.clone()).collect()
}

#[tokio::test]
async fn a_restore_keeps_content_and_finalizers_and_drops_uids_owners_and_newer_objects() {
    let cluster = TestCluster::new().await;
    let original = parent_and_child(&cluster).await;
    let backup = cluster.back_up().await;
    apply::<ConfigMap>(&cluster, json!({"metadata": {"name": "newer"}})).await;
    cluster.restore(&backup).await;

    let restored = cluster.get::<ConfigMap>("parent").await.unwrap();
    assert_ne!(restored.uid(), original.uid());
    assert_eq!(restored.data, original.data);
    assert_eq!(restored.annotations(), original.annotations());
    assert_eq!(restored.finalizers(), original.finalizers());
    assert_eq!(managers(&restored), ["windvane-test"]);
    assert!(cluster.get::<ConfigMap>("child").await.unwrap().owner_references().is_empty());
    assert!(cluster.get::<ConfigMap>("newer").await.is_none());

    cluster.back_up().without_managed_fields().and_restore().await;
    assert_eq!(managers(&cluster.get::<ConfigMap>("parent").await.unwrap()), ["restore"]);
}

#[tokio::test]
async fn workloads_come_back_and_completed_jobs_do_not() {
    let cluster = TestCluster::new().await;
    let containers = json!([{"name": "main", "image": "app:1"}]);
    let template = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": containers}});
    let spec = json!({"selector": {"matchLabels": {"app": "web"}}, "template": template});
    apply::<Deployment>(&cluster, json!({"metadata": {"name": "web"}, "spec": spec})).await;
    let spec = json!({"type": "NodePort", "selector": {"app": "web"}, "ports": [{"port": 80}]});
    apply::<Service>(&cluster, json!({"metadata": {"name": "web"}, "spec": spec})).await;
    let spec = json!({"template": {"spec": {"restartPolicy": "Never", "containers": containers}}});
    apply::<Job>(&cluster, json!({"metadata": {"name": "running"}, "spec": spec})).await;
    let spec = json!({"completions": 0, "template": spec["template"]});
    apply::<Job>(&cluster, json!({"metadata": {"name": "done"}, "spec": spec})).await;
    cluster.until::<Job>("done", |job| json!(job)["status"]["completionTime"].is_string()).await;
    let is_ready = |deployment: &Deployment| json!(deployment)["status"]["readyReplicas"] == 1;
    cluster.until("web", is_ready).await;

    let backup = cluster.back_up().await;
    let service = backup.objects().find(|object| object["kind"] == "Service").unwrap();
    assert!(service["spec"]["clusterIP"].is_null() && service["spec"]["ports"][0]["nodePort"].is_null());
    cluster.restore(&backup).await;

    cluster.until("web", is_ready).await;
    assert!(cluster.get::<Service>("web").await.is_some());
    assert!(cluster.get::<Job>("done").await.is_none());
    let job = cluster.get::<Job>("running").await.unwrap();
    let selector = json!(job)["spec"]["selector"]["matchLabels"].take();
    assert_eq!(selector, json!({"batch.kubernetes.io/controller-uid": job.uid()}));
}

#[tokio::test]
async fn a_namespace_is_restored_with_the_objects_in_it() {
    let cluster = TestCluster::new().await;
    let name = cluster.add_namespace("tenant").await;
    let original = cluster.get::<Namespace>(&name).await.unwrap();
    apply::<ConfigMap>(&cluster, json!({"metadata": {"name": "keys", "namespace": name}})).await;
    cluster.back_up().object::<Namespace>(&name).and_restore().await;
    assert_ne!(cluster.get::<Namespace>(&name).await.unwrap().uid(), original.uid());
    assert!(cluster.get::<ConfigMap>((&name, "keys")).await.is_some());
}

#[tokio::test]
async fn the_orphan_policy_leaves_the_child() {
    let cluster = TestCluster::new().await;
    parent_and_child(&cluster).await;
    cluster.delete_with::<ConfigMap>("parent", PropagationPolicy::Orphan).await;
    cluster.until::<ConfigMap>("child", |child| child.owner_references().is_empty()).await;
}

#[tokio::test]
async fn a_volume_keeps_its_data_and_can_still_be_grown_and_deleted() {
    let Some(cluster) = TestCluster::with_nodes().await else { return };
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "64Mi"}}});
    apply::<PersistentVolumeClaim>(&cluster, json!({"metadata": {"name": "data"}, "spec": spec})).await;
    // Each pod adds a line to the file, and gives the number of lines as the termination message of `count`.
    let mounts = json!([{"name": "data", "mountPath": "/data"}]);
    let script = "echo >>/data/starts; wc -l </data/starts >/dev/termination-log";
    let spec = json!({
        "initContainers": [{"name": "count", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", script], "volumeMounts": mounts}],
        "containers": [{"name": "main", "image": BUSYBOX_IMAGE}],
        "terminationGracePeriodSeconds": 1,
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    });
    apply::<Pod>(&cluster, json!({"metadata": {"name": "writer"}, "spec": spec})).await;
    let starts = async || {
        let pod = cluster.until::<Pod>("writer", |pod| json!(pod)["status"]["phase"] == "Running").await;
        json!(pod)["status"]["initContainerStatuses"][0]["state"]["terminated"]["message"].take()
    };
    assert_eq!(starts().await, "1\n");

    cluster.back_up().and_restore().await;
    assert_eq!(starts().await, "2\n");

    let larger = json!({"spec": {"resources": {"requests": {"storage": "512Mi"}}}});
    cluster.patch::<PersistentVolumeClaim>("data", larger).await;
    let has_grown = |pvc: &PersistentVolumeClaim| json!(pvc)["status"]["capacity"]["storage"] == "512Mi";
    let pvc = cluster.until("data", has_grown).await;
    cluster.delete::<Pod>("writer").await;
    cluster.delete::<PersistentVolumeClaim>("data").await;
    cluster.gone::<PersistentVolume>(pvc.spec.unwrap().volume_name.unwrap()).await;
}
