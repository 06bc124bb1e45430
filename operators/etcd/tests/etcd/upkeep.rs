//! Space, settings, certificates and damaged files.

use etcd_api::EtcdCluster;
use windvane::{k8s_openapi::api::core::v1::Event, prelude::*};
use windvane_test::json;

use crate::{
    client::{encode, put},
    rig::Rig,
};

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_full_database_takes_writes_again_and_damaged_members_are_replaced() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.create("store", json!({"settings": {"quota-backend-bytes": 8_000_000}})).await;
    rig.ready::<EtcdCluster>("store").await;
    rig.call("store", "kv/put", put("kept", "yes")).await;

    let big = put("big", &"x".repeat(500_000));
    let is_refused = async || {
        rig.try_call("store", "kv/put", big.clone()).await.is_err_and(|e| e.to_string().contains("space"))
    };
    rig.eventually("the quota to be reached", is_refused).await;
    rig.condition::<EtcdCluster>("store", "Reconciling", "NoSpace").await;
    let deleted = rig.call("store", "kv/deleterange", json!({"key": encode("big")})).await;
    rig.call("store", "kv/compaction", json!({"revision": deleted["header"]["revision"], "physical": true}))
        .await;
    rig.ready::<EtcdCluster>("store").await;
    let writer = rig.start_writing().await;
    let events = rig.list::<Event>().await;
    assert_eq!(events.iter().filter(|event| event.reason.as_deref() == Some("Defragmented")).count(), 3);

    let noise = |file: &str, skip: u32| {
        format!("dd if=/dev/urandom of=$(ls {file}) bs=64 seek={skip} count=200 conv=notrunc")
    };
    for (member, script) in
        [("store-1", noise("/v/etcd/member/snap/db", 0)), ("store-2", noise("/v/etcd/member/wal/*.wal", 9))]
    {
        let claims = rig.uids::<PersistentVolumeClaim>().await;
        rig.operator.kill();
        rig.delete::<Pod>(member).await;
        rig.gone::<Pod>(member).await;
        rig.on_volume(member, &script).await;
        rig.operator.restart();
        rig.weather_replacement(member, &claims).await;
    }
    rig.assert_nothing_lost(&writer).await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_bad_setting_stops_at_one_member_and_volumes_and_certificates_change_under_writes() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.create("store", json!({})).await;
    rig.ready::<EtcdCluster>("store").await;
    let (writer, pods) = (rig.start_writing().await, rig.uids::<Pod>().await);

    for bad in [json!({"snapshot-count": "many"}), json!({"snapshot-count": null, "election-timeout": 1})] {
        let flag = bad.as_object().unwrap().iter().find(|(_, value)| !value.is_null()).unwrap().0.clone();
        rig.change(json!({"settings": bad})).await;
        let names_it = |cluster: &EtcdCluster| {
            cluster.status.as_ref().unwrap().condition("Ready").unwrap().message.contains(&flag)
        };
        rig.until::<EtcdCluster>("store", names_it).await;
        rig.goes_on(&writer).await;
        assert_eq!(rig.uids::<Pod>().await.iter().filter(|(name, uid)| pods[*name] != **uid).count(), 1);
    }
    rig.change(json!({"settings": null, "storage": {"size": "2Gi"}})).await;
    rig.weather(async |rig, _| rig.uids::<Pod>().await.iter().all(|(name, uid)| pods[name] != *uid)).await;
    rig.eventually("the quota to follow", async || {
        rig.call("store", "maintenance/status", json!({})).await["dbSizeQuota"] == (512u64 << 20).to_string()
    })
    .await;

    rig.change(json!({"storage": {"size": "1Gi"}})).await;
    rig.until::<EtcdCluster>("store", |cluster| {
        cluster.status.as_ref().unwrap().condition("VolumesSized").is_some()
    })
    .await;
    rig.change(json!({"storage": {"size": "2Gi"}})).await;
    rig.weather(async |_, status| status.ready_replicas == 3).await;

    // A certificate that is not the authority's is as good as one that is due.
    let (pods, before) = (rig.uids::<Pod>().await, rig.exists::<Secret>("store-tls").await.data.unwrap());
    rig.patch::<Secret>("store-tls", json!({"data": {"tls.crt": before["peer-tls.crt"]}})).await;
    rig.until::<Secret>("store-tls", |secret| secret.data.as_ref().unwrap()["tls.key"] != before["tls.key"])
        .await;
    rig.assert_nothing_lost(&writer).await;
    assert_eq!(rig.uids::<Pod>().await, pods);
}
