//! Saves a pass's status: the author's fields and conditions with the SDK's, and only if they differ.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::Status;
use serde_json::{Value, json};

use super::{
    Pass,
    outcome::{Finding, PAUSED, READY},
};
use crate::{
    Key, Kind, Result, Stance,
    cache::Stored,
    child::{Marks, ParentRecord},
    cluster::Fault,
    names,
    status::{JsonMap, StatusCodec, parse_condition},
};

/// The API allows 32 KiB, but a message is there to be read, and stands in two conditions.
const MAX_MESSAGE: usize = 4096;
const MAX_CONFLICTS: usize = 8;
/// How many run-once children are remembered besides those that the pass asked for.
const RAN_ONCE_HISTORY: usize = 16;

/// The status that a pass is putting together.
#[derive(Default)]
pub(crate) struct Draft {
    /// The author's fields as they are stored, and as the author has left them.
    saved: JsonMap,
    pub fields: JsonMap,
    pub findings: Vec<Finding>,
    pub withdrawn: Vec<String>,
    ran_once: Vec<String>,
}

impl Draft {
    pub(super) fn new(codec: Option<StatusCodec>, parent: &Stored) -> Self {
        let saved = codec.map(|codec| codec.0(&stored_status(parent))).unwrap_or_default();
        Self { fields: saved.clone(), saved, ..Self::default() }
    }
}

impl Pass {
    /// Saves the status so far, unless the parent has changed since the pass began.
    pub async fn checkpoint(&self) -> Result<()> {
        self.check_running()?;
        let saved = self.save(&mut *self.latest.lock().await, &[]).await;
        match saved {
            Ok(true) => Ok(()),
            // With nothing to write, the author is still owed the comparison.
            Ok(false) => self.confirm_parent().await,
            Err(fault) => {
                // Saved at the end all the same, it would pass for a checkpoint that had held.
                self.discard_draft();
                Err(self.lost_race(fault))
            }
        }
    }

    /// Fails unless the server's parent is the one that this pass has seen.
    pub async fn confirm_parent(&self) -> Result<()> {
        let latest = self.latest.lock().await;
        self.confirm(|now| now.revision() == latest.revision()).await
    }

    async fn confirm(&self, is_same: impl FnOnce(&Stored) -> bool) -> Result<()> {
        match self.home().sources(self.kind()).fetch(&self.parent.key).await?.is_some_and(|now| is_same(&now))
        {
            true => Ok(()),
            false => Err(crate::Error::stale(format_args!("{} {}", self.kind(), self.parent.key))),
        }
    }

    /// Fails if the parent is gone, or going, and the cache has not heard. The collector may be why
    /// a child is missing, and that may be heard of first. A new parent has lost no child, so its
    /// first pass is spared the request.
    pub async fn confirm_alive(&self) -> Result<()> {
        if self.is_new || self.ledger().is_alive {
            return Ok(());
        }
        self.confirm(|now| now.uid == self.parent.uid && now.deleting == self.parent.deleting).await?;
        self.ledger().is_alive = true;
        Ok(())
    }

    /// Saves the status at the end, on top of whatever the parent has become.
    pub(super) async fn report(&self, verdict: &[Finding]) -> Result<(), Fault> {
        let mut latest = self.latest.lock().await;
        let mut conflicts = 0;
        loop {
            let fault = match self.save(&mut latest, verdict).await {
                Err(fault) if fault.code() == Some(404) => fault,
                Err(fault) if fault.code() == Some(409) && conflicts < MAX_CONFLICTS => fault,
                result => return result.map(drop),
            };
            match self.home().sources(self.kind()).fetch(&latest.key).await? {
                Some(now) if now.uid == latest.uid => *latest = now,
                _ => return Ok(()),
            }
            if fault.code() == Some(404) {
                // The parent exists, so the 404 is for its status. An older operator's CRD may still be installed.
                let message = format!(
                    "the installed CRD of {} has no status subresource: install this operator's CRD",
                    self.kind()
                );
                return Err(Fault::Refused(Status::failure(&message, "NotFound").with_code(404).boxed()));
            }
            conflicts += 1;
        }
    }

    /// Forgets the author's changes, for when the server refuses them.
    pub(super) fn discard_draft(&self) {
        let mut draft = self.draft.lock();
        *draft = Draft {
            fields: draft.saved.clone(),
            saved: draft.saved.clone(),
            ran_once: std::mem::take(&mut draft.ran_once),
            ..Draft::default()
        };
    }

    /// Returns whether it wrote.
    async fn save(&self, latest: &mut Arc<Stored>, verdict: &[Finding]) -> Result<bool, Fault> {
        if self.ledger().stance != Stance::Host {
            return Ok(false);
        }
        let stored = stored_status(latest);
        let (status, fields) = {
            let draft = self.draft.lock();
            (self.compose(&stored, self.runs(latest), &draft, verdict), draft.fields.clone())
        };
        if let Some(runs) = status.get("ranOnce") {
            self.swap_annotation(latest, &self.record_name(ParentRecord::RanOnce), Some(&runs.to_string()))
                .await?;
        }
        if status == stored {
            return Ok(false);
        }
        self.swap(latest, "/status", status.into()).await?;
        self.draft.lock().saved = fields;
        Ok(true)
    }

