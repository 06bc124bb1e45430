//! Forming a cluster, and forming it again after whatever has happened to it.

use super::{
    Id, Impasse, Link, Node, Place, Seat, Shard, Step, View, Volume, Wish,
    failover::{self, RESTART},
    resharding::share,
    staleness::may_be_superseded,
};
use crate::slots::Slots;

pub fn next(wish: &Wish, view: &View) -> Option<Step> {
    (view.places.iter().find_map(|(seat, place)| clear_away(view, *seat, place)))
        .or_else(|| meet(view))
        .or_else(|| view.shards().into_iter().find_map(|shard| failover::take_over(wish, view, shard)))
        .or_else(|| view.shards().into_iter().find_map(|shard| follow(view, shard)))
        .or_else(|| forget(wish, view))
        .or_else(|| assign(wish, view))
        .or_else(|| view.shards().into_iter().find_map(|shard| failover::leave_full_volume(view, shard)))
}

pub fn impasse(wish: &Wish, view: &View) -> Option<Impasse> {
    let mut lost = unowned(view).filter(|_| view.has_formed).unwrap_or_default();
    lost = ghosts(view)
        .filter(|id| is_past_saving(view, id))
        .fold(lost, |lost, id| lost.with(&view.slots_of(id)));
    let is_idle = |node: &Node| node.is_primary() && node.me.slots.is_empty();
    let stranger = view.nodes().find(|(_, node)| view.is_stranger(node) || is_idle(node) && node.keys > 0);
    let is_needed = |seat: &Seat| {
        let blocks_shard = has_only_stale_replicas(view, *seat);
        // A deleted PVC stays for as long as its pod does, and a lost node never confirms the end of that pod.
        let is_half_deleted = blocks_shard && view.place(*seat).volume == Volume::Leaving;
        is_half_deleted || (is_stranded(view, *seat) || blocks_shard) && !is_expendable(view, *seat)
    };
    let full = Vec::from_iter(view.nodes().filter(|(_, node)| node.is_volume_full).map(|(seat, _)| seat));
    (Some(lost).filter(|lost| !lost.is_empty() && !wish.recovers).map(Impasse::Lost))
        .or(view.places.keys().copied().find(is_needed).map(Impasse::Unreachable))
        .or(stranger.map(|(seat, _)| Impasse::Stranger(seat)))
        .or((!full.is_empty()).then_some(Impasse::VolumeFull(full)))
}

/// Whether it is a primary on a lost node that no replica can replace.
fn has_only_stale_replicas(view: &View, seat: Seat) -> bool {
    let place = view.place(seat);
    place.node.is_none()
        && place.pod.as_ref().is_some_and(|pod| pod.is_node_lost)
        && owns_slots(view, seat)
        && !view.seats_of(seat.shard).any(|other| failover::is_promotable(view, other))
}

/// Whether any node believes that the member at `seat` has slots.
fn owns_slots(view: &View, seat: Seat) -> bool {
    view.sightings().any(|(_, peer)| peer.seat == Some(seat) && !peer.slots.is_empty())
}

/// Pods and claims that are of no more use as they are.
fn clear_away(view: &View, seat: Seat, place: &Place) -> Option<Step> {
    let is_broken = matches!(place.volume, Volume::Lost | Volume::Mistaken) && place.node.is_none();
    let is_replaced = is_stranded(view, seat) && is_expendable(view, seat);
    if is_broken || is_replaced && place.volume == Volume::Bound {
        return Some(Step::DeleteVolume(seat));
    }
    let pod = place.pod.as_ref()?;
    if is_replaced {
        return Some(Step::AbandonPod(seat));
    }
    // The settings that it cannot start with may have been put right.
    let is_stale = pod.is_outdated || place.volume == Volume::Leaving;
    let is_stopped = is_stale && !pod.is_running && place.node.is_none();
    let is_dead = pod.has_finished || !view.refuses_new_pods && (is_stopped || is_hung(view, seat));
    (is_dead && !pod.is_ending).then_some(Step::DeletePod(seat))
}

