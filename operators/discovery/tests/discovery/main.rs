//! The discovery operator as pods on real nodes, called by the real kubectl through the real API server.

#![allow(clippy::unwrap_used, reason = "tests")]

mod api;
mod binding;
mod functions;
mod platform;
mod rig;
mod storm;
