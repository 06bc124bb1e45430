//! A model of etcd on Kubernetes that knows the truth, shows `plan` what an operator would see, and
//! checks each step against the truth. Its agents run the real `decide`.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    agent::{
        decide::{self, Action, SURELY_DAMAGED, VolumeState, Wal},
        protocol::Task,
    },
    plan::*,
};

/// Ticks until a pod is overdue.
const PATIENCE: u32 = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Link {
    #[default]
    Whole,
    /// From everything, or with no power.
    Cut,
    FromPeers,
    FromOperator,
}

/// What becomes of a pod with some settings.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Outcome {
    #[default]
    Works,
    FitsNoNode,
    /// Its container runs, and neither the agent nor etcd has the memory to answer.
    Thrashes,
    /// The API server refuses it.
    Refused,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Settings {
    generation: u32,
    outcome: Outcome,
}

/// Which agent is running when etcd is killed between creating its WAL and saving the first entry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Agent {
    Current,
    Released,
}

/// Why etcd fails on a volume whose data is sound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    FullVolume,
    IoError,
    OutOfMemory,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Tick,
    Scale(u8),
    ChangeSettings(Outcome),
    Fail(Seat, Trouble),
    /// The database reaches its quota with history that has been compacted.
    ReachQuota,
    Break(Seat, Link),
    Wipe(Seat),
    Damage(Seat),
    Bloat(Seat),
    DeletePod(Seat),
    DeleteClaim(Seat),
}

#[derive(Clone, Debug, Default)]
struct Machine {
    volume: Volume,
    pod: Option<ModelPod>,
    link: Link,
    epoch: u32,
    log: Option<Log>,
    task: Option<Task>,
    trouble: Option<Trouble>,
    is_damaged: bool,
    is_bloated: bool,
    staged: Option<String>,
    unready_for: u32,
}

impl Machine {
    fn volume_state(&self) -> VolumeState {
        let wal = match &self.log {
            Some(log) if log.voters.is_empty() => Wal::Blank,
            Some(_) => Wal::Written,
            None => Wal::Absent,
        };
        VolumeState {
            task: self.task.clone(),
            has_staged_snapshot: self.staged.is_some(),
            wal,
            has_files: self.log.is_some(),
            damage: if self.is_damaged { SURELY_DAMAGED } else { 0 },
            ..VolumeState::default()
        }
    }

    fn agent_runs(&self) -> bool {
        self.pod.is_some_and(|pod| pod.is_running && pod.settings.outcome == Outcome::Works)
    }
}

#[derive(Clone, Copy, Debug)]
struct ModelPod {
    settings: Settings,
    is_running: bool,
    is_ending: bool,
}

#[derive(Clone, Debug)]
struct Log {
    id: u64,
    writes: u64,
    voters: BTreeSet<Seat>,
}

#[derive(Debug, Default)]
pub struct World {
    pub wish: Wish,
    machines: BTreeMap<Seat, Machine>,
    members: BTreeMap<Seat, Member>,
    preferred_leader: Seat,
    epoch: u32,
    recorded_epoch: u32,
    settings: Settings,
    last_good: Option<Settings>,
    /// Set if the next bootstrap is to be interrupted.
    pub interruption: Option<Agent>,
    has_space_alarm: bool,
    acknowledged: u64,
    ids: u64,
}

impl World {
    pub fn new(replicas: u8, recovers: bool) -> Self {
        Self { wish: Wish { replicas, recovers, ..Wish::default() }, ..Self::default() }
    }

    fn voters(&self) -> BTreeSet<Seat> {
        self.members.iter().filter(|(_, member)| member.votes).map(|(seat, _)| *seat).collect()
    }

    /// Its log, if that is a current member's and can be read.
    fn intact(&self, seat: Seat) -> Option<&Log> {
        let (machine, member) = (self.machines.get(&seat)?, self.members.get(&seat)?);
        machine.log.as_ref().filter(|log| log.id == member.id && !machine.is_damaged)
    }

    fn is_live(&self, seat: Seat) -> bool {
        self.intact(seat).is_some()
            && self.machines[&seat].agent_runs()
            && self.machines[&seat].trouble.is_none()
            && self.machines[&seat].pod.is_some_and(|pod| !pod.is_ending)
            && matches!(self.machines[&seat].link, Link::Whole | Link::FromOperator)
    }

