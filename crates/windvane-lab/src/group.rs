//! Processes and a scratch folder that cannot outlive this process.
//!
//! Destructors don't run on SIGKILL, nor for statics, and macOS has no parent-death signal. What
//! does happen everywhere is that a dead process's pipes close. So two tiny shells wait on pipes:
//!
//! ```text
//! this process ──pipe──▶ anchor (leads the servers' process group) ──pipe──▶ sweeper
//! ```
//!
//! The anchor signals its own group, so no recorded process id is ever signalled, and the sweeper
//! removes the folder once the anchor has died with the rest.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, TcpListener},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Error, Result, error::IoContext};

/// SIGQUIT comes first because it lets PostgreSQL release its shared memory.
const ANCHOR: &str = "trap '' QUIT; read -r _; kill -s QUIT 0; sleep 1; kill -s KILL 0";
const SWEEPER: &str = include_str!("sweep.sh");

const SWEEPER_LOCK: &str = "sweeper.lock";

const START_TIMEOUT: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(50);
const LOG_LINES: usize = 15;
const PORT_ATTEMPTS: usize = 3;

pub(crate) struct Group {
    folder: PathBuf,
    anchor: Child,
    sweeper: Child,
}

impl Group {
    /// Makes a private folder under `parent`.
    pub fn new(parent: &Path, prefix: &str) -> Result<Self> {
        use std::os::unix::fs::PermissionsExt;
        let folder = tempfile::Builder::new()
            .prefix(prefix)
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(parent)
            .doing(|| format!("make a folder in {}", parent.display()))?;
        let shell = |script: &str| {
            let mut command = Command::new("/bin/sh");
            command.args(["-c", script, "windvane-lab"]).arg(folder.path());
            command.env("PATH", "/usr/bin:/bin").current_dir("/").stderr(Stdio::null()).process_group(0);
            command
        };
        let starting = || "start /bin/sh".to_owned();
        let (reader, writer) = std::io::pipe().doing(starting)?;
        let anchor = shell(ANCHOR).stdin(Stdio::piped()).stdout(writer).spawn().doing(starting)?;
        // The sweeper inherits this lock, and so holds it for just as long as it lives.
        let lock = File::create(folder.path().join(SWEEPER_LOCK))
            .and_then(|file| file.lock().map(|()| file))
            .doing(starting)?;
        let sweeper = shell(SWEEPER).stdin(reader).stdout(lock).spawn().doing(starting)?;
        Ok(Self { folder: folder.keep(), anchor, sweeper })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Writes a file into the folder, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.folder.join(name);
        fs::write(&path, content).doing(|| format!("write {}", path.display()))?;
        Ok(path)
    }

    /// Starts a program in the group, with its output appended to `<name>.log`.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Process> {
        let log = self.folder.join(format!("{name}.log"));
        let open = || {
            File::options().create(true).append(true).open(&log).doing(|| format!("open {}", log.display()))
        };
        let child = command
            // All that a lab's programs talk to is in the lab.
            .env("NO_PROXY", "*")
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .stdout(open()?)
            .stderr(open()?)
            .process_group(Pid::from_child(&self.anchor).as_raw_pid())
            .spawn()
            .doing(|| format!("start {}", command.get_program().display()))?;
        Ok(Process { name: name.to_owned(), log, child, stop: Signal::KILL })
    }
}

/// For a group whose owner is gone: waits for its sweeper, and does its work if it died too.
pub(crate) fn sweep(folder: &Path) -> std::io::Result<()> {
    if let Ok(lock) = File::open(folder.join(SWEEPER_LOCK)) {
        lock.lock_shared()?;
    }
    let mut sweeper = Command::new("/bin/sh");
    sweeper
        .args(["-c", SWEEPER, "windvane-lab"])
        .arg(folder)
        .stdin(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .map(drop)
}

impl Drop for Group {
    fn drop(&mut self) {
        // The anchor is not yet reaped, so its id still names this group and no other.
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.anchor), Signal::KILL);
        let _ = self.anchor.wait();
        let _ = self.sweeper.wait();
    }
}

/// A program in a [`Group`], stopped when dropped.
pub(crate) struct Process {
    name: String,
    log: PathBuf,
    child: Child,
    stop: Signal,
}

impl Process {
    pub fn stop_with(mut self, signal: Signal) -> Self {
        self.stop = signal;
        self
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Fails, with the end of its log, if the program has ended.
    pub fn check(&mut self) -> Result<()> {
        match self.child.try_wait() {
            Ok(None) => Ok(()),
            _ => Err(self.exited()),
        }
    }

    /// Waits for a program that is meant to end.
    pub fn finish(mut self) -> Result<()> {
        let status = self.child.wait().doing(|| format!("wait for {}", self.name))?;
        if status.success() { Ok(()) } else { Err(self.exited()) }
    }

    /// Polls until `ready` says so.
    pub fn wait_until(&mut self, mut ready: impl FnMut() -> Result<bool>) -> Result<()> {
        let deadline = Instant::now() + START_TIMEOUT;
        while !ready()? {
            self.check()?;
            if Instant::now() > deadline {
                let (program, log) = (self.name.clone(), self.log_tail());
                return Err(Error::NotReady { program, after: START_TIMEOUT, log });
            }
            thread::sleep(POLL);
        }
        Ok(())
    }

    fn exited(&self) -> Error {
        Error::Exited { program: self.name.clone(), log: self.log_tail() }
    }

    fn log_tail(&self) -> String {
        let log = fs::read(&self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<&str> = log.lines().collect();
        lines[lines.len().saturating_sub(LOG_LINES)..].join("\n")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Once reaped, its id may be another process's.
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process(Pid::from_child(&self.child), self.stop);
            let _ = self.child.wait();
        }
    }
}

/// Calls `start` with free loopback ports, and again if another program took one in between.
pub(crate) fn with_free_ports<const N: usize, T>(mut start: impl FnMut([u16; N]) -> Result<T>) -> Result<T> {
    let mut attempt = 1;
    loop {
        match start(free_ports().doing(|| "find a free port on 127.0.0.1".to_owned())?) {
            Err(Error::Exited { log, .. }) if attempt < PORT_ATTEMPTS && log.contains("already in use") => {
                attempt += 1;
            }
            result => return result,
        }
    }
}

fn free_ports<const N: usize>() -> std::io::Result<[u16; N]> {
    let mut ports = [0; N];
    let mut held = Vec::new();
    for port in &mut ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        *port = listener.local_addr()?.port();
        held.push(listener);
    }
    Ok(ports)
}
