//! Finding a mirror's objects by something other than their name.

use std::{
    collections::{BTreeSet, HashMap},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use super::{Revision, Stored, Subscribers};
use crate::Key;

type Extract = Arc<dyn Fn(&Stored) -> Vec<String> + Send + Sync>;

/// What an index files objects under.
#[derive(Clone)]
pub(crate) struct IndexBy {
    name: String,
    extract: Extract,
}

impl IndexBy {
    /// Indexes with one name are taken to be the same index.
    pub fn new(name: String, extract: impl Fn(&Stored) -> Vec<String> + Send + Sync + 'static) -> Self {
        Self { name, extract: Arc::new(extract) }
    }

    /// Files every object under the empty string.
    pub fn nothing() -> Self {
        Self::new(String::new(), |_| vec![String::new()])
    }

    pub fn label(key: &str) -> Self {
        let key = key.to_owned();
        Self::new(format!("label {key}"), move |object| {
            object.meta().labels.and_then(|mut labels| labels.remove(&key)).into_iter().collect()
        })
    }

    pub fn values(&self, object: &Stored) -> Vec<String> {
        // An author's function may panic, and this may be the watch's task.
        catch_unwind(AssertUnwindSafe(|| (self.extract)(object))).unwrap_or_default()
    }

    pub fn equals(self, value: &str, namespace: Option<Arc<str>>) -> Term {
        Term { index: self, entry: (value.to_owned(), namespace) }
    }
}

/// A value, in one namespace or in any.
pub(super) type Entry = (String, Option<Arc<str>>);

/// One question to an index.
#[derive(Clone)]
pub(crate) struct Term {
    pub(super) index: IndexBy,
    pub(super) entry: Entry,
}

impl Term {
    pub(super) fn index_name(&self) -> &str {
        &self.index.name
    }
}

pub(super) struct Index {
    by: IndexBy,
    keys: HashMap<String, BTreeSet<Key>>,
    pub subscribers: Subscribers<Entry>,
}

impl Index {
    pub fn new<'a>(by: &IndexBy, objects: impl Iterator<Item = &'a Arc<Stored>>) -> Self {
        let mut index = Self { by: by.clone(), keys: HashMap::new(), subscribers: Subscribers::default() };
        objects.for_each(|object| index.update(None, Some(object), None));
        index
    }

    pub fn find<'a>(&'a self, (value, namespace): &'a Entry) -> impl Iterator<Item = &'a Key> {
        // Keys sort by namespace, and the empty name comes first in each.
        let first = Key { namespace: namespace.clone(), name: "".into() };
        let keys = self.keys.get(value).map(|keys| keys.range(first..)).into_iter().flatten();
        keys.take_while(move |key| namespace.is_none() || key.namespace == *namespace)
    }

    /// Refiles an object, and wakes those who read the values that it had or has.
    pub fn update(&mut self, old: Option<&Stored>, new: Option<&Stored>, cause: Option<Revision>) {
        for (object, present) in [(old, false), (new, true)] {
            let Some(object) = object else { continue };
            for value in self.by.values(object) {
                self.subscribers.wake(&(value.clone(), object.key.namespace.clone()), cause);
                self.subscribers.wake(&(value.clone(), None), cause);
                if present {
                    self.keys.entry(value).or_default().insert(object.key.clone());
                } else if self
                    .keys
                    .get_mut(&value)
                    .is_some_and(|keys| keys.remove(&object.key) && keys.is_empty())
                {
                    self.keys.remove(&value);
                }
            }
        }
    }
}
