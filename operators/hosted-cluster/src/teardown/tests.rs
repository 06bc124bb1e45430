//! The real plans in a model of one cluster with one Machine on one host, which are deleted in any order.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;

const TICK: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Life {
    #[default]
    Present,
    Deleted,
    Orphaned,
    Gone,
}

#[derive(Debug, Default)]
struct World {
    cluster: Life,
    machine: Life,
    host: Life,
    was_cluster_orphaned: bool,
    is_marked_deleting: bool,
    is_control_plane_deleted: bool,
    is_control_plane_gone: bool,
    is_namespace_gone: bool,
    /// The control plane is down for a while.
    has_outage: bool,
    /// A PodDisruptionBudget forbids every eviction.
    has_budget: bool,
    is_drained: bool,
    observed_machine: ObservedMachine,
    observed_host: ObservedHost,
    reached: BTreeSet<String>,
}

impl Life {
    fn is_ending(self) -> bool {
        matches!(self, Self::Deleted | Self::Orphaned)
    }

    fn end(&mut self, life: Self) {
        if *self == Self::Present {
            *self = life;
        }
    }
}

impl World {
    fn note(&mut self, kind: &str, step: impl std::fmt::Debug) {
        self.reached.extend(format!("{kind}:{step:?}").split('(').next().map(str::to_owned));
    }

    fn reconcile_cluster(&mut self) {
        let steps = plan_cluster(&ObservedCluster {
            is_orphaned: self.cluster == Life::Orphaned,
            has_machine_deployment: false,
            machine: (self.machine != Life::Gone).then(String::new),
            has_control_plane_pod: !self.is_control_plane_gone,
            has_namespace: !self.is_namespace_gone,
        });
        if steps.is_empty() {
            assert_eq!(self.is_namespace_gone, self.cluster == Life::Deleted, "{self:?}");
            self.cluster = Life::Gone;
        }
        for step in steps {
            self.note("cluster", &step);
            assert_eq!(self.cluster, Life::Deleted);
            match step {
                ClusterStep::MarkDeleting => self.is_marked_deleting = true,
                ClusterStep::DeleteMachines => self.machine.end(Life::Deleted),
                ClusterStep::WaitForMachines | ClusterStep::WaitForControlPlane => {}
                ClusterStep::DeleteControlPlane => {
                    assert_eq!(self.machine, Life::Gone);
                    self.is_control_plane_deleted = true;
                }
                ClusterStep::DeleteNamespace => {
                    assert!(self.is_control_plane_gone);
                    self.is_namespace_gone = true;
                }
            }
        }
    }

    fn reconcile_machine(&mut self, steps_until_crash: usize) {
        let observed = ObservedMachine {
            is_orphaned: self.machine == Life::Orphaned,
            is_cluster_serving: !self.has_outage && !self.is_control_plane_deleted,
            is_cluster_ending: self.is_marked_deleting,
            ..self.observed_machine
        };
        for (number, step) in plan_machine(observed).into_iter().enumerate() {
            if number == steps_until_crash {
                return;
            }
            self.note("machine", step);
            assert_eq!(self.machine, Life::Deleted);
            match step {
                MachineStep::WaitForCluster => return,
                MachineStep::Drain(drain) | MachineStep::TryToDrain(drain) => {
                    assert!(drain.respects_budgets || self.is_marked_deleting);
                    self.is_drained |= !(self.has_budget && drain.respects_budgets);
                    if !self.is_drained && matches!(step, MachineStep::Drain(_)) {
                        return;
                    }
                }
                MachineStep::ReleaseHost => {
                    let limit = if observed.is_node_lost { Some(SILENT_DRAIN) } else { None };
                    let has_waited = limit
                        .into_iter()
                        .chain(observed.drain_timeout)
                        .any(|limit| observed.deleted_for >= limit);
                    assert!(self.is_drained || self.is_marked_deleting || has_waited, "{self:?}");
                    self.observed_machine.is_releasing = true;
                }
                MachineStep::DeleteNode => assert!(self.observed_machine.is_releasing),
            }
        }
        self.machine = Life::Gone;
    }

    fn reconcile_host(&mut self) {
        let may_have_pods = self.machine != Life::Gone && !self.observed_machine.is_releasing;
        let step = plan_host(ObservedHost {
            is_orphaned: self.host == Life::Orphaned,
            is_machine_present: may_have_pods,
            ..self.observed_host
        });
        self.note("host", step);
        assert!(self.host == Life::Deleted || step == HostStep::Keep);
        let host = &mut self.observed_host;
        match step {
            HostStep::Keep => self.host = Life::Gone,
            HostStep::WaitForMachine => {}
            HostStep::Release => host.is_held = false,
            HostStep::Visit => {
                assert!(!may_have_pods, "the host is wiped under a Machine");
                host.is_dirty = false;
                host.was_visited = true;
            }
            HostStep::WaitForReinstall => host.has_tenant = false,
            HostStep::DeleteRecord => {
                assert!(!host.has_tenant && !host.is_dirty);
                self.host = Life::Gone;
            }
        }
    }

    fn tick(&mut self, random: &mut Rng) {
        if self.machine.is_ending() {
            self.observed_machine.deleted_for += TICK;
        }
        match random.u8(..4) {
            0 if self.cluster.is_ending() => self.reconcile_cluster(),
            1 if self.machine.is_ending() => self.reconcile_machine(random.usize(..8)),
            2 if self.host.is_ending() => self.reconcile_host(),
            _ => self.is_control_plane_gone = self.is_control_plane_deleted,
        }
    }
}

#[test]
fn in_any_order_of_deletions_no_host_is_wiped_undrained_and_no_tenant_holds_up_its_clusters_deletion() {
    let mut reached = BTreeSet::new();
    for seed in 0..1000 {
        let mut random = Rng::with_seed(seed);
        let mut world = World {
            has_budget: random.bool(),
            observed_machine: ObservedMachine {
                has_host: true,
                is_node_lost: random.u8(..4) == 0,
                drain_timeout: random.bool().then(|| TICK * random.u32(..40)),
                ..ObservedMachine::default()
            },
            observed_host: ObservedHost {
                is_held: true,
                is_dirty: true,
                has_tenant: true,
                ..Default::default()
            },
            ..World::default()
        };
        for _ in 0..100 {
            let life = if random.u8(..5) == 0 { Life::Orphaned } else { Life::Deleted };
            match random.u8(..40) {
                0 => world.cluster.end(life),
                1 => world.machine.end(life),
                2 => world.host.end(life),
                3 | 4 => world.has_outage = random.bool(),
                _ => {}
            }
            world.was_cluster_orphaned |= world.cluster == Life::Orphaned;
            world.tick(&mut random);
        }
        world.cluster.end(Life::Deleted);
        world.host.end(Life::Deleted);
        for _ in 0..300 {
            world.tick(&mut random);
        }
        if !world.was_cluster_orphaned {
            assert_eq!([world.cluster, world.machine, world.host], [Life::Gone; 3], "seed {seed}: {world:?}");
        }
        reached.append(&mut world.reached);
    }
    // Each plan has this many kinds of step.
    for (kind, count) in [("cluster", 6), ("machine", 5), ("host", 6)] {
        assert_eq!(reached.iter().filter(|step| step.starts_with(kind)).count(), count, "{reached:?}");
    }
}
