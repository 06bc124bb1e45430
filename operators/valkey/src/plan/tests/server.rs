//! A model of one Valkey server: its node table, its data and its part in replication.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use crate::{
    agent::decide::{AgentState, Decision, Sibling},
    plan::*,
    slots::Slots,
};

/// One acknowledged write. Each has a key of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Write {
    pub slot: u16,
    pub time: u64,
}

pub type Data = Rc<BTreeSet<Write>>;

#[derive(Clone, Default)]
pub struct Server {
    pub id: Id,
    /// Its `nodes.conf`.
    pub table: BTreeMap<Id, Peer>,
    pub data: Data,
    /// What a power cut would leave of `data`.
    pub synced: Data,
    pub agent: AgentState,
    pub process: Process,
}

/// What a restart loses.
#[derive(Clone, Default)]
pub struct Process {
    pub started_at: u64,
    /// When each peer last answered.
    pub heard_at: BTreeMap<Id, u64>,
    pub is_open: bool,
    pub link: Link,
    pub last_replicated_at: u64,
    /// A new one begins with each start and each promotion.
    pub replication_id: u32,
    pub offset: u64,
    pub export: Option<Move>,
    /// The agent's latest decision, its siblings' latest answers, and its latest lease.
    pub decision: Decision,
    pub siblings: BTreeMap<Id, Sibling>,
    pub leased_at: Option<u64>,
}

impl Server {
    pub fn new(id: Id, seat: Seat) -> Self {
        let me = Peer { seat: Some(seat), has_fencing: true, ..Peer::default() };
        Self { table: [(id.clone(), me)].into(), id, ..Self::default() }
    }

    pub fn me(&self) -> &Peer {
        &self.table[&self.id]
    }

    pub fn me_mut(&mut self) -> &mut Peer {
        self.table.get_mut(&self.id).unwrap()
    }

    pub fn silent_for(&self, id: &Id, now: u64) -> u64 {
        if *id == self.id {
            0
        } else {
            now - self.process.heard_at.get(id).unwrap_or(&self.process.started_at)
        }
    }

    pub fn voters(&self) -> impl Iterator<Item = (&Id, &Peer)> {
        self.table.iter().filter(|(_, peer)| !peer.slots.is_empty())
    }

    pub fn is_quorum(&self, is_counted: impl Fn(&Id, &Peer) -> bool) -> bool {
        self.voters().filter(|(id, peer)| is_counted(id, peer)).count() > self.voters().count() / 2
    }

    pub fn claim(&mut self, slots: &Slots) {
        let epoch = self.table.values().map(|peer| peer.epoch).max().unwrap() + 1;
        for peer in self.table.values_mut() {
            peer.slots = peer.slots.without(slots);
        }
        let me = self.me_mut();
        me.slots = me.slots.with(slots);
        me.epoch = epoch;
        me.primary = None;
    }

    pub fn follow(&mut self, primary: &Id) {
        self.me_mut().primary = Some(primary.clone());
        if self.process.link == Link::Up {
            self.process.link = Link::Down(0);
        }
    }

    /// Takes in what the node `id` says of itself on the cluster bus.
    pub fn hear(&mut self, id: &Id, sender: &Peer) {
        let me = self.me();
        let collides = me.primary.is_none() && sender.primary.is_none() && sender.epoch == me.epoch;
        let is_known = |known: &Peer| {
            (known.epoch, known.address, &known.primary, &known.slots)
                == (sender.epoch, sender.address, &sender.primary, &sender.slots)
        };
        if !collides && self.table.get(id).is_some_and(is_known) {
            return;
        }

        let me = me.clone();
        let leader = me.primary.clone().unwrap_or(self.id.clone());
        let had = self.table[&leader].slots.clone();
        let mut won = sender.slots.clone();
        for (_, peer) in self.table.iter().filter(|(other, peer)| *other != id && peer.epoch >= sender.epoch)
        {
            won = won.without(&peer.slots);
        }
        for peer in self.table.values_mut() {
            peer.slots = peer.slots.without(&won);
        }
        let slots = self.table.get(id).map_or(won.clone(), |known| known.slots.with(&won));
        self.table.insert(id.clone(), Peer { slots, ..sender.clone() });

        let is_sibling = sender.seat.map(|seat| seat.shard) == me.seat.map(|seat| seat.shard);
        if is_sibling && *id != leader && won.overlaps(&had) && self.table[&leader].slots.is_empty() {
            self.follow(id);
        } else if me.primary.is_none() {
            let given = me.slots.without(&self.me().slots);
            if !given.is_empty() {
                Rc::make_mut(&mut self.data).retain(|write| !given.contains(write.slot));
                self.synced = self.data.clone();
                self.process.offset += 1;
            }
            if collides && self.id < *id {
                self.claim(&Slots::default());
            }
        } else if let Some(next) = self.table[&leader].primary.clone()
            && next != self.id
            && self.table.contains_key(&next)
        {
            // Valkey does not let a replica follow another replica.
            self.follow(&next);
        }
    }
}
