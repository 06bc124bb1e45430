//! Looks in the pools for the record of an object whose status names none.

use copies_api::{DataPool, Home};
use windvane::{
    Kind,
    access::Uses,
    kube::{Api, api::DynamicObject},
    prelude::*,
};

use super::{
    RecordedKind,
    annotation::{Provenance, annotated_provenance, is_restored},
    owner,
};
use crate::{
    FINALIZER,
    link::{Link, Linking},
    protocol::FoundRecord,
};

/// The answers of the pools.
#[derive(Default)]
pub struct Search {
    /// The pools that have answered.
    pub pools: Vec<Home>,
    /// Their records whose owner has the object's kind, namespace and name.
    pub found: Vec<FoundRecord>,
}

pub async fn provenance<K: RecordedKind>(object: &K, cx: &Context<impl Uses<Linking>>) -> Result<Provenance> {
    if let Some(provenance) = annotated_provenance(object.meta()) {
        return Ok(provenance);
    }
    let mut metadata = object.meta().clone();
    if object.finalizers().iter().any(|finalizer| finalizer == FINALIZER) {
        // The cache drops `managedFields`.
        let namespace = object.namespace().unwrap_or_default();
        let client = cx.using::<Linking>().client();
        let api = Api::<DynamicObject>::namespaced_with(client, &namespace, Kind::of::<K>().resource());
        metadata.managed_fields = api.get(&object.name_any()).await?.metadata.managed_fields;
    }
    Ok(if is_restored(&metadata) { Provenance::UnannotatedBackup } else { Provenance::Manifest })
}

/// Asks the pool that the annotation names, or else every pool whose agent is running. A copy's pool cannot be told
/// from its spec, because its image's tag may have moved.
pub async fn search<K: RecordedKind>(
    object: &K,
    provenance: &Provenance,
    cx: &Context<impl Uses<Linking>>,
) -> Result<Search> {
    let pools = match provenance {
        Provenance::New => Vec::new(),
        Provenance::Backup(location) => vec![location.pool.clone()],
        Provenance::Manifest | Provenance::ByName | Provenance::UnannotatedBackup => {
            let pools = cx.using::<Linking>().list(Query::<DataPool>::all()).await?;
            pools.iter().filter_map(running_pool).collect()
        }
    };
    let mut search = Search::default();
    for home in pools {
        if let Some(link) = Link::find(cx, &home).await? {
            search.found.extend(link.records_of(owner(object)).await?);
            search.pools.push(home);
        }
    }
    Ok(search)
}

fn running_pool(pool: &DataPool) -> Option<Home> {
    let status = pool.status.as_ref().filter(|status| status.agent.is_some())?;
    Some(Home { name: pool.name_any(), filesystem: status.filesystem.clone()? })
}
