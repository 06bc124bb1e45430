//! Valkey's configuration, and its users.

use std::{fmt::Write, time::Duration};

use windvane::Result;

use super::{
    Options,
    volume::{CLUSTER_FOLDER, NODES_CONF},
};
use crate::plan::Shard;

pub const PORT: u16 = 6379;
pub const BUS_PORT: u16 = 16379;
pub const PROBE_PORT: u16 = 8080;
pub const AGENT_PORT: u16 = 8443;
pub const DATA_FOLDER: &str = "/data";
pub const SECRET_FOLDER: &str = "/secrets";
pub const RUN_FOLDER: &str = "/run/valkey";
pub const SOCKET: &str = "/run/valkey/socket";

/// The user of the operator and of the agent. Clients are `default`.
pub const ADMIN: &str = "operator";
/// Keys of a Secret.
pub const PASSWORD: &str = "password";
pub const ADMIN_PASSWORD: &str = "operator-password";

/// What one node may do on another. Copying it is granted apart.
pub const PEER_RIGHTS: [&str; 6] = ["on", "~*", "&*", "+@all", "-psync", "-sync"];

/// A fenced primary has this `min-replicas-to-write`, so Valkey answers every write with `NOREPLICAS`.
pub const FENCED: &str = "1000000";

/// The settings that fence a primary, or else the user's own values for them.
pub fn write_guard(options: &Options, is_fenced: bool) -> Vec<(&'static str, &str)> {
    let setting = |name: &'static str, fenced, default| {
        let given =
            options.settings.iter().rev().find_map(|setting| setting.strip_prefix(name)?.strip_prefix('='));
        (name, if is_fenced { fenced } else { given.unwrap_or(default) })
    };
    // A lag of zero would turn the check off.
    vec![setting("min-replicas-to-write", FENCED, "0"), setting("min-replicas-max-lag", "10", "10")]
}

/// The agent publishes how far a replica is behind as its `replica-priority`, which Valkey ignores in cluster mode.
/// As for Sentinel, a lower value is better and 0 means that the replica must not be promoted.
pub fn replica_priority(behind: Option<Duration>) -> u64 {
    behind.map_or(0, |behind| behind.as_secs().saturating_add(1))
}

/// The inverse of [`replica_priority`].
pub fn behind(replica_priority: u64) -> Option<Duration> {
    replica_priority.checked_sub(1).map(Duration::from_secs)
}

/// The user that a shard's nodes are on other nodes.
///
/// A replica copies whatever answers at its primary's last address, and that may now be another shard's
/// member, or its own come back empty. So a node lets only its own shard's user copy it, and only once
/// it is *open*, which an empty one is not until the operator has given it a part.
pub fn replicator(shard: Shard) -> String {
    format!("shard-{shard}")
}

/// What the mounted Secret holds now.
#[derive(Clone, PartialEq)]
pub struct Secrets {
    pub password: String,
    pub admin_password: String,
    certificate: String,
}

impl Secrets {
    pub fn read() -> Result<Self> {
        let read = |key| std::fs::read_to_string(format!("{SECRET_FOLDER}/{key}"));
        Ok(Self {
            password: read(PASSWORD)?,
            admin_password: read(ADMIN_PASSWORD)?,
            certificate: read("tls.crt")?,
        })
    }
}

pub fn render(options: &Options, secrets: &Secrets) -> String {
    let mut text = String::new();
    let mut set = |name: &str, values: &[&str]| {
        let _ =
            writeln!(text, "{name} {}", Vec::from_iter(values.iter().map(|value| quote(value))).join(" "));
    };
    // One shard that is down should not take the others with it.
    set("cluster-require-full-coverage", &["no"]);
    set("repl-diskless-sync-delay", &["0"]);
    for (name, value) in options.settings.iter().filter_map(|setting| setting.split_once('=')) {
        set(name, &[value]);
    }

    // Valkey starts fenced. The agent lifts that once it knows the member's role.
    for (name, value) in write_guard(options, true) {
        set(name, &[value]);
    }

    let user = replicator(options.shard);
    let file = |name| format!("{SECRET_FOLDER}/{name}");
    for (name, value) in [
        ("port", "0"),
        ("tls-port", &*PORT.to_string()),
        ("unixsocket", SOCKET),
        ("tls-cert-file", &file("tls.crt")),
        ("tls-key-file", &file("tls.key")),
        ("tls-ca-cert-file", &file("ca.crt")),
        // The cluster's bus demands a certificate all the same.
        ("tls-auth-clients", "no"),
        ("tls-cluster", "yes"),
        ("tls-replication", "yes"),
        ("dir", DATA_FOLDER),
        ("save", ""),
        ("appendonly", if options.durable { "yes" } else { "no" }),
        ("cluster-enabled", "yes"),
        ("cluster-config-file", &format!("{CLUSTER_FOLDER}/{NODES_CONF}")),
        // The agent starts elections. The flag `nofailover` also tells the others that this member has such an agent.
        ("cluster-replica-no-failover", "yes"),
        ("replica-priority", "0"),
        ("cluster-announce-ip", &options.address.to_string()),
        ("cluster-announce-hostname", &options.host),
        ("cluster-preferred-endpoint-type", "hostname"),
        // Or a shard that gives away its last slot would turn into a copy of another.
        ("cluster-allow-replica-migration", "no"),
        ("shutdown-on-sigterm", "failover"),
        ("primaryuser", &user),
        ("primaryauth", &secrets.admin_password),
    ] {
        set(name, &[value]);
    }
    let [client, admin] = [&secrets.password, &secrets.admin_password].map(|password| format!(">{password}"));
    set("user", &["default", &client, "on", "~*", "&*", "+@all", "-@admin"]);
    set("user", &[ADMIN, &admin, "on", "~*", "&*", "+@all"]);
    set("user", &[&[&*user, &admin], &PEER_RIGHTS[..]].concat());
    text
}

fn quote(value: &str) -> String {
    let escape = |byte: u8| match byte {
        b' '..=b'~' if !b"\"\\".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    format!("\"{}\"", String::from_iter(value.bytes().map(escape)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_value_cannot_begin_another_directive() {
        assert_eq!(super::quote("é\"\nport 1\\"), r#""\xc3\xa9\x22\x0aport 1\x5c""#);
    }
}
