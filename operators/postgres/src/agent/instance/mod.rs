//! The agent's loop: run PostgreSQL as the last ledger says, and report.

mod role;
mod settings;
mod work;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tokio::{sync::watch, time::timeout};
use windvane::{Error, Result};

use super::{
    Options,
    disk::{self, Disk},
    postmaster,
    programs::{self, Control, Source},
    protocol::{Order, Report, Settings, Standing, State, Task},
    running::Running,
};
use crate::ledger::{Holder, Lsn, Phase};

const AT_REST: Duration = Duration::from_millis(500);
const IN_MOTION: Duration = Duration::from_millis(100);
/// Between starts that fail, this doubles up to 16 times its length.
const PAUSE: Duration = Duration::from_millis(500);
const RESTART_GRACE: Duration = Duration::from_secs(60);
/// What the server has been told.
#[derive(Clone, Default)]
pub struct Inbox {
    pub order: Option<Order>,
    pub task: Option<Task>,
    pub is_ending: bool,
}

/// What the server tells.
#[derive(Clone, Default)]
pub struct Outbox {
    pub report: Report,
    pub lags: BTreeMap<String, Lsn>,
}

#[derive(Clone, Copy, PartialEq)]
enum Duty {
    Rest,
    Lead,
    Follow,
    Detach,
}

pub struct Instance {
    options: Options,
    disk: Disk,
    major: u8,
    inbox: watch::Sender<Inbox>,
    outbox: watch::Sender<Outbox>,
    /// The last that was made durable.
    order: Option<Order>,
    nonce: u32,
    running: Option<Running>,
    /// The mark of the files as they were last written.
    written: String,
    control: Option<(Control, Instant)>,
    /// The last settings that `postgres` has checked, with why they cannot be had.
    trial: Option<(Settings, Option<String>)>,
    failures: u32,
    next_start: Instant,
    restarted: Option<Instant>,
    probes: (u32, Instant),
    /// Stays until PostgreSQL is in its role.
    trouble: Option<String>,
}

impl Instance {
    pub async fn open(
        options: Options,
        inbox: watch::Sender<Inbox>,
        outbox: watch::Sender<Outbox>,
    ) -> Result<Self> {
        let instance = Self {
            options,
            disk: Disk::open()?,
            major: programs::major().await?,
            inbox,
            outbox,
            order: None,
            nonce: fastrand::u32(..),
            running: None,
            written: String::new(),
            control: None,
            trial: None,
            failures: 0,
            next_start: Instant::now(),
            restarted: None,
            probes: (0, Instant::now()),
            trouble: None,
        };
        instance.publish(instance.report(State::Starting));
        Ok(instance)
    }

    /// Until it is told to end.
    pub async fn run(mut self) {
        let mut news = self.inbox.subscribe();
        loop {
            let Inbox { order, task, is_ending } = news.borrow_and_update().clone();
            if is_ending {
                return self.stop(State::Stopping, false).await;
            }
            // With a full volume it goes on under the last.
            let accepted = self.accept(order);
            let mut report = self.turn(task).await.unwrap_or_else(|error| {
                self.trouble = Some(error.to_string());
                self.report(if self.running.is_some() { self.starting() } else { State::Stopped })
            });
            report.trouble = accepted.err().map(|error| error.to_string()).or(report.trouble);
            let is_proving = report.ledger.iter().any(|ledger| ledger.proven != ledger.required);
            let is_at_rest = report.needs_restart.is_some() && !is_proving
                || report.trouble.is_some()
                || self.running.is_none();
            self.publish(report);
            if task.is_some() {
                self.inbox.send_modify(|inbox| inbox.task = None);
            }
            let _ = timeout(if is_at_rest { AT_REST } else { IN_MOTION }, news.changed()).await;
        }
    }

    fn accept(&mut self, order: Option<Order>) -> Result<()> {
        let Some(order) = order.filter(|order| self.order.as_ref() != Some(order)) else { return Ok(()) };
        let (mut standing, last) =
            (order.standing.clone(), self.disk.memo().standing.clone().unwrap_or_default());
        standing.replication = standing.replication.or(last.replication);
        standing.superuser = standing.superuser.or(last.superuser);
        self.disk.note(|memo| memo.standing = Some(standing))?;
        self.order = Some(order);
        Ok(())
    }

