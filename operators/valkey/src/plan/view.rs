//! A cluster as one plain value, and the questions that are asked of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

pub use windvane_stateful::volume::ClaimState as Volume;

use super::StaleRecord;
use crate::{
    slots::Slots,
    timing::{MAX_LAG, Timing},
};

pub type Shard = u8;
pub type Id = String;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seat {
    pub shard: Shard,
    pub number: u8,
}

#[derive(Clone, Debug, Default)]
pub struct View {
    /// Every seat that has a pod or a volume.
    pub places: BTreeMap<Seat, Place>,
    /// Whether all slots have ever been served.
    pub has_formed: bool,
    pub stale: StaleRecord,
    /// Whether the API server would refuse a pod with the current spec. No pod is then deleted in order to be updated.
    pub refuses_new_pods: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Place {
    pub volume: Volume,
    pub pod: Option<Pod>,
    /// If it answers, and its pod is not on its way out.
    pub node: Option<Node>,
    /// Whether it has answered with a refusal, as it does while it loads its data.
    pub is_busy: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub address: Option<IpAddr>,
    /// The machine that it is on.
    pub host: String,
    pub is_outdated: bool,
    /// By its machine's last word.
    pub is_running: bool,
    /// Whether its node has stopped reporting to Kubernetes.
    pub is_node_lost: bool,
    /// Whether it cannot be scheduled, for another reason than its resource requests.
    pub is_unschedulable: bool,
    pub is_ending: bool,
    pub has_finished: bool,
    /// Whether Valkey has exited by itself, and was not killed for lack of memory.
    pub has_crashed: bool,
    /// Whether it has not been ready since it was created, and so has never served.
    pub was_never_ready: bool,
    /// In seconds. `None` while it is ready.
    pub unready_for: Option<u64>,
    /// Not ready for longer than the cluster's patience.
    pub is_overdue: bool,
}

/// What a running Valkey says.
#[derive(Clone, Debug, Default)]
pub struct Node {
    pub id: Id,
    pub me: Peer,
    pub peers: BTreeMap<Id, Peer>,
    /// Its `cluster_state`.
    pub is_up: bool,
    /// Whether it lets the replicas of its shard copy it. A replica does only once it has been in step.
    pub is_open: bool,
    pub link: Link,
    pub replication_id: String,
    pub offset: u64,
    /// How long ago a replica last had every write of its primary, or `None` if its agent finds it stale.
    /// It means nothing without [`Peer::has_fencing`].
    pub behind: Option<Duration>,
    pub timing: Timing,
    /// Whether its agent makes it refuse writes.
    pub is_fenced: bool,
    /// The error with which a primary would answer a write.
    pub write_refusal: Option<String>,
    /// Whether its latest write to the append-only file has failed.
    pub has_disk_error: bool,
    /// Whether it has a disk error, or its agent reports that there is no room left.
    pub is_volume_full: bool,
    /// The size of the append-only file in bytes, now and after its latest rewrite.
    pub aof_size: u64,
    pub aof_base_size: u64,
    pub keys: u64,
    /// Whether it is writing its log anew. After a full copy, its volume is not whole until then.
    pub is_rewriting: bool,
    /// Whether an atomic migration from it or to it is under way.
    pub is_moving: bool,
    /// Whether it still has the settings for taking slots.
    pub is_guarded: bool,
    /// Slots that a migration of the older kind has left open, and the node at the other end of each.
    pub open_slots: BTreeMap<u16, Id>,
    pub memory: Memory,
}

/// A node, as some node sees it.
#[derive(Clone, Debug, Default)]
pub struct Peer {
    /// Unknown until the two have spoken.
    pub seat: Option<Seat>,
    pub address: Option<IpAddr>,
    /// Whom it is a replica of.
    pub primary: Option<Id>,
    pub slots: Slots,
    pub epoch: u64,
    /// Whether it has been silent for `cluster-node-timeout`.
    pub is_suspect: bool,
    /// Whether most primaries agree on that.
    pub is_failed: bool,
    /// How long ago it last answered on the cluster bus.
    pub silent_for: Duration,
    /// Whether its agent fences it and measures its lag. The agent of release 0.1.0 does neither.
    pub has_fencing: bool,
}

/// A replica's connection to its primary.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Link {
    Up,
    /// For so many seconds.
    Down(u64),
    /// It has had none since it started.
    #[default]
    Never,
}

/// In bytes.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    pub used: u64,
    /// The part of that which is keys and values.
    pub data: u64,
    pub limit: u64,
    /// How many keys each slot has. It is asked only of a shard that is to go.
    pub keys_by_slot: BTreeMap<u16, u64>,
}

