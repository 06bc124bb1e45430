//! One run of PostgreSQL: finding what it is doing, and putting it in its role.

use std::time::{Duration, Instant};

use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use tokio::sync::watch;
use windvane::{Error, Result};

use super::{
    collations::{self, Verdict},
    config::{self, MARK},
    decide::STANDSTILL,
    instance::Inbox,
    job::Job,
    leading::Leading,
    lease::Watchdog,
    postmaster::{self, Postmaster},
    protocol::Standing,
    session::{self, PRELOAD_PARAMETERS, Session},
};
use crate::ledger::Lsn;

/// After this, a primary or a replica counts as gone.
pub const SILENCE: Duration = Duration::from_secs(5);
/// Recovery looks at the volume again each second, and only then finds what a receiver wrote last.
const LAST_LOOK: Duration = Duration::from_millis(1500);
/// Clients are still connected during the checkpoint before a shutdown, so it must end within the lease.
const LAST_CHECKPOINT: Duration = Duration::from_secs(8);
const SLOTS_PERIOD: Duration = Duration::from_secs(10);

pub struct Running {
    pub postmaster: Postmaster,
    pub watchdog: Watchdog,
    /// Whether a `pg_hba` that lets clients in is known to be in force.
    pub is_open: bool,
    /// Whether a `pg_hba` that lets clients in has been written, and no later one is known to have put them out.
    pub may_have_clients: bool,
    pub collations: Verdict,
    /// Its purpose says whether it rebuilds indexes, or only looks.
    collations_job: Option<Job<bool, Verdict>>,
    /// Whether it has let the agent in.
    pub has_opened: bool,
    pub is_promoting: bool,
    pub leading: Option<Leading>,
    /// When a replica last heard from its upstream, or came to have one.
    pub heard: Instant,
    /// When it last received or replayed anything.
    pub moved: Instant,
    /// When recovery was last seen waiting for WAL.
    starved: Option<Instant>,
    startup_title: Option<Vec<u8>>,
    idle_since: Instant,
    follows: bool,
    session: Option<Session>,
    last: Sample,
    checked: Option<Checked>,
    slots: Option<(Vec<String>, Instant)>,
}

#[derive(Clone, Default, Deserialize)]
pub struct Sample {
    pub mark: Option<String>,
    pub is_replica: bool,
    /// Whether there is a WAL receiver, even one that is still connecting.
    pub receives: bool,
    pub streams: bool,
    last_message: Option<String>,
    /// Whether a receiver has been asked for, which happens only once the WAL on the volume has run out.
    has_asked: bool,
    /// Whether recovery is waiting for WAL from anywhere.
    is_starved: bool,
    replayed: Option<String>,
    /// Whether it has replayed all the WAL that it has.
    #[serde(skip)]
    pub has_replayed: bool,
    #[serde(skip)]
    pub position: Option<Lsn>,
}

/// What PostgreSQL makes of one configuration.
#[derive(Clone, Deserialize)]
pub struct Checked {
    mark: String,
    pub needs_restart: bool,
    pub hba_error: Option<HbaError>,
    /// A parameter that keeps every client's session from starting, with PostgreSQL's error.
    #[serde(skip)]
    pub preload_error: Option<(&'static str, String)>,
}

/// The first line of `pg_hba.conf` that cannot be loaded.
#[derive(Clone, Deserialize)]
pub struct HbaError {
    pub line_number: usize,
    pub error: String,
}

impl Running {
    pub fn start(inbox: watch::Receiver<Inbox>, admits_clients: bool) -> Result<Self> {
        let now = Instant::now();
        let postmaster = Postmaster::start()?;
        let pid = postmaster.pid().ok_or_else(|| Error::failed("PostgreSQL has no process ID"))?;
        Ok(Self {
            postmaster,
            watchdog: Watchdog::start(pid, inbox),
            is_open: false,
            may_have_clients: admits_clients,
            collations: None,
            collations_job: None,
            starved: None,
            startup_title: None,
            has_opened: false,
            is_promoting: false,
            leading: None,
            heard: now,
            moved: now,
            idle_since: now,
            follows: false,
            session: None,
            last: Sample::default(),
            checked: None,
            slots: None,
        })
    }

    /// Give it back with [`Self::keep`], unless it has failed.
    pub async fn session(&mut self, standing: &Standing) -> Result<Session> {
        let session = match self.session.take() {
            Some(session) => session,
            None => {
                // A backend's crash has the same postmaster begin its recovery anew.
                (self.last, self.is_promoting) = (Sample::default(), false);
                let title = postmaster::startup_title();
                if title != self.startup_title {
                    (self.startup_title, self.moved) = (title, Instant::now());
                }
                Session::open(config::superuser(standing), "postgres").await?
            }
        };
        self.has_opened = true;
        Ok(session)
    }

    /// A primary's silence counts from when this one begins to follow it.
    pub fn expect_upstream(&mut self, follows: bool) {
        if !std::mem::replace(&mut self.follows, follows) && follows {
            (self.heard, self.moved) = (Instant::now(), Instant::now());
        }
    }

    /// Whether it should be streaming, and has nothing left to replay.
    pub fn is_waiting_for_wal(&self) -> bool {
        self.follows && self.starved.is_some_and(|seen| seen.elapsed() < STANDSTILL)
    }

    /// Keeps [`Self::collations`] up to date.
    pub fn check_collations(&mut self, standing: &Standing, is_writable: bool) {
        let superuser = config::superuser(standing).to_owned();
        let major = standing.ledger.major;
        let verdict = Job::keep(&mut self.collations_job, is_writable, async move |tell| match is_writable {
            true => collations::repair_as_primary(superuser, major, tell).await,
            false => collations::watch_as_replica(superuser, major, tell).await,
        });
        if verdict.is_some() {
            self.collations = verdict;
        }
    }

