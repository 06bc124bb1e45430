//! All that differs between database systems.
//!
//! An engine runs in one of two ways. In a build it is *private*: it has only a socket in [`RUN`], since
//! its data may be yet to be masked. In a copy it is [`Public`].

mod mongodb;
mod mysql;
mod postgresql;
mod server;
mod valkey;

use std::{collections::BTreeMap, fs::File, io::Read, path::Path, sync::LazyLock};

use async_trait::async_trait;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
pub use postgresql::dump_live;
use ring::rand::SystemRandom;
use rustix::process::Signal;
pub use server::Server;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    process::Command,
};
use windvane::{Error, Result};

/// Sockets and keys. It is emptied at each start.
const RUN: &str = "/tmp/run";
const CERTIFICATE: &str = "/tmp/run/tls.crt";
const KEY: &str = "/tmp/run/tls.key";
/// The agent's own account, in the engines that need one.
pub const AGENT: &str = "windvane";
/// That account's password, which is another at each start.
static AGENT_PASSWORD: LazyLock<String> = LazyLock::new(random);

pub fn of(engine: copies_api::Engine) -> &'static dyn Engine {
    match engine {
        copies_api::Engine::Postgresql => &postgresql::Postgresql,
        copies_api::Engine::Mysql => &mysql::Mysql,
        copies_api::Engine::Mongodb => &mongodb::Mongodb,
        copies_api::Engine::Valkey => &valkey::Valkey,
    }
}

/// A database system. But for the first three, the methods are for an agent, and its files are in
/// [`DATA`](crate::protocol::DATA).
#[async_trait]
pub trait Engine: Sync {
    fn facts(&self) -> &'static Facts;

    /// Its official image.
    fn image(&self, version: &str) -> String;

    /// `authority` is the escaped login, the host and the port.
    fn url(&self, authority: &str, database: &str, is_tls: bool) -> String;

    /// Fills the empty folder.
    async fn initialize(&self) -> Result<()>;

    /// Writes the files that the server needs in [`RUN`], and returns its command.
    fn server(&self, public: Option<&Public>) -> Result<Command>;

    /// Whether the server has started.
    async fn answers(&self) -> bool;

    /// Connects to the public server, for a client that has come to [`Facts::plain_port`] without TLS.
    async fn connect(&self, admin: &Login) -> Result<Box<dyn Stream>>;

    /// Makes the admin's login work, where [`server`](Self::server) has not.
    async fn admit(&self, login: &Login) -> Result<()>;

    /// Puts all that is committed into its files, and returns whether a crash would now keep it all.
    async fn flush(&self) -> Result<bool>;

    /// Unless it exists.
    async fn create_database(&self, name: &str) -> Result<()>;

    /// Runs a script or restores a dump, up to its first error. It may change the file.
    async fn load(&self, file: &Path, database: &str) -> Result<()>;

    /// Writes a dump of all its contents, for [`load`](Self::load), after a mask has run in `database`.
    async fn export(&self, file: &Path, database: &str) -> Result<()>;

    /// Makes every password void, and does now what each copy would otherwise do when idle.
    async fn seal(&self) -> Result<()>;
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Facts {
    /// As servicebinding.io has it.
    pub type_: &'static str,
    pub server: &'static str,
    pub default_version: &'static str,
    pub default_admin: &'static str,
    pub port: u16,
    /// The port on the pod's loopback where the agent takes a forwarded connection, which has no TLS.
    pub plain_port: u16,
    /// What shuts it down cleanly and soon.
    pub stop: Signal,
    /// The settings that a save or a login depends on, in lower case and with `_`. `*` ends a prefix.
    pub reserved: &'static [&'static str],
}

