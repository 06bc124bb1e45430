//! The SDK against a real API server. The first seven modules are its seven promises.

#![allow(clippy::unwrap_used, reason = "clippy's exemption for tests does not reach their helpers")]

mod fixture;

mod observing;
mod p1_one_source;
mod p2_outcomes;
mod p3_children;
mod p4_no_accidents;
mod p5_reads;
mod p6_limits;
mod p7_priority;

mod adoption;
mod compile_errors;
mod deleting;
mod edits;
mod foreign;
mod kinds;
mod leading;
mod recovery;
mod remote;
mod restoring;
mod shards;
mod trials;
mod two_writers;
mod webhooks;
