//! The Valkey operator against a real API server, and on real nodes with real Valkey.

#![allow(clippy::unwrap_used, reason = "tests")]

mod admission;
mod client;
mod failover;
mod losses;
mod readiness;
mod resharding;
mod restore;
mod rig;
mod soak;
mod storm;
mod upgrade;
