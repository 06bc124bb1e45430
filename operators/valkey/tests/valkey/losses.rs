//! Volumes, processes and nodes that are lost.

use valkey_operator::api::ValkeyCluster;
use windvane::prelude::*;
use windvane_test::json;

use crate::rig::{Rig, SAMPLE};

impl Rig {
    pub async fn copied(&self, primary: &str) {
        let offsets = async || {
            let role = self.cli(primary, &["role"]).await.unwrap();
            let lines = Vec::from_iter(role.lines());
            lines.len() == 5 && lines[1] == lines[4]
        };
        self.eventually("the replica to have it all", offsets).await;
    }

    async fn crash(&self, pod: &str) {
        let _ = self.cli(pod, &["shutdown", "nosave", "now"]).await;
    }
}

#[tokio::test]
async fn a_primary_that_comes_back_empty_at_its_address_does_not_wipe_its_replica() {
    let Some(mut rig) = Rig::new().await else { return };
    // With one shard nobody can vote, so the replica goes on asking that address for a copy.
    rig.create(json!({"shards": 1})).await;
    let (load, primary) = (rig.fill(1000).await, rig.primary(0).await);
    let replica = rig.uids().await.into_keys().find(|pod| *pod != primary).unwrap();
    rig.copied(&primary).await;
    rig.operator.kill();
    rig.crash(&primary).await;
    rig.eventually("the replica to be refused", async || rig.log_of(&replica, None).await.contains("NOPERM"))
        .await;
    assert_eq!(rig.cli(&replica, &["dbsize"]).await.unwrap().trim(), "1000");

    rig.operator.restart();
    rig.event("TookOver").await;
    rig.whole().await;
    rig.assert_clean(1, 1).await;
    load.assert_nothing_lost(&rig.inside).await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn lost_volumes_and_nodes_are_replaced_and_retained_ones_taken_back() {
    let Some(rig) = Rig::new().await else { return };
    rig.apply_yaml::<ValkeyCluster>(SAMPLE).await;
    rig.change(json!({"replaceAfterSeconds": 25})).await;
    rig.whole().await;
    let load = rig.fill(5000).await;

    for (shard, harm) in [(0, "rm -rf /v/*"), (1, "rm -rf /v/appendonlydir/*")] {
        let primary = rig.primary(shard).await;
        rig.copied(&primary).await;
        rig.on_volume(&primary, harm).await;
        rig.crash(&primary).await;
        rig.recovers().await;
        rig.assert_clean(3, 1).await;
        load.assert_nothing_lost(&rig.inside).await;
    }

    let working = load.start(&rig.inside);
    rig.delete::<PersistentVolumeClaim>(rig.primary(2).await).await;
    rig.recovers().await;
    rig.delete::<Pod>(rig.primary(0).await).await;
    rig.recovers().await;
    load.stop(working).await;
    rig.assert_clean(3, 1).await;
    load.assert_nothing_lost(&rig.inside).await;

    rig.delete::<ValkeyCluster>("cache").await;
    rig.eventually("the pods to go", async || rig.list::<Pod>().await.is_empty()).await;
    rig.create(json!({"replaceAfterSeconds": 25, "storage": {"size": "1Gi"}})).await;
    load.assert_nothing_lost(&rig.inside).await;

    rig.lab().kill(&rig.node_of(&rig.primary(1).await).await).unwrap();
    rig.recovers().await;
    rig.assert_clean(3, 1).await;
    load.assert_nothing_lost(&rig.inside).await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_shard_that_has_lost_every_volume_waits_for_a_decision() {
    let Some(rig) = Rig::new().await else { return };
    rig.create(json!({"shards": 2, "replicasPerShard": 0, "storage": {"size": "1Gi"}})).await;
    rig.cli("cache-0-0", &["set", "b", "kept"]).await.unwrap();
    rig.on_volume("cache-1-0", "rm -rf /v/*").await;
    rig.crash("cache-1-0").await;
    assert!(rig.says("ShardLost").await.contains("8192-16383"));
    rig.change(json!({"recoverLostShards": true})).await;
    rig.whole().await;
    rig.event("SlotsLost").await;
    rig.assert_clean(2, 0).await;
    assert_eq!(rig.cli("cache-0-0", &["get", "b"]).await.unwrap().trim(), "kept");
}
