mod world;

use std::{cell::RefCell, collections::BTreeSet};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};
use world::{Agent, Event, Link, Outcome, Trouble, World};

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

const OUTCOMES: [Outcome; 6] = [
    Outcome::Works,
    Outcome::Works,
    Outcome::Works,
    Outcome::FitsNoNode,
    Outcome::Thrashes,
    Outcome::Refused,
];
const TROUBLES: [Trouble; 3] = [Trouble::FullVolume, Trouble::IoError, Trouble::OutOfMemory];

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
        3 => prop::sample::select(&OUTCOMES[..]).prop_map(Event::ChangeSettings),
        2 => (seat(), prop::sample::select(&TROUBLES[..])).prop_map(|(seat, trouble)| Event::Fail(seat, trouble)),
        1 => Just(Event::ReachQuota),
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
    let step = next(&world.desired(), &view);
    world.provide(&view, matches!(moment, Moment::Pass));
    world.check_keeps_quorum(&step);
    world.check_is_truthful(&step);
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
        // A pod that is only starting looks the same at first.
        if matches!(step, Step::Done | Step::Stuck(_))
            && !matches!(step, Step::Stuck(Impasse::VolumeHeldByPod(_)))
        {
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
    let interruption = prop::sample::select(&[None, Some(Agent::Current), Some(Agent::Released)][..]);
    let histories = (1..=5u8, any::<bool>(), prop::bool::weighted(0.8), interruption, moments(loses_data));
    let result =
        TestRunner::new(config).run(&histories, |(replicas, recovers, is_whole, interruption, moments)| {
            let mut world = World::new(replicas, recovers);
            world.interruption = interruption;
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
        "Found(, Nothing)",
        "AddLearner()",
        "Join()",
        "Promote()",
        "HandOverTo()",
        "Remove(, NodeGone)",
        "Remove(, Surplus)",
        "Remove(, VolumeFull)",
        "Remove(, KeepsFailing)",
        "DeleteVolume(, NotAMember)",
        "DeleteVolume(, BootstrapInterrupted)",
        "DeletePod(, NewSettings)",
        "DeletePod(, DownWithOldSettings)",
        "DeletePod(, NotAMember)",
        "AbandonPod()",
        "Defragment()",
        "Disarm(Alarm { member_id: , kind:  })",
        "Wait(Quorum)",
        "Stuck(VolumeFull())",
        "Stuck(PodRefused)",
        "Done",
    ] {
        assert!(taken.contains(step), "no history has {step}: {taken:?}");
    }
    for step in
        ["Found(, OwnData)", "Found(, Snapshot)", "Stuck(RecoveryNotAllowed)", "Stuck(NothingToRecoverFrom)"]
    {
        assert!(!taken.contains(step), "a history has {step}");
    }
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
        Step::Stuck(Impasse::VolumeHeldByPod(seat)) => {
            assert!(!world.has_quorum() && world.is_thrashing(seat))
        }
        Step::Stuck(Impasse::LastVolumeDeleted) => assert!(world.wish.replicas == 1 && world.has_quorum()),
        step => assert!(step == Step::Done && world.is_as_wished(), "{step:?} in {world:#?}"),
    });
    for step in [
        "Remove(, DataLost)",
        "Remove(, VolumeDeleted)",
        "Found(, OwnData)",
        "Deliver()",
        "Found(, Snapshot)",
        "Stuck(RecoveryNotAllowed)",
    ] {
        assert!(taken.contains(step), "no history has {step}: {taken:?}");
    }
}

fn whole(replicas: u8) -> (Wish, View) {
    let mut world = World::new(replicas, false);
    settle(&mut world);
    (world.desired(), world.view())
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
    world.suffer(Event::ChangeSettings(Outcome::FitsNoNode));
    assert_eq!(settle(&mut world), Step::Wait(Awaited::ToServe(1)));
    let view = world.view();
    assert_eq!((view.voters().count(), view.voters().filter(|seat| view.serves(*seat)).count()), (5, 4));
}

/// The IDs of the members. A member that is replaced gets another.
fn member_ids(world: &World) -> Vec<u64> {
    world.view().members().map(|(_, member)| member.id).collect()
}

