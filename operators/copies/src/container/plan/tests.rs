//! Histories in which a user, the three reconcilers and crashes take turns at random.

use std::collections::BTreeMap;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

/// The writes that a volume or a snapshot holds.
type Data = Vec<usize>;

struct Asked {
    request: Request,
    is_deleted: bool,
    is_gone: bool,
    /// Whether it has succeeded, once it has been told.
    told: Option<bool>,
    /// For a save: the epoch and the data when it was made.
    due: (u32, Data),
    /// For a save: its snapshot when it was told.
    kept: Option<Data>,
    loads: u32,
}

#[derive(Default)]
struct World {
    time: i64,
    asked: Vec<Asked>,
    ledger: Ledger,
    /// What the container's pass is about to do, having read the queue.
    decided: Option<Step>,
    engine: Option<EngineState>,
    volume: (u32, Data),
    snapshots: BTreeMap<String, Data>,
    begun: Vec<usize>,
}

#[derive(Clone, Debug)]
enum Move {
    Write,
    Ask(Wish),
    Delete(usize),
    /// A pass of one request's reconciler.
    Tend(usize),
    /// Half a step of the container's.
    Work,
    /// The operator dies: before it acts, or when it has acted and not yet recorded that.
    Crash {
        acts: bool,
    },
}

impl World {
    fn queue(&self) -> Queue {
        let live = || self.asked.iter().filter(|asked| !asked.is_deleted);
        let saved = live().filter(|asked| asked.kept.is_some());
        Queue {
            requests: live()
                .filter(|asked| asked.told.is_none())
                .map(|asked| asked.request.clone())
                .collect(),
            revisions: saved.map(|asked| asked.request.object.clone()).collect(),
        }
    }

    fn play(&mut self, step: &Move) {
        self.time += 1;
        match step {
            Move::Write => self.volume.1.push(self.time as usize),
            Move::Ask(wish) => {
                let name = self.asked.len().to_string();
                let object = Reference { uid: name.clone(), name };
                let request = Request { object, created: self.time, wish: wish.clone(), is_accepted: false };
                let due = self.volume.clone();
                self.asked.push(Asked {
                    request,
                    is_deleted: false,
                    is_gone: false,
                    told: None,
                    due,
                    kept: None,
                    loads: 0,
                });
            }
            Move::Delete(at) => self.asked.get_mut(*at).into_iter().for_each(|asked| asked.is_deleted = true),
            Move::Tend(at) => self.tend(*at),
            Move::Work => match self.decided.take() {
                None => self.decided = Some(next(&self.ledger, &self.queue(), self.engine.as_ref())),
                Some(step) => self.act(step).into_iter().for_each(|ledger| self.record(ledger)),
            },
            Move::Crash { acts } => {
                self.decided.take().filter(|_| *acts).map(|step| self.act(step));
                self.engine = None;
            }
        }
        for asked in self.asked.iter().filter(|asked| asked.kept.is_some() && !asked.is_gone) {
            assert_eq!(
                self.snapshots.get(&asked.request.object.uid),
                asked.kept.as_ref(),
                "a save has changed"
            );
        }
    }

    fn tend(&mut self, at: usize) {
        let Some(asked) = self.asked.get_mut(at).filter(|asked| !asked.is_gone) else { return };
        let uid = &asked.request.object.uid;
        let ended = self.ledger.operation.as_ref().filter(|it| it.uid == *uid && it.stage == Stage::Ended);
        if asked.is_deleted {
            asked.is_gone = !self.ledger.pins(uid);
            self.snapshots.retain(|name, _| !asked.is_gone || name != uid);
        } else if let Some(ended) = ended.filter(|_| asked.told.is_none()) {
            asked.told = Some(ended.failure.is_none());
            asked.kept = (asked.request.wish == Wish::Save).then(|| self.snapshots[uid].clone());
        }
        asked.request.is_accepted = true;
    }

    fn act(&mut self, step: Step) -> Option<Ledger> {
        match step {
            Step::Rest => self.engine = None,
            Step::Start => {
                if self.volume.0 < self.ledger.epoch {
                    let data = self.ledger.revision.as_ref().map(|it| self.snapshots[&it.uid].clone());
                    self.volume = (self.ledger.epoch, data.unwrap_or_default());
                }
                self.engine = Some(EngineState::Serving);
            }
            Step::Save(uid, ledger) => {
                let (epoch, data) = &self.asked[uid.parse::<usize>().unwrap()].due;
                assert_eq!(self.volume.0, self.ledger.epoch, "a save is of data that has been replaced");
                assert!(*epoch < self.volume.0 || self.volume.1.starts_with(data), "a save lacks a write");
                self.snapshots.insert(uid, self.volume.1.clone());
                return Some(ledger);
            }
            Step::Record(ledger) => return Some(ledger),
        }
        None
    }

