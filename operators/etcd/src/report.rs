//! Telling the user: the status, events, and words for each step.

use etcd_api::{MemberState, MemberStatus, Origin};
use windvane::{kube::ResourceExt, tracing::info};
use windvane_stateful::replacement::POD_REFUSED;

use crate::{
    cluster::Cx,
    objects::Objects,
    observe::{Holdings, Observation},
    outage::{self, Outage},
    plan::{Awaited, CORRUPT, Cause, Impasse, PodCause, Seat, Seed, Step, VolumeCause},
    rollout::Rollout,
};

const QUORUM: &str = "Quorum";

pub struct Reporter<'a> {
    pub cx: &'a Cx,
    pub objects: &'a Objects<'a>,
    pub held: &'a Holdings,
    pub seen: &'a Observation,
    pub rollout: &'a Rollout<'a>,
}

impl Reporter<'_> {
    pub fn status(&self, is_inherited: bool) {
        let (&Self { cx, objects, seen, .. }, view) = (self, &self.seen.view);
        self.announce_outages();
        self.announce_leader();
        let members = Vec::from_iter(view.places.keys().map(|seat| self.member(*seat)));
        let recorded = cx.status(|status| {
            status.ready_replicas = view.voters().filter(|seat| view.serves(*seat)).count() as u8;
            status.leader = view.leader().map(|seat| objects.member(seat));
            status.version = seen.version.map(|version| version.to_string()).or(status.version.take());
            status.members = members;
            status.epoch
        });
        if view.roster.is_none() {
            if recorded > 0 {
                cx.condition(
                    QUORUM,
                    false,
                    "QuorumLost",
                    format_args!("no quorum answers: {}", self.absent()),
                );
            }
            return;
        }
        cx.condition(QUORUM, true, "Quorate", "a majority of the members agrees");
        let reports = view.places.values().filter_map(|place| place.report.as_ref());
        let origin =
            reports.filter(|report| report.epoch == view.epoch).find_map(|report| report.origin.clone());
        // Inherited volumes also report what happened under an earlier EtcdCluster. The revision at which a cluster
        // resumes is the time in microseconds.
        let created = objects.cluster.creation_timestamp().map_or(0, |time| time.0.as_microsecond());
        let is_news = |origin: &&Origin| !is_inherited || origin.resumed_revision >= created;
        if let Some(origin) = origin.as_ref().filter(|_| recorded < view.epoch).filter(is_news) {
            let note = format!(
                "from {}, at revision {}; it goes on from {}",
                origin.from, origin.revision, origin.resumed_revision
            );
            if recorded == 0 { cx.event("Restored", note) } else { cx.warning("Recovered", note) }
        }
        cx.status(|status| {
            status.origin = origin.or(status.origin.take().filter(|_| recorded == view.epoch));
            (status.epoch, status.replicas) = (view.epoch, view.voters().count() as u8);
        });
    }

    /// Posts an event for each member that has stopped serving, and another whenever the known cause changes.
    fn announce_outages(&self) {
        let earlier = self.cx.status(|status| status.members.clone());
        for (seat, place) in &self.seen.view.places {
            let now = self.member(*seat);
            let Some(before) = earlier.iter().find(|member| member.name == now.name) else { continue };
            let is_news = matches!(before.state, MemberState::Serving | MemberState::Down)
                && matches!(now.state, MemberState::Down | MemberState::Lost)
                && before.message != now.message;
            if is_news && let Some(Outage { reason: Some(reason), message }) = self.outage(*seat) {
                let note = format!("{} does not serve: {message}", now.name);
                info!(reason, observed = ?place, "{note:?}");
                if place.pod.is_none_or(|pod| pod.is_ending) && !place.is_node_lost() {
                    self.cx.event(reason, note);
                } else {
                    self.cx.warning(reason, note);
                }
            }
        }
    }

    fn announce_leader(&self) {
        let leader = self.seen.view.leader().map(|seat| self.objects.member(seat));
        let previous = self.cx.status(|status| status.leader.clone());
        if leader != previous {
            info!(leader, previous, "etcd's leader has changed");
        }
    }

    fn outage(&self, seat: Seat) -> Option<Outage> {
        outage::explain(self.seen.view.place(seat), self.held.pods.get(&seat))
    }

    /// A reason for an event, if the step deserves one, and what it does or waits for.
    pub fn describe(&self, step: &Step) -> (Option<&'static str>, String) {
        let name = |seat| self.objects.member(seat);
        let awaiting = |seat, what| {
            let why = self.member(seat).message.map(|why| format!(": {why}")).unwrap_or_default();
            (None, format!("waiting for {} to {what}{why}", name(seat)))
        };
        match *step {
            Step::Deliver(seat) => (None, format!("sending the snapshot to {}", name(seat))),
            Step::Found(seat, Seed::Nothing) => (None, format!("founding the cluster on {}", name(seat))),
            Step::Found(seat, Seed::Snapshot) => (None, format!("restoring the snapshot on {}", name(seat))),
            Step::Found(seat, Seed::OwnData) => (None, format!("rebuilding the cluster from {}", name(seat))),
            Step::AddLearner(seat) => (None, format!("adding {} as a learner", name(seat))),
            Step::Join(seat) => (None, format!("starting {} as a learner", name(seat))),
            Step::Promote(seat) => (Some("MemberAdded"), format!("giving {} a vote", name(seat))),
            Step::HandOverTo(seat) => (Some("LeaderMoved"), format!("making {} the leader", name(seat))),
            Step::Remove(seat, cause) => {
                (Some("MemberRemoved"), format!("removing {}: {}", name(seat), because(cause)))
            }
            Step::DeleteVolume(seat, cause) => (
                Some("VolumeDeleted"),
                format!("deleting the volume of {}: {}", name(seat), volume_cause(cause)),
            ),
            Step::DeletePod(seat, cause) => {
                (Some("PodDeleted"), format!("deleting the pod of {}: {}", name(seat), pod_cause(cause)))
            }
            Step::AbandonPod(seat) => {
                (Some("PodDeleted"), format!("deleting the pod of {} by force: its node is gone", name(seat)))
            }
            Step::Defragment(seat) => (Some("Defragmented"), format!("defragmenting {}", name(seat))),
            Step::Disarm(alarm) if alarm.kind == CORRUPT => {
                (Some("AlarmCleared"), "clearing the CORRUPT alarm: its member has been removed".to_owned())
            }
            Step::Disarm(_) => {
                (Some("AlarmCleared"), "clearing the NOSPACE alarm: every member has room".to_owned())
            }
            Step::Wait(Awaited::ToStart(seat)) => awaiting(seat, "start"),
            Step::Wait(Awaited::ToServe(seat)) => awaiting(seat, "serve"),
            Step::Wait(Awaited::ToCatchUp(seat)) => awaiting(seat, "catch up"),
            Step::Wait(Awaited::ToGo(seat)) => awaiting(seat, "go"),
            Step::Wait(Awaited::Quorum) => (None, format!("waiting for a quorum: {}", self.absent())),
            Step::Wait(Awaited::Commit) => (None, "waiting for etcd to commit a write".to_owned()),
            Step::Stuck(impasse) => (None, self.explain(impasse)),
            Step::Done => (None, String::new()),
        }
    }

    fn member(&self, seat: Seat) -> MemberStatus {
        let (view, place) = (&self.seen.view, self.seen.view.place(seat));
        let state = match view.member(seat) {
            _ if view.serves(seat) => MemberState::Serving,
            None if view.roster.is_some() || self.cx.status(|status| status.epoch) == 0 => {
                MemberState::Outside
            }
            Some(member) if !member.votes => MemberState::Learning,
            _ if place.is_gone() => MemberState::Lost,
            _ => MemberState::Down,
        };
        let message = self.outage(seat).map(|outage| outage.message);
        MemberStatus {
            name: self.objects.member(seat),
            state,
            message: message.filter(|_| state != MemberState::Serving),
        }
    }

    fn explain(&self, impasse: Impasse) -> String {
        let message = match impasse {
            Impasse::RecoveryNotAllowed => {
                "too many members have lost their data for a quorum to return: set recoverLostQuorum to rebuild from what is left"
            }
            Impasse::NothingToRecoverFrom => {
                "all members have lost their data, and no EtcdBackup of this cluster has succeeded"
            }
            Impasse::Corrupt => {
                "etcd has found that the members' data differs, and no majority can replace those that are wrong"
            }
            Impasse::NoSpace => {
                "the database is full, and takes no writes: delete keys and compact, or raise storage.size or quota-backend-bytes"
            }
            Impasse::LastVolumeDeleted => {
                "the only member's claim is being deleted, and its data will go with its pod: raise replicas to save it"
            }
            Impasse::VolumeHeldByPod(seat) => &format!(
                "there is no quorum, the PVC {} is being deleted, and its pod does not answer: \
                 to give its data up, delete the pod",
                self.objects.member(seat)
            ),
            Impasse::VolumeFull(seat) => {
                &format!("the volume of {} is full: raise storage.size", self.objects.member(seat))
            }
            Impasse::PodRefused => self.rollout.refusal().unwrap_or_default(),
        };
        message.to_owned()
    }

    fn absent(&self) -> String {
        let say = |(seat, place): (&Seat, &crate::plan::Place)| {
            let what = match (place.is_gone(), &place.report) {
                (true, _) => "has no data",
                (false, None) => "is silent",
                (false, Some(report)) if report.trouble.is_some() => "fails to start",
                (false, Some(_)) => "is up",
            };
            format!("{} {what}", self.objects.member(*seat))
        };
        Vec::from_iter(self.seen.view.places.iter().map(say)).join(", ")
    }
}

