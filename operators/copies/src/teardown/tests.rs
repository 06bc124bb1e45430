//! The real plans in a model of one pool, whose objects are deleted in any order while reconciles are cut short.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;

const IMAGE: usize = 0;
const CONTAINER: usize = 1;
const REVISION: usize = 2;
const RESET: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Life {
    Present,
    Deleted,
    Orphaned,
    Gone,
}

#[derive(Debug)]
struct Object {
    kind: Kind,
    life: Life,
    was_orphaned: bool,
    subvolumes: Vec<Shelf>,
    has_record: bool,
    has_pod: bool,
    is_pod_deleted: bool,
}

struct World {
    objects: [Object; 4],
    is_revision_pinned: bool,
    pool: ObservedPool,
    has_pool_pvc: bool,
    reached: BTreeSet<String>,
}

impl World {
    fn new(random: &mut Rng) -> Self {
        let object = |kind, subvolumes: &[Shelf]| Object {
            kind,
            life: Life::Present,
            was_orphaned: false,
            subvolumes: subvolumes.to_vec(),
            has_record: true,
            has_pod: subvolumes.contains(&Shelf::Volumes),
            is_pod_deleted: false,
        };
        let objects = [
            object(Kind::Image, &[Shelf::Snapshots, Shelf::Volumes][..random.usize(1..=2)]),
            object(Kind::Container, &[Shelf::Volumes]),
            object(Kind::Revision, &[Shelf::Snapshots]),
            object(Kind::Reset, &[]),
        ];
        let has_filesystem = random.bool();
        let pool = ObservedPool {
            is_orphaned: random.u8(..4) == 0,
            has_unopened_pvc: !has_filesystem,
            has_filesystem,
        };
        Self {
            objects,
            is_revision_pinned: random.bool(),
            pool,
            has_pool_pvc: true,
            reached: BTreeSet::new(),
        }
    }

    fn is_needed(&self, index: usize) -> bool {
        self.objects[CONTAINER].life != Life::Gone
            && (index == IMAGE || index == REVISION && self.is_revision_pinned)
    }

    fn delete(&mut self, index: usize, life: Life) {
        let object = &mut self.objects[index];
        if object.life == Life::Present {
            object.life = life;
            object.was_orphaned = life == Life::Orphaned;
        }
    }

    fn note(&mut self, step: impl std::fmt::Debug) {
        self.reached.extend(format!("{step:?}").split('(').next().map(str::to_owned));
    }

    /// The operator is killed after `steps_until_crash` steps.
    fn reconcile(&mut self, index: usize, steps_until_crash: usize) {
        let object = &self.objects[index];
        if !matches!(object.life, Life::Deleted | Life::Orphaned) {
            return;
        }
        let has_revision = index == CONTAINER && self.objects[REVISION].life != Life::Gone;
        let steps = plan(&Observed {
            kind: object.kind,
            is_orphaned: object.life == Life::Orphaned,
            needed_by: self.is_needed(index).then(String::new),
            has_pod: object.has_pod,
            revision: has_revision.then(String::new),
        });
        for (number, step) in steps.into_iter().enumerate() {
            if number == steps_until_crash {
                return;
            }
            self.note(&step);
            let is_needed = self.is_needed(index);
            let object = &mut self.objects[index];
            assert!(!object.was_orphaned || step == Step::KeepData);
            match step {
                Step::KeepData => {}
                Step::WaitWhileInUse(_) | Step::WaitForPods | Step::WaitForRevision(_) => return,
                Step::DeleteRequests => {
                    self.is_revision_pinned = false;
                    self.delete(REVISION, Life::Deleted);
                    self.delete(RESET, Life::Deleted);
                }
                Step::DeletePods => object.is_pod_deleted = true,
                Step::DeleteSubvolume(shelf) => {
                    assert!(!is_needed && !object.has_pod, "{object:?} is in use");
                    object.subvolumes.retain(|other| *other != shelf);
                }
                Step::DeleteRecord => {
                    assert_eq!(object.subvolumes, [], "{object:?} would leak");
                    object.has_record = false;
                }
            }
        }
        self.objects[index].life = Life::Gone;
    }

    fn reconcile_pool(&mut self) {
        let step = plan_pool(self.pool);
        self.note(step);
        match step {
            PoolStep::Keep => {}
            PoolStep::OpenPvc => {
                self.pool = ObservedPool { has_unopened_pvc: false, has_filesystem: true, ..self.pool }
            }
            PoolStep::EraseIfEmpty => self.pool.has_filesystem = self.has_data(),
            PoolStep::DeleteObjects => {
                assert!(!self.has_data(), "the pool's PVC is deleted with data on it");
                self.has_pool_pvc = false;
            }
        }
    }

    fn has_data(&self) -> bool {
        self.objects.iter().any(|object| !object.subvolumes.is_empty())
    }
}

#[test]
fn in_any_order_of_deletions_no_data_goes_early_and_none_is_left_unless_orphaned() {
    let mut reached = BTreeSet::new();
    for seed in 0..500 {
        let mut random = Rng::with_seed(seed);
        let mut world = World::new(&mut random);
        for _ in 0..400 {
            let index = random.usize(..world.objects.len());
            match random.u8(..8) {
                0 => world.delete(index, if random.u8(..5) == 0 { Life::Orphaned } else { Life::Deleted }),
                1 | 2 => world.objects[index].has_pod &= !world.objects[index].is_pod_deleted,
                3 => world.reconcile_pool(),
                _ => world.reconcile(index, random.usize(..12)),
            }
        }
        for index in [CONTAINER, REVISION, RESET, IMAGE].repeat(4) {
            world.delete(index, Life::Deleted);
            world.objects[index].has_pod &= !world.objects[index].is_pod_deleted;
            world.reconcile(index, usize::MAX);
        }
        for _ in 0..3 {
            world.reconcile_pool();
        }
        for object in &world.objects {
            assert_eq!((object.life, object.has_record), (Life::Gone, object.was_orphaned), "seed {seed}");
        }
        assert_eq!(world.has_pool_pvc, world.pool.is_orphaned || world.has_data(), "seed {seed}");
        reached.append(&mut world.reached);
    }
    let steps = "KeepData WaitWhileInUse DeleteRequests DeletePods WaitForPods DeleteSubvolume DeleteRecord WaitForRevision \
                 Keep OpenPvc EraseIfEmpty DeleteObjects";
    assert_eq!(reached, steps.split_whitespace().map(str::to_owned).collect());
}
