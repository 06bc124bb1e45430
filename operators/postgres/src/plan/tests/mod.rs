//! Histories of failures, played against a model. The checks of safety are in `world`.

mod world;

use proptest::{prelude::*, test_runner::RngSeed};
use world::{Event, World};

use super::{Durability, Impasse, Step};

const SYNCHRONOUS: Durability = Durability::Synchronous { acks: 1, is_strict: false };

#[derive(Clone, Copy, Debug)]
enum Move {
    One(Event),
    Rounds(u8),
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let on = |event: fn(u8) -> Event| (0..4u8).prop_map(event);
    let event = prop_oneof![
        8 => Just(Event::Commit),
        8 => on(Event::Stream),
        10 => on(Event::Obey),
        8 => Just(Event::Pass),
        3 => Just(Event::HalfPass),
        3 => (0..6usize).prop_map(Event::StalePass),
        3 => on(Event::Crash),
        4 => on(Event::Boot),
        2 => on(Event::Hide),
        3 => on(Event::Cut),
        5 => on(Event::Heal),
        1 => prop_oneof![on(Event::Wipe), on(Event::Abandon), on(Event::Drain)],
        1 => prop_oneof![(2..5u8).prop_map(Event::Scale), (1..3usize).prop_map(Event::Acks)],
        2 => prop_oneof![Just(Event::Outdate), Just(Event::Switchover), Just(Event::Age)],
    ];
    prop::collection::vec(
        prop_oneof![8 => event.prop_map(Move::One), 1 => (1..5u8).prop_map(Move::Rounds)],
        0..120,
    )
}

fn durability() -> impl Strategy<Value = Durability> {
    prop_oneof![
        4 => (1..3usize, any::<bool>()).prop_map(|(acks, is_strict)| Durability::Synchronous { acks, is_strict }),
        1 => Just(Durability::Asynchronous { max_lag: 4 }),
    ]
}

/// Returns the step at which it has come to rest.
fn settle(world: &mut World) -> Step {
    for _ in 0..150 {
        world.round();
        if world.last == Some(Step::Done) {
            break;
        }
    }
    world.last.clone().unwrap()
}

fn whole(instances: u8, durability: Durability) -> World {
    let mut world = World::new(instances, durability);
    assert_eq!(settle(&mut world), Step::Done);
    world
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn no_history_promotes_a_replica_that_lacks_a_commit_and_a_mended_cluster_becomes_whole(
        instances in 2..5u8, durability in durability(), moves in moves(),
    ) {
        let mut world = whole(instances, durability);
        for step in moves {
            match step {
                Move::One(event) => world.happen(event),
                Move::Rounds(rounds) => (0..rounds).for_each(|_| world.round()),
            }
        }
        world.mend();
        let end = settle(&mut world);
        prop_assert!(end == Step::Done || world.has_lost_a_volume && matches!(end, Step::Stuck(_) | Step::Wait(_)), "{end:?}");
    }
}

#[test]
fn a_lost_primary_is_replaced_and_one_that_only_the_operator_misses_is_not() {
    for instances in [2, 3] {
        let mut world = whole(instances, SYNCHRONOUS);
        world.happen(Event::Hide(0));
        settle(&mut world);
        assert_eq!(world.promotions, 0);
        world.happen(Event::Cut(0));
        settle(&mut world);
        assert_eq!(world.promotions, 1);
        assert_ne!(world.primary(), 0);
    }
}

#[test]
fn a_replica_that_has_missed_commits_is_not_promoted() {
    let mut world = whole(2, SYNCHRONOUS);
    world.happen(Event::Crash(1));
    settle(&mut world);
    [Event::Crash(0), Event::Boot(1)].into_iter().for_each(|event| world.happen(event));
    assert_eq!(settle(&mut world), Step::Stuck(Impasse::NoneProven));

    // Opting out is how a user accepts the loss.
    world.wish.durability = Durability::Asynchronous { max_lag: 1000 };
    settle(&mut world);
    assert_eq!(world.primary(), 1);
}

#[test]
fn of_three_both_replicas_must_answer_unless_one_has_been_let_go() {
    let mut world = whole(3, SYNCHRONOUS);
    [Event::Crash(0), Event::Crash(1)].into_iter().for_each(|event| world.happen(event));
    assert_eq!(settle(&mut world), Step::Stuck(Impasse::TooFewAnswer));

    world.happen(Event::Boot(0));
    settle(&mut world);
    world.happen(Event::Crash(0));
    settle(&mut world);
    assert_eq!(world.primary(), 2);
}

#[test]
fn a_strict_quorum_never_shrinks_to_none() {
    let mut world = whole(2, Durability::Synchronous { acks: 1, is_strict: true });
    world.happen(Event::Crash(1));
    settle(&mut world);
    assert_eq!(world.proven().acks, 1);
}

#[test]
fn without_synchronous_commits_a_replica_is_promoted_only_within_the_lag() {
    let mut world = whole(2, Durability::Asynchronous { max_lag: 8 });
    world.happen(Event::Cut(1));
    (0..20).for_each(|_| world.round());
    world.happen(Event::Crash(0));
    assert!(matches!(settle(&mut world), Step::Stuck(Impasse::Lagging(9..))));
}
