//! The labels, annotations and owner reference that make an object somebody's child.
//!
//! These are stored in clusters: later releases must go on reading them.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    api::PropagationPolicy,
    core::{Expression, ObjectMeta, Selector},
};
use serde_json::{Value, json};

use super::{ParentRecord, tracking::Tracking};
use crate::{Key, Kind, cache::Stored, names, status::drop_nulls};

/// On a child: its parent, as `<group>/<Kind>/<namespace>/<name>`. Setting it by hand on an object
/// gives that object to the parent.
pub const PARENT_ANNOTATION: &str = "windvane.dev/parent";

/// On any reconciled object: `"true"` stops its reconciles, and its cleanup too.
pub const PAUSED_ANNOTATION: &str = "windvane.dev/paused";

/// On a parent: the names of Secrets, with commas between, whose lost credentials may be made anew.
pub const REGENERATE_ANNOTATION: &str = "windvane.dev/regenerate";

const OPERATOR_LABEL: &str = "windvane.dev/operator";
/// A digest of [`PARENT_ANNOTATION`], which is too long to select by.
pub const PARENT_LABEL: &str = "windvane.dev/parent-id";
pub(crate) const SHARD_LABEL: &str = "windvane.dev/shard";
/// A digest of what was last applied, so that a restarted operator can tell that nothing is new.
const APPLIED_ANNOTATION: &str = "windvane.dev/applied";
/// The child's own namespace and name. A restored child still has the right ones, and a copy has not.
pub(super) const APPLIED_AS_ANNOTATION: &str = "windvane.dev/applied-as";
/// On a child in a second cluster: the cluster that its parent is in.
pub(crate) const MANAGEMENT_CLUSTER_ANNOTATION: &str = "windvane.dev/management-cluster";
const RETAINED_ANNOTATION: &str = "windvane.dev/retained";
/// On an adopted PVC or Secret. It means nothing once the reconciler has applied the child.
const RETAINED_UNTIL_APPLIED_ANNOTATION: &str = "windvane.dev/retained-until-applied";
const ONCE_ANNOTATION: &str = "windvane.dev/run-once";

/// Selects all of an operator's children, or those of one shard, and nothing else in the cluster.
pub(crate) fn children_selector(operator: &str, shard: Option<&str>) -> Selector {
    let terms = [(OPERATOR_LABEL, operator)].into_iter().chain(shard.map(|shard| (SHARD_LABEL, shard)));
    terms.map(|(label, value)| Expression::Equal(label.into(), value.into())).collect()
}

/// What ends a child's life when its parent is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Bond {
    OwnerReference,
    /// It can have no owner reference, so it is up to the parent's cleanup.
    Cleanup,
    Retained,
}

/// Whose an object is.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Claim {
    Ours,
    /// It is the child of a deleted parent of the same name, and the collector will remove it.
    Predecessors,
    /// It is in a second cluster, and its parent has the same name as ours but is in another management cluster.
    OtherManagementCluster,
    Foreign,
}

/// A parent, as its children know it.
#[derive(Clone)]
pub(crate) struct Lineage {
    pub(super) operator: Arc<str>,
    pub(super) owner: OwnerReference,
    pub(super) namespace: Option<Arc<str>>,
    tracking: Tracking,
    /// The UID of the Namespace that is the children's second owner, if the reconciler has a `cleanup`.
    pub second_owner_uid: Option<String>,
    /// Set once the parent is being deleted.
    pub deletion_policy: Option<PropagationPolicy>,
    /// Whether the parent has never been reconciled, as after a restore.
    pub is_new: bool,
    /// The field managers of the operator that this one replaces.
    pub previous_managers: Vec<String>,
    /// Whether the parent's kind is the operator's own, so that no other controller makes children for the parent.
    pub is_own_kind: bool,
    /// For children in a second cluster: the cluster that the parent is in, and then those that it was restored from.
    management_clusters: Vec<String>,
    pub shard: Option<Arc<str>>,
    /// The same for a parent that is deleted and made again.
    pub identity: String,
    pub id: String,
}

