//! What applications rely on: Zalando's own manifests, and the way across from another PostgreSQL.

use postgres_api::{Phase, Postgresql};
use windvane::{prelude::*, serde_json::Value};
use windvane_test::{BUSYBOX_IMAGE, json};

use crate::rig::{POSTGRES, Rig, manifest, message, secret_of};

/// One of Zalando's, where a copy lies beside the repository.
fn zalandos(name: &str) -> Option<Value> {
    let file = format!(
        "{}/../../../shared/manifests/zalando/{name}-postgres-manifest.yaml",
        env!("CARGO_MANIFEST_DIR")
    );
    Some(serde_saphyr::from_str(&std::fs::read_to_string(file).ok()?).unwrap())
}

#[tokio::test]
async fn the_minimal_manifest_gives_users_databases_and_services_and_odd_names_stay_names() {
    let Some(rig) = Rig::new().await else { return };
    let (name, users) =
        ("acid-minimal-cluster", json!({"zalando": ["superuser", "createdb"], "foo_user": []}));
    let like_it = manifest(
        name,
        json!({"users": users, "databases": {"foo": "zalando"}, "preparedDatabases": {"bar": {}}}),
    );
    rig.try_apply::<Postgresql>(&zalandos("minimal").unwrap_or(like_it)).await.unwrap();
    assert_eq!(rig.whole(name).await.phase, Some(Phase::Running));
    let facts = "select current_user, rolsuper, rolcreatedb, ssl, left(rolpassword, 13)
                 from pg_authid, pg_stat_ssl where rolname = current_user and pid = pg_backend_pid()";
    assert_eq!(rig.psql(name, "zalando", "dbname=foo", facts).await, "zalando|t|t|t|SCRAM-SHA-256");
    let on_replica = format!("dbname=foo host={name}-repl");
    assert_eq!(rig.psql(name, "foo_user", &on_replica, "select pg_is_in_recovery()").await, "t");
    assert!(
        rig.psql(name, "foo_user", "dbname=foo sslmode=disable", "select")
            .await
            .contains("pg_hba.conf rejects")
    );
    let labels = rig.exists::<Pod>(format!("{name}-0")).await.labels().clone();
    assert_eq!(
        ["application", "cluster-name", "spilo-role"].map(|label| &*labels[label]),
        ["spilo", name, "master"]
    );

    let prepared =
        json!({"bar": {"defaultUsers": true, "extensions": {"pgcrypto": "public"}, "schemas": {"data": {}}}});
    let databases = json!({"foo": null, "my-service-db": "foo_user", "it's \"x\"; --": "foo_user"});
    let password = "p'a\\s:s$(X) ü";
    rig.patch::<Secret>(secret_of(name, "foo_user"), json!({"stringData": {"password": password}})).await;
    rig.patch::<Postgresql>(
        name,
        json!({"spec": {"users": {"zalando": null}, "databases": databases, "preparedDatabases": prepared}}),
    )
    .await;
    rig.whole(name).await;
    assert_eq!(
        rig.psql(name, "foo_user", "dbname=my-service-db", "create table mine (); select 1").await,
        "1"
    );
    let owners = "select datname || ' ' || datdba::regrole from pg_database where oid > 16383 order by datname collate \"C\"";
    assert_eq!(
        rig.sql(name, owners).await,
        ["bar bar_owner", "foo zalando", "it's \"x\"; -- foo_user", "my-service-db foo_user"]
    );
    let make = "create table t as select length(public.digest('', 'sha1')) as n; select current_schema";
    assert_eq!(rig.psql(name, "bar_owner_user", "dbname=bar", make).await, "data");
    assert_eq!(
        rig.psql(name, "bar_writer_user", "dbname=bar", "update t set n = n + 1 returning n").await,
        "21"
    );
    let read = rig.psql(name, "bar_reader_user", "dbname=bar", "select n from t; delete from t").await;
    assert!(read.contains("21") && read.contains("permission denied"), "{read}");
}

