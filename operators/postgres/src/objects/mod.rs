//! The Kubernetes objects of a cluster, and their names. Those that applications know are Zalando's.
//!
//! The names and labels are on retained volumes: later releases must go on reading them.

mod pod;

use postgres_api::{PostgresArchive, Postgresql, Tls};
use windvane::{
    k8s_openapi::{
        api::core::v1::{PersistentVolumeClaimSpec, ServicePort, ServiceSpec},
        apimachinery::pkg::util::intstr::IntOrString,
    },
    kube::core::ObjectMeta,
    prelude::*,
};
use windvane_stateful::{agent::Flags, members::Labels};

use crate::{
    agent::protocol::PORT,
    ledger::{Ledger, Phase, Seat},
    wanted::Wanted,
};

const SEAT_LABEL: &str = "postgres.windvane.dev/seat";
pub const ROLE_LABEL: &str = "spilo-role";
pub const MASTER: &str = "master";
const REPLICA: &str = "replica";

pub struct Objects<'a> {
    pub cluster: &'a Postgresql,
    pub wanted: &'a Wanted,
    pub archive: Option<&'a PostgresArchive>,
    pub flags: &'a Flags,
}

pub fn seat_of(labels: &Labels) -> Option<Seat> {
    labels.get(SEAT_LABEL)?.parse().ok()
}

pub fn pod_name(cluster: &str, seat: Seat) -> String {
    format!("{cluster}-{seat}")
}

pub fn login_secret(cluster: &str, role: &str) -> String {
    format!("{}.{cluster}.credentials.postgresql.acid.zalan.do", role.replace('_', "-"))
}

/// One that no user's Secret or ConfigMap will have.
pub fn own_name(cluster: &str, what: &str) -> String {
    format!("{cluster}.{what}.postgres.windvane.dev")
}

/// Of the cluster with this name, in the namespace of `beside`.
pub fn archive_folder(beside: &Postgresql, name: &str) -> String {
    format!("{}/{name}", beside.namespace().unwrap_or_default())
}

/// An old primary keeps its label until there is a new one.
pub fn role(ledger: &Ledger, seat: Seat) -> &'static str {
    if ledger.phase != Phase::Founding && ledger.primary.seat == seat { MASTER } else { REPLICA }
}

impl Objects<'_> {
    pub fn name(&self) -> String {
        self.cluster.name_any()
    }

    pub fn own_name(&self, what: &str) -> String {
        own_name(&self.name(), what)
    }

    pub fn pod_name(&self, seat: Seat) -> String {
        pod_name(&self.name(), seat)
    }

    pub fn claim_name(&self, seat: Seat) -> String {
        format!("pgdata-{}", self.pod_name(seat))
    }

    pub fn pod_host(&self, seat: Seat) -> String {
        names::service_host(&format!("{}.{}", self.pod_name(seat), self.subdomain()), self.cluster)
    }

    /// For the certificate.
    pub fn hosts(&self) -> Vec<String> {
        let [primary, replicas] =
            [self.name(), format!("{}-repl", self.name())].map(|name| self.flags.hosts(&name, self.cluster));
        [
            self.flags.member_hosts(&self.subdomain(), self.cluster),
            primary,
            replicas,
            vec!["localhost".into()],
        ]
        .concat()
    }

    pub fn own_tls(&self) -> Option<&Tls> {
        self.cluster.spec.tls.as_ref().filter(|tls| !tls.secret_name.trim().is_empty())
    }

    pub fn labels(&self) -> Labels {
        let team = ("team".to_owned(), names::label_value(&self.cluster.spec.team_id));
        self.family().into_iter().chain([team]).collect()
    }

    pub fn services(&self) -> [Service; 3] {
        let spec = &self.cluster.spec;
        let service = |name: String, role: Option<&str>, is_balanced: Option<bool>, own: &Option<Labels>| {
            let port = ServicePort {
                name: Some("postgresql".into()),
                port: PORT.into(),
                target_port: Some(IntOrString::Int(PORT.into())),
                ..ServicePort::default()
            };
            let ranges = spec.allowed_source_ranges.clone().filter(|ranges| !ranges.is_empty());
            let is_balanced = is_balanced == Some(true);
            let service = ServiceSpec {
                type_: Some(if is_balanced { "LoadBalancer" } else { "ClusterIP" }.into()),
                cluster_ip: role.is_none().then(|| "None".into()),
                ports: Some(vec![port]),
                selector: Some(self.selector(role)),
                load_balancer_source_ranges: is_balanced
                    .then(|| ranges.unwrap_or(vec!["127.0.0.1/32".into()])),
                // A pod also turns unready when its node has lost no more than the API server.
                publish_not_ready_addresses: Some(role != Some(REPLICA)),
                ..ServiceSpec::default()
            };
            let annotations = role.map(|_| spec.service_annotations.iter().chain(own).flatten());
            let metadata = ObjectMeta {
                labels: Some(self.labels().into_iter().chain(role.map(role_label)).collect()),
                annotations: annotations
                    .map(|all| all.map(|(name, value)| (name.clone(), value.clone())).collect()),
                ..build::metadata(&name)
            };
            Service { metadata, spec: Some(service), status: None }
        };
        [
            service(
                self.name(),
                Some(MASTER),
                spec.enable_master_load_balancer,
                &spec.master_service_annotations,
            ),
            service(
                format!("{}-repl", self.name()),
                Some(REPLICA),
                spec.enable_replica_load_balancer,
                &spec.replica_service_annotations,
            ),
            service(self.subdomain(), None, None, &None),
        ]
    }

    /// A drain waits for the switchover that it sets off, and takes one replica at a time.
    pub fn budgets(&self) -> [PodDisruptionBudget; 2] {
        let instances = self.wanted.wish.instances;
        [(MASTER, u8::from(instances > 1)), (REPLICA, instances.saturating_sub(2))].map(|(role, least)| {
            build::disruption_budget(
                &format!("postgres-{}-{role}", self.name()),
                self.selector(Some(role)),
                i32::from(least),
            )
        })
    }

    pub fn claim(&self, seat: Seat) -> PersistentVolumeClaim {
        let labels = Some(self.labels().into_iter().chain([(SEAT_LABEL.into(), seat.to_string())]).collect());
        PersistentVolumeClaim {
            metadata: ObjectMeta { labels, ..build::metadata(&self.claim_name(seat)) },
            spec: Some(PersistentVolumeClaimSpec {
                selector: self.cluster.spec.volume.selector.clone(),
                ..Default::default()
            }),
            status: None,
        }
    }

    fn family(&self) -> Labels {
        [("application".to_owned(), "spilo".to_owned()), ("cluster-name".to_owned(), self.name())].into()
    }

    /// With labels of our own, so that no pod of Zalando's is selected.
    fn selector(&self, role: Option<&str>) -> Labels {
        self.family()
            .into_iter()
            .chain(self.workload().labels().clone())
            .chain(role.map(role_label))
            .collect()
    }

    fn subdomain(&self) -> String {
        format!("{}-pods", self.name())
    }

    fn workload(&self) -> Workload {
        Workload::new(self.cluster, "")
    }
}

fn role_label(role: &str) -> (String, String) {
    (ROLE_LABEL.to_owned(), role.to_owned())
}
