//! A primary that is cut off stops serving, and a failover that can lose commits says how many.

use std::time::Instant;

use postgres_api::{FORCE_FAILOVER_ANNOTATION, Postgresql};
use windvane::{k8s_openapi::api::core::v1::Event, prelude::*};
use windvane_stateful::pods::PodReading;
use windvane_test::{Cut, json};

use crate::{
    client::WRITE,
    rig::{POSTGRES, Rig, message, secret_of},
};

/// Longer than a primary goes on alone.
const LONGER_THAN_THE_LEASE: Duration = Duration::from_secs(15);

async fn failover_messages(rig: &Rig) -> Vec<String> {
    let events = rig.list::<Event>().await.into_iter();
    events
        .filter(|event| event.reason.as_deref() == Some("FailingOver"))
        .filter_map(|event| event.message)
        .collect()
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn without_synchronous_commits_a_cut_off_primary_stops_before_another_is_promoted() {
    let Some(rig) = Rig::new().await else { return };
    rig.create("shop", json!({"patroni": {"synchronous_mode": false}})).await;
    rig.whole("shop").await;
    let writers = rig.start_writing().await;

    // A client on the primary's own node, which connects again and again. All nodes of the lab share one clock.
    let node = rig.node_of("shop-0").await;
    let address = rig.exists::<Pod>("shop-0").await.address().unwrap().to_string();
    let script = r#"trap exit TERM; while :; do
        psql -qAt -U postgres -h $1 -c "$0 || ' at ' || extract(epoch from clock_timestamp())" 2>/dev/null; sleep 0.2; done"#;
    let client = Process::new("psql", POSTGRES)
        .command(["sh", "-c", script, WRITE, &address])
        .env_from_secret("PGPASSWORD", &secret_of("shop", "postgres"), "password");
    let client = rig.start_pod(client, Some(node.clone())).await;
    rig.eventually("its first commit", async || rig.log_of(&client, None).await.contains(" at ")).await;

    rig.lab().cut(&node, Cut::Everything).unwrap();
    rig.primary_becomes("shop-1").await;
    let promoted = "select extract(epoch from modification) from pg_stat_file('pg_wal/00000002.history')";
    rig.goes_on(&writers).await;
    let promoted: f64 = rig.sql("shop", promoted).await[0].parse().unwrap();
    rig.lab().heal(&node).unwrap();
    rig.whole("shop").await;
    rig.eventually("its log", async || rig.log_of(&client, None).await.contains(" at ")).await;
    let log = rig.log_of(&client, None).await;
    let last: f64 = log.lines().last().unwrap().split_once(" at ").unwrap().1.parse().unwrap();
    assert!(
        last < promoted,
        "the old primary acknowledged a commit {:.1} s after the promotion",
        last - promoted
    );
    eprintln!("the old primary stopped {:.1} s before the promotion", promoted - last);

    // The log and the events explain each failover.
    rig.delete::<Pod>("shop-1").await;
    rig.eventually("a second failover", async || failover_messages(&rig).await.len() > 1).await;
    let messages = failover_messages(&rig).await;
    assert!(messages.iter().any(|message| message.contains("shop-0 does not answer")), "{messages:?}");
    assert!(messages.iter().any(|message| message.contains("shop-1 has been deleted")), "{messages:?}");
    let log = rig.operator.log();
    let promotion = log.lines().find(|line| line.contains("shop-1 is promoted") && line.contains("position"));
    assert!(promotion.is_some(), "{log}");
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn without_the_operator_a_primary_serves_while_it_has_a_replica_or_needs_none() {
    let Some(mut rig) = Rig::new().await else { return };
    rig.create("shop", json!({})).await;
    rig.create("single", json!({"numberOfInstances": 1})).await;
    rig.whole("shop").await;
    rig.whole("single").await;
    let writers = rig.start_writing().await;
    rig.operator.kill();
    tokio::time::sleep(LONGER_THAN_THE_LEASE).await;
    rig.goes_on(&writers).await;
    rig.sql("single", "create table t ()").await;

    // Commits would wait for the replica anyway. Reads must stop too.
    let node = rig.node_of("shop-1").await;
    rig.lab().cut(&node, Cut::Everything).unwrap();
    let door = rig.door("shop").await;
    let is_refused = async || {
        let door = door.clone();
        let refusal = rig.inside.spawn(async move { door.connect().await.err() }).await.unwrap();
        refusal.is_some_and(|refusal| refusal.to_string().contains("pg_hba.conf"))
    };
    rig.eventually("the primary to refuse clients", is_refused).await;
    rig.lab().heal(&node).unwrap();
    rig.assert_nothing_lost(&writers, &[]).await;
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn accepting_a_loss_keeps_the_lag_limit_and_reports_the_real_figure() {
    let Some(rig) = Rig::new().await else { return };
    rig.create("shop", json!({})).await;
    rig.whole("shop").await;
    let nodes = [rig.node_of("shop-0").await, rig.node_of("shop-1").await];
    rig.lab().kill(&nodes[1]).unwrap();
    rig.sql("shop", "create table t as select repeat('x', 1000) from generate_series(1, 50000)").await;
    let passes = rig.operator.passes::<Postgresql>("shop").len();
    rig.operator.has_passed::<Postgresql>("shop", passes + 4).await;
    rig.lab().kill(&nodes[0]).unwrap();
    rig.lab().start(&nodes[1]).unwrap();
    rig.complaint("shop", "NoSafePrimary").await;

    rig.change(json!({"patroni": {"synchronous_mode": false}})).await;
    let began = Instant::now();
    let has_decided = async |shop: &Postgresql| {
        let has_primary = shop.status.as_ref().unwrap().primary.is_some();
        has_primary
            || message(shop).contains("maximum_lag_on_failover") && began.elapsed() > LONGER_THAN_THE_LEASE
    };
    let refusal = message(&rig.watch("shop", has_decided).await);
    let token =
        refusal.split_once(&format!("{FORCE_FAILOVER_ANNOTATION}=")).expect("the lag limit was skipped").1;

    rig.change(json!({"patroni": null})).await;
    rig.annotate(FORCE_FAILOVER_ANNOTATION, token).await;
    let loss = rig.event("PossibleLoss").await.message.unwrap();
    let bytes: u64 = loss.split_once(" bytes").unwrap().0.rsplit_once(' ').unwrap().1.parse().unwrap();
    assert!(bytes > 50_000_000, "{loss}");
    rig.lab().start(&nodes[0]).unwrap();
    rig.watch("shop", async |shop| shop.is_ready()).await;
    assert_eq!(rig.status().await.primary.unwrap(), "shop-1");
}
