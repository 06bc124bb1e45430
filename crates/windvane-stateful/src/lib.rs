//! What the operators of databases share. It knows no database.
//!
//! ```text
//! operator ──observes, and gives orders, over mutual TLS──▶ agent ──runs──▶ database ──▶ volume
//!     │                                                       ▲
//!     └──starts──▶ errand: a pod with one job ◀──▶ store      └─ copied into the official image's pod
//! ```
//!
//! | Module | Has |
//! |---|---|
//! | [`agent`] | putting the operator's program into a database's pod, and talking to it |
//! | [`annotations`] | facts about a parent's data that survive a restore |
//! | [`binding`] | the Secret that clients connect with |
//! | [`certificates`] | a private authority, and certificates that renew themselves |
//! | [`errand`] | pods that do one job, such as a backup, and report |
//! | [`files`] | changing an agent's files so that a power cut leaves them whole |
//! | [`inventory`] | waiting until a restore has brought back the PVCs |
//! | [`members`] | the pods and claims of a cluster, by seat |
//! | [`pods`] | the settings that users have for pods, and what a pod's status means |
//! | [`program`] | running a database's programs, and saying why one has failed |
//! | [`replacement`] | checking that a new pod can be created before the old one is deleted |
//! | [`rolling`] | the order in which members may be disturbed |
//! | [`schedule`] | when a backup is due, and which have expired |
//! | [`status`] | the phase of a backup or a save, and references to objects |
//! | [`store`] | S3 and volumes, as places for files |
//! | [`volume`] | claims that grow, and outlive their parent |

pub mod agent;
pub mod annotations;
pub mod binding;
pub mod certificates;
pub mod errand;
pub mod files;
pub mod inventory;
pub mod members;
pub mod pods;
pub mod program;
pub mod replacement;
pub mod rolling;
pub mod schedule;
pub mod status;
pub mod store;
pub mod volume;

pub use object_store;
