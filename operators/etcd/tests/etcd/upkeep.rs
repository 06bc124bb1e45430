//! Space, settings, certificates and damaged files.

use etcd_api::EtcdCluster;
use rustls::{
    ClientConnection,
    pki_types::{CertificateDer, pem::PemObject},
};
use windvane::{k8s_openapi::api::core::v1::Event, prelude::*};
use windvane_stateful::certificates::Identity;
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

    let mut keys = (0..).map(|n| format!("big/{n}"));
    rig.eventually("it to be full, with nothing to free", async || {
        let _ = rig.try_call("store", "kv/put", put(&keys.next().unwrap(), &"x".repeat(100_000))).await;
        let status = rig.get::<EtcdCluster>("store").await.unwrap().status.unwrap();
        status.condition("Ready").unwrap().reason == "NoSpace"
    })
    .await;
    let deleted = rig
        .call("store", "kv/deleterange", json!({"key": encode("big/"), "range_end": encode("big0")}))
        .await;
    rig.call("store", "kv/compaction", json!({"revision": deleted["header"]["revision"], "physical": true}))
        .await;
    rig.ready::<EtcdCluster>("store").await;
    let writer = rig.start_writing().await;
    let notes = Vec::from_iter(rig.list::<Event>().await.into_iter().filter_map(|event| event.message));
    assert!((0..3).all(|seat| notes.contains(&format!("defragmenting store-{seat}"))), "{notes:?}");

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
        rig.call("store", "maintenance/status", json!({})).await["dbSizeQuota"] == "536870912"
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
    let renewed = rig
        .until::<Secret>("store-tls", |secret| secret.data.as_ref().unwrap()["tls.key"] != before["tls.key"])
        .await;
    // A change to the pod has the kubelet refresh its Secrets now, and not within a minute.
    rig.patch::<Pod>("store-0", json!({"metadata": {"annotations": {"refresh": "now"}}})).await;
    let identity = Identity::from_secret(&renewed, "").unwrap();
    let new = CertificateDer::from_pem_slice(identity.certificate.as_bytes()).unwrap();
    rig.eventually("etcd to show the new certificate", async || {
        let mut stream =
            rig.try_connect(&format!("store-0.store-members.{}.svc:2379", rig.namespace())).unwrap();
        let mut tls =
            ClientConnection::new(identity.client().unwrap().into(), "store".try_into().unwrap()).unwrap();
        tls.complete_io(&mut stream).is_ok() && tls.peer_certificates().unwrap()[0] == new
    })
    .await;
    rig.assert_nothing_lost(&writer).await;
    assert_eq!(rig.uids::<Pod>().await, pods);
}
