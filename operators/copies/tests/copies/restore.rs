//! Objects that a backup tool re-creates find their data, or fail and say so.

use copies_api::{DataContainer, DataImage, DataPool, DataReset, DataRevision, Engine};
use windvane::{Clock, PAUSED_ANNOTATION, prelude::*};
use windvane_test::json;

use crate::{
    backup::{self, SavedObject},
    client::Client,
    rig::Rig,
};

/// Creates an image, and a copy `mine` with the saves `one` (a b) and `two` (a b c). The DataReset `loaded` has
/// loaded `one`, and the copy has been written to since: it holds `a b unsaved`.
pub async fn create_history(rig: &Rig, client: &Client<'_>) {
    let source = json!({"configMap": "scripts"});
    rig.apply(build::config_map("scripts", [("1", client.script("a"))])).await;
    rig.make::<DataImage>("shop", json!({"engine": "valkey", "tags": ["latest"], "source": source})).await;
    rig.made::<DataContainer>("mine", json!({"image": "latest", "lifetime": "8h"})).await;
    // An image that is built a second time has other contents.
    rig.apply(build::config_map("scripts", [("1", client.script("rebuilt"))])).await;
    client.write("mine", "b").await;
    rig.made::<DataRevision>("one", json!({"container": "mine", "note": "with b"})).await;
    client.write("mine", "c").await;
    rig.save("mine", "two").await;
    rig.made::<DataReset>("loaded", json!({"container": "mine", "revision": "one"})).await;
    client.write("mine", "unsaved").await;
}

/// Checks the data of all that [`create_history`] has created, and leaves `mine` at the save `two`.
pub async fn assert_history(rig: &Rig, client: &Client<'_>) {
    assert_eq!(client.notes_once_back("mine").await, "a b unsaved");
    rig.reset("mine", None).await;
    assert_eq!(client.notes("mine").await, "a b");
    rig.made::<DataReset>("afresh", json!({"container": "mine", "toImage": true})).await;
    assert_eq!(client.notes("mine").await, "a");
    rig.remove::<DataReset>("afresh").await;
    rig.reset("mine", Some("two")).await;
    assert_eq!(client.notes("mine").await, "a b c");
}

/// What a user has been told of `mine` and its save `two`.
pub async fn reported_facts(rig: &Rig, client: &Client<'_>) -> windvane::serde_json::Value {
    let copy = rig.exists::<DataContainer>("mine").await.status.unwrap().fields;
    let save = rig.exists::<DataRevision>("two").await.status.unwrap().fields;
    json!({
        "uri": client.binding("mine").await.text("uri").unwrap(),
        "copy": [json!(copy.expires_at), json!(copy.image), json!(copy.pool), json!(copy.revision)],
        "save": [json!(save.saved_at), json!(save.parent), json!(save.contents)],
    })
}

#[tokio::test]
async fn restored_objects_find_their_data_and_no_other() {
    let Some(rig) = Rig::new().await else { return };
    let client = Client::new(&rig, Engine::Valkey).await;
    create_history(&rig, &client).await;
    // The tag moves to this image, which is restored before `shop` and is still the newer one.
    let newer = json!({"engine": "valkey", "tags": ["latest"], "source": {"revision": "two"}});
    rig.made::<DataImage>("tuesday", newer).await;
    rig.assert_no_leak().await;
    let facts = reported_facts(&rig, &client).await;
    let subvolumes = rig.subvolumes("default").await;

    let saved = backup::save_all(&rig).await;
    backup::lose(&rig, &saved).await;
    for object in saved.iter().rev() {
        object.create(&rig).await;
    }
    backup::all_ready(&rig, &saved).await;
    assert_eq!(rig.subvolumes("default").await, subvolumes);
    assert_eq!(reported_facts(&rig, &client).await, facts);

    // This time the pods, the PVCs and the Secrets are restored too, and the operator starts afterwards.
    rig.operator.borrow_mut().kill();
    rig.back_up()
        .also_in(&rig.pools)
        .object::<DataPool>("default")
        .without_managed_fields()
        .and_restore()
        .await;
    rig.operator.borrow_mut().restart();
    backup::all_ready(&rig, &saved).await;
    assert_eq!(rig.subvolumes("default").await, subvolumes);
    assert_eq!(reported_facts(&rig, &client).await, facts);

    copies_of_the_yaml_get_no_data_of_the_original(&rig, &client, &saved).await;
    assert_eq!(rig.subvolumes("default").await, subvolumes);
    assert_history(&rig, &client).await;
    objects_whose_data_was_deleted_fail(&rig, &client, &saved).await;
    rig.assert_no_leak().await;
}

async fn copies_of_the_yaml_get_no_data_of_the_original(
    rig: &Rig,
    client: &Client<'_>,
    saved: &[SavedObject],
) {
    let mut twin = backup::find(saved, "mine");
    twin.object.metadata.name = Some("twin".into());
    twin.create(rig).await;
    let status = rig.ready::<DataContainer>("twin").await.status.unwrap().fields;
    assert_eq!(status.image.unwrap().name, "tuesday");
    assert_eq!(client.notes("twin").await, "a b c");
    rig.remove::<DataContainer>("twin").await;

    // In another namespace, the annotation gives no access even if its user corrects the namespace in it.
    let other = rig.add_namespace("other").await;
    for is_corrected in [false, true] {
        let mut moved = backup::find(saved, "shop");
        moved.object.metadata.namespace = Some(other.clone());
        for value in moved.object.annotations_mut().values_mut().filter(|_| is_corrected) {
            *value = value.replace(rig.namespace(), &other);
        }
        moved.create(rig).await;
        rig.condition::<DataImage>((&*other, "shop"), "Stalled", "DataNotFound").await;
        moved.delete(rig, Default::default()).await;
        moved.gone(rig).await;
    }
}

