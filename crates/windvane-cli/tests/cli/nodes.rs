//! Labs with real nodes: faults, volumes, reach, and what they leave behind.

use std::{fs, process::Command, sync::LazyLock};

use rustix::process::{Pid, Signal, kill_process};
use windvane::{
    k8s_openapi::api::core::v1::{PersistentVolume, ServiceAccount},
    prelude::*,
    serde_json::{self, Value},
};
use windvane_lab::{Programs, Toolset};
use windvane_test::{BUSYBOX_IMAGE, Cut, TestCluster, json, nodes_can_run};

use crate::user::{User, eventually};

/// The host as it was before any lab with nodes had started.
pub static UNTOUCHED: LazyLock<String> = LazyLock::new(host_settings);

pub async fn with_nodes() -> Option<TestCluster> {
    LazyLock::force(&UNTOUCHED);
    TestCluster::with_nodes().await
}

/// Starts a pod on a node that serves its claim over HTTP, and returns its address.
async fn server(cluster: &TestCluster, name: &str, node: &str) -> String {
    cluster.exists::<ServiceAccount>("default").await;
    cluster.apply(build::volume_claim(name, "300Mi")).await;
    let httpd = Process::new("httpd", BUSYBOX_IMAGE)
        .command(["httpd", "-f", "-p", "8080", "-h", "/data"])
        .mount_claim("/data", name);
    let workload = Workload::new(&build::config_map(name, [("", "")]), "")
        .container(httpd.port("http", 8080))
        .user(1000);
    let workload =
        workload.pod(|pod| pod.node_selector = Some([("kubernetes.io/hostname".into(), node.into())].into()));
    let template = workload.deployment().spec.unwrap().template;
    let metadata = windvane::kube::core::ObjectMeta { name: Some(name.into()), ..template.metadata.unwrap() };
    cluster.apply(Pod { metadata, spec: template.spec, status: None }).await;
    cluster.apply(workload.service()).await;
    format!("{}:8080", cluster.until::<Pod>(name, Readiness::is_ready).await.status.unwrap().pod_ip.unwrap())
}

/// Runs a line of shell in a pod, and returns what it printed, as `Err` if it failed.
fn shell(cluster: &TestCluster, pod: &str, line: &str) -> Result<String, String> {
    let mut kubectl = Programs::obtain(Toolset::Kubernetes).unwrap().command("kubectl");
    kubectl.env("KUBECONFIG", cluster.kubeconfig()).args([
        "exec",
        "-n",
        cluster.namespace(),
        pod,
        "--",
        "sh",
        "-ec",
        line,
    ]);
    let output = kubectl.output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned();
    if output.status.success() { Ok(said) } else { Err(said) }
}

#[tokio::test]
async fn a_power_cut_loses_an_unsynced_file_and_keeps_a_synced_one() {
    let Some(cluster) = with_nodes().await else { return };
    let address = server(&cluster, "disk", "node-2").await;
    shell(&cluster, "disk", "cd /data; echo kept | dd of=synced conv=fsync; echo lost >unsynced").unwrap();
    cluster.lab().kill("node-2").unwrap();
    assert!(cluster.try_connect(&address).is_err());

    cluster.lab().start("node-2").unwrap();
    cluster.eventually("the pod to return", async || shell(&cluster, "disk", "true").is_ok()).await;
    assert_eq!(shell(&cluster, "disk", "cat /data/*").unwrap(), "kept");
}

#[tokio::test]
async fn a_full_volume_refuses_a_write_takes_it_after_growing_and_goes_with_its_claim() {
    let Some(cluster) = with_nodes().await else { return };
    server(&cluster, "full", "node-1").await;
    let write = || shell(&cluster, "full", "dd if=/dev/zero of=/data/big bs=1M count=320");
    assert!(write().unwrap_err().contains("No space left"));

    cluster
        .patch::<PersistentVolumeClaim>(
            "full",
            json!({"spec": {"resources": {"requests": {"storage": "500Mi"}}}}),
        )
        .await;
    let claim = cluster
        .until::<PersistentVolumeClaim>("full", |claim| {
            json!(claim)["status"]["capacity"]["storage"] == "500Mi"
        })
        .await;
    write().unwrap();

    let volume = claim.spec.unwrap().volume_name.unwrap();
    assert!(
        json!(cluster.exists::<PersistentVolume>(&volume).await)["spec"]["nodeAffinity"]
            .to_string()
            .contains("node-1")
    );
    let pods = windvane::kube::Api::<Pod>::namespaced(cluster.client(), cluster.namespace());
    pods.delete("full", &windvane::kube::api::DeleteParams::default().grace_period(1)).await.unwrap();
    cluster.delete::<PersistentVolumeClaim>("full").await;
    cluster.gone::<PersistentVolume>(&volume).await;
    eventually("its loop device to go", || !loop_files().contains(&volume));
}

