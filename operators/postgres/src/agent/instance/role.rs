//! Keeping a PostgreSQL that runs in its role.

use std::time::{Duration, Instant};

use windvane::Result;

use super::{Duty, Instance};
use crate::agent::{
    disk,
    leading::Leading,
    protocol::{Report, Settings, Standing, State},
    running::{Running, SILENCE, Sample},
    session::Session,
};

/// A replica is stuck when it has stood still through so many probes of its primary, all of which got in.
const STUCK_PROBES: u32 = 5;
const PROBE_PERIOD: Duration = Duration::from_secs(5);
const STUCK_FAILURES: u32 = 5;

impl Instance {
    /// Puts a PostgreSQL that answers in its role.
    pub(super) async fn tend(
        &mut self,
        standing: &Standing,
        duty: Duty,
        settings: Settings,
    ) -> Result<Report> {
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
        let Sample { is_replica, receives, streams, position, has_replayed, .. } = sample;
        (report.position, report.has_replayed) = (position, has_replayed);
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
    pub(super) async fn watch_progress(&mut self, standing: &Standing, duty: Duty, report: &mut Report) {
        let stands_still = self.failures >= STUCK_FAILURES
            || self.running.iter().any(|it| it.has_opened && it.moved.elapsed() > PROBE_PERIOD);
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
}

/// Only once commits would wait for whom they should.
async fn promote(running: &mut Running, session: &Session, is_configured: bool) -> Result<()> {
    if is_configured && !running.is_promoting {
        session.run("select pg_promote(false)").await?;
        running.is_promoting = true;
    }
    Ok(())
}
