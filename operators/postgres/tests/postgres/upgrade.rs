//! A cluster that release 0.1.0 has made, under this operator.

use postgres_api::{AGENT_IMAGE_ANNOTATION, PostgresArchive};
use stateful_rig::released::ReleasedOperator;
use windvane::prelude::*;
use windvane_test::json;

use crate::rig::{AGENTS, Rig};

#[tokio::test]
#[ignore = "builds release 0.1.0"]
async fn old_agents_keep_serving_and_failing_over_and_are_replaced_on_request() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.operator.kill();
    let released = ReleasedOperator::start(&rig, "postgres-operator");
    let archive = json!({"metadata": {"name": "shop"}, "spec": {"to": rig.s3().await}});
    rig.try_apply::<PostgresArchive>(&archive).await.unwrap();
    rig.create("shop", json!({})).await;
    rig.finding("shop", "Archiving", "Archiving").await;
    let folder = rig.whole("shop").await.archive_uid;
    let writers = rig.start_writing().await;
    let pods = rig.uids::<Pod>().await;
    drop(released);

    rig.operator.restart();
    let node = rig.node_of("shop-0").await;
    rig.lab().kill(&node).unwrap();
    rig.primary_becomes("shop-1").await;
    rig.goes_on(&writers).await;
    rig.lab().start(&node).unwrap();
    rig.watch("shop", async |shop| shop.is_ready()).await;
    assert_eq!(rig.uids::<Pod>().await, pods);

    rig.annotate(AGENT_IMAGE_ANNOTATION, AGENTS[0]).await;
    let is_new = |pod: &Pod| json!(pod.spec)["initContainers"][0]["image"] == AGENTS[0] && pod.is_ready();
    for pod in ["shop-0", "shop-1"] {
        rig.until::<Pod>(pod, is_new).await;
    }
    assert_eq!(rig.whole("shop").await.archive_uid, folder);
    rig.finding("shop", "Archiving", "Archiving").await;
    rig.assert_nothing_lost(&writers, &[]).await;
}
