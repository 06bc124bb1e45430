//! What a cluster's claims say of the data on them, and so what its members must be.
//!
//! The annotations are on retained volumes: later releases must go on reading them.

use std::collections::{BTreeMap, BTreeSet};

use etcd_api::EtcdCluster;
use windvane::{prelude::*, serde_json::json};
use windvane_stateful::{pods, volume::Storage};

use crate::{history::History, observe::Holdings, version::Version};

/// The UID of the EtcdCluster that began the data.
const FOUNDER: &str = "etcd.windvane.dev/founder";
/// The same as [`History::cluster_uid`], for an EtcdCluster that is created again from its manifest.
const CLUSTER_UID: &str = "etcd.windvane.dev/cluster-uid";
/// A digest of what the first EtcdCluster restored.
const RESTORED: &str = "etcd.windvane.dev/restored";
/// The last version of etcd that the data was given to.
const VERSION: &str = "etcd.windvane.dev/version";

pub struct Heritage {
    pub version: Version,
    pub storage: Storage,
    /// Whether an earlier EtcdCluster of this name left the claims.
    pub is_inherited: bool,
    /// See [`History::cluster_uid`].
    pub cluster_uid: String,
    /// For every claim.
    pub annotations: BTreeMap<String, String>,
}

impl Heritage {
    pub fn of(cluster: &EtcdCluster, held: &Holdings, history: Option<&History>) -> Result<Self> {
        let values = |name| {
            BTreeSet::from_iter(held.claims.values().filter_map(|claim| claim.annotations().get(name)))
        };
        let refuse = |why: &str| {
            let claims = Vec::from_iter(held.claims.values().map(ResourceExt::name_any)).join(", ");
            Err(Error::invalid(format_args!("the claims {claims} {why}")).with_reason("VolumesInTheWay"))
        };
        let (spec, uid, founders) = (&cluster.spec, cluster.uid().unwrap_or_default(), values(FOUNDER));
        if founders.len() > 1 {
            return refuse("are not all of one cluster: delete those that do not belong");
        }
        let founder = founders.first().map_or(uid.clone(), |founder| (*founder).clone());
        let is_inherited = founder != uid;
        let (wanted, had) =
            (spec.restore.as_ref().map(|restore| pods::digest(json!(restore))), values(RESTORED));
        if is_inherited && wanted.as_ref().is_some_and(|wanted| !had.contains(wanted)) {
            return refuse(
                "have an earlier cluster's data: delete them to restore, or remove `restore` to take them back",
            );
        }

        let given = values(VERSION).into_iter().filter_map(|version| Version::parse(version)).max();
        // What has been seen to run comes first: what was given may be a typing error.
        let running = cluster.status.as_ref().and_then(|status| Version::parse(status.version.as_ref()?));
        let version = Version::choose(&spec.version, running.or(given.filter(|_| is_inherited)))?;
        given.map_or(Ok(()), |given| version.check_opens(given))?;

        // The backups of release 0.1.0 have the UID of the EtcdCluster that was running.
        let has_run = cluster.status.as_ref().is_some_and(|status| status.epoch > 0);
        // A new cluster must not take the identity of PVCs that are being deleted, or it would expire their backups.
        let on_pvcs = |name| {
            let mut staying = held.claims.values().filter(|pvc| !pvc.is_deleted());
            staying.find_map(|pvc| pvc.annotations().get(name))
        };
        let cluster_uid = (on_pvcs(CLUSTER_UID).or(history.map(|history| &history.cluster_uid)))
            .or(on_pvcs(FOUNDER).filter(|_| !has_run))
            .unwrap_or(&uid)
            .clone();

        let restored = wanted.or(had.first().map(|had| (*had).clone())).map(|restored| (RESTORED, restored));
        let annotations =
            [(FOUNDER, founder), (CLUSTER_UID, cluster_uid.clone()), (VERSION, version.to_string())];
        let annotations = annotations.into_iter().chain(restored);
        let annotations = annotations.map(|(name, value)| (name.to_owned(), value)).collect();
        Ok(Self {
            version,
            storage: spec.storage.no_less_than(held.claims.values()),
            is_inherited,
            cluster_uid,
            annotations,
        })
    }
}
