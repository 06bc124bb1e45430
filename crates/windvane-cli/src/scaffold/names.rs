//! Checks names before they become Rust identifiers, file names and Kubernetes names.

use anyhow::{Result, ensure};
use heck::{ToKebabCase, ToSnakeCase, ToUpperCamelCase};
use windvane::names::is_dns_label;

/// Leaves room for `-system`, a plural and `List`.
const MAX_NAME: usize = 50;

/// What cargo refuses as a package, or what would hide a dependency or a file.
const TAKEN_MODULES: &[&str] = &[
    "alloc",
    "build",
    "core",
    "deps",
    "examples",
    "gen",
    "incremental",
    "lib",
    "main",
    "std",
    "test",
    "tokio",
    "windvane",
    "windvane_lab",
    "windvane_macros",
    "windvane_test",
];

/// Types that the generated code needs under these names.
const TAKEN_TYPES: &[&str] = &[
    "Box",
    "Clone",
    "Context",
    "Debug",
    "Default",
    "Deployment",
    "Err",
    "None",
    "Next",
    "Ok",
    "Option",
    "Process",
    "Readiness",
    "Reconciler",
    "Result",
    "Review",
    "Some",
    "String",
    "TestCluster",
    "Vec",
    "Workload",
];

/// The built-in kinds that are commonly reconciled, by their module in k8s-openapi.
const BUILT_IN: &[(&str, &[&str])] = &[
    ("apps::v1", &["DaemonSet", "Deployment", "ReplicaSet", "StatefulSet"]),
    ("autoscaling::v2", &["HorizontalPodAutoscaler"]),
    ("batch::v1", &["CronJob", "Job"]),
    ("certificates::v1", &["CertificateSigningRequest"]),
    ("core::v1", &["ConfigMap", "Namespace", "Node", "PersistentVolume", "PersistentVolumeClaim", "Pod"]),
    ("core::v1", &["LimitRange", "ResourceQuota", "Secret", "Service", "ServiceAccount"]),
    ("discovery::v1", &["EndpointSlice"]),
    ("networking::v1", &["Ingress", "IngressClass", "NetworkPolicy"]),
    ("policy::v1", &["PodDisruptionBudget"]),
    ("rbac::v1", &["ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding"]),
    ("storage::v1", &["StorageClass"]),
];

pub(super) fn built_in(kind: &str) -> Option<&'static str> {
    BUILT_IN.iter().find(|(_, kinds)| kinds.contains(&kind)).map(|(module, _)| *module)
}

pub(super) struct KindName {
    pub camel: String,
    pub snake: String,
    pub kebab: String,
}

impl KindName {
    /// Takes `OrderLine`, `order-line` or `order_line`, and leaves `HTTPRoute` as it is.
    pub fn any(text: &str) -> Result<Self> {
        let is_word = text.starts_with(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_');
        ensure!(
            is_word && text.len() <= MAX_NAME,
            "{text:?} cannot name a kind: use a letter and then up to 49 letters and digits"
        );
        let is_camel = text.starts_with(|c: char| c.is_ascii_uppercase()) && !text.contains(['-', '_']);
        let camel = if is_camel { text.to_owned() } else { text.to_upper_camel_case() };
        Ok(Self { snake: camel.to_snake_case(), kebab: camel.to_kebab_case(), camel })
    }

    /// A name for a kind that the project will define.
    pub fn own(text: &str) -> Result<Self> {
        let name = Self::any(text)?;
        let is_free = is_free_module(&name.snake) && !TAKEN_TYPES.contains(&&*name.camel);
        ensure!(is_free, "{} cannot name a kind, because Rust or the SDK uses that name", name.camel);
        Ok(name)
    }
}

pub(super) fn project(text: &str) -> Result<String> {
    ensure!(
        is_dns_label(text) && text.len() <= MAX_NAME && text.starts_with(|c: char| c.is_ascii_lowercase()),
        "{text:?} cannot name an operator: use a lower-case letter and then up to 49 such letters, digits and `-`"
    );
    ensure!(
        is_free_module(&text.replace('-', "_")),
        "{text:?} cannot name an operator, because Rust or cargo uses that name"
    );
    ensure!(
        !format!("{text}-").starts_with("kube-"),
        "{text:?} cannot name an operator: namespaces that start with `kube-` are reserved"
    );
    Ok(text.to_owned())
}

pub(super) fn group(text: &str) -> Result<String> {
    let is_domain = text.contains('.') && text.len() <= 200 && text.split('.').all(is_dns_label);
    ensure!(
        is_domain,
        "{text:?} cannot be an API group: use a domain in lower case, such as shop.example.com"
    );
    let is_reserved =
        ["k8s.io", "kubernetes.io"].iter().any(|domain| format!(".{text}").ends_with(&format!(".{domain}")));
    ensure!(!is_reserved, "the API group {text} belongs to Kubernetes: use a domain of your own");
    Ok(text.to_owned())
}

pub(super) fn version(text: &str) -> Result<String> {
    ensure!(
        text.starts_with('v') && is_dns_label(text) && !text.contains('-'),
        "{text:?} cannot be an API version: use one such as v1 or v1alpha1"
    );
    Ok(text.to_owned())
}

fn is_free_module(name: &str) -> bool {
    syn::parse_str::<syn::Ident>(name).is_ok() && !TAKEN_MODULES.contains(&name)
}
