//! One reconciler at work: its parents' mirrors feed a queue, and the queue feeds passes.

mod annotations;
mod deletion;
mod lifecycle;
mod memory;
mod outcome;
mod pass;
mod place;
mod report;
mod shard;
mod turn;

use std::{
    collections::{BTreeMap, HashMap},
    panic::AssertUnwindSafe,
    sync::Arc,
};

use futures::{FutureExt, StreamExt, future::join_all};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::{sync::Semaphore, task::JoinSet};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

pub(crate) use deletion::marker_kind;
use memory::Memory;
pub use outcome::Ending;
pub(crate) use outcome::{Finding, Outcome, PAUSED, READY, RECONCILING, STALLED};
pub(crate) use pass::{Input, Pass};
use place::Place;
pub(crate) use shard::CLAIM_PREFIX;
use shard::{Shard, Sightings};
use turn::Turn;
pub(crate) use turn::panic_text;

use crate::{
    Key, Wake,
    access::Access,
    cache::{Listener, Mirror, Revision, Stored, Subscription},
    child::children_selector,
    cluster::Fault,
    operator::Runtime,
    queue::{Priority, Queue},
    reconciler::{Erased, Outline},
};

/// A pass that has used this fraction of its time no longer counts towards the concurrency, or a few
/// that hang would hold up all the rest. So this is also how many times over it can be exceeded.
const SLOW_FRACTION: u32 = 12;

pub(crate) struct Controller {
    pub runtime: Arc<Runtime>,
    pub outline: Outline,
    /// What its metrics are labelled with.
    name: String,
    pub access: Arc<Access>,
    /// Set if it serves a part of the fleet, and can tell the other parts so.
    pub shard: Option<Shard>,
    sightings: Sightings,
    reconciler: Box<dyn Erased>,
    queue: Arc<Queue>,
    records: Mutex<HashMap<Key, Record>>,
    parents: Vec<Arc<Mirror>>,
    /// Held so that they are warm, in a standby too, before any pass reads them.
    children: Vec<Arc<Mirror>>,
}

/// What is remembered of an object between passes. Losing it costs a pass, and nothing else.
#[derive(Default)]
struct Record {
    failures: u32,
    /// The last error that was logged.
    trouble: Option<String>,
    subscriptions: Vec<Subscription>,
    since_failing: Vec<Subscription>,
    /// Most parents never need one.
    memory: Option<Box<Memory>>,
}

impl Controller {
    /// Starts the watches. Nothing is reconciled until [`Self::serve`].
    pub fn start(runtime: &Arc<Runtime>, outline: Outline, reconciler: Box<dyn Erased>) -> Arc<Self> {
        let cluster = &runtime.cluster;
        let (operator, settings) = (&cluster.server.operator, &runtime.settings);
        let selector = settings.narrowing().filter(|_| settings.elects() && outline.may_mark_parent());
        let shard = selector
            .map(|selector| Shard { name: settings.lease_name(operator).into(), selector: selector.clone() });
        let children = children_selector(operator, shard.as_ref().map(|shard| &*shard.name));
        let name = outline.kind.resource().kind.to_lowercase();
        let meter = runtime.metrics.enrol(&name, runtime.settings.concurrency.get());
        Arc::new(Self {
            name,
            shard,
            sightings: Sightings::default(),
            parents: cluster.mirrors(&outline.kind, &runtime.settings.selector.clone().unwrap_or_default()),
            children: outline.access.owned().flat_map(|kind| cluster.mirrors(kind, &children)).collect(),
            queue: Queue::new(runtime.clock.clone(), meter),
            records: Mutex::default(),
            access: Arc::new(outline.access.clone()),
            runtime: runtime.clone(),
            outline,
            reconciler,
        })
    }

    /// Reconciles until `stop`, then lets the running passes end. Dropping this cuts them off.
    pub async fn serve(self: Arc<Self>, stop: CancellationToken) {
        let feed: Arc<dyn Listener> =
            Arc::new(Feed { queue: self.queue.clone(), has_status: self.outline.own.is_some() });
        // What an earlier term read may be older than the writes of whoever has led since.
        self.records.lock().clear();
        // Until the children are listed, it would only take the places of what is urgent.
        self.queue.hold_background(true);
        self.parents.iter().for_each(|mirror| mirror.listen(&feed));

        let mut turns = JoinSet::new();
        let settings = &self.runtime.settings;
        let places = Arc::new(Semaphore::new(settings.concurrency.get().min(Semaphore::MAX_PERMITS)));
        let patience = settings.reconcile_timeout / SLOW_FRACTION;
        let dispatch = async {
            loop {
                // Which object goes next is settled last, and no place is held with none to run.
                self.queue.has_work().await;
                let place = Arc::new(Place::take(&places).await);
                let mut turn = Turn::new(&self, self.queue.next().await, place.clone()).run().boxed();
                while turns.try_join_next().is_some() {}
                turns.spawn(async move {
                    let is_slow = tokio::time::timeout(patience, &mut turn).await.is_err();
                    place.give_up();
                    if is_slow {
                        turn.await;
                        place.give_up();
                    }
                });
            }
        };
        let announce = async {
            // One namespace whose list fails must not hold back the others.
            join_all(self.parents.iter().chain(&self.children).map(|mirror| mirror.ready())).await;
            self.queue.hold_background(false);
            self.synced().await;
            tracing::info!("reconciling {}", self.outline.kind.qualified());
        };
        let wakeups = AbortOnDropHandle::new(self.runtime.authors.spawn(self.clone().follow_wakeups()));
        stop.run_until_cancelled(async { tokio::join!(dispatch, announce, wakeups, self.find_departed()) })
            .await;
        while turns.join_next().await.is_some() {}
    }

