//! What a step is called in the status, in events and in the log.

use postgres_api::FORCE_FAILOVER_ANNOTATION;

use super::Reporter;
use crate::{
    ledger::{Ledger, Seat},
    plan::{Awaited, Change, Closed, Failure, ForkCause, Impasse, Loss, Place, Step, SwitchoverCause, Task},
};

impl Reporter<'_> {
    /// The reason of the step's event, if it has one, and a message.
    pub(super) fn describe(&self, step: &Step) -> (Option<&'static str>, String) {
        let name = |seat: Seat| self.objects.pod_name(seat);
        match *step {
            Step::Record(ref ledger, change) => self.describe_change(ledger, change),
            Step::Assign(seat, Task::Attach) => (None, format!("attaching {}", name(seat))),
            Step::Assign(seat, Task::Rewind) => (Some("Rewinding"), format!("rewinding {}", name(seat))),
            Step::Assign(seat, Task::Copy) => {
                let report = self.view.place(seat).report.as_ref();
                let cause = if report.is_some_and(|report| report.term.is_some()) {
                    "whose data cannot follow the primary"
                } else {
                    "which has no usable data"
                };
                (
                    Some("Copying"),
                    format!("copying the primary to {}, {cause}{}", name(seat), self.trouble_suffix(seat)),
                )
            }
            Step::Assign(seat, Task::Restart) => {
                (Some("Restarting"), format!("restarting {} for its settings", name(seat)))
            }
            Step::DeletePod(seat) => (Some("DeletingPod"), format!("deleting Pod {}", name(seat))),
            Step::DeleteVolume(seat) => {
                (Some("DeletingVolume"), format!("deleting the volume of {}", name(seat)))
            }
            Step::Wait(awaited) => (None, self.describe_wait(awaited)),
            Step::Stuck(impasse) => (None, self.describe_impasse(impasse)),
            Step::Done => (None, String::new()),
        }
    }

    /// What the plan knew of each instance, for the log.
    pub(super) fn inputs(&self) -> String {
        let instance = |(seat, place): (&Seat, &Place)| {
            let agent = place.report.as_ref().map_or("no answer".to_owned(), |report| {
                format!(
                    "{} is {:?}, revision {}, term {:?}, position {:?}, hears_primary {}, is_stuck {}, detached_for {:.0?}",
                    report.holder,
                    report.state,
                    report.revision(),
                    report.term,
                    report.position,
                    report.hears_primary,
                    report.is_stuck,
                    report.detached_for,
                )
            });
            format!("{}: PVC {:?}, {:?}, {agent}", self.objects.pod_name(*seat), place.volume, place.pod)
        };
        Vec::from_iter(self.view.places.iter().map(instance)).join("; ")
    }

    fn old_primary(&self) -> Seat {
        self.view.ledger.as_ref().map_or(0, |ledger| ledger.primary.seat)
    }

    fn trouble_suffix(&self, seat: Seat) -> String {
        self.trouble(seat).map(|trouble| format!(": {trouble}")).unwrap_or_default()
    }

    fn describe_change(&self, next: &Ledger, change: Change) -> (Option<&'static str>, String) {
        let old = self.objects.pod_name(self.old_primary());
        let primary = self.objects.pod_name(next.primary.seat);
        match change {
            Change::Founding => (None, format!("{primary} is getting its data")),
            Change::Founded => (Some("Founded"), format!("{primary} has its data")),
            Change::Recovered => (
                Some("LedgerRecovered"),
                "the ledger was missing or old, and is taken from the instances".into(),
            ),
            Change::Required | Change::Proven => (None, "changing the synchronous replicas".into()),
            Change::Witnesses => (None, "changing the replicas that extend the primary's lease".into()),
            Change::Met | Change::ForceWithdrawn => (None, format!("{primary} stays the primary")),
            Change::Failover(failure) => {
                let trouble = self.trouble_suffix(self.old_primary());
                let cause = match failure {
                    Failure::DataLost => format!("the primary {old} has lost its data"),
                    Failure::PodDeleted => format!("the primary's pod {old} has been deleted"),
                    Failure::PodEvicted => format!("the primary's pod {old} has been evicted or has failed"),
                    Failure::ContainerDown => {
                        format!("the container of the primary {old} is not running{trouble}")
                    }
                    Failure::PostgresDown => {
                        format!("PostgreSQL does not serve in the primary {old}{trouble}")
                    }
                    Failure::Unreachable => format!(
                        "the primary {old} does not answer the operator or any replica, so its node is probably down or cut off"
                    ),
                };
                (Some("FailingOver"), format!("detaching the replicas, because {cause}"))
            }
            Change::Switchover(cause) => {
                let cause = match cause {
                    SwitchoverCause::Requested => "a switchover has been requested",
                    SwitchoverCause::Leaving => {
                        "its node is cordoned or not ready, or its pod or PVC is being deleted"
                    }
                    SwitchoverCause::ScaledAway => "numberOfInstances has been lowered",
                    SwitchoverCause::Rollout => "its pod has to be replaced",
                    SwitchoverCause::StandbyPromoted => "standby has been removed from the manifest",
                };
                (Some("SwitchingOver"), format!("{old} is handing over, because {cause}"))
            }
            Change::Promoted(None) => {
                (Some("Promoted"), format!("{primary} has every acknowledged commit, and is promoted"))
            }
            Change::Promoted(Some(Loss(bytes))) => {
                let loss = match bytes {
                    None => format!(
                        "may lack any number of commits, since the position of {old} was never recorded"
                    ),
                    Some(0) => {
                        format!("may lack what {old} committed after the operator last recorded its position")
                    }
                    Some(bytes) => format!("lacks at least {bytes} bytes of the WAL that {old} wrote"),
                };
                (Some("PossibleLoss"), format!("{primary} is promoted, and {loss}"))
            }
            Change::Reinstated => {
                (Some("Reinstated"), format!("no replica could take over, and {old} goes on"))
            }
            Change::ArchiveForked(cause) => {
                let cause = match cause {
                    ForkCause::Restored => {
                        "the cluster has been restored, and the original may still be running".into()
                    }
                    ForkCause::Conflict(seat) => format!(
                        "{} has found WAL of another history there, as after a rollback of the volumes",
                        self.objects.pod_name(seat)
                    ),
                };
                let from = self.view.ledger.as_ref().map(Ledger::archive_uid).unwrap_or_default();
                let to = next.archive_uid();
                (
                    Some("ArchiveForked"),
                    format!("archiving to the new folder {to} and leaving {from} as it is, because {cause}"),
                )
            }
        }
    }

    fn describe_impasse(&self, impasse: Impasse) -> String {
        let old = self.objects.pod_name(self.old_primary());
        let cause = match impasse {
            Impasse::NoData => {
                return "this cluster had data, and its volumes are empty: restore them, or clone a new cluster from the archive".into();
            }
            Impasse::NoReplica => {
                return format!(
                    "the primary {old} is silent or has lost its data, and there is no replica to promote"
                );
            }
            Impasse::NoneProven => "no replica is known to have every commit".to_owned(),
            Impasse::TooFewAnswer => {
                "a synchronous replica that does not answer may have commits that the rest lack".to_owned()
            }
            Impasse::Lagging(bytes) => {
                format!("the best replica lags by {bytes} bytes, more than maximum_lag_on_failover")
            }
            Impasse::LagUnknown => {
                "the replicas' lag is unknown, so maximum_lag_on_failover cannot be checked".to_owned()
            }
            Impasse::MayStillServe(seat) => {
                format!(
                    "it may still be taking writes together with {}, which is silent too",
                    self.objects.pod_name(seat)
                )
            }
        };
        let revision = self.view.ledger.as_ref().map_or(0, |ledger| ledger.revision);
        format!(
            "the primary {old} is silent or has lost its data, and {cause}. Bring the silent instances back. To accept the \
             loss instead, make sure that they are off and set the annotation {FORCE_FAILOVER_ANNOTATION}={revision}"
        )
    }

    fn describe_wait(&self, awaited: Awaited) -> String {
        let (seat, what) = match awaited {
            Awaited::Quorum => return "waiting for the synchronous replicas to catch up".into(),
            Awaited::Detachment => {
                return "waiting for the primary to stop and the replicas to detach".into();
            }
            Awaited::LeaseEnd => return "waiting for the old primary's lease to end".into(),
            Awaited::Heir => return "waiting for a replica that can take over".into(),
            Awaited::ToOpen(seat) => return self.describe_closed(seat),
            Awaited::ToStart(seat) => (seat, "to start"),
            Awaited::ToCatchUp(seat) => (seat, "to catch up"),
            Awaited::ToGo(seat) => (seat, "to go"),
            Awaited::ToTell(seat) => (seat, "to answer, since the ledger is missing or old"),
            Awaited::Orders(seat) => (seat, "to take its settings"),
        };
        format!("waiting for {} {what}{}", self.objects.pod_name(seat), self.trouble_suffix(seat))
    }

    fn describe_closed(&self, seat: Seat) -> String {
        let name = self.objects.pod_name(seat);
        match self.view.place(seat).report.as_ref().and_then(|report| report.closed.as_ref()) {
            None | Some(Closed::Starting) => {
                format!("waiting for {name} to let clients in{}", self.trouble_suffix(seat))
            }
            Some(Closed::NoLease) => {
                format!("{name} lets no client in until it hears from the operator or a replica")
            }
            Some(Closed::Reindexing(indexes)) => {
                format!(
                    "{name} lets no client in until it has rebuilt the indexes whose collation has changed: {indexes}"
                )
            }
            Some(Closed::Collations(indexes)) => {
                let remedy = if self.objects.wanted.wish.follows {
                    "They are rebuilt when you remove standby".to_owned()
                } else {
                    format!(
                        "Go back to the earlier image, or switch over to {name}, which then rebuilds them"
                    )
                };
                format!(
                    "{name} lets no client in, because its image has another version of the collation of {indexes}. {remedy}"
                )
            }
        }
    }
}
