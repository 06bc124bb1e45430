//! Machines on real hosts, through the life of their cluster.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use hosted_cluster_api::{HostedCluster, Machine, MachineDeployment, SshHost};
use windvane::prelude::*;
use windvane_lab::{SpareHost, Toolset};
use windvane_stateful::pods::PodReading;
use windvane_test::{BUSYBOX_IMAGE, json};

use crate::rig::{Kubectl, Rig, load, load_control_plane};

const NODES: &str =
    "get nodes --no-headers -o custom-columns=:.metadata.name,:.status.nodeInfo.kubeletVersion";

struct Scene<'a> {
    rig: &'a Rig,
    hosts: Vec<SpareHost>,
    kubectl: Kubectl,
}

#[tokio::test]
#[ignore = "the long run"]
async fn machines_join_serve_leave_and_are_upgraded_and_replaced() {
    let Some(rig) = Rig::new().await else { return };
    load_control_plane(&rig, "1.33");
    let hosts = rig.spare_hosts(3).await;
    ["konnectivity-agent", "coredns", "kube-proxy-1.33", "kube-proxy-1.34"]
        .into_iter()
        .for_each(|it| load(&rig, it));
    [Toolset::Kubernetes1_33, Toolset::Kubernetes].into_iter().for_each(|toolset| rig.publish(toolset));
    let expose = json!({"type": "NodePort", "address": "10.240.0.11"});
    let spec = json!({"version": "1.33.4", "replicas": 2, "expose": expose, "etcd": {"replicas": 1}});
    rig.make::<HostedCluster>("team", spec).await;
    let scene = Scene { kubectl: rig.kubectl("team").await, rig: &rig, hosts };
    scene.machines_join().await;
    scene.a_deployment_is_served().await;
    scene.the_api_server_dials_only_through_the_nodes().await;
    scene.it_scales_down_within_the_budget().await;
    scene.it_is_upgraded().await;
    scene.a_dead_machine_is_replaced().await;
    scene.its_hosts_go_to_another_cluster_only_when_fresh().await;
}

