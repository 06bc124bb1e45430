//! The faults of the model, its clients, and what must hold under any of those faults.

use std::{collections::BTreeMap, rc::Rc};

use fastrand::Rng;

use super::{
    server::Write,
    world::{HOSTS, World},
};
use crate::{plan::*, slots::SLOTS};

/// In seconds: the manual's bound on the writes that a failover can lose.
const MAX_LOSS: u64 = 30;
/// Clients write to every slot that is a multiple of this.
const SLOT_STRIDE: usize = 512;

/// Each number of type `u64` says for how many seconds the fault lasts.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    PowerCut(usize, u64),
    Partition(usize, u64),
    OperatorDown(u64),
    FullVolume(Seat, u64),
    SlowReplica(Seat, u64),
    BadSettings(u64),
    Crash(Seat),
    PodDeleted(Seat),
    AllPodsDeleted,
    PvcDeleted(Seat),
    VolumeLost(Seat),
    /// Its files are there, and hold no keys.
    VolumeEmptied(Seat),
    NewSettings,
    Shards(u8),
    Replicas(u8),
}

impl Fault {
    /// It knows which members exist, and nothing of their roles or their health.
    pub fn random(random: &mut Rng, seats: &[Seat]) -> Self {
        let seat = *random.choice(seats).unwrap();
        let host = random.usize(..HOSTS);
        let seconds = if random.bool() { random.u64(1..15) } else { random.u64(15..130) };
        match random.u8(..21) {
            0..4 => Self::PowerCut(host, seconds),
            4..7 => Self::Partition(host, seconds),
            7 => Self::OperatorDown(seconds),
            8 => Self::FullVolume(seat, seconds),
            9 => Self::SlowReplica(seat, seconds),
            10 => Self::BadSettings(seconds),
            11 => Self::Crash(seat),
            12 => Self::PodDeleted(seat),
            13 => Self::AllPodsDeleted,
            14 => Self::PvcDeleted(seat),
            15 => Self::VolumeLost(seat),
            16 => Self::VolumeEmptied(seat),
            17 => Self::NewSettings,
            18 => Self::Replicas(random.u8(0..=2)),
            _ => Self::Shards(random.u8(1..=4)),
        }
    }
}

impl World {
    /// A cluster that is Ready, with a key in each of the slots that clients use.
    pub fn formed(shards: u8, replicas: u8, has_storage: bool, seed: u64) -> Self {
        let mut world = Self::new(Wish { shards, replicas, recovers: !has_storage }, has_storage, seed);
        assert_eq!(world.settle(), Step::Done);
        for (slot, seat) in world.writers() {
            world.write(seat, slot);
        }
        world.is_filled = true;
        world.run(3);
        world
    }

    pub fn suffer(&mut self, fault: Fault) {
        self.note("fault", fault);
        let now = self.now;
        match fault {
            Fault::PowerCut(host, seconds) => self.cut_power(host, seconds),
            Fault::Partition(host, seconds) => self.hosts[host].cut_until = now + seconds,
            Fault::OperatorDown(seconds) => self.operator_down_until = now + seconds,
            Fault::FullVolume(seat, seconds) if self.has_storage => {
                self.member(seat).full_until = now + seconds
            }
            Fault::SlowReplica(seat, seconds) => self.member(seat).slow_until = now + seconds,
            Fault::BadSettings(seconds) => {
                self.bad_settings_until = now + seconds;
                self.outdate_pods();
            }
            Fault::Crash(seat) => self.kill(seat),
            Fault::PodDeleted(seat) => self.delete_pod(seat),
            Fault::AllPodsDeleted => self.live().into_iter().for_each(|seat| self.delete_pod(seat)),
            Fault::PvcDeleted(seat) if self.has_storage => {
                self.member(seat).volume = Volume::Leaving;
                self.member(seat).is_pvc_deleted_by_user = true;
            }
            Fault::VolumeLost(seat) | Fault::VolumeEmptied(seat) => {
                self.kill(seat);
                self.destroy_data(seat);
                self.member(seat).server.take_if(|_| matches!(fault, Fault::VolumeLost(_)));
            }
            Fault::NewSettings => self.outdate_pods(),
            Fault::Shards(shards) => self.wish.shards = shards,
            Fault::Replicas(replicas) => self.wish.replicas = replicas,
            Fault::FullVolume(..) | Fault::PvcDeleted(_) => {}
        }
    }

    fn cut_power(&mut self, host: usize, seconds: u64) {
        self.hosts[host].off_until = self.now + seconds;
        for seat in self.live() {
            if self.members[&seat].host == Some(host) {
                let server = self.server(seat);
                server.data = server.synced.clone();
                self.kill(seat);
                self.member(seat).has_lost_nodes_conf = self.random.bool();
                self.member(seat).pod.as_mut().unwrap().address = None;
            }
        }
    }

    fn delete_pod(&mut self, seat: Seat) {
        if let Some(pod) = &mut self.member(seat).pod {
            pod.is_ending = true;
        }
    }

