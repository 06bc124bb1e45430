//! A soak test for replicated databases, in the manner of Jepsen. `scripts/soak` runs it.
//!
//! Clients on every node write all along, and record what was acknowledged. Each round draws a `schedule` of
//! overlapping faults from its seed, and the `nemesis` carries it out. Then the faults end, and the cluster must heal by
//! itself and pass the checks in `history`.

#![allow(clippy::unwrap_used, reason = "only tests use it")]

mod clients;
mod history;
mod nemesis;
mod schedule;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    sync::Arc,
    time::Instant,
};

pub use clients::{Connector, Session};
use stateful_rig::Lab;
use windvane::{
    Managed, Object,
    k8s_openapi::api::discovery::v1::EndpointSlice,
    kube::core::NamespaceResourceScope,
    prelude::*,
    serde_json::{Value, json},
};
use windvane_test::RunningOperator;

use crate::{clients::Clients, nemesis::Nemesis, watch::Watcher};

const DEFAULT_FAULTS: usize = 30;
const TO_READ: Duration = Duration::from_secs(30);

/// The kind of a database's cluster.
pub trait ClusterKind: Managed + Object<Scope = NamespaceResourceScope> + Clone + std::fmt::Debug {}

impl<K: Managed + Object<Scope = NamespaceResourceScope> + Clone + std::fmt::Debug> ClusterKind for K {}

/// What the soak needs to know of one database and its cluster, which must exist and be Ready.
pub struct Database {
    /// The name of the cluster's object.
    pub name: &'static str,
    /// The Service through which applications write.
    pub service: String,
    /// The name of the server's processes.
    pub process: &'static str,
    /// How long before a primary's last acknowledgement a write may have been acknowledged and still be lost.
    pub loss_window: Option<Duration>,
    /// Merge patches for the spec that change the number of members.
    pub scales: Vec<Value>,
    /// Merge patches for the spec that cannot work, each with the patch that takes it back.
    pub bad_specs: Vec<(Value, Value)>,
    /// How clients connect.
    pub connector: Arc<dyn Connector>,
}

/// Runs rounds until `WINDVANE_SOAK_FAULTS` faults have taken effect. The first round has the seed `WINDVANE_SOAK_SEED`,
/// and each later round the next number. `read_keys` returns every key that the database has.
pub async fn run<K: ClusterKind>(
    lab: &Lab,
    operator: &mut RunningOperator,
    database: &Database,
    read_keys: impl AsyncFn() -> Result<BTreeSet<String>>,
) {
    let number = |name: &str| env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    let first_seed = number("WINDVANE_SOAK_SEED").unwrap_or_else(|| fastrand::u32(..).into());
    let wanted = number("WINDVANE_SOAK_FAULTS").map_or(DEFAULT_FAULTS, |faults| faults as usize);
    let clients = Clients::start(lab, database).await;
    let watcher = Watcher::<K>::new(lab, database.name, &clients);
    let mut counts = BTreeMap::<&str, usize>::new();
    let mut excused = BTreeSet::new();

    for seed in first_seed.. {
        eprintln!("==== the round with the seed {seed} ====");
        let schedule = schedule::draw(seed, database.scales.len(), database.bad_specs.len());
        let mut nemesis = Nemesis::<K>::new(lab, operator, database, &clients, &watcher);
        let round = async {
            let faults = nemesis.carry_out(&schedule).await?;
            let began = Instant::now();
            watcher.wait_until_healed().await?;
            eprintln!("the cluster has healed in {:.0?}", began.elapsed());
            let acks = clients.acks();
            history::check_one_primary(&acks)?;
            excused.extend(history::check_losses(
                &acks,
                &read_patiently(&read_keys).await?,
                database.loss_window,
            )?);
            Ok::<_, String>(faults)
        };
        let outcome = tokio::select! {
            outcome = round => outcome,
            violation = watcher.watch() => Err(violation),
        };
        let faults = match outcome {
            Ok(faults) => faults,
            Err(violation) => {
                nemesis.restore_the_lab().await;
                print_endpoints(lab).await;
                lab.print_logs().await;
                panic!("{violation}\nTo run this round again, set WINDVANE_SOAK_SEED={seed}");
            }
        };
        for fault in faults {
            *counts.entry(fault).or_default() += 1;
        }
        let total: usize = counts.values().sum();
        eprintln!(
            "{total} faults so far, {} acknowledged writes, {} lost within the bound",
            clients.acks().len(),
            excused.len()
        );
        if total >= wanted {
            return eprintln!("no violation from the seed {first_seed} to {seed}: {counts:?}");
        }
    }
}

async fn print_endpoints(lab: &Lab) {
    for pod in lab.list::<Pod>().await {
        let address = pod.status.as_ref().and_then(|status| status.pod_ip.as_ref());
        eprintln!("Pod {} at {address:?}, ready: {}, {:?}", pod.name_any(), pod.is_ready(), pod.labels());
    }
    for slice in lab.list::<EndpointSlice>().await {
        eprintln!("EndpointSlice {}: {}", slice.name_any(), json!(slice.endpoints));
    }
}

/// On a busy machine, one connection may time out although the cluster is sound.
async fn read_patiently(
    read_keys: impl AsyncFn() -> Result<BTreeSet<String>>,
) -> Result<BTreeSet<String>, String> {
    let began = Instant::now();
    loop {
        match read_keys().await {
            Ok(keys) => return Ok(keys),
            Err(error) if began.elapsed() > TO_READ => {
                return Err(format!("the keys cannot be read: {error}"));
            }
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}
