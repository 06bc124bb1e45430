//! Tasks and founding: the work during which PostgreSQL is stopped.

use std::time::Instant;

use tokio::time::sleep;
use windvane::{Error, Result};

use super::{Duty, Inbox, Instance, PAUSE};
use crate::agent::{
    config::Config,
    decide::{self, Space, Work},
    disk,
    programs::Source,
    protocol::{Settings, Standing, State, Task},
    tasks,
};

impl Instance {
    pub(super) async fn carry_out(&mut self, task: Task, standing: &Standing) -> Result<()> {
        let ledger = &standing.ledger;
        let data = self.data()?;
        let data_bytes =
            if matches!(task, Task::Copy | Task::Rewind) { disk::data_bytes().await? } else { 0 };
        let space =
            Space { free: disk::free_bytes()?, data: data_bytes, has_run_out: self.has_run_out_of_room };
        let work = decide::work(task, ledger, &data, &space);
        eprintln!(
            "agent: the task {task:?} is carried out as {work:?}, given {data:?}, {space:?} and {ledger:?}"
        );
        match work.ok_or_else(|| Error::failed("the task does not fit the ledger"))? {
            Work::Restart => {
                self.stop(State::Restarting, true).await;
                self.restarted = Some(Instant::now());
                return Ok(());
            }
            Work::Attach => return self.attach(ledger.term).await,
            Work::Rewind => {
                let source = self.stop_for_work(standing, data.is_replica).await?;
                // The crash recovery that `pg_rewind` runs reads the configuration.
                self.configure(standing, Duty::Rest, false).await?;
                self.disk.note(|memo| (memo.term, memo.keeps_old_data) = (None, true))?;
                self.publish(self.report(State::Working));
                self.attempt(standing, tasks::rewind(&source)).await?;
                self.attach(ledger.term).await?;
            }
            work @ (Work::CopyBeside | Work::CopyInPlace) => {
                let source = self.stop_for_work(standing, false).await?;
                if work == Work::CopyInPlace {
                    self.disk.discard()?;
                    self.publish(self.report(State::Working));
                }
                self.copy(standing, &source).await?;
            }
        }
        (self.failures, self.failed_recoveries, self.probes.0) = (0, 0, 0);
        (self.trouble, self.next_start) = (None, Instant::now());
        Ok(())
    }

    /// Stops PostgreSQL, unless the primary cannot be reached or an election has begun. Returns the primary.
    ///
    /// With `needs_restartpoint`, the shutdown records how far a replica has replayed.
    async fn stop_for_work<'a>(
        &mut self,
        standing: &'a Standing,
        needs_restartpoint: bool,
    ) -> Result<Source<'a>> {
        let source =
            self.upstream(standing, Duty::Follow).ok_or_else(|| Error::failed("there is no primary"))?;
        self.publish(self.report(State::Working));
        self.attempt(standing, source.probe()).await?;
        self.drain = None;
        self.stop(State::Working, needs_restartpoint).await;
        self.attempt(standing, async { Ok(()) }).await?;
        Ok(source)
    }

    async fn copy(&mut self, standing: &Standing, source: &Source<'_>) -> Result<()> {
        self.disk.tidy()?;
        let copied = self.attempt(standing, tasks::copy_beside(source)).await;
        self.has_run_out_of_room = copied.is_err() && disk::is_full();
        if copied.is_err() {
            self.disk.tidy()?;
        }
        copied?;
        self.control = None;
        self.disk.swap_in_copy(standing.ledger.term)
    }

    async fn attach(&mut self, term: u32) -> Result<()> {
        tasks::make_replica().await?;
        self.disk.note(|memo| (memo.term, memo.keeps_old_data) = (Some(term), false))
    }

    pub(super) async fn found(&mut self, standing: &Standing) -> Result<()> {
        let Some(origin) = self.order.as_ref().and_then(|order| order.origin.clone()) else { return Ok(()) };
        self.publish(self.report(State::Working));
        let (options, holder, settings) = (self.options.clone(), self.holder(), &Settings::default());
        let config = Config {
            options: &options,
            standing,
            settings,
            admits_clients: false,
            holder,
            control: None,
            upstream: None,
            overrides: &[],
        };
        self.written.clear();
        let founded = self.unless_overruled(standing, tasks::found(&origin, config)).await;
        let founded = founded.unwrap_or_else(|| Err(Error::failed("it was interrupted")));
        let restored = founded.inspect_err(|error| self.fail(error.to_string()))?;
        (self.failures, self.trouble) = (0, None);
        self.disk.note(|memo| {
            (memo.term, memo.keeps_old_data) = (Some(standing.ledger.term), false);
            (memo.restored, memo.served_with) = (restored, None);
        })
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
    pub(super) async fn unless_overruled<T>(
        &self,
        standing: &Standing,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let reign =
            |standing: &Standing| (standing.ledger.primary, standing.ledger.term, standing.ledger.phase);
        let mut news = self.inbox.subscribe();
        let is_overruled = |inbox: &Inbox| {
            inbox.is_ending || inbox.order.iter().any(|it| reign(&it.standing) != reign(standing))
        };
        tokio::select! {
            biased;
            _ = async { news.wait_for(is_overruled).await.map(drop) } => None,
            value = work => Some(value),
        }
    }
}
