//! A test's own part of the shared control plane.

use std::{
    fmt::Debug,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use windvane::{
    Key, Kind, Object,
    k8s_openapi::api::core::v1::Namespace,
    kube::{
        Api, Client, Config, ResourceExt,
        api::{DeleteParams, DynamicObject, Patch, PatchParams, PropagationPolicy},
        core::ObjectMeta,
    },
};
use windvane_lab::{Controls, HOLD_PODS_LABEL, Lab, LabOptions, Programs, Toolset};

use crate::running::Trace;

/// On every object that a test applies. It keeps tests apart where a namespace cannot.
pub(crate) const TEST_LABEL: &str = "test.windvane.dev/id";

/// Never dropped: the lab's own watchdog ends it when this process ends.
static SHARED: LazyLock<windvane_lab::Result<Lab>> =
    LazyLock::new(|| Lab::start(LabOptions::new(Programs::obtain(Toolset::Kubernetes)?)));

/// A fresh namespace in a real control plane, with an admin's access.
///
/// Its methods take a name in that namespace, or `("namespace", "name")`.
pub struct TestCluster {
    kubeconfig: PathBuf,
    config: Config,
    pub(crate) controls: Controls,
    /// With nodes, this test's turn at them.
    pub(crate) turn: Option<tokio::sync::MutexGuard<'static, ()>>,
    pub(crate) client: Client,
    pub(crate) namespace: String,
    /// What to print if the test fails.
    pub(crate) traces: Mutex<Vec<Arc<Trace>>>,
}

impl TestCluster {
    /// A namespace in the shared control plane, which the first call starts.
    pub async fn new() -> Self {
        let lab =
            tokio::task::spawn_blocking(|| SHARED.as_ref()).await.expect("the lab starts without a panic");
        Self::on(lab.unwrap_or_else(|error| panic!("{error}"))).await
    }

    /// A namespace in a lab of the test's own.
    pub async fn on(lab: &Lab) -> Self {
        Self::at(lab.kubeconfig(), lab.config(), lab).await
    }

    /// Another namespace in the same lab.
    pub(crate) async fn sibling(&self) -> Self {
        Self::at(&self.kubeconfig, self.config(), &self.controls).await
    }

    pub(crate) async fn at(kubeconfig: &Path, config: Config, controls: &Controls) -> Self {
        let cluster = Self {
            kubeconfig: kubeconfig.to_owned(),
            controls: controls.clone(),
            turn: None,
            client: Client::try_from(config.clone()).expect("the lab's settings make a client"),
            config,
            namespace: format!("test-{:08x}", fastrand::u32(..)),
            traces: Mutex::default(),
        };
        cluster.add_namespace("").await;
        cluster
    }

    /// The test's namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// A name that no other test has, for a cluster-scoped object.
    pub fn unique(&self, name: &str) -> String {
        windvane::names::child(&self.namespace, name)
    }

    /// Makes another namespace, and returns its name.
    pub async fn add_namespace(&self, name: &str) -> String {
        self.apply(Namespace {
            metadata: windvane::build::metadata(&self.unique(name)),
            ..Namespace::default()
        })
        .await
        .name_any()
    }

    /// The admin's client, for what these methods lack.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The admin's client settings.
    pub fn config(&self) -> Config {
        self.config.clone()
    }

    /// The admin's kubeconfig file, for programs that the test starts.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Creates or updates an object, as `kubectl apply --server-side` would.
    pub async fn apply<K: Object>(&self, object: K) -> K {
        expect("apply", self.try_apply(&json!(object)).await)
    }

    /// The same for a manifest, such as `include_str!("../samples/shop.yaml")`.
    pub async fn apply_yaml<K: Object>(&self, yaml: &str) -> K {
        expect("apply", self.try_apply(&expect("parse the manifest", serde_saphyr::from_str(yaml))).await)
    }

    /// Applies any JSON as a `K`, and returns the server's message if it is refused.
    pub async fn try_apply<K: Object>(&self, object: &Value) -> Result<K, String> {
        let kind = Kind::of::<K>();
        let mut object = object.clone();
        for (field, value) in [("apiVersion", &kind.resource().api_version), ("kind", &kind.resource().kind)]
        {
            if object[field].is_null() {
                object[field] = json!(value);
            }
        }
        let mut meta: ObjectMeta =
            expect("read the metadata", serde_json::from_value(object["metadata"].take()));
        meta.labels.get_or_insert_default().insert(TEST_LABEL.into(), self.namespace.clone());
        (meta.resource_version, meta.managed_fields) = (None, None);
        let key = Key::new(meta.namespace.as_deref(), meta.name.as_deref().expect("the object has a name"));
        object["metadata"] = json!(meta);
        let params = PatchParams::apply("windvane-test").force().validation_strict();
        let applied = self.api(&kind, &key).patch(key.name(), &params, &Patch::Apply(object)).await;
        applied.map(typed).map_err(|error| match error {
            windvane::kube::Error::Api(status) => status.message,
            error => error.to_string(),
        })
    }

    /// Changes an object by a merge patch, as somebody would by hand.
    pub async fn patch<K: Object>(&self, key: impl Into<Key>, patch: Value) -> K {
        let key = key.into();
        let api = self.api(&Kind::of::<K>(), &key);
        typed(expect("patch", api.patch(key.name(), &by_hand(), &Patch::Merge(patch)).await))
    }

    /// Changes an object's status by a merge patch, as its controller or a kubelet would.
    pub async fn patch_status<K: Object>(&self, key: impl Into<Key>, status: Value) -> K {
        let (key, patch) = (key.into(), Patch::Merge(json!({"status": status})));
        typed(expect(
            "patch the status",
            self.api(&Kind::of::<K>(), &key).patch_status(key.name(), &by_hand(), &patch).await,
        ))
    }

    /// Reads an object as it is now.
    pub async fn get<K: Object>(&self, key: impl Into<Key>) -> Option<K> {
        self.get_raw(&Kind::of::<K>(), &key.into()).await.map(typed)
    }

    /// The objects of a kind in the test's namespace, or all of a cluster-scoped kind.
    pub async fn list<K: Object>(&self) -> Vec<K> {
        let list = self.api(&Kind::of::<K>(), &"".into()).list(&Default::default()).await;
        expect("list", list).into_iter().map(typed).collect()
    }

    /// Deletes an object, and does not wait for it to go. See [`gone`](Self::gone).
    pub async fn delete<K: Object>(&self, key: impl Into<Key>) {
        self.delete_with::<K>(key, PropagationPolicy::Background).await;
    }

    /// The same with a propagation policy, as `kubectl delete --cascade` sets it.
    pub async fn delete_with<K: Object>(&self, key: impl Into<Key>, policy: PropagationPolicy) {
        let key = key.into();
        let params = DeleteParams { propagation_policy: Some(policy), ..DeleteParams::default() };
        expect("delete", self.api(&Kind::of::<K>(), &key).delete(key.name(), &params).await);
    }

    /// Whether new pods in the test's namespace stay pending. By default they are marked as ready.
    pub async fn hold_pods(&self, hold: bool) {
        let labels = json!({HOLD_PODS_LABEL: hold.then_some("true")});
        self.patch::<Namespace>(self.namespace(), json!({"metadata": {"labels": labels}})).await;
    }

    pub(crate) async fn get_raw(&self, kind: &Kind, key: &Key) -> Option<DynamicObject> {
        expect("get", self.api(kind, key).get_opt(key.name()).await)
    }

    pub(crate) fn api(&self, kind: &Kind, key: &Key) -> Api<DynamicObject> {
        match kind.is_namespaced() {
            true => Api::namespaced_with(
                self.client(),
                key.namespace().unwrap_or(&self.namespace),
                kind.resource(),
            ),
            false => Api::all_with(self.client(), kind.resource()),
        }
    }
}

impl Drop for TestCluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.post_mortem());
        }
    }
}

fn by_hand() -> PatchParams {
    PatchParams { field_manager: Some("by-hand".into()), ..PatchParams::default() }
}

pub(crate) fn typed<K: Object>(object: impl serde::Serialize) -> K {
    expect("decode the object", serde_json::from_value(json!(object)))
}

#[track_caller]
pub(crate) fn expect<T>(action: &str, result: Result<T, impl Debug>) -> T {
    result.unwrap_or_else(|error| panic!("cannot {action}: {error:?}"))
}
