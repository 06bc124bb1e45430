//! Status, conditions and events.

use std::fmt::Display;

use serde::Deserialize;

use super::Context;
use crate::{
    Result,
    controller::{Finding, PAUSED, READY, RECONCILING, STALLED},
    events::Severity,
    reconciler::WritesStatus,
    status::to_map,
};

impl<A> Context<A> {
    /// Reads or changes the author's part of the status, which starts as it is stored.
    ///
    /// It is saved once, when the pass ends, however it ends, and only if it differs.
    ///
    /// # Panics
    ///
    /// If it is called inside itself, or the status type does not survive a round trip through JSON.
    pub fn status<T>(&self, change: impl FnOnce(&mut A::Status) -> T) -> T
    where
        A: WritesStatus,
    {
        let pass = &self.site.pass;
        let editing = pass.editing.lock();
        let _once = editing.try_borrow_mut().expect("`cx.status` is not called inside `cx.status`");
        let fields = pass.draft.lock().fields.clone();
        let mut status = A::Status::deserialize(fields).expect("the status type decodes what it encodes");
        let result = change(&mut status);
        pass.draft.lock().fields = to_map(&status).expect("the status type encodes as a JSON object");
        result
    }

    /// Sets a condition of the author's own: `true`, `false`, or `None` for `Unknown`. It stays until it is set
    /// again or removed.
    ///
    /// # Panics
    ///
    /// For `Ready`, `Reconciling`, `Stalled` and `Paused`, which follow from how the pass ends.
    pub fn condition(&self, type_: &str, holds: impl Into<Option<bool>>, reason: &str, message: impl Display)
    where
        A: WritesStatus,
    {
        let finding = Finding::new(type_, holds, reason, &message.to_string());
        self.remove_condition(type_);
        let mut draft = self.site.pass.draft.lock();
        draft.withdrawn.retain(|withdrawn| withdrawn != type_);
        draft.findings.push(finding);
    }

    /// Removes a condition of the author's own.
    ///
    /// # Panics
    ///
    /// As [`condition`](Self::condition).
    pub fn remove_condition(&self, type_: &str)
    where
        A: WritesStatus,
    {
        assert!(
            ![READY, RECONCILING, STALLED, PAUSED].contains(&type_),
            "the {type_} condition is set by what `reconcile` returns"
        );
        let mut draft = self.site.pass.draft.lock();
        draft.findings.retain(|finding| finding.type_ != type_);
        draft.withdrawn.push(type_.to_owned());
    }

    /// Saves the status now, before a step that can't be undone.
    ///
    /// It fails if the parent has changed in any way since this pass began, so the step is never
    /// taken on an old spec or an old status. What it would have saved is then dropped, and
    /// the pass is run again.
    pub async fn checkpoint(&self) -> Result<()>
    where
        A: WritesStatus,
    {
        self.site.pass.checkpoint().await
    }

    /// Sets an annotation on the parent now: for a fact that protects data, such as which migration has run.
    ///
    /// A restore from a backup keeps annotations, and drops the status. Whoever may edit the parent can change the
    /// annotation too. The object that `reconcile` was given does not show it; the next reconcile's does.
    ///
    /// Nothing is sent if the annotation has this value. Otherwise the call fails if the parent has changed since the
    /// reconcile began, and the reconcile starts over.
    pub async fn remember(&self, name: &str, value: &str) -> Result<()> {
        self.site.pass.check_may_mark("`cx.remember` sets an annotation")?;
        self.site.pass.annotate(name, Some(value)).await
    }

    /// Removes an annotation that [`remember`](Self::remember) has set.
    pub async fn forget(&self, name: &str) -> Result<()> {
        self.site.pass.check_may_mark("`cx.forget` removes an annotation")?;
        self.site.pass.annotate(name, None).await
    }

    /// Posts a `Normal` event about the parent, in the background. It cannot fail the reconcile.
    pub fn event(&self, reason: &str, note: impl Display) {
        self.site.pass.post_event(Severity::Normal, reason, &note.to_string());
    }

    /// As [`event`](Self::event), but a `Warning`. A failed reconcile posts one by itself.
    pub fn warning(&self, reason: &str, note: impl Display) {
        self.site.pass.post_event(Severity::Warning, reason, &note.to_string());
    }

    /// Masks a secret in this pass's logs, events and conditions. The values of the Secrets that
    /// it reads or applies are masked already.
    pub fn conceal(&self, secret: impl AsRef<[u8]>) {
        self.site.pass.secrets.learn(secret.as_ref());
    }
}
