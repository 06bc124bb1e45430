//! A mirror's contents, and the rules for merging a watch with what this operator learns first hand.
//!
//! An answer to our own request arrives before or after its event, in no set order. Versions decide.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak},
};

use super::{Revision, Stored, Subscribers, Term, Version, index::Index, watch::Event};
use crate::{Key, queue::Waker};

/// Hears of everything that happens in a mirror. Called under its lock.
pub(crate) trait Listener: Send + Sync {
    /// An object that was there at the start.
    fn existing(&self, object: &Arc<Stored>);

    /// `old` and `new` are one and the same for a change that a later one has overtaken.
    fn changed(&self, old: Option<&Arc<Stored>>, new: Option<&Arc<Stored>>, cause: Option<Revision>);
}

#[derive(Default)]
pub(super) struct Store {
    entries: HashMap<Key, Entry>,
    /// The watch has delivered everything up to here. `None` before the first list.
    watermark: Option<Version>,
    /// Versions that we have learned first hand, and the watch has yet to deliver.
    ahead: BTreeMap<Version, Key>,
    /// Keys that were ahead when a list began, so that events for them may never come.
    overtaken: Vec<Key>,
    pub indexes: HashMap<Arc<str>, Index>,
    pub by_name: Subscribers<Key>,
    listeners: Vec<Weak<dyn Listener>>,
}

struct Entry {
    object: Arc<Stored>,
    presence: Presence,
}

/// An entry that readers can't see is kept to hold off the older events still on their way.
#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Visible,
    /// It no longer matches the selector.
    Unselected,
    Deleted,
}

impl Store {
    pub fn get(&self, key: &Key) -> Option<&Arc<Stored>> {
        self.entries.get(key).and_then(Entry::visible)
    }

    pub fn objects(&self) -> impl Iterator<Item = &Arc<Stored>> {
        self.entries.values().filter_map(Entry::visible)
    }

    pub fn subscribe(&mut self, term: &Term, waker: &Waker) -> u64 {
        self.index(term).subscribers.add(term.entry.clone(), waker)
    }

    pub fn find(&mut self, term: &Term) -> Vec<Arc<Stored>> {
        let keys: Vec<Key> = self.index(term).find(&term.entry).cloned().collect();
        keys.iter().filter_map(|key| self.get(key).cloned()).collect()
    }

    pub fn listen(&mut self, listener: &Arc<dyn Listener>) {
        if self.watermark.is_some() {
            self.objects().for_each(|object| listener.existing(object));
        }
        self.listeners.retain(|listener| listener.strong_count() > 0);
        self.listeners.push(Arc::downgrade(listener));
    }

    pub fn wake_all(&self) {
        self.by_name.wake_all();
        self.indexes.values().for_each(|index| index.subscribers.wake_all());
    }

    /// An object from the answer to our own request.
    pub fn learn(&mut self, object: &Arc<Stored>, selected: bool) {
        // If the watch is past it, the object may have changed or gone since.
        if self.watermark.is_some_and(|watermark| object.version <= watermark) {
            return;
        }
        self.ahead.insert(object.version, object.key.clone());
        if self.entries.get(&object.key).is_none_or(|entry| entry.object.version < object.version) {
            self.put(object.clone(), if selected { Presence::Visible } else { Presence::Unselected });
        }
    }

    /// An object that we have deleted, or found to be gone, in its last known state.
    pub fn learn_removal(&mut self, object: &Arc<Stored>, selected: bool) {
        // The watch may not have brought it yet.
        self.learn(object, selected);
        if let Some(last) = self.get(&object.key).filter(|known| known.uid == object.uid).cloned() {
            let entry = Entry { object: last, presence: Presence::Deleted };
            self.replace(&object.key, Some(entry), Some(Revision::removal(&object.uid)));
        }
    }

    pub fn event(&mut self, event: Event) {
        let (version, object, removed) = match event {
            Event::Bookmark(version) => return self.advance(version),
            Event::Written(object) => (object.version, object, false),
            Event::Removed(object) => (object.version, object, true),
        };
        let known = self.entries.get(&object.key).map(|entry| entry.object.version);
        if removed && known.is_some_and(|known| known <= version) {
            self.remove(object);
        } else if !removed && known.is_none_or(|known| known < version) {
            self.put(object, Presence::Visible);
        } else if !self.ahead.contains_key(&version) {
            // Somebody's change was folded into the answer to our write, which woke nobody as ours.
            self.touch(&object.key);
        }
        self.advance(version);
    }

