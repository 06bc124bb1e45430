//! A primary's own work: its replicas, the proof of its quorum, the catalog and backups.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use serde::Deserialize;
use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;
use windvane::{Result, futures::FutureExt};

use super::{
    Options, archive, backups, catalog, config,
    protocol::{ArchiveReport, Backups, Order, Report, Standing, Statement},
    running::SILENCE,
    session::Session,
};
use crate::ledger::{Ledger, Lsn, Phase};

/// A replica that is further behind would hold commits up.
const MAX_LAG: Lsn = 16 << 20;
const CATALOG_RETRY: Duration = Duration::from_secs(10);
/// What has been changed by hand is put right after this.
const CATALOG_RESYNC: Duration = Duration::from_secs(600);

/// Work in the background, which begins anew when what it is for changes.
struct Job<For, T> {
    purpose: For,
    result: watch::Receiver<T>,
    _task: AbortOnDropHandle<()>,
}

pub struct Leading {
    since: Instant,
    /// By process: a sender's last reply, and when that came.
    replies: BTreeMap<i32, (Option<String>, Instant)>,
    /// By name: when a replica that streams last replied, if that was lately.
    heard: BTreeMap<String, Instant>,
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

impl<For: PartialEq, T: Clone + Default> Job<For, T> {
    /// Its latest result.
    fn keep<F: Future<Output = ()> + Send + 'static>(
        job: &mut Option<Self>,
        purpose: For,
        work: impl FnOnce(watch::Sender<T>) -> F,
    ) -> T {
        job.take_if(|job| job.purpose != purpose);
        let start = || {
            let (tell, result) = watch::channel(T::default());
            Self { purpose, result, _task: AbortOnDropHandle::new(tokio::spawn(work(tell))) }
        };
        job.get_or_insert_with(start).result.borrow().clone()
    }
}

impl Leading {
    pub fn new() -> Self {
        let (replies, heard, lags) = Default::default();
        Self {
            since: Instant::now(),
            replies,
            heard,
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
        let folder = options.archive.as_ref().map(|folder| format!("{folder}/{}", ledger.archive_uid()));
        match folder.zip(standing.backups.clone()) {
            Some((folder, plan)) => {
                let work = |tell| {
                    backups::keep_taking(folder.clone(), plan.clone(), superuser, standing.volume_bytes, tell)
                };
                let backups = Job::keep(&mut self.backups, (folder.clone(), plan.clone()), work);
                report.archive = Some(ArchiveReport { wal_trouble: archive::trouble(), ..backups });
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
