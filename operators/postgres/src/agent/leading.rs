//! A primary's own work: its replicas, the proof of its quorum, the catalog and backups.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use serde::Deserialize;
use tokio::{sync::watch, time::sleep};
use windvane::{Result, futures::FutureExt};

use super::{
    Options, backups, catalog, config,
    job::Job,
    lease,
    protocol::{ArchiveReport, Backups, Order, Report, Standing, Statement},
    running::SILENCE,
    session::Session,
};
use crate::ledger::{Holder, Ledger, Lsn, Phase};

/// A replica that is further behind would hold commits up.
const MAX_LAG: Lsn = 16 << 20;
const CATALOG_RETRY: Duration = Duration::from_secs(10);
/// What has been changed by hand is put right after this.
const CATALOG_RESYNC: Duration = Duration::from_secs(600);

pub struct Leading {
    since: Instant,
    /// By process: a sender's last reply, and when that came.
    replies: BTreeMap<i32, (Option<String>, Instant)>,
    /// By name: when a replica that streams last replied, if that was lately.
    heard: BTreeMap<String, Instant>,
    /// When each replica last replied, on the lease's clock.
    pub lease_replies: BTreeMap<Holder, Duration>,
    /// The position up to which a failover would keep this primary's WAL.
    replicated: watch::Sender<Lsn>,
    checkpoint: Option<Job<(), bool>>,
    proof: Option<Job<u64, Option<Lsn>>>,
    catalog: Option<Job<Vec<Statement>, Option<catalog::Outcome>>>,
    backups: Option<Job<(String, Backups), ArchiveReport>>,
    /// By name, in bytes.
    pub lags: BTreeMap<String, Lsn>,
}

#[derive(Deserialize)]
struct Sender {
    pid: i32,
    name: String,
    streams: bool,
    flushed: Option<Lsn>,
    replied: Option<String>,
}

impl Leading {
    pub fn new() -> Self {
        let (replies, heard, lags) = Default::default();
        Self {
            since: Instant::now(),
            replies,
            heard,
            lease_replies: BTreeMap::new(),
            replicated: watch::Sender::default(),
            checkpoint: None,
            proof: None,
            catalog: None,
            backups: None,
            lags,
        }
    }

    /// Fills in the primary's part of a report that has its position.
    pub async fn tend(
        &mut self,
        session: &Session,
        options: &Options,
        standing: &Standing,
        order: Option<&Order>,
        report: &mut Report,
    ) -> Result<()> {
        let (ledger, superuser) = (&standing.ledger, config::superuser(standing).to_owned());
        let flushed = self.hear(session, ledger, report).await?;
        self.replicated.send_replace(replicated(standing, &flushed));
        if ledger.is_standby || ledger.phase == Phase::Founding {
            return Ok(());
        }

        // Before version 16, pg_rewind learns of a promotion only from the next checkpoint.
        report.can_rewind = Job::keep(&mut self.checkpoint, (), |tell| {
            let superuser = superuser.clone();
            let checkpoint = move || {
                let superuser = superuser.clone();
                async move { Session::open(&superuser, "postgres").await?.run("checkpoint").await }
            };
            persist(checkpoint).map(move |_| tell.send_modify(|done| *done = true))
        });
        if ledger.proven != ledger.required {
            let mark = Job::keep(&mut self.proof, ledger.revision, |tell| {
                let (superuser, ledger) = (superuser.clone(), ledger.clone());
                persist(move || mark(superuser.clone(), ledger.clone()))
                    .map(move |mark| tell.send_modify(|found| *found = Some(mark)))
            });
            let has_all = |name: &String| mark.is_some() && flushed.get(name).copied() >= mark;
            let holding = ledger.required.members.iter().map(ToString::to_string).filter(has_all);
            report.has_proof = holding.count() >= ledger.required.acks;
        }
        if let Some(order) = order {
            report.catalog = Job::keep(&mut self.catalog, order.catalog.clone(), |tell| {
                let (superuser, statements) = (superuser.clone(), order.catalog.clone());
                async move {
                    loop {
                        let result = catalog::carry_out(superuser.clone(), statements.clone()).await;
                        let pause = if result.is_ok() { CATALOG_RESYNC } else { CATALOG_RETRY };
                        tell.send_replace(Some(result));
                        sleep(pause).await;
                    }
                }
            });
        }
        match config::archive_folder(options, ledger).zip(standing.backups.clone()) {
            Some((folder, plan)) => {
                let purpose = (folder.clone(), plan.clone());
                let replicated = self.replicated.subscribe();
                let primary =
                    backups::Primary { folder, superuser, volume_bytes: standing.volume_bytes, replicated };
                let backups =
                    Job::keep(&mut self.backups, purpose, |tell| backups::keep_taking(primary, plan, tell));
                let archive = report.archive.get_or_insert_default();
                (archive.last_backup, archive.backup_trouble) = (backups.last_backup, backups.backup_trouble);
            }
            None => self.backups = None,
        }
        Ok(())
    }

