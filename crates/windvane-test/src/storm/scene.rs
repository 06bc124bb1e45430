//! What a run, its proxy and its watches share.

use std::{
    collections::BTreeSet,
    fs,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use serde_json::json;
use tempfile::TempDir;
use tokio::{net::TcpListener, sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;
use windvane::{Result, kube::Client};

use super::{
    Moment,
    fault::Sort,
    proxy,
    stage::Stage,
    subject::{self, Life, Setting},
    world::World,
};

const MAX_TIMELINE: usize = 2000;

pub(super) struct Scene {
    pub stage: Arc<Stage>,
    /// The name of its namespace, and of the user as whom the operator acts.
    pub namespace: String,
    /// Whether what the operator asks of all namespaces is answered from this one alone.
    pub is_confined: bool,
    /// Acts as that user.
    pub upstream: Client,
    pub weather: watch::Sender<Weather>,
    pub followed: tokio::sync::Mutex<BTreeSet<String>>,
    pub over: CancellationToken,
    home: TempDir,
    address: std::net::SocketAddr,
    began: Instant,
    state: Mutex<State>,
}

/// What is done to the watches.
#[derive(Clone, Default)]
pub(super) struct Weather {
    /// The resource whose events are held back. Empty means all.
    pub held: Option<String>,
    /// Rises when those watches are ended with 410, and `expired` is then what was held.
    pub era: u64,
    pub expired: String,
    /// Whether the operator's requests and all its events are held back, as if its process were suspended.
    pub is_frozen: bool,
}

pub(super) struct State {
    pub world: World,
    pub timeline: Vec<Moment>,
    pub rng: fastrand::Rng,
    life: Option<Life>,
    /// The start of every path in the present life. It keeps out earlier lives, and other users of this machine.
    pub key: String,
    /// Whether the operator has opened a watch in this life, and whether it has asked anything at all.
    pub is_watching: bool,
    pub has_spoken: bool,
    pub stirred: Instant,
    pub in_flight: usize,
    /// In this step.
    pub writes: usize,
    pub reads: usize,

    /// The fault that waits for a request of this number.
    pub trap: Option<(Sort, usize)>,
    pub struck: usize,
    pub failing_until: Option<Instant>,
    pub lacks_roles_since: Option<Instant>,
    pub is_slow: bool,
    /// A resource, and the revision from which a list of it is answered if any will do.
    pub stale: Option<(String, String)>,

    /// The resources whose watch was ended with 410, and has not been opened again.
    pub expired: BTreeSet<String>,
    pub has_written: bool,
    pub watched: BTreeSet<String>,
    pub listed_loosely: BTreeSet<String>,
    /// Whether anything was written outside the namespace.
    pub has_strayed: bool,
}

impl State {
    pub fn stir(&mut self) {
        self.stirred = self.stirred.max(Instant::now());
    }

    pub fn quiet_for(&self) -> Duration {
        if self.in_flight > 0 { Duration::ZERO } else { self.stirred.elapsed() }
    }

    pub fn is_alive(&self) -> bool {
        self.life.is_some()
    }
}

impl Scene {
    pub async fn open(stage: &Arc<Stage>, is_confined: bool) -> Result<Arc<Self>> {
        let namespace = stage.namespace(stage.runs.fetch_add(1, Ordering::Relaxed));
        stage.add_namespace(&namespace).await?;
        stage.bind(&namespace, true).await?;
        let mut config = stage.config.clone();
        config.auth_info.impersonate = Some(namespace.clone());
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let scene = Arc::new(Self {
            stage: stage.clone(),
            upstream: Client::try_from(config)?,
            weather: watch::Sender::default(),
            followed: Default::default(),
            over: CancellationToken::new(),
            home: private_home()?,
            address: listener.local_addr()?,
            began: Instant::now(),
            state: Mutex::new(State {
                world: World::default(),
                timeline: Vec::new(),
                rng: fastrand::Rng::with_seed(stage.seed),
                life: None,
                key: String::new(),
                is_watching: false,
                has_spoken: false,
                stirred: Instant::now(),
                in_flight: 0,
                writes: 0,
                reads: 0,
                trap: None,
                struck: 0,
                failing_until: None,
                lacks_roles_since: None,
                is_slow: false,
                stale: None,
                expired: BTreeSet::new(),
                has_written: false,
                watched: BTreeSet::new(),
                listed_loosely: BTreeSet::new(),
                has_strayed: false,
            }),
            namespace,
            is_confined,
        });
        tokio::spawn(scene.over.clone().run_until_cancelled_owned(proxy::serve(listener, scene.clone())));
        Ok(scene)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Adds to the timeline. `actor` is `operator`, `user` or `storm`.
    pub fn note(&self, actor: &str, text: impl ToString, status: Option<u16>) {
        let timeline = &mut self.state().timeline;
        // The end of a long one is what led to the failure.
        if timeline.len() == MAX_TIMELINE {
            timeline.remove(MAX_TIMELINE / 2);
        }
        timeline.push(Moment {
            seconds: self.began.elapsed().as_secs_f64(),
            actor: actor.into(),
            text: text.to_string(),
            status,
        });
    }

    /// Notes that the fault has struck.
    pub fn strike(&self, what: impl ToString) {
        self.state().struck += 1;
        self.note("storm", what, None);
    }

    pub fn start(&self) -> Result<()> {
        let key = format!("/{:032x}", fastrand::u128(..));
        // Given no authority, a client reads all the system's at each start, even for plain HTTP.
        let cluster = json!({"server": format!("http://{}{key}", self.address), "certificate-authority-data": self.stage.authority});
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "storm",
            "contexts": [{"name": "storm", "context": {"cluster": "storm", "user": "storm", "namespace": self.namespace}}],
            "clusters": [{"name": "storm", "cluster": cluster}],
            "users": [{"name": "storm", "user": {}}],
        });
        fs::write(self.home.path().join(".kube/config"), kubeconfig.to_string())?;
        self.note("storm", "the operator starts", None);
        let mut state = self.state();
        (state.key, state.is_watching, state.has_spoken) = (key, false, false);
        state.expired.clear();
        let setting = Setting {
            home: self.home.path(),
            namespace: &self.namespace,
            env: &self.stage.scenario.env,
            webhooks: None,
        };
        state.life = Some(self.stage.subject.start(&setting)?);
        state.stir();
        Ok(())
    }

    pub fn kill(&self) {
        let mut state = self.state();
        state.key.clear();
        state.life = None;
    }

    pub fn ending(&self) -> Option<String> {
        self.state().life.as_mut()?.ending()
    }

    pub fn log(&self) -> String {
        subject::log(self.home.path())
    }
}

/// A folder with `.kube` in it, which no other user can read.
pub(super) fn private_home() -> Result<TempDir> {
    use std::os::unix::fs::PermissionsExt;
    let home = tempfile::Builder::new()
        .prefix("windvane-storm-")
        .permissions(fs::Permissions::from_mode(0o700))
        .tempdir()?;
    fs::create_dir(home.path().join(".kube"))?;
    Ok(home)
}
