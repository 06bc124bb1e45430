//! The default StorageClass, and the provisioner behind it.

use std::time::Duration;

use futures::{Stream, StreamExt, stream};
use k8s_openapi::{
    api::{
        core::v1::{Event, PersistentVolume, PersistentVolumeClaim},
        storage::v1::StorageClass,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use super::{
    Fleet,
    disk::{Disk, MIN_SIZE},
};
use crate::feed;

const CLASS: &str = "lab";
const PROVISIONER: &str = "lab.windvane.dev/local";
/// How soon what has failed is tried again.
const RETRY: Duration = Duration::from_secs(5);

type Trouble = Box<dyn std::error::Error + Send + Sync>;

pub(crate) async fn make_class(client: &Client) -> kube::Result<()> {
    let class = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": CLASS, "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
        "provisioner": PROVISIONER,
        "volumeBindingMode": "WaitForFirstConsumer",
        "allowVolumeExpansion": true,
    });
    Api::<StorageClass>::all(client.clone()).patch(CLASS, &params(), &Patch::Apply(class)).await.map(drop)
}

/// Yields whenever there may be something to [`provide`].
pub(crate) fn changes(client: &Client) -> impl Stream<Item = ()> + use<> {
    let claims = feed::objects::<PersistentVolumeClaim>(client).map(drop);
    let volumes = feed::objects::<PersistentVolume>(client).map(drop);
    let ticks = stream::repeat(()).then(|()| tokio::time::sleep(RETRY));
    stream::select(stream::select(claims, volumes), ticks).ready_chunks(usize::from(u8::MAX)).map(drop)
}

/// Makes, grows and removes volumes, as the claims say.
pub(crate) async fn provide(client: &Client, fleet: &mut Fleet<'_>) {
    let volumes = Api::<PersistentVolume>::all(client.clone());
    let Ok(existing) = volumes.list(&Default::default()).await else { return };
    let Ok(claims) = Api::<PersistentVolumeClaim>::all(client.clone()).list(&Default::default()).await else {
        return;
    };
    for claim in claims {
        if let Err(trouble) = serve(client, fleet, &claim, &existing.items).await {
            complain(client, &claim, &trouble).await;
        }
    }
    for volume in existing {
        let state = json!(volume);
        let is_spent = state["status"]["phase"] == "Released"
            && state["spec"]["persistentVolumeReclaimPolicy"] == "Delete";
        if is_spent
            && volume.annotations().get("pv.kubernetes.io/provisioned-by").is_some_and(|by| by == PROVISIONER)
            && fleet.destroy_disk(&volume.name_any()).is_ok()
        {
            let _ = volumes.delete(&volume.name_any(), &Default::default()).await;
        }
    }
}

