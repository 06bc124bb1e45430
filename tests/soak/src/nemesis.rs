//! Carrying out a schedule of faults on the lab.

use std::time::Instant;

use stateful_rig::{Lab, NODES};
use tokio::time::{sleep_until, timeout};
use windvane::{
    kube::{Api, api::Patch},
    prelude::*,
    serde_json::{Value, json},
};
use windvane_test::{RunningOperator, lab::Controls};

use crate::{
    ClusterKind, Database,
    clients::Clients,
    schedule::{Edge, Fault, Schedule, Victim},
    watch::{API_TIMEOUT, Watcher, node_of, pvc_of},
};

/// Allocates ever smaller files until none fits.
const FILL_VOLUMES: &str = r#"
    n=0
    for volume in /var/lib/volumes/*; do
        mountpoint -q "$volume" && mkdir -p "$volume/ballast" || continue
        for size in 256M 16M 1M 64K 4K; do
            while n=$((n + 1)) && fallocate -l $size "$volume/ballast/$n"; do :; done
        done
    done 2>/dev/null
    [ $n -gt 0 ]"#;
const EMPTY_VOLUMES: &str = "rm -rf /var/lib/volumes/*/ballast";

pub struct Nemesis<'a, K> {
    lab: &'a Lab,
    operator: &'a mut RunningOperator,
    database: &'a Database,
    clients: &'a Clients,
    watcher: &'a Watcher<'a, K>,
    /// The faults that have begun and not ended.
    active: Vec<Fault>,
}

impl<'a, K: ClusterKind> Nemesis<'a, K> {
    pub fn new(
        lab: &'a Lab,
        operator: &'a mut RunningOperator,
        database: &'a Database,
        clients: &'a Clients,
        watcher: &'a Watcher<'a, K>,
    ) -> Self {
        Self { lab, operator, database, clients, watcher, active: Vec::new() }
    }

