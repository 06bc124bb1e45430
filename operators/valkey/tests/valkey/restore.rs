//! Objects that are restored from a backup of the namespace, or deleted with another propagation policy.

use stateful_rig::{deletion, restore, uids};
use valkey_operator::api::ValkeyCluster;
use windvane::{kube::api::PropagationPolicy, prelude::*};
use windvane_test::{RunningOperator, TestCluster, json};

use crate::rig::{AGENT, Rig};

/// A namespace with no nodes, and an operator that has been stopped.
async fn without_nodes() -> (TestCluster, RunningOperator) {
    let cluster = TestCluster::new().await;
    cluster.hold_pods(true).await;
    let mut operator = cluster.run(valkey_operator::operator).flags(["--agent-image", AGENT]).await;
    operator.kill();
    (cluster, operator)
}

/// The same with the ValkeyCluster that release 0.1.0 stored, as `cache`, and with the Secrets and PVCs that it needs.
async fn with_stored_cluster() -> (TestCluster, RunningOperator) {
    let (cluster, mut operator) = without_nodes().await;
    let manifest =
        json!({"metadata": {"name": "cache"}, "spec": restore::stored_sample::<ValkeyCluster>()["spec"]});
    cluster.try_apply::<ValkeyCluster>(&manifest).await.unwrap();
    restore::reconcile_now::<ValkeyCluster>(&mut operator, "cache").await;
    operator.kill();
    restore::create_stored::<ValkeyCluster>(&cluster, "cache").await;
    restore::remove_newer_annotations::<PersistentVolumeClaim>(&cluster).await;
    (cluster, operator)
}

#[tokio::test]
async fn a_cluster_of_0_1_0_that_is_restored_first_waits_for_its_pvcs_and_stays_formed() {
    let (cluster, mut operator) = with_stored_cluster().await;
    restore::assert_waits_for_its_objects::<ValkeyCluster>(&cluster, &mut operator, "cache").await;
    assert!(cluster.exists::<ValkeyCluster>("cache").await.status.unwrap().formed);
}

#[tokio::test]
async fn restored_pvcs_are_kept_while_they_wait_for_their_volumes() {
    let (cluster, mut operator) = with_stored_cluster().await;
    restore::assert_keeps_unbound_pvcs::<ValkeyCluster>(&cluster, &mut operator, "cache").await;
}

#[tokio::test]
async fn restored_pvcs_are_kept_while_they_are_lost() {
    let (cluster, mut operator) = with_stored_cluster().await;
    restore::assert_keeps_lost_pvcs::<ValkeyCluster>(&cluster, &mut operator, "cache").await;
}

#[tokio::test]
async fn pvcs_that_0_1_0_has_retained_count_as_a_formed_cluster() {
    let (cluster, mut operator) = without_nodes().await;
    let manifest = json!({"metadata": {"name": "cache"}, "spec": {"shards": 1, "storage": {"size": "1Gi"}}});
    cluster.try_apply::<ValkeyCluster>(&manifest).await.unwrap();
    restore::bind_pvcs::<ValkeyCluster>(&cluster, &mut operator, "cache").await;
    for is_of_0_1_0 in [false, true] {
        operator.kill();
        cluster.delete_with::<ValkeyCluster>("cache", PropagationPolicy::Foreground).await;
        cluster.gone::<ValkeyCluster>("cache").await;
        if is_of_0_1_0 {
            restore::remove_newer_annotations::<PersistentVolumeClaim>(&cluster).await;
        }
        cluster.try_apply::<ValkeyCluster>(&manifest).await.unwrap();
        restore::reconcile_now::<ValkeyCluster>(&mut operator, "cache").await;
        // The PVCs of this release say that no cluster ever formed on them.
        assert_eq!(cluster.exists::<ValkeyCluster>("cache").await.status.unwrap().formed, is_of_0_1_0);
    }
}

#[tokio::test]
async fn a_pvc_that_is_bound_after_the_decision_to_delete_it_is_kept() {
    let (cluster, mut operator) = without_nodes().await;
    let sized = |size: &str| {
        let spec = json!({"shards": 1, "replicasPerShard": 0, "storage": {"size": size}});
        json!({"metadata": {"name": "cache"}, "spec": spec})
    };
    deletion::assert_rereads_a_pvc_before_deleting_it::<ValkeyCluster>(
        &cluster,
        &mut operator,
        "cache",
        sized,
    )
    .await;
}

