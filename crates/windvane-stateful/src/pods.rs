//! The settings that users have for pods, and what a pod's status means.

use std::net::IpAddr;

pub use windvane::build::PodSettings;
use windvane::{
    jiff::Timestamp,
    k8s_openapi::{
        api::core::v1::{
            ContainerStatus, HTTPGetAction, PodCondition, PodSpec, PodTemplateSpec, Probe,
            ResourceRequirements,
        },
        apimachinery::pkg::util::intstr::IntOrString,
    },
    kube::core::ObjectMeta,
    prelude::*,
    serde_json::{Value, json},
};

/// The user of the operator's own image. Official images often run as root.
const USER: u32 = 65532;
const SETTINGS_ANNOTATION: &str = "windvane.dev/settings";

/// The flag of every operator that makes pods.
#[derive(clap::Args, Clone)]
pub struct Users {
    /// Give pods no user id, for a platform that assigns one, as OpenShift does
    #[arg(long, env = "WINDVANE_PLATFORM_ASSIGNS_USERS")]
    pub platform_assigns_users: bool,
}

impl Users {
    /// Whom pods run as, unless the platform decides that.
    pub fn user(&self, settings: &PodSettings) -> Option<u32> {
        settings.user.or((!self.platform_assigns_users).then_some(USER))
    }

    /// One pod of a workload, with the user's settings.
    pub fn pod(&self, workload: Workload, name: &str, settings: &PodSettings) -> Pod {
        let PodTemplateSpec { metadata, spec } = self.template(workload, settings);
        Pod {
            metadata: ObjectMeta { name: Some(name.into()), ..metadata.unwrap_or_default() },
            spec,
            status: None,
        }
    }

    /// The same for a Deployment's pods.
    pub fn template(&self, workload: Workload, settings: &PodSettings) -> PodTemplateSpec {
        let workload =
            self.user(settings).into_iter().fold(workload, Workload::user).settings(Some(settings));
        let fit = |pod: &mut PodSpec| {
            // A Service named after a database would set variables that the database reads.
            pod.enable_service_links = Some(false);
            // Or each start would change the owner of every file.
            pod.security_context.get_or_insert_default().fs_group_change_policy =
                Some("OnRootMismatch".into());
        };
        workload.pod(fit).template()
    }
}

/// Gives every container the user's resources, if there are any. The init containers too, or the pod
/// could not be of the class Guaranteed.
pub fn set_resources(pod: &mut PodSpec, resources: Option<&ResourceRequirements>) {
    for container in pod.containers.iter_mut().chain(pod.init_containers.iter_mut().flatten()) {
        container.resources = resources.cloned().or(container.resources.take());
    }
}

/// Asks an agent every `period` seconds, and fails after so many `failures`.
pub fn probe(port: u16, path: &str, period: i32, failures: i32) -> Probe {
    let get =
        HTTPGetAction { port: IntOrString::Int(port.into()), path: Some(path.into()), ..Default::default() };
    Probe {
        http_get: Some(get),
        period_seconds: Some(period),
        timeout_seconds: Some(3),
        failure_threshold: Some(failures),
        ..Probe::default()
    }
}

/// Why the API server takes none of a Deployment's pods, if so.
pub fn refusal(deployment: &Deployment) -> Option<String> {
    let conditions = deployment.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == "ReplicaFailure")?.message.clone()
}

/// Reads a pod's status.
pub trait PodReading {
    /// Its address, while it has one of its own.
    fn address(&self) -> Option<IpAddr>;

    /// Whether it has ended for good, as an evicted one has.
    fn has_finished(&self) -> bool;

    /// Whether its node says that its containers run. A node that is gone says nothing new.
    fn is_running(&self) -> bool;

    /// Whether the scheduler has found no node for it.
    fn is_unschedulable(&self) -> bool;

    /// Since when it has been ready, or has not.
    fn readiness_since(&self) -> Timestamp;