    /// Ends the sessions that a closed `pg_hba` would not let in. A commit that is waiting for a replica gets no answer.
    pub async fn disconnect_clients(&mut self, session: &Session, standing: &Standing) -> Result<()> {
        let replicator = standing.replication.as_ref().map_or("", |login| &login.name);
        let query = format!(
            "select pg_terminate_backend(pid) from pg_stat_activity
             where backend_type in ('client backend', 'walsender') and datname is not null and usename <> {}
               and (client_addr is not null or usename <> session_user)",
            escape_literal(replicator)
        );
        self.may_have_clients = !session.rows::<serde::de::IgnoredAny>(&query).await?.is_empty();
        Ok(())
    }

    pub fn keep(&mut self, session: Session) {
        self.session = Some(session);
    }

    pub async fn sample(&mut self, session: &Session) -> Result<Sample> {
        #[derive(Deserialize)]
        struct End {
            position: Option<Lsn>,
        }
        let state = format!(
            "select current_setting('{MARK}', true) as mark, pg_is_in_recovery() as is_replica,
                    exists(select from pg_stat_activity where backend_type = 'walreceiver') as receives,
                    exists(select from pg_stat_wal_receiver where status = 'streaming') as streams,
                    (select last_msg_receipt_time from pg_stat_wal_receiver where status = 'streaming') as last_message,
                    pg_last_wal_receive_lsn() is not null as has_asked, pg_last_wal_replay_lsn() as replayed,
                    exists(select from pg_stat_activity where wait_event = 'RecoveryRetrieveRetryInterval') as is_starved"
        );
        const END: &str = "
            select (case when pg_is_in_recovery() then greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())
                         else pg_current_wal_flush_lsn() end - '0/0')::int8 as position";

        let mut sample: Sample = session.row(&state).await?;
        let is_known =
            sample.has_asked || sample.is_starved || !sample.is_replica || self.last.position.is_some();
        if sample.receives || sample.replayed != self.last.replayed {
            self.idle_since = Instant::now();
        }
        sample.has_replayed = sample.is_starved && self.idle_since.elapsed() > LAST_LOOK;
        // Afterwards, so that it is final if no receiver was found.
        let end = session.row::<End>(END).await?.position;
        sample.position = end.filter(|_| is_known);
        if sample.streams && sample.last_message != self.last.last_message {
            self.heard = Instant::now();
        }
        if sample.position != self.last.position || sample.replayed != self.last.replayed {
            self.moved = Instant::now();
        }
        if sample.is_starved {
            self.starved = Some(Instant::now());
        }
        self.last = sample.clone();
        Ok(sample)
    }

    /// Of the configuration that the session has.
    pub async fn check(&mut self, session: &Session, superuser: &str, mark: &str) -> Result<Checked> {
        if let Some(checked) = self.checked.clone().filter(|checked| checked.mark == mark) {
            return Ok(checked);
        }
        // `pending_restart` stays on for a line that has come and gone again.
        let query = format!(
            "select current_setting('{MARK}') as mark,
                    exists(select from pg_settings where pending_restart
                           and (source = 'configuration file' or name in (select name from pg_file_settings))) as needs_restart,
                    (select to_json(rule) from pg_hba_file_rules rule where error is not null limit 1) as hba_error"
        );
        let mut checked: Checked = session.row(&query).await?;
        for name in PRELOAD_PARAMETERS {
            let lines = format!("select from pg_file_settings where name = '{name}' and setting <> ''");
            if !session.rows::<serde::de::IgnoredAny>(&lines).await?.is_empty()
                && let Some(error) = session::preload_error(superuser, name).await?
            {
                checked.preload_error = Some((name, error));
            }
        }
        Ok(self.checked.insert(checked).clone())
    }

    /// Has just these of our slots. One that has lost its WAL is made anew, for its replica's next copy.
    pub async fn keep_slots(&mut self, session: &Session, wanted: Vec<String>) -> Result<()> {
        if self.slots.as_ref().is_some_and(|(kept, at)| *kept == wanted && at.elapsed() < SLOTS_PERIOD) {
            return Ok(());
        }
        let names = format!(
            "array[{}]::name[]",
            Vec::from_iter(wanted.iter().map(|it| escape_literal(it))).join(",")
        );
        let drop = format!(
            r"select pg_drop_replication_slot(slot_name)::text from pg_replication_slots
              where slot_name ~ '^windvane_\d+_\d+$' and not active and (slot_name <> all({names}) or wal_status = 'lost')"
        );
        let create = format!(
            "select pg_create_physical_replication_slot(it, true) from unnest({names}) it
             where it not in (select slot_name from pg_replication_slots)"
        );
        for query in [drop, create] {
            session.rows::<serde::de::IgnoredAny>(&query).await?;
        }
        self.slots = Some((wanted, Instant::now()));
        Ok(())
    }

    /// `has_clients`: the shutdown's own checkpoint, during which they are kept out, is then made short.
    pub async fn stop(mut self, has_clients: bool) {
        self.leading = None;
        self.collations_job = None;
        let is_open = self.session.is_some();
        if let Some(session) = self.session.take().filter(|_| has_clients) {
            let _ = tokio::time::timeout(LAST_CHECKPOINT, session.run("checkpoint")).await;
        }
        // A shutdown disconnects the clients first, and may then take longer than the lease.
        self.watchdog.guard(None);
        self.postmaster.stop(is_open).await;
    }
}
