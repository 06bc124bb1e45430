//! The kinds of Windvane's etcd operator, for programs that make or read them.

mod backup;
mod cluster;

pub use backup::*;
pub use cluster::*;
