//! The labels and annotations by which Argo CD, Flux, Helm and kubectl know an object as theirs.
//!
//! A child that had its parent's would count as removed from the source, and be pruned.

use std::collections::BTreeMap;

use kube::core::ObjectMeta;

use crate::Kind;

/// Argo CD's label before version 3. It is also the usual one to select pods by.
const INSTANCE: &str = "app.kubernetes.io/instance";

const PREFIXES: [&str; 10] = [
    INSTANCE,
    "app.kubernetes.io/managed-by",
    "applyset.kubernetes.io/",
    "argocd.argoproj.io/installation-id",
    "argocd.argoproj.io/instance",
    "argocd.argoproj.io/tracking-id",
    "helm.toolkit.fluxcd.io/",
    "kubectl.kubernetes.io/last-applied-configuration",
    "kustomize.toolkit.fluxcd.io/name",
    "meta.helm.sh/",
];

/// Those that a parent has.
#[derive(Clone, Default, Hash)]
pub(super) struct Tracking(Vec<(String, String)>);

impl Tracking {
    pub fn of(parent: &ObjectMeta) -> Self {
        let marks = parent.labels.iter().chain(&parent.annotations).flatten();
        let marks = marks.filter(|(name, _)| PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
        Self(marks.map(|(name, value)| (name.clone(), value.clone())).collect())
    }

    /// Takes them out of a child's labels or annotations.
    pub fn strip(&self, kind: &Kind, marks: &mut BTreeMap<String, String>) {
        for (name, value) in &self.0 {
            if marks.get(name) == Some(value) && !(name == INSTANCE && kind.is_core("Pod")) {
                marks.remove(name);
            }
        }
    }
}
