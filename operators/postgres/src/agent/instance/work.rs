//! Tasks and founding: the work during which PostgreSQL is stopped.

use std::time::Instant;

use tokio::time::sleep;
use windvane::{Error, Result};

use super::{Duty, Inbox, Instance, PAUSE};
use crate::agent::{
    config::Config,
    disk,
    protocol::{Settings, Standing, State, Task},
    tasks,
};

impl Instance {
    pub(super) async fn carry_out(&mut self, task: Task, standing: &Standing) -> Result<()> {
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
            // One that does not run may have WAL that it has not replayed.
            let task = if disk::is_replica() && self.running.is_none() { Task::Copy } else { task };
            // With a restartpoint behind it, a shutdown records how far it has replayed.
            self.stop(State::Working, task == Task::Rewind && disk::is_replica()).await;
            // Nor if an election has begun meanwhile.
            self.attempt(standing, async { Ok(()) }).await?;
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

    pub(super) async fn found(&mut self, standing: &Standing) -> Result<()> {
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
