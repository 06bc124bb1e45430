//! Objects that are restored from a backup of the namespace, or deleted with another propagation policy.

use etcd_api::{BackupPhase, EtcdBackup, EtcdBackupSchedule, EtcdCluster};
use stateful_rig::{deletion, restore, stored, uids};
use windvane::{jiff::Timestamp, kube::api::PropagationPolicy, prelude::*, serde_json::Value};
use windvane_test::{Clock, RunningOperator, TestCluster, json};

use crate::{
    client::put,
    rig::{AGENTS, Rig},
};

/// A namespace with no nodes, and an operator that has been stopped.
async fn without_nodes() -> (TestCluster, RunningOperator) {
    let cluster = TestCluster::new().await;
    cluster.hold_pods(true).await;
    let mut operator = cluster.run(etcd_operator::operator).flags(["--agent-image", AGENTS[0]]).await;
    operator.kill();
    (cluster, operator)
}

/// The same with the EtcdCluster that release 0.1.0 stored, as `store`, and with the CA and the PVC that it needs.
async fn with_stored_cluster() -> (TestCluster, RunningOperator, Value) {
    let (cluster, mut operator) = without_nodes().await;
    let earlier = json!({"metadata": {"name": "store"}, "spec": {"replicas": 1, "storage": {"size": "1Gi"}}});
    cluster.try_apply::<EtcdCluster>(&earlier).await.unwrap();
    restore::reconcile_now::<EtcdCluster>(&mut operator, "store").await;
    cluster.delete::<EtcdCluster>("store").await;
    cluster.eventually("the pod to be deleted", async || cluster.list::<Pod>().await.is_empty()).await;
    operator.kill();
    let sample = restore::create_stored::<EtcdCluster>(&cluster, "store").await;
    let founder = json!({"etcd.windvane.dev/founder": cluster.exists::<EtcdCluster>("store").await.uid()});
    cluster.patch::<PersistentVolumeClaim>("store-0", json!({"metadata": {"annotations": founder}})).await;
    restore::remove_newer_annotations::<PersistentVolumeClaim>(&cluster).await;
    (cluster, operator, sample)
}

#[tokio::test]
async fn a_cluster_of_0_1_0_that_is_restored_first_waits_for_its_pvcs_and_keeps_its_epoch() {
    let (cluster, mut operator, sample) = with_stored_cluster().await;
    restore::assert_waits_for_its_objects::<EtcdCluster>(&cluster, &mut operator, "store").await;
    let status = cluster.exists::<EtcdCluster>("store").await.status.unwrap().fields;
    assert_eq!((status.epoch, json!(status.origin)), (1, sample["status"]["origin"].clone()));
    assert_eq!(
        Vec::from_iter(uids::<Pod>(&cluster).await.into_keys()),
        ["store-0"],
        "`restore` is run again"
    );

    let mut other = json!({"metadata": {"name": "store"}, "spec": sample["spec"]});
    other["spec"]["restore"]["file"] = json!("other.db");
    assert!(cluster.try_apply::<EtcdCluster>(&other).await.unwrap_err().contains("makes a new cluster"));
}

#[tokio::test]
async fn restored_pvcs_are_kept_while_they_wait_for_their_volumes() {
    let (cluster, mut operator, _) = with_stored_cluster().await;
    restore::assert_keeps_unbound_pvcs::<EtcdCluster>(&cluster, &mut operator, "store").await;
}

#[tokio::test]
async fn a_finished_backup_of_0_1_0_keeps_its_snapshot_and_a_copy_under_another_name_does_not_share_it() {
    let (cluster, mut operator) = without_nodes().await;
    let mut stored = restore::create_stored::<EtcdBackup>(&cluster, "nightly").await["status"].take();
    stored.as_object_mut().unwrap().remove("conditions");
    restore::reconcile_now::<EtcdBackup>(&mut operator, "nightly").await;
    let mut backup = restore::back_up_and_destroy(&cluster, &mut operator).await;
    cluster.recreate(&backup).await;
    restore::reconcile_now::<EtcdBackup>(&mut operator, "nightly").await;
    stored::assert_within(&stored, &json!(cluster.exists::<EtcdBackup>("nightly").await.status), "status");
    cluster.ready::<EtcdBackup>("nightly").await;

    for object in backup.objects_mut() {
        object["metadata"]["name"] = json!("copy");
    }
    cluster.recreate(&restore::only::<EtcdBackup>(&backup)).await;
    let copy = cluster.until::<EtcdBackup>("copy", |copy| json!(copy.status)["file"].is_string()).await;
    let copy = copy.status.unwrap().fields;
    assert!(copy.phase == BackupPhase::Running && copy.file.unwrap().contains("-copy-"));
}

