//! The kinds of Windvane's PostgreSQL operator, for programs that make or read them.

mod archive;
mod manifest;
mod status;
mod unheeded;

pub use archive::*;
pub use manifest::*;
pub use status::*;
pub use unheeded::Unheeded;

/// On a manifest: which operator serves it. This one answers to [`CONTROLLER`].
pub const CONTROLLER_ANNOTATION: &str = "acid.zalan.do/controller";
/// See [`CONTROLLER_ANNOTATION`].
pub const CONTROLLER: &str = "windvane";
/// On a manifest: each new value asks for one switchover, to the pod that its first word names, or else to any.
pub const SWITCHOVER_ANNOTATION: &str = "postgres.windvane.dev/switchover";
/// On a manifest: promotes the best replica, whatever that loses. The message of `NoSafePrimary` gives the value.
pub const FORCE_FAILOVER_ANNOTATION: &str = "postgres.windvane.dev/force-failover";
/// On a manifest: `Delete` has the volumes and the credentials go with it. The default is `Retain`.
pub const WHEN_DELETED_ANNOTATION: &str = "postgres.windvane.dev/when-deleted";
/// On a manifest: the operator's image to take the agent from.
pub const AGENT_IMAGE_ANNOTATION: &str = "postgres.windvane.dev/agent-image";
