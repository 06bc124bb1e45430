use etcd_api::EtcdCluster;
use windvane::{kube::Api, prelude::*};
use windvane_test::{Storm, json, storm::Settled};

use crate::{
    client::{Gateway, encode, put},
    rig::{AGENTS, lab},
};

/// Writes a key once the cluster is first there, and wants it back after every later step.
async fn keeps_its_data(at: Settled) -> Result<()> {
    let marks = Api::<ConfigMap>::namespaced(at.client.clone(), &at.namespace);
    if !Api::<EtcdCluster>::namespaced(at.client.clone(), &at.namespace)
        .get_opt("store")
        .await?
        .is_some_and(|it| it.is_ready())
    {
        return Ok(());
    }
    let gateway =
        Gateway::new(Api::<Secret>::namespaced(at.client, &at.namespace).get("store-binding").await?);
    if marks.get_opt("written").await?.is_none() {
        gateway.call("kv/put", put("key", &at.namespace)).await?;
        marks.create(&Default::default(), &build::config_map("written", [("key", "")])).await?;
    }
    let found = gateway.call("kv/range", json!({"key": encode("key")})).await?;
    if found["kvs"][0]["value"] == encode(&at.namespace) { Ok(()) } else { Err(Error::failed(found)) }
}

#[tokio::test]
async fn it_weathers_a_storm_and_keeps_its_data() {
    let Some(lab) = lab().await else { return };
    let storm = Storm::new(etcd_operator::operator).flags(["--agent-image", AGENTS[0]]).on(&lab);
    storm.check("its data", keeps_its_data).sample(2).passes().await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn it_keeps_its_data_through_the_faults_restore_orphan_and_foreground() {
    let Some(lab) = lab().await else { return };
    let storm = Storm::new(etcd_operator::operator).flags(["--agent-image", AGENTS[0]]).on(&lab);
    storm.check("its data", keeps_its_data).only("restore,orphan,foreground").passes().await;
}
