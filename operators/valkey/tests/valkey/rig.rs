//! The operator on three nodes, and the ways in which the tests look at a cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
    sync::Arc,
    time::Instant,
};

use stateful_rig::{Inside, Lab};
use valkey_operator::api::{MemberState, ValkeyCluster, ValkeyClusterStatus};
use windvane::{Credentials, prelude::*, serde_json::Value};
use windvane_test::{Clock, RunningOperator, json};

use crate::client::Load;

pub const SAMPLE: &str = include_str!("../../samples/valkey.yaml");
pub const AGENT: &str = "lab.local/valkey-operator:1";
const DEADLINE: Duration = Duration::from_secs(360);

pub struct Rig {
    pub operator: RunningOperator,
    pub clock: Clock,
    pub inside: Inside,
    lab: Lab,
}

pub async fn lab() -> Option<Lab> {
    Lab::new(env!("CARGO_MANIFEST_DIR"), "valkey_operator", &[AGENT])
        .await
        .inspect(|lab| lab.load("valkey-9.1"))
}

impl Deref for Rig {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

impl Rig {
    pub async fn new() -> Option<Self> {
        let (lab, clock) = (lab().await?, Clock::default());
        let operator = lab.run(valkey_operator::operator).flags(["--agent-image", AGENT]).clock(&clock).await;
        Some(Self { operator, clock, inside: Inside::new(&lab), lab })
    }

    pub fn parts(&mut self) -> (&Lab, &mut RunningOperator, &Inside) {
        (&self.lab, &mut self.operator, &self.inside)
    }

    pub async fn create(&self, spec: Value) {
        self.try_apply::<ValkeyCluster>(&json!({"metadata": {"name": "cache"}, "spec": spec})).await.unwrap();
        self.whole().await;
    }

    pub async fn change(&self, spec: Value) {
        self.patch::<ValkeyCluster>("cache", json!({"spec": spec})).await;
    }

    pub async fn pause(&self, paused: bool) {
        let annotations = json!({windvane::PAUSED_ANNOTATION: paused.then_some("true")});
        self.patch::<ValkeyCluster>("cache", json!({"metadata": {"annotations": annotations}})).await;
        let is_paused = |it: &ValkeyCluster| it.status.as_ref().unwrap().condition("Paused").is_some();
        self.until::<ValkeyCluster>("cache", |it| is_paused(it) == paused).await;
    }

    pub async fn fill(&self, keys: usize) -> Arc<Load> {
        Load::fill(&self.inside, self.exists::<Secret>("cache-binding").await, keys).await
    }

    pub async fn status(&self) -> ValkeyClusterStatus {
        self.get::<ValkeyCluster>("cache").await.unwrap().status.unwrap().fields
    }

    pub async fn primary(&self, shard: u8) -> String {
        self.member(shard, MemberState::Primary).await
    }

    pub async fn replica(&self, shard: u8) -> String {
        self.member(shard, MemberState::Replica).await
    }

    /// Waits until the status shows a member of the shard in this state.
    async fn member(&self, shard: u8, state: MemberState) -> String {
        let prefix = format!("cache-{shard}-");
        let find = |cluster: &ValkeyCluster| {
            let mut members = cluster.status.as_ref()?.members.iter();
            let member = members.find(|member| member.state == state && member.name.starts_with(&prefix))?;
            Some(member.name.clone())
        };
        find(&self.until("cache", |cluster| find(cluster).is_some()).await).unwrap()
    }

    pub async fn uids(&self) -> BTreeMap<String, String> {
        self.list::<Pod>().await.iter().map(|pod| (pod.name_any(), pod.uid().unwrap())).collect()
    }

    /// `valkey-cli` in a member's pod, as the operator's user.
    pub async fn cli(&self, pod: &str, args: &[&str]) -> Result<String, String> {
        let credentials = Credentials::from(self.exists::<Secret>("cache-credentials").await);
        let login = ["--user", "operator", "--pass", credentials.text("operator-password").unwrap()];
        let cli = ["valkey-cli", "-e", "--no-auth-warning", "--tls", "--cacert", "/secrets/ca.crt"];
        self.exec(self.namespace(), pod, &[&cli[..], &login, args].concat()).await
    }

    /// What Valkey's own tool, and the scheduler, say of a cluster that is Ready.
    pub async fn assert_clean(&self, shards: usize, replicas: usize) {
        let check = self.cli("cache-0-0", &["--cluster", "check", "localhost:6379"]).await.unwrap();
        assert!(check.contains("All nodes agree") && check.contains("All 16384 slots covered"), "{check}");
        assert!(!["WARNING", "ERR", "Could not"].iter().any(|word| check.contains(word)), "{check}");
        let even = [0, 1].map(|more| format!("| {} slots | {replicas} replicas", 16384 / shards + more));
        assert_eq!(even.iter().map(|line| check.matches(line).count()).sum::<usize>(), shards, "{check}");

        let (pods, mut places) = (self.uids().await, BTreeSet::new());
        assert_eq!(pods.len(), shards * (replicas + 1));
        for pod in pods.keys() {
            let known = self.cli(pod, &["cluster", "nodes"]).await.unwrap();
            assert_eq!(known.lines().count(), pods.len(), "{known}");
            assert!(places.insert((&pod[..pod.len() - 2], self.node_of(pod).await)), "{pod} is not apart");
        }
    }

    pub async fn whole(&self) {
        self.watch(|cluster, _| cluster.is_ready()).await;
    }

    /// Waits for a `Ready` condition with these words in its reason or message, and returns those.
    pub async fn says(&self, words: &str) -> String {
        self.watch(|_, said| said.contains(words)).await
    }

    async fn watch(&self, is_over: impl Fn(&ValkeyCluster, &str) -> bool) -> String {
        let (began, mut last) = (Instant::now(), String::new());
        loop {
            let cluster = self.get::<ValkeyCluster>("cache").await.unwrap();
            let ready = cluster.status.as_ref().and_then(|status| status.condition("Ready"));
            let said = ready.map(|ready| format!("{}: {}", ready.reason, ready.message)).unwrap_or_default();
            if said != last {
                eprintln!("{:6.1} s: {said}", began.elapsed().as_secs_f64());
            }
            if is_over(&cluster, &said) {
                return said;
            }
            if began.elapsed() > DEADLINE {
                self.print_logs().await;
                panic!("it stays at {said}\n{:?}", self.cli("cache-0-0", &["cluster", "nodes"]).await);
            }
            last = said;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Waits until the cluster has noticed some harm, and has got over it.
    pub async fn recovers(&self) {
        self.watch(|cluster, _| !cluster.is_ready()).await;
        self.whole().await;
    }
}
