//! The Valkey operator against a real API server, and on real nodes with real Valkey.

#![allow(clippy::unwrap_used, reason = "tests")]

mod admission;
mod client;
mod losses;
mod resharding;
mod restore;
mod rig;
mod storm;
