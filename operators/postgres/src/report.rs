//! Telling the user: status, conditions and events.

use std::collections::BTreeMap;

use postgres_api::{MemberState, MemberStatus, Phase, Postgresql};
use windvane::{Stance, StatusOf, prelude::*, serde_json::Value};
use windvane_stateful::pods::PodReading;

use crate::{
    cluster::Cx,
    ledger::{self, Ledger, Seat},
    objects::{self, Objects},
    observe::Holdings,
    plan::{Awaited, Change, Durability, Impasse, Loss, Report, Scene, State, Step, Task, View},
    wanted::Complaints,
};

/// No watch tells of what happens inside PostgreSQL, so it is asked: after a step, while waiting, and at rest.
const AT_ONCE: Duration = Duration::from_millis(50);
const SOON: Duration = Duration::from_millis(250);
const NOW_AND_THEN: Duration = Duration::from_secs(2);
/// For how long after the ledger or a pod has changed it is `SOON`.
const BUSY: Duration = Duration::from_secs(60);

const READY: &str = "Ready";
const HEEDED: &str = "AllFieldsActedOn";
const REPLICATED: &str = "Synchronous";
const ARCHIVING: &str = "Archiving";

/// What a pass has to say. Zalando's CRD has no place for conditions, so there they go to a ConfigMap.
#[derive(Default)]
pub struct Findings {
    /// By type: whether it holds, the reason and the message. `None` removes one.
    conditions: BTreeMap<&'static str, Option<(bool, String, String)>>,
    is_founded: bool,
    is_stuck: bool,
    /// Whether it waits for a user.
    is_refused: bool,
}

pub struct Reporter<'a> {
    pub cx: &'a Cx,
    pub objects: &'a Objects<'a>,
    pub held: &'a Holdings,
    pub view: &'a View,
}

impl Findings {
    pub fn begin(&mut self, is_founded: bool, unheeded: &[String]) {
        self.is_founded = is_founded;
        match unheeded {
            [] => drop(self.conditions.insert(HEEDED, None)),
            fields => self.set(
                HEEDED,
                false,
                "NotActedOn",
                format!("accepted, and not acted on: {}", fields.join(", ")),
            ),
        }
    }

    fn set(&mut self, type_: &'static str, holds: bool, reason: &str, message: String) {
        self.conditions.insert(type_, Some((holds, reason.to_owned(), message)));
    }

    pub async fn publish(
        mut self,
        cx: &Cx,
        cluster: &Postgresql,
        stance: Stance,
        ending: Result<Next>,
    ) -> Result<Next> {
        let ready = match &ending {
            Err(error) if error.is_outdated() => return ending,
            Ok(Next::Wait { message, .. }) => (false, "Waiting".to_owned(), message.clone()),
            Ok(_) => (true, "Reconciled".to_owned(), String::new()),
            Err(error) => (false, error.reason().to_owned(), error.to_string()),
        };
        let phase = match (self.is_founded, ready.0, ending.is_err()) {
            (_, true, _) => Phase::Running,
            (false, _, false) => Phase::Creating,
            (false, _, true) => Phase::CreateFailed,
            _ if self.is_stuck => Phase::SyncFailed,
            (true, _, false) => Phase::Updating,
            (true, _, true) => Phase::UpdateFailed,
        };
        cx.status(|status| status.phase = Some(phase));
        for (type_, finding) in &self.conditions {
            match finding {
                Some((holds, reason, message)) => cx.condition(type_, *holds, reason, message),
                None => cx.remove_condition(type_),
            }
        }
        let warns = self.is_refused || self.is_stuck;
        self.conditions.insert(READY, Some(ready));

        let name = objects::own_name(&cluster.name_any(), "status");
        let page = if stance == Stance::Guest { cx.child::<ConfigMap>(&name).await? } else { None };
        let (page, status) = (page.and_then(|page| page.data).unwrap_or_default(), cluster.status.as_ref());
        let mut lines = page.clone();
        for (type_, finding) in self.conditions {
            lines.remove(type_);
            let Some((holds, reason, message)) = finding else { continue };
            let line = format!("{}, {reason}: {message}", if holds { "True" } else { "False" });
            let was_said = page.get(type_) == Some(&line)
                || status
                    .and_then(|status| status.condition(type_))
                    .is_some_and(|said| said.message == message);
            if !holds
                && !was_said
                && (type_ == READY && warns
                    || [HEEDED, ARCHIVING].contains(&type_) && reason != "NoBackupYet")
            {
                cx.warning(&reason, &message);
            }
            lines.insert(type_.to_owned(), line);
        }
        if stance == Stance::Guest {
            cx.apply(build::config_map(&name, lines)).await?;
            if status.and_then(|status| status.phase) != Some(phase) {
                let fields = Fields::new().set(["status", "PostgresClusterStatus"], phase);
                cx.subresource(cluster, StatusOf).set::<Value>(fields).await?;
            }
        }
        // A failure's backoff would leave a cluster without failovers for minutes.
        ending.map_err(|error| match self.is_founded && !warns {
            true => error.retry_after(NOW_AND_THEN),
            false => error,
        })
    }
}

