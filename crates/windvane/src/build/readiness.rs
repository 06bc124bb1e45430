use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::Job,
    core::v1::Pod,
};

use crate::sealed::Sealed;

/// Whether a workload has become what its latest spec says.
pub trait Readiness: Sealed {
    /// How many of its pods are ready, of any revision.
    fn ready_replicas(&self) -> i32;

    /// Whether its rollout is complete; for a Job, whether it has succeeded.
    fn is_ready(&self) -> bool;

    /// Whether it has ended badly, and for good. Only a Job or a Pod can.
    fn has_failed(&self) -> bool {
        false
    }
}

impl Sealed for DaemonSet {}
impl Sealed for Deployment {}
impl Sealed for Job {}
impl Sealed for Pod {}
impl Sealed for StatefulSet {}

impl Readiness for DaemonSet {
    fn ready_replicas(&self) -> i32 {
        self.status.as_ref().map_or(0, |status| status.number_ready)
    }

    fn is_ready(&self) -> bool {
        self.status.as_ref().is_some_and(|status| {
            let counts = [status.updated_number_scheduled, status.number_available];
            status.observed_generation >= self.metadata.generation
                && counts.iter().all(|n| n.unwrap_or(0) == status.desired_number_scheduled)
        })
    }
}

impl Readiness for Deployment {
    fn ready_replicas(&self) -> i32 {
        self.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or(0)
    }

    fn is_ready(&self) -> bool {
        let wanted = self.spec.iter().find_map(|spec| spec.replicas).unwrap_or(1);
        self.status.as_ref().is_some_and(|status| {
            let counts = [status.replicas, status.updated_replicas, status.available_replicas];
            status.observed_generation >= self.metadata.generation
                && counts.iter().all(|n| n.unwrap_or(0) == wanted)
        })
    }
}

impl Readiness for StatefulSet {
    fn ready_replicas(&self) -> i32 {
        self.status.as_ref().and_then(|status| status.ready_replicas).unwrap_or(0)
    }

    fn is_ready(&self) -> bool {
        let wanted = self.spec.iter().find_map(|spec| spec.replicas).unwrap_or(1);
        let strategy = self.spec.iter().find_map(|spec| spec.update_strategy.as_ref());
        // Pods below a partition are meant to stay on the old revision.
        let held_back =
            strategy.and_then(|strategy| strategy.rolling_update.as_ref()?.partition).unwrap_or(0);
        self.status.as_ref().is_some_and(|status| {
            status.observed_generation >= self.metadata.generation
                && [status.replicas, self.ready_replicas()] == [wanted; 2]
                && status.updated_replicas.unwrap_or(0) >= wanted - held_back
        })
    }
}

impl Readiness for Job {
    fn ready_replicas(&self) -> i32 {
        self.status.as_ref().and_then(|status| status.ready).unwrap_or(0)
    }

    fn is_ready(&self) -> bool {
        has_ended(self, "Complete")
    }

    fn has_failed(&self) -> bool {
        has_ended(self, "Failed")
    }
}

fn has_ended(job: &Job, outcome: &str) -> bool {
    let mut conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == outcome && condition.status == "True")
}

impl Readiness for Pod {
    fn ready_replicas(&self) -> i32 {
        self.is_ready().into()
    }

    fn is_ready(&self) -> bool {
        let mut conditions = self.status.iter().flat_map(|status| status.conditions.iter().flatten());
        conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
    }

    fn has_failed(&self) -> bool {
        self.status.iter().any(|status| status.phase.as_deref() == Some("Failed"))
    }
}
