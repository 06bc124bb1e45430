//! Moving slots until the shards are even.

use std::collections::{BTreeMap, BTreeSet};

use super::{Impasse, Node, Seat, Shard, Step, View, Wish};
use crate::slots::{SLOTS, Slots};

/// The most slots in one migration. It is what a failure undoes, and its writes are buffered meanwhile.
const BATCH: u16 = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Move {
    pub from: Seat,
    pub to: Seat,
    pub slots: Slots,
}

/// How many slots a shard should have.
pub fn share(wish: &Wish, shard: Shard) -> u16 {
    let (shards, shard) = (u16::from(wish.shards), u16::from(shard));
    if shard < shards { SLOTS / shards + u16::from(shard < SLOTS % shards) } else { 0 }
}

/// It counts those too whose takers have yet to start.
pub fn left_to_move(wish: &Wish, view: &View) -> u16 {
    let surplus = |(seat, node): (Seat, &Node)| node.me.slots.len().saturating_sub(share(wish, seat.shard));
    view.nodes().map(surplus).fold(0, u16::saturating_add)
}

/// All that is left to move. No node both gives and takes: taking raises its epoch, with which it could
/// win back what it has just given.
fn moves(wish: &Wish, view: &View) -> Vec<Move> {
    let (mut givers, mut takers) = (Vec::new(), Vec::new());
    for (seat, node) in view.nodes().filter(|(_, node)| node.is_primary()) {
        let due = if view.head(seat.shard) == Some(seat) { share(wish, seat.shard) } else { 0 };
        let mut surplus = node.me.slots.clone();
        takers.push((seat, due - surplus.take(due).len()));
        givers.push((seat, surplus));
    }
    let mut moves = Vec::new();
    for (from, surplus) in &mut givers {
        for (to, lack) in &mut takers {
            let slots = surplus.take(*lack);
            *lack -= slots.len();
            moves.extend((!slots.is_empty()).then_some(Move { from: *from, to: *to, slots }));
        }
    }
    moves
}

pub fn next(wish: &Wish, view: &View) -> Option<Step> {
    let mut moves = moves(wish, view);
    if let Some(impasse) = lack_of_room(wish, view, &moves) {
        return relax(view).or(Some(Step::Stuck(impasse)));
    }
    // A giver forks for each migration, and one at a time.
    let mut busy = BTreeSet::new();
    moves.retain(|it| busy.insert(it.from));
    moves.iter_mut().for_each(|it| it.slots = it.slots.take(BATCH));
    (!moves.is_empty()).then_some(Step::Move(moves)).or_else(|| relax(view))
}

fn relax(view: &View) -> Option<Step> {
    view.nodes().find(|(_, node)| node.is_guarded).map(|(seat, _)| Step::Relax(seat))
}

/// A taker that is full would refuse writes, or evict keys.
fn lack_of_room(wish: &Wish, view: &View, moves: &[Move]) -> Option<Impasse> {
    let mut gains = BTreeMap::<Seat, u128>::new();
    for it in moves.iter().filter(|it| it.from.shard >= wish.shards) {
        let giver = view.node(it.from)?;
        let counts = giver.memory.keys_by_slot.iter().filter(|(slot, _)| it.slots.contains(**slot));
        let keys: u128 = counts.map(|(_, keys)| u128::from(*keys)).sum();
        let gain = u128::from(giver.memory.data).saturating_mul(keys) / u128::from(giver.keys.max(1));
        let total = gains.entry(it.to).or_default();
        *total = total.saturating_add(gain);
    }
    gains.into_iter().find_map(|(at, gain)| {
        let memory = &view.node(at)?.memory;
        // A tenth is kept for buffers, and for the error of this estimate.
        let (needed, limit) = (memory.used.saturating_add(u64::try_from(gain).ok()?), memory.limit / 10 * 9);
        (gain > 0 && needed > limit).then_some(Impasse::NoRoom { at, needed, limit })
    })
}

/// A slot that `valkey-cli` was moving when it was cut off has keys at both ends.
pub fn mend_open_slot(view: &View) -> Option<Step> {
    let primaries = view.nodes().filter(|(_, node)| node.is_primary());
    let (at, (&slot, other)) =
        primaries.clone().find_map(|(seat, node)| Some((seat, node.open_slots.first_key_value()?)))?;
    let (from, _) = primaries.clone().find(|(_, node)| node.me.slots.contains(slot))?;
    let mut open =
        primaries.clone().filter(|(seat, node)| *seat != from && node.open_slots.contains_key(&slot));
    let mut named = primaries.clone().filter(|(seat, node)| *seat != from && node.id == *other);
    Some(match open.next().or(named.next()) {
        Some((to, _)) => Step::Finish { slot, from, to },
        None => Step::Close { slot, at },
    })
}
