//! The first process of a member's pod: it runs etcd if there is data, and otherwise awaits an order.

use std::{
    io::ErrorKind,
    time::{Duration, Instant},
};

use etcd_api::Origin;
use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};
use windvane::{
    Error, Result,
    tracing::{info, warn},
};
use windvane_stateful::files;

use super::{
    Options,
    decide::{self, Action, SURELY_DAMAGED, VolumeState},
    disk::{self, Disk, Record},
    etcd::Failure,
    protocol::{Order, PEER, Report, TLS_FOLDER, Task},
    wal,
};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LAST_PAUSE: Duration = Duration::from_secs(10);
/// An etcd that has run for this long has replayed its log, and is past whatever ailed it.
const SETTLED: Duration = Duration::from_secs(5);
/// And one that has run for this long has shown that its data could be read.
const PROVEN: Duration = Duration::from_secs(3600);
/// How often the WAL is looked at while etcd runs. A fast disk writes about one segment in this time.
const WAL_INTERVAL: Duration = Duration::from_millis(200);
const EXISTING_CLUSTER: &str = "--initial-cluster-state=existing";

pub struct Member {
    options: Options,
    pub disk: Disk,
    state: Mutex<State>,
    /// Whatever should interrupt etcd: orders, and the pod's end.
    calls: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    record: Record,
    nonce: u32,
    trouble: Option<String>,
    /// Failures in a row, and how many of the last of them were for damage.
    failures: u32,
    damage: u32,
    running_since: Option<Instant>,
    paused_until: Option<Instant>,
    has_task_failed: bool,
    is_ending: bool,
}

