//! Single histories whose outcome is known.

use super::{
    settle,
    world::{Event, World},
};
use crate::{
    agent::protocol::{ArchiveConflict, ArchiveReport, LEASE, Settings},
    ledger::{Holder, Ledger, Phase},
    plan::{
        self, Awaited, Change, Closed, Durability, ForkCause, Impasse, Loss, Place, Pod, Report, State, Step,
        Task, View, Volume, Wish,
    },
};

const SYNCHRONOUS: Durability = Durability::Synchronous { acks: 1, is_strict: false };
const ASYNCHRONOUS: Durability = Durability::Asynchronous { max_lag: 1000 };

fn whole(instances: u8, durability: Durability) -> World {
    let mut world = World::new(instances, durability);
    assert_eq!(settle(&mut world), Step::Done);
    world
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

    // Opting out accepts a loss, but only within the lag limit.
    world.wish.durability = Durability::Asynchronous { max_lag: 10 };
    assert!(matches!(settle(&mut world), Step::Stuck(Impasse::Lagging(11..))));
    world.wish.durability = Durability::Asynchronous { max_lag: 1000 };
    let promotion = (0..50).find_map(|_| {
        world.round();
        if let Some(Step::Record(_, Change::Promoted(loss))) = world.last { loss } else { None }
    });
    assert!(matches!(promotion, Some(Loss(Some(11..)))), "{promotion:?}");
}