impl Lineage {
    pub fn new(operator: &Arc<str>, kind: &Kind, parent: &ObjectMeta) -> Self {
        let (resource, key) = (
            kind.resource(),
            Key::new(parent.namespace.as_deref(), parent.name.as_deref().unwrap_or_default()),
        );
        let identity = [&resource.group, &resource.kind, key.namespace().unwrap_or(""), key.name()].join("/");
        let owner = OwnerReference {
            api_version: resource.api_version.clone(),
            kind: resource.kind.clone(),
            name: key.name().to_owned(),
            uid: parent.uid.clone().unwrap_or_default(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        };
        let (operator, namespace) = (operator.clone(), key.namespace.clone());
        Self {
            operator,
            owner,
            namespace,
            tracking: Tracking::of(parent),
            second_owner_uid: None,
            deletion_policy: None,
            is_new: false,
            previous_managers: Vec::new(),
            is_own_kind: false,
            management_clusters: Vec::new(),
            shard: None,
            id: names::digest(&identity),
            identity,
        }
    }

    /// The same parent as its children in a second cluster know it. That may turn out to be the
    /// first, and the two sets of children must not be pruned as each other's leftovers.
    pub fn abroad(&self, management_clusters: Vec<String>) -> Self {
        let identity = format!("{}@remote", self.identity);
        Self { id: names::digest(&identity), identity, shard: None, management_clusters, ..self.clone() }
    }

    /// The cluster that the parent is in, as its children in a second cluster name it.
    pub fn management_cluster(&self) -> Option<&str> {
        self.management_clusters.first().map(String::as_str)
    }

    /// Whether an object has this parent's owner reference.
    pub fn owns(&self, object: &Stored) -> bool {
        object.meta().owner_references.iter().flatten().any(|owner| owner.uid == self.owner.uid)
    }

    /// Selects the children of this parent and of all that are served with it.
    pub fn kin(&self) -> Selector {
        children_selector(&self.operator, self.shard.as_deref())
    }

    /// Selects this parent's children at the server.
    pub fn selector(&self) -> Selector {
        let parent = Expression::Equal(PARENT_LABEL.into(), self.id.clone());
        children_selector(&self.operator, None).into_iter().chain([parent]).collect()
    }

    /// An owner reference can't leave its owner's namespace.
    pub fn can_own(&self, child: &Key) -> bool {
        self.namespace.is_none() || self.namespace == child.namespace
    }

    pub fn claim(&self, object: &Stored) -> Claim {
        self.claim_by(&object.meta(), object.is_applied_by(&self.operator))
    }

    /// As [`claim`](Self::claim), given the metadata and whether this operator has a `managedFields` entry there.
    pub fn claim_by(&self, meta: &ObjectMeta, is_applied: bool) -> Claim {
        let operator = meta.labels.as_ref().and_then(|labels| labels.get(OPERATOR_LABEL));
        if operator.is_some_and(|operator| **operator != *self.operator) {
            return Claim::Foreign;
        }
        let annotation = |name| meta.annotations.as_ref()?.get(name);
        let names_us = annotation(PARENT_ANNOTATION) == Some(&self.identity);
        let cluster =
            annotation(MANAGEMENT_CLUSTER_ANNOTATION).filter(|_| self.management_cluster().is_some());
        if names_us && cluster.is_some_and(|cluster| !self.management_clusters.contains(cluster)) {
            return Claim::OtherManagementCluster;
        }
        let is_marked = names_us || is_applied || self.adopts_what_it_controls();
        match meta.owner_references.iter().flatten().find(|owner| owner.controller == Some(true)) {
            // A foreign parent's own controller makes children too, with the same owner reference.
            Some(owner) if owner.uid == self.owner.uid && is_marked => Claim::Ours,
            Some(owner) if names_us && (&owner.kind, &owner.name) == (&self.owner.kind, &self.owner.name) => {
                Claim::Predecessors
            }
            None if names_us => Claim::Ours,
            _ => Claim::Foreign,
        }
    }

    fn adopts_what_it_controls(&self) -> bool {
        self.is_own_kind && !self.previous_managers.is_empty()
    }

    /// Whether the previous operator made this object for this parent, and no operator has adopted it yet.
    pub fn inherits(&self, meta: &ObjectMeta) -> bool {
        if has_operator_label(meta) {
            return false;
        }
        let is_previous_operators = self.is_written_by_previous_operator(meta);
        let owners = meta.owner_references.as_deref().unwrap_or_default();
        match owners.iter().find(|owner| owner.controller == Some(true)) {
            Some(controller) => {
                controller.uid == self.owner.uid && (is_previous_operators || self.is_own_kind)
            }
            // Some operators set an owner reference without `controller`.
            None => is_previous_operators && matches!(owners, [only] if only.uid == self.owner.uid),
        }
    }

    /// Whether the object may be one that the previous operator made for this parent, and that has been orphaned since.
    pub fn may_be_orphan_of_previous_operator(&self, meta: &ObjectMeta) -> bool {
        self.is_written_by_previous_operator(meta)
            && meta.owner_references.as_ref().is_none_or(Vec::is_empty)
            && !has_operator_label(meta)
    }

    fn is_written_by_previous_operator(&self, meta: &ObjectMeta) -> bool {
        let mut managers = meta.managed_fields.iter().flatten().filter_map(|entry| entry.manager.as_ref());
        managers.any(|manager| self.previous_managers.contains(manager))
    }

    /// The `metadata` of the merge patch that makes an object this parent's child without applying it.
    ///
    /// Only an apply tells whether the author wants a child to be retained, and a reconcile may stall before it gets
    /// there. So PVCs and Secrets are retained until then.
    pub fn adoption_marks(&self, kind: &Kind, key: &Key, meta: &ObjectMeta) -> Value {
        let mut metadata = json!({
            "labels": {OPERATOR_LABEL: &*self.operator, PARENT_LABEL: self.id, SHARD_LABEL: self.shard.as_deref()},
            "annotations": {PARENT_ANNOTATION: self.identity, APPLIED_AS_ANNOTATION: key.to_string()},
        });
        if kind.is_core("PersistentVolumeClaim") || kind.is_core("Secret") {
            let owners = meta.owner_references.iter().flatten();
            let others = Vec::from_iter(owners.filter(|owner| owner.uid != self.owner.uid));
            metadata["ownerReferences"] = json!((!others.is_empty()).then_some(others));
            metadata["annotations"][RETAINED_UNTIL_APPLIED_ANNOTATION] = json!("true");
        }
        metadata
    }

    /// Whether the object is one of this parent's children, and not a user's copy of one.
    pub fn made(&self, object: &Stored) -> bool {
        let marks = Marks::of(object);
        let is_original = match marks.get(APPLIED_AS_ANNOTATION) {
            Some(key) => *key == object.key.to_string(),
            // Release 0.1.0 did not write that annotation. A copy of its children lacks our `managedFields`, but so
            // may a restored child, and a restored parent must not overlook its data.
            None => {
                object.is_applied_by(&self.operator)
                    || self.is_new && marks.is_retained() && marks.is_applied()
            }
        };
        is_original && self.claim(object) == Claim::Ours
    }

    /// Whether the object has this parent's marks from an apply, whatever has happened to it since.
    pub fn was_once_applied(&self, object: &Stored) -> bool {
        Marks::of(object).is_applied() && self.claim(object) == Claim::Ours
    }

    /// A hash of `wish` together with all that [`stamp`](Self::stamp) would add to it.
    pub fn fingerprint(&self, wish: impl Hash) -> u64 {
        let mut hasher = DefaultHasher::new();
        (wish, &self.identity, &self.owner.uid, &self.tracking, &self.shard).hash(&mut hasher);
        self.deletion_policy.as_ref().map(std::mem::discriminant).hash(&mut hasher);
        hasher.finish()
    }

    /// Turns what an author wants into the body of an apply.
    pub fn stamp(&self, kind: &Kind, key: &Key, mut wanted: Value, bond: Bond, once: bool) -> Value {
        let given: ObjectMeta = serde_json::from_value(wanted["metadata"].take()).unwrap_or_default();
        let mut labels = given.labels.unwrap_or_default();
        self.tracking.strip(kind, &mut labels);
        labels.insert(OPERATOR_LABEL.into(), self.operator.to_string());
        labels.remove(SHARD_LABEL);
        labels.extend(self.shard.iter().map(|shard| (SHARD_LABEL.into(), shard.to_string())));
        labels.insert(PARENT_LABEL.into(), self.id.clone());
        let mut annotations = given.annotations.unwrap_or_default();
        self.tracking.strip(kind, &mut annotations);
        // An author may copy a parent's annotations, and the parent may be a child itself.
        let marks = [APPLIED_ANNOTATION, RETAINED_ANNOTATION, ONCE_ANNOTATION, MANAGEMENT_CLUSTER_ANNOTATION];
        annotations.retain(|name, _| !marks.contains(&&**name) && !ParentRecord::is_one(name));
        annotations.insert(PARENT_ANNOTATION.into(), self.identity.clone());
        annotations.insert(APPLIED_AS_ANNOTATION.into(), key.to_string());
        if let Some(cluster) = self.management_cluster() {
            annotations.insert(MANAGEMENT_CLUSTER_ANNOTATION.into(), cluster.to_owned());
        }
        for (name, is_set) in [(RETAINED_ANNOTATION, bond == Bond::Retained), (ONCE_ANNOTATION, once)] {
            annotations.extend(is_set.then(|| (name.to_owned(), "true".to_owned())));
        }
        let mut owners = given.owner_references.unwrap_or_default();
        owners.retain(|owner| !self.is_our_reference(owner));
        for ours in self.owner_references(bond) {
            if owners.iter().all(|owner| owner.uid != ours.uid) {
                owners.push(ours);
            }
        }

        wanted["apiVersion"] = json!(kind.resource().api_version);
        wanted["kind"] = json!(kind.resource().kind);
        wanted["status"] = Value::Null;
        wanted["metadata"] = json!({
            "name": key.name(), "namespace": key.namespace(), "labels": labels, "annotations": annotations,
            "ownerReferences": (!owners.is_empty()).then_some(owners), "finalizers": given.finalizers,
        });
        drop_nulls(&mut wanted);
        wanted.sort_all_objects();
        // Declaring a previous operator changes the digest, so that every child is rid of that operator's fields.
        let digest = names::digest(format!("{wanted}{}", self.previous_managers.join(",")));
        wanted["metadata"]["annotations"][APPLIED_ANNOTATION] = digest.into();
        wanted
    }
}

fn has_operator_label(meta: &ObjectMeta) -> bool {
    meta.labels.as_ref().is_some_and(|labels| labels.contains_key(OPERATOR_LABEL))
}

/// What the annotations on a live child say.
pub(crate) struct Marks(BTreeMap<String, String>);

impl Marks {
    pub fn of(object: &Stored) -> Self {
        Self(object.meta_member("annotations"))
    }

    pub fn is_retained(&self) -> bool {
        self.get(RETAINED_ANNOTATION).is_some()
            || self.get(RETAINED_UNTIL_APPLIED_ANNOTATION).is_some() && !self.is_applied()
    }

    pub fn is_once(&self) -> bool {
        self.get(ONCE_ANNOTATION).is_some()
    }

    /// Whether the reconciler has ever applied the child. It may only have adopted it from the previous operator.
    pub fn is_applied(&self) -> bool {
        self.get(APPLIED_ANNOTATION).is_some()
    }

    /// Whether `stamped` is what was last applied.
    pub fn records(&self, stamped: &Value) -> bool {
        self.get(APPLIED_ANNOTATION) == stamped["metadata"]["annotations"][APPLIED_ANNOTATION].as_str()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }
}