impl Member {
    pub fn open(options: Options, disk: Disk) -> Result<Self> {
        let mut state = State { nonce: fastrand::u32(..), ..State::default() };
        match disk.read() {
            Ok(record) => state.record = record,
            Err(error) if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) => {
                (state.damage, state.trouble) =
                    (SURELY_DAMAGED, Some(format!("its record is unreadable: {error}")));
            }
            Err(error) => return Err(Error::from(error).context("cannot read the volume")),
        }
        Ok(Self { options, disk, state: state.into(), calls: watch::Sender::default() })
    }

    pub fn report(&self) -> Result<Report> {
        let state = &mut *self.state.lock();
        // A full volume must not keep the agent from reporting just that.
        let _ = self.close_begun_order(state);
        let data = decide::data(&self.volume(state)?);
        let Record { epoch, origin, staged, .. } = state.record.clone();
        let trouble = state.trouble.clone().filter(|_| !state.is_settled());
        let uptime = state.running_since.map_or(0, |since| since.elapsed().as_secs());
        Ok(Report {
            name: self.options.name.clone(),
            nonce: state.nonce,
            epoch,
            origin,
            data,
            staged,
            trouble,
            uptime,
            revision: None,
            free_bytes: self.disk.free_bytes().ok(),
        })
    }

    /// Whether etcd runs, and has had time to replay its log.
    pub fn is_settled(&self) -> bool {
        self.state.lock().is_settled()
    }

    pub fn take(&self, Order { nonce, epoch, task }: Order) -> Result<()> {
        let state = &mut *self.state.lock();
        let volume = self.volume(state)?;
        if nonce != state.nonce || !decide::accepts(&volume, &task) {
            return Err(Error::failed("the member has changed since the order was decided on"));
        }
        if state.paused_until.is_some_and(|end| Instant::now() < end) {
            return Err(Error::failed(format_args!(
                "it has just failed: {}",
                state.trouble.as_deref().unwrap_or_default()
            )));
        }
        info!(?task, epoch, ?volume, "accepting an order");
        self.record(state, |record| {
            record.staged.take_if(|_| !matches!(task, Task::Restore { .. }));
            record.earlier_epoch = record.epoch;
            record.epoch = epoch;
            record.origin = None;
            record.task = Some(task);
        })?;
        state.nonce = fastrand::u32(..);
        state.damage = 0;
        state.has_task_failed = false;
        self.calls.send_replace(());
        Ok(())
    }

    /// Says which snapshot is staged, if this member has room for one.
    pub fn stage(&self, id: Option<String>) -> Result<()> {
        let state = &mut *self.state.lock();
        if !decide::data(&self.volume(state)?).is_gone() {
            return Err(Error::failed("the member has data"));
        }
        state.nonce = fastrand::u32(..);
        self.record(state, |record| record.staged = id)
    }

    pub fn end(&self) {
        self.state.lock().is_ending = true;
        self.calls.send_replace(());
    }

    /// Until [`Self::end`].
    pub async fn run(&self) {
        let mut calls = self.calls.subscribe();
        while !self.state.lock().is_ending {
            calls.mark_unchanged();
            let called = async {
                let _ = calls.changed().await;
            };
            let failure = self
                .step(called)
                .await
                .unwrap_or_else(|error| Some(Failure { cause: error.to_string(), is_damage: false }));
            if let Some(pause) = self.note(failure) {
                let _ = tokio::time::timeout(pause, calls.changed()).await;
            }
        }
    }

    /// Carries out the next action. `called` interrupts etcd, or the wait for an order.
    async fn step(&self, called: impl Future<Output = ()>) -> Result<Option<Failure>> {
        let volume = self.volume(&self.state.lock())?;
        let action = decide::next(&volume);
        info!(?action, ?volume, "decided what to do with the volume");
        match action {
            Action::Start => {
                // Should the WAL vanish just now, these flags name no peer to join, so etcd does not start.
                let [alone, _token] = self.options.alone();
                return self.serve(&[alone, EXISTING_CLUSTER.into()], called).await;
            }
            Action::Bootstrap => {
                files::remove_folder(self.disk.data())?;
                return self.serve(&self.options.alone(), called).await;
            }
            Action::Join(cluster) => {
                self.state.lock().has_task_failed = true;
                files::remove_folder(self.disk.data())?;
                return self
                    .serve(&[format!("--initial-cluster={cluster}"), EXISTING_CLUSTER.into()], called)
                    .await;
            }
            Action::AwaitOrder => called.await,
            Action::CloseOrder => self.close_begun_order(&mut self.state.lock())?,
            Action::AbandonJoin => {
                files::remove_folder(self.disk.data())?;
                self.record(&mut self.state.lock(), |record| record.task = None)?;
            }
            Action::RestoreSnapshot(name) => {
                self.restore(Some(name)).await.inspect_err(|_| self.state.lock().has_task_failed = true)?;
            }
            Action::RestoreOwnData => self.restore(None).await?,
            Action::AbandonRestore => {
                self.disk.remove_leftovers()?;
                self.record(&mut self.state.lock(), |record| {
                    *record = Record { epoch: record.earlier_epoch, ..Record::default() };
                })?;
            }
            Action::ReplaceData => {
                self.disk.swap()?;
                self.record(&mut self.state.lock(), |record| {
                    record.task = None;
                    record.is_restored = false;
                    record.staged = None;
                })?;
            }
        }
        Ok(None)
    }

    /// Runs etcd with the flags `begin`, and looks after its WAL meanwhile.
    async fn serve(&self, begin: &[String], called: impl Future<Output = ()>) -> Result<Option<Failure>> {
        self.disk.remove_leftovers()?;
        self.state.lock().running_since = Some(Instant::now());
        let stop = async {
            tokio::select! {
                () = called => {}
                () = authorities_change() => {}
                () = self.tend_wal() => {}
            }
        };
        self.options.serve(&self.disk.data(), begin, stop).await
    }

    /// Never returns. It is dropped before etcd is asked to stop.
    async fn tend_wal(&self) {
        let mut last_error = None;
        loop {
            sleep(WAL_INTERVAL).await;
            let purged = wal::purge(&self.disk, self.options.max_wals()).map_err(Error::from);
            let closed = self.close_begun_order(&mut self.state.lock());
            let error = purged.and(closed).err().map(|error| error.to_string());
            if error.is_some() && error != last_error {
                warn!(error, "cannot look after the WAL");
            }
            last_error = error;
        }
    }

    /// Returns how long to pause.
    fn note(&self, failure: Option<Failure>) -> Option<Duration> {
        let state = &mut *self.state.lock();
        if state.is_settled() {
            (state.failures, state.trouble) = (0, None);
        }
        if state.running_since.take().is_some_and(|since| since.elapsed() > PROVEN) {
            state.damage = 0;
        }
        let Failure { cause, is_damage } = failure?;
        warn!(cause, is_damage, "etcd does not run");
        let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(state.failures)).min(LAST_PAUSE);
        state.damage = if is_damage { state.damage + 1 } else { 0 };
        (state.failures, state.trouble) = (state.failures + 1, Some(cause));
        state.paused_until = Some(Instant::now() + pause);
        Some(pause)
    }

    /// Builds a new data directory from the staged snapshot, which is called `snapshot`, or else from the member's own
    /// database. The old data directory is not touched.
    async fn restore(&self, snapshot: Option<String>) -> Result<()> {
        let file = if snapshot.is_some() { self.disk.staged() } else { self.disk.database() };
        let next = self.disk.next();
        files::remove_folder(&next)?;
        let (revision, resumed_revision) = self.options.restore(&file, snapshot.is_some(), &next).await?;
        disk::sync_tree(&next)?;
        let from = snapshot.unwrap_or_else(|| self.options.name.clone());
        self.record(&mut self.state.lock(), |record| {
            record.origin = Some(Origin { from, revision, resumed_revision });
            record.is_restored = true;
        })
    }

    /// Closes an order to bootstrap or to join, if etcd has begun it.
    fn close_begun_order(&self, state: &mut State) -> Result<()> {
        if state.record.task.is_none() {
            return Ok(());
        }
        let volume = self.volume(state)?;
        if decide::next(&volume) == Action::CloseOrder {
            wal::sync(&self.disk)?;
            self.record(state, |record| record.task = None)?;
            info!(?volume, "closed the order, which etcd has begun");
        }
        Ok(())
    }

    fn volume(&self, state: &State) -> Result<VolumeState> {
        Ok(VolumeState {
            task: state.record.task.clone(),
            has_task_failed: state.has_task_failed,
            is_restored: state.record.is_restored,
            has_staged_snapshot: state.record.staged.is_some(),
            wal: wal::state(&self.disk)?,
            has_files: self.disk.data().join("member").try_exists()?,
            damage: state.damage,
        })
    }

    fn record(&self, state: &mut State, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = state.record.clone();
        change(&mut record);
        self.disk.write(&record)?;
        state.record = record;
        Ok(())
    }
}