    /// Whether it has been unready for more than `patience` seconds since `earliest`, and is not just ending.
    fn is_overdue(&self, earliest: Timestamp, now: Timestamp, patience: u32) -> bool;

    /// Why it does not run, if Kubernetes says so.
    fn obstacle(&self) -> Option<String>;

    /// The termination message of its container, or else the reason, if that has ever ended.
    fn last_words(&self) -> Option<&str>;
}

impl PodReading for Pod {
    fn address(&self) -> Option<IpAddr> {
        self.status.as_ref().filter(|_| !self.has_finished())?.pod_ip.as_ref()?.parse().ok()
    }

    fn has_finished(&self) -> bool {
        self.status.iter().any(|status| matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")))
    }

    fn is_running(&self) -> bool {
        containers(self).any(|container| container.state.iter().any(|state| state.running.is_some()))
    }

    fn is_unschedulable(&self) -> bool {
        condition(self, "PodScheduled").is_some_and(|scheduled| scheduled.status == "False")
    }

    fn readiness_since(&self) -> Timestamp {
        let changed = condition(self, "Ready").and_then(|ready| ready.last_transition_time.clone());
        changed.or(self.creation_timestamp()).map_or(Timestamp::MAX, |time| time.0)
    }

    fn is_overdue(&self, earliest: Timestamp, now: Timestamp, patience: u32) -> bool {
        let is_in_grace = self.metadata.deletion_timestamp.as_ref().is_some_and(|end| now < end.0);
        let waited = now.as_second() - self.readiness_since().max(earliest).as_second();
        !self.is_ready() && !is_in_grace && waited > patience.into()
    }

    fn obstacle(&self) -> Option<String> {
        if self.is_unschedulable() {
            return condition(self, "PodScheduled")?.message.clone();
        }
        let first = self.status.iter().flat_map(|status| status.init_container_statuses.iter().flatten());
        first
            .chain(containers(self))
            .find_map(|container| container.state.as_ref()?.waiting.as_ref()?.message.clone())
    }

    fn last_words(&self) -> Option<&str> {
        let container = containers(self).next()?;
        let mut states = [&container.state, &container.last_state].into_iter().flatten();
        let ending = states.find_map(|state| state.terminated.as_ref())?;
        ending.message.as_deref().or(ending.reason.as_deref())
    }
}

pub(crate) fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten())
}

fn condition<'a>(pod: &'a Pod, type_: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == type_)
}

/// A setting's value, which YAML lets a user write as a number.
pub fn text(value: &IntOrString) -> String {
    match value {
        IntOrString::Int(number) => number.to_string(),
        IntOrString::String(text) => text.clone(),
    }
}

/// Records on a pod a [`digest`] of what the *user* has asked of it. How a release of the operator renders
/// that is not in it, so an upgrade restarts nothing.
pub fn stamp(pod: &mut Pod, digest: String) {
    pod.annotations_mut().insert(SETTINGS_ANNOTATION.into(), digest);
}

/// Whether it was [stamped](stamp) with another digest.
pub fn is_outdated(pod: &Pod, digest: &str) -> bool {
    pod.annotations().get(SETTINGS_ANNOTATION).is_none_or(|stamped| stamped != digest)
}

/// A digest of a user's settings, by which to tell that a pod is outdated. What is unset or empty
/// does not count, so a field that a later release adds changes no digest.
pub fn digest(mut settings: Value) -> String {
    fn trim(value: &mut Value) {
        value.as_array_mut().into_iter().flatten().for_each(trim);
        if let Value::Object(fields) = value {
            fields.values_mut().for_each(trim);
            fields.retain(|_, field| ![json!(null), json!({}), json!([])].contains(field));
        }
    }
    trim(&mut settings);
    settings.sort_all_objects();
    names::digest(settings.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_is_of_what_is_set_and_never_changes() {
        let set = json!({"pods": {"user": 7, "labels": null}, "more": {"a": []}});
        assert_eq!(digest(set), names::digest(r#"{"pods":{"user":7}}"#));
    }
}