    async fn turn(&mut self, task: Option<Task>) -> Result<Report> {
        self.nonce = self.nonce.wrapping_add(task.is_some().into());
        let Some(standing) = self.disk.memo().standing.clone() else {
            return Ok(self.report(State::Stopped));
        };
        let ledger = &standing.ledger;
        self.notice_ending().await?;
        let has_lost_data = self.running.is_none() && !disk::data("base").try_exists()?;
        let is_misbegun =
            ledger.phase == Phase::Founding && self.running.is_none() && ledger.major != self.major;
        if self.disk.memo().term.is_some() && (has_lost_data || is_misbegun) {
            self.disk.discard()?;
        }
        if ledger.major != self.major {
            return Err(Error::failed(format_args!(
                "the image has PostgreSQL {}, not {}",
                self.major, ledger.major
            )));
        }
        if let Some(task) = task {
            self.carry_out(task, &standing).await?;
        }
        let is_founder = ledger.phase == Phase::Founding && ledger.primary == self.holder();
        if is_founder && self.disk.memo().term.is_none() && Instant::now() >= self.next_start {
            self.found(&standing).await?;
        }

        let duty = self.duty(&standing);
        if duty == Duty::Rest {
            self.stop(State::Stopping, matches!(ledger.phase, Phase::Electing { heir: Some(_) })).await;
            let position = if self.disk.memo().term.is_some() { self.control().await?.end() } else { None };
            return Ok(Report { position, ..self.report(State::Stopped) });
        }
        if duty == Duty::Lead {
            self.disk.note(|memo| memo.term = Some(ledger.term))?;
        }
        let settings = self.configure(&standing, duty).await?;
        if self.running.is_none() && Instant::now() >= self.next_start {
            postmaster::reap();
            self.running = Some(Running::start(settings.clone())?);
        }

        let mut report = match self.tend(&standing, duty, settings).await {
            Ok(report) => report,
            Err(error) => {
                let report =
                    self.report(if self.running.is_some() { self.starting() } else { State::Stopped });
                // It says so for as long as it recovers.
                let is_news = !["the database system is", "error connecting"]
                    .iter()
                    .any(|it| error.to_string().contains(it));
                Report { trouble: report.trouble.clone().or(is_news.then(|| error.to_string())), ..report }
            }
        };
        if self.upstream(&standing, duty).is_some() {
            self.watch_progress(&standing, duty, &mut report).await;
        }
        Ok(report)
    }

    fn duty(&self, standing: &Standing) -> Duty {
        let (ledger, Some(term)) = (&standing.ledger, self.disk.memo().term) else { return Duty::Rest };
        match () {
            () if ledger.primary == self.holder() && !ledger.is_electing() => Duty::Lead,
            () if !disk::is_replica() || term < ledger.earliest => Duty::Rest,
            () if term == ledger.term && ledger.phase == Phase::Ruling => Duty::Follow,
            () => Duty::Detach,
        }
    }

    fn upstream<'a>(&self, standing: &'a Standing, duty: Duty) -> Option<Source<'a>> {
        let is_standby = standing.ledger.is_standby;
        let (address, login) = standing.upstream.as_ref().zip(standing.replication.as_ref())?;
        (duty == Duty::Follow || duty == Duty::Lead && is_standby).then_some(Source {
            address,
            login,
            is_ours: !is_standby,
        })
    }

    async fn stop(&mut self, meanwhile: State, has_clients: bool) {
        if let Some(running) = self.running.take() {
            self.publish(self.report(meanwhile));
            running.stop(has_clients).await;
            self.control = None;
        }
    }

    fn fail(&mut self, cause: String) {
        eprintln!("agent: {cause}");
        self.next_start = Instant::now() + PAUSE * (1 << self.failures.min(4));
        (self.failures, self.trouble) = (self.failures + 1, Some(cause));
    }

    fn starting(&self) -> State {
        if self.restarted.is_some_and(|at| at.elapsed() < RESTART_GRACE) {
            State::Restarting
        } else {
            State::Starting
        }
    }

    fn holder(&self) -> Holder {
        Holder { seat: self.options.seat, life: self.disk.memo().life }
    }

    fn report(&self, state: State) -> Report {
        let memo = self.disk.memo();
        Report {
            holder: self.holder(),
            nonce: self.nonce,
            order: self.order.as_ref().map(|order| order.id.clone()),
            ledger: memo.standing.as_ref().map(|standing| standing.ledger.clone()),
            term: memo.term,
            state,
            refusal: self.trial.as_ref().and_then(|(_, refusal)| refusal.clone()),
            trouble: self.trouble.clone(),
            ..Report::default()
        }
    }

    fn publish(&self, report: Report) {
        let leading = self.running.as_ref().and_then(|running| running.leading.as_ref());
        self.outbox
            .send_replace(Outbox { report, lags: leading.map(|it| it.lags.clone()).unwrap_or_default() });
    }
}
