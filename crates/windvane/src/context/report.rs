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
    /// If the status type does not survive a round trip through JSON.
    pub fn status<T>(&self, change: impl FnOnce(&mut A::Status) -> T) -> T
    where
        A: WritesStatus,
    {
        let mut draft = self.site.pass.draft.lock();
        let mut status =
            A::Status::deserialize(&draft.fields).expect("the status type decodes what it encodes");
        let result = change(&mut status);
        draft.fields = to_map(&status).expect("the status type encodes as a JSON object");
        result
    }

    /// Sets a condition of the author's own. It stays until it is set again or removed.
    ///
    /// # Panics
    ///
    /// For `Ready`, `Reconciling`, `Stalled` and `Paused`, which follow from how the pass ends.
    pub fn condition(&self, type_: &str, holds: bool, reason: &str, message: impl Display)
    where
        A: WritesStatus,
    {
        self.remove_condition(type_);
        let mut draft = self.site.pass.draft.lock();
        draft.withdrawn.retain(|withdrawn| withdrawn != type_);
        draft.findings.push(Finding::new(type_, holds, reason, &message.to_string()));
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
    /// taken on an old spec or an old status. The pass is then run again.
    pub async fn checkpoint(&self) -> Result<()>
    where
        A: WritesStatus,
    {
        self.site.pass.checkpoint().await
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
