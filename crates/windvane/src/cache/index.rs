//! Finding a mirror's objects by something other than their name.

use std::{
    collections::BTreeSet,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use super::{Revision, Stored, Subscribers};
use crate::Key;

type Extract = Arc<dyn Fn(&Stored) -> Vec<String> + Send + Sync>;

/// What an index files objects under.
#[derive(Clone)]
pub(crate) struct IndexBy {
    pub(super) name: Arc<str>,
    extract: Extract,
}

impl IndexBy {
    /// Indexes with one name are taken to be the same index.
    pub fn new(name: String, extract: impl Fn(&Stored) -> Vec<String> + Send + Sync + 'static) -> Self {
        Self { name: name.into(), extract: Arc::new(extract) }
    }

    /// Files every object under the empty string.
    pub fn nothing() -> Self {
        Self::new(String::new(), |_| vec![String::new()])
    }

    pub fn label(key: &str) -> Self {
        let key = key.to_owned();
        Self::new(format!("label {key}"), move |object| Vec::from_iter(object.label(&key)))
    }

    pub fn values(&self, object: &Stored) -> Vec<String> {
        // An author's function may panic, and this may be the watch's task.
        catch_unwind(AssertUnwindSafe(|| (self.extract)(object))).unwrap_or_default()
    }

    pub fn equals(self, value: &str, namespace: Option<Arc<str>>) -> Term {
        Term { index: self, entry: (value.into(), namespace) }
    }
}

/// A value, in one namespace or in any.
pub(super) type Entry = (Arc<str>, Option<Arc<str>>);

/// One question to an index.
#[derive(Clone)]
pub(crate) struct Term {
    pub(super) index: IndexBy,
    pub(super) entry: Entry,
}

pub(super) struct Index {
    by: IndexBy,
    keys: BTreeSet<(Arc<str>, Key)>,
    pub subscribers: Subscribers<Entry>,
}

impl Index {
    pub fn new<'a>(by: &IndexBy, objects: impl Iterator<Item = &'a Arc<Stored>>) -> Self {
        let mut index = Self { by: by.clone(), keys: BTreeSet::new(), subscribers: Subscribers::default() };
        objects.for_each(|object| index.update(None, Some(object), None));
        index
    }

    pub fn find<'a>(&'a self, (value, namespace): &'a Entry) -> impl Iterator<Item = &'a Key> {
        // Keys sort by namespace, and the empty name comes first in each.
        let first = Key { namespace: namespace.clone(), name: "".into() };
        let is_wanted = move |(found, key): &&(Arc<str>, Key)| {
            found == value && (namespace.is_none() || key.namespace == *namespace)
        };
        self.keys.range((value.clone(), first)..).take_while(is_wanted).map(|(_, key)| key)
    }

    /// Refiles an object, and wakes those who read the values that it had or has.
    pub fn update(&mut self, old: Option<&Stored>, new: Option<&Stored>, cause: Option<Revision>) {
        for (object, present) in [(old, false), (new, true)] {
            let Some(object) = object else { continue };
            for value in self.by.values(object).into_iter().map(Arc::<str>::from) {
                self.subscribers.wake(&(value.clone(), object.key.namespace.clone()), cause);
                self.subscribers.wake(&(value.clone(), None), cause);
                match present {
                    true => self.keys.insert((value, object.key.clone())),
                    false => self.keys.remove(&(value, object.key.clone())),
                };
            }
        }
    }
}
