//! How much of a disk a pool takes, and how much of a pool one user can take.

use copies_api::{DataContainer, DataImage, DataPool, Engine};
use windvane::{Clock, k8s_openapi::api::core::v1::PersistentVolume, prelude::*};
use windvane_stateful::pods::PodReading;
use windvane_test::{BUSYBOX_IMAGE, json};

use crate::{client::Client, rig::Rig};

impl Rig {
    /// Appends to a file in the volume of a copy's or a build's pod.
    pub async fn fill(&self, pod: &str, megabytes: u64) -> Result<String, String> {
        let script = format!("dd if=/dev/zero bs=1M count={megabytes} conv=fsync >>/volume/live/own/filler");
        self.exec(self.namespace(), pod, &["sh", "-c", &script]).await
    }

    /// The space that is left in the default pool, in MiB.
    pub async fn free(&self) -> u64 {
        self.in_pool("default", "df -Pm . | awk 'END { print $4 }'").await.unwrap().parse().unwrap()
    }

    async fn assert_stopped_by_quota(&self, pod: &str) {
        let error = self.fill(pod, 2000).await.unwrap_err();
        assert!(error.contains("quota exceeded"), "{error}");
    }
}

#[tokio::test]
async fn no_build_no_copy_and_no_nested_subvolume_fills_the_pool() {
    let Some(rig) = Rig::without_pool(&Clock::default()).await else { return };
    let client = Client::new(&rig, Engine::Valkey).await;
    rig.make::<DataPool>("default", json!({"size": "1Gi"})).await;
    rig.make::<DataImage>("shop", json!({"engine": "valkey", "source": {"script": client.script("a")}}))
        .await;
    for copy in ["modest", "greedy", "nesting"] {
        rig.copy(copy, "shop").await;
    }

    let nesting = rig.exists::<Pod>(rig.pod_of("nesting").await).await;
    let mut volumes = nesting.spec.unwrap().volumes.into_iter().flatten();
    let pvc = volumes.find_map(|volume| volume.persistent_volume_claim).unwrap().claim_name;
    let script = "btrfs subvolume create nested; btrfs subvolume create nested/deeper
        dd if=/dev/zero of=nested/deeper/filler bs=1M count=20 conv=fsync || :
        while [ -e nested ]; do sleep 0.2; done";
    let shell = Process::new("nest", "docker:28-dind").mount_claim("/v", &pvc);
    rig.run_pod(shell.command(["sh", "-ec", &format!("cd /v/live/own; {script}")]), None).await;

    // This build waits for its files for ever.
    rig.make::<DataImage>("endless", json!({"engine": "valkey", "source": {"upload": true}})).await;
    let has_pod = |image: &DataImage| image.status.as_ref().is_some_and(|status| status.pod.is_some());
    let build = rig.until("endless", has_pod).await.status.unwrap().fields.pod.unwrap();
    rig.until::<Pod>(&build, Pod::is_running).await;
    rig.assert_stopped_by_quota(&build).await;
    assert!(rig.free().await >= 200);

    // Data that a save shares no longer counts as the copy's own, which must not earn the copy any more room.
    let greedy = rig.pod_of("greedy").await;
    for save in ["one", "two", "three", "four"] {
        rig.assert_stopped_by_quota(&greedy).await;
        rig.save("greedy", save).await;
    }
    rig.condition::<DataContainer>("greedy", "Reconciling", "QuotaExceeded").await;
    rig.fill(&rig.pod_of("modest").await, 40).await.unwrap();
    client.write("modest", "b").await;
    assert_eq!(client.notes("modest").await, "a b");

    rig.remove::<DataImage>("endless").await;
    rig.eventually("the copy to get room again", async || rig.fill(&greedy, 50).await.is_ok()).await;
    rig.ready::<DataContainer>("greedy").await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_pool_leaves_most_of_a_disk_that_it_shares_and_does_not_creep() {
    let Some(rig) = Rig::without_pool(&Clock::default()).await else { return };
    // As the local-path provisioner does, a folder of a larger file system becomes the pool's volume.
    rig.apply(build::volume_claim("disk", "4Gi")).await;
    rig.on_volume("disk", "mkdir /v/pool; fallocate -l 1G /v/other").await;
    let disk = rig.exists::<PersistentVolumeClaim>("disk").await.spec.unwrap().volume_name.unwrap();
    let disk = json!(rig.exists::<PersistentVolume>(disk).await.spec);
    let spec = json!({
        "capacity": {"storage": "50Gi"}, "accessModes": ["ReadWriteOnce"], "nodeAffinity": disk["nodeAffinity"],
        "hostPath": {"path": format!("{}/pool", disk["local"]["path"].as_str().unwrap())},
    });
    rig.try_apply::<PersistentVolume>(&json!({"metadata": {"name": "folder"}, "spec": spec})).await.unwrap();
    let mut pvc = build::volume_claim("folder", "50Gi");
    pvc.metadata.namespace = Some(rig.pools.clone());
    let spec = pvc.spec.get_or_insert_default();
    spec.volume_name = Some("folder".into());
    spec.storage_class_name = Some(String::new());
    rig.apply(pvc).await;

    rig.made::<DataPool>("default", json!({"volume": {"claimName": "folder"}})).await;
    let taken =
        async || rig.in_pool("default", "du -m /disk/*.btrfs | cut -f1").await.unwrap().parse::<u64>();
    let at_first = taken().await.unwrap();
    assert!((1024..=1536).contains(&at_first), "the pool has taken {at_first} MiB");
    let message = rig.condition::<DataPool>("default", "SharesDisk", "SharedFilesystem").await;
    assert!(message.contains("1.4Gi"), "{message}");

    let shell = Process::new("shell", BUSYBOX_IMAGE).mount_claim("/v", "disk");
    rig.run_pod(shell.command(["sh", "-ec", "rm /v/other; sleep 12"]), None).await;
    assert_eq!(taken().await.unwrap(), at_first);

    rig.patch::<DataPool>("default", json!({"spec": {"size": "3800Mi"}})).await;
    let is_refused = |pool: &DataPool| {
        pool.reported()
            .unwrap()
            .condition("VolumesSized")
            .is_some_and(|sized| sized.message.contains("fifth"))
    };
    rig.until("default", is_refused).await;
    assert_eq!(taken().await.unwrap(), at_first);
    rig.patch::<DataPool>("default", json!({"spec": {"size": "2800Mi"}})).await;
    rig.eventually("the pool to grow", async || taken().await.unwrap() >= 2800).await;
    rig.remove::<DataPool>("default").await;
}
