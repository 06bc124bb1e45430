//! A model of nodes, pods and volumes, in ticks of one second. It runs the real `plan`.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use fastrand::Rng;

use super::server::{Server, Write};
use crate::plan::{self, *};

pub const HOSTS: usize = 4;
/// In seconds: when Kubernetes marks a silent node's pods as unready, and the cluster's `replaceAfterSeconds`.
const NODE_GRACE: u64 = 40;
const REPLACE_AFTER: u64 = 45;

#[derive(Clone, Copy, Debug, Default)]
pub struct Host {
    pub off_until: u64,
    pub cut_until: u64,
    pub reported_at: u64,
}

#[derive(Default)]
pub struct Member {
    pub volume: Volume,
    pub pod: Option<Pod>,
    /// Where its pod is, or its volume.
    pub host: Option<usize>,
    /// In memory while it runs, and otherwise on its volume.
    pub server: Option<Server>,
    pub is_running: bool,
    /// Whether a power cut has emptied its `nodes.conf`, and whether the agent's copy is gone.
    pub has_lost_nodes_conf: bool,
    pub has_lost_copy: bool,
    /// Whether its pod has settings with which Valkey never answers.
    pub has_bad_settings: bool,
    pub is_pvc_deleted_by_user: bool,
    pub unready_since: Option<u64>,
    pub full_until: u64,
    pub slow_until: u64,
}

pub struct World {
    pub now: u64,
    pub wish: Wish,
    pub has_storage: bool,
    pub is_filled: bool,
    pub hosts: [Host; HOSTS],
    pub members: BTreeMap<Seat, Member>,
    pub stale: StaleRecord,
    pub operator_down_until: u64,
    pub bad_settings_until: u64,
    pub random: Rng,
    pub counter: u32,
    /// Each write, with the replication id under which it was acknowledged.
    pub acknowledged: BTreeMap<Write, u32>,
    /// The replication id of the primary that has last served each slot.
    pub served_by: BTreeMap<u16, u32>,
    /// When a primary, by its replication id, has lost a slot to another one while it took no writes at all.
    pub replaced_at: BTreeMap<(u32, u16), Vec<u64>>,
    /// The writes whose last copy a fault has destroyed.
    pub destroyed: BTreeSet<Write>,
    /// The faults, steps and decisions so far, and the names of their kinds.
    pub log: Vec<String>,
    pub reached: BTreeSet<String>,
}

impl World {
    pub fn new(wish: Wish, has_storage: bool, seed: u64) -> Self {
        Self {
            now: 100,
            wish,
            has_storage,
            is_filled: false,
            hosts: Default::default(),
            members: BTreeMap::new(),
            stale: StaleRecord::new(),
            operator_down_until: 0,
            bad_settings_until: 0,
            random: Rng::with_seed(seed),
            counter: 0,
            acknowledged: BTreeMap::new(),
            served_by: BTreeMap::new(),
            replaced_at: BTreeMap::new(),
            destroyed: BTreeSet::new(),
            log: Vec::new(),
            reached: BTreeSet::new(),
        }
    }

    pub fn note(&mut self, who: impl std::fmt::Debug, what: impl std::fmt::Debug) {
        let what = format!("{what:?}");
        self.reached.extend(what.split(|letter: char| !letter.is_alphabetic()).map(str::to_owned));
        let line = format!("{who:?} {what}");
        if self.log.last().is_none_or(|last| !last.ends_with(&line)) {
            self.log.push(format!("{} s: {line}", self.now));
        }
    }

    pub fn member(&mut self, seat: Seat) -> &mut Member {
        self.members.get_mut(&seat).unwrap()
    }

    pub fn server(&mut self, seat: Seat) -> &mut Server {
        self.member(seat).server.as_mut().unwrap()
    }

    pub fn running(&self, seat: Seat) -> Option<&Server> {
        self.members.get(&seat).filter(|member| member.is_running)?.server.as_ref()
    }

    pub fn live(&self) -> Vec<Seat> {
        self.members.keys().copied().filter(|seat| self.running(*seat).is_some()).collect()
    }

    fn is_host_up(&self, host: usize) -> bool {
        self.now >= self.hosts[host].off_until.max(self.hosts[host].cut_until)
    }

