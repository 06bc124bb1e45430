//! What the operator remembers of a cluster, in a ConfigMap.
//!
//! It cannot be in the manifest's status: it must outlive the manifest, as the volumes do, and
//! Zalando's CRD would drop it. Later releases must go on reading it.

use std::collections::BTreeSet;

use postgres_api::Postgresql;
use serde::{Deserialize, Serialize};
use windvane::{jiff::Timestamp, prelude::*, serde_json};

use crate::{
    agent::protocol::{Restored, Settings},
    cluster::Cx,
    ledger::{Ledger, Lsn, Phase, Seat},
    objects,
};

const KEY: &str = "record.json";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    pub ledger: Option<Ledger>,
    /// When the ledger last changed.
    pub since: Timestamp,
    /// The primary that this change has replaced, if it was silent.
    pub deposed: Option<Seat>,
    /// Where the primary's WAL was last seen to end, or 0 if that is unknown.
    pub last_seen: Lsn,
    /// The settings that every instance last ran with.
    pub good_settings: Option<Settings>,
    pub restored: Option<Restored>,
    /// The UID of this ConfigMap.
    pub config_map: String,
    /// Whether this cluster was restored from a backup of the namespace, and has yet to get its own archive folder.
    pub is_restored_copy: bool,
    /// The UID of the manifest that last had it.
    pub manifest: String,
    /// The last that was asked for together with the data's own major version.
    pub image: Option<String>,
    /// Those whose Secrets have been made, and so must not silently be made again.
    pub logins: BTreeSet<String>,
}

impl Record {
    /// The ledger, once the first primary has its data.
    pub fn founded(&self) -> Option<&Ledger> {
        self.ledger.as_ref().filter(|ledger| ledger.phase != Phase::Founding)
    }
}

/// A record, and the state of the ConfigMap that it was read from.
pub struct Kept {
    pub record: Record,
    stored: Option<ConfigMap>,
}

impl Kept {
    /// `may_have_data` says that PVCs exist, or that the manifest is known to have had data.
    pub async fn read(cx: &Cx, cluster: &Postgresql, may_have_data: bool) -> Result<Self> {
        let (name, manifest) = (name(cluster), cluster.uid().unwrap_or_default());
        let stored = cx.child::<ConfigMap>(&name).await?;
        let text = stored.as_ref().and_then(|stored| stored.data.as_ref()?.get(KEY));
        let record = text.map(|text| serde_json::from_str::<Record>(text)).transpose().map_err(|error| {
            Error::invalid(format_args!(
                "ConfigMap {name}: {error}; delete it, and the instances' copies are used"
            ))
        })?;
        // A new manifest, after the old one's volumes have been deleted, begins anew.
        let record = record.filter(|record| may_have_data || record.manifest == manifest).unwrap_or_default();
        // Only a restore gives a new UID to both the manifest and the ConfigMap. The original may still be running in
        // another Kubernetes cluster. A ledger that is lost is treated the same way, since nothing tells.
        let config_map = stored.as_ref().and_then(ResourceExt::uid).unwrap_or_default();
        let has_moved =
            record.manifest != manifest && (config_map.is_empty() || record.config_map != config_map);
        let has_own_folder =
            record.ledger.as_ref().is_some_and(|ledger| ledger.founder.starts_with(&manifest));
        let is_restored_copy = (record.is_restored_copy || may_have_data && has_moved) && !has_own_folder;
        Ok(Self { record: Record { manifest, config_map, is_restored_copy, ..record }, stored })
    }

    /// The ConfigMap, if it exists.
    pub fn config_map(&self) -> Option<&ConfigMap> {
        self.stored.as_ref()
    }

    /// Fails if somebody else has changed it since it was read.
    pub async fn save(&mut self, cx: &Cx, cluster: &Postgresql, is_retained: bool) -> Result<()> {
        let wanted = build::config_map(&name(cluster), [(KEY, serde_json::to_string_pretty(&self.record)?)]);
        self.stored = Some(cx.apply(wanted).retained_if(is_retained).based_on(self.stored.as_ref()).await?);
        Ok(())
    }
}

fn name(cluster: &Postgresql) -> String {
    objects::own_name(&cluster.name_any(), "ledger")
}

#[cfg(test)]
#[test]
fn the_record_of_every_release_is_read() {
    use stateful_rig::stored;

    for folder in stored::releases() {
        assert!(stored::decode_whole::<Record>(&stored::read(folder.join(KEY))).ledger.is_some());
    }
}
