//! One suite, for each engine.

use copies_api::{DataContainer, DataImage, DataRevision, Engine, tunnel::Entrance};
use windvane::{prelude::*, serde_json};
use windvane_stateful::pods::PodReading;
use windvane_test::json;

use crate::{
    client::{Client, OLD_USER},
    rig::{POOLS_NODE, Rig},
};

/// No compression changes it.
const PERSONAL: &str = "q7Zk2Xw9Rb4Mv8Jt3Ph6";

async fn suite(engine: Engine) {
    let Some(rig) = Rig::new().await else { return };
    let client = Client::on(POOLS_NODE, &rig, engine).await;
    saves_and_branches(&rig, &client).await;
    needs_tls_except_on_loopback(&rig, &client).await;
    masks(&rig, &client).await;
    loads_its_own_dump(&rig, &client).await;
    takes_settings_and_credentials(&rig, &client).await;
    fails_with_the_engines_message(&rig, &client).await;
    rig.assert_no_leak().await;
}

async fn saves_and_branches(rig: &Rig, client: &Client<'_>) {
    let script = client.script("a") + &client.add_old_user();
    rig.make::<DataImage>("shop", json!({"engine": client.engine, "source": {"script": script}})).await;
    tokio::join!(rig.copy("mine", "shop"), rig.copy("yours", "shop"));
    let door = async || {
        let address = rig.exists::<Service>("mine").await.spec.unwrap().cluster_ip;
        (address, client.binding("mine").await.text("uri").unwrap().to_owned())
    };
    let first_door = door().await;

    client.write("mine", "b").await;
    let unshared = rig.unshared_bytes("mine").await;
    // What Valkey has written fits in the metadata, which btrfs does not count.
    let least = u64::from(client.engine != Engine::Valkey);
    assert!((least..32 << 20).contains(&unshared), "a new copy takes {unshared} bytes");
    rig.save("mine", "one").await;
    client.destroy("mine").await;
    assert_eq!(client.notes("mine").await, "");
    rig.reset("mine", None).await;
    assert_eq!(client.notes("mine").await, "a b");

    client.write("mine", "c").await;
    client.ask("mine", &client.add_old_user().replace(OLD_USER, "later")).await.unwrap();
    assert_eq!(client.notes_as("mine", Some(["later", "of-the-source"])).await.unwrap(), "a b c");
    let two = rig.save("mine", "two").await;
    assert_eq!(two.status.unwrap().fields.parent.unwrap().name, "one");
    rig.reset("mine", Some("one")).await;
    assert_eq!(client.notes("mine").await, "a b");
    assert_eq!(door().await, first_door);

    rig.make::<DataImage>("grown", json!({"source": {"revision": "two"}})).await;
    rig.copy("theirs", "grown").await;
    for copy in ["mine", "yours", "theirs"] {
        client.write(copy, copy).await;
    }
    assert_eq!(client.notes("mine").await, "a b mine");
    assert_eq!(client.notes("yours").await, "a yours");
    assert_eq!(client.notes("theirs").await, "a b c theirs");

    let parents = client.binding("mine").await;
    let parents = ["username", "password"].map(|key| parents.text(key).unwrap());
    for login in [parents, [OLD_USER, "of-the-source"], ["later", "of-the-source"], [parents[0], ""]] {
        let refusal = client.notes_as("theirs", Some(login)).await.unwrap_err().to_lowercase();
        assert!(["password", "auth", "denied"].iter().any(|word| refusal.contains(word)), "{refusal}");
    }

    // An image needs neither the revision nor the copy that it came from.
    tokio::join!(rig.remove::<DataContainer>("mine"), rig.remove::<DataContainer>("yours"));
    assert!(rig.list::<DataRevision>().await.is_empty());
    rig.reset("theirs", None).await;
    assert_eq!(client.notes("theirs").await, "a b c");
}

