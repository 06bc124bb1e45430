//! What becomes of the children when their parent is deleted.

use std::sync::Arc;

use kube::api::PropagationPolicy;

use super::{Context, Site};
use crate::{
    Error, Kind, Result,
    cache::Stored,
    child::Bond,
    cluster::{Deletion, Manner},
};

impl<A> Context<A> {
    /// In [`cleanup`](crate::Reconciler::cleanup), the policy that the parent was deleted with, also if the operator
    /// was down at that moment. In `reconcile`, `None`.
    ///
    /// With `Orphan` the user wants to keep what the parent stood for, so `cleanup` should destroy nothing. The SDK
    /// sees to that for children: [`prune`](Self::prune) and [`delete`](Self::delete) leave them alone.
    ///
    /// ```
    /// # use windvane::prelude::*;
    /// # async fn drop_database() -> Result<()> { Ok(()) }
    /// # async fn cleanup<A>(cx: &Context<A>) -> Result<Next> {
    /// if cx.deletion_policy() != Some(PropagationPolicy::Orphan) {
    ///     drop_database().await?;
    /// }
    /// # Ok(Next::Done) }
    /// ```
    pub fn deletion_policy(&self) -> Option<PropagationPolicy> {
        self.site.lineage.deletion_policy.clone()
    }
}

impl Site {
    /// Whether the parent was deleted with the orphan policy, so that no child may be deleted.
    pub(super) fn is_orphaning(&self) -> bool {
        self.lineage.deletion_policy == Some(PropagationPolicy::Orphan)
    }

    /// Sets the children's owner references for the deletion policy, so that the garbage collector does the right thing
    /// even if somebody removes the finalizer by hand.
    pub async fn release_children(&self) -> Result<()> {
        for (kind, child) in self.all_children(true).await? {
            if !child.deleting
                && self.lineage.made(&child)
                && let Some(metadata) = self.lineage.corrections(&child)
            {
                self.correct_metadata(&kind, &child, metadata).await?;
            }
        }
        Ok(())
    }

    /// The children that must be gone before the parent, and that the garbage collector will not delete.
    pub async fn children_to_delete(&self) -> Result<Vec<(Kind, Arc<Stored>)>> {
        if self.is_orphaning() {
            return Ok(Vec::new());
        }
        let mut children = self.all_children(true).await?;
        children.retain(|(_, child)| self.lineage.made(child));
        let is_foreground = self.lineage.deletion_policy == Some(PropagationPolicy::Foreground);
        children.retain(|(_, child)| match self.lineage.bond(child) {
            Bond::Cleanup => true,
            Bond::OwnerReference => is_foreground,
            Bond::Retained => false,
        });
        Ok(children)
    }

    /// Deletes those children, and fails with a wait until they are gone.
    ///
    /// Those that can have no owner reference go first, as they do in background deletion.
    pub async fn delete_children(&self, children: Vec<(Kind, Arc<Stored>)>) -> Result<()> {
        let policy = self.lineage.deletion_policy.clone().unwrap_or(PropagationPolicy::Background);
        let (first, second): (Vec<_>, Vec<_>) =
            children.into_iter().partition(|(_, child)| self.lineage.bond(child) == Bond::Cleanup);
        for batch in [first, second] {
            let mut lingering = None;
            for (kind, child) in batch {
                if self.delete_child(&kind, &child, policy.clone()).await? {
                    lingering =
                        Some(Error::waiting(format_args!("{kind} {} is still being deleted", child.key)));
                }
            }
            lingering.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// Returns whether the child is still being deleted.
    async fn delete_child(
        &self,
        kind: &Kind,
        child: &Arc<Stored>,
        policy: PropagationPolicy,
    ) -> Result<bool> {
        if child.deleting {
            return Ok(true);
        }
        let others = self.lineage.other_owners(child);
        if self.lineage.bond(child) == Bond::OwnerReference && !others.is_empty() {
            // The garbage collector, too, keeps an object for as long as it has another owner.
            let metadata = serde_json::json!({"ownerReferences": others});
            return self
                .patch_metadata(kind, &child.key, child.version.to_string(), metadata)
                .await
                .map(|()| false);
        }
        Ok(matches!(self.remove(kind, child, Manner::if_unchanged(policy)).await?, Deletion::Lingering(_)))
    }
}
