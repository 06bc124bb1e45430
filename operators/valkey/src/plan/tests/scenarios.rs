//! Particular faults in the model, each with its exact outcome.

use std::time::Duration;

use super::{faults::Fault, world::World};
use crate::{
    plan::{resharding::share, *},
    slots::SLOTS,
};

/// Longer than any test.
const FOR_GOOD: u64 = 10_000;

impl World {
    /// The primary of shard 0, and its replica.
    fn pair(&self) -> (Seat, Seat) {
        let primary = self.view().head(0).unwrap();
        (primary, Seat { shard: 0, number: u8::from(primary.number == 0) })
    }

    fn host(&self, seat: Seat) -> usize {
        self.members[&seat].host.unwrap()
    }

    fn writer(&self) -> Option<Seat> {
        self.writers().get(&0).copied()
    }
}

#[test]
fn a_primary_that_restarts_after_a_power_cut_yields_to_its_replica_without_the_operator() {
    for (shards, seed) in (1..=3).flat_map(|shards| (0..4).map(move |seed| (shards, seed))) {
        let mut world = World::formed(shards, 1, true, seed);
        let (primary, replica) = world.pair();
        // The replica is then a write ahead of the primary's volume.
        world.run(1 + world.now % 2);
        world.tick();
        let replicated = world.server(replica).data.clone();
        world.suffer(Fault::OperatorDown(30));
        world.suffer(Fault::PowerCut(world.host(primary), 2));
        world.member(primary).has_lost_nodes_conf = true;
        world.run(25);
        assert_eq!(world.writer(), Some(replica));
        assert!(world.server(replica).data.is_superset(&replicated));
        assert_eq!(world.settle(), Step::Done);
    }
}

#[test]
fn a_restarted_primary_waits_for_a_silent_replica_that_was_in_sync() {
    let mut world = World::formed(1, 1, true, 0);
    let (primary, replica) = world.pair();
    world.suffer(Fault::Partition(world.host(replica), 30));
    world.suffer(Fault::PowerCut(world.host(primary), 2));
    world.run(29);
    assert_eq!(world.writer(), None);
    assert_eq!(world.settle(), Step::Done);
    assert_eq!(world.writer(), Some(replica));
}

#[test]
fn a_primary_that_is_cut_off_stops_within_eleven_seconds_and_is_replaced() {
    for shards in 1..=3 {
        let mut world = World::formed(shards, 1, true, 0);
        let (primary, replica) = world.pair();
        world.suffer(Fault::Partition(world.host(primary), FOR_GOOD));
        world.run(11);
        assert_eq!(world.writer(), None);
        world.run(35);
        assert_eq!(world.writer(), Some(replica));
    }
}

#[test]
fn a_primary_keeps_taking_writes_with_its_replica_or_the_operator_or_most_members() {
    for (shards, replicas, is_replica_up, is_operator_up) in
        [(1, 0, true, false), (1, 1, true, false), (1, 1, false, true), (3, 1, false, false)]
    {
        let mut world = World::formed(shards, replicas, true, 0);
        let (primary, replica) = world.pair();
        if !is_operator_up {
            world.suffer(Fault::OperatorDown(FOR_GOOD));
        }
        if !is_replica_up {
            world.member(replica).has_bad_settings = true;
            world.suffer(Fault::Crash(replica));
        }
        for _ in 0..60 {
            world.run(1);
            assert_eq!(world.writer(), Some(primary));
        }
    }
}

#[test]
fn a_replica_that_has_missed_writes_does_not_replace_a_primary_that_may_come_back() {
    for (shards, is_slow) in [(1, false), (1, true), (3, true)] {
        let mut world = World::formed(shards, 1, true, 0);
        let (primary, replica) = world.pair();
        world.suffer(if is_slow {
            Fault::SlowReplica(replica, 40)
        } else {
            Fault::Partition(world.host(replica), 40)
        });
        world.run(39);
        world.suffer(Fault::PowerCut(world.host(primary), 70));
        assert_eq!(world.run(65), Some(Step::Stuck(Impasse::Unreachable(primary))));
        assert_eq!(world.settle(), Step::Done);
        assert!(world.lost().iter().filter(|write| write.slot < share(&world.wish, 0)).count() <= 2);
    }
}

