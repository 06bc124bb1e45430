//! The log lines from which an admin can explain a failover or a deletion later.

use windvane::tracing::info;

use crate::{
    objects::Objects,
    plan::{Seat, Shard, Step, View, Wish},
    primaries::Change,
};

/// Logs a step that can destroy data or move a primary, with what was seen of the shards that it affects.
pub fn step(objects: &Objects, wish: &Wish, view: &View, step: &Step, message: &str) {
    let shards = match step {
        Step::Open(seat)
        | Step::Follow(seat, _)
        | Step::TakeOver(seat)
        | Step::HandOverTo(seat)
        | Step::DeletePod(seat)
        | Step::AbandonPod(seat)
        | Step::DeleteVolume(seat) => vec![seat.shard],
        Step::Retire(seats) => seats.iter().map(|seat| seat.shard).collect(),
        Step::Move(moves) => moves.iter().flat_map(|one| [one.from.shard, one.to.shard]).collect(),
        Step::Finish { from, to, .. } => vec![from.shard, to.shard],
        Step::Assign(_) | Step::Forget(_) => view.shards().into_iter().collect(),
        Step::Meet(_) | Step::Relax(_) | Step::Close { .. } | Step::Wait(_) | Step::Stuck(_) | Step::Done => {
            return;
        }
    };
    let answering = format!("{} of {}", view.nodes().count(), view.places.len());
    info!(?step, ?wish, answering, stale = ?view.stale, members = members(objects, view, &shards), "{message}");
}

pub fn change(objects: &Objects, view: &View, change: &Change) {
    let from = objects.member(change.from);
    let to = objects.member(change.to);
    let members = members(objects, view, &[change.to.shard]);
    info!(from, to, cause = %change.cause, members, "the primary has changed");
}

/// Describes each member of these shards.
pub fn members(objects: &Objects, view: &View, shards: &[Shard]) -> String {
    let describe = |seat: &Seat| {
        let place = view.place(*seat);
        let silence = if place.is_busy { "refuses commands" } else { "does not answer" };
        let node = place.node.as_ref().map_or(silence.to_owned(), |node| node.summary());
        format!("{}: {node}, PVC {:?}, {:?}", objects.member(*seat), place.volume, place.pod)
    };
    Vec::from_iter(view.places.keys().filter(|seat| shards.contains(&seat.shard)).map(describe)).join("; ")
}
