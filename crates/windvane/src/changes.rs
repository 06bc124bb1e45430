//! A stream of what happens to the objects of a kind.

use std::{
    collections::{HashMap, VecDeque},
    marker::PhantomData,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{Stream, task::AtomicWaker};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use crate::{
    Result,
    cache::{Listener, Mirror, Revision, Stored},
    context::Filter,
};

/// When this many changes are unread, each object's are merged into one, as a relist would.
const BACKLOG: usize = 10_000;

/// What happened to one object.
///
/// An object that comes to match the query counts as created, and one that stops as deleted.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Change<K> {
    /// It was there when the stream began.
    Existing(K),
    /// It is new, if only by its UID.
    Created(K),
    /// It has changed, perhaps more than once.
    #[non_exhaustive]
    Changed {
        /// As the stream last told of it.
        old: K,
        /// As it is now.
        new: K,
    },
    /// It is gone. This is the last state that was seen of it.
    Deleted(K),
}

/// The changes to the objects that match a query. See [`TaskContext::changes`](crate::TaskContext::changes).
///
/// Replaying them always gives the cluster's state: after a gap in the watch, the difference is
/// told as changes, and what has not changed is not told again. Only an object that both came and
/// went inside a gap is missed. An object that does not decode is logged and left out.
pub struct Changes<K> {
    inbox: Arc<Inbox>,
    mirrors: Vec<Arc<Mirror>>,
    kind: PhantomData<fn() -> K>,
}

struct Inbox {
    filter: Filter,
    unread: Mutex<Unread>,
    reader: AtomicWaker,
}

#[derive(Default)]
struct Unread {
    changes: VecDeque<Change<Arc<Stored>>>,
    /// How many were left by the last merge, which sets when the next is worth it.
    merged: usize,
}

impl<K> Changes<K> {
    pub(crate) fn new(mirrors: Vec<Arc<Mirror>>, filter: Filter) -> Self {
        let inbox = Arc::new(Inbox { filter, unread: Mutex::default(), reader: AtomicWaker::new() });
        let listener: Arc<dyn Listener> = inbox.clone();
        mirrors.iter().for_each(|mirror| mirror.listen(&listener));
        Self { inbox, mirrors, kind: PhantomData }
    }

    /// Waits until the stream has begun: whatever is created after this is told as created.
    pub async fn started(&self) {
        futures::future::join_all(self.mirrors.iter().map(|mirror| mirror.synced())).await;
    }
}

impl<K: DeserializeOwned> Stream for Changes<K> {
    type Item = Change<K>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Change<K>>> {
        self.inbox.reader.register(cx.waker());
        loop {
            let Some(change) = self.inbox.unread.lock().changes.pop_front() else { return Poll::Pending };
            if let Some(change) = decode(&change) {
                return Poll::Ready(Some(change));
            }
        }
    }
}

fn decode<K: DeserializeOwned>(change: &Change<Arc<Stored>>) -> Option<Change<K>> {
    let decode = |object: &Stored| -> Option<K> {
        let decoded: Result<K> = object.decode();
        decoded.inspect_err(|error| tracing::warn!("left out of a stream of changes: {error}")).ok()
    };
    match change {
        Change::Existing(object) => decode(object).map(Change::Existing),
        change => {
            between(change.before().and_then(|old| decode(old)), change.after().and_then(|new| decode(new)))
        }
    }
}

fn between<T>(old: Option<T>, new: Option<T>) -> Option<Change<T>> {
    match (old, new) {
        (Some(old), Some(new)) => Some(Change::changed(old, new)),
        (old, new) => new.map(Change::Created).or(old.map(Change::Deleted)),
    }
}

impl<T> Change<T> {
    /// A [`Changed`](Self::Changed), for tests.
    pub fn changed(old: T, new: T) -> Self {
        Self::Changed { old, new }
    }

    fn before(&self) -> Option<&T> {
        match self {
            Self::Changed { old, .. } | Self::Deleted(old) => Some(old),
            Self::Existing(_) | Self::Created(_) => None,
        }
    }

    fn after(&self) -> Option<&T> {
        match self {
            Self::Changed { new, .. } | Self::Existing(new) | Self::Created(new) => Some(new),
            Self::Deleted(_) => None,
        }
    }
}

impl Inbox {
    fn select(&self, object: Option<&Arc<Stored>>) -> Option<Arc<Stored>> {
        object.filter(|object| self.filter.matches(object)).cloned()
    }

    fn push(&self, changes: impl IntoIterator<Item = Change<Arc<Stored>>>) {
        let mut unread = self.unread.lock();
        unread.changes.extend(changes);
        if unread.changes.len() > BACKLOG.max(2 * unread.merged) {
            unread.changes = merge(unread.changes.drain(..));
            unread.merged = unread.changes.len();
        }
        self.reader.wake();
    }
}

impl Listener for Inbox {
    fn existing(&self, object: &Arc<Stored>) {
        self.push(self.select(Some(object)).map(Change::Existing));
    }

    fn changed(&self, old: Option<&Arc<Stored>>, new: Option<&Arc<Stored>>, _: Option<Revision>) {
        match (self.select(old), self.select(new)) {
            (Some(old), Some(new)) if Arc::ptr_eq(&old, &new) => {}
            (Some(old), Some(new)) if old.uid != new.uid => {
                self.push([Change::Deleted(old), Change::Created(new)])
            }
            (old, new) => self.push(between(old, new)),
        }
    }
}

/// Leaves one change for each object, besides its `Existing`, where its first one stood.
fn merge(changes: impl Iterator<Item = Change<Arc<Stored>>>) -> VecDeque<Change<Arc<Stored>>> {
    let mut merged: Vec<Option<Change<Arc<Stored>>>> = Vec::new();
    let mut places: HashMap<Box<str>, usize> = HashMap::new();
    for change in changes {
        let object = change.after().or(change.before()).filter(|_| !matches!(change, Change::Existing(_)));
        let place =
            object.map_or(merged.len(), |object| *places.entry(object.uid.clone()).or_insert(merged.len()));
        match merged.get_mut(place) {
            Some(first) => {
                *first = between(first.as_ref().and_then(Change::before).cloned(), change.after().cloned())
            }
            None => merged.push(Some(change)),
        }
    }
    merged.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cache::test_object;

    #[test]
    fn a_backlog_merges_to_what_a_relist_would_tell() {
        let at = |name, uid, version| test_object(name, uid, version, json!({}));
        let merged = merge(
            [
                Change::Existing(at("a", "1", 1)),
                Change::Changed { old: at("a", "1", 1), new: at("a", "1", 2) },
                Change::Created(at("brief", "2", 3)),
                Change::Changed { old: at("a", "1", 2), new: at("a", "1", 4) },
                Change::Deleted(at("brief", "2", 5)),
                Change::Deleted(at("b", "3", 6)),
                Change::Created(at("b", "4", 7)),
            ]
            .into_iter(),
        );
        let version = |object: Option<&Arc<Stored>>| object.map_or(0, |object| object.version);
        let versions: Vec<_> =
            merged.iter().map(|change| (version(change.before()), version(change.after()))).collect();
        assert_eq!(versions, [(0, 1), (1, 4), (6, 0), (0, 7)]);
    }
}
