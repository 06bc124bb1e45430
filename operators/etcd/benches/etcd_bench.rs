//! A benchmark: the time until three members are Ready, beside three bare pods with a fixed member
//! list. `bench/operator etcd` runs it, and `docs/operators/etcd.md` has the method.

use std::time::Instant;

use etcd_api::EtcdCluster;
use stateful_rig::Figures;
use windvane::{futures::future::join_all, prelude::*};
use windvane_test::TestCluster;

const FOLDER: &str = env!("CARGO_MANIFEST_DIR");
const AGENT: &str = "lab.local/etcd-operator:1";

async fn operated(cluster: &TestCluster) -> Duration {
    let _operator = cluster.run(etcd_operator::operator).flags(["--agent-image", AGENT]).await;
    let began = Instant::now();
    cluster.apply_yaml::<EtcdCluster>(include_str!("../samples/etcd.yaml")).await;
    cluster.ready::<EtcdCluster>("store").await;
    began.elapsed()
}

/// The same image, volumes and probe, with no TLS and no agent.
async fn bare(cluster: &TestCluster) -> Duration {
    let names = ["bare-0", "bare-1", "bare-2"];
    let members = names.map(|name| format!("{name}=http://{name}.bare:2380")).join(",");
    let workload = |name: &str| {
        let etcd = Process::new("etcd", "gcr.io/etcd-development/etcd:v3.6.18")
            .command(["etcd", "--data-dir=/data/etcd", "--name", name, "--initial-cluster", &members])
            .args(["--listen-client-urls=http://0.0.0.0:2379", "--listen-peer-urls=http://0.0.0.0:2380"])
            .args([format!("--advertise-client-urls=http://{name}.bare:2379")])
            .args([format!("--initial-advertise-peer-urls=http://{name}.bare:2380")])
            .port("client", 2379)
            .ready_when_http("client", "/readyz")
            .requests("100m", "256Mi")
            .mount_claim("/data", name);
        Workload::new(&build::config_map("bare", [("", "")]), "").container(etcd).user(65532).pod(|pod| {
            (pod.hostname, pod.subdomain) = (Some(name.into()), Some("bare".into()));
            pod.containers[0].readiness_probe.iter_mut().for_each(|probe| probe.period_seconds = Some(1));
        })
    };
    let began = Instant::now();
    let mut service = workload(names[0]).headless_service();
    service.spec.get_or_insert_default().publish_not_ready_addresses = Some(true);
    cluster.apply(service).await;
    for name in names {
        let template = workload(name).template();
        let mut pod =
            Pod { metadata: template.metadata.unwrap_or_default(), spec: template.spec, status: None };
        pod.metadata.name = Some(name.into());
        cluster.apply(build::volume_claim(name, "1Gi")).await;
        cluster.apply(pod).await;
    }
    join_all(names.map(|name| cluster.until::<Pod>(name, Pod::is_ready))).await;
    began.elapsed()
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let rounds: usize =
        stateful_rig::arguments().next().map_or(5, |rounds| rounds.parse().expect("a number of rounds"));
    let mut seconds = <[Figures; 2]>::default();
    for (round, turn) in (0..rounds).flat_map(|round| [(round, 0), (round, 1)]) {
        let cluster = TestCluster::with_nodes().await.expect("this machine can run nodes");
        if (round, turn) == (0, 0) {
            cluster.load_stand_in(format!("{FOLDER}/images/etcd-3.6.toml"));
            cluster.load_program(FOLDER, "etcd_operator", &[AGENT]);
        }
        let which = (round + turn) % 2;
        let took = if which == 0 { operated(&cluster).await } else { bare(&cluster).await };
        seconds[which].add(took.as_secs_f64());
        cluster.delete::<Namespace>(cluster.namespace()).await;
        cluster.eventually("the pods to go", async || cluster.list::<Pod>().await.is_empty()).await;
    }
    let [operated, bare] = seconds;
    println!(
        "seconds, operated: {operated}\nbare pods: {bare}\nratio: {:.2}",
        operated.median() / bare.median()
    );
}
