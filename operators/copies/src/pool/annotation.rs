//! The facts about a pool that must survive a restore, which brings back annotations and no status.

use copies_api::DataPool;
use serde::{Deserialize, Serialize};
use windvane::{prelude::*, serde_json};

use super::Cx;

const POOL_ANNOTATION: &str = "copies.windvane.dev/pool";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Annotation {
    /// The pool that it was written on. A copy of the YAML under another name is a new pool.
    name: String,
    namespace: Option<String>,
    filesystem: Option<String>,
    node: Option<String>,
    /// In another cluster, a node of the same name may be unable to reach the restored volume.
    node_uid: Option<String>,
}

/// Fills the empty status of a restored pool. Once the status names the file system, no disk is formatted for it.
pub async fn restore_status(pool: &DataPool, cx: &Cx) -> Result<()> {
    let Some(json) = pool.annotations().get(POOL_ANNOTATION) else { return Ok(()) };
    if cx.status(|status| status.namespace.is_some()) {
        return Ok(());
    }
    let annotation: Annotation = serde_json::from_str(json)
        .map_err(|error| Error::invalid(error).context(format_args!("cannot read {POOL_ANNOTATION}")))?;
    if annotation.name != pool.name_any() {
        return Ok(());
    }
    let node = match &annotation.node {
        Some(name) => cx.get::<Node>(name).await?.filter(|node| node.uid() == annotation.node_uid),
        None => None,
    };
    cx.status(|status| {
        status.namespace = annotation.namespace;
        status.filesystem = annotation.filesystem;
        status.node = node.map(|node| node.name_any());
    });
    Ok(())
}

pub async fn save(pool: &DataPool, node_uid: Option<String>, cx: &Cx) -> Result<()> {
    let annotation = cx.status(|status| Annotation {
        name: pool.name_any(),
        namespace: status.namespace.clone(),
        filesystem: status.filesystem.clone(),
        node: status.node.clone(),
        node_uid,
    });
    cx.remember(POOL_ANNOTATION, &serde_json::to_string(&annotation)?).await
}