impl State {
    fn is_settled(&self) -> bool {
        self.running_since.is_some_and(|since| since.elapsed() > SETTLED)
    }
}

/// etcd reads its own certificates for each connection, but whom to trust only as it starts.
async fn authorities_change() {
    let read = || ["", PEER].map(|side| std::fs::read(format!("{TLS_FOLDER}/{side}ca.crt")).ok());
    let first = read();
    while read() == first {
        sleep(LAST_PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::protocol::Data;

    fn open(folder: &std::path::Path) -> Member {
        Member::open(
            Options { name: "a".into(), host: "a".into(), settings: Vec::new() },
            Disk(folder.into()),
        )
        .unwrap()
    }

    #[test]
    fn an_order_is_taken_once_and_does_not_outlive_the_data_that_it_began() {
        let folder = tempfile::tempdir().unwrap();
        let member = open(folder.path());
        let nonce = member.report().unwrap().nonce;
        let join = || Order { nonce, epoch: 1, task: Task::Join { cluster: "a=b".into() } };
        member.take(join()).unwrap();
        assert_eq!(open(folder.path()).report().unwrap().data, Data::Arriving);

        let log = member.disk.data().join("member/wal");
        std::fs::create_dir_all(&log).unwrap();
        std::fs::write(log.join("0.wal"), "").unwrap();
        assert_eq!(member.report().unwrap().data, Data::Present);
        assert!(member.stage(None).is_err());

        files::remove_folder(&log).unwrap();
        assert_eq!(open(folder.path()).report().unwrap().data, Data::Damaged);
        files::remove_folder(member.disk.data()).unwrap();
        assert_eq!(open(folder.path()).report().unwrap().data, Data::Empty);
        assert!(member.take(join()).is_err());
    }
}
