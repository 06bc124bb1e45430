//! Machines and hosts through a restore and each way of deleting, on real hosts.

use hosted_cluster_api::{HostedCluster, Machine, MachineDeployment, SshHost};
use windvane::prelude::*;
use windvane_lab::{SpareHost, Toolset};
use windvane_test::{BUSYBOX_IMAGE, PropagationPolicy, json};

use crate::{
    hosts::REMOVE_MARKER,
    recreate::{from_manifest, lose, reported, restore},
    rig::{Kubectl, Rig},
};

/// The tenant's pod creates this file on its host when it is stopped gracefully.
const DRAINED: &str = "/var/lib/tenant/drained";

/// The cluster `team`, whose Machine `workers-1` runs one pod on `host`. `spare` is fresh.
struct Tenant<'a> {
    rig: &'a Rig,
    host: &'a SpareHost,
    spare: &'a SpareHost,
    kubectl: Kubectl,
}

#[tokio::test]
async fn a_node_survives_restores_and_orphaning_and_its_host_remembers_the_tenant() {
    let Some(rig) = Rig::new().await else { return };
    let hosts = rig.spare_hosts(2).await;
    let (tenant, before_any_tenant) = Tenant::new(&rig, &hosts).await;

    let processes = tenant.processes();
    tenant.restore_objects().await;
    tenant.assert_undisturbed(&processes).await;
    tenant.orphan_and_apply_again().await;
    tenant.assert_undisturbed(&processes).await;
    tenant.recreate_with_no_records().await;
    tenant.assert_undisturbed(&processes).await;

    rig.delete_with::<HostedCluster>("team", PropagationPolicy::Foreground).await;
    rig.watch::<Machine>("workers-1", |machine| machine.is_none()).await;
    rig.ssh(tenant.host, &format!("test -e {DRAINED}")).expect("the node was drained");
    rig.settled::<SshHost>(&tenant.host.name).await;
    rig.ssh(tenant.host, "test ! -e /opt/windvane").expect("the host was cleaned");
    tenant.host_is_never_taken_for_fresh(&before_any_tenant).await;
    rig.watch::<HostedCluster>("team", |cluster| cluster.is_none()).await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_cluster_with_a_node_survives_the_restore_of_everything() {
    let Some(rig) = Rig::new().await else { return };
    let hosts = rig.spare_hosts(2).await;
    let (tenant, _) = Tenant::new(&rig, &hosts).await;
    tenant.kubectl.run("create secret generic hidden --from-literal=word=in-a-secret");
    let data = "get secret hidden -o jsonpath={..uid}{..word}";
    let before = tenant.kubectl.run(data);
    let processes = tenant.processes();

    rig.operator.borrow_mut().kill();
    rig.etcd.borrow_mut().kill();
    let backup = (rig.back_up().without_managed_fields())
        .object::<Namespace>("hosted-team")
        .object::<HostedCluster>("team")
        .object::<MachineDeployment>("workers")
        .object::<Machine>("workers-1")
        .object::<SshHost>(&hosts[0].name)
        .object::<SshHost>(&hosts[1].name)
        .await;
    rig.destroy(&backup).await;
    rig.operator.borrow_mut().restart();
    rig.etcd.borrow_mut().restart();
    rig.recreate(&backup).await;

    rig.settled::<MachineDeployment>("workers").await;
    rig.eventually("the old kubeconfig to work", async || tenant.kubectl.ask(data, "").is_ok()).await;
    tenant.assert_undisturbed(&processes).await;
    assert_eq!(tenant.kubectl.run(data), before);
    // Only the kubelet finishes the deletion of a pod.
    tenant.kubectl.run("delete pod app --timeout=90s");
    rig.remove::<HostedCluster>("team").await;
}

impl<'a> Tenant<'a> {
    /// Also returns the SshHost of `host` as it was before the tenant got that host.
    async fn new(rig: &'a Rig, hosts: &'a [SpareHost]) -> (Self, SshHost) {
        let (host, spare) = (&hosts[0], &hosts[1]);
        rig.publish(Toolset::Kubernetes);
        rig.offer(host, &host.host_key).await;
        rig.settled::<SshHost>(&host.name).await;
        let before_any_tenant = rig.exists::<SshHost>(&host.name).await;
        let expose = json!({"type": "NodePort", "address": "10.240.0.11"});
        rig.make::<HostedCluster>("team", json!({"version": "1.34.3", "expose": expose})).await;
        let template = json!({"spec": {"version": "1.34.3", "infrastructure": {"ssh": {}}}});
        rig.make::<MachineDeployment>("workers", json!({"clusterName": "team", "template": template})).await;
        let tenant = Self { rig, host, spare, kubectl: rig.kubectl("team").await };
        tenant.start_pod().await;
        rig.settled::<MachineDeployment>("workers").await;
        rig.offer(spare, &spare.host_key).await;
        rig.settled::<SshHost>(&spare.name).await;
        (tenant, before_any_tenant)
    }

    async fn start_pod(&self) {
        self.rig.ssh(self.host, "rm -rf /var/lib/tenant").unwrap();
        let script =
            format!("trap 'touch {DRAINED}; exit' TERM; touch /var/lib/tenant/started; sleep 9999 & wait");
        let container = json!({
            "name": "app", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", script], "securityContext": {"runAsUser": 0},
            "volumeMounts": [{"name": "host", "mountPath": "/var/lib/tenant"}],
        });
        let volume =
            json!({"name": "host", "hostPath": {"path": "/var/lib/tenant", "type": "DirectoryOrCreate"}});
        let spec =
            json!({"containers": [container], "volumes": [volume], "automountServiceAccountToken": false});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "app"}, "spec": spec});
        let create = async || self.kubectl.ask("create --validate=false -f -", &pod.to_string()).is_ok();
        self.rig.eventually("the pod to be admitted", create).await;
        self.rig.settled::<Machine>("workers-1").await;
        let has_started = async || self.rig.ssh(self.host, "test -e /var/lib/tenant/started").is_ok();
        self.rig.eventually("the pod to start", has_started).await;
    }

    /// The process IDs of the kubelet and the pod, and the UID of the Node.
    fn processes(&self) -> String {
        let ids = self.rig.ssh(self.host, "pgrep -x kubelet && pgrep -fx 'sleep 9999'").unwrap();
        format!("{ids} {}", self.kubectl.run("get nodes -o jsonpath={.items[*].metadata.uid}"))
    }

    async fn assert_undisturbed(&self, processes: &str) {
        let rig = self.rig;
        rig.settled::<HostedCluster>("team").await;
        rig.settled::<Machine>("workers-1").await;
        rig.settled::<SshHost>(&self.host.name).await;
        rig.settled::<SshHost>(&self.spare.name).await;
        assert_eq!(self.processes(), processes);
        assert_eq!(rig.list::<Machine>().await.len(), 1);
        let machine = reported::<Machine>(rig, "workers-1").await;
        assert_eq!([&machine["host"], &machine["addresses"][0]], [&*self.host.name, &*self.host.address]);
        let host = reported::<SshHost>(rig, &self.host.name).await;
        assert_eq!([&host["machine"]["name"], &host["usedBy"]["name"]], ["workers-1", "team"], "{host}");
        let spare = reported::<SshHost>(rig, &self.spare.name).await;
        assert!(spare["usedBy"].is_null(), "{spare}");
    }

    /// Loses the SshHost of a host, and the copy of its record in the operator's namespace.
    async fn lose_host(&self, host: &SpareHost) -> SshHost {
        let lost = lose::<SshHost>(self.rig, &host.name).await;
        let record = format!("{}-sshhost", host.name);
        if self.rig.get::<ConfigMap>(&record).await.is_some() {
            self.rig.delete::<ConfigMap>(&record).await;
        }
        lost
    }

    async fn restore_objects(&self) {
        let rig = self.rig;
        rig.operator.borrow_mut().kill();
        let cluster = lose::<HostedCluster>(rig, "team").await;
        let deployment = lose::<MachineDeployment>(rig, "workers").await;
        let machine = lose::<Machine>(rig, "workers-1").await;
        let hosts = [self.lose_host(self.host).await, self.lose_host(self.spare).await];
        let mut service = lose::<Service>(rig, ("hosted-team", "kube-apiserver")).await;
        // Velero leaves it to the API server to choose the node ports.
        for port in service.spec.as_mut().unwrap().ports.as_mut().unwrap() {
            port.node_port = None;
        }
        restore(rig, &service).await;

        rig.operator.borrow_mut().restart();
        for host in &hosts {
            restore(rig, host).await;
        }
        let host = reported::<SshHost>(rig, &self.host.name).await;
        assert_eq!(host["usedBy"]["name"], "team", "{host}");
        restore(rig, &cluster).await;
        rig.settled::<HostedCluster>("team").await;
        restore(rig, &deployment).await;
        reported::<MachineDeployment>(rig, "workers").await;
        restore(rig, &machine).await;
        rig.settled::<MachineDeployment>("workers").await;
    }

    async fn orphan<K: Managed>(&self, name: &str) -> K {
        let object = self.rig.exists::<K>(name).await;
        self.rig.delete_with::<K>(name, PropagationPolicy::Orphan).await;
        self.rig.gone::<K>(name).await;
        object
    }

    async fn orphan_and_apply_again(&self) {
        let rig = self.rig;
        let cluster = self.orphan::<HostedCluster>("team").await;
        self.orphan::<MachineDeployment>("workers").await;
        let machine = self.orphan::<Machine>("workers-1").await;
        rig.condition::<SshHost>(&self.host.name, "Reconciling", "MachineMissing").await;
        let host = self.orphan::<SshHost>(&self.host.name).await;
        from_manifest(rig, &machine).await;
        from_manifest(rig, &cluster).await;
        // The spare host is free, and the Machine must not take it.
        rig.condition::<Machine>("workers-1", "Reconciling", "NodeExists").await;
        from_manifest(rig, &host).await;
    }

    /// As after the restore of a backup that was taken under 0.1.0, which kept these facts in the status alone.
    async fn recreate_with_no_records(&self) {
        let rig = self.rig;
        rig.operator.borrow_mut().kill();
        let machine = lose::<Machine>(rig, "workers-1").await;
        let host = self.lose_host(self.host).await;
        from_manifest(rig, &machine).await;
        from_manifest(rig, &host).await;
        rig.operator.borrow_mut().restart();
    }

    async fn host_is_never_taken_for_fresh(&self, before_any_tenant: &SshHost) {
        let rig = self.rig;
        let name = &self.host.name;
        let used_by = async || {
            rig.operator.borrow_mut().restart();
            rig.settled::<SshHost>(name).await;
            rig.operator.borrow_mut().kill();
            reported::<SshHost>(rig, name).await["usedBy"]["name"].take()
        };

        // Only the marker on the host is left.
        rig.operator.borrow_mut().kill();
        let host = self.lose_host(self.host).await;
        from_manifest(rig, &host).await;
        assert_eq!(used_by().await, "(unknown)");

        // The tenant has removed the marker, and only the copy of the record is left.
        rig.ssh(self.host, REMOVE_MARKER).unwrap();
        lose::<SshHost>(rig, name).await;
        from_manifest(rig, &host).await;
        assert_eq!(used_by().await, "(unknown)");

        // The backup is older than the tenant, who has forged the marker of a fresh host.
        rig.ssh(self.host, "mkdir -p /var/lib/windvane && echo fresh 00 >/var/lib/windvane/marker").unwrap();
        self.lose_host(self.host).await;
        restore(rig, before_any_tenant).await;
        assert_eq!(used_by().await, "(unknown)");

        rig.operator.borrow_mut().restart();
        let word = reported::<SshHost>(rig, name).await["lastUse"].take();
        rig.patch::<SshHost>(name, json!({"spec": {"freshAfter": word}})).await;
        rig.until::<SshHost>(name, |host| json!(host.status)["usedBy"].is_null()).await;
        rig.remove::<SshHost>(name).await;
        assert!(rig.get::<ConfigMap>(format!("{name}-sshhost")).await.is_none());
    }
}
