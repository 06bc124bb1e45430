//! Which replicas commits wait for.

use std::collections::BTreeSet;

use super::{Change, Durability, Report, Scene, Step};
use crate::ledger::{Holder, Quorum, Seat};

/// What to require, with these replicas at hand.
pub fn of(durability: Durability, members: BTreeSet<Holder>) -> Quorum {
    match durability {
        Durability::Synchronous { acks, is_strict } => {
            Quorum { acks: acks.min(members.len()).max(is_strict.into()), members }
        }
        Durability::Asynchronous { .. } => Quorum::default(),
    }
}

/// A change to the ledger, if one is due. `next_out` is about to be disturbed, so commits stop
/// waiting for it first.
pub fn adjust(scene: Scene, leader: &Report, next_out: Option<Seat>, admits: bool) -> Option<Step> {
    let Scene { wish, view, ledger } = scene;
    let present = ledger.required.members.iter().filter(|member| {
        let is_replaced = view.place(member.seat).report.iter().any(|report| report.holder != **member);
        !is_replaced && (!scene.is_current(leader) || !leader.absent.contains(member))
    });
    let mut members =
        BTreeSet::from_iter(present.copied().chain(scene.in_step().into_iter().filter(|_| admits)));
    members.retain(|member| {
        Some(member.seat) != next_out && view.place(member.seat).pod.is_some_and(|pod| !pod.is_ending)
    });
    let mut wanted = if ledger.is_standby { Quorum::default() } else { of(wish.durability, members) };
    if wanted.members.len() < wanted.acks && ledger.required.acks > 0 {
        // Strict, and nobody is there: commits wait for whoever comes back.
        wanted = ledger.required.clone();
    }

    if wanted != ledger.required {
        let next = ledger.amended(|it| (it.proven, it.required) = (ledger.proven.or(&wanted), wanted));
        return Some(Step::Record(next, Change::Required));
    }
    let is_proven = ledger.proven != wanted && scene.is_current(leader) && leader.has_proof;
    is_proven.then(|| Step::Record(ledger.amended(|it| it.proven = wanted), Change::Proven))
}
