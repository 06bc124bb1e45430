//! Power cuts and partitions that hit a primary while clients write to it.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use redis::cmd;
use tokio::task::JoinHandle;
use windvane::{jiff::Timestamp, prelude::*};
use windvane_test::{Cut, json};

use crate::{client::connect, rig::Rig};

/// The key `b` is in slot 3300, which belongs to shard 0 in a cluster of up to four shards.
const COUNTER: &str = "b";
/// The manual promises 11 seconds. The recorded times are whole seconds.
const FENCED_WITHIN: i64 = 12;

impl Rig {
    /// Increments the counter until the primary is lost. Returns the latest value that a replica has confirmed.
    async fn count_with_replica(&self) -> (Arc<AtomicU64>, JoinHandle<Result<()>>) {
        let binding = self.exists::<Secret>("cache-binding").await;
        let replicated = Arc::new(AtomicU64::new(0));
        let latest = replicated.clone();
        let counting = self.inside.spawn(async move {
            let mut valkey = connect(&binding).await?;
            loop {
                let value = cmd("INCR").arg(COUNTER).query_async(&mut valkey).await?;
                let replicas: u64 = cmd("WAIT").arg(1).arg(1000).query_async(&mut valkey).await?;
                if replicas == 1 {
                    latest.store(value, Relaxed);
                }
            }
        });
        self.eventually("writes to be replicated", async || replicated.load(Relaxed) > 300).await;
        (replicated, counting)
    }

    async fn counter(&self) -> u64 {
        let value = self.cli(&self.primary(0).await, &["get", COUNTER]).await.unwrap();
        value.trim().parse().unwrap_or(0)
    }

    /// Starts a client inside a member's pod, where it goes on writing while the node is cut off.
    async fn write_locally(&self, pod: &str) {
        let write = format!("valkey-cli -e -s /run/valkey/socket incr {COUNTER}");
        let record = format!("while :; do {write} && date +%s >>/run/valkey/acknowledged; sleep 0.3; done");
        let script = format!(
            ": >/run/valkey/acknowledged; export REDISCLI_AUTH=$(cat /secrets/password); ({record}) >/dev/null 2>&1 &"
        );
        self.exec(self.namespace(), pod, &["sh", "-c", &script]).await.unwrap();
    }

    /// When the member acknowledged each write of that client, in seconds since 1970.
    async fn acknowledged_by(&self, pod: &str) -> Vec<i64> {
        let mut times = String::new();
        self.eventually("the pod to be reachable", async || {
            let read = self.exec(self.namespace(), pod, &["cat", "/run/valkey/acknowledged"]).await;
            read.map(|text| times = text).is_ok()
        })
        .await;
        times.lines().map(|time| time.parse().unwrap()).collect()
    }

    async fn acknowledges_after(&self, pod: &str, time: i64) {
        let has_written = async || self.acknowledged_by(pod).await.last() > Some(&time);
        self.eventually(&format!("{pod} to acknowledge a write"), has_written).await;
    }

    /// Cuts off the primary of shard 0 until its replica takes writes, and checks that the two never did so at once.
    async fn assert_cut_off_primary_stops(&self) {
        let primary = self.primary(0).await;
        let replica = self.replica(0).await;
        let node = self.node_of(&primary).await;
        self.write_locally(&primary).await;
        self.write_locally(&replica).await;
        self.acknowledges_after(&primary, 0).await;

        self.lab().cut(&node, Cut::Everything).unwrap();
        let cut_at = now();
        self.acknowledges_after(&replica, 0).await;
        self.lab().heal(&node).unwrap();
        let follows =
            async || self.cli(&primary, &["role"]).await.is_ok_and(|role| role.contains("connected"));
        self.eventually("the old primary to become a replica", follows).await;

        let stopped = self.acknowledged_by(&primary).await.last().unwrap() - cut_at;
        let promoted = self.acknowledged_by(&replica).await[0] - cut_at;
        eprintln!("The old primary stopped after {stopped} s, and the new one began after {promoted} s.");
        assert!(stopped <= FENCED_WITHIN && stopped < promoted);
    }
}

fn now() -> i64 {
    Timestamp::now().as_second()
}

