//! An archive holds one history in each folder, and a restore says which backup it has used.

use postgres_api::{Postgresql, SWITCHOVER_ANNOTATION, WHEN_DELETED_ANNOTATION};
use windvane::{k8s_openapi::api::core::v1::Event, prelude::*};
use windvane_test::json;

use crate::{
    archive::{archived, flush, set_archive_key},
    rig::{Rig, message},
};

async fn delete_with_its_data(rig: &Rig) {
    rig.annotate(WHEN_DELETED_ANNOTATION, "Delete").await;
    rig.until::<PersistentVolumeClaim>("pgdata-shop-0", |pvc| !pvc.owner_references().is_empty()).await;
    rig.delete::<Postgresql>("shop").await;
    rig.gone::<PersistentVolumeClaim>("pgdata-shop-0").await;
    rig.gone::<ConfigMap>("shop.ledger.postgres.windvane.dev").await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_clone_of_a_name_with_two_histories_lists_them_and_restores_the_one_that_is_named() {
    let Some(rig) = Rig::new().await else { return };
    archived(&rig, 1, json!({})).await;
    rig.sql("shop", "create table t as select 'kept' as word").await;
    flush(&rig).await;
    let first = rig.status().await.archive_uid.unwrap();
    delete_with_its_data(&rig).await;
    rig.create("shop", json!({"numberOfInstances": 1})).await;
    rig.finding("shop", "Archiving", "Archiving").await;
    let second = rig.status().await.archive_uid.unwrap();
    delete_with_its_data(&rig).await;

    rig.create("again", json!({"numberOfInstances": 1, "clone": {"cluster": "shop"}})).await;
    let has_decided = async |again: &Postgresql| again.is_ready() || message(again).contains("clone.uid");
    let refusal = message(&rig.watch("again", has_decided).await);
    assert!(refusal.contains(&first) && refusal.contains(&second), "{refusal:?}");

    rig.patch::<Postgresql>("again", json!({"spec": {"clone": {"uid": first}}})).await;
    rig.whole("again").await;
    assert_eq!(rig.sql("again", "select word from t").await, ["kept"]);
    let restored = rig.finding("again", "Restored", "Restored").await;
    assert!(restored.contains(&first) && restored.contains("last commit"), "{restored}");
    assert_eq!(rig.event("Restored").await.message.unwrap(), restored);
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn volumes_that_are_rolled_back_archive_to_a_new_folder() {
    let Some(rig) = Rig::new().await else { return };
    archived(&rig, 1, json!({})).await;
    rig.sql("shop", "create table t as select 'before' as word").await;
    let first = rig.status().await.archive_uid.unwrap();
    let while_stopped = async |script: &str| {
        rig.change(json!({"numberOfInstances": 0})).await;
        rig.gone::<Pod>("shop-0").await;
        rig.on_volume("pgdata-shop-0", script).await;
        rig.change(json!({"numberOfInstances": 1})).await;
        rig.whole("shop").await;
    };
    while_stopped("cp -a /v/pgroot /v/snapshot").await;
    for _ in 0..3 {
        rig.sql("shop", "insert into t values ('undone')").await;
        flush(&rig).await;
    }
    assert_eq!(rig.status().await.archive_uid.unwrap(), first);
    while_stopped("rm -r /v/pgroot; mv /v/snapshot /v/pgroot").await;

    rig.sql("shop", "insert into t values ('after')").await;
    flush(&rig).await;
    let second = rig.status().await.archive_uid.unwrap();
    assert_ne!(second, first, "two histories share one folder");
    rig.event("ArchiveForked").await;
    rig.finding("shop", "Archiving", "Archiving").await;
    flush(&rig).await;
    delete_with_its_data(&rig).await;
    for (name, uid, words) in [("old", first, "before undone undone undone"), ("new", second, "before after")]
    {
        rig.create(name, json!({"numberOfInstances": 1, "clone": {"cluster": "shop", "uid": uid}})).await;
        rig.whole(name).await;
        assert_eq!(rig.sql(name, "select word from t").await.join(" "), words);
    }
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn volumes_that_a_failing_archive_has_filled_drain_once_it_works() {
    let Some(rig) = Rig::new().await else { return };
    let archive = json!({"metadata": {"name": "shop"}, "spec": {"to": rig.s3().await}});
    rig.try_apply::<postgres_api::PostgresArchive>(&archive).await.unwrap();
    rig.create("shop", json!({"volume": {"size": "400Mi"}})).await;
    rig.whole("shop").await;
    rig.finding("shop", "Archiving", "Archiving").await;
    let folder = rig.status().await.archive_uid;
    rig.sql("shop", "create table t (n int)").await;

    set_archive_key(&rig, "wrong").await;
    let mut written = 0;
    while rig.try_sql("shop", "insert into t values (1)").await.is_ok() {
        written += 1;
        assert!(written < 200, "the volumes do not fill");
        let _ = rig.try_sql("shop", "select pg_switch_wal()").await;
    }
    rig.watch("shop", async |shop| !shop.is_ready() && message(shop).contains("full")).await;
    rig.finding("shop", "Archiving", "WalFailing").await;

    set_archive_key(&rig, "not-a-secret").await;
    let primary = rig.whole("shop").await.primary.unwrap();
    let rows: usize =
        rig.sql("shop", "insert into t values (2); select count(*) from t").await[0].parse().unwrap();
    assert!(rows > written, "{rows} of {written}");

    // The instances have stored the same segments, and that is no conflict.
    rig.annotate(SWITCHOVER_ANNOTATION, "now").await;
    rig.primary_becomes(if primary == "shop-0" { "shop-1" } else { "shop-0" }).await;
    rig.sql("shop", "insert into t values (3)").await;
    flush(&rig).await;
    rig.finding("shop", "Archiving", "Archiving").await;
    assert_eq!(rig.whole("shop").await.archive_uid, folder);
    assert!(rig.list::<Event>().await.iter().all(|event| event.reason.as_deref() != Some("ArchiveForked")));
}
