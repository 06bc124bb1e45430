//! When a replica's data may be replaced.

use std::time::Instant;

use windvane::prelude::*;
use windvane_test::{Cut, json};

use crate::rig::{Rig, message};

/// Three times as long as the agent takes to call a replica stuck.
const LONG_ENOUGH: Duration = Duration::from_secs(90);

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_replica_with_wal_left_to_replay_is_not_copied_again() {
    let Some(rig) = Rig::new().await else { return };
    rig.create("shop", json!({})).await;
    rig.whole("shop").await;
    rig.shell("shop-1", "touch $PGDATA/marker").await.unwrap();
    rig.local_sql("shop-1", "select pg_wal_replay_pause()").await.unwrap();
    rig.sql("shop", "create table t as select generate_series(1, 1000) as n").await;
    rig.sql("shop", "select pg_terminate_backend(pid) from pg_stat_replication").await;

    let began = Instant::now();
    while began.elapsed() < LONG_ENOUGH {
        rig.shell("shop-1", "test -e $PGDATA/marker").await.expect("the replica's data has been deleted");
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
    rig.local_sql("shop-1", "select pg_wal_replay_resume()").await.unwrap();
    rig.whole("shop").await;
    assert_eq!(rig.shell("shop-1", "ls $PGDATA | grep marker").await.unwrap(), "marker");
    assert_eq!(rig.local_sql("shop-1", "select count(*) from t").await.unwrap(), "1000");
}

/// `pg_basebackup` and `pg_rewind` both fail on a directory that the primary cannot list. `pg_rewind` fails before it
/// has changed anything, as it does when WAL is missing.
const BREAK_COPIES: &str = "mkdir -m 0 $PGDATA/unreadable";

async fn assert_keeps_its_data_until_copied(rig: &Rig, primary: &str, replica: &str) {
    rig.watch("shop", async |shop| message(shop).contains("pg_basebackup")).await;
    rig.shell(replica, "test -e $PGDATA/marker")
        .await
        .expect("the old data is gone before the copy is complete");
    rig.shell(primary, "rmdir $PGDATA/unreadable").await.unwrap();
    rig.whole("shop").await;
    assert_eq!(rig.shell(replica, "ls $PGDATA/..; ls $PGDATA | grep marker || :").await.unwrap(), "data");
    assert_eq!(rig.local_sql(replica, "select count(*) from t").await.unwrap(), "8");
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn old_data_is_kept_until_the_new_copy_is_complete() {
    let Some(rig) = Rig::new().await else { return };
    let parameters = json!({"max_slot_wal_keep_size": "64MB", "wal_keep_size": "0"});
    rig.create("shop", json!({"postgresql": {"version": "18", "parameters": parameters}})).await;
    rig.whole("shop").await;
    rig.sql("shop", "create table t (n int)").await;

    // The primary removes WAL that the replica has yet to receive.
    rig.shell("shop-1", "touch $PGDATA/marker").await.unwrap();
    let node = rig.node_of("shop-1").await;
    rig.lab().cut(&node, Cut::Everything).unwrap();
    for _ in 0..8 {
        rig.sql("shop", "insert into t values (1); select pg_switch_wal(); checkpoint").await;
    }
    rig.shell("shop-0", BREAK_COPIES).await.unwrap();
    rig.lab().heal(&node).unwrap();
    assert_keeps_its_data_until_copied(&rig, "shop-0", "shop-1").await;

    // An old primary, which cannot be rewound.
    rig.finding("shop", "Synchronous", "Quorum").await;
    rig.shell("shop-0", "touch $PGDATA/marker").await.unwrap();
    rig.shell("shop-1", BREAK_COPIES).await.unwrap();
    let node = rig.node_of("shop-0").await;
    rig.lab().cut(&node, Cut::Everything).unwrap();
    rig.primary_becomes("shop-1").await;
    rig.lab().heal(&node).unwrap();
    assert_keeps_its_data_until_copied(&rig, "shop-1", "shop-0").await;
}
