//! A pool and objects as release 0.1.0 stored them: they open, and then survive a restore.

use std::path::Path;

use copies_api::{DataContainer, DataImage, DataPool, DataReset, DataRevision, Engine};
use stateful_rig::stored;
use windvane::{Clock, PAUSED_ANNOTATION, prelude::*, serde_json::Value};
use windvane_test::json;

use crate::{
    backup::{self, SavedObject},
    client::Client,
    deletion::unreferenced,
    pools::{stored_pool_spec, unpack_stored_pool},
    rig::Rig,
};

const RELEASE: &str = "tests/stored/0.1.0";
const OBJECTS: &str = "../../tests/promises/tests/stored/0.1.0";

#[tokio::test]
async fn what_release_0_1_0_stored_opens_and_then_survives_a_restore() {
    let Some(rig) = Rig::without_pool(&Clock::default()).await else { return };
    let client = Client::new(&rig, Engine::Valkey).await;
    unpack_stored_pool(&rig, Path::new(RELEASE)).await;
    rig.made::<DataPool>("stored", stored_pool_spec()).await;
    let old_backup = store_objects(&rig, &client).await;
    let subvolumes = rig.subvolumes("stored").await;

    let resume = json!({"metadata": {"annotations": {PAUSED_ANNOTATION: null}}});
    rig.patch::<DataImage>("shop", resume.clone()).await;
    rig.patch::<DataContainer>("mine", resume.clone()).await;
    rig.patch::<DataRevision>("one", resume.clone()).await;
    rig.patch::<DataReset>("loaded", resume).await;
    backup::all_ready(&rig, &old_backup).await;
    client.write("mine", "unsaved").await;
    assert_eq!(client.notes("mine").await, "a unsaved");

    let mut new_backup = backup::save_all(&rig).await;
    new_backup.retain(|saved| saved.object.namespace().is_some());
    restore(&rig, &new_backup).await;
    backup::all_ready(&rig, &new_backup).await;
    assert_eq!(rig.subvolumes("stored").await, subvolumes);
    assert_eq!(client.notes_once_back("mine").await, "a unsaved");
    rig.reset("mine", Some("one")).await;
    assert_eq!(client.notes("mine").await, "a");

    // A backup from before the upgrade gets its data only when a user vouches for the names. It has a finished
    // DataReset that has since been deleted, and nothing on that object says that it has run.
    client.write("mine", "kept").await;
    rig.remove::<DataReset>("loaded").await;
    let without_reset = &old_backup[..old_backup.len() - 1];
    backup::lose(&rig, without_reset).await;
    for object in &old_backup {
        object.create(&rig).await;
    }
    rig.says::<DataImage>("shop", "record=by-name").await;
    rig.says::<DataContainer>("mine", "record=by-name").await;
    rig.says::<DataRevision>("one", "record=by-name").await;
    let by_name = json!({"metadata": {"annotations": {"copies.windvane.dev/record": "by-name"}}});
    rig.patch::<DataImage>("shop", by_name.clone()).await;
    rig.patch::<DataContainer>("mine", by_name.clone()).await;
    rig.patch::<DataRevision>("one", by_name).await;
    backup::all_ready(&rig, without_reset).await;
    rig.condition::<DataReset>("loaded", "Stalled", "DataNotFound").await;
    assert_eq!(client.notes_once_back("mine").await, "a kept");

    // In a pool that only 0.1.0 has written to, nothing tells whose each subvolume is.
    backup::lose(&rig, &old_backup).await;
    rig.in_pool("stored", "rm records/*").await.unwrap();
    for object in &old_backup {
        object.create(&rig).await;
    }
    rig.condition::<DataImage>("shop", "Stalled", "DataNotFound").await;
    rig.condition::<DataContainer>("mine", "Stalled", "DataNotFound").await;
    rig.condition::<DataRevision>("one", "Stalled", "DataNotFound").await;
    rig.says::<DataReset>("loaded", "DataContainer mine").await;
    for object in &old_backup {
        object.delete(&rig, Default::default()).await;
        object.gone(&rig).await;
    }
    rig.until::<DataPool>("stored", |pool| unreferenced(pool).len() == 3).await;
    assert_eq!(rig.subvolumes("stored").await, subvolumes);

    let empty = "/sbin/btrfs subvolume delete snapshots/* volumes/*/live; rm -r volumes/*";
    rig.in_pool("stored", empty).await.unwrap();
    rig.remove::<DataPool>("stored").await;
}

async fn restore(rig: &Rig, saved: &[SavedObject]) {
    backup::lose(rig, saved).await;
    for object in saved {
        object.create(rig).await;
    }
}

/// Creates a paused object of each kind with the status that 0.1.0 stored, and gives each the subvolume that 0.1.0
/// would have named by its UID. Returns a backup of these objects, as it would have been taken with 0.1.0.
async fn store_objects(rig: &Rig, client: &Client<'_>) -> Vec<SavedObject> {
    let sample = stored::read(Path::new(RELEASE).join("status.json"));
    let pool = &sample["pool"];
    let contents = &sample["image"]["contents"];

    let spec = json!({"engine": "valkey", "pool": "stored", "source": {"script": client.script("rebuilt")}});
    let image = store::<DataImage>(rig, "shop", spec, json!({"pool": pool, "contents": contents})).await;
    let mut origin = sample["image"].clone();
    origin["uid"] = json!(image);
    origin["namespace"] = json!(rig.namespace());
    let status = json!({"pool": pool, "image": origin, "epoch": 1, "operation": null, "revision": null});
    let copy = store::<DataContainer>(rig, "mine", json!({"image": "shop"}), status).await;
    let status = json!({"pool": pool, "contents": contents, "containerUid": copy, "parent": null});
    let save = store::<DataRevision>(rig, "one", json!({"container": "mine", "note": "first"}), status).await;
    store::<DataReset>(rig, "loaded", json!({"container": "mine"}), json!({"containerUid": copy})).await;

    let script = format!(
        "mv snapshots/{sample} snapshots/{image}; mkdir volumes/{copy}; cp agent volumes/{copy}/
        /sbin/btrfs subvolume snapshot snapshots/{image} volumes/{copy}/live
        /sbin/btrfs subvolume snapshot -r volumes/{copy}/live snapshots/{save}",
        sample = sample["image"]["uid"].as_str().unwrap(),
    );
    rig.in_pool("stored", &script).await.unwrap();

    let mut saved = backup::save_all(rig).await;
    saved.retain(|saved| saved.object.namespace().is_some());
    for saved in &mut saved {
        saved.object.metadata.annotations = None;
    }
    saved
}

/// Creates a paused object with the finalizers and the status of the stored sample of its kind, and then merges
/// `changes` into that status. Returns the object's UID.
async fn store<K: Managed>(rig: &Rig, name: &str, spec: Value, changes: Value) -> String {
    let mut sample = stored::read(format!("{OBJECTS}/{}.json", K::crd_name()));
    let finalizers = sample["metadata"]["finalizers"].as_array().cloned().unwrap_or_default();
    let metadata =
        json!({"name": name, "annotations": {PAUSED_ANNOTATION: "true"}, "finalizers": finalizers});
    let object = rig.try_apply::<K>(&json!({"metadata": metadata, "spec": spec})).await.unwrap();
    // Without the stored conditions, the object is Ready only once this release has reconciled it.
    sample["status"].as_object_mut().unwrap().remove("conditions");
    rig.patch_status::<K>(name, sample["status"].take()).await;
    rig.patch_status::<K>(name, changes).await;
    object.uid().unwrap()
}
