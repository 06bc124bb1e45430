//! A parent's children as a set: finding them, and removing those that are not wanted.

use std::sync::{Arc, LazyLock};

use kube::{api::PropagationPolicy, core::SelectorExt};
use serde_json::json;

use super::{Context, Site, read::Purpose};
use crate::{
    Error, Key, Kind, Object, Result,
    access::{Owns, Role},
    cache::{IndexBy, Mirror, Sources, Stored, Term},
    child::{Claim, Marks, PARENT_LABEL, SHARD_LABEL},
    cluster::{Call, Fault, Manner},
};

impl<A> Context<A> {
    /// One of this parent's children, from the cache. A stranger of that name is `None`.
    pub async fn child<K: Object>(&self, key: impl Into<Key>) -> Result<Option<K>>
    where
        A: Owns<K>,
    {
        let (site, kind) = (&self.site, Kind::of::<K>());
        let key = site.locate(&kind, key.into())?;
        let child = site.child(&kind, &key).await?;
        site.record_child_read(&kind, Some(key), child.as_slice());
        site.pass.recall_runs(&kind, child.as_slice());
        site.hand_out_any(&kind, child)
    }

    /// This parent's children of one kind, from the cache, by namespace and then by name. Retained
    /// and run-once children are among them, and so are those that are being deleted.
    pub async fn children<K: Object>(&self) -> Result<Vec<K>>
    where
        A: Owns<K>,
    {
        let (site, kind) = (&self.site, Kind::of::<K>());
        let children = site.children(&kind).await?;
        site.record_child_read(&kind, None, &children);
        site.pass.recall_runs(&kind, &children);
        children.iter().map(|child| site.hand_out(&kind, child)).collect()
    }

    /// Spares a child from this pass's [`prune`](Self::prune), without applying it.
    pub fn keep<K: Object>(&self, key: impl Into<Key>) -> Result<()>
    where
        A: Owns<K>,
    {
        self.site.keep(&Kind::of::<K>(), key.into()).map(drop)
    }

    /// Says "that is all that should exist": deletes the children, of every owned kind, that this
    /// pass has neither applied nor kept. Retained and run-once children are never pruned, nor are
    /// children of a [previous operator](crate::Operator::replaces) that the reconciler has never applied.
    ///
    /// It fails, and deletes nothing, if an apply of this pass has failed or is still under way, or
    /// if the parent or anything that the pass has read turns out to have changed.
    pub async fn prune(&self) -> Result<()> {
        self.site.prune().await
    }
}

impl Site {
    pub(super) fn keep(&self, kind: &Kind, key: Key) -> Result<Key> {
        let key = self.locate(kind, key)?;
        self.pass.ledger().wanted.insert(self.place_of(kind, &key));
        Ok(key)
    }

    /// Whether this reconcile has applied or kept the child.
    pub(super) fn is_wanted(&self, kind: &Kind, key: &Key) -> bool {
        self.pass.ledger().wanted.contains(&self.place_of(kind, key))
    }

    fn place_of(&self, kind: &Kind, key: &Key) -> (Arc<str>, String, Key) {
        (self.cluster.server.url.clone(), kind.qualified(), key.clone())
    }

    /// Whatever has this name among the operator's children, which may be another parent's.
    pub(super) async fn cached_child(&self, kind: &Kind, key: &Key) -> Result<Option<Arc<Stored>>> {
        let watched = self.cluster.watched_for(kind, key.namespace())?;
        let sources = self.cluster.sources(kind);
        Ok(match self.follow(&sources, watched).await {
            // What a user has just changed does not wait for all the others' children.
            (_, true) => sources.fetch(key).await?,
            (mirror, false) => caught_up(&sources, &mirror).await?.get(key),
        })
    }

    pub(super) async fn child(&self, kind: &Kind, key: &Key) -> Result<Option<Arc<Stored>>> {
        Ok(self.cached_child(kind, key).await?.filter(|child| self.lineage.claim(child) == Claim::Ours))
    }

    pub(super) async fn children(&self, kind: &Kind) -> Result<Vec<Arc<Stored>>, Fault> {
        let mut children = self.labelled(kind).await?;
        children.retain(|child| self.lineage.made(child));
        Ok(children)
    }

    /// What is labelled as this parent's, whoever made it.
    async fn labelled(&self, kind: &Kind) -> Result<Vec<Arc<Stored>>, Fault> {
        let (sources, mut found) = (self.cluster.sources(kind), Vec::new());
        for watched in self.cluster.watched(kind) {
            let (mirror, is_slow) = self.follow(&sources, watched).await;
            if is_slow {
                self.pass.place.lend_during(mirror.ready()).await?;
            }
            found.extend(caught_up(&sources, &mirror).await?.find(&self.family()));
        }
        Ok(found)
    }