#[test]
fn deleting_the_pvc_of_a_lost_primary_promotes_a_stale_replica() {
    let mut world = World::formed(1, 1, true, 0);
    let (primary, replica) = world.pair();
    world.suffer(Fault::PowerCut(world.host(primary), FOR_GOOD));
    world.suffer(Fault::Crash(replica));
    assert_eq!(world.run(60), Some(Step::Stuck(Impasse::Unreachable(primary))));
    world.suffer(Fault::PvcDeleted(primary));
    // The reason stays until the pod is overdue, and the operator deletes it by force.
    assert_eq!(world.run(5), Some(Step::Stuck(Impasse::Unreachable(primary))));
    assert_eq!(world.settle(), Step::Done);
    assert_eq!(world.writer(), Some(replica));
}

#[test]
fn an_empty_member_is_not_opened_to_the_replica_of_a_primary_whose_hostname_is_forgotten() {
    for shards in [1, 3] {
        let mut world = World::formed(shards, 1, true, 0);
        let (primary, replica) = world.pair();
        let old_id = world.node(primary).id;
        world.suffer(Fault::OperatorDown(FOR_GOOD));
        world.suffer(Fault::VolumeEmptied(primary));
        world.run(5);

        let mut view = world.view();
        let nodes = Vec::from_iter(view.nodes().map(|(seat, node)| (seat, node.clone())));
        for node in view.places.values_mut().flat_map(|place| &mut place.node) {
            // All members have met the new node, and none knows the hostname of the old one.
            for (seat, other) in nodes.iter().filter(|(_, other)| other.id != node.id) {
                if *seat == primary || node.me.seat == Some(primary) {
                    node.peers.insert(other.id.clone(), other.me.clone());
                }
            }
            if let Some(old) = node.peers.get_mut(&old_id) {
                old.seat = None;
            }
            node.is_up = true;
        }
        assert_eq!(next(&world.wish, &view), Step::TakeOver(replica));
    }
}

#[test]
fn the_wait_names_the_silent_primary_and_not_its_replica() {
    for seed in 0..4 {
        let mut world = World::formed(1, 1, true, seed);
        // After this failover the primary is the second member, which the replica precedes.
        let (first, second) = (Seat { shard: 0, number: 0 }, Seat { shard: 0, number: 1 });
        if world.writer() == Some(first) {
            world.suffer(Fault::Crash(first));
            assert_eq!(world.settle(), Step::Done);
        }
        assert_eq!(world.writer(), Some(second));
        world.suffer(Fault::PowerCut(world.host(second), FOR_GOOD));
        assert_eq!(world.run(10), Some(Step::Wait(Awaited::ToServe(second))));
    }
}

#[test]
fn a_former_primary_does_not_resume_while_its_successor_is_away() {
    let mut world = World::formed(1, 1, true, 0);
    let (old, new) = world.pair();
    world.suffer(Fault::Partition(world.host(old), 40));
    world.run(39);
    assert_eq!(world.writer(), Some(new));
    world.suffer(Fault::Partition(world.host(new), 120));
    assert_eq!(world.run(110), Some(Step::Stuck(Impasse::Unreachable(new))));
    assert_eq!(world.writer(), None);
    assert_eq!(world.settle(), Step::Done);
    world.assert_losses_are_bounded();
}

#[test]
fn a_full_volume_is_reported_and_its_primary_hands_over_with_no_loss() {
    let mut world = World::formed(1, 1, true, 0);
    let (primary, replica) = world.pair();
    world.suffer(Fault::FullVolume(primary, 30));
    assert_eq!(world.run(10), Some(Step::Stuck(Impasse::VolumeFull(vec![primary]))));
    assert_eq!(world.writer(), Some(replica));
    assert_eq!(world.settle(), Step::Done);
    assert_eq!(world.lost(), []);
}

