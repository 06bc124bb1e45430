//! The operator on three nodes, and the ways in which the tests look at a cluster and harm it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
    sync::Arc,
    time::Instant,
};

use etcd_api::{EtcdCluster, EtcdClusterStatus};
use stateful_rig::{Inside, Lab, NODES};
use windvane::{k8s_openapi::api::core::v1::Event, prelude::*, serde_json::Value};
use windvane_test::{Clock, RunningOperator, json};

use crate::client::{Gateway, Writer};

pub const SAMPLE: &str = include_str!("../../samples/etcd.yaml");
/// One program under two names, as if of two releases.
pub const AGENTS: [&str; 2] = ["lab.local/etcd-operator:1", "lab.local/etcd-operator:2"];
pub const ETCD: &str = "gcr.io/etcd-development/etcd:v3.6.18";
const DEADLINE: Duration = Duration::from_secs(300);

pub struct Rig {
    pub operator: RunningOperator,
    pub clock: Clock,
    pub inside: Inside,
    cluster: Lab,
}

pub async fn lab() -> Option<Lab> {
    Lab::new(env!("CARGO_MANIFEST_DIR"), "etcd_operator", &AGENTS).await.inspect(|lab| lab.load("etcd-3.6"))
}

impl Deref for Rig {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.cluster
    }
}

impl Rig {
    pub async fn new() -> Option<Self> {
        let (cluster, clock) = (lab().await?, Clock::default());
        let operator =
            cluster.run(etcd_operator::operator).flags(["--agent-image", AGENTS[0]]).clock(&clock).await;
        Some(Self { operator, clock, inside: Inside::new(&cluster), cluster })
    }

    pub fn parts(&mut self) -> (&Lab, &mut RunningOperator, &Inside) {
        (&self.cluster, &mut self.operator, &self.inside)
    }

    /// The real `etcdctl`, in a pod that has only the binding.
    pub async fn etcdctl(&self, cluster: &str, args: &[&str]) -> String {
        let binding = format!("{cluster}-binding");
        let etcdctl = Process::new("etcdctl", ETCD)
            .command(["etcdctl", "--cacert=/b/ca.crt", "--cert=/b/tls.crt", "--key=/b/tls.key"])
            .args(["--dial-timeout=30s", "--command-timeout=30s"])
            .args(args)
            .env_from_secret("ETCDCTL_ENDPOINTS", &binding, "endpoints")
            .mount_secret("/b", &binding);
        self.run_pod(etcdctl, None).await
    }

    /// Keys and values.
    pub async fn contents(&self, cluster: &str) -> BTreeMap<String, String> {
        let log = self.etcdctl(cluster, &["get", "--prefix", ""]).await;
        let lines = Vec::from_iter(log.lines().filter(|line| !line.starts_with('{')));
        assert!(lines.len().is_multiple_of(2), "the output of etcdctl ends with {:?}", lines.last());
        lines.chunks(2).map(|pair| (pair[0].to_owned(), pair[1].to_owned())).collect()
    }

    pub async fn upgrade_operator(&mut self) {
        self.operator.stop().await;
        self.operator = self.cluster.run(etcd_operator::operator).flags(["--agent-image", AGENTS[1]]).await;
    }

    /// Applies an EtcdCluster with 1Gi of storage, and whatever `spec` has.
    pub async fn create(&self, name: &str, mut spec: Value) {
        spec["storage"]["size"] = json!("1Gi");
        self.try_apply::<EtcdCluster>(&json!({"metadata": {"name": name}, "spec": spec})).await.unwrap();
    }

    pub async fn change(&self, spec: Value) {
        self.patch::<EtcdCluster>("store", json!({"spec": spec})).await;
    }

    pub async fn status(&self) -> EtcdClusterStatus {
        self.get::<EtcdCluster>("store").await.unwrap().status.unwrap().fields
    }

    pub async fn gateway(&self, cluster: &str) -> Gateway {
        Gateway::new(self.exists::<Secret>(format!("{cluster}-binding")).await)
    }

