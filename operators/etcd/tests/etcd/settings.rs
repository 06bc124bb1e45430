//! Pod settings that cannot work, and their revert.

use etcd_api::{EtcdCluster, MemberState};
use windvane::{prelude::*, serde_json::Value};
use windvane_test::json;

use crate::{client::put, rig::Rig};

/// The API server refuses a pod whose limit is below its request.
fn refused_resources() -> Value {
    json!({"resources": {"requests": {"memory": "256Mi"}, "limits": {"memory": "128Mi"}}})
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_memory_limit_that_is_too_low_costs_no_volume_and_can_be_reverted() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.create("store", json!({"replaceAfterSeconds": 10})).await;
    rig.ready::<EtcdCluster>("store").await;
    let writer = rig.start_writing().await;
    let pvcs = rig.uids::<PersistentVolumeClaim>().await;

    for limit in ["8Mi", "20Mi"] {
        rig.change(json!({"resources": {"limits": {"memory": limit}}})).await;
        let has_limit =
            |pod: &Pod| json!(pod.spec)["containers"][0]["resources"]["limits"]["memory"] == limit;
        let is_overdue = |pod: &Pod| {
            has_limit(pod)
                && rig.clock.now().duration_since(pod.creation_timestamp().unwrap().0).as_secs() > 25
        };
        rig.eventually("a limited pod to outlast replaceAfterSeconds", async || {
            assert_eq!(rig.uids::<PersistentVolumeClaim>().await, pvcs, "{:?}", rig.event_notes().await);
            rig.list::<Pod>().await.iter().any(is_overdue)
        })
        .await;
        let members = rig.status().await.members;
        eprintln!("with {limit}: {members:?}");
        if limit == "8Mi" {
            // A second member with that limit would end the quorum.
            let other = &members.iter().find(|member| member.state == MemberState::Serving).unwrap().name;
            let old = rig.exists::<Pod>(other).await.uid();
            rig.delete::<Pod>(other).await;
            assert!(!has_limit(&rig.until::<Pod>(other, |pod| pod.uid() != old).await));
            rig.goes_on(&writer).await;
        }
        rig.change(json!({"resources": null})).await;
        rig.weather(async |rig, _| !rig.list::<Pod>().await.iter().any(has_limit)).await;
        assert_eq!(rig.uids::<PersistentVolumeClaim>().await, pvcs, "{:?}", rig.event_notes().await);
    }
    rig.assert_nothing_lost(&writer).await;
}

#[tokio::test]
async fn a_refused_pod_leaves_the_old_one_running_and_a_deleted_pod_still_returns() {
    let Some(rig) = Rig::new().await else { return };
    rig.create("store", json!({"replicas": 1})).await;
    rig.ready::<EtcdCluster>("store").await;
    rig.call("store", "kv/put", put("kept", "yes")).await;
    let pods = rig.uids::<Pod>().await;

    rig.change(refused_resources()).await;
    let names_limit = |cluster: &EtcdCluster| cluster.why_not_ready().contains("memory limit");
    rig.until("store", names_limit).await;
    assert_eq!(stateful_rig::uids::<Pod>(&rig).await, pods);
    rig.condition::<EtcdCluster>("store", "Reconciling", "PodRefused").await;

    rig.delete::<Pod>("store-0").await;
    rig.until::<Pod>("store-0", |pod| pod.uid().as_ref() != pods.get("store-0") && pod.is_ready()).await;
    rig.event("MemberPodDeleted").await;
    rig.call("store", "kv/put", put("written", "yes")).await;

    let pods = rig.uids::<Pod>().await;
    rig.change(json!({"resources": null})).await;
    rig.ready::<EtcdCluster>("store").await;
    assert_eq!(rig.uids::<Pod>().await, pods);
}

#[tokio::test]
#[ignore = "the long run"]
async fn members_are_replaced_while_the_new_settings_are_refused() {
    let Some(rig) = Rig::new().await else { return };
    rig.create("store", json!({})).await;
    rig.ready::<EtcdCluster>("store").await;
    let writer = rig.start_writing().await;
    rig.change(refused_resources()).await;
    rig.condition::<EtcdCluster>("store", "Reconciling", "PodRefused").await;

    // The kubelet mounts no PVC that is being deleted, so this pod cannot start after the power cut.
    let pvcs = rig.uids::<PersistentVolumeClaim>().await;
    let node = rig.node_of("store-1").await;
    rig.lab().kill(&node).unwrap();
    rig.delete::<PersistentVolumeClaim>("store-1").await;
    rig.event("MemberUnreachable").await;
    rig.lab().start(&node).unwrap();
    rig.until::<PersistentVolumeClaim>("store-1", |pvc| pvc.uid().as_ref() != pvcs.get("store-1")).await;
    rig.eventually("three members to serve", async || {
        rig.status().await.members.iter().filter(|member| member.state == MemberState::Serving).count() == 3
    })
    .await;
    rig.assert_nothing_lost(&writer).await;
    let log = rig.operator.log();
    let decision = log.lines().find(|line| line.contains("removing store-1: its PVC is being deleted"));
    assert!(decision.is_some_and(|line| line.contains("Leaving") && line.contains("replicas: 3")), "{log}");
}
