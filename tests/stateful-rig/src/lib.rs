//! What the tests of the stateful operators share.

#![allow(clippy::unwrap_used, reason = "only tests use it")]

pub mod deletion;
mod figures;
pub mod outage;
pub mod released;
pub mod restore;
pub mod stored;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Deref,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

pub use figures::{Figures, arguments};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    runtime::Runtime,
};
use windvane::{
    Kind, Object,
    kube::{
        self, Api,
        api::{AttachParams, DynamicObject, LogParams, Patch},
    },
    prelude::*,
    serde_json::Value,
};
use windvane_stateful::object_store::aws::{AmazonS3, AmazonS3Builder};
use windvane_test::{BUSYBOX_IMAGE, TestCluster, json};

/// Those of the lab.
pub const NODES: [&str; 3] = ["node-1", "node-2", "node-3"];

/// The UIDs of an operator's children of one kind, by name, without those that are being deleted.
pub async fn uids<K: Object>(cluster: &TestCluster) -> BTreeMap<String, String> {
    let mut children = cluster.list::<K>().await;
    children.retain(|object| object.labels().contains_key("windvane.dev/operator") && !object.is_deleted());
    children.iter().map(|child| (child.name_any(), child.uid().unwrap())).collect()
}

/// A `restricted` namespace whose pods are gone before the next test begins.
pub struct Lab {
    cluster: TestCluster,
    folder: &'static str,
}

impl Lab {
    /// With the operator of the crate in `folder` loaded under each of `names`.
    pub async fn new(folder: &'static str, library: &str, names: &[&str]) -> Option<Self> {
        Self::keeping(folder, library, names, "").await
    }

    /// The same, but the pods of one namespace stay from test to test.
    pub async fn keeping(folder: &'static str, library: &str, names: &[&str], kept: &str) -> Option<Self> {
        let lab = Self { cluster: TestCluster::with_nodes().await?, folder };
        lab.once("agent", || lab.load_program(folder, library, names));
        let pods = Api::<Pod>::all(lab.client());
        let others = kube::api::ListParams::default().fields(&format!("metadata.namespace!={kept}"));
        for pod in pods.list(&others).await.unwrap() {
            let _ = Api::<Namespace>::all(lab.client())
                .delete(&pod.namespace().unwrap(), &Default::default())
                .await;
        }
        let restricted =
            json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
        lab.patch::<Namespace>(lab.namespace(), restricted).await;
        Some(lab)
    }

    /// Deletes all objects of a kind that an earlier test has left, with no cleanup.
    pub async fn forget<K: Object>(&self) {
        let kind = Kind::of::<K>();
        let all = Api::<DynamicObject>::all_with(self.client(), kind.resource());
        for object in all.list(&Default::default()).await.into_iter().flatten() {
            let within = |namespace: String| Api::namespaced_with(self.client(), &namespace, kind.resource());
            let (api, name) = (object.namespace().map_or(all.clone(), within), object.name_any());
            let _ = api.delete(&name, &Default::default()).await;
            let _ = api
                .patch(&name, &Default::default(), &Patch::Merge(json!({"metadata": {"finalizers": []}})))
                .await;
        }
    }

    /// The URL of [`s3`](Self::s3) from anywhere in the lab, and a client for use [`Inside`] it.
    pub async fn bucket(&self) -> (String, AmazonS3) {
        let address = self.exists::<Service>("minio").await.spec.unwrap().cluster_ip.unwrap();
        self.connect(&format!("{address}:9000")).await;
        let url = format!("http://{address}:9000");
        let bucket =
            AmazonS3Builder::new().with_endpoint(&url).with_allow_http(true).with_bucket_name("vault");
        (url, bucket.with_access_key_id("tester").with_secret_access_key("not-a-secret").build().unwrap())
    }

    /// Loads a stand-in from the operator's `images`.
    pub fn load(&self, recipe: &str) {
        self.once(recipe, || self.load_stand_in(format!("{}/images/{recipe}.toml", self.folder)));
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
        self.end_of_pod(&self.start_pod(process, node).await).await
    }