    pub fn is_thrashing(&self, seat: Seat) -> bool {
        self.machines[&seat].pod.is_some_and(|pod| pod.settings.outcome == Outcome::Thrashes)
    }

    pub fn has_quorum(&self) -> bool {
        self.voters().iter().filter(|seat| self.is_live(**seat)).count() >= quorum(self.voters().len())
    }

    /// Whether a quorum has its data, reachable or not.
    pub fn could_have_quorum(&self) -> bool {
        self.voters().iter().filter(|seat| self.intact(**seat).is_some()).count()
            >= quorum(self.voters().len())
    }

    fn leader(&self) -> Option<Seat> {
        let candidates = [self.preferred_leader].into_iter().chain(self.voters());
        candidates
            .filter(|_| self.has_quorum())
            .find(|seat| self.voters().contains(seat) && self.is_live(*seat))
    }

    pub fn is_as_wished(&self) -> bool {
        let is_whole = |seat: Seat| {
            self.intact(seat).is_some_and(|log| log.writes == self.acknowledged)
                && self.machines[&seat].pod.is_some_and(|pod| pod.settings == self.settings)
        };
        let wanted = || 0..self.wish.replicas;
        self.voters().into_iter().eq(wanted())
            && self.machines.keys().copied().eq(wanted())
            && wanted().all(is_whole)
    }

    pub fn mend(&mut self) {
        if self.settings.outcome != Outcome::Works {
            // A revert, unless the cluster has never had good settings.
            self.suffer(Event::ChangeSettings(Outcome::Works));
            self.settings = self.last_good.unwrap_or(self.settings);
        }
        for machine in self.machines.values_mut() {
            machine.link = Link::Whole;
            machine.trouble = None;
        }
    }

    pub fn suffer(&mut self, event: Event) {
        let mut change =
            |seat, change: &dyn Fn(&mut Machine)| self.machines.get_mut(&seat).into_iter().for_each(change);
        match event {
            Event::Break(seat, link) => change(seat, &|machine| machine.link = link),
            Event::Wipe(seat) => change(seat, &|machine| {
                (machine.log, machine.is_damaged, machine.epoch, machine.staged) = (None, false, 0, None);
                machine.task = None;
            }),
            Event::Damage(seat) => change(seat, &|machine| machine.is_damaged = machine.log.is_some()),
            Event::Bloat(seat) => change(seat, &|machine| machine.is_bloated = true),
            Event::DeletePod(seat) => {
                change(seat, &|machine| machine.pod.iter_mut().for_each(|pod| pod.is_ending = true))
            }
            Event::DeleteClaim(seat) => change(seat, &|machine| machine.volume = Volume::Leaving),
            Event::Scale(replicas) => self.wish.replicas = replicas,
            Event::Fail(seat, trouble) => change(seat, &|machine| machine.trouble = Some(trouble)),
            Event::ReachQuota => {
                self.has_space_alarm = self.has_quorum();
                for machine in self.machines.values_mut() {
                    machine.is_bloated = true;
                }
            }
            Event::ChangeSettings(outcome) => {
                self.ids += 1;
                self.settings = Settings { generation: self.ids as u32, outcome };
            }
            Event::Tick => self.tick(),
        }
    }

    fn tick(&mut self) {
        for machine in self.machines.values_mut().filter(|machine| machine.link != Link::Cut) {
            machine.pod.take_if(|pod| pod.is_ending);
            if let Some(pod) = machine
                .pod
                .as_mut()
                .filter(|pod| pod.settings.outcome != Outcome::FitsNoNode && machine.volume != Volume::Absent)
            {
                pod.is_running = true;
                machine.volume =
                    if machine.volume == Volume::Unbound { Volume::Bound } else { machine.volume };
            }
        }
        // Only a pod that has a node holds its claim back.
        for machine in self.machines.values_mut().filter(|machine| machine.volume == Volume::Leaving) {
            if machine.pod.is_none_or(|pod| !pod.is_running) {
                *machine = Machine { pod: machine.pod, ..Machine::default() };
            }
        }
        self.machines.retain(|_, machine| machine.volume != Volume::Absent || machine.pod.is_some());
        if let Some(machine) = self.machines.get_mut(&0).filter(|machine| machine.agent_runs())
            && machine.link != Link::Cut
            && decide::next(&machine.volume_state()) == Action::Bootstrap
        {
            machine.task = None;
            let epoch = machine.epoch;
            self.found(0, Seed::Nothing, epoch);
        }
        if self.has_quorum() {
            self.acknowledged += 1;
            self.replicate();
        }
        for seat in Vec::from_iter(self.machines.keys().copied()) {
            let is_ready = self.is_ready(seat);
            self.machines
                .entry(seat)
                .and_modify(|it| it.unready_for = if is_ready { 0 } else { it.unready_for + 1 });
        }
    }

