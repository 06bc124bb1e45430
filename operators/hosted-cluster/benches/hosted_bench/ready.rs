//! From `apply` to the first answered request, beside the same programs as bare pods; and the memory at rest.

use std::time::Instant;

use hosted_cluster_api::HostedCluster;
use stateful_rig::{Figures, Inside, Lab};
use tokio::time::sleep;
use windvane::{
    Credentials, Object,
    kube::{Api, Client, Config, api::DeleteParams, config::Kubeconfig, core::ObjectMeta},
    prelude::*,
    serde_json::Value,
};

const AGENT: &str = "lab.local/etcd-operator:1";
const NAMESPACE: &str = "hosted-team-a";

/// What the operator has made, to be started again without it.
struct Parts {
    secrets: Vec<Secret>,
    service: Service,
    deployments: Vec<Deployment>,
    kubeconfig: String,
}

async fn first_answer(lab: &Lab, kubeconfig: &str) {
    let kubeconfig = Kubeconfig::from_yaml(kubeconfig).unwrap();
    let ask = async move {
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
        config.connect_timeout = Some(Duration::from_millis(100));
        let namespaces = Api::<Namespace>::all(Client::try_from(config).unwrap());
        while namespaces.get("default").await.is_err() {
            sleep(Duration::from_millis(50)).await;
        }
    };
    Inside::new(lab).spawn(ask).await.unwrap();
}

async fn all<K: Object<Scope = windvane::k8s_openapi::NamespaceResourceScope> + Clone + std::fmt::Debug>(
    lab: &Lab,
) -> Vec<K> {
    Api::namespaced(lab.client(), NAMESPACE).list(&Default::default()).await.unwrap().items
}

async fn operated(lab: &Lab, is_weighed: bool) -> (Duration, Parts) {
    let began = Instant::now();
    lab.apply_yaml::<HostedCluster>(include_str!("../../samples/hosted-cluster.yaml")).await;
    let secret = Credentials::from(lab.exists::<Secret>((NAMESPACE, "team-a-kubeconfig")).await);
    let kubeconfig = secret.text("value").unwrap().to_owned();
    first_answer(lab, &kubeconfig).await;
    let took = began.elapsed();
    lab.ready::<HostedCluster>("team-a").await;
    if is_weighed {
        sleep(Duration::from_secs(120)).await;
        weigh(lab).await;
    }
    let service = lab.exists((NAMESPACE, "kube-apiserver")).await;
    let parts = Parts { secrets: all(lab).await, service, deployments: all(lab).await, kubeconfig };
    lab.delete::<HostedCluster>("team-a").await;
    lab.gone::<HostedCluster>("team-a").await;
    (took, parts)
}

/// As the kubelets count it.
async fn weigh(lab: &Lab) {
    let mut total = 0;
    for node in stateful_rig::NODES {
        let request =
            windvane::kube::core::Request::new("/api/v1/nodes").get_subresource("proxy/stats/summary", node);
        let summary: Value = lab.client().request(request.unwrap()).await.unwrap();
        let pods =
            summary["pods"].as_array().unwrap().iter().filter(|pod| pod["podRef"]["namespace"] == NAMESPACE);
        for container in pods.flat_map(|pod| pod["containers"].as_array().unwrap()) {
            let bytes = container["memory"]["workingSetBytes"].as_u64().unwrap();
            println!("working set of {}: {} MiB", container["name"], bytes >> 20);
            total += bytes;
        }
    }
    println!("in all: {} MiB", total >> 20);
}

/// etcd has no TLS and no agent. The keys are there beforehand.
async fn bare(lab: &Lab, parts: Parts, round: usize) -> Duration {
    let namespace = lab.add_namespace(&format!("bare-{round}")).await;
    let place = |name: &str| ObjectMeta { namespace: Some(namespace.clone()), ..build::metadata(name) };
    for secret in parts.secrets {
        lab.apply(Secret { metadata: place(&secret.name_any()), ..secret }).await;
    }
    let etcd = Process::new("etcd", "gcr.io/etcd-development/etcd:v3.6.18")
        .command(["etcd", "--data-dir=/data/etcd", "--listen-client-urls=http://0.0.0.0:2379"])
        .args(["--advertise-client-urls=http://etcd:2379"])
        .port("client", 2379)
        .requests("100m", "256Mi")
        .mount_claim("/data", "etcd");
    let etcd = Workload::new(&build::config_map("etcd", [("", "")]), "").container(etcd).user(65532);
    let mut door = Service { metadata: place("etcd"), ..etcd.service() };
    door.spec.get_or_insert_default().publish_not_ready_addresses = Some(true);

    let began = Instant::now();
    let address = lab.apply(door).await.spec.unwrap().cluster_ip.unwrap();
    lab.apply(Service { metadata: place("kube-apiserver"), status: None, ..parts.service }).await;
    lab.apply(PersistentVolumeClaim { metadata: place("etcd"), ..build::volume_claim("etcd", "8Gi") }).await;
    let templates = parts.deployments.into_iter().map(|deployment| deployment.spec.unwrap().template);
    for mut template in [etcd.template()].into_iter().chain(templates) {
        let main = &mut template.spec.as_mut().unwrap().containers[0];
        main.args.iter_mut().for_each(|args| args.retain(|flag| !flag.starts_with("--etcd-")));
        if main.name == "kube-apiserver" {
            main.args.get_or_insert_default().push(format!("--etcd-servers=http://{address}:2379"));
        }
        let metadata = ObjectMeta { labels: template.metadata.unwrap().labels, ..place(&main.name) };
        lab.apply(Pod { metadata, spec: template.spec, status: None }).await;
    }
    first_answer(lab, &parts.kubeconfig).await;
    let took = began.elapsed();
    // An API server that has lost its etcd would take all its time of grace.
    let (pods, at_once) =
        (Api::<Pod>::namespaced(lab.client(), &namespace), DeleteParams::default().grace_period(1));
    pods.delete_collection(&at_once, &Default::default()).await.unwrap();
    lab.delete::<Namespace>(&namespace).await;
    lab.gone::<Namespace>(&namespace).await;
    took
}

pub async fn run(rounds: usize) {
    let lab = Lab::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../etcd"), "etcd_operator", &[AGENT]).await;
    let lab = &lab.expect("this machine can run nodes");
    lab.load("etcd-3.6");
    for recipe in
        ["konnectivity-server", "kube-apiserver-1.34", "kube-controller-manager-1.34", "kube-scheduler-1.34"]
    {
        lab.load_stand_in(format!("{}/images/{recipe}.toml", env!("CARGO_MANIFEST_DIR")));
    }
    let _etcd =
        lab.run(etcd_operator::operator).all_namespaces().alone().flags(["--agent-image", AGENT]).await;
    let _hosted = lab.run(hosted_cluster_operator::operator).all_namespaces().alone().await;
    let [mut with, mut without] = <[Figures; 2]>::default();
    for round in 0..rounds {
        let (took, parts) = operated(lab, round + 1 == rounds).await;
        let [operated, bare] = [took, bare(lab, parts, round).await].map(|took| took.as_secs_f64());
        println!("round {round}: {operated:.1} s, and bare {bare:.1} s");
        with.add(operated);
        without.add(bare);
    }
    println!(
        "seconds, operated: {with}\nbare pods: {without}\nratio: {:.2}",
        with.median() / without.median()
    );
}
