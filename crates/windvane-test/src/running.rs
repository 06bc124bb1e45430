//! An operator on threads of its own, which a test can watch, stop and kill.

use std::{
    cell::RefCell,
    io,
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::{runtime::Runtime, sync::oneshot, task::JoinHandle};
use tracing::dispatcher::{self, DefaultGuard, Dispatch};
use windvane::{
    Clock, Ending, Key, Kind, Manifests, Object, Operator,
    kube::{Client, Config},
};
use windvane_lab::Controls;

use crate::{Link, Request, cluster::expect, wait::poll};

/// An operator at work. Dropping it kills it.
#[must_use = "dropping the operator stops it"]
pub struct RunningOperator {
    recipe: Recipe,
    manifests: Manifests,
    link: Link,
    pub(crate) trace: Arc<Trace>,
    process: Option<Process>,
}

/// How to start it, again and again.
pub(crate) struct Recipe {
    pub operator: Arc<dyn Fn() -> Operator + Send + Sync>,
    pub flags: Vec<String>,
    pub clock: Clock,
    pub config: Config,
    pub namespace: String,
    pub lab: Controls,
    /// The same port through every restart.
    pub webhooks: Option<TcpListener>,
}

/// What it has done.
pub(crate) struct Trace {
    pub name: String,
    pub kinds: Vec<Kind>,
    pub is_running: AtomicBool,
    log: Mutex<Vec<u8>>,
    passes: Mutex<Vec<(Kind, Key, Ending)>>,
}

struct Process {
    runtime: Runtime,
    shutdown: oneshot::Sender<()>,
    main: JoinHandle<()>,
    pen: Arc<Pen>,
}

/// What one process writes its trace with. A kill takes it away, as its threads take a moment to end.
struct Pen(Mutex<Option<Arc<Trace>>>);

impl RunningOperator {
    pub(crate) fn start(recipe: Recipe, manifests: Manifests) -> Self {
        let operator = (recipe.operator)();
        let (name, kinds) = (operator.name().to_owned(), operator.kinds().cloned().collect());
        let trace = Arc::new(Trace {
            name,
            kinds,
            is_running: AtomicBool::new(false),
            log: Mutex::default(),
            passes: Mutex::default(),
        });
        let mut running = Self { recipe, manifests, link: Link::default(), trace, process: None };
        running.restart();
        running
    }

    /// Starts it again with nothing remembered, after killing it if it runs. Its recorded requests
    /// and passes start over; its log goes on.
    pub fn restart(&mut self) {
        self.restart_on(Link::default());
    }

    /// The same, on a link that has its faults from the first request.
    pub fn restart_on(&mut self, link: Link) {
        self.kill();
        self.link = link;
        self.trace.passes.lock().clear();
        let (recipe, pen) = (&self.recipe, Arc::new(Pen(Mutex::new(Some(self.trace.clone())))));
        let observer = pen.clone();
        let mut operator = expect("configure the operator", (recipe.operator)().configure(&recipe.flags))
            .clock(recipe.clock.clone())
            .on_pass(move |kind, key, ending| {
                if let Some(trace) = &*observer.0.lock() {
                    trace.passes.lock().push((kind.clone(), key.clone(), ending));
                }
            });
        if let Some(listener) = &recipe.webhooks {
            operator = operator.webhook_listener(expect("share the port", listener.try_clone()));
        }
        let logger = expect("set up the log", operator.logger(pen.clone()));
        let lab = recipe.lab.clone();
        let runtime =
            logging_runtime(logger, 2, move || expect("give the operator the lab's network", lab.enter()));
        let runtime = expect("start a runtime", runtime);

        let (shutdown, asked) = oneshot::channel();
        let (config, link) = (recipe.config.clone(), self.link.clone());
        let main = runtime.spawn(async move {
            let url = config.cluster_url.to_string();
            let client = link.wrap(expect("connect", Client::try_from(config)));
            expect("run the operator", operator.run_with(client, &url, async { drop(asked.await) }).await);
        });
        self.process = Some(Process { runtime, shutdown, main, pen });
        self.trace.is_running.store(true, Ordering::SeqCst);
    }

    /// Stops it as SIGKILL would.
    pub fn kill(&mut self) {
        if let Some(process) = self.process.take() {
            process.pen.0.lock().take();
            self.link.cut();
            process.runtime.shutdown_background();
            self.trace.is_running.store(false, Ordering::SeqCst);
        }
    }

    /// Stops it as SIGTERM would, and waits until it has ended.
    pub async fn stop(&mut self) {
        if let Some(Process { runtime, shutdown, main, .. }) = self.process.take() {
            drop(shutdown);
            let ended = main.await;
            runtime.shutdown_background();
            self.trace.is_running.store(false, Ordering::SeqCst);
            expect("stop the operator", ended);
        }
    }

    /// Its CRDs and roles.
    pub fn manifests(&self) -> &Manifests {
        &self.manifests
    }

    /// Its connection to the API server, until the next restart.
    pub fn link(&self) -> &Link {
        &self.link
    }

    /// The writes that it has sent since it last started.
    pub fn writes(&self) -> Vec<Request> {
        self.link.requests().into_iter().filter(Request::is_write).collect()
    }

    /// All that it has logged.
    pub fn log(&self) -> String {
        self.trace.log()
    }

    /// Waits until it has logged this text.
    pub async fn logged(&self, text: &str) {
        poll(&format!("{text:?} in the log"), async || {
            self.log().contains(text).then_some(()).ok_or_else(String::new)
        })
        .await;
    }

    /// How each pass of an object has ended since the operator last started.
    pub fn passes<K: Object>(&self, key: impl Into<Key>) -> Vec<Ending> {
        let (kind, key) = (Kind::of::<K>(), key.into());
        let namespace = key.namespace().or(Some(&self.recipe.namespace)).filter(|_| kind.is_namespaced());
        let key = Key::new(namespace, key.name());
        let passes = self.trace.passes.lock();
        passes
            .iter()
            .filter(|pass| (&pass.0, &pass.1) == (&kind, &key))
            .map(|(.., ending)| ending.clone())
            .collect()
    }

    /// Waits until an object has had this many [`passes`](Self::passes).
    pub async fn has_passed<K: Object>(&self, key: impl Into<Key>, times: usize) {
        let key = key.into();
        poll(&format!("{times} passes of {key}"), async || {
            let passes = self.passes::<K>(key.clone());
            (passes.len() >= times).then_some(()).ok_or_else(|| format!("so far: {passes:?}"))
        })
        .await;
    }
}

/// A runtime whose threads log to `logger`, and each begin with `prepare`.
pub(crate) fn logging_runtime(
    logger: Dispatch,
    workers: usize,
    prepare: impl Fn() + Send + Sync + 'static,
) -> io::Result<Runtime> {
    thread_local!(static LOGGER: RefCell<Option<DefaultGuard>> = const { RefCell::new(None) });

    let begin = move || {
        LOGGER.set(Some(dispatcher::set_default(&logger)));
        prepare();
    };
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder
        .worker_threads(workers)
        .enable_all()
        .on_thread_start(begin)
        .on_thread_stop(|| LOGGER.set(None))
        .build()
}

impl Drop for RunningOperator {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Trace {
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&self.log.lock()).into_owned()
    }
}

impl io::Write for &Pen {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().as_ref().map_or(Ok(bytes.len()), |trace| trace.log.lock().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
