//! A benchmark: resharding by the operator, beside `valkey-cli --cluster rebalance` on the same cluster.
//! `bench/operator valkey` runs it, and `docs/operators/valkey.md` has the method.

#![allow(clippy::unwrap_used, dead_code, reason = "it uses a part of the tests' rig")]

#[path = "../tests/valkey/client.rs"]
mod client;
#[path = "../tests/valkey/rig.rs"]
mod rig;

use std::time::Instant;

use rig::Rig;
use stateful_rig::Figures;
use valkey_operator::api::ValkeyCluster;
use windvane_test::json;

async fn rebalance(rig: &Rig, options: &[String]) -> f64 {
    let options = Vec::from_iter(options.iter().map(String::as_str));
    let began = Instant::now();
    rig.cli("cache-0-0", &[&["--cluster", "rebalance", "localhost:6379"], &options[..]].concat())
        .await
        .unwrap();
    began.elapsed().as_secs_f64()
}

/// Until the last slot has moved. The start of new pods does not count, since valkey-cli needs them too.
async fn operated(rig: &Rig, shards: u8) -> f64 {
    let (mut began, grows) = (Instant::now(), shards > rig.status().await.shards);
    rig.change(json!({"shards": shards})).await;
    rig.says("moving slots").await;
    if grows {
        began = Instant::now();
    }
    let is_even =
        |it: &ValkeyCluster| it.status.iter().any(|it| it.slots_to_move == 0 && it.shards == shards);
    rig.until::<ValkeyCluster>("cache", is_even).await;
    let took = began.elapsed().as_secs_f64();
    rig.whole().await;
    took
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let rounds =
        stateful_rig::arguments().next().map_or(2, |rounds| rounds.parse().expect("a number of rounds"));
    let rig = Rig::new().await.expect("this machine can run nodes");
    rig.create(json!({"shards": 5, "storage": {"size": "1Gi"}})).await;
    let load = rig.fill(100_000).await;
    let [mut cli_out, mut cli_in, mut our_out, mut our_in] = <[Figures; 4]>::default();
    for _ in 0..rounds {
        let mut drain = vec!["--cluster-weight".to_owned()];
        for shard in [3, 4] {
            let id = rig.cli(&rig.primary(shard).await, &["cluster", "myid"]).await.unwrap();
            drain.push(format!("{}=0", id.trim()));
        }
        rig.pause(true).await;
        cli_in.add(rebalance(&rig, &drain).await);
        cli_out.add(rebalance(&rig, &["--cluster-use-empty-primaries".into()]).await);
        rig.pause(false).await;
        rig.whole().await;
        our_in.add(operated(&rig, 3).await);
        our_out.add(operated(&rig, 5).await);
    }
    load.assert_nothing_lost(&rig.inside).await;
    for (what, ours, cli) in [("3 to 5", our_out, cli_out), ("5 to 3", our_in, cli_in)] {
        println!(
            "{what} shards, seconds: operator {ours}, valkey-cli {cli}, ratio {:.2}",
            ours.median() / cli.median()
        );
    }
}
