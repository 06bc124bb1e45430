//! Leader election on a Lease, in the way that client-go has it.
//!
//! No clock is compared with another machine's. A standby takes a lease that it has *seen* stay the
//! same for its whole duration. The leader counts from just before its last renewal was sent, and
//! stops writing when two thirds of that have passed, which leaves the rest for writes in flight.

use std::time::Duration;

use http::Method;
use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::Client;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Runtime;
use crate::{
    Key, Kind,
    backoff::jitter,
    build,
    cluster::{Call, Fault, Fence, Server, Sufferer},
    names,
};

/// How many times in one lease's duration it is renewed or checked.
const ATTEMPTS_PER_LEASE: u32 = 7;

pub(super) struct Candidate {
    /// Not behind the fence, which only this can open.
    server: Server,
    fence: Fence,
    health: Sufferer,
    key: Key,
    identity: String,
    duration: Duration,
    /// The version of the lease as another holder last wrote it, and when we first saw that.
    seen: Option<(Option<String>, Instant)>,
    leads_until: Instant,
}

impl Candidate {
    /// `None` if there is no election.
    pub fn new(runtime: &Runtime, client: Client) -> Option<Self> {
        let settings = &runtime.settings;
        if !settings.leader_elect.unwrap_or_else(|| std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()) {
            return None;
        }
        let server = Server { client, ..runtime.cluster.server.clone() };
        let namespace =
            settings.leader_election_namespace.as_deref().filter(|namespace| !namespace.is_empty());
        // Operators that serve different objects do not compete.
        let shard = settings.selector.as_ref().filter(|selector| !selector.selects_all());
        let name = names::child(
            &server.operator,
            &shard.map(|shard| names::digest(shard.to_string())).unwrap_or_default(),
        );
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| server.operator.to_string());
        runtime.fence.close_at(Instant::now());
        Some(Self {
            key: Key::new(Some(namespace.unwrap_or(server.client.default_namespace())), &name),
            identity: format!("{host}_{:016x}", fastrand::u64(..)),
            // A Lease counts in whole seconds.
            duration: Duration::from_secs(settings.lease_duration.as_secs().max(1)),
            fence: runtime.fence.clone(),
            health: server.health.sufferer(),
            seen: None,
            leads_until: Instant::now(),
            server,
        })
    }

    /// Returns once this process leads.
    pub async fn win(&mut self) {
        tracing::info!("standing by for Lease {}", self.key);
        while timeout(self.duration, self.attempt()).await != Ok(Some(true)) {
            sleep(jitter(self.duration / ATTEMPTS_PER_LEASE)).await;
        }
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
                self.fence.close_at(Instant::now());
                return tracing::warn!("lost Lease {}: all work has stopped", self.key);
            }
        }
    }

    /// Lets a standby take over at once.
    pub async fn resign(&mut self) {
        self.fence.close_at(Instant::now());
        if let Ok(Some(mut lease)) = self.read().await
            && lease.spec.as_mut().and_then(|spec| spec.holder_identity.take()).as_ref()
                == Some(&self.identity)
        {
            let _ = self.write(&lease).await;
        }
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
        let spec = lease.spec.get_or_insert_with(LeaseSpec::default);
        let now = Some(MicroTime(Timestamp::now()));
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            // A lease that has vanished still has its holder, who may not have noticed.
            let version = &lease.metadata.resource_version;
            let is_held = spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty())
                || version.is_none() && self.seen.is_some();
            let seen = self.seen.take().filter(|(seen, _)| seen == version);
            let (_, since) = self.seen.insert(seen.unwrap_or_else(|| (version.clone(), Instant::now())));
            let theirs = spec.lease_duration_seconds.and_then(|seconds| u64::try_from(seconds).ok());
            if is_held && since.elapsed() < theirs.map_or(self.duration, Duration::from_secs) {
                return Ok(false);
            }
            spec.holder_identity = Some(self.identity.clone());
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            spec.acquire_time.clone_from(&now);
        }
        spec.lease_duration_seconds = Some(i32::try_from(self.duration.as_secs()).unwrap_or(i32::MAX));
        spec.renew_time = now;
        self.write(&lease).await?;
        self.seen = None;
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
