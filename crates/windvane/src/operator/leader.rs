//! Leader election on a Lease, in the way that client-go has it.
//!
//! The leader counts from just before its last renewal was sent, and stops writing when two thirds of
//! the Lease's duration have passed, which leaves the rest for writes in flight.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{AsyncBufReadExt, StreamExt};
use http::Method;
use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::Client;
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::Runtime;
use crate::{
    Key, Kind,
    backoff::jitter,
    build,
    cluster::{Call, Fault, Fence, Server, Sufferer},
    lease::{self, Leader, Leaders, Namespaces, Sighting},
    metrics::Metrics,
    ship,
};

/// How many times in one lease's duration it is renewed or checked.
const ATTEMPTS_PER_LEASE: u32 = 7;

/// Deployments that share a Lease may renew it at the same moment. The loser tries again at once, this many times.
const CONFLICT_RETRIES: u32 = 4;

pub(super) struct Candidate {
    /// Not behind the fence, which only this can open.
    server: Server,
    fence: Fence,
    health: Sufferer,
    metrics: Arc<Metrics>,
    key: Key,
    identity: String,
    duration: Duration,
    /// The namespaces that it would lead for.
    serves: Namespaces,
    /// Those that it led for at its last attempt.
    leads: Option<Namespaces>,
    /// The last warning about a deployment that serves some of the same namespaces.
    overlap: Option<String>,
    seen: Sighting,
    leads_until: Instant,
}

impl Candidate {
    /// `None` if there is no election.
    pub fn new(runtime: &Runtime, serves: Namespaces, client: Client) -> Option<Self> {
        let settings = &runtime.settings;
        if !settings.elects() {
            return None;
        }
        let server = Server { client, ..runtime.cluster.server.clone() };
        let name = settings.lease_name(&server.operator);
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| server.operator.to_string());
        runtime.fence.close_at(Instant::now());
        runtime.metrics.leads(&name, false);
        Some(Self {
            key: Key::new(Some(runtime.own_namespace()), &name),
            metrics: runtime.metrics.clone(),
            identity: format!("{host}_{:016x}", fastrand::u64(..)),
            // A Lease counts in whole seconds.
            duration: Duration::from_secs(settings.lease_duration.as_secs().max(1)),
            fence: runtime.fence.clone(),
            health: server.health.sufferer(),
            serves,
            leads: None,
            overlap: None,
            seen: Sighting::default(),
            leads_until: Instant::now(),
            server,
        })
    }

    /// Waits until this process leads, and returns for which namespaces.
    pub async fn win(&mut self) -> Namespaces {
        tracing::info!("standing by for Lease {}", self.key);
        let (vacated, interval) = (Notify::new(), self.duration / ATTEMPTS_PER_LEASE);
        let lookout = look_out(self.server.clone(), self.key.clone(), self.duration, &vacated);
        let attempts = async {
            while timeout(self.duration, self.attempt()).await != Ok(Some(true)) {
                let _ = timeout(jitter(interval), vacated.notified()).await;
            }
        };
        tokio::select! {
            () = lookout => {}
            () = attempts => {}
        }
        self.metrics.leads(self.key.name(), true);
        let leads = self.leads.clone().expect("an attempt that has succeeded has noted its namespaces");
        tracing::info!("leading, as {}, for {leads}", self.identity);
        leads
    }

    /// Renews the lease, and returns once it can't, or once this process leads for other namespaces than before.
    pub async fn hold(&mut self) {
        let leads = self.leads.clone();
        while self.leads == leads {
            let deadline = self.leads_until;
            let renewal = async {
                sleep(self.duration / ATTEMPTS_PER_LEASE).await;
                self.attempt().await
            };
            if matches!(timeout_at(deadline, renewal).await, Err(_) | Ok(Some(false))) {
                self.step_down();
                return tracing::warn!("lost Lease {}: all work has stopped", self.key);
            }
        }
    }

    /// Lets a standby take over at once.
    pub async fn resign(&mut self) {
        self.step_down();
        for _ in 0..=CONFLICT_RETRIES {
            let Ok(Some(mut lease)) = self.read().await else { return };
            let mut leaders = lease::leaders(&lease, self.duration);
            if leaders.remove(&self.identity).is_none() {
                return;
            }
            lease::set_leaders(&mut lease, &leaders);
            if !self.write(&lease).await.is_err_and(|fault| fault.code() == Some(409)) {
                return;
            }
        }
    }

    fn step_down(&self) {
        self.fence.close_at(Instant::now());
        self.metrics.leads(self.key.name(), false);
    }

    /// Takes or renews the lease if it may. Returns whether we hold it, or `None` if that is unknown.
    async fn attempt(&mut self) -> Option<bool> {
        let started = Instant::now();
        let mut result = self.claim().await;
        for _ in 0..CONFLICT_RETRIES {
            if result.as_ref().is_err_and(|fault| fault.code() == Some(409)) {
                result = self.claim().await;
            }
        }
        match &result {
            Ok(_) => self.health.recovered(),
            Err(fault) if fault.code() == Some(409) => {}
            Err(fault) => self.health.failed(fault, false),
        }
        if let Ok(true) = result {
            self.leads_until = started + self.duration * 2 / 3;
            self.fence.close_at(self.leads_until);
        }
        result.ok()
    }

    async fn claim(&mut self) -> Result<bool, Fault> {
        let found = self.read().await?;
        let mut lease =
            found.unwrap_or_else(|| Lease { metadata: build::metadata(self.key.name()), spec: None });
        lease
            .metadata
            .labels
            .get_or_insert_default()
            .extend(ship::labels(&self.server.operator, self.key.namespace()));
        let mut leaders = self.seen.live_leaders(&lease, self.duration);
        let is_renewal = leaders.remove(&self.identity).is_some();
        self.warn_of_overlap(&leaders);
        let Some(leads) = free_namespaces(&self.serves, &leaders, is_renewal) else { return Ok(false) };

        let now = Timestamp::now();
        let entry = Leader {
            serves: self.serves.clone(),
            leads: leads.clone(),
            lease_duration_seconds: self.duration.as_secs(),
            renewed: now.to_string(),
        };
        leaders.insert(self.identity.clone(), entry);
        lease::set_leaders(&mut lease, &leaders);
        let spec = lease.spec.get_or_insert_with(LeaseSpec::default);
        if !is_renewal {
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            spec.acquire_time = Some(MicroTime(now));
        }
        spec.renew_time = Some(MicroTime(now));
        self.write(&lease).await?;
        self.leads = Some(leads);
        Ok(true)
    }

    /// Says so if a leader of another deployment keeps this one from some of its namespaces.
    fn warn_of_overlap(&mut self, others: &Leaders) {
        let is_in_the_way = |leader: &Leader| {
            leader.serves != self.serves
                && self.serves.clone().without(&leader.leads).as_ref() != Some(&self.serves)
        };
        let overlap = others.iter().find(|(_, leader)| is_in_the_way(leader)).map(|(identity, leader)| {
            format!("this process serves {}, but {identity} leads for {}", self.serves, leader.leads)
        });
        if let Some(overlap) = overlap.as_ref().filter(|_| overlap != self.overlap) {
            let consequence = if free_namespaces(&self.serves, others, true).is_some() {
                "the namespaces that both serve are left to that process for as long as it runs"
            } else {
                "this process reconciles nothing for as long as that one runs"
            };
            tracing::warn!("{overlap}: {consequence}");
        }
        self.overlap = overlap;
    }

    async fn read(&self) -> Result<Option<Lease>, Fault> {
        match self.server.send(Call::get(&Kind::of::<Lease>(), &self.key)).await {
            Err(fault) if fault.code() == Some(404) => Ok(None),
            answer => serde_json::from_str(&answer?).map_err(|error| self.server.garbled(&error)),
        }
    }

    /// Either way the server refuses it if another candidate has written first.
    async fn write(&self, lease: &Lease) -> Result<String, Fault> {
        let kind = Kind::of::<Lease>();
        let call = match lease.metadata.resource_version {
            Some(_) => Call::get(&kind, &self.key).json(Method::PUT, &json!(lease)),
            None => Call::list(&kind, self.key.namespace()).json(Method::POST, &json!(lease)),
        };
        self.server.send(call).await
    }
}