async fn objects_whose_data_was_deleted_fail(rig: &Rig, client: &Client<'_>, saved: &[SavedObject]) {
    client.write("mine", "d").await;
    rig.remove::<DataRevision>("one").await;
    rig.remove::<DataReset>("loaded").await;
    backup::find(saved, "one").create(rig).await;
    backup::find(saved, "loaded").create(rig).await;
    let message = rig.condition::<DataRevision>("one", "Stalled", "DataNotFound").await;
    assert!(message.contains("DataPool default"), "{message}");
    rig.condition::<DataReset>("loaded", "Stalled", "DataNotFound").await;
    assert_eq!(client.notes("mine").await, "a b c d");

    // A new object of the same name is a new save, and the failed DataReset does not hold it up.
    rig.remove::<DataRevision>("one").await;
    backup::find(saved, "one").manifest().create(rig).await;
    rig.ready::<DataRevision>("one").await;
    client.destroy("mine").await;
    rig.reset("mine", Some("one")).await;
    assert_eq!(client.notes("mine").await, "a b c d");
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_backup_that_is_older_than_the_pool_repeats_no_request_and_keeps_the_lifetime() {
    let clock = Clock::default();
    let Some(rig) = Rig::without_pool(&clock).await else { return };
    let client = Client::new(&rig, Engine::Valkey).await;
    rig.make::<DataPool>("default", json!({"size": "2Gi"})).await;
    create_history(&rig, &client).await;

    // The backup has a DataReset that is still waiting for its turn.
    let pause = |paused: Option<&str>| json!({"metadata": {"annotations": {PAUSED_ANNOTATION: paused}}});
    rig.patch::<DataContainer>("mine", pause(Some("true"))).await;
    rig.condition::<DataContainer>("mine", "Paused", "Paused").await;
    rig.make::<DataReset>("pending", json!({"container": "mine", "revision": "two"})).await;
    rig.until::<DataReset>("pending", |reset| json!(reset.status)["containerUid"].is_string()).await;
    let mut saved = backup::save_all(&rig).await;
    for saved in &mut saved {
        saved.object.annotations_mut().remove(PAUSED_ANNOTATION);
    }
    rig.patch::<DataContainer>("mine", pause(None)).await;
    rig.ready::<DataReset>("pending").await;
    client.write("mine", "d").await;
    rig.save("mine", "three").await;
    client.write("mine", "e").await;

    backup::lose(&rig, &backup::save_all(&rig).await).await;
    for object in &saved {
        object.create(&rig).await;
    }
    backup::all_ready(&rig, &saved).await;
    assert_eq!(client.notes_once_back("mine").await, "a b c d e");
    let pool = rig.until::<DataPool>("default", |pool| json!(pool.status)["unreferenced"].is_array()).await;
    assert_eq!(json!(pool.status)["unreferenced"][0]["name"], "three");
    rig.reset("mine", None).await;
    assert_eq!(client.notes("mine").await, "a b c d");

    // A save that is newer than the backup is taken back by its name.
    client.destroy("mine").await;
    rig.save("mine", "three").await;
    rig.reset("mine", Some("three")).await;
    assert_eq!(client.notes("mine").await, "a b c d");

    clock.advance(Duration::from_secs(8 * 3600));
    rig.gone::<DataContainer>("mine").await;
    rig.assert_no_leak().await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_restored_pool_whose_disk_is_empty_is_not_formatted() {
    let Some(rig) = Rig::new().await else { return };
    let client = Client::new(&rig, Engine::Valkey).await;
    create_history(&rig, &client).await;
    let saved = backup::save_all(&rig).await;
    rig.remove::<DataContainer>("mine").await;
    rig.remove::<DataImage>("shop").await;
    rig.remove::<DataPool>("default").await;
    rig.gone::<PersistentVolumeClaim>((&*rig.pools, "pool-default")).await;

    for object in &saved {
        object.create(&rig).await;
    }
    rig.says::<DataPool>("default", "pool-default, which holds its data, does not exist").await;
    let mut empty = build::volume_claim("pool-default", "4Gi");
    empty.metadata.namespace = Some(rig.pools.clone());
    empty
        .annotations_mut()
        .insert(windvane::PARENT_ANNOTATION.into(), "copies.windvane.dev/DataPool//default".into());
    rig.apply(empty).await;
    rig.says::<DataPool>("default", "does not hold this pool's data").await;
    rig.says::<DataRevision>("one", "does not hold this pool's data").await;

    // A new pool of that name has none of the data.
    rig.remove::<DataPool>("default").await;
    rig.made::<DataPool>("default", json!({"size": "1Gi"})).await;
    rig.condition::<DataImage>("shop", "Stalled", "DataNotFound").await;
    rig.condition::<DataContainer>("mine", "Stalled", "DataNotFound").await;
    rig.condition::<DataRevision>("one", "Stalled", "DataNotFound").await;
    rig.condition::<DataReset>("loaded", "Stalled", "DataNotFound").await;
    assert!(rig.subvolumes("default").await.is_empty());
}
