//! Stands in for the kubelet where there are no nodes, so that workloads become ready.
//!
//! The pods get no node, so deleting one is immediate, and no address, so nothing dials them.

use std::{pin::pin, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::{
    api::core::v1::{Namespace, Pod},
    jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::feed;

/// While a namespace has this label, with any value, its pods stay pending.
pub const HOLD_PODS_LABEL: &str = "lab.windvane.dev/hold-pods";

const CONCURRENCY: usize = 8;
const ATTEMPTS: u32 = 5;
const RETRY: Duration = Duration::from_millis(200);

pub(crate) async fn mark_running(client: &Client) {
    let released = feed::objects::<Namespace>(client)
        .filter(|namespace| std::future::ready(!namespace.labels().contains_key(HOLD_PODS_LABEL)))
        .then(|namespace| async move {
            let pods = Api::<Pod>::namespaced(client.clone(), &namespace.name_any());
            stream::iter(pods.list(&Default::default()).await.map(|list| list.items).unwrap_or_default())
        })
        .flatten();
    let pods = pin!(stream::select(feed::objects::<Pod>(client), released));
    pods.filter(|pod| std::future::ready(is_startable(pod)))
        .for_each_concurrent(CONCURRENCY, |pod| async move {
            for _ in 0..ATTEMPTS {
                match mark(client, &pod).await {
                    // A pod that changed comes round again, and one that is gone needs nothing.
                    Err(kube::Error::Api(status)) if status.code < 500 => return,
                    Err(_) => tokio::time::sleep(RETRY).await,
                    Ok(()) => return,
                }
            }
        })
        .await;
}

fn is_startable(pod: &Pod) -> bool {
    let pending = pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Pending");
    let gated = pod.spec.iter().any(|spec| spec.scheduling_gates.iter().flatten().next().is_some());
    pending && !gated && pod.metadata.deletion_timestamp.is_none()
}

async fn mark(client: &Client, pod: &Pod) -> kube::Result<()> {
    let namespace = pod.namespace().unwrap_or_default();
    if Api::<Namespace>::all(client.clone()).get(&namespace).await?.labels().contains_key(HOLD_PODS_LABEL) {
        return Ok(());
    }
    let patch = json!({"metadata": {"resourceVersion": pod.resource_version()}, "status": running(pod)});
    let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
    pods.patch_status(&pod.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
}

fn running(pod: &Pod) -> Value {
    let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    let conditions = ["PodScheduled", "Initialized", "ContainersReady", "Ready"]
        .map(|condition| json!({"type": condition, "status": "True", "lastTransitionTime": now}));
    let containers: Vec<Value> = (pod.spec.iter().flat_map(|spec| &spec.containers))
        .map(|container| {
            json!({
                "name": container.name, "image": container.image, "imageID": "", "restartCount": 0,
                "ready": true, "started": true, "state": {"running": {"startedAt": now}},
            })
        })
        .collect();
    json!({"phase": "Running", "startTime": now, "conditions": conditions, "containerStatuses": containers})
}
