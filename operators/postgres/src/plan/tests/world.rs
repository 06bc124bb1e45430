//! A model of a cluster: agents that obey ledgers, WAL that flows between them, and commits that are
//! acknowledged. It knows nothing of how `plan` decides.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::instance::Instance;
use crate::{
    agent::decide::{self, Preparation, Space, Work},
    ledger::{Holder, Ledger, Lsn, Phase, Quorum, Seat},
    plan::{self, Change, Durability, Place, Pod, Report, State, Step, View, Volume, Wish},
};

const MAJOR: u8 = 18;

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Commit,
    Stream(Seat),
    Obey(Seat),
    Pass,
    /// The operator is killed once it has saved the ledger.
    HalfPass,
    /// One that was frozen goes on with what it saw earlier.
    StalePass(usize),
    Crash(Seat),
    Boot(Seat),
    Hide(Seat),
    Cut(Seat),
    /// It is cut off from the operator and from the other instances.
    Isolate(Seat),
    Heal(Seat),
    Pause(Seat),
    Gap(Seat),
    /// Its next copy or rewind fails. With `true`, its volume has no room for two copies either.
    FailTask(Seat, bool),
    DeletePod(Seat),
    Wipe(Seat),
    /// Its pod and claim are removed by force, and it goes on running.
    Abandon(Seat),
    Drain(Seat),
    /// The ConfigMap with the ledger is deleted.
    LoseRecord,
    Scale(u8),
    Change(Durability),
    Outdate,
    Switchover,
    /// `standby` is removed from the manifest.
    LeaveSource,
    /// A user accepts any loss, if there is no safe primary.
    Force,
    Wait(u8),
}

#[derive(Default)]
pub struct World {
    pub wish: Wish,
    ledger: Option<Ledger>,
    /// The last ledger that was saved, even if it has been lost since.
    latest: Ledger,
    now: Duration,
    saved_at: Duration,
    last_seen: Option<Lsn>,
    instances: BTreeMap<Seat, Instance>,
    ghosts: Vec<Instance>,
    /// The WAL of the server that a standby cluster follows.
    source: Vec<u32>,
    past: Vec<View>,
    serial: u32,
    ever_acknowledged: BTreeSet<u32>,
    /// Those of them that no failover has reported as lost.
    acknowledged: BTreeSet<u32>,
    pub has_lost_the_record: bool,
    has_been_forced: bool,
    pub has_lost_a_volume: bool,
    pub promotions: u32,
    pub last: Option<Step>,
    /// Each kind of step and of an agent's work that has been taken.
    pub reached: BTreeSet<String>,
}

impl World {
    pub fn new(instances: u8, durability: Durability) -> Self {
        Self { wish: Wish { instances, durability, major: MAJOR, ..Wish::default() }, ..Self::default() }
    }

