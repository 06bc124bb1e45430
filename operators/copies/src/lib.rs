//! An operator for instant copies of databases. `docs/operators/copies.md` is its manual.
//!
//! ```text
//! DataPool ─────▶ pool's agent ──mounts──▶ btrfs:  snapshots/<image>  volumes/<copy>  snapshots/<revision>
//!                   ▲       ▲                              ▲            │      │           ▲
//! DataImage ──link──┘       │              build's pod ────┘            │      └───save────┘
//! DataContainer ──link──────┘              copy's pod ◀──PersistentVolume
//!   ▲
//!   └── DataRevision, DataReset: they only ask, and are told
//! ```
//!
//! An image and a revision are read-only snapshots, and a copy is a writable one. Each is named by the UID
//! that its object had at first. An object says in its status where its data will be *before* that is made, and keeps
//! its finalizer until that is removed, so nothing leaks. The pool keeps a record of each object, from which a restored
//! object gets its status back: see `record`.
//!
//! What depends on something *pins* it: it names it in its own status, saves that, and only then looks
//! whether the other is being deleted. That one looks for pins only once it is. So one of the two gives way.

mod agent;
mod container;
mod engine;
mod files;
mod image;
mod link;
mod pool;
mod program;
mod protocol;
mod record;
mod requests;
mod sizes;
mod teardown;
mod volume;

use windvane::prelude::*;

/// The operator's name, which is also its field manager.
const NAME: &str = "copies";
/// The finalizer that the SDK adds for this operator.
const FINALIZER: &str = "windvane.dev/copies";

/// The operator, with its five kinds.
pub fn operator() -> Operator {
    Operator::new(NAME)
        .control_with(|flags| Ok(pool::Pools::new(flags)))
        .control_with(|flags| Ok(image::Images { flags }))
        .control_with(|flags| Ok(container::Containers { flags }))
        .control(requests::Revisions)
        .control(requests::Resets)
        .offer_role::<Ci>("ci")
        .except("all-secrets", "it keeps each copy's password beside it, in any namespace")
}

/// The whole program: the operator, or with `agent` as its first argument, an agent.
pub fn main() -> ExitCode {
    windvane_stateful::agent::main(operator, agent::run)
}

/// What `windvane db` needs for all but making and deleting images.
#[windvane::access(
    raw(
        group = "copies.windvane.dev",
        resources = ["datacontainers", "datarevisions", "dataresets"],
        verbs = ["get", "list", "watch", "create", "patch", "delete"]
    ),
    raw(group = "copies.windvane.dev", resources = ["dataimages"], verbs = ["get", "list"]),
    raw(group = "", resources = ["pods/portforward"], verbs = ["get", "create"])
)]
struct Ci;
