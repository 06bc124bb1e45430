//! The operator with real nodes, real PostgreSQL and a real S3 server. The ignored tests are the long run.

#![allow(clippy::unwrap_used, reason = "clippy's exemption for tests does not reach their helpers")]

mod admission;
mod archive;
mod client;
mod collations;
mod failover;
mod fencing;
mod histories;
mod manifests;
mod replicas;
mod restore;
mod rig;
mod settings;
mod soak;
mod storm;
mod upgrade;
mod upkeep;