#[tokio::test]
#[ignore = "takes a minute"]
async fn the_complete_manifest_is_told_just_what_stands_in_its_way() {
    let Some(complete) = zalandos("complete") else {
        return eprintln!("LEFT OUT: there is no copy of Zalando's manifests");
    };
    let Some(rig) = Rig::new().await else { return };
    let name = rig.try_apply::<Postgresql>(&complete).await.unwrap().name_any();
    let change = async |spec: Value| rig.patch::<Postgresql>(&name, json!({"spec": spec})).await;
    let unheeded = rig.finding(&name, "AllFieldsActedOn", "NotActedOn").await;
    let fields = "enableConnectionPooler, enableMasterPoolerLoadBalancer, enableReplicaConnectionPooler, \
                  enableReplicaPoolerLoadBalancer, patroni.failsafe_mode, patroni.loop_wait, patroni.retry_timeout, \
                  patroni.ttl, dockerImage";
    assert_eq!(unheeded, format!("accepted, and not acted on: {fields}"));

    // The lab has no registry, and the stand-in lacks the locale.
    rig.watch(&name, async |it| message(it).contains("busybox")).await;
    change(json!({"initContainers": [{"name": "date", "image": BUSYBOX_IMAGE, "command": ["date"]}]})).await;
    assert!(rig.complaint(&name, "CannotCreate").await.contains("en_US.UTF-8"));
    change(json!({"patroni": {"initdb": {"locale": "C"}}})).await;
    let lack = rig.complaint(&name, "CatalogIncomplete").await;
    assert_eq!(lack, "extension pg_partman of database bar: extension \"pg_partman\" is not available");
    change(json!({"preparedDatabases": {"bar": {"extensions": {"pg_partman": null}}}})).await;
    rig.whole(&name).await;
    assert_eq!(rig.psql(&name, "zalando", "dbname=bar", "show max_connections").await, "10");
}

#[tokio::test]
#[ignore = "takes a minute"]
async fn a_standby_follows_a_plain_postgresql_and_is_promoted_and_then_cloned() {
    let Some(rig) = Rig::new().await else { return };
    let script = r#"initdb -U postgres -A trust && echo 'host all,replication all all scram-sha-256' >>$PGDATA/pg_hba.conf &&
        echo "create role copier replication login password 'secret'; alter role postgres password 'admin'" | postgres --single postgres &&
        exec postgres -c listen_addresses='*' -c max_connections=150"#;
    let plain = Process::new("plain", POSTGRES)
        .command(["sh", "-c", script])
        .env("PGDATA", "/tmp/data")
        .scratch("/tmp");
    let plain = Workload::new(&build::config_map("plain", [("", "")]), "")
        .user(999)
        .container(plain.port("sql", 5432));
    rig.apply(plain.service()).await;
    rig.apply(plain.deployment()).await;
    let secret = |cluster, role, [name, password]: [&str; 2]| {
        build::secret(&secret_of(cluster, role), [("username", name), ("password", password)])
    };
    rig.apply(secret("plain", "postgres", ["postgres", "admin"])).await;
    rig.apply(secret("shop", "postgres", ["postgres", "admin"])).await;
    rig.apply(secret("shop", "standby", ["copier", "secret\n"])).await;
    let at_source = async |sql| rig.psql("plain", "postgres", "sslmode=disable", sql).await;
    rig.until::<Deployment>("plain", Deployment::is_ready).await;
    rig.eventually("the source", async || at_source("create table t as select 1 as n").await.is_empty())
        .await;

    rig.create("shop", json!({"standby": {"standby_host": "plain", "standby_port": "5432"}})).await;
    rig.whole("shop").await;
    assert_eq!(at_source("insert into t values (2)").await, "");
    rig.eventually("the second row", async || rig.sql("shop", "select n from t").await == ["1", "2"]).await;
    assert!(rig.try_sql("shop", "delete from t").await.unwrap_err().to_string().contains("read-only"));

    rig.change(json!({"standby": null})).await;
    rig.finding("shop", "Synchronous", "Quorum").await;
    rig.whole("shop").await;
    assert_eq!(rig.sql("shop", "insert into t values (3); select n from t").await, ["1", "2", "3"]);
    assert_eq!(rig.psql("shop", "shop_app", "dbname=orders", "show max_connections").await, "100");

    rig.create("twin", json!({"numberOfInstances": 1, "clone": {"cluster": "shop"}})).await;
    rig.whole("twin").await;
    assert_eq!(rig.sql("twin", "insert into t values (4); select sum(n) from t").await, ["10"]);
    assert_eq!(rig.sql("shop", "select sum(n) from t").await, ["6"]);
}
