//! Both operators on three nodes, and kubectl for a hosted cluster.

use std::{
    cell::RefCell,
    fs,
    io::Write,
    ops::Deref,
    path::PathBuf,
    process::{Command, Stdio},
    time::Instant,
};

use hosted_cluster_api::{HostedCluster, HostedClusterBackup, Machine, MachineDeployment, SshHost};
use stateful_rig::Lab;
use tempfile::TempDir;
use windvane::{Credentials, Object, prelude::*, serde_json::Value};
use windvane_lab::{Programs, Toolset};
use windvane_test::{RunningOperator, json};

const AGENT: &str = "lab.local/etcd-operator:1";
/// Two cores run all of it.
const DEADLINE: Duration = Duration::from_secs(300);

/// With the etcd operator.
pub async fn lab() -> Option<(Lab, RunningOperator)> {
    let lab = Lab::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../etcd"), "etcd_operator", &[AGENT]).await?;
    tokio::join!(
        lab.forget::<HostedCluster>(),
        lab.forget::<HostedClusterBackup>(),
        lab.forget::<MachineDeployment>(),
        lab.forget::<Machine>(),
        lab.forget::<SshHost>()
    );
    lab.load("etcd-3.6");
    load(&lab, "konnectivity-server");
    load_control_plane(&lab, "1.34");
    let etcd =
        lab.run(etcd_operator::operator).all_namespaces().alone().flags(["--agent-image", AGENT]).await;
    Some((lab, etcd))
}

pub fn load(lab: &Lab, recipe: &str) {
    lab.load(&format!("../../hosted-cluster/images/{recipe}"));
}

pub fn load_control_plane(lab: &Lab, minor: &str) {
    for program in ["apiserver", "controller-manager", "scheduler"] {
        load(lab, &format!("kube-{program}-{minor}"));
    }
}

pub struct Rig {
    pub operator: RefCell<RunningOperator>,
    pub etcd: RefCell<RunningOperator>,
    /// Has the kubeconfigs, and the releases that hosts download.
    pub folder: TempDir,
    lab: Lab,
}

impl Deref for Rig {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

impl Rig {
    pub async fn new() -> Option<Self> {
        let ((lab, etcd), folder) = (lab().await?, tempfile::tempdir().unwrap());
        let releases = format!("--kubernetes-releases=file://{}/", folder.path().display());
        let operator =
            lab.run(hosted_cluster_operator::operator).all_namespaces().alone().flags([releases]).await;
        Some(Self { operator: operator.into(), etcd: etcd.into(), folder, lab })
    }

    pub async fn make<K: Object>(&self, name: &str, spec: Value) -> K {
        self.try_apply(&json!({"metadata": {"name": name}, "spec": spec})).await.unwrap()
    }

    /// Waits until an object is such, and shows what it says meanwhile.
    pub async fn watch<K: Managed>(&self, name: &str, check: impl Fn(Option<&K>) -> bool) {
        let (began, mut said) = (Instant::now(), String::new());
        loop {
            let object = self.get::<K>(name).await;
            if check(object.as_ref()) {
                return;
            }
            let says = object.as_ref().map(message).unwrap_or_default();
            if says != said {
                eprintln!("{:4.0?} {name}: {says}", began.elapsed());
                said = says;
            }
            assert!(began.elapsed() < DEADLINE, "gave up waiting for {name}: {said}");
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    pub async fn settled<K: Managed>(&self, name: &str) {
        self.watch::<K>(name, |it| it.is_some_and(Managed::is_ready)).await;
    }

    pub async fn says<K: Managed>(&self, name: &str, words: &str) {
        self.watch::<K>(name, |it| it.is_some_and(|it| message(it).contains(words))).await;
    }

    pub async fn remove<K: Managed>(&self, name: &str) {
        self.delete::<K>(name).await;
        self.watch::<K>(name, |it| it.is_none()).await;
    }

    /// Once the cluster is ready.
    pub async fn kubectl(&self, cluster: &str) -> Kubectl {
        self.settled::<HostedCluster>(cluster).await;
        let secret =
            self.exists::<Secret>((&*format!("hosted-{cluster}"), &*format!("{cluster}-kubeconfig"))).await;
        let (secret, file) = (Credentials::from(secret), self.folder.path().join(cluster));
        fs::write(&file, secret.text("value").unwrap()).unwrap();
        Kubectl { file, lab: self.lab.lab().clone() }
    }
}

fn message(object: &impl Managed) -> String {
    object
        .reported()
        .and_then(|status| status.condition("Ready"))
        .map(|it| it.message.clone())
        .unwrap_or_default()
}

#[derive(Clone)]
pub struct Kubectl {
    pub file: PathBuf,
    lab: windvane_lab::Controls,
}

impl Kubectl {
    /// Its words are split at spaces, but for all that follows ` -- `, which is for a shell.
    pub fn ask(&self, line: &str, input: &str) -> Result<String, String> {
        let mut kubectl = Programs::obtain(Toolset::Kubernetes).unwrap().command("kubectl");
        let (words, script) =
            line.split_once(" -- ").map_or((line, None), |(words, script)| (words, Some(script)));
        kubectl.args(words.split(' ')).args(script.into_iter().flat_map(|script| ["--", "sh", "-c", script]));
        inside(
            &self.lab,
            kubectl.env("KUBECONFIG", &self.file).env("HOME", self.file.with_extension("home")),
            input,
        )
    }

    pub fn run(&self, line: &str) -> String {
        self.ask(line, "").unwrap()
    }
}

/// Runs a program in the lab's network.
pub fn inside(lab: &windvane_lab::Controls, command: &mut Command, input: &str) -> Result<String, String> {
    let run = || {
        lab.enter().unwrap();
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        child.wait_with_output().unwrap()
    };
    let output = std::thread::scope(|scope| scope.spawn(run).join().unwrap());
    let [printed, complaints] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).trim().to_owned());
    if output.status.success() { Ok(printed) } else { Err(complaints) }
}
