//! What is refused, and what is made, with no nodes.

use etcd_api::{EtcdBackup, EtcdBackupSchedule, EtcdCluster};
use stateful_rig::outage;
use windvane::{jiff::Timestamp, prelude::*, serde_json::Value};
use windvane_test::{Clock, TestCluster, json};

use crate::rig::{AGENTS, SAMPLE};

fn store(mut spec: Value) -> Value {
    spec["storage"]["size"] = spec["storage"].get("size").cloned().unwrap_or(json!("1Gi"));
    json!({"metadata": {"name": "store"}, "spec": spec})
}

#[tokio::test]
async fn bad_input_is_refused_at_apply_with_its_cause() {
    let cluster = TestCluster::new().await;
    cluster.run(etcd_operator::operator).await.kill();
    let refusal = async |spec| cluster.try_apply::<EtcdCluster>(&store(spec)).await.unwrap_err();
    for (spec, cause) in [
        (json!({"replicas": 10}), "spec.replicas"),
        (json!({"replicas": 0}), "spec.replicas"),
        (json!({"version": "3.5"}), "3.6 and 3.7 are supported"),
        (json!({"version": "3.6.10"}), "before 3.6.11"),
        (json!({"version": 3.6}), "version"),
        (json!({"storage": {"size": "100Mi"}}), "at least 1Gi"),
        (json!({"storage": {"size": "1GB"}}), "spec.storage.size"),
        (json!({"settings": {"unsafe-no-fsync": "true"}}), "only these can be set"),
        (json!({"settings": {"auto-compaction-mode": "revision"}}), "needs auto-compaction-retention"),
        (json!({"restore": {}}), "either backup or from"),
    ] {
        let refusal = refusal(spec).await;
        assert!(refusal.contains(cause), "{refusal}");
    }

    cluster.apply_yaml::<EtcdCluster>(SAMPLE).await;
    assert!(refusal(json!({"version": "3.8"})).await.contains("cannot skip"));
    cluster.try_apply::<EtcdCluster>(&store(json!({"version": "3.7.1"}))).await.unwrap();
    assert!(refusal(json!({"version": "3.6.18"})).await.contains("cannot go back"));
    cluster.patch_status::<EtcdCluster>("store", json!({"epoch": 1})).await;
    assert!(
        refusal(json!({"version": "3.7", "restore": {"backup": "b"}})).await.contains("makes a new cluster")
    );

    let backup =
        json!({"metadata": {"name": "b"}, "spec": {"clusterName": "store", "to": {"s3": {"bucket": "b"}}}});
    assert!(
        cluster
            .try_apply::<EtcdBackup>(&backup)
            .await
            .unwrap_err()
            .contains("credentialsSecret or workloadIdentity")
    );
}

#[tokio::test]
async fn retained_data_keeps_its_authority_and_its_version_and_certificates_renew() {
    let (cluster, clock) = (TestCluster::new().await, Clock::stopped_at(Timestamp::now()));
    let _operator =
        cluster.run(etcd_operator::operator).flags(["--agent-image", AGENTS[0]]).clock(&clock).await;
    cluster.try_apply::<EtcdCluster>(&store(json!({"version": "3.7"}))).await.unwrap();
    let pod = cluster.exists::<Pod>("store-2").await;
    let first = cluster.exists::<Secret>("store-binding").await.data.unwrap();
    clock.advance(Duration::from_secs(200 * 24 * 3600));
    let renewed = cluster
        .until::<Secret>("store-binding", |it| it.data.as_ref().unwrap()["tls.crt"] != first["tls.crt"])
        .await;
    assert_eq!(renewed.data.unwrap()["ca.crt"], first["ca.crt"]);
    assert_eq!(cluster.exists::<Pod>("store-2").await.uid(), pod.uid());

    cluster.delete::<EtcdCluster>("store").await;
    cluster.gone::<Pod>("store-2").await;
    cluster.apply_yaml::<EtcdCluster>(SAMPLE).await;
    assert!(cluster.condition::<EtcdCluster>("store", "Stalled", "VersionRefused").await.contains("3.7.5"));
    cluster.delete::<Secret>("store-ca").await;
    cluster.patch::<EtcdCluster>("store", json!({"spec": {"version": "3.7"}})).await;
    cluster.condition::<EtcdCluster>("store", "Stalled", "CredentialsLost").await;
}

