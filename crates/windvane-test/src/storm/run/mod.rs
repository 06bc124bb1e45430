//! One playing of the scenario, with one fault or none.

mod disturb;
mod foreground;
mod orphan;
mod restore;
mod settle;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use windvane::{Error, Result, kube::api::PropagationPolicy};

use super::{
    Moment, Oracle,
    baseline::Baseline,
    fault::{Fault, Sort},
    oracle::Finding,
    picture::Snapshot,
    scenario::{Action, Step},
    scene::Scene,
    stage::{MERGE, Stage},
    subject::panic_in,
    world::{Entry, Origin, World},
};

const POLL: Duration = Duration::from_millis(20);
/// How long all must be silent once it is as the baseline says.
const QUIET: Duration = Duration::from_millis(150);

#[derive(Default)]
pub(super) struct Record {
    pub steps: Vec<Played>,
    /// With the step in which it was found.
    pub finding: Option<(usize, Finding)>,
    pub struck: usize,
    pub timeline: Vec<Moment>,
    pub log: String,
    pub watched: BTreeSet<String>,
    pub listed_loosely: BTreeSet<String>,
    pub first_reads: usize,
    pub has_written: bool,
    pub has_strayed: bool,
}

pub(super) struct Played {
    pub snapshot: Snapshot,
    pub writes: usize,
    pub reads: usize,
    pub took: Duration,
}

/// Why a run ends early.
enum Stop {
    Found(Finding),
    /// No verdict can be had.
    Broken(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Broken(error)
    }
}

type Flow<T = ()> = Result<T, Stop>;

struct Player<'a> {
    scene: &'a Arc<Scene>,
    stage: &'a Stage,
    fault: &'a Fault,
    /// `None` while it is being learned.
    baseline: Option<&'a Baseline>,
    step: usize,
    /// The cluster's revision just after each step's action.
    revisions: Vec<String>,
    edits_by_hand: usize,
    first_reads: usize,
    played: Vec<Played>,
}

pub(super) async fn play(
    stage: &Arc<Stage>,
    is_confined: bool,
    fault: &Fault,
    baseline: Option<&Baseline>,
) -> Result<Record> {
    let scene = &Scene::open(stage, is_confined).await?;
    let _end = scene.over.drop_guard_ref();
    let mut player = Player {
        scene,
        stage,
        fault,
        baseline,
        step: 0,
        revisions: Vec::new(),
        edits_by_hand: 0,
        first_reads: 0,
        played: Vec::new(),
    };
    let ended = player.play().await;
    scene.kill();
    let log = scene.log();
    let panic = panic_in(&log)
        .map(|line| Finding::new(Oracle::Crash, format_args!("the operator panicked: {}", line.trim())));
    player.clear().await;

    let state = &mut *scene.state();
    let finding = match ended {
        _ if panic.is_some() => panic,
        Ok(()) => None,
        Err(Stop::Found(finding)) => Some(finding),
        // With some of its objects out of its sight, the operator had no chance.
        Err(Stop::Broken(_)) if is_confined && state.has_strayed && baseline.is_none() => None,
        Err(Stop::Broken(error)) => return Err(error),
    };
    Ok(Record {
        finding: finding.map(|finding| (player.step, finding)),
        steps: player.played,
        struck: state.struck,
        timeline: std::mem::take(&mut state.timeline),
        watched: state.watched.clone(),
        listed_loosely: state.listed_loosely.clone(),
        first_reads: player.first_reads,
        has_written: state.has_written,
        has_strayed: state.has_strayed,
        log,
    })
}

