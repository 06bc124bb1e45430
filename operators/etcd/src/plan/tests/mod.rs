mod world;

use std::{cell::RefCell, collections::BTreeSet};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};
use world::{Event, Link, World};

use super::*;

/// One pass of the operator, and what happens around it.
#[derive(Clone, Copy, Debug)]
enum Moment {
    Pass,
    /// It is killed before it acts.
    Killed,
    /// It acts, and is killed before it records anything.
    Unrecorded,
    World(Event),
}

fn moments(loses_data: bool) -> impl Strategy<Value = Vec<Moment>> {
    let seat = || 0..5u8;
    let link =
        prop::sample::select(&[Link::Whole, Link::Whole, Link::Cut, Link::FromPeers, Link::FromOperator][..]);
    let loss = prop_oneof![
        seat().prop_map(Event::Wipe),
        seat().prop_map(Event::Damage),
        seat().prop_map(Event::DeleteClaim)
    ];
    let event = prop_oneof![
        2 => (1..=6u8).prop_map(Event::Scale),
        2 => prop::bool::weighted(0.7).prop_map(Event::ChangeSettings),
        6 => (seat(), link).prop_map(|(seat, link)| Event::Break(seat, link)),
        1 => seat().prop_map(Event::DeletePod),
        1 => seat().prop_map(Event::Bloat),
        4 => loss.prop_map(move |loss| if loses_data { loss } else { Event::Tick }),
    ];
    let moment = prop_oneof![
        8 => Just(Moment::Pass),
        1 => Just(Moment::Killed),
        1 => Just(Moment::Unrecorded),
        8 => Just(Moment::World(Event::Tick)),
        3 => event.prop_map(Moment::World),
    ];
    prop::collection::vec(moment, 0..150)
}

fn pass(world: &mut World, moment: Moment) -> Step {
    let view = world.view();
    let step = next(&world.wish, &view);
    world.provide(&view, matches!(moment, Moment::Pass));
    world.check_keeps_quorum(&step);
    if !matches!(moment, Moment::Killed) {
        world.take(&view, &step);
    }
    step
}

/// Until it is done or stuck.
fn settle(world: &mut World) -> Step {
    let mut step = Step::Done;
    for _ in 0..200 {
        world.suffer(Event::Tick);
        step = pass(world, Moment::Pass);
        if matches!(step, Step::Done | Step::Stuck(_)) {
            break;
        }
    }
    step
}

/// Plays histories, each from a whole cluster or from none, and then mends the network. Returns the
/// steps that were taken, without their seats.
fn play(loses_data: bool, check: impl Fn(&World, Step)) -> BTreeSet<String> {
    let config = Config {
        rng_seed: RngSeed::Fixed(8),
        cases: 1000,
        max_shrink_iters: 600,
        failure_persistence: None,
        ..Config::default()
    };
    let taken = RefCell::new(BTreeSet::new());
    let histories = (1..=5u8, any::<bool>(), prop::bool::weighted(0.8), moments(loses_data));
    let result = TestRunner::new(config).run(&histories, |(replicas, recovers, is_whole, moments)| {
        let mut world = World::new(replicas, recovers);
        if is_whole {
            assert_eq!(settle(&mut world), Step::Done);
        }
        for moment in moments {
            match moment {
                Moment::World(event) => world.suffer(event),
                _ => drop(
                    taken
                        .borrow_mut()
                        .insert(format!("{:?}", pass(&mut world, moment)).replace(char::is_numeric, "")),
                ),
            }
        }
        world.mend();
        let step = settle(&mut world);
        check(&world, step);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    taken.into_inner()
}

#[test]
fn no_history_of_partitions_gives_up_quorum_or_leads_to_a_recovery() {
    let taken = play(false, |world, step| {
        assert!(step == Step::Done && world.is_as_wished(), "{step:?} in {world:#?}")
    });
    for step in [
        "Remove(, NodeGone)",
        "Remove(, Surplus)",
        "AbandonPod()",
        "HandOverTo()",
        "Defragment()",
        "Wait(Quorum)",
    ] {
        assert!(taken.contains(step), "no history has {step}: {taken:?}");
    }
    assert!(
        !taken
            .iter()
            .any(|step| step.contains("OwnData") || step.contains("Snapshot") || step.contains("Stuck"))
    );
}

#[test]
fn any_history_of_lost_volumes_ends_whole_unless_a_quorum_is_truly_gone() {
    let taken = play(true, |world, step| match step {
        Step::Stuck(Impasse::RecoveryNotAllowed) => {
            assert!(!world.wish.recovers && !world.could_have_quorum())
        }
        Step::Stuck(Impasse::NothingToRecoverFrom) => {
            assert!(world.wish.snapshot.is_none() && !world.could_have_quorum())
        }
        Step::Stuck(Impasse::LastVolumeDeleted) => assert!(world.wish.replicas == 1 && world.has_quorum()),
        step => assert!(step == Step::Done && world.is_as_wished(), "{step:?} in {world:#?}"),
    });
    for step in ["Remove(, DataLost)", "Remove(, VolumeDeleted)", "Found(, OwnData)", "Found(, Snapshot)"] {
        assert!(taken.contains(step), "no history has {step}: {taken:?}");
    }
}

fn whole(replicas: u8) -> (Wish, View) {
    let mut world = World::new(replicas, false);
    settle(&mut world);
    (world.wish.clone(), world.view())
}

#[test]
fn a_corrupt_member_is_replaced_only_if_a_majority_is_not() {
    let (wish, mut view) = whole(3);
    let alarm = |view: &View, seat| Alarm { member_id: view.member(seat).unwrap().id, kind: CORRUPT };
    let (one, two) = (alarm(&view, 1), alarm(&view, 2));
    let mut next_with = |alarms: &[Alarm]| {
        view.alarms = alarms.into();
        next(&wish, &view)
    };
    assert_eq!(next_with(&[one]), Step::Remove(1, Cause::Corrupt));
    assert_eq!(next_with(&[one, two]), Step::Stuck(Impasse::Corrupt));
    assert_eq!(next_with(&[Alarm { member_id: 0, ..one }]), Step::Stuck(Impasse::Corrupt));
    assert_eq!(next_with(&[Alarm { member_id: 99, ..one }]), Step::Disarm(Alarm { member_id: 99, ..one }));
}

#[test]
fn the_alarm_of_no_space_is_cleared_only_once_every_member_has_room() {
    let (wish, mut view) = whole(3);
    view.alarms = vec![Alarm { member_id: 1, kind: NO_SPACE }];
    let mut next_with = |size, size_in_use| {
        view.places
            .get_mut(&2)
            .unwrap()
            .vitals
            .iter_mut()
            .for_each(|it| (it.size, it.size_in_use) = (size, size_in_use));
        next(&wish, &view)
    };
    assert_eq!(next_with(1000, 990), Step::Stuck(Impasse::NoSpace));
    assert_eq!(next_with(1000, 600), Step::Defragment(2));
    assert!(matches!(next_with(600, 600), Step::Disarm(_)));
}

#[test]
fn settings_that_no_node_fits_take_one_member_down_and_remove_none() {
    let mut world = World::new(5, false);
    settle(&mut world);
    world.suffer(Event::ChangeSettings(false));
    assert_eq!(settle(&mut world), Step::Wait(Awaited::ToServe(1)));
    let view = world.view();
    assert_eq!((view.voters().count(), view.voters().filter(|seat| view.serves(*seat)).count()), (5, 4));
}
