//! Which settings each member's pod has, and which it can be given.

use std::collections::{BTreeMap, BTreeSet};

use windvane::prelude::*;
use windvane_stateful::{pods, replacement};

use crate::{
    cluster::Cx,
    heritage::Heritage,
    member_settings::MemberSettings,
    objects::Objects,
    observe::Holdings,
    plan::{Seat, View},
};

const PODS_ACCEPTED: &str = "PodsAccepted";

pub struct Rollout<'a> {
    objects: &'a Objects<'a>,
    held: &'a Holdings,
    heritage: &'a Heritage,
    pub desired: MemberSettings,
    last_good: Option<MemberSettings>,
    /// Why the API server would refuse a member's pod with the desired settings.
    refusals: BTreeMap<Seat, String>,
}

impl<'a> Rollout<'a> {
    /// Tries, in a dry run, each pod that would be created with new settings. Sets the condition `PodsAccepted`.
    pub async fn check(
        cx: &Cx,
        objects: &'a Objects<'a>,
        held: &'a Holdings,
        heritage: &'a Heritage,
    ) -> Self {
        let desired = MemberSettings::desired(objects.cluster, heritage.version);
        let last_good = MemberSettings::last_good(objects.cluster);
        let mut rollout = Self { objects, held, heritage, desired, last_good, refusals: BTreeMap::new() };
        let existing = held.pods.keys().chain(held.claims.keys()).copied();
        for seat in BTreeSet::from_iter(existing.chain(0..objects.cluster.spec.replicas)) {
            if let Err(refusal) = rollout.try_desired(cx, seat).await {
                rollout.refusals.insert(seat, refusal.to_string());
            }
        }
        match rollout.refusal() {
            Some(refusal) => cx.condition(PODS_ACCEPTED, false, replacement::POD_REFUSED, refusal),
            None => cx.remove_condition(PODS_ACCEPTED),
        }
        rollout
    }

    async fn try_desired(&self, cx: &Cx, seat: Seat) -> Result<()> {
        let has_fallback = self.last_good.as_ref().is_some_and(|last_good| *last_good != self.desired);
        match self.held.pods.get(&seat) {
            Some(old) if !self.has_desired_settings(seat) => {
                replacement::check(cx, old, self.build(seat, &self.desired)?).await
            }
            None if has_fallback => cx.dry_run(self.build(seat, &self.desired)?).await,
            _ => Ok(()),
        }
    }

    /// The pod to create for a member that has none. It has the last good settings if the desired ones are refused,
    /// or keep another member down.
    pub fn pod(&self, seat: Seat, view: &View) -> Result<Pod> {
        let falls_back = self.is_refused(seat) || view.needs_last_good_settings(seat);
        match self.last_good.as_ref().filter(|_| falls_back) {
            Some(last_good) => self.build(seat, &last_good.in_place_of(&self.desired)),
            None => self.build(seat, &self.desired),
        }
    }

    /// The API server's first refusal.
    pub fn refusal(&self) -> Option<&str> {
        self.refusals.values().next().map(String::as_str)
    }

    pub fn is_refused(&self, seat: Seat) -> bool {
        self.refusals.contains_key(&seat)
    }

    pub fn has_desired_settings(&self, seat: Seat) -> bool {
        self.has(seat, &self.desired)
    }

    pub fn has_last_good_settings(&self, seat: Seat) -> bool {
        self.last_good.as_ref().is_some_and(|last_good| self.has(seat, last_good))
    }

    /// Whether the pods of two members were created with the same settings.
    pub fn have_same_settings(&self, one: Seat, other: Seat) -> bool {
        let stamp =
            |seat| self.held.pods.get(&seat).map(|pod| pod.annotations().get("windvane.dev/settings"));
        stamp(one) == stamp(other)
    }

    fn has(&self, seat: Seat, settings: &MemberSettings) -> bool {
        let digest = Objects::digest(settings, self.volume_size(seat));
        self.held.pods.get(&seat).is_some_and(|pod| !pods::is_outdated(pod, &digest))
    }

    fn build(&self, seat: Seat, settings: &MemberSettings) -> Result<Pod> {
        self.objects.pod(seat, settings, self.volume_size(seat))
    }

    fn volume_size(&self, seat: Seat) -> u64 {
        self.heritage.storage.usable(self.held.claims.get(&seat))
    }
}
