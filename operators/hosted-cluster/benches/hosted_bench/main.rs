//! Two benchmarks. `bench/operator hosted-cluster` runs them, and `docs/operators/hosted-cluster.md` has the methods.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot go on should stop")]

mod fleet;
mod ready;

#[tokio::main]
async fn main() {
    let numbers =
        Vec::from_iter(stateful_rig::arguments().skip(1).map(|number| number.parse().expect("a number")));
    match stateful_rig::arguments().next().as_deref() {
        Some("ready") => ready::run(numbers.first().copied().unwrap_or(5)).await,
        Some("fleet") => fleet::run(if numbers.is_empty() { &[0, 100, 1000] } else { &numbers }).await,
        _ => panic!("give `ready [ROUNDS]` or `fleet [SIZE…]`"),
    }
}
