//! Objects that are restored from a backup of the namespace, or deleted with another propagation policy.

use postgres_api::{PostgresArchive, Postgresql, SWITCHOVER_ANNOTATION, WHEN_DELETED_ANNOTATION};
use stateful_rig::{deletion, restore, stored, uids};
use windvane::{k8s_openapi::api::core::v1::Event, kube::api::PropagationPolicy, prelude::*, serde_json};
use windvane_test::{RunningOperator, TestCluster, json};

use crate::rig::{AGENTS, Rig, manifest, message};

const LEDGER: &str = "shop.ledger.postgres.windvane.dev";

/// A namespace with no nodes, and an operator that has been stopped.
async fn without_nodes() -> (TestCluster, RunningOperator) {
    let cluster = TestCluster::new().await;
    cluster.hold_pods(true).await;
    let mut operator = cluster.run(postgres_operator::operator).flags(["--agent-image", AGENTS[0]]).await;
    operator.kill();
    (cluster, operator)
}

/// The same with the manifest, the archive and the ledger that release 0.1.0 stored, as the cluster `shop`.
async fn with_stored_cluster() -> (TestCluster, RunningOperator) {
    let (cluster, mut operator) = without_nodes().await;
    restore::create_stored::<PostgresArchive>(&cluster, "shop").await;
    restore::create_stored::<Postgresql>(&cluster, "shop").await;
    restore::reconcile_now::<Postgresql>(&mut operator, "shop").await;
    operator.kill();
    let mut record = stored::read("tests/stored/0.1.0/record.json");
    record["ledger"]["founder"] = json!(cluster.exists::<Postgresql>("shop").await.uid());
    record["manifest"] = record["ledger"]["founder"].clone();
    cluster.patch::<ConfigMap>(LEDGER, json!({"data": {"record.json": record.to_string()}})).await;
    (cluster, operator)
}

async fn ledger(cluster: &TestCluster) -> serde_json::Value {
    let text = &cluster.exists::<ConfigMap>(LEDGER).await.data.unwrap()["record.json"];
    serde_json::from_str::<serde_json::Value>(text).unwrap()["ledger"].take()
}

#[tokio::test]
async fn a_cluster_of_0_1_0_that_is_restored_first_waits_for_its_pvcs_and_keeps_its_ledger() {
    let (cluster, mut operator) = with_stored_cluster().await;
    let before = ledger(&cluster).await;
    restore::assert_waits_for_its_objects::<Postgresql>(&cluster, &mut operator, "shop").await;
    // The original may still be running, so the restored cluster gets its own folder in the archive.
    let has_own_folder = |shop: &Postgresql| shop.status.as_ref().unwrap().archive_uid == shop.metadata.uid;
    cluster.until::<Postgresql>("shop", has_own_folder).await;
    let after = ledger(&cluster).await;
    assert_ne!(after["founder"], before["founder"]);
    for field in ["term", "primary", "required", "proven"] {
        assert_eq!(after[field], before[field]);
    }
}

#[tokio::test]
async fn restored_pods_are_not_replaced_by_ones_without_an_archive_that_is_restored_last() {
    let (cluster, mut operator) = with_stored_cluster().await;
    restore::bind_pvcs::<Postgresql>(&cluster, &mut operator, "shop").await;
    let mut backup = restore::back_up_and_destroy(&cluster, &mut operator).await;
    backup.retain(|object| object["kind"] != "PostgresArchive");
    cluster.recreate(&backup).await;
    let pods = uids::<Pod>(&cluster).await;
    restore::reconcile_now::<Postgresql>(&mut operator, "shop").await;
    assert_eq!(uids::<Pod>(&cluster).await, pods);
    let message = cluster.condition::<Postgresql>("shop", "Reconciling", "RestoreIncomplete").await;
    assert!(message.contains("PostgresArchive/shop"), "{message}");

    // The message offers this way on.
    cluster
        .patch::<Postgresql>("shop", json!({"metadata": {"annotations": {"windvane.dev/inventory": null}}}))
        .await;
    cluster.condition::<Postgresql>("shop", "Reconciling", "Waiting").await;
}

