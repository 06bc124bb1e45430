//! Running `etcd` and `etcdutl`, and understanding how they end.

use std::{
    path::Path,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    time::sleep,
};
use windvane::{Error, Result, jiff::Timestamp, serde_json};
use windvane_stateful::program;

use super::{
    Options,
    protocol::{CLIENT_PORT, PEER, PEER_PORT, TLS_FOLDER},
};

/// Health and metrics with no certificate, so for this pod alone.
pub const LOCAL_URL: &str = "http://127.0.0.1:2381";
/// It hands over its leadership first, which takes a while with no quorum.
const STOP_LIMIT: Duration = Duration::from_secs(20);
const LEAST_BUMP: i64 = 1_000_000_000;

/// What etcd, raft and bbolt say as they give up on their files. A bad flag, a full disk or a lack of
/// permission must match none: such data is still there.
const DAMAGE: [&str; 17] = [
    "assertion failed",
    "checksum error",
    "crc mismatch",
    "failed to find database snapshot file",
    "failed to get all reachable pages",
    "does not match with snapshot",
    "file size too small",
    "invalid database",
    "invalid freelist page",
    "invalid page type",
    "is out of range [lastIndex",
    "max entry size limit exceeded",
    "of the backend is missing",
    "proto: illegal",
    "wal: file not found",
    "wal: slice bounds out of range",
    "wal: snapshot not found",
];

/// Why etcd has ended unasked.
#[derive(Debug, PartialEq)]
pub struct Failure {
    pub cause: String,
    pub is_damage: bool,
}

impl Options {
    /// Runs etcd until it ends, or until `stop`, when the result is `None`.
    pub async fn serve(
        &self,
        data: &Path,
        begin: &[String],
        stop: impl Future<Output = ()>,
    ) -> Result<Option<Failure>> {
        let mut command = program::command("etcd");
        command.arg("--data-dir").arg(data).args(self.flags()).args(begin).args(&self.settings);
        // The agent deletes old WAL segments, and the last value of a flag is the one that counts.
        command.arg("--max-wals=0");
        let mut child = program::spawn(command.stderr(Stdio::piped()))?;
        let (id, log) = (child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)), child.stderr.take());

        let mut log = BufReader::new(log.ok_or_else(|| Error::failed("etcd has no log"))?).split(b'\n');
        let (mut first, mut cause, mut is_stopping) = (None, None, false);
        let relay = async {
            while let Ok(Some(line)) = log.next_segment().await {
                let line = String::from_utf8_lossy(&line);
                eprintln!("{line}");
                cause = cause.take().or_else(|| last_words(&line));
                // A flag that it cannot parse is told of before there is a logger.
                first.get_or_insert_with(|| Some(line.to_string()).filter(|line| !line.starts_with('{')));
            }
        };
        let interrupt = async {
            stop.await;
            is_stopping = true;
            // It has not been waited for, so the id is still its own.
            let _ = id.map(|id| kill_process(id, Signal::TERM));
            sleep(STOP_LIMIT).await;
            let _ = id.map(|id| kill_process(id, Signal::KILL));
        };
        tokio::select! {
            () = relay => {}
            () = interrupt => {}
        }
        let status = child.wait().await?;
        Ok((!is_stopping).then(|| Failure::new(status, cause, first.flatten())))
    }

    /// How many WAL segments to keep though etcd has released them: the user's `max-wals`, or else the fewest.
    pub fn max_wals(&self) -> usize {
        self.settings.iter().find_map(|flag| flag.strip_prefix("--max-wals=")?.parse().ok()).unwrap_or(1)
    }

    /// The flags by which this member alone is a cluster, with ids that none has had before.
    pub fn alone(&self) -> [String; 2] {
        [
            format!("--initial-cluster={}={}", self.name, self.peer_url()),
            format!("--initial-cluster-token={:016x}", fastrand::u64(..)),
        ]
    }

    /// Makes a data folder from a snapshot or a database, and returns the revisions of the two.
    pub async fn restore(&self, file: &Path, has_hash: bool, to: &Path) -> Result<(i64, i64)> {
        #[derive(Deserialize)]
        struct Status {
            revision: i64,
        }

        // This also walks every page and decodes every key.
        let status =
            output(program::command("etcdutl").args(["snapshot", "status", "-w", "json"]).arg(file)).await?;
        let Status { revision } = serde_json::from_str(&status)?;
        // The revision becomes the time in microseconds. No cluster writes that fast, so it is past
        // all that a watcher has seen, however often and from whatever backup one has been restored.
        let bump = (Timestamp::now().as_microsecond() - revision).max(LEAST_BUMP);
        let mut restore = program::command("etcdutl");
        restore.args(["snapshot", "restore"]).arg(file).arg("--data-dir").arg(to).args(self.alone());
        restore.args(["--name", &self.name, "--initial-advertise-peer-urls", &self.peer_url()]);
        restore.args([format!("--bump-revision={bump}"), format!("--skip-hash-check={}", !has_hash)]);
        output(restore.arg("--mark-compacted")).await?;
        Ok((revision, revision + bump))
    }

    fn peer_url(&self) -> String {
        format!("https://{}:{PEER_PORT}", self.host)
    }

    fn flags(&self) -> Vec<String> {
        let mut flags = vec![
            format!("--name={}", self.name),
            // Go listens on both families for this address.
            format!("--listen-client-urls=https://0.0.0.0:{CLIENT_PORT}"),
            format!("--listen-peer-urls=https://0.0.0.0:{PEER_PORT}"),
            format!("--listen-metrics-urls={LOCAL_URL}"),
            format!("--advertise-client-urls=https://{}:{CLIENT_PORT}", self.host),
            format!("--initial-advertise-peer-urls={}", self.peer_url()),
            // The peers have an authority to themselves, and a pod's address is in no certificate.
            "--peer-skip-client-san-verification".into(),
            "--max-learners=2".into(),
            "--feature-gates=CompactHashCheck=true".into(),
        ];
        for side in ["", PEER] {
            flags.extend([
                format!("--{side}client-cert-auth"),
                format!("--{side}trusted-ca-file={TLS_FOLDER}/{side}ca.crt"),
                format!("--{side}cert-file={TLS_FOLDER}/{side}tls.crt"),
                format!("--{side}key-file={TLS_FOLDER}/{side}tls.key"),
            ]);
        }
        flags
    }
}

