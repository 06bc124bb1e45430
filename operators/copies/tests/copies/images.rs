//! Where images come from, who may have them, and what keeps them.

use copies_api::{DataContainer, DataImage, DataReset, DataRevision, Engine};
use stateful_rig::Inside;
use windvane::{k8s_openapi::api::core::v1::PersistentVolume, prelude::*};
use windvane_stateful::object_store::ObjectStoreExt;
use windvane_test::json;

use crate::{client::Client, rig::Rig};

async fn upload(rig: &Rig, key: &'static str, text: String) {
    let ((_, bucket), inside) = (rig.bucket().await, Inside::new(rig));
    inside.spawn(async move { bucket.put(&key.into(), text.into()).await }).await.unwrap().unwrap();
}

#[tokio::test]
#[ignore = "the long run"]
async fn an_image_comes_from_nothing_a_config_map_s3_or_a_live_database() {
    let Some(rig) = Rig::new().await else { return };
    let client = Client::new(&rig, Engine::Postgresql).await;
    let image = async |name: &str, source| {
        rig.make::<DataImage>(name, json!({"engine": "postgresql", "source": source})).await;
        rig.copy(name, name).await;
    };
    image("empty", json!(null)).await;
    assert_eq!(client.ask("empty", "select count(*) from pg_stat_user_tables").await.unwrap(), "0");

    let owned = "create role \"Shop Owner\"; alter table notes owner to \"Shop Owner\";";
    let windows = format!("\u{feff}{}\r\n{owned}\r\n", client.insert("é"));
    rig.apply(build::config_map(
        "scripts",
        [("2.sql", &*windows), ("1.sql", &client.script("a")), ("README.md", "# no")],
    ))
    .await;
    image("scripted", json!({"configMap": "scripts"})).await;
    assert_eq!(client.notes("scripted").await, "a é");

    // A copy's binding is as good as any.
    client.write("scripted", "b").await;
    image("live", json!({"live": {"bindingSecret": "scripted-binding"}})).await;
    assert_eq!(client.notes("live").await, "a b é");
    let owner = client.ask("live", "select tableowner from pg_tables where tablename = 'notes'").await;
    assert_eq!(owner.unwrap(), "Shop Owner");

    let (bucket, sql) =
        (rig.s3().await, client.shell("live", None, "", r#"pg_dumpall --dbname "$uri""#).await);
    upload(&rig, "files/nightly/all.sql", sql.unwrap()).await;
    image("stored", json!({"dump": {"from": bucket, "path": "nightly"}})).await;
    assert_eq!(client.notes("stored").await, "a b é");
    let source = client.binding("live").await;
    let refusal = client.notes_as("stored", Some(["postgres", source.text("password").unwrap()])).await;
    assert!(refusal.unwrap_err().contains("password authentication failed"));

    let absent = json!({"engine": "postgresql", "source": {"dump": {"from": bucket, "path": "weekly"}}});
    rig.make::<DataImage>("absent", absent).await;
    assert!(rig.condition::<DataImage>("absent", "Stalled", "BuildFailed").await.contains("weekly"));
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_tag_moves_only_named_namespaces_get_copies_and_what_is_needed_stays() {
    let Some(rig) = Rig::new().await else { return };
    let client = Client::new(&rig, Engine::Valkey).await;
    let image =
        |note| json!({"engine": "valkey", "tags": ["latest"], "source": {"script": client.script(note)}});
    rig.made::<DataImage>("monday", image("monday")).await;
    rig.copy("old", "latest").await;
    rig.made::<DataImage>("tuesday", image("tuesday")).await;
    rig.copy("new", "latest").await;
    rig.reset("old", None).await;
    assert_eq!([client.notes("old").await, client.notes("new").await], ["monday", "tuesday"]);

    let other = &*rig.add_namespace("other").await;
    let spec = json!({"image": format!("{}/tuesday", rig.namespace())});
    let theirs = json!({"metadata": {"name": "theirs", "namespace": other}, "spec": spec});
    rig.try_apply::<DataContainer>(&theirs).await.unwrap();
    rig.says::<DataContainer>((other, "theirs"), "shares no DataImage tuesday").await;
    rig.patch::<DataImage>("tuesday", json!({"spec": {"sharedWith": [other]}})).await;
    rig.ready::<DataContainer>((other, "theirs")).await;

    rig.save("old", "one").await;
    rig.make::<DataReset>("stray", json!({"container": "new", "revision": "one"})).await;
    assert!(
        rig.condition::<DataReset>("stray", "Stalled", "Refused").await.contains("no saved revision one")
    );
    rig.delete::<DataRevision>("one").await;
    rig.says::<DataRevision>("one", "it stays until DataContainer old").await;
    rig.delete::<DataImage>("monday").await;
    rig.says::<DataImage>("monday", "it stays while DataContainer old needs it").await;
    client.destroy("old").await;
    rig.reset("old", None).await;
    assert_eq!(client.notes("old").await, "monday");
    rig.save("old", "two").await;
    rig.gone::<DataRevision>("one").await;

    rig.delete::<DataImage>("tuesday").await;
    rig.delete::<DataContainer>("old").await;
    rig.remove::<DataContainer>("new").await;
    rig.says::<DataImage>("tuesday", "a copy in another namespace").await;
    rig.delete::<Namespace>(other).await;
    rig.gone::<DataImage>("monday").await;
    rig.gone::<DataImage>("tuesday").await;
    rig.assert_no_leak().await;
    rig.eventually("all that they had to go", async || {
        let volumes = rig.list::<PersistentVolume>().await;
        let mut claims = volumes.iter().filter_map(|it| it.spec.as_ref()?.claim_ref.clone());
        claims.all(|it| it.namespace.as_deref() != Some(rig.namespace()) || it.name.unwrap() == "dumps")
            && rig.list::<Service>().await.is_empty()
            && rig.list::<Secret>().await.is_empty()
    })
    .await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn postgresql_keeps_unlogged_rows_and_no_tie_to_another_server() {
    let Some(rig) = Rig::new().await else { return };
    let client = Client::new(&rig, Engine::Postgresql).await;
    let dump = "-- PostgreSQL database cluster dump
CREATE ROLE boss;
CREATE ROLE postgres;
ALTER ROLE postgres WITH NOSUPERUSER LOGIN;
GRANT pg_monitor TO postgres WITH INHERIT TRUE GRANTED BY boss;
create unlogged table notes as select 'a' as note;
create foreign data wrapper far; create server production foreign data wrapper far;
create user mapping for public server production options (user 'me', password 'of-production');
create subscription feed connection 'host=/none password=of-production' publication orders with (connect = false);";
    let image = json!({"engine": "postgresql", "source": {"script": dump}, "mask": {"script": "select"}});
    rig.make::<DataImage>("shop", image).await;
    rig.made::<DataContainer>("mine", json!({"image": "shop", "settings": {"wal_level": "logical"}})).await;
    assert!(!rig.holds("shop", "of-production").await);
    client.write("mine", "b").await;
    client.ask("mine", "select pg_create_logical_replication_slot('feed', 'pgoutput')").await.unwrap();
    rig.save("mine", "one").await;
    client.destroy("mine").await;

    // A save that cannot be flushed holds up no reset, and nor does a subvolume that cannot be deleted.
    let uid = rig.exists::<DataContainer>("mine").await.uid().unwrap();
    let nest = format!(
        "cd volumes/{uid}/live/own; btrfs subvolume create x; touch x/y; btrfs property set x ro true"
    );
    rig.in_pool("default", &nest).await.unwrap();
    client.ask("mine", "drop database postgres").await.unwrap();
    rig.save("mine", "broken").await;
    rig.reset("mine", Some("one")).await;
    assert_eq!(client.notes("mine").await, "a b");
    rig.make::<DataImage>("grown", json!({"source": {"revision": "one"}})).await;
    rig.copy("theirs", "grown").await;
    assert_eq!(client.notes("theirs").await, "a b");
    rig.assert_no_leak().await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn a_mask_reaches_mysqls_data_whatever_accounts_its_dump_has_and_mongodbs_or_fails() {
    let Some(rig) = Rig::new().await else { return };
    let client = Client::new(&rig, Engine::Mysql).await;
    let dump = "create table hidden (note text); insert into hidden values ('private');
        create definer = 'it''s'@'%' view notes as select * from hidden;
        delete from mysql.user where user = 'windvane'; delete from mysql.global_grants where user = 'windvane';";
    let mask = json!({"script": "update notes set note = 'a'"});
    rig.make::<DataImage>("shop", json!({"engine": "mysql", "source": {"script": dump}, "mask": mask})).await;
    rig.copy("mine", "shop").await;
    assert_eq!(client.notes("mine").await, "a");

    rig.load("mongodb");
    let source = json!({"script": "db.getSiblingDB('shop').notes.insertOne({})"});
    let image = json!({"engine": "mongodb", "source": source, "mask": {"script": "db.notes.deleteMany({})"}});
    rig.make::<DataImage>("missed", image).await;
    assert!(
        rig.condition::<DataImage>("missed", "Stalled", "BuildFailed").await.contains("the data is in shop")
    );
}
