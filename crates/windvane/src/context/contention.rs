//! Backs off from a child that another controller keeps changing.
//!
//! Each repair wakes the other controller, and each of its changes wakes us. Without a pause the two would write as
//! fast as the API server answers, and nobody would be told.

use std::{sync::Arc, time::Duration};

use serde_json::Value;
use tokio::time::Instant;

use super::{Site, apply::Wish};
use crate::{
    Error, Next, Result, backoff::Backoff, cache::Stored, child::ManagedFields, cluster::Call,
    events::Severity,
};

/// A person who edits a child a few times sees each edit undone at once.
const PROMPT_REPAIRS: u32 = 5;

const PAUSE: Backoff = Backoff { first: Duration::from_secs(1), last: Duration::from_secs(300) };

/// A child that has stayed intact for this long after a repair is no longer contested.
const CALM: Duration = Duration::from_secs(60);

const REASON: &str = "Contested";

/// The recent updates of one child, all of which were to the same desired state.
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
    /// Counts an update that has changed the child.
    pub(super) fn count_repair(&self, wish: &Wish) {
        let now = self.instant();
        self.pass.memory(|memory| {
            memory.repairs.retain(|_, repairs| !repairs.is_over(now));
            let child = (wish.kind.clone(), wish.key.clone());
            let earlier =
                memory.repairs.get(&child).filter(|repairs| repairs.fingerprint == wish.fingerprint);
            let count = earlier.map_or(0, |repairs| repairs.count).saturating_add(1);
            memory
                .repairs
                .insert(child, Repairs { fingerprint: wish.fingerprint, count, last: now, pause: None });
        });
    }

    /// Whether the repair of this child must wait. The reconcile goes on, so that its other children are served.
    pub(super) async fn must_back_off(&self, wish: &Wish, live: &Arc<Stored>) -> Result<bool> {
        let now = self.instant();
        let child = (wish.kind.clone(), wish.key.clone());
        let contested = self.pass.memory(|memory| {
            let repairs = memory.repairs.get(&child)?;
            let is_contested = repairs.fingerprint == wish.fingerprint
                && repairs.count >= PROMPT_REPAIRS
                && !repairs.is_over(now);
            is_contested.then(|| (repairs.count, repairs.pause.clone()))
        });
        let (until, message) = match contested {
            None => return Ok(false),
            Some((_, Some(pause))) => pause,
            Some((count, None)) => {
                let message = self.describe_contention(wish, live).await?;
                let delay = PAUSE.delay(count - PROMPT_REPAIRS + 1);
                tracing::warn!(
                    reason = REASON,
                    repairs = count,
                    "{message}; the next repair is in {delay:.0?}"
                );
                self.pass.post_event(Severity::Warning, REASON, &message);
                let pause = (now + delay, message);
                self.pass.memory(|memory| {
                    memory.repairs.entry(child).and_modify(|repairs| repairs.pause = Some(pause.clone()));
                });
                pause
            }
        };
        if until <= now {
            return Ok(false);
        }
        self.pass.wake_after(until - now);
        if wish.based_on.is_some() {
            // The author relies on a compare-and-swap having been written.
            return Err(Error::waiting(message).with_reason(REASON));
        }
        self.pass.ledger().contention = Some(message);
        Ok(true)
    }

    /// Keeps a parent from being reported as Ready while one of its children is not as it was applied.
    pub fn report_contention(&self, next: Next) -> Result<Next> {
        let Some(message) = self.pass.ledger().contention.take() else { return Ok(next) };
        match next {
            Next::Wait { .. } => return Ok(next),
            Next::After(delay) => self.pass.wake_after(delay),
            Next::At(time) => self.pass.wake_by(time),
            Next::Done => {}
        }
        Err(Error::waiting(message).with_reason(REASON))
    }

    async fn describe_contention(&self, wish: &Wish, live: &Stored) -> Result<String> {
        let server = &self.cluster.server;
        // The cache drops other managers' `managedFields`, so this reads past it.
        let whole: Value = match server.send(Call::get(&wish.kind, &live.key)).await {
            Err(fault) if fault.code() == Some(404) => return Err(wish.stale()),
            answer => serde_json::from_str(&answer?)?,
        };
        let rival = match &ManagedFields::of(&whole, &server.operator).rivals(&wish.body, &whole)[..] {
            [] => "another client".to_owned(),
            managers => format!(
                "the field manager {}",
                Vec::from_iter(managers.iter().map(|name| format!("{name:?}"))).join(" and ")
            ),
        };
        Ok(format!(
            "{rival} keeps changing {} {}, so the operator repairs it less and less often: stop one of the two from \
             managing those fields",
            wish.kind, wish.key
        ))
    }

    fn instant(&self) -> Instant {
        self.pass.controller.runtime.clock.after(Duration::ZERO)
    }
}
