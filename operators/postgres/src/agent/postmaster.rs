//! PostgreSQL's first process.

use std::{process::Stdio, time::Duration};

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

pub struct Postmaster {
    child: Child,
    cause: watch::Receiver<Option<String>>,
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
        let (tell, cause) = watch::channel(None);
        tokio::spawn(async move {
            let mut log = BufReader::new(log).split(b'\n');
            while let Ok(Some(line)) = log.next_segment().await {
                let line = String::from_utf8_lossy(&line);
                eprintln!("{line}");
                // The rest is what clients are told meanwhile.
                if line.contains("PANIC:  ")
                    || line.contains("FATAL:  ") && !line.contains("the database system is")
                {
                    tell.send_replace(Some(program::shortened(programs::without_prefix(&line))));
                }
            }
        });
        Ok(Self { child, cause })
    }

    pub fn reload(&self) {
        self.signal(Signal::HUP);
    }

    /// Why it has ended, if it has.
    pub async fn ending(&mut self) -> Result<Option<String>> {
        let Some(status) = self.child.try_wait()? else { return Ok(None) };
        sleep(Duration::from_millis(100)).await;
        let cause = self.cause.borrow().clone().filter(|_| status.code().is_some());
        Ok(Some(cause.unwrap_or(status.to_string())))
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
        // It has an id only until it has been waited for.
        let _ = self
            .child
            .id()
            .and_then(|id| Pid::from_raw(id.try_into().ok()?))
            .map(|id| kill_process(id, signal));
    }
}

/// The agent is the container's first process, and so inherits a dead postmaster's children. Call it only
/// while it has none of its own.
pub fn reap() {
    while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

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
