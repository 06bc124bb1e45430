//! The objects of a control plane, in the management cluster.

use std::net::Ipv4Addr;

use etcd_api::EtcdCluster;
use hosted_cluster_api::{HostedCluster, Network, Version};
use windvane::{
    k8s_openapi::{
        api::{
            apps::v1::{DeploymentStrategy, RollingUpdateDeployment},
            core::v1::{
                Container, Lifecycle, LifecycleHandler, Probe, ServicePort, ServiceSpec, SleepAction,
            },
        },
        apimachinery::pkg::util::intstr::IntOrString,
    },
    kube::core::ObjectMeta,
    prelude::*,
    serde_json::{self, json},
};
use windvane_stateful::pods::{self, Users};

use super::{ETCD, revoke::ISOLATION_FLAGS, secrets::FRONT_PROXY_USER};
use crate::tenant;

/// Each names a Secret, and all but the last a Deployment.
pub const API_SERVER: &str = "kube-apiserver";
pub const CONTROLLER_MANAGER: &str = "kube-controller-manager";
pub const SCHEDULER: &str = "kube-scheduler";
pub const KONNECTIVITY: &str = "konnectivity";

pub const API_PORT: u16 = 6443;
pub const TUNNEL_PORT: u16 = 8132;
pub const SOCKET: &str = "/tunnel/socket";
pub const VERSION: &str = "app.kubernetes.io/version";
pub const KONNECTIVITY_VERSION: &str = "0.34.0";
pub const AGENT_ACCOUNT: &str = "konnectivity-agent";
pub const AUDIENCE: &str = "system:konnectivity-server";
/// Until every node has stopped sending new connections to a pod that is leaving.
const FAREWELL_SECONDS: i64 = 5;

pub struct Objects<'a> {
    pub cluster: &'a HostedCluster,
    pub namespace: String,
    users: &'a Users,
}

/// The `n`th address of the range of Services.
pub fn service_address(network: &Network, n: u32) -> Result<Ipv4Addr> {
    let first: Ipv4Addr =
        network.services.split('/').next().unwrap_or_default().parse().map_err(Error::invalid)?;
    Ok(Ipv4Addr::from_bits(first.to_bits() + n))
}

impl<'a> Objects<'a> {
    pub fn new(cluster: &'a HostedCluster, users: &'a Users) -> Self {
        Self { cluster, namespace: tenant::namespace(&cluster.name_any()), users }
    }

    pub fn metadata(&self, name: &str) -> ObjectMeta {
        ObjectMeta { namespace: Some(self.namespace.clone()), ..build::metadata(name) }
    }

    pub fn kubeconfig(&self) -> String {
        format!("{}-kubeconfig", self.cluster.name_any())
    }

    pub fn service_address(&self, n: u32) -> Result<Ipv4Addr> {
        service_address(&self.cluster.spec.network, n)
    }

    pub fn image(&self, path: &str, version: impl std::fmt::Display) -> String {
        format!(
            "{}/{path}:v{version}",
            self.cluster.spec.image_repository.as_deref().unwrap_or("registry.k8s.io")
        )
    }

    pub fn own_namespace(&self) -> Namespace {
        let mut namespace = Namespace { metadata: build::metadata(&self.namespace), ..Namespace::default() };
        namespace.labels_mut().insert("pod-security.kubernetes.io/enforce".into(), "restricted".into());
        namespace
    }

    pub fn service(&self) -> Service {
        let expose = &self.cluster.spec.expose;
        let port = |(name, port): (&str, u16)| ServicePort {
            name: Some(name.into()),
            port: port.into(),
            ..ServicePort::default()
        };
        let spec = ServiceSpec {
            type_: Some(expose.type_.map_or("ClusterIP".into(), |type_| format!("{type_:?}"))),
            ip_families: Some(vec!["IPv4".into()]),
            selector: Some(self.workload(API_SERVER).labels().clone()),
            ports: Some([("api", API_PORT), ("konnectivity", TUNNEL_PORT)].map(port).into()),
            ..ServiceSpec::default()
        };
        let metadata = ObjectMeta { annotations: expose.annotations.clone(), ..self.metadata(API_SERVER) };
        Service { metadata, spec: Some(spec), status: None }
    }

