//! Tests for operators built on Windvane, against a real API server or with none.
//!
//! ```no_run
//! # use windvane::prelude::*;
//! # use windvane_test::TestCluster;
//! # #[windvane::resource(group = "example.com", version = "v1")] struct ShopSpec {}
//! # fn operator() -> Operator { Operator::new("shop") }
//! # async fn test() {
//! let cluster = TestCluster::new().await;
//! let _operator = cluster.run(operator).await;
//! cluster.apply(Shop::new("corner", ShopSpec {})).await;
//! cluster.ready::<Shop>("corner").await;
//! assert!(cluster.get::<Deployment>("corner").await.is_some());
//! # }
//! ```
//!
//! The tests of one binary share one control plane, which ends with the process. Each
//! [`TestCluster`] is a namespace in it, and each [`RunningOperator`] has its own threads, service
//! account and generated roles, and reaches the server through a [`Link`] that records its requests.
//!
//! [`TestCluster::with_nodes`] has real pods, volumes and faults.
//! A [`Trial`] runs one reconcile with no cluster at all. A [`Storm`] is a campaign of faults.
//!
//! Everything here panics instead of returning errors, and waits for conditions, with a deadline. A
//! test that fails prints the objects, their events and the operator's log.

mod backup;
mod cluster;
mod launch;
mod link;
mod nodes;
mod program;
mod running;
pub mod storm;
mod trial;
mod wait;

pub use backup::{Backup, BackupRequest};
pub use cluster::TestCluster;
pub use launch::Launch;
pub use link::{Link, Request};
pub use nodes::nodes_can_run;
pub use running::RunningOperator;
pub use storm::Storm;
pub use trial::{Trial, Verdict};
pub use windvane::{Clock, Ending, kube::api::PropagationPolicy, serde_json::json};
pub use windvane_lab::{self as lab, BUSYBOX_IMAGE, Cut};
