//! Short builders for the usual children. They return plain k8s-openapi types, so whatever they
//! lack can be set on the result.
//!
//! ```
//! # use windvane::prelude::*;
//! # let parent = build::config_map("shop", [("a", "b")]);
//! let web = Workload::new(&parent, "web").container(Process::new("nginx", "nginx:1.29").port("http", 8080));
//! let mut deployment = web.clone().replicas(2).deployment();
//! deployment.spec.as_mut().unwrap().min_ready_seconds = Some(5);
//! assert_eq!(web.service().name_any(), "shop-web");
//! ```

mod process;
mod readiness;
mod settings;
mod workload;

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::{
        core::v1::{
            ConfigMap, PersistentVolumeClaim, PersistentVolumeClaimSpec, Secret, VolumeResourceRequirements,
        },
        policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec},
    },
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::core::ObjectMeta;

pub use process::Process;
pub use readiness::Readiness;
pub use settings::PodSettings;
pub use workload::Workload;

/// Metadata with just a name. [`apply`](crate::Context::apply) adds the rest.
pub fn metadata(name: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() }
}

/// A ConfigMap of text.
pub fn config_map(
    name: &str,
    data: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
) -> ConfigMap {
    let data = data.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
    ConfigMap { metadata: metadata(name), data: Some(data), ..ConfigMap::default() }
}

/// A Secret of given values. For generated ones, see [`credentials`](crate::Context::credentials).
pub fn secret(name: &str, data: impl IntoIterator<Item = (impl Into<String>, impl Into<Vec<u8>>)>) -> Secret {
    let data = data.into_iter().map(|(key, value)| (key.into(), ByteString(value.into()))).collect();
    Secret { metadata: metadata(name), data: Some(data), ..Secret::default() }
}

/// A claim to a `ReadWriteOnce` volume of the default class, with a size such as `10Gi`.
pub fn volume_claim(name: &str, size: &str) -> PersistentVolumeClaim {
    let requests = Some([("storage".to_owned(), Quantity(size.to_owned()))].into());
    let spec = PersistentVolumeClaimSpec {
        access_modes: Some(vec!["ReadWriteOnce".to_owned()]),
        resources: Some(VolumeResourceRequirements { requests, limits: None }),
        ..PersistentVolumeClaimSpec::default()
    };
    PersistentVolumeClaim { metadata: metadata(name), spec: Some(spec), status: None }
}

/// A drain must leave `least` of the pods with these labels ready. See also [`Workload::disruption_budget`].
pub fn disruption_budget(name: &str, labels: BTreeMap<String, String>, least: i32) -> PodDisruptionBudget {
    let spec = PodDisruptionBudgetSpec {
        min_available: Some(IntOrString::Int(least)),
        selector: Some(LabelSelector { match_labels: Some(labels), match_expressions: None }),
        ..PodDisruptionBudgetSpec::default()
    };
    PodDisruptionBudget { metadata: metadata(name), spec: Some(spec), status: None }
}
