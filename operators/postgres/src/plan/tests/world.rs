//! A model of a cluster: agents that obey ledgers, WAL that flows between them, and commits that are
//! acknowledged. It knows nothing of how `plan` decides.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    ledger::{Holder, Ledger, Lsn, Phase, Quorum, Seat},
    plan::{self, Change, Durability, Place, Pod, Report, State, Step, Task, View, Volume, Wish},
};

#[derive(Clone, Default)]
struct Node {
    life: u32,
    term: Option<u32>,
    /// Each record is a number that no other has.
    wal: Vec<u32>,
    is_replica: bool,
    is_clean: bool,
    ledger: Option<Ledger>,
    /// An order or a task that has come, and is not yet carried out.
    order: Option<Ledger>,
    task: Option<Task>,
    /// As a primary: how far each replica is known to have flushed, and where its WAL ended when `required` came.
    flushed: BTreeMap<Holder, usize>,
    mark: usize,
    is_down: bool,
    /// From the operator, and from the other instances.
    is_unseen: bool,
    is_cut: bool,
    is_outdated: bool,
    is_unwelcome: bool,
    has_pod: bool,
}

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
    Heal(Seat),
    Wipe(Seat),
    /// Its pod and claim are removed by force, and it goes on running.
    Abandon(Seat),
    Drain(Seat),
    Scale(u8),
    Acks(usize),
    Outdate,
    Switchover,
    Age,
}

#[derive(Default)]
pub struct World {
    pub wish: Wish,
    ledger: Option<Ledger>,
    age: Duration,
    last_seen: Lsn,
    nodes: BTreeMap<Seat, Node>,
    ghosts: Vec<(Seat, Node)>,
    past: Vec<View>,
    serial: u32,
    acknowledged: BTreeSet<u32>,
    pub has_lost_a_volume: bool,
    pub promotions: u32,
    pub last: Option<Step>,
}

impl Node {
    fn holder(&self, seat: Seat) -> Holder {
        Holder { seat, life: self.life }
    }

    fn state(&self, seat: Seat) -> State {
        let (Some(ledger), Some(term)) = (&self.ledger, self.term) else { return State::Stopped };
        match () {
            () if ledger.primary == self.holder(seat) && !ledger.is_electing() => State::Leading,
            () if !self.is_replica || term < ledger.earliest => State::Stopped,
            () if term == ledger.term && ledger.phase == Phase::Ruling => State::Following,
            () => State::Detached,
        }
    }

    fn leads(&self, seat: Seat) -> bool {
        !self.is_down && self.state(seat) == State::Leading
    }

    fn required(&self) -> Quorum {
        self.ledger.clone().unwrap_or_default().required
    }

    fn reaches(&self, end: usize) -> bool {
        let Quorum { members, acks } = self.required();
        members.iter().filter(|member| self.flushed.get(member).is_some_and(|at| *at >= end)).count() >= acks
    }
}

impl World {
    pub fn new(instances: u8, durability: Durability) -> Self {
        Self { wish: Wish { instances, durability, major: 18, ..Wish::default() }, ..Self::default() }
    }

