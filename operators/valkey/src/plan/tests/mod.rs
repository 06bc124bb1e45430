//! The real `plan` and `decide` in a model of a cluster: under random faults here, and in chosen [`scenarios`].

mod faults;
mod network;
mod scenarios;
mod server;
mod world;

use std::{collections::BTreeSet, ops::Range};

use fastrand::Rng;
use faults::Fault;
use world::World;

use super::*;
use crate::slots::SLOTS;

/// Draws a cluster and faults that overlap. Returns the kinds of steps and decisions that were reached.
fn survive(seed: u64) -> BTreeSet<String> {
    let mut random = Rng::with_seed(seed);
    let replicas = *random.choice(&[0, 1, 1, 1, 2]).unwrap();
    let mut world = World::formed(random.u8(1..=3), replicas, random.u8(..5) > 0, seed);
    world.log = vec![format!("seed {seed}: {:?}, storage {}", world.wish, world.has_storage)];
    for _ in 0..random.u8(1..=6) {
        let seats = Vec::from_iter(world.members.keys().copied());
        if !seats.is_empty() {
            world.suffer(Fault::random(&mut random, &seats));
        }
        world.run(if random.bool() { random.u64(..4) } else { random.u64(..40) });
    }
    world.run(world.end_of_faults() - world.now);

    if let Step::Stuck(Impasse::Lost(slots)) = world.settle() {
        assert!(world.destroyed.iter().any(|write| slots.contains(write.slot)), "{slots} have a copy left");
        world.wish.recovers = true;
    }
    // A replica that is elected just after a move may have missed the deletion of the moved keys. The operator cannot
    // prove that they are copies, so it does not remove that shard until an admin has deleted its members.
    for _ in world.view().shards() {
        let Step::Stuck(Impasse::Stranger(seat)) = world.settle() else { break };
        let node = world.node(seat);
        assert!(seat.shard >= world.wish.shards && node.me.slots.is_empty() && !node.peers.is_empty());
        let members = Vec::from_iter(world.view().seats_of(seat.shard));
        for member in members {
            world.suffer(Fault::VolumeLost(member));
        }
    }
    assert_eq!(world.settle(), Step::Done);
    world.assert_losses_are_bounded();

    let view = world.view();
    assert_eq!(view.places.len(), usize::from(world.wish.shards * (world.wish.replicas + 1)));
    for (seat, node) in view.nodes() {
        let head = view.node(view.head(seat.shard).unwrap()).unwrap();
        assert!(head.me.slots.len().abs_diff(SLOTS / u16::from(world.wish.shards)) <= 1);
        assert_eq!(node.peers.len() + 1, view.places.len());
        assert!(view.place(seat).pod.as_ref().is_some_and(|pod| !pod.is_outdated));
    }
    assert_eq!(world.stale, StaleRecord::new());
    std::mem::take(&mut world.reached)
}

fn survive_all(seeds: Range<u64>) {
    let reached = BTreeSet::from_iter(seeds.flat_map(survive));
    let steps =
        "Meet Open Follow Assign TakeOver HandOverTo Forget Move DeletePod AbandonPod DeleteVolume Retire";
    let blocks = "Lost Unreachable VolumeFull";
    let decisions = "NewNode Resume RestoreNodesConf Restarted Unconfirmed Elect Yield RestartAsNewNode";
    for kind in [steps, blocks, decisions].into_iter().flat_map(str::split_whitespace) {
        assert!(reached.contains(kind), "no run has reached {kind}");
    }
}

#[test]
fn under_overlapping_faults_one_primary_writes_losses_are_bounded_and_the_cluster_heals() {
    survive_all(0..100);
}

/// With this seed, two of three primaries are cut off together with a replica of the third.
#[test]
fn primaries_that_are_cut_off_with_few_members_elect_no_replica() {
    survive(966);
}

#[test]
#[ignore = "the long run"]
fn the_same_holds_for_many_more_seeds() {
    survive_all(100..3000);
}
