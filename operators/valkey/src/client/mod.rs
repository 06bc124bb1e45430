//! A connection to one node, and the reading of what it says.
//!
//! A tenant chooses the server's image. So every answer is bounded, and no redirection is followed.

mod limit;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use limit::{BytesRead, Limited, MAX_ANSWER};
use redis::{
    AsyncConnectionConfig, Cmd, FromRedisValue, InfoDict, Pipeline, RedisConnectionInfo, RedisError,
    ToRedisArgs, Value, aio::MultiplexedConnection, cmd,
};
use rustls::ClientConfig;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;
use windvane::{Error, Result};
use windvane_stateful::program::shortened;

use crate::{
    agent::{
        config::{self, ADMIN, FENCED, replicator},
        decide::Sibling,
    },
    plan::{Id, Link, Memory, Node, Peer, Seat, Shard},
    slots::SLOTS,
    timing::Timing,
};

/// Twice as many as the largest cluster has, which leaves room for nodes that have yet to be forgotten.
const MAX_NODES: usize = 1000;
const ID_LENGTH: usize = 40;
const MAX_VERSION_LENGTH: usize = 32;
const ANSWER_LIMIT: Duration = Duration::from_secs(30);

/// A setting that a node has while it takes slots.
pub struct Guard {
    pub name: &'static str,
    pub meanwhile: &'static str,
    pub default: &'static str,
}

/// The giver deletes its keys as soon as the taker claims them, so they must be on the taker's disk by then.
/// And a move that turns out not to fit must fail, not evict.
pub const GUARDS: [Guard; 2] = [
    Guard { name: "appendfsync", meanwhile: "always", default: "everysec" },
    Guard { name: "maxmemory-policy", meanwhile: "noeviction", default: "noeviction" },
];

/// It never reconnects, so a command goes to the very process that was observed, or fails.
#[derive(Clone)]
pub struct Client {
    connection: MultiplexedConnection,
    read: BytesRead,
}

/// All that one node is asked.
pub struct Statement {
    pub node: Node,
    pub version: String,
    /// The values of the [`GUARDS`].
    pub settings: BTreeMap<String, String>,
    /// When its latest migration failed, in seconds since 1970, and why.
    pub setback: Option<(i64, String)>,
}

pub fn cluster(subcommand: &str) -> Cmd {
    let mut command = cmd("CLUSTER");
    command.arg(subcommand);
    command
}

impl Client {
    pub async fn secure(
        stream: TcpStream,
        tls: Arc<ClientConfig>,
        host: &str,
        password: &str,
    ) -> Result<Self> {
        stream.set_nodelay(true)?;
        Self::over(TlsConnector::from(tls).connect(host.to_owned().try_into()?, stream).await?, password)
            .await
    }

    pub async fn over(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        password: &str,
    ) -> Result<Self> {
        let login = RedisConnectionInfo::default().set_username(ADMIN).set_password(password);
        let config = AsyncConnectionConfig::new().set_response_timeout(Some(ANSWER_LIMIT));
        let login = login.set_skip_set_lib_name();
        let read = BytesRead::default();
        let stream = Limited { stream, read: read.clone() };
        let connected = MultiplexedConnection::new_with_config(&login, stream, config).await;
        let (connection, driver) = connected.map_err(|error| bounded(&read, error))?;
        tokio::spawn(driver);
        Ok(Self { connection, read })
    }