    pub fn happen(&mut self, event: Event) {
        let mut change =
            |seat: Seat, change: fn(&mut Node)| self.nodes.get_mut(&seat).into_iter().for_each(change);
        match event {
            Event::Crash(seat) => change(seat, |node| {
                (node.is_down, node.order, node.task, node.flushed) = (true, None, None, [].into())
            }),
            Event::Boot(seat) => change(seat, |node| node.is_down = false),
            Event::Hide(seat) => change(seat, |node| node.is_unseen = true),
            Event::Cut(seat) => change(seat, |node| node.is_cut = true),
            Event::Heal(seat) => {
                change(seat, |node| (node.is_unseen, node.is_cut, node.is_unwelcome) = (false, false, false))
            }
            Event::Drain(seat) => change(seat, |node| node.is_unwelcome = true),
            Event::Commit => self.commit(),
            Event::Stream(seat) => self.stream(seat),
            Event::Obey(seat) => self.obey(seat),
            Event::Pass => self.pass(self.view(), true),
            Event::HalfPass => self.pass(self.view(), false),
            Event::StalePass(back) => {
                self.past.iter().rev().nth(back).cloned().into_iter().for_each(|view| self.pass(view, true))
            }
            Event::Wipe(seat) | Event::Abandon(seat) => {
                let ghost = self.nodes.remove(&seat).filter(|_| matches!(event, Event::Abandon(_)));
                self.ghosts.extend(ghost.map(|ghost| (seat, ghost)));
                self.has_lost_a_volume = true;
            }
            Event::Scale(instances) => self.wish.instances = instances,
            Event::Acks(wanted) => {
                if let Durability::Synchronous { acks, .. } = &mut self.wish.durability {
                    *acks = wanted;
                }
            }
            Event::Outdate => self.nodes.values_mut().for_each(|node| node.is_outdated = true),
            Event::Switchover => self.wish.switchover = Some((self.fresh().to_string(), None)),
            Event::Age => self.age += Duration::from_secs(100),
        }
        self.acknowledge();
    }

    /// Everything that can happen by itself does, once.
    pub fn round(&mut self) {
        self.happen(Event::Pass);
        for seat in Vec::from_iter(self.nodes.keys().copied()) {
            [Event::Obey(seat), Event::Commit, Event::Stream(seat)]
                .into_iter()
                .for_each(|event| self.happen(event));
        }
        self.age += Duration::from_secs(1);
    }

    pub fn mend(&mut self) {
        (0..9).flat_map(|seat| [Event::Boot(seat), Event::Heal(seat)]).for_each(|event| self.happen(event));
    }

    pub fn primary(&self) -> Seat {
        self.ledger.clone().unwrap_or_default().primary.seat
    }

    pub fn proven(&self) -> Quorum {
        self.ledger.clone().unwrap_or_default().proven
    }