    /// Whether the operator and the API server reach the member's node.
    pub fn is_reachable(&self, seat: Seat) -> bool {
        self.members[&seat].host.is_none_or(|host| self.is_host_up(host))
    }

    pub fn are_connected(&self, one: Seat, other: Seat) -> bool {
        self.members[&one].host == self.members[&other].host
            || self.is_reachable(one) && self.is_reachable(other)
    }

    pub fn view(&self) -> View {
        let place = |(seat, member): (&Seat, &Member)| {
            let is_asked = self.is_reachable(*seat) && member.pod.iter().all(|pod| !pod.is_ending);
            let node = (member.is_running && is_asked).then(|| self.node(*seat));
            (*seat, Place { volume: member.volume, pod: member.pod.clone(), node, is_busy: false })
        };
        let places = self.members.iter().map(place).collect();
        View { places, has_formed: self.is_filled, stale: self.stale.clone(), refuses_new_pods: false }
    }

    /// One second, in which the operator reconciles once unless it is down. Returns its step.
    pub fn tick(&mut self) -> Option<Step> {
        self.now += 1;
        for host in 0..HOSTS {
            if self.is_host_up(host) {
                self.hosts[host].reported_at = self.now;
            }
        }
        for seat in Vec::from_iter(self.members.keys().copied()) {
            self.run_kubelet(seat);
        }
        self.run_servers();
        (self.now >= self.operator_down_until).then(|| self.reconcile())
    }

    fn reconcile(&mut self) -> Step {
        let view = self.view();
        let step = plan::next(&self.wish, &view);
        self.stale = plan::stale_record(&view, &step);
        for seat in plan::lease_holders(&view) {
            self.server(seat).process.leased_at = Some(self.now);
        }
        for seat in plan::seats(&self.wish, &view) {
            let member = self.members.entry(seat).or_default();
            if self.has_storage && member.volume == Volume::Absent {
                member.volume = Volume::Unbound;
            }
            if member.pod.is_none() {
                member.pod = Some(Pod { unready_for: Some(0), was_never_ready: true, ..Pod::default() });
                member.unready_since = Some(self.now);
                member.has_bad_settings = self.now < self.bad_settings_until;
            }
        }
        // The operator may be killed before it acts.
        if self.random.u8(..8) > 0 {
            self.note("operator", &step);
            self.take(&view, &step);
        }
        step
    }

    fn take(&mut self, view: &View, step: &Step) {
        match step.clone() {
            Step::Meet(pairs) => {
                for (one, other) in pairs {
                    self.exchange(one, other);
                    self.exchange(other, one);
                }
            }
            Step::Open(seat) => self.server(seat).process.is_open = true,
            Step::Follow(seat, head) => {
                let primary = self.server(head).id.clone();
                self.server(seat).follow(&primary);
            }
            Step::Assign(grants) => grants.iter().for_each(|(seat, slots)| self.server(*seat).claim(slots)),
            Step::TakeOver(seat) => self.promote(seat),
            Step::HandOverTo(seat) => self.hand_over(seat),
            Step::Forget(id) => {
                for (seat, _) in view.nodes() {
                    self.server(seat).table.remove(&id);
                }
            }
            Step::Move(moves) => {
                for one in moves {
                    self.server(one.from).process.export = Some(one.clone());
                }
            }
            Step::DeletePod(seat) => {
                let is_primary = view.node(seat).is_some_and(|node| !node.me.slots.is_empty());
                assert!(!is_primary, "{seat:?} is restarted before it has handed over");
                self.member(seat).pod.as_mut().unwrap().is_ending = true;
            }
            Step::AbandonPod(seat) => self.remove_pod(seat),
            Step::DeleteVolume(seat) => {
                let is_sound = self.is_reachable(seat) && self.members[&seat].volume == Volume::Bound;
                assert!(!is_sound, "the volume of {seat:?} is deleted, though its node is ready");
                self.member(seat).volume = Volume::Leaving;
            }
            Step::Retire(seats) => {
                for seat in seats {
                    let member = self.member(seat);
                    if member.volume != Volume::Absent {
                        member.volume = Volume::Leaving;
                    }
                    if let Some(pod) = &mut member.pod {
                        pod.is_ending = true;
                    }
                }
            }
            Step::Relax(_) | Step::Finish { .. } | Step::Close { .. } => {
                unreachable!("the model has no cause for it")
            }
            Step::Wait(_) | Step::Stuck(_) | Step::Done => {}
        }
    }

