//! PostgreSQL's first process.

use std::{fs, os::unix::process::ExitStatusExt, process::Stdio, time::Duration};

use nix::sys::signal::{SIGHUP, SigSet, SigmaskHow};
use rustix::process::{Pid, Signal, WaitOptions, kill_process};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    sync::watch,
    time::{sleep, timeout},
};
use windvane::{Error, Result};
use windvane_stateful::program;

use super::{disk, programs};

/// A fast shutdown, an immediate one, and none, each with the time that it gets.
const STOPS: [(Signal, u64); 3] = [(Signal::INT, 40), (Signal::QUIT, 10), (Signal::KILL, 5)];

const KILLED: &str =
    "it was killed with signal 9, as the OOM killer does when the container reaches its memory limit";

pub struct Postmaster {
    child: Child,
    logged: watch::Receiver<Option<Ending>>,
}

/// Why PostgreSQL has ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Ending {
    pub cause: String,
    pub suspect: Suspect,
}

/// What may have made it end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suspect {
    /// It has logged a fatal error outside WAL replay.
    Settings,
    /// WAL replay has failed, or the control file is damaged.
    Data,
    /// It was killed, or has logged no error.
    Neither,
}

impl Ending {
    /// What one more line of the log adds to the `last` explanation.
    fn after(last: Option<&Self>, line: &str) -> Option<Self> {
        // "The database system is…" is what clients are told meanwhile.
        let is_fatal = line.contains("PANIC:  ")
            || line.contains("FATAL:  ") && !line.contains("the database system is");
        let message = program::shortened(programs::without_prefix(line));
        if line.contains("was terminated by signal 9") {
            Some(Self { cause: KILLED.to_owned(), suspect: Suspect::Neither })
        } else if message.starts_with("startup process (PID") {
            Some(Self { cause: last.map_or(message, |last| last.cause.clone()), suspect: Suspect::Data })
        } else if is_fatal {
            let suspect = if message.contains("control file") { Suspect::Data } else { Suspect::Settings };
            Some(Self { cause: message, suspect })
        } else {
            None
        }
    }
}

impl Postmaster {
    pub fn start() -> Result<Self> {
        disk::make_private()?;
        Self::spawn(programs::command("postgres"))
    }

    /// A reload would kill it until it has set its handlers. So it inherits that signal blocked, and unblocks
    /// it when it is ready.
    fn spawn(mut command: Command) -> Result<Self> {
        let mask = SigSet::from(SIGHUP).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let spawned = program::spawn(command.stderr(Stdio::piped()));
        mask.thread_set_mask()?;
        let mut child = spawned?;
        let log = child.stderr.take().ok_or_else(|| Error::failed("postgres has no log"))?;
        let (tell, logged) = watch::channel(None);
        tokio::spawn(async move {
            let mut log = BufReader::new(log).split(b'\n');
            while let Ok(Some(line)) = log.next_segment().await {
                let line = String::from_utf8_lossy(&line);
                eprintln!("{line}");
                tell.send_modify(|last| *last = Ending::after(last.as_ref(), &line).or(last.take()));
            }
        });
        Ok(Self { child, logged })
    }

    pub fn reload(&self) {
        self.signal(Signal::HUP);
    }

    /// Why it has ended, if it has.
    pub async fn ending(&mut self) -> Result<Option<Ending>> {
        let Some(status) = self.child.try_wait()? else { return Ok(None) };
        sleep(Duration::from_millis(100)).await;
        let logged = self.logged.borrow().clone().filter(|_| status.code().is_some());
        let is_killed = status.signal() == Some(Signal::KILL.as_raw());
        let cause = if is_killed { KILLED.to_owned() } else { status.to_string() };
        Ok(Some(logged.unwrap_or(Ending { cause, suspect: Suspect::Neither })))
    }

    /// `None` once it has been waited for.
    pub fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.child.id()?.try_into().ok()?)
    }

    /// A primary that shuts down in the middle of its crash recovery passes for clean, and `pg_rewind`
    /// overlooks the rest of its WAL. So it is stopped at once unless it `is_open`.
    pub async fn stop(mut self, is_open: bool) {
        for (signal, seconds) in STOPS.into_iter().skip((!is_open && !disk::is_replica()).into()) {
            self.signal(signal);
            if timeout(Duration::from_secs(seconds), self.child.wait()).await.is_ok() {
                return;
            }
        }
    }

    fn signal(&self, signal: Signal) {
        if let Some(pid) = self.pid() {
            let _ = kill_process(pid, signal);
        }
    }
}

/// The title of the startup process, which names the segment that it is replaying. Until PostgreSQL accepts
/// connections, nothing else shows its progress.
pub fn startup_title() -> Option<Vec<u8>> {
    const STARTUP: &[u8] = b": startup ";
    let mut titles = fs::read_dir("/proc")
        .ok()?
        .flatten()
        .filter_map(|process| fs::read(process.path().join("cmdline")).ok());
    titles.find(|title| title.windows(STARTUP.len()).any(|part| part == STARTUP))
}

/// The agent is the container's first process, and so inherits a dead postmaster's children. Call it only
/// while it has none of its own.
pub fn reap() {
    while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_oom_kill_is_blamed_on_neither_the_settings_nor_the_data() {
        let suspect = |log: &[&str]| {
            let ending = log.iter().fold(None, |last, line| Ending::after(last.as_ref(), line).or(last));
            ending.unwrap().suspect
        };
        let aborting = "LOG:  aborting startup due to startup process failure";
        assert_eq!(
            suspect(&["LOG:  startup process (PID 9) was terminated by signal 9: Killed", aborting]),
            Suspect::Neither
        );
        let crashed = "LOG:  startup process (PID 9) was terminated by signal 6: Aborted";
        assert_eq!(
            suspect(&["PANIC:  could not locate a valid checkpoint record", crashed, aborting]),
            Suspect::Data
        );
        assert_eq!(suspect(&["FATAL:  could not map anonymous shared memory"]), Suspect::Settings);
    }

    #[tokio::test]
    async fn a_reload_does_not_kill_one_that_has_no_handler_yet() {
        let mut starting = Command::new("sleep");
        starting.arg("60");
        let mut postmaster = Postmaster::spawn(starting).unwrap();
        postmaster.reload();
        postmaster.signal(Signal::TERM);
        assert_eq!(postmaster.child.wait().await.unwrap().signal(), Some(Signal::TERM.as_raw()));
    }
}