#[tokio::test]
async fn a_cut_node_is_unreachable_and_comes_back() {
    let Some(cluster) = with_nodes().await else { return };
    let (_, far) = tokio::join!(server(&cluster, "near", "node-1"), server(&cluster, "far", "node-3"));
    let reaches = |pod, address: &str| shell(&cluster, pod, &format!("nc -w 2 {address} -e true")).is_ok();
    cluster
        .eventually("the Services", async || {
            reaches("near", "far 8080") && reaches("far", "kubernetes.default 443")
        })
        .await;
    let zone = &cluster.exists::<Node>("node-3").await.labels()["topology.kubernetes.io/zone"].clone();
    assert_eq!(zone, "zone-3");

    cluster.lab().cut("node-3", Cut::Everything).unwrap();
    assert!(cluster.try_connect(&far).is_err() && !reaches("near", "far 8080"));
    cluster.lab().heal("node-3").unwrap();
    cluster.connect(&far).await;

    // Nobody can run a command there once it is cut, so the pod reports by its web page.
    let probe = "while :; do nc -w 1 kubernetes.default 443 -e true && echo yes >/data/new || echo no >/data/new; mv /data/new /data/api; sleep 1; done";
    shell(&cluster, "far", &format!("setsid sh -c '{probe}' >/dev/null 2>&1 </dev/null &")).unwrap();
    let sees_api = async |answer: &str| {
        cluster
            .eventually(answer, async || {
                shell(&cluster, "near", "wget -qO- far:8080/api").as_deref() == Ok(answer)
            })
            .await;
    };
    sees_api("yes").await;
    cluster.lab().cut("node-3", Cut::ApiServer).unwrap();
    sees_api("no").await;
    assert!(reaches("near", "kubernetes.default 443"));
    cluster.lab().heal("node-3").unwrap();
    sees_api("yes").await;
    assert!(cluster.lab().kill("node-4").unwrap_err().to_string().contains("node-1 to node-3"));
}

struct Caller;

#[windvane::reconciler(foreign)]
impl Reconciler for Caller {
    type Resource = Service;

    async fn reconcile(&self, _: &Service, cx: &Context<Self>) -> Result<Next> {
        let name =
            format!("{}.{}.svc.cluster.local:8080", cx.parent().name(), cx.parent().namespace().unwrap());
        tokio::net::TcpStream::connect(name).await?;
        cx.event("Reached", "by its name");
        Ok(Next::Done)
    }
}

#[tokio::test]
async fn an_operator_under_test_reaches_services_and_outlasts_the_api_server() {
    let Some(cluster) = with_nodes().await else { return };
    let address = server(&cluster, "web", "node-2").await;
    let operator = cluster.run(|| Operator::new("caller").control(Caller)).await;
    cluster.event("Reached").await;

    cluster.lab().kill_api_server().unwrap();
    operator.logged("cannot reach the API server").await;
    assert!(cluster.try_connect(&address).is_ok());
    cluster.lab().start_api_server().unwrap();
    operator.logged("mended: the API server").await;
    cluster.exists::<Pod>("web").await;
}

fn loop_files() -> String {
    let devices =
        fs::read_dir("/sys/block").unwrap().map(|device| device.unwrap().path().join("loop/backing_file"));
    devices.filter_map(|file| fs::read_to_string(file).ok()).collect()
}

/// What a kubelet or a proxy would change on the host if it were let.
fn host_settings() -> String {
    let line = "cd /proc/sys; cat vm/overcommit_memory vm/panic_on_oom kernel/keys/root_max* kernel/panic kernel/panic_on_oops kernel/hostname net/ipv4/ip_forward \
                net/netfilter/nf_conntrack_max /etc/resolv.conf /proc/net/route /proc/mounts; \
                ls -d /var/lib/kubelet /var/lib/cni /opt/containerd /usr/libexec/kubernetes /var/log/pods /run/containerd";
    String::from_utf8(Command::new("sh").args(["-c", line]).output().unwrap().stdout).unwrap()
}

