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
    lease::{Sighting, holder},
    metrics::Metrics,
    ship,
};

/// How many times in one lease's duration it is renewed or checked.
const ATTEMPTS_PER_LEASE: u32 = 7;

pub(super) struct Candidate {
    /// Not behind the fence, which only this can open.
    server: Server,
    fence: Fence,
    health: Sufferer,
    metrics: Arc<Metrics>,
    key: Key,
    identity: String,
    duration: Duration,
    /// Of another holder's term.
    seen: Sighting,
    leads_until: Instant,
}

impl Candidate {
    /// `None` if there is no election.
    pub fn new(runtime: &Runtime, client: Client) -> Option<Self> {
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
            seen: Sighting::default(),
            leads_until: Instant::now(),
            server,
        })
    }

    /// Returns once this process leads.
    pub async fn win(&mut self) {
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
        tracing::info!("leading, as {}", self.identity);
    }

    /// Renews the lease, and returns once it can't.
    pub async fn hold(&mut self) {
        loop {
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
        if let Ok(Some(mut lease)) = self.read().await
            && lease.spec.as_mut().and_then(|spec| spec.holder_identity.take()).as_ref()
                == Some(&self.identity)
        {
            let _ = self.write(&lease).await;
        }
    }

    fn step_down(&self) {
        self.fence.close_at(Instant::now());
        self.metrics.leads(self.key.name(), false);
    }

    /// Takes or renews the lease if it may. Returns whether we hold it, or `None` if that is unknown.
    async fn attempt(&mut self) -> Option<bool> {
        let started = Instant::now();
        let result = self.claim().await;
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
        let is_ours = holder(&lease) == Some(&self.identity);
        if !is_ours {
            // A lease that has vanished still has its holder, who may not have noticed.
            let is_held =
                holder(&lease).is_some() || lease.metadata.resource_version.is_none() && !self.seen.is_new();
            if !self.seen.has_run_out(&lease, self.duration) && is_held {
                return Ok(false);
            }
        }
        let (spec, now) =
            (lease.spec.get_or_insert_with(LeaseSpec::default), Some(MicroTime(Timestamp::now())));
        if !is_ours {
            spec.holder_identity = Some(self.identity.clone());
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            spec.acquire_time.clone_from(&now);
        }
        spec.lease_duration_seconds = Some(i32::try_from(self.duration.as_secs()).unwrap_or(i32::MAX));
        spec.renew_time = now;
        self.write(&lease).await?;
        self.seen = Sighting::default();
        Ok(true)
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

/// Tells a standby at once when the leader resigns. It only hurries the next attempt, so it may miss things.
async fn look_out(server: Server, key: Key, pause: Duration, vacated: &Notify) {
    const WATCH_LIFE: Duration = Duration::from_secs(300);
    let call = Call::list(&Kind::of::<Lease>(), key.namespace()).param("watch", true);
    let call = call.param("fieldSelector", format!("metadata.name={}", key.name()));
    let follow = async || {
        let mut lines = pin!(server.stream(call.clone()).await.ok()?.lines());
        loop {
            let event: Value = serde_json::from_str(&lines.next().await?.ok()?).ok()?;
            if event["object"]["spec"]["holderIdentity"].as_str().is_none_or(str::is_empty) {
                vacated.notify_one();
            }
        }
    };
    loop {
        if let Ok(None::<()>) = timeout(WATCH_LIFE, follow()).await {
            sleep(pause).await;
        }
    }
}