impl Node {
    pub fn is_primary(&self) -> bool {
        self.me.primary.is_none()
    }

    /// Whether it is a replica that has ever had its shard's keys.
    pub fn is_copy(&self) -> bool {
        !self.is_primary() && (self.is_open || self.keys > 0 || self.link != Link::Never)
    }

    /// Whether it is a replica that has all but the latest writes.
    pub fn is_in_sync(&self) -> bool {
        let lag = match self.link {
            _ if self.me.has_fencing => self.behind,
            Link::Up => Some(Duration::ZERO),
            Link::Down(seconds) => Some(Duration::from_secs(seconds)),
            Link::Never => None,
        };
        !self.is_primary() && lag.is_some_and(|lag| lag < MAX_LAG)
    }

    /// The node that it is a replica of.
    pub fn primary(&self) -> Option<(&Id, &Peer)> {
        self.peers.get_key_value(self.me.primary.as_ref()?)
    }

    /// The other members of its shard.
    pub fn siblings(&self) -> impl Iterator<Item = (&Id, &Peer)> {
        let shard = self.me.seat.map(|seat| seat.shard);
        self.peers.iter().filter(move |(id, peer)| {
            peer.seat.is_some_and(|seat| Some(seat.shard) == shard)
                || peer.primary.as_ref() == Some(&self.id)
                || self.me.primary.as_ref() == Some(id)
        })
    }

    /// How many votes elect a replica. Each primary with slots has one.
    pub fn quorum(&self) -> usize {
        self.table().filter(|(_, peer)| !peer.slots.is_empty()).count() / 2 + 1
    }

    /// The facts that decisions rest on, for the log.
    pub fn summary(&self) -> String {
        let role = match self.primary() {
            Some((id, primary)) => format!(
                "replica of {id} (silent for {:.1?}, suspect {}, failed {}), link {:?}, behind {:?}",
                primary.silent_for, primary.is_suspect, primary.is_failed, self.link, self.behind
            ),
            None => format!("primary of {} slots, fenced {}", self.me.slots.len(), self.is_fenced),
        };
        format!(
            "{} {role}, epoch {}, offset {}, {} keys, open {}, cluster up {}, volume full {}",
            self.id, self.me.epoch, self.offset, self.keys, self.is_open, self.is_up, self.is_volume_full
        )
    }

    /// All that it knows, itself too.
    pub fn table(&self) -> impl Iterator<Item = (&Id, &Peer)> {
        self.peers.iter().chain([(&self.id, &self.me)])
    }

    fn owners(&self) -> BTreeMap<&Id, &Slots> {
        self.table().map(|(id, peer)| (id, &peer.slots)).filter(|(_, slots)| !slots.is_empty()).collect()
    }
}

impl View {
    pub fn place(&self, seat: Seat) -> &Place {
        static VACANT: Place = Place { volume: Volume::Absent, pod: None, node: None, is_busy: false };
        self.places.get(&seat).unwrap_or(&VACANT)
    }

    pub fn node(&self, seat: Seat) -> Option<&Node> {
        self.place(seat).node.as_ref()
    }

    /// Those that answer.
    pub fn nodes(&self) -> impl Iterator<Item = (Seat, &Node)> + Clone {
        self.places.iter().filter_map(|(seat, place)| Some((*seat, place.node.as_ref()?)))
    }

    pub fn nodes_of(&self, shard: Shard) -> impl Iterator<Item = (Seat, &Node)> + Clone {
        self.nodes().filter(move |(seat, _)| seat.shard == shard)
    }

    pub fn seats_of(&self, shard: Shard) -> impl Iterator<Item = Seat> {
        self.places.keys().copied().filter(move |seat| seat.shard == shard)
    }

    pub fn shards(&self) -> BTreeSet<Shard> {
        self.places.keys().map(|seat| seat.shard).collect()
    }

    pub fn seat_of(&self, id: &Id) -> Option<Seat> {
        self.nodes().find(|(_, node)| node.id == *id).map(|(seat, _)| seat)
    }

    /// Every node's word on every node.
    pub fn sightings(&self) -> impl Iterator<Item = (&Id, &Peer)> {
        self.nodes().flat_map(|(_, node)| node.table())
    }

    /// The slots that anyone believes it to have.
    pub fn slots_of(&self, id: &Id) -> Slots {
        self.sightings().filter(|(seen, _)| *seen == id).map(|(_, peer)| &peer.slots).collect()
    }

