//! The agent's loop: run PostgreSQL as the last ledger says, and report.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use windvane::{Error, Result};

use super::{
    Options,
    config::{self, Config},
    disk::{self, Disk},
    leading::Leading,
    postmaster,
    programs::{self, Control, Source},
    protocol::{Order, Report, Settings, Standing, State, Task},
    running::{Running, SILENCE, Sample},
    session::Session,
    tasks,
};
use crate::ledger::{Holder, Lsn, Phase};

const AT_REST: Duration = Duration::from_millis(500);
const IN_MOTION: Duration = Duration::from_millis(100);
/// Between starts that fail, this doubles up to 16 times its length.
const PAUSE: Duration = Duration::from_millis(500);
const RESTART_GRACE: Duration = Duration::from_secs(60);
const CONTROL_PERIOD: Duration = Duration::from_secs(5);
/// A replica is stuck when it has stood still through so many probes of its primary, all of which got in.
const STUCK_PROBES: u32 = 5;
const PROBE_PERIOD: Duration = Duration::from_secs(5);
/// Until a replica opens, a long recovery looks like one that is stuck.
const LONGEST_RECOVERY: Duration = Duration::from_secs(1800);
const STUCK_FAILURES: u32 = 5;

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

    /// Writes the files and has them read, if they have changed. Returns the settings that they have.
    async fn configure(&mut self, standing: &Standing, duty: Duty) -> Result<Settings> {
        if disk::is_replica() {
            self.control().await?;
        }
        let (wanted, good) = (&standing.settings, self.disk.memo().good.clone());
        let control = self.control.as_ref().map(|(control, _)| control).filter(|_| disk::is_replica());
        let (options, holder) = (&self.options, self.holder());
        let upstream = || self.upstream(standing, duty);
        let render = |settings| {
            Config { options, standing, settings, holder, control, upstream: upstream(), overrides: &[] }
                .render()
        };

        let refusal = match self.trial.as_ref().filter(|(tried, _)| tried == wanted) {
            Some((_, refusal)) => refusal.clone(),
            None if *wanted == good => None,
            None => render(wanted)?.check().await.err().map(|error| error.to_string()),
        };
        let settings = if refusal.is_some() { &good } else { wanted };
        let files = render(settings)?;
        if config::drop_alterations()? || files.mark != self.written {
            files.write()?;
            self.written = files.mark;
            self.running.iter().for_each(|running| running.postmaster.reload());
        }
        self.trial = Some((wanted.clone(), refusal));
        Ok(settings.clone())
    }

    /// Puts a PostgreSQL that answers in its role.
    async fn tend(&mut self, standing: &Standing, duty: Duty, settings: Settings) -> Result<Report> {
        let mut report = self.report(self.starting());
        let Some(running) = &mut self.running else { return Ok(self.report(State::Stopped)) };
        let (ledger, session) = (&standing.ledger, running.session(standing).await?);
        let sample = running.sample(&session).await?;
        running.expect_upstream(duty == Duty::Follow);
        let is_configured = sample.mark.as_ref() == Some(&self.written);
        if is_configured {
            let checked = running.check(&session, &self.written).await?;
            match (checked.hba_error, &mut self.trial) {
                (Some(error), Some((_, refusal))) => *refusal = Some(format!("pg_hba: {error}")),
                _ if checked.needs_restart => report.needs_restart = Some(true),
                _ => {
                    report.needs_restart = Some(false);
                    // It is tried again at the next turn.
                    let _ = self.disk.note(|memo| memo.good = settings);
                }
            }
        }
        if duty != Duty::Lead {
            running.leading = None;
        }

        let others = standing.seats.iter().filter(|seat| duty == Duty::Lead && **seat != self.options.seat);
        let slots = running.keep_slots(&session, others.map(|seat| ledger.slot(*seat)).collect()).await;
        let Sample { is_replica, receives, streams, position, .. } = sample;
        report.position = position;
        report.hears_primary = running.heard.elapsed() < SILENCE;
        match duty {
            Duty::Lead if is_replica && !ledger.is_standby => {
                promote(running, &session, is_configured).await?
            }
            Duty::Lead => {
                report.state = State::Leading;
                let leading = running.leading.get_or_insert_with(Leading::new);
                leading.tend(&session, &self.options, standing, self.order.as_ref(), &mut report).await?;
            }
            Duty::Detach if !receives => report.state = State::Detached,
            _ => report.state = State::Following,
        }
        if report.state == State::Leading && !ledger.is_standby || streams {
            (self.trouble, self.failures, self.restarted) = (None, 0, None);
            running.moved = Instant::now();
        }
        report.trouble = slots.err().map(|error| error.to_string()).or(self.trouble.clone());
        running.keep(session);
        Ok(report)
    }

    /// Finds out why a replica stands still.
    async fn watch_progress(&mut self, standing: &Standing, duty: Duty, report: &mut Report) {
        let stands_still = self.failures >= STUCK_FAILURES
            || self
                .running
                .iter()
                .any(|it| it.moved.elapsed() > if it.has_opened { PROBE_PERIOD } else { LONGEST_RECOVERY });
        if !stands_still || disk::is_full() {
            self.probes.0 = 0;
        } else if self.probes.1.elapsed() > PROBE_PERIOD
            && let Some(upstream) = self.upstream(standing, duty)
            && let Some(probed) = self.unless_overruled(standing, upstream.probe()).await
        {
            self.probes = (probed.as_ref().map_or(0, |()| self.probes.0 + 1), Instant::now());
            self.trouble = probed
                .err()
                .map(|error| error.to_string())
                .or(self.trouble.take().filter(|_| self.failures > 0));
        }
        report.is_stuck = self.probes.0 >= STUCK_PROBES;
    }

    async fn notice_ending(&mut self) -> Result<()> {
        let Some(running) = &mut self.running else { return Ok(()) };
        let Some(cause) = running.postmaster.ending().await? else { return Ok(()) };
        if let Some((tried, refusal)) = self.trial.as_mut().filter(|_| !running.has_opened) {
            // If the last good settings fail too, it is not the settings.
            let is_suspect = running.settings == *tried && *tried != self.disk.memo().good;
            *refusal = is_suspect.then(|| cause.clone());
        }
        let room = if disk::is_full() { "the volume is full: " } else { "" };
        self.fail(format!("{room}PostgreSQL has ended: {cause}"));
        (self.running, self.control) = (None, None);
        Ok(())
    }

    async fn carry_out(&mut self, task: Task, standing: &Standing) -> Result<()> {
        let term = Some(standing.ledger.term);
        if task == Task::Restart {
            self.stop(State::Restarting, true).await;
            self.restarted = Some(Instant::now());
            return Ok(());
        }
        if task != Task::Attach {
            let source =
                self.upstream(standing, Duty::Follow).ok_or_else(|| Error::failed("there is no primary"))?;
            self.publish(self.report(State::Working));
            // No data is given up for a primary that cannot be reached.
            self.attempt(standing, source.probe()).await?;
            self.stop(State::Working, task == Task::Rewind && disk::is_replica()).await;
            match task {
                Task::Rewind => {
                    // Its crash recovery reads the files.
                    self.configure(standing, Duty::Rest).await?;
                    self.disk.note(|memo| memo.term = None)?;
                }
                _ => self.disk.discard()?,
            }
            self.publish(self.report(State::Working));
            let work = async {
                if task == Task::Rewind { tasks::rewind(&source).await } else { tasks::copy(&source).await }
            };
            self.attempt(standing, work).await?;
            (self.failures, self.probes.0, self.trouble, self.next_start) = (0, 0, None, Instant::now());
        }
        tasks::make_replica().await?;
        self.disk.note(|memo| memo.term = term)
    }

    async fn found(&mut self, standing: &Standing) -> Result<()> {
        let Some(origin) = self.order.as_ref().and_then(|order| order.origin.clone()) else { return Ok(()) };
        self.publish(self.report(State::Working));
        let (options, holder, settings) = (self.options.clone(), self.holder(), &Settings::default());
        let config = Config {
            options: &options,
            standing,
            settings,
            holder,
            control: None,
            upstream: None,
            overrides: &[],
        };
        self.written.clear();
        let founded = self.unless_overruled(standing, tasks::found(&origin, config)).await;
        if let Err(error) = founded.unwrap_or_else(|| Err(Error::failed("it was interrupted"))) {
            self.fail(error.to_string());
            return Err(error);
        }
        (self.failures, self.trouble) = (0, None);
        self.disk.note(|memo| memo.term = Some(standing.ledger.term))
    }

    /// A part of a task. A failure holds the next task off for a while.
    async fn attempt(&mut self, standing: &Standing, work: impl Future<Output = Result<()>>) -> Result<()> {
        let result = self.unless_overruled(standing, work).await;
        if let Some(Err(error)) = &result {
            self.trouble = Some(error.to_string());
            self.publish(self.report(State::Working));
            self.unless_overruled(standing, sleep(PAUSE * 4)).await;
        }
        result.unwrap_or_else(|| Err(Error::failed("it was interrupted")))
    }

    /// Work for one primary is dropped when an election begins, and when the pod ends.
    async fn unless_overruled<T>(&self, standing: &Standing, work: impl Future<Output = T>) -> Option<T> {
        let reign =
            |standing: &Standing| (standing.ledger.primary, standing.ledger.term, standing.ledger.phase);
        let mut news = self.inbox.subscribe();
        let is_overruled = |inbox: &Inbox| {
            inbox.is_ending || inbox.order.iter().any(|it| reign(&it.standing) != reign(standing))
        };
        tokio::select! {
            value = work => Some(value),
            _ = async { news.wait_for(is_overruled).await.map(drop) } => None,
        }
    }

    async fn stop(&mut self, meanwhile: State, has_clients: bool) {
        if let Some(running) = self.running.take() {
            self.publish(self.report(meanwhile));
            running.stop(has_clients).await;
            self.control = None;
        }
    }

    async fn control(&mut self) -> Result<&Control> {
        let control = match self.control.take().filter(|(_, at)| at.elapsed() < CONTROL_PERIOD) {
            Some(fresh) => fresh,
            // A damaged one is for PostgreSQL to complain of.
            None => (Control::read().await.unwrap_or_default(), Instant::now()),
        };
        Ok(&self.control.insert(control).0)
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

/// Only once commits would wait for whom they should.
async fn promote(running: &mut Running, session: &Session, is_configured: bool) -> Result<()> {
    if is_configured && !running.is_promoting {
        session.run("select pg_promote(false)").await?;
        running.is_promoting = true;
    }
    Ok(())
}