    pub async fn ask<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        self.read.reset();
        command.query_async(&mut self.connection.clone()).await.map_err(|error| bounded(&self.read, error))
    }

    async fn ask_all<T: FromRedisValue>(&self, commands: &Pipeline) -> Result<T> {
        self.read.reset();
        commands.query_async(&mut self.connection.clone()).await.map_err(|error| bounded(&self.read, error))
    }

    pub async fn configure(&self, settings: impl ToRedisArgs) -> Result<()> {
        self.tell(cmd("CONFIG").arg("SET").arg(settings)).await
    }

    /// The error with which Valkey would refuse a write now, if any. Nothing is written.
    ///
    /// Valkey checks its memory, its disk and its replicas when it queues a command of a transaction.
    /// `FUNCTION LOAD` is a write that needs no key, and so no particular slot.
    pub async fn write_refusal(&self) -> Result<Option<String>> {
        self.tell(&cmd("MULTI")).await?;
        let queued = self.tell(cmd("FUNCTION").arg("LOAD").arg("")).await;
        self.tell(&cmd("DISCARD")).await?;
        Ok(queued.err().map(|error| error.to_string()))
    }

    /// What an agent at `own_address` needs to know of another member of its shard.
    pub async fn as_sibling(&self, own_address: IpAddr, asked_at: Duration) -> Result<Sibling> {
        let mut questions = redis::pipe();
        questions.cmd("INFO").arg("replication").cmd("CONFIG").arg("GET").arg("min-replicas-to-write");
        let (info, settings): (InfoDict, BTreeMap<String, String>) = self.ask_all(&questions).await?;
        let primary_address = info.get::<String>("master_host");
        Ok(Sibling {
            asked_at,
            is_primary: primary_address.is_none(),
            follows_me: primary_address.is_some_and(|address| address.parse() == Ok(own_address)),
            is_fenced: is_fenced(&settings),
            is_candidate: info.get("slave_priority").and_then(config::behind).is_some(),
            link: link(&info),
            replication_id: replication_id(&info),
            offset: offset(&info),
        })
    }

    pub async fn tell(&self, command: &Cmd) -> Result<()> {
        self.ask(command).await
    }

    pub async fn open(&self, shard: Shard) -> Result<()> {
        self.tell(cmd("ACL").arg("SETUSER").arg(replicator(shard)).arg(&["+psync", "+sync"])).await
    }

    /// `seat_of` gives the seat of a host name.
    pub async fn statement(&self, shard: Shard, seat_of: impl Fn(&str) -> Option<Seat>) -> Result<Statement> {
        // It is refused while the data loads, and the rest would then be untrue.
        let keys = self.ask(&cmd("DBSIZE")).await?;
        let mut questions = redis::pipe();
        questions.cmd("CONFIG").arg("GET").arg(&GUARDS.map(|guard| guard.name));
        questions.cmd("CONFIG").arg("GET").arg(&[
            "min-replicas-to-write",
            "cluster-node-timeout",
            "replica-priority",
        ]);
        questions.cmd("INFO").arg(&["server", "memory", "persistence", "replication"]);
        questions.add_command(cluster("INFO")).add_command(cluster("GETSLOTMIGRATIONS"));
        questions.add_command(cluster("NODES"));
        questions.cmd("ACL").arg("DRYRUN").arg(replicator(shard)).arg(&["PSYNC", "?", "-1"]);
        type Jobs = Vec<BTreeMap<String, Value>>;
        type Settings = BTreeMap<String, String>;
        type Answers = (Settings, Settings, InfoDict, InfoDict, Jobs, String, String);
        let (settings, failover, info, state, jobs, table, may_copy): Answers =
            self.ask_all(&questions).await?;

        let setting = |name| failover.get(name).and_then(|value| value.parse::<u32>().ok()).map(u64::from);
        let number = |name| info.get::<u64>(name).unwrap_or(0);
        let is = |dict: &InfoDict, name, value| dict.get::<String>(name).is_some_and(|it| it == value);
        let has_failed = |name| is(&info, name, "err");
        let now = Duration::from_micros(number("server_time_usec"));
        let field = |job: &BTreeMap<String, Value>, name: &str| {
            job.get(name).and_then(|value| String::from_redis_value_ref(value).ok()).unwrap_or_default()
        };
        let node = Node {
            is_up: is(&state, "cluster_state", "ok"),
            is_open: may_copy == "OK",
            link: link(&info),
            replication_id: replication_id(&info),
            offset: offset(&info),
            behind: setting("replica-priority").and_then(config::behind),
            timing: setting("cluster-node-timeout")
                .map_or(Timing::default(), |timeout| Timing { node_timeout: Duration::from_millis(timeout) }),
            is_fenced: is_fenced(&failover),
            has_disk_error: has_failed("aof_last_write_status"),
            aof_size: number("aof_current_size"),
            aof_base_size: number("aof_base_size"),
            keys,
            is_rewriting: number("aof_rewrite_in_progress") > 0 || number("aof_rewrite_scheduled") > 0,
            is_moving: jobs
                .iter()
                .any(|job| !["success", "failed", "cancelled"].contains(&&*field(job, "state"))),
            memory: Memory {
                used: number("used_memory").saturating_sub(number("mem_not_counted_for_evict")),
                data: number("used_memory").saturating_sub(
                    [
                        "used_memory_startup",
                        "mem_clients_normal",
                        "mem_total_replication_buffers",
                        "mem_aof_buffer",
                    ]
                    .map(number)
                    .into_iter()
                    .fold(0, u64::saturating_add),
                ),
                limit: Some(number("maxmemory"))
                    .filter(|it| *it > 0)
                    .unwrap_or(number("total_system_memory")),
                keys_by_slot: BTreeMap::new(),
            },
            ..parse_table(&table, now, seat_of)
                .ok_or_else(|| Error::failed("CLUSTER NODES cannot be read"))?
        };
        let setback = jobs.first().filter(|job| field(job, "state") == "failed");
        let setback = setback.map(|job| {
            (field(job, "last_update_time").parse().unwrap_or(0), shortened(&field(job, "message")))
        });
        let version = info
            .get::<String>("valkey_version")
            .unwrap_or_default()
            .chars()
            .take(MAX_VERSION_LENGTH)
            .collect();
        Ok(Statement { node, settings, version, setback })
    }

    pub async fn keys_by_slot(&self) -> Result<BTreeMap<u16, u64>> {
        let stats: Vec<(u16, BTreeMap<String, u64>)> =
            self.ask(cluster("SLOT-STATS").arg("SLOTSRANGE").arg(0).arg(SLOTS - 1)).await?;
        Ok(stats.into_iter().filter_map(|(slot, stats)| Some((slot, *stats.get("key-count")?))).collect())
    }
}

