//! Waiting for conditions, and saying what was there when they don't come.

use std::{fmt::Write, time::Duration};

use serde_json::json;
use tokio::time::{Instant, sleep};
use windvane::{
    Key, Kind, Object,
    k8s_openapi::{api::core::v1::Event, apimachinery::pkg::apis::meta::v1::Condition},
    kube::{
        Api, Client,
        api::{DynamicObject, ListParams},
    },
};

use crate::{
    TestCluster,
    cluster::{expect, typed},
};

/// Long enough for a busy two-core machine. A passing test never waits for it.
const DEADLINE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(40);

/// Polls until `check` gives `Ok`. At the deadline, panics with its last `Err`.
pub(crate) async fn poll<T>(what: &str, mut check: impl AsyncFnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + DEADLINE;
    loop {
        match check().await {
            Ok(value) => return value,
            Err(last) => {
                assert!(Instant::now() < deadline, "gave up after {DEADLINE:?} of waiting for {what}\n{last}")
            }
        }
        sleep(POLL).await;
    }
}

impl TestCluster {
    /// Waits until `check` is true. `what` completes "waiting for …".
    pub async fn eventually(&self, what: &str, mut check: impl AsyncFnMut() -> bool) {
        poll(what, async || check().await.then_some(()).ok_or_else(String::new)).await;
    }

    /// Waits until an object exists and `check` holds, and returns it.
    pub async fn until<K: Object>(&self, key: impl Into<Key>, check: impl Fn(&K) -> bool) -> K {
        self.until_raw::<K, _>(key.into(), "to pass the test's check", |object| {
            Some(typed(object?)).filter(&check)
        })
        .await
    }

    /// Waits until an object exists, and returns it.
    pub async fn exists<K: Object>(&self, key: impl Into<Key>) -> K {
        self.until_raw::<K, _>(key.into(), "to exist", |object| object.map(typed)).await
    }

    /// Waits until an object no longer exists.
    pub async fn gone<K: Object>(&self, key: impl Into<Key>) {
        self.until_raw::<K, _>(key.into(), "to go", |object| object.is_none().then_some(())).await;
    }

    /// Waits until an object is `Ready` for its latest spec, and returns it.
    pub async fn ready<K: Object>(&self, key: impl Into<Key>) -> K {
        let is_ready =
            |object: &&DynamicObject| condition(object, "Ready").is_some_and(|ready| ready.status == "True");
        self.until_raw::<K, _>(key.into(), "to be Ready", |object| object.filter(is_ready).map(typed)).await
    }

    /// Waits until a condition, set for the object's latest spec, is true with this reason, and
    /// returns its message. For example `("Stalled", "Conflict")` or `("Reconciling", "Waiting")`.
    pub async fn condition<K: Object>(&self, key: impl Into<Key>, type_: &str, reason: &str) -> String {
        self.until_raw::<K, _>(key.into(), &format!("to be {type_} because of {reason}"), |object| {
            condition(object?, type_)
                .filter(|found| found.status == "True" && found.reason == reason)
                .map(|found| found.message)
        })
        .await
    }

    /// Waits for an event with this reason in the test's namespace, and returns it.
    pub async fn event(&self, reason: &str) -> Event {
        poll(&format!("an event with the reason {reason}"), async || {
            let mut events = self.list::<Event>().await.into_iter();
            events.find(|event| event.reason.as_deref() == Some(reason)).ok_or_else(String::new)
        })
        .await
    }

    async fn until_raw<K: Object, T>(
        &self,
        key: Key,
        what: &str,
        check: impl Fn(Option<&DynamicObject>) -> Option<T>,
    ) -> T {
        let kind = Kind::of::<K>();
        poll(&format!("{kind} {key} {what}"), async || {
            let object = self.get_raw(&kind, &key).await;
            check(object.as_ref()).ok_or_else(|| object.map_or_else(|| "it does not exist".to_owned(), yaml))
        })
        .await
    }

    /// The reconciled objects, their events and the operators' logs.
    pub(crate) fn post_mortem(&self) -> String {
        let traces = self.traces.lock().clone();
        let kinds: Vec<Kind> = traces.iter().flat_map(|trace| trace.kinds.clone()).collect();
        // The test's own runtime is unwinding, so this needs another, and a client made on it.
        let read_cluster = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
            runtime.block_on(async {
                tokio::time::timeout(Duration::from_secs(10), self.describe(kinds)).await.ok()?
            })
        };
        let described = std::thread::scope(|scope| scope.spawn(read_cluster).join().ok().flatten());
        let mut report = described.unwrap_or_else(|| "(the cluster does not answer)\n".to_owned());
        for trace in traces {
            let _ = write!(report, "---- log of {} ----\n{}", trace.name, trace.log());
        }
        report
    }

    async fn describe(&self, mut kinds: Vec<Kind>) -> Option<String> {
        let client = Client::try_from(self.config()).ok()?;
        let mut report = String::new();
        kinds.dedup();
        for kind in kinds {
            let objects = match kind.is_namespaced() {
                true => {
                    Api::<DynamicObject>::namespaced_with(client.clone(), &self.namespace, kind.resource())
                }
                false => Api::all_with(client.clone(), kind.resource()),
            };
            for object in objects.list(&ListParams::default()).await.into_iter().flatten() {
                let _ = write!(report, "---- {kind} ----\n{}", yaml(object));
            }
        }
        report.push_str("---- events ----\n");
        for event in
            Api::<Event>::namespaced(client, &self.namespace).list(&ListParams::default()).await.ok()?
        {
            let about = event.involved_object;
            let words = [event.type_, event.reason, about.kind, about.name, event.message];
            let _ = writeln!(report, "{}", words.map(Option::unwrap_or_default).join(" "));
        }
        Some(report)
    }
}

fn condition(object: &DynamicObject, type_: &str) -> Option<Condition> {
    let conditions: Vec<Condition> =
        serde_json::from_value(object.data["status"]["conditions"].clone()).ok()?;
    let is_current = |found: &Condition| {
        found.observed_generation.is_none_or(|seen| Some(seen) == object.metadata.generation)
    };
    conditions.into_iter().find(|found| found.type_ == type_ && is_current(found))
}

fn yaml(mut object: DynamicObject) -> String {
    object.metadata.managed_fields = None;
    expect("print the object", serde_saphyr::to_string(&json!(object)))
}