impl Scene<'_> {
    fn ssh(&self, host: &str, script: &str) -> Result<String, String> {
        self.rig.ssh(self.hosts.iter().find(|spare| spare.name == host).unwrap(), script)
    }

    async fn workers(&self, name: &str, cluster: &str, replicas: u16, version: &str) {
        let worker =
            json!({"version": version, "infrastructure": {"ssh": {}}, "nodeLabels": {"tier": "web"}});
        let spec = json!({"clusterName": cluster, "replicas": replicas, "template": {"spec": worker}});
        self.rig.make::<MachineDeployment>(name, spec).await;
    }

    async fn host_of(&self, machine: &str) -> String {
        self.rig.exists::<Machine>(machine).await.status.unwrap().fields.host.unwrap()
    }

    fn nodes(&self) -> String {
        Vec::from_iter(self.kubectl.run(NODES).split_whitespace()).join(" ")
    }

    fn assert_clean(&self, host: &str) {
        let left = "ls /opt/windvane /etc/systemd/system/kubelet.service 2>/dev/null; ls /var/lib/kubelet; ctr -n k8s.io c ls -q; \
                    pgrep -x 'kubelet|kube-proxy|httpd|proxy-agent'; nft list tables | grep kube; :";
        assert_eq!(self.ssh(host, left).unwrap(), "");
    }

    async fn machines_join(&self) {
        let Self { rig, hosts, .. } = self;
        self.workers("workers", "team", 2, "1.33.4").await;
        rig.says::<MachineDeployment>("workers", "no host is free: of 0 that match").await;
        rig.offer(&hosts[0], &hosts[1].host_key).await;
        rig.says::<MachineDeployment>("workers", "SshHost host-1: it does not have the key").await;
        for host in &hosts[..2] {
            rig.offer(host, &host.host_key).await;
        }
        rig.settled::<MachineDeployment>("workers").await;
        rig.offer(&hosts[2], &hosts[2].host_key).await;
        assert_eq!(self.nodes(), "workers-1 v1.33.4 workers-2 v1.33.4");
        assert_eq!(self.kubectl.run("get nodes -l tier=web -o name").lines().count(), 2);
        assert!(!self.kubectl.run("get secrets -A").contains("bootstrap-token"));
    }

    async fn a_deployment_is_served(&self) {
        let serve =
            "echo started; echo hello >/tmp/index.html; trap exit TERM; httpd -f -p 8080 -h /tmp & wait";
        self.kubectl.run(&format!("create deployment web --replicas=2 --image={BUSYBOX_IMAGE} -- {serve}"));
        self.kubectl.run("expose deployment web --port=80 --target-port=8080");
        self.kubectl.run("create poddisruptionbudget web --selector=app=web --min-available=2");
        self.assert_served().await;
    }

    async fn assert_served(&self) {
        self.kubectl.run("rollout status deployment/web --timeout=120s");
        let fetch = "exec deployment/web -- timeout 3 wget -qO- http://web.default.svc.cluster.local";
        let answers = async || {
            self.kubectl.ask(fetch, "").inspect_err(|why| eprintln!("{why}")).as_deref() == Ok("hello")
        };
        self.rig.eventually("the Service to answer by its name", answers).await;
        assert_eq!(self.kubectl.run("logs deployment/web"), "started");
    }

    async fn the_api_server_dials_only_through_the_nodes(&self) {
        let address = self.kubectl.run("get node workers-1 -o jsonpath={.status.addresses[0].address}");
        let knock = format!("busybox nc -w 2 {address} 10250 </dev/null && echo open || echo shut");
        assert_eq!(self.ssh(&self.host_of("workers-2").await, &knock).unwrap(), "open");
        let outsider =
            Process::new("knock", BUSYBOX_IMAGE).command(["sh", "-c", knock.trim_start_matches("busybox ")]);
        assert!(self.rig.run_pod(outsider, None).await.ends_with("shut\n"));

        // Plain HTTP answers at 8092 beside the API server, at 8093 on each node, and behind the Service.
        let answered = "HTTP response to HTTPS client";
        for (client, words) in [
            (json!({"url": "https://127.0.0.1:8092"}), "connection refused"),
            (json!({"url": "https://127.0.0.1:8093"}), answered),
            (json!({"service": {"namespace": "default", "name": "web", "port": 80}}), answered),
        ] {
            let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["podtemplates"], "operations": ["CREATE"]});
            let hook = json!({
                "name": "a.example.com", "clientConfig": client, "rules": [rule], "sideEffects": "None", "admissionReviewVersions": ["v1"],
            });
            let hooks = json!({
                "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
                "metadata": {"name": "probe"}, "webhooks": [hook],
            });
            self.kubectl.ask("apply -f -", &hooks.to_string()).unwrap();
            let template = json!({"spec": {"containers": [{"name": "a", "image": "a"}]}});
            let object = json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "a"}, "template": template});
            let refusal = || {
                self.kubectl
                    .ask("create --dry-run=server -f -", &object.to_string())
                    .inspect_err(|why| eprintln!("{why}"))
            };
            let is_its = |why: &str| {
                why.contains(words) && why.contains(client["url"].as_str().unwrap_or("web.default"))
            };
            self.rig.eventually(words, async || refusal().is_err_and(|why| is_its(&why))).await;
        }
        self.kubectl.run("delete validatingwebhookconfiguration probe");

        let service = json!({"namespace": "default", "name": "web", "port": 80});
        let spec = json!({
            "group": "example.com", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1,
            "service": service, "insecureSkipTLSVerify": true,
        });
        let api = json!({"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1.example.com"}, "spec": spec});
        self.kubectl.ask("create -f -", &api.to_string()).unwrap();
        let state = "get apiservice v1.example.com -o jsonpath={..message}";
        self.rig
            .eventually("the aggregator to get through", async || self.kubectl.run(state).contains(answered))
            .await;
        self.kubectl.run("delete apiservice v1.example.com");
    }

    async fn it_scales_down_within_the_budget(&self) {
        let host = self.host_of("workers-2").await;
        self.workers("workers", "team", 1, "1.33.4").await;
        self.rig.says::<MachineDeployment>("workers", "disruption budget").await;
        assert_eq!(self.kubectl.run("get deployment web -o jsonpath={.status.readyReplicas}"), "2");
        self.kubectl.run(r#"patch poddisruptionbudget web -p {"spec":{"minAvailable":1}}"#);
        self.rig.settled::<MachineDeployment>("workers").await;
        assert_eq!(self.nodes(), "workers-1 v1.33.4");
        self.assert_clean(&host);
        self.assert_served().await;
    }

    async fn it_is_upgraded(&self) {
        let (rig, kubectl, stop) = (self.rig, self.kubectl.clone(), Arc::new(AtomicBool::new(false)));
        let is_over = stop.clone();
        let writer = thread::spawn(move || {
            let (mut made, mut retried) = (0, 0);
            while !is_over.load(Ordering::Relaxed) {
                let object =
                    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": format!("s{made}")}});
                let apply = || {
                    kubectl.ask(
                        "apply --server-side --validate=false --request-timeout=10s -f -",
                        &object.to_string(),
                    )
                };
                apply().inspect_err(|_| retried += 1).or_else(|_| apply()).unwrap();
                made += 1;
                thread::sleep(Duration::from_millis(200));
            }
            (made, retried)
        });
        self.workers("workers", "team", 1, "1.34.3").await;
        rig.says::<MachineDeployment>("workers", "no kubelet may be newer").await;
        rig.patch::<HostedCluster>("team", json!({"spec": {"version": "1.34.3"}})).await;
        let pods = windvane::kube::Api::<Pod>::namespaced(rig.client(), "hosted-team");
        let watch_skew = async {
            loop {
                let mut all = pods.list(&Default::default()).await.unwrap().items;
                all.retain(|pod| !pod.has_finished());
                let runs = |image: &str| {
                    all.iter()
                        .any(|pod| json!(pod.spec)["containers"][0]["image"].to_string().contains(image))
                };
                assert!(!(runs("apiserver:v1.33") && (runs("manager:v1.34") || runs("scheduler:v1.34"))));
                tokio::time::sleep(Duration::from_millis(300)).await;
            }
        };
        tokio::select! {
            () = watch_skew => {}
            () = rig.settled::<HostedCluster>("team") => {}
        }
        assert!(self.kubectl.run("version").contains("Server Version: v1.34.3"));
        rig.watch::<Machine>("workers-1", |it| it.is_none()).await;
        rig.settled::<MachineDeployment>("workers").await;
        stop.store(true, Ordering::Relaxed);
        let (made, retried) = writer.join().unwrap();
        eprintln!("{made} writes during the upgrade, of which {retried} were sent twice");
        assert!(made > 20 && self.kubectl.run("get secrets -o name").lines().count() == made);
        assert_eq!(self.nodes(), "workers-3 v1.34.3");
        assert!(self.kubectl.run("get daemonset kube-proxy -n kube-system -o wide").contains("v1.34.3"));
        self.assert_served().await;
    }

    async fn a_dead_machine_is_replaced(&self) {
        let (rig, host) = (self.rig, self.host_of("workers-3").await);
        rig.patch::<MachineDeployment>("workers", json!({"spec": {"replaceAfterSeconds": 40}})).await;
        rig.lab().kill(&host).unwrap();
        rig.says::<SshHost>(&host, "unreachable").await;
        rig.watch::<Machine>("workers-3", |it| it.is_none()).await;
        rig.settled::<MachineDeployment>("workers").await;
        assert_eq!(self.nodes(), "workers-4 v1.34.3");
        self.assert_served().await;

        rig.lab().start(&host).unwrap();
        rig.settled::<SshHost>(&host).await;
        self.assert_clean(&host);
        rig.eventually("no node but the new one", async || self.nodes() == "workers-4 v1.34.3").await;
    }

    async fn its_hosts_go_to_another_cluster_only_when_fresh(&self) {
        let rig = self.rig;
        rig.remove::<HostedCluster>("team").await;
        assert!(rig.list::<Machine>().await.is_empty() && rig.list::<MachineDeployment>().await.is_empty());
        assert!(rig.get::<Namespace>("hosted-team").await.is_none());
        self.hosts.iter().for_each(|host| self.assert_clean(&host.name));

        // Each replacement has had a host that the cluster had used before.
        rig.remove::<SshHost>("host-3").await;
        let expose = json!({"type": "NodePort", "address": "10.240.0.12"});
        rig.make::<HostedCluster>("team", json!({"version": "1.34.3", "expose": expose})).await;
        self.workers("next", "team", 1, "1.34.3").await;
        rig.says::<MachineDeployment>("next", "2 must be made fresh").await;
        let word = rig.exists::<SshHost>("host-2").await.status.unwrap().fields.last_use;
        rig.patch::<SshHost>("host-2", json!({"spec": {"freshAfter": word}})).await;
        rig.settled::<MachineDeployment>("next").await;
        assert_eq!(self.host_of("next-1").await, "host-2");
        rig.remove::<HostedCluster>("team").await;
    }
}
