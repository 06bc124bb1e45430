//! Which of the author's methods a parent needs, and the marks that the SDK keeps on the parent.

use std::{collections::BTreeSet, sync::Arc};

use kube::core::GroupVersionKind;
use serde_json::json;

use super::{Pass, outcome::Outcome};
use crate::{
    Error, Kind, Next, PAUSED_ANNOTATION, Result, child::Marks, context::Site, error::Class, events::Severity,
};

impl Pass {
    /// Runs the author's code, and what must come before and after it.
    pub(super) async fn step(self: Arc<Self>) -> Outcome {
        let is_held = self.meta.finalizers.iter().any(|all| all.contains(&self.finalizer()));
        if self.parent.deleting && !is_held {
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
        Outcome::Ended(self.controller.reconciler.reconcile(Site::home(&self)).await)
    }

    /// Returns what it is waiting for, if anything.
    async fn finalize(self: &Arc<Self>) -> Result<Option<Next>> {
        if self.controller.outline.has_cleanup
            && let waiting @ Next::Wait { .. } = self.controller.reconciler.cleanup(Site::home(self)).await?
        {
            return Ok(Some(waiting));
        }
        Site::home(self).sweep().await?;
        self.set_finalizer(false).await.map(|()| None)
    }

    fn finalizer(&self) -> String {
        format!("windvane.dev/{}", self.home().server.operator)
    }

    pub async fn set_finalizer(&self, present: bool) -> Result<()> {
        let mut latest = self.latest.lock().await;
        let (ours, mut all) = (self.finalizer(), latest.meta().finalizers.unwrap_or_default());
        if all.contains(&ours) == present {
            return Ok(());
        }
        self.check_may_mark("a child outside the parent's namespace needs a finalizer")?;
        all.retain(|finalizer| *finalizer != ours);
        all.extend(present.then_some(ours));
        self.swap(&mut latest, "/metadata/finalizers", json!(all))
            .await
            .map_err(|fault| self.lost_race(fault))
    }

    /// The annotation that lists the run-time kinds of a parent's children, since no type does.
    fn kinds_annotation(&self) -> String {
        format!("kinds.windvane.dev/{}", self.home().server.operator)
    }

    /// Notes a run-time kind on the parent, before the first child of that kind is made.
    pub async fn record_kind(&self, kind: &Kind) -> Result<()> {
        let mut latest = self.latest.lock().await;
        let mut annotations = latest.meta().annotations.unwrap_or_default();
        let listed = annotations.entry(self.kinds_annotation()).or_default();
        let name = format!("{}/{kind}", kind.resource().api_version);
        let mut kinds: BTreeSet<&str> = listed.split_terminator(',').collect();
        if !kinds.insert(&name) {
            return Ok(());
        }
        self.check_may_mark("a child of a run-time kind is noted in an annotation")?;
        *listed = Vec::from_iter(kinds).join(",");
        self.swap(&mut latest, "/metadata/annotations", json!(annotations))
            .await
            .map_err(|fault| self.lost_race(fault))
    }

    pub async fn recorded_kinds(&self) -> Vec<GroupVersionKind> {
        let marks = Marks::of(&*self.latest.lock().await);
        let listed = marks.get(&self.kinds_annotation()).unwrap_or_default().split(',');
        listed
            .filter_map(|name| name.rsplit_once('/'))
            .map(|(version, kind)| crate::kind::gvk(version, kind))
            .collect()
    }

    fn check_may_mark(&self, why: &str) -> Result<()> {
        self.check_running()?;
        match self.controller.outline.may_mark_parent() {
            true => Ok(()),
            false => Err(Error::invalid(format_args!(
                "{why}, and a foreign parent is written to only if its reconciler has a `cleanup` method"
            ))),
        }
    }
}
