//! Reading one object by name.

use std::sync::Arc;

use super::{Context, Site};
use crate::{
    Error, Key, Kind, Object, Result, access::Reads, cache::Stored, cluster::Fault, controller::Input,
};

impl<A> Context<A> {
    /// Reads an object from the cache, never older than this operator's last write to it.
    ///
    /// The parent runs again when the object changes, appears or goes.
    pub async fn get<K: Object>(&self, key: impl Into<Key>) -> Result<Option<K>>
    where
        A: Reads<K>,
    {
        let kind = Kind::of::<K>();
        self.site.hand_out_any(&kind, self.site.read(&kind, key.into()).await?)
    }

    /// As [`get`](Self::get), but while the object is absent the parent waits for it, and says so.
    pub async fn require<K: Object>(&self, key: impl Into<Key>) -> Result<K>
    where
        A: Reads<K>,
    {
        let kind = Kind::of::<K>();
        let key = self.site.locate(&kind, key.into())?;
        self.get(key.clone()).await?.ok_or_else(|| absent(&kind, &key))
    }

    /// As [`get`](Self::get), but from the API server: for the moment before a step that can't be
    /// undone, since the cache keeps no order across kinds.
    pub async fn fetch<K: Object>(&self, key: impl Into<Key>) -> Result<Option<K>>
    where
        A: Reads<K>,
    {
        let (site, kind) = (&self.site, Kind::of::<K>());
        let key = site.locate(&kind, key.into())?;
        site.read_unrecorded(&kind, &key).await??;
        let object = site.cluster.sources(&kind).fetch(&key).await?;
        site.record(&kind, key, object.as_deref());
        site.hand_out_any(&kind, object)
    }

    /// Makes the check that [`delete`](Self::delete) makes, before a destructive step outside the cluster.
    ///
    /// It reads the parent again from the API server, and all that the reconcile has read by name or as its children.
    /// If any of those has changed, it fails and the reconcile starts over.
    pub async fn confirm(&self) -> Result<()> {
        self.site.confirm_view(Purpose::OutsideStep).await
    }

    /// Whether the cluster serves an `optional(…)` kind. The parent runs again when that changes.
    pub async fn is_installed<K: Object>(&self) -> Result<bool>
    where
        A: Reads<K>,
    {
        let kind = Kind::of::<K>();
        let namespace = self.site.cluster.watched(&kind).into_iter().flatten().next();
        // Any name will do: it is the watch that knows.
        let probe = Key {
            namespace: namespace.or(kind.is_namespaced().then(|| "default".into())),
            name: "windvane".into(),
        };
        match self.site.read_unrecorded(&kind, &probe).await? {
            Err(Fault::KindMissing(_)) => Ok(false),
            answer => Ok(answer.map(|_| true)?),
        }
    }
}

/// What a reconcile is about to do when it reads its inputs again.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose<'a> {
    /// Delete the object with this UID, which may have changed since it is about to go anyway.
    Delete(&'a str),
    Prune,
    OutsideStep,
}

pub(super) fn absent(kind: &Kind, key: &Key) -> Error {
    Error::waiting(format_args!("{kind} {key} does not exist")).with_reason("InputMissing")
}

impl Site {
    pub(super) async fn read(&self, kind: &Kind, key: Key) -> Result<Option<Arc<Stored>>> {
        let key = self.locate(kind, key)?;
        let object = self.read_unrecorded(kind, &key).await??;
        self.record(kind, key, object.as_deref());
        Ok(object)
    }

    /// Reads and subscribes, but makes the object no input of destructive steps.
    pub(super) async fn read_unrecorded(
        &self,
        kind: &Kind,
        key: &Key,
    ) -> Result<Result<Option<Arc<Stored>>, Fault>> {
        let watched = self.cluster.watched_for(kind, key.namespace())?;
        let hold = |subscription| self.pass.hold(subscription);
        Ok(self.cluster.sources(kind).read(key, watched, &self.pass.waker, hold).await)
    }

    /// The latest read of an object replaces earlier ones: it is what the author went on with.
    fn record(&self, kind: &Kind, key: Key, object: Option<&Stored>) {
        let inputs = &mut self.pass.ledger().inputs;
        inputs.retain(|input| {
            !(input.key == key && input.kind == *kind && Arc::ptr_eq(&input.cluster, &self.cluster))
        });
        inputs.push(Input {
            cluster: self.cluster.clone(),
            kind: kind.clone(),
            key,
            seen: object.map(Stored::revision),
        });
    }

    /// Fails unless the parent, and all that the pass has read by name or as its children, are as the pass saw them.
    ///
    /// A pass that runs on a lagging cache would otherwise destroy what a newer spec or input wants.
    pub(super) async fn confirm_view(&self, purpose: Purpose<'_>) -> Result<()> {
        self.pass.confirm_parent().await?;
        let inputs = self.pass.ledger().inputs.clone();
        for Input { cluster, kind, key, seen } in inputs {
            let now = cluster.sources(&kind).fetch(&key).await?;
            if now.as_ref().is_some_and(|now| purpose == Purpose::Delete(&now.uid)) {
                continue;
            }
            let now = now.map(|object| object.revision());
            if now != seen && !now.is_some_and(|now| self.pass.ledger().own_writes.contains(&now)) {
                return Err(Error::stale(format_args!("{kind} {key}")));
            }
        }
        self.confirm_child_reads(purpose).await
    }
}
