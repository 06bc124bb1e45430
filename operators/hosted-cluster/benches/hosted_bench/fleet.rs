//! The operator as a process of its own, with ever more clusters. No pod runs, and etcd's readiness is simulated.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    time::Instant,
};

use etcd_api::EtcdCluster;
use hosted_cluster_api::HostedCluster;
use tokio::time::sleep;
use windvane::{
    Install,
    futures::{StreamExt, stream},
    kube::CustomResourceExt,
    prelude::*,
};
use windvane_lab::{Lab, LabOptions, Programs, Toolset};
use windvane_test::{TestCluster, json};

struct Running {
    child: Child,
    metrics: String,
}

impl Running {
    fn start(lab: &Lab) -> Self {
        let metrics = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command = Command::new(env!("CARGO_BIN_EXE_hosted-cluster-operator"));
        command.args([
            "--leader-elect=false",
            "--health-probe-bind-address=0",
            "--metrics-bind-address",
            &metrics,
        ]);
        Self {
            child: command.env("KUBECONFIG", lab.kubeconfig()).stdout(Stdio::null()).spawn().unwrap(),
            metrics,
        }
    }

    /// The sum of the series that have all these words.
    fn metric(&self, words: &[&str]) -> f64 {
        let mut page = String::new();
        if let Ok(mut stream) = TcpStream::connect(&self.metrics) {
            stream
                .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
                .and_then(|()| stream.read_to_string(&mut page))
                .unwrap();
        }
        let series = page.lines().filter(|line| words.iter().all(|word| line.contains(word)));
        series
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .fold(0.0, |sum, value| sum + value)
    }

    /// Since its start: writes, CPU seconds and peak megabytes.
    fn cost(&self) -> String {
        let requests = |method| self.metric(&["rest_client_requests_total", method]);
        let writes: f64 = ["POST", "PUT", "PATCH", "DELETE"].into_iter().map(requests).sum();
        format!("{writes} | {:.1} | {}", self.metric(&["process_cpu_seconds_total"]), self.peak_megabytes())
    }

    fn peak_megabytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let kibibytes = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        kibibytes.parse::<u64>().unwrap() * 1024 / 1_000_000
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

async fn add(cluster: &TestCluster, number: usize) {
    let (name, namespace) = (format!("t{number}"), &*format!("hosted-t{number}"));
    cluster
        .try_apply::<HostedCluster>(&json!({"metadata": {"name": name}, "spec": {"version": "1.34.3"}}))
        .await
        .unwrap();
    cluster.exists::<EtcdCluster>((namespace, "etcd")).await;
    let mut binding = build::secret(
        "etcd-binding",
        ["uri", "endpoints"].map(|key| (key, format!("https://etcd.{namespace}.svc:2379"))),
    );
    binding.metadata.namespace = Some(namespace.into());
    cluster.apply(binding).await;
    let ready = json!({"type": "Ready", "status": "True", "reason": "Simulated", "observedGeneration": 1, "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let status = json!({"binding": {"name": "etcd-binding"}, "observedGeneration": 1, "conditions": [ready]});
    cluster.patch_status::<EtcdCluster>((namespace, "etcd"), status).await;
    cluster.until::<HostedCluster>(name, |it| json!(it.status).to_string().contains("is starting")).await;
}

pub async fn run(sizes: &[usize]) {
    let mut options = LabOptions::new(Programs::obtain(Toolset::Kubernetes).unwrap());
    options.mark_pods = false;
    let lab = &Lab::start(options).unwrap();
    let cluster = &TestCluster::on(lab).await;
    cluster.install_crd(EtcdCluster::crd()).await;
    for crd in hosted_cluster_operator::operator().manifests(&Install::default()).unwrap().crds {
        cluster.install_crd(crd).await;
    }
    println!("clusters | adding: seconds | writes | CPU seconds | peak MB | after a restart: the same");
    let (mut operator, mut made) = (Running::start(lab), 0);
    for &size in sizes {
        let began = Instant::now();
        stream::iter(made..size).for_each_concurrent(4, |number| add(cluster, number)).await;
        let adding = began.elapsed().as_secs();
        // A cluster that waits has a pass each half minute.
        sleep(Duration::from_secs(35)).await;
        let added = operator.cost();

        drop(operator);
        let began = Instant::now();
        (operator, made) = (Running::start(lab), size);
        while operator.metric(&["reconcile_time_seconds_count", "hostedcluster\""]) < size as f64 {
            sleep(Duration::from_millis(200)).await;
        }
        let restarting = began.elapsed().as_secs_f64();
        sleep(Duration::from_secs(35)).await;
        println!("{size} | {adding} | {added} | {restarting:.1} | {}", operator.cost());
    }
}
