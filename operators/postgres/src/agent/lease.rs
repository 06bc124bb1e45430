//! The agent's clock, and the last resort for a primary that has lost its lease.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{decide, instance::Inbox};
use crate::ledger::{Holder, Ledger};

/// How long the agent has, after the lease has ended, to disconnect the clients by SQL.
const GRACE: Duration = Duration::from_secs(2);
const PERIOD: Duration = Duration::from_millis(250);

/// The time since this agent first read its clock.
pub fn clock() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

/// What a primary's lease depends on, besides the operator's renewals.
pub struct Basis {
    pub ledger: Ledger,
    /// When each replica last replied.
    pub replies: Vec<(Holder, Duration)>,
}

impl Basis {
    pub fn lease_end(&self, inbox: &Inbox) -> Option<Duration> {
        decide::lease_end(&self.ledger, inbox.renewal, self.replies.iter().copied())
    }
}

/// Shuts PostgreSQL down if clients may still be connected after the lease has ended. The agent's loop normally
/// disconnects them, but it cannot while PostgreSQL does not answer its queries.
pub struct Watchdog {
    basis: watch::Sender<Option<Basis>>,
    _task: AbortOnDropHandle<()>,
}

impl Watchdog {
    pub fn start(postmaster: Pid, inbox: watch::Receiver<Inbox>) -> Self {
        let (basis, current) = watch::channel(None::<Basis>);
        let task = tokio::spawn(async move {
            let mut last_in_order = clock();
            loop {
                sleep(PERIOD).await;
                match &*current.borrow() {
                    Some(basis) => {
                        last_in_order =
                            last_in_order.max(basis.lease_end(&inbox.borrow()).unwrap_or_default());
                    }
                    None => last_in_order = clock(),
                }
                if clock() > last_in_order + GRACE {
                    eprintln!(
                        "agent: the lease has ended and PostgreSQL does not answer, so it is shut down"
                    );
                    let _ = kill_process(postmaster, Signal::QUIT);
                    return;
                }
            }
        });
        Self { basis, _task: AbortOnDropHandle::new(task) }
    }

    /// `None` says that no client is connected, or that this instance needs no lease.
    pub fn guard(&self, basis: Option<Basis>) {
        self.basis.send_replace(basis);
    }
}
