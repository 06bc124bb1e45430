//! Keeps garbage collection prompt for new kinds.
//!
//! The collector looks for new kinds every 30 seconds, and until then the children of a deleted
//! custom object live on. It looks at start-up too, so a restart is the way to tell it.

use std::{collections::HashSet, pin::pin, time::Duration};

use futures::StreamExt;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Client;
use tokio::time::timeout;

use crate::{
    Programs,
    control_plane::spawn_controllers,
    feed,
    group::{Group, Process},
};

/// CRDs come in batches, and reach discovery a moment after they are established.
const SETTLE: Duration = Duration::from_millis(300);

pub(crate) async fn follow_new_kinds(client: &Client, group: &Group, programs: &Programs, running: Process) {
    let mut running = Some(running);
    let mut known = HashSet::new();
    let mut new_kinds = pin!(
        feed::objects::<CustomResourceDefinition>(client)
            .filter(|crd| std::future::ready(is_established(crd) && known.insert(crd.metadata.uid.clone())))
    );
    while new_kinds.next().await.is_some() {
        while timeout(SETTLE, new_kinds.next()).await.is_ok() {}
        drop(running.take());
        running = spawn_controllers(group, programs)
            .inspect_err(|error| tracing::error!("the lab's controllers are down: {error}"))
            .ok();
    }
}

fn is_established(crd: &CustomResourceDefinition) -> bool {
    let mut conditions = crd.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Established" && condition.status == "True")
}