#[tokio::test]
async fn a_backup_that_was_running_fails_and_a_schedule_makes_up_the_time_that_it_missed() {
    let cluster = TestCluster::new().await;
    let clock = Clock::stopped_at(Timestamp::now());
    cluster.hold_pods(true).await;
    let mut operator =
        cluster.run(etcd_operator::operator).flags(["--agent-image", AGENTS[0]]).clock(&clock).await;
    let metadata = json!({"name": "store", "annotations": {windvane::PAUSED_ANNOTATION: "true"}});
    let paused = json!({"metadata": metadata, "spec": {"storage": {"size": "1Gi"}}});
    cluster.try_apply::<EtcdCluster>(&paused).await.unwrap();
    cluster.patch_status::<EtcdCluster>("store", json!({"readyReplicas": 3})).await;
    operator.kill();
    restore::create_stored::<EtcdBackupSchedule>(&cluster, "hourly").await;
    let long_ago = json!({"lastScheduleTime": "2020-01-01T00:00:00Z"});
    cluster.patch_status::<EtcdBackupSchedule>("hourly", long_ago).await;
    cluster.patch::<EtcdBackupSchedule>("hourly", json!({"spec": {"suspend": true}})).await;
    let spec = json!({"clusterName": "store", "to": {"volume": {"claimName": "backups"}}});
    cluster.try_apply::<EtcdBackup>(&json!({"metadata": {"name": "running"}, "spec": spec})).await.unwrap();
    restore::reconcile_now::<EtcdBackupSchedule>(&mut operator, "hourly").await;
    cluster.eventually("the backup's pod", async || cluster.list::<Pod>().await.len() == 1).await;

    let backup = restore::back_up_and_destroy(&cluster, &mut operator).await;
    cluster.recreate(&backup).await;
    restore::reconcile_now::<EtcdBackup>(&mut operator, "running").await;
    assert_eq!(cluster.exists::<EtcdBackup>("running").await.status.unwrap().phase, BackupPhase::Failed);
    assert!(cluster.condition::<EtcdBackup>("running", "Stalled", "BackupFailed").await.contains("restored"));
    cluster
        .eventually("the restored pod to be deleted", async || cluster.list::<Pod>().await.is_empty())
        .await;

    cluster.patch::<EtcdBackupSchedule>("hourly", json!({"spec": {"suspend": false}})).await;
    cluster.eventually("the missed backup", async || cluster.list::<EtcdBackup>().await.len() == 2).await;
}

#[tokio::test]
async fn a_pvc_that_is_bound_after_the_decision_to_delete_it_is_kept() {
    let (cluster, mut operator) = without_nodes().await;
    let sized = |size: &str| {
        // With a quota of its own, the pod does not depend on the size, and is not deleted first.
        let settings = json!({"quota-backend-bytes": 100_000_000});
        json!({"metadata": {"name": "store"}, "spec": {"replicas": 1, "settings": settings, "storage": {"size": size}}})
    };
    deletion::assert_rereads_a_pvc_before_deleting_it::<EtcdCluster>(&cluster, &mut operator, "store", sized)
        .await;
}

#[tokio::test]
async fn every_propagation_policy_deletes_what_it_should() {
    let (cluster, mut operator) = without_nodes().await;
    let [retaining, deleting] = ["Retain", "Delete"].map(|when_deleted| {
        json!({"metadata": {"name": "store"}, "spec": {"storage": {"size": "1Gi", "whenDeleted": when_deleted}}})
    });
    deletion::assert_policies_agree::<EtcdCluster>(&cluster, &mut operator, &retaining, &deleting).await;
}

