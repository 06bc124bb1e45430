//! Clusters that release 0.1.0 created, with its agents, under this operator.

use etcd_api::EtcdCluster;
use stateful_rig::released::ReleasedOperator;
use windvane::prelude::*;
use windvane_test::json;

use crate::{
    client::put,
    rig::{AGENTS, Rig},
};

/// A cluster of three that release 0.1.0 has created. No operator is running.
async fn released_cluster() -> Option<Rig> {
    let mut rig = Rig::new().await?;
    rig.operator.kill();
    let released = ReleasedOperator::start(&rig, "etcd-operator");
    rig.create("store", json!({})).await;
    rig.ready::<EtcdCluster>("store").await;
    drop(released);
    Some(rig)
}

/// How many members run the agent of this operator.
async fn new_agents(rig: &Rig) -> usize {
    let pods = rig.list::<Pod>().await;
    pods.iter().filter(|pod| json!(pod.spec)["initContainers"][0]["image"] == AGENTS[0]).count()
}

#[tokio::test]
#[ignore = "the long run"]
async fn the_agents_of_0_1_0_keep_serving_and_failing_over_until_they_are_rolled() {
    let Some(mut rig) = released_cluster().await else { return };
    let writer = rig.start_writing().await;
    let pvcs = rig.uids::<PersistentVolumeClaim>().await;
    let containers = async |rig: &Rig| {
        let pods = rig.list::<Pod>().await;
        Vec::from_iter(
            pods.iter().map(|pod| json!(pod.status)["containerStatuses"][0]["containerID"].clone()),
        )
    };
    let before = containers(&rig).await;
    rig.operator.restart();
    rig.operator.has_passed::<EtcdCluster>("store", 2).await;
    rig.ready::<EtcdCluster>("store").await;
    assert_eq!(containers(&rig).await, before);

    let leader = rig.status().await.leader.unwrap();
    let node = rig.node_of(&leader).await;
    rig.lab().kill(&node).unwrap();
    rig.event("MemberUnreachable").await;
    rig.goes_on(&writer).await;
    rig.lab().start(&node).unwrap();
    rig.weather(async |_, status| status.ready_replicas == 3).await;
    assert_eq!(new_agents(&rig).await, 0);
    assert!(!rig.event_notes().await.iter().any(|note| note.contains("deleted")));

    // The manual gives this as the way to move a cluster to the new agent.
    rig.change(json!({"pods": {"annotations": {"restarted-for": "new-agent"}}})).await;
    rig.weather(async |rig, _| new_agents(rig).await == 3).await;
    assert_eq!(rig.uids::<PersistentVolumeClaim>().await, pvcs);
    rig.assert_nothing_lost(&writer).await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_cluster_of_0_1_0_whose_wal_has_filled_its_volumes_says_so_and_heals_when_they_grow() {
    let Some(mut rig) = released_cluster().await else { return };
    rig.call("store", "kv/put", put("kept", "yes")).await;
    let pvcs = rig.uids::<PersistentVolumeClaim>().await;
    assert!(rig.overwrite_large_key(1100).await < 1100, "the volumes have not filled");

    rig.operator.restart();
    rig.condition::<EtcdCluster>("store", "Reconciling", "VolumeFull").await;
    rig.change(json!({"storage": {"size": "2Gi"}})).await;
    rig.weather(async |rig, _| new_agents(rig).await == 3).await;
    assert_eq!(rig.overwrite_large_key(100).await, 100);
    rig.call("store", "kv/put", put("large", "small again")).await;
    assert_eq!(rig.contents("store").await["kept"], "yes");
    assert_eq!(rig.uids::<PersistentVolumeClaim>().await, pvcs);
}
