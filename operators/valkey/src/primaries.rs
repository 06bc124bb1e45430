//! Noticing that a shard has a new primary, and finding out what happened to the old one.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
};

use parking_lot::Mutex;
use windvane::{jiff::Timestamp, prelude::*};
use windvane_stateful::pods::PodReading;

use crate::{
    observe::Holdings,
    plan::{Seat, Shard, View, Volume},
    pod_status::{self, Exit},
};

/// What is known of a cluster that has not been reconciled for this long is dropped.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

/// The latest primary of each shard, by the cluster's UID. It serves only events and the log, so a restart may lose it.
#[derive(Default)]
pub struct Primaries(Mutex<HashMap<String, Cluster>>);

#[derive(Default)]
struct Cluster {
    seen_at: Timestamp,
    primaries: BTreeMap<Shard, Primary>,
}

/// A primary, as it was when it last served.
#[derive(Clone)]
struct Primary {
    seat: Seat,
    pod_uid: Option<String>,
    restarts: i32,
    /// The member that the operator has asked to take its place. That step has an event of its own.
    successor: Option<Seat>,
}

/// A change of primary that the members have made by themselves.
pub struct Change {
    pub from: Seat,
    pub to: Seat,
    pub cause: Cause,
}

/// What has happened to a primary.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    PvcDeleted,
    PodDeleted,
    Exited(Exit),
    Silent,
    /// It runs, and has not restarted since the operator last saw it as the primary.
    SteppedDown,
    /// It runs under a new id.
    Empty,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::PvcDeleted => "its PVC was deleted",
            Self::PodDeleted => "its pod was deleted",
            Self::Exited(Exit::NodeRestarted) => "its node lost power or was rebooted",
            Self::Exited(Exit::OutOfMemory) => "it ran out of memory and was killed",
            Self::Exited(Exit::Failed) => "its Valkey process ended",
            Self::Silent => "it stopped answering, so its node may be off or cut off",
            Self::SteppedDown => "it was told to step down, or was cut off for a while",
            Self::Empty => "it came back without its data",
        })
    }
}

impl Primaries {
    /// Remembers the current primaries, and returns the changes since the last call.
    pub fn update(&self, uid: &str, held: &Holdings, view: &View, now: Timestamp) -> Vec<Change> {
        let mut clusters = self.0.lock();
        clusters.retain(|_, cluster| {
            now.duration_since(cluster.seen_at) < FORGET_AFTER.try_into().unwrap_or_default()
        });
        let Cluster { seen_at, primaries } = clusters.entry(uid.to_owned()).or_default();
        *seen_at = now;
        let mut changes = Vec::new();
        for seat in view.shards().into_iter().filter_map(|shard| view.head(shard)) {
            // A primary that has restarted is not open yet, and may be about to yield.
            let is_serving = view.leads(seat) && view.node(seat).is_some_and(|node| node.is_open);
            let Some(pod) = held.pods.get(&seat).filter(|_| is_serving) else { continue };
            let current =
                Primary { seat, pod_uid: pod.uid(), restarts: pod_status::restarts(pod), successor: None };
            if let Some(old) = primaries.insert(seat.shard, current)
                && old.seat != seat
                && old.successor != Some(seat)
            {
                changes.push(Change {
                    from: old.seat,
                    to: seat,
                    cause: cause(old.seat, Some(&old), held, view),
                });
            }
        }
        changes
    }

    /// Notes that the operator is making `seat` its shard's primary.
    pub fn expect(&self, uid: &str, seat: Seat) {
        let mut clusters = self.0.lock();
        if let Some(primary) =
            clusters.get_mut(uid).and_then(|cluster| cluster.primaries.get_mut(&seat.shard))
        {
            primary.successor = Some(seat);
        }
    }

    /// What has happened to the primary that was at `seat`, and whose node no longer answers.
    pub fn cause_of_loss(&self, uid: &str, seat: Seat, held: &Holdings, view: &View) -> Cause {
        let clusters = self.0.lock();
        let last = clusters.get(uid).and_then(|cluster| cluster.primaries.get(&seat.shard));
        match cause(seat, last.filter(|primary| primary.seat == seat), held, view) {
            Cause::SteppedDown => Cause::Empty,
            cause => cause,
        }
    }
}

fn cause(seat: Seat, last: Option<&Primary>, held: &Holdings, view: &View) -> Cause {
    let place = view.place(seat);
    let is_same = |pod: &&Pod| last.is_none_or(|last| last.pod_uid == pod.uid());
    let pod = held.pods.get(&seat).filter(is_same);
    // Kubernetes deletes the pods of a node that has been silent for five minutes.
    if pod.is_some_and(pod_status::is_node_lost) {
        return Cause::Silent;
    }
    if matches!(place.volume, Volume::Leaving | Volume::Lost | Volume::Unbound) {
        return Cause::PvcDeleted;
    }
    let Some(pod) = pod.filter(|pod| !pod.is_deleted()) else { return Cause::PodDeleted };
    let has_restarted =
        !pod.is_running() || last.is_some_and(|last| pod_status::restarts(pod) > last.restarts);
    match pod_status::last_exit(pod).filter(|_| has_restarted) {
        Some(exit) => Cause::Exited(exit),
        None if place.node.is_some() => Cause::SteppedDown,
        None => Cause::Silent,
    }
}

#[cfg(test)]
mod tests {
    use windvane::serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn a_deleted_pod_a_power_cut_and_an_oom_kill_have_different_causes() {
        let seat = Seat { shard: 0, number: 0 };
        let last = Primary { seat, pod_uid: Some("first".into()), restarts: 1, successor: None };
        let cause_with = |uid: &str, restarts: i32, ended: Value| {
            let container = json!({
                "name": "valkey", "image": "", "imageID": "", "ready": false, "restartCount": restarts,
                "state": {"running": {}}, "lastState": {"terminated": ended},
            });
            let pod =
                from_value(json!({"metadata": {"uid": uid}, "status": {"containerStatuses": [container]}}));
            let held =
                Holdings { pods: [(seat, pod.unwrap())].into(), claims: [].into(), errands: Vec::new() };
            cause(seat, Some(&last), &held, &View::default())
        };
        let rebooted = json!({"exitCode": 255, "reason": "Unknown"});
        let killed = json!({"exitCode": 137, "reason": "OOMKilled"});
        assert_eq!(cause_with("second", 0, Value::Null), Cause::PodDeleted);
        assert_eq!(cause_with("first", 2, rebooted), Cause::Exited(Exit::NodeRestarted));
        assert_eq!(cause_with("first", 2, killed.clone()), Cause::Exited(Exit::OutOfMemory));
        assert_eq!(cause_with("first", 1, killed), Cause::Silent);
    }
}