    /// Fields and conditions that others have written are left as they are.
    fn compose(
        &self,
        stored: &JsonMap,
        mut ran_once: Vec<Value>,
        draft: &Draft,
        verdict: &[Finding],
    ) -> JsonMap {
        let mut status = stored.clone();
        status.retain(|name, _| draft.fields.contains_key(name) || !draft.saved.contains_key(name));
        for (name, value) in &draft.fields {
            // Typed values are compared, since the server may spell one differently (`1` for `1.0`).
            if draft.saved.get(name) != Some(value) || !status.contains_key(name) {
                status.insert(name.clone(), self.without_credentials(value));
            }
        }

        let mut conditions = list(stored, "conditions");
        // An older operator may have left conditions that this operator's CRD would refuse.
        conditions.retain(|condition| parse_condition(condition).is_some());
        let acted = verdict.iter().any(|finding| finding.type_ == READY);
        if acted {
            status.insert("observedGeneration".into(), json!(self.parent.generation));
        }
        let is_withdrawn =
            |type_: &str| acted && type_ == PAUSED || draft.withdrawn.iter().any(|gone| gone == type_);
        conditions.retain(|condition| !condition["type"].as_str().is_some_and(is_withdrawn));
        let now = self.controller.runtime.clock.now();
        for finding in verdict.iter().chain(&draft.findings) {
            self.set_condition(&mut conditions, finding, now);
        }
        if !conditions.iter().any(|condition| condition["type"] == READY) && !verdict.is_empty() {
            // kstatus takes an object with no `Ready` at all for ready.
            self.set_condition(
                &mut conditions,
                &Finding::new(READY, false, "Paused", "not yet reconciled"),
                now,
            );
        }
        set_list(&mut status, "conditions", conditions);

        if draft.ran_once.iter().any(|name| !ran_once.contains(&json!(name))) {
            ran_once.retain(|name| !draft.ran_once.iter().any(|asked| name == asked));
            ran_once.drain(..ran_once.len().saturating_sub(RAN_ONCE_HISTORY));
            ran_once.extend(draft.ran_once.iter().map(|name| json!(name)));
        }
        set_list(&mut status, "ranOnce", ran_once);
        status
    }

    fn set_condition(&self, conditions: &mut Vec<Value>, finding: &Finding, now: Timestamp) {
        let status = finding.holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
        let mut new = json!({
            "type": finding.type_,
            "status": status,
            "reason": names::reason(&finding.reason),
            "message": self.presentable(&finding.message),
            "observedGeneration": self.parent.generation,
            "lastTransitionTime": Time(now),
        });
        match conditions.iter_mut().find(|old| old["type"] == finding.type_) {
            Some(old) => {
                if old["status"] == status {
                    new["lastTransitionTime"] = old["lastTransitionTime"].take();
                }
                *old = new;
            }
            None => conditions.push(new),
        }
    }

    /// A message that is fit to show. It is scrubbed first, or the cut could leave half a secret.
    pub(super) fn presentable(&self, message: &str) -> String {
        names::cut(self.secrets.scrub(message), MAX_MESSAGE)
    }

    /// Other secrets are left: a Secret may hold a bucket's name, and status may rightly repeat it.
    fn without_credentials(&self, value: &Value) -> Value {
        let json = value.to_string();
        serde_json::from_str(&self.credentials.scrub(&json)).unwrap_or_else(|_| value.clone())
    }

    /// Ours gives every object an `observedGeneration`.
    pub fn has_our_crd(&self) -> bool {
        stored_status(&self.parent).contains_key("observedGeneration")
    }

    /// Whether the parent records this run-once child.
    pub fn has_run(&self, kind: &Kind, key: &Key) -> bool {
        self.runs(&self.parent).contains(&json!(format!("{kind}/{key}")))
    }

    /// The run-once children that a parent records, oldest first. A restore drops the list in the status, and
    /// `kubectl replace` drops the one in the annotation.
    fn runs(&self, parent: &Stored) -> Vec<Value> {
        let marks = Marks::of(parent);
        let annotation = marks.get(&self.record_name(ParentRecord::RanOnce));
        match annotation.and_then(|runs| serde_json::from_str::<Vec<String>>(runs).ok()) {
            Some(runs) => runs.into_iter().map(Value::from).collect(),
            None => list(&stored_status(parent), "ranOnce"),
        }
    }

    pub fn note_run(&self, kind: &Kind, key: &Key) {
        let (record, mut draft) = (format!("{kind}/{key}"), self.draft.lock());
        if !draft.ran_once.contains(&record) {
            draft.ran_once.push(record);
        }
    }

    /// Records the latest run-once children among those that the author is shown. A pass may have been
    /// cut off between making one and saving that, and an author who sees it will not ask for it again.
    pub fn recall_runs(&self, kind: &Kind, children: &[Arc<Stored>]) {
        let mut runs = Vec::from_iter(children.iter().filter(|child| Marks::of(child).is_once()));
        runs.sort_by_cached_key(|child| (child.meta().creation_timestamp, child.key.clone()));
        runs[runs.len().saturating_sub(RAN_ONCE_HISTORY)..]
            .iter()
            .for_each(|child| self.note_run(kind, &child.key));
    }

    /// Whether the stored `Ready` condition gives this message already.
    pub(super) fn has_reported(&self, message: &str) -> bool {
        let conditions = list(&stored_status(&self.parent), "conditions");
        conditions.iter().any(|condition| condition["type"] == READY && condition["message"] == message)
    }
}

/// Whether a parent has never been reconciled. Its CRD gives it this `observedGeneration` by default.
pub(super) fn is_new(parent: &Stored) -> bool {
    stored_status(parent).get("observedGeneration").is_some_and(|seen| *seen == -1)
}

fn stored_status(parent: &Stored) -> JsonMap {
    parent.member("status").unwrap_or_default()
}

fn list(status: &JsonMap, name: &str) -> Vec<Value> {
    status.get(name).and_then(Value::as_array).cloned().unwrap_or_default()
}

fn set_list(status: &mut JsonMap, name: &str, items: Vec<Value>) {
    match items.is_empty() {
        true => status.remove(name),
        false => status.insert(name.to_owned(), items.into()),
    };
}