    /// Its volumes are retained, so that it can be deleted for a hibernation. They go with the namespace.
    pub fn etcd(&self, restore: Option<hosted_cluster_api::Snapshot>) -> Result<EtcdCluster> {
        let (spec, etcd) = (&self.cluster.spec, &self.cluster.spec.etcd);
        let given = etcd.storage.clone().unwrap_or_default();
        let storage = json!({
            "size": given.size.as_deref().unwrap_or("8Gi"), "storageClassName": given.storage_class_name, "whenDeleted": "Retain",
        });
        // By way of JSON, for the defaults of all else.
        let spec = serde_json::from_value(json!({
            "replicas": etcd.replicas.unwrap_or(if spec.replicas == 1 { 1 } else { 3 }),
            "storage": storage, "image": etcd.image, "pods": spec.pods, "restore": restore,
        }))?;
        Ok(EtcdCluster { metadata: self.metadata(ETCD), spec, status: None })
    }

    /// `binding` is etcd's Secret. `is_isolated` is for data that still has another cluster's credentials in it.
    pub fn api_server(
        &self,
        version: Version,
        digest: &str,
        binding: &str,
        endpoints: &str,
        is_isolated: bool,
    ) -> Deployment {
        let server = self
            .program(API_SERVER, version)
            .requests("100m", "256Mi")
            .scratch("/tunnel")
            .mount_secret("/etcd", binding);
        let server = server.args([
            &*format!("--etcd-servers={endpoints}"),
            "--etcd-cafile=/etcd/ca.crt",
            "--etcd-certfile=/etcd/tls.crt",
            "--etcd-keyfile=/etcd/tls.key",
            "--encryption-provider-config=/keys/encryption.json",
            "--egress-selector-config-file=/keys/egress.json",
            "--tls-cert-file=/keys/tls.crt",
            "--tls-private-key-file=/keys/tls.key",
            "--client-ca-file=/keys/ca.crt",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
        ]);
        let server = server.args(
            if is_isolated { &ISOLATION_FLAGS[..] } else { &["--enable-bootstrap-token-auth"] }
                .iter()
                .copied(),
        );
        let server = server.args([
            "--allow-privileged",
            "--profiling=false",
            &format!("--service-cluster-ip-range={}", self.cluster.spec.network.services),
            // No node can reach a pod's own address. The operator says where the Service `kubernetes` leads.
            "--endpoint-reconciler-type=none",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            "--service-account-key-file=/keys/sa.pub",
            "--service-account-signing-key-file=/keys/sa.key",
            "--kubelet-preferred-address-types=InternalIP",
            "--kubelet-certificate-authority=/keys/ca.crt",
            "--kubelet-client-certificate=/keys/kubelet-tls.crt",
            "--kubelet-client-key=/keys/kubelet-tls.key",
            "--proxy-client-cert-file=/keys/front-proxy-tls.crt",
            "--proxy-client-key-file=/keys/front-proxy-tls.key",
            "--requestheader-client-ca-file=/keys/front-proxy-ca.crt",
            &format!("--requestheader-allowed-names={FRONT_PROXY_USER}"),
            "--requestheader-username-headers=X-Remote-User",
            "--requestheader-group-headers=X-Remote-Group",
            "--requestheader-extra-headers-prefix=X-Remote-Extra-",
            &format!("--shutdown-delay-duration={FAREWELL_SECONDS}s"),
            "--shutdown-send-retry-after",
            "--shutdown-watch-termination-grace-period=1s",
        ]);
        let workload =
            self.workload(API_SERVER).container(server).container(self.konnectivity()).pod(|pod| {
                let server = &mut pod.containers[0];
                server.resources = self.cluster.spec.resources.clone().or(server.resources.take());
                watch_over(server, API_PORT, "/livez?exclude=etcd");
                server.readiness_probe = Some(https(API_PORT, "/readyz", 1, 5));
                allow_low_ports(server);
                let sleep = Some(SleepAction { seconds: FAREWELL_SECONDS + 1 });
                let pre_stop = Some(LifecycleHandler { sleep, ..LifecycleHandler::default() });
                pod.containers[1].lifecycle = Some(Lifecycle { pre_stop, ..Lifecycle::default() });
            });
        self.deployment(API_SERVER, workload, version, digest)
    }

    /// Each server keeps a Lease in the hosted cluster, by which the agents know how many to find.
    fn konnectivity(&self) -> Process {
        Process::new(KONNECTIVITY, &self.image("kas-network-proxy/proxy-server", KONNECTIVITY_VERSION))
            .requests("10m", "32Mi")
            .memory_limit("512Mi")
            .scratch("/tunnel")
            .mount_secret("/keys", KONNECTIVITY)
            .args([
                &*format!("--uds-name={SOCKET}"),
                "--server-port=0",
                &format!("--agent-port={TUNNEL_PORT}"),
                "--cluster-cert=/keys/serving-tls.crt",
                "--cluster-key=/keys/serving-tls.key",
                "--kubeconfig=/keys/value",
                "--agent-namespace=kube-system",
                &format!("--agent-service-account={AGENT_ACCOUNT}"),
                &format!("--authentication-audience={AUDIENCE}"),
                "--enable-lease-controller",
                // Nodes may be behind different NATs.
                "--proxy-strategies=destHost,default",
                "--keepalive-time=30s",
                "--v=0",
            ])
    }

