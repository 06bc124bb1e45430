//! A model of what the servers do among themselves: gossip, elections, replication and migration. Each server is
//! supervised by the real `decide`.

use std::{rc::Rc, time::Duration};

use super::{
    server::{Process, Server},
    world::World,
};
use crate::{
    agent::decide::{
        self, Action, AgentState, Decision, Fence, Observed, Sibling, Space, Start, Stored, VolumeContents,
    },
    plan::*,
};

/// In seconds: Valkey's defaults for `cluster-node-timeout` and `repl-timeout`.
const NODE_TIMEOUT: u64 = 15;
const REPL_TIMEOUT: u64 = 60;

impl World {
    /// The member that the one at `from` reaches when it dials this peer.
    fn reach(&self, from: Seat, id: &Id, peer: &Peer) -> Option<Seat> {
        let is_there = |server: &Server| server.id == *id && server.me().address == peer.address;
        peer.seat.filter(|seat| self.running(*seat).is_some_and(is_there) && self.are_connected(from, *seat))
    }

    pub fn is_up(&self, server: &Server) -> bool {
        server.is_quorum(|id, _| server.silent_for(id, self.now) <= NODE_TIMEOUT)
    }

    /// What the server at `seat` says when it is asked.
    pub fn node(&self, seat: Seat) -> Node {
        let server = self.running(seat).unwrap();
        let process = &server.process;
        let mut peers = server.table.clone();
        for (id, peer) in &mut peers {
            let suspects = |server: &Server| server.silent_for(id, self.now) > NODE_TIMEOUT;
            let agrees = |id: &Id, voter: &Peer| {
                self.reach(seat, id, voter).and_then(|seat| self.running(seat)).is_some_and(suspects)
            };
            peer.silent_for = Duration::from_secs(server.silent_for(id, self.now));
            peer.is_suspect = suspects(server);
            peer.is_failed = peer.is_suspect && server.is_quorum(agrees);
        }
        Node {
            id: server.id.clone(),
            me: peers.remove(&server.id).unwrap(),
            peers,
            is_up: self.is_up(server),
            is_open: process.is_open,
            link: process.link,
            replication_id: process.replication_id.to_string(),
            offset: process.offset,
            behind: process.decision.behind,
            is_fenced: process.decision.fence.is_some(),
            is_volume_full: process.decision.is_volume_full,
            keys: server.data.len() as u64,
            is_moving: process.export.is_some(),
            ..Node::default()
        }
    }

    pub fn start_server(&mut self, seat: Seat) {
        let member = &self.members[&seat];
        let contents = VolumeContents {
            has_data: member.server.is_some(),
            has_nodes_conf: !member.has_lost_nodes_conf,
            has_nodes_conf_copy: !member.has_lost_copy,
        };
        self.start_as(seat, decide::decide_start(contents));
    }

    fn start_as(&mut self, seat: Seat, start: Start) {
        self.note(seat, start);
        self.counter += 1;
        let mut new = Server::new(self.counter.to_string(), seat);
        let old = self.member(seat).server.take().unwrap_or_default();
        let mut server = match start {
            Start::Resume | Start::RestoreNodesConf => old,
            Start::NewNode => new,
            Start::IdentityLost => {
                new.me_mut().slots = old.data.iter().map(|write| write.slot..write.slot + 1).collect();
                new.agent.stored = Stored { is_identity_lost: true, ..Stored::default() };
                Server { data: old.data, synced: old.synced, ..new }
            }
        };
        server.agent = AgentState::new(server.agent.stored.clone());
        let decision = Decision { fence: Some(Fence::Restarted), ..Decision::default() };
        server.process =
            Process { started_at: self.now, replication_id: self.counter, decision, ..Process::default() };
        let member = self.member(seat);
        server.me_mut().address = member.pod.as_ref().unwrap().address;
        member.server = Some(server);
        member.is_running = true;
        member.has_lost_nodes_conf = false;
        member.has_lost_copy = false;
    }

