//! Which members have missed writes, and which primaries may go on without them.
//!
//! A primary that is out of touch with its replicas takes writes only while the operator renews its lease. Before it
//! does so, the operator records those replicas as stale. A stale member is not promoted, and a stale former primary
//! gets no lease, for as long as a member with later writes may come back.

use std::collections::{BTreeMap, BTreeSet};

use windvane::serde::{Deserialize, Serialize};

use super::{Seat, Shard, Step, View};

/// The stale members of each shard that has any.
pub type StaleRecord = BTreeMap<Shard, StaleMembers>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(crate = "windvane::serde")]
pub struct StaleMembers {
    /// The config epoch of the shard's primary at the time. A member with a higher one has been elected since.
    pub epoch: u64,
    /// The members' numbers within the shard.
    pub members: BTreeSet<u8>,
}

/// The record that must be stored before `step` is taken, and before any lease is renewed.
pub fn stale_record(view: &View, step: &Step) -> StaleRecord {
    let mut record = view.stale.clone();
    record.retain(|shard, _| view.seats_of(*shard).next().is_some());
    for head in lease_holders(view) {
        let Some(primary) = view.node(head) else { continue };
        let is_stale = |seat: &Seat| {
            *seat != head && view.node(*seat).map_or(!view.is_void(*seat), |node| !node.is_in_sync())
        };
        let members = view.seats_of(head.shard).filter(is_stale).map(|seat| seat.number).collect();
        record.insert(head.shard, StaleMembers { epoch: primary.me.epoch, members });
    }
    if let Step::TakeOver(seat) = step
        && let Some((_, old_primary)) = view.node(*seat).and_then(|node| node.primary())
        && let Some(old_seat) = old_primary.seat
    {
        let stale = record.entry(seat.shard).or_default();
        stale.epoch = stale.epoch.max(old_primary.epoch);
        stale.members.insert(old_seat.number);
    }
    record.retain(|_, stale| !stale.members.is_empty());
    record
}

/// The primaries that may take writes without their replicas.
pub fn lease_holders(view: &View) -> Vec<Seat> {
    let heads = view.shards().into_iter().filter_map(|shard| view.head(shard));
    let is_serving =
        |seat: &Seat| view.node(*seat).is_some_and(|node| node.is_open && !node.me.slots.is_empty());
    heads.filter(|head| is_serving(head) && !may_be_superseded(view, *head)).collect()
}

pub fn is_recorded_stale(view: &View, seat: Seat) -> bool {
    view.stale.get(&seat.shard).is_some_and(|stale| stale.members.contains(&seat.number))
}

/// Whether a member that calls itself the primary may have been replaced by one that does not answer now.
pub fn may_be_superseded(view: &View, head: Seat) -> bool {
    let Some(node) = view.node(head) else { return true };
    let has_rival = view.sightings().any(|(id, peer)| {
        *id != node.id
            && peer.epoch > node.me.epoch
            && peer.slots.overlaps(&node.me.slots)
            && !view.is_ghost(id)
    });
    let was_replaced = is_recorded_stale(view, head) && node.me.epoch <= view.stale[&head.shard].epoch;
    has_rival || was_replaced && !view.seats_of(head.shard).all(|seat| view.is_accounted_for(seat))
}