    /// Returns how far each replica has flushed.
    async fn hear(
        &mut self,
        session: &Session,
        ledger: &Ledger,
        report: &mut Report,
    ) -> Result<BTreeMap<String, Lsn>> {
        const SENDERS: &str = r"
            select pid, application_name as name, state = 'streaming' as streams,
                   (flush_lsn - '0/0')::int8 as flushed, reply_time as replied
            from pg_stat_replication where application_name like 'instance\_%' order by backend_start";
        let senders = session.rows::<Sender>(SENDERS).await?;
        let (now, mut streaming) = (Instant::now(), BTreeSet::new());
        self.replies.retain(|pid, _| senders.iter().any(|sender| sender.pid == *pid));
        self.heard.retain(|_, at| now - *at < SILENCE);
        for sender in &senders {
            let reply = self.replies.entry(sender.pid).or_insert((None, now));
            if reply.0 != sender.replied {
                *reply = (sender.replied.clone(), now);
                self.lease_replies
                    .extend(Holder::from_name(&sender.name).map(|holder| (holder, lease::clock())));
            }
            if sender.streams && now - reply.1 < SILENCE / 2 {
                self.heard.insert(sender.name.clone(), reply.1);
                streaming.insert(&sender.name);
            }
            // It would keep its slot from the replica that comes back, and hold up a shutdown.
            if now - reply.1 > SILENCE * 2 {
                session.run(&format!("select pg_terminate_backend({})", sender.pid)).await?;
            }
        }

        // Of two with one name, the later is the live one.
        let flushed =
            BTreeMap::from_iter(senders.iter().filter_map(|it| Some((it.name.clone(), it.flushed?))));
        let lag = |(name, flushed): (&String, &Lsn)| {
            (name.clone(), report.position.unwrap_or(0).saturating_sub(*flushed))
        };
        self.lags = flushed.iter().map(lag).collect();
        report.in_step = streaming
            .into_iter()
            .filter(|name| self.lags.get(*name).is_some_and(|lag| *lag <= MAX_LAG))
            .cloned()
            .collect();
        let last_heard = |name: String| self.heard.get(&name).copied().unwrap_or(self.since);
        report.absent = ledger
            .required
            .members
            .iter()
            .filter(|it| now - last_heard(it.to_string()) >= SILENCE)
            .copied()
            .collect();
        Ok(flushed)
    }
}

/// How far as many replicas have flushed as a commit waits for, and at least one.
fn replicated(standing: &Standing, flushed: &BTreeMap<String, Lsn>) -> Lsn {
    if standing.seats.len() < 2 {
        return Lsn::MAX;
    }
    let required = &standing.ledger.required;
    let counts = |name: &str| {
        required.acks == 0 || Holder::from_name(name).is_some_and(|holder| required.members.contains(&holder))
    };
    let mut positions =
        Vec::from_iter(flushed.iter().filter(|(name, _)| counts(name)).map(|(_, position)| *position));
    positions.sort_unstable();
    positions.into_iter().nth_back(required.acks.saturating_sub(1)).unwrap_or(0)
}

/// A position past every commit that has not waited for `required`.
async fn mark(superuser: String, ledger: Ledger) -> Result<Lsn> {
    #[derive(Deserialize)]
    struct Found {
        names: String,
        counted: Vec<String>,
        position: Lsn,
    }
    const FOUND: &str = "
        select current_setting('synchronous_standby_names') as names,
               array(select application_name from pg_stat_replication where sync_priority > 0) as counted,
               (pg_current_wal_flush_lsn() - '0/0')::int8 as position";

    let (session, Ledger { required, proven, .. }) = (Session::open(&superuser, "postgres").await?, ledger);
    let is_in_force = |found: &Found| {
        let is_member = |name: &String| required.members.iter().any(|member| member.to_string() == *name);
        found.names == config::standby_names(&required) && found.counted.iter().all(is_member)
    };
    // A new session has the postmaster's settings, so every other process has been signalled by now.
    if !is_in_force(&session.row(FOUND).await?) {
        return Err(windvane::Error::waiting("the new quorum is not in force"));
    }
    if proven.acks == 0 {
        // Commits wait only once the checkpointer has reloaded, which it does before its next checkpoint.
        session.run("checkpoint").await?;
    } else if proven.acks < required.acks {
        // Nothing shows how many acknowledgements a running sender counts.
        session
            .run("select pg_terminate_backend(pid, 10000) from pg_stat_replication where sync_priority > 0")
            .await?;
    }
    Ok(session.row::<Found>(FOUND).await?.position)
}

async fn persist<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> T {
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(_) => sleep(Duration::from_millis(200)).await,
        }
    }
}