    fn outdate_pods(&mut self) {
        for pod in self.members.values_mut().flat_map(|member| &mut member.pod) {
            pod.is_outdated = true;
        }
    }

    /// One second, at the end of which a client of each member tries to write.
    fn second(&mut self) -> Option<Step> {
        if self.now + 1 == self.bad_settings_until {
            self.outdate_pods();
        }
        let step = self.tick();
        let writers = self.writers();
        self.note_replacements(&writers);
        if step == Some(Step::Done) {
            assert_eq!(
                writers.len(),
                usize::from(SLOTS) / SLOT_STRIDE,
                "the cluster is Ready and refuses writes"
            );
        }
        if self.is_filled {
            let mut writers = Vec::from_iter(writers);
            self.random.shuffle(&mut writers);
            for (seat, slot) in BTreeMap::from_iter(writers.into_iter().map(|(slot, seat)| (seat, slot))) {
                self.write(seat, slot);
            }
        }
        step
    }

    /// Lets time pass, and returns the operator's latest step.
    pub fn run(&mut self, seconds: u64) -> Option<Step> {
        (0..seconds).filter_map(|_| self.second()).last()
    }

    /// Runs until the cluster is Ready, or has lost slots for good.
    pub fn settle(&mut self) -> Step {
        let mut last = None;
        for _ in 0..500 {
            last = self.second();
            if matches!(last, Some(Step::Done | Step::Stuck(Impasse::Lost(_)))) {
                break;
            }
        }
        last.unwrap()
    }

    /// When the last of the faults so far ends.
    pub fn end_of_faults(&self) -> u64 {
        let hosts = self.hosts.iter().flat_map(|host| [host.off_until, host.cut_until]);
        let members = self.members.values().flat_map(|member| [member.full_until, member.slow_until]);
        hosts
            .chain(members)
            .chain([self.now, self.operator_down_until, self.bad_settings_until])
            .max()
            .unwrap()
    }

    /// The member that would acknowledge a write to each slot. There must never be two.
    pub fn writers(&self) -> BTreeMap<u16, Seat> {
        let mut writers = BTreeMap::new();
        for seat in self.live() {
            let server = self.running(seat).unwrap();
            if server.process.decision.fence.is_some() || !self.is_up(server) {
                continue;
            }
            for slot in (0..SLOTS).step_by(SLOT_STRIDE).filter(|slot| server.me().slots.contains(*slot)) {
                let other = writers.insert(slot, seat);
                assert_eq!(other, None, "{seat:?} and another member both take writes to slot {slot}");
            }
        }
        writers
    }

    fn write(&mut self, seat: Seat, slot: u16) {
        let write = Write { slot, time: self.now };
        let server = self.server(seat);
        Rc::make_mut(&mut server.data).insert(write);
        server.process.offset += 1;
        let replication_id = server.process.replication_id;
        self.acknowledged.insert(write, replication_id);
    }

    /// The acknowledged writes that their slot's primary lacks.
    pub fn lost(&self) -> Vec<Write> {
        let writers = self.writers();
        let is_kept = |write: &Write| {
            writers.get(&write.slot).is_some_and(|seat| self.running(*seat).unwrap().data.contains(write))
        };
        self.acknowledged.keys().copied().filter(|write| !is_kept(write)).collect()
    }

    fn note_replacements(&mut self, writers: &BTreeMap<u16, Seat>) {
        let replication_id = |seat: &Seat| self.running(*seat).unwrap().process.replication_id;
        let serving = BTreeMap::from_iter(writers.iter().map(|(slot, seat)| (*slot, replication_id(seat))));
        for (slot, primary) in &serving {
            if let Some(previous) = self.served_by.insert(*slot, *primary)
                && !serving.values().any(|serving| *serving == previous)
            {
                self.replaced_at.entry((previous, *slot)).or_default().push(self.now);
            }
        }
    }

    /// Unless its last copy was destroyed, a write may be lost only if it was among the last that its primary took.
    ///
    /// A primary that is cut off can lose one slot and come back with others. Its later writes do not count for that slot.
    pub fn assert_losses_are_bounded(&self) {
        for write in self.lost().iter().filter(|write| !self.destroyed.contains(write)) {
            let primary = self.acknowledged[write];
            let mut replacements = self.replaced_at.get(&(primary, write.slot)).into_iter().flatten();
            let end = replacements.find(|time| **time > write.time).copied().unwrap_or(u64::MAX);
            let own_writes = self.acknowledged.iter().filter(|(_, id)| **id == primary);
            let last = own_writes.map(|(write, _)| write.time).filter(|time| *time < end).max().unwrap();
            let age = last - write.time;
            assert!(age <= MAX_LOSS, "{write:?} is lost, though its primary took writes for {age} s more");
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.log.join("\n"));
            for seat in self.live() {
                eprintln!("{seat:?}: {}", self.node(seat).summary());
            }
        }
    }
}
