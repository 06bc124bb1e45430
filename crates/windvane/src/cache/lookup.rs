//! A cache of just those objects of a kind that somebody reads by name.
//!
//! A mirror would hold every Secret in the cluster to serve one, and a watch for each name would
//! take a connection for each. This watches the kind's metadata, lists nothing, and forgets a name
//! when it hears that it has changed. The next reader fetches it.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::{
    Readiness, Revision, Stored, Subscribers, Subscription, Target, Version,
    watch::{Event, Sink, Watch},
};
use crate::{Key, cluster::Fault, queue::Waker};

pub(super) struct Lookup {
    pub namespace: Option<Arc<str>>,
    shared: Arc<Shared>,
    _watch: Watch,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    readiness: Readiness,
}

#[derive(Default)]
struct State {
    /// One entry for each name that has subscribers.
    entries: HashMap<Key, Entry>,
    subscribers: Subscribers<Key>,
}

#[derive(Default)]
struct Entry {
    /// `None` until fetched; then the object, or that there is none.
    known: Option<Option<Arc<Stored>>>,
    /// The latest version that we have heard of.
    version: Version,
    /// Versions from answers to our own requests, whose events are no news.
    ahead: Vec<Version>,
    /// Counts changes, so that a fetch can tell whether one came while it was under way.
    epoch: Epoch,
}

pub(super) type Epoch = u64;

impl Lookup {
    pub fn start(target: Target) -> Arc<Self> {
        let shared = Arc::new(Shared::default());
        Arc::new(Self {
            namespace: target.namespace.clone(),
            _watch: Watch::start(target, shared.clone()),
            shared,
        })
    }

    pub async fn ready(&self) -> Result<(), Fault> {
        self.shared.readiness.wait().await
    }

    pub fn subscribe(self: &Arc<Self>, key: &Key, waker: &Waker) -> Subscription {
        let mut state = self.shared.state.lock();
        state.entries.entry(key.clone()).or_default();
        let id = state.subscribers.add(key.clone(), waker);
        let (lookup, key) = (self.clone(), key.clone());
        Subscription::new(move || {
            let mut state = lookup.shared.state.lock();
            state.subscribers.remove(&key, id);
            if state.subscribers.of(&key).next().is_none() {
                state.entries.remove(&key);
            }
        })
    }

    /// What is known of a name, or else the epoch to hand to [`Self::fill`] after fetching it.
    pub fn get(&self, key: &Key) -> Result<Option<Arc<Stored>>, Epoch> {
        let state = self.shared.state.lock();
        let entry = state.entries.get(key).ok_or(Epoch::MAX)?;
        entry.known.clone().ok_or(entry.epoch)
    }

    pub fn fill(&self, key: &Key, epoch: Epoch, object: Option<Arc<Stored>>) {
        if let Some(entry) =
            self.shared.state.lock().entries.get_mut(key).filter(|entry| entry.epoch == epoch)
        {
            entry.version = object.as_ref().map_or(entry.version, |object| object.version);
            entry.known = Some(object);
        }
    }

    pub fn learn(&self, object: &Arc<Stored>) {
        let state = &mut *self.shared.state.lock();
        let Some(entry) = state.entries.get_mut(&object.key).filter(|entry| entry.version < object.version)
        else {
            return;
        };
        entry.ahead.push(object.version);
        entry.version = object.version;
        // Unless its fate is known, it may have been deleted since, by us too.
        entry.set(
            matches!(&entry.known, Some(Some(known)) if known.uid == object.uid)
                .then(|| Some(object.clone())),
        );
        state.subscribers.wake(&object.key, Some(object.revision()));
    }

    pub fn learn_removal(&self, object: &Stored) {
        let state = &mut *self.shared.state.lock();
        if let Some(entry) = state.entries.get_mut(&object.key) {
            entry.set(None);
            state.subscribers.wake(&object.key, Some(Revision::removal(&object.uid)));
        }
    }
}

impl Entry {
    fn set(&mut self, known: Option<Option<Arc<Stored>>>) {
        self.known = known;
        self.epoch += 1;
    }
}

impl State {
    fn forget_all(&mut self) {
        self.entries
            .values_mut()
            .for_each(|entry| *entry = Entry { epoch: entry.epoch + 1, ..Entry::default() });
        self.subscribers.wake_all();
    }
}

impl Sink for Shared {
    const SPARSE: bool = true;

    fn listed(&self, _: Vec<Arc<Stored>>, _: Version) {
        let mut state = self.state.lock();
        // Any change may have been missed, unless this is the start and nothing has been read.
        let starting = matches!(*self.readiness.0.borrow(), super::Phase::Starting(_));
        if !starting {
            state.forget_all();
        }
        self.readiness.listed();
    }

    fn event(&self, event: Event) {
        let (object, cause) = match &event {
            Event::Written(object) => (object, object.revision()),
            Event::Removed(object) => (object, Revision::removal(&object.uid)),
            Event::Bookmark(_) => return,
        };
        let state = &mut *self.state.lock();
        let Some(entry) = state.entries.get_mut(&object.key) else { return };
        let is_echo = entry.ahead.contains(&object.version) && matches!(event, Event::Written(_));
        entry.ahead.retain(|&version| version > object.version);
        if entry.version < object.version
            || entry.version == object.version && matches!(event, Event::Removed(_))
        {
            entry.version = object.version;
            entry.set(None);
        }
        if !is_echo {
            state.subscribers.wake(&object.key, Some(cause));
        }
    }

    fn failed(&self, fault: &Fault) {
        if self.readiness.failed(fault) {
            self.state.lock().forget_all();
        }
    }
}
