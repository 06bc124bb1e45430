//! A local copy of every object of one kind that matches a selector.

use std::{sync::Arc, time::Duration};

use kube::core::{Selector, SelectorExt};
use parking_lot::Mutex;

use super::{
    Listener, Phase, Readiness, Stored, Subscription, Target, Term, Version,
    store::Store,
    watch::{Event, Sink, Watch},
};
use crate::{Key, cluster::Fault, queue::Waker};

/// Only a large list takes longer.
const QUICK_LIST: Duration = Duration::from_secs(1);

pub(crate) struct Mirror {
    pub(super) namespace: Option<Arc<str>>,
    pub(super) selector: Selector,
    shared: Arc<Shared>,
    watch: Watch,
}

#[derive(Default)]
struct Shared {
    store: Mutex<Store>,
    readiness: Readiness,
}

impl Mirror {
    pub(super) fn start(target: Target, selector: Selector) -> Arc<Self> {
        let shared = Arc::new(Shared::default());
        let namespace = target.namespace.clone();
        Arc::new(Self { namespace, selector, watch: Watch::start(target, shared.clone()), shared })
    }

    /// Waits for the first attempt to list.
    pub async fn ready(&self) -> Result<(), Fault> {
        self.shared.readiness.wait().await
    }

    /// Waits for a quick list only. Returns whether it is still listing.
    pub async fn is_slow(&self) -> bool {
        let Phase::Starting(since) = *self.shared.readiness.0.borrow() else { return false };
        tokio::time::timeout_at(since + QUICK_LIST, self.ready()).await.is_err()
    }

    /// Waits for a list to succeed, however long that takes.
    pub async fn synced(&self) {
        self.shared.readiness.wait_until_ready().await;
    }

    /// Makes readers wait for a new list, which holds all that anyone has written until now.
    pub fn catch_up(&self) {
        self.shared.readiness.0.send_if_modified(|phase| {
            // A mirror that has failed is listing again and again already.
            let answers = !matches!(phase, Phase::Failed(_));
            if answers {
                *phase = Phase::default();
                self.watch.relist();
            }
            answers
        });
    }

    pub fn get(&self, key: &Key) -> Option<Arc<Stored>> {
        self.shared.store.lock().get(key).cloned()
    }

    pub fn find(&self, term: &Term) -> Vec<Arc<Stored>> {
        self.shared.store.lock().find(term)
    }

    pub fn keys(&self) -> Vec<Key> {
        self.shared.store.lock().objects().map(|object| object.key.clone()).collect()
    }

    pub fn size(&self) -> usize {
        self.shared.store.lock().objects().count()
    }

    pub fn objects(&self) -> Vec<Arc<Stored>> {
        self.shared.store.lock().objects().cloned().collect()
    }

    /// Tells `listener` of the objects there are, and of each change for as long as it lives.
    pub fn listen(&self, listener: &Arc<dyn Listener>) {
        self.shared.store.lock().listen(listener);
    }

    /// Waits for the first attempt to list, which would otherwise wake the pass that is asking.
    pub async fn subscribe(self: &Arc<Self>, term: &Term, waker: &Waker) -> Subscription {
        let _ = self.ready().await;
        self.subscribe_now(term, waker)
    }

    pub fn subscribe_now(self: &Arc<Self>, term: &Term, waker: &Waker) -> Subscription {
        let id = self.shared.store.lock().subscribe(term, waker);
        let (mirror, name, entry) = (self.clone(), term.index.name.clone(), term.entry.clone());
        Subscription::new(move || {
            if let Some(index) = mirror.shared.store.lock().indexes.get_mut(&name) {
                index.subscribers.remove(&entry, id);
            }
        })
    }

    pub(super) async fn subscribe_by_name(self: &Arc<Self>, key: &Key, waker: &Waker) -> Subscription {
        let _ = self.ready().await;
        let id = self.shared.store.lock().by_name.add(key.clone(), waker);
        let (mirror, key) = (self.clone(), key.clone());
        Subscription::new(move || {
            mirror.shared.store.lock().by_name.remove(&key, id);
        })
    }

    pub fn spans(&self, namespace: Option<&str>) -> bool {
        self.namespace.is_none() || self.namespace.as_deref() == namespace
    }

    pub(super) fn learn(&self, object: &Arc<Stored>) {
        self.shared.store.lock().learn(object, self.selects(object));
    }

    pub(super) fn learn_removal(&self, object: &Arc<Stored>) {
        self.shared.store.lock().learn_removal(object, self.selects(object));
    }

    fn selects(&self, object: &Stored) -> bool {
        self.selector.selects_all() || self.selector.matches(&object.labels())
    }
}

impl Sink for Shared {
    const SPARSE: bool = false;

    fn listing(&self) {
        self.store.lock().listing();
    }

    fn listed(&self, objects: Vec<Arc<Stored>>, version: Version) {
        let mut store = self.store.lock();
        store.listed(objects, version);
        if self.readiness.listed() {
            store.wake_all();
        }
    }

    fn event(&self, event: Event) {
        self.store.lock().event(event);
    }

    fn failed(&self, fault: &Fault) {
        if self.readiness.failed(fault) {
            let mut store = self.store.lock();
            store.listing();
            store.listed(Vec::new(), 0);
            store.wake_all();
        }
    }
}
