//! The cache: what reconciles read, and what wakes them.
//!
//! ```text
//!                 ┌─ Mirror: every object that matches a selector (parents, children, lists)
//! watch ──▶ Sink ─┤                                                     │
//!                 └─ Lookup: only the names that somebody reads         │ wakes
//!                      ▲                                                ▼
//! our own writes ──────┘ (put in at once, ahead of the watch)      Subscribers ──▶ Queue
//! ```
//!
//! A read subscribes in the same step, so no change falls between the two. A source lives while a
//! subscription holds it, so memory follows what is used.

mod index;
mod lookup;
mod mirror;
mod pack;
mod raw;
mod sources;
mod store;
mod stored;
mod watch;

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
};

use tokio::time::Instant;

pub(crate) use index::{IndexBy, Term};
pub(crate) use mirror::Mirror;
pub(crate) use pack::Exemplars;
pub(crate) use raw::Raw;
pub(crate) use sources::Sources;
pub(crate) use store::Listener;
#[cfg(test)]
pub(crate) use stored::tests::object as test_object;
pub(crate) use stored::{Revision, Stored, Version};
pub(crate) use watch::{PAGE, Target, list};

use crate::{cluster::Fault, queue::Waker};

/// Keeps a dependency, and whatever serves it, alive until dropped.
pub(crate) struct Subscription(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Subscription {
    pub fn new(end: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(end)))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Some(end) = self.0.take() {
            end();
        }
    }
}

/// Whether a source can answer.
#[derive(Clone)]
enum Phase {
    /// Since then.
    Starting(Instant),
    Failed(Fault),
    Ready,
}

impl Default for Phase {
    fn default() -> Self {
        Self::Starting(Instant::now())
    }
}

/// A source's [`Phase`], for waiting on.
#[derive(Default)]
struct Readiness(tokio::sync::watch::Sender<Phase>);

impl Readiness {
    /// Waits for the first attempt to list, and no longer: a failure is for the reader to report.
    async fn wait(&self) -> Result<(), Fault> {
        match self.0.subscribe().wait_for(|phase| !matches!(phase, Phase::Starting(_))).await.as_deref() {
            Ok(Phase::Failed(fault)) => Err(fault.clone()),
            _ => Ok(()),
        }
    }

    async fn wait_until_ready(&self) {
        let _ = self.0.subscribe().wait_for(|phase| matches!(phase, Phase::Ready)).await;
    }

    /// Returns whether readers have been turned away, and so need waking.
    fn listed(&self) -> bool {
        matches!(self.0.send_replace(Phase::Ready), Phase::Failed(_))
    }

    /// A source that has listed goes on answering through an outage, but not once its kind is gone.
    /// Returns whether it has just stopped answering.
    fn failed(&self, fault: &Fault) -> bool {
        let was_ready = matches!(*self.0.borrow(), Phase::Ready);
        if !was_ready || fault.is_missing_kind() {
            self.0.send_replace(Phase::Failed(fault.clone()));
        }
        was_ready && fault.is_missing_kind()
    }
}

/// Who wants waking, by what they read. It is flat, since most topics have one subscriber.
struct Subscribers<T>(BTreeMap<(T, u64), Waker>);

impl<T> Default for Subscribers<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Ord + Clone> Subscribers<T> {
    fn add(&mut self, topic: T, waker: &Waker) -> u64 {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let id = IDS.fetch_add(1, Ordering::Relaxed);
        self.0.insert((topic, id), waker.clone());
        id
    }

    fn remove(&mut self, topic: &T, id: u64) {
        self.0.remove(&(topic.clone(), id));
    }

    fn of<'a>(&'a self, topic: &'a T) -> impl Iterator<Item = &'a Waker> {
        let from_first = self.0.range((topic.clone(), 0)..);
        from_first.take_while(move |((found, _), _)| found == topic).map(|(_, waker)| waker)
    }

    fn wake(&self, topic: &T, cause: Option<Revision>) {
        self.of(topic).for_each(|waker| waker.wake(cause));
    }

    fn wake_all(&self) {
        self.0.values().for_each(|waker| waker.wake(None));
    }
}
