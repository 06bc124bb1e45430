//! Works out which propagation policy a parent was deleted with.
//!
//! The API server records the policy as the finalizer `orphan` or `foregroundDeletion`, and the garbage collector
//! removes that finalizer within moments. An operator that was down, or merely busy, never sees it. What the garbage
//! collector did to the parent's dependents stays visible, so each parent that has the SDK's finalizer also has one
//! dependent whose only job is to show that: the *deletion marker*.
//!
//! | Policy | The marker afterwards |
//! |---|---|
//! | `Background` | is unchanged until the parent is gone |
//! | `Orphan` | has lost its owner reference |
//! | `Foreground` | has been deleted |

use kube::api::PropagationPolicy;

/// What is left of a parent's deletion marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MarkerState {
    Owned,
    Orphaned,
    /// It has been deleted, or was made for an earlier parent of the same name, or this parent never had one.
    Missing,
}

/// Whether the parent's namespace is being deleted, which takes the marker and the children with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NamespaceState {
    Active,
    /// Its deletion has deleted the parent, and that always uses the background policy.
    DeletedFirst,
    /// The parent had been deleted before, with a policy that nothing shows any more.
    DeletedAfterParent,
}

/// Everything that tells how a parent was deleted.
#[derive(Debug)]
pub(crate) struct DeletionEvidence<'a> {
    pub finalizers: &'a [String],
    pub marker: MarkerState,
    /// What an earlier reconcile has found, and recorded on the parent.
    pub recorded: Option<PropagationPolicy>,
    /// Some child still has its owner reference to the parent.
    pub has_owned_child: bool,
    /// Some child that should have owner references has none of ours.
    pub has_orphaned_child: bool,
    /// The parent was deleted before this operator took it over, and some object of the previous operator has no owner.
    pub has_orphan_of_previous_operator: bool,
    pub namespace: NamespaceState,
}

impl DeletionEvidence<'_> {
    /// `Orphan` wins wherever the evidence is mixed or has been lost, since that policy destroys nothing.
    pub fn policy(&self) -> PropagationPolicy {
        let has_finalizer = |name: &str| self.finalizers.iter().any(|finalizer| finalizer == name);
        if has_finalizer("orphan")
            || self.marker == MarkerState::Orphaned
            || self.recorded == Some(PropagationPolicy::Orphan)
        {
            return PropagationPolicy::Orphan;
        }
        if has_finalizer("foregroundDeletion") {
            return PropagationPolicy::Foreground;
        }
        if self.marker == MarkerState::Owned {
            return PropagationPolicy::Background;
        }
        if let Some(recorded) = &self.recorded {
            return recorded.clone();
        }
        // A parent has no marker yet if the operator has been down since an upgrade or a restore.
        if self.has_orphaned_child {
            return PropagationPolicy::Orphan;
        }
        if self.has_owned_child || self.namespace == NamespaceState::DeletedFirst {
            return PropagationPolicy::Background;
        }
        if self.namespace == NamespaceState::DeletedAfterParent || self.has_orphan_of_previous_operator {
            return PropagationPolicy::Orphan;
        }
        PropagationPolicy::Foreground
    }
}
