//! Archiving to S3, and restoring from there.

use std::{fs, path::Path};

use postgres_api::{PostgresArchive, Postgresql, SWITCHOVER_ANNOTATION};
use stateful_rig::stored;
use windvane::{prelude::*, serde_json::Value};
use windvane_test::json;

use crate::rig::Rig;

pub async fn archived(rig: &Rig, instances: u8, mut archive: Value) {
    archive["to"] = rig.s3().await;
    rig.try_apply::<PostgresArchive>(&json!({"metadata": {"name": "shop"}, "spec": archive})).await.unwrap();
    rig.create("shop", json!({"numberOfInstances": instances})).await;
    rig.whole("shop").await;
    rig.finding("shop", "Archiving", "Archiving").await;
}

pub async fn flush(rig: &Rig) {
    let segment = &rig.sql("shop", "select pg_walfile_name(pg_switch_wal() - 1)").await[0];
    let query = format!("select from pg_stat_archiver where last_archived_wal >= '{segment}'");
    rig.watch("shop", async |_| !rig.sql("shop", &query).await.is_empty()).await;
}

/// Changes the bucket's key in the Secret. A change to a pod has the kubelet update its mounted Secrets at once.
pub async fn set_archive_key(rig: &Rig, key: &str) {
    rig.patch::<Secret>("s3", json!({"stringData": {"AWS_SECRET_ACCESS_KEY": key}})).await;
    for pod in ["shop-0", "shop-1"] {
        rig.patch::<Pod>(pod, json!({"metadata": {"annotations": {"refresh": key}}})).await;
    }
}

async fn now(rig: &Rig) -> String {
    rig.sql("shop", "set timezone = 'Asia/Kolkata'; select to_json(clock_timestamp()) #>> '{}'")
        .await
        .remove(0)
}

fn clone_of(folder: &str) -> Value {
    json!({"cluster": "shop", "s3_wal_path": format!("s3://vault/{folder}"), "s3_endpoint": "http://minio:9000",
           "s3_access_key_id": "tester", "s3_secret_access_key": "not-a-secret"})
}

/// The table is only in the WAL.
async fn record(rig: &Rig, folder: &Path) {
    archived(rig, 2, json!({})).await;
    rig.sql("shop", "create table t as select 'wært' as word").await;
    flush(rig).await;
    rig.download(&format!("files/{}/shop", rig.namespace()), &folder.join("archive")).await;
    let blank = r#"s/"password":"[^"]*"/"password":"not-a-secret"/g"#;
    let memo =
        rig.exec(rig.namespace(), "shop-1", &["sed", blank, "/home/postgres/pgdata/windvane.json"]).await;
    fs::write(folder.join("windvane.json"), memo.unwrap()).unwrap();
    let ledger = rig.exists::<ConfigMap>("shop.ledger.postgres.windvane.dev").await.data.unwrap();
    fs::write(folder.join("record.json"), &ledger["record.json"]).unwrap();
}

#[tokio::test]
async fn the_archive_of_every_release_is_restored() {
    let Some(rig) = Rig::new().await else { return };
    rig.s3().await;
    if let Some(folder) = stored::to_record() {
        record(&rig, &folder).await;
    }
    rig.upload_samples().await;
    for (at, folder) in stored::releases().into_iter().enumerate() {
        let (name, clone) = (format!("old-{at}"), clone_of(folder.join("archive").to_str().unwrap()));
        rig.create(&name, json!({"numberOfInstances": 1, "clone": clone})).await;
        rig.whole(&name).await;
        assert_eq!(rig.sql(&name, "select word from t").await, ["wært"]);
    }
}

#[tokio::test]
async fn a_restore_to_a_moment_between_two_commits_has_the_first_and_not_the_second() {
    let Some(rig) = Rig::new().await else { return };
    archived(&rig, 1, json!({})).await;
    rig.sql("shop", "create table t as select 'first' as word").await;
    let between = now(&rig).await;
    rig.sql("shop", "insert into t values ('second')").await;
    flush(&rig).await;
    assert!(rig.metrics("shop-0").contains("windvane_postgres_backup_age_seconds "));
    let clone =
        json!({"cluster": "shop", "timestamp": between, "uid": rig.status().await.archive_uid.unwrap()});
    rig.create("past", json!({"numberOfInstances": 1, "clone": clone})).await;
    rig.whole("past").await;
    assert_eq!(
        rig.sql("past", "insert into t values ('other'); select word from t").await,
        ["first", "other"]
    );
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn backups_expire_a_failing_archive_shows_and_a_deleted_cluster_returns_across_a_switchover() {
    let Some(rig) = Rig::new().await else { return };
    archived(&rig, 2, json!({"schedule": "* * * * *", "keep": 1})).await;
    rig.sql("shop", "create table t as select 1 as n").await;
    let (early, first) = (now(&rig).await, rig.finding("shop", "Archiving", "Archiving").await);
    rig.watch("shop", async |it| {
        it.status.as_ref().unwrap().condition("Archiving").unwrap().message != first
    })
    .await;
    rig.patch::<PostgresArchive>("shop", json!({"spec": {"schedule": "@yearly"}})).await;
    rig.create("early", json!({"numberOfInstances": 1, "clone": {"cluster": "shop", "timestamp": early}}))
        .await;
    assert!(rig.complaint("early", "CannotCreate").await.contains("the archive's first base backup is of"));
    rig.delete::<Postgresql>("early").await;

    // What the old primary could not archive must not be missing.
    set_archive_key(&rig, "wrong").await;
    let fails = async |it: &Postgresql| {
        rig.sql("shop", "update t set n = n; select pg_switch_wal()").await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        it.status.as_ref().unwrap().condition("Archiving").unwrap().reason == "WalFailing"
    };
    rig.watch("shop", fails).await;
    assert!(rig.finding("shop", "Archiving", "WalFailing").await.contains("Check your key"));
    rig.sql("shop", "insert into t values (2); select pg_switch_wal()").await;
    rig.annotate(SWITCHOVER_ANNOTATION, "now").await;
    rig.watch("shop", async |it| {
        it.is_ready() && it.status.as_ref().unwrap().primary.as_deref() == Some("shop-1")
    })
    .await;
    set_archive_key(&rig, "not-a-secret").await;
    rig.sql("shop", "insert into t values (3)").await;
    flush(&rig).await;

    rig.delete::<Postgresql>("shop").await;
    rig.gone::<Service>("shop").await;
    let clone = clone_of(&format!("files/{}/shop", rig.namespace()));
    rig.create("again", json!({"clone": clone})).await;
    rig.whole("again").await;
    assert_eq!(rig.sql("again", "select n from t order by n").await, ["1", "2", "3"]);
}
