//! A cluster as one plain value, and the questions that are asked of it.

use std::collections::{BTreeMap, BTreeSet};

pub use windvane_stateful::volume::ClaimState as Volume;

use super::Cause;
pub use crate::{
    agent::protocol::{Data, Report},
    client::{Alarm, CORRUPT, NO_SPACE},
};

/// A member's number, from 0.
pub type Seat = u8;

#[derive(Clone, Debug, Default)]
pub struct View {
    /// Every seat that has a pod or a volume.
    pub places: BTreeMap<Seat, Place>,
    /// The members, by a linearizable read. `None` if no quorum could be seen.
    pub roster: Option<BTreeMap<Seat, Member>>,
    pub alarms: Vec<Alarm>,
    /// Whether a quorum has just committed an entry to its WAL. The alarms are known only then.
    pub commits: bool,
    /// The highest that the EtcdCluster or any volume has. 0 if the cluster has never been founded.
    pub epoch: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Place {
    pub volume: Volume,
    pub pod: Option<Pod>,
    /// From its agent, if that answers.
    pub report: Option<Report>,
    /// From its etcd, if that answers.
    pub vitals: Option<Vitals>,
    /// Who votes, as far as its etcd knows. It is asked only when there is no quorum.
    pub voters: Option<BTreeSet<Seat>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Pod {
    /// Whether the spec asks for other settings, and the API server would accept a pod with those.
    pub is_outdated: bool,
    /// Whether the spec asks for other settings, and the API server would refuse a pod with those.
    pub is_refused: bool,
    /// Pods have the same number if they have the same settings.
    pub settings: u32,
    /// Whether it has the settings with which all members last served.
    pub has_last_good_settings: bool,
    pub is_ready: bool,
    /// By its node's last word.
    pub is_running: bool,
    pub is_unschedulable: bool,
    pub is_ending: bool,
    pub has_finished: bool,
    /// Not ready for longer than the cluster's patience, while the others were.
    pub is_overdue: bool,
    /// Not ready for that long, whether the others were or not.
    pub is_long_unready: bool,
    /// Whether its node has stopped reporting to the API server.
    pub is_node_lost: bool,
    pub fault: Option<Fault>,
}

/// Why a pod is not ready, by the word of its kubelet or of the scheduler.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Another node would take the pod, but its volume is on one that does not.
    TiedToNode,
    /// No node fits it, or its image or its container cannot be set up.
    CannotStart,
    /// A container was sent SIGKILL, as by the OOM killer.
    Killed,
    /// A container has exited with an error.
    Crashed,
    NodeRestarted,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Vitals {
    pub id: u64,
    pub leads: bool,
    /// Whether it has just shown that it is up to date with a quorum.
    pub is_in_sync: bool,
    pub size: u64,
    pub size_in_use: u64,
    pub quota: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub id: u64,
    pub votes: bool,
    pub has_started: bool,
}

pub fn quorum(voters: usize) -> usize {
    voters / 2 + 1
}

impl View {
    pub fn place(&self, seat: Seat) -> &Place {
        static VACANT: Place =
            Place { volume: Volume::Absent, pod: None, report: None, vitals: None, voters: None };
        self.places.get(&seat).unwrap_or(&VACANT)
    }

    pub fn member(&self, seat: Seat) -> Option<Member> {
        self.roster.as_ref()?.get(&seat).copied()
    }

    pub fn members(&self) -> impl DoubleEndedIterator<Item = (Seat, Member)> {
        self.roster.iter().flatten().map(|(seat, member)| (*seat, *member))
    }

    pub fn voters(&self) -> impl DoubleEndedIterator<Item = Seat> {
        self.members().filter(|(_, member)| member.votes).map(|(seat, _)| seat)
    }

    pub fn learners(&self) -> impl Iterator<Item = Seat> {
        self.members().filter(|(_, member)| !member.votes).map(|(seat, _)| seat)
    }

    /// Those of the seat's member, unless its pod is on its way out.
    pub fn vitals(&self, seat: Seat) -> Option<Vitals> {
        let (place, member) = (self.place(seat), self.member(seat)?);
        place.vitals.filter(|vitals| vitals.id == member.id && place.pod.is_some_and(|pod| !pod.is_ending))
    }

    pub fn serves(&self, seat: Seat) -> bool {
        self.member(seat).is_some_and(|member| member.votes) && self.has_caught_up(seat)
    }

    /// Whether clients of the Service reach it too.
    pub fn serves_clients(&self, seat: Seat) -> bool {
        self.serves(seat) && self.place(seat).pod.is_some_and(|pod| pod.is_ready)
    }

    pub fn leader(&self) -> Option<Seat> {
        self.voters().find(|seat| self.serves(*seat) && self.vitals(*seat).is_some_and(|vitals| vitals.leads))
    }

    /// Why a member that has been down for too long would do better with a new volume, if it would.
    ///
    /// Silence is no such reason, nor is a lack of memory, an image that cannot be pulled, or any failure under
    /// settings that no other member serves with. The volume is sound in all those cases.
    pub fn beyond_repair(&self, seat: Seat) -> Option<Cause> {
        let place = self.place(seat);
        let pod = place.pod.filter(|pod| pod.is_overdue)?;
        if place.is_node_lost() {
            return Some(Cause::NodeGone);
        }
        if pod.is_ending || pod.is_outdated || !self.serves_with(pod.settings) || place.was_killed() {
            return None;
        }
        match (&place.report, pod.fault) {
            (Some(report), _) if report.is_volume_full() => Some(Cause::VolumeFull),
            (Some(report), _) if report.data == Data::Present && report.trouble.is_some() => {
                Some(Cause::KeepsFailing)
            }
            (None, Some(Fault::Crashed)) => Some(Cause::KeepsFailing),
            (None, Some(Fault::TiedToNode)) if place.volume == Volume::Bound => Some(Cause::Unschedulable),
            _ => None,
        }
    }

    /// Whether this member should have the last good settings rather than the desired ones: another member fails with
    /// the desired settings, none serves with them, and yet another still runs with the last good ones.
    pub fn needs_last_good_settings(&self, seat: Seat) -> bool {
        let others = || {
            let others = self.places.iter().filter(move |(other, _)| **other != seat);
            others.filter_map(|(_, place)| Some((place, place.pod.filter(|pod| !pod.is_ending)?)))
        };
        let fails_with_desired = others().any(|(place, pod)| {
            let is_desired = !pod.is_outdated && !pod.is_refused;
            let is_failing = place.is_failing() || place.report.is_none() && pod.is_running;
            let has_other_cause = place.is_node_lost() || place.is_volume_full();
            is_desired && is_failing && !has_other_cause && !self.serves_with(pod.settings)
        });
        let runs_with_last_good = others()
            .any(|(place, pod)| pod.has_last_good_settings && place.report.is_some() && !place.is_failing());
        fails_with_desired && runs_with_last_good
    }

    /// Whether some member serves with these settings. If none does, they may be why another fails.
    fn serves_with(&self, settings: u32) -> bool {
        self.voters()
            .any(|seat| self.serves(seat) && self.place(seat).pod.is_some_and(|pod| pod.settings == settings))
    }

    /// Whether it commits, and neither an alarm nor a full volume stands in the way of a write.
    pub fn takes_writes(&self) -> bool {
        self.commits && self.alarms.is_empty() && !self.places.values().any(Place::is_volume_full)
    }

    pub fn has_caught_up(&self, seat: Seat) -> bool {
        self.vitals(seat).is_some_and(|vitals| vitals.is_in_sync)
    }
}

impl Place {
    pub fn data(&self) -> Option<Data> {
        self.report.as_ref().map(|report| report.data)
    }

    /// Why its etcd fails to run, if its agent says so.
    pub fn trouble(&self) -> Option<&str> {
        self.report.as_ref()?.trouble.as_deref()
    }

    /// Whether its agent, its kubelet or the scheduler says that it cannot run.
    pub fn is_failing(&self) -> bool {
        let fault = self.pod.and_then(|pod| pod.fault);
        self.trouble().is_some()
            || self.report.is_none() && fault.is_some_and(|fault| fault != Fault::NodeRestarted)
    }

    /// Whether neither Kubernetes nor the operator hears from its node.
    pub fn is_node_lost(&self) -> bool {
        self.report.is_none() && self.pod.is_some_and(|pod| pod.is_node_lost)
    }

    /// Whether its etcd or its container was last ended by SIGKILL, as by the OOM killer.
    pub fn was_killed(&self) -> bool {
        let is_container_killed = self.pod.is_some_and(|pod| pod.fault == Some(Fault::Killed));
        self.report.as_ref().is_some_and(Report::was_killed)
            || is_container_killed && self.trouble().is_none()
    }

    pub fn is_volume_full(&self) -> bool {
        self.report.as_ref().is_some_and(Report::is_volume_full)
    }

    /// Whether it is *known* to hold nothing that etcd could start on. Silence is not knowledge.
    pub fn is_gone(&self) -> bool {
        match (self.data(), self.volume) {
            (Some(data), _) => data.is_gone(),
            (None, Volume::Unbound | Volume::Mistaken) => true,
            // A pod may have its volume mounted still.
            (None, Volume::Absent | Volume::Lost) => self.pod.is_none_or(|pod| !pod.is_running),
            (None, Volume::Bound | Volume::Leaving) => false,
        }
    }

    /// Whether it has an empty volume, and an agent that awaits an order.
    pub fn is_blank(&self) -> bool {
        self.data() == Some(Data::Empty) && self.can_take_orders()
    }

    pub fn can_take_orders(&self) -> bool {
        self.report.is_some() && self.volume == Volume::Bound && self.pod.is_some_and(|pod| !pod.is_ending)
    }
}
