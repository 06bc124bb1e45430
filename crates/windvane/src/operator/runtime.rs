//! An operator at work: start-up, terms as the leader, and shutdown.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use clap::{ArgMatches, FromArgMatches};
use kube::{Client, Config};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::Dispatch;
use tracing_subscriber::fmt::MakeWriter;

use super::{
    Operator,
    leader::Candidate,
    logging,
    probes::{self, Probes, Scrapes},
    settings::{Settings, is_in_pod},
};
use crate::{
    Clock, Error, Key, Kind, PreviousOperator, Result,
    cache::Exemplars,
    cluster::{self, Cluster, Fence, Health, Server, TerminatingNamespaces},
    controller::{Controller, Ending},
    events::Events,
    lease::Namespaces,
    listen,
    metrics::Metrics,
    reconciler::{Erased, Outline},
    task::{self, ErasedTask},
    webhook::{self, Webhooks},
};

/// How long shutdown waits for the last events to be posted, and then for the lease to be given up.
const FAREWELL: Duration = Duration::from_secs(2);

/// How long a pod goes on serving webhooks after SIGTERM, while it is taken out of its Service.
const DRAIN: Duration = Duration::from_secs(5);

/// An operator with its settings read and its parts built. See [`Operator::configure`].
#[must_use]
pub struct Configured {
    name: String,
    pub(super) settings: Settings,
    reconcilers: Vec<(Outline, Box<dyn Erased>)>,
    tasks: Vec<Arc<dyn ErasedTask>>,
    webhooks: Webhooks,
    webhook_listener: Option<std::net::TcpListener>,
    metrics: Arc<Metrics>,
    optional: Vec<Kind>,
    previous: PreviousOperator,
    clock: Clock,
    observer: Option<Observer>,
    pub(super) authors: Option<Handle>,
}

type Observer = Box<dyn Fn(&Kind, &Key, Ending) + Send + Sync>;

/// What all the parts of a running operator share.
pub(crate) struct Runtime {
    pub settings: Settings,
    pub cluster: Arc<Cluster>,
    /// Other clusters, by the digest of their kubeconfig.
    pub remotes: Mutex<HashMap<String, Weak<Cluster>>>,
    pub events: Arc<Events>,
    pub fence: Fence,
    /// The namespaces whose parents this process reconciles while it leads.
    pub leads: Mutex<Namespaces>,
    pub previous: PreviousOperator,
    pub clock: Clock,
    pub observer: Option<Observer>,
    pub metrics: Arc<Metrics>,
    pub probes: Probes,
    /// Where the author's code runs, so that it cannot hold up the watches or the lease.
    pub authors: Handle,
}

impl Runtime {
    pub fn own_namespace(&self) -> &str {
        let given = self.settings.own_namespace.as_deref().filter(|namespace| !namespace.is_empty());
        given.unwrap_or(self.cluster.server.client.default_namespace())
    }
}

impl Operator {
    pub(super) fn build(mut self, matches: &ArgMatches) -> Result<Configured> {
        self.check()?;
        let settings = Settings::from_arg_matches(matches)?;
        if settings.webhooks.webhooks_only {
            (self.reconcilers, self.tasks) = Default::default();
        }
        let optional = self.accesses().flat_map(|access| access.optional.clone()).collect();
        let reconcilers = self.reconcilers.into_iter().map(|(outline, build)| Ok((outline, build(matches)?)));
        Ok(Configured {
            name: self.name,
            settings,
            reconcilers: reconcilers.collect::<Result<_>>()?,
            tasks: self.tasks.into_iter().map(|(_, build)| build(matches)).collect::<Result<_>>()?,
            webhooks: self.webhooks,
            webhook_listener: None,
            metrics: Arc::new(Metrics::new(self.metrics)),
            optional,
            previous: self.previous,
            clock: Clock::default(),
            observer: None,
            authors: None,
        })
    }
}

