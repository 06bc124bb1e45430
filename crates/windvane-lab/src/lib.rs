//! Real Kubernetes clusters, and real databases beside them, as ordinary local processes.
//!
//! ```text
//! Toolset ──▶ Programs ──▶ Lab        etcd, kube-apiserver, kube-controller-manager
//!  (pins)     (a folder) │   └ Nodes    containerd, kubelet, kube-proxy, volumes; faults by `Controls`
//!                        └▶ Postgres
//! ```
//!
//! A [`Lab`] or a [`Postgres`] lives as long as its value, and never longer than the process that
//! holds it, however that process ends. `windvane lab up` keeps one in a process of its own.
//!
//! This crate downloads nothing, which keeps it cheap to link into tests: [`Programs::obtain`]
//! leaves that to the `windvane` command.

mod collector;
mod control_plane;
mod controls;
mod error;
mod feed;
mod group;
#[doc(hidden)]
pub mod image;
mod keeper;
mod lab;
#[doc(hidden)]
pub mod named;
mod nodes;
mod pki;
mod pods;
mod postgres;
mod programs;

pub use controls::{Controls, Cut};
pub use error::{Error, Result};
pub use lab::{Lab, LabOptions, Nodes};
pub use nodes::{BUSYBOX_IMAGE, SpareHost};
pub use pods::HOLD_PODS_LABEL;
pub use postgres::Postgres;
pub use programs::{Programs, Toolset};
// What the `windvane` command shares with the lab. Not part of the API.
#[doc(hidden)]
pub use {
    nodes::static_busybox,
    programs::{PROGRAMS_VARIABLE, home, windvane_command},
};
