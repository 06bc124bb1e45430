//! What is refused, and what is made. No pod runs here, and none is taken to.

use etcd_api::EtcdCluster;
use hosted_cluster_api::{HostedCluster, HostedClusterBackup, Machine, MachineDeployment};
use windvane::{Clock, Credentials, Object, kube::CustomResourceExt, prelude::*, serde_json::Value};
use windvane_lab::{Lab, LabOptions, Programs, Toolset};
use windvane_test::{RunningOperator, TestCluster, json};

const NAMESPACE: &str = "hosted-team-a";

#[tokio::test]
async fn it_makes_a_control_plane_whose_certificates_follow_and_refuses_mistakes() {
    let mut options = LabOptions::new(Programs::obtain(Toolset::Kubernetes).unwrap());
    options.mark_pods = false;
    let (lab, clock) = (Lab::start(options).unwrap(), Clock::default());
    let cluster = &TestCluster::on(&lab).await;
    let mut operator =
        cluster.run(hosted_cluster_operator::operator).all_namespaces().alone().clock(&clock).await;
    cluster.apply_yaml::<HostedCluster>(include_str!("../../samples/hosted-cluster.yaml")).await;
    cluster.condition::<HostedCluster>("team-a", "Reconciling", "EtcdOperatorMissing").await;
    cluster.install_crd(EtcdCluster::crd()).await;
    says(cluster, "is it running?").await;

    let mut binding =
        build::secret("bound", [("uri", "https://etcd:2379"), ("endpoints", "https://etcd-0:2379")]);
    binding.metadata.namespace = Some(NAMESPACE.into());
    cluster.apply(binding).await;
    cluster.patch_status::<EtcdCluster>((NAMESPACE, "etcd"), json!({"binding": {"name": "bound"}})).await;
    cluster.until::<Deployment>((NAMESPACE, "kube-scheduler"), |it| json!(it.status)["replicas"] == 1).await;
    certificates_follow(cluster, &clock, &mut operator).await;
    mistakes_are_refused(cluster).await;

    cluster.delete::<Secret>((NAMESPACE, "keys")).await;
    cluster.condition::<HostedCluster>("team-a", "Stalled", "CredentialsLost").await;
}

async fn says(cluster: &TestCluster, words: &str) {
    cluster.until::<HostedCluster>("team-a", |it| json!(it.status).to_string().contains(words)).await;
}

async fn certificates_follow(cluster: &TestCluster, clock: &Clock, operator: &mut RunningOperator) {
    let value = async |secret: &str, key: &str| {
        Credentials::from(cluster.exists::<Secret>((NAMESPACE, secret)).await).text(key).unwrap().to_owned()
    };
    let all = async || {
        let pods =
            json!(cluster.exists::<Deployment>((NAMESPACE, "kube-apiserver")).await.spec.unwrap().template);
        [
            value("kube-apiserver", "tls.crt").await,
            value("team-a-kubeconfig", "value").await,
            pods.to_string(),
        ]
    };
    let (authority, first) = (value("keys", "ca.crt").await, all().await);
    let renewed = async |before: &[String; 3]| {
        let differs = async || all().await.iter().zip(before).all(|(now, before)| now != before);
        cluster.eventually("new certificates and new pods", differs).await;
        all().await
    };

    cluster.patch::<HostedCluster>("team-a", json!({"spec": {"expose": {"type": "LoadBalancer"}}})).await;
    cluster.gone::<Secret>((NAMESPACE, "team-a-kubeconfig")).await;
    let ingress = json!({"loadBalancer": {"ingress": [{"hostname": "a.example.com"}]}});
    cluster.patch_status::<Service>((NAMESPACE, "kube-apiserver"), ingress).await;
    let moved = renewed(&first).await;
    assert!(moved[1].contains("https://a.example.com:6443"));
    says(cluster, "https://a.example.com:6443").await;

    // Its status counts the pods, so the rollout must have come as far as it can.
    let has_surged = |it: &Deployment| {
        let status = json!(it.status);
        status["observedGeneration"] == json!(it.metadata.generation)
            && status["updatedReplicas"] == 1
            && status["replicas"] == 2
    };
    cluster.until((NAMESPACE, "kube-apiserver"), has_surged).await;
    says(cluster, r#""replicas":2"#).await;
    operator.restart();
    operator.has_passed::<HostedCluster>("team-a", 1).await;
    assert_eq!(operator.writes(), []);
    clock.advance(Duration::from_secs(200 * 24 * 3600));
    renewed(&moved).await;
    assert_eq!(value("team-a-kubeconfig", "ca.crt").await, authority);
}

async fn refusal<K: Object>(cluster: &TestCluster, name: &str, spec: Value) -> String {
    cluster.try_apply::<K>(&json!({"metadata": {"name": name}, "spec": spec})).await.err().unwrap_or_default()
}

async fn mistakes_are_refused(cluster: &TestCluster) {
    let vault = json!({"s3": {"bucket": "b", "credentialsSecret": "s"}, "passphraseSecret": "p"});
    cluster.patch_status::<HostedCluster>("team-a", json!({"apiServerVersion": "1.34.3"})).await;
    let mut answers =
        vec![(refusal::<HostedCluster>(cluster, "a.b", json!({"version": "1.34.3"})).await, "no dot")];
    for (more, cause) in [
        (json!({"version": "1.34"}), "version"),
        (json!({"version": "1.36.0"}), "cannot skip"),
        (json!({"version": "1.33.9"}), "cannot go back"),
        (json!({"version": "1.34.2"}), "cannot go back"),
        (json!({"version": "v1.35.0"}), ""),
        // No API server of that has run.
        (json!({}), ""),
        (json!({"network": {"pods": "10.0.0.0/8"}}), "overlap"),
        (json!({"network": {"pods": "10.1.2.3/16"}}), "give a range"),
        (json!({"network": {"pods": "10.1.0.0/16"}}), "cannot change"),
        (json!({"expose": {"type": "NodePort"}}), "needs an address"),
        (json!({"restore": {"from": vault, "file": "f"}}), "a restore makes a new cluster"),
    ] {
        let mut spec = json!({"version": "1.34.3"});
        spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        answers.push((refusal::<HostedCluster>(cluster, "team-a", spec).await, cause));
    }
    let on_volume =
        json!({"clusterName": "a", "to": {"volume": {"claimName": "c"}, "passphraseSecret": "p"}});
    answers.push((refusal::<HostedClusterBackup>(cluster, "one", on_volume).await, "give s3"));
    for (infrastructure, surge, cause) in
        [(json!({}), "1%", "give ssh"), (json!({"ssh": {}}), "a", "a percentage")]
    {
        let template = json!({"spec": {"version": "1.34.3", "infrastructure": infrastructure}});
        let spec = json!({"clusterName": "a", "template": template, "strategy": {"rollingUpdate": {"maxSurge": surge}}});
        answers.push((refusal::<MachineDeployment>(cluster, "workers", spec).await, cause));
    }
    for (version, cause) in [("1.33.4", ""), ("1.34.3", "cannot change")] {
        let spec = json!({"clusterName": "a", "version": version, "infrastructure": {"ssh": {}}});
        answers.push((refusal::<Machine>(cluster, "lone", spec).await, cause));
    }
    for (answer, cause) in answers {
        assert!(answer.contains(cause) && answer.is_empty() == cause.is_empty(), "{cause:?}: {answer}");
    }
}