/// Those of the `served` namespaces that no other leader has, or `None` if this process must stand by.
fn free_namespaces(served: &Namespaces, others: &Leaders, is_leader: bool) -> Option<Namespaces> {
    // Replicas of one deployment do not split its namespaces: its leader takes whichever become free.
    if !is_leader && others.values().any(|other| other.serves == *served) {
        return None;
    }
    others.values().try_fold(served.clone(), |free, other| free.without(&other.leads))
}

/// Tells a standby at once when a leader resigns. It only hurries the next attempt, so it may miss things.
async fn look_out(server: Server, key: Key, pause: Duration, vacated: &Notify) {
    const WATCH_LIFE: Duration = Duration::from_secs(300);
    let call = Call::list(&Kind::of::<Lease>(), key.namespace()).param("watch", true);
    let call = call.param("fieldSelector", format!("metadata.name={}", key.name()));
    let follow = async || {
        let mut lines = pin!(server.stream(call.clone()).await.ok()?.lines());
        let mut before = 1;
        loop {
            let event: Value = serde_json::from_str(&lines.next().await?.ok()?).ok()?;
            let holders = event["object"]["spec"]["holderIdentity"].as_str().unwrap_or_default();
            let leaders = holders.split_terminator(',').count();
            if leaders < before {
                vacated.notify_one();
            }
            before = leaders;
        }
    };
    loop {
        if let Ok(None::<()>) = timeout(WATCH_LIFE, follow()).await {
            sleep(pause).await;
        }
    }
}
