//! The Kubernetes operator SDK for Rust: say what should exist, and leave the races to the SDK.
//!
//! ```no_run
//! use windvane::prelude::*;
//!
//! /// A greeting, kept in a ConfigMap.
//! #[windvane::resource(group = "example.com", version = "v1")]
//! struct GreetingSpec {
//!     /// Whom to greet.
//!     #[rule("self != ''", "must name somebody")]
//!     name: String,
//! }
//!
//! struct Greetings;
//!
//! #[windvane::reconciler(owns(ConfigMap))]
//! impl Reconciler for Greetings {
//!     type Resource = Greeting;
//!
//!     async fn reconcile(&self, greeting: &Greeting, cx: &Context<Self>) -> Result<Next> {
//!         let text = format!("Hello, {}", greeting.spec.name);
//!         cx.apply(build::config_map(&greeting.name_any(), [("text", text)])).await?;
//!         cx.prune().await?;
//!         Ok(Next::Done)
//!     }
//! }
//!
//! fn main() -> ExitCode {
//!     Operator::new("greeter").control(Greetings).main()
//! }
//! ```
//!
//! # A tour
//!
//! - [`macro@resource`] makes a kind, with its CRD, from a struct.
//! - A [`Reconciler`] is called for each object of a kind. [`macro@reconciler`] declares which other
//!   kinds it may touch; the watches and the RBAC follow from that.
//! - It works through a [`Context`], and ends with a [`Next`] or an [`Error`], which become the
//!   object's conditions.
//! - A [`Task`] is background work, such as following a stream of [`Changes`].
//! - An [`Operator`] puts them in one program, with its webhooks and metrics, and makes its [`Manifests`].
//! - [`build`] and [`names`] make the usual children short to write.
//!
//! # How data moves
//!
//! ```text
//! API server ──watch──▶ cache ──wakes whoever read it──▶ queue ──▶ pass ──▶ status, events
//!      ▲                 ▲ │                                        │ ▲
//!      │         answers │ └──────────────── reads ─────────────────┼─┘
//!      └─────────────────┴─── writes that would change something ───┘
//! ```

// For its own attributes.
extern crate self as windvane;

pub mod access;
mod backoff;
pub mod build;
mod cache;
mod changes;
mod child;
mod clock;
mod cluster;
mod context;
mod controller;
mod error;
mod events;
mod extension;
mod kind;
mod lease;
mod listen;
mod metrics;
pub mod names;
mod next;
mod operator;
mod previous;
mod queue;
mod reconciler;
mod redact;
mod schema;
mod selector;
mod ship;
mod status;
mod task;
mod webhook;

pub use changes::{Change, Changes};
pub use child::{PARENT_ANNOTATION, PAUSED_ANNOTATION, REGENERATE_ANNOTATION};
pub use clock::{Clock, parse_duration};
pub use context::{
    Apply, Context, Credentials, Delete, EnsureCredentials, Eviction, Fields, Index, Query, Scale, StatusOf,
    Subresource, SubresourceCall,
};
pub use controller::Ending;
pub use error::{Error, Result};
pub use extension::{Call, Extension, Reply};
pub use kind::{Key, Kind, Object, Scope};
pub use next::Next;
pub use operator::{Configured, Operator};
pub use previous::PreviousOperator;
pub use reconciler::{Reconciler, Stance, Wake, WritesStatus};
pub use selector::parse_selector;
pub use ship::{Install, Manifests, Part};
pub use status::{Managed, NoFields, Status};
pub use task::{Task, TaskContext};
pub use webhook::{Review, Spec};
pub use windvane_macros::{access, reconciler, resource, schema, status, task};
// The crates whose types are in the API, at the versions that the SDK was built with.
pub use {
    clap, futures, http, jiff, k8s_openapi, kube, prometheus_client, schemars, serde, serde_json, tracing,
};

/// What nearly every operator needs.
pub mod prelude {
    pub use std::{process::ExitCode, time::Duration};

    pub use k8s_openapi::api::{
        apps::v1::{DaemonSet, Deployment, StatefulSet},
        batch::v1::Job,
        core::v1::{ConfigMap, Namespace, Node, PersistentVolumeClaim, Pod, Secret, Service},
        policy::v1::PodDisruptionBudget,
    };
    pub use kube::{ResourceExt, api::PropagationPolicy};

    pub use crate::{
        Context, Error, Fields, Index, Key, Managed, Next, Object, Operator, Query, Reconciler, Result,
        Review, Task, TaskContext,
        build::{self, PodSettings, Process, Readiness, Workload},
        names,
    };
}

mod sealed {
    /// Marks the traits that only the SDK implements, so that they can grow.
    pub trait Sealed {}
}

/// What the macros and the test harness use. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::{
        child::{DELETION_MARKER_LABEL, PARENT_LABEL},
        operator::unit_tests::{as_child, deletion_marker},
        reconciler::{Outline, Outlined},
        schema::{add_rule, root_schema},
        ship::{blank_as_empty, read_documents, read_manifests, read_values, usage_page},
    };
}