    /// A list is about to be asked for, and will include all that we have learned so far.
    pub fn listing(&mut self) {
        self.overtaken.extend(std::mem::take(&mut self.ahead).into_values());
    }

    pub fn listed(&mut self, objects: Vec<Arc<Stored>>, version: Version) {
        let first = self.watermark.is_none();
        let mut listed: HashMap<Key, Arc<Stored>> = objects.into_iter().map(|o| (o.key.clone(), o)).collect();
        let keys: Vec<Key> = self.entries.keys().cloned().collect();
        for key in keys {
            let (known, found) = (self.entries[&key].object.clone(), listed.remove(&key));
            let learned_since = known.version > version && self.ahead.contains_key(&known.version);
            match found {
                _ if learned_since => {}
                Some(found) if found.revision() == known.revision() => {}
                Some(found) => self.put(found, Presence::Visible),
                None => self.replace(&key, None, None),
            }
        }
        listed.into_values().for_each(|object| self.put(object, Presence::Visible));
        std::mem::take(&mut self.overtaken).iter().for_each(|key| self.touch(key));
        self.advance(version);
        if first {
            let listeners = self.listeners.iter().filter_map(Weak::upgrade);
            listeners.for_each(|listener| self.objects().for_each(|object| listener.existing(object)));
        }
    }

    fn advance(&mut self, version: Version) {
        self.watermark = Some(version);
        while let Some(passed) = self.ahead.first_entry().filter(|entry| *entry.key() <= version) {
            let key = passed.remove();
            let is_spent =
                |entry: &Entry| entry.presence == Presence::Unselected && entry.object.version <= version;
            if self.entries.get(&key).is_some_and(is_spent) {
                self.entries.remove(&key);
            }
        }
    }

    fn put(&mut self, object: Arc<Stored>, presence: Presence) {
        let is_deleted =
            |entry: &Entry| entry.presence == Presence::Deleted && entry.object.uid == object.uid;
        let presence =
            if self.entries.get(&object.key).is_some_and(is_deleted) { Presence::Deleted } else { presence };
        let (key, cause) = (object.key.clone(), object.revision());
        self.replace(&key, Some(Entry { object, presence }), Some(cause));
    }

    /// `last` is the object's final state, which listeners get in place of the one we held.
    fn remove(&mut self, last: Arc<Stored>) {
        let Some(old) = self.entries.remove(&last.key).as_ref().and_then(Entry::visible).cloned() else {
            return;
        };
        let cause = Some(Revision::removal(&last.uid));
        self.wake(&last.key, Some(&old), None, cause);
        self.tell(Some(&last), None, cause);
    }

    fn replace(&mut self, key: &Key, entry: Option<Entry>, cause: Option<Revision>) {
        let new = entry.as_ref().and_then(Entry::visible).cloned();
        let old = match entry {
            Some(entry) => self.entries.insert(key.clone(), entry),
            None => self.entries.remove(key),
        };
        let old = old.as_ref().and_then(Entry::visible);
        if old.is_some() || new.is_some() {
            self.wake(key, old.map(|old| &**old), new.as_deref(), cause);
            self.tell(old, new.as_ref(), cause);
        }
    }

    fn touch(&mut self, key: &Key) {
        if let Some(object) = self.get(key).cloned() {
            self.wake(key, None, Some(&object), None);
            self.tell(Some(&object), Some(&object), None);
        }
    }

    fn wake(&mut self, key: &Key, old: Option<&Stored>, new: Option<&Stored>, cause: Option<Revision>) {
        self.by_name.wake(key, cause);
        self.indexes.values_mut().for_each(|index| index.update(old, new, cause));
    }

    fn tell(&self, old: Option<&Arc<Stored>>, new: Option<&Arc<Stored>>, cause: Option<Revision>) {
        if self.watermark.is_some() {
            self.listeners
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|listener| listener.changed(old, new, cause));
        }
    }

    fn index(&mut self, term: &Term) -> &mut Index {
        let objects = self.entries.values().filter_map(Entry::visible);
        self.indexes.entry(term.index.name.clone()).or_insert_with(|| Index::new(&term.index, objects))
    }
}

impl Entry {
    fn visible(&self) -> Option<&Arc<Stored>> {
        (self.presence == Presence::Visible).then_some(&self.object)
    }
}

#[cfg(test)]
mod tests;
