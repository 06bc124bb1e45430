//! The operator on three nodes, and the ways in which the tests look at a cluster and harm it.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::Instant,
};

use etcd_api::{EtcdCluster, EtcdClusterStatus};
use windvane::{
    kube::{Api, api::LogParams},
    prelude::*,
    serde_json::Value,
};
use windvane_test::{BUSYBOX_IMAGE, Clock, RunningOperator, TestCluster, json};

use crate::client::{Gateway, Inside, Writer};

pub const SAMPLE: &str = include_str!("../../samples/etcd.yaml");
/// One program under two names, as if of two releases.
pub const AGENTS: [&str; 2] = ["lab.local/etcd-operator:1", "lab.local/etcd-operator:2"];
pub const ETCD: &str = "gcr.io/etcd-development/etcd:v3.6.18";
pub const NODES: [&str; 3] = ["node-1", "node-2", "node-3"];
const DEADLINE: Duration = Duration::from_secs(300);

pub struct Rig {
    pub operator: RunningOperator,
    pub clock: Clock,
    pub inside: Inside,
    cluster: Lab,
}

/// A `restricted` namespace whose pods are gone before the next test begins.
pub struct Lab(TestCluster);

impl Lab {
    pub async fn new() -> Option<Self> {
        let lab = Self(TestCluster::with_nodes().await?);
        lab.load("etcd-3.6");
        lab.once("agent", || lab.load_program(env!("CARGO_MANIFEST_DIR"), "etcd_operator", &AGENTS));
        let pods = Api::<Pod>::all(lab.client());
        for pod in pods.list(&Default::default()).await.unwrap() {
            let _ = Api::<Namespace>::all(lab.client())
                .delete(&pod.namespace().unwrap(), &Default::default())
                .await;
        }
        let restricted =
            json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
        lab.patch::<Namespace>(lab.namespace(), restricted).await;
        Some(lab)
    }

    pub fn load(&self, recipe: &str) {
        self.once(recipe, || {
            self.load_stand_in(format!("{}/images/{recipe}.toml", env!("CARGO_MANIFEST_DIR")))
        });
    }

    fn once(&self, name: &str, work: impl FnOnce()) {
        static DONE: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        if !DONE.lock().unwrap().contains(name) {
            work();
            DONE.lock().unwrap().insert(name.to_owned());
        }
    }

    /// Runs a pod to its end, and returns its log.
    pub async fn run_pod(&self, process: Process, node: Option<String>) -> String {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("once-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let workload =
            Workload::new(&build::config_map(&name, [("", "")]), "").container(process).user(65532);
        let workload = workload.pod(|pod| (pod.restart_policy, pod.node_name) = (Some("Never".into()), node));
        self.apply(Pod { metadata: build::metadata(&name), spec: workload.template().spec, status: None })
            .await;
        let phase = |pod: &Pod| pod.status.clone().unwrap_or_default().phase.unwrap_or_default();
        let pod = self.until::<Pod>(&name, |pod| ["Succeeded", "Failed"].contains(&&*phase(pod))).await;
        let log = self.log_of(&name, None).await;
        assert_eq!(phase(&pod), "Succeeded", "{log}");
        self.delete::<Pod>(&name).await;
        log
    }

    async fn log_of(&self, pod: &str, tail_lines: Option<i64>) -> String {
        let pods = Api::<Pod>::namespaced(self.client(), self.namespace());
        pods.logs(pod, &LogParams { tail_lines, ..LogParams::default() })
            .await
            .unwrap_or_else(|error| error.to_string())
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
        lines.chunks(2).map(|pair| (pair[0].to_owned(), pair[1].to_owned())).collect()
    }

    /// Runs a shell's command with a claim at `/v`.
    pub async fn on_volume(&self, claim: &str, script: &str) -> String {
        self.run_pod(
            Process::new("shell", BUSYBOX_IMAGE).command(["sh", "-ec", script]).mount_claim("/v", claim),
            None,
        )
        .await
    }
}

impl Deref for Lab {
    type Target = TestCluster;

    fn deref(&self) -> &TestCluster {
        &self.0
    }
}

impl Deref for Rig {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.cluster
    }
}

impl Rig {
    pub async fn new() -> Option<Self> {
        let (cluster, clock) = (Lab::new().await?, Clock::default());
        let operator =
            cluster.run(etcd_operator::operator).flags(["--agent-image", AGENTS[0]]).clock(&clock).await;
        Some(Self { operator, clock, inside: Inside::new(&cluster), cluster })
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

    pub async fn node_of(&self, pod: &str) -> String {
        self.exists::<Pod>(pod).await.spec.unwrap().node_name.unwrap()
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
                for pod in self.list::<Pod>().await {
                    eprintln!(
                        "---- {} ----\n{}",
                        pod.name_any(),
                        self.log_of(&pod.name_any(), Some(25)).await
                    );
                }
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
