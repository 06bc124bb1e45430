//! Keeping a PVC's PersistentVolume, and binding the restored PVC to it.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use windvane::{
    Error, Result,
    k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim},
    kube::{
        Api, Client, ResourceExt,
        api::{Patch, PatchParams},
    },
};

use super::{
    reset::{remove, type_of},
    selection::Item,
};

/// On a PersistentVolume whose reclaim policy was `Delete`, until its restored PVC is bound.
const RETAINED_ANNOTATION: &str = "test.windvane.dev/retained-for-restore";
const DEADLINE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(50);

/// Makes the volumes of the backup's PVCs outlive those PVCs.
pub(super) async fn retain(client: &Client, items: &[Item]) -> Result<()> {
    for name in items.iter().filter_map(|item| volume_name(&item.object)) {
        let spec = volumes(client).get_opt(name).await?.and_then(|volume| volume.spec);
        if spec.and_then(|spec| spec.persistent_volume_reclaim_policy).as_deref() == Some("Delete") {
            set_reclaim_policy(client, name, "Retain", Some("true")).await?;
        }
    }
    Ok(())
}

/// If `object` is a PVC whose volume is free, reserves the volume for it and returns the volume's name.
pub(super) async fn reserve(client: &Client, object: &mut Value) -> Result<Option<String>> {
    let Some(name) = volume_name(object).map(str::to_owned) else { return Ok(None) };
    let Some(volume) = volumes(client).get_opt(&name).await? else {
        // The volume was deleted after the backup, so the PVC gets a new and empty one.
        remove(object, "/spec", &["volumeName"]);
        return Ok(None);
    };
    if is_in_use(client, &volume).await? {
        return Ok(None);
    }
    let metadata = &object["metadata"];
    let pvc = json!({"namespace": metadata["namespace"], "name": metadata["name"], "uid": null, "resourceVersion": null});
    patch(client, &name, json!({"spec": {"claimRef": pvc}})).await?;
    // If the volume controller saw the PVC before this change, it would not look again for 15 s.
    wait_for_phase(client, &name, &["Available", "Bound"]).await?;
    Ok(Some(name))
}

/// Waits until a reserved volume is bound, and gives it its own reclaim policy back.
pub(super) async fn finish(client: &Client, name: &str) -> Result<()> {
    let volume = wait_for_phase(client, name, &["Bound"]).await?;
    if volume.annotations().contains_key(RETAINED_ANNOTATION) {
        set_reclaim_policy(client, name, "Delete", None).await?;
    }
    Ok(())
}

/// Whether the PVC that the volume is bound to still exists.
async fn is_in_use(client: &Client, volume: &PersistentVolume) -> Result<bool> {
    let Some(bound) = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()) else { return Ok(false) };
    let pvcs = Api::<PersistentVolumeClaim>::namespaced(
        client.clone(),
        bound.namespace.as_deref().unwrap_or_default(),
    );
    let pvc = pvcs.get_opt(bound.name.as_deref().unwrap_or_default()).await?;
    Ok(pvc.is_some_and(|pvc| pvc.metadata.uid == bound.uid))
}

async fn wait_for_phase(client: &Client, name: &str, phases: &[&str]) -> Result<PersistentVolume> {
    let deadline = Instant::now() + DEADLINE;
    loop {
        let volume = volumes(client).get(name).await?;
        let phase = volume.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default();
        if phases.contains(&phase) {
            return Ok(volume);
        }
        if Instant::now() > deadline {
            return Err(Error::failed(format_args!(
                "PersistentVolume {name} is {phase}, and does not become {}",
                phases.join(" or ")
            )));
        }
        sleep(POLL).await;
    }
}

async fn set_reclaim_policy(
    client: &Client,
    name: &str,
    policy: &str,
    annotation: Option<&str>,
) -> Result<()> {
    let change = json!({
        "metadata": {"annotations": {RETAINED_ANNOTATION: annotation}},
        "spec": {"persistentVolumeReclaimPolicy": policy},
    });
    patch(client, name, change).await
}

async fn patch(client: &Client, name: &str, change: Value) -> Result<()> {
    volumes(client).patch(name, &PatchParams::default(), &Patch::Merge(change)).await?;
    Ok(())
}

fn volumes(client: &Client) -> Api<PersistentVolume> {
    Api::all(client.clone())
}

fn volume_name(object: &Value) -> Option<&str> {
    object["spec"]["volumeName"].as_str().filter(|_| type_of(object) == ("v1", "PersistentVolumeClaim"))
}
