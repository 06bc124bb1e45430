//! Telling the user: status, conditions and events.

mod steps;

use std::collections::BTreeMap;

use postgres_api::{MemberState, MemberStatus, Phase, Postgresql};
use windvane::{Stance, StatusOf, prelude::*, serde_json::Value, tracing};
use windvane_stateful::pods::PodReading;

use crate::{
    agent::protocol::Restored,
    cluster::Cx,
    ledger::{self, Ledger, Seat},
    objects::{self, Objects},
    observe::Holdings,
    plan::{Awaited, Durability, Report, Scene, State, Step, View},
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
const RESTORED: &str = "Restored";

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
    pub restored: Option<&'a Restored>,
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
            } else if type_ == RESTORED && !was_said {
                cx.event(&reason, &message);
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
        let Self { cx, objects, held, view, .. } = *self;
        let scene = view.ledger.as_ref().map(|ledger| Scene { wish: &objects.wanted.wish, view, ledger });
        let leader = scene.and_then(|scene| scene.leader());
        self.status(leader);
        if let Some(scene) = scene {
            self.conditions(scene, findings);
            self.complain_of_volumes(scene, complaints);
        }

        let (event, mut message) = self.describe(step);
        self.log(step, &message);
        match (&taken, event) {
            (Err(error), _) => message = format!("{message}: {error}"),
            (_, Some(reason @ ("FailingOver" | "PossibleLoss" | "LedgerRecovered" | "ArchiveForked"))) => {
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
            Step::Stuck(_) => {
                let others =
                    complaints.summary().map(|(_, others)| format!("{others}; ")).unwrap_or_default();
                return Err(Error::poll(others + &message, NOW_AND_THEN / 2).with_reason("NoSafePrimary"));
            }
            Step::Done if awaits_catalog => Next::poll("making the roles and databases", soon),
            Step::Done => Next::After(NOW_AND_THEN),
            Step::Wait(Awaited::Detachment) => Next::poll(message, AT_ONCE),
            Step::Wait(_) => Next::poll(message, soon),
            _ => Next::poll(message, if taken.is_ok() { AT_ONCE } else { SOON }),
        };
        let Some((reason, mut message)) = complaints.summary() else { return Ok(next) };
        let delay = if let Next::Wait { poll: Some(delay), .. } = next { delay } else { NOW_AND_THEN };
        if leader.is_none_or(|leader| leader.closed.is_some())
            && findings.is_founded
            && let Next::Wait { message: reason, .. } = next
        {
            message = format!("{reason}; {message}");
        }
        Err(Error::poll(message, delay).with_reason(reason))
    }

    /// Logs each step that changes something, and each new reason for having no primary, with the plan's inputs.
    fn log(&self, step: &Step, message: &str) {
        let status = self.objects.cluster.status.as_ref();
        let is_news = match step {
            Step::Wait(_) | Step::Done => false,
            Step::Stuck(_) => status
                .and_then(|status| status.condition(READY))
                .is_some_and(|ready| !ready.message.ends_with(message)),
            Step::Record(..) | Step::Assign(..) | Step::DeletePod(_) | Step::DeleteVolume(_) => true,
        };
        if is_news {
            let View { ledger, age, last_seen, .. } = self.view;
            let wish = &self.objects.wanted.wish;
            let age = ledger.as_ref().map(|_| age);
            tracing::info!(?step, ?ledger, ?age, ?last_seen, ?wish, instances = self.inputs(), "{message}");
        }
    }

    fn complain_of_volumes(&self, scene: Scene, complaints: &mut Complaints) {
        for report in self.view.reports() {
            let name = self.objects.pod_name(report.holder.seat);
            if report.is_volume_full {
                complaints.add("VolumeFull", format_args!("the volume of {name} is full: raise volume.size"));
            }
            if scene.is_ahead(report) {
                complaints.add(
                    "ReplicaAhead",
                    format_args!(
                        "{name} has WAL that the primary lacks, as after a rollback of the primary's volume, so its data \
                         is kept: save what you need from it, and then delete its PVC"
                    ),
                );
            }
        }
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
        self.archiving(scene, findings);
        if let Some(Restored { archive_uid, backup_finished, last_commit }) = self.restored {
            let reached = match last_commit {
                Some(time) => format!("the last commit that was replayed is of {time}"),
                None => "no later commit was replayed".to_owned(),
            };
            let message =
                format!("restored from the base backup of {backup_finished:.0} in {archive_uid}; {reached}");
            findings.set(RESTORED, true, "Restored", message);
        }
    }

    fn archiving(&self, scene: Scene, findings: &mut Findings) {
        if self.objects.archive.is_none() {
            findings.conditions.insert(ARCHIVING, None);
            return;
        }
        let current = self.view.reports().filter(|report| report.term == Some(scene.ledger.term));
        if let Some(why) = current
            .filter_map(|report| report.archive.as_ref())
            .find_map(|archive| archive.wal_trouble.as_ref())
        {
            return findings.set(
                ARCHIVING,
                false,
                "WalFailing",
                format!("WAL piles up on the volumes: {why}"),
            );
        }
        // A primary that has yet to hear of a new folder reports on the old one.
        let Some(leader) = scene.leader().filter(|leader| {
            leader.ledger.as_ref().map(Ledger::archive_uid) == Some(scene.ledger.archive_uid())
        }) else {
            return;
        };
        let archive = leader.archive.clone().unwrap_or_default();
        let (holds, reason, message) = match (archive.backup_trouble, archive.last_backup) {
            (Some(why), _) => (false, "BackupFailing", why),
            (None, Some(at)) => (true, "Archiving", format!("the last base backup ended at {at:.0}")),
            (None, None) if scene.ledger.is_standby => (
                false,
                "NoBackupYet",
                "a standby cluster takes its first base backup when it is promoted".into(),
            ),
            (None, None) => (false, "NoBackupYet", "the first base backup is under way".into()),
        };
        findings.set(ARCHIVING, holds, reason, message);
    }

    fn trouble(&self, seat: Seat) -> Option<String> {
        let said = self.view.place(seat).report.as_ref().and_then(|report| report.trouble.clone());
        let pod = self.held.pods.get(&seat);
        let is_oom_killed = pod.is_some_and(|pod| !pod.is_running() && pod.last_words() == Some("OOMKilled"));
        said.or(is_oom_killed.then(|| "its container was OOM-killed".to_owned())).or_else(|| pod?.obstacle())
    }
}
