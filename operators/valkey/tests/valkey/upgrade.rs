//! A cluster that release 0.1.0 has created, under today's operator.

use stateful_rig::released::ReleasedOperator;
use valkey_operator::api::ValkeyCluster;
use windvane::prelude::*;
use windvane_test::json;

use crate::rig::Rig;

#[tokio::test]
#[ignore = "the long run"]
async fn a_cluster_with_the_agents_of_0_1_0_fails_over_and_moves_to_the_new_agent() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.operator.kill();
    let released = ReleasedOperator::start(&rig, "valkey-operator");
    rig.create(json!({"shards": 1, "storage": {"size": "1Gi"}})).await;
    let load = rig.fill(1000).await;
    let pods = rig.uids().await;
    drop(released);

    rig.operator.restart();
    let primary = rig.primary(0).await;
    rig.copied(&primary).await;
    rig.until::<ValkeyCluster>("cache", |cluster| {
        let fencing = cluster.status.as_ref().and_then(|status| status.condition("Fencing"));
        fencing.is_some_and(|fencing| fencing.status == "False" && fencing.message.contains(&primary))
    })
    .await;
    rig.whole().await;
    let node = rig.node_of(&primary).await;
    rig.lab().kill(&node).unwrap();
    rig.until::<Pod>(&primary, |pod| !pod.is_ready()).await;
    rig.event("TookOver").await;
    load.assert_nothing_lost(&rig.inside).await;
    assert_eq!(rig.uids().await, pods);

    // The old agent may have lost the member's `nodes.conf` in the power cut, so its volume is replaced.
    rig.delete::<PersistentVolumeClaim>(&primary).await;
    rig.delete::<Pod>(&primary).await;
    rig.lab().start(&node).unwrap();
    rig.whole().await;

    let working = load.start(&rig.inside);
    rig.change(json!({"pods": {"annotations": {"agent": "0.2.0"}}})).await;
    rig.whole().await;
    load.stop(working).await;
    for pod in pods.keys() {
        assert!(
            rig.cli(pod, &["cluster", "nodes"])
                .await
                .unwrap()
                .lines()
                .all(|line| line.contains("nofailover"))
        );
    }
    let cluster = rig.exists::<ValkeyCluster>("cache").await;
    assert!(cluster.status.unwrap().condition("Fencing").is_none());
    rig.assert_clean(1, 1).await;
    load.assert_nothing_lost(&rig.inside).await;
}
