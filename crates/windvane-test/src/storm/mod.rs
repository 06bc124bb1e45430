//! Fault campaigns: a scenario is played again and again, each time with another fault.
//!
//! ```text
//!                 ┌──────────────── one run, in a namespace of its own ────────────────┐
//! scenario ──────▶│ run ──steps──────────────────────────────▶ API server ──▶ world    │──▶ snapshots
//! fault ─────────▶│  └─arms─▶ proxy ◀── the operator (subject)      ▲                  │        │
//!                 │             └───────────────────────────────────┘                  │        ▼
//!                 └────────────────────────────────────────────────────────────────────┘     oracles
//! ```
//!
//! Two runs with no fault make the *baseline*: what should exist after each step, and what differs
//! by chance. A run with a fault waits after each step until the cluster looks like that, so one
//! that passes wastes no time.

mod baseline;
mod campaign;
mod fault;
mod invent;
mod oracle;
mod permissions;
mod picture;
mod proxy;
mod report;
mod route;
mod run;
mod scenario;
mod scene;
mod secrets;
mod stage;
mod subject;
mod world;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::{FutureExt, future::BoxFuture};
use windvane::{Error, Operator, Result, kube::Client};
use windvane_lab::{Controls, Lab, LabOptions, Programs, Toolset, named::Address};

pub use oracle::{Difference, Oracle};
pub use report::{Failure, Moment, Outcome, Report, Run};
pub use scenario::Scenario;
use subject::Subject;

use crate::TestCluster;

/// A campaign, about to be run.
///
/// ```no_run
/// # use windvane::prelude::*;
/// # fn operator() -> Operator { Operator::new("shop") }
/// # async fn test() {
/// windvane_test::Storm::new(operator).passes().await;
/// # }
/// ```
///
/// The scenario is `storm.yaml`, or else is made from `samples/` and the CRDs' schemas.
#[must_use]
pub struct Storm {
    subject: Subject,
    scenario: Option<Scenario>,
    folder: PathBuf,
    site: Option<Site>,
    checks: Vec<Check>,
    seed: u64,
    only: Vec<String>,
    sample: Option<usize>,
    replay: Option<Replay>,
    progress: Progress,
}

/// A lab that is up.
#[derive(Clone)]
struct Site {
    kubeconfig: PathBuf,
    controls: Controls,
}

type Check = (String, Arc<dyn Fn(Settled) -> BoxFuture<'static, Result<()>> + Send + Sync>);
type Replay = Box<dyn Fn(u64, &str) -> String + Send + Sync>;
type Progress = Box<dyn Fn(&Run, usize, usize) + Send + Sync>;

/// A run that has come to rest after a step, for a [check](Storm::check) to look at.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settled {
    /// An admin's client.
    pub client: Client,
    /// The run's namespace. Several runs go on at once.
    pub namespace: String,
    /// Which step, counted from 1.
    pub step: usize,
}

impl Storm {
    /// For an operator of this crate, under its generated roles. `operator` is called at each start.
    pub fn new(operator: impl Fn() -> Operator + Send + Sync + 'static) -> Self {
        Self::of(Subject::linked(Arc::new(operator)))
    }

    /// For a program that is built on Windvane, under its generated roles.
    pub fn program(path: impl Into<OsString>) -> Self {
        Self::of(Subject::program(path.into(), true))
    }

    /// For any program, which gets a `KUBECONFIG`. Its CRDs and roles are the scenario's `setup`.
    pub fn foreign(program: impl Into<OsString>) -> Self {
        Self::of(Subject::program(program.into(), false))
    }

    fn of(subject: Subject) -> Self {
        Self {
            subject,
            scenario: None,
            folder: PathBuf::from("."),
            site: None,
            checks: Vec::new(),
            seed: 0,
            only: Vec::new(),
            sample: None,
            replay: None,
            progress: Box::new(|_, _, _| {}),
        }
    }

    /// Adds the operator's flags. `{namespace}` and `{kubeconfig}` in one become those of each run.
    pub fn flags(mut self, flags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.subject.flags.extend(flags.into_iter().map(Into::into));
        self
    }

    /// What to play.
    pub fn scenario(self, scenario: Scenario) -> Self {
        Self { scenario: Some(scenario), ..self }
    }

    /// Where `storm.yaml` and `samples/` are. Default: the current folder, which in a test is the crate's.
    pub fn folder(self, folder: impl AsRef<Path>) -> Self {
        Self { folder: folder.as_ref().to_owned(), ..self }
    }

