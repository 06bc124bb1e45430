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
    child::{CREATE_ONLY, DeletionEvidence, MarkerState, NamespaceState, ParentRecord},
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
        let result = self.clean_up_and_release(marker).await;
        if matches!(result, Ok(None)) {
            return result;
        }
        // The namespace may be deleted while the parent waits, and the marker with it.
        let name = self.record_name(ParentRecord::DeletionPolicy);
        let recorded = self.annotate(&name, Some(&self.policy_record(&policy))).await;
        result.and_then(|waiting| recorded.map(|()| waiting))
    }

    async fn clean_up_and_release(self: &Arc<Self>, marker: Option<Arc<Stored>>) -> Result<Option<Next>> {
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
            recorded: self.recorded_policy(),
            has_owned_child: false,
            has_orphaned_child: false,
            has_orphan_of_previous_operator: false,
            namespace: NamespaceState::Active,
        };
        if evidence.marker == MarkerState::Missing && evidence.recorded.is_none() {
            for (_, child) in site.all_children(true).await? {
                evidence.has_owned_child |= lineage.owns(&child);
                evidence.has_orphaned_child |= lineage.is_orphaned(&child);
            }
            evidence.has_orphan_of_previous_operator =
                !self.has_our_finalizer() && site.has_orphan_of_previous_operator().await?;
            let namespace = self.home().server.namespace(lineage.home_namespace()).await?;
            evidence.namespace = match namespace.meta().deletion_timestamp {
                None => NamespaceState::Active,
                deleted if deleted > self.meta.deletion_timestamp => NamespaceState::DeletedAfterParent,
                Some(_) => NamespaceState::DeletedFirst,
            };
        }
        let policy = evidence.policy();
        let is_news =
            self.memory(|memory| memory.deletion_policy.replace(policy.clone())).as_ref() != Some(&policy);
        if is_news {
            tracing::info!(?evidence, "the object is being deleted with the policy {policy:?}");
        }
        Ok(policy)
    }

    fn policy_record(&self, policy: &PropagationPolicy) -> String {
        let name = match policy {
            PropagationPolicy::Background => "Background",
            PropagationPolicy::Foreground => "Foreground",
            PropagationPolicy::Orphan => "Orphan",
        };
        format!("{}/{name}", self.parent.uid)
    }

    fn recorded_policy(&self) -> Option<PropagationPolicy> {
        let recorded = self.annotation(&self.record_name(ParentRecord::DeletionPolicy))?;
        let policies =
            [PropagationPolicy::Background, PropagationPolicy::Foreground, PropagationPolicy::Orphan];
        policies.into_iter().find(|policy| self.policy_record(policy) == *recorded)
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