#[test]
fn settings_that_no_pod_can_run_with_cost_no_volume_and_no_write() {
    let mut world = World::formed(2, 1, true, 0);
    world.suffer(Fault::BadSettings(150));
    world.run(150);
    assert_eq!(world.settle(), Step::Done);
    assert!(!world.reached.contains("DeleteVolume"));
    assert_eq!(world.lost(), []);
}

#[test]
fn planned_changes_lose_no_write() {
    for (has_storage, replicas) in [(true, 1), (false, 0)] {
        let mut world = World::formed(2, replicas, has_storage, 0);
        for change in
            [Fault::Shards(3), Fault::NewSettings, Fault::Replicas(2), Fault::Replicas(0), Fault::Shards(1)]
        {
            world.suffer(change);
            assert_eq!(world.settle(), Step::Done);
            assert_eq!(world.lost(), []);
        }
    }
}

#[test]
fn a_refused_pod_restarts_nothing_and_holds_up_no_takeover() {
    let mut world = World::formed(1, 1, true, 0);
    let (primary, replica) = world.pair();
    world.suffer(Fault::NewSettings);
    assert_eq!(next(&world.wish, &world.view()), Step::DeletePod(replica));
    assert_eq!(next(&world.wish, &View { refuses_new_pods: true, ..world.view() }), Step::Done);
    world.suffer(Fault::OperatorDown(FOR_GOOD));
    world.suffer(Fault::PowerCut(world.host(primary), FOR_GOOD));
    world.run(30);
    assert_eq!(next(&world.wish, &View { refuses_new_pods: true, ..world.view() }), Step::TakeOver(replica));
}

#[test]
fn a_primary_that_refuses_writes_is_reported_and_still_gets_new_settings() {
    let mut world = World::formed(1, 1, true, 0);
    let (primary, replica) = world.pair();
    let step = |world: &World| {
        let mut view = world.view();
        view.places.get_mut(&primary).unwrap().node.as_mut().unwrap().write_refusal = Some("OOM".into());
        next(&world.wish, &view)
    };
    assert_eq!(step(&world), Step::Stuck(Impasse::WritesRefused(primary)));
    world.suffer(Fault::NewSettings);
    assert_eq!(step(&world), Step::DeletePod(replica));
}

#[test]
fn members_with_the_agent_of_0_1_0_fail_over_once_the_pod_has_been_unready() {
    let mut world = World::formed(1, 1, true, 0);
    let (primary, replica) = world.pair();
    let step = |world: &World| {
        let mut view = world.view();
        for node in view.places.values_mut().flat_map(|place| &mut place.node) {
            // Valkey's default `replica-priority` reads as this.
            node.behind = Some(Duration::from_secs(99));
            node.peers.values_mut().chain([&mut node.me]).for_each(|peer| peer.has_fencing = false);
        }
        next(&world.wish, &view)
    };
    assert_eq!(step(&world), Step::Done);
    world.suffer(Fault::OperatorDown(FOR_GOOD));
    world.suffer(Fault::PowerCut(world.host(primary), FOR_GOOD));
    world.run(45);
    assert!(matches!(step(&world), Step::Wait(_)));
    world.run(20);
    assert_eq!(step(&world), Step::TakeOver(replica));
}

#[test]
fn a_member_that_has_keys_and_no_identity_takes_no_write_and_keeps_its_keys() {
    let mut world = World::formed(1, 1, true, 0);
    let (primary, replica) = world.pair();
    world.suffer(Fault::Crash(primary));
    let data = world.server(primary).data.clone();
    world.member(primary).has_lost_nodes_conf = true;
    world.member(primary).has_lost_copy = true;
    assert_eq!(world.run(40), Some(Step::Stuck(Impasse::Stranger(primary))));
    assert_eq!(world.server(primary).data, data);
    assert_eq!(world.writer(), Some(replica));
}