    fn replicate(&mut self) {
        let (writes, voters) = (self.acknowledged, self.voters());
        for seat in Vec::from_iter(self.members.keys().copied().filter(|seat| self.is_live(*seat))) {
            let member = self.members.get_mut(&seat).unwrap();
            member.has_started = true;
            self.machines.get_mut(&seat).unwrap().log =
                Some(Log { id: member.id, writes, voters: voters.clone() });
        }
    }

    fn is_ready(&self, seat: Seat) -> bool {
        self.has_quorum() && self.is_live(seat) && self.members[&seat].votes
    }

    pub fn view(&self) -> View {
        let places = BTreeMap::from_iter(
            self.machines.iter().map(|(seat, machine)| (*seat, self.place(*seat, machine))),
        );
        let epoch = places
            .values()
            .filter_map(|place| Some(place.report.as_ref()?.epoch))
            .fold(self.recorded_epoch, u32::max);
        let serves =
            |seat: &Seat| places.get(seat).and_then(|place| place.vitals).is_some_and(|it| it.is_in_sync);
        let is_seen = self.voters().iter().any(serves);
        let alarms = Vec::from_iter(
            (is_seen && self.has_space_alarm).then_some(Alarm { member_id: 1, kind: NO_SPACE }),
        );
        View { roster: is_seen.then(|| self.members.clone()), alarms, commits: is_seen, places, epoch }
    }

    fn place(&self, seat: Seat, machine: &Machine) -> Place {
        let answers = machine.agent_runs() && matches!(machine.link, Link::Whole | Link::FromPeers);
        let data = decide::data(&machine.volume_state());
        let trouble = machine.trouble.filter(|_| data == Data::Present).map(|trouble| match trouble {
            Trouble::FullVolume => "write: no space left on device".to_owned(),
            Trouble::IoError => "write: input/output error".to_owned(),
            Trouble::OutOfMemory => "signal: 9 (SIGKILL)".to_owned(),
        });
        let log = machine.log.as_ref().filter(|_| answers && data == Data::Present && trouble.is_none());
        let report = Report {
            epoch: machine.epoch,
            data,
            staged: machine.staged.clone(),
            revision: log.map(|log| log.writes as i64),
            free_bytes: Some(if machine.trouble == Some(Trouble::FullVolume) { 0 } else { 1 << 30 }),
            trouble,
            ..Report::default()
        };
        let is_overdue =
            |pod: ModelPod| machine.unready_for > PATIENCE && (!pod.is_ending || machine.link == Link::Cut);
        let is_refused = self.settings.outcome == Outcome::Refused;
        Place {
            volume: machine.volume,
            pod: machine.pod.map(|pod| Pod {
                is_outdated: pod.settings != self.settings && !is_refused,
                is_refused,
                settings: pod.settings.generation,
                has_last_good_settings: Some(pod.settings) == self.last_good,
                is_ready: self.is_ready(seat),
                is_running: pod.is_running,
                is_unschedulable: pod.settings.outcome == Outcome::FitsNoNode,
                is_ending: pod.is_ending,
                is_overdue: is_overdue(pod),
                is_long_unready: is_overdue(pod),
                is_node_lost: machine.link == Link::Cut,
                fault: (pod.settings.outcome == Outcome::FitsNoNode).then_some(Fault::CannotStart),
                ..Pod::default()
            }),
            report: answers.then_some(report),
            vitals: log.filter(|_| machine.epoch == self.epoch).map(|log| Vitals {
                id: log.id,
                leads: self.leader() == Some(seat),
                is_in_sync: self.has_quorum() && self.is_live(seat) && log.writes == self.acknowledged,
                size: if machine.is_bloated && self.has_space_alarm { 1000 } else { 500 },
                size_in_use: if machine.is_bloated { 100 } else { 500 },
                quota: 1000,
            }),
            voters: log.map(|log| log.voters.clone()),
        }
    }

