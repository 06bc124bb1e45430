//! Which of the author's methods a parent needs, and the SDK's finalizer on the parent.

use std::sync::Arc;

use serde_json::json;

use super::{Pass, outcome::Outcome};
use crate::{Error, Next, PAUSED_ANNOTATION, Result, Stance, context::Site, error::Class, events::Severity};

impl Pass {
    /// Runs the author's code, and what must come before and after it.
    pub(super) async fn step(self: Arc<Self>) -> Outcome {
        if self.parent.deleting && !self.is_held() {
            return Outcome::Released;
        }
        match self.claim().await {
            Ok(true) => {}
            Ok(false) => return Outcome::Unclaimed,
            Err(error) => {
                if error.class != Class::Stale {
                    let message = format!("cannot take it over from another shard: {error}");
                    tracing::warn!("{message}");
                    self.post_event(Severity::Warning, "Unclaimed", &message);
                }
                return Outcome::Unclaimed;
            }
        }
        if self.annotation(PAUSED_ANNOTATION).is_some_and(|paused| paused.eq_ignore_ascii_case("true")) {
            return Outcome::Paused;
        }
        if self.parent.deleting {
            return self.finalize().await.transpose().map_or(Outcome::Released, Outcome::Ended);
        }
        Outcome::Ended(self.controller.reconciler.reconcile(self.clone()).await)
    }

    /// Does what the SDK owes a parent before the author's `reconcile` runs.
    pub async fn before_reconcile(self: &Arc<Self>) -> Result<()> {
        self.find_second_owner().await?;
        if self.controller.outline.has_cleanup || self.has_our_finalizer() {
            self.guard_deletion().await?;
        } else if self.has_previous_finalizer() {
            self.set_finalizer(false).await?;
        }
        Site::home(self).adopt_from_previous_operator().await
    }

    /// Does what the SDK owes a parent after the author's `reconcile` has returned `result`.
    pub async fn after_reconcile(self: &Arc<Self>, result: Result<Next>) -> Result<Next> {
        let site = Site::home(self);
        match (result, site.adopt_children().await) {
            (Ok(next), Ok(())) => site.report_contention(next),
            (Ok(_), Err(error)) => Err(error),
            (Err(error), Ok(())) => Err(error),
            (Err(error), Err(cause)) => {
                // The author's error is the one to report, but an invalid object would not be retried by itself.
                tracing::debug!("cannot adopt the children yet: {cause}");
                site.retry_adoption();
                Err(error)
            }
        }
    }

    /// Whether a deleted parent is waiting for this operator.
    fn is_held(&self) -> bool {
        self.has_our_finalizer()
            || self.has_previous_finalizer() && self.controller.reconciler.stance(self) != Stance::Aloof
    }

    fn finalizer(&self) -> String {
        format!("windvane.dev/{}", self.home().server.operator)
    }

    pub(super) fn has_our_finalizer(&self) -> bool {
        self.meta.finalizers.as_ref().is_some_and(|all| all.contains(&self.finalizer()))
    }

    fn has_previous_finalizer(&self) -> bool {
        let previous = &self.controller.runtime.previous;
        self.meta.finalizers.iter().flatten().any(|name| previous.finalizers.contains(name))
    }

    /// Adds or removes the SDK's finalizer. The same write removes those of the previous operator, so that a parent
    /// which needs a cleanup is never without a finalizer.
    pub(super) async fn set_finalizer(&self, present: bool) -> Result<()> {
        let mut latest = self.latest.lock().await;
        let ours = self.finalizer();
        let before = latest.meta().finalizers.unwrap_or_default();
        let mut after =
            self.controller.runtime.previous.remove_finalizers(&before).unwrap_or_else(|| before.clone());
        if !present {
            after.retain(|finalizer| *finalizer != ours);
        } else if !after.contains(&ours) {
            self.check_may_mark("a child outside the parent's namespace needs a finalizer")?;
            after.push(ours);
        }
        if after == before {
            return Ok(());
        }
        self.check_running()?;
        self.swap(&mut latest, "/metadata/finalizers", json!(after))
            .await
            .map_err(|fault| self.lost_race(fault))
    }

    pub fn check_may_mark(&self, why: &str) -> Result<()> {
        match self.controller.outline.may_mark_parent() {
            true => Ok(()),
            false => Err(Error::invalid(format_args!(
                "{why}, and a foreign parent is written to only if its reconciler has a `cleanup` method"
            ))),
        }
    }
}