#[test]
fn resharding_moves_no_more_slots_than_it_must() {
    for (from, to) in (1..=5).flat_map(|from| (1..=5).map(move |to| (from, to))) {
        let mut world = World::formed(from, 0, true, 0);
        world.wish.shards = to;
        let wider = Wish { shards: from.max(to), ..world.wish };
        let least = SLOTS - (0..from.min(to)).map(|shard| share(&wider, shard)).sum::<u16>();
        let before = world.view();
        assert_eq!(left_to_move(&world.wish, &before), least);
        assert_eq!(world.settle(), Step::Done);
        let gain = |(_, node): (Seat, &Node)| node.me.slots.without(&before.slots_of(&node.id)).len();
        assert_eq!(world.view().nodes().map(gain).sum::<u16>(), least);
    }
}

#[test]
fn a_replica_that_lacks_the_slots_which_its_primary_has_just_taken_is_not_promoted() {
    for (shards, seconds_off) in [(1, 3), (1, 60), (3, 60)] {
        let mut world = World::formed(shards, 1, true, 0);
        world.run(40);
        world.suffer(Fault::Shards(shards + 1));
        while !matches!(world.run(1), Some(Step::Move(_))) {}
        let taker = world.view().head(shards).unwrap();
        let replica = Seat { number: 1 - taker.number, ..taker };
        // The first batch has arrived everywhere, and the second only on the primary.
        while world.server(taker).me().slots.is_empty() || world.node(replica).behind.is_none() {
            world.run(1);
        }
        world.suffer(Fault::SlowReplica(replica, 8));
        let before = world.server(taker).me().slots.len();
        while world.server(taker).me().slots.len() == before {
            world.run(1);
        }
        world.suffer(Fault::PowerCut(world.host(taker), seconds_off));
        assert_eq!(world.settle(), Step::Done);
        world.assert_losses_are_bounded();
    }
}

#[test]
fn a_shard_with_no_copy_left_is_served_empty_only_when_that_is_asked_for() {
    let mut world = World::formed(3, 1, true, 0);
    let (primary, replica) = world.pair();
    let lost = world.server(primary).me().slots.clone();
    world.suffer(Fault::VolumeLost(primary));
    world.suffer(Fault::VolumeLost(replica));
    assert_eq!(world.settle(), Step::Stuck(Impasse::Lost(lost.clone())));
    world.wish.recovers = true;
    assert_eq!(world.settle(), Step::Done);
    assert!(world.lost().iter().all(|write| lost.contains(write.slot)));
}

#[test]
fn a_replica_that_has_never_been_in_sync_is_no_copy() {
    let mut world = World::formed(1, 0, true, 0);
    let (primary, replica) = world.pair();
    world.wish.replicas = 1;
    while world.running(replica).is_none_or(|server| server.me().primary.is_none()) {
        world.run(1);
    }
    world.suffer(Fault::VolumeLost(primary));
    assert_eq!(world.settle(), Step::Stuck(Impasse::Lost(crate::slots::Slots::all())));
}

#[test]
fn a_member_that_only_the_operator_cannot_reach_is_not_replaced() {
    let world = World::formed(3, 1, false, 0);
    let mut view = world.view();
    let place = view.places.get_mut(&world.pair().0).unwrap();
    place.node = None;
    let pod = place.pod.take().unwrap();
    place.pod = Some(Pod { is_overdue: true, is_node_lost: true, unready_for: Some(1000), ..pod });
    assert!(matches!(next(&world.wish, &view), Step::Wait(_)));
}

#[test]
fn a_scale_in_is_judged_by_where_the_keys_are() {
    let mut view = World::formed(3, 0, true, 0).view();
    let seat = |shard| Seat { shard, number: 0 };
    let mut step = |keys_by_slot: [(u16, u64); 2]| {
        for node in view.places.values_mut().flat_map(|place| &mut place.node) {
            node.keys = 100;
            node.memory = Memory { used: 500, data: 500, limit: 1000, keys_by_slot: keys_by_slot.into() };
        }
        next(&Wish { shards: 2, replicas: 0, recovers: false }, &view)
    };
    assert!(matches!(step([(11000, 50), (16000, 50)]), Step::Move(_)));
    let refusal = Impasse::NoRoom { at: seat(1), needed: 950, limit: 900 };
    assert_eq!(step([(11000, 10), (16000, 90)]), Step::Stuck(refusal));
}