async fn serve(
    client: &Client,
    fleet: &mut Fleet<'_>,
    claim: &PersistentVolumeClaim,
    volumes: &[PersistentVolume],
) -> Result<(), Trouble> {
    let (annotations, state) = (claim.annotations(), json!(claim));
    let is_ours =
        annotations.get("volume.kubernetes.io/storage-provisioner").is_some_and(|by| by == PROVISIONER);
    let spec = &state["spec"];
    // A PVC that was restored from a backup has another UID than its volume's name has, and no annotations.
    let name = spec["volumeName"]
        .as_str()
        .map_or_else(|| format!("pvc-{}", claim.uid().unwrap_or_default()), str::to_owned);
    let volume = volumes.iter().find(|volume| volume.name_any() == name);
    let selected = annotations.get("volume.kubernetes.io/selected-node").filter(|_| is_ours);
    let Some(node) = volume.map_or(selected, node_of) else { return Ok(()) };
    let modes = spec["accessModes"].as_array().into_iter().flatten();
    if spec["volumeMode"] == "Block"
        || !spec["dataSourceRef"].is_null()
        || modes.filter_map(|mode| mode.as_str()).any(|mode| mode.ends_with("Many"))
    {
        return Err("the lab's volumes are empty file systems on one node".into());
    }
    let size = spec["resources"]["requests"]["storage"]
        .as_str()
        .and_then(bytes)
        .ok_or("the size is out of range")?
        .max(MIN_SIZE);
    let has = |capacity: &serde_json::Value| capacity["storage"].as_str().and_then(bytes) >= Some(size);
    let capacity = json!({"storage": Quantity(format!("{}Ki", size.div_ceil(1024)))});
    let api = Api::<PersistentVolume>::all(client.clone());

    match volume {
        None if spec["volumeName"].is_null() && claim.metadata.deletion_timestamp.is_none() => {
            let path = fleet.ensure_disk(node, &name, size).map(Disk::path)?;
            let on_node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
            let volume = json!({
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": PROVISIONER}},
                "spec": {
                    "capacity": capacity, "accessModes": spec["accessModes"], "storageClassName": spec["storageClassName"],
                    "claimRef": claim.object_ref(&()), "persistentVolumeReclaimPolicy": "Delete", "local": {"path": path},
                    "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
                },
            });
            api.patch(&name, &params(), &Patch::Apply(volume)).await?;
        }
        Some(_) if state["status"]["phase"] == "Bound" && !has(&state["status"]["capacity"]) => {
            fleet.ensure_disk(node, &name, size)?;
            api.patch(&name, &Default::default(), &Patch::Merge(json!({"spec": {"capacity": capacity}})))
                .await?;
            let claims = Api::<PersistentVolumeClaim>::namespaced(
                client.clone(),
                &claim.namespace().unwrap_or_default(),
            );
            claims
                .patch_status(
                    &claim.name_any(),
                    &Default::default(),
                    &Patch::Merge(json!({"status": {"capacity": capacity}})),
                )
                .await?;
        }
        _ => {}
    }
    Ok(())
}

/// The node that has the disk of a volume, if this provisioner has made it.
fn node_of(volume: &PersistentVolume) -> Option<&String> {
    volume.annotations().get("pv.kubernetes.io/provisioned-by").filter(|by| *by == PROVISIONER)?;
    let terms = &volume.spec.as_ref()?.node_affinity.as_ref()?.required.as_ref()?.node_selector_terms;
    terms.first()?.match_expressions.as_ref()?.first()?.values.as_ref()?.first()
}

/// One event for each claim, where `kubectl describe` shows it.
async fn complain(client: &Client, claim: &PersistentVolumeClaim, trouble: &Trouble) {
    let name = format!("pvc-{}", claim.uid().unwrap_or_default());
    let event = json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"name": name}, "involvedObject": claim.object_ref(&()),
        "type": "Warning", "reason": "ProvisioningFailed", "message": trouble.to_string(), "source": {"component": PROVISIONER},
    });
    let events = Api::<Event>::namespaced(client.clone(), &claim.namespace().unwrap_or_default());
    let _ = events.patch(&name, &params(), &Patch::Apply(event)).await;
}

fn params() -> PatchParams {
    PatchParams::apply("windvane-lab").force()
}

/// A quantity in the form in which the server stores it: a whole number and a suffix.
fn bytes(quantity: &str) -> Option<u64> {
    let (number, suffix) =
        quantity.split_at(quantity.find(|c: char| !c.is_ascii_digit()).unwrap_or(quantity.len()));
    let number: u64 = number.parse().ok()?;
    let power =
        |letter: &str| "KMGTPE".find(&letter.to_uppercase()).and_then(|at| u32::try_from(at + 1).ok());
    let scale = match suffix {
        "" => 1,
        "m" => return Some(number.div_ceil(1000)),
        _ if suffix.starts_with('e') => 10u64.checked_pow(suffix[1..].parse().ok()?)?,
        _ if suffix.ends_with('i') => 1024u64.pow(power(&suffix[..1])?),
        _ => 1000u64.pow(power(suffix)?),
    };
    number.checked_mul(scale)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_stored_form_of_a_quantity_is_read() {
        for (text, bytes) in [
            ("5", 5),
            ("2k", 2000),
            ("3Mi", 3 << 20),
            ("1G", 1_000_000_000),
            ("12e6", 12_000_000),
            ("1500m", 2),
        ] {
            assert_eq!(super::bytes(text), Some(bytes), "{text}");
        }
        assert_eq!(super::bytes("99Ei"), None);
    }
}