#[tokio::test]
async fn what_restarts_a_member_is_what_its_user_has_set_and_a_mistyped_size_can_be_put_right() {
    let cluster = TestCluster::new().await;
    let _operator = cluster.run(etcd_operator::operator).flags(["--agent-image", AGENTS[0]]).await;
    cluster.apply_yaml::<EtcdCluster>(SAMPLE).await;
    // If a release changes this, upgrading the operator restarts every member.
    let set = r#"{"image":"gcr.io/etcd-development/etcd:v3.6.18","size":1073741824}"#;
    assert_eq!(
        cluster.exists::<Pod>("store-0").await.annotations()["windvane.dev/settings"],
        names::digest(set)
    );

    // As on real nodes, where a pod with no volume is not scheduled.
    cluster.hold_pods(true).await;
    let typed =
        |size| json!({"metadata": {"name": "typo"}, "spec": {"replicas": 1, "storage": {"size": size}}});
    for size in ["1000Gi", "10Gi"] {
        cluster.try_apply::<EtcdCluster>(&typed(size)).await.unwrap();
        let has_it =
            |claim: &PersistentVolumeClaim| json!(claim.spec)["resources"]["requests"]["storage"] == size;
        cluster.until("typo-0", has_it).await;
    }
}

#[tokio::test]
async fn a_backup_whose_pod_is_refused_fails_in_time_and_its_schedule_says_so_and_goes_on() {
    let (cluster, clock) = (TestCluster::new().await, Clock::stopped_at(Timestamp::now()));
    let _operator =
        cluster.run(etcd_operator::operator).flags(["--agent-image", AGENTS[0]]).clock(&clock).await;
    let mut paused = store(json!({}));
    paused["metadata"]["annotations"][windvane::PAUSED_ANNOTATION] = json!("true");
    cluster.try_apply::<EtcdCluster>(&paused).await.unwrap();
    cluster.patch_status::<EtcdCluster>("store", json!({"readyReplicas": 3})).await;
    let to = json!({"s3": {"bucket": "b", "endpoint": "http://127.0.0.1:1", "workloadIdentity": "mistyped"}});
    let spec = json!({"clusterName": "store", "schedule": "@hourly", "to": to, "timeoutSeconds": 9000});
    cluster.try_apply::<EtcdBackupSchedule>(&json!({"metadata": {"name": "s"}, "spec": spec})).await.unwrap();

    clock.advance(Duration::from_secs(7200));
    cluster.eventually("a backup", async || cluster.list::<EtcdBackup>().await.len() == 1).await;
    clock.advance(Duration::from_secs(3600));
    let says_so = |it: &EtcdBackupSchedule| json!(it.status)["conditions"].to_string().contains("mistyped");
    cluster.until("s", says_so).await;
    cluster.eventually("the next", async || cluster.list::<EtcdBackup>().await.len() == 2).await;
}

#[tokio::test]
async fn writes_that_the_api_server_refuses_do_not_delay_the_next_reconcile() {
    let (cluster, clock) = (TestCluster::new().await, Clock::default());
    let operator =
        cluster.run(etcd_operator::operator).flags(["--agent-image", AGENTS[0]]).clock(&clock).await;
    let manifest = store(json!({}));
    let period = Duration::from_secs(10);
    outage::assert_failures_do_not_slow_it_down::<EtcdCluster>(
        &cluster, &operator, &clock, &manifest, period,
    )
    .await;
}
