use redis::AsyncTypedCommands;
use valkey_operator::api::ValkeyCluster;
use windvane::{kube::Api, prelude::*};
use windvane_test::{Storm, storm::Settled};

use crate::{
    client::connect,
    rig::{AGENT, lab},
};

/// Writes keys once the cluster is first there, and wants them back after every later step.
async fn keeps_its_keys(at: Settled) -> Result<()> {
    let marks = Api::<ConfigMap>::namespaced(at.client.clone(), &at.namespace);
    let cluster = Api::<ValkeyCluster>::namespaced(at.client.clone(), &at.namespace).get_opt("cache").await?;
    if !cluster.is_some_and(|cluster| cluster.is_ready()) {
        return Ok(());
    }
    let binding = Api::<Secret>::namespaced(at.client, &at.namespace).get("cache-binding").await?;
    let mut valkey = connect(&binding).await?;
    let is_written = marks.get_opt("written").await?.is_some();
    for key in (0..200).map(|number| format!("key:{number}")) {
        if !is_written {
            valkey.set(&key, &at.namespace).await?;
        }
        if valkey.get(&key).await?.as_ref() != Some(&at.namespace) {
            return Err(Error::failed(format_args!("{key} is lost")));
        }
    }
    if !is_written {
        marks.create(&Default::default(), &build::config_map("written", [("keys", "")])).await?;
    }
    Ok(())
}

#[tokio::test]
#[ignore = "the long run"]
async fn it_weathers_a_storm_and_keeps_its_keys() {
    let Some(lab) = lab().await else { return };
    let storm = Storm::new(valkey_operator::operator).flags(["--agent-image", AGENT]).on(&lab);
    storm.check("its keys", keeps_its_keys).sample(4).passes().await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn it_keeps_its_keys_through_the_faults_restore_orphan_and_foreground() {
    let Some(lab) = lab().await else { return };
    let storm = Storm::new(valkey_operator::operator).flags(["--agent-image", AGENT]).on(&lab);
    storm.check("its keys", keeps_its_keys).only("restore,orphan,foreground").passes().await;
}
