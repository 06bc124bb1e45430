//! A cluster that refuses writes, and settings that no pod can run with.

use stateful_rig::uids;
use windvane::prelude::*;
use windvane_test::json;

use crate::rig::Rig;

impl Rig {
    async fn fill_volume(&self, pod: &str) {
        let script = "fallocate -l $(($(stat -f -c '%a * %S' /data) - 2000000)) /data/junk; cat /dev/zero >>/data/junk";
        let error = self.exec(self.namespace(), pod, &["sh", "-c", script]).await.unwrap_err();
        assert!(error.contains("No space"), "{error}");
    }

    async fn write(&self) -> Result<String, String> {
        self.cli(&self.primary(0).await, &["-r", "100", "set", "large", &"x".repeat(1000)]).await
    }
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_primary_with_a_full_volume_hands_over_and_the_cluster_is_not_ready_until_there_is_room() {
    let Some(rig) = Rig::new().await else { return };
    rig.create(json!({"shards": 1, "storage": {"size": "300Mi"}})).await;
    let load = rig.fill(1000).await;
    let first = rig.primary(0).await;
    let second = rig.replica(0).await;

    rig.fill_volume(&first).await;
    rig.eventually("the replica to be the primary, and to take writes", async || {
        rig.write().await.inspect_err(|error| eprintln!("{error}")).is_ok() && rig.primary(0).await == second
    })
    .await;
    assert!(rig.event("HandedOver").await.message.unwrap().contains("volume is full"));
    assert!(rig.says("VolumeFull").await.contains(&first));

    rig.fill_volume(&second).await;
    rig.says(&second).await;
    rig.change(json!({"storage": {"size": "600Mi"}})).await;
    rig.whole().await;
    rig.write().await.unwrap();
    load.assert_nothing_lost(&rig.inside).await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_cluster_that_is_out_of_memory_is_not_ready_and_takes_a_higher_limit() {
    let Some(rig) = Rig::new().await else { return };
    rig.create(json!({"shards": 1, "settings": {"maxmemory": "20mb"}})).await;
    rig.cli(&rig.primary(0).await, &["setrange", "huge", "25000000", "x"]).await.unwrap();
    assert!(rig.write().await.unwrap_err().contains("OOM"));
    assert!(rig.says("WritesRefused").await.contains("maxmemory"));
    rig.change(json!({"settings": {"maxmemory": "100mb"}})).await;
    rig.whole().await;
    rig.write().await.unwrap();
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_refused_pod_and_a_bad_memory_limit_cost_no_volume_and_can_be_taken_back() {
    let Some(rig) = Rig::new().await else { return };
    rig.create(json!({"shards": 1, "replaceAfterSeconds": 10, "storage": {"size": "1Gi"}})).await;
    let load = rig.fill(1000).await;
    let pvcs = uids::<PersistentVolumeClaim>(&rig).await;
    let pods = rig.uids().await;

    rig.change(json!({"resources": {"requests": {"memory": "2Gi"}, "limits": {"memory": "1Gi"}}})).await;
    assert!(rig.says("PodRefused").await.contains("memory limit"));
    let primary = rig.primary(0).await;
    let _ = rig.cli(&primary, &["shutdown", "nosave", "now"]).await;
    rig.event("FailedOver").await;
    rig.says("PodRefused").await;
    assert_eq!(rig.uids().await, pods);

    let replica = rig.replica(0).await;
    rig.change(json!({"resources": {"requests": null, "limits": {"memory": "8Mi"}}})).await;
    rig.until::<Pod>(&replica, |pod| {
        let age = pod.creation_timestamp().unwrap().0.duration_until(windvane::jiff::Timestamp::now());
        pod.uid().as_ref() != Some(&pods[&replica]) && age.as_secs() > 40
    })
    .await;
    rig.change(json!({"resources": null})).await;
    rig.whole().await;
    assert_eq!(uids::<PersistentVolumeClaim>(&rig).await, pvcs);
    load.assert_nothing_lost(&rig.inside).await;
}
