//! The deletion of a parent that has the SDK's finalizer: `cleanup` first, and then the children.
//!
//! That is the order of background deletion. In foreground deletion the garbage collector would delete the children
//! at once, although `cleanup` may need them. The garbage collector never deletes an object that has a live owner, so
//! the children of a reconciler with a `cleanup` have the parent's Namespace as a second owner. The SDK removes that
//! reference in background and orphan deletion, and in foreground deletion it deletes the children itself.

use std::sync::Arc;

use k8s_openapi::api::apps::v1::ControllerRevision;
use kube::api::PropagationPolicy;
use serde_json::json;

use super::Pass;
use crate::{
    Error, Kind, Next, Result,
    cache::Stored,
    child::{CREATE_ONLY, DeletionEvidence, MarkerState, ParentRecord},
    cluster::{Call, Fault, Manner},
    context::Site,
};

impl Pass {
    /// Takes a deleted parent as far as it can go. Returns what the parent is still waiting for, if anything.
    pub(super) async fn finalize(self: &Arc<Self>) -> Result<Option<Next>> {
        self.find_second_owner().await?;
        Site::home(self).adopt_from_previous_operator().await?;
        let marker =
            self.home().sources(&marker_kind()).fetch(&Site::home(self).lineage().marker_key()).await?;
        let policy = self.find_deletion_policy(marker.as_deref()).await?;
        self.ledger().deletion_policy = Some(policy.clone());
        let site = Site::home(self);
        site.release_children().await?;

        let must_clean_up = self.controller.outline.has_cleanup && !self.is_done(ParentRecord::CleanedUp);
        if must_clean_up {
            let result = self.controller.reconciler.cleanup(site.clone()).await;
            let is_waiting =
                matches!(result, Ok(Next::Wait { .. })) || result.as_ref().is_err_and(Error::is_waiting);
            if is_waiting && self.ledger().has_spared_child {
                tracing::info!(
                    "cleanup is waiting for a child that the orphan policy keeps, so the wait has been ended"
                );
            } else if let waiting @ Next::Wait { .. } = result? {
                return Ok(Some(waiting));
            }
        }
        let remaining = site.children_to_delete().await?;
        if must_clean_up && !remaining.is_empty() {
            // `cleanup` must not run again once the children that it reads are gone.
            self.record_done(ParentRecord::CleanedUp).await?;
        }
        site.delete_children(remaining).await?;
        self.set_finalizer(false).await?;
        // The marker goes last: without it, the next reconcile could not tell that the parent was orphaned.
        if let Some(marker) = marker.filter(|marker| marker.meta().owner_references.is_none()) {
            self.delete_marker(&marker).await?;
        }
        Ok(None)
    }

    async fn find_deletion_policy(self: &Arc<Self>, marker: Option<&Stored>) -> Result<PropagationPolicy> {
        let site = Site::home(self);
        let lineage = site.lineage();
        let mut evidence = DeletionEvidence {
            finalizers: self.meta.finalizers.as_deref().unwrap_or_default(),
            marker: marker.map_or(MarkerState::Missing, |marker| lineage.marker_state(marker)),
            has_owned_child: false,
            has_orphaned_child: false,
            is_namespace_terminating: false,
        };
        if evidence.marker == MarkerState::Missing {
            for (_, child) in site.all_children(true).await? {
                evidence.has_owned_child |= lineage.owns(&child);
                evidence.has_orphaned_child |= lineage.is_orphaned(&child);
            }
            evidence.is_namespace_terminating =
                self.home().server.namespace(lineage.home_namespace()).await?.deleting;
        }
        let policy = evidence.policy();
        let is_news =
            self.memory(|memory| memory.deletion_policy.replace(policy.clone())).as_ref() != Some(&policy);
        if is_news {
            tracing::info!(?evidence, "the object is being deleted with the policy {policy:?}");
        }
        Ok(policy)
    }

    /// Looks up the Namespace that is the second owner of the children, if the reconciler has a `cleanup`.
    pub(super) async fn find_second_owner(self: &Arc<Self>) -> Result<()> {
        if self.controller.outline.has_cleanup {
            let uid = self.namespace_uid(Site::home(self).lineage().home_namespace()).await?;
            self.ledger().second_owner_uid = Some(uid);
        }
        Ok(())
    }

    /// Makes sure that the operator gets to act on the parent's deletion, and can tell its policy.
    pub async fn guard_deletion(self: &Arc<Self>) -> Result<()> {
        if self.parent.deleting {
            return Ok(());
        }
        let mut is_guarded = self.is_deletion_guarded.lock().await;
        if !*is_guarded {
            self.set_finalizer(true).await?;
            self.ensure_marker().await.map_err(|error| error.context("cannot create the deletion marker"))?;
            *is_guarded = true;
        }
        Ok(())
    }

    async fn ensure_marker(self: &Arc<Self>) -> Result<()> {
        let site = Site::home(self);
        let lineage = site.lineage();
        let kind = marker_kind();
        let key = lineage.marker_key();
        let sources = self.home().sources(&kind);
        // The marker of a cluster-scoped parent may be outside `--namespaces`.
        let watched =
            self.home().watched_for(&kind, key.namespace()).unwrap_or_else(|_| key.namespace.clone());
        let live = sources.read(&key, watched, &self.waker, |subscription| self.hold(subscription)).await?;
        let mut body = lineage.marker();
        let call = match live {
            Some(live) if lineage.marker_state(&live) == MarkerState::Owned => return Ok(()),
            Some(live) => {
                // The garbage collector may have orphaned the marker before we hear of the parent's deletion.
                self.confirm_parent().await?;
                body["metadata"]["resourceVersion"] = json!(live.version.to_string());
                Call::get(&kind, &key).merge_patch(&json!({"metadata": body["metadata"]}))
            }
            None => {
                self.confirm_alive().await?;
                body["metadata"]["resourceVersion"] = json!(CREATE_ONLY);
                Call::apply(&kind, &key, &self.home().server.operator, &body).creating(&key)
            }
        };
        let marker = match site.write(&key, call).await? {
            Err(fault) if matches!(fault.code(), Some(404 | 409)) && sources.fetch(&key).await.is_ok() => {
                return Err(Error::stale(format_args!("{kind} {key}")));
            }
            answer => answer?,
        };
        // A marker that was written after the parent's deletion would report background deletion, whatever it was.
        let parent = self.home().sources(self.kind()).fetch(&self.parent.key).await?;
        if parent.is_none_or(|parent| parent.deleting || parent.uid != self.parent.uid) {
            self.delete_marker(&marker).await?;
            return Err(Error::stale(format_args!("{} {}", self.kind(), self.parent.key)));
        }
        Ok(())
    }

    async fn delete_marker(&self, marker: &Arc<Stored>) -> Result<(), Fault> {
        let manner = Manner::if_unchanged(PropagationPolicy::Background);
        self.home().delete(&marker_kind(), marker, manner).await.map(drop)
    }
}

/// The kind of a deletion marker. It is meant for a controller's own records, and nothing else acts on it.
pub(crate) fn marker_kind() -> Kind {
    Kind::of::<ControllerRevision>()
}