    /// What the operator passes to `plan`.
    pub fn desired(&self) -> Wish {
        Wish { has_formed: self.recorded_epoch > 0, ..self.wish.clone() }
    }

    /// What the operator does in every pass. A killed one records nothing.
    pub fn provide(&mut self, view: &View, is_recorded: bool) {
        if is_recorded && view.roster.is_some() {
            self.recorded_epoch = view.epoch;
            self.wish.snapshot = Some("backup".into());
        }
        let is_refused = self.settings.outcome == Outcome::Refused;
        for seat in seats(&self.wish, view) {
            let falls_back = is_refused || view.needs_last_good_settings(seat);
            let accepted = if falls_back { self.last_good } else { Some(self.settings) };
            let machine = self.machines.entry(seat).or_default();
            if machine.volume == Volume::Absent {
                machine.volume = Volume::Unbound;
            }
            if let (None, Some(settings)) = (machine.pod, accepted) {
                machine.pod = Some(ModelPod { settings, is_running: false, is_ending: false });
                machine.unready_for = 0;
            }
        }
    }

    /// Panics if the step could lose data.
    pub fn take(&mut self, view: &View, step: &Step) {
        let has_quorum = self.has_quorum();
        match *step {
            Step::Found(seat, seed) => self.order(seat, seed, view.epoch + 1),
            Step::Deliver(seat) => {
                self.machines.get_mut(&seat).into_iter().for_each(|it| it.staged = self.wish.snapshot.clone())
            }
            Step::AddLearner(seat) if has_quorum => {
                self.recorded_epoch = view.epoch;
                assert!(self.members.values().filter(|member| !member.votes).count() < 2);
                self.ids += 1;
                let earlier =
                    self.members.insert(seat, Member { id: self.ids, votes: false, has_started: false });
                assert!(earlier.is_none());
            }
            Step::Join(seat) => {
                let Member { id, votes, .. } = self.members[&seat];
                assert!(!votes, "an empty volume would vote");
                let Some(machine) = self.machines.get_mut(&seat) else { return };
                assert!(machine.log.is_none());
                assert!(decide::accepts(&machine.volume_state(), &Task::Join { cluster: String::new() }));
                (machine.epoch, machine.log) =
                    (self.epoch, Some(Log { id, writes: 0, voters: BTreeSet::new() }));
            }
            Step::Promote(seat) if has_quorum => {
                // The entry reaches the members that it makes a quorum of.
                self.replicate();
                self.members.get_mut(&seat).unwrap().votes = true;
                self.replicate();
            }
            Step::Remove(seat, _) if has_quorum => {
                self.replicate();
                self.members.remove(&seat);
                // A member that hears of its removal ends, for good.
                self.machines
                    .entry(seat)
                    .and_modify(|it| it.is_damaged |= it.log.is_some() && it.link == Link::Whole);
                self.replicate();
            }
            Step::HandOverTo(seat) => self.preferred_leader = seat,
            Step::DeleteVolume(seat, _) => {
                assert!(!self.members.contains_key(&seat), "a member's volume is deleted");
                self.suffer(Event::DeleteClaim(seat));
            }
            Step::DeletePod(seat, _) => self.suffer(Event::DeletePod(seat)),
            Step::Disarm(_) => self.has_space_alarm = false,
            Step::Done => self.last_good = Some(self.settings),
            Step::AbandonPod(seat) => {
                assert!(!self.members.contains_key(&seat), "a member's pod is abandoned");
                self.machines.remove(&seat);
            }
            Step::Defragment(seat) => {
                self.machines.get_mut(&seat).into_iter().for_each(|it| it.is_bloated = false)
            }
            _ => {}
        }
    }

