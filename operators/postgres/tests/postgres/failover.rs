//! Clients commit all along, while primaries, replicas and the operator are lost.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use postgres_api::{MemberState, Postgresql, SWITCHOVER_ANNOTATION};
use stateful_rig::NODES;
use windvane::{
    kube::{Api, api::EvictParams},
    prelude::*,
};
use windvane_stateful::pods::PodReading;
use windvane_test::{Cut, json};

use crate::{
    client::{WRITE, Writers},
    rig::{POSTGRES, Rig, message, secret_of},
};

#[derive(Clone, Copy, Debug)]
enum Ordeal {
    KilledPrimary,
    /// The same, and the operator too each time that it says something new.
    KilledOperator,
    CutNode,
    PowerCut,
    Drain,
    Switchover,
    ReplicaThenPrimary,
    LostVolume,
    NoApiServer,
}

struct Run {
    rig: Rig,
    writers: Arc<Writers>,
    /// What clients beside a cut primary have had acknowledged.
    witnessed: Vec<String>,
    failovers: usize,
}

impl Run {
    async fn new(instances: u8, major: &str) -> Option<Self> {
        let rig = Rig::new().await?;
        rig.load(&format!("postgres-{major}"));
        rig.create("shop", json!({"numberOfInstances": instances, "postgresql": {"version": major}})).await;
        rig.whole("shop").await;
        let nodes =
            BTreeSet::from_iter(rig.list::<Pod>().await.into_iter().map(|pod| pod.spec.unwrap().node_name));
        assert_eq!(nodes.len(), usize::from(instances));
        Some(Self { writers: rig.start_writing().await, rig, witnessed: Vec::new(), failovers: 0 })
    }

    async fn endure(&mut self, ordeal: Ordeal) {
        let status = self.rig.whole("shop").await;
        let (primary, claims) = (status.primary.unwrap(), self.rig.uids::<PersistentVolumeClaim>().await);
        let replica = &status.members.iter().find(|it| it.state == MemberState::Synchronous).unwrap().name;
        let (node, lab, began) = (self.rig.node_of(&primary).await, self.rig.lab().clone(), Instant::now());
        match ordeal {
            Ordeal::KilledPrimary | Ordeal::KilledOperator => {
                lab.kill(&node).unwrap();
                self.fails_over(&primary, matches!(ordeal, Ordeal::KilledOperator)).await;
                lab.start(&node).unwrap();
            }
            Ordeal::CutNode => {
                let witness = self.witness(&primary, &node).await;
                lab.cut(&node, Cut::Everything).unwrap();
                self.fails_over(&primary, false).await;
                lab.heal(&node).unwrap();
                let log = self.rig.end_of_pod(&witness).await;
                let rows =
                    log.lines().filter_map(|line| line.split_once(" 0000")).map(|(id, _)| id.to_owned());
                self.witnessed.extend(rows);
            }
            Ordeal::PowerCut => {
                NODES.iter().for_each(|node| lab.kill(node).unwrap());
                self.rig.watch("shop", async |cluster| !cluster.is_ready()).await;
                NODES.iter().for_each(|node| lab.start(node).unwrap());
            }
            Ordeal::Drain => {
                self.rig.patch::<Node>(&*node, json!({"spec": {"unschedulable": true}})).await;
                let pods = Api::<Pod>::namespaced(self.rig.client(), self.rig.namespace());
                self.rig
                    .watch("shop", async |_| pods.evict(&primary, &EvictParams::default()).await.is_ok())
                    .await;
                assert_ne!(self.rig.exists::<Pod>(&primary).await.labels()["spilo-role"], "master");
                self.rig.until::<Pod>(&primary, Pod::is_unschedulable).await;
                self.rig.goes_on(&self.writers).await;
                self.rig.patch::<Node>(&*node, json!({"spec": {"unschedulable": null}})).await;
            }
            Ordeal::Switchover => {
                self.rig.annotate(SWITCHOVER_ANNOTATION, &format!("{replica} {began:?}")).await;
                self.rig
                    .watch("shop", async |it| it.status.as_ref().unwrap().primary.as_ref() == Some(replica))
                    .await;
            }
            Ordeal::ReplicaThenPrimary => {
                let other = self.rig.node_of(replica).await;
                lab.kill(&other).unwrap();
                let is_let_go = async |it: &Postgresql| {
                    let synchronous = it.status.as_ref().unwrap().condition("Synchronous").unwrap();
                    !synchronous.message.contains(replica)
                };
                self.rig.watch("shop", is_let_go).await;
                self.rig.goes_on(&self.writers).await;
                lab.kill(&node).unwrap();
                lab.start(&other).unwrap();
                if status.replicas > 2 {
                    self.fails_over(&primary, false).await;
                } else {
                    self.rig
                        .watch("shop", async |it| json!(it.status)["members"].to_string().contains("Replica"))
                        .await;
                    assert!(
                        self.rig
                            .complaint("shop", "NoSafePrimary")
                            .await
                            .contains("no replica is known to have every commit")
                    );
                }
                assert_ne!(self.rig.status().await.primary.as_ref(), Some(replica));
                lab.start(&node).unwrap();
            }
            Ordeal::LostVolume => {
                self.rig
                    .on_volume(&format!("pgdata-{primary}"), "mv /v/pgroot /v/gone; rm -rf /v/* || true")
                    .await;
                self.rig.delete::<Pod>(&primary).await;
                self.fails_over(&primary, false).await;
            }
            Ordeal::NoApiServer => {
                self.rig.operator.kill();
                lab.kill_api_server().unwrap();
                let stopped = Instant::now();
                self.rig
                    .eventually("300 more commits", async || self.writers.count_since(stopped) > 300)
                    .await;
                lab.start_api_server().unwrap();
                self.rig.operator.restart();
                self.rig.operator.has_passed::<Postgresql>("shop", 2).await;
                assert_eq!(self.rig.whole("shop").await.primary, Some(primary));
            }
        }
        self.rig.goes_on(&self.writers).await;
        self.rig.whole("shop").await;
        assert_eq!(self.rig.uids::<PersistentVolumeClaim>().await, claims);
        eprintln!("{ordeal:?}: writes paused for at most {:.1?}", self.writers.longest_gap_since(began));
    }