    /// Waits until the parents have been listed.
    pub async fn synced(&self) {
        join_all(self.parents.iter().map(|mirror| mirror.synced())).await;
    }

    /// Brings the metrics of its queue and its objects up to date.
    pub fn sample(&self) {
        #[derive(Default, Deserialize)]
        struct Reported {
            conditions: Vec<Condition>,
        }
        #[derive(Deserialize)]
        struct Condition {
            r#type: String,
            status: String,
        }

        const STATUSES: [&str; 3] = ["True", "False", "Unknown"];
        let mut counts = BTreeMap::new();
        if self.outline.own.is_some() {
            let always = [READY, RECONCILING, STALLED].into_iter();
            counts.extend(always.flat_map(|type_| STATUSES.map(|status| ((type_.to_owned(), status), 0))));
            for object in self.parents.iter().flat_map(|mirror| mirror.objects()) {
                let Reported { mut conditions } = object.member("status").unwrap_or_default();
                if !conditions.iter().any(|condition| condition.r#type == READY) {
                    conditions.push(Condition { r#type: READY.into(), status: String::new() });
                }
                for Condition { r#type, status } in conditions {
                    let status = STATUSES.into_iter().find(|known| *known == status).unwrap_or("Unknown");
                    *counts.entry((r#type, status)).or_default() += 1;
                }
            }
        }
        self.runtime.metrics.sample(&self.name, &self.queue.load(), counts);
    }

    /// Runs one pass, for unit tests. Returns `None` if there is no such object.
    pub async fn run_once(self: &Arc<Self>, key: Key) -> Option<Outcome> {
        Turn::new(self, key, Arc::default()).run().await
    }

    async fn follow_wakeups(self: Arc<Self>) {
        let follow = async {
            let mut wakeups = self.reconciler.wakeups();
            while let Some(wake) = wakeups.next().await {
                let keys = match wake {
                    Wake::Object(key) => vec![key],
                    Wake::All => self.parents.iter().flat_map(|mirror| mirror.keys()).collect(),
                };
                keys.iter().for_each(|key| self.queue.wake(key, Priority::Normal, None));
                tokio::task::coop::consume_budget().await;
            }
        };
        if let Err(panic) = AssertUnwindSafe(follow).catch_unwind().await {
            tracing::error!(
                "the wake-ups of {} have ended in a panic: {}",
                self.outline.kind,
                panic_text(&*panic)
            );
        }
    }

    async fn parent(&self, key: &Key) -> Result<Option<Arc<Stored>>, Fault> {
        let Some(mirror) = self.parents.iter().find(|mirror| mirror.spans(key.namespace())) else {
            return Ok(None);
        };
        match mirror.ready().await {
            Err(fault) if fault.is_missing_kind() => return Ok(None),
            ready => ready?,
        }
        self.runtime.cluster.sources(&self.outline.kind).resolve_doubts().await?;
        Ok(mirror.get(key))
    }
}

/// Queues the parents as their mirror hears of them.
struct Feed {
    queue: Arc<Queue>,
    has_status: bool,
}

impl Listener for Feed {
    fn existing(&self, object: &Arc<Stored>) {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Observed {
            observed_generation: Option<i64>,
        }

        // What was changed while the operator was down goes before what merely needs checking.
        let observed = object.member::<Observed>("status").and_then(|status| status.observed_generation);
        let is_behind = object.deleting || self.has_status && observed != object.generation;
        self.queue.wake(&object.key, if is_behind { Priority::Normal } else { Priority::Background }, None);
    }

    fn changed(&self, old: Option<&Arc<Stored>>, new: Option<&Arc<Stored>>, cause: Option<Revision>) {
        if let Some(object) = new.or(old) {
            self.queue.wake(&object.key, Priority::Urgent, cause);
        }
    }
}
