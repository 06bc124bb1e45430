//! One reconcile with no cluster: from given objects to the writes that it would make.

mod shelf;

use std::marker::PhantomData;

use http::Method;
use serde_json::{Value, json};
use windvane::{
    Clock, Ending, Key, Kind, Object, Operator, jiff::Timestamp,
    k8s_openapi::api::apps::v1::ControllerRevision,
};

use crate::{
    Request,
    cluster::{expect, typed},
};
use shelf::{NAMESPACE_UID, Shelf};

/// The namespace of a given object that has none.
const NAMESPACE: &str = "default";

/// A unit test of one reconcile of a `P`.
///
/// The SDK's own code runs, against a shelf of objects in memory. The shelf stores what it is sent:
/// it validates nothing, fills in no defaults, and runs no controllers.
///
/// ```no_run
/// # use windvane::prelude::*;
/// # #[windvane::resource(group = "example.com", version = "v1")] struct ShopSpec {}
/// # async fn test(operator: Operator, shop: Shop) {
/// let verdict = windvane_test::Trial::new(operator, shop).given(build::secret("login", [("a", "b")])).run().await;
/// assert_eq!(verdict.applied::<Deployment>().len(), 1);
/// # }
/// ```
#[must_use]
pub struct Trial<P> {
    operator: Operator,
    parent: P,
    shelf: Shelf,
    flags: Vec<String>,
    clock: Clock,
}

impl<P: Object> Trial<P> {
    /// A trial in which `parent` is the only object.
    pub fn new(operator: Operator, parent: P) -> Self {
        let mut shelf = Shelf::default();
        let parent = typed(shelf.put(&Kind::of::<P>(), placed(&parent)));
        shelf
            .put(&Kind::of::<ControllerRevision>(), windvane::__private::deletion_marker(&operator, &parent));
        shelf.home_namespace = Key::of(&parent).namespace().unwrap_or(NAMESPACE).to_owned();
        Self { operator, parent, shelf, flags: Vec::new(), clock: Clock::default() }
    }

    /// Adds an object that is nobody's child.
    pub fn given<K: Object>(mut self, object: K) -> Self {
        self.shelf.put(&Kind::of::<K>(), placed(&object));
        self
    }

    /// Adds a child, as an earlier pass would have applied it, with any status that it is given.
    pub fn given_child<K: Object>(mut self, child: K) -> Self {
        let name = self.operator.name();
        let mut stamped = expect(
            "adopt the child",
            windvane::__private::as_child(&self.operator, &self.parent, &child, NAMESPACE_UID),
        );
        stamped["metadata"]["managedFields"] = json!([shelf::applied_by(name, &stamped)]);
        stamped["status"] = json!(child)["status"].take();
        self.shelf.put(&Kind::of::<K>(), stamped);
        self
    }

    /// Makes a kind absent, as if its CRD were not installed.
    pub fn without<K: Object>(mut self) -> Self {
        self.shelf.uninstalled.push(Kind::of::<K>());
        self
    }

    /// Sets the time that the reconcile sees.
    pub fn at(self, time: Timestamp) -> Self {
        Self { clock: Clock::stopped_at(time), ..self }
    }

    /// Adds command-line flags.
    pub fn flags(mut self, flags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.flags.extend(flags.into_iter().map(Into::into));
        self
    }

    /// Runs the reconcile, or the cleanup if the parent is being deleted and has our finalizer.
    ///
    /// The deletion policy is `Background`, unless the parent also has the finalizer `orphan` or `foregroundDeletion`.
    pub async fn run(self) -> Verdict<P> {
        let operator =
            expect("configure the operator", self.operator.configure(self.flags)).clock(self.clock);
        let (client, shelf) = self.shelf.serve();
        let key = Key::of(&self.parent);
        let ending =
            expect("reconcile", operator.reconcile_once(client, &Kind::of::<P>(), key.clone()).await);
        let shelf = std::mem::take(&mut *shelf.lock());
        Verdict { ending, key, shelf, parent: PhantomData }
    }
}

fn placed<K: Object>(object: &K) -> Value {
    let mut object = json!(object);
    if Kind::of::<K>().is_namespaced() && object["metadata"]["namespace"].is_null() {
        object["metadata"]["namespace"] = json!(NAMESPACE);
    }
    object
}

/// What a [`Trial`] did.
pub struct Verdict<P> {
    /// How the pass ended.
    pub ending: Ending,
    key: Key,
    shelf: Shelf,
    parent: PhantomData<P>,
}

impl<P: Object> Verdict<P> {
    /// The parent afterwards, with its status.
    pub fn parent(&self) -> P {
        self.get(self.key.clone()).expect("the parent is still there")
    }

    /// Any object afterwards.
    pub fn get<K: Object>(&self, key: impl Into<Key>) -> Option<K> {
        let (kind, key) = (Kind::of::<K>(), key.into());
        let namespace =
            key.namespace().or(self.key.namespace()).or(Some(NAMESPACE)).filter(|_| kind.is_namespaced());
        self.shelf.get(&kind, namespace, key.name()).map(typed)
    }

    /// Every write, in order.
    pub fn writes(&self) -> &[Request] {
        &self.shelf.writes
    }

    /// The objects of a kind that were applied or created, as they were sent. Events are among them.
    pub fn applied<K: Object>(&self) -> Vec<K> {
        let kind = Kind::of::<K>();
        let is_kind = |body: &&Value| {
            body["kind"] == kind.resource().kind && body["apiVersion"] == kind.resource().api_version
        };
        self.writes().iter().map(|write| &write.body).filter(is_kind).map(typed).collect()
    }

    /// The names of the objects of a kind that were deleted.
    pub fn deleted<K: Object>(&self) -> Vec<String> {
        let deletes = self.writes().iter().filter(|write| write.method == Method::DELETE);
        let targets = deletes.filter_map(|write| shelf::Route::parse(&write.path));
        targets.filter(|route| route.is(&Kind::of::<K>())).filter_map(|route| route.name).collect()
    }
}
