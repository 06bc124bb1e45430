//! Backs off from an object that another controller keeps changing.
//!
//! Each repair wakes the other controller, and each of its changes wakes us. Without a pause the two would write as
//! fast as the API server answers, and nobody would be told.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use serde_json::Value;
use tokio::time::Instant;

use super::Site;
use crate::{
    Error, Key, Kind, Next, Result, backoff::Backoff, child::ManagedFields, cluster::Call, events::Severity,
};

/// A person who edits a child a few times sees each edit undone at once.
const PROMPT_REPAIRS: u32 = 8;

const PAUSE: Backoff = Backoff { first: Duration::from_secs(1), last: Duration::from_secs(300) };

/// An object that has stayed intact for this long after a repair is no longer contested.
const CALM: Duration = Duration::from_secs(60);

const REASON: &str = "Contested";

/// A write that is to bring an object to a desired state.
#[derive(Clone, Copy)]
pub(super) struct Repair<'a> {
    pub kind: &'a Kind,
    pub key: &'a Key,
    pub desired: &'a Value,
}

/// The recent writes to one object, all of which were to the same desired state and for the same spec of the parent.
pub(crate) struct Repairs {
    fingerprint: u64,
    count: u32,
    last: Instant,
    /// While we are backing off: until when, and what the conditions say.
    pause: Option<(Instant, String)>,
}

impl Repairs {
    fn is_over(&self, now: Instant) -> bool {
        now > self.pause.as_ref().map_or(self.last, |(until, _)| *until) + CALM
    }
}

impl Site {
    /// Counts a write that has changed the object.
    pub(super) fn count_repair(&self, repair: Repair<'_>) {
        let now = self.instant();
        let fingerprint = self.fingerprint(repair);
        self.pass.memory(|memory| {
            memory.repairs.retain(|_, repairs| !repairs.is_over(now));
            let object = (repair.kind.clone(), repair.key.clone());
            let earlier = memory.repairs.get(&object).filter(|repairs| repairs.fingerprint == fingerprint);
            let count = earlier.map_or(0, |repairs| repairs.count).saturating_add(1);
            memory.repairs.insert(object, Repairs { fingerprint, count, last: now, pause: None });
        });
    }

    /// If the repair must wait, returns the wait, and has the parent run again when it is over.
    pub(super) async fn repair_pause(&self, repair: Repair<'_>) -> Result<Option<Error>> {
        let now = self.instant();
        let fingerprint = self.fingerprint(repair);
        let object = (repair.kind.clone(), repair.key.clone());
        let contested = self.pass.memory(|memory| {
            let repairs = memory.repairs.get(&object)?;
            let is_contested = repairs.fingerprint == fingerprint
                && repairs.count >= PROMPT_REPAIRS
                && !repairs.is_over(now);
            is_contested.then(|| (repairs.count, repairs.pause.clone()))
        });
        let (until, message) = match contested {
            None => return Ok(None),
            Some((_, Some(pause))) => pause,
            Some((count, None)) => {
                let message = self.describe_contention(repair).await?;
                let delay = PAUSE.delay(count - PROMPT_REPAIRS + 1);
                tracing::warn!(
                    reason = REASON,
                    repairs = count,
                    "{message}; the next repair is in {delay:.0?}"
                );
                self.pass.post_event(Severity::Warning, REASON, &message);
                let pause = (now + delay, message);
                self.pass.memory(|memory| {
                    memory.repairs.entry(object).and_modify(|repairs| repairs.pause = Some(pause.clone()));
                });
                pause
            }
        };
        if until <= now {
            return Ok(None);
        }
        self.pass.wake_after(until - now);
        Ok(Some(Error::waiting(message).with_reason(REASON)))
    }

    /// Whether the repair must wait. The reconcile goes on, so that its other children are served, and reports the
    /// wait when it ends.
    pub(super) async fn defers(&self, repair: Repair<'_>) -> Result<bool> {
        let Some(wait) = self.repair_pause(repair).await? else { return Ok(false) };
        self.pass.ledger().contention = Some(wait);
        Ok(true)
    }

    /// Keeps a parent from being reported as Ready while one of its children is not as it was applied.
    pub fn report_contention(&self, next: Next) -> Result<Next> {
        let Some(wait) = self.pass.ledger().contention.take() else { return Ok(next) };
        match next {
            Next::Wait { .. } => return Ok(next),
            Next::After(delay) => self.pass.wake_after(delay),
            Next::At(time) => self.pass.wake_by(time),
            Next::Done => {}
        }
        Err(wait)
    }

    async fn describe_contention(&self, Repair { kind, key, desired }: Repair<'_>) -> Result<String> {
        let server = &self.cluster.server;
        // The cache drops other managers' `managedFields`, so this reads past it.
        let whole: Value = match server.send(Call::get(kind, key)).await {
            Err(fault) if fault.code() == Some(404) => {
                return Err(Error::stale(format_args!("{kind} {key}")));
            }
            answer => serde_json::from_str(&answer?)?,
        };
        let fields = ManagedFields::of(&whole, &server.operator);
        let managers = Vec::from_iter(fields.rivals(desired, &whole).iter().map(|name| format!("{name:?}")));
        let rival = match managers.is_empty() {
            true => "another client".to_owned(),
            false => format!("the field manager {}", managers.join(" and ")),
        };
        Ok(format!(
            "{rival} keeps changing {kind} {key}, so the operator repairs it less and less often: stop one of the two \
             from managing those fields"
        ))
    }

    fn fingerprint(&self, repair: Repair<'_>) -> u64 {
        let mut hasher = DefaultHasher::new();
        (repair.desired, self.pass.parent.generation).hash(&mut hasher);
        hasher.finish()
    }

    fn instant(&self) -> Instant {
        self.pass.controller.runtime.clock.after(Duration::ZERO)
    }
}
