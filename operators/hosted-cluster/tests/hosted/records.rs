//! What survives a restore and each way of deleting, against the API server alone. No pod runs. The Secrets
//! that the objects name do not exist, so the operator connects to no host and no bucket.

use etcd_api::{EtcdBackup, EtcdCluster};
use hosted_cluster_api::{HostedCluster, HostedClusterBackup, Machine, MachineDeployment, SshHost};
use stateful_rig::stored;
use windvane::{
    Kind, Object,
    kube::{
        Api, CustomResourceExt,
        api::{DynamicObject, Patch, PatchParams},
    },
    prelude::*,
    serde_json::Value,
};
use windvane_lab::{Lab, LabOptions, Programs, Toolset};
use windvane_test::{PropagationPolicy, RunningOperator, TestCluster, json};

use crate::recreate::{from_manifest, lose, reported, restore};

/// The name of the HostedCluster that 0.1.0 stored. 0.1.0 had restored it from a backup of `first`.
const NAME: &str = "second";
const NAMESPACE: &str = "hosted-second";

/// The objects that 0.1.0 stored, with references to each other, after this operator has reconciled them.
struct Upgraded {
    operator: RunningOperator,
    cluster: TestCluster,
    keys: Secret,
    _lab: Lab,
}

fn sample(plural: &str) -> Value {
    stored::read(format!("../../tests/promises/tests/stored/0.1.0/{plural}.hosted.windvane.dev.json"))
}

/// Creates a stored object with its status, and returns a reference to it.
async fn load<K: Object>(cluster: &TestCluster, mut sample: Value) -> Value {
    let status = sample["status"].take();
    for field in
        ["uid", "generation", "creationTimestamp", "ownerReferences", "resourceVersion", "managedFields"]
    {
        sample["metadata"].as_object_mut().unwrap().remove(field);
    }
    sample.as_object_mut().unwrap().remove("status");
    let is_child = sample["metadata"]["labels"]["windvane.dev/operator"].is_string();
    let params = PatchParams::apply(if is_child { "hosted-cluster" } else { "kubectl" });
    let api = Api::<DynamicObject>::all_with(cluster.client(), Kind::of::<K>().resource());
    let name = sample["metadata"]["name"].as_str().unwrap();
    let object = api.patch(name, &params, &Patch::Apply(&sample)).await.unwrap();
    cluster.patch_status::<K>(object.name_any(), status).await;
    json!({"name": object.name_any(), "uid": object.uid()})
}

impl Upgraded {
    async fn new() -> Self {
        let mut options = LabOptions::new(Programs::obtain(Toolset::Kubernetes).unwrap());
        options.mark_pods = false;
        let lab = Lab::start(options).unwrap();
        let cluster = TestCluster::on(&lab).await;
        cluster.install_crd(EtcdCluster::crd()).await;
        cluster.install_crd(EtcdBackup::crd()).await;
        let mut operator = cluster.run(hosted_cluster_operator::operator).all_namespaces().alone().await;

        // The samples have no namespace with keys, so the operator creates one, which then loses its record.
        let manifest = json!({"metadata": {"name": NAME}, "spec": {"version": "1.34.3"}});
        cluster.try_apply::<HostedCluster>(&manifest).await.unwrap();
        cluster.exists::<EtcdCluster>((NAMESPACE, "etcd")).await;
        operator.kill();
        lose::<HostedCluster>(&cluster, NAME).await;
        lose::<EtcdCluster>(&cluster, (NAMESPACE, "etcd")).await;
        let no_record = json!({"metadata": {"annotations": {"hosted.windvane.dev/record": null}}});
        cluster.patch::<Namespace>(NAMESPACE, no_record).await;
        let keys = cluster.exists::<Secret>((NAMESPACE, "keys")).await;

        let tenant = load::<HostedCluster>(&cluster, sample("hostedclusters")).await;
        let mut backup = sample("hostedclusterbackups");
        backup["spec"]["clusterName"] = json!(NAME);
        load::<HostedClusterBackup>(&cluster, backup).await;
        let mut deployment = sample("machinedeployments");
        deployment["spec"]["clusterName"] = json!(NAME);
        deployment["spec"]["replicas"] = json!(1);
        load::<MachineDeployment>(&cluster, deployment).await;
        let mut machine = sample("machines");
        machine["spec"]["clusterName"] = json!(NAME);
        machine["status"]["cluster"] = tenant.clone();
        machine["status"]["host"] = json!("host-2");
        machine["status"]["endpoint"] = Value::Null;
        let mut host = sample("sshhosts");
        host["spec"]["address"] = json!("127.0.0.1");
        host["status"]["machine"] = load::<Machine>(&cluster, machine).await;
        host["status"]["usedBy"] = tenant;
        load::<SshHost>(&cluster, host).await;

        operator.restart();
        let mut binding =
            build::secret("bound", [("uri", "https://etcd:2379"), ("endpoints", "https://etcd-0:2379")]);
        binding.metadata.namespace = Some(NAMESPACE.into());
        cluster.apply(binding).await;
        cluster.exists::<EtcdCluster>((NAMESPACE, "etcd")).await;
        cluster.patch_status::<EtcdCluster>((NAMESPACE, "etcd"), json!({"binding": {"name": "bound"}})).await;
        cluster.exists::<PodDisruptionBudget>((NAMESPACE, "kube-apiserver")).await;
        operator.has_passed::<HostedClusterBackup>("nightly", 1).await;
        operator.has_passed::<MachineDeployment>("workers", 1).await;
        operator.has_passed::<Machine>("workers-1", 1).await;
        operator.has_passed::<SshHost>("host-2", 1).await;
        cluster.until::<Machine>("workers-1", |machine| !machine.owner_references().is_empty()).await;
        Self { operator, cluster, keys, _lab: lab }
    }

