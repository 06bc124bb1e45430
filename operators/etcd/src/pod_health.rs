//! What a pod's status says about why its member is down. The operator reads no Node.

use windvane::{
    jiff::{SignedDuration, Timestamp},
    k8s_openapi::api::core::v1::{ContainerStatus, PodCondition},
    prelude::*,
};
use windvane_stateful::pods::PodReading;

use crate::plan::Fault;

/// A kubelet that is running confirms a pod's deletion within seconds of the end of its grace period.
const CONFIRMATION_TIME: SignedDuration = SignedDuration::from_secs(60);
/// The kubelet restarts a failing container at least every five minutes, so an older exit is no present fault.
const RECENT: SignedDuration = SignedDuration::from_mins(6);
/// The exit code of a process that was sent SIGKILL.
const KILLED: i32 = 137;

/// Whether the pod's node has stopped reporting to the API server.
///
/// A kubelet changes `Ready` and `ContainersReady` together. The node controller changes only `Ready`, when it has
/// lost a node. If the pod was unready before that, the sign is that nobody confirms its eviction.
pub fn is_node_lost(pod: &Pod, now: Timestamp) -> bool {
    let is_marked = condition(pod, "Ready").is_some_and(|ready| {
        ready.status == "False" && ready.reason.as_deref() != Some("ReadinessGatesNotReady")
    });
    let were_containers_ready = condition(pod, "ContainersReady").is_some_and(|ready| ready.status == "True");
    let deadline = pod.metadata.deletion_timestamp.as_ref();
    is_marked && were_containers_ready
        || deadline.is_some_and(|end| now.duration_since(end.0) > CONFIRMATION_TIME)
}

/// Why the pod's containers do not keep running, if Kubernetes knows.
pub fn fault(pod: &Pod, now: Timestamp) -> Option<Fault> {
    if pod.is_ready() {
        return None;
    }
    if pod.is_unschedulable() {
        // The scheduler checks a node's resources, taints and labels before its volumes. It gives the reasons only
        // as text, and names a volume only if some node has passed all of those checks.
        let reasons = pod.obstacle().unwrap_or_default().to_lowercase();
        let is_tied = reasons.replace("persistentvolumeclaim", "").contains("volume");
        return Some(if is_tied { Fault::TiedToNode } else { Fault::CannotStart });
    }
    let exit = containers(pod).find_map(|container| recent_exit(container, now));
    exit.or(pod.obstacle().map(|_| Fault::CannotStart))
}

/// Why Kubernetes is evicting the pod, as for a drain, if it is.
pub fn eviction(pod: &Pod) -> Option<&str> {
    condition(pod, "DisruptionTarget").filter(|target| target.status == "True")?.reason.as_deref()
}

fn recent_exit(container: &ContainerStatus, now: Timestamp) -> Option<Fault> {
    let mut states = [&container.state, &container.last_state].into_iter().flatten();
    let exit = states.find_map(|state| state.terminated.as_ref())?;
    if exit.finished_at.as_ref().is_some_and(|end| now.duration_since(end.0) > RECENT) {
        return None;
    }
    match exit.reason.as_deref()? {
        "OOMKilled" => Some(Fault::Killed),
        "Error" if exit.exit_code == KILLED => Some(Fault::Killed),
        "Error" => Some(Fault::Crashed),
        // containerd finds a container gone, with no exit code, when its node has booted.
        "Unknown" => Some(Fault::NodeRestarted),
        _ => None,
    }
}

fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists =
        pod.status.iter().flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    lists.flatten().flatten()
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

#[cfg(test)]
mod tests {
    use windvane::serde_json::{Value, from_value, json};

    use super::*;

    fn now() -> Timestamp {
        "2030-01-01T00:10:00Z".parse().unwrap()
    }

    #[test]
    fn a_node_is_lost_only_if_its_kubelet_is_silent() {
        let is_lost = |containers_ready: &str, deletion: Option<&str>| {
            let conditions = json!([
                {"type": "Ready", "status": "False"},
                {"type": "ContainersReady", "status": containers_ready},
            ]);
            let pod =
                json!({"metadata": {"deletionTimestamp": deletion}, "status": {"conditions": conditions}});
            is_node_lost(&from_value(pod).unwrap(), now())
        };
        assert!(is_lost("True", None));
        assert!(!is_lost("False", None));
        assert!(!is_lost("False", Some("2030-01-01T00:09:55Z")));
        assert!(is_lost("False", Some("2030-01-01T00:08:00Z")));
    }

    #[test]
    fn faults_are_told_apart() {
        let fault_of = |status: Value| fault(&from_value(json!({"status": status})).unwrap(), now());
        for (message, expected) in [
            ("0/3 nodes are available: 3 Insufficient memory.", Fault::CannotStart),
            (
                "0/3 nodes are available: pod has unbound immediate PersistentVolumeClaims.",
                Fault::CannotStart,
            ),
            ("1 node(s) were unschedulable, 2 node(s) had volume node affinity conflict.", Fault::TiedToNode),
            ("2 node(s) didn't match PersistentVolume's node affinity.", Fault::TiedToNode),
        ] {
            let conditions = json!([{"type": "PodScheduled", "status": "False", "message": message}]);
            assert_eq!(fault_of(json!({"conditions": conditions})), Some(expected), "{message}");
        }
        for (reason, code, time, expected) in [
            ("OOMKilled", 137, "00:09", Some(Fault::Killed)),
            ("Error", 1, "00:09", Some(Fault::Crashed)),
            ("Unknown", 255, "00:09", Some(Fault::NodeRestarted)),
            ("Error", 1, "00:01", None),
        ] {
            let exit =
                json!({"reason": reason, "exitCode": code, "finishedAt": format!("2030-01-01T{time}:00Z")});
            assert_eq!(
                fault_of(json!({"containerStatuses": [{"lastState": {"terminated": exit}}]})),
                expected
            );
        }
    }
}
