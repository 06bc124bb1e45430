//! Checks of what every database does when its objects are restored from a backup. The `assert_…` functions need no nodes.

use std::collections::BTreeMap;

use windvane::{
    Kind, Object,
    k8s_openapi::api::core::v1::PersistentVolume,
    prelude::*,
    serde_json::{Map, Value},
};
use windvane_test::{Backup, RunningOperator, TestCluster, json};

use crate::{stored, uids};

const PVC: &str = "PersistentVolumeClaim";
/// The annotations that the operators have gained since release 0.1.0, by the end of their names.
const NEWER_ANNOTATIONS: [&str; 5] = [
    "windvane.dev/inventory",
    "windvane.dev/history",
    "windvane.dev/initialized",
    "windvane.dev/cluster-uid",
    "valkey.windvane.dev/version",
];

/// The object that release 0.1.0 stored of this kind.
pub fn stored_sample<K: Object>() -> Value {
    let crd = format!("{}.{}", K::plural(&()), K::group(&()));
    stored::read(format!("{}/../promises/tests/stored/0.1.0/{crd}.json", env!("CARGO_MANIFEST_DIR")))
}

/// Creates that object with its status, and returns the sample. The operator must be stopped.
pub async fn create_stored<K: Object>(cluster: &TestCluster, name: &str) -> Value {
    let sample = stored_sample::<K>();
    cluster.try_apply::<K>(&json!({"metadata": {"name": name}, "spec": sample["spec"]})).await.unwrap();
    if sample["status"].is_object() {
        cluster.patch_status::<K>(name, sample["status"].clone()).await;
    }
    sample
}

/// Removes the annotations that release 0.1.0 did not write, from all objects of a kind. The operator must be stopped.
pub async fn remove_newer_annotations<K: Object>(cluster: &TestCluster) {
    for object in cluster.list::<K>().await {
        let newer = object
            .annotations()
            .keys()
            .filter(|name| NEWER_ANNOTATIONS.iter().any(|end| name.ends_with(end)));
        let removed = Map::from_iter(newer.map(|name| (name.clone(), Value::Null)));
        cluster.patch::<K>(object.name_any(), json!({"metadata": {"annotations": removed}})).await;
    }
}

/// Restarts the operator, and waits until it has reconciled the object with caches that show all earlier changes.
pub async fn reconcile_now<K: Object>(operator: &mut RunningOperator, name: &str) {
    // The first reconcile may lose a race with a controller of Kubernetes, and end early.
    for _ in 0..2 {
        operator.restart();
        operator.has_passed::<K>(name, 1).await;
    }
}

/// Stops the operator, backs the namespace up, and deletes all that is in it. The volumes keep their data.
pub async fn back_up_and_destroy(cluster: &TestCluster, operator: &mut RunningOperator) -> Backup {
    operator.kill();
    let backup = cluster.back_up().await;
    cluster.destroy(&backup).await;
    backup
}

/// The part of a backup that has the objects of one kind.
pub fn only<K: Object>(backup: &Backup) -> Backup {
    let mut part = backup.clone();
    part.retain(|object| object["kind"] == Kind::of::<K>().resource().kind);
    part
}

/// Makes the members' PVCs come back unbound. With nodes, they then get new and empty volumes.
pub fn drop_volumes(backup: &mut Backup) {
    for pvc in member_pvcs(backup) {
        pvc["spec"].as_object_mut().unwrap().remove("volumeName");
    }
}

/// The data of every Secret, by name.
pub async fn secrets(cluster: &TestCluster) -> BTreeMap<String, Value> {
    cluster.list::<Secret>().await.into_iter().map(|secret| (secret.name_any(), json!(secret.data))).collect()
}

/// Asserts that a database whose own object is restored first creates nothing that would keep the rest out.
pub async fn assert_waits_for_its_objects<K: Object>(
    cluster: &TestCluster,
    operator: &mut RunningOperator,
    name: &str,
) {
    bind_pvcs::<K>(cluster, operator, name).await;
    let secrets_before = secrets(cluster).await;
    let backup = back_up_and_destroy(cluster, operator).await;
    cluster.recreate(&only::<K>(&backup)).await;
    reconcile_now::<K>(operator, name).await;
    let created = (
        uids::<PersistentVolumeClaim>(cluster).await,
        uids::<Pod>(cluster).await,
        uids::<Secret>(cluster).await,
    );
    assert_eq!(created, Default::default(), "the operator has created objects that the restore would skip");
    let message = cluster.condition::<K>(name, "Reconciling", "RestoreIncomplete").await;
    assert!(message.contains("PersistentVolumeClaim/"), "{message}");

    cluster.recreate(&only::<Secret>(&backup)).await;
    cluster.recreate(&backup).await;
    cluster
        .until::<K>(name, |parent| !json!(parent)["status"].to_string().contains("RestoreIncomplete"))
        .await;
    assert_eq!(secrets(cluster).await, secrets_before);
}