    async fn assert_keys_and_machine_stay(&self) {
        let keys = self.cluster.get::<Secret>((NAMESPACE, "keys")).await.expect("the keys stay");
        assert!(keys.data == self.keys.data, "the keys have changed");
        assert!(!self.cluster.exists::<Namespace>(NAMESPACE).await.is_deleted());
        let machines = self.cluster.list::<Machine>().await;
        let states =
            Vec::from_iter(machines.iter().map(|machine| (machine.name_any(), machine.is_deleted())));
        assert_eq!(states, [("workers-1".to_owned(), false)]);
    }

    async fn assert_host_is_held(&self) {
        let host = reported::<SshHost>(&self.cluster, "host-2").await;
        assert_eq!([&host["machine"]["name"], &host["usedBy"]["name"]], ["workers-1", NAME], "{host}");
    }

    async fn api_server(&self) -> Deployment {
        self.cluster.exists((NAMESPACE, "kube-apiserver")).await
    }
}

#[tokio::test]
async fn objects_stored_by_0_1_0_open_and_then_survive_a_restore() {
    let mut at = Upgraded::new().await;
    let cluster = &at.cluster;
    at.assert_host_is_held().await;
    let machine_status = reported::<Machine>(cluster, "workers-1").await;
    let template = at.api_server().await.spec.unwrap().template;
    at.operator.kill();
    let hosted = lose::<HostedCluster>(cluster, NAME).await;
    let deployment = lose::<MachineDeployment>(cluster, "workers").await;
    let machine = lose::<Machine>(cluster, "workers-1").await;
    let host = lose::<SshHost>(cluster, "host-2").await;
    let mut service = lose::<Service>(cluster, (NAMESPACE, "kube-apiserver")).await;
    // Velero leaves it to the API server to choose the address.
    let spec = service.spec.as_mut().unwrap();
    spec.cluster_ip = None;
    spec.cluster_ips = None;
    restore(cluster, &service).await;

    // The operator runs, and each object arrives before the one that it depends on.
    at.operator.restart();
    restore(cluster, &host).await;
    at.assert_host_is_held().await;
    restore(cluster, &hosted).await;
    let status = reported::<HostedCluster>(cluster, NAME).await;
    for field in ["apiServerVersion", "version", "keysMade", "restoredFrom", "endpoint"] {
        assert_eq!(status[field], json!(hosted.status)[field], "{field}: {status}");
    }
    assert_eq!(status["restoredFrom"], sample("hostedclusters")["status"]["restoredFrom"]);
    restore(cluster, &deployment).await;
    cluster.condition::<MachineDeployment>("workers", "Reconciling", "MachinesMissing").await;
    restore(cluster, &machine).await;
    let status = reported::<Machine>(cluster, "workers-1").await;
    for field in ["phase", "cluster", "host", "addresses"] {
        assert_eq!(status[field], machine_status[field], "{field}: {status}");
    }
    cluster.until::<MachineDeployment>("workers", |now| json!(now.status)["lastNumber"] == 2).await;
    at.assert_host_is_held().await;
    at.assert_keys_and_machine_stay().await;
    assert_eq!(at.api_server().await.spec.unwrap().template, template);

    // A cluster that arrives without its namespace does not start again with new keys and no data.
    at.operator.kill();
    let hosted = lose::<HostedCluster>(cluster, NAME).await;
    cluster.delete::<Namespace>(NAMESPACE).await;
    cluster.gone::<Namespace>(NAMESPACE).await;
    restore(cluster, &hosted).await;
    at.operator.restart();
    cluster.condition::<HostedCluster>(NAME, "Stalled", "CredentialsLost").await;
}

#[tokio::test]
async fn a_restored_backup_is_not_taken_again() {
    let mut at = Upgraded::new().await;
    let cluster = &at.cluster;
    at.operator.kill();
    let mut backup = lose::<HostedClusterBackup>(cluster, "nightly").await;
    restore(cluster, &backup).await;
    at.operator.restart();
    let status = reported::<HostedClusterBackup>(cluster, "nightly").await;
    assert_eq!(status["file"], sample("hostedclusterbackups")["status"]["file"], "{status}");
    assert_eq!(status["phase"], "Succeeded");
    assert!(
        Api::<EtcdBackup>::all(cluster.client()).list(&Default::default()).await.unwrap().items.is_empty()
    );

    // A copy under another name is another backup, whatever annotations were copied with it.
    backup.metadata.name = Some("copy".into());
    restore(cluster, &backup).await;
    let status = reported::<HostedClusterBackup>(cluster, "copy").await;
    assert!(status["phase"] == "Running" && status["file"].is_null(), "{status}");
}