    /// Panics if the step, taken now, would end a quorum or needlessly strain it.
    pub fn check_keeps_quorum(&self, step: &Step) {
        let (voters, is_live) = (self.voters(), |seat: &&Seat| self.is_live(**seat));
        match *step {
            Step::DeletePod(seat, _) | Step::Defragment(seat) if self.is_ready(seat) => {
                assert!(voters.iter().all(|seat| is_live(&seat)), "two members are down at once");
                assert!(self.leader() != Some(seat) || voters.len() == 1, "the leader is disturbed");
            }
            Step::Remove(seat, _) => {
                let rest = Vec::from_iter(voters.iter().filter(|other| **other != seat));
                assert!(
                    rest.iter().copied().filter(is_live).count() >= quorum(rest.len()),
                    "the rest is no quorum"
                );
            }
            Step::Promote(seat) => {
                assert!(self.is_live(seat));
                assert!(voters.iter().filter(is_live).count() + 1 >= quorum(voters.len() + 1));
            }
            _ => {}
        }
    }

    /// Panics if the step gives a cause that is not the true one, or reports a cluster that takes no writes as Ready.
    pub fn check_is_truthful(&self, step: &Step) {
        let trouble = |seat| self.machines[&seat].trouble;
        let is_true = match *step {
            Step::Remove(seat, Cause::NodeGone) | Step::AbandonPod(seat) => {
                self.machines[&seat].link == Link::Cut
            }
            Step::Remove(seat, Cause::DataLost) => self.intact(seat).is_none(),
            Step::Remove(seat, Cause::VolumeFull) => trouble(seat) == Some(Trouble::FullVolume),
            Step::Remove(seat, Cause::KeepsFailing) => trouble(seat) == Some(Trouble::IoError),
            Step::Remove(seat, Cause::VolumeDeleted) => {
                self.machines.get(&seat).is_none_or(|machine| machine.volume != Volume::Bound)
            }
            Step::Remove(seat, cause) => cause == Cause::Surplus && seat >= self.wish.replicas,
            Step::DeletePod(_, PodCause::NewSettings | PodCause::DownWithOldSettings) => {
                self.settings.outcome != Outcome::Refused
            }
            Step::Done => {
                self.has_quorum() && !self.has_space_alarm && self.settings.outcome == Outcome::Works
            }
            _ => true,
        };
        assert!(is_true, "{step:?} in {self:#?}");
    }

    fn order(&mut self, seat: Seat, seed: Seed, epoch: u32) {
        let Some(machine) = self.machines.get_mut(&seat) else { return };
        let task = match seed {
            Seed::Nothing => Task::Found,
            Seed::Snapshot => Task::Restore { from: String::new() },
            Seed::OwnData => Task::Rebuild,
        };
        assert!(decide::accepts(&machine.volume_state(), &task), "the agent refuses {task:?}");
        let Some(agent) = self.interruption.take_if(|_| seed == Seed::Nothing) else {
            return self.found(seat, seed, epoch);
        };
        self.epoch = epoch;
        machine.epoch = epoch;
        machine.log = Some(Log { id: 0, writes: 0, voters: BTreeSet::new() });
        machine.task = (agent == Agent::Current).then_some(task);
    }

    fn found(&mut self, seat: Seat, seed: Seed, epoch: u32) {
        assert!(!self.could_have_quorum(), "a second cluster is founded beside one that can go on");
        let freshest = self.voters().into_iter().filter_map(|seat| Some(self.intact(seat)?.writes)).max();
        let Some(machine) = self.machines.get_mut(&seat) else { return };
        let writes = machine.log.as_ref().filter(|_| seed == Seed::OwnData).map(|log| log.writes);
        assert!(writes >= freshest, "it starts from {writes:?}, though a member has {freshest:?}");
        assert!(self.wish.recovers || self.recorded_epoch == 0, "it recovers unasked");
        assert!(seed != Seed::Nothing || self.recorded_epoch == 0, "it silently starts empty");

        (self.epoch, self.ids, self.acknowledged) = (epoch, self.ids + 1, writes.unwrap_or(0));
        self.members = [(seat, Member { id: self.ids, votes: true, has_started: true })].into();
        machine.log = Some(Log { id: self.ids, writes: self.acknowledged, voters: [seat].into() });
        (machine.epoch, machine.is_damaged, machine.staged) = (self.epoch, false, None);
    }
}