    fn run_kubelet(&mut self, seat: Seat) {
        let member = &self.members[&seat];
        let Some(pod) = member.pod.clone() else {
            if member.volume == Volume::Leaving || !self.has_storage {
                if member.is_pvc_deleted_by_user {
                    self.destroy_data(seat);
                }
                self.members.remove(&seat);
            }
            return;
        };
        let is_scheduled = !pod.host.is_empty();
        let is_reachable = self.is_reachable(seat);
        if pod.is_ending && (is_reachable || !is_scheduled) {
            self.shut_down(seat);
            return self.remove_pod(seat);
        }
        if !is_scheduled {
            self.schedule(seat);
        } else if is_reachable && !self.members[&seat].is_running && self.random.bool() {
            self.start_container(seat);
        }

        let now = self.now;
        let host = self.members[&seat].host.map(|host| self.hosts[host]);
        let is_node_lost = is_scheduled && host.is_some_and(|host| now - host.reported_at > NODE_GRACE);
        let member = self.member(seat);
        let pod = member.pod.as_mut().unwrap();
        if is_reachable || is_node_lost {
            let is_ready = member.is_running && !is_node_lost;
            pod.was_never_ready &= !is_ready;
            pod.is_node_lost = is_node_lost && (pod.is_node_lost || member.unready_since.is_none());
            member.unready_since = if is_ready { None } else { member.unready_since.or(Some(now)) };
        }
        pod.unready_for = member.unready_since.map(|since| now - since);
        pod.is_overdue = pod.unready_for > Some(REPLACE_AFTER);
    }

    fn schedule(&mut self, seat: Seat) {
        let siblings = self.members.iter().filter(|(other, _)| other.shard == seat.shard && **other != seat);
        let taken = BTreeSet::from_iter(siblings.filter_map(|(_, member)| member.host));
        let pinned = self.members[&seat].host;
        let fits = |host: &usize| {
            self.is_host_up(*host) && pinned.map_or(!taken.contains(host), |pinned| pinned == *host)
        };
        let hosts = Vec::from_iter((0..HOSTS).filter(fits));
        let host = self.random.choice(hosts);
        let member = self.member(seat);
        let pod = member.pod.as_mut().unwrap();
        pod.is_unschedulable = host.is_none();
        if let Some(host) = host {
            pod.host = host.to_string();
            member.host = Some(host);
            if member.volume == Volume::Unbound {
                member.volume = Volume::Bound;
            }
        }
    }

    /// Pods take each other's former addresses.
    fn start_container(&mut self, seat: Seat) {
        let taken =
            BTreeSet::from_iter(self.members.values().filter_map(|member| member.pod.as_ref()?.address));
        let mut free =
            (1..).map(|last| IpAddr::from([10, 0, 0, last])).filter(|address| !taken.contains(address));
        let address = free.nth(self.random.usize(..2));
        let member = self.member(seat);
        let pod = member.pod.as_mut().unwrap();
        pod.address = pod.address.or(address);
        pod.is_running = true;
        if !member.has_bad_settings {
            self.start_server(seat);
        }
    }

    pub fn remove_pod(&mut self, seat: Seat) {
        self.kill(seat);
        let has_storage = self.has_storage;
        let member = self.member(seat);
        member.pod = None;
        member.host.take_if(|_| !has_storage);
    }

    pub fn kill(&mut self, seat: Seat) {
        if !self.has_storage {
            self.destroy_data(seat);
            self.member(seat).server = None;
        }
        self.member(seat).is_running = false;
    }

    pub fn destroy_data(&mut self, seat: Seat) {
        let Some(server) = &mut self.member(seat).server else { return };
        let data = std::mem::take(&mut server.data);
        server.synced = Default::default();
        let others = Vec::from_iter(self.members.values().flat_map(|member| &member.server));
        let has_copy = |write: &Write| others.iter().any(|server| server.synced.contains(write));
        let lost = Vec::from_iter(data.iter().filter(|write| !has_copy(write)).copied());
        self.destroyed.extend(lost);
    }
}
