//! One turn of one object: what it has read and written so far.

use std::{cell::RefCell, collections::HashSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::{api::PropagationPolicy, core::ObjectMeta};
use parking_lot::{Mutex, MutexGuard, ReentrantMutex};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{
    Controller, Place,
    report::{Draft, is_new},
};
use crate::{
    Error, Key, Kind, Result,
    cache::{Revision, Stored, Subscription},
    cluster::{Call, Cluster, Fault},
    context::{ChildRead, Listed},
    events::Severity,
    queue::Waker,
    redact::Redactor,
};

pub(crate) struct Pass {
    pub controller: Arc<Controller>,
    /// The parent as the pass began with it.
    pub parent: Arc<Stored>,
    pub meta: ObjectMeta,
    /// Whether the parent has never been reconciled.
    pub is_new: bool,
    /// Whether the finalizer and the deletion marker are known to be in place. Held while they are written.
    pub(super) is_deletion_guarded: tokio::sync::Mutex<bool>,
    pub waker: Waker,
    /// Every secret that the pass has seen, and those among them that it generated or keeps.
    pub secrets: Arc<Redactor>,
    pub credentials: Redactor,
    /// Never held while the author's code runs, or a stuck pass would hold up whoever saves it.
    pub draft: Mutex<Draft>,
    /// Held, and borrowed, while the author's code changes its part of the draft.
    pub editing: ReentrantMutex<RefCell<()>>,
    /// The parent as our own writes have left it. Held across each, so that they take turns.
    pub latest: tokio::sync::Mutex<Arc<Stored>>,
    /// Set when the author's code has had its time, though a blocked thread may still be in it.
    pub over: CancellationToken,
    pub place: Arc<Place>,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
pub(crate) struct Ledger {
    pub subscriptions: Vec<Subscription>,
    pub own_writes: Vec<Revision>,
    /// What was read by name, to be read afresh before anything is destroyed.
    pub inputs: Vec<Input>,
    pub lists: Vec<Listed>,
    pub child_reads: Vec<ChildRead>,
    /// The UIDs of the objects that this reconcile has deleted or evicted.
    pub deleted: HashSet<Box<str>>,
    /// Why an object was left out of a list, if one was.
    pub left_out: Option<String>,
    /// The mirrors, by address, in which it follows its children already.
    pub followed: HashSet<usize>,
    /// Children that were applied or kept: the cluster's URL, the kind at any version, and the key.
    pub wanted: HashSet<(Arc<str>, String, Key)>,
    /// The run-time kinds of the children that were kept.
    pub kept_run_time_kinds: Vec<Kind>,
    /// See [`Lineage`](crate::child::Lineage) for these two.
    pub second_owner_uid: Option<String>,
    pub deletion_policy: Option<PropagationPolicy>,
    /// Whether `cleanup` has asked to delete a child that the orphan policy keeps.
    pub has_spared_child: bool,
    /// What to report about a child that was not repaired, because another controller keeps changing it.
    pub contention: Option<Error>,
    /// Whether the server has said that the parent is still there.
    pub is_alive: bool,
    /// Applies that have failed or not yet ended.
    pub unsettled: usize,
    pub stance: crate::Stance,
    /// The latest time at which to run again, however the pass ends.
    pub alarm: Option<Timestamp>,
}

#[derive(Clone)]
pub(crate) struct Input {
    pub cluster: Arc<Cluster>,
    pub kind: Kind,
    pub key: Key,
    pub seen: Option<Revision>,
}

impl Pass {
    pub(super) fn new(controller: &Arc<Controller>, parent: Arc<Stored>, place: Arc<Place>) -> Arc<Self> {
        let Controller { outline, queue, .. } = &**controller;
        Arc::new(Self {
            waker: Waker { queue: queue.clone(), key: parent.key.clone() },
            draft: Mutex::new(Draft::new(outline.own.map(|own| own.status), &parent)),
            meta: parent.meta(),
            is_new: is_new(&parent),
            is_deletion_guarded: false.into(),
            latest: parent.clone().into(),
            editing: ReentrantMutex::default(),
            secrets: Arc::default(),
            credentials: Redactor::default(),
            over: CancellationToken::new(),
            place,
            ledger: Mutex::default(),
            controller: controller.clone(),
            parent,
        })
    }

    pub fn kind(&self) -> &Kind {
        &self.controller.outline.kind
    }

    /// One of the parent's annotations.
    pub fn annotation(&self, name: &str) -> Option<&str> {
        self.meta.annotations.as_ref()?.get(name).map(String::as_str)
    }

    pub fn home(&self) -> &Arc<Cluster> {
        &self.controller.runtime.cluster
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock()
    }

    pub fn hold(&self, subscription: Subscription) {
        self.ledger().subscriptions.push(subscription);
    }

    /// Runs the parent again no later than `time`, however this reconcile ends.
    pub fn wake_by(&self, time: Timestamp) {
        let alarm = &mut self.ledger().alarm;
        *alarm = Some(alarm.map_or(time, |earlier| earlier.min(time)));
    }

    pub fn wake_after(&self, delay: Duration) {
        self.wake_by(self.controller.runtime.clock.now().saturating_add(delay).unwrap_or(Timestamp::MAX));
    }

    /// Every write that an author asks for starts with this.
    pub fn check_running(&self) -> Result<()> {
        match self.over.is_cancelled() {
            true => Err(Error::failed("this reconcile has ended, and may write no more")),
            false => Ok(()),
        }
    }

    pub fn post_event(&self, severity: Severity, reason: &str, note: &str) {
        self.controller.runtime.events.post(
            self.kind(),
            &self.parent,
            severity,
            reason,
            self.secrets.scrub(note),
        );
    }

    /// Sets one part of the parent, if it is still as in `latest`, which is then moved on.
    pub async fn swap(&self, latest: &mut Arc<Stored>, path: &str, value: Value) -> Result<(), Fault> {
        let mut call = Call::get(self.kind(), &latest.key);
        if path == "/status" {
            call = call.segment("status");
        }
        let patch = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": latest.version.to_string()},
            {"op": "add", "path": path, "value": value},
        ]);
        *latest = self.home().write(&latest.key, call.json_patch(&patch)).await?;
        self.ledger().own_writes.push(latest.revision());
        Ok(())
    }

    /// The error for a write to the parent that must not be retried on a newer version.
    pub fn lost_race(&self, fault: Fault) -> Error {
        match fault.code() {
            Some(404 | 409) => Error::stale(format_args!("{} {}", self.kind(), self.parent.key)),
            _ => fault.into(),
        }
    }
}
