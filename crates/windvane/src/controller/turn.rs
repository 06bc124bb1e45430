//! Runs one pass to its end, whatever the author's code does.

use std::{any::Any, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tracing::{Instrument, Span};

use super::{Controller, Pass, Place, outcome::Outcome};
use crate::{
    Error, Key,
    cluster::{self, Fault},
    events::Severity,
    queue::{Priority, Timer},
    redact,
};

/// An object's place in the queue's running set, given up when the last holder lets go.
///
/// The thread that runs the author's code is one holder. So even when that thread is stuck past its
/// deadline, the object does not start a second time.
pub(super) struct Turn {
    controller: Arc<Controller>,
    key: Key,
    pass: Mutex<Option<Arc<Pass>>>,
    timer: Mutex<Option<Timer>>,
    place: Arc<Place>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        let own = self.pass.get_mut().as_ref().map(|pass| pass.ledger().own_writes.clone());
        self.controller.queue.finish(&self.key, &own.unwrap_or_default(), *self.timer.get_mut());
    }
}

impl Turn {
    pub fn new(controller: &Arc<Controller>, key: Key, place: Arc<Place>) -> Arc<Self> {
        Arc::new(Self {
            controller: controller.clone(),
            key,
            pass: Mutex::default(),
            timer: Mutex::default(),
            place,
        })
    }

    /// Returns `None` if there is no such object, or if another deployment of the operator leads for its namespace.
    pub async fn run(self: Arc<Self>) -> Option<Outcome> {
        let controller = &self.controller;
        if !controller.runtime.leads.lock().contains(self.key.namespace()) {
            return None;
        }
        let failures = controller.records.lock().get(&self.key).map_or(0, |record| record.failures);
        let look = async {
            let parent = controller.parent(&self.key).await?;
            if parent.is_none() {
                controller.release(&self.key).await?;
            }
            Ok::<_, Fault>(parent)
        };
        let parent = match look.await {
            Ok(parent) => parent,
            Err(fault) => {
                let outcome = Outcome::Ended(Err(fault.into()));
                self.schedule(&outcome, failures);
                return Some(outcome);
            }
        };
        let Some(parent) = parent else {
            controller.records.lock().remove(&self.key);
            return None;
        };
        let (pass, started) = (Pass::new(controller, parent, self.place.clone()), std::time::Instant::now());
        *self.pass.lock() = Some(pass.clone());
        let span = tracing::info_span!("reconcile", kind = %pass.kind(), object = %self.key);
        let conclusion = async {
            let outcome = self.isolate(&pass).await;
            self.conclude(&pass, outcome, failures).await
        };
        let outcome = redact::CURRENT.scope(pass.secrets.clone(), conclusion.instrument(span)).await;
        controller.runtime.metrics.passed(&controller.name, &outcome, started.elapsed());
        if let Some(observer) = &controller.runtime.observer {
            observer(pass.kind(), &self.key, (&outcome).into());
        }
        Some(outcome)
    }

    /// Runs the author's code on a pooled thread of its own, where not even a blocking call or an
    /// endless loop can hold up the watches or other objects.
    async fn isolate(self: &Arc<Self>, pass: &Arc<Pass>) -> Outcome {
        let _end = pass.over.drop_guard_ref();
        let (turn, runtime, over) =
            (self.clone(), self.controller.runtime.authors.clone(), pass.over.clone());
        let step =
            redact::CURRENT.scope(pass.secrets.clone(), pass.clone().step().instrument(Span::current()));
        let step = self.controller.runtime.fence.guard(cluster::UNTIL.scope(over.clone(), step));
        let thread = self.controller.runtime.authors.spawn_blocking(move || {
            let _turn = turn;
            runtime.block_on(over.run_until_cancelled(step))
        });
        let limit: Duration = self.controller.runtime.settings.reconcile_timeout;
        let error = match tokio::time::timeout(limit, thread).await {
            Ok(Ok(Some(outcome))) => return outcome,
            Ok(Err(error)) if error.is_panic() => {
                Error::failed(format_args!("panicked: {}", panic_text(&*error.into_panic())))
                    .with_reason("Panicked")
            }
            _ => Error::failed(format_args!("took longer than {limit:?}")).with_reason("TimedOut"),
        };
        Outcome::Ended(Err(error))
    }

    async fn conclude(&self, pass: &Pass, mut outcome: Outcome, failures: u32) -> Outcome {
        // Timers are set before the status shows, so that a test may then move the clock.
        self.schedule(&outcome, failures);
        if self.controller.outline.own.is_some()
            && !matches!(outcome, Outcome::Released | Outcome::Unclaimed)
            && let Err(fault) = pass.report(&outcome.findings(failures)).await
        {
            let is_refused = matches!(fault.code(), Some(400 | 413 | 422 | 500));
            outcome = Outcome::Ended(Err(Error::failed(fault).context("cannot save the status")));
            self.schedule(&outcome, failures);
            if is_refused {
                pass.discard_draft();
                let _ = pass.report(&outcome.findings(failures)).await;
            }
        }

        let trouble =
            outcome.trouble(failures).map(|error| (error.reason(), pass.presentable(&error.to_string())));
        let subscriptions = std::mem::take(&mut pass.ledger().subscriptions);
        let mut records = self.controller.records.lock();
        let record = records.entry(self.key.clone()).or_default();
        match &trouble {
            Some((reason, message)) if record.trouble.as_ref() != Some(message) => {
                tracing::warn!(reason, "{message}");
                if !pass.has_reported(message) {
                    pass.post_event(Severity::Warning, reason, message);
                }
            }
            _ => tracing::debug!(?outcome, "reconciled"),
        }
        record.trouble = trouble.map(|(_, message)| message);
        // A failed pass may have stopped short of what the last whole one read, so both are kept.
        if outcome.is_failure() {
            record.since_failing = subscriptions;
        } else {
            (record.subscriptions, record.since_failing) = (subscriptions, Vec::new());
        }
        outcome
    }

    fn schedule(&self, outcome: &Outcome, failures: u32) {
        let Controller { runtime, records, .. } = &*self.controller;
        let alarm = self.pass.lock().as_ref().and_then(|pass| pass.ledger().alarm);
        let alarm = alarm.map(|time| Timer { due: runtime.clock.at(time), priority: Priority::Urgent });
        let timer = outcome.timer(failures, &runtime.clock, runtime.settings.resync);
        *self.timer.lock() = timer.into_iter().chain(alarm).min_by_key(|timer| timer.due);
        let failures = if outcome.is_failure() { failures.saturating_add(1) } else { 0 };
        records.lock().entry(self.key.clone()).or_default().failures = failures;
    }
}

pub(crate) fn panic_text(payload: &(dyn Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("(no message)")
}