    /// Calls etcd's JSON API through the Service, until that succeeds.
    pub async fn call(&self, cluster: &str, path: &'static str, request: Value) -> Value {
        let began = Instant::now();
        loop {
            match self.try_call(cluster, path, request.clone()).await {
                Ok(answer) => return answer,
                Err(error) => assert!(began.elapsed() < DEADLINE / 5, "{error}"),
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    pub async fn try_call(&self, cluster: &str, path: &'static str, request: Value) -> Result<Value> {
        let gateway = self.gateway(cluster).await;
        self.inside.spawn(async move { gateway.call(path, request).await }).await.unwrap()
    }

    /// See [`Gateway::overwrite_large_key`].
    pub async fn overwrite_large_key(&self, count: usize) -> usize {
        let gateway = self.gateway("store").await;
        let began = Instant::now();
        let written =
            self.inside.spawn(async move { gateway.overwrite_large_key(count).await }).await.unwrap();
        eprintln!("{written} writes of 1 MB took {:.0?}", began.elapsed());
        written
    }

    /// Cuts the power of every node, and restores it once the operator has noticed.
    pub async fn cut_all_power(&self) {
        for node in NODES {
            self.lab().kill(node).unwrap();
        }
        self.shaken().await;
        for node in NODES {
            self.lab().start(node).unwrap();
        }
    }

    /// The messages of the events about EtcdClusters.
    pub async fn event_notes(&self) -> Vec<String> {
        let mut events = self.list::<Event>().await;
        events.retain(|event| event.involved_object.kind.as_deref() == Some("EtcdCluster"));
        events.into_iter().filter_map(|event| event.message).collect()
    }

    pub async fn start_writing(&self) -> Arc<Writer> {
        let writer = Writer::start(&self.inside, self.gateway("store").await);
        self.goes_on(&writer).await;
        writer
    }

    pub async fn goes_on(&self, writer: &Writer) {
        let before = writer.acknowledged().len();
        self.eventually("more writes", async || writer.acknowledged().len() > before + 5).await;
    }

    pub async fn assert_nothing_lost(&self, writer: &Writer) {
        self.goes_on(writer).await;
        writer.stop();
        let (acknowledged, found) = (writer.acknowledged(), self.contents("store").await);
        let lost = Vec::from_iter(acknowledged.iter().filter(|key| found.get(*key) != Some(key)));
        assert!(lost.is_empty(), "of {} writes these are lost: {lost:?}", acknowledged.len());
        eprintln!("all {} acknowledged writes are there", acknowledged.len());
    }

    /// The UIDs of the members' pods or claims, by name.
    pub async fn uids<K: windvane::Object>(&self) -> BTreeMap<String, String> {
        let members = self
            .list::<K>()
            .await
            .into_iter()
            .filter(|object| object.labels().contains_key("etcd.windvane.dev/seat"));
        members.map(|object| (object.name_any(), object.uid().unwrap())).collect()
    }

    /// Empties a member's volume, and makes it notice.
    pub async fn wipe(&self, member: &str) {
        self.on_volume(member, "rm -rf /v/*").await;
        self.delete::<Pod>(member).await;
    }

    /// Waits until the cluster is Ready and `check` holds. Meanwhile the operator is killed each time
    /// that it says something new. Returns how often that was.
    pub async fn weather(&mut self, mut check: impl AsyncFnMut(&Self, &EtcdClusterStatus) -> bool) -> usize {
        let (began, mut said) = (Instant::now(), BTreeSet::new());
        loop {
            let cluster = self.get::<EtcdCluster>("store").await.unwrap();
            let status = cluster.status.clone().unwrap_or_default();
            if cluster.is_ready() && check(self, &status).await {
                return said.len();
            }
            let unready = status.condition("Ready").filter(|ready| ready.status == "False");
            if let Some(message) =
                unready.map(|ready| ready.message.clone()).filter(|it| said.insert(it.clone()))
            {
                eprintln!("{:6.1} s: {message}", began.elapsed().as_secs_f64());
                self.operator.restart();
            }
            if began.elapsed() > DEADLINE {
                self.print_logs().await;
                panic!("the cluster does not become whole");
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// As [`Self::weather`], until this member has another claim.
    pub async fn weather_replacement(&mut self, member: &str, old: &BTreeMap<String, String>) -> usize {
        self.weather(async |rig, _| {
            rig.uids::<PersistentVolumeClaim>().await.get(member).is_some_and(|uid| *uid != old[member])
        })
        .await
    }

    /// Waits until it is no longer Ready.
    pub async fn shaken(&self) {
        self.until::<EtcdCluster>("store", |cluster| !cluster.is_ready()).await;
    }
}
