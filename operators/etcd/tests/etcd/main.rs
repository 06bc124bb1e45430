//! The operator with real nodes, real etcd and a real S3 server. The ignored tests are the long run.

#![allow(clippy::unwrap_used, reason = "clippy's exemption for tests does not reach their helpers")]

mod admission;
mod backups;
mod bootstrap;
mod client;
mod life;
mod quorum;
mod restore;
mod rig;
mod settings;
mod soak;
mod space;
mod storm;
mod upgrade;
mod upkeep;
