//! The owner references that a child should have, and the parent's deletion marker.
//!
//! These are stored in clusters: later releases must go on reading them.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::PropagationPolicy;
use serde_json::{Value, json};

use super::{Bond, Lineage, MarkerState, Marks, marks::APPLIED_AS_ANNOTATION};
use crate::{Key, cache::Stored, names};

/// Stands in for the namespace of a cluster-scoped parent. Every cluster has it, and it cannot be deleted.
pub(crate) const DEFAULT_NAMESPACE: &str = "default";

/// On a deletion marker: the operator's name.
pub const DELETION_MARKER_LABEL: &str = "windvane.dev/deletion-marker";

/// On a deletion marker: the parent that it was made for, which a restored marker no longer has a reference to.
const PARENT_UID_ANNOTATION: &str = "windvane.dev/parent-uid";

impl Lineage {
    /// The namespace that holds the deletion marker, and is the children's second owner.
    pub fn home_namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE)
    }

    /// What is to end the life of an existing child in the parent's own cluster.
    pub fn bond(&self, child: &Stored) -> Bond {
        if Marks::of(child).is_retained() {
            return Bond::Retained;
        }
        if self.can_own(&child.key) { Bond::OwnerReference } else { Bond::Cleanup }
    }

    /// The owner references that the SDK gives a child.
    pub(super) fn owner_references(&self, bond: Bond) -> Vec<OwnerReference> {
        if bond != Bond::OwnerReference {
            return Vec::new();
        }
        let parent = self.owner.clone();
        // The parent may be that very Namespace.
        let namespace =
            self.second_owner_uid.clone().filter(|uid| *uid != parent.uid).map(|uid| OwnerReference {
                api_version: "v1".into(),
                kind: "Namespace".into(),
                name: self.home_namespace().to_owned(),
                uid,
                controller: Some(false),
                block_owner_deletion: Some(false),
            });
        match &self.deletion_policy {
            None => [parent].into_iter().chain(namespace).collect(),
            Some(PropagationPolicy::Background) => vec![parent],
            // The garbage collector removes the reference to the parent from a child that has another owner.
            Some(PropagationPolicy::Foreground) => vec![namespace.unwrap_or(parent)],
            Some(PropagationPolicy::Orphan) => Vec::new(),
        }
    }

    /// Whether a reference is to the parent, whoever has set it, or is the SDK's reference to the Namespace.
    pub(super) fn is_our_reference(&self, reference: &OwnerReference) -> bool {
        let is_second_owner = reference.api_version == "v1"
            && reference.kind == "Namespace"
            && reference.name == self.home_namespace()
            && reference.controller == Some(false);
        reference.uid == self.owner.uid || is_second_owner
    }

    /// The child's owners apart from the parent and its Namespace.
    pub fn other_owners(&self, child: &Stored) -> Vec<OwnerReference> {
        let mut owners = owners(child);
        owners.retain(|owner| !self.is_our_reference(owner));
        owners
    }

    /// Whether a child has lost all the owner references that the SDK gave it.
    pub fn is_orphaned(&self, child: &Stored) -> bool {
        self.made(child)
            && self.bond(child) == Bond::OwnerReference
            && !owners(child).iter().any(|owner| self.is_our_reference(owner))
    }

    /// If the child has a reference of ours that the `stamped` body leaves out, returns its references without that.
    ///
    /// An apply cannot remove a reference that another field manager has set.
    pub fn without_unwanted_owners(&self, child: &Stored, stamped: &Value) -> Option<Vec<OwnerReference>> {
        let wanted = stamped["metadata"]["ownerReferences"].as_array().map_or(&[][..], Vec::as_slice);
        let mut owners = owners(child);
        let before = owners.len();
        owners.retain(|owner| {
            !self.is_our_reference(owner) || wanted.iter().any(|wanted| wanted["uid"] == *owner.uid)
        });
        (owners.len() < before).then_some(owners)
    }

    /// The `metadata` of the merge patch that a child needs to be in every way this parent's, if it needs one.
    pub fn corrections(&self, child: &Stored) -> Option<Value> {
        let mut metadata = Value::Null;
        let mut all = self.other_owners(child);
        let mut wanted = self.owner_references(self.bond(child));
        // Somebody else may have made the Namespace an owner already.
        wanted.retain(|owner| all.iter().all(|other| other.uid != owner.uid));
        let mut ours = owners(child);
        ours.retain(|owner| self.is_our_reference(owner));
        if ours.len() != wanted.len() || wanted.iter().any(|owner| !ours.contains(owner)) {
            all.extend(wanted);
            metadata["ownerReferences"] = json!((!all.is_empty()).then_some(all));
        }
        let key = child.key.to_string();
        if Marks::of(child).get(APPLIED_AS_ANNOTATION) != Some(&key) {
            metadata["annotations"][APPLIED_AS_ANNOTATION] = json!(key);
        }
        metadata.is_object().then_some(metadata)
    }

    /// The same for a parent that is deleted and created again, which then reuses the marker.
    pub fn marker_key(&self) -> Key {
        let digest = names::digest(format!("{}/{}", self.operator, self.identity));
        Key::new(Some(self.home_namespace()), &format!("windvane-{digest}"))
    }

    /// The parent's [deletion marker](super::deletion_policy).
    pub fn marker(&self) -> Value {
        let key = self.marker_key();
        json!({
            "apiVersion": "apps/v1",
            "kind": "ControllerRevision",
            "metadata": {
                "name": key.name(),
                "namespace": key.namespace(),
                "labels": {DELETION_MARKER_LABEL: &*self.operator},
                "annotations": {PARENT_UID_ANNOTATION: self.owner.uid},
                "ownerReferences": [self.owner],
            },
            "data": {"parent": self.identity},
            "revision": 0,
        })
    }

    pub fn marker_state(&self, marker: &Stored) -> MarkerState {
        if Marks::of(marker).get(PARENT_UID_ANNOTATION) != Some(&self.owner.uid) || marker.deleting {
            return MarkerState::Missing;
        }
        if self.owns(marker) { MarkerState::Owned } else { MarkerState::Orphaned }
    }
}

fn owners(object: &Stored) -> Vec<OwnerReference> {
    object.meta_member("ownerReferences")
}
