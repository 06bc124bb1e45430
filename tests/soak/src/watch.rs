//! Following the cluster's status and its pods, through an API server that may be down.

use std::{cell::Cell, time::Instant};

use stateful_rig::Lab;
use tokio::time::{sleep, timeout};
use windvane::{Object, kube::Api, prelude::*, serde_json::json};

use crate::{ClusterKind, clients::Clients};

const PERIOD: Duration = Duration::from_millis(500);
pub const API_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a running operator may report Ready while no write through the Service succeeds.
const READY_WITHOUT_WRITES: Duration = Duration::from_secs(30);
/// After an outage of the API server, the informers of kube-proxy and of the EndpointSlice controller back off for up to
/// a minute before they watch again, and once more before they list again. Until then a Service may lead nowhere, so a
/// write that goes straight to a member counts too.
const SERVICES_CATCH_UP: Duration = Duration::from_secs(125);
/// The kubelet's back-off for a container that keeps failing goes up to five minutes.
const TO_HEAL: Duration = Duration::from_secs(420);
/// A status from before the last fault may still say Ready.
const STEADY: Duration = Duration::from_secs(8);

pub struct Watcher<'a, K> {
    clusters: Api<K>,
    pods: Api<Pod>,
    name: &'static str,
    clients: &'a Clients,
    /// Since when the cluster has been Ready without a break, with the operator running.
    ready_since: Cell<Option<Instant>>,
    api_failed_at: Cell<Option<Instant>>,
    pub is_operator_down: Cell<bool>,
}

impl<'a, K: ClusterKind> Watcher<'a, K> {
    pub fn new(lab: &Lab, name: &'static str, clients: &'a Clients) -> Self {
        Self {
            clusters: Api::namespaced(lab.client(), lab.namespace()),
            pods: Api::namespaced(lab.client(), lab.namespace()),
            name,
            clients,
            ready_since: Cell::new(None),
            api_failed_at: Cell::new(None),
            is_operator_down: Cell::new(false),
        }
    }

    /// Tells the clients where the members are, and prints each new status. Returns if Ready turns out to be untrue.
    pub async fn watch(&self) -> String {
        let began = Instant::now();
        let mut last_message = String::new();
        loop {
            if let Some(members) = self.members().await {
                let address = |pod: &Pod| {
                    Some((node_of(pod)?.to_owned(), pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?))
                };
                self.clients.set_members(members.iter().filter_map(address).collect());
            }
            let cluster = timeout(API_TIMEOUT, self.clusters.get(self.name)).await.ok().and_then(Result::ok);
            if let Some(message) =
                cluster.as_ref().map(ready_message).filter(|message| *message != last_message)
            {
                eprintln!("{:6.1} s    status: {message}", began.elapsed().as_secs_f64());
                last_message = message;
            }
            if cluster.is_none() {
                self.api_failed_at.set(Some(Instant::now()));
            }
            let is_ready = cluster.is_some_and(|cluster| cluster.is_ready()) && !self.is_operator_down.get();
            self.ready_since.set(is_ready.then(|| self.ready_since.get().unwrap_or_else(Instant::now)));
            let may_service_lag =
                self.api_failed_at.get().is_some_and(|time| time.elapsed() < SERVICES_CATCH_UP);
            let last_ack =
                if may_service_lag { self.clients.last_ack() } else { self.clients.last_ack_outside() };
            let untrue_since = self.ready_since.get().map(|since| since.max(last_ack));
            if untrue_since.is_some_and(|since| since.elapsed() > READY_WITHOUT_WRITES) {
                return format!(
                    "the cluster has been Ready for {READY_WITHOUT_WRITES:?} in which no write has succeeded"
                );
            }
            sleep(PERIOD).await;
        }
    }

    /// Needs [`Self::watch`] to run meanwhile.
    pub async fn wait_until_healed(&self) -> Result<(), String> {
        let began = Instant::now();
        while began.elapsed() < TO_HEAL {
            let is_steady = self.ready_since.get().is_some_and(|since| since.max(began).elapsed() > STEADY);
            if is_steady && self.clients.last_ack_outside().elapsed() < STEADY / 4 {
                return Ok(());
            }
            sleep(PERIOD).await;
        }
        Err(format!("the cluster has not healed within {TO_HEAL:?} of the last fault"))
    }

    /// The pods that have a PVC, unless the API server is down.
    pub async fn members(&self) -> Option<Vec<Pod>> {
        let mut pods = timeout(API_TIMEOUT, self.pods.list(&Default::default())).await.ok()?.ok()?.items;
        pods.retain(|pod| pvc_of(pod).is_some());
        Some(pods)
    }
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn pvc_of(pod: &Pod) -> Option<&str> {
    let mut volumes = pod.spec.as_ref()?.volumes.iter().flatten();
    volumes.find_map(|volume| Some(volume.persistent_volume_claim.as_ref()?.claim_name.as_str()))
}

fn ready_message(cluster: &impl Object) -> String {
    let cluster = json!(cluster);
    let mut conditions = cluster["status"]["conditions"].as_array().into_iter().flatten();
    let ready = conditions.find(|condition| condition["type"] == "Ready").cloned().unwrap_or_default();
    format!("{} {}", ready["reason"], ready["message"]).replace('"', "")
}
