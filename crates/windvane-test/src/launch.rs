//! Installing an operator's CRDs and roles, and starting it under them.

use std::{collections::BTreeMap, net::TcpListener, path::PathBuf, sync::Arc};

use futures::future::LocalBoxFuture;
use serde_json::json;
use tokio::sync::Mutex;
use windvane::{
    Clock, Install, Manifests, Operator,
    k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};

use crate::{
    RunningOperator, TestCluster,
    backup::RESTORE_USER,
    cluster::{TEST_LABEL, expect},
    running::Recipe,
};

/// A CRD has one conversion webhook, and tests share their CRDs. So for each lab and operator that
/// converts, one copy that does nothing else runs for as long as this process.
static CONVERTERS: Mutex<BTreeMap<(PathBuf, String), RunningOperator>> = Mutex::const_new(BTreeMap::new());

/// An operator about to start, which it does when this is awaited. See [`TestCluster::run`].
#[must_use = "the operator does not start until this is awaited"]
pub struct Launch<'a> {
    cluster: &'a TestCluster,
    operator: Arc<dyn Fn() -> Operator + Send + Sync>,
    flags: Vec<String>,
    namespaces: Vec<String>,
    clock: Clock,
    install: bool,
    is_converter: bool,
    is_alone: bool,
}

impl TestCluster {
    /// Installs an operator's CRDs and roles, and runs it under those roles for this test's
    /// namespace. `operator` is called again at each restart.
    ///
    /// If it reconciles a cluster-scoped kind, or watches all namespaces, it serves only the objects
    /// that this test has applied. Its webhooks are called for the same objects.
    pub fn run(&self, operator: impl Fn() -> Operator + Send + Sync + 'static) -> Launch<'_> {
        let (flags, namespaces) = (Vec::new(), vec![self.namespace.clone()]);
        Launch {
            cluster: self,
            operator: Arc::new(operator),
            flags,
            namespaces,
            clock: Clock::default(),
            install: true,
            is_converter: false,
            is_alone: false,
        }
    }

    /// Installs CRDs and roles, and waits until they are in force.
    pub async fn install(&self, manifests: &Manifests) {
        expect("install the manifests", manifests.install(&self.client).await);
    }

    /// Installs one CRD, such as that of another operator's kind.
    pub async fn install_crd(&self, crd: CustomResourceDefinition) {
        let mut manifests = Manifests::default();
        manifests.crds.push(crd);
        self.install(&manifests).await;
    }
}

impl Launch<'_> {
    /// Adds command-line flags.
    pub fn flags(mut self, flags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.flags.extend(flags.into_iter().map(Into::into));
        self
    }

    /// Watches another namespace too.
    pub fn also_in(mut self, namespace: &str) -> Self {
        self.namespaces.push(namespace.to_owned());
        self
    }

    /// Watches the whole cluster, under a ClusterRole.
    pub fn all_namespaces(self) -> Self {
        Self { namespaces: Vec::new(), ..self }
    }

    /// Serves also the objects that this test has not applied, such as those that the operator makes.
    /// For a test that has the lab to itself, as one [with nodes](TestCluster::with_nodes) has.
    pub fn alone(self) -> Self {
        Self { is_alone: true, ..self }
    }

    /// Gives the operator a clock that the test can set.
    pub fn clock(self, clock: &Clock) -> Self {
        Self { clock: clock.clone(), ..self }
    }

    /// Installs nothing first. [`RunningOperator::manifests`] has what is lacking.
    pub fn uninstalled(self) -> Self {
        Self { install: false, ..self }
    }

    async fn start_converter(&self, name: &str) {
        let mut converters = CONVERTERS.lock().await;
        let key = (self.cluster.kubeconfig().to_owned(), name.to_owned());
        if let std::collections::btree_map::Entry::Vacant(place) = converters.entry(key) {
            let cluster = self.cluster.sibling().await;
            let operator = self.operator.clone();
            let launch = Launch {
                is_converter: true,
                ..cluster.run(move || operator()).flags(&self.flags).flags(["--webhooks-only"])
            };
            place.insert(Box::pin(launch.start()).await);
        }
    }

    async fn start(mut self) -> RunningOperator {
        let (cluster, operator) = (self.cluster, (self.operator)());
        let mut install = Install::default();
        (install.namespace, install.namespaces) = (Some(cluster.namespace.clone()), self.namespaces.clone());
        let mut manifests = expect("make the manifests", operator.manifests(&install));
        let webhooks = manifests
            .has_webhooks()
            .then(|| cluster.inside(|| expect("bind a port", TcpListener::bind("127.0.0.1:0"))));
        if let Some(listener) = &webhooks {
            install.webhook_address = Some(expect("read the port", listener.local_addr()).to_string());
            manifests = expect("make the manifests", operator.manifests(&install));
            let hooks = manifests
                .objects
                .iter_mut()
                .filter_map(|object| object.data.get_mut("webhooks")?.as_array_mut());
            // Without this they would be called for other tests' objects, and after this one has ended.
            let is_wide = |hook: &serde_json::Value| {
                self.namespaces.is_empty() || hook["rules"][0]["scope"] == "Cluster"
            };
            for hook in hooks.flatten() {
                if is_wide(hook) {
                    hook["objectSelector"] = json!({"matchLabels": {TEST_LABEL: cluster.namespace}});
                }
                let expression = format!("request.userInfo.username != '{RESTORE_USER}'");
                let mut conditions = hook["matchConditions"].as_array().cloned().unwrap_or_default();
                conditions.push(json!({"name": "not-a-restore", "expression": expression}));
                hook["matchConditions"] = json!(conditions);
            }
            if !self.is_converter && manifests.crds.iter().any(|crd| crd.spec.conversion.is_some()) {
                self.start_converter(operator.name()).await;
                manifests.crds.clear();
            }
        }
        // The usage text would lie among the test's own ConfigMaps.
        manifests.objects.retain(|object| object.types.iter().all(|it| it.kind != "ConfigMap"));
        if self.install {
            cluster.install(&manifests).await;
        }
        self.flags.push(format!("--namespaces={}", self.namespaces.join(",")));
        self.flags.push(format!("--own-namespace={}", cluster.namespace));
        if !self.flags.iter().any(|flag| flag.starts_with("--health-probe-bind-address")) {
            self.flags.push("--health-probe-bind-address=0".to_owned());
        }
        let is_wide = self.namespaces.is_empty() || operator.kinds().any(|kind| !kind.is_namespaced());
        if is_wide && !self.is_alone {
            self.flags.push(format!("--selector={TEST_LABEL}={}", cluster.namespace));
        }
        if !self.flags.iter().any(|flag| flag.starts_with("--leader-elect=") || flag == "--leader-elect") {
            // Tests may themselves run in a pod, where the default is to hold an election.
            self.flags.push("--leader-elect=false".to_owned());
        }
        let mut config = cluster.config();
        config.auth_info.impersonate = Some(manifests.user());
        config.default_retry = false;

        let namespace = cluster.namespace.clone();
        let recipe = Recipe {
            operator: self.operator,
            flags: self.flags,
            clock: self.clock,
            config,
            namespace,
            lab: cluster.controls.clone(),
            webhooks,
        };
        let is_called = self.install && manifests.has_webhooks();
        let running = RunningOperator::start(recipe, manifests);
        cluster.traces.lock().push(running.trace.clone());
        if is_called {
            running.logged("serving webhooks").await;
        }
        running
    }
}

impl<'a> IntoFuture for Launch<'a> {
    type Output = RunningOperator;
    type IntoFuture = LocalBoxFuture<'a, RunningOperator>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}
