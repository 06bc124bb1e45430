//! Why a member does not serve, in words for the status and for events.

use windvane::prelude::*;
use windvane_stateful::pods::PodReading;

use crate::{
    plan::{Fault, Place},
    pod_health,
};

const OUT_OF_MEMORY: &str = "it was killed with SIGKILL, as happens when it exceeds its memory limit";

#[derive(Debug, PartialEq)]
pub struct Outage {
    /// The reason of an event, unless this is only a stage on the way back.
    pub reason: Option<&'static str>,
    pub message: String,
}

/// `live` is the pod that `place` was read from.
pub fn explain(place: &Place, live: Option<&Pod>) -> Option<Outage> {
    let event = |reason, message: &str| Some(Outage { reason: Some(reason), message: message.to_owned() });
    let deleted = || event("MemberPodDeleted", "its pod has been deleted");
    let Some((pod, live)) = place.pod.zip(live) else { return deleted() };
    if pod.is_node_lost && place.report.is_none() {
        let message =
            "its node has stopped reporting to Kubernetes, as in a power cut or a network partition";
        return event("MemberNodeLost", message);
    }
    if let Some(cause) = pod_health::eviction(live) {
        return event("MemberPodEvicted", &format!("its pod has been evicted ({cause})"));
    }
    if pod.is_ending {
        return deleted();
    }
    if place.was_killed() {
        return event("MemberKilled", OUT_OF_MEMORY);
    }
    if let Some(trouble) = place.trouble() {
        return event("MemberFailed", trouble);
    }
    if let Some(message) = live.obstacle() {
        return Some(Outage { reason: None, message });
    }
    match pod.fault {
        Some(Fault::Crashed) => {
            event("MemberFailed", "its container has exited with an error: see the pod's log")
        }
        Some(Fault::NodeRestarted) => event("MemberNodeRestarted", "its node has restarted"),
        _ if place.report.is_some() || !pod.is_running => None,
        _ if pod.is_ready => {
            let message =
                "its pod exists but does not answer, as in a power cut or a partition, or for lack of memory";
            event("MemberUnreachable", message)
        }
        _ => Some(Outage { reason: None, message: "the operator cannot reach its agent".to_owned() }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan;

    #[test]
    fn a_deleted_pod_a_power_cut_and_an_oom_kill_read_differently() {
        let reason = |pod: plan::Pod| {
            let place = Place { pod: Some(plan::Pod { is_running: true, ..pod }), ..Place::default() };
            explain(&place, Some(&Pod::default())).unwrap().reason.unwrap()
        };
        let pod = plan::Pod::default();
        assert_eq!(reason(plan::Pod { is_ending: true, ..pod }), "MemberPodDeleted");
        assert_eq!(reason(plan::Pod { is_ready: true, ..pod }), "MemberUnreachable");
        assert_eq!(reason(plan::Pod { is_node_lost: true, is_ending: true, ..pod }), "MemberNodeLost");
        assert_eq!(reason(plan::Pod { fault: Some(Fault::NodeRestarted), ..pod }), "MemberNodeRestarted");
        assert_eq!(reason(plan::Pod { fault: Some(Fault::Killed), ..pod }), "MemberKilled");
    }
}