    /// Whether anyone believes that one of the shard's members has slots.
    ///
    /// A node's hostname says which member it is, and the others can lose that hostname if the node restarts and ends
    /// at once. Such a node may have been in any shard, so it counts for all of them until it has been replaced.
    pub fn has_slots(&self, shard: Shard) -> bool {
        let mut owners = self.sightings().filter(|(_, peer)| !peer.slots.is_empty());
        owners
            .any(|(id, peer)| peer.seat.or_else(|| self.last_seat(id)).is_none_or(|seat| seat.shard == shard))
    }

    /// Where a node that does not answer was last seen.
    pub fn last_seat(&self, id: &Id) -> Option<Seat> {
        self.sightings().filter(|(seen, _)| *seen == id).find_map(|(_, peer)| peer.seat)
    }

    /// Whether the seat is *known* to hold nothing. Silence is not knowledge.
    pub fn is_void(&self, seat: Seat) -> bool {
        let place = self.place(seat);
        let may_run = place.pod.as_ref().is_some_and(|pod| pod.is_running || pod.address.is_some());
        match place.volume {
            Volume::Bound => false,
            Volume::Unbound | Volume::Mistaken => place.node.is_none(),
            Volume::Absent | Volume::Lost | Volume::Leaving => !may_run,
        }
    }

    /// Whether what the seat holds is known.
    pub fn is_accounted_for(&self, seat: Seat) -> bool {
        self.node(seat).is_some() || self.is_void(seat)
    }

    /// Whether a node can never come back.
    pub fn is_ghost(&self, id: &Id) -> bool {
        self.seat_of(id).is_none()
            && match self.last_seat(id) {
                Some(seat) => self.is_accounted_for(seat),
                None => self.places.keys().all(|seat| self.is_accounted_for(*seat)),
            }
    }

    /// Whether it has keys and has forgotten its cluster. On meeting the others it would delete those keys.
    pub fn is_stranger(&self, node: &Node) -> bool {
        node.keys > 0
            && node.peers.is_empty()
            && self.sightings().any(|(id, peer)| *id != node.id && peer.slots.overlaps(&node.me.slots))
    }

    /// The primary that the rest of the shard should follow. `None` while one that does not answer has its slots.
    pub fn head(&self, shard: Shard) -> Option<Seat> {
        let primaries = self.nodes_of(shard).filter(|(_, node)| node.is_primary() && !self.is_stranger(node));
        let owners = primaries.clone().filter(|(_, node)| !node.me.slots.is_empty());
        if let Some((seat, _)) = owners.max_by_key(|(_, node)| node.me.epoch) {
            return Some(seat);
        }
        let is_followed = |id| self.nodes_of(shard).any(|(_, node)| node.me.primary.as_ref() == Some(id));
        // Valkey too makes the lower epoch of an empty shard follow the higher.
        let first = primaries.max_by_key(|(_, node)| (is_followed(&node.id), node.me.epoch));
        first.map(|(seat, _)| seat).filter(|_| !self.has_slots(shard))
    }

    /// Whether it is a head with something to hand over.
    pub fn leads(&self, seat: Seat) -> bool {
        self.head(seat.shard) == Some(seat) && self.has_slots(seat.shard)
    }

    /// Whether it is its shard's head, or is in step with that.
    pub fn serves(&self, seat: Seat) -> bool {
        let Some((node, head)) = self.node(seat).zip(self.head(seat.shard)) else { return false };
        let follows = node.link == Link::Up
            && node.is_in_sync()
            && node.me.primary.as_ref() == self.node(head).map(|head| &head.id);
        node.is_up && node.is_open && (seat == head || follows)
    }

    /// A node that sees the cluster otherwise than the rest, or than it is.
    pub fn dissenter(&self) -> Option<Seat> {
        let members = self.nodes().filter(|(_, node)| !self.is_stranger(node));
        let first = members.clone().next()?.1.owners();
        let is_right = |node: &Node, other: &Node| {
            let seen = node.peers.get(&other.id);
            // One of two with the same epoch is about to raise it, and could so win back a slot that it gave away.
            let collides = node.is_primary() && other.is_primary() && node.me.epoch == other.me.epoch;
            node.id == other.id
                || !collides && seen.is_some_and(|seen| !seen.is_suspect && seen.primary == other.me.primary)
        };
        let dissents = |node: &Node| {
            !node.is_up || node.owners() != first || !members.clone().all(|(_, other)| is_right(node, other))
        };
        members.clone().find(|(_, node)| dissents(node)).map(|(seat, _)| seat)
    }
}
