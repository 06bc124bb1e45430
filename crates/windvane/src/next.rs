use std::{fmt, time::Duration};

use jiff::Timestamp;

/// How a reconcile that did not fail ended.
///
/// Whichever it is, the object also runs again as soon as it, a child, or anything it read changes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Next {
    /// All is as it should be: `Ready=True`.
    Done,
    /// As `Done`, and look again after this long.
    After(Duration),
    /// As `Done`, and look again at this time by [`Context::now`](crate::Context::now).
    At(Timestamp),
    /// Not there yet: `Ready=False`, `Reconciling=True`. Made by [`Next::wait`].
    #[non_exhaustive]
    Wait {
        /// What is being waited for, for the object's user to read.
        message: String,
        /// When to look again if nothing changes. Default: every 30 seconds, behind other work.
        poll: Option<Duration>,
    },
}

impl Next {
    /// Waiting for something in the cluster.
    pub fn wait(message: impl fmt::Display) -> Self {
        Self::Wait { message: message.to_string(), poll: None }
    }

    /// Waiting for something that no watch can see, so look again after `delay`.
    pub fn poll(message: impl fmt::Display, delay: Duration) -> Self {
        Self::Wait { message: message.to_string(), poll: Some(delay) }
    }
}
