//! PostgreSQL's programs, and how they are told where to connect.

use std::{collections::BTreeMap, env, fs};

use tokio::process::Command;
use windvane::{Error, Result};
use windvane_stateful::program;

use super::{
    protocol::{Address, DATA_FOLDER, Login},
    wal,
};
use crate::ledger::Lsn;

/// Without the user's `PG…` variables, which could send it elsewhere or give it a password.
pub fn command(program: &str) -> Command {
    let mut command = program::command(program);
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
        command.env_remove(name);
    }
    command.env("PGDATA", DATA_FOLDER);
    command
}

pub async fn output(command: &mut Command) -> Result<String> {
    program::output(command, cause).await
}

/// The end of a log, as one line.
pub fn cause(log: &str) -> Option<String> {
    let lines = Vec::from_iter(log.lines().map(|line| without_prefix(line).trim()));
    Some(lines[lines.len().saturating_sub(3)..].join("; "))
}

/// Without the time and the process, so that one cause is one message.
pub fn without_prefix(line: &str) -> &str {
    ["PANIC:  ", "FATAL:  ", "LOG:  "]
        .iter()
        .find_map(|level| Some(line.split_once(level)?.1))
        .unwrap_or(line)
}

/// The major version of the image.
pub async fn major() -> Result<u8> {
    let version = output(command("postgres").arg("--version")).await?;
    let number = version.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok());
    number.ok_or_else(|| Error::failed(format_args!("{version:?} is no version of PostgreSQL")))
}

/// Tells images apart by their operating system and their build of PostgreSQL, which decide the collations.
pub fn image_fingerprint() -> String {
    let path = env::var_os("PATH").unwrap_or_default();
    let binary = env::split_paths(&path).find_map(|folder| folder.join("postgres").metadata().ok());
    let build = binary.map(|binary| (binary.len(), binary.modified().ok()));
    format!("{build:?} {}", fs::read_to_string("/etc/os-release").unwrap_or_default())
}

/// What `pg_controldata` says.
#[derive(Default)]
pub struct Control(BTreeMap<String, String>);

impl Control {
    pub async fn read() -> Result<Self> {
        let text = output(command("pg_controldata").env("LC_ALL", "C")).await?;
        let fields = text.lines().filter_map(|line| line.split_once(':'));
        Ok(Self(fields.map(|(name, value)| (name.to_owned(), value.trim().to_owned())).collect()))
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The segment at which crash recovery would start.
    pub fn redo_segment(&self) -> Option<&str> {
        self.field("Latest checkpoint's REDO WAL file")
    }

    /// Just past the start of a primary's last record, if it has shut down cleanly.
    pub fn end(&self) -> Option<Lsn> {
        let checkpoint = wal::parse_lsn(self.field("Latest checkpoint location")?)?;
        (self.field("Database cluster state")? == "shut down").then_some(checkpoint + 1)
    }
}

/// A server, and how to be let in.
pub struct Source<'a> {
    pub address: &'a Address,
    pub login: &'a Login,
    /// Whether it is known to have TLS and a SCRAM verifier. It then proves that it knows the password,
    /// whoever has signed its certificate.
    pub is_ours: bool,
}

impl Source<'_> {
    /// With no password.
    pub fn conninfo(&self, more: &[(&str, &str)]) -> String {
        let (hosts, port) = (self.address.hosts.join(","), self.address.port.to_string());
        let security = if self.is_ours { "require" } else { "prefer" };
        let fixed = [
            ("host", &*hosts),
            ("port", &port),
            ("user", &self.login.name),
            ("sslmode", security),
            ("channel_binding", security),
            ("connect_timeout", "5"),
            ("tcp_user_timeout", "10000"),
            ("keepalives_idle", "10"),
        ];
        let pair = |(name, value): &(&str, &str)| {
            format!("{name}='{}'", value.replace('\\', r"\\").replace('\'', r"\'"))
        };
        Vec::from_iter(fixed.iter().chain(more).map(pair)).join(" ")
    }

    /// `flag` is the one by which the program takes a connection string.
    pub fn command(&self, program: &str, flag: &str, more: &[(&str, &str)]) -> Command {
        let mut command = command(program);
        command.arg(flag).arg(self.conninfo(more)).env("PGPASSWORD", &self.login.password);
        command
    }

    /// Whether it would let a replica in.
    pub async fn probe(&self) -> Result<()> {
        self.replication_command("IDENTIFY_SYSTEM").await.map(drop)
    }

    /// The value of one of its parameters.
    pub async fn show(&self, parameter: &str) -> Result<String> {
        Ok(self.replication_command(&format!("SHOW {parameter}")).await?.trim().to_owned())
    }

    async fn replication_command(&self, command: &str) -> Result<String> {
        let mut psql = self.command("psql", "--dbname", &[("replication", "true")]);
        output(psql.args([
            "--no-psqlrc",
            "--no-password",
            "--no-align",
            "--tuples-only",
            "--command",
            command,
        ]))
        .await
    }
}
