//! What users are told: the status, and a sentence for each step.

use windvane::{Object, kube::ResourceExt};
use windvane_stateful::{pods::PodReading, program::shortened};

use crate::{
    api::{MemberState, MemberStatus},
    cluster::Cx,
    objects::Objects,
    observe::{Holdings, Observation},
    plan::{self, Awaited, Impasse, Seat, Step, Volume, Wish},
    primaries::{Cause, Change, Primaries},
    slots::{SLOTS, Slots},
};

/// The condition that is false while some members have the agent of release 0.1.0.
const FENCING: &str = "Fencing";

pub struct Reporter<'a> {
    pub objects: &'a Objects<'a>,
    pub held: &'a Holdings,
    pub seen: &'a Observation,
    pub wish: &'a Wish,
    pub primaries: &'a Primaries,
}

/// How a step shows among the events.
pub enum Notice {
    None,
    Normal(&'static str),
    Warning(&'static str),
}

impl Reporter<'_> {
    pub fn status(&self, cx: &Cx) {
        let view = &self.seen.view;
        let served = Slots::from_iter(view.nodes().map(|(_, node)| &node.me.slots));
        let number = |version: &&String| Vec::from_iter(version.split('.').map(|it| it.parse::<u32>().ok()));
        cx.status(|status| {
            status.members = view.places.keys().map(|seat| self.member(*seat)).collect();
            status.version = self.seen.versions.iter().min_by_key(number).cloned().or(status.version.take());
            status.formed = view.has_formed || served.len() == SLOTS;
            if served.len() == SLOTS {
                status.shards = view.shards().into_iter().map(|shard| u8::from(view.has_slots(shard))).sum();
                status.slots_to_move = plan::left_to_move(self.wish, view);
            }
        });
        let unfenced = view.nodes().filter(|(_, node)| !node.me.has_fencing).map(|(seat, _)| seat);
        let unfenced = self.names(unfenced);
        if unfenced.is_empty() {
            cx.remove_condition(FENCING);
        } else {
            let message = format!(
                "these members have an agent that does not stop a cut-off primary: {unfenced}; set agentImage to the operator's image to restart them one at a time"
            );
            cx.condition(FENCING, false, "OldAgent", message);
        }
    }

    /// Posts an event for a change of primary that the members have made by themselves.
    pub fn change(&self, cx: &Cx, Change { from, to, cause }: &Change) {
        let message = format!(
            "{} has replaced the primary {}: {cause}",
            self.objects.member(*to),
            self.objects.member(*from)
        );
        match cause {
            Cause::SteppedDown => cx.event("PrimaryChanged", message),
            _ => cx.warning("FailedOver", message),
        }
    }

    fn names(&self, seats: impl IntoIterator<Item = Seat>) -> String {
        Vec::from_iter(seats.into_iter().map(|seat| self.objects.member(seat))).join(", ")
    }

    fn member(&self, seat: Seat) -> MemberStatus {
        let view = &self.seen.view;
        let state = match view.node(seat) {
            None => MemberState::Down,
            Some(_) if view.head(seat.shard) == Some(seat) => MemberState::Primary,
            Some(node) if node.is_primary() => MemberState::Outside,
            Some(_) if view.serves(seat) => MemberState::Replica,
            Some(_) => MemberState::Syncing,
        };
        let slots = view
            .node(seat)
            .map(|node| shortened(&node.me.slots.to_string()))
            .filter(|slots| !slots.is_empty());
        MemberStatus { name: self.objects.member(seat), state, slots, message: self.trouble(seat) }
    }

    fn trouble(&self, seat: Seat) -> Option<String> {
        if let Some(node) = self.seen.view.node(seat) {
            let is_fenced = node.is_fenced && node.is_primary() && !node.me.slots.is_empty();
            return match self.seen.troubles.get(&seat) {
                _ if node.is_volume_full => Some("its volume is full".into()),
                Some(trouble) => Some(trouble.clone()),
                None if is_fenced && !node.is_open => Some(
                    "it has restarted, and refuses writes while another member may have later ones".into(),
                ),
                None if is_fenced => Some("it refuses writes until it is confirmed as the primary".into()),
                None => node.write_refusal.clone(),
            };
        }
        let pod = self.held.pods.get(&seat).filter(|pod| !pod.is_deleted())?;
        let last_words = pod.last_words().filter(|_| !pod.is_running()).map(|log| {
            let lines = Vec::from_iter(log.lines().map(str::trim).filter(|line| !is_routine(line)));
            lines[lines.len().saturating_sub(3)..].join(" ")
        });
        last_words
            .filter(|words| !words.is_empty())
            .or(pod.obstacle())
            .or(self.seen.troubles.get(&seat).cloned())
            .map(|text| shortened(&text))
    }

    pub fn describe(&self, step: &Step) -> (Notice, String) {
        let (view, name) = (&self.seen.view, |seat: &Seat| self.objects.member(*seat));
        match step {
            Step::Meet(_) => (Notice::None, "telling the members where the others are".into()),
            Step::Open(seat) => (Notice::None, format!("admitting {}", name(seat))),
            Step::Follow(seat, head) => {
                (Notice::None, format!("making {} a replica of {}", name(seat), name(head)))
            }
            Step::Assign(grants) if view.has_formed => {
                let slots = Slots::from_iter(grants.iter().map(|(_, slots)| slots));
                (Notice::Warning("SlotsLost"), format!("serving slots {slots} again, without their keys"))
            }
            Step::Assign(_) => (Notice::Normal("Formed"), "giving out the slots".into()),
            Step::TakeOver(seat) => (Notice::Warning("TookOver"), self.describe_takeover(*seat)),
            Step::HandOverTo(seat) => (Notice::Normal("HandedOver"), self.describe_handover(*seat)),
            Step::Forget(id) => (Notice::None, format!("forgetting the former member {id}")),
            Step::Move(_) | Step::Wait(Awaited::Moves) => {
                (Notice::None, format!("moving slots: {} to go", plan::left_to_move(self.wish, view)))
            }
            Step::Relax(seat) => (Notice::None, format!("giving {} its own settings back", name(seat))),
            Step::Finish { slot, .. } | Step::Close { slot, .. } => {
                (Notice::Normal("SlotMended"), format!("finishing an interrupted move of slot {slot}"))
            }
            Step::DeletePod(seat) => (
                Notice::Normal("Restarting"),
                format!("restarting {}: {}", name(seat), self.restart_cause(*seat)),
            ),
            Step::AbandonPod(seat) | Step::DeleteVolume(seat) => (
                Notice::Warning("Replacing"),
                format!("replacing {}: {}", name(seat), self.replacement_cause(*seat)),
            ),
            Step::Retire(seats) => (
                Notice::Normal("Removing"),
                format!("removing {}", Vec::from_iter(seats.iter().map(name)).join(", ")),
            ),
            Step::Wait(Awaited::ToServe(seat)) => {
                let why = self.trouble(*seat).map(|why| format!(": {why}")).unwrap_or_default();
                (Notice::None, format!("waiting for {} to serve{why}", name(seat)))
            }
            Step::Wait(Awaited::ToAgree(seat)) => {
                (Notice::None, format!("waiting for {} to agree", name(seat)))
            }
            Step::Wait(Awaited::ToGo(seat)) => (Notice::None, format!("waiting for {} to go", name(seat))),
            Step::Stuck(impasse) => {
                let (reason, message) = self.explain(impasse);
                (Notice::Warning(reason), message)
            }
            Step::Done => (Notice::None, String::new()),
        }
    }

    fn describe_takeover(&self, seat: Seat) -> String {
        let view = &self.seen.view;
        let name = self.objects.member(seat);
        let keys = view.node(seat).map_or(0, |node| node.keys);
        let Some(old) = view.node(seat).and_then(|node| view.last_seat(node.me.primary.as_ref()?)) else {
            return format!("{name} takes over with {keys} keys from a primary that is gone");
        };
        let uid = self.objects.cluster.uid().unwrap_or_default();
        let cause = self.primaries.cause_of_loss(&uid, old, self.held, view);
        format!("{name} takes over with {keys} keys from the primary {}: {cause}", self.objects.member(old))
    }

    fn describe_handover(&self, seat: Seat) -> String {
        let view = &self.seen.view;
        let head = view.head(seat.shard).unwrap_or(seat);
        let place = view.place(head);
        let cause = if place.node.as_ref().is_some_and(|node| node.is_volume_full) {
            "its volume is full"
        } else if head.number > self.wish.replicas {
            "it is no longer needed"
        } else if place.volume == Volume::Leaving || place.pod.as_ref().is_some_and(|pod| pod.is_outdated) {
            self.restart_cause(head)
        } else {
            "its node has more primaries than another node"
        };
        format!("handing over to {} from {}: {cause}", self.objects.member(seat), self.objects.member(head))
    }

    fn restart_cause(&self, seat: Seat) -> &'static str {
        let place = self.seen.view.place(seat);
        match &place.pod {
            _ if place.volume == Volume::Leaving => "its PVC is being deleted",
            Some(pod) if pod.has_finished => "its pod has ended",
            Some(pod) if pod.is_outdated => "its pod has old settings",
            _ => "it has stopped answering",
        }
    }

