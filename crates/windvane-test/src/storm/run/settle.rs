//! Waiting for a run to come to rest, and judging it there.

use std::{collections::BTreeSet, process::Stdio, time::Duration};

use tokio::time::{Instant, sleep, timeout};
use windvane::{Error, Result};

use super::{Flow, POLL, Player, QUIET, Stop};
use crate::storm::{Oracle, Settled, oracle::Finding};

/// In the baseline, which has nothing else to go by, and at the end of a run.
const LONG_QUIET: Duration = Duration::from_millis(900);
/// After the first step of a baseline, so as to see a loop of writes that is slower than that.
const LONGEST_QUIET: Duration = Duration::from_millis(2500);
/// client-go and kube-rs wait up to a minute before they list again.
const RELIST_BACKOFF: Duration = Duration::from_secs(65);
const WITHOUT_ROLES: Duration = Duration::from_millis(500);
const CHECK_EVERY: Duration = Duration::from_millis(250);

impl Player<'_> {
    /// Mends what is due to be mended, and returns how long all has been silent.
    pub(super) async fn tick(&self) -> Flow<Duration> {
        let scene = self.scene;
        sleep(POLL).await;
        if let Some(ending) = scene.ending() {
            return Err(Stop::Found(Finding::new(
                Oracle::Crash,
                format_args!("the operator ended ({ending})"),
            )));
        }
        let (is_alive, lacks_roles_since) = {
            let state = scene.state();
            (state.is_alive(), state.lacks_roles_since)
        };
        if !is_alive {
            scene.start()?;
        }
        if lacks_roles_since.is_some_and(|since| since.elapsed() > WITHOUT_ROLES) {
            self.stage.bind(&scene.namespace, true).await?;
            scene.note("storm", "the roles are restored", None);
            let mut state = scene.state();
            state.lacks_roles_since = None;
            state.stir();
        }
        let state = scene.state();
        let quiet = state.quiet_for();
        // One that polls opens no watch.
        let has_started = state.is_watching || state.has_spoken && quiet > LONG_QUIET;
        if !state.has_spoken && quiet > self.stage.patience().max(Duration::from_secs(30)) {
            return Err(Error::failed(format_args!(
                "the operator sent no request in {quiet:.0?}. It must use KUBECONFIG. Its log:\n{}",
                scene.log()
            ))
            .into());
        }
        Ok(if has_started && lacks_roles_since.is_none() { quiet } else { Duration::ZERO })
    }

    /// Waits for a silence, for at most `limit` from when the operator has started.
    pub(super) async fn rest(&self, silence: Duration, limit: Duration) -> Flow {
        let mut since = Instant::now();
        while self.tick().await? < silence && since.elapsed() < limit {
            if !self.scene.state().has_spoken {
                since = Instant::now();
            }
        }
        Ok(())
    }

    /// Waits until all is as it should be after this step, and silent.
    pub(super) async fn settle(&self) -> Flow {
        let (stage, began, patience) = (self.stage, Instant::now(), self.stage.patience());
        let is_last = self.step + 1 == stage.scenario.steps.len();
        let limit = patience * 3
            + self.baseline.map_or(Duration::ZERO, |baseline| baseline.steps[self.step].took * 3);
        let mut looked: Option<(u64, Instant)> = None;
        loop {
            let quiet = self.tick().await?;
            let (version, is_busy, backoff) = {
                let state = self.scene.state();
                let backoff = if state.expired.is_empty() { Duration::ZERO } else { RELIST_BACKOFF };
                (state.world.version, self.baseline.is_none() && state.world.is_busy(), backoff)
            };
            let silence = match self.baseline {
                None if is_busy => (patience / 3).max(LONGEST_QUIET),
                None if self.step == 0 => LONGEST_QUIET,
                Some(_) if !is_last => QUIET,
                _ => LONG_QUIET,
            };
            let is_over = quiet > patience.max(silence).max(backoff) || began.elapsed() > limit + backoff;
            let is_news = looked.is_none_or(|(seen, when)| seen != version || when.elapsed() > CHECK_EVERY);
            if !is_over && (quiet < silence || !is_news) {
                continue;
            }
            looked = Some((version, Instant::now()));
            match self.judge().await? {
                None if quiet >= silence => return Ok(()),
                _ if !is_over => {}
                Some(finding) if self.baseline.is_some() || finding.oracle == Oracle::Check => {
                    return Err(Stop::Found(finding));
                }
                finding => {
                    let finding = finding.unwrap_or_else(|| self.restlessness());
                    let never = format!(
                        "with no fault at all, step {} never settles: {}",
                        self.step + 1,
                        finding.summary
                    );
                    return Err(if self.baseline.is_some() {
                        Stop::Found(finding)
                    } else {
                        Error::invalid(never).into()
                    });
                }
            }
        }
    }

    /// What is not yet right. What can no longer come right ends the run.
    async fn judge(&self) -> Flow<Option<Finding>> {
        let (scene, stage) = (self.scene, self.stage);
        let snapshot = self.snapshot();
        if let Some(baseline) = self.baseline {
            let picture = baseline.naming.picture(&snapshot);
            if let Some(finding) = baseline.compare(self.step, &picture, self.fault) {
                return Ok(Some(finding));
            }
            if let Some(finding) = baseline.churn(self.step, &picture, self.fault, self.edits_by_hand) {
                return Err(Stop::Found(finding));
            }
        }
        for wait in &stage.scenario.steps[self.step].waits {
            if !wait.holds(snapshot.world.get(&stage.locate(&wait.target, &scene.namespace).await?)) {
                return Ok(Some(Finding::new(
                    Oracle::EndState,
                    format_args!("the wait for {} does not end", wait.target),
                )));
            }
        }
        Ok(self.check().await.err().map(|error| Finding::new(Oracle::Check, error)))
    }

    async fn check(&self) -> Result<()> {
        let (stage, namespace, step) = (self.stage, &self.scene.namespace, self.step + 1);
        let limited = async |name: &str, check: futures::future::BoxFuture<'static, Result<()>>| {
            let task = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(check));
            let verdict = async {
                timeout(stage.patience(), task).await.map_err(|_| Error::failed("it does not end"))??
            };
            verdict.await.map_err(|error: Error| error.context(name))
        };
        for (name, check) in &stage.checks {
            limited(
                name,
                check(Settled { client: stage.client.clone(), namespace: namespace.clone(), step }),
            )
            .await?;
        }
        for check in &stage.scenario.checks {
            let mut command = tokio::process::Command::new(&check.run[0]);
            command.args(check.run[1..].iter().map(|word| word.replace("{namespace}", namespace)));
            command.current_dir(&stage.scenario.folder).stdin(Stdio::null()).kill_on_drop(true);
            command
                .env("KUBECONFIG", &stage.kubeconfig)
                .env("STORM_NAMESPACE", namespace)
                .env("STORM_STEP", step.to_string());
            let run = async move {
                let output = command.output().await?;
                let said =
                    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned();
                if output.status.success() {
                    Ok(())
                } else {
                    Err(Error::failed(format_args!("{said} ({})", output.status)))
                }
            };
            limited(&check.name, Box::pin(run)).await?;
        }
        Ok(())
    }

    fn restlessness(&self) -> Finding {
        let state = self.scene.state();
        let latest = state
            .timeline
            .iter()
            .rev()
            .filter(|moment| moment.actor == "operator" && !moment.text.starts_with("get "))
            .take(10);
        let latest = BTreeSet::from_iter(
            latest.map(|moment| format!("{} ({})", moment.text, moment.status.unwrap_or_default())),
        );
        Finding::new(
            Oracle::Quiet,
            format_args!(
                "the operator does not stop: {} writes, lately {}",
                state.writes,
                Vec::from_iter(latest).join(", ")
            ),
        )
    }
}