    pub fn happen(&mut self, event: Event) {
        let now = self.now;
        match event {
            Event::Crash(seat) => self.change(seat, Instance::stop),
            Event::Boot(seat) => self.change(seat, |instance| {
                if instance.is_down && instance.has_pod {
                    (instance.is_down, instance.last_attached) = (false, now);
                }
            }),
            Event::Hide(seat) => self.change(seat, |instance| instance.is_unseen = true),
            Event::Cut(seat) => self.change(seat, |instance| instance.is_cut = true),
            Event::Isolate(seat) => {
                self.change(seat, |instance| (instance.is_unseen, instance.is_cut) = (true, true))
            }
            Event::Heal(seat) => self.change(seat, |instance| {
                (instance.is_unseen, instance.is_cut) = (false, false);
                (instance.is_unwelcome, instance.is_paused) = (false, false);
            }),
            Event::Pause(seat) => self.change(seat, |instance| instance.is_paused = instance.is_replica),
            Event::Gap(seat) => {
                self.change(seat, |instance| instance.has_gap |= instance.state() == State::Following)
            }
            Event::FailTask(seat, is_short_of_room) => self.change(seat, |instance| {
                (instance.fails_next_task, instance.is_short_of_room) = (true, is_short_of_room);
            }),
            Event::DeletePod(seat) => self.change(seat, |instance| instance.is_ending = instance.has_pod),
            Event::Drain(seat) => self.change(seat, |instance| instance.is_unwelcome = true),
            Event::Commit => self.commit(),
            Event::Stream(seat) => self.stream(seat),
            Event::Obey(seat) => self.obey(seat),
            Event::Pass => self.pass(self.view(), true),
            Event::HalfPass => self.pass(self.view(), false),
            Event::StalePass(back) => {
                if let Some(view) = self.past.iter().rev().nth(back).cloned() {
                    self.pass(view, true);
                }
            }
            Event::Wipe(seat) | Event::Abandon(seat) => {
                self.ghosts
                    .extend(self.instances.remove(&seat).filter(|_| matches!(event, Event::Abandon(_))));
                self.has_lost_a_volume = true;
            }
            Event::LoseRecord => {
                (self.ledger, self.last_seen, self.has_lost_the_record) = (None, None, true);
                // A write to the new ConfigMap is conditional on its UID.
                self.past.clear();
            }
            Event::Scale(instances) => self.wish.instances = instances,
            Event::Change(durability) => self.wish.durability = durability,
            Event::Outdate => self.instances.values_mut().for_each(|instance| instance.is_outdated = true),
            Event::Switchover => self.wish.switchover = Some((self.fresh().to_string(), None)),
            Event::LeaveSource => self.wish.follows = false,
            Event::Force if matches!(self.last, Some(Step::Stuck(_))) => {
                self.wish.forced_revision = self.ledger.as_ref().map(|ledger| ledger.revision);
                self.has_been_forced = true;
            }
            Event::Force => {}
            Event::Wait(seconds) => self.now += Duration::from_secs(seconds.into()),
        }
        self.acknowledge();
    }

    /// Everything that can happen by itself does, once.
    pub fn round(&mut self) {
        self.happen(Event::Pass);
        for seat in Vec::from_iter(self.instances.keys().copied()) {
            for event in [Event::Obey(seat), Event::Commit, Event::Stream(seat)] {
                self.happen(event);
            }
        }
        self.happen(Event::Wait(1));
    }

    pub fn mend(&mut self) {
        (0..9).flat_map(|seat| [Event::Boot(seat), Event::Heal(seat)]).for_each(|event| self.happen(event));
    }

    pub fn primary(&self) -> Seat {
        self.latest.primary.seat
    }

    pub fn proven(&self) -> &Quorum {
        &self.latest.proven
    }

    /// The seats of the instances that would accept a write now.
    pub fn writable(&self) -> Vec<Seat> {
        self.all().filter(|instance| instance.takes_writes(self.now)).map(|instance| instance.seat).collect()
    }

    fn change(&mut self, seat: Seat, change: impl FnOnce(&mut Instance)) {
        if let Some(instance) = self.instances.get_mut(&seat) {
            change(instance);
        }
    }

