//! Where a pool can be, and what it does when it is short of room.

use std::{fs, path::Path};

use copies_api::{DataContainer, DataImage, DataPool, Engine};
use stateful_rig::stored;
use windvane::{Clock, PAUSED_ANNOTATION, prelude::*, serde_json::Value};
use windvane_test::{BUSYBOX_IMAGE, json};

use crate::{client::Client, rig::Rig};

#[tokio::test]
#[ignore = "the long run"]
async fn the_sample_works_with_no_pool_given_and_its_copy_ends_in_time() {
    let clock = Clock::default();
    let Some(rig) = Rig::without_pool(&clock).await else { return };
    let client = Client::new(&rig, Engine::Postgresql).await;
    let (image, container) = include_str!("../../samples/copies.yaml").split_once("---\n").unwrap();
    rig.apply_yaml::<DataContainer>(container).await;
    rig.apply_yaml::<DataImage>(image).await;
    rig.ready::<DataContainer>("my-shop").await;
    assert_eq!(client.ask("my-shop", "select count(*) from orders").await.unwrap(), "1000");
    assert_eq!(rig.ready::<DataPool>("default").await.status.unwrap().fields.capacity.unwrap(), "49Gi");

    // Its pod sees its own data, and cannot change the agent that a later pod will run.
    let (pod, script) =
        (rig.pod_of("my-shop").await, "ls /volume; ! rm /volume/agent; ! ls /var/lib/windvane");
    assert_eq!(rig.exec(rig.namespace(), &pod, &["sh", "-c", script]).await.unwrap(), "agent\nlive\n");

    clock.advance(Duration::from_secs(8 * 3600));
    rig.gone::<DataContainer>("my-shop").await;
    rig.assert_no_leak().await;
    rig.delete::<DataPool>("default").await;
    rig.says::<DataPool>("default", "it still has images").await;
    rig.delete::<DataImage>("shop").await;
    rig.gone::<DataPool>("default").await;
    rig.gone::<PersistentVolumeClaim>((&*rig.pools, "pool-default")).await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_copy_stops_at_its_size_and_a_nearly_full_pool_takes_no_more() {
    let Some(rig) = Rig::without_pool(&Clock::default()).await else { return };
    let client = Client::new(&rig, Engine::Postgresql).await;
    rig.make::<DataPool>("default", json!({"size": "1Gi"})).await;
    rig.make::<DataImage>("shop", json!({"engine": "postgresql", "source": {"script": client.script("a")}}))
        .await;
    rig.made::<DataContainer>("small", json!({"image": "shop", "size": "100Mi"})).await;
    rig.copy("large", "shop").await;
    let fill = async |copy: &str, megabytes: u64| rig.fill(&rig.pod_of(copy).await, megabytes).await;
    assert!(fill("small", 100).await.unwrap_err().contains("quota exceeded"));
    rig.reset("small", None).await;
    client.write("small", "b").await;

    // No user can fill a pool, so its admin does.
    fill("large", 300).await.unwrap();
    let ballast = async |megabytes: u64| {
        rig.in_pool("default", &format!("dd if=/dev/zero bs=1M count={megabytes} conv=fsync >>ballast")).await
    };
    ballast(rig.free().await - 150).await.unwrap();
    rig.make::<DataContainer>("late", json!({"image": "shop"})).await;
    rig.says::<DataContainer>("late", "nearly full").await;
    let has_room = |pool: &DataPool| pool.reported().unwrap().condition("HasRoom").unwrap().status == "True";
    rig.until::<DataPool>("default", |pool| !has_room(pool)).await;
    client.write("small", "c").await;
    rig.save("small", "one").await;

    // With no byte left, what was saved is whole, and a reset makes room.
    assert!(ballast(1024).await.unwrap_err().contains("No space"));
    rig.reset("large", None).await;
    rig.ready::<DataContainer>("late").await;
    rig.in_pool("default", "rm ballast").await.unwrap();
    rig.reset("small", None).await;
    assert_eq!(client.notes("small").await, "a b c");

    rig.eventually("room for the copy", async || rig.free().await > 600).await;
    fill("large", 200).await.unwrap();
    let before = rig.free().await;
    rig.remove::<DataContainer>("large").await;
    rig.eventually("the space to be free", async || rig.free().await > before + 190).await;
    rig.patch::<DataPool>("default", json!({"spec": {"size": "2Gi"}})).await;
    rig.until::<DataPool>("default", |it| {
        it.status.as_ref().unwrap().capacity.as_deref() == Some("1.8Gi") && has_room(it)
    })
    .await;
    rig.assert_no_leak().await;
}

/// Runs a shell's command as root of `node-2`, with its `/dev` and with its `/var/lib` at `/host`.
async fn on_node(rig: &Rig, script: &str) -> String {
    let mounts = json!([{"name": "dev", "mountPath": "/dev"}, {"name": "lib", "mountPath": "/host"}]);
    let shell = json!({"name": "shell", "image": BUSYBOX_IMAGE, "securityContext": {"privileged": true}, "volumeMounts": mounts});
    let volumes = json!([{"name": "dev", "hostPath": {"path": "/dev"}}, {"name": "lib", "hostPath": {"path": "/var/lib"}}]);
    let spec = json!({"nodeName": "node-2", "containers": [shell], "volumes": volumes, "terminationGracePeriodSeconds": 1});
    rig.try_apply::<Pod>(&json!({"metadata": {"name": "root", "namespace": rig.pools}, "spec": spec}))
        .await
        .unwrap();
    rig.until::<Pod>((&*rig.pools, "root"), Pod::is_ready).await;
    rig.exec(&rig.pools, "root", &["sh", "-ec", script]).await.unwrap().trim().to_owned()
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_pool_may_be_a_nodes_folder_or_its_device_if_that_is_blank() {
    let Some(rig) = Rig::new().await else { return };
    let client = Client::new(&rig, Engine::Valkey).await;
    let at =
        |path: &str, size: &str| -> Value { json!({"size": size, "node": {"name": "node-2", "path": path}}) };
    rig.make::<DataImage>("shop", json!({"engine": "valkey", "source": {"script": client.script("a")}}))
        .await;

    rig.make::<DataPool>("folder", at("/var/lib/pool", "900Ti")).await;
    rig.says::<DataPool>("folder", "its disk has room for").await;
    rig.patch::<DataPool>("folder", json!({"spec": {"size": "1Gi"}})).await;
    rig.made::<DataContainer>("far", json!({"image": "shop", "pool": "folder"})).await;
    assert_eq!(rig.node_of(&rig.pod_of("far").await).await, "node-2");
    client.write("far", "b").await;
    rig.save("far", "one").await;
    client.destroy("far").await;
    rig.reset("far", None).await;
    assert_eq!(client.notes("far").await, "a b");

    // It is held open and then detached, so that it goes with the pod, however this test ends.
    let attach = "truncate -s 1G /host/disk; echo precious | dd of=/host/disk conv=notrunc 2>/dev/null
        losetup -f /host/disk; device=$(losetup -a | awk -F: '/host.disk/ { print $1 }')
        exec 3<$device; sleep inf >/dev/null 2>&1 & losetup -d $device; echo $device";
    let device = on_node(&rig, attach).await;
    rig.make::<DataPool>("device", at(&device, "1Gi")).await;
    rig.says::<DataPool>("device", "it holds something").await;
    assert_eq!(on_node(&rig, &format!("tr -d '\\0' <{device}")).await, "precious");
    on_node(&rig, &format!("dd if=/dev/zero of={device} count=1 conv=fsync")).await;
    rig.made::<DataContainer>("raw", json!({"image": "shop", "pool": "device"})).await;
    assert_eq!(client.notes("raw").await, "a");

    tokio::join!(rig.remove::<DataContainer>("far"), rig.remove::<DataContainer>("raw"));
    rig.remove::<DataImage>("shop").await;
    rig.eventually("the replica to go", async || rig.subvolumes("folder").await.is_empty()).await;
    tokio::join!(rig.remove::<DataPool>("folder"), rig.remove::<DataPool>("device"));
    assert_eq!(on_node(&rig, &format!("ls /host/pool; head -c 1000000 {device} | tr -d '\\0'")).await, "");

    rig.make::<DataPool>("bare", json!({"size": "1Gi", "image": BUSYBOX_IMAGE})).await;
    rig.says::<DataPool>("bare", "cannot run mkfs.btrfs").await;
    rig.make::<DataPool>("lost", json!({"node": {"name": "node-9", "path": "/pool"}})).await;
    rig.says::<DataPool>("lost", "node-9").await;
}

const STORED_FILE: &str = "/host/stored/windvane-stored.btrfs";

/// The spec of the DataPool `stored`, which opens the file that [`unpack_stored_pool`] writes.
pub fn stored_pool_spec() -> Value {
    json!({"size": "1G", "node": {"name": "node-2", "path": "/var/lib/stored"}})
}

/// Puts the sample pool of one release on `node-2`.
pub async fn unpack_stored_pool(rig: &Rig, release: &Path) {
    on_node(rig, "mkdir -p /host/stored").await;
    let packed = fs::read(release.join("pool.btrfs.bz2")).unwrap();
    let unpack = format!("head -c {} | bzip2 -dc >{STORED_FILE}", packed.len());
    rig.pipe(&rig.pools, "root", &["sh", "-c", &unpack], &packed).await.unwrap();
}

/// The sample has one image, and with it the status by which a copy leads to that.
#[tokio::test]
async fn the_pool_of_every_release_opens_and_its_image_is_copied() {
    let Some(rig) = Rig::without_pool(&Clock::default()).await else { return };
    let client = Client::new(&rig, Engine::Valkey).await;
    let pool = stored_pool_spec();
    on_node(&rig, "mkdir -p /host/stored").await;
    if let Some(folder) = stored::to_record() {
        rig.make::<DataPool>("stored", pool.clone()).await;
        let image = json!({"engine": "valkey", "pool": "stored", "source": {"script": client.script("a")}});
        rig.make::<DataImage>("shop", image).await;
        let status = rig.copy("mine", "shop").await.status.unwrap().fields;
        let pin = json!({"image": status.image, "pool": status.pool, "epoch": status.epoch});
        fs::write(folder.join("status.json"), format!("{pin:#}\n")).unwrap();
        rig.remove::<DataContainer>("mine").await;
        // The agent is large, and the next one puts itself there.
        rig.in_pool("stored", "rm agent; /sbin/btrfs subvolume sync .; sync; sync; fstrim .").await.unwrap();
        let packed = rig.pipe(&rig.pools, "root", &["bzip2", "-c", STORED_FILE], &[]).await;
        fs::write(folder.join("pool.btrfs.bz2"), packed.unwrap()).unwrap();
        rig.remove::<DataImage>("shop").await;
        rig.remove::<DataPool>("stored").await;
    }
    for folder in stored::releases() {
        unpack_stored_pool(&rig, &folder).await;
        rig.make::<DataPool>("stored", pool.clone()).await;
        let metadata = json!({"name": "old", "annotations": {PAUSED_ANNOTATION: "true"}});
        rig.try_apply::<DataContainer>(&json!({"metadata": metadata, "spec": {"image": "shop"}}))
            .await
            .unwrap();
        rig.patch_status::<DataContainer>("old", stored::read(folder.join("status.json"))).await;
        rig.made::<DataContainer>("old", json!({"image": "shop"})).await;
        client.write("old", "b").await;
        assert_eq!(client.notes("old").await, "a b");

        rig.remove::<DataContainer>("old").await;
        rig.in_pool("stored", "/sbin/btrfs subvolume delete snapshots/*").await.unwrap();
        rig.remove::<DataPool>("stored").await;
    }
}