#[tokio::test]
async fn restored_pvcs_are_kept_while_they_wait_for_their_volumes() {
    let (cluster, mut operator) = with_stored_cluster().await;
    restore::assert_keeps_unbound_pvcs::<Postgresql>(&cluster, &mut operator, "shop").await;
}

#[tokio::test]
async fn restored_pvcs_are_kept_while_they_are_lost() {
    let (cluster, mut operator) = with_stored_cluster().await;
    restore::assert_keeps_lost_pvcs::<Postgresql>(&cluster, &mut operator, "shop").await;
}

#[tokio::test]
async fn a_restored_clone_counts_as_done_and_a_new_manifest_on_its_pvcs_is_told_that_it_is_not() {
    let (cluster, mut operator) = with_stored_cluster().await;
    let clone = json!({"clone": {"cluster": "gone"}});
    cluster.patch::<Postgresql>("shop", json!({"spec": clone})).await;
    restore::reconcile_now::<Postgresql>(&mut operator, "shop").await;
    let backup = restore::back_up_and_destroy(&cluster, &mut operator).await;
    cluster.recreate(&backup).await;
    restore::reconcile_now::<Postgresql>(&mut operator, "shop").await;
    let status = json!(cluster.exists::<Postgresql>("shop").await.status).to_string();
    assert!(!status.contains("clone"), "{status}");

    cluster.delete::<Postgresql>("shop").await;
    cluster.try_apply::<Postgresql>(&manifest("shop", clone)).await.unwrap();
    cluster
        .until::<Postgresql>("shop", |shop| json!(shop.status).to_string().contains("not acted on: clone"))
        .await;
}

#[tokio::test]
async fn a_pvc_that_is_bound_after_the_decision_to_delete_it_is_kept() {
    let (cluster, mut operator) = without_nodes().await;
    let sized = |size: &str| manifest("shop", json!({"volume": {"size": size}}));
    deletion::assert_rereads_a_pvc_before_deleting_it::<Postgresql>(&cluster, &mut operator, "shop", sized)
        .await;
}

#[tokio::test]
async fn a_cluster_that_has_data_is_still_served_after_its_controller_annotation_is_changed() {
    let (cluster, mut operator) = with_stored_cluster().await;
    restore::reconcile_now::<Postgresql>(&mut operator, "shop").await;
    let annotations = json!({postgres_api::CONTROLLER_ANNOTATION: "another"});
    cluster.patch::<Postgresql>("shop", json!({"metadata": {"annotations": annotations}})).await;
    cluster.until::<Postgresql>("shop", |shop| message(shop).contains("acid.zalan.do/controller")).await;
}

#[tokio::test]
async fn every_propagation_policy_deletes_what_it_should() {
    let (cluster, mut operator) = without_nodes().await;
    let [retaining, deleting] = ["Retain", "Delete"].map(|when_deleted| {
        let mut manifest = manifest("shop", json!({}));
        manifest["metadata"]["annotations"] = json!({WHEN_DELETED_ANNOTATION: when_deleted});
        manifest
    });
    deletion::assert_policies_agree::<Postgresql>(&cluster, &mut operator, &retaining, &deleting).await;
}

