//! All that puts an operator into a cluster, from its types.
//!
//! ```text
//!                                      ┌──▶ Manifests ──▶ YAML, Kustomize, a cluster
//! Operator ──▶ Blueprint ── + Install ─┼──▶ an OLM bundle
//!                  │                   └──▶ a Helm chart, whose values are an Install
//!                  └──▶ the reference, and Argo CD's health check
//! ```
//!
//! The chart's templates say again what `rbac`, `webhooks` and `workload` say. A test holds them equal.

mod apply;
mod argo;
mod blueprint;
mod command;
mod folder;
mod helm;
mod install;
mod kustomize;
mod manifests;
mod olm;
mod rbac;
mod read;
mod reference;
mod rollout;
mod usage;
mod webhooks;
mod workload;

use std::collections::BTreeMap;

use kube::core::ObjectMeta;
use serde_json::Value;

pub(crate) use blueprint::Definition;
pub(crate) use command::ManifestFlags;
pub use install::{Install, Part, blank_as_empty};
pub use manifests::Manifests;
pub use read::{read_documents, read_manifests, read_values};
pub use usage::page as usage_page;

use crate::Result;

/// On all that is installed: the operator's name.
const PART_OF_LABEL: &str = "windvane.dev/part-of";
/// On all but CRDs, which installs share: the operator's own namespace.
const INSTALLED_IN_LABEL: &str = "windvane.dev/installed-in";

/// What keeps Helm, Argo CD and Flux from deleting an object, and with it the users' own.
const GUARDS: [(&str, &str); 3] = [
    ("helm.sh/resource-policy", "keep"),
    ("argocd.argoproj.io/sync-options", "Prune=false,Delete=false"),
    ("kustomize.toolkit.fluxcd.io/prune", "disabled"),
];

/// What the crate's manifest says of an operator.
struct Package {
    version: String,
    description: String,
    repository: Option<String>,
    /// Each with an address, if it has one.
    maintainers: Vec<(String, Option<String>)>,
}

pub(crate) fn labels(operator: &str, home: Option<&str>) -> BTreeMap<String, String> {
    let labels = [("app.kubernetes.io/name", operator), (PART_OF_LABEL, operator)];
    let labels = labels.into_iter().chain(home.map(|home| (INSTALLED_IN_LABEL, home)));
    labels.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// The name of an operator's Deployment and its Service.
pub(crate) fn workload_name(operator: &str) -> String {
    crate::names::child(operator, if operator.ends_with("-operator") { "" } else { "operator" })
}

fn guard(metadata: &mut ObjectMeta) {
    metadata
        .annotations
        .get_or_insert_default()
        .extend(GUARDS.map(|(name, value)| (name.into(), value.into())));
}

/// The same text whichever features of serde_json another crate has turned on.
fn sorted(mut value: Value) -> Value {
    value.sort_all_objects();
    value
}

fn yaml(value: &Value) -> Result<String> {
    Ok(serde_saphyr::to_string(&sorted(value.clone()))?)
}

fn documents<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Result<String> {
    objects.into_iter().map(|object| Ok(format!("---\n{}", yaml(object)?))).collect()
}
