//! The kinds of Windvane's operator of hosted clusters, for programs that make or read them. All are
//! cluster-scoped, and for admins.
//!
//! ```text
//! HostedClusterBackup ──of──▶ HostedCluster ◀──joins── Machine ──has──▶ SshHost
//!                                                         ▲
//!                                                 MachineDeployment
//! ```

mod backup;
mod cluster;
mod host;
mod machine;
mod version;

pub use backup::*;
pub use cluster::*;
pub use host::*;
pub use machine::*;
pub use version::Version;
pub use windvane_stateful::status::{Phase as BackupPhase, Reference};

const NAME: &str = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";
