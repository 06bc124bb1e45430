//! When the operator moves a shard's primary, and when it lets a restarted primary resume.

use super::{
    Id, Link, Node, Peer, Seat, Shard, Step, View, Wish,
    staleness::{is_recorded_stale, may_be_superseded},
    upkeep::is_whole,
};

/// In seconds. A primary that is only restarting is back before this.
pub const RESTART: u64 = 20;
/// In seconds: how much later than its replica Kubernetes may notice that a primary's node is gone.
const NOTICE: u64 = 90;

/// Promotes a replica where the members cannot elect one: an election needs the votes of most primaries, and a
/// replica that has been in sync since it started.
pub fn take_over(wish: &Wish, view: &View, shard: Shard) -> Option<Step> {
    if view.head(shard).is_some() {
        return None;
    }
    let replicas = view.nodes_of(shard).filter(|(_, node)| !node.is_primary());
    let replicas = replicas.filter(|(_, node)| node.is_copy() || wish.recovers || !view.has_formed);
    let (seat, replica) = replicas.max_by_key(|(seat, node)| {
        let is_recent = (is_promotable(view, *seat), !is_recorded_stale(view, *seat));
        (node.keys > 0, node.is_copy(), is_recent, node.offset, node.keys)
    })?;
    let (old_id, old_primary) = replica.primary()?;
    // Another member of the shard may have been elected already, and have later writes.
    let mut rivals = view.sightings().filter(|(id, peer)| *id != old_id && peer.epoch > old_primary.epoch);
    if rivals.any(|(_, peer)| peer.slots.overlaps(&old_primary.slots)) {
        return None;
    }

    let old_seat = view.last_seat(old_id);
    let is_due = if view.is_ghost(old_id) {
        let mut others = view.seats_of(shard).filter(|other| Some(*other) != old_seat);
        let is_best = others.all(|other| view.is_accounted_for(other));
        is_best || is_promotable(view, seat) && old_primary.is_suspect && !may_silent_members_serve(view)
    } else {
        is_promotable(view, seat) && has_stopped(view, replica, old_id, old_primary)
    };
    is_due.then_some(Step::TakeOver(seat))
}

/// Whether a replica is recent enough to replace a primary whose volume may come back.
pub fn is_promotable(view: &View, seat: Seat) -> bool {
    let Some(node) = view.node(seat).filter(|_| !is_recorded_stale(view, seat)) else { return false };
    let Some((id, primary)) = node.primary() else { return false };
    if node.me.has_fencing && !primary.slots.is_empty() {
        // A replica that was cut off while its primary took slots knows nothing of them.
        return node.behind.is_some() && view.slots_of(id).without(&primary.slots).is_empty();
    }
    match node.link {
        Link::Up => true,
        Link::Down(seconds) => seconds <= unready_for(view, id).unwrap_or(0) + NOTICE,
        Link::Never => false,
    }
}

/// Whether the primary of `replica` is out of touch, and takes no more writes even if it still runs.
fn has_stopped(view: &View, replica: &Node, id: &Id, primary: &Peer) -> bool {
    let is_silent = view
        .last_seat(id)
        .map(|seat| view.place(seat))
        .is_some_and(|place| place.node.is_none() && !place.is_busy);
    let is_suspect = view.sightings().all(|(seen, peer)| seen != id || peer.is_suspect);
    let is_long_unready = unready_for(view, id) >= Some(RESTART);
    if !is_silent || !is_suspect {
        return false;
    }
    // The agent of release 0.1.0 fences nothing, and a shard without slots takes no writes.
    if !primary.has_fencing || primary.slots.is_empty() {
        return is_long_unready;
    }
    if may_silent_members_serve(view) {
        return false;
    }
    if !replica.me.has_fencing {
        return is_long_unready;
    }
    // If the replicas can hold an election, the operator must not promote a second one meanwhile.
    let voters = view.nodes().filter(|(_, node)| !node.me.slots.is_empty()).count();
    let timing = replica.timing;
    let wait = if voters >= replica.quorum() { timing.election_window() } else { timing.takeover_after() };
    replica.behind > Some(wait)
}

/// Whether the members that do not answer are a majority, which goes on taking writes if it is only cut off.
pub fn may_silent_members_serve(view: &View) -> bool {
    let silent = view.places.values().filter(|place| place.node.is_none() && !place.is_busy);
    let running = silent.filter(|place| place.pod.as_ref().is_some_and(|pod| pod.is_running)).count();
    running * 2 > view.places.len()
}

/// For how many seconds the pod of a node that does not answer has been unready.
fn unready_for(view: &View, id: &Id) -> Option<u64> {
    let place = view.place(view.last_seat(id)?);
    place.pod.as_ref().filter(|_| place.node.is_none() && !place.is_busy)?.unready_for
}

/// Whether a primary that has restarted may be opened, after which its replicas drop whatever it has lost.
///
/// Its agent decides that by itself if the replicas answer. The operator ends the wait for those that do not.
pub fn may_resume(view: &View, head: Seat) -> bool {
    let Some(node) = view.node(head).filter(|node| !node.me.slots.is_empty()) else { return true };
    if node.peers.is_empty() {
        // It may have lost its `nodes.conf`, and any member that does not answer may have its slots.
        return view.places.keys().all(|seat| view.is_accounted_for(*seat));
    }
    let has_no_more = |seat: Seat| match view.node(seat) {
        _ if seat == head || is_recorded_stale(view, seat) || view.is_void(seat) => true,
        Some(replica) => replica.behind.is_none() && replica.me.slots.is_empty(),
        None => view.place(seat).pod.as_ref().is_some_and(|pod| pod.is_overdue),
    };
    !may_be_superseded(view, head) && view.seats_of(head.shard).all(has_no_more)
}

/// A primary whose volume is full hands over to a replica that has room.
pub fn leave_full_volume(view: &View, shard: Shard) -> Option<Step> {
    let head = view.head(shard).filter(|head| view.leads(*head) && view.serves(*head))?;
    view.node(head).filter(|node| node.is_volume_full)?;
    view.seats_of(shard).find(|seat| is_whole(view, *seat)).map(Step::HandOverTo)
}
