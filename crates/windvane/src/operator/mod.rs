//! An operator as a whole: its parts, its command line, and its life as a process.

mod command;
mod leader;
mod logging;
mod probes;
mod runtime;
mod settings;
pub(crate) mod unit_tests;

use std::{collections::BTreeMap, sync::Arc};

use clap::{ArgMatches, Args, Command};
use prometheus_client::registry::{Metric, Registry};
use serde_json::{Value, json};

pub(crate) use probes::Unready;
pub use runtime::Configured;
pub(crate) use runtime::Runtime;
pub(crate) use settings::{Scope, parse_namespace};

use crate::{
    Error, Kind, Managed, Object, PreviousOperator, Reconciler, Result, Task,
    access::{Access, Declared},
    names,
    reconciler::{Erased, Outline},
    ship::Definition,
    task::ErasedTask,
    webhook::Webhooks,
};

/// A set of reconcilers and tasks that run as one program, and share its watches.
///
/// Its name is its field manager, and is part of its finalizer and of a label on each child. So
/// once it has run in a cluster, the name must not change.
#[must_use]
pub struct Operator {
    name: String,
    reconcilers: Vec<(Outline, Build<Box<dyn Erased>>)>,
    tasks: Vec<(Access, Build<Arc<dyn ErasedTask>>)>,
    pub(crate) definitions: Vec<Definition>,
    pub(crate) webhooks: Webhooks,
    pub(crate) offered: Vec<(&'static str, Access)>,
    pub(crate) extras: Vec<Value>,
    pub(crate) exceptions: BTreeMap<String, String>,
    pub(crate) previous: PreviousOperator,
    metrics: Registry,
    flags: Vec<fn(Command) -> Command>,
}

/// Parts are built only to be run, so `manifests` and `--help` need none of their settings.
type Build<T> = Box<dyn FnOnce(&ArgMatches) -> Result<T> + Send>;

impl Operator {
    /// An operator with nothing in it yet. `name` is a DNS label, such as `memcached`.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            reconcilers: Vec::new(),
            tasks: Vec::new(),
            definitions: Vec::new(),
            webhooks: Webhooks::default(),
            offered: Vec::new(),
            extras: Vec::new(),
            exceptions: BTreeMap::new(),
            previous: PreviousOperator::default(),
            metrics: Registry::default(),
            flags: Vec::new(),
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Adds a reconciler. Each kind may have one.
    pub fn control<R: Reconciler>(self, reconciler: R) -> Self {
        self.control_with(|NoFlags {}| Ok(reconciler))
    }

    /// Adds a reconciler that is built from flags and environment variables of its own.
    pub fn control_with<F: Args, R: Reconciler>(
        mut self,
        build: impl FnOnce(F) -> Result<R> + Send + 'static,
    ) -> Self {
        let outline = R::outline();
        self.definitions.extend(outline.own.map(|own| (own.definition)()));
        let build = self.with_flags(build);
        self.reconcilers.push((outline, Box::new(|matches| Ok(Box::new(build(matches)?)))));
        self
    }

    /// Adds a background task.
    pub fn task<T: Task>(self, task: T) -> Self {
        self.task_with(|NoFlags {}| Ok(task))
    }

    /// Adds a background task that is built from flags and environment variables of its own.
    pub fn task_with<F: Args, T: Task>(
        mut self,
        build: impl FnOnce(F) -> Result<T> + Send + 'static,
    ) -> Self {
        let build = self.with_flags(build);
        self.tasks.push((Access::of::<T>(), Box::new(|matches| Ok(Arc::new(build(matches)?)))));
        self
    }

    /// Takes over the objects of an operator, or a Helm release, that managed them before. Stop that operator first.
    ///
    /// - Children that a parent already controls are adopted, with no annotation on each. An object without that owner
    ///   reference, as all of Helm's are, is still a `Conflict` until it is handed over.
    /// - When the reconciler applies such a child, the fields that only the previous operator has set are removed. The
    ///   number of replicas stays, and so do a PVC's spec and the keys of retained Secrets and of credentials.
    /// - An adopted child that the reconciler never applies is not pruned. It is deleted with its parent.
    /// - The previous operator's finalizers are removed from parents and children.
    pub fn replaces(mut self, previous: PreviousOperator) -> Self {
        self.previous.field_managers.extend(previous.field_managers);
        self.previous.finalizers.extend(previous.finalizers);
        self
    }

    /// Adds the CRD of a kind that has no reconciler, such as one that is only read.
    pub fn resource<K: Managed>(mut self) -> Self {
        self.definitions.push(Definition::of::<K>());
        self
    }

    /// Adds a ClusterRole with what `A` has [declared](mod@crate::access), for admins to bind to the operator's
    /// users. It is bound to nobody, and is called `windvane:<operator>:<its namespace>:for-<users>`.
    pub fn offer_role<A: Declared>(mut self, users: &'static str) -> Self {
        self.offered.push((users, Access::of::<A>()));
        self
    }

    /// Adds a cluster-scoped object to the admin's part of every install, as it is. Where it is a role, a
    /// binding, a webhook configuration or a ValidatingAdmissionPolicy, `undeploy` removes it too.
    pub fn ship<K: Object<Scope = k8s_openapi::ClusterResourceScope>>(mut self, object: K) -> Self {
        self.extras.push(json!(object));
        self
    }

    /// Says why the operator must break a rule of `windvane check`, which then shows the reason and passes it.
    pub fn except(mut self, rule: &str, why: &str) -> Self {
        self.exceptions.insert(format!("check.windvane.dev/{rule}"), why.to_owned());
        self
    }

    /// Serves a metric of the author's beside the SDK's. Give it a clone: the clones of a
    /// [`prometheus_client`] metric count together. A counter's name gets `_total` added.
    pub fn metric(mut self, name: &str, help: &str, metric: impl Metric) -> Self {
        self.metrics.register(name, help, metric);
        self
    }

    /// The kinds that it reconciles.
    #[doc(hidden)]
    pub fn kinds(&self) -> impl Iterator<Item = &Kind> {
        self.outlines().map(|outline| &outline.kind)
    }

    pub(crate) fn outlines(&self) -> impl Iterator<Item = &Outline> {
        self.reconcilers.iter().map(|(outline, _)| outline)
    }

    fn with_flags<F: Args, T>(&mut self, build: impl FnOnce(F) -> Result<T> + Send + 'static) -> Build<T> {
        // Several parts may share one set of flags.
        self.flags.push(|command| match F::group_id() {
            Some(id) if command.get_groups().any(|group| *group.get_id() == id) => command,
            _ => F::augment_args(command),
        });
        Box::new(|matches| build(F::from_arg_matches(matches)?))
    }

    pub(crate) fn check(&self) -> Result<()> {
        if !names::is_dns_label(&self.name) {
            return Err(Error::invalid(format_args!(
                "{:?} cannot name an operator: use at most 63 lower-case letters, digits and `-`",
                self.name
            )));
        }
        let kinds: Vec<String> =
            self.reconcilers.iter().map(|(outline, _)| outline.kind.qualified()).collect();
        match kinds.iter().enumerate().find(|(at, kind)| kinds[..*at].contains(kind)) {
            Some((_, kind)) => Err(Error::invalid(format_args!(
                "{kind} has two reconcilers, which would prune each other's children: call one from the other"
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.reconcilers
            .iter()
            .map(|(outline, _)| &outline.access)
            .chain(self.tasks.iter().map(|(access, _)| access))
            .chain(self.webhooks.extension.iter().map(|served| &served.access))
    }
}

#[derive(Args)]
struct NoFlags {}