    pub fn shut_down(&mut self, seat: Seat) {
        if self.running(seat).is_none() {
            return;
        }
        let has_saved_everything = decide::has_saved_everything(&self.node(seat));
        let server = self.server(seat);
        server.synced = server.data.clone();
        if has_saved_everything {
            server.agent.stored.in_sync.clear();
        }
    }

    pub fn run_servers(&mut self) {
        for seat in self.live() {
            self.gossip(seat);
        }
        for seat in self.live() {
            self.replicate(seat);
            if self.now.is_multiple_of(2) {
                let server = self.server(seat);
                server.synced = server.data.clone();
            }
        }
        for seat in self.live() {
            self.run_agent(seat);
        }
        for seat in self.live() {
            self.migrate(seat);
        }
    }

    fn run_agent(&mut self, seat: Seat) {
        let node = self.node(seat);
        let now = Duration::from_secs(self.now);
        for (id, peer) in node.siblings() {
            let Some(sibling) = self.reach(seat, id, peer).and_then(|seat| self.running(seat)) else {
                continue;
            };
            let primary = sibling.me().primary.as_ref();
            let answer = Sibling {
                asked_at: now,
                is_primary: primary.is_none(),
                follows_me: primary.is_some_and(|id| sibling.table[id].address == node.me.address),
                is_fenced: sibling.process.decision.fence.is_some(),
                is_candidate: sibling.process.decision.behind.is_some(),
                link: sibling.process.link,
                replication_id: sibling.process.replication_id.to_string(),
                offset: sibling.process.offset,
            };
            self.server(seat).process.siblings.insert(id.clone(), answer);
        }
        let free = if self.now < self.members[&seat].full_until { 0 } else { 1 << 29 };
        let space = self.has_storage.then_some(Space { size: 1 << 30, free, has_reserve: true });
        let Server { agent, process, .. } = self.server(seat);
        let leased_at = process.leased_at.map(Duration::from_secs);
        let observed = Observed { now, node: &node, siblings: &process.siblings, leased_at, space };
        let decision = decide::decide(agent, &observed);
        let previous = std::mem::replace(&mut process.decision, decision.clone());
        if previous.fence != decision.fence || process.started_at == now.as_secs() {
            self.note(seat, decision.fence);
        }
        let Some(action) = decision.action else { return };
        self.note(seat, &action);
        match action {
            Action::Open => self.server(seat).process.is_open = true,
            Action::Elect => self.elect(seat),
            Action::Yield(id) => {
                if let Some(replica) = self.reach(seat, &id, &node.peers[&id]) {
                    self.elect(replica);
                }
            }
            Action::RestartAsNewNode => self.start_as(seat, Start::NewNode),
            Action::Compact => unreachable!("the model has no append-only file"),
        }
    }

    /// A primary votes unless it knows of a later owner of the slots.
    fn has_votes(&self, seat: Seat) -> bool {
        let server = self.running(seat).unwrap();
        let Some(old) = server.me().primary.as_ref().map(|id| &server.table[id]) else { return false };
        let is_later = |peer: &Peer| peer.epoch > old.epoch && peer.slots.overlaps(&old.slots);
        server.is_quorum(|id, peer| {
            let voter = self.reach(seat, id, peer).and_then(|seat| self.running(seat));
            voter.is_some_and(|voter| !voter.me().slots.is_empty() && !voter.table.values().any(is_later))
        })
    }

    fn elect(&mut self, seat: Seat) {
        if self.has_votes(seat) {
            self.promote(seat);
        }
    }

    /// The primary pauses writes until the replica has them all.
    pub fn hand_over(&mut self, seat: Seat) {
        if self.replicate(seat) {
            self.elect(seat);
        }
    }

    pub fn promote(&mut self, seat: Seat) {
        self.counter += 1;
        let replication_id = self.counter;
        let server = self.server(seat);
        let slots = server.table[server.me().primary.as_ref().unwrap()].slots.clone();
        server.claim(&slots);
        server.process.link = Link::Never;
        server.process.replication_id = replication_id;
        self.gossip(seat);
    }