impl Player<'_> {
    async fn play(&mut self) -> Flow {
        self.scene.state().is_slow = self.fault.sort == Sort::Slow && self.fault.strikes_in(0);
        self.scene.start()?;
        self.rest(QUIET, self.stage.patience()).await?;
        self.first_reads = self.scene.state().reads;
        // What a bad start has left wrong shows in the step after it.
        let last = self
            .fault
            .steps
            .last()
            .filter(|_| self.fault.sort == Sort::StartError)
            .map_or(usize::MAX, |step| step + 2);
        for (at, step) in self.stage.scenario.steps.iter().enumerate().take(last) {
            self.step = at;
            let began = Instant::now();
            self.arm();
            self.act(step).await?;
            if self.disturb().await? {
                self.settle().await?;
                self.disturb_afterwards().await?;
            }
            let snapshot = self.snapshot();
            let state = self.scene.state();
            self.played.push(Played {
                snapshot,
                writes: state.writes,
                reads: state.reads,
                took: began.elapsed(),
            });
        }
        Ok(())
    }

    async fn act(&mut self, step: &Step) -> Flow {
        let (scene, stage) = (self.scene, self.stage);
        let waited_for = step.waits.iter().map(|wait| (wait.target.clone(), None));
        let origin = if matches!(step.action, Action::Apply(_)) { Origin::User } else { Origin::Touched };
        for (target, origin) in
            step.action.targets().into_iter().map(|target| (target, Some(origin))).chain(waited_for)
        {
            let place = stage.locate(&target, &scene.namespace).await?;
            scene.follow(&place.resource, place.namespace.as_deref()).await?;
            if let Some(origin) = origin {
                let mut state = scene.state();
                state.has_strayed |= place.namespace.as_ref() != Some(&scene.namespace);
                state.world.claim(&place, origin);
            }
        }
        if self.fault.sort == Sort::StaleRestart && self.revisions.is_empty() {
            self.revisions.push(self.revision().await?);
        }
        scene.note("user", format_args!("step {}: {}", self.step + 1, step.action), None);
        let policy = if self.is_foreground_deletion() {
            PropagationPolicy::Foreground
        } else {
            PropagationPolicy::Background
        };
        let revision = stage.act_with(&step.action, &scene.namespace, policy).await.map_err(|error| {
            let refusal = error.context(format_args!("step {} is refused", self.step + 1));
            if self.baseline.is_some() {
                Stop::Found(Finding::new(Oracle::EndState, refusal))
            } else {
                refusal.into()
            }
        })?;
        if self.fault.sort == Sort::StaleRestart {
            let revision = if let Some(revision) = revision { revision } else { self.revision().await? };
            self.revisions.push(revision);
        }
        scene.state().stir();
        Ok(())
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot { namespace: self.scene.namespace.clone(), world: self.scene.state().world.clone() }
    }

    /// Waits until storm's own watches show something, and does not start the operator if it is down.
    /// Returns whether they showed it within the patience.
    async fn wait_for_world(&self, holds: impl Fn(&World) -> bool) -> bool {
        let deadline = Instant::now() + self.stage.patience();
        while !holds(&self.scene.state().world) {
            if Instant::now() > deadline {
                return false;
            }
            sleep(POLL).await;
        }
        true
    }

    /// Waits until storm's own watches have brought every object that storm has re-created.
    async fn wait_for_replacements(&self) -> Flow {
        let is_current = |entry: &Entry| !(entry.is_being_replaced || entry.is_not_restored && entry.exists);
        if !self.wait_for_world(|world| world.entries.values().all(is_current)).await {
            return Err(
                Error::failed("storm's watches do not show the objects that it has re-created").into()
            );
        }
        self.scene.state().stir();
        Ok(())
    }

    /// Kills the operator, and waits until the requests that it had sent have been answered.
    async fn stop_operator(&self) {
        self.scene.kill();
        let deadline = Instant::now() + self.stage.patience();
        while self.scene.state().in_flight > 0 && Instant::now() < deadline {
            sleep(POLL).await;
        }
    }

    async fn revision(&self) -> Result<String> {
        let list = self.stage.get("/api/v1/namespaces?limit=1").await?;
        Ok(list["metadata"]["resourceVersion"].as_str().unwrap_or_default().to_owned())
    }

    /// Removes what would cost the lab anything, or meet the next run.
    async fn clear(&self) {
        let (scene, stage) = (self.scene, self.stage);
        let is_made = |entry: &Entry| entry.exists && entry.origin >= Some(Origin::Operator);
        let left = Vec::from_iter(
            scene
                .state()
                .world
                .ours()
                .filter(|(_, entry)| is_made(entry))
                .map(|(place, entry)| (place.path(), entry.object.clone())),
        );
        for (path, object) in &left {
            // Those of Kubernetes' own controllers end by themselves.
            if object["metadata"]["finalizers"].is_array() && object["kind"] != "PersistentVolumeClaim" {
                let _ =
                    stage.call(Method::PATCH, path, MERGE, &json!({"metadata": {"finalizers": null}})).await;
            }
            let _ = stage.call(Method::DELETE, path, "", &Value::Null).await;
        }
        let deadline = Instant::now() + stage.patience() * 3;
        while !scene.is_confined
            && Instant::now() < deadline
            && scene.state().world.ours().any(|(_, entry)| is_made(entry))
        {
            sleep(POLL).await;
        }
    }
}
