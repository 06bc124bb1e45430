//! A cluster's life under writes, with the operator killed at every turn.

use std::{collections::BTreeSet, sync::Arc};

use etcd_api::EtcdCluster;
use windvane::prelude::*;
use windvane_test::{Cut, json};

use crate::{
    client::Writer,
    rig::{AGENTS, Rig, SAMPLE},
};

#[derive(Debug)]
enum Ordeal {
    Scale(u8),
    KilledLeader,
    CutNode,
    DrainedNode,
    PowerCut,
    LostVolume,
    Upgrade,
    OperatorUpgrade,
}

async fn endure(rig: &mut Rig, writer: &Arc<Writer>, ordeal: Ordeal) {
    let (claims, pods) = (rig.uids::<PersistentVolumeClaim>().await, rig.uids::<Pod>().await);
    let leader = rig.status().await.leader.unwrap();
    let node = rig.node_of(&leader).await;
    let kills = match ordeal {
        Ordeal::Scale(replicas) => {
            rig.change(json!({"replicas": replicas})).await;
            let kills = rig.weather(async |_, status| status.ready_replicas == replicas).await;
            let members = rig.call("store", "cluster/member/list", json!({"linearizable": true})).await;
            let counts = [
                members["members"].as_array().unwrap().len(),
                rig.uids::<PersistentVolumeClaim>().await.len(),
            ];
            assert_eq!(counts, [usize::from(replicas); 2]);
            kills
        }
        Ordeal::KilledLeader => {
            rig.lab().kill(&node).unwrap();
            rig.shaken().await;
            rig.operator.restart();
            rig.goes_on(writer).await;
            rig.lab().start(&node).unwrap();
            let kills = rig.weather(async |_, _| true).await;
            assert_eq!(rig.uids::<PersistentVolumeClaim>().await, claims);
            kills + 1
        }
        Ordeal::CutNode => {
            rig.change(json!({"replaceAfterSeconds": 5})).await;
            rig.lab().cut(&node, Cut::Everything).unwrap();
            let kills = rig.weather_replacement(&leader, &claims).await;
            assert_ne!(rig.node_of(&leader).await, node);
            assert!(rig.operator.log().contains(&format!("removing {leader}: its node is gone")));
            rig.change(json!({"replaceAfterSeconds": 300})).await;
            rig.lab().heal(&node).unwrap();
            rig.until::<Node>(&*node, |node| node.spec.iter().all(|spec| spec.taints.is_none())).await;
            kills + rig.weather(async |_, _| true).await
        }
        Ordeal::DrainedNode => {
            rig.change(json!({"replaceAfterSeconds": 5})).await;
            rig.patch::<Node>(&*node, json!({"spec": {"unschedulable": true}})).await;
            rig.delete::<Pod>(&leader).await;
            let kills = rig.weather_replacement(&leader, &claims).await;
            let decision = format!("removing {leader}: its pod cannot be scheduled where its volume is");
            assert!(rig.operator.log().contains(&decision));
            rig.patch::<Node>(&*node, json!({"spec": {"unschedulable": null}})).await;
            rig.change(json!({"replaceAfterSeconds": 300})).await;
            kills + rig.weather(async |_, _| true).await
        }
        Ordeal::PowerCut => {
            rig.cut_all_power().await;
            let kills = rig.weather(async |_, _| true).await;
            assert_eq!(rig.uids::<PersistentVolumeClaim>().await, claims);
            kills
        }
        Ordeal::LostVolume => {
            rig.wipe(&leader).await;
            rig.shaken().await;
            rig.weather(async |_, _| true).await
        }
        Ordeal::Upgrade => {
            rig.load("etcd-3.7");
            rig.change(json!({"version": "3.7"})).await;
            let kills = rig.weather(async |_, status| status.version.as_deref() == Some("3.7.5")).await;
            let mut pods = rig.list::<Pod>().await;
            pods.retain(|pod| claims.contains_key(&pod.name_any()));
            let last = pods.iter().max_by_key(|pod| pod.creation_timestamp()).unwrap();
            assert_eq!(last.name_any(), leader);
            assert_eq!(rig.uids::<PersistentVolumeClaim>().await, claims);
            kills
        }
        Ordeal::OperatorUpgrade => {
            let states = async |rig: &Rig| {
                json!(Vec::from_iter(rig.list::<Pod>().await.into_iter().map(|pod| pod.status)))
            };
            let before = states(rig).await;
            rig.upgrade_operator().await;
            rig.operator.has_passed::<EtcdCluster>("store", 2).await;
            assert_eq!((rig.uids::<Pod>().await, states(rig).await), (pods.clone(), before));

            // A pod that is made for another reason returns with its data, and takes the new agent.
            rig.delete::<Pod>(&leader).await;
            let kills = rig
                .weather(async |rig, _| {
                    rig.uids::<Pod>().await.get(&leader).is_some_and(|uid| *uid != pods[&leader])
                })
                .await;
            let installers = rig.exists::<Pod>(&leader).await.spec.unwrap().init_containers.unwrap();
            assert_eq!(installers[0].image.as_deref(), Some(AGENTS[1]));
            assert_eq!(rig.uids::<PersistentVolumeClaim>().await, claims);
            kills
        }
    };
    assert!(kills > 0, "the operator was not killed during {ordeal:?}");
    rig.goes_on(writer).await;
    eprintln!("{ordeal:?}: {kills} kills, and writes paused for at most {:.1?}", writer.longest_gap());
}

#[tokio::test]
async fn the_sample_spreads_out_and_loses_no_write_to_a_killed_leader_a_lost_volume_or_a_new_operator() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.apply_yaml::<EtcdCluster>(SAMPLE).await;
    rig.weather(async |_, status| status.ready_replicas == 3).await;
    let nodes =
        BTreeSet::from_iter(rig.list::<Pod>().await.into_iter().map(|pod| pod.spec.unwrap().node_name));
    assert_eq!(nodes.len(), 3);

    let writer = rig.start_writing().await;
    for ordeal in [Ordeal::OperatorUpgrade, Ordeal::LostVolume, Ordeal::KilledLeader] {
        endure(&mut rig, &writer, ordeal).await;
    }
    rig.assert_nothing_lost(&writer).await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn no_write_is_lost_through_scaling_cuts_a_lost_volume_and_upgrades() {
    use Ordeal::*;

    let Some(mut rig) = Rig::new().await else { return };
    rig.create("store", json!({"replicas": 1})).await;
    rig.weather(async |_, _| true).await;
    let writer = rig.start_writing().await;
    for ordeal in [
        Scale(3),
        Scale(5),
        Scale(3),
        KilledLeader,
        CutNode,
        DrainedNode,
        PowerCut,
        LostVolume,
        Upgrade,
        OperatorUpgrade,
    ] {
        endure(&mut rig, &writer, ordeal).await;
    }
    rig.assert_nothing_lost(&writer).await;
}
