//! What a member's pod says about its node, and about why its container has ended.

use windvane::{k8s_openapi::api::core::v1::ContainerStatus, prelude::*};
use windvane_stateful::pods::PodReading;

/// Why a container has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    NodeRestarted,
    OutOfMemory,
    Failed,
}

/// Whether the node controller has marked the pod as unready because its kubelet has stopped reporting.
///
/// That controller changes only `Ready`, and a kubelet changes `ContainersReady` too. The operator thus needs no
/// permission to read Nodes.
pub fn is_node_lost(pod: &Pod) -> bool {
    let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let is_true =
        |type_: &str| conditions.clone().any(|found| found.type_ == type_ && found.status == "True");
    is_true("ContainersReady") && !is_true("Ready")
}

/// Whether the pod's requests keep it from being scheduled. The scheduler says so only in its message.
pub fn lacks_resources(pod: &Pod) -> bool {
    pod.is_unschedulable() && pod.obstacle().is_some_and(|message| message.contains("Insufficient "))
}

/// The kubelet sets `startTime` and the first `Ready` condition together. Each is cut to a whole second.
pub fn was_never_ready(pod: &Pod) -> bool {
    let started = pod.status.as_ref().and_then(|status| status.start_time.as_ref());
    !pod.is_ready() && started.is_none_or(|time| pod.readiness_since().as_second() <= time.0.as_second() + 1)
}

pub fn restarts(pod: &Pod) -> i32 {
    container(pod).map_or(0, |container| container.restart_count)
}

pub fn last_exit(pod: &Pod) -> Option<Exit> {
    let container = container(pod)?;
    let mut states = [&container.state, &container.last_state].into_iter().flatten();
    let ended = states.find_map(|state| state.terminated.as_ref())?;
    // The kernel may kill Valkey and spare the agent, which then reports the signal.
    let was_killed = ended.message.as_ref().is_some_and(|log| log.trim_end().ends_with("(SIGKILL)"));
    Some(match ended.reason.as_deref() {
        Some("Unknown" | "ContainerStatusUnknown") => Exit::NodeRestarted,
        Some("OOMKilled") => Exit::OutOfMemory,
        _ if was_killed => Exit::OutOfMemory,
        _ => Exit::Failed,
    })
}

fn container(pod: &Pod) -> Option<&ContainerStatus> {
    pod.status.as_ref()?.container_statuses.as_ref()?.first()
}