    async fn fails_over(&mut self, old: &str, kills_operator: bool) {
        let mut said = BTreeSet::new();
        loop {
            let is_news = async |it: &Postgresql| {
                let primary = it.status.as_ref().and_then(|status| status.primary.as_deref());
                primary.is_some_and(|primary| primary != old) || kills_operator && said.insert(message(it))
            };
            if self
                .rig
                .watch("shop", is_news)
                .await
                .status
                .unwrap()
                .primary
                .as_ref()
                .is_some_and(|primary| primary != old)
            {
                break;
            }
            self.rig.operator.restart();
        }
        self.rig.goes_on(&self.writers).await;
        self.failovers += 1;
    }

    /// A client on the primary's own node, whose connection a cut leaves open.
    async fn witness(&self, primary: &str, node: &str) -> String {
        let address = self.rig.exists::<Pod>(primary).await.address().unwrap().to_string();
        let psql = Process::new("psql", POSTGRES)
            .command([
                "sh",
                "-c",
                r#"echo "$0 \watch 0.05" | psql -qAt -U postgres -h $1 || true"#,
                WRITE,
                &address,
            ])
            .env_from_secret("PGPASSWORD", &secret_of("shop", "postgres"), "password");
        let name = self.rig.start_pod(psql, Some(node.to_owned())).await;
        self.rig
            .eventually("its first commit", async || self.rig.log_of(&name, None).await.contains(" 0000"))
            .await;
        name
    }

    async fn through(mut self, ordeals: impl IntoIterator<Item = Ordeal>) -> usize {
        for ordeal in ordeals {
            self.endure(ordeal).await;
        }
        self.rig.assert_nothing_lost(&self.writers, &self.witnessed).await;
        eprintln!("{} failovers", self.failovers);
        self.failovers
    }
}

async fn long_run(instances: u8, major: &str) {
    use Ordeal::*;

    let Some(run) = Run::new(instances, major).await else { return };
    let each = [ReplicaThenPrimary, PowerCut, Drain, Switchover, NoApiServer, LostVolume];
    let again = [KilledPrimary, CutNode, KilledOperator].into_iter().cycle().take(24);
    assert!(run.through(each.into_iter().chain(again)).await >= 25);
}

#[tokio::test]
async fn no_commit_is_lost_to_a_cut_node_and_a_replica_that_has_missed_some_is_not_promoted() {
    let Some(run) = Run::new(2, "18").await else { return };
    run.through([Ordeal::CutNode, Ordeal::Switchover, Ordeal::ReplicaThenPrimary]).await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn two_instances_lose_no_commit_in_25_failovers() {
    long_run(2, "17").await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn three_instances_lose_no_commit_in_25_failovers() {
    long_run(3, "18").await;
}

#[tokio::test]
#[ignore = "takes a minute"]
async fn strict_commits_wait_for_a_replica_and_opting_out_reports_the_possible_loss() {
    let Some(Run { rig, writers, .. }) = Run::new(2, "18").await else { return };
    rig.change(json!({"patroni": {"synchronous_mode_strict": true}})).await;
    rig.whole("shop").await;
    let nodes = [rig.node_of("shop-0").await, rig.node_of("shop-1").await];
    rig.lab().kill(&nodes[1]).unwrap();
    let killed = Instant::now();
    // Three times as long as it takes to let a replica go.
    rig.watch("shop", async |_| killed.elapsed() > Duration::from_secs(15)).await;
    assert_eq!(writers.count_since(killed), 0);
    rig.lab().start(&nodes[1]).unwrap();
    rig.assert_nothing_lost(&writers, &[]).await;

    rig.change(json!({"patroni": {"synchronous_mode": false}})).await;
    rig.whole("shop").await;
    assert_eq!(rig.sql("shop", "show synchronous_standby_names").await, [""]);
    rig.lab().kill(&nodes[0]).unwrap();
    assert!(rig.event("PossibleLoss").await.message.unwrap().starts_with("shop-1 is promoted"));
    rig.lab().start(&nodes[0]).unwrap();
    rig.watch("shop", async |it| {
        it.is_ready() && it.status.as_ref().unwrap().primary.as_deref() == Some("shop-1")
    })
    .await;
}