#[test]
fn too_little_memory_replaces_no_member_and_its_revert_heals() {
    for fault in [Event::ChangeSettings(Outcome::Thrashes), Event::Fail(1, Trouble::OutOfMemory)] {
        let mut world = World::new(3, false);
        settle(&mut world);
        let ids = member_ids(&world);
        world.suffer(fault);
        assert_eq!(settle(&mut world), Step::Wait(Awaited::ToServe(1)));
        world.mend();
        assert_eq!(settle(&mut world), Step::Done);
        assert_eq!(member_ids(&world), ids);
    }
}

#[test]
fn bad_settings_do_not_spread_to_a_pod_that_is_deleted_or_a_member_that_is_replaced() {
    for outcome in [Outcome::Thrashes, Outcome::FitsNoNode] {
        for (replicas, fault) in [(3, Event::DeletePod(2)), (5, Event::Wipe(2))] {
            let mut world = World::new(replicas, false);
            settle(&mut world);
            world.suffer(Event::ChangeSettings(outcome));
            settle(&mut world);
            world.suffer(fault);
            assert_eq!(settle(&mut world), Step::Wait(Awaited::ToServe(1)), "{outcome:?} and {fault:?}");
            assert!(world.view().serves_clients(2), "{outcome:?} and {fault:?}");
        }
    }
}

#[test]
fn refused_settings_hold_up_no_healing() {
    for fault in
        [Event::DeletePod(1), Event::Wipe(1), Event::DeleteClaim(1), Event::Fail(1, Trouble::IoError)]
    {
        let mut world = World::new(3, false);
        settle(&mut world);
        world.suffer(Event::ChangeSettings(Outcome::Refused));
        world.suffer(fault);
        assert_eq!(settle(&mut world), Step::Stuck(Impasse::PodRefused), "{fault:?}");
        let view = world.view();
        assert!((0..3).all(|seat| view.serves_clients(seat)), "{fault:?}");
    }
}

/// The next step of a cluster of three in which member 1 is silent and unready, and otherwise as `change` leaves it.
fn step_with_member_down(change: impl FnOnce(&mut Place, &mut Pod)) -> Step {
    let (wish, mut view) = whole(3);
    let mut pod = Pod { is_ready: false, ..view.place(1).pod.unwrap() };
    let mut place = Place { volume: Volume::Bound, ..Place::default() };
    change(&mut place, &mut pod);
    view.places.insert(1, Place { pod: Some(pod), ..place });
    next(&wish, &view)
}

#[test]
fn a_silent_member_is_replaced_only_on_evidence_that_a_new_volume_would_help() {
    let waits = Step::Wait(Awaited::ToServe(1));
    for (fault, expected) in [
        (None, waits.clone()),
        (Some(Fault::Killed), waits.clone()),
        (Some(Fault::CannotStart), waits.clone()),
        (Some(Fault::NodeRestarted), waits.clone()),
        (Some(Fault::Crashed), Step::Remove(1, Cause::KeepsFailing)),
        (Some(Fault::TiedToNode), Step::Remove(1, Cause::Unschedulable)),
    ] {
        assert_eq!(step_with_member_down(|_, pod| *pod = Pod { fault, is_overdue: true, ..*pod }), expected);
        assert_eq!(step_with_member_down(|_, pod| pod.fault = fault), waits);
    }
    let leaving = step_with_member_down(|place, _| place.volume = Volume::Leaving);
    assert_eq!(leaving, Step::Remove(1, Cause::VolumeDeleted));
}

#[test]
fn a_pod_that_is_only_booting_keeps_its_good_settings() {
    let booting = step_with_member_down(|_, pod| *pod = Pod { is_outdated: true, is_running: false, ..*pod });
    assert_eq!(booting, Step::Wait(Awaited::ToServe(1)));
}

#[test]
fn a_cluster_that_serves_reads_is_not_ready_if_a_write_would_fail() {
    let (wish, whole) = whole(3);
    assert_eq!(next(&wish, &View { commits: false, ..whole.clone() }), Step::Wait(Awaited::Commit));
    let next_with = |size, size_in_use, free_bytes| {
        let mut view = whole.clone();
        let place = view.places.get_mut(&2).unwrap();
        place.vitals = place.vitals.map(|vitals| Vitals { size, size_in_use, ..vitals });
        place.report.as_mut().unwrap().free_bytes = Some(free_bytes);
        next(&wish, &view)
    };
    assert_eq!(next_with(1000, 1000, 1 << 30), Step::Stuck(Impasse::NoSpace));
    assert_eq!(next_with(900, 100, 1 << 30), Step::Defragment(2));
    assert_eq!(next_with(900, 100, 1 << 20), Step::Stuck(Impasse::VolumeFull(2)));
}