/// The processes in any of these network namespaces.
fn members(namespaces: &[std::path::PathBuf]) -> usize {
    let all = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|process| fs::read_link(process.unwrap().path().join("ns/net")).ok());
    all.filter(|namespace| namespaces.contains(namespace)).count()
}

#[test]
fn a_lab_has_no_way_out_changes_nothing_and_leaves_nothing_even_after_a_crash() {
    if !nodes_can_run() {
        return;
    }
    for (version, crash) in [("1.33", false), ("1.34", true)] {
        let (user, before) = (User::new(), UNTOUCHED.clone());
        user.ok(&format!("windvane lab up --nodes 2 --kubernetes {version}"));
        let inside = |line: &str| user.ok(&format!("windvane lab exec -- {line}"));
        assert_eq!(inside("kubectl get nodes --no-headers").matches(&format!("v{version}.")).count(), 2);
        let claim = json!(build::volume_claim("data", "1Gi"));
        let container = json!({"name": "web", "image": BUSYBOX_IMAGE, "command": ["httpd", "-f", "-h", "/data"], "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
        let spec = json!({"nodeSelector": {"kubernetes.io/hostname": "node-2"}, "containers": [container], "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web", "labels": {"a": "b"}}, "spec": spec});
        fs::write(user.path("web.json"), format!("{claim}{pod}")).unwrap();
        inside(
            "sh -ec 'kubectl apply -f web.json; kubectl expose pod web --port=80; kubectl wait --for=condition=Ready pod/web --timeout=90s'",
        );
        let answers = || {
            user.shell("windvane lab exec -- busybox nc -w 1 web.default.svc.cluster.local 80 -e true")
                .status()
                .unwrap()
                .success()
        };
        eventually("the Service", answers);
        // Asking for a route sends nothing.
        assert!(user.refused("windvane lab exec -- ip route get 192.0.2.1").contains("unreachable"));
        user.ok("windvane lab cut node-2");
        assert!(!answers());
        user.ok("windvane lab heal node-2; windvane lab kill node-1; windvane lab start node-1");
        eventually("the Service again", answers);
        assert_eq!(host_settings(), before);

        let folder = std::path::PathBuf::from(inside("printenv KUBECONFIG").trim()).with_file_name("");
        let name = folder.file_name().unwrap().to_str().unwrap();
        let namespaces = ["readlink /proc/self/ns/net", "kubectl exec web -- readlink /proc/self/ns/net"]
            .map(|line| inside(line).trim().into());
        let cgroups = || user.ok(&format!("find /sys/fs/cgroup/ -maxdepth 2 -name {name}"));
        assert!(members(&namespaces) > 0 && loop_files().contains(name) && !cgroups().is_empty());
        if crash {
            // The lab's record names the process that this test has had started to hold it.
            let record: Value =
                serde_json::from_slice(&fs::read(user.path("home/labs/default.json")).unwrap()).unwrap();
            let holder = record["namespaces"].as_str().unwrap().split('/').nth(2).unwrap().parse().unwrap();
            kill_process(Pid::from_raw(holder).unwrap(), Signal::KILL).unwrap();
        }
        user.ok("windvane lab down");
        assert_eq!((cgroups(), folder.exists()), (String::new(), false));
        // All are killed by now, but the kernel takes a moment to release a namespace and its mounts.
        eventually("the namespaces and loop devices to go", || {
            members(&namespaces) == 0 && !loop_files().contains(name)
        });
        user.wait_for_nothing_left();
        assert_eq!(host_settings(), before);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn what_nodes_lack_is_named_with_its_mend() {
    use std::os::unix::process::CommandExt;

    let user = User::new();
    let mut up = user.shell("PATH=/nowhere ./windvane lab up --nodes 1");
    user.ok("cp \"$(command -v windvane)\" .; chmod 777 home");
    if rustix::process::geteuid().is_root() {
        up.uid(65534);
    }
    let said = String::from_utf8(up.output().unwrap().stderr).unwrap();
    assert!(said.contains("need root") && said.contains("`sudo apt-get install"), "{said}");
    assert!(
        user.refused("windvane lab kill node-1 --lab other")
            .contains("windvane lab up --nodes 1 --lab other")
    );
}