impl Facts {
    pub fn reserves(&self, setting: &str) -> bool {
        let setting = setting.to_lowercase().replace('-', "_");
        // MySQL takes each of its options with these before it.
        let bare = ["loose_", "skip_", "enable_", "disable_"]
            .iter()
            .fold(&*setting, |name, prefix| name.strip_prefix(prefix).unwrap_or(name));
        let fits =
            |rule: &&str| rule.strip_suffix('*').map_or(bare == *rule, |start| bare.starts_with(start));
        self.reserved.iter().any(fits)
    }
}

/// How a copy is served.
pub struct Public {
    pub login: Login,
    pub settings: BTreeMap<String, String>,
    pub certificate: String,
    pub key: String,
}

#[derive(Clone)]
pub struct Login {
    pub name: String,
    pub password: String,
}

impl Login {
    /// One that every engine takes as it is.
    pub fn new(name: &str, password: &str) -> Result<Self> {
        // A value that came from `echo` ends in a line break.
        let (name, password) = (name.trim(), password.trim_end_matches(['\r', '\n']));
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        if !is_plain || !(1..=32).contains(&name.len()) || name == AGENT || name.starts_with("pg_") {
            return Err(Error::invalid(format_args!(
                "a username has 1 to 32 letters, digits, `_` and `-`, and is neither {AGENT} nor pg_…"
            )));
        }
        if !(1..=256).contains(&password.len()) || password.chars().any(char::is_control) {
            return Err(Error::invalid("a password has 1 to 256 bytes, and no control character"));
        }
        Ok(Self { name: name.into(), password: password.into() })
    }

    /// For [`Engine::url`].
    pub fn at(&self, host: &str, port: impl std::fmt::Display) -> String {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
        format!("{}:{}@{host}:{port}", self.name, utf8_percent_encode(&self.password, ESCAPED))
    }
}

/// The version of the image's server.
pub async fn version(engine: &dyn Engine) -> Result<String> {
    let said =
        crate::program::output(crate::program::command(engine.facts().server).arg("--version")).await?;
    let mut numbers = said.split(|c: char| !c.is_ascii_digit() && c != '.');
    let number = numbers.find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    Ok(number.ok_or_else(|| Error::failed(format_args!("{said:?} has no version")))?.to_owned())
}

/// Whether a file begins so.
fn begins(file: &Path, magic: &[u8]) -> Result<bool> {
    let mut start = Vec::new();
    File::open(file)?.take(magic.len() as u64).read_to_end(&mut start)?;
    Ok(start == magic)
}

fn random() -> String {
    let bytes = ring::rand::generate::<[u8; 16]>(&SystemRandom::new());
    hex::encode(bytes.expect("Linux has random numbers").expose())
}

#[cfg(test)]
mod tests {
    use copies_api::Engine::{Mongodb, Mysql, Postgresql, Valkey};

    use super::*;

    #[test]
    fn a_reserved_setting_is_known_in_each_of_its_spellings() {
        let reserved = [
            (Postgresql, "Data_Directory"),
            (Postgresql, "ssl_key_file"),
            (Mysql, "skip-grant-tables"),
            (Mysql, "loose-skip_networking"),
            (Mongodb, "noauth"),
            (Valkey, "appendonly"),
        ];
        for (engine, setting) in reserved {
            assert!(of(engine).facts().reserves(setting), "{setting}");
        }
        for (engine, setting) in [(Postgresql, "fsync"), (Mysql, "sql_mode"), (Valkey, "maxmemory")] {
            assert!(!of(engine).facts().reserves(setting), "{setting}");
        }
    }

    #[test]
    fn a_password_stays_text_in_a_url() {
        let login = Login::new("me\n", "a@b:c/d %é\r\n").unwrap();
        assert_eq!(login.at("db", 1), "me:a%40b%3Ac%2Fd%20%25%C3%A9@db:1");
        for (name, password) in [("a b", "x"), (AGENT, "x"), ("", "x"), ("me", "\n"), ("me", "a\nb")] {
            assert!(Login::new(name, password).is_err(), "{name:?} {password:?}");
        }
    }
}