/// An error from the server goes into the status, an event and the log.
fn bounded(read: &BytesRead, error: RedisError) -> Error {
    if read.is_over_limit() {
        return Error::failed(format_args!("Valkey's answer is longer than {} MiB", MAX_ANSWER >> 20));
    }
    Error::failed(shortened(&error.to_string()))
}

fn is_fenced(settings: &BTreeMap<String, String>) -> bool {
    settings.get("min-replicas-to-write").is_some_and(|value| value == FENCED)
}

fn link(info: &InfoDict) -> Link {
    if info.get::<String>("master_link_status").is_some_and(|status| status == "up") {
        return Link::Up;
    }
    info.get("master_link_down_since_seconds").map_or(Link::Never, Link::Down)
}

fn replication_id(info: &InfoDict) -> String {
    info.get::<String>("master_replid").unwrap_or_default().chars().take(ID_LENGTH).collect()
}

fn offset(info: &InfoDict) -> u64 {
    info.get("slave_repl_offset").or(info.get("master_repl_offset")).unwrap_or(0)
}

/// A line is `id address@bus,host flags primary ping pong epoch link slots…`. `now` is the server's time since 1970.
fn parse_table(table: &str, now: Duration, seat_of: impl Fn(&str) -> Option<Seat>) -> Option<Node> {
    let mut node = Node::default();
    for (index, line) in table.lines().enumerate() {
        let words = Vec::from_iter(line.split_whitespace());
        let [id, endpoint, flags, primary, _, pong, epoch, _, slots @ ..] = &words[..] else { return None };
        if index >= MAX_NODES || id.len() > ID_LENGTH || primary.len() > ID_LENGTH {
            return None;
        }
        let has = |flag| flags.split(',').any(|it| it == flag);
        let (open, owned): (Vec<&str>, Vec<&str>) = slots.iter().partition(|slot| slot.starts_with('['));
        let range = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(first.parse().ok()?..last.parse::<u16>().ok().filter(|last| *last < SLOTS)? + 1)
        };
        let (address, rest) = endpoint.split_once('@')?;
        let peer = Peer {
            seat: rest.split(',').nth(1).and_then(&seat_of),
            address: address.rsplit_once(':')?.0.parse().ok(),
            primary: has("slave").then(|| Id::from(*primary)),
            slots: owned.into_iter().map(range).collect::<Option<_>>()?,
            epoch: epoch.parse().ok()?,
            is_suspect: has("fail") || has("fail?") || has("noaddr"),
            is_failed: has("fail"),
            silent_for: now.saturating_sub(Duration::from_millis(pong.parse().ok()?)),
            has_fencing: has("nofailover"),
        };
        if has("myself") {
            for entry in open {
                let entry = entry.trim_matches(['[', ']']);
                let (slot, other) = entry.split_once("->-").or(entry.split_once("-<-"))?;
                node.open_slots.insert(slot.parse().ok()?, other.into());
            }
            (node.id, node.me) = (Id::from(*id), peer);
        } else if !has("handshake") {
            node.peers.insert(Id::from(*id), peer);
        }
    }
    Some(node).filter(|node| !node.id.is_empty())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[test]
    fn a_table_is_read_with_open_slots_lost_addresses_and_ipv6() {
        let table = "a fd00::1:6379@16379,known myself,master - 0 0 7 connected 0-99 200 [5->-b] [300-<-c]\n\
                     b :0@0, master,fail?,noaddr - 1 1 3 disconnected 100-199\n\
                     c 10.0.0.3:6379@16379,other slave a 0 1 7 connected\n\
                     d 10.0.0.4:6379@16379 handshake - 0 0 0 disconnected\n";
        let seat = Seat { shard: 1, number: 2 };
        let node =
            parse_table(table, Duration::from_secs(3), |host| (host == "known").then_some(seat)).unwrap();
        assert_eq!((&*node.id, node.me.seat, node.me.epoch), ("a", Some(seat), 7));
        assert_eq!((node.me.address, &*node.me.slots.to_string()), ("fd00::1".parse().ok(), "0-99,200"));
        assert_eq!(node.open_slots, [(5, "b".into()), (300, "c".into())].into());
        assert!(node.peers.keys().eq(["b", "c"]));
        assert!(node.peers["b"].is_suspect && node.peers["b"].address.is_none());
        assert_eq!(node.peers["c"].primary.as_deref(), Some("a"));
        assert_eq!(node.peers["c"].silent_for, Duration::from_millis(2999));
        let too_many = table.repeat(MAX_NODES);
        let long_id = table.replacen('a', &"a".repeat(100), 1);
        for malformed in ["a b c", &too_many, &long_id] {
            assert!(parse_table(malformed, Duration::ZERO, |_| None).is_none());
        }
    }

    /// Sends one command to an in-memory server that accepts the login and then gives this answer.
    async fn error_from(answer: Vec<u8>) -> String {
        let (near, mut far) = tokio::io::duplex(1 << 16);
        tokio::spawn(async move {
            let mut request = [0; 1024];
            for reply in [&b"+OK\r\n"[..], &answer] {
                if far.read(&mut request).await? > 0 {
                    far.write_all(reply).await?;
                }
            }
            far.read(&mut request).await
        });
        let client = Client::over(near, "password").await.unwrap();
        client.ask::<Value>(&cmd("DBSIZE")).await.unwrap_err().to_string()
    }

    #[tokio::test]
    async fn answers_and_errors_are_bounded_and_a_redirection_is_an_error() {
        let endless = [b"$999999999\r\n".to_vec(), vec![b'x'; 2 * MAX_ANSWER]].concat();
        assert_eq!(error_from(endless).await, "Valkey's answer is longer than 4 MiB");
        assert!(error_from(format!("-ERR {}\r\n", "x".repeat(100_000)).into()).await.len() <= 500);
        assert!(error_from(b"-MOVED 1 127.0.0.1:1\r\n".into()).await.contains("127.0.0.1:1"));
    }
}