    fn replacement_cause(&self, seat: Seat) -> &'static str {
        let place = self.seen.view.place(seat);
        match &place.pod {
            _ if place.volume == Volume::Lost => "its PersistentVolume is gone",
            _ if place.volume == Volume::Mistaken => "its unbound PVC has the wrong size or StorageClass",
            Some(pod) if pod.is_node_lost => "its node has stopped reporting",
            Some(pod) if pod.is_ending => "its node has not confirmed the deletion of its pod",
            Some(pod) if pod.is_unschedulable => "its pod cannot be scheduled",
            _ => "Valkey keeps exiting there, with settings that work for other members",
        }
    }

    /// The operator cannot tell which of two copies has the later writes, so it says what each holds.
    fn describe_stranger(&self, seat: Seat) -> String {
        let view = &self.seen.view;
        let holds = |seat| {
            format!("{} has {} keys", self.objects.member(seat), view.node(seat).map_or(0, |node| node.keys))
        };
        let other = view.head(seat.shard).filter(|head| *head != seat);
        let other = other
            .map_or("its shard has no primary".to_owned(), |head| format!("the primary {}", holds(head)));
        format!(
            "{} outside the cluster, and {other}. Either copy may have writes that the other lacks, so both are kept. Copy the keys that you need from {name} into the cluster, and only then delete the PVC and the pod {name}",
            holds(seat),
            name = self.objects.member(seat)
        )
    }

    fn explain(&self, impasse: &Impasse) -> (&'static str, String) {
        let name = |seat: &Seat| self.objects.member(*seat);
        match impasse {
            Impasse::Lost(slots) => (
                "ShardLost",
                format!(
                    "no copy of slots {} is left: bring back a volume, or set recoverLostShards to serve them empty",
                    shortened(&slots.to_string())
                ),
            ),
            Impasse::Unreachable(seat) => (
                "BestCopyUnreachable",
                format!(
                    "{} may have writes that no other member has: bring it back. To go on without those writes, make \
                     sure that its node is off, delete its PVC, and delete its pod with --force",
                    name(seat)
                ),
            ),
            Impasse::Stranger(seat) => ("KeysInTheWay", self.describe_stranger(*seat)),
            Impasse::VolumeFull(seats) => (
                "VolumeFull",
                format!(
                    "the volume of {} is full or cannot be written: raise storage.size",
                    self.names(seats.clone())
                ),
            ),
            Impasse::WritesRefused(seat) => {
                let refusal = self.seen.view.node(*seat).and_then(|node| node.write_refusal.as_deref());
                ("WritesRefused", format!("{} refuses writes: {}", name(seat), refusal.unwrap_or_default()))
            }
            Impasse::NoRoom { at, needed, limit } => (
                "WouldNotFit",
                format!(
                    "with {} shards {} would need about {} MiB, and may use {} MiB: give the members more memory, or keep the shards",
                    self.wish.shards,
                    name(at),
                    needed >> 20,
                    limit >> 20
                ),
            ),
        }
    }
}

/// Whether a line of a member's log is empty, or is a notice of Valkey's or of the agent's.
fn is_routine(line: &str) -> bool {
    let words = Vec::from_iter(line.split_whitespace());
    words.is_empty() || words.get(1) == Some(&"INFO") || words.get(5) == Some(&"*")
}
