//! Volumes that the write-ahead log, or something else, fills.

use etcd_api::EtcdCluster;
use windvane::prelude::*;
use windvane_test::json;

use crate::{
    client::put,
    rig::{Rig, SAMPLE},
};

/// Half as many again as a volume of 1Gi has room for.
const LARGE_WRITES: usize = 1500;

#[tokio::test]
#[ignore = "the long run"]
async fn the_sample_takes_more_large_writes_than_its_volumes_could_hold() {
    let Some(rig) = Rig::new().await else { return };
    rig.apply_yaml::<EtcdCluster>(SAMPLE).await;
    rig.ready::<EtcdCluster>("store").await;
    let pvcs = rig.uids::<PersistentVolumeClaim>().await;
    assert_eq!(rig.overwrite_large_key(LARGE_WRITES).await, LARGE_WRITES);
    rig.ready::<EtcdCluster>("store").await;
    assert_eq!(rig.uids::<PersistentVolumeClaim>().await, pvcs);
    for member in pvcs.keys() {
        assert!(!rig.log_of(member, None).await.contains("no space left"), "{member} has run out of space");
    }

    // Every member must be able to start from the segments that are left.
    rig.call("store", "kv/put", put("large", "small again")).await;
    rig.cut_all_power().await;
    rig.ready::<EtcdCluster>("store").await;
    assert_eq!(rig.contents("store").await["large"], "small again");
    assert_eq!(rig.uids::<PersistentVolumeClaim>().await, pvcs);
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_cluster_of_etcd_3_7_with_full_volumes_is_not_ready_and_heals_when_they_grow() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.load("etcd-3.7");
    rig.create("store", json!({"version": "3.7"})).await;
    rig.ready::<EtcdCluster>("store").await;
    assert_eq!(rig.overwrite_large_key(200).await, 200);
    assert!(rig.log_of("store-0", None).await.contains("deleting a WAL segment"));
    let writer = rig.start_writing().await;
    let pvcs = rig.uids::<PersistentVolumeClaim>().await;
    for member in pvcs.keys() {
        rig.on_volume(member, "for n in 512 256 128 64 32 16 8 4 2 1; do fallocate -l ${n}M /v/filler-$n || true; done; cat /dev/zero > /v/filler || true").await;
    }
    let message = rig.condition::<EtcdCluster>("store", "Reconciling", "VolumeFull").await;
    assert!(message.contains("storage.size"), "{message}");
    let large = "x".repeat(1_000_000);
    rig.eventually("writes to fail", async || {
        rig.try_call("store", "kv/put", put("large", &large)).await.is_err()
    })
    .await;
    assert!(!rig.exists::<EtcdCluster>("store").await.is_ready());

    rig.change(json!({"storage": {"size": "2Gi"}})).await;
    rig.weather(async |_, _| true).await;
    rig.assert_nothing_lost(&writer).await;
    assert_eq!(rig.uids::<PersistentVolumeClaim>().await, pvcs);
}
