//! Creating the objects of a backup.

use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep};
use windvane::{
    Error, Result,
    kube::{
        self, Client,
        api::{DynamicObject, Patch, PatchParams, PostParams},
    },
};

use super::{
    selection::{Item, if_found},
    volumes,
};

const FIELD_MANAGER: &str = "restore";
/// Admission works from caches, and refuses an object until they have its Namespace or ServiceAccount.
const ADMISSION_DEADLINE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(100);

pub(super) async fn recreate(client: &Client, items: &[Item]) -> Result<()> {
    let mut reserved = Vec::new();
    for item in items {
        let mut item = item.clone();
        reserved.extend(volumes::reserve(client, &mut item.object).await?);
        create(client, &item).await.map_err(|error| error.context(format_args!("cannot restore {item}")))?;
    }
    for volume in reserved {
        volumes::finish(client, &volume).await?;
    }
    Ok(())
}

async fn create(client: &Client, item: &Item) -> Result<()> {
    let api = item.api(client);
    let mut object: DynamicObject = serde_json::from_value(item.object.clone())?;
    let managed_fields = object.metadata.managed_fields.take();
    let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), ..PostParams::default() };
    let deadline = Instant::now() + ADMISSION_DEADLINE;
    loop {
        match api.create(&params, &object).await {
            Ok(_) => break,
            Err(kube::Error::Api(status)) if status.reason == "AlreadyExists" => return Ok(()),
            Err(kube::Error::Api(status))
                if matches!(status.code, 403 | 404) && Instant::now() < deadline =>
            {
                sleep(RETRY).await;
            }
            Err(error) => return Err(Error::from(error)),
        }
    }
    // A create gives every field to its sender, so Velero sets the managers in a second request.
    if let Some(managed_fields) = managed_fields {
        let patch = Patch::Merge(json!({"metadata": {"managedFields": managed_fields}}));
        if_found(api.patch(item.name(), &PatchParams::default(), &patch).await)?;
    }
    Ok(())
}
