//! Real Kubernetes control planes, and real databases beside them, as ordinary local processes.
//!
//! ```text
//! Toolset ──▶ Programs ──▶ Lab        etcd, kube-apiserver, kube-controller-manager
//!  (pins)     (a folder) └▶ Postgres
//! ```
//!
//! A [`Lab`] or a [`Postgres`] lives as long as its value, and never longer than the process that
//! holds it, however that process ends. [`named`] keeps a lab in a process of its own, so that it
//! can outlive a command.
//!
//! This crate downloads nothing, which keeps it cheap to link into tests: [`Programs::obtain`]
//! leaves that to the `windvane` command.

mod collector;
mod control_plane;
mod error;
mod feed;
mod group;
mod lab;
pub mod named;
mod pki;
mod pods;
mod postgres;
mod programs;

pub use error::{Error, Result};
pub use lab::{Lab, LabOptions};
pub use pods::HOLD_PODS_LABEL;
pub use postgres::Postgres;
pub use programs::{BIN_VARIABLE, Programs, Toolset, home};
