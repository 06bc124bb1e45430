//! A first start that is interrupted, and a restore from a file that has been replaced.

use etcd_api::{EtcdBackup, EtcdCluster};
use windvane::{futures::future::join_all, prelude::*};
use windvane_test::json;

use crate::{client::put, rig::Rig};

/// The CRC-32C that etcd keeps across the records of its WAL.
fn crc(previous: u32, data: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
    !data.iter().fold(!previous, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift))
}

/// What etcd's `wal.Create` writes: a checksum, the member's and the cluster's IDs, and an empty snapshot.
fn wal_without_entries() -> Vec<u8> {
    let mut wal = Vec::new();
    let mut checksum = 0;
    for (kind, data) in [(4, &[][..]), (1, &[8, 1, 16, 2]), (5, &[8, 0, 16, 0])] {
        checksum = crc(checksum, data);
        let mut record = vec![8, kind, 16];
        prost::encoding::encode_varint(checksum.into(), &mut record);
        record.extend([26, data.len() as u8]);
        record.extend(data);
        let padding = record.len().next_multiple_of(8) - record.len();
        let flag = if padding == 0 { 0 } else { (0x80 | padding as u64) << 56 };
        wal.extend((record.len() as u64 | flag).to_le_bytes());
        wal.extend(record);
        wal.extend(vec![0; padding]);
    }
    wal
}

#[tokio::test]
async fn a_member_that_was_killed_before_its_first_log_entry_bootstraps_again() {
    let Some(rig) = Rig::new().await else { return };
    let wal = String::from_iter(wal_without_entries().iter().map(|byte| format!("\\{byte:03o}")));
    // The agent of release 0.1.0 forgets its order as soon as the WAL exists.
    let clusters = [("store", json!("Found")), ("old", json!(null))].map(async |(name, task)| {
        rig.create(name, json!({"replicas": 1, "pods": {"nodeSelector": {"no": "node"}}})).await;
        let pvc = rig.exists::<PersistentVolumeClaim>(format!("{name}-0")).await;
        let record = json!({"epoch": 1, "task": task});
        let script = format!(
            "cd /v; echo '{record}' > record.json; mkdir -p etcd/member/wal; cd etcd/member/wal
             printf '{wal}' > 0000000000000000-0000000000000000.wal; truncate -s 64000000 *.wal"
        );
        rig.on_volume(&pvc.name_any(), &script).await;
        rig.patch::<EtcdCluster>(name, json!({"spec": {"pods": null}})).await;
        rig.ready::<EtcdCluster>(name).await;
        rig.call(name, "kv/put", put("key", "value")).await;
        rig.exists::<PersistentVolumeClaim>(pvc.name_any()).await.uid() == pvc.uid()
    });
    assert_eq!(join_all(clusters).await, [true, false], "whether each has kept its PVC");
    assert!(rig.log_of("store-0", None).await.contains("action=Bootstrap"));
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_sound_snapshot_that_is_not_the_recorded_one_is_refused() {
    let Some(rig) = Rig::new().await else { return };
    rig.create("store", json!({"replicas": 1, "recoverLostQuorum": true})).await;
    rig.apply(build::volume_claim("backups", "300Mi")).await;
    rig.ready::<EtcdCluster>("store").await;
    let mut files = Vec::new();
    for name in ["older", "newer"] {
        rig.call("store", "kv/put", put("last", name)).await;
        let spec = json!({"clusterName": "store", "to": {"volume": {"claimName": "backups"}}});
        rig.try_apply::<EtcdBackup>(&json!({"metadata": {"name": name}, "spec": spec})).await.unwrap();
        files.push(rig.ready::<EtcdBackup>(name).await.status.unwrap().fields.file.unwrap());
    }
    // A backup that has succeeded must outlast a power cut.
    rig.cut_all_power().await;
    rig.on_volume("backups", &format!("cd /v; test -s {1}; cp {0} {1}", files[0], files[1])).await;

    let has_decided =
        |cluster: &EtcdCluster| cluster.is_ready() || cluster.why_not_ready().contains("SHA-256");
    rig.create("copy", json!({"replicas": 1, "restore": {"backup": "newer"}})).await;
    assert!(!rig.until("copy", has_decided).await.is_ready(), "another backup's data is restored");

    rig.wipe("store-0").await;
    rig.shaken().await;
    assert!(!rig.until("store", has_decided).await.is_ready(), "another backup's data is recovered");
    rig.delete::<EtcdBackup>("newer").await;
    rig.ready::<EtcdCluster>("store").await;
    assert_eq!(rig.contents("store").await["last"], "older");
}