#[tokio::test]
async fn every_propagation_policy_deletes_what_it_should() {
    let (cluster, mut operator) = without_nodes().await;
    let [retaining, deleting] = ["Retain", "Delete"].map(|when_deleted| {
        let storage = json!({"size": "1Gi", "whenDeleted": when_deleted});
        json!({"metadata": {"name": "cache"}, "spec": {"shards": 1, "storage": storage}})
    });
    deletion::assert_policies_agree::<ValkeyCluster>(&cluster, &mut operator, &retaining, &deleting).await;
}

#[tokio::test]
async fn a_restore_brings_the_keys_back_or_reports_empty_volumes_and_an_older_version_is_refused() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.create(json!({"shards": 1, "replicasPerShard": 0, "storage": {"size": "1Gi"}})).await;
    rig.cli("cache-0-0", &["set", "key", "kept"]).await.unwrap();
    let secrets = restore::secrets(&rig).await;
    rig.operator.kill();
    let mut backup = rig.back_up().await;
    rig.restore(&backup).await;
    rig.operator.restart();
    rig.whole().await;
    assert_eq!(rig.cli("cache-0-0", &["get", "key"]).await.unwrap().trim(), "kept");
    assert_eq!(restore::secrets(&rig).await, secrets);

    rig.operator.kill();
    restore::drop_volumes(&mut backup);
    rig.restore(&backup).await;
    rig.operator.restart();
    let has_decided =
        |cluster: &ValkeyCluster| cluster.is_ready() || cluster.why_not_ready().contains("0-16383");
    assert!(!rig.until("cache", has_decided).await.is_ready(), "an empty cluster is Ready");
    rig.says("ShardLost").await;

    rig.delete::<ValkeyCluster>("cache").await;
    let older =
        json!({"metadata": {"name": "cache"}, "spec": {"version": "9.0", "storage": {"size": "1Gi"}}});
    rig.try_apply::<ValkeyCluster>(&older).await.unwrap();
    assert!(rig.condition::<ValkeyCluster>("cache", "Stalled", "VersionRefused").await.contains("9.1"));
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_cluster_of_0_1_0_keeps_its_keys_through_an_upgrade_orphaning_and_a_restore_in_any_order() {
    let Some(mut rig) = Rig::new().await else { return };
    let spec = json!({"shards": 2, "recoverLostShards": true, "storage": {"size": "1Gi"}});
    rig.create(spec.clone()).await;
    let (load, pods) = (rig.fill(1000).await, rig.uids().await);
    rig.operator.kill();
    restore::remove_newer_annotations::<ValkeyCluster>(&rig).await;
    restore::remove_newer_annotations::<PersistentVolumeClaim>(&rig).await;
    restore::reconcile_now::<ValkeyCluster>(&mut rig.operator, "cache").await;
    deletion::orphan_and_apply::<ValkeyCluster>(&rig, &json!({"metadata": {"name": "cache"}, "spec": spec}))
        .await;
    rig.whole().await;
    assert_eq!(rig.uids().await, pods);
    load.assert_nothing_lost(&rig.inside).await;

    let secrets = restore::secrets(&rig).await;
    rig.operator.kill();
    let backup = rig.back_up().without_managed_fields().await;
    rig.destroy(&backup).await;
    rig.operator.restart();
    // The second shard must not be taken for lost.
    let mut first = backup.clone();
    first.retain(|object| !object["metadata"]["name"].as_str().unwrap().starts_with("cache-1-"));
    rig.recreate(&first).await;
    assert!(rig.says("RestoreIncomplete").await.contains("PersistentVolumeClaim/cache-1-0"));
    rig.recreate(&backup).await;
    let pvcs = uids::<PersistentVolumeClaim>(&rig).await;
    rig.whole().await;
    rig.assert_clean(2, 1).await;
    load.assert_nothing_lost(&rig.inside).await;
    assert_eq!(restore::secrets(&rig).await, secrets);

    rig.delete_with::<ValkeyCluster>("cache", PropagationPolicy::Foreground).await;
    rig.gone::<ValkeyCluster>("cache").await;
    rig.eventually("the pods to be deleted", async || rig.uids().await.is_empty()).await;
    assert_eq!(uids::<PersistentVolumeClaim>(&rig).await, pvcs);
}
