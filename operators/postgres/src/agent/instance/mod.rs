//! The agent's loop: run PostgreSQL as the last ledger says, and report.

mod access;
mod role;
mod settings;
mod work;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tokio::{sync::watch, time::timeout};
use windvane::{Error, Result};
use windvane_stateful::files;

use super::{
    Options, archive, config,
    decide::{self, Data, Duty, Preparation},
    disk::{self, Disk},
    drain,
    fallback::Trial,
    job::Job,
    postmaster,
    programs::{self, Control, Source},
    protocol::{Closed, Order, RUN_FOLDER, Report, Standing, State, Task},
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
    /// The term and the time of the operator's last renewal of the lease.
    pub renewal: Option<(u32, Duration)>,
    pub is_ending: bool,
}

/// What the server tells.
#[derive(Clone, Default)]
pub struct Outbox {
    pub report: Report,
    pub lags: BTreeMap<String, Lsn>,
}

pub struct Instance {
    options: Options,
    disk: Disk,
    major: u8,
    /// The fingerprint of the image.
    image: String,
    inbox: watch::Sender<Inbox>,
    outbox: watch::Sender<Outbox>,
    /// The last that was made durable.
    order: Option<Order>,
    nonce: u32,
    running: Option<Running>,
    /// The mark of the files as they were last written.
    written: String,
    control: Option<(Control, Instant)>,
    /// The last settings that `postgres` has checked.
    trial: Option<Trial>,
    /// How many starts in a row have failed, and how many of those in WAL replay.
    failures: u32,
    failed_recoveries: u32,
    /// Whether the last copy of the primary has filled the volume.
    has_run_out_of_room: bool,
    /// When this instance could last have replied to a primary.
    last_attached: Instant,
    /// Its purpose is the cluster's folder in the archive.
    drain: Option<Job<String, ()>>,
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
            image: programs::image_fingerprint(),
            inbox,
            outbox,
            order: None,
            nonce: fastrand::u32(..),
            running: None,
            written: String::new(),
            control: None,
            trial: None,
            failures: 0,
            failed_recoveries: 0,
            has_run_out_of_room: false,
            last_attached: Instant::now(),
            drain: None,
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
            let Inbox { order, task, is_ending, .. } = news.borrow_and_update().clone();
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
            let is_opening = report.closed == Some(Closed::Starting);
            let is_at_rest = report.needs_restart.is_some() && !is_proving && !is_opening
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
        if self.order.is_none() {
            files::replace(RUN_FOLDER, config::ORDERED, &[])?;
        }
        self.order = Some(order);
        Ok(())
    }

    async fn turn(&mut self, task: Option<Task>) -> Result<Report> {
        self.nonce = self.nonce.wrapping_add(task.is_some().into());
        let Some(standing) = self.disk.memo().standing.clone() else {
            return Ok(self.report(State::Stopped));
        };
        let ledger = &standing.ledger;
        self.notice_ending(&standing).await?;
        if self.disk.memo().is_swapping {
            self.disk.tidy()?;
        }
        self.prepare(&standing).await?;
        if ledger.major != self.major {
            return Err(Error::failed(format_args!(
                "the image has PostgreSQL {}, not {}",
                self.major, ledger.major
            )));
        }
        if let Some(task) = task {
            self.carry_out(task, &standing).await?;
        }
        if let Some(folder) =
            config::archive_folder(&self.options, ledger).filter(|_| self.disk.memo().term.is_some())
        {
            Job::keep(&mut self.drain, folder.clone(), |_| drain::keep_draining(folder));
        }

        let duty = decide::duty(ledger, &self.data()?);
        if duty == Duty::Follow {
            self.last_attached = Instant::now();
        }
        if duty == Duty::Rest {
            self.stop(State::Stopping, matches!(ledger.phase, Phase::Electing { heir: Some(_) })).await;
            let position = if self.disk.memo().term.is_some() { self.control().await?.end() } else { None };
            return Ok(Report { position, ..self.report(State::Stopped) });
        }
        if duty == Duty::Lead {
            self.disk.note(|memo| memo.term = Some(ledger.term))?;
        }
        let closed = self.why_closed(&standing, duty);
        self.configure(&standing, duty, closed.is_none()).await?;
        if self.running.is_none() && Instant::now() >= self.next_start {
            postmaster::reap();
            self.running = Some(Running::start(self.inbox.subscribe(), closed.is_none())?);
        }

        self.arm_watchdog(&standing, duty);
        let tended = self.tend(&standing, duty, closed).await;
        self.arm_watchdog(&standing, duty);
        let mut report = match tended {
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
        self.remember_access(&standing, &report);
        if duty != Duty::Lead || ledger.is_standby {
            self.watch_progress(&standing, duty, &mut report).await;
        }
        Ok(report)
    }

    async fn prepare(&mut self, standing: &Standing) -> Result<()> {
        let data = self.data()?;
        let Some(preparation) = decide::preparation(&standing.ledger, &data, self.major) else {
            return Ok(());
        };
        if preparation != Preparation::Bootstrap {
            eprintln!(
                "agent: {preparation:?}, given {data:?}, PostgreSQL {} and {:?}",
                self.major, standing.ledger
            );
        }
        match preparation {
            Preparation::SetAside => self.disk.set_aside(),
            Preparation::Discard => self.disk.discard(),
            Preparation::Bootstrap if Instant::now() >= self.next_start => self.found(standing).await,
            Preparation::Bootstrap => Ok(()),
        }
    }

    fn data(&self) -> Result<Data> {
        Ok(Data {
            holder: self.holder(),
            term: self.disk.memo().term,
            is_replica: disk::is_replica(),
            has_files: disk::has_files()?,
            is_running: self.running.is_some(),
        })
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
            refusal: self.trial.as_ref().and_then(Trial::refusal),
            rejected_parameters: self.trial.as_ref().map(Trial::rejected_parameters).unwrap_or_default(),
            is_hba_rejected: self.trial.as_ref().is_some_and(Trial::is_hba_rejected),
            is_volume_full: disk::is_full(),
            detached_for: Some(self.last_attached.elapsed()),
            archive: self.options.archive.as_ref().map(|_| archive::report()),
            restored: memo.restored.clone(),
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
