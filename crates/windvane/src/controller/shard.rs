//! Splitting a fleet between operators by `--selector`, and moving an object from one to another.
//!
//! A shard acts only on parents that carry its *claim*, a label set by compare-and-swap. It gives the
//! claim up once the parent has left its selector and its last pass has ended. Another shard takes
//! a claim by force only if the holder's Lease has run out. Children carry their shard's name too, so
//! that each shard caches only its own; they are relabelled before the first pass after a move.

use std::{collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::core::{Expression, Selector, SelectorExt};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::sleep;

use super::{Controller, Pass};
use crate::{
    Key, Kind, Result, cache,
    cluster::{Call, Fault},
    context::Site,
    lease::Sighting,
    names,
    queue::Priority,
};

/// With the operator's name after it, the label on a parent that names the shard that holds it.
pub(crate) const CLAIM_PREFIX: &str = "shard.windvane.dev/";

/// After a claim, until the children have been relabelled.
const ARRIVING: &str = ".new";

/// How often to look at the Lease of a shard that holds what we are to serve.
pub(super) const RECHECK: Duration = Duration::from_secs(3);

pub(crate) struct Shard {
    /// That of its Lease.
    pub name: Arc<str>,
    pub(super) selector: Selector,
}

/// Of other shards' Leases, by name.
pub(super) type Sightings = Mutex<HashMap<String, Sighting>>;

impl Controller {
    fn claim_label(&self) -> String {
        format!("{CLAIM_PREFIX}{}", self.runtime.cluster.server.operator)
    }

    /// The Lease of an operator with no selector, which holds all that has no claim.
    fn unsharded(&self) -> String {
        names::child(&self.runtime.cluster.server.operator, "")
    }

    /// Gives up the claim on an object that is no longer in our mirror. Called in its turn.
    pub(super) async fn release(&self, key: &Key) -> Result<(), Fault> {
        let (Some(shard), cluster, label) = (&self.shard, &self.runtime.cluster, self.claim_label()) else {
            return Ok(());
        };
        let Some(object) = cluster.sources(&self.outline.kind).fetch(key).await? else { return Ok(()) };
        let labels = object.labels();
        if labels.get(&label).is_some_and(|claim| *claim.trim_end_matches(ARRIVING) == *shard.name)
            && !shard.selector.matches(&labels)
        {
            let patch =
                json!({"metadata": {"resourceVersion": object.version.to_string(), "labels": {label: null}}});
            cluster.write(key, Call::get(&self.outline.kind, key).merge_patch(&patch)).await?;
        }
        Ok(())
    }

    /// Queues what we hold and no longer select, having been down or a standby when it was moved.
    pub(super) async fn find_departed(&self) {
        let Some(shard) = &self.shard else { return };
        let (cluster, kind) = (&self.runtime.cluster, &self.outline.kind);
        let held = Expression::In(
            self.claim_label(),
            ["", ARRIVING].map(|end| format!("{}{end}", shard.name)).into(),
        )
        .into();
        for watched in cluster.watched(kind) {
            let target = cluster.sources(kind).target(watched, &held);
            // Whatever fails here fails for the parents' own watch too, which says so.
            let objects = loop {
                match cache::list(&target, false).await {
                    Ok((objects, _)) => break objects,
                    Err(_) => sleep(RECHECK).await,
                }
            };
            for object in objects.iter().filter(|object| !shard.selector.matches(&object.labels())) {
                self.queue.wake(&object.key, Priority::Normal, None);
            }
        }
    }

    /// Whether another shard may have a leader for this namespace.
    async fn is_led(&self, other: &str, namespace: Option<&str>) -> Result<bool> {
        let call = Call::get(&Kind::of::<Lease>(), &Key::new(Some(self.runtime.own_namespace()), other));
        let lease: Lease = match self.runtime.cluster.server.send(call).await {
            // There may never have been an operator without shards.
            Err(fault) if fault.code() == Some(404) && *other == self.unsharded() => return Ok(false),
            Err(fault) if fault.code() == Some(404) => {
                // A shard whose Lease was deleted may lead for one more term.
                let spec = LeaseSpec { holder_identity: Some(other.to_owned()), ..LeaseSpec::default() };
                Lease { spec: Some(spec), ..Lease::default() }
            }
            answer => serde_json::from_str(&answer?)?,
        };
        let usual = self.runtime.settings.lease_duration;
        let leaders = self.sightings.lock().entry(other.to_owned()).or_default().live_leaders(&lease, usual);
        Ok(leaders.values().any(|leader| leader.leads.contains(namespace)))
    }
}

impl Pass {
    /// Makes the parent this shard's, unless another still holds it. Returns whether to go on.
    pub(super) async fn claim(self: &Arc<Self>) -> Result<bool> {
        let controller = &self.controller;
        let claim =
            self.meta.labels.as_ref().and_then(|labels| labels.get(&controller.claim_label())).cloned();
        let ours = controller.shard.as_ref().map(|shard| &*shard.name);
        if claim.as_deref() == ours || !controller.outline.may_mark_parent() {
            return Ok(true);
        }
        let holder =
            claim.map_or_else(|| controller.unsharded(), |claim| claim.trim_end_matches(ARRIVING).to_owned());
        if Some(&*holder) != ours && controller.is_led(&holder, self.parent.key.namespace()).await? {
            return Ok(false);
        }
        if let Some(name) = ours {
            let site = Site::home(self);
            let strays = site.children_of_other_shards().await?;
            if !strays.is_empty() {
                // Whoever next finds this in place of a whole claim relabels them again.
                self.set_claim(Some(format!("{name}{ARRIVING}"))).await?;
                site.relabel(&strays).await?;
            }
        }
        // An operator with no shards removes the claim, since its children will lose their label.
        self.set_claim(ours.map(str::to_owned)).await.map(|()| true)
    }

    async fn set_claim(&self, claim: Option<String>) -> Result<()> {
        let (mut latest, label) = (self.latest.lock().await, self.controller.claim_label());
        let mut labels = latest.labels();
        labels.remove(&label);
        labels.extend(claim.map(|claim| (label, claim)));
        self.swap(&mut latest, "/metadata/labels", json!(labels)).await.map_err(|fault| self.lost_race(fault))
    }
}