    fn fresh(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    fn all(&self) -> impl Iterator<Item = &Instance> {
        self.instances.values().chain(&self.ghosts)
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut Instance> {
        self.instances.values_mut().chain(&mut self.ghosts)
    }

    /// Notes a value's variant, with those nested in it and without their numbers.
    fn reach(&mut self, value: impl std::fmt::Debug) {
        self.reached.insert(format!("{value:?}").replace(|c: char| c.is_ascii_digit(), ""));
    }

    /// Clients write to whoever takes writes. A standby cluster's primary gets what its source has written.
    fn commit(&mut self) {
        let record = self.fresh();
        self.source.push(record);
        let (now, source, mut serial) = (self.now, self.source.clone(), self.serial);
        for instance in self.all_mut().filter(|instance| instance.leads()) {
            if instance.is_replica {
                assert!(source.starts_with(&instance.wal), "a standby cluster has WAL that its source lacks");
                instance.wal.clone_from(&source);
            } else if instance.takes_writes(now)
                && instance.ledger.iter().all(|ledger| ledger.phase != Phase::Founding)
            {
                serial += 1;
                instance.wal.push(serial);
                instance.is_shut_down_cleanly = false;
            }
        }
        self.serial = serial;
    }

    /// Whether nothing can be promised any more. A user who forces a failover, or removes the pods of a primary and its
    /// replica by force, says that they are off. A ledger that only a lost volume had is lost.
    fn is_beyond_the_promise(&self) -> bool {
        self.has_been_forced || self.ghosts.len() > 1 || self.has_lost_the_record && self.has_lost_a_volume
    }

    fn acknowledge(&mut self) {
        let mut records = Vec::new();
        for primary in self.all().filter(|instance| instance.takes_writes(self.now)) {
            let end = (0..=primary.wal.len()).rev().find(|end| primary.reaches(*end)).unwrap_or(0);
            records
                .extend(primary.wal[..end].iter().filter(|record| !self.ever_acknowledged.contains(record)));
        }
        for record in records {
            self.ever_acknowledged.insert(record);
            self.acknowledged.insert(record);
            let successor = self.all().find(|instance| instance.holder() == self.latest.primary);
            assert!(
                self.is_beyond_the_promise()
                    || successor.is_none_or(|successor| successor.wal.contains(&record)),
                "a deposed primary has acknowledged a commit that the new one lacks"
            );
        }
    }

    /// The primary that has this one's slot, if they can reach each other.
    fn upstream(&self, replica: &Instance) -> Option<&Instance> {
        let ledger = replica.ledger.as_ref().filter(|_| !replica.is_cut && !replica.is_down)?;
        self.all().find(|primary| primary.leads() && !primary.is_cut && primary.term == Some(ledger.term))
    }

    fn stream(&mut self, seat: Seat) {
        let flow =
            |replica: &Instance| self.upstream(replica).map(|primary| (primary.clone(), replica.holder()));
        let flows = Vec::from_iter(
            self.all().filter(|replica| replica.seat == seat && replica.can_stream()).filter_map(flow),
        );
        let (now, is_checked) = (self.now, !self.is_beyond_the_promise());
        for (primary, replica) in flows {
            for instance in self.all_mut() {
                if instance.holder() == replica {
                    // In a standby cluster, a replica may have got further with an earlier primary.
                    let is_ahead = primary.is_replica && instance.wal.starts_with(&primary.wal);
                    if !is_ahead {
                        let is_prefix = primary.wal.starts_with(&instance.wal);
                        assert!(
                            is_prefix || !is_checked,
                            "a replica was attached with WAL that its primary lacks"
                        );
                        instance.wal.clone_from(&primary.wal);
                    }
                    instance.last_attached = now;
                } else if instance.holder() == primary.holder() {
                    instance.flushed.insert(replica, primary.wal.len());
                    instance.replies.insert(replica, now);
                }
            }
        }
    }

    fn obey(&mut self, seat: Seat) {
        let Some(before) = self.instances.get(&seat).filter(|instance| !instance.is_down) else { return };
        let is_stopping = before.leads()
            && (before.is_ending || before.order.iter().any(|(ledger, _)| ledger.is_electing()));
        // A primary that stops cleanly first sends its WAL to those that it can reach.
        if is_stopping {
            (0..9).for_each(|seat| self.stream(seat));
        }
        let mut instance = self.instances[&seat].clone();
        instance.is_shut_down_cleanly |= is_stopping;
        if instance.is_ending {
            instance.stop();
            (instance.has_pod, instance.is_ending) = (false, false);
        }
        if let Some((ledger, needs_lease)) = instance.order.take() {
            if decide::preparation(&ledger, &instance.data(), MAJOR) == Some(Preparation::Bootstrap) {
                instance.term = Some(ledger.term);
            }
            (instance.mark, instance.needs_lease) = (instance.wal.len(), needs_lease);
            instance.ledger = Some(ledger);
        }
        if let Some(ledger) = instance.ledger.as_ref().filter(|_| instance.leads()) {
            (instance.term, instance.is_replica) = (Some(ledger.term), ledger.is_standby);
            (instance.is_shut_down_cleanly, instance.has_gap, instance.is_paused) = (false, false, false);
        } else {
            instance.flushed.clear();
            instance.replies.clear();
        }
        self.carry_out_task(&mut instance);
        self.instances.insert(seat, instance);
    }

    fn carry_out_task(&mut self, instance: &mut Instance) {
        let Some((task, ledger)) = instance.task.take().zip(instance.ledger.clone()) else { return };
        let space =
            Space { free: if instance.is_short_of_room { 0 } else { 2 }, data: 1, has_run_out: false };
        let Some(work) = decide::work(task, &ledger, &instance.data(), &space) else { return };
        self.reach(work);
        if work == Work::Attach {
            (instance.term, instance.is_replica) = (Some(ledger.term), true);
            return;
        }
        let Some(wal) = self.upstream(instance).map(|primary| primary.wal.clone()) else { return };
        assert!(instance.term != Some(ledger.term) || instance.has_gap, "a sound replica's data is replaced");
        if work != Work::CopyBeside {
            instance.term = None;
        }
        if work == Work::CopyInPlace {
            instance.life = self.fresh();
        }
        if std::mem::take(&mut instance.fails_next_task) {
            return;
        }
        if work == Work::CopyBeside {
            instance.life = self.fresh();
        }
        (instance.term, instance.is_replica, instance.wal) = (Some(ledger.term), true, wal);
        (instance.has_gap, instance.is_paused) = (false, false);
    }

    fn report(&self, instance: &Instance) -> Report {
        let state = instance.state();
        let streams = |replica: &&Instance| {
            replica.can_stream()
                && self.upstream(replica).is_some_and(|primary| primary.holder() == instance.holder())
        };
        let streaming = BTreeSet::from_iter(self.all().filter(streams).map(Instance::holder));
        let is_known = instance.term.is_some() && (state != State::Stopped || instance.is_shut_down_cleanly);
        let has_upstream = self.upstream(instance).is_some();
        Report {
            holder: instance.holder(),
            ledger: instance.ledger.clone(),
            term: instance.term,
            state: match state {
                _ if instance.is_ending => State::Stopping,
                _ if instance.task.is_some() => State::Working,
                state => state,
            },
            position: (is_known && !instance.is_ending).then_some(instance.wal.len() as Lsn),
            needs_restart: Some(false),
            clock: Some(self.now),
            detached_for: Some(if state == State::Following {
                Duration::ZERO
            } else {
                self.now - instance.last_attached
            }),
            has_replayed: !instance.is_paused,
            is_stuck: instance.is_stalled() && has_upstream,
            hears_primary: instance.can_stream() && has_upstream,
            in_step: streaming.iter().map(Holder::to_string).collect(),
            absent: &instance.required().members - &streaming,
            has_proof: instance.reaches(instance.mark),
            can_rewind: true,
            ..Report::default()
        }
    }

    fn view(&self) -> View {
        let place = |(seat, instance): (&Seat, &Instance)| {
            let Instance { is_outdated, is_unwelcome, is_ending, is_down, .. } = *instance;
            let pod = Pod {
                is_ready: !is_down,
                is_running: true,
                is_outdated,
                is_unwelcome,
                is_ending,
                has_finished: false,
            };
            let place = Place {
                volume: Volume::Bound,
                pod: instance.has_pod.then_some(pod),
                report: (!is_down && !instance.is_unseen).then(|| self.report(instance)),
                is_informed: instance.ledger == self.ledger,
            };
            (*seat, place)
        };
        View {
            ledger: self.ledger.clone(),
            age: self.now - self.saved_at,
            last_seen: self.last_seen,
            shares_archive: false,
            had_data: self.latest.phase != Phase::Founding,
            places: self.instances.iter().map(place).collect(),
        }
    }

    fn pass(&mut self, view: View, is_whole: bool) {
        let step = plan::next(&self.wish, &view);
        self.past.push(view.clone());
        self.last = Some(step.clone());
        let is_fresh = self.ledger == view.ledger;
        match &step {
            Step::Record(_, _) if !is_fresh => return,
            Step::Record(next, change) => self.record(next, *change),
            step => self.reach(step),
        }
        if is_fresh {
            self.last_seen = plan::last_seen(&self.wish, &view, &step);
        }
        if !is_whole {
            return;
        }
        if let Some(ledger) = if is_fresh { self.ledger.clone() } else { view.ledger.clone() } {
            self.tell_agents(&ledger, &step, &view);
        }
        // Deletions carry the UID, and need the parent and the record as they were read.
        if is_fresh && view.places.keys().eq(self.instances.keys()) {
            self.provide(&step, &view);
        }
    }

    fn record(&mut self, next: &Ledger, change: Change) {
        self.reach(change);
        if let Change::Promoted(loss) = change {
            self.promotions += 1;
            let is_synchronous = matches!(self.wish.durability, Durability::Synchronous { .. });
            assert!(
                loss.is_none() || !is_synchronous || self.has_been_forced,
                "a loss that nobody has accepted"
            );
            let wal = self.all().find(|heir| heir.holder() == next.primary).map(|heir| heir.wal.clone());
            if let Some(wal) = wal {
                let has_all = self.acknowledged.iter().all(|record| wal.contains(record));
                let may_lack = loss.is_some() || self.is_beyond_the_promise();
                assert!(has_all || may_lack, "the promoted replica lacks an acknowledged commit");
                self.acknowledged.retain(|record| wal.contains(record));
            } else if loss.is_some() {
                self.acknowledged.clear();
            }
        }
        self.ledger = Some(next.clone());
        self.latest = next.clone();
        self.saved_at = self.now;
    }

    fn tell_agents(&mut self, ledger: &Ledger, step: &Step, view: &View) {
        let seats = BTreeSet::from_iter((0..self.wish.instances).chain(view.places.keys().copied()));
        let needs_lease = plan::needs_lease(ledger, &seats);
        for instance in
            self.instances.values_mut().filter(|instance| !instance.is_down && !instance.is_unseen)
        {
            let Some(seen) = &view.place(instance.seat).report else { continue };
            if plan::lease_holder(view, ledger).is_some_and(|holder| holder.holder == instance.holder()) {
                instance.renewal = instance.renewal.max(seen.clock.map(|clock| (ledger.term, clock)));
            }
            let told = instance.order.as_ref().map(|(told, _)| told).or(instance.ledger.as_ref());
            let revision = told.map_or(0, |told| told.revision);
            let is_news = ledger.revision > revision
                || ledger.revision == revision && needs_lease != instance.needs_lease;
            if is_news && plan::may_inform(view, ledger, instance.seat) {
                (instance.order, instance.task) = (Some((ledger.clone(), needs_lease)), None);
            } else if let Step::Assign(seat, task) = *step
                && (seat, seen.holder, seen.revision(), seen.term)
                    == (instance.seat, instance.holder(), revision, instance.term)
            {
                instance.task = Some(task);
            }
        }
    }

    fn provide(&mut self, step: &Step, view: &View) {
        match *step {
            Step::DeletePod(seat) => self.happen(Event::DeletePod(seat)),
            Step::DeleteVolume(seat) => {
                assert_ne!(seat, self.primary(), "the primary's volume is deleted");
                self.instances.remove(&seat);
            }
            _ => {
                for seat in plan::seats(&self.wish, view) {
                    let life = self.fresh();
                    let instance =
                        self.instances.entry(seat).or_insert(Instance { seat, life, ..Instance::default() });
                    if !instance.has_pod {
                        (instance.has_pod, instance.is_down, instance.is_outdated) = (true, false, false);
                        instance.last_attached = self.now;
                    }
                }
            }
        }
    }
}
