//! Putting settings in force, and falling back on the last good ones.

use std::time::{Duration, Instant};

use windvane::Result;

use super::{Duty, Instance};
use crate::agent::{
    config::{self, Config},
    disk,
    programs::Control,
    protocol::{Settings, Standing},
};

const CONTROL_PERIOD: Duration = Duration::from_secs(5);

impl Instance {
    /// Writes the files and has them read, if they have changed. Returns the settings that they have.
    pub(super) async fn configure(&mut self, standing: &Standing, duty: Duty) -> Result<Settings> {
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

    pub(super) async fn notice_ending(&mut self) -> Result<()> {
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

    pub(super) async fn control(&mut self) -> Result<&Control> {
        let control = match self.control.take().filter(|(_, at)| at.elapsed() < CONTROL_PERIOD) {
            Some(fresh) => fresh,
            // A damaged one is for PostgreSQL to complain of.
            None => (Control::read().await.unwrap_or_default(), Instant::now()),
        };
        Ok(&self.control.insert(control).0)
    }
}
