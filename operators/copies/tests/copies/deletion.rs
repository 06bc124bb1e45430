//! Deleting with `--cascade=orphan` and with `--cascade=foreground`.

use std::collections::BTreeSet;

use copies_api::{DataImage, DataPool, DataReset, DataRevision, Engine};
use windvane::{
    k8s_openapi::api::core::v1::PersistentVolume, kube::api::DeleteParams, prelude::*, serde_json::Value,
};
use windvane_test::json;

use crate::{
    backup::{self, SavedObject},
    client::Client,
    restore::{assert_history, create_history, reported_facts},
    rig::Rig,
};

#[tokio::test]
async fn orphaned_data_is_taken_back_and_foreground_deletion_keeps_the_order() {
    let Some(rig) = Rig::new().await else { return };
    let client = Client::new(&rig, Engine::Valkey).await;
    create_history(&rig, &client).await;
    rig.assert_no_leak().await;
    let manifests = Vec::from_iter(backup::save_all(&rig).await.iter().map(SavedObject::manifest));
    let facts = reported_facts(&rig, &client).await;
    let subvolumes = rig.subvolumes("default").await;
    let children = children_of_the_copy(&rig).await;

    // The saves outlive their copy, and then the pool reports all four subvolumes.
    let (pool, others) = manifests.split_first().unwrap();
    for object in others {
        object.delete(&rig, DeleteParams::orphan()).await;
        object.gone(&rig).await;
    }
    assert_eq!(rig.subvolumes("default").await, subvolumes);
    let reported = rig.until::<DataPool>("default", |pool| unreferenced(pool).len() == 4).await;
    let names =
        BTreeSet::from_iter(unreferenced(&reported).into_iter().map(|entry| entry["name"].to_string()));
    assert_eq!(names, ["mine", "one", "shop", "two"].map(|name| json!(name).to_string()).into());
    rig.event_of_pool("UnreferencedSubvolumes").await;

    pool.delete(&rig, DeleteParams::orphan()).await;
    pool.gone(&rig).await;
    for object in manifests.iter().rev() {
        object.create(&rig).await;
    }
    backup::all_ready(&rig, &manifests).await;
    assert_eq!(rig.subvolumes("default").await, subvolumes);
    assert_eq!(reported_facts(&rig, &client).await, facts);
    assert_eq!(children_of_the_copy(&rig).await, children);
    assert!(unreferenced(&rig.ready::<DataPool>("default").await).is_empty());
    assert_history(&rig, &client).await;

    // The pool, the image and the current save wait for the copy, which goes on working.
    for name in ["default", "shop", "two"] {
        backup::find(&manifests, name).delete(&rig, DeleteParams::foreground()).await;
    }
    rig.says::<DataPool>("default", "it still has images or copies").await;
    rig.says::<DataImage>("shop", "it stays while DataContainer mine needs it").await;
    rig.says::<DataRevision>("two", "it stays until DataContainer mine").await;
    client.destroy("mine").await;
    rig.reset("mine", None).await;
    assert_eq!(client.notes("mine").await, "a b c");

    backup::find(&manifests, "mine").delete(&rig, DeleteParams::foreground()).await;
    for object in &manifests {
        object.gone(&rig).await;
    }
    rig.gone::<PersistentVolumeClaim>((&*rig.pools, "pool-default")).await;
    rig.eventually("the children to be deleted", async || children_of_the_copy(&rig).await.is_empty()).await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn an_object_that_asks_for_other_data_takes_over_no_orphan() {
    let Some(rig) = Rig::new().await else { return };
    let client = Client::new(&rig, Engine::Valkey).await;
    create_history(&rig, &client).await;
    let saved = backup::save_all(&rig).await;
    let orphan = async |name: &str| {
        backup::find(&saved, name).delete(&rig, DeleteParams::orphan()).await;
        backup::find(&saved, name).gone(&rig).await;
    };

    // A save with another note is a new save, and so is one that `windvane db save` has marked as new.
    orphan("two").await;
    rig.made::<DataRevision>("two", json!({"container": "mine", "note": "another"})).await;
    rig.remove::<DataReset>("loaded").await;
    rig.reset("mine", Some("two")).await;
    assert_eq!(client.notes("mine").await, "a b unsaved");
    orphan("one").await;
    let mut marked = backup::find(&saved, "one").manifest();
    marked.object.annotations_mut().insert("copies.windvane.dev/record".into(), "new".into());
    marked.create(&rig).await;
    rig.ready::<DataRevision>("one").await;
    rig.reset("mine", Some("one")).await;
    assert_eq!(client.notes("mine").await, "a b unsaved");

    // An orphaned copy does not hold its image. A reset to that image is refused before any data is replaced.
    orphan("mine").await;
    rig.remove::<DataImage>("shop").await;
    backup::find(&saved, "mine").manifest().create(&rig).await;
    rig.make::<DataReset>("afresh", json!({"container": "mine", "toImage": true})).await;
    let message = rig.condition::<DataReset>("afresh", "Stalled", "Refused").await;
    assert!(message.contains("DataImage shop"), "{message}");
    assert_eq!(client.notes("mine").await, "a b unsaved");

    // An image that has gained a mask does not take over the unmasked data.
    let source = json!({"script": client.script("secret")});
    rig.made::<DataImage>("shop", json!({"engine": "valkey", "source": source})).await;
    orphan("shop").await;
    let mask = json!({"script": format!("{}\n{}", client.erase("secret"), client.insert("nobody"))});
    rig.make::<DataImage>("shop", json!({"engine": "valkey", "source": source, "mask": mask})).await;
    rig.copy("yours", "shop").await;
    assert_eq!(client.notes("yours").await, "nobody");
    rig.until::<DataPool>("default", |pool| unreferenced(pool).len() == 3).await;
}

pub fn unreferenced(pool: &DataPool) -> Vec<Value> {
    json!(pool.status)["unreferenced"].as_array().cloned().unwrap_or_default()
}

/// The UIDs of the pod, the PVC, the PersistentVolume, the Service and the Secrets of `mine`.
async fn children_of_the_copy(rig: &Rig) -> BTreeSet<String> {
    let parent = format!("copies.windvane.dev/DataContainer/{}/mine", rig.namespace());
    let lists = [
        json!(rig.list::<Pod>().await),
        json!(rig.list::<PersistentVolumeClaim>().await),
        json!(rig.list::<PersistentVolume>().await),
        json!(rig.list::<Service>().await),
        json!(rig.list::<Secret>().await),
    ];
    let objects = lists.iter().flat_map(|list| list.as_array().unwrap()).map(|object| &object["metadata"]);
    let children = objects.filter(|metadata| metadata["annotations"][windvane::PARENT_ANNOTATION] == parent);
    children.map(|metadata| metadata["uid"].to_string()).collect()
}