    /// The server at `to` hears from the one at `from`, also of the owners of slots that it has missed.
    pub fn exchange(&mut self, from: Seat, to: Seat) {
        let sender = self.running(from).unwrap();
        let receiver = self.running(to).unwrap();
        let updates = sender.voters().filter(|(id, _)| **id != receiver.id && **id != sender.id);
        let updates = updates.filter_map(|(id, owner)| {
            let known = receiver.table.get(id).filter(|known| known.epoch < owner.epoch)?;
            Some((id.clone(), Peer { address: known.address, ..owner.clone() }))
        });
        let mut news = Vec::from_iter(updates);
        news.push((sender.id.clone(), sender.me().clone()));
        let heard = (sender.id.clone(), self.now);
        let receiver = self.server(to);
        receiver.process.heard_at.extend([heard]);
        for (id, peer) in news {
            receiver.hear(&id, &peer);
        }
    }

    fn gossip(&mut self, seat: Seat) {
        let server = self.running(seat).unwrap();
        let id = server.id.clone();
        let peers = server.table.iter().filter_map(|(id, peer)| self.reach(seat, id, peer));
        for other in Vec::from_iter(peers.filter(|other| *other != seat)) {
            if self.server(other).table.contains_key(&id) {
                self.exchange(seat, other);
            }
            self.exchange(other, seat);
        }
    }

    /// A replica copies whoever has its primary's address and lets it. Returns whether it has caught up.
    fn replicate(&mut self, seat: Seat) -> bool {
        let now = self.now;
        let server = self.running(seat).unwrap();
        let Some(primary) = server.me().primary.as_ref().map(|id| &server.table[id]) else { return false };
        let is_source = |other: &Seat| {
            let allows = |source: &Server| {
                let is_connected = source.me().primary.is_none() || source.process.link == Link::Up;
                source.me().address == primary.address && source.process.is_open && is_connected
            };
            other.shard == seat.shard && *other != seat && self.running(*other).is_some_and(allows)
        };
        let source =
            self.members.keys().copied().find(is_source).filter(|other| self.are_connected(seat, *other));
        let Some(source) = source.and_then(|other| self.running(other)) else {
            // Nothing tells a replica that its primary is cut off.
            let is_cut = primary
                .seat
                .is_some_and(|other| self.members.contains_key(&other) && !self.are_connected(seat, other));
            let process = &mut self.server(seat).process;
            process.link = match process.link {
                Link::Up if is_cut && now - process.last_replicated_at < REPL_TIMEOUT => Link::Up,
                Link::Up => Link::Down(0),
                Link::Down(seconds) => Link::Down(seconds + 1),
                Link::Never => Link::Never,
            };
            return false;
        };
        let is_full_sync = source.process.replication_id != server.process.replication_id;
        let member = &self.members[&seat];
        if now < member.slow_until || is_full_sync && now < member.full_until {
            return false;
        }
        let data = source.data.clone();
        let Process { replication_id, offset, .. } = source.process;
        let server = self.server(seat);
        if is_full_sync {
            server.synced = data.clone();
        }
        server.data = data;
        server.process.replication_id = replication_id;
        server.process.offset = offset;
        server.process.link = Link::Up;
        server.process.last_replicated_at = now;
        true
    }

    /// A migration completes or is undone.
    fn migrate(&mut self, seat: Seat) {
        let Some(Move { to, slots, .. }) = self.server(seat).process.export.take() else { return };
        let giver = self.running(seat).unwrap();
        let takes_writes =
            |server: &Server| server.me().primary.is_none() && server.process.decision.fence.is_none();
        let is_ready =
            self.running(to).is_some_and(|taker| takes_writes(taker) && taker.table.contains_key(&giver.id));
        if !is_ready || giver.me().primary.is_some() || !self.are_connected(seat, to) {
            return;
        }
        let moved = Vec::from_iter(giver.data.iter().filter(|write| slots.contains(write.slot)).copied());
        if self.random.u8(..8) == 0 {
            return;
        }
        self.exchange(seat, to);
        let taker = self.server(to);
        Rc::make_mut(&mut taker.data).extend(moved);
        taker.synced = taker.data.clone();
        taker.process.offset += 1;
        taker.claim(&slots);
        self.gossip(to);
    }
}