#[tokio::test]
async fn empty_volumes_are_reported_with_the_ledger_and_without_it() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.create("shop", json!({"numberOfInstances": 1})).await;
    rig.whole("shop").await;
    rig.operator.kill();
    let mut backup = rig.back_up().await;
    restore::drop_volumes(&mut backup);
    backup.retain(|object| object["kind"] != "ConfigMap");
    // As a GitOps controller would create it, so that only the PVC tells of the data.
    for cluster in backup.objects_mut().filter(|object| object["kind"] == "postgresql") {
        cluster["metadata"] = json!({"name": "shop", "namespace": rig.namespace()});
    }
    let record = rig.exists::<ConfigMap>(LEDGER).await.data;
    rig.restore(&backup).await;
    for ledger in [None, record] {
        if ledger.is_some() {
            rig.operator.kill();
            rig.patch::<ConfigMap>(LEDGER, json!({"data": ledger})).await;
        }
        restore::reconcile_now::<Postgresql>(&mut rig.operator, "shop").await;
        let has_decided =
            async |shop: &Postgresql| shop.is_ready() || message(shop).contains("volumes are empty");
        assert!(!rig.watch("shop", has_decided).await.is_ready(), "an empty cluster is Ready");
    }
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_cluster_of_0_1_0_keeps_its_data_through_an_upgrade_orphaning_and_a_restore() {
    let Some(mut rig) = Rig::new().await else { return };
    let archive = json!({"metadata": {"name": "shop"}, "spec": {"to": rig.s3().await}});
    rig.try_apply::<PostgresArchive>(&archive).await.unwrap();
    let mut shop = manifest("shop", json!({}));
    rig.try_apply::<Postgresql>(&shop).await.unwrap();
    rig.whole("shop").await;
    shop["metadata"]["annotations"] = json!({SWITCHOVER_ANNOTATION: "once"});
    rig.try_apply::<Postgresql>(&shop).await.unwrap();
    rig.watch("shop", async |shop| shop.is_ready() && json!(shop.status)["primary"] == "shop-1").await;
    let writers = rig.start_writing().await;
    let (pods, archive_uid) = (rig.uids::<Pod>().await, rig.status().await.archive_uid);
    rig.operator.kill();
    restore::remove_newer_annotations::<Postgresql>(&rig).await;
    restore::remove_newer_annotations::<PersistentVolumeClaim>(&rig).await;
    rig.upgrade_operator().await;
    rig.operator.has_passed::<Postgresql>("shop", 1).await;
    deletion::orphan_and_apply::<Postgresql>(&rig, &shop).await;
    rig.whole("shop").await;
    assert_eq!(rig.uids::<Pod>().await, pods);
    assert_eq!(rig.status().await.archive_uid, archive_uid);
    rig.assert_nothing_lost(&writers, &[]).await;

    let rows = rig.sql("shop", "select id from acked order by id").await;
    let secrets = restore::secrets(&rig).await;
    rig.operator.kill();
    let backup = rig.back_up().without_managed_fields().await;
    rig.destroy(&backup).await;
    rig.operator.restart();
    rig.recreate(&restore::only::<Postgresql>(&backup)).await;
    rig.complaint("shop", "RestoreIncomplete").await;
    rig.recreate(&backup).await;
    let pvcs = rig.uids::<PersistentVolumeClaim>().await;
    let status = rig.whole("shop").await;
    assert!(status.archive_uid.is_some() && status.archive_uid != archive_uid);
    assert_eq!(rig.sql("shop", "select id from acked order by id").await, rows);
    assert_eq!(restore::secrets(&rig).await, secrets);
    assert_eq!(ledger(&rig).await["switchover"], "once");
    let events = rig.list::<Event>().await;
    let restored_uid = rig.exists::<Postgresql>("shop").await.uid();
    let repeated = events.iter().find(|event| {
        event.involved_object.uid == restored_uid && event.reason.as_deref() == Some("SwitchingOver")
    });
    assert!(repeated.is_none(), "the switchover is repeated: {repeated:?}");
    rig.finding("shop", "Archiving", "Archiving").await;

    rig.delete_with::<Postgresql>("shop", PropagationPolicy::Foreground).await;
    rig.gone::<Postgresql>("shop").await;
    rig.eventually("the pods to be deleted", async || rig.uids::<Pod>().await.is_empty()).await;
    assert_eq!(rig.uids::<PersistentVolumeClaim>().await, pvcs);
}