impl Failure {
    fn new(status: ExitStatus, last_words: Option<String>, first_words: Option<String>) -> Self {
        if status.success() {
            return Self { cause: "it has been removed from the cluster".into(), is_damage: true };
        }
        let is_damage = last_words.iter().any(|words| DAMAGE.iter().any(|sign| words.contains(sign)));
        let cause = last_words.or(first_words).unwrap_or_else(|| status.to_string());
        Self { cause: program::shortened(&cause), is_damage }
    }
}

/// What a line says, if etcd ends on it. Other lines can quote a client's keys.
fn last_words(line: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Line {
        level: String,
        msg: String,
        error: Option<String>,
    }

    let Ok(Line { level, msg, error }) = serde_json::from_str(line) else {
        return (line.starts_with("panic: ") || line.starts_with("fatal error: ")).then(|| line.to_owned());
    };
    let is_last = matches!(&*level, "fatal" | "panic") || msg == "failed to verify flags";
    is_last.then(|| error.map_or(msg.clone(), |error| format!("{msg}: {error}")))
}

async fn output(etcdutl: &mut Command) -> Result<String> {
    let cause = |log: &str| log.lines().find_map(last_words).or(log.lines().next_back().map(str::to_owned));
    program::output(etcdutl, cause).await
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn only_broken_files_count_as_damage() {
        let is_damage =
            |line: &str| Failure::new(ExitStatus::from_raw(256), last_words(line), None).is_damage;
        assert!(is_damage(r#"{"level":"panic","msg":"failed to open database","error":"invalid database"}"#));
        assert!(is_damage("panic: freepages: failed to get all reachable pages"));
        assert!(!is_damage(
            r#"{"level":"panic","msg":"failed to open database","error":"permission denied"}"#
        ));
        assert!(!is_damage(r#"{"level":"fatal","msg":"failed to save","error":"no space left on device"}"#));
        assert!(!is_damage(r#"{"level":"warn","msg":"slow request for the key invalid database"}"#));
    }
}