#[tokio::test]
async fn empty_volumes_are_reported_and_recovered_from_a_backup_that_its_restored_pod_does_not_overwrite() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.create("store", json!({"replicas": 1})).await;
    rig.apply(build::volume_claim("backups", "300Mi")).await;
    rig.ready::<EtcdCluster>("store").await;
    rig.call("store", "kv/put", put("key", "in the backup")).await;
    let spec = json!({"clusterName": "store", "to": {"volume": {"claimName": "backups"}}});
    rig.try_apply::<EtcdBackup>(&json!({"metadata": {"name": "nightly"}, "spec": spec})).await.unwrap();
    let mut backup_pod = None;
    rig.eventually("the backup's pod", async || {
        backup_pod = rig.list::<Pod>().await.into_iter().find(|pod| pod.name_any().starts_with("nightly"));
        backup_pod.is_some()
    })
    .await;
    rig.ready::<EtcdBackup>("nightly").await;
    rig.call("store", "kv/put", put("key", "later")).await;
    rig.apply(Pod { metadata: build::metadata("again"), spec: backup_pod.unwrap().spec, status: None }).await;
    let again = rig.until::<Pod>("again", |pod| json!(pod.status)["phase"] == "Succeeded").await;

    rig.operator.kill();
    let mut backup = rig.back_up().await;
    restore::drop_volumes(&mut backup);
    // As a GitOps controller would create it, so that only the PVC tells of the data.
    for cluster in backup.objects_mut().filter(|object| object["kind"] == "EtcdCluster") {
        cluster["metadata"] = json!({"name": "store", "namespace": rig.namespace()});
    }
    rig.restore(&backup).await;
    rig.operator.restart();
    let has_decided =
        |cluster: &EtcdCluster| cluster.is_ready() || cluster.why_not_ready().contains("recoverLostQuorum");
    assert!(!rig.until("store", has_decided).await.is_ready(), "an empty cluster is Ready");

    rig.change(json!({"recoverLostQuorum": true})).await;
    rig.ready::<EtcdCluster>("store").await;
    assert_eq!(rig.contents("store").await["key"], "in the backup");
    assert!(json!(again.status).to_string().contains("has already written"), "{:?}", again.status);
    assert_eq!(rig.status().await.epoch, 2);
    rig.event("Recovered").await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_cluster_of_0_1_0_keeps_its_data_through_an_upgrade_orphaning_and_a_restore_in_any_order() {
    let Some(mut rig) = Rig::new().await else { return };
    let spec = json!({"recoverLostQuorum": true, "storage": {"size": "1Gi"}});
    rig.create("store", spec.clone()).await;
    rig.ready::<EtcdCluster>("store").await;
    let writer = rig.start_writing().await;
    let pods = rig.uids::<Pod>().await;
    rig.operator.kill();
    restore::remove_newer_annotations::<EtcdCluster>(&rig).await;
    restore::remove_newer_annotations::<PersistentVolumeClaim>(&rig).await;
    rig.upgrade_operator().await;
    rig.operator.has_passed::<EtcdCluster>("store", 1).await;
    deletion::orphan_and_apply::<EtcdCluster>(&rig, &json!({"metadata": {"name": "store"}, "spec": spec}))
        .await;
    rig.ready::<EtcdCluster>("store").await;
    assert_eq!(rig.uids::<Pod>().await, pods);
    rig.assert_nothing_lost(&writer).await;

    let (contents, secrets) = (rig.contents("store").await, restore::secrets(&rig).await);
    rig.operator.kill();
    let backup = rig.back_up().without_managed_fields().await;
    rig.destroy(&backup).await;
    rig.operator.restart();
    // One member alone must not be taken for the only survivor.
    let mut first = backup.clone();
    first.retain(|object| {
        object["kind"] == "EtcdCluster"
            || object["kind"] == "Secret"
            || object["metadata"]["name"] == "store-0"
    });
    rig.recreate(&first).await;
    let message = rig.condition::<EtcdCluster>("store", "Reconciling", "RestoreIncomplete").await;
    assert!(message.contains("PersistentVolumeClaim/store-2"), "{message}");
    rig.recreate(&backup).await;
    let pvcs = rig.uids::<PersistentVolumeClaim>().await;
    rig.ready::<EtcdCluster>("store").await;
    assert_eq!((rig.status().await.epoch, rig.uids::<PersistentVolumeClaim>().await), (1, pvcs.clone()));
    assert_eq!((rig.contents("store").await, restore::secrets(&rig).await), (contents, secrets));

    rig.delete_with::<EtcdCluster>("store", PropagationPolicy::Foreground).await;
    rig.gone::<EtcdCluster>("store").await;
    rig.eventually("the pods to be deleted", async || rig.uids::<Pod>().await.is_empty()).await;
    assert_eq!(rig.uids::<PersistentVolumeClaim>().await, pvcs);
}
