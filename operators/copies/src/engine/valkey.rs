//! Valkey. Its data is an append-only file, to which it writes before it answers. Logins are arguments.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    time::Duration,
};

use async_trait::async_trait;
use redis::{Connection, ConnectionLike, InfoDict, cmd};
use ring::digest::{SHA256, digest};
use rustix::process::Signal;
use tokio::{net::UnixStream, process::Command};
use windvane::{Error, Result};

use super::{AGENT, AGENT_PASSWORD, CERTIFICATE, Engine, Facts, KEY, Login, Public, Stream, begins};
use crate::{program::command, protocol::DATA};

const SOCKET: &str = "/tmp/run/valkey.sock";
const DUMP: &str = "/volume/live/own/data/dump.rdb";

pub struct Valkey;

#[async_trait]
impl Engine for Valkey {
    fn facts(&self) -> &'static Facts {
        &Facts {
            type_: "redis",
            server: "valkey-server",
            default_version: "9.1",
            default_admin: "default",
            port: 6379,
            plain_port: 6380,
            stop: Signal::TERM,
            reserved: &[
                "aclfile",
                "appenddirname",
                "appendfilename",
                "appendonly",
                "bind",
                "cluster_enabled",
                "daemonize",
                "dir",
                "include",
                "port",
                "replicaof",
                "requirepass",
                "slaveof",
                "tls_*",
                "unixsocket*",
                "user",
            ],
        }
    }

    fn image(&self, version: &str) -> String {
        format!("valkey/valkey:{version}")
    }

    fn url(&self, authority: &str, _: &str, is_tls: bool) -> String {
        format!("{}://{authority}/0", if is_tls { "rediss" } else { "redis" })
    }

    /// The server does that itself.
    async fn initialize(&self) -> Result<()> {
        Ok(())
    }

    fn server(&self, public: Option<&Public>) -> Result<Command> {
        let mut server = command("valkey-server");
        server.args(["--dir", DATA, "--appendonly", "yes", "--save", "", "--unixsocket", SOCKET]);
        let mut users = vec![(AGENT, &**AGENT_PASSWORD)];
        match public {
            None => server.args(["--port", "0", "--enable-debug-command", "yes"]),
            Some(Public { login, settings, .. }) => {
                users.push((&login.name, &login.password));
                server.args(settings.iter().flat_map(|(name, value)| [format!("--{name}"), value.clone()]));
                server.args([
                    "--port",
                    "0",
                    "--tls-port",
                    "6379",
                    "--tls-auth-clients",
                    "no",
                    "--protected-mode",
                    "no",
                ]);
                server.args(["--tls-cert-file", CERTIFICATE, "--tls-key-file", KEY])
            }
        };
        for (name, password) in &users {
            let hash = format!("#{}", hex::encode(digest(&SHA256, password.as_bytes())));
            server.args(["--user", name, "on", &hash, "~*", "&*", "+@all"]);
        }
        if users.iter().all(|(name, _)| *name != "default") {
            // It keeps its rights, with which the append-only file is replayed.
            server.args(["--user", "default", "off", "~*", "&*", "+@all"]);
        }
        Ok(server)
    }

    async fn answers(&self) -> bool {
        session(|connection| Ok(cmd("DBSIZE").exec(connection)?)).await.is_ok()
    }

    async fn connect(&self, _: &Login) -> Result<Box<dyn Stream>> {
        Ok(Box::new(UnixStream::connect(SOCKET).await?))
    }

    async fn admit(&self, _: &Login) -> Result<()> {
        Ok(())
    }

    /// It puts off a write for up to two seconds while the last sync is slow.
    async fn flush(&self) -> Result<bool> {
        session(|connection| {
            let written = |info: &InfoDict| info.get::<u64>("aof_buffer_length") == Some(0);
            let began = std::time::Instant::now();
            wait(connection, |info| written(info) || began.elapsed() > Duration::from_secs(3))
        })
        .await
        .and(Ok(true))
    }

    /// They have numbers, and all exist.
    async fn create_database(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn load(&self, file: &Path, _: &str) -> Result<()> {
        if begins(file, b"REDIS0")? || begins(file, b"VALKEY0")? {
            fs::rename(file, DUMP)?;
            session(|connection| {
                Ok(cmd("DEBUG").arg(&["RELOAD", "MERGE", "NOFLUSH", "NOSAVE"]).exec(connection)?)
            })
            .await?;
            return Ok(fs::remove_file(DUMP)?);
        }
        let script = BufReader::new(fs::File::open(file)?);
        session(|connection| {
            for (line, number) in script.split(b'\n').zip(1..) {
                let line = line?;
                let line = line.trim_ascii();
                if !line.is_empty() && !line.starts_with(b"#") {
                    // The server splits a line into words as `valkey-cli` does.
                    let answer = connection.req_packed_command(&[line, b"\r\n"].concat());
                    answer
                        .and_then(redis::Value::extract_error)
                        .map_err(|error| Error::from(error).context(format_args!("line {number}")))?;
                }
            }
            Ok(())
        })
        .await
    }

    async fn export(&self, file: &Path, _: &str) -> Result<()> {
        session(|connection| Ok(cmd("SAVE").exec(connection)?)).await?;
        Ok(fs::rename(DUMP, file)?)
    }

    /// Its files have no passwords. They are rewritten, since a loaded dump is only in memory.
    async fn seal(&self) -> Result<()> {
        session(|connection| {
            let is_idle = |info: &InfoDict| {
                ["aof_rewrite_in_progress", "aof_rewrite_scheduled"]
                    .iter()
                    .all(|key| info.get::<u8>(key) == Some(0))
            };
            wait(connection, is_idle)?;
            cmd("BGREWRITEAOF").exec(connection)?;
            wait(connection, is_idle)?;
            match persistence(connection)?.get::<String>("aof_last_bgrewrite_status").as_deref() {
                Some("ok") => Ok(()),
                _ => Err(Error::failed(
                    "Valkey could not write its data: is buildSpace or the pool too small?",
                )),
            }
        })
        .await
    }
}

async fn session(work: impl FnOnce(&mut Connection) -> Result<()> + Send + 'static) -> Result<()> {
    let url = format!("redis+unix://{SOCKET}?user={AGENT}&pass={}", *AGENT_PASSWORD);
    tokio::task::spawn_blocking(move || work(&mut redis::Client::open(url)?.get_connection()?)).await?
}

fn persistence(connection: &mut Connection) -> Result<InfoDict> {
    Ok(cmd("INFO").arg("persistence").query(connection)?)
}

fn wait(connection: &mut Connection, until: impl Fn(&InfoDict) -> bool) -> Result<()> {
    while !until(&persistence(connection)?) {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
