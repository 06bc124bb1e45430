//! What a ValkeyCluster and its PVCs remember of their data, in annotations that survive a restore.
//!
//! Later releases must go on reading these annotations.

use windvane::{
    prelude::*,
    serde::{Deserialize, Serialize},
};
use windvane_stateful::{annotations, volume};

use crate::{
    api::ValkeyCluster,
    cluster::Cx,
    observe::Holdings,
    plan::{Shard, StaleMembers, StaleRecord},
};

/// On the ValkeyCluster.
const HISTORY_ANNOTATION: &str = "valkey.windvane.dev/history";
/// On the ValkeyCluster, while any member has missed writes.
const STALE_ANNOTATION: &str = "valkey.windvane.dev/stale";
/// On each PVC: the highest minor version that a member has run, such as `9.1`.
const VERSION_ANNOTATION: &str = "valkey.windvane.dev/version";

#[derive(Serialize, Deserialize)]
#[serde(crate = "windvane::serde")]
struct History {
    formed: bool,
}

/// A list, because JSON has no numbers as keys.
#[derive(Serialize, Deserialize)]
#[serde(crate = "windvane::serde")]
struct Stale {
    shards: Vec<(Shard, StaleMembers)>,
}

/// A version of Valkey without its patch, as the major and the minor number.
type Minor = (u32, u32);

/// Whether this ValkeyCluster, or the one that it was restored from, has served all slots.
pub fn has_formed(cluster: &ValkeyCluster) -> Result<bool> {
    let history = annotations::read::<History>(cluster, HISTORY_ANNOTATION)?;
    Ok(history.is_some_and(|history| history.formed) || cluster.status.iter().any(|status| status.formed))
}

pub async fn record_formed(cx: &Cx, cluster: &ValkeyCluster) -> Result<()> {
    annotations::write(cx, cluster, HISTORY_ANNOTATION, &History { formed: true }).await
}

pub fn stale_members(cluster: &ValkeyCluster) -> Result<StaleRecord> {
    let stale = annotations::read::<Stale>(cluster, STALE_ANNOTATION)?;
    Ok(stale.into_iter().flat_map(|stale| stale.shards).collect())
}

pub async fn record_stale_members(cx: &Cx, cluster: &ValkeyCluster, record: StaleRecord) -> Result<()> {
    if record.is_empty() {
        return cx.forget(STALE_ANNOTATION).await;
    }
    annotations::write(cx, cluster, STALE_ANNOTATION, &Stale { shards: record.into_iter().collect() }).await
}

/// Refuses a version that is older than the data. The CRD's rule does that only for an object that is changed, and not
/// for one that is created on existing volumes. With `spec.image` set, the version in that image is unknown.
pub fn check_version(cluster: &ValkeyCluster, held: &Holdings) -> Result<()> {
    let asked = &cluster.spec.version;
    match recorded_version(held) {
        Some((major, minor)) if cluster.spec.image.is_none() && minor_of(asked) < Some((major, minor)) => {
            let message = format!(
                "the volumes have data of Valkey {major}.{minor}, which {asked} may not open: set version to \"{major}.{minor}\""
            );
            Err(Error::invalid(message).with_reason("VersionRefused"))
        }
        _ => Ok(()),
    }
}

/// Annotates a member's PVC. `running` has the version of each member that answers.
pub fn annotate_pvc(pvc: &mut PersistentVolumeClaim, held: &Holdings, running: &[String], has_formed: bool) {
    let existing = held.claims.values().find(|existing| existing.name_any() == pvc.name_any());
    volume::mark_initialized(pvc, existing, has_formed);
    let running = running.iter().filter_map(|version| minor_of(version));
    if let Some((major, minor)) = running.chain(recorded_version(held)).max() {
        pvc.annotations_mut().insert(VERSION_ANNOTATION.into(), format!("{major}.{minor}"));
    }
}

fn recorded_version(held: &Holdings) -> Option<Minor> {
    let pvcs = held.claims.values().filter(|pvc| !pvc.is_deleted());
    pvcs.filter_map(|pvc| minor_of(pvc.annotations().get(VERSION_ANNOTATION)?)).max()
}

fn minor_of(version: &str) -> Option<Minor> {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}
