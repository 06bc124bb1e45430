//! Keeping a PostgreSQL that runs in its role.

use std::time::{Duration, Instant};

use windvane::Result;

use super::{Duty, Instance};
use crate::agent::{
    config,
    decide::{self, Progress},
    disk,
    leading::Leading,
    protocol::{Closed, Report, Standing, State},
    running::{HbaError, Running, SILENCE, Sample},
    session::Session,
};

/// A replica is stuck when it has stood still through so many probes of its primary, all of which got in.
const STUCK_PROBES: u32 = 5;
const PROBE_PERIOD: Duration = Duration::from_secs(5);

impl Instance {
    /// Puts a PostgreSQL that answers in its role.
    pub(super) async fn tend(
        &mut self,
        standing: &Standing,
        duty: Duty,
        closed: Option<Closed>,
    ) -> Result<Report> {
        let mut report = self.report(self.starting());
        let good = self.good_settings(standing);
        let Some(running) = &mut self.running else { return Ok(self.report(State::Stopped)) };
        let (ledger, session) = (&standing.ledger, running.session(standing).await?);
        let sample = running.sample(&session).await?;
        running.expect_upstream(duty == Duty::Follow || duty == Duty::Lead && ledger.is_standby);
        let is_configured = sample.mark.as_ref() == Some(&self.written);
        running.check_collations(standing, !sample.is_replica);
        if sample.receives {
            self.last_attached = Instant::now();
        }
        if is_configured {
            if closed.is_some() {
                running.disconnect_clients(&session, standing).await?;
            }
            let checked = running.check(&session, config::superuser(standing), &self.written).await?;
            match (checked.hba_error, checked.preload_error, &mut self.trial) {
                (Some(HbaError { line_number, error }), _, Some(trial)) => {
                    let index = line_number.saturating_sub(config::own_hba_lines(standing).len() + 1);
                    trial.blame_hba_line(index, &error, &good);
                }
                (None, Some((name, error)), Some(trial))
                    if trial.in_force().parameters.contains_key(name) =>
                {
                    trial.blame_parameter(name, &error, &good);
                }
                _ => {
                    report.needs_restart = Some(checked.needs_restart);
                    running.is_open = closed.is_none();
                }
            }
        }
        report.closed =
            closed.or((!running.is_open || running.collations.is_none()).then_some(Closed::Starting));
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
            (self.trouble, self.restarted) = (None, None);
            (self.failures, self.failed_recoveries) = (0, 0);
            running.moved = Instant::now();
        }
        report.trouble = slots.err().map(|error| error.to_string()).or(self.trouble.clone());
        running.keep(session);
        Ok(report)
    }

    /// A stalled replica is stuck only if its primary would let it in. Otherwise its data is not the problem.
    pub(super) async fn watch_progress(&mut self, standing: &Standing, duty: Duty, report: &mut Report) {
        let running = self.running.as_ref();
        let progress = Progress {
            still_for: running.map(|running| running.moved.elapsed()),
            accepts_connections: running.is_some_and(|running| running.has_opened),
            is_waiting_for_wal: running.is_some_and(Running::is_waiting_for_wal),
            failed_recoveries: self.failed_recoveries,
            is_volume_full: disk::is_full(),
        };
        if !decide::is_stalled(&progress) {
            self.probes.0 = 0;
        } else if self.probes.1.elapsed() > PROBE_PERIOD
            && let Some(upstream) =
                self.upstream(standing, if duty == Duty::Detach { Duty::Follow } else { duty })
            && let Some(probed) = self.unless_overruled(standing, upstream.probe()).await
        {
            self.probes = (probed.as_ref().map_or(0, |()| self.probes.0 + 1), Instant::now());
            if self.probes.0 == STUCK_PROBES {
                eprintln!("agent: this replica cannot follow a primary that lets it in, given {progress:?}");
            }
            let unreachable = probed.err().map(|error| error.to_string());
            self.trouble = unreachable.or(self.trouble.take().filter(|_| self.failures > 0));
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