#[tokio::test]
async fn a_power_cut_soon_after_a_handover_loses_no_write_that_the_replica_had() {
    let Some(rig) = Rig::new().await else { return };
    rig.create(json!({"shards": 1, "storage": {"size": "1Gi"}})).await;
    let primary = rig.replica(0).await;
    let node = rig.node_of(&primary).await;
    rig.cli(&primary, &["cluster", "failover"]).await.unwrap();
    rig.eventually("the handover", async || rig.primary(0).await == primary).await;
    rig.whole().await;
    let id = rig.cli(&primary, &["cluster", "myid"]).await.unwrap();

    let (replicated, counting) = rig.count_with_replica().await;
    rig.lab().kill(&node).unwrap();
    counting.abort();
    rig.lab().start(&node).unwrap();
    let mut new_id = Err(String::new());
    rig.eventually("the old primary to start", async || {
        new_id = rig.cli(&primary, &["cluster", "myid"]).await;
        new_id.is_ok()
    })
    .await;
    assert_eq!(new_id.unwrap(), id, "the member has lost its nodes.conf");

    let event = rig.event("FailedOver").await.message.unwrap();
    rig.whole().await;
    assert!(rig.counter().await >= replicated.load(Relaxed));
    assert!(event.contains("lost power"), "{event}");
    assert!(rig.operator.log().contains("the primary has changed"));
    rig.assert_clean(1, 1).await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_restarted_primary_does_not_roll_back_its_replica_while_the_operator_is_down() {
    let Some(mut rig) = Rig::new().await else { return };
    // With this setting the power cut is sure to lose writes on the primary's volume.
    rig.create(json!({"shards": 1, "storage": {"size": "1Gi"}, "settings": {"appendfsync": "no"}})).await;
    let primary = rig.primary(0).await;
    let replica = rig.replica(0).await;
    let node = rig.node_of(&primary).await;
    rig.cli(&primary, &["set", "older", "key"]).await.unwrap();
    rig.exec(rig.namespace(), &primary, &["sync", "-f", "/data"]).await.unwrap();
    rig.operator.kill();

    let (replicated, counting) = rig.count_with_replica().await;
    rig.lab().kill(&node).unwrap();
    counting.abort();
    rig.lab().start(&node).unwrap();
    rig.eventually("one member to follow the other", async || {
        let Ok(restarted) = rig.cli(&primary, &["role"]).await else { return false };
        (restarted + &rig.cli(&replica, &["role"]).await.unwrap()).contains("connected")
    })
    .await;
    let counter: u64 =
        rig.cli(&replica, &["incr", COUNTER]).await.unwrap_or_default().trim().parse().unwrap_or(0);
    assert!(counter > replicated.load(Relaxed), "the counter is at {counter}, after {replicated:?}");
    assert!(rig.log_of(&primary, None).await.contains("Yield"));
}

#[tokio::test]
#[ignore = "the long run"]
async fn the_only_primary_stops_when_it_is_cut_off_and_goes_on_when_its_replica_is() {
    let Some(rig) = Rig::new().await else { return };
    rig.create(json!({"shards": 1, "storage": {"size": "1Gi"}})).await;
    rig.assert_cut_off_primary_stops().await;
    let event = rig.event("TookOver").await.message.unwrap();
    assert!(event.contains("stopped answering"), "{event}");
    rig.whole().await;

    // The replica misses writes, and the primary loses power before the replica can catch up.
    let primary = rig.primary(0).await;
    let primary_node = rig.node_of(&primary).await;
    let replica_node = rig.node_of(&rig.replica(0).await).await;
    rig.lab().cut(&replica_node, Cut::Everything).unwrap();
    let cut_at = now();
    rig.acknowledges_after(&primary, cut_at + 25).await;
    let times = rig.acknowledged_by(&primary).await;
    let longest_pause = times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
    eprintln!("Without its replica, the primary paused for at most {longest_pause} s.");
    let written = rig.counter().await;
    rig.exec(rig.namespace(), &primary, &["sync", "-f", "/data"]).await.unwrap();
    rig.lab().kill(&primary_node).unwrap();
    rig.lab().heal(&replica_node).unwrap();
    rig.says("BestCopyUnreachable").await;
    rig.lab().start(&primary_node).unwrap();
    rig.whole().await;
    assert_eq!(rig.primary(0).await, primary);
    assert!(rig.counter().await >= written);
}

#[tokio::test]
#[ignore = "the long run"]
async fn three_shards_fail_over_and_take_writes_while_the_operator_is_down() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.create(json!({"shards": 3, "storage": {"size": "1Gi"}})).await;
    rig.operator.kill();
    rig.assert_cut_off_primary_stops().await;
    rig.operator.restart();
    rig.whole().await;
}
