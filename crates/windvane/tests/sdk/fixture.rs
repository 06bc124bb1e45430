//! A kind with a loose spec, and reconcilers whose bodies each test writes for itself.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

pub use windvane::{
    k8s_openapi::api::rbac::v1::ClusterRole,
    prelude::*,
    serde_json::{Value, from_value},
};
pub use windvane_test::{Clock, Ending, RunningOperator, TestCluster, json};

#[windvane::resource(group = "test.windvane.dev", version = "v1", status = WidgetStatus)]
#[derive(Default)]
pub struct WidgetSpec {
    #[serde(default)]
    pub mode: String,
    #[serde(default)]
    pub names: Vec<String>,
    #[serde(default)]
    pub data: BTreeMap<String, String>,
    /// The schema allows any integer, so a stored object can fail to decode.
    #[schemars(with = "Option<i64>")]
    pub small: Option<u8>,
}

#[windvane::status]
pub struct WidgetStatus {
    pub note: String,
    #[schemars(range(max = 100))]
    pub count: i32,
    pub ratio: Option<f64>,
}

/// Defines a reconciler of `$kind` whose `reconcile` is a closure. See [`script`].
macro_rules! scriptable {
    ($name:ident for $kind:ty: ($($access:tt)*) $($rest:item)*) => {
        #[derive(Clone)]
        pub struct $name(
            std::sync::Arc<
                dyn for<'a> Fn(&'a $kind, &'a Context<$name>) -> windvane::futures::future::BoxFuture<'a, Result<Next>> + Send + Sync,
            >,
        );

        impl $name {
            pub fn operator(
                body: impl for<'a> Fn(&'a $kind, &'a Context<$name>) -> windvane::futures::future::BoxFuture<'a, Result<Next>> + Send + Sync + 'static,
            ) -> impl Fn() -> Operator + Clone + Send + Sync + 'static {
                let reconciler = Self(std::sync::Arc::new(body));
                move || Operator::new("widgets").control(reconciler.clone())
            }
        }

        #[windvane::reconciler($($access)*)]
        impl Reconciler for $name {
            type Resource = $kind;

            async fn reconcile(&self, parent: &$kind, cx: &Context<Self>) -> Result<Next> {
                self.0(parent, cx).await
            }

            $($rest)*
        }
    };
}

/// An operator that runs this body, with clones of the named variables.
macro_rules! script {
    ($reconciler:ident, [$($shared:ident),*], |$parent:pat_param, $cx:pat_param| $body:expr) => {{
        $(let $shared = $shared.clone();)*
        $reconciler::operator(move |$parent, $cx| {
            $(let $shared = $shared.clone();)*
            Box::pin(async move { $body })
        })
    }};
    ($reconciler:ident, |$parent:pat_param, $cx:pat_param| $body:expr) => {
        script!($reconciler, [], |$parent, $cx| $body)
    };
}

pub(crate) use {script, scriptable};

scriptable!(Maps for Widget: (owns(ConfigMap), reads(Secret)));
scriptable!(Workloads for Widget: (owns(Deployment, StatefulSet, Service, Job, Secret)));

pub fn widget(name: &str, mode: &str) -> Widget {
    Widget::new(name, WidgetSpec { mode: mode.into(), ..WidgetSpec::default() })
}

pub fn config_map(name: &str, value: &str) -> ConfigMap {
    build::config_map(name, [("key", value)])
}

pub fn value(map: &ConfigMap) -> &str {
    &map.data.as_ref().unwrap()["key"]
}

/// A cluster in which this operator runs, and the widget `w` exists.
pub async fn start(
    operator: impl Fn() -> Operator + Send + Sync + 'static,
) -> (TestCluster, RunningOperator) {
    let cluster = TestCluster::new().await;
    let operator = cluster.run(operator).await;
    cluster.apply(widget("w", "")).await;
    (cluster, operator)
}

pub async fn respec(cluster: &TestCluster, spec: Value) {
    cluster.patch::<Widget>("w", json!({"spec": spec})).await;
}

/// Waits until the note in the status of `w` is this.
pub async fn noted(cluster: &TestCluster, note: &str) {
    cluster
        .until::<Widget>("w", |widget| widget.status.as_ref().is_some_and(|status| status.note == note))
        .await;
}

/// Has `w` reconciled once more, with no change to its spec, and waits for that.
pub async fn nudge(cluster: &TestCluster, operator: &RunningOperator) {
    let passes = operator.passes::<Widget>("w").len();
    cluster
        .patch::<Widget>("w", json!({"metadata": {"annotations": {"nudge": fastrand::u64(..).to_string()}}}))
        .await;
    operator.has_passed::<Widget>("w", passes + 1).await;
}

/// Waits until the operator has a watch open on this resource, so that a lag can hold it back.
pub async fn watching(cluster: &TestCluster, operator: &RunningOperator, plural: &str) {
    let is_open = async || {
        operator.link().requests().iter().any(|request| request.is_watch() && request.path.ends_with(plural))
    };
    cluster.eventually(&format!("a watch of {plural}"), is_open).await;
}

#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicUsize>);

impl Counter {
    /// Returns the count before.
    pub fn add(&self) -> usize {
        self.0.fetch_add(1, Ordering::SeqCst)
    }

    pub fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

/// Holds passes up until the test opens it.
#[derive(Clone, Default)]
pub struct Gate {
    open: tokio_util::sync::CancellationToken,
    pub arrivals: Counter,
}

impl Gate {
    pub async fn pass(&self) {
        self.arrivals.add();
        self.open.cancelled().await;
    }

    pub async fn reached(&self, cluster: &TestCluster) {
        cluster.eventually("a pass to reach the gate", async || self.arrivals.get() > 0).await;
    }

    pub fn open(&self) {
        self.open.cancel();
    }

    pub fn is_open(&self) -> bool {
        self.open.is_cancelled()
    }
}