/// Whether its container runs on a healthy node and nobody hears from it, as when its memory limit is far too low.
/// A new pod is the remedy, and keeps the volume.
fn is_hung(view: &View, seat: Seat) -> bool {
    let place = view.place(seat);
    let Some(pod) = place.pod.as_ref().filter(|pod| pod.is_running && !pod.is_node_lost) else {
        return false;
    };
    let has_waited = pod.is_outdated && pod.unready_for >= Some(RESTART) || pod.is_overdue && !place.is_busy;
    let keeps_keys = place.volume != Volume::Absent || view.head(seat.shard).is_some() || pod.was_never_ready;
    place.node.is_none() && has_waited && keeps_keys && is_suspect_to_all(view, seat)
}

fn is_suspect_to_all(view: &View, seat: Seat) -> bool {
    view.sightings().all(|(_, peer)| peer.seat != Some(seat) || peer.is_suspect)
}

/// Whether its node has been gone for too long, or its volume keeps it from starting. A member that has never
/// joined, or that fails with settings that no other member runs, is not stranded: a new volume would not help it.
fn is_stranded(view: &View, seat: Seat) -> bool {
    let place = view.place(seat);
    let Some(pod) = place.pod.as_ref().filter(|pod| pod.is_overdue) else { return false };
    let settings_work = !pod.is_outdated
        && view.nodes().any(|(seat, _)| view.place(seat).pod.as_ref().is_some_and(|pod| !pod.is_outdated));
    let has_joined = view.sightings().any(|(_, peer)| peer.seat == Some(seat));
    let is_held_back = place.volume == Volume::Bound && settings_work && has_joined;
    let cannot_start = pod.is_unschedulable || pod.has_crashed;
    !place.is_busy
        && is_suspect_to_all(view, seat)
        && (pod.is_node_lost || pod.is_ending || cannot_start && is_held_back)
}

/// Whether nothing is lost with it that could have come back.
fn is_expendable(view: &View, seat: Seat) -> bool {
    // A primary that has been replaced while it was away does not know, until it is told.
    let is_confirmed = |head| {
        view.node(head).is_some_and(|node| node.is_up && node.is_open) && !may_be_superseded(view, head)
    };
    let has_no_copy = match view.place(seat).volume {
        Volume::Bound => false,
        // A cache that is only cut off still has its keys, and in a majority it still takes writes.
        Volume::Absent => !failover::may_silent_members_serve(view),
        _ => true,
    };
    has_no_copy && view.nodes().next().is_some() || view.head(seat.shard).is_some_and(is_confirmed)
}

/// Nodes find each other by address, and remember the old ones.
fn meet(view: &View) -> Option<Step> {
    let members = view.nodes().filter(|(_, node)| !view.is_stranger(node));
    let mut pairs = Vec::new();
    for (seat, node) in members.clone() {
        for (other, peer) in members.clone().filter(|(other, _)| *other != seat) {
            let address = view.place(other).pod.as_ref().and_then(|pod| pod.address);
            if node.peers.get(&peer.id).is_none_or(|known| known.address != address) {
                pairs.push((seat, other));
            }
        }
    }
    (!pairs.is_empty()).then_some(Step::Meet(pairs))
}

fn follow(view: &View, shard: Shard) -> Option<Step> {
    let head = view.head(shard)?;
    let leader = view.node(head)?;
    view.nodes_of(shard).find_map(|(seat, node)| {
        if seat == head || node.me.primary.as_ref() == Some(&leader.id) {
            let is_fit = || {
                if seat == head {
                    is_fit_to_copy(view, head) && failover::may_resume(view, head)
                } else {
                    node.link == Link::Up
                }
            };
            return (!node.is_open && is_fit()).then_some(Step::Open(seat));
        }
        // Following begins with a flush. Valkey itself turns a deposed primary and its replicas around.
        let is_spare = match &node.me.primary {
            None => node.keys == 0 && node.me.slots.is_empty() && !node.is_moving,
            Some(other) => node.keys == 0 || leader.is_up && view.slots_of(other).is_empty(),
        };
        let knows = node.peers.get(&leader.id).is_some_and(|seen| seen.primary.is_none());
        (is_spare && knows && leader.is_open).then_some(Step::Follow(seat, head))
    })
}

