//! Histories of failures, played against a model. The checks of safety are in `world`.

mod cases;
mod instance;
mod world;

use std::{cell::RefCell, collections::BTreeSet};

use proptest::{
    prelude::*,
    test_runner::{RngSeed, TestRunner},
};
use world::{Event, World};

use super::{Durability, Step};

const CASES: u32 = 1000;

/// What the histories must lead `plan` and `decide` to, or the test has checked nothing about it.
const KINDS: [&str; 35] = [
    "Assign(, Attach)",
    "Assign(, Copy)",
    "Assign(, Rewind)",
    "Attach",
    "CopyBeside",
    "CopyInPlace",
    "Rewind",
    "DeletePod()",
    "DeleteVolume()",
    "Failover(DataLost)",
    "Failover(PodDeleted)",
    "Failover(Unreachable)",
    "Founded",
    "Founding",
    "Promoted(None)",
    "Promoted(Some(Loss(Some())))",
    "Proven",
    "Recovered",
    "Reinstated",
    "Required",
    "Stuck(Lagging())",
    "Stuck(MayStillServe())",
    "Stuck(NoReplica)",
    "Stuck(NoneProven)",
    "Stuck(TooFewAnswer)",
    "Switchover(Leaving)",
    "Switchover(Requested)",
    "Switchover(Rollout)",
    "Switchover(ScaledAway)",
    "Switchover(StandbyPromoted)",
    "Wait(Detachment)",
    "Wait(LeaseEnd)",
    "Wait(ToGo())",
    "Wait(ToTell())",
    "Witnesses",
];

#[derive(Clone, Copy, Debug)]
enum Move {
    One(Event),
    Rounds(u8),
}

fn moves() -> impl Strategy<Value = Vec<Move>> {
    let on = |event: fn(u8) -> Event| (0..4u8).prop_map(event);
    let fail_task = (0..4u8, any::<bool>()).prop_map(|(seat, is_short)| Event::FailTask(seat, is_short));
    let event = prop_oneof![
        16 => Just(Event::Commit),
        16 => on(Event::Stream),
        20 => on(Event::Obey),
        16 => Just(Event::Pass),
        12 => prop_oneof![Just(Event::HalfPass), (0..6usize).prop_map(Event::StalePass)],
        6 => on(Event::Crash),
        18 => prop_oneof![on(Event::Boot), on(Event::Heal)],
        10 => prop_oneof![on(Event::Hide), on(Event::Cut), on(Event::Isolate)],
        6 => prop_oneof![on(Event::Pause), on(Event::Gap), on(Event::DeletePod), fail_task],
        2 => prop_oneof![on(Event::Wipe), on(Event::Abandon), on(Event::Drain), Just(Event::LoseRecord)],
        2 => prop_oneof![(2..5u8).prop_map(Event::Scale), durability().prop_map(Event::Change), Just(Event::Force)],
        4 => prop_oneof![Just(Event::Outdate), Just(Event::Switchover), Just(Event::LeaveSource)],
        6 => prop_oneof![(1..12u8).prop_map(Event::Wait), Just(Event::Wait(100))],
    ];
    prop::collection::vec(
        prop_oneof![8 => event.prop_map(Move::One), 1 => (1..5u8).prop_map(Move::Rounds)],
        0..120,
    )
}

fn durability() -> impl Strategy<Value = Durability> {
    prop_oneof![
        2 => (1..3usize, any::<bool>()).prop_map(|(acks, is_strict)| Durability::Synchronous { acks, is_strict }),
        1 => prop_oneof![Just(4), Just(1000)].prop_map(|max_lag| Durability::Asynchronous { max_lag }),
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

#[test]
fn no_history_loses_a_commit_or_has_two_primaries_and_a_mended_cluster_becomes_whole() {
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(9),
        failure_persistence: None,
        ..ProptestConfig::with_cases(CASES)
    };
    let reached = RefCell::new(BTreeSet::new());
    let histories = (2..5u8, durability(), prop::bool::weighted(0.15), moves());
    let result = TestRunner::new(config).run(&histories, |(instances, durability, follows, moves)| {
        let mut world = World::new(instances, durability);
        world.wish.follows = follows;
        prop_assert_eq!(settle(&mut world), Step::Done);
        for step in moves {
            match step {
                Move::One(event) => world.happen(event),
                Move::Rounds(rounds) => (0..rounds).for_each(|_| world.round()),
            }
        }
        world.mend();
        let end = settle(&mut world);
        prop_assert!(
            end == Step::Done || world.has_lost_a_volume && matches!(end, Step::Stuck(_) | Step::Wait(_)),
            "{end:?}"
        );
        prop_assert!(end != Step::Stuck(super::Impasse::LagUnknown) || world.has_lost_the_record);
        reached.borrow_mut().append(&mut world.reached);
        Ok(())
    });
    if let Err(failure) = result {
        panic!("{failure}");
    }
    let reached = reached.into_inner();
    let missed = Vec::from_iter(KINDS.into_iter().filter(|kind| !reached.contains(*kind)));
    assert!(missed.is_empty(), "no history has reached {missed:?}");
}