async fn needs_tls_except_on_loopback(rig: &Rig, client: &Client<'_>) {
    let pod = rig.exists::<Pod>(rig.pod_of("theirs").await).await;
    let in_pod = async |command: &[&str]| rig.exec(rig.namespace(), &pod.name_any(), command).await.unwrap();
    let entrance: Entrance =
        serde_json::from_str(&in_pod(&["sh", "-c", "sleep 1 | nc 127.0.0.1 7471"]).await).unwrap();
    let binding = client.binding("theirs").await;
    let script = |host: &str, port: &str| {
        let url = entrance.url.replace("127.0.0.1:{port}", &format!("{host}:{port}"));
        let password = binding.text("password").unwrap();
        match client.engine {
            Engine::Postgresql => format!("psql '{url}' -c 'select note from notes'"),
            Engine::Mysql => format!(
                "mysql -h{host} -P{port} -uroot -p{password} --ssl-mode=DISABLED --get-server-public-key \
                 -e 'select note from app.notes'"
            ),
            Engine::Mongodb => format!(
                "HOME=/tmp mongosh '{url}&serverSelectionTimeoutMS=5000' --quiet --eval 'db.notes.distinct(\"_id\")'"
            ),
            Engine::Valkey => format!("valkey-cli -e -u '{url}' smembers notes"),
        }
    };
    let plain_port = entrance.port.to_string();
    in_pod(&["sh", "-c", &script("127.0.0.1", &plain_port)]).await;
    for port in [&plain_port, binding.text("port").unwrap()] {
        let from_outside = script(&pod.address().unwrap().to_string(), port);
        assert!(client.shell("theirs", None, "", &from_outside).await.is_err(), "{port} needs no TLS");
    }
}

async fn masks(rig: &Rig, client: &Client<'_>) {
    let source = json!({"script": client.script("a") + &client.insert(PERSONAL)});
    let mask = json!({"script": format!("{}\n{}", client.erase(PERSONAL), client.insert("nobody"))});
    rig.make::<DataImage>("open", json!({"engine": client.engine, "source": source})).await;
    rig.made::<DataImage>("masked", json!({"engine": client.engine, "source": source, "mask": mask})).await;
    rig.ready::<DataImage>("open").await;
    assert!(rig.holds("open", PERSONAL).await && !rig.holds("masked", PERSONAL).await);
    rig.copy("safe", "masked").await;
    assert_eq!(client.notes("safe").await, "a nobody");
    rig.delete::<DataContainer>("safe").await;
}

async fn loads_its_own_dump(rig: &Rig, client: &Client<'_>) {
    client.dump("theirs").await;
    let dump = json!({"from": {"volume": {"claimName": "dumps"}}, "path": "all"});
    rig.make::<DataImage>("dumped", json!({"engine": client.engine, "source": {"dump": dump}})).await;
    rig.copy("loaded", "dumped").await;
    assert_eq!(client.notes("loaded").await, "a b c");
}

async fn takes_settings_and_credentials(rig: &Rig, client: &Client<'_>) {
    let (setting, question) = match client.engine {
        Engine::Postgresql => ("max_connections", "show max_connections"),
        Engine::Mysql => ("max_connections", "select @@max_connections"),
        Engine::Mongodb => ("slowms", "db.getProfilingStatus().slowms"),
        Engine::Valkey => ("maxclients", "CONFIG GET maxclients"),
    };
    let resources = json!({"requests": {"memory": "2Gi"}, "limits": {"memory": "1Gi"}});
    rig.patch::<DataContainer>("loaded", json!({"spec": {"resources": resources}})).await;
    rig.says::<DataContainer>("loaded", "the API server would refuse").await;
    assert_eq!(client.notes("loaded").await, "a b c");

    let spec = json!({"resources": null, "settings": {setting: "xyz"}});
    rig.patch::<DataContainer>("loaded", json!({"spec": spec})).await;
    let message = rig.condition::<DataContainer>("loaded", "Reconciling", "EngineFailed").await;
    assert!(message.contains("xyz") || message.contains(setting), "{message}");

    rig.apply(build::secret("given", [("username", "boss\n"), ("password", "a'b\"c\\d@e/%41 $é\n")])).await;
    let spec = json!({"settings": {setting: "77"}, "credentialsSecret": "given"});
    rig.patch::<DataContainer>("loaded", json!({"spec": spec})).await;
    rig.ready::<DataContainer>("loaded").await;
    assert_eq!(client.binding("loaded").await.text("username").unwrap(), "boss");
    assert!(client.ask("loaded", question).await.unwrap().ends_with("77"));
    assert_eq!(client.notes("loaded").await, "a b c");
}

async fn fails_with_the_engines_message(rig: &Rig, client: &Client<'_>) {
    let script = client.script("a") + "mistyped;\n" + &client.insert("b");
    rig.make::<DataImage>("broken", json!({"engine": client.engine, "source": {"script": script}})).await;
    let message = rig.condition::<DataImage>("broken", "Stalled", "BuildFailed").await;
    assert!(message.contains("mistyped"), "{message}");
    rig.until::<DataImage>("broken", |image| image.status.as_ref().unwrap().pod.is_none()).await;
}

#[tokio::test]
async fn postgresql() {
    suite(Engine::Postgresql).await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn mysql() {
    suite(Engine::Mysql).await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn mongodb() {
    suite(Engine::Mongodb).await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn valkey() {
    suite(Engine::Valkey).await;
}
