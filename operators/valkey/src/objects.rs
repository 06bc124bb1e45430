//! The Kubernetes objects of a cluster, and their names.
//!
//! The names and labels are on retained volumes: later releases must go on reading them.

use std::collections::BTreeMap;

use windvane::{
    k8s_openapi::{api::core::v1::PodAffinityTerm, apimachinery::pkg::apis::meta::v1::LabelSelector},
    kube::core::ObjectMeta,
    prelude::*,
    serde_json::json,
};
use windvane_stateful::{
    agent::Flags,
    members::{self, Labels},
    pods, volume,
};

use crate::{
    agent::config::{AGENT_PORT, BUS_PORT, DATA_FOLDER, PORT, PROBE_PORT, RUN_FOLDER, SECRET_FOLDER},
    api::ValkeyCluster,
    client::{GUARDS, Guard},
    plan::Seat,
};

const SHARD_LABEL: &str = "valkey.windvane.dev/shard";
const SEAT_LABEL: &str = "valkey.windvane.dev/seat";

pub struct Objects<'a> {
    pub cluster: &'a ValkeyCluster,
    pub flags: &'a Flags,
}

pub fn seat_of(labels: &Labels) -> Option<Seat> {
    let label = |name| labels.get(name)?.parse().ok();
    Some(Seat { shard: label(SHARD_LABEL)?, number: label(SEAT_LABEL)? })
}

/// The seat of the member with this name in DNS.
pub fn seat_at(host: &str) -> Option<Seat> {
    let mut parts = host.split('.').next()?.rsplit('-').map(|part| part.parse().ok());
    Some(Seat { number: parts.next()??, shard: parts.next()?? })
}

fn labels(seat: Seat) -> BTreeMap<String, String> {
    [(SHARD_LABEL.into(), seat.shard.to_string()), (SEAT_LABEL.into(), seat.number.to_string())].into()
}

impl Objects<'_> {
    pub fn name(&self, suffix: &str) -> String {
        names::child(&self.cluster.name_any(), suffix)
    }

    pub fn member(&self, seat: Seat) -> String {
        // The numbers come after any hash, so that they can be read back.
        format!("{}-{}-{}", self.name(""), seat.shard, seat.number)
    }

    /// The Service for clients, in DNS.
    pub fn host(&self) -> String {
        names::service_host(&self.name(""), self.cluster)
    }

    pub fn member_host(&self, seat: Seat) -> String {
        members::host(self.cluster, &self.member(seat))
    }

    pub fn services(&self) -> [Service; 2] {
        let ports = Process::new("valkey", "").port("valkey", PORT);
        members::services(self.cluster, ports.clone(), ports)
    }

    /// A drain may take one member, and only while all are there.
    pub fn budget(&self, members: usize) -> PodDisruptionBudget {
        let least = u16::try_from(members.saturating_sub(1)).unwrap_or(u16::MAX);
        self.workload().disruption_budget(least.into())
    }

    pub fn claim(&self, seat: Seat) -> PersistentVolumeClaim {
        let metadata = ObjectMeta { labels: Some(labels(seat)), ..build::metadata(&self.member(seat)) };
        PersistentVolumeClaim { metadata, spec: None, status: None }
    }

    pub fn pod(&self, seat: Seat) -> Result<Pod> {
        let (spec, name) = (&self.cluster.spec, self.member(seat));
        let mut args = vec!["member".into(), seat.shard.to_string(), self.member_host(seat)];
        args.extend(spec.storage.as_ref().map(|_| "--durable".into()));
        args.push("--".into());
        args.extend(self.settings().map(|(name, value)| format!("{name}={value}")));

        let valkey = Process::new("valkey", &self.image())
            .port("valkey", PORT)
            .port("bus", BUS_PORT)
            .port("agent", AGENT_PORT)
            .requests("100m", "256Mi")
            .readiness(pods::probe(PROBE_PORT, "/readyz", 1, 3))
            .env_from_field("POD_IP", "status.podIP")
            .scratch(RUN_FOLDER)
            .mount_secret(SECRET_FOLDER, &self.name("members"));
        let valkey = match spec.storage {
            Some(_) => valkey.mount_claim(DATA_FOLDER, &name),
            None => valkey.scratch(DATA_FOLDER),
        };
        let flags = self.flags.with_agent(spec.agent_image.as_ref());
        let args = Vec::from_iter(args.iter().map(String::as_str));
        let workload = flags.inject(self.workload(), valkey, &args)?.pod(|pod| {
            members::name(pod, self.cluster, &name);
            pods::set_resources(pod, spec.resources.as_ref());
            // Valkey says there which setting it refuses.
            pod.containers[0].termination_message_policy = Some("FallbackToLogsOnError".into());
        });

        let mut pod = flags.users.pod(workload, &name, &spec.pods.clone().unwrap_or_default());
        if spec.replicas_per_shard > 0 && !spec.share_nodes {
            let affinity = pod.spec.get_or_insert_default().affinity.get_or_insert_default();
            let apart = affinity.pod_anti_affinity.get_or_insert_default();
            apart
                .required_during_scheduling_ignored_during_execution
                .get_or_insert_default()
                .push(self.same_shard(seat));
        }
        pod.labels_mut().extend(labels(seat));
        pods::stamp(&mut pod, self.digest());
        Ok(pod)
    }

    pub fn is_outdated(&self, pod: &Pod) -> bool {
        pods::is_outdated(pod, &self.digest())
    }

    fn same_shard(&self, seat: Seat) -> PodAffinityTerm {
        let mut labels = self.workload().labels().clone();
        labels.insert(SHARD_LABEL.into(), seat.shard.to_string());
        PodAffinityTerm {
            topology_key: "kubernetes.io/hostname".into(),
            label_selector: Some(LabelSelector { match_labels: Some(labels), match_expressions: None }),
            ..PodAffinityTerm::default()
        }
    }

    /// The [`GUARDS`], as the user wants them.
    pub fn unguarded(&self) -> BTreeMap<String, String> {
        let given = BTreeMap::from_iter(self.settings());
        let value =
            |guard: &Guard| given.get(guard.name).map_or(guard.default.into(), |it| it.to_lowercase());
        GUARDS.iter().map(|guard| (guard.name.into(), value(guard))).collect()
    }

    fn settings(&self) -> impl Iterator<Item = (&str, String)> {
        let spec = &self.cluster.spec;
        let limit =
            spec.resources.as_ref().and_then(|it| volume::bytes(&it.limits.as_ref()?.get("memory")?.0));
        // The rest is for buffers, and for the pages that change while a fork writes the data out.
        let default = limit.map(|limit| ("maxmemory", (limit / 10 * 7).to_string()));
        default.into_iter().chain(
            spec.settings
                .iter()
                .flatten()
                .map(|(name, value)| (&**name, pods::text(value).trim().to_owned())),
        )
    }

    fn digest(&self) -> String {
        let spec = &self.cluster.spec;
        pods::digest(json!({
            "image": self.image(), "agentImage": spec.agent_image, "shareNodes": spec.share_nodes,
            "resources": spec.resources, "settings": spec.settings, "pods": spec.pods,
        }))
    }

    fn image(&self) -> String {
        let spec = &self.cluster.spec;
        spec.image.clone().unwrap_or_else(|| format!("valkey/valkey:{}", spec.version))
    }

    fn workload(&self) -> Workload {
        Workload::new(self.cluster, "")
    }
}
