//! The ways in which a pass ends, and what each means for conditions and for the next pass.

use std::time::Duration;

use crate::{
    Clock, Error, Next, PAUSED_ANNOTATION, Result,
    backoff::{Backoff, jitter},
    error::Class,
    queue::{Priority, Timer},
};

const RETRY: Backoff = Backoff { first: Duration::from_millis(250), last: Duration::from_secs(120) };
const WAIT_POLL: Duration = Duration::from_secs(30);
/// Losing a race is routine. Only losing more than this many in a row is shown as a failure.
const QUIET_RETRIES: u32 = 3;

pub(crate) const READY: &str = "Ready";
pub(crate) const RECONCILING: &str = "Reconciling";
pub(crate) const STALLED: &str = "Stalled";
pub(crate) const PAUSED: &str = "Paused";

#[derive(Debug)]
pub(crate) enum Outcome {
    Ended(Result<Next>),
    Paused,
    /// The object is being deleted, and needs nothing more from us.
    Released,
    /// Another shard holds it, or we could not claim it. Nothing is written to it, not even a status.
    Unclaimed,
}

/// A condition without its times.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Finding {
    pub type_: String,
    pub holds: Option<bool>,
    pub reason: String,
    pub message: String,
}

impl Finding {
    pub fn new(type_: &str, holds: impl Into<Option<bool>>, reason: &str, message: &str) -> Self {
        Self { type_: type_.into(), holds: holds.into(), reason: reason.into(), message: message.into() }
    }
}

impl Outcome {
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Ended(Err(error)) if matches!(error.class, Class::Failed | Class::Stale))
    }

    /// The error to log and post, after this many earlier failures in a row.
    pub fn trouble(&self, failures: u32) -> Option<&Error> {
        let Self::Ended(Err(error)) = self else { return None };
        let is_quiet = error.class == Class::Waiting && !error.is_stuck
            || error.class == Class::Stale && failures < QUIET_RETRIES;
        (!is_quiet).then_some(error)
    }

    /// The SDK's conditions, as kstatus reads them. Empty where the old ones should stand.
    pub fn findings(&self, failures: u32) -> Vec<Finding> {
        let (state, reason, message) = match self {
            Self::Released | Self::Unclaimed => return Vec::new(),
            Self::Paused => {
                let message = format!("remove the annotation {PAUSED_ANNOTATION} to resume");
                return vec![Finding::new(PAUSED, true, "Paused", &message)];
            }
            Self::Ended(Ok(Next::Wait { message, .. })) => (RECONCILING, "Waiting", message.clone()),
            Self::Ended(Ok(_)) => (READY, "Reconciled", String::new()),
            Self::Ended(Err(error)) => match error.class {
                Class::Stale if failures < QUIET_RETRIES => return Vec::new(),
                Class::Invalid => (STALLED, error.reason(), error.to_string()),
                _ => (RECONCILING, error.reason(), error.to_string()),
            },
        };
        let finding = |type_| {
            let explains = type_ == state || type_ == READY;
            Finding::new(type_, type_ == state, reason, if explains { &message } else { "" })
        };
        [READY, RECONCILING, STALLED].map(finding).into()
    }

    /// When to run again if nothing changes, after this many earlier failures in a row.
    pub fn timer(&self, failures: u32, clock: &Clock, resync: Duration) -> Option<Timer> {
        let after = |delay, priority| Some(Timer { due: clock.after(delay), priority });
        let result = match self {
            Self::Ended(result) => result,
            Self::Unclaimed => return after(super::shard::RECHECK, Priority::Normal),
            Self::Paused | Self::Released => return None,
        };
        match result {
            Ok(Next::Done) => after(jitter(resync), Priority::Background),
            Ok(Next::After(delay) | Next::Wait { poll: Some(delay), .. }) => after(*delay, Priority::Urgent),
            Err(Error { poll: Some(delay), .. }) => after(*delay, Priority::Urgent),
            Ok(Next::At(time)) => Some(Timer { due: clock.at(*time), priority: Priority::Urgent }),
            Ok(Next::Wait { poll: None, .. }) => after(jitter(WAIT_POLL), Priority::Background),
            Err(error) => match error.class {
                Class::Waiting => after(jitter(WAIT_POLL), Priority::Background),
                Class::Failed | Class::Stale => {
                    after(RETRY.delay(failures.saturating_add(1)), Priority::Normal)
                }
                Class::Invalid => None,
            },
        }
    }
}

/// How a pass ended. For tests to look at.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// It returned this. An [`Error::waiting`] shows as a wait.
    Next(Next),
    /// It failed, and would be retried.
    #[non_exhaustive]
    Failed {
        /// That of the conditions.
        reason: String,
        /// The error's.
        message: String,
    },
    /// It found the object invalid.
    #[non_exhaustive]
    Invalid {
        /// That of the conditions.
        reason: String,
        /// The error's.
        message: String,
    },
    /// The object is paused.
    Paused,
    /// The object is being deleted, and the operator has let it go.
    Released,
    /// The object is not yet this shard's.
    Elsewhere,
}

impl From<&Outcome> for Ending {
    fn from(outcome: &Outcome) -> Self {
        match outcome {
            Outcome::Paused => Self::Paused,
            Outcome::Released => Self::Released,
            Outcome::Unclaimed => Self::Elsewhere,
            Outcome::Ended(Ok(next)) => Self::Next(next.clone()),
            Outcome::Ended(Err(error)) => match error.class {
                Class::Waiting => Self::Next(Next::Wait { message: error.to_string(), poll: error.poll }),
                Class::Invalid => Self::Invalid { reason: error.reason().into(), message: error.to_string() },
                Class::Failed | Class::Stale => {
                    Self::Failed { reason: error.reason().into(), message: error.to_string() }
                }
            },
        }
    }
}