    pub fn controller_manager(&self, version: Version, digest: &str) -> Deployment {
        let process = self.program(CONTROLLER_MANAGER, version).requests("50m", "64Mi").args([
            "--controllers=*,tokencleaner",
            "--use-service-account-credentials",
            "--service-account-private-key-file=/keys/sa.key",
            "--root-ca-file=/keys/ca.crt",
            "--cluster-signing-cert-file=/keys/ca.crt",
            "--cluster-signing-key-file=/keys/ca.key",
            "--allocate-node-cidrs",
            &format!("--cluster-cidr={}", self.cluster.spec.network.pods),
            &format!("--cluster-name={}", self.cluster.name_any()),
            "--flex-volume-plugin-dir=/tmp",
        ]);
        self.follower(CONTROLLER_MANAGER, process.scratch("/tmp"), 10257, version, digest)
    }

    pub fn scheduler(&self, version: Version, digest: &str) -> Deployment {
        self.follower(
            SCHEDULER,
            self.program(SCHEDULER, version).requests("10m", "32Mi"),
            10259,
            version,
            digest,
        )
    }

    /// A lone API server can be drained, since nothing else would ever let its node go.
    pub fn budget(&self) -> PodDisruptionBudget {
        let budget = self.workload(API_SERVER).disruption_budget(i32::from(self.cluster.spec.replicas) - 1);
        PodDisruptionBudget { metadata: self.metadata(API_SERVER), ..budget }
    }

    fn follower(
        &self,
        name: &str,
        process: Process,
        port: u16,
        version: Version,
        digest: &str,
    ) -> Deployment {
        let process = process.args(["--kubeconfig=/keys/value", "--profiling=false"]);
        let workload = self.workload(name).container(process).pod(|pod| {
            pods::set_resources(pod, self.cluster.spec.controller_resources.as_ref());
            watch_over(&mut pod.containers[0], port, "/healthz");
            pod.containers[0].readiness_probe = Some(https(port, "/healthz", 2, 3));
        });
        self.deployment(name, workload, version, digest)
    }

    fn program(&self, name: &str, version: Version) -> Process {
        Process::new(name, &self.image(name, version)).command([name]).mount_secret("/keys", name)
    }

    fn workload(&self, name: &str) -> Workload {
        Workload::new(self.cluster, name).replicas(self.cluster.spec.replicas.into())
    }

    fn deployment(&self, name: &str, workload: Workload, version: Version, digest: &str) -> Deployment {
        let mut deployment = workload.deployment();
        let mut template = self
            .users
            .template(workload.restart_on(digest), &self.cluster.spec.pods.clone().unwrap_or_default());
        let marks = template.metadata.get_or_insert_default();
        marks.labels.get_or_insert_default().insert(VERSION.into(), version.to_string());
        deployment.metadata = ObjectMeta { labels: marks.labels.clone(), ..self.metadata(name) };
        let spec = deployment.spec.get_or_insert_default();
        spec.template = template;
        let one_by_one = RollingUpdateDeployment {
            max_surge: Some(IntOrString::Int(1)),
            max_unavailable: Some(IntOrString::Int(0)),
        };
        spec.strategy = Some(DeploymentStrategy {
            type_: Some("RollingUpdate".into()),
            rolling_update: Some(one_by_one),
        });
        spec.revision_history_limit = Some(0);
        deployment
    }
}

/// The official image's program has this capability as a file's, and does not start without it.
pub fn allow_low_ports(container: &mut Container) {
    container.security_context.get_or_insert_default().capabilities.get_or_insert_default().add =
        Some(vec!["NET_BIND_SERVICE".into()]);
}

fn watch_over(container: &mut Container, port: u16, path: &str) {
    container.liveness_probe = Some(Probe { initial_delay_seconds: Some(120), ..https(port, path, 10, 8) });
}

fn https(port: u16, path: &str, period: i32, failures: i32) -> Probe {
    let mut probe = pods::probe(port, path, period, failures);
    probe.http_get.iter_mut().for_each(|get| get.scheme = Some("HTTPS".into()));
    probe
}
