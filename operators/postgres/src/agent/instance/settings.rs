//! Putting settings in force, and falling back on the last good ones.

use std::time::{Duration, Instant};

use windvane::Result;

use super::{Duty, Instance};
use crate::agent::{
    config::{self, Config},
    disk,
    fallback::Trial,
    postmaster::{Ending, Suspect},
    preflight,
    programs::Control,
    protocol::{Parameters, Settings, Standing},
};

const CONTROL_PERIOD: Duration = Duration::from_secs(5);

impl Instance {
    /// Writes the files and has them read, if they have changed.
    pub(super) async fn configure(
        &mut self,
        standing: &Standing,
        duty: Duty,
        admits_clients: bool,
    ) -> Result<()> {
        if disk::is_replica() {
            self.control().await?;
        }
        let control = self.control.as_ref().map(|(control, _)| control).filter(|_| disk::is_replica());
        let render = |settings: &Settings| {
            let upstream = self.upstream(standing, duty);
            let (options, holder) = (&self.options, self.holder());
            Config { options, standing, settings, admits_clients, holder, control, upstream, overrides: &[] }
                .render()
        };
        let trial = match &self.trial {
            Some(trial) if trial.wanted == standing.settings => trial.clone(),
            previous => {
                let check = async |parameters: &Parameters| {
                    let settings = Settings { parameters: parameters.clone(), hba: Vec::new() };
                    preflight::check(&render(&settings)?, self.major).await
                };
                Trial::run(&standing.settings, &self.good_settings(standing), previous.as_ref(), check)
                    .await?
            }
        };
        let files = render(&trial.in_force())?;
        self.trial = Some(trial);
        if let Some(running) = &mut self.running {
            running.may_have_clients |= admits_clients;
            running.is_open &= admits_clients;
        }
        if config::drop_alterations()? || files.mark != self.written {
            files.write()?;
            self.written = files.mark;
            if let Some(running) = &self.running {
                running.postmaster.reload();
            }
        }
        Ok(())
    }

    pub(super) fn good_settings(&self, standing: &Standing) -> Settings {
        let of_release_0_1_0 = &self.disk.memo().good;
        let mut good = standing.good_settings.as_ref().unwrap_or(of_release_0_1_0).clone();
        if good.hba.is_empty() {
            good.hba.clone_from(&of_release_0_1_0.hba);
        }
        good
    }

    pub(super) async fn notice_ending(&mut self, standing: &Standing) -> Result<()> {
        let Some(running) = &mut self.running else { return Ok(()) };
        let Some(Ending { cause, suspect }) = running.postmaster.ending().await? else { return Ok(()) };
        let has_opened = running.has_opened;
        (self.running, self.control) = (None, None);
        if disk::is_full() {
            self.fail(format!("the volume is full, and PostgreSQL has ended: {cause}"));
            return Ok(());
        }
        self.fail(format!("PostgreSQL has ended: {cause}"));
        let good = self.good_settings(standing);
        match (suspect, &mut self.trial) {
            (Suspect::Settings, _) if !has_opened && cause.contains("pg_hba.conf") => {
                self.disk.note(|memo| memo.served_with = None)?;
            }
            (Suspect::Settings, Some(trial)) if !has_opened => {
                trial.blame_start(&cause, &good, &preflight::reloadable_parameters().await?);
            }
            (Suspect::Data, _) => self.failed_recoveries += 1,
            _ => {}
        }
        Ok(())
    }

    pub(super) async fn control(&mut self) -> Result<&Control> {
        let control = match self.control.take().filter(|(_, at)| at.elapsed() < CONTROL_PERIOD) {
            Some(fresh) => fresh,
            // A damaged one is for PostgreSQL to complain of.
            None => (Control::read().await.unwrap_or_default(), Instant::now()),
        };
        Ok(&self.control.insert(control).0)
    }
}
