//! The part of the spec that a member's pod is built from, and the last value of it with which all members served.

use std::collections::BTreeMap;

use etcd_api::EtcdCluster;
use serde::{Deserialize, Serialize};
use windvane::{
    k8s_openapi::{api::core::v1::ResourceRequirements, apimachinery::pkg::util::intstr::IntOrString},
    prelude::*,
};
use windvane_stateful::annotations;

use crate::{cluster::Cx, version::Version};

const LAST_GOOD_ANNOTATION: &str = "etcd.windvane.dev/last-good-settings";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberSettings {
    pub minor_version: u16,
    pub image: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_image: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<BTreeMap<String, IntOrString>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pods: Option<PodSettings>,
}

impl MemberSettings {
    /// What the spec asks for.
    pub fn desired(cluster: &EtcdCluster, version: Version) -> Self {
        let spec = &cluster.spec;
        Self {
            minor_version: version.minor,
            image: spec.image.clone().unwrap_or_else(|| version.image()),
            agent_image: spec.agent_image.clone(),
            resources: spec.resources.clone(),
            settings: spec.settings.clone(),
            pods: spec.pods.clone(),
        }
    }

    /// An unreadable annotation counts as absent, since it must not hold up healing. It is soon written again.
    pub fn last_good(cluster: &EtcdCluster) -> Option<Self> {
        annotations::read(cluster, LAST_GOOD_ANNOTATION).ok().flatten()
    }

    pub async fn record_as_good(&self, cx: &Cx, cluster: &EtcdCluster) -> Result<()> {
        annotations::write(cx, cluster, LAST_GOOD_ANNOTATION, self).await
    }

    /// These settings as a stand-in for `desired`. During an upgrade they take the new image, because the member's
    /// data may have been upgraded already, and the earlier minor version could not open it.
    pub fn in_place_of(&self, desired: &Self) -> Self {
        let newer = if self.minor_version == desired.minor_version { self } else { desired };
        Self { minor_version: newer.minor_version, image: newer.image.clone(), ..self.clone() }
    }
}
