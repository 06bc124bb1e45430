//! Telling the user: the status, events, and words for each step.

use etcd_api::{MemberState, MemberStatus, Origin};
use windvane::kube::ResourceExt;
use windvane_stateful::pods::PodReading;

use crate::{
    cluster::Cx,
    objects::Objects,
    observe::{Holdings, Observation},
    plan::{Awaited, Cause, Impasse, Seat, Seed, Step},
};

const QUORUM: &str = "Quorum";

pub struct Reporter<'a> {
    pub cx: &'a Cx,
    pub objects: &'a Objects<'a>,
    pub held: &'a Holdings,
    pub seen: &'a Observation,
}

impl Reporter<'_> {
    pub fn status(&self, is_inherited: bool) {
        let (&Self { cx, objects, seen, .. }, view) = (self, &self.seen.view);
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
            Step::DeleteVolume(seat) => {
                (Some("VolumeDeleted"), format!("deleting the volume of {}", name(seat)))
            }
            Step::DeletePod(seat) | Step::AbandonPod(seat) => {
                (Some("PodDeleted"), format!("deleting the pod of {}", name(seat)))
            }
            Step::Defragment(seat) => (Some("Defragmented"), format!("defragmenting {}", name(seat))),
            Step::Disarm(_) => (Some("AlarmCleared"), "clearing an alarm".to_owned()),
            Step::Wait(Awaited::ToStart(seat)) => awaiting(seat, "start"),
            Step::Wait(Awaited::ToServe(seat)) => awaiting(seat, "serve"),
            Step::Wait(Awaited::ToCatchUp(seat)) => awaiting(seat, "catch up"),
            Step::Wait(Awaited::ToGo(seat)) => awaiting(seat, "go"),
            Step::Wait(Awaited::Quorum) => (None, format!("waiting for a quorum: {}", self.absent())),
            Step::Stuck(impasse) => (None, explain(impasse).1.to_owned()),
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
        let trouble = place.report.as_ref().and_then(|report| report.trouble.clone());
        let is_silent =
            place.report.is_none() && place.pod.is_some_and(|pod| pod.is_running && !pod.is_ending);
        let silence = is_silent.then(|| "the operator cannot reach its agent".to_owned());
        let message = trouble.or_else(|| self.held.pods.get(&seat)?.obstacle()).or(silence);
        MemberStatus {
            name: self.objects.member(seat),
            state,
            message: message.filter(|_| state != MemberState::Serving),
        }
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

/// The reason and the message of the conditions.
pub fn explain(impasse: Impasse) -> (&'static str, &'static str) {
    match impasse {
        Impasse::RecoveryNotAllowed => (
            "QuorumLost",
            "too many members have lost their data for a quorum to return: set recoverLostQuorum to rebuild from what is left",
        ),
        Impasse::NothingToRecoverFrom => (
            "QuorumLost",
            "all members have lost their data, and no EtcdBackup of this cluster has succeeded",
        ),
        Impasse::Corrupt => (
            "Corrupt",
            "etcd has found that the members' data differs, and no majority can replace those that are wrong",
        ),
        Impasse::NoSpace => (
            "NoSpace",
            "the database is full, and takes no writes: delete keys and compact, or raise storage.size or quota-backend-bytes",
        ),
        Impasse::LastVolumeDeleted => (
            "VolumeDeleted",
            "the only member's claim is being deleted, and its data will go with its pod: raise replicas to save it",
        ),
    }
}

fn because(cause: Cause) -> &'static str {
    match cause {
        Cause::Surplus => "the cluster is shrinking",
        Cause::DataLost => "its data is lost or damaged",
        Cause::Corrupt => "its data differs from the others'",
        Cause::NodeGone => "its node is gone",
        Cause::VolumeDeleted => "its claim is being deleted",
        Cause::KeepsFailing => "it fails to start, though others do",
        Cause::NeverCaughtUp => "it does not catch up",
    }
}
