//! Records which children a reconcile has read, and reads them again before it deletes anything.

use std::sync::Arc;

use kube::core::SelectorExt;

use super::{Site, read::Purpose};
use crate::{
    Error, Key, Kind, Result,
    cache::Stored,
    child::{Claim, Lineage},
    cluster::Cluster,
};

/// One call of `cx.child` or `cx.children`, and what it returned.
#[derive(Clone)]
pub(crate) struct ChildRead {
    cluster: Arc<Cluster>,
    lineage: Arc<Lineage>,
    kind: Kind,
    /// `None` for all the children of the kind.
    key: Option<Key>,
    seen: Vec<Arc<Stored>>,
}

impl Site {
    /// The latest read replaces an earlier one of the same children: it is what the author went on with.
    pub(super) fn record_child_read(&self, kind: &Kind, key: Option<Key>, seen: &[Arc<Stored>]) {
        let reads = &mut self.pass.ledger().child_reads;
        reads.retain(|read| {
            !(read.kind == *kind && read.key == key && Arc::ptr_eq(&read.cluster, &self.cluster))
        });
        reads.push(ChildRead {
            cluster: self.cluster.clone(),
            lineage: self.lineage.clone(),
            kind: kind.clone(),
            key,
            seen: seen.to_vec(),
        });
    }

    /// Fails unless the API server has the children as the reconcile has read them, apart from its own writes.
    ///
    /// A prune does not compare the status of listed children, or busy ones would hold it up for ever.
    pub(super) async fn confirm_child_reads(&self, purpose: Purpose<'_>) -> Result<()> {
        let reads = self.pass.ledger().child_reads.clone();
        for read in reads {
            let now = read.repeat().await?;
            let compares_status = purpose != Purpose::Prune || read.key.is_some();
            let ledger = self.pass.ledger();
            let is_exempt = |child: &Stored| {
                purpose == Purpose::Delete(&child.uid) || ledger.deleted.contains(&child.uid)
            };
            let is_as_seen = |child: &Stored| {
                read.seen.iter().filter(|seen| seen.uid == child.uid).any(|seen| {
                    let has_same_spec = child.generation.is_some() && seen.generation == child.generation;
                    seen.version == child.version || has_same_spec && !compares_status
                })
            };
            let changed = now.iter().find(|child| {
                !is_exempt(child) && !is_as_seen(child) && !ledger.own_writes.contains(&child.revision())
            });
            let gone = read
                .seen
                .iter()
                .find(|seen| !is_exempt(seen) && now.iter().all(|child| child.uid != seen.uid));
            if let Some(child) = changed.or(gone) {
                return Err(Error::stale(format_args!("{} {}", read.kind, child.key)));
            }
        }
        Ok(())
    }
}

impl ChildRead {
    /// What the same call would return from a cache that is up to date.
    async fn repeat(&self) -> Result<Vec<Arc<Stored>>> {
        let mut children = match &self.key {
            Some(key) => Vec::from_iter(self.cluster.sources(&self.kind).fetch(key).await?),
            None => self.cluster.list(&self.kind, &self.lineage.selector()).await?,
        };
        children.retain(|child| {
            let is_child = match self.key {
                Some(_) => self.lineage.claim(child) == Claim::Ours,
                None => self.lineage.made(child),
            };
            let was_seen = self.seen.iter().any(|seen| seen.uid == child.uid);
            is_child && (was_seen || self.lineage.kin().matches(&child.labels()))
        });
        Ok(children)
    }
}