/// Asserts that PVCs are kept while their volumes are being provisioned from snapshots, which are larger than the spec asks for.
pub async fn assert_keeps_unbound_pvcs<K: Object>(
    cluster: &TestCluster,
    operator: &mut RunningOperator,
    name: &str,
) {
    bind_pvcs::<K>(cluster, operator, name).await;
    let mut backup = back_up_and_destroy(cluster, operator).await;
    drop_volumes(&mut backup);
    for pvc in member_pvcs(&mut backup) {
        pvc["spec"]["resources"]["requests"]["storage"] = json!("2Gi");
    }
    cluster.recreate(&backup).await;
    assert_deletes_no_pvc::<K>(cluster, operator, name).await;
}

/// Asserts that PVCs are kept if they are `Lost` because their PersistentVolumes are restored later.
pub async fn assert_keeps_lost_pvcs<K: Object>(
    cluster: &TestCluster,
    operator: &mut RunningOperator,
    name: &str,
) {
    bind_pvcs::<K>(cluster, operator, name).await;
    let mut backup = back_up_and_destroy(cluster, operator).await;
    drop_volumes(&mut backup);
    for pvc in member_pvcs(&mut backup) {
        pvc["metadata"]["annotations"]["pv.kubernetes.io/bind-completed"] = json!("yes");
    }
    cluster.recreate(&backup).await;
    wait_for_pvcs(cluster, "Lost").await;
    assert_deletes_no_pvc::<K>(cluster, operator, name).await;
    cluster.condition::<K>(name, "Reconciling", "RestoreIncomplete").await;
}

async fn assert_deletes_no_pvc<K: Object>(cluster: &TestCluster, operator: &mut RunningOperator, name: &str) {
    let restored = uids::<PersistentVolumeClaim>(cluster).await;
    assert!(!restored.is_empty());
    reconcile_now::<K>(operator, name).await;
    assert_eq!(
        uids::<PersistentVolumeClaim>(cluster).await,
        restored,
        "the operator has deleted a restored PVC"
    );
}

/// Gives each PVC a PersistentVolume, which no pod will mount, and lets the operator see that.
pub async fn bind_pvcs<K: Object>(cluster: &TestCluster, operator: &mut RunningOperator, name: &str) {
    reconcile_now::<K>(operator, name).await;
    for pvc in cluster.list::<PersistentVolumeClaim>().await {
        let volume = cluster.unique(&pvc.name_any());
        let spec = json!({
            "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"],
            "csi": {"driver": "none.test.windvane.dev", "volumeHandle": volume},
            "claimRef": {"namespace": cluster.namespace(), "name": pvc.name_any()},
        });
        cluster
            .try_apply::<PersistentVolume>(&json!({"metadata": {"name": volume}, "spec": spec}))
            .await
            .unwrap();
        cluster.until::<PersistentVolume>(&volume, |volume| json!(volume.status)["phase"] != "Pending").await;
        // Without a change to the PVC, the volume controller would not look at it again for 15 s.
        cluster.patch::<PersistentVolumeClaim>(pvc.name_any(), json!({"spec": {"volumeName": volume}})).await;
    }
    wait_for_pvcs(cluster, "Bound").await;
    reconcile_now::<K>(operator, name).await;
}

async fn wait_for_pvcs(cluster: &TestCluster, phase: &str) {
    for pvc in cluster.list::<PersistentVolumeClaim>().await {
        cluster
            .until::<PersistentVolumeClaim>(pvc.name_any(), |pvc| json!(pvc.status)["phase"] == phase)
            .await;
    }
}

fn member_pvcs(backup: &mut Backup) -> impl Iterator<Item = &mut Value> {
    let is_child = |object: &Value| object["metadata"]["labels"]["windvane.dev/operator"].is_string();
    backup.objects_mut().filter(move |object| object["kind"] == PVC && is_child(object))
}