#[tokio::test]
async fn orphaning_deletes_nothing_and_the_manifests_take_everything_back() {
    let mut at = Upgraded::new().await;
    let cluster = &at.cluster;
    let id = reported::<Machine>(cluster, "workers-1").await["cluster"].take();
    let mut hosted = cluster.exists::<HostedCluster>(NAME).await;
    at.operator.kill();
    cluster.delete_with::<HostedCluster>(NAME, PropagationPolicy::Orphan).await;
    cluster.until::<HostedCluster>(NAME, |now| now.finalizers().len() == 1).await;
    at.operator.restart();
    at.operator.has_passed::<HostedCluster>(NAME, 1).await;
    at.assert_keys_and_machine_stay().await;
    cluster.gone::<HostedCluster>(NAME).await;
    assert!(!cluster.exists::<MachineDeployment>("workers").await.is_deleted());

    // The API server has no earlier object to compare these manifests with, so the operator must refuse them.
    let network = hosted.spec.network.clone();
    hosted.spec.network.services = "10.97.0.0/16".into();
    from_manifest(cluster, &hosted).await;
    cluster.condition::<HostedCluster>(NAME, "Stalled", "NetworkRefused").await;
    cluster.delete_with::<HostedCluster>(NAME, PropagationPolicy::Orphan).await;
    cluster.gone::<HostedCluster>(NAME).await;
    hosted.spec.network = network;
    hosted.spec.version = "1.33.4".parse().unwrap();
    hosted.spec.restore.as_mut().unwrap().file = "another.json".into();
    from_manifest(cluster, &hosted).await;
    cluster.condition::<HostedCluster>(NAME, "Stalled", "RestoreRefused").await;
    let api_server = at.api_server().await;
    assert_eq!(api_server.labels()["app.kubernetes.io/version"], "1.34.3");
    let uid = cluster.exists::<HostedCluster>(NAME).await.uid().unwrap();
    assert!(api_server.owner_references().iter().any(|owner| owner.uid == uid));

    let deployment = cluster.exists::<MachineDeployment>("workers").await;
    let machine = cluster.exists::<Machine>("workers-1").await;
    let host = cluster.exists::<SshHost>("host-2").await;
    cluster.delete_with::<MachineDeployment>("workers", PropagationPolicy::Orphan).await;
    cluster.gone::<MachineDeployment>("workers").await;
    from_manifest(cluster, &deployment).await;
    cluster.until::<Machine>("workers-1", |now| !now.owner_references().is_empty()).await;
    at.assert_keys_and_machine_stay().await;
    cluster.delete_with::<MachineDeployment>("workers", PropagationPolicy::Orphan).await;
    cluster.gone::<MachineDeployment>("workers").await;
    cluster.delete_with::<Machine>("workers-1", PropagationPolicy::Orphan).await;
    cluster.gone::<Machine>("workers-1").await;
    cluster.delete_with::<SshHost>("host-2", PropagationPolicy::Orphan).await;
    cluster.gone::<SshHost>("host-2").await;

    from_manifest(cluster, &host).await;
    at.assert_host_is_held().await;
    from_manifest(cluster, &machine).await;
    let status = reported::<Machine>(cluster, "workers-1").await;
    assert_eq!([&status["host"], &status["cluster"]], [&json!("host-2"), &id], "{status}");
    at.assert_host_is_held().await;
    at.assert_keys_and_machine_stay().await;
}

#[tokio::test]
async fn the_control_plane_outlasts_the_machines_under_foreground_deletion() {
    let mut at = Upgraded::new().await;
    let cluster = &at.cluster;
    let paused = |value: Value| json!({"metadata": {"annotations": {"windvane.dev/paused": value}}});
    cluster.patch::<Machine>("workers-1", paused(json!("true"))).await;
    at.operator.kill();
    cluster.delete_with::<HostedCluster>(NAME, PropagationPolicy::Foreground).await;
    // This finalizer is removed when the garbage collector has deleted all that it is going to.
    cluster.until::<HostedCluster>(NAME, |now| now.finalizers().len() == 1).await;
    at.operator.restart();
    cluster.until::<Machine>("workers-1", Object::is_deleted).await;
    assert!(!cluster.get::<Namespace>(NAMESPACE).await.expect("the namespace stays").is_deleted());
    assert!(!at.api_server().await.is_deleted());

    cluster.patch::<Machine>("workers-1", paused(Value::Null)).await;
    cluster.gone::<HostedCluster>(NAME).await;
    assert!(cluster.get::<Namespace>(NAMESPACE).await.is_none());
    assert!(cluster.list::<Machine>().await.is_empty());
    let host = reported::<SshHost>(cluster, "host-2").await;
    assert!(host["machine"].is_null() && host["usedBy"]["name"] == NAME, "{host}");
}
