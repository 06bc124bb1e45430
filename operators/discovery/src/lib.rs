//! Makes many operators one platform. `docs/operators/discovery.md` is its manual.
//!
//! ```text
//! kubectl ───▶ API server ──▶ server ─┬─▶ man, composition
//!              │ admission     ▲      ├─▶ guard: may the requester read the source, and change the workload?
//!              └───────────────┘      └─▶ functions: Fn::ImportValue, Fn::AddLabel
//! Binding ──▶ binding ──▶ a Secret, and fields of a workload
//! ```
//!
//! The API server shows a plain webhook no credentials, so anyone who could reach one could claim to be anybody.
//! These two act on who asks. So they are paths of the aggregated API, which the API server calls through itself.

mod admission;
pub mod api;
mod binding;
mod functions;
mod guard;
mod projection;
mod server;

use windvane::prelude::*;

/// Only the controller of Bindings, for storm. The aggregated API can run only in a pod.
#[doc(hidden)]
pub fn controller() -> Operator {
    Operator::new("discovery").control(binding::Bindings)
}

/// The operator.
pub fn operator() -> Operator {
    let (role, binding) = server::open_to_all();
    controller()
        .serve(server::Discovery)
        .ship(role)
        .ship(binding)
        .ship(admission::validating())
        .ship(admission::mutating())
        .except(
            "wildcards",
            "a tree or a source may be of any kind; it shows a caller only what that caller may read",
        )
        .except(
            "escalation",
            "RBAC cannot leave exec and nodes/proxy out of `get` on any kind; it uses neither",
        )
        .except("all-secrets", "a Binding in any namespace may project a Secret of that namespace")
}
