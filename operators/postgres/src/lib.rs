//! An operator for PostgreSQL. `docs/operators/postgres.md` is its manual.
//!
//! ```text
//! manifest ─▶ wanted ─┐                            ┌─▶ the ledger, by compare-and-swap
//! ledger ─────────────┼─▶ observe ─▶ plan ─▶ act ──┼─▶ the ledger and a task, to agents
//! pods, agents ───────┘     View    one step       └─▶ pods, their role labels, claims
//! ```
//!
//! The *ledger* says who the primary is, and which replicas its commits wait for. Each instance's
//! agent keeps the latest ledger that it was sent on its volume, refuses an earlier one, and runs
//! PostgreSQL as that says, with or without an operator. `ledger` has the argument for why no
//! acknowledged commit is lost, and that argument needs no clock. Only a failover that may lose commits
//! waits for the old primary's lease. `agent::decide` has the choices that an agent makes by itself.

mod act;
mod agent;
mod catalog;
mod cluster;
mod history;
mod ledger;
mod objects;
mod observe;
mod origin;
mod plan;
mod record;
mod report;
mod secrets;
mod spilo;
mod wanted;

use windvane::prelude::*;

/// The operator, with its two kinds.
pub fn operator() -> Operator {
    Operator::new("postgres")
        .control_with(|flags| Ok(cluster::Clusters { flags }))
        .resource::<postgres_api::PostgresArchive>()
        .ship(spilo::policy())
        .ship(spilo::policy_binding())
        .except("descriptions", "two fields are spelt as in Zalando's manifest")
        .except("co-location", "Zalando's manifest has no field for it")
        .except(
            "pod-labels",
            "Zalando's manifest has no field for it; policies can select by cluster-name and team",
        )
        .except("all-secrets", "it keeps each cluster's passwords beside it, in any namespace that it serves")
}

/// The whole program: the operator, or with `agent` as its first argument, the agent.
pub fn main() -> ExitCode {
    windvane_stateful::agent::main(operator, agent::run)
}
