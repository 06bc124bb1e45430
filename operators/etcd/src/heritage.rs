//! What a cluster's claims say of the data on them, and so what its members must be.
//!
//! The annotations are on retained volumes: later releases must go on reading them.

use std::collections::{BTreeMap, BTreeSet};

use etcd_api::EtcdCluster;
use windvane::{prelude::*, serde_json::json};
use windvane_stateful::{pods, volume::Storage};

use crate::{observe::Holdings, version::Version};

/// The UID of the EtcdCluster that began the data.
const FOUNDER: &str = "etcd.windvane.dev/founder";
/// A digest of what that restored.
const RESTORED: &str = "etcd.windvane.dev/restored";
/// The last version of etcd that the data was given to.
const VERSION: &str = "etcd.windvane.dev/version";

pub struct Heritage {
    pub version: Version,
    pub storage: Storage,
    /// Whether an earlier EtcdCluster of this name left the claims.
    pub is_inherited: bool,
    /// For every claim.
    pub annotations: BTreeMap<String, String>,
}

impl Heritage {
    pub fn of(cluster: &EtcdCluster, held: &Holdings) -> Result<Self> {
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

        let restored = wanted.or(had.first().map(|had| (*had).clone())).map(|restored| (RESTORED, restored));
        let annotations = [(FOUNDER, founder), (VERSION, version.to_string())].into_iter().chain(restored);
        let annotations = annotations.map(|(name, value)| (name.to_owned(), value)).collect();
        Ok(Self {
            version,
            storage: spec.storage.no_less_than(held.claims.values()),
            is_inherited,
            annotations,
        })
    }
}