    fn record(&mut self, ledger: Ledger) {
        let Some(operation) = &ledger.operation else {
            assert_eq!((ledger.epoch, &ledger.revision), (self.ledger.epoch, &self.ledger.revision));
            self.ledger = ledger;
            return;
        };
        let at: usize = operation.uid.parse().unwrap();
        if self.begun.last() != Some(&at) {
            assert!(self.begun.last() < Some(&at), "a request runs out of turn, or again");
            self.begun.push(at);
        }
        if ledger.epoch != self.ledger.epoch {
            let loaded = ledger.revision.as_ref().map(|revision| &revision.name);
            match &self.asked[at].request.wish {
                Wish::Load(name) => assert_eq!(loaded, Some(name)),
                Wish::Reset => assert_eq!(ledger.revision, self.ledger.revision),
                wish => assert_eq!((wish, loaded), (&Wish::ToImage, None)),
            }
            self.asked[at].loads += 1;
            self.engine = None;
        }
        self.ledger = ledger;
    }
}

fn moves() -> impl Strategy<Value = Move> {
    let which = || 0..6usize;
    let load = which().prop_map(|at| Wish::Load(at.to_string()));
    let wish =
        prop_oneof![4 => Just(Wish::Save), 1 => Just(Wish::Reset), 1 => Just(Wish::ToImage), 3 => load];
    prop_oneof![
        2 => Just(Move::Write),
        2 => wish.prop_map(Move::Ask),
        1 => which().prop_map(Move::Delete),
        16 => which().prop_map(Move::Tend),
        16 => Just(Move::Work),
        1 => any::<bool>().prop_map(|acts| Move::Crash { acts }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn no_save_is_lost_or_leaked_and_each_reset_happens_once(history in prop::collection::vec(moves(), 0..200)) {
        let mut world = World { ledger: Ledger { epoch: 1, ..Ledger::default() }, ..World::default() };
        history.iter().for_each(|step| world.play(step));
        for _ in 0..12 * (world.asked.len() + 1) {
            world.play(&Move::Work);
            (0..world.asked.len()).for_each(|at| world.tend(at));
        }
        let is_current = |uid: &str| world.ledger.revision.iter().any(|revision| revision.uid == uid);
        for Asked { request, is_deleted, is_gone, told, loads, .. } in &world.asked {
            let (uid, is_save) = (&request.object.uid, request.wish == Wish::Save);
            prop_assert_eq!(*is_gone, *is_deleted && !is_current(uid));
            prop_assert_eq!(world.snapshots.contains_key(uid), is_save && !is_gone);
            match told {
                Some(succeeded) => prop_assert_eq!(*loads, u32::from(*succeeded && !is_save)),
                None => prop_assert!(*is_deleted && *loads <= 1),
            }
        }
    }
}

#[test]
fn within_one_second_a_save_goes_before_a_reset() {
    let request = |name: &str, wish| Request {
        object: Reference { name: name.into(), uid: name.into() },
        created: 1,
        wish,
        is_accepted: true,
    };
    let queue =
        Queue { requests: vec![request("a", Wish::Reset), request("b", Wish::Save)], revisions: Vec::new() };
    let Step::Record(ledger) = next(&Ledger::default(), &queue, None) else { panic!("nothing begins") };
    assert_eq!(ledger.operation.unwrap().uid, "b");
}

#[test]
fn a_restored_reset_that_was_loading_is_finished_before_its_request_has_found_its_record() {
    let operation = Operation { uid: "first".into(), stage: Stage::Loading, revision: None, failure: None };
    let ledger = Ledger { epoch: 2, revision: None, operation: Some(operation) };
    let object = Reference { name: "back".into(), uid: "second".into() };
    let restored = Request { object, created: 1, wish: Wish::Reset, is_accepted: false };
    let queue = Queue { requests: vec![restored], revisions: Vec::new() };
    assert_eq!(next(&ledger, &queue, None), Step::Start);

    let serving = Some(&EngineState::Serving);
    let Step::Record(ended) = next(&ledger, &queue, serving) else { panic!("the reset does not end") };
    assert_eq!((ended.epoch, ended.operation.clone().unwrap().failure), (2, None));
    assert_eq!(next(&ended, &queue, serving), Step::Rest);
}