    /// The first half of that. Returns its name.
    pub async fn start_pod(&self, process: Process, node: Option<String>) -> String {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("once-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let workload =
            Workload::new(&build::config_map(&name, [("", "")]), "").container(process).user(65532);
        let workload = workload.pod(|pod| (pod.restart_policy, pod.node_name) = (Some("Never".into()), node));
        self.apply(Pod { metadata: build::metadata(&name), spec: workload.template().spec, status: None })
            .await;
        name
    }

    /// The second.
    pub async fn end_of_pod(&self, name: &str) -> String {
        let phase = |pod: &Pod| pod.status.clone().unwrap_or_default().phase.unwrap_or_default();
        let pod = self.until::<Pod>(name, |pod| ["Succeeded", "Failed"].contains(&&*phase(pod))).await;
        // After a power cut, the API server's first request to a kubelet can fail.
        let pods = Api::<Pod>::namespaced(self.client(), self.namespace());
        let mut log = None;
        self.eventually("the pod's log", async || {
            log = pods.logs(name, &LogParams::default()).await.inspect_err(|error| eprintln!("{error}")).ok();
            log.is_some()
        })
        .await;
        let log = log.unwrap();
        assert_eq!(phase(&pod), "Succeeded", "{log}");
        self.delete::<Pod>(name).await;
        log
    }

    /// Prints the end of each pod's log.
    pub async fn print_logs(&self) {
        for pod in self.list::<Pod>().await {
            eprintln!("---- {} ----\n{}", pod.name_any(), self.log_of(&pod.name_any(), Some(40)).await);
        }
    }

    /// The node that a pod is on.
    pub async fn node_of(&self, pod: &str) -> String {
        let node = |pod: &Pod| pod.spec.as_ref()?.node_name.clone();
        node(&self.until::<Pod>(pod, |pod| node(pod).is_some()).await).unwrap()
    }

    /// MinIO in a pod, with the bucket `vault`. Returns its location.
    pub async fn s3(&self) -> Value {
        self.load_stand_in(concat!(env!("CARGO_MANIFEST_DIR"), "/minio.toml"));
        // As `echo … | base64` makes them.
        self.apply(build::secret(
            "s3",
            [("AWS_ACCESS_KEY_ID", "tester\n"), ("AWS_SECRET_ACCESS_KEY", "not-a-secret\n")],
        ))
        .await;
        let variables = [
            ("ROOT_USER", "tester"),
            ("ROOT_PASSWORD", "not-a-secret"),
            ("UPDATE", "off"),
            ("BROWSER", "off"),
        ];
        let minio = Process::new("minio", "lab.local/minio:2025")
            .args(["server", "--quiet", "/data"])
            .env("HOME", "/tmp");
        let minio =
            variables.iter().fold(minio, |minio, (name, value)| minio.env(&format!("MINIO_{name}"), value));
        let bucket =
            Process::new("bucket", BUSYBOX_IMAGE).command(["mkdir", "-p", "/data/vault"]).scratch("/data");
        let workload =
            Workload::new(&build::config_map("minio", [("", "")]), "").user(1000).init_container(bucket);
        let workload = workload.container(minio.scratch("/data").scratch("/tmp").port("s3", 9000));
        self.apply(workload.service()).await;
        self.apply(workload.deployment()).await;
        json!({"s3": {"bucket": "vault", "endpoint": "http://minio:9000/", "credentialsSecret": "s3"}, "prefix": "/files/"})
    }

    /// Or why it cannot be had.
    pub async fn log_of(&self, pod: &str, tail_lines: Option<i64>) -> String {
        let pods = Api::<Pod>::namespaced(self.client(), self.namespace());
        pods.logs(pod, &LogParams { tail_lines, ..LogParams::default() })
            .await
            .unwrap_or_else(|error| error.to_string())
    }

    /// Runs a program in a pod. Returns what it has printed, and if it fails, its complaints too.
    pub async fn exec(&self, namespace: &str, pod: &str, command: &[&str]) -> Result<String, String> {
        Ok(String::from_utf8(self.pipe(namespace, pod, command, &[]).await?).unwrap())
    }

    /// The same with bytes, in and out. The program must know how many to read: its input is never closed, since
    /// containerd may then drop what it has not yet passed on.
    pub async fn pipe(
        &self,
        namespace: &str,
        pod: &str,
        command: &[&str],
        input: &[u8],
    ) -> Result<Vec<u8>, String> {
        let (pods, params) = (
            Api::<Pod>::namespaced(self.client(), namespace),
            AttachParams::default().stdin(!input.is_empty()),
        );
        let started = pods.exec(pod, command.iter().copied(), &params).await;
        let mut process = started.map_err(|error| error.to_string())?;
        let (stdin, mut stdout, mut stderr) =
            (process.stdin(), process.stdout().unwrap(), process.stderr().unwrap());
        let (mut printed, mut complaints) = (Vec::new(), String::new());
        let (.., status) = tokio::join!(
            async move { stdin?.write_all(input).await.ok() },
            stdout.read_to_end(&mut printed),
            stderr.read_to_string(&mut complaints),
            process.take_status().unwrap()
        );
        match status.unwrap_or_default() {
            status if status.status.as_deref() == Some("Success") => Ok(printed),
            status => Err(format!(
                "{}{complaints}{}",
                String::from_utf8_lossy(&printed),
                status.message.unwrap_or_default()
            )),
        }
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
        &self.cluster
    }
}

/// A runtime whose threads are in the lab's network.
pub struct Inside(Option<Runtime>);

impl Inside {
    /// It ends with the value.
    pub fn new(cluster: &TestCluster) -> Self {
        let lab = cluster.lab().clone();
        Self::entering(move || lab.enter().unwrap())
    }

    /// The same in one node's network. A thread that starts while the node is off has only the lab's.
    pub fn on_node(cluster: &TestCluster, node: &'static str) -> Self {
        let lab = cluster.lab().clone();
        Self::entering(move || lab.enter_node(node).or_else(|_| lab.enter()).unwrap())
    }

    fn entering(enter: impl Fn() + Send + Sync + 'static) -> Self {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        Self(Some(builder.worker_threads(1).enable_all().on_thread_start(enter).build().unwrap()))
    }

    /// Runs a future there.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.0.as_ref().unwrap().spawn(work)
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        self.0.take().unwrap().shutdown_background();
    }
}
