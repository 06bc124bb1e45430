//! Where a host's record is stored.
//!
//! It is in a retained ConfigMap in the operator's namespace, which outlives an SshHost that is orphaned or
//! re-created from its manifest. The SshHost has a copy, for a restore that leaves that namespace out. Whoever can
//! write the ConfigMap can also read the hosts' SSH keys, so the ConfigMap gives nobody any new power.

use hosted_cluster_api::SshHost;
use windvane::prelude::*;

use super::{
    host::{Cx, new_word},
    plan::{Candidate, Found, HostRecord},
};
use crate::record::{self, ANNOTATION};

const KEY: &str = "record";
/// A digest of the host's address and port, by which an SshHost of another name finds the record.
const ADDRESS_LABEL: &str = "hosted.windvane.dev/address";

pub async fn load(host: &SshHost, candidates: &[Candidate], cx: &Cx) -> Result<HostRecord> {
    let name = config_map_name(host);
    let key = (cx.own_namespace(), &*name);
    let config_map = match cx.get::<ConfigMap>(key).await? {
        None => cx.fetch(key).await?,
        cached => cached,
    };
    let reported = host.status.as_ref().filter(|status| status.condition("Ready").is_some());
    if let Some(mut record) = config_map.as_ref().and_then(stored_in).or_else(|| record::read(host)) {
        // A restore can also overwrite the record of an SshHost that exists, and whose status is then newer.
        if reported.is_some_and(|status| {
            let is_reinstalled = host.spec.fresh_after.is_some() && host.spec.fresh_after == status.last_use;
            status.used_by.is_some() && status.used_by != record.status.used_by && !is_reinstalled
        }) {
            record.verified_for = None;
        }
        return Ok(record);
    }
    // 0.1.0 kept the record in the status alone. A host that it has never given out is treated as a new one.
    if let Some(status) = reported.filter(|status| status.used_by.is_some() || status.uses > 0) {
        return Ok(HostRecord {
            status: status.fields.clone(),
            marker_digest: None,
            verified_for: host.uid(),
        });
    }

    let mut record = HostRecord::from_machines(candidates);
    let same_address = Query::all().in_namespace(cx.own_namespace()).label(ADDRESS_LABEL, &address(host));
    let others: Vec<ConfigMap> = cx.fetch_list(same_address).await?;
    let is_used = others.iter().filter_map(stored_in).any(|other| other.status.used_by.is_some());
    if is_used && record.status.used_by.is_none() {
        record.quarantine(&Found::default(), new_word()?);
    }
    Ok(record)
}

/// Stores the record, and only then reports it: a Machine uses a host as soon as the status names that Machine.
pub async fn save(host: &SshHost, record: &HostRecord, cx: &Cx) -> Result<()> {
    let text = record::encode(&host.name_any(), record)?;
    let mut config_map = build::config_map(&config_map_name(host), [(KEY, &*text)]);
    config_map.metadata.namespace = Some(cx.own_namespace().into());
    config_map.labels_mut().insert(ADDRESS_LABEL.into(), address(host));
    cx.apply(config_map).retained().await?;
    cx.remember(ANNOTATION, &text).await?;
    cx.status(|status| *status = record.status.clone());
    Ok(())
}

pub async fn delete(host: &SshHost, cx: &Cx) -> Result<()> {
    match cx.child::<ConfigMap>((cx.own_namespace(), &*config_map_name(host))).await? {
        Some(config_map) => cx.delete(&config_map).await,
        None => Ok(()),
    }
}

fn stored_in(config_map: &ConfigMap) -> Option<HostRecord> {
    Some(record::decode(config_map.data.as_ref()?.get(KEY)?)?.record)
}

fn config_map_name(host: &SshHost) -> String {
    names::child(&host.name_any(), "sshhost")
}

fn address(host: &SshHost) -> String {
    names::digest(format!("{}:{}", host.spec.address.trim(), host.spec.port))
}
