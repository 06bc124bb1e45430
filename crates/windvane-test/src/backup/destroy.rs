//! Removing objects as a disaster does: no finalizer runs.

use std::{cmp::Reverse, time::Duration};

use serde_json::json;
use tokio::time::{Instant, sleep};
use windvane::{
    Error, Result,
    kube::{
        Client,
        api::{DeleteParams, Patch, PatchParams},
    },
};

use super::{
    reset::{restore_order, type_of},
    selection::{Item, Selection, if_found},
};

const DEADLINE: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(100);
/// With 0 the pod would be removed while its containers still ran, and wrote to the volumes.
const POD_GRACE_SECONDS: u32 = 1;
/// A pod that is still there after this long is on a node that is down, and is removed by force.
const KUBELET_DEADLINE: Duration = Duration::from_secs(60);

pub(super) async fn destroy(client: &Client, selection: &Selection) -> Result<()> {
    let began = Instant::now();
    // Kubernetes' controllers may replace what is deleted, until their own objects are deleted too.
    loop {
        let mut items = selection.list(client).await?;
        if items.is_empty() {
            return Ok(());
        }
        // Nothing new can be created in a Namespace that is terminating, so it is deleted first. In
        // the reverse of the restore's order, a workload is deleted before its pods.
        items.sort_by_cached_key(|item| {
            (type_of(&item.object) != ("v1", "Namespace"), Reverse(restore_order(&item.resource)))
        });
        for item in &items {
            delete(client, item, POD_GRACE_SECONDS).await?;
        }
        for item in &items {
            wait_until_deleted(client, item, began).await?;
        }
        if began.elapsed() > DEADLINE {
            return Err(Error::failed(format_args!("something keeps creating {}", items[0])));
        }
    }
}

async fn delete(client: &Client, item: &Item, pod_grace_seconds: u32) -> Result<()> {
    let api = item.api(client);
    let remove_finalizers = async || {
        let patch = Patch::Merge(json!({"metadata": {"finalizers": null}}));
        if_found(api.patch(item.name(), &PatchParams::default(), &patch).await)
    };
    let mut params = DeleteParams::background();
    if type_of(&item.object) == ("v1", "Pod") {
        params = params.grace_period(pod_grace_seconds);
    }
    if item.object["metadata"]["finalizers"].is_array() {
        remove_finalizers().await?;
    }
    let answer = if_found(api.delete(item.name(), &params).await)
        .map_err(|error| Error::from(error).context(format_args!("cannot delete {item}")))?;
    // A controller that is still running may have put its finalizer back.
    if answer.and_then(|answer| answer.left()).is_some_and(|left| left.metadata.finalizers.is_some()) {
        remove_finalizers().await?;
    }
    Ok(())
}

async fn wait_until_deleted(client: &Client, item: &Item, began: Instant) -> Result<()> {
    let api = item.api(client);
    let uid = item.object["metadata"]["uid"].as_str();
    while api.get_metadata_opt(item.name()).await?.is_some_and(|live| live.metadata.uid.as_deref() == uid) {
        if began.elapsed() > DEADLINE {
            return Err(Error::failed(format_args!("{item} is still there {DEADLINE:?} after its deletion")));
        }
        if began.elapsed() > KUBELET_DEADLINE {
            delete(client, item, 0).await?;
        }
        sleep(POLL).await;
    }
    Ok(())
}
