//! A campaign from start to end: set-up, baseline, faults, report.

use std::{fs, net::TcpListener, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;
use tokio::time::{Instant, sleep};
use windvane::{Error, Result, kube::ResourceExt};

use super::{
    Failure, Outcome, Progress, Replay, Report, Run, Scenario, Site, Storm,
    baseline::Baseline,
    fault::{self, Fault, Sort},
    invent,
    oracle::Finding,
    run::{Record, play},
    scene::private_home,
    stage::{CAMPAIGN_LABEL, Stage},
    subject::{self, Life, Setting},
};

/// Runs mostly wait, so there are more of them than cores.
const RUNS_PER_CORE: usize = 3;
/// So that a time in whole seconds differs between the two runs of the baseline.
const STAGGER: Duration = Duration::from_millis(1100);
const LOG_LINES: usize = 60;

struct Campaign {
    stage: Arc<Stage>,
    is_confined: bool,
    progress: Progress,
    replay: Replay,
    report: Mutex<Report>,
    /// How many runs are planned so far.
    total: usize,
}

/// `outlived` is whether the lab goes on afterwards.
pub(super) async fn run(storm: Storm, scenario: Scenario, site: Site, outlived: bool) -> Result<Report> {
    let began = Instant::now();
    let only = storm.only.iter().map(|list| fault::parse_list(list)).collect::<Result<Vec<_>>>()?.concat();
    subject::check_env(&scenario.env)?;
    let mut stage = Stage::new(&site, scenario, storm.subject, storm.checks, storm.seed).await?;
    let prepared = prepare(&mut stage).await;
    let stage = Arc::new(stage);
    let mut campaign = Campaign {
        is_confined: !stage.scenario.alone,
        progress: storm.progress,
        replay: storm.replay.unwrap_or(Box::new(|seed, fault| format!("seed {seed}, fault {fault}"))),
        report: Mutex::new(Report {
            operator: stage.subject.name(),
            seed: stage.seed,
            steps: stage.scenario.steps.iter().map(|step| step.action.to_string()).collect(),
            ..Report::default()
        }),
        stage: stage.clone(),
        total: 2,
    };
    let conducted = match prepared {
        Ok(_webhooks) => campaign.conduct(&only, storm.sample).await,
        Err(error) => Err(error),
    };
    if outlived {
        stage.clear().await;
    }
    let scrub = stage.scrubber();
    conducted.map_err(|error| {
        let mut message = error.to_string();
        scrub(&mut message);
        Error::failed(message)
    })?;
    let mut report = campaign.report.into_inner();
    report.seconds = began.elapsed().as_secs_f64();
    report.scrub(scrub);
    Ok(report)
}

/// Returns the copy of the operator that serves its webhooks, as a second replica would.
async fn prepare(stage: &mut Stage) -> Result<Option<(Life, TempDir)>> {
    let (home, address) = (stage.id.clone(), TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string());
    let mut manifests = stage.subject.manifests(&home, &address)?;
    let has_webhooks = manifests.as_ref().is_some_and(windvane::Manifests::has_webhooks);
    for configuration in manifests.iter_mut().flat_map(|manifests| &mut manifests.objects) {
        configuration.labels_mut().insert(CAMPAIGN_LABEL.into(), home.clone());
        for hook in configuration
            .data
            .get_mut("webhooks")
            .and_then(|hooks| hooks.as_array_mut())
            .into_iter()
            .flatten()
        {
            hook["namespaceSelector"] = json!({"matchLabels": {CAMPAIGN_LABEL: home}});
        }
    }
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": stage.metadata(&home)});
    stage.act(&super::scenario::Action::Apply(vec![namespace]), "").await?;
    stage.set_up(manifests).await.map_err(|error| error.context("cannot set the lab up"))?;
    let webhooks = if has_webhooks { Some(serve_webhooks(stage, &address).await?) } else { None };
    stage.await_collector(&home).await?;
    if stage.scenario.steps.is_empty() {
        stage.add_namespace(&home).await?;
        stage.scenario.steps = invent::steps(stage, &stage.scenario.samples, &home).await?;
    }
    Ok(webhooks)
}

async fn serve_webhooks(stage: &Stage, address: &str) -> Result<(Life, TempDir)> {
    let folder = private_home()?;
    fs::copy(&stage.kubeconfig, folder.path().join(".kube/config"))?;
    let setting = Setting {
        home: folder.path(),
        namespace: &stage.id,
        env: &stage.scenario.env,
        webhooks: Some(address),
    };
    let (mut life, deadline) = (stage.subject.start(&setting)?, Instant::now() + Duration::from_secs(60));
    while !subject::log(folder.path()).contains("serving webhooks") {
        if life.ending().is_some() || Instant::now() > deadline {
            return Err(Error::failed(format_args!(
                "the webhooks do not start:\n{}",
                subject::log(folder.path())
            )));
        }
        sleep(Duration::from_millis(50)).await;
    }
    Ok((life, folder))
}

impl Campaign {
    async fn conduct(&mut self, only: &[Fault], sample: Option<usize>) -> Result<()> {
        let Some(baseline) = self.learn().await? else { return Ok(()) };
        let (stage, mut rng) = (&self.stage, fastrand::Rng::with_seed(self.stage.seed));
        let mut faults = fault::select(fault::plan(&baseline, &mut rng), only);
        let has_no_occasion =
            |sort: Sort| sort.is_lifecycle() && !faults.iter().any(|fault| fault.sort == sort);
        if let Some(wanted) = only.iter().find(|wanted| has_no_occasion(wanted.sort)) {
            return Err(Error::invalid(format_args!(
                "this scenario gives no occasion for {wanted}, which needs {}",
                if wanted.sort == Sort::Foreground {
                    "a `delete` step"
                } else {
                    "a step after which all is ready"
                }
            )));
        }
        let is_off = |fault: &Fault| {
            stage.scenario.exemptions.iter().any(|exemption| {
                let is_for_everything =
                    exemption.kind.is_none() && exemption.name.is_none() && exemption.field.is_none();
                is_for_everything && exemption.names(fault)
            })
        };
        faults.retain(|fault| !is_off(fault));
        let is_about_a_watch = |fault: &&Fault| matches!(fault.sort, Sort::WatchLag | Sort::WatchSkip);
        if let Some(fault) =
            faults.iter().filter(is_about_a_watch).find(|fault| !baseline.watched.contains(&fault.target))
        {
            let watched = Vec::from_iter(baseline.watched.iter().cloned()).join(", ");
            return Err(Error::invalid(format_args!(
                "{fault} names no watch of the operator's, which are: {watched}"
            )));
        }
        if let Some(count) = sample {
            faults = fault::sample(faults, count, &mut rng);
        }
        self.total += faults.len();

        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let usual = if stage.has_nodes { 2 } else { cores * RUNS_PER_CORE };
        let at_once = if self.is_confined { stage.scenario.parallel.map_or(usual, usize::from) } else { 1 };
        let attempts = stream::iter(&faults).map(|fault| self.attempt(fault, &baseline));
        attempts.buffer_unordered(at_once).try_collect::<()>().await?;

        let report = self.report.get_mut();
        if report.failures.is_empty() && report.runs.iter().all(|run| run.struck == 0) {
            return Err(Error::invalid(
                "no fault has struck: this scenario gives no occasion for those that were asked for",
            ));
        }
        let place = |name: &str| faults.iter().position(|fault| fault.to_string() == name);
        report.runs.sort_by_key(|run| place(&run.fault));
        report.failures.sort_by_key(|failure| (failure.step, place(&failure.run)));
        report.exemptions = baseline.exemptions.iter().map(ToString::to_string).collect();
        if baseline.steps.iter().all(|step| !step.is_sound || step.is_cleared) {
            let troubled = baseline.steps.iter().rev().find_map(|step| step.troubled.as_deref());
            report.exemptions.push(format!(
                "everything, from child-deleted, child-edited, watch-skip, restore, orphan: after no step is all ready{}",
                troubled
                    .map(|it| format!(". {it} is not: if it needs pods to run, use a lab with nodes"))
                    .unwrap_or_default()
            ));
        }
        if !baseline.steps.iter().any(|step| step.is_deletion) {
            report.exemptions.push("everything, from foreground: no step is a `delete`".to_owned());
        }
        let chance = baseline.chance.iter().flat_map(|(label, paths)| {
            paths.iter().map(move |path| format!("{label}, its {}", path.join(".")))
        });
        report.chance = chance.collect();
        // A few faults would not show what the others need.
        report.unused_permissions = stage.permissions.unused().filter(|_| only.is_empty());
        Ok(())
    }

    /// `None` if the operator fails even with no fault.
    async fn learn(&mut self) -> Result<Option<Baseline>> {
        let mut disagreement = None;
        loop {
            let (began, stage, is_confined) = (Instant::now(), &self.stage, self.is_confined);
            let run = async |delay| {
                sleep(delay).await;
                play(stage, is_confined, &Fault::NONE, None).await
            };
            let (one, other) = match is_confined {
                true => tokio::join!(run(Duration::ZERO), run(STAGGER)),
                false => (run(Duration::ZERO).await, run(Duration::ZERO).await),
            };
            if is_confined
                && [&one, &other].iter().any(|run| run.as_ref().is_ok_and(|record| record.has_strayed))
            {
                self.is_confined = false;
                continue;
            }
            let (one, other) = (one?, other?);
            let learned = match (&one.finding, &other.finding) {
                (Some(found), Some(_)) => Ok((None, Some(found.clone()))),
                (None, None) => Baseline::learn(stage, &one, &other).map(|baseline| {
                    let left = baseline.leftovers();
                    (Some(baseline), left)
                }),
                (Some((_, found)), None) | (None, Some((_, found))) => Err(Error::invalid(format_args!(
                    "with no fault at all, one run of two fails: {}",
                    found.summary
                ))),
            };
            let (baseline, found) = match learned {
                Err(error) if disagreement.is_some() => return Err(error),
                Err(error) => {
                    disagreement = Some(error);
                    continue;
                }
                Ok(learned) => learned,
            };
            let has_checks = !stage.checks.is_empty() || !stage.scenario.checks.is_empty();
            if found.is_none() && !one.has_written && !has_checks {
                return Err(Error::invalid(format_args!(
                    "with no fault at all, the operator writes nothing that the server takes, so there is nothing to judge. If its work is outside the cluster, add a check. Its log:\n{}",
                    tail(&one.log)
                )));
            }
            self.report.lock().is_one_at_a_time = !is_confined;
            self.conclude(
                "baseline 1",
                "no fault",
                began,
                0,
                found.map(|found| (Fault::NONE, found, one)),
                Outcome::Passed,
            );
            self.conclude("baseline 2", "no fault", began, 0, None, Outcome::Passed);
            return Ok(baseline);
        }
    }

    /// A failure counts once it has come again: with the fault in that step alone, or else as it was.
    async fn attempt(&self, fault: &Fault, baseline: &Baseline) -> Result<()> {
        let began = Instant::now();
        let first = play(&self.stage, self.is_confined, fault, Some(baseline)).await?;
        let (mut failure, mut outcome) = (None, Outcome::Passed);
        if let Some((step, finding)) = &first.finding {
            outcome = Outcome::Unconfirmed { summary: format!("step {}: {}", step + 1, finding.summary) };
            let culprit =
                (0..=*step).rfind(|step| fault.strikes_in(*step)).filter(|_| fault.sort != Sort::None);
            let narrowed = culprit
                .map(|step| Fault { steps: vec![step], ..fault.clone() })
                .filter(|narrowed| narrowed != fault);
            for fault in narrowed.into_iter().chain([fault.clone()]) {
                let again = play(&self.stage, self.is_confined, &fault, Some(baseline)).await?;
                if let Some(found) = again.finding.clone() {
                    failure = Some((fault, found, again));
                    break;
                }
            }
        } else if first.struck == 0 && fault.sort != Sort::None {
            outcome = Outcome::Missed;
        }
        if let Some((_, (step, finding), _)) = failure.as_ref().filter(|_| fault.sort == Sort::None) {
            let detail =
                finding.differences.first().map(|difference| format!(" ({difference})")).unwrap_or_default();
            return Err(Error::invalid(format_args!(
                "with no fault at all, step {} does not repeat: {}{detail}. Add a `wait`, or an exemption",
                step + 1,
                finding.summary
            )));
        }
        self.conclude(&fault.to_string(), &fault.meaning(), began, first.struck, failure, outcome);
        Ok(())
    }

    fn conclude(
        &self,
        name: &str,
        meaning: &str,
        began: Instant,
        struck: usize,
        failure: Option<(Fault, (usize, Finding), Record)>,
        outcome: Outcome,
    ) {
        let mut report = self.report.lock();
        let outcome = if failure.is_some() { Outcome::Failed } else { outcome };
        report.failures.extend(failure.map(|(fault, (step, finding), record)| Failure {
            run: name.to_owned(),
            fault: fault.to_string(),
            meaning: fault.meaning(),
            step: step + 1,
            oracle: finding.oracle,
            summary: finding.summary,
            differences: finding.differences,
            replay: (self.replay)(self.stage.seed, &fault.to_string()),
            timeline: record.timeline,
            log: tail(&record.log),
        }));
        let run = Run {
            fault: name.to_owned(),
            meaning: meaning.to_owned(),
            outcome,
            struck,
            seconds: began.elapsed().as_secs_f64(),
        };
        (self.progress)(&run, report.runs.len() + 1, self.total);
        report.runs.push(run);
    }
}

fn tail(log: &str) -> String {
    let lines = Vec::from_iter(log.lines());
    lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
}