    /// Runs in this cluster's lab, on its nodes if it has any. Default: in a lab of its own, with none.
    pub fn on(self, cluster: &TestCluster) -> Self {
        Self {
            site: Some(Site { kubeconfig: cluster.kubeconfig().to_owned(), controls: cluster.lab().clone() }),
            ..self
        }
    }

    /// Runs in a named lab.
    #[doc(hidden)]
    pub fn at(self, lab: &Address) -> Self {
        Self { site: Some(Site { kubeconfig: lab.kubeconfig.clone(), controls: lab.controls() }), ..self }
    }

    /// Adds an oracle of the author's, such as for the rows in a database. It is called after each
    /// step, in the lab's network, and again until it passes or the patience has run out.
    pub fn check<F>(mut self, name: &str, check: impl Fn(Settled) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        self.checks.push((name.to_owned(), Arc::new(move |settled| check(settled).boxed())));
        self
    }

    /// Decides the made-up edits, the sample, and the details of each fault. Default: 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Runs only this fault, such as `kill:2@3`, or those of a kind, such as `kill`. It may be repeated,
    /// or name several: `restore,orphan,foreground`.
    pub fn only(mut self, fault: &str) -> Self {
        self.only.push(fault.to_owned());
        self
    }

    /// Runs at most this many faults, of as many kinds as it can. Default: all.
    pub fn sample(self, runs: usize) -> Self {
        Self { sample: Some(runs), ..self }
    }

    /// Words the command that replays a failure, from its seed and its fault.
    #[doc(hidden)]
    pub fn replay(self, command: impl Fn(u64, &str) -> String + Send + Sync + 'static) -> Self {
        Self { replay: Some(Box::new(command)), ..self }
    }

    /// Calls `observer` after each run, with how many have ended and how many there are so far.
    #[doc(hidden)]
    pub fn on_run(self, observer: impl Fn(&Run, usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Box::new(observer), ..self }
    }

    /// Runs the campaign as a test. It panics with the summary unless all is well.
    ///
    /// `WINDVANE_STORM_SEED` and `WINDVANE_STORM_ONLY` override the seed and the faults. With
    /// `WINDVANE_STORM_ALL` set, a [`sample`](Self::sample) gives way to all of them.
    pub async fn passes(mut self) -> Report {
        let variable = |name: &str| std::env::var(format!("WINDVANE_STORM_{name}")).ok();
        if let Some(seed) = variable("SEED") {
            self.seed = seed.parse().expect("WINDVANE_STORM_SEED is a number");
        }
        self.only = variable("ONLY").map_or(self.only, |fault| vec![fault]);
        self.sample.take_if(|_| variable("ALL").is_some());
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        self.replay.get_or_insert(Box::new(move |seed, fault| {
            format!("WINDVANE_STORM_SEED={seed} WINDVANE_STORM_ONLY='{fault}' cargo test {test}")
        }));
        let report = self.run().await.unwrap_or_else(|error| panic!("{error}"));
        if !report.failures.is_empty() {
            let folder = tempfile::Builder::new().prefix("storm-").tempdir().map(tempfile::TempDir::keep);
            let page = folder.and_then(|folder| report.write(&folder));
            panic!(
                "{report}\nThe timelines: {}",
                page.map_or_else(|error| error.to_string(), |page| page.display().to_string())
            );
        }
        println!("{report}");
        report
    }

    /// Runs the campaign. It is an error if there can be none: the scenario is wrong, or the
    /// operator never settles or does nothing even without faults.
    pub async fn run(self) -> Result<Report> {
        let (sender, result) = tokio::sync::oneshot::channel();
        // On a thread of its own, which can enter the lab's network for good.
        std::thread::spawn(move || drop(sender.send(self.run_here())));
        result.await.map_err(|_| Error::failed("the campaign panicked"))?
    }

    fn run_here(mut self) -> Result<Report> {
        self.subject.check()?;
        self.only.iter().try_for_each(|fault| fault::parse_list(fault).map(drop))?;
        let scenario = self.scenario.take().map_or_else(|| Scenario::of_project(&self.folder), Ok)?;
        let (site, own_lab) = match self.site.take() {
            Some(site) => (site, None),
            None => {
                let lab = Lab::start(LabOptions::new(Programs::obtain(Toolset::Kubernetes)?))?;
                (Site { kubeconfig: lab.kubeconfig().to_owned(), controls: Controls::clone(&lab) }, Some(lab))
            }
        };
        site.controls.enter()?;
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
        runtime.block_on(campaign::run(self, scenario, site, own_lab.is_none()))
    }
}
