//! Backups, restores and schedules.

use etcd_api::{BackupPhase, EtcdBackup, EtcdBackupSchedule, EtcdCluster};
use stateful_rig::stored;
use windvane::{prelude::*, serde_json::Value};
use windvane_test::json;

use crate::{
    client::{encode, put},
    rig::Rig,
};

async fn back_up(rig: &Rig, name: &str, to: &Value) {
    rig.try_apply::<EtcdBackup>(
        &json!({"metadata": {"name": name}, "spec": {"clusterName": "store", "to": to}}),
    )
    .await
    .unwrap();
}

#[tokio::test]
async fn a_backup_in_s3_brings_a_deleted_cluster_back_and_watchers_list_afresh() {
    let Some(mut rig) = Rig::new().await else { return };
    let to = rig.s3().await;
    rig.create("store", json!({"replicas": 1})).await;
    rig.ready::<EtcdCluster>("store").await;
    for n in 0..20 {
        rig.call("store", "kv/put", put(&format!("key {n}"), &format!("wært {n}"))).await;
    }
    // More than one part of an upload. It stays in the file, as history.
    for _ in 0..12 {
        rig.call("store", "kv/put", put("key 0", &"x".repeat(1_000_000))).await;
    }
    rig.call("store", "kv/put", put("key 0", "small again")).await;
    let before = rig.contents("store").await;
    rig.until::<Deployment>("minio", Deployment::is_ready).await;
    back_up(&rig, "nightly", &to).await;
    let snapshot = rig.ready::<EtcdBackup>("nightly").await.status.unwrap().fields.snapshot.unwrap();
    assert!(snapshot.revision == 34 && snapshot.bytes > 12_000_000, "{snapshot:?}");
    rig.call("store", "kv/put", put("later", "not in the backup")).await;

    // The volume is retained, and is neither written over nor passed off as the backup.
    rig.delete::<EtcdCluster>("store").await;
    rig.gone::<Pod>("store-0").await;
    rig.gone::<Secret>("store-binding").await;
    rig.create("store", json!({"restore": {"backup": "nightly"}})).await;
    assert!(rig.condition::<EtcdCluster>("store", "Stalled", "VolumesInTheWay").await.contains("store-0"));
    rig.delete::<PersistentVolumeClaim>("store-0").await;

    rig.weather(async |_, status| status.ready_replicas == 3).await;
    assert_eq!((before.len(), rig.contents("store").await), (20, before));
    let origin = rig.status().await.origin.unwrap();
    let header = &rig.call("store", "maintenance/status", json!({})).await["header"];
    assert_eq!((origin.revision, &header["revision"]), (34, &json!(origin.resumed_revision.to_string())));
    assert!(origin.resumed_revision > snapshot.taken_at.0.as_microsecond());
    let old = rig.try_call("store", "kv/range", json!({"key": encode("key 1"), "revision": 35})).await;
    assert!(old.unwrap_err().to_string().contains("compacted"));

    let backup = rig.patch::<EtcdBackup>("nightly", json!({"spec": {"expired": true}})).await;
    assert_eq!(rig.ready::<EtcdBackup>("nightly").await.status.unwrap().phase, BackupPhase::Expired);
    rig.create("late", json!({"restore": {"from": to, "file": backup.status.unwrap().file}})).await;
    assert!(
        rig.condition::<EtcdCluster>("late", "Stalled", "SnapshotRefused").await.contains("no such file")
    );
}

#[tokio::test]
async fn the_backup_of_every_release_is_restored() {
    let Some(rig) = Rig::new().await else { return };
    let mut to = rig.s3().await;
    if let Some(folder) = stored::to_record() {
        rig.create("store", json!({"replicas": 1})).await;
        rig.call("store", "kv/put", put("key", "wært")).await;
        back_up(&rig, "sample", &to).await;
        rig.ready::<EtcdBackup>("sample").await;
        rig.download(&format!("files/{}/store", rig.namespace()), &folder.join("backup")).await;
        rig.create("again", json!({"replicas": 1, "restore": {"backup": "sample"}})).await;
        rig.ready::<EtcdCluster>("again").await;
        std::fs::write(folder.join("record.json"), rig.on_volume("again-0", "cat /v/record.json").await)
            .unwrap();
    }
    rig.upload_samples().await;
    to["prefix"].take();
    for (at, folder) in stored::releases().into_iter().enumerate() {
        let (name, file) =
            (format!("old-{at}"), folder.join("backup").read_dir().unwrap().next().unwrap().unwrap().path());
        rig.create(&name, json!({"replicas": 1, "restore": {"from": to, "file": file}})).await;
        rig.ready::<EtcdCluster>(&name).await;
        assert_eq!(rig.contents(&name).await, [("key".into(), "wært".into())].into());
    }
}

