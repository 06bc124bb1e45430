//! Restarting members and letting them go, so that a primary always hands over first.

use std::collections::BTreeMap;

use windvane_stateful::rolling::{self, Member, Turn};

use super::{Awaited, Seat, Shard, Step, View, Volume, Wish, needed};

fn is_due(view: &View, seat: Seat) -> bool {
    let place = view.place(seat);
    !view.refuses_new_pods
        && place.pod.as_ref().is_some_and(|pod| pod.is_outdated || place.volume == Volume::Leaving)
}

/// A shard with no replica borrows one, to hand over to.
pub fn stand_in(wish: &Wish, view: &View) -> Option<Seat> {
    let seat = |shard, number| Seat { shard, number };
    let is_served = |shard| view.serves(seat(shard, 0));
    let is_borrowing = |shard| view.places.contains_key(&seat(shard, 1)) && !is_served(shard);
    let shard = (0..wish.shards)
        .filter(|shard| view.has_slots(*shard))
        .find(|shard| is_due(view, seat(*shard, 0)) || is_borrowing(*shard));
    shard.filter(|_| wish.replicas == 0).map(|shard| seat(shard, 1))
}

/// A replica that is not in step has nothing to wait for, and its settings may be why.
pub fn renew_idle(view: &View) -> Option<Step> {
    let is_idle = |seat: Seat| {
        let head = view.head(seat.shard);
        head.is_some_and(|head| head != seat && view.serves(head)) && !view.serves(seat)
    };
    let mut replicas = view.nodes().filter(|(_, node)| !node.is_primary());
    replicas.find(|(seat, _)| is_due(view, *seat) && is_idle(*seat)).map(|(seat, _)| Step::DeletePod(seat))
}

pub fn retire(wish: &Wish, view: &View) -> Option<Step> {
    let needed = needed(wish, view);
    let mut going = Vec::new();
    for shard in view.shards() {
        let (kept, mut spare): (Vec<_>, Vec<_>) =
            view.seats_of(shard).partition(|seat| needed.contains(seat));
        let is_empty = |seat: &Seat| match view.node(*seat) {
            // Only a node that is in touch knows that its shard has no slots.
            Some(node) => node.is_up && node.keys == 0,
            None => view.is_void(*seat) || has_begun_to_go(view, *seat),
        };
        let is_copied = || needed.iter().filter(|seat| seat.shard == shard).all(|seat| is_whole(view, *seat));
        if kept.is_empty() && !view.has_slots(shard) && spare.iter().all(is_empty) {
            going.append(&mut spare);
        } else if !kept.is_empty() && !spare.is_empty() && is_copied() && view.dissenter().is_none() {
            if spare.iter().any(|seat| view.leads(*seat)) {
                return Some(Step::HandOverTo(kept[0]));
            }
            let is_copy =
                |seat: &Seat| view.node(*seat).is_none_or(|node| !node.is_primary() || node.keys == 0);
            going.extend(spare.into_iter().filter(is_copy));
        }
    }
    going.retain(|seat| !has_begun_to_go(view, *seat));
    (!going.is_empty()).then_some(Step::Retire(going))
}

fn has_begun_to_go(view: &View, seat: Seat) -> bool {
    let place = view.place(seat);
    matches!(place.volume, Volume::Absent | Volume::Leaving)
        && place.pod.as_ref().is_none_or(|pod| pod.is_ending)
}

/// Whether it could be the only copy.
pub fn is_whole(view: &View, seat: Seat) -> bool {
    view.serves(seat) && view.node(seat).is_some_and(|node| !node.is_rewriting && !node.is_volume_full)
}

pub fn roll(wish: &Wish, view: &View) -> Option<Step> {
    let needed = needed(wish, view);
    let turn = |shard: Shard| {
        let member = |seat: &Seat| Member {
            key: *seat,
            is_due: is_due(view, *seat),
            serves: is_whole(view, *seat),
            leads: view.leads(*seat),
        };
        let members = Vec::from_iter(needed.iter().filter(|seat| seat.shard == shard).map(member));
        // One that is alone waits for its stand-in.
        rolling::next(&members).filter(|_| members.len() > 1 || !view.has_slots(shard))
    };
    Some(match (0..wish.shards).find_map(turn)? {
        Turn::Of(seat) => Step::DeletePod(seat),
        Turn::HandOverTo(seat) => Step::HandOverTo(seat),
        Turn::Await(seat) => Step::Wait(Awaited::ToServe(seat)),
    })
}

/// A machine that takes most primaries with it leaves too few to elect new ones.
pub fn spread_primaries(view: &View) -> Option<Step> {
    let host = |seat| view.place(seat).pod.as_ref().map(|pod| &pod.host);
    let mut primaries = BTreeMap::new();
    for head in view.shards().into_iter().filter_map(|shard| view.head(shard)) {
        *primaries.entry(host(head)).or_insert(0) += 1;
    }
    let load = |seat| primaries.get(&host(seat)).copied().unwrap_or(0);
    let is_relief = |seat: &Seat| view.head(seat.shard).is_some_and(|head| load(head) > load(*seat) + 1);
    view.places.keys().copied().find(|seat| is_relief(seat) && is_whole(view, *seat)).map(Step::HandOverTo)
}
