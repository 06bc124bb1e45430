//! Data that comes from a server, or an image, with other collations and defaults.

use postgres_api::{PostgresArchive, SWITCHOVER_ANNOTATION};
use windvane::prelude::*;
use windvane_test::json;

use crate::rig::{POSTGRES, Rig, message, secret_of};

/// Builds an index in Swedish order, and then has the catalog say that an earlier ICU built it in German order. So the
/// index is wrong in the way that it is after a real change of the library.
const MISORDERED_INDEX: &str = "
    create collation mine (provider = icu, locale = 'sv');
    create table words (word text collate mine primary key);
    insert into words values ('a'), ('ä'), ('z');
    update pg_collation set colllocale = 'de', collversion = '1.0' where collname = 'mine'";
const READ_BY_INDEX: &str =
    "set enable_seqscan = off; set enable_sort = off; select word from words order by word";

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_standby_keeps_its_sources_defaults_and_reindexes_before_it_serves() {
    let Some(rig) = Rig::new().await else { return };
    let script = r#"initdb -U postgres -A trust -E UTF8 && echo 'host all,replication all all md5' >>$PGDATA/pg_hba.conf &&
        echo "create role standby replication login password 'admin'; alter role postgres password 'admin'" | postgres --single postgres &&
        exec postgres -c listen_addresses='*' -c timezone=Asia/Tokyo -c datestyle=German -c default_text_search_config=french"#;
    let source = Process::new("source", POSTGRES).command(["sh", "-c", script]).env("PGDATA", "/tmp/data");
    let source = source.scratch("/tmp").port("sql", 5432);
    let source = Workload::new(&build::config_map("source", [("", "")]), "").user(999).container(source);
    rig.apply(source.service()).await;
    rig.apply(source.deployment()).await;
    for (cluster, role) in [("source", "postgres"), ("shop", "postgres"), ("shop", "standby")] {
        let login = [("username", role), ("password", "admin")];
        rig.apply(build::secret(&secret_of(cluster, role), login)).await;
    }
    rig.until::<Deployment>("source", Deployment::is_ready).await;
    let is_prepared =
        async || rig.psql("source", "postgres", "sslmode=disable", MISORDERED_INDEX).await.is_empty();
    rig.eventually("the source", is_prepared).await;
    let s3 = json!({"bucket": "vault", "endpoint": "http://nowhere:9000", "credentialsSecret": "missing"});
    let archive = json!({"metadata": {"name": "shop"}, "spec": {"to": {"s3": s3}}});
    rig.try_apply::<PostgresArchive>(&archive).await.unwrap();

    rig.create("shop", json!({"numberOfInstances": 1, "standby": {"standby_host": "source"}})).await;
    let shop = rig.watch("shop", async |shop| shop.is_ready() || message(shop).contains("collation")).await;
    assert!(message(&shop).contains("words_pkey"), "a standby with a wrong index is Ready");
    assert!(rig.psql("shop", "postgres", "", "select 1").await.contains("pg_hba.conf"));
    rig.psql("source", "postgres", "sslmode=disable", "create table more (); select pg_switch_wal()").await;
    rig.finding("shop", "Archiving", "WalFailing").await;

    rig.change(json!({"standby": null})).await;
    rig.whole("shop").await;
    assert_eq!(rig.sql("shop", READ_BY_INDEX).await, ["a", "ä", "z"]);
    let defaults = rig.sql("shop", "show timezone; show datestyle; show default_text_search_config").await;
    assert_eq!(defaults, ["Asia/Tokyo", "German, DMY", "french"]);
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_rollout_to_other_collations_stops_at_the_first_replica_until_a_switchover_is_asked_for() {
    let Some(rig) = Rig::new().await else { return };
    rig.create("shop", json!({})).await;
    rig.whole("shop").await;
    // Every pod that starts from now on finds that the index is from another version of ICU.
    rig.sql("shop", MISORDERED_INDEX).await;
    let primary = rig.exists::<Pod>("shop-0").await.uid();
    rig.change(json!({"podAnnotations": {"image": "newer"}})).await;
    let shop = rig.watch("shop", async |shop| shop.is_ready() || message(shop).contains("collation")).await;
    assert!(message(&shop).contains("words_pkey"), "a cluster with a wrong index is Ready");
    assert_eq!(rig.exists::<Pod>("shop-0").await.uid(), primary);

    rig.annotate(SWITCHOVER_ANNOTATION, "shop-1").await;
    assert_eq!(rig.whole("shop").await.primary.unwrap(), "shop-1");
    assert_eq!(rig.sql("shop", READ_BY_INDEX).await, ["a", "ä", "z"]);
}