#[tokio::test]
async fn a_schedule_keeps_the_newest_across_a_restore_and_revision_99_and_a_damaged_one_is_refused() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.create("store", json!({"replicas": 1})).await;
    rig.apply(build::volume_claim("backups", "300Mi")).await;
    rig.ready::<EtcdCluster>("store").await;
    rig.clock.set(rig.clock.now());
    let spec = json!({"clusterName": "store", "schedule": "@hourly", "keep": 2, "timeoutSeconds": 86_400, "to": {"volume": {"claimName": "backups"}}});
    rig.try_apply::<EtcdBackupSchedule>(&json!({"metadata": {"name": "hourly"}, "spec": spec}))
        .await
        .unwrap();
    rig.ready::<EtcdBackupSchedule>("hourly").await;

    let revisions = async |rig: &Rig| {
        let backups =
            rig.list::<EtcdBackup>().await.into_iter().map(|backup| backup.status.unwrap_or_default().fields);
        Vec::from_iter(backups.map(|status| {
            status.snapshot.filter(|_| status.phase == BackupPhase::Succeeded).map(|it| it.revision)
        }))
    };
    for (revision, kept) in
        [(98, &[Some(98)][..]), (99, &[Some(98), Some(99)]), (100, &[Some(99), Some(100)])]
    {
        if revision == 100 {
            // The earlier backups must keep their files, and count together with those of the restored cluster.
            rig.operator.kill();
            rig.back_up().and_restore().await;
            rig.operator.restart();
            rig.ready::<EtcdCluster>("store").await;
            rig.eventually("the restored backups", async || revisions(&rig).await == [Some(98), Some(99)])
                .await;
        }
        while rig.call("store", "kv/put", put("key", "value")).await["header"]["revision"]
            != json!(revision.to_string())
        {}
        rig.clock.advance(Duration::from_secs(2 * 3600));
        rig.eventually("the schedule's backups", async || revisions(&rig).await == kept).await;
    }
    let backups = rig.list::<EtcdBackup>().await;
    let files = Vec::from_iter(
        backups.iter().map(|backup| format!("/v/{}", backup.status.as_ref().unwrap().file.as_ref().unwrap())),
    );
    let script = format!(
        "find /v -type f | sort; printf x | dd of={} bs=1 seek=9000 conv=notrunc 2>/dev/null",
        files[1]
    );
    assert_eq!(Vec::from_iter(rig.on_volume("backups", &script).await.lines()), files);

    rig.create("copy", json!({"replicas": 1, "restore": {"backup": backups[1].name_any()}})).await;
    assert!(rig.condition::<EtcdCluster>("copy", "Stalled", "SnapshotRefused").await.contains("damaged"));
    assert!(
        rig.get::<PersistentVolumeClaim>("copy-0").await.is_none()
            && rig.get::<Secret>("copy-ca").await.is_none()
    );

    // The schedule's backups outlive it, and their files the objects.
    rig.delete::<EtcdBackupSchedule>("hourly").await;
    rig.delete::<EtcdBackup>(backups[0].name_any()).await;
    let restore = json!({"backup": null, "from": backups[0].spec.to, "file": files[0].strip_prefix("/v")});
    rig.patch::<EtcdCluster>("copy", json!({"spec": {"restore": restore}})).await;
    assert_eq!(rig.ready::<EtcdCluster>("copy").await.status.unwrap().fields.origin.unwrap().revision, 99);
    assert_eq!(rig.list::<EtcdBackup>().await.len(), 1);
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_backup_that_cannot_succeed_says_why() {
    let Some(rig) = Rig::new().await else { return };
    let mut to = rig.s3().await;
    rig.create("store", json!({"replicas": 1})).await;
    rig.until::<Deployment>("minio", Deployment::is_ready).await;
    to["s3"]["bucket"] = json!("absent");
    back_up(&rig, "nowhere", &to).await;
    let message = rig.condition::<EtcdBackup>("nowhere", "Stalled", "BackupFailed").await;
    assert!(message.contains("NoSuchBucket"), "{message}");
}