    /// As [`labelled`](Self::labelled), but `None` while a large list is still under way or the cache is in doubt.
    pub(super) async fn labelled_without_waiting(&self, kind: &Kind) -> Option<Vec<Arc<Stored>>> {
        let sources = self.cluster.sources(kind);
        sources.resolve_doubts().await.ok()?;
        let mut found = Vec::new();
        for watched in self.cluster.watched(kind) {
            let (mirror, is_slow) = self.follow(&sources, watched).await;
            if is_slow {
                return None;
            }
            // If the list has failed, the parent is woken once it succeeds.
            if mirror.ready().await.is_ok() {
                found.extend(mirror.find(&self.family()));
            }
        }
        Some(found)
    }

    /// The children of every owned kind, with some that we did not make. With `fresh` they come from
    /// the server, and those others are ones that we would take, such as data restored from a backup.
    pub async fn all_children(&self, fresh: bool) -> Result<Vec<(Kind, Arc<Stored>)>> {
        let mut all = Vec::new();
        for kind in self.owned_kinds().await? {
            let children = match self.labelled(&kind).await {
                // A kind that is not installed has no objects.
                Err(Fault::KindMissing(_)) => continue,
                Ok(_) if fresh => self.list_children(&kind).await?,
                cached => cached?,
            };
            all.extend(children.into_iter().map(|child| (kind.clone(), child)));
        }
        Ok(all)
    }

    async fn list_children(&self, kind: &Kind) -> Result<Vec<Arc<Stored>>, Fault> {
        let mut children = self.cluster.list(kind, &self.lineage.selector()).await?;
        children.retain(|child| self.lineage.claim(child) == Claim::Ours);
        Ok(children)
    }

    pub(super) async fn owned_kinds(&self) -> Result<Vec<Kind>> {
        let mut kinds: Vec<Kind> = self.access.owned().cloned().collect();
        if !self.access.owns_run_time_kinds() {
            return Ok(kinds);
        }
        for recorded in self.pass.recorded_kinds().await {
            match self.cluster.discover(&recorded).await {
                // The record is on the parent, where its user can write too.
                Ok(kind) if self.access.allows(Role::Owns, &kind) && !kinds.contains(&kind) => {
                    kinds.push(kind)
                }
                Ok(_) | Err(Fault::KindMissing(_)) => {}
                Err(fault) => return Err(fault.into()),
            }
        }
        Ok(kinds)
    }

    /// The mirror of the operator's children, in which this parent now hears of its own, and whether
    /// it [is slow](Mirror::is_slow).
    async fn follow(&self, sources: &Sources, watched: Option<Arc<str>>) -> (Arc<Mirror>, bool) {
        let mirror = sources.mirror(watched, &self.lineage.kin());
        let is_slow = mirror.is_slow().await;
        if self.pass.ledger().followed.insert(Arc::as_ptr(&mirror).addr()) {
            self.pass.hold(mirror.subscribe_now(&self.family(), &self.pass.waker));
        }
        (mirror, is_slow)
    }

    fn family(&self) -> Term {
        static BY_PARENT: LazyLock<IndexBy> = LazyLock::new(|| IndexBy::label(PARENT_LABEL));
        BY_PARENT.clone().equals(&self.lineage.id, None)
    }

    async fn prune(&self) -> Result<()> {
        if self.is_lent {
            return Err(Error::invalid("a library cannot prune: it would delete its caller's children"));
        }
        if self.pass.ledger().unsettled > 0 {
            return Err(Error::failed(
                "nothing was pruned, because an apply has failed or is still under way",
            ));
        }
        // A parent that is being deleted gets no second look at a child that the cache lacked.
        let mut unwanted = self.all_children(self.pass.parent.deleting).await?;
        unwanted.retain(|(kind, child)| {
            let is_spared = |marks: Marks| marks.is_retained() || marks.is_once() || !marks.is_applied();
            !(self.is_wanted(kind, &child.key) || child.deleting || is_spared(Marks::of(child)))
                && self.lineage.made(child)
        });
        if self.is_orphaning() {
            self.pass.ledger().has_spared_child |= !unwanted.is_empty();
            return Ok(());
        }
        if !unwanted.is_empty() {
            self.confirm_view(Purpose::Prune).await?;
            self.confirm_lists().await?;
        }
        for (kind, child) in unwanted {
            self.remove(&kind, &child, Manner::if_unchanged(PropagationPolicy::Background)).await?;
            tracing::info!("pruned {kind} {}", child.key);
        }
        Ok(())
    }

    /// The children that this shard's watches lack, from the server.
    pub async fn children_of_other_shards(&self) -> Result<Vec<(Kind, Arc<Stored>)>> {
        let mut children = self.all_children(true).await?;
        children.retain(|(_, child)| !self.lineage.kin().matches(&child.labels()));
        Ok(children)
    }

    pub async fn relabel(&self, children: &[(Kind, Arc<Stored>)]) -> Result<()> {
        for (kind, child) in children {
            let patch = json!({"metadata": {"uid": child.uid, "labels": {SHARD_LABEL: self.lineage.shard.as_deref()}}});
            self.write(&child.key, Call::get(kind, &child.key).merge_patch(&patch)).await??;
        }
        Ok(())
    }
}

async fn caught_up<'a>(sources: &Sources, mirror: &'a Mirror) -> Result<&'a Mirror, Fault> {
    mirror.ready().await?;
    sources.resolve_doubts().await.map(|()| mirror)
}