/// An empty primary is not, while another member may have the shard's keys.
fn is_fit_to_copy(view: &View, head: Seat) -> bool {
    // A cluster is up without full coverage, so that alone does not show that other shards have all the slots.
    let is_covered = without_known_owner(view).is_empty();
    let is_drained =
        view.node(head).is_some_and(|node| node.is_up) && is_covered && !view.has_slots(head.shard);
    let has_nothing = |seat| view.node(seat).map_or(view.is_void(seat), |node| node.keys == 0);
    !has_nothing(head) || is_drained || view.seats_of(head.shard).all(has_nothing)
}

fn ghosts(view: &View) -> impl Iterator<Item = &Id> {
    let known = std::collections::BTreeSet::from_iter(view.sightings().map(|(id, _)| id));
    known.into_iter().filter(|id| view.is_ghost(id))
}

/// Whether a ghost has slots that nobody else has, or has a copy of.
fn is_past_saving(view: &View, id: &Id) -> bool {
    let others = view.sightings().filter(|(other, peer)| *other != id && !peer.slots.is_empty());
    let elsewhere =
        Slots::from_iter(others.filter(|(other, _)| !view.is_ghost(other)).map(|(_, it)| &it.slots));
    let shard = view.last_seat(id).map(|seat| seat.shard);
    let may_have_copy = |seat: &Seat| match view.node(*seat) {
        Some(node) => node.is_copy() && (shard.is_some() || node.me.primary.as_ref() == Some(id)),
        None => !view.is_void(*seat),
    };
    let mut kin = view.places.keys().filter(|seat| shard.is_none_or(|shard| shard == seat.shard));
    !view.slots_of(id).without(&elsewhere).is_empty() && !kin.any(may_have_copy)
}

fn forget(wish: &Wish, view: &View) -> Option<Step> {
    let is_followed = |id| view.nodes().any(|(_, node)| node.me.primary.as_ref() == Some(id));
    // Whoever has missed an epoch may hold to a ghost against its heir for ever.
    let is_succeeded = |id| {
        let shard = view.last_seat(id).map(|seat| seat.shard);
        let shard = shard.filter(|shard| view.seats_of(*shard).all(|seat| view.is_accounted_for(seat)));
        let heir = shard.and_then(|shard| view.node(view.head(shard)?));
        view.slots_of(id).without(&heir.map(|heir| heir.me.slots.clone()).unwrap_or_default()).is_empty()
    };
    let may_go = |id| is_succeeded(id) || (wish.recovers || !view.has_formed) && is_past_saving(view, id);
    ghosts(view).find(|id| !is_followed(id) && may_go(id)).cloned().map(Step::Forget)
}

/// The slots that nobody has. `None` while someone who does not answer might.
fn unowned(view: &View) -> Option<Slots> {
    let is_known =
        view.nodes().next().is_some() && view.places.keys().all(|seat| view.is_accounted_for(*seat));
    is_known.then(|| without_known_owner(view))
}

/// The slots for which no member that answers knows an owner.
fn without_known_owner(view: &View) -> Slots {
    Slots::all().without(&view.sightings().map(|(_, peer)| &peer.slots).collect())
}

fn assign(wish: &Wish, view: &View) -> Option<Step> {
    let mut free = unowned(view).filter(|_| wish.recovers || !view.has_formed)?;
    let mut grants = Vec::new();
    for shard in 0..wish.shards {
        let head = view.head(shard)?;
        let slots = free.take(share(wish, shard).saturating_sub(view.node(head)?.me.slots.len()));
        grants.extend((!slots.is_empty()).then_some((head, slots)));
    }
    (!grants.is_empty()).then_some(Step::Assign(grants))
}
