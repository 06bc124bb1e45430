//! The next safe step, from what is wished and what is seen. All that could lose a key is decided here.
//!
//! [`healing`] goes ahead whatever else is wrong. [`upkeep`] and [`resharding`] disturb a cluster, and so
//! wait until it is whole and of one mind.

mod failover;
mod healing;
mod resharding;
mod staleness;
#[cfg(test)]
mod tests;
mod upkeep;
mod view;

use std::collections::BTreeSet;

pub use resharding::{Move, left_to_move};
pub use staleness::{StaleMembers, StaleRecord, lease_holders, stale_record};
pub use view::*;

use crate::slots::Slots;

#[derive(Clone, Copy, Debug)]
pub struct Wish {
    pub shards: u8,
    pub replicas: u8,
    /// Whether slots whose keys are lost may be served empty.
    pub recovers: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Tell each first one where the second is.
    Meet(Vec<(Seat, Seat)>),
    /// Let the replicas of its shard copy it.
    Open(Seat),
    /// Make the first a replica of the second.
    Follow(Seat, Seat),
    /// Give out slots that nobody has.
    Assign(Vec<(Seat, Slots)>),
    /// Make a replica the primary, without the old one's help.
    TakeOver(Seat),
    /// The same with it, so that no write is lost.
    HandOverTo(Seat),
    Forget(Id),
    Move(Vec<Move>),
    /// Undo the settings that it has had for taking slots.
    Relax(Seat),
    /// Complete a migration of the older kind.
    Finish {
        slot: u16,
        from: Seat,
        to: Seat,
    },
    /// Clear what is left of one.
    Close {
        slot: u16,
        at: Seat,
    },
    DeletePod(Seat),
    /// Delete a pod whose machine does not confirm it.
    AbandonPod(Seat),
    DeleteVolume(Seat),
    /// Delete the volumes and the pods of members that are not needed.
    Retire(Vec<Seat>),
    Wait(Awaited),
    Stuck(Impasse),
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Awaited {
    ToServe(Seat),
    ToAgree(Seat),
    ToGo(Seat),
    Moves,
}

/// What only a user can end.
#[derive(Clone, Debug, PartialEq)]
pub enum Impasse {
    /// No copy of these is left.
    Lost(Slots),
    /// The best copy of a shard is on a machine that is gone.
    Unreachable(Seat),
    /// It has keys that joining its shard would delete.
    Stranger(Seat),
    /// These members have no room left on their volumes.
    VolumeFull(Vec<Seat>),
    /// This primary answers writes with an error, as it does when it has reached `maxmemory`.
    WritesRefused(Seat),
    NoRoom {
        at: Seat,
        needed: u64,
        limit: u64,
    },
}

impl Wish {
    fn seats_of(&self, shard: Shard) -> impl Iterator<Item = Seat> + use<> {
        (0..=self.replicas).map(move |number| Seat { shard, number })
    }

    fn wants(&self, seat: Seat) -> bool {
        seat.shard < self.shards && seat.number <= self.replicas
    }
}

/// The members that are needed now.
fn needed(wish: &Wish, view: &View) -> BTreeSet<Seat> {
    let draining = view.shards().into_iter().filter(|shard| view.has_slots(*shard));
    let seats = (0..wish.shards).chain(draining).flat_map(|shard| wish.seats_of(shard));
    seats.chain(upkeep::stand_in(wish, view)).collect()
}

/// The seats that should have a pod and a claim. Whatever has a volume is heard before it goes.
pub fn seats(wish: &Wish, view: &View) -> BTreeSet<Seat> {
    let with_data = view.places.keys().filter(|seat| view.place(**seat).volume == Volume::Bound);
    let mut seats = needed(wish, view);
    seats.extend(with_data);
    seats.retain(|seat| {
        !matches!(view.place(*seat).volume, Volume::Leaving | Volume::Lost | Volume::Mistaken)
    });
    seats
}

pub fn next(wish: &Wish, view: &View) -> Step {
    let awaited = || {
        let is_fenced = |seat| view.leads(seat) && view.node(seat).is_some_and(|node| node.is_fenced);
        let absent = needed(wish, view).into_iter().filter(|seat| !view.serves(*seat) || is_fenced(*seat));
        // A member that does not answer is usually the reason why the others do not serve.
        absent.min_by_key(|seat| view.node(*seat).is_some()).map(|seat| Step::Wait(Awaited::ToServe(seat)))
    };
    let leftover = || view.places.keys().find(|seat| !wish.wants(**seat));
    let refusing = || view.nodes().find(|(_, node)| node.write_refusal.is_some());
    healing::next(wish, view)
        .or_else(|| view.nodes().any(|(_, node)| node.is_moving).then_some(Step::Wait(Awaited::Moves)))
        .or_else(|| upkeep::renew_idle(view))
        .or_else(|| upkeep::retire(wish, view))
        .or_else(|| healing::impasse(wish, view).map(Step::Stuck))
        .or_else(awaited)
        .or_else(|| view.dissenter().map(|seat| Step::Wait(Awaited::ToAgree(seat))))
        .or_else(|| resharding::mend_open_slot(view))
        .or_else(|| upkeep::roll(wish, view))
        .or_else(|| resharding::next(wish, view))
        .or_else(|| leftover().map(|seat| Step::Wait(Awaited::ToGo(*seat))))
        .or_else(|| upkeep::spread_primaries(view))
        // This comes last, because new settings or more shards are the remedy.
        .or_else(|| refusing().map(|(seat, _)| Step::Stuck(Impasse::WritesRefused(seat))))
        .unwrap_or(Step::Done)
}
