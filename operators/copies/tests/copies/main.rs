//! The operator with real nodes, real btrfs and real databases. The ignored tests are the long run.

#![allow(clippy::unwrap_used, reason = "clippy's exemption for tests does not reach their helpers")]

mod admission;
mod backup;
mod client;
mod command;
mod deletion;
mod engines;
mod faults;
mod images;
mod pools;
mod restore;
mod rig;
mod space;
mod storm;
mod upgrade;
