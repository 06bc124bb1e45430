//! A cluster as one plain value, and the questions that are asked of it.

use std::collections::{BTreeMap, BTreeSet};

pub use windvane_stateful::volume::ClaimState as Volume;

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
    pub is_outdated: bool,
    pub is_ready: bool,
    /// By its node's last word.
    pub is_running: bool,
    pub is_unschedulable: bool,
    pub is_ending: bool,
    pub has_finished: bool,
    /// Not ready for longer than the cluster's patience, while the others were.
    pub is_overdue: bool,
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

    /// Whether its node has been gone for too long. A pod that cannot pull its image is not stranded,
    /// nor is one that only the operator cannot reach: a new member would do no better.
    pub fn is_stranded(&self, seat: Seat) -> bool {
        let place = self.place(seat);
        let is_tied =
            |pod: Pod| pod.is_unschedulable && place.volume == Volume::Bound && self.settings_work();
        place.report.is_none()
            && place
                .pod
                .is_some_and(|pod| pod.is_overdue && (pod.is_running || pod.is_ending || is_tied(pod)))
    }

    /// Whether some member serves with the latest settings. If none does, they may be why another fails.
    pub fn settings_work(&self) -> bool {
        self.voters()
            .any(|seat| self.serves(seat) && self.place(seat).pod.is_some_and(|pod| !pod.is_outdated))
    }

    pub fn has_caught_up(&self, seat: Seat) -> bool {
        self.vitals(seat).is_some_and(|vitals| vitals.is_in_sync)
    }
}

impl Place {
    pub fn data(&self) -> Option<Data> {
        self.report.as_ref().map(|report| report.data)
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
