//! The operator with real control planes, the real etcd operator and real hosts. The ignored tests are the long run.

#![allow(clippy::unwrap_used, reason = "clippy's exemption for tests does not reach their helpers")]

mod clone;
mod hosts;
mod life;
mod objects;
mod records;
mod recreate;
mod rig;
mod storm;
mod survival;
mod workers;
