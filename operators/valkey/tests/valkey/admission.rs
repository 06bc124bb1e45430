//! What is refused, with no nodes.

use std::time::Duration;

use stateful_rig::outage;
use valkey_operator::api::ValkeyCluster;
use windvane_test::{Clock, TestCluster, json};

use crate::rig::{AGENT, SAMPLE};

#[tokio::test]
async fn bad_input_is_refused_at_apply_with_its_cause() {
    let cluster = TestCluster::new().await;
    cluster.run(valkey_operator::operator).await.kill();
    cluster.apply_yaml::<ValkeyCluster>(SAMPLE).await;
    let change = async |mut spec: windvane::serde_json::Value| {
        spec.as_object_mut().unwrap().entry("storage").or_insert(json!({"size": "1Gi"}));
        cluster.try_apply::<ValkeyCluster>(&json!({"metadata": {"name": "cache"}, "spec": spec})).await
    };
    for (spec, cause) in [
        (json!({"shards": 0}), "spec.shards"),
        (json!({"shards": 101}), "spec.shards"),
        (json!({"replicasPerShard": -1}), "spec.replicasPerShard"),
        (json!({"version": "8.1"}), "Valkey 9 is supported"),
        (json!({"version": "9.0"}), "cannot go back"),
        (json!({"version": 9.1}), "version"),
        (json!({"storage": {"size": "1GB"}}), "spec.storage.size"),
        (json!({"settings": {"loadmodule": "/x.so"}}), "the operator's to make"),
        (json!({"settings": {"appendonly": "no"}}), "the operator's to make"),
        (json!({"settings": {"hz\nport": 1}}), "the operator's to make"),
    ] {
        let refusal = change(spec).await.unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
    change(json!({"settings": {"maxmemory": "1gb", "hz": 20, "appendfsync": "always"}})).await.unwrap();
    let cache = cluster
        .try_apply::<ValkeyCluster>(&json!({"metadata": {"name": "cache"}, "spec": {"shards": 3}}))
        .await;
    assert!(cache.unwrap_err().contains("cannot be added or removed"));
}

#[tokio::test]
async fn writes_that_the_api_server_refuses_do_not_delay_the_next_reconcile() {
    let (cluster, clock) = (TestCluster::new().await, Clock::default());
    let operator = cluster.run(valkey_operator::operator).flags(["--agent-image", AGENT]).clock(&clock).await;
    let manifest = json!({"metadata": {"name": "cache"}, "spec": {"shards": 1}});
    let period = Duration::from_secs(5);
    outage::assert_failures_do_not_slow_it_down::<ValkeyCluster>(
        &cluster, &operator, &clock, &manifest, period,
    )
    .await;
}
