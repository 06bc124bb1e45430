//! The operator, or the Helm release, that managed an operator's objects before it.

/// An operator that this one [replaces](crate::Operator::replaces), as its objects know it.
///
/// ```
/// # use windvane::{PreviousOperator, prelude::*};
/// let previous = PreviousOperator::new("shop-controller").finalizer("shop.example.com/cleanup");
/// let operator = Operator::new("shop").replaces(previous);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PreviousOperator {
    pub(crate) field_managers: Vec<String>,
    pub(crate) finalizers: Vec<String>,
}

impl PreviousOperator {
    /// `field_manager` is the `manager` that `kubectl get -o yaml --show-managed-fields` shows on the children.
    /// Helm's is `helm`.
    pub fn new(field_manager: &str) -> Self {
        Self::default().field_manager(field_manager)
    }

    /// Adds another field manager, for an operator that has written under several names.
    pub fn field_manager(mut self, name: &str) -> Self {
        self.field_managers.push(name.to_owned());
        self
    }

    /// Adds a finalizer that the previous operator put on parents or children. The finalizer is removed, so
    /// [`cleanup`](crate::Reconciler::cleanup) must do whatever the finalizer stood for.
    pub fn finalizer(mut self, name: &str) -> Self {
        self.finalizers.push(name.to_owned());
        self
    }

    /// Whether the author has declared any previous operator.
    pub(crate) fn is_declared(&self) -> bool {
        !self.field_managers.is_empty()
    }

    /// Returns `finalizers` without those of the previous operator, or `None` if it has none among them.
    pub(crate) fn remove_finalizers(&self, finalizers: &[String]) -> Option<Vec<String>> {
        let kept = Vec::from_iter(finalizers.iter().filter(|name| !self.finalizers.contains(name)).cloned());
        (kept.len() < finalizers.len()).then_some(kept)
    }
}