    fn fresh(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    fn all(&self) -> impl Iterator<Item = (Seat, &Node)> {
        self.nodes
            .iter()
            .map(|(seat, node)| (*seat, node))
            .chain(self.ghosts.iter().map(|(seat, node)| (*seat, node)))
    }

    fn all_mut(&mut self) -> impl Iterator<Item = (Seat, &mut Node)> {
        self.nodes
            .iter_mut()
            .map(|(seat, node)| (*seat, node))
            .chain(self.ghosts.iter_mut().map(|(seat, node)| (*seat, node)))
    }

    /// Clients write to whoever thinks that it is the primary.
    fn commit(&mut self) {
        let mut serial = self.serial;
        let is_open = |node: &Node| node.ledger.iter().all(|ledger| ledger.phase != Phase::Founding);
        for (_, node) in self.all_mut().filter(|(seat, node)| node.leads(*seat) && is_open(node)) {
            serial += 1;
            node.wal.push(serial);
            node.is_clean = false;
        }
        self.serial = serial;
    }

    fn acknowledge(&mut self) {
        // Without synchronous commits, what a deposed primary goes on to acknowledge is the loss that was reported.
        let counts = |seat, node: &Node| {
            self.is_synchronous() || self.ledger.iter().any(|it| it.primary == node.holder(seat))
        };
        let leaders = self.all().filter(|(seat, node)| node.leads(*seat) && counts(*seat, node));
        let acknowledged = leaders.flat_map(|(_, node)| {
            let end = (0..=node.wal.len()).rev().find(|end| node.reaches(*end)).unwrap_or(0);
            node.wal[..end].iter().copied()
        });
        for record in Vec::from_iter(acknowledged) {
            if self.acknowledged.insert(record) && self.is_synchronous() {
                let now = self.ledger.clone().unwrap_or_default();
                let has_it = self
                    .all()
                    .all(|(seat, node)| node.holder(seat) != now.primary || node.wal.contains(&record));
                assert!(has_it, "a deposed primary has acknowledged a commit that the new one lacks");
            }
        }
    }

    fn is_synchronous(&self) -> bool {
        matches!(self.wish.durability, Durability::Synchronous { .. })
    }

    /// The primary that has this one's slot, if they can reach each other.
    fn upstream(&self, node: &Node) -> Option<(Holder, &Node)> {
        let ledger = node.ledger.as_ref().filter(|_| !node.is_cut && !node.is_down)?;
        let serves =
            |(seat, it): &(Seat, &Node)| it.leads(*seat) && !it.is_cut && it.term == Some(ledger.term);
        self.all().find(serves).map(|(seat, it)| (it.holder(seat), it))
    }

    fn stream(&mut self, seat: Seat) {
        let followers = self.all().filter(|(at, node)| *at == seat && node.state(seat) == State::Following);
        let flows = followers.filter_map(|(_, node)| {
            self.upstream(node).map(|(from, it)| (from, node.holder(seat), it.wal.clone()))
        });
        for (from, to, wal) in Vec::from_iter(flows) {
            for (at, node) in self.all_mut() {
                if node.holder(at) == to {
                    assert!(
                        wal.starts_with(&node.wal),
                        "a replica was attached with WAL that its primary lacks"
                    );
                    node.wal.clone_from(&wal);
                } else if node.holder(at) == from {
                    node.flushed.insert(to, wal.len());
                }
            }
        }
    }

    fn obey(&mut self, seat: Seat) {
        // A primary that stops cleanly first sends its WAL to those that it can reach.
        if self.nodes.get(&seat).is_some_and(|it| it.leads(seat) && it.order.iter().any(Ledger::is_electing))
        {
            (0..9).for_each(|seat| self.stream(seat));
        }
        let (life, Some(mut node)) =
            (self.fresh(), self.nodes.get(&seat).filter(|node| !node.is_down).cloned())
        else {
            return;
        };
        if let Some(ledger) = node.order.take() {
            node.is_clean |= node.leads(seat) && ledger.is_electing();
            if ledger.primary == node.holder(seat)
                && !ledger.is_electing()
                && (node.term.is_some() || ledger.phase == Phase::Founding)
            {
                (node.term, node.is_replica, node.is_clean) = (Some(ledger.term), false, false);
            }
            (node.ledger, node.mark) = (Some(ledger), node.wal.len());
        }
        let (term, source) = (
            node.ledger.as_ref().map(|ledger| ledger.term),
            self.upstream(&node).map(|(_, it)| it.wal.clone()),
        );
        match (node.task.take(), source) {
            (Some(Task::Attach), _) => (node.term, node.is_replica) = (term, true),
            (Some(task @ (Task::Copy | Task::Rewind)), Some(wal)) => {
                node.life = if task == Task::Copy { life } else { node.life };
                (node.term, node.is_replica, node.wal) = (term, true, wal);
            }
            _ => {}
        }
        if !node.leads(seat) {
            node.flushed.clear();
        }
        self.nodes.insert(seat, node);
    }

    fn report(&self, seat: Seat, node: &Node) -> Report {
        let state = node.state(seat);
        let follows = |(at, it): &(Seat, &Node)| {
            it.state(*at) == State::Following
                && self.upstream(it).is_some_and(|(from, _)| from == node.holder(seat))
        };
        let streaming = BTreeSet::from_iter(self.all().filter(follows).map(|(at, it)| it.holder(at)));
        let is_known = node.term.is_some() && (state != State::Stopped || node.is_clean);
        Report {
            holder: node.holder(seat),
            ledger: node.ledger.clone(),
            term: node.term,
            state: if node.task.is_some() { State::Working } else { state },
            position: is_known.then_some(node.wal.len() as Lsn),
            needs_restart: Some(false),
            has_replayed: true,
            hears_primary: state == State::Following && self.upstream(node).is_some(),
            in_step: streaming.iter().map(Holder::to_string).collect(),
            absent: &node.required().members - &streaming,
            has_proof: node.reaches(node.mark),
            can_rewind: true,
            ..Report::default()
        }
    }

    fn view(&self) -> View {
        let place = |(seat, node): (&Seat, &Node)| {
            let Node { is_outdated, is_unwelcome, .. } = *node;
            let pod = Pod {
                is_ready: !node.is_down,
                is_running: true,
                is_outdated,
                is_unwelcome,
                ..Pod::default()
            };
            let report = (!node.is_down && !node.is_unseen).then(|| self.report(*seat, node));
            (
                *seat,
                Place {
                    volume: Volume::Bound,
                    pod: node.has_pod.then_some(pod),
                    report,
                    is_informed: node.ledger == self.ledger,
                },
            )
        };
        View {
            ledger: self.ledger.clone(),
            age: self.age,
            last_seen: self.last_seen,
            had_data: self.ledger.iter().any(|ledger| ledger.phase != Phase::Founding),
            places: self.nodes.iter().map(place).collect(),
        }
    }

    fn pass(&mut self, view: View, is_whole: bool) {
        let (step, mut ledger) = (plan::next(&self.wish, &view), view.ledger.clone());
        self.past.push(view.clone());
        self.last = Some(step.clone());
        if let Step::Record(next, change) = &step {
            if self.ledger != view.ledger {
                return;
            }
            if let Change::Promoted(loss) = change {
                self.promotions += 1;
                assert!(loss.is_none() || !self.is_synchronous());
                let heir = self
                    .all()
                    .find(|(seat, node)| node.holder(*seat) == next.primary)
                    .map(|(_, node)| node.wal.clone());
                let lacks = |wal: &&Vec<u32>| self.acknowledged.iter().any(|record| !wal.contains(record));
                assert!(
                    loss.is_some() || heir.as_ref().filter(lacks).is_none(),
                    "the promoted replica lacks an acknowledged commit"
                );
                self.acknowledged.retain(|record| heir.as_ref().is_none_or(|wal| wal.contains(record)));
            }
            (ledger, self.ledger, self.age) = (Some(next.clone()), Some(next.clone()), Duration::ZERO);
        }
        if !is_whole {
            return;
        }
        // Deletions carry the UID, and need the parent and the record as they were read.
        let is_fresh = self.ledger == ledger;
        self.last_seen = if is_fresh { plan::last_seen(&self.wish, &view) } else { self.last_seen };
        for (seat, node) in self.nodes.iter_mut().filter(|(_, node)| !node.is_down && !node.is_unseen) {
            let revision =
                |node: &Node| node.order.as_ref().or(node.ledger.as_ref()).map_or(0, |it| it.revision);
            let seen = view.place(*seat).report.as_ref();
            if let Some(ledger) = ledger
                .as_ref()
                .filter(|it| it.revision > revision(node) && plan::may_inform(&view, it, *seat))
            {
                (node.order, node.task) = (Some(ledger.clone()), None);
            }
            if let (Step::Assign(to, task), Some(seen)) = (&step, seen)
                && (to, seen.holder, seen.revision(), seen.term)
                    == (seat, node.holder(*seat), revision(node), node.term)
            {
                node.task = Some(*task);
            }
        }
        if is_fresh && view.places.keys().eq(self.nodes.keys()) {
            self.provide(&step, &view);
        }
    }

    fn provide(&mut self, step: &Step, view: &View) {
        match *step {
            Step::DeletePod(seat) => {
                self.happen(Event::Crash(seat));
                self.nodes.entry(seat).and_modify(|node| node.has_pod = false);
            }
            Step::DeleteVolume(seat) => {
                assert_ne!(seat, self.primary(), "the primary's volume is deleted");
                self.nodes.remove(&seat);
            }
            _ => {
                for seat in plan::seats(&self.wish, view) {
                    let life = self.fresh();
                    let node = self.nodes.entry(seat).or_insert(Node { life, ..Node::default() });
                    if !node.has_pod {
                        (node.has_pod, node.is_down, node.is_outdated) = (true, false, false);
                    }
                }
            }
        }
    }
}
