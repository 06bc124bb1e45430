use std::collections::HashSet;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use windvane::kube::{
    Api,
    api::{Patch, PatchParams},
};
use windvane_test::{
    Ending, Storm, TestCluster, Trial, json,
    storm::{Scenario, Settled},
};

use super::*;

const SAMPLE: &str = include_str!("../samples/memcached.yaml");

#[tokio::test]
async fn it_is_ready_when_its_pods_are_and_scales_and_leaves_nothing() {
    let cluster = TestCluster::new().await;
    let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    cluster.patch::<Namespace>(cluster.namespace(), restricted).await;
    cluster.hold_pods(true).await;
    let _operator = cluster.run(operator).await;

    cluster.apply_yaml::<Memcached>(SAMPLE).await;
    assert_eq!(
        cluster.condition::<Memcached>("sessions", "Reconciling", "Waiting").await,
        "instances are starting"
    );
    cluster.hold_pods(false).await;
    assert_eq!(cluster.ready::<Memcached>("sessions").await.status.unwrap().ready, 3);
    assert_eq!(cluster.exists::<Service>("sessions").await.spec.unwrap().ports.unwrap()[0].port, 11211);

    let api = Api::<Memcached>::namespaced(cluster.client(), cluster.namespace());
    api.patch_scale("sessions", &PatchParams::default(), &Patch::Merge(json!({"spec": {"replicas": 5}})))
        .await
        .unwrap();
    assert_eq!(cluster.ready::<Memcached>("sessions").await.status.unwrap().ready, 5);

    cluster.delete::<Memcached>("sessions").await;
    cluster.gone::<Deployment>("sessions").await;
    cluster.gone::<Service>("sessions").await;
}

#[tokio::test]
async fn on_real_nodes_a_client_stores_and_reads_a_key_through_the_service() {
    let Some(cluster) = TestCluster::with_nodes().await else { return };
    cluster.load_stand_in(concat!(env!("CARGO_MANIFEST_DIR"), "/images/memcached.toml"));
    let _operator = cluster.run(operator).await;
    cluster.apply_yaml::<Memcached>(SAMPLE).await;
    cluster.ready::<Memcached>("sessions").await;
    let nodes: HashSet<_> =
        cluster.list::<Pod>().await.into_iter().map(|pod| pod.spec.unwrap().node_name).collect();
    assert_eq!(nodes.len(), 3);

    let service = format!("sessions.{}.svc.cluster.local:11211", cluster.namespace());
    let mut memcached = cluster.connect(&service).await;
    memcached.write_all(b"set colour 0 0 4\r\nblue\r\nget colour\r\nquit\r\n").await.unwrap();
    let mut answers = String::new();
    memcached.read_to_string(&mut answers).await.unwrap();
    assert_eq!(answers, "STORED\r\nVALUE colour 0 4\r\nblue\r\nEND\r\n");
}

#[tokio::test]
async fn a_size_outside_one_to_nine_is_refused_at_apply() {
    let cluster = TestCluster::new().await;
    let _operator = cluster.run(operator).await;
    for size in [0, 10] {
        let refusal =
            cluster.try_apply::<Memcached>(&json!(Memcached::new("odd", MemcachedSpec { size }))).await;
        assert!(refusal.unwrap_err().contains("spec.size"));
    }
}

#[tokio::test]
async fn a_new_object_gets_a_deployment_of_its_size() {
    let verdict = Trial::new(operator(), Memcached::new("small", MemcachedSpec { size: 2 })).run().await;
    assert_eq!(verdict.applied::<Deployment>()[0].spec.as_ref().unwrap().replicas, Some(2));
    assert_eq!(verdict.ending, Ending::Next(Next::wait("instances are starting")));
}

#[test]
fn the_example_is_at_most_eighty_lines() {
    assert!(include_str!("main.rs").lines().count() <= 80);
}

#[tokio::test]
async fn it_weathers_a_storm() {
    Storm::new(operator).sample(10).passes().await;
}

#[tokio::test]
async fn it_survives_a_restore_and_every_way_of_deleting() {
    Storm::new(operator).only("restore,orphan,foreground").passes().await;
}

#[tokio::test]
#[ignore = "takes minutes, and the stateful operators' storms run on nodes too"]
async fn it_weathers_a_storm_on_real_nodes_and_answers_after_each_step() {
    let Some(cluster) = TestCluster::with_nodes().await else { return };
    cluster.load_stand_in("images/memcached.toml");
    let scenario = "steps:
      - apply: samples
      - wait: {kind: Memcached, name: sessions, condition: Ready}
      - patch: {kind: Memcached, name: sessions, with: {spec: {size: 1}}}
      - wait: {kind: Memcached, name: sessions, matches: {status: {ready: 1}}}";
    let answers = async |at: Settled| {
        let mut memcached =
            TcpStream::connect(format!("sessions.{}.svc.cluster.local:11211", at.namespace)).await?;
        memcached.write_all(b"version\r\n").await?;
        memcached.read_u8().await.map(drop).map_err(Error::from)
    };
    let storm = Storm::new(operator).scenario(Scenario::from_yaml(scenario).unwrap()).on(&cluster);
    storm.check("it answers", answers).sample(2).passes().await;
}
