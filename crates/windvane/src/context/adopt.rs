//! Adopts children that the parent has not applied: those of an earlier parent of the same name, restored ones, and
//! those of the operator that this one replaces.

use std::time::Duration;

use kube::core::ObjectMeta;
use serde_json::{Value, json};

use super::{Site, contention::Repair};
use crate::{
    Error, Key, Kind, Result,
    cache::Stored,
    child::{Bond, ParentRecord},
    cluster::{Call, Fault},
};

/// How soon to try again when the children could not be listed or changed.
const RETRY: Duration = Duration::from_secs(5);

impl Site {
    /// Gives every child the owner references that it should have, whether or not this reconcile has applied it.
    pub async fn adopt_children(&self) -> Result<()> {
        let kept_kinds = std::mem::take(&mut self.pass.ledger().kept_run_time_kinds);
        for kind in kept_kinds.iter().filter(|_| self.pass.controller.outline.may_mark_parent()) {
            self.pass.record_kind(kind).await?;
        }
        for kind in self.owned_kinds().await? {
            let Some(children) = self.labelled_without_waiting(&kind).await else {
                self.retry_adoption();
                continue;
            };
            // A child whose version is known to be as it was applied needs no second look.
            for child in children.iter().filter(|child| child.fulfils.get().is_none() && !child.deleting) {
                let is_kept = self.is_wanted(&kind, &child.key) && self.lineage.was_once_applied(child);
                if !is_kept && !self.lineage.made(child) {
                    continue;
                }
                if self.lineage.bond(child) == Bond::Cleanup {
                    self.pass.guard_deletion().await?;
                }
                let Some(metadata) = self.lineage.corrections(child) else { continue };
                let repair = Repair { kind: &kind, key: &child.key, desired: &json!({"metadata": metadata}) };
                if !self.defers(repair).await? {
                    self.correct_metadata(&kind, child, metadata).await?;
                    self.count_repair(repair);
                }
            }
        }
        Ok(())
    }

    pub fn retry_adoption(&self) {
        self.pass.wake_after(RETRY);
    }

    /// Writes the [corrections](crate::child::Lineage::corrections) of a child.
    pub(super) async fn correct_metadata(&self, kind: &Kind, child: &Stored, metadata: Value) -> Result<()> {
        if metadata["ownerReferences"].is_array() {
            // The garbage collector removes the owner reference for `--cascade=orphan`, and we may hear of that before
            // we hear that the parent is being deleted.
            self.pass.confirm_parent().await?;
        }
        self.patch_metadata(kind, &child.key, child.version.to_string(), metadata).await?;
        tracing::debug!("corrected the owner references and annotations of {kind} {}", child.key);
        Ok(())
    }

    /// Labels the children that the previous operator made for this parent, so that the author's code can read them.
    /// Their other fields change only when the reconciler applies them.
    pub async fn adopt_from_previous_operator(&self) -> Result<()> {
        let pass = &self.pass;
        let previous = &pass.controller.runtime.previous;
        if !previous.is_declared()
            || pass.is_done(ParentRecord::Adopted)
            || pass.memory(|memory| memory.has_adopted)
        {
            return Ok(());
        }
        for kind in self.access.owned() {
            for meta in self.metadata_beside_parent(kind).await? {
                if !self.lineage.inherits(&meta) {
                    continue;
                }
                let key = Key::new(meta.namespace.as_deref(), meta.name.as_deref().unwrap_or_default());
                let mut metadata = self.lineage.adoption_marks(kind, &key, &meta);
                if let Some(finalizers) = previous.remove_finalizers(&meta.finalizers.unwrap_or_default()) {
                    metadata["finalizers"] = json!(finalizers);
                }
                self.patch_metadata(kind, &key, meta.resource_version.unwrap_or_default(), metadata).await?;
                tracing::info!("adopted {kind} {key} from the previous operator");
            }
        }
        if pass.controller.outline.may_mark_parent() {
            pass.record_done(ParentRecord::Adopted).await?;
        }
        pass.memory(|memory| memory.has_adopted = true);
        Ok(())
    }

    /// Whether the previous operator has written an object that has no owner, and so may have been orphaned.
    pub async fn has_orphan_of_previous_operator(&self) -> Result<bool> {
        if !self.pass.controller.runtime.previous.is_declared() {
            return Ok(false);
        }
        for kind in self.access.owned() {
            let candidates = self.metadata_beside_parent(kind).await?;
            if candidates.iter().any(|meta| self.lineage.may_be_orphan_of_previous_operator(meta)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Lists all objects of a kind that could have an owner reference to the parent.
    async fn metadata_beside_parent(&self, kind: &Kind) -> Result<Vec<ObjectMeta>> {
        let namespaces = match &self.pass.parent.key.namespace {
            None => self.cluster.watched(kind),
            Some(_) if !kind.is_namespaced() => Vec::new(),
            Some(namespace) => vec![Some(namespace.clone())],
        };
        let mut found = Vec::new();
        for namespace in namespaces {
            match self.cluster.list_metadata(kind, namespace.as_deref()).await {
                Err(Fault::KindMissing(_)) => {}
                listed => found.extend(listed?),
            }
        }
        Ok(found)
    }

    /// Sends a merge patch of `metadata`, which the API server refuses unless the object still has this version.
    pub(super) async fn patch_metadata(
        &self,
        kind: &Kind,
        key: &Key,
        version: String,
        mut metadata: Value,
    ) -> Result<()> {
        metadata["resourceVersion"] = json!(version);
        match self.write(key, Call::get(kind, key).merge_patch(&json!({"metadata": metadata}))).await? {
            Ok(_) => Ok(()),
            Err(fault) if matches!(fault.code(), Some(404 | 409)) => {
                match self.cluster.sources(kind).fetch(key).await? {
                    Some(_) => Err(Error::stale(format_args!("{kind} {key}"))),
                    None => Ok(()),
                }
            }
            Err(fault) => {
                Err(Error::from(fault).context(format_args!("cannot update the metadata of {kind} {key}")))
            }
        }
    }
}
