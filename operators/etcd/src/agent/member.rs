//! The first process of a member's pod: it runs etcd if there is data, and otherwise awaits an order.

use std::{
    io::ErrorKind,
    time::{Duration, Instant},
};

use etcd_api::Origin;
use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};
use windvane::{Error, Result};
use windvane_stateful::files;

use super::{
    Options,
    disk::{self, Disk, Record},
    etcd::Failure,
    protocol::{Data, Order, PEER, Report, TLS_FOLDER, Task},
};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LAST_PAUSE: Duration = Duration::from_secs(10);
/// An etcd that has run for this long has replayed its log, and is past whatever ailed it.
const SETTLED: Duration = Duration::from_secs(5);
/// And one that has run for this long has shown that its data could be read.
const PROVEN: Duration = Duration::from_secs(3600);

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
    is_ending: bool,
}

/// Once is not enough to give data up on.
const SURELY_DAMAGED: u32 = 2;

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
        let (data, Record { epoch, origin, staged, .. }) = (self.data(state)?, state.record.clone());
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
        })
    }

    /// Whether etcd runs, and has had time to replay its log.
    pub fn is_settled(&self) -> bool {
        self.state.lock().is_settled()
    }

    pub fn take(&self, Order { nonce, epoch, task }: Order) -> Result<()> {
        let state = &mut *self.state.lock();
        let data = self.data(state)?;
        let is_possible = match task {
            Task::Found | Task::Join { .. } => data == Data::Empty,
            Task::Restore { .. } => data.is_gone() && state.record.staged.is_some(),
            Task::Rebuild => data == Data::Present,
        };
        if nonce != state.nonce || !is_possible {
            return Err(Error::failed("the member has changed since the order was decided on"));
        }
        if state.paused_until.is_some_and(|end| Instant::now() < end) {
            return Err(Error::failed(format_args!(
                "it has just failed: {}",
                state.trouble.as_deref().unwrap_or_default()
            )));
        }
        eprintln!("ordered, for epoch {epoch}: {task:?}");
        self.record(state, |record| {
            (record.earlier_epoch, record.epoch, record.origin, record.task) =
                (record.epoch, epoch, None, Some(task));
        })?;
        (state.nonce, state.damage) = (fastrand::u32(..), 0);
        self.calls.send_replace(());
        Ok(())
    }

    /// Says which snapshot is staged, if this member has room for one.
    pub fn stage(&self, id: Option<String>) -> Result<()> {
        let state = &mut *self.state.lock();
        if !self.data(state)?.is_gone() {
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

    async fn step(&self, called: impl Future<Output = ()>) -> Result<Option<Failure>> {
        let (data, record) = {
            let state = &mut *self.state.lock();
            (self.data(state)?, state.record.clone())
        };
        let begin = match &record.task {
            Some(Task::Restore { from }) => {
                let restored = self.restore(&record, Some(from)).await;
                let state = &mut *self.state.lock();
                if restored.is_err() && !state.record.is_restored {
                    // Nothing is changed yet, and the operator may have another snapshot by now.
                    self.record(state, |it| (it.epoch, it.task, it.staged) = (it.earlier_epoch, None, None))?;
                }
                return restored.map(|()| None);
            }
            Some(Task::Rebuild) => return self.restore(&record, None).await.map(|()| None),
            Some(Task::Found) => self.options.alone().into(),
            Some(Task::Join { cluster }) => {
                vec![format!("--initial-cluster={cluster}"), "--initial-cluster-state=existing".into()]
            }
            None if data.is_gone() => {
                called.await;
                return Ok(None);
            }
            // Should the log vanish just now, this names no peer to join, so etcd does not start.
            None => vec![self.options.alone()[0].clone(), "--initial-cluster-state=existing".into()],
        };
        if data == Data::Arriving {
            files::remove_folder(self.disk.data())?;
        }
        self.state.lock().running_since = Some(Instant::now());
        let stop = async {
            tokio::select! {
                () = called => {}
                () = authorities_change() => {}
            }
        };
        let ending = self.options.serve(&self.disk.data(), &begin, stop).await;

        let state = &mut *self.state.lock();
        if self.data(state)? == Data::Arriving && matches!(state.record.task, Some(Task::Join { .. })) {
            // The members may have changed since. The operator will say how they are now.
            files::remove_folder(self.disk.data())?;
            self.record(state, |record| record.task = None)?;
        }
        ending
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
        eprintln!("etcd does not run: {cause}");
        let pause = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(state.failures)).min(LAST_PAUSE);
        state.damage = if is_damage { state.damage + 1 } else { 0 };
        (state.failures, state.trouble) = (state.failures + 1, Some(cause));
        state.paused_until = Some(Instant::now() + pause);
        Some(pause)
    }

    /// From the staged snapshot, which is called `snapshot`, or else from the member's own database.
    /// The old data goes only once the new is whole.
    async fn restore(&self, record: &Record, snapshot: Option<&String>) -> Result<()> {
        if !record.is_restored {
            let file = if snapshot.is_some() { self.disk.staged() } else { self.disk.database() };
            let next = self.disk.next();
            files::remove_folder(&next)?;
            let (revision, resumed_revision) = self.options.restore(&file, snapshot.is_some(), &next).await?;
            disk::sync_tree(&next)?;
            let from = snapshot.unwrap_or(&self.options.name).clone();
            let origin = Some(Origin { from, revision, resumed_revision });
            self.record(&mut self.state.lock(), |record| {
                (record.origin, record.is_restored) = (origin, true)
            })?;
        }
        self.disk.swap()?;
        self.record(&mut self.state.lock(), |record| {
            (record.task, record.is_restored, record.staged) = (None, false, None);
        })
    }

    /// Also strikes off an order to begin, once etcd has.
    fn data(&self, state: &mut State) -> Result<Data> {
        let has_log = self.disk.has_log()?;
        if has_log && matches!(state.record.task, Some(Task::Found | Task::Join { .. })) {
            self.record(state, |record| record.task = None)?;
        }
        Ok(match has_log {
            _ if state.record.task.is_some() => Data::Arriving,
            _ if state.damage >= SURELY_DAMAGED => Data::Damaged,
            true => Data::Present,
            false if self.disk.data().join("member").try_exists()? => Data::Damaged,
            false => Data::Empty,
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
