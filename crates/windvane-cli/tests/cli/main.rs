//! The command, run as a user runs it.

#![allow(clippy::unwrap_used, reason = "clippy's exemption for tests does not reach their helpers")]

mod completions;
mod demo;
mod deploy;
mod formats;
mod images;
mod inspect;
mod lab;
mod nodes;
mod release;
mod scaffold;
mod storm;
mod tutorial;
mod user;
