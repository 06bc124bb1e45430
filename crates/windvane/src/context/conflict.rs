//! Objects that have a child's name and belong to somebody else.

use kube::core::ObjectMeta;

use super::Site;
use crate::{
    Error, Kind, PARENT_ANNOTATION, Result,
    cache::Stored,
    child::{Claim, MANAGEMENT_CLUSTER_ANNOTATION, Marks},
    names,
};

/// A longer list would not fit in an event.
const MAX_LISTED: usize = 20;

const HELM_RELEASE_ANNOTATION: &str = "meta.helm.sh/release-name";

impl Site {
    /// Whether an object can be changed as this parent's child just now.
    pub(super) fn is_usable(&self, live: &Stored) -> bool {
        self.lineage.claim(live) == Claim::Ours && !live.deleting
    }

    /// Explains why an object is not [usable](Self::is_usable).
    pub(super) async fn obstacle(&self, kind: &Kind, live: &Stored) -> Error {
        let key = &live.key;
        let parent = self.pass.kind();
        let (problem, annotation) = match self.lineage.claim(live) {
            Claim::Ours | Claim::Predecessors => {
                return Error::waiting(format_args!("{kind} {key} is still being deleted"));
            }
            Claim::Foreign => {
                (self.describe_stranger(kind, live), format!("{PARENT_ANNOTATION}={}", self.lineage.identity))
            }
            Claim::OtherManagementCluster => (
                format!("{kind} {key} belongs to a {parent} of the same name in another management cluster"),
                format!(
                    "{MANAGEMENT_CLUSTER_ANNOTATION}={}",
                    self.lineage.management_cluster().unwrap_or_default()
                ),
            ),
        };
        // The list is a courtesy. If it cannot be had, the conflict is still reported.
        let mut others = self.likely_conflicts(kind, live).await.unwrap_or_default();
        if others.len() > MAX_LISTED {
            let rest = others.split_off(MAX_LISTED).len();
            others.push(format!("and {rest} more"));
        }
        let others = match others.is_empty() {
            true => String::new(),
            false => format!(
                " Judging by their names and origin, these objects may be in the way too: {}.",
                others.join(", ")
            ),
        };
        Error::invalid(format_args!(
            "{problem}.{others} Delete what is in the way or, if nothing else controls it, hand it over with the \
             annotation {annotation}"
        ))
        .with_reason("Conflict")
    }

    fn describe_stranger(&self, kind: &Kind, live: &Stored) -> String {
        let (key, parent) = (&live.key, self.pass.kind());
        let marks = Marks::of(live);
        let origin = match marks.get(PARENT_ANNOTATION).filter(|other| *other != self.lineage.identity) {
            Some(other) => format!(": it is a child of {other}"),
            None if self.lineage.owns(live) => {
                " by this operator. If an older operator made it, declare that one with `Operator::replaces`"
                    .into()
            }
            None => String::new(),
        };
        format!("{kind} {key} exists and was not made for this {parent}{origin}")
    }

    /// Lists the other objects that the reconcile will probably meet.
    ///
    /// The reconcile stops at its first conflict, and running the author's code on as if the apply had succeeded could
    /// do harm outside the cluster. So these are found by their names and their origin.
    async fn likely_conflicts(&self, conflict_kind: &Kind, conflict: &Stored) -> Result<Vec<String>> {
        let namespace = conflict.key.namespace().or(self.pass.parent.key.namespace());
        let mut candidates = Vec::new();
        for kind in self.access.owned().filter(|kind| namespace.is_some() || !kind.is_namespaced()) {
            match self.cluster.list_metadata(kind, namespace.filter(|_| kind.is_namespaced())).await {
                Err(fault) if fault.is_missing_kind() => {}
                listed => candidates.extend(listed?.into_iter().map(|meta| (kind, meta))),
            }
        }
        let is_conflict = |meta: &ObjectMeta| meta.uid.as_deref() == Some(&conflict.uid);
        let listed = candidates.iter().find(|(kind, meta)| *kind == conflict_kind && is_conflict(meta));
        let first = listed.map_or_else(|| conflict.meta(), |(_, meta)| meta.clone());
        let parent = self.pass.parent.key.name();
        let related = candidates.iter().filter(|(_, meta)| {
            !is_conflict(meta)
                && matches!(
                    self.lineage.claim_by(meta, false),
                    Claim::Foreign | Claim::OtherManagementCluster
                )
                && belong_together(&first, meta, parent, &self.pass.parent.uid)
        });
        Ok(related
            .map(|(kind, meta)| format!("{kind} {}", meta.name.as_deref().unwrap_or_default()))
            .collect())
    }
}

/// Whether a reconciler that wants an object of the name of `first` probably wants one of the name of `other` too.
fn belong_together(first: &ObjectMeta, other: &ObjectMeta, parent: &str, parent_uid: &str) -> bool {
    let annotation = |meta: &ObjectMeta, name: &str| meta.annotations.as_ref()?.get(name).cloned();
    let controller = |meta: &ObjectMeta| {
        meta.owner_references
            .iter()
            .flatten()
            .find(|owner| owner.controller == Some(true))
            .map(|owner| owner.uid.clone())
    };
    let is_named_after_parent = |meta: &ObjectMeta| {
        let name = meta.name.as_deref().unwrap_or_default();
        name == names::child(parent, "")
            || name.strip_prefix(parent).is_some_and(|rest| rest.starts_with('-'))
    };
    let creator = |meta: &ObjectMeta| {
        let entries = meta.managed_fields.iter().flatten().filter(|entry| entry.subresource.is_none());
        entries.min_by_key(|entry| entry.time.clone()).and_then(|entry| entry.manager.clone())
    };

    if other.owner_references.iter().flatten().any(|owner| owner.uid == parent_uid) {
        return true;
    }
    let owners = |meta| {
        (controller(meta), annotation(meta, PARENT_ANNOTATION), annotation(meta, HELM_RELEASE_ANNOTATION))
    };
    if owners(other) != (None, None, None) {
        return owners(other) == owners(first);
    }
    // Where the reconciler does not name its children after the parent, only their origin connects them.
    is_named_after_parent(other)
        || !is_named_after_parent(first) && creator(first).is_some() && creator(first) == creator(other)
}
