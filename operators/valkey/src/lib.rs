//! An operator for Valkey in cluster mode. `docs/operators/valkey.md` is its manual.
//!
//! ```text
//! pods, claims ─┐                                  ┌─▶ pods, claims
//!               ├─▶ observe ─▶ View ─▶ plan ─▶ act ┤
//! every node ───┘                      one step    └─▶ CLUSTER commands
//! ```
//!
//! A member has a *seat*, a shard and a number, which gives it its name, its pod and its claim. The Valkey
//! in it is a *node*, and has an id. A member that comes back without its data is a new node, and the
//! id that the others remember is then a *ghost*.
//!
//! Slots move by Valkey's atomic migration, which a node finishes or undoes by itself. So the operator
//! remembers nothing of a move, and reads what is left to do from who has which slots.

mod act;
mod agent;
pub mod api;
mod client;
mod cluster;
mod decision_log;
mod history;
mod objects;
mod observe;
mod plan;
mod pod_status;
mod primaries;
mod report;
mod security;
mod slots;
mod timing;

use windvane::prelude::*;

/// The operator.
pub fn operator() -> Operator {
    Operator::new("valkey")
        .control_with(|flags| Ok(cluster::Clusters::new(flags)))
        .except("all-secrets", "it keeps each cluster's password beside it, in any namespace that it serves")
}

/// The whole program: the operator, or with `agent` as its first argument, the agent.
pub fn main() -> ExitCode {
    windvane_stateful::agent::main(operator, agent::run)
}
