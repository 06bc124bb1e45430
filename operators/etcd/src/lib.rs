//! An operator for etcd. `docs/operators/etcd.md` is its manual.
//!
//! ```text
//! pods, claims ─┐                                  ┌─▶ pods, claims
//! agents ───────┼─▶ observe ─▶ View ─▶ plan ─▶ act ┼─▶ an order to an agent
//! etcd ─────────┘                      one step    └─▶ etcd's membership and maintenance APIs
//! ```
//!
//! A member has a *seat*, a number that gives it its name, its pod and its claim. The pod's first
//! process is the agent. With data on its volume, that starts etcd by itself. With none it starts
//! nothing until it is ordered to, so a member that has lost its disk can never vote again.
//!
//! Every cluster begins as one member, with no data, a snapshot or a survivor's, and grows by learners.

mod act;
mod agent;
mod backup;
mod backup_record;
mod client;
mod cluster;
mod heritage;
mod history;
mod log_limits;
mod member_settings;
mod objects;
mod observe;
mod outage;
mod plan;
mod pod_health;
mod report;
mod rollout;
mod schedule;
mod security;
mod snapshot;
mod source;
mod version;

use windvane::prelude::*;

/// The operator, with its three kinds.
pub fn operator() -> Operator {
    Operator::new("etcd")
        .control_with(|flags| Ok(cluster::Clusters { flags }))
        .control_with(|flags| Ok(backup::Backups { flags }))
        .control(schedule::Schedules)
        .except(
            "all-secrets",
            "it keeps each cluster's certificates beside it, in any namespace that it serves",
        )
}

/// The whole program: the operator, or with `agent` as its first argument, the agent.
pub fn main() -> ExitCode {
    windvane_stateful::agent::main(operator, agent::run)
}