impl Reporter<'_> {
    pub fn conclude(
        &self,
        step: &Step,
        taken: Result<()>,
        complaints: &mut Complaints,
        findings: &mut Findings,
    ) -> Result<Next> {
        let Self { cx, objects, held, view } = *self;
        let scene = view.ledger.as_ref().map(|ledger| Scene { wish: &objects.wanted.wish, view, ledger });
        let leader = scene.and_then(|scene| scene.leader());
        self.status(leader);
        scene.into_iter().for_each(|scene| self.conditions(scene, findings));

        let (event, mut message) = self.describe(step);
        match (&taken, event) {
            (Err(error), _) => message = format!("{message}: {error}"),
            (_, Some(reason @ ("FailingOver" | "PossibleLoss" | "LedgerRecovered"))) => {
                cx.warning(reason, &message)
            }
            (_, Some(reason)) => cx.event(reason, &message),
            _ => {}
        }
        view.reports()
            .filter_map(|it| it.refusal.as_ref())
            .take(1)
            .for_each(|why| complaints.add("SettingsRefused", why));
        let is_informed = leader.is_some_and(|leader| view.place(leader.holder.seat).is_informed);
        let catalog = leader.filter(|_| is_informed).and_then(|leader| leader.catalog.as_ref());
        if let Some(Err(why)) = catalog {
            complaints.add("CatalogIncomplete", why);
        }
        if let (Step::Wait(Awaited::ToStart(seat)), false) = (step, findings.is_founded) {
            let trouble = view.place(*seat).report.as_ref().and_then(|report| report.trouble.as_ref());
            trouble.into_iter().for_each(|why| complaints.add("CannotCreate", why));
        }

        let changes =
            held.pods.values().map(|pod| cx.now().duration_since(pod.readiness_since()).unsigned_abs());
        let is_busy =
            changes.chain([view.age]).any(|ago| ago < BUSY) || leader.is_none() && findings.is_founded;
        let soon = if is_busy { SOON } else { NOW_AND_THEN };
        let awaits_catalog = catalog.is_none() && leader.is_some() && !objects.wanted.wish.follows;
        (findings.is_stuck, findings.is_refused) = (matches!(step, Step::Stuck(_)), !complaints.0.is_empty());
        let next = match step {
            Step::Stuck(_) => return Err(Error::poll(message, NOW_AND_THEN / 2).with_reason("NoSafePrimary")),
            Step::Done if awaits_catalog => Next::poll("making the roles and databases", soon),
            Step::Done => Next::After(NOW_AND_THEN),
            Step::Wait(Awaited::Detachment) => Next::poll(message, AT_ONCE),
            Step::Wait(_) => Next::poll(message, soon),
            _ => Next::poll(message, if taken.is_ok() { AT_ONCE } else { SOON }),
        };
        let Some((reason, mut message)) = complaints.summary() else { return Ok(next) };
        let delay = if let Next::Wait { poll: Some(delay), .. } = next { delay } else { NOW_AND_THEN };
        if leader.is_none()
            && findings.is_founded
            && let Next::Wait { message: reason, .. } = next
        {
            message = format!("{reason}; {message}");
        }
        Err(Error::poll(message, delay).with_reason(reason))
    }

    fn status(&self, leader: Option<&Report>) {
        let ledger = self.view.ledger.as_ref().filter(|ledger| ledger.phase != ledger::Phase::Founding);
        let member = |seat: &Seat| {
            let report = self.view.place(*seat).report.as_ref();
            let is_required =
                report.zip(ledger).is_some_and(|(it, ledger)| ledger.proven.members.contains(&it.holder));
            let state = match report.map(|report| report.state) {
                Some(State::Leading) if leader == report => MemberState::Primary,
                Some(State::Following) if is_required => MemberState::Synchronous,
                Some(State::Following) => MemberState::Replica,
                Some(State::Working | State::Starting | State::Restarting | State::Detached) => {
                    MemberState::Joining
                }
                _ => MemberState::Down,
            };
            MemberStatus { name: self.objects.pod_name(*seat), state, message: self.trouble(*seat) }
        };
        let members = Vec::from_iter(self.held.pods.keys().map(member));
        let ready =
            members.iter().filter(|it| !matches!(it.state, MemberState::Joining | MemberState::Down)).count();
        self.cx.status(|status| {
            (status.replicas, status.ready_replicas) = (members.len() as u8, ready as u8);
            status.members = members;
            status.primary =
                leader.filter(|_| ledger.is_some()).map(|it| self.objects.pod_name(it.holder.seat));
            status.version = ledger.map(|ledger| ledger.major.to_string());
            status.archive_uid = self.objects.archive.and(ledger).map(Ledger::archive_uid);
        });
    }

    fn conditions(&self, scene: Scene, findings: &mut Findings) {
        let (wish, proven) = (scene.wish, &scene.ledger.proven);
        let names = Vec::from_iter(proven.members.iter().map(|it| self.objects.pod_name(it.seat))).join(", ");
        match wish.durability {
            _ if wish.instances < 2 || scene.ledger.is_standby => {
                drop(findings.conditions.insert(REPLICATED, None))
            }
            Durability::Asynchronous { .. } => {
                findings.set(REPLICATED, false, "OptedOut", "a failover can lose commits".into())
            }
            _ if proven.acks == 0 => findings.set(
                REPLICATED,
                false,
                "NoReplica",
                "only the primary is known to have every commit".into(),
            ),
            _ => findings.set(
                REPLICATED,
                true,
                "Quorum",
                format!("each commit is on {} of {names}", proven.acks),
            ),
        }
        match scene.leader().and_then(|leader| leader.archive.clone()) {
            _ if self.objects.archive.is_none() => drop(findings.conditions.insert(ARCHIVING, None)),
            None => {}
            Some(archive) => match (archive.wal_trouble, archive.backup_trouble, archive.last_backup) {
                (Some(why), ..) => findings.set(
                    ARCHIVING,
                    false,
                    "WalFailing",
                    format!("WAL piles up on the volumes: {why}"),
                ),
                (_, Some(why), _) => findings.set(ARCHIVING, false, "BackupFailing", why),
                (.., Some(at)) => findings.set(
                    ARCHIVING,
                    true,
                    "Archiving",
                    format!("the last base backup ended at {at:.0}"),
                ),
                _ => {
                    findings.set(ARCHIVING, false, "NoBackupYet", "the first base backup is under way".into())
                }
            },
        }
    }

    fn trouble(&self, seat: Seat) -> Option<String> {
        let said = self.view.place(seat).report.as_ref().and_then(|report| report.trouble.clone());
        said.or_else(|| self.held.pods.get(&seat)?.obstacle())
    }

    /// The reason of its event, if it has one, and a message.
    fn describe(&self, step: &Step) -> (Option<&'static str>, String) {
        let name = |seat: Seat| self.objects.pod_name(seat);
        let old = self.view.ledger.as_ref().map_or(0, |ledger| ledger.primary.seat);
        match *step {
            Step::Record(ref ledger, change) => {
                let (old, primary) = (name(old), name(ledger.primary.seat));
                match change {
                    Change::Founding => (None, format!("{primary} is getting its data")),
                    Change::Founded => (Some("Founded"), format!("{primary} has its data")),
                    Change::Recovered => (
                        Some("LedgerRecovered"),
                        "the ledger was missing or old, and is taken from the instances".into(),
                    ),
                    Change::Required | Change::Proven | Change::Met => {
                        (None, "changing the synchronous replicas".into())
                    }
                    Change::Failover => (
                        Some("FailingOver"),
                        format!("{old} does not serve, and the replicas are being detached"),
                    ),
                    Change::Switchover => (Some("SwitchingOver"), format!("{old} is handing over")),
                    Change::Promoted(None) => (
                        Some("Promoted"),
                        format!("{primary} has every acknowledged commit, and is promoted"),
                    ),
                    Change::Promoted(Some(Loss(bytes))) => (
                        Some("PossibleLoss"),
                        format!(
                            "{primary} is promoted, and may lack the last commits of {old}: {bytes} bytes of WAL that were seen, and any since"
                        ),
                    ),
                    Change::Reinstated => {
                        (Some("Reinstated"), format!("no replica could take over, and {old} goes on"))
                    }
                }
            }
            Step::Assign(seat, Task::Attach) => (None, format!("attaching {}", name(seat))),
            Step::Assign(seat, Task::Rewind) => (Some("Rewinding"), format!("rewinding {}", name(seat))),
            Step::Assign(seat, Task::Copy) => {
                (Some("Copying"), format!("copying the primary to {}", name(seat)))
            }
            Step::Assign(seat, Task::Restart) => {
                (Some("Restarting"), format!("restarting {} for its settings", name(seat)))
            }
            Step::DeletePod(seat) => (Some("DeletingPod"), format!("deleting Pod {}", name(seat))),
            Step::DeleteVolume(seat) => {
                (Some("DeletingVolume"), format!("deleting the volume of {}", name(seat)))
            }
            Step::Wait(awaited) => (None, self.awaiting(awaited)),
            Step::Stuck(impasse) => {
                let why = match impasse {
                    Impasse::NoData => {
                        let message = "this cluster had data, and its volumes are empty: restore them, or clone a new cluster from the archive";
                        return (None, message.to_owned());
                    }
                    Impasse::NoneProven => "no replica is known to have every commit".to_owned(),
                    Impasse::TooFewAnswer => {
                        "a synchronous replica that does not answer may have commits that the rest lack"
                            .to_owned()
                    }
                    Impasse::NoReplica => "there is no replica to promote".to_owned(),
                    Impasse::Lagging(bytes) => {
                        format!("the best replica lags by {bytes} bytes, more than maximum_lag_on_failover")
                    }
                };
                (None, format!("the primary {} is silent or has lost its data, and {why}", name(old)))
            }
            Step::Done => (None, String::new()),
        }
    }

    fn awaiting(&self, awaited: Awaited) -> String {
        let (seat, what) = match awaited {
            Awaited::Quorum => return "waiting for the synchronous replicas to catch up".into(),
            Awaited::Detachment => {
                return "waiting for the primary to stop and the replicas to detach".into();
            }
            Awaited::Heir => return "waiting for a replica that can take over".into(),
            Awaited::ToStart(seat) => (seat, "to start"),
            Awaited::ToCatchUp(seat) => (seat, "to catch up"),
            Awaited::ToGo(seat) => (seat, "to go"),
            Awaited::ToTell(seat) => (seat, "to answer, since the ledger is missing or old"),
            Awaited::Orders(seat) => (seat, "to take its settings"),
        };
        let trouble = self.trouble(seat).map(|trouble| format!(": {trouble}")).unwrap_or_default();
        format!("waiting for {} {what}{trouble}", self.objects.pod_name(seat))
    }
}