impl Configured {
    /// Replaces the system's clock.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// Calls `observer` at the end of each pass, when its status has been saved.
    #[doc(hidden)]
    pub fn on_pass(self, observer: impl Fn(&Kind, &Key, Ending) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Box::new(observer)), ..self }
    }

    /// Serves the webhooks on a socket that is bound already.
    #[doc(hidden)]
    pub fn webhook_listener(self, listener: std::net::TcpListener) -> Self {
        Self { webhook_listener: Some(listener), ..self }
    }

    /// A subscriber that logs to `writer` as the settings say, with secrets masked.
    #[doc(hidden)]
    pub fn logger(&self, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) -> Result<Dispatch> {
        logging::dispatch(&self.settings, writer, false)
    }

    /// Runs until `shutdown` ends, and then for as long as running reconciles need, up to the grace
    /// period. It outlasts any trouble with the cluster, and fails only if `config` is unusable or
    /// a port is taken.
    pub async fn run(self, mut config: Config, shutdown: impl Future<Output = ()>) -> Result<()> {
        if let Some(user) = &self.settings.impersonate {
            config.auth_info.impersonate = Some(user.clone());
        }
        let url = config.cluster_url.to_string();
        self.run_with(cluster::connect(config)?, &url, shutdown).await
    }

    /// As [`run`](Self::run), through a client of the caller's. `url` names its server in messages.
    #[doc(hidden)]
    pub async fn run_with(
        mut self,
        client: Client,
        url: &str,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        let (reconcilers, tasks) = (std::mem::take(&mut self.reconcilers), std::mem::take(&mut self.tasks));
        let (webhooks, bound) = (std::mem::take(&mut self.webhooks), self.webhook_listener.take());
        let runtime = self.start(client.clone(), url);
        let unfenced = cluster::wrap(client, Fence::default(), &runtime.metrics, host(url));
        let start = |(outline, reconciler)| Controller::start(&runtime, outline, reconciler);
        let parts = Parts { controllers: reconcilers.into_iter().map(start).collect(), tasks, runtime };
        let has_cluster_scoped_parents =
            parts.controllers.iter().any(|controller| !controller.outline.kind.is_namespaced());
        let served =
            Namespaces::served(parts.runtime.settings.scope.namespaces(), has_cluster_scoped_parents);
        let mut candidate = Candidate::new(&parts.runtime, served, unfenced.clone());

        let stop = CancellationToken::new();
        let drain = if is_in_pod() && !webhooks.is_empty() { DRAIN } else { Duration::ZERO };
        let _servers = parts.listen(webhooks, bound, unfenced, &stop)?;
        let mut leaving = None;
        let deadline = async {
            shutdown.await;
            leaving = Some((Instant::now() + drain, parts.runtime.probes.unready("shutting down")));
            tracing::info!("shutting down");
            stop.cancel();
            tokio::time::sleep(parts.runtime.settings.shutdown_grace).await;
        };
        let is_quiet = tokio::select! {
            () = parts.lead(candidate.as_mut(), &stop) => true,
            () = deadline => false,
        };
        let _ = timeout(FAREWELL, parts.runtime.events.flush()).await;
        match candidate {
            // Work that was cut off may have a write on its way, so then the lease is left to run out.
            _ if !is_quiet => {
                tracing::warn!("cut off the work that was still running after the grace period")
            }
            Some(mut candidate) => drop(timeout(FAREWELL, candidate.resign()).await),
            None => {}
        }
        if let Some((drained, _)) = &leaving {
            sleep_until(*drained).await;
        }
        Ok(())
    }

    /// Runs one pass of one object and nothing else. For unit tests, with a stand-in for a server.
    #[doc(hidden)]
    pub async fn reconcile_once(mut self, client: Client, kind: &Kind, key: Key) -> Result<Ending> {
        let at = self.reconcilers.iter().position(|(outline, _)| outline.kind == *kind);
        let at =
            at.ok_or_else(|| Error::invalid(format_args!("the operator has no reconciler for {kind}")))?;
        let (outline, reconciler) = self.reconcilers.swap_remove(at);
        let runtime = self.start(client, "the test's cluster");
        let outcome = Controller::start(&runtime, outline, reconciler).run_once(key.clone()).await;
        runtime.events.flush().await;
        outcome
            .as_ref()
            .map(Ending::from)
            .ok_or_else(|| Error::invalid(format_args!("there is no {kind} {key}")))
    }

    fn start(self, client: Client, url: &str) -> Arc<Runtime> {
        let fence = Fence::default();
        let server = Server {
            client: cluster::wrap(client, fence.clone(), &self.metrics, host(url)),
            url: url.trim_end_matches('/').into(),
            operator: self.name.into(),
            health: Health::default(),
            thread: Handle::current(),
            exemplars: Exemplars::default(),
            terminating: TerminatingNamespaces::default(),
        };
        Arc::new(Runtime {
            events: Events::start(server.clone()),
            cluster: Cluster::new(server, &self.settings.scope.namespaces(), self.optional),
            remotes: Mutex::default(),
            leads: Mutex::default(),
            previous: self.previous,
            settings: self.settings,
            clock: self.clock,
            observer: self.observer,
            metrics: self.metrics,
            probes: Probes::default(),
            authors: self.authors.unwrap_or_else(Handle::current),
            fence,
        })
    }
}