#[test]
fn the_primarys_position_is_remembered_while_its_pod_and_its_pvc_are_gone() {
    let mut world = whole(2, ASYNCHRONOUS);
    world.happen(Event::Abandon(0));
    world.happen(Event::Pass);
    assert_eq!(settle(&mut world), Step::Done);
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

#[test]
fn a_forced_failover_applies_to_one_outage_only() {
    let mut world = whole(3, SYNCHRONOUS);
    let lose_two = |world: &mut World| {
        [Event::Crash(0), Event::Crash(1)].into_iter().for_each(|event| world.happen(event));
        assert_eq!(settle(world), Step::Stuck(Impasse::TooFewAnswer));
    };
    lose_two(&mut world);
    world.happen(Event::Force);
    world.mend();
    assert_eq!((settle(&mut world), world.primary()), (Step::Done, 0));

    lose_two(&mut world);
    world.happen(Event::Force);
    settle(&mut world);
    assert_eq!(world.primary(), 2);
}

#[test]
fn an_isolated_primary_stops_in_both_modes_and_one_with_a_replica_needs_no_operator() {
    for durability in [SYNCHRONOUS, ASYNCHRONOUS] {
        let mut world = whole(2, durability);
        let without_the_operator = |world: &mut World| {
            for _ in 0..=LEASE.as_secs() {
                [Event::Stream(1), Event::Wait(1)].into_iter().for_each(|event| world.happen(event));
            }
            world.writable()
        };
        assert_eq!(without_the_operator(&mut world), [0]);
        world.happen(Event::Isolate(0));
        assert!(without_the_operator(&mut world).is_empty());
        settle(&mut world);
        assert_eq!(world.writable(), [1]);
    }
    let mut single = whole(1, SYNCHRONOUS);
    single.happen(Event::Wait(100));
    assert_eq!(single.writable(), [0]);
}

#[test]
fn a_primary_that_may_still_have_a_replica_is_not_replaced() {
    let mut world = whole(3, ASYNCHRONOUS);
    [Event::Hide(0), Event::Hide(1), Event::Cut(2)].into_iter().for_each(|event| world.happen(event));
    assert_eq!(settle(&mut world), Step::Stuck(Impasse::MayStillServe(1)));
    assert_eq!(world.writable(), [0]);

    // A replica that went silent earlier has been taken off the witnesses.
    let mut world = whole(3, ASYNCHRONOUS);
    world.happen(Event::Crash(1));
    settle(&mut world);
    world.happen(Event::Crash(0));
    settle(&mut world);
    assert_eq!(world.writable(), [2]);
}

#[test]
fn a_paused_replica_is_left_alone_and_one_that_lacks_wal_is_copied() {
    let mut world = whole(2, SYNCHRONOUS);
    world.reached.clear();
    world.happen(Event::Pause(1));
    assert_eq!(settle(&mut world), Step::Wait(Awaited::ToCatchUp(1)));
    assert!(!world.reached.contains("CopyBeside"));
    [Event::Heal(1), Event::Gap(1)].into_iter().for_each(|event| world.happen(event));
    assert_eq!(settle(&mut world), Step::Done);
    assert!(world.reached.contains("CopyBeside"));
}

/// A primary, and a replica that is not streaming and that no commit waits for.
fn pair() -> (Wish, View) {
    let ledger =
        Ledger { revision: 1, term: 1, phase: Phase::Ruling, founder: "first".into(), ..Ledger::default() };
    let place = |seat, state| {
        let report = Report {
            holder: Holder { seat, life: 0 },
            ledger: Some(ledger.clone()),
            term: Some(1),
            state,
            position: Some(100),
            needs_restart: Some(false),
            clock: Some(LEASE),
            ..Report::default()
        };
        let pod = Some(Pod { is_ready: true, is_running: true, ..Pod::default() });
        (seat, Place { volume: Volume::Bound, pod, report: Some(report), is_informed: true })
    };
    let places = [place(0, State::Leading), place(1, State::Following)].into();
    (
        Wish { instances: 2, uid: "second".into(), ..Wish::default() },
        View { ledger: Some(ledger), places, ..View::default() },
    )
}

fn report(view: &mut View, seat: u8) -> &mut Report {
    view.places.get_mut(&seat).unwrap().report.as_mut().unwrap()
}

#[test]
fn a_stuck_replica_is_kept_if_it_is_ahead_or_its_old_agent_may_be_mistaken() {
    let (wish, mut view) = pair();
    report(&mut view, 1).is_stuck = true;
    assert_eq!(plan::next(&wish, &view), Step::Assign(1, Task::Copy));
    report(&mut view, 1).clock = None;
    assert_eq!(plan::next(&wish, &view), Step::Wait(Awaited::ToCatchUp(1)));
    report(&mut view, 1).has_replayed = true;
    assert_eq!(plan::next(&wish, &view), Step::Assign(1, Task::Copy));
    report(&mut view, 1).position = Some(101);
    assert_eq!(plan::next(&wish, &view), Step::Wait(Awaited::ToCatchUp(1)));
}

#[test]
fn a_rollout_stops_at_a_replica_with_other_collations() {
    let (wish, mut view) = pair();
    view.places.get_mut(&0).unwrap().pod.as_mut().unwrap().is_outdated = true;
    report(&mut view, 1).closed = Some(Closed::Collations("an index".into()));
    assert_eq!(plan::next(&wish, &view), Step::Wait(Awaited::ToOpen(1)));
}

#[test]
fn a_conflict_or_a_restore_gives_the_cluster_a_new_archive_folder() {
    let (wish, mut view) = pair();
    let fork = |view: &View| match plan::next(&wish, view) {
        Step::Record(next, Change::ArchiveForked(cause)) => Some((next.archive_uid(), cause)),
        _ => None,
    };
    let conflict = Some(ArchiveConflict { archive_uid: "first".into(), file: "00000002.history".into() });
    report(&mut view, 1).archive = Some(ArchiveReport { conflict, ..ArchiveReport::default() });
    assert_eq!(fork(&view), Some(("second-r2".into(), ForkCause::Conflict(1))));
    // A deposed primary has diverged itself.
    report(&mut view, 1).term = Some(0);
    assert_eq!(fork(&view), None);

    view.shares_archive = true;
    assert_eq!(fork(&view), Some(("second".into(), ForkCause::Restored)));
    assert!(!plan::may_inform(&view, view.ledger.as_ref().unwrap(), 0));
}

#[test]
fn settings_are_good_once_every_instance_runs_with_them() {
    let (_, mut view) = pair();
    let settings = |work_mem: &str, other: &str, hba: &str| Settings {
        parameters: [("work_mem".into(), work_mem.into()), ("other".into(), other.into())].into(),
        hba: vec![hba.into()],
    };
    let (good, wanted) = (settings("9MB", "1", "good"), settings("plenty", "2", "bad"));
    report(&mut view, 1).rejected_parameters.insert("work_mem".into());
    report(&mut view, 1).is_hba_rejected = true;
    assert_eq!(plan::good_settings(&view, &wanted, Some(&good)), Some(settings("9MB", "2", "good")));
    report(&mut view, 0).needs_restart = Some(true);
    assert_eq!(plan::good_settings(&view, &wanted, Some(&good)), None);
}
