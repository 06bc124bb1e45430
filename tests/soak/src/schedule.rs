//! Drawing one round's faults from a seed.

use std::time::Duration;

use stateful_rig::NODES;
use windvane_test::Cut;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    PowerCut(&'static str),
    Partition(&'static str, Cut),
    DeletePod(&'static str),
    /// It loses a copy for good, so it comes only first in a round, when the other copies are known to be sound.
    DeletePvc(&'static str),
    FullVolume(&'static str),
    /// SIGKILL, as from the OOM killer, to the oldest or the newest process of the server.
    OomKill(&'static str, Victim),
    /// The server's processes get no CPU.
    Freeze(&'static str),
    BadSpec(usize),
    Scale(usize),
    KillOperator,
    KillApiServer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Victim {
    Oldest,
    Newest,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edge {
    Begin,
    End,
}

/// What happens how long after the round's start, in order.
pub type Schedule = Vec<(Duration, Edge, Fault)>;

impl Fault {
    pub fn name(self) -> &'static str {
        match self {
            Self::PowerCut(_) => "power cut",
            Self::Partition(_, Cut::ApiServer) => "partition from the API server",
            Self::Partition(..) => "partition",
            Self::DeletePod(_) => "pod deleted",
            Self::DeletePvc(_) => "PVC deleted",
            Self::FullVolume(_) => "full volume",
            Self::OomKill(..) => "OOM kill",
            Self::Freeze(_) => "frozen server",
            Self::BadSpec(_) => "bad spec",
            Self::Scale(_) => "scaling",
            Self::KillOperator => "operator killed",
            Self::KillApiServer => "API server killed",
        }
    }
}

/// Half of the faults last a few seconds, so that they end while the cluster is still reacting. The others outlast
/// every timeout that leads to a failover.
pub fn draw(seed: u64, scales: usize, bad_specs: usize) -> Schedule {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut schedule = Schedule::new();
    let mut add = |start: u64, length: u64, fault: Fault| {
        schedule.push((Duration::from_millis(start), Edge::Begin, fault));
        schedule.push((Duration::from_millis(start + length), Edge::End, fault));
    };
    if random.u8(..4) == 0 {
        add(0, 0, Fault::DeletePvc(NODES[random.usize(..NODES.len())]));
    }
    let mut start = 1;
    for _ in 0..random.u8(8..=28) {
        let node = NODES[random.usize(..NODES.len())];
        let length = if random.bool() { random.u64(500..6_000) } else { random.u64(6_000..60_000) };
        let fault = match random.u8(..16) {
            0 | 1 => {
                // The power comes back, and fails again while the node is starting or recovering.
                add(start, 500, Fault::PowerCut(node));
                start += random.u64(4_000..14_000);
                Fault::PowerCut(node)
            }
            2 => Fault::PowerCut(node),
            3 | 4 => Fault::Partition(node, Cut::Everything),
            5 => Fault::Partition(node, Cut::ApiServer),
            6 | 7 => Fault::DeletePod(node),
            8 => Fault::FullVolume(node),
            9 => Fault::OomKill(node, Victim::Oldest),
            10 => Fault::OomKill(node, Victim::Newest),
            11 => Fault::Freeze(node),
            12 => Fault::BadSpec(random.usize(..bad_specs)),
            13 => Fault::Scale(random.usize(..scales)),
            14 => Fault::KillOperator,
            _ => Fault::KillApiServer,
        };
        let is_instant = matches!(fault, Fault::DeletePod(_) | Fault::OomKill(..) | Fault::Scale(_));
        add(start, if is_instant { 0 } else { length }, fault);
        start += random.u64(..8_000);
    }
    schedule.sort_by_key(|(time, ..)| *time);
    schedule
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_seed_gives_one_schedule_and_a_few_seeds_give_every_fault() {
        assert_eq!(draw(7, 2, 2), draw(7, 2, 2));
        let faults = (0..30).flat_map(|seed| draw(seed, 2, 2)).map(|(_, _, fault)| fault.name());
        assert_eq!(BTreeSet::from_iter(faults).len(), 12);
    }
}