fn host(url: &str) -> &str {
    url.split('/').nth(2).unwrap_or(url)
}

struct Parts {
    runtime: Arc<Runtime>,
    controllers: Vec<Arc<Controller>>,
    tasks: Vec<Arc<dyn ErasedTask>>,
}

impl Parts {
    /// Starts what a standby serves too. It ends when the result is dropped.
    fn listen(
        &self,
        webhooks: Webhooks,
        bound: Option<std::net::TcpListener>,
        client: Client,
        stop: &CancellationToken,
    ) -> Result<JoinSet<()>> {
        let (Runtime { settings, probes, .. }, mut servers) = (&*self.runtime, JoinSet::new());
        // A list may need converting, which the API server asks only of a pod that is ready.
        for controller in self.controllers.iter().filter(|_| webhooks.conversions.is_empty()).cloned() {
            let unready =
                probes.unready(format!("{} are not listed yet", controller.outline.kind.qualified()));
            servers.spawn(async move {
                controller.synced().await;
                drop(unready);
            });
        }
        let listener = match bound {
            _ if webhooks.is_empty() => None,
            Some(bound) => Some(listen::adopt(bound)?),
            None => listen::bind("webhook-bind-address", &settings.webhooks.webhook_bind_address)?,
        };
        if let Some(listener) = listener {
            let server = webhook::start(webhooks, &self.runtime, client, listener, stop.clone());
            servers.spawn_on(server, &self.runtime.authors);
        }
        if let Some(listener) = listen::bind("metrics-bind-address", &settings.metrics_bind_address)? {
            servers.spawn(probes::serve(listener, Scrapes::new(&self.runtime, &self.controllers)));
        }
        let address =
            settings.health_probe_bind_address.as_deref().unwrap_or(if is_in_pod() { ":8081" } else { "0" });
        if let Some(listener) = listen::bind("health-probe-bind-address", address)? {
            servers.spawn(probes::serve(listener, probes.clone()));
        }
        Ok(servers)
    }

    /// Works whenever this process leads, until `stop`. With no election, it always does.
    async fn lead(&self, candidate: Option<&mut Candidate>, stop: &CancellationToken) {
        let Some(candidate) = candidate else { return self.work(stop).await };
        while let Some(leads) = stop.run_until_cancelled(candidate.win()).await {
            *self.runtime.leads.lock() = leads;
            // The watches have run all along, but may not yet have brought the last leader's writes.
            self.runtime.cluster.catch_up();
            tokio::select! {
                () = self.work(stop) => return,
                () = candidate.hold() => {}
            }
        }
    }

    async fn work(&self, stop: &CancellationToken) {
        let mut running = JoinSet::new();
        for controller in &self.controllers {
            running.spawn(controller.clone().serve(stop.clone()));
        }
        // A task sees every watched namespace, so it must not run while another process leads for one of them.
        let leads = self.runtime.leads.lock().clone();
        let may_run_tasks =
            self.runtime.settings.scope.namespaces().iter().all(|name| leads.contains(Some(name)));
        for task in self.tasks.iter().filter(|_| may_run_tasks) {
            let task = task::supervise(task.clone(), self.runtime.clone(), stop.clone());
            running.spawn_on(self.runtime.fence.guard(task), &self.runtime.authors);
        }
        // Unlike `join_all`, this takes a task that has ended with its runtime for no panic.
        while let Some(ended) = running.join_next().await {
            if let Some(panic) = ended.err().and_then(|error| error.try_into_panic().ok()) {
                std::panic::resume_unwind(panic);
            }
        }
        stop.cancelled().await;
    }
}
