//! Two benchmarks: the time until writes resume, beside Patroni, and pgbench, beside a PostgreSQL that is
//! set up by hand. `bench/operator postgres` runs them, and `docs/operators/postgres.md` has the method.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails has nothing to report")]

mod by_hand;
#[path = "../../tests/postgres/client.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod client;
mod patroni;
#[path = "../../tests/postgres/rig.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod rig;

use std::{path::PathBuf, time::Instant};

use rig::{AGENTS, POSTGRES, Rig, secret_of};
use stateful_rig::Figures;
use windvane::prelude::*;
use windvane_test::json;

/// `with_leader`: the operator's leader dies at the same moment, and a standby must take over first.
async fn failover(rig: &mut Rig, with_leader: bool) -> Duration {
    let flags = ["--agent-image", AGENTS[0], "--leader-elect"];
    rig.operator.stop().await;
    rig.operator = rig.run(postgres_operator::operator).flags(flags).await;
    rig.operator.has_passed::<postgres_api::Postgresql>("shop", 1).await;
    let mut standby = rig.run(postgres_operator::operator).flags(flags).await;
    let node = rig.node_of(&rig.whole("shop").await.primary.unwrap()).await;
    let writers = rig.start_writing().await;
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..10_000))).await;

    let lost = Instant::now();
    if with_leader {
        rig.operator.kill();
    }
    rig.lab().kill(&node).unwrap();
    rig.assert_nothing_lost(&writers, &[]).await;
    rig.lab().start(&node).unwrap();
    rig.whole("shop").await;
    standby.stop().await;
    writers.longest_gap_since(lost)
}

/// Returns transactions per second.
async fn pgbench(rig: &Rig, host: &str, arguments: &[&str]) -> Option<f64> {
    let pgbench = Process::new("pgbench", POSTGRES)
        .command(["pgbench", "--host", host])
        .args(arguments)
        .env("PGDATABASE", "postgres")
        .env("PGUSER", "postgres")
        .env("PGSSLMODE", "require")
        .env_from_secret("PGPASSWORD", &secret_of("shop", "postgres"), "password");
    let log = rig.run_pod(pgbench, Some("node-3".into())).await;
    log.split_once("tps = ")?.1.split(' ').next()?.parse().ok()
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut arguments = stateful_rig::arguments();
    let patroni = PathBuf::from(arguments.next().expect("the path of patroni"));
    let rounds: usize = arguments.next().map_or(5, |rounds| rounds.parse().expect("a number of rounds"));
    let mut rig = Rig::new().await.expect("this machine can run nodes");
    rig.create("shop", json!({})).await;
    rig.whole("shop").await;

    by_hand::start(&rig).await;
    let (hosts, mut rates) = (["shop", by_hand::HOST], [Figures::default(), Figures::default()]);
    for host in hosts {
        pgbench(&rig, host, &["--initialize", "--scale=10", "--quiet"]).await;
    }
    // Many short turns: the speed of a disk drifts by more than the difference that is looked for.
    for which in (0..rounds * 4).flat_map(|round| [round % 2, (round + 1) % 2]) {
        rates[which]
            .add(pgbench(&rig, hosts[which], &["--client=4", "--time=5", "--no-vacuum"]).await.unwrap());
    }
    println!("transactions a second, operated: {}\nby hand: {}", rates[0], rates[1]);
    println!("ratio: {:.2}", rates[0].median() / rates[1].median());
    by_hand::stop(&rig).await;

    let [mut ours, mut with_leader, mut theirs] = <[Figures; 3]>::default();
    for _ in 0..rounds {
        ours.add(failover(&mut rig, false).await.as_secs_f64());
        theirs.add(patroni::failover(&patroni).await.as_secs_f64());
        with_leader.add(failover(&mut rig, true).await.as_secs_f64());
    }
    println!("seconds without writes: {ours}\nwith the operator's leader: {with_leader}\nPatroni: {theirs}");
    println!(
        "ratios: {:.2} and {:.2}",
        ours.median() / theirs.median(),
        with_leader.median() / theirs.median()
    );
}