/// The reason of the conditions.
pub fn stuck_reason(impasse: Impasse) -> &'static str {
    match impasse {
        Impasse::RecoveryNotAllowed | Impasse::NothingToRecoverFrom => "QuorumLost",
        Impasse::Corrupt => "Corrupt",
        Impasse::NoSpace => "NoSpace",
        Impasse::LastVolumeDeleted | Impasse::VolumeHeldByPod(_) => "VolumeDeleted",
        Impasse::VolumeFull(_) => "VolumeFull",
        Impasse::PodRefused => POD_REFUSED,
    }
}

fn volume_cause(cause: VolumeCause) -> &'static str {
    match cause {
        VolumeCause::NotAMember => "a quorum has confirmed that it is not a member",
        VolumeCause::NeverBound => {
            "its PVC was never bound, and the spec asks for another size or StorageClass"
        }
        VolumeCause::BootstrapInterrupted => {
            "etcd was killed during its first start, before it had stored anything"
        }
    }
}

fn pod_cause(cause: PodCause) -> &'static str {
    match cause {
        PodCause::NewSettings => "it is its turn to take the new settings",
        PodCause::DownWithOldSettings => "it does not serve, and the spec has other settings for it",
        PodCause::Finished => "the pod has terminated, as after an eviction",
        PodCause::VolumeDeleted => "its PVC is being deleted and holds no data",
        PodCause::NotAMember => "it is not a member",
    }
}

fn because(cause: Cause) -> &'static str {
    match cause {
        Cause::Surplus => "the cluster is shrinking",
        Cause::DataLost => "its data is lost or damaged",
        Cause::Corrupt => "its data differs from the others'",
        Cause::NodeGone => "its node is gone",
        Cause::Unschedulable => "its pod cannot be scheduled where its volume is",
        Cause::VolumeDeleted => "its PVC is being deleted",
        Cause::VolumeFull => "its volume is full",
        Cause::KeepsFailing => "it fails to start, though others do",
        Cause::NeverCaughtUp => "it does not catch up",
    }
}
