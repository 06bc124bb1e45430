//! All that is cached of one kind in one cluster. Reconcilers that want the same watch share it.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use kube::core::{Expression, Selector};
use parking_lot::Mutex;

use super::{Mirror, Stored, Subscription, Target, lookup::Lookup};
use crate::{
    Key, Kind,
    cluster::{Call, Fault, Server},
    queue::Waker,
};

/// Each mirror is a connection. Past this many for one kind, new lists share wider mirrors.
const MAX_NARROW_MIRRORS: usize = 32;

pub(crate) struct Sources {
    pub kind: Kind,
    server: Server,
    optional: bool,
    mirrors: Mutex<Vec<Weak<Mirror>>>,
    lookups: Mutex<Vec<Weak<Lookup>>>,
    /// Objects that we have written without hearing the result, so the cache may be behind us.
    /// Each has a token, which a later doubt replaces.
    doubted: Mutex<HashMap<Key, u64>>,
}

impl Sources {
    pub fn new(server: Server, kind: Kind, optional: bool) -> Self {
        Self {
            kind,
            server,
            optional,
            mirrors: Mutex::default(),
            lookups: Mutex::default(),
            doubted: Mutex::default(),
        }
    }

    pub fn target(&self, namespace: Option<Arc<str>>, selector: &Selector) -> Target {
        let (server, kind) = (self.server.clone(), self.kind.clone());
        Target { server, kind, namespace, selector: selector.to_string(), optional: self.optional }
    }

    /// The mirror of exactly this namespace and selector.
    pub fn mirror(&self, namespace: Option<Arc<str>>, selector: &Selector) -> Arc<Mirror> {
        let wanted = |mirror: &Mirror| mirror.namespace == namespace && mirror.selector == *selector;
        shared(&self.mirrors, wanted, || {
            Mirror::start(self.target(namespace.clone(), selector), selector.clone())
        })
    }

    /// A mirror that holds at least what is asked for. `watched` is the widest that we may watch.
    pub fn mirror_with(
        &self,
        namespace: Option<Arc<str>>,
        selector: &Selector,
        watched: Option<Arc<str>>,
    ) -> Arc<Mirror> {
        let mirrors = self.mirrors();
        let serves = |mirror: &&Arc<Mirror>| {
            mirror.spans(namespace.as_deref())
                && (mirror.selector.selects_all() || mirror.selector == *selector)
        };
        if let Some(mirror) = mirrors.iter().find(serves) {
            return mirror.clone();
        }
        if mirrors.len() < MAX_NARROW_MIRRORS {
            return self.mirror(namespace, selector);
        }
        let required_keys = selector.clone().into_iter().filter_map(|term| match term {
            Expression::Equal(key, _) | Expression::In(key, _) | Expression::Exists(key) => {
                Some(Expression::Exists(key))
            }
            _ => None,
        });
        self.mirror(watched, &required_keys.collect())
    }

    pub fn mirrors(&self) -> Vec<Arc<Mirror>> {
        self.mirrors.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Reads one object by name. `hold` gets the subscription first, so it is kept on failure too.
    pub async fn read(
        &self,
        key: &Key,
        watched: Option<Arc<str>>,
        waker: &Waker,
        hold: impl Fn(Subscription),
    ) -> Result<Option<Arc<Stored>>, Fault> {
        self.resolve_doubts().await?;
        for mirror in self.mirrors().iter().filter(|mirror| mirror.spans(key.namespace())) {
            let is_complete = mirror.selector.selects_all();
            if is_complete || mirror.get(key).is_some() {
                hold(mirror.subscribe_by_name(key, waker).await);
                mirror.ready().await?;
                let object = mirror.get(key);
                if is_complete || object.is_some() {
                    return Ok(object);
                }
            }
        }
        let start = || Lookup::start(self.target(watched.clone(), &Selector::default()));
        let lookup = shared(&self.lookups, |lookup| lookup.namespace == watched, start);
        hold(lookup.subscribe(key, waker));
        lookup.ready().await?;
        match lookup.get(key) {
            Ok(known) => Ok(known),
            Err(epoch) => self.get(key).await.inspect(|object| lookup.fill(key, epoch, object.clone())),
        }
    }

    /// Reads one object from the server, and lets the cache know.
    pub async fn fetch(&self, key: &Key) -> Result<Option<Arc<Stored>>, Fault> {
        // Only what was cached before we asked is shown to be gone by the answer.
        let mut before: Vec<_> = self.mirrors().iter().filter_map(|mirror| mirror.get(key)).collect();
        before.extend(self.lookups().iter().filter_map(|lookup| lookup.get(key).ok().flatten()));
        let object = self.get(key).await?;
        match &object {
            Some(object) => self.learn(object),
            None => before.iter().for_each(|gone| self.learn_removal(gone)),
        }
        Ok(object)
    }

    pub fn learn(&self, object: &Arc<Stored>) {
        self.mirrors()
            .iter()
            .filter(|mirror| mirror.spans(object.key.namespace()))
            .for_each(|m| m.learn(object));
        self.lookups().iter().for_each(|lookup| lookup.learn(object));
    }

    pub fn learn_removal(&self, object: &Arc<Stored>) {
        let mirrors = self.mirrors();
        mirrors
            .iter()
            .filter(|mirror| mirror.spans(object.key.namespace()))
            .for_each(|m| m.learn_removal(object));
        self.lookups().iter().for_each(|lookup| lookup.learn_removal(object));
    }

    pub fn doubt(&self, key: &Key) {
        self.doubted.lock().insert(key.clone(), fastrand::u64(..));
    }

    /// Fetches the objects in doubt. Every read from the cache comes after this.
    pub async fn resolve_doubts(&self) -> Result<(), Fault> {
        let doubted = self.doubted.lock().clone();
        for (key, token) in doubted {
            match self.fetch(&key).await {
                // If we may not read it, or its kind is gone, there is nothing more to learn.
                Err(fault) if fault.code() != Some(403) && !fault.is_missing_kind() => return Err(fault),
                _ => self.doubted.lock().retain(|doubted, latest| (doubted, *latest) != (&key, token)),
            }
        }
        Ok(())
    }

    async fn get(&self, key: &Key) -> Result<Option<Arc<Stored>>, Fault> {
        match self.server.object(Call::get(&self.kind, key)).await {
            Err(fault) if fault.code() == Some(404) => Ok(None),
            answer => answer.map(Some),
        }
    }

    fn lookups(&self) -> Vec<Arc<Lookup>> {
        self.lookups.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

fn shared<T>(
    all: &Mutex<Vec<Weak<T>>>,
    wanted: impl Fn(&T) -> bool,
    start: impl FnOnce() -> Arc<T>,
) -> Arc<T> {
    let mut all = all.lock();
    all.retain(|source| source.strong_count() > 0);
    let running = all.iter().filter_map(Weak::upgrade).find(|source| wanted(source));
    running.unwrap_or_else(|| {
        let source = start();
        all.push(Arc::downgrade(&source));
        source
    })
}