    /// Returns the names of the faults that have taken effect. One does not if it is in force already, or if it needs a
    /// node or an API server that is down.
    pub async fn carry_out(&mut self, schedule: &Schedule) -> Result<Vec<&'static str>, String> {
        let began = Instant::now();
        let mut start = began;
        let mut names = Vec::new();
        for (time, edge, fault) in schedule.iter().copied() {
            sleep_until((start + time).into()).await;
            let is_active = self.active.contains(&fault);
            if edge == Edge::Begin && !is_active && self.begin(fault).await {
                self.active.push(fault);
                names.push(fault.name());
            } else if edge == Edge::End && is_active {
                self.active.retain(|other| *other != fault);
                self.end(fault).await;
            } else {
                continue;
            }
            eprintln!("{:6.1} s {edge:?} {fault:?}", began.elapsed().as_secs_f64());
            // A fault that takes long to inject must not shorten the gaps between the next ones.
            start = start.max(Instant::now() - time);
        }
        self.restore_the_lab().await;
        for (_, revert) in &self.database.bad_specs {
            if !self.patch_spec(revert).await {
                return Err(format!("the API server does not accept {revert}"));
            }
        }
        Ok(names)
    }

    /// Ends every fault, also one that could not be ended while its node was off.
    pub async fn restore_the_lab(&mut self) {
        while let Some(fault) = self.active.pop() {
            self.end(fault).await;
        }
        for node in NODES {
            self.run_on(node, EMPTY_VOLUMES.to_owned()).await;
        }
    }

    async fn begin(&mut self, fault: Fault) -> bool {
        let process = self.database.process;
        match fault {
            Fault::PowerCut(node) => {
                self.control(move |lab| lab.kill(node).unwrap()).await;
                self.clients.stop_on(node);
            }
            Fault::Partition(node, cut) => self.control(move |lab| lab.cut(node, cut).unwrap()).await,
            Fault::DeletePod(node) => return self.delete_member(node, false).await,
            Fault::DeletePvc(node) => return self.delete_member(node, true).await,
            Fault::FullVolume(node) => return self.run_on(node, FILL_VOLUMES.to_owned()).await,
            Fault::OomKill(node, victim) => {
                let which = if victim == Victim::Oldest { "--oldest" } else { "--newest" };
                return self.run_on(node, format!("pkill -KILL {which} --exact {process}")).await;
            }
            Fault::Freeze(node) => return self.run_on(node, format!("pkill -STOP --exact {process}")).await,
            Fault::BadSpec(index) => return self.patch_spec(&self.database.bad_specs[index].0).await,
            Fault::Scale(index) => return self.patch_spec(&self.database.scales[index]).await,
            Fault::KillOperator => {
                self.watcher.is_operator_down.set(true);
                self.operator.kill();
            }
            Fault::KillApiServer => self.control(|lab| lab.kill_api_server().unwrap()).await,
        }
        true
    }

    async fn end(&mut self, fault: Fault) {
        match fault {
            Fault::PowerCut(node) => {
                self.control(move |lab| lab.start(node).unwrap()).await;
                self.clients.start_on(self.lab, node);
            }
            Fault::Partition(node, _) => self.control(move |lab| lab.heal(node).unwrap()).await,
            Fault::FullVolume(node) => _ = self.run_on(node, EMPTY_VOLUMES.to_owned()).await,
            Fault::Freeze(node) => {
                _ = self.run_on(node, format!("pkill -CONT --exact {}", self.database.process)).await
            }
            Fault::BadSpec(index) => _ = self.patch_spec(&self.database.bad_specs[index].1).await,
            Fault::KillApiServer => self.control(|lab| lab.start_api_server().unwrap()).await,
            Fault::KillOperator
            | Fault::DeletePod(_)
            | Fault::DeletePvc(_)
            | Fault::OomKill(..)
            | Fault::Scale(_) => {}
        }
        // An operator that starts without an API server exits, and in a cluster the kubelet would start it again.
        let must_stay_down =
            self.active.iter().any(|fault| matches!(fault, Fault::KillOperator | Fault::KillApiServer));
        if self.watcher.is_operator_down.get() && !must_stay_down {
            self.operator.restart();
            self.watcher.is_operator_down.set(false);
        }
    }

    /// With `is_with_pvc`, it returns only once the PVC is gone. Until then the member could still acknowledge writes
    /// that no other member has.
    async fn delete_member(&self, node: &str, is_with_pvc: bool) -> bool {
        let mut members = self.watcher.members().await.unwrap_or_default().into_iter();
        let Some(pod) = members.find(|pod| node_of(pod) == Some(node) && !pod.is_deleted()) else {
            return false;
        };
        let pods = Api::<Pod>::namespaced(self.lab.client(), self.lab.namespace());
        let delete_pod = async || {
            matches!(timeout(API_TIMEOUT, pods.delete(&pod.name_any(), &Default::default())).await, Ok(Ok(_)))
        };
        let Some(name) = pvc_of(&pod).filter(|_| is_with_pvc) else { return delete_pod().await };
        let uid = self.lab.exists::<PersistentVolumeClaim>(name).await.uid();
        self.lab.delete::<PersistentVolumeClaim>(name).await;
        delete_pod().await;
        let is_gone =
            async || self.lab.get::<PersistentVolumeClaim>(name).await.is_none_or(|pvc| pvc.uid() != uid);
        self.lab.eventually("the PVC to be deleted", is_gone).await;
        true
    }

    async fn patch_spec(&self, spec: &Value) -> bool {
        let clusters = Api::<K>::namespaced(self.lab.client(), self.lab.namespace());
        let patch = Patch::Merge(json!({"spec": spec}));
        matches!(
            timeout(API_TIMEOUT, clusters.patch(self.database.name, &Default::default(), &patch)).await,
            Ok(Ok(_))
        )
    }

    async fn run_on(&self, node: &'static str, script: String) -> bool {
        self.control(move |lab| lab.run_on(node, &script).is_ok()).await
    }

    /// The lab's calls block, and the watcher must go on meanwhile.
    async fn control<T: Send + 'static>(&self, call: impl FnOnce(&Controls) -> T + Send + 'static) -> T {
        let lab = self.lab.lab().clone();
        tokio::task::spawn_blocking(move || call(&lab)).await.unwrap()
    }
}
