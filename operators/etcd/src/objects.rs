//! The Kubernetes objects of a cluster, and their names.
//!
//! The names, labels and annotations are on retained volumes: later releases must go on reading them.

use std::collections::BTreeMap;

use etcd_api::EtcdCluster;
use windvane::{kube::core::ObjectMeta, prelude::*, serde_json::json};
use windvane_stateful::{
    agent::Flags,
    members::{self, Labels},
    pods, volume,
};

use crate::{
    agent::protocol::{CLIENT_PORT, DATA_FOLDER, PEER_PORT, PROBE_PORT, TLS_FOLDER},
    log_limits::{DEFAULT_MAX_REQUEST, LogLimits},
    member_settings::MemberSettings,
    plan::Seat,
};

const SEAT_LABEL: &str = "etcd.windvane.dev/seat";
/// The most that etcd recommends.
const MAX_QUOTA: u64 = 8 << 30;

pub struct Objects<'a> {
    pub cluster: &'a EtcdCluster,
    pub flags: &'a Flags,
}

pub fn seat_of(labels: &Labels) -> Option<Seat> {
    labels.get(SEAT_LABEL)?.parse().ok()
}

impl Objects<'_> {
    pub fn name(&self, suffix: &str) -> String {
        names::child(&self.cluster.name_any(), suffix)
    }

    pub fn member(&self, seat: Seat) -> String {
        self.name(&seat.to_string())
    }

    /// The Service for clients, in DNS.
    pub fn host(&self) -> String {
        names::service_host(&self.name(""), self.cluster)
    }

    pub fn member_host(&self, seat: Seat) -> String {
        members::host(self.cluster, &self.member(seat))
    }

    pub fn peer_url(&self, seat: Seat) -> String {
        format!("https://{}:{PEER_PORT}", self.member_host(seat))
    }

    pub fn services(&self) -> [Service; 2] {
        let clients = Process::new("etcd", "").port("client", CLIENT_PORT);
        members::services(self.cluster, clients.clone(), clients.port("peer", PEER_PORT))
    }

    /// A drain may take one member, and only while all are there.
    pub fn budget(&self, voters: u8) -> PodDisruptionBudget {
        self.workload().disruption_budget(i32::from(self.cluster.spec.replicas.max(voters)) - 1)
    }

    pub fn claim(&self, seat: Seat, annotations: BTreeMap<String, String>) -> PersistentVolumeClaim {
        let labels = Some([(SEAT_LABEL.into(), seat.to_string())].into());
        let metadata =
            ObjectMeta { labels, annotations: Some(annotations), ..build::metadata(&self.member(seat)) };
        PersistentVolumeClaim { metadata, spec: None, status: None }
    }

    /// `size` is that of the member's volume, in bytes.
    pub fn pod(&self, seat: Seat, spec: &MemberSettings, size: u64) -> Result<Pod> {
        let name = self.member(seat);
        let host = self.member_host(seat);
        let settings = etcd_flags(spec, size);
        let args = Vec::from_iter(
            ["member", &name, &host, "--"].into_iter().chain(settings.iter().map(String::as_str)),
        );

        let etcd = Process::new("etcd", &spec.image)
            .port("client", CLIENT_PORT)
            .port("peer", PEER_PORT)
            .requests("100m", "256Mi")
            .readiness(pods::probe(PROBE_PORT, "/readyz", 1, 3))
            // Defragmenting a large database holds this up too.
            .liveness(pods::probe(PROBE_PORT, "/livez", 10, 30))
            .mount_claim(DATA_FOLDER, &name)
            .mount_secret(TLS_FOLDER, &self.name("tls"));
        let flags = self.flags.with_agent(spec.agent_image.as_ref());
        let workload = flags.inject(self.workload(), etcd, &args)?.pod(|pod| {
            members::name(pod, self.cluster, &name);
            pods::set_resources(pod, spec.resources.as_ref());
        });
        let mut pod = flags.users.pod(workload, &name, &spec.pods.clone().unwrap_or_default());
        pod.labels_mut().insert(SEAT_LABEL.into(), seat.to_string());
        pods::stamp(&mut pod, Self::digest(spec, size));
        Ok(pod)
    }

    /// Covers only what the user has chosen, so that upgrading the operator restarts no member.
    pub fn digest(spec: &MemberSettings, size: u64) -> String {
        let has_quota = spec.settings.iter().any(|settings| settings.contains_key("quota-backend-bytes"));
        let size = (!has_quota).then(|| size.min(4 * MAX_QUOTA));
        pods::digest(json!({
            "image": spec.image, "agentImage": spec.agent_image, "size": size,
            "resources": spec.resources, "settings": spec.settings, "pods": spec.pods,
        }))
    }

    fn workload(&self) -> Workload {
        Workload::new(self.cluster, "")
    }
}

/// The user's `settings`, and defaults that fit a volume of `size` bytes.
fn etcd_flags(spec: &MemberSettings, size: u64) -> Vec<String> {
    let chosen = spec.settings.iter().flatten();
    let chosen =
        BTreeMap::from_iter(chosen.map(|(flag, value)| (&**flag, pods::text(value).trim().to_owned())));
    let max_request = chosen.get("max-request-bytes").and_then(|bytes| bytes.parse().ok());
    let memory_limit = spec.resources.as_ref().and_then(|resources| resources.limits.as_ref()?.get("memory"));
    let memory_limit = memory_limit.and_then(|limit| volume::bytes(&limit.0));
    let limits = LogLimits::new(size, memory_limit, max_request.unwrap_or(DEFAULT_MAX_REQUEST));
    let mut flags = BTreeMap::from([
        // The rest of the volume is for the WAL, and for the copy that defragmenting or restoring makes.
        ("quota-backend-bytes", (size / 4).min(MAX_QUOTA).to_string()),
        ("auto-compaction-retention", "1h".to_owned()),
        ("snapshot-count", limits.snapshot_count.to_string()),
        ("snapshot-catchup-entries", limits.catch_up_entries.to_string()),
    ]);
    flags.extend(chosen);
    flags.iter().map(|(flag, value)| format!("--{flag}={value}")).collect()
}
