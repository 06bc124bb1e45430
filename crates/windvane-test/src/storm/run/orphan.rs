//! The `orphan` fault: the user's objects are deleted with the orphan policy, and then applied again.

use http::Method;
use serde_json::{Value, json};
use tokio::time::Instant;
use windvane::{Result, kube::api::PropagationPolicy};

use super::{Flow, Player, Stop, disturb::LAG};
use crate::{
    backup::reset,
    storm::{
        Oracle,
        baseline::Baseline,
        fault::OPERATOR_DOWN,
        oracle::Finding,
        scenario::Action,
        stage::{MANAGER, MERGE, Place},
        world::World,
    },
};

/// Deleting one of these destroys data whatever the policy is.
const NEVER_ORPHANED: [&str; 4] =
    ["namespaces", "persistentvolumeclaims", "persistentvolumes", "customresourcedefinitions"];

impl Player<'_> {
    pub(super) async fn orphan(&self) -> Flow {
        let (scene, stage) = (self.scene, self.stage);
        let Some(baseline) = self.baseline else { return Ok(()) };
        let parents = self.parents_to_orphan(baseline).await?;
        if parents.is_empty() {
            return Ok(());
        }
        // A reconcile that began before the deletion would put its owner references back.
        self.rest(LAG, stage.patience()).await?;
        if self.fault.target == OPERATOR_DOWN {
            self.stop_operator().await;
            scene.note("storm", "the operator is down", None);
        }
        let before = baseline.naming.picture(&self.snapshot());

        // A later object may depend on an earlier one, or keep it from being deleted. So all are deleted
        // at once and the latest first: the operator never serves an object whose dependency is missing.
        for (place, manifest) in parents.iter().rev() {
            scene.strike(format_args!("{} is deleted with the orphan policy", describe(manifest)));
            if let Some(entry) = scene.state().world.entries.get_mut(place) {
                entry.is_being_replaced = true;
            }
            let deleted = stage.delete(place, &PropagationPolicy::Orphan).await;
            deleted.map_err(|error| error.context(format_args!("cannot orphan {}", describe(manifest))))?;
        }
        // An operator that was down starts when no sign of the policy is left on the objects.
        self.wait_for_world(|world| parents.iter().all(|(place, _)| is_orphaning_done(world, place))).await;
        scene.state().stir();
        self.wait_until_deleted(&parents).await?;
        self.rest(LAG, stage.patience()).await?;
        let after = baseline.naming.picture(&self.snapshot());
        if let Some(finding) = baseline.deleted_orphans(&before, &after, self.fault) {
            return Err(Stop::Found(finding));
        }

        for (place, manifest) in &parents {
            scene.note("user", format_args!("{} is applied again", describe(manifest)), None);
            self.create(place, manifest).await.map_err(|error| {
                let refusal =
                    error.context(format_args!("{} is refused the second time", describe(manifest)));
                Stop::Found(Finding::new(Oracle::EndState, refusal))
            })?;
        }
        self.wait_for_replacements().await?;
        self.rest(LAG, stage.patience()).await
    }

    /// The objects with their manifests, in the order in which the scenario first applies them.
    async fn parents_to_orphan(&self, baseline: &Baseline) -> Result<Vec<(Place, Value)>> {
        let (stage, snapshot) = (self.stage, self.snapshot());
        let mut candidates = snapshot.world.parents(stage);
        candidates.retain(|(place, entry)| {
            let label = baseline.naming.label(&snapshot.namespace, place, entry);
            entry.exists
                && entry.object["metadata"]["deletionTimestamp"].is_null()
                && !NEVER_ORPHANED.contains(&place.resource.plural.as_str())
                && !baseline.is_exempt_from(&label, self.fault)
        });
        let mut parents = Vec::new();
        for step in stage.scenario.steps.iter().filter(|step| matches!(step.action, Action::Apply(_))) {
            for target in step.action.targets() {
                let applied = stage.locate(&target, &snapshot.namespace).await?;
                let found = candidates.extract_if(.., |(place, _)| **place == applied);
                parents.extend(found.map(|(place, entry)| (place.clone(), manifest(&entry.object))));
            }
        }
        Ok(parents)
    }

    async fn wait_until_deleted(&self, parents: &[(Place, Value)]) -> Flow {
        let (began, patience) = (Instant::now(), self.stage.patience());
        loop {
            let quiet = self.tick().await?;
            let state = self.scene.state();
            let Some(left) = parents.iter().find_map(|(place, _)| state.world.get(place)) else {
                return Ok(());
            };
            if quiet > patience || began.elapsed() > patience * 3 {
                let summary = format!(
                    "{} stays after its deletion with the orphan policy, with the finalizers {}",
                    describe(left),
                    left["metadata"]["finalizers"]
                );
                return Err(Stop::Found(Finding::new(Oracle::Leftovers, summary)));
            }
        }
    }

    /// The user owns the same fields as before, so that a later `apply` step has its usual effect.
    async fn create(&self, place: &Place, manifest: &Value) -> Result<()> {
        let mut object = manifest.clone();
        let managers = json!({"metadata": {"managedFields": object["metadata"]["managedFields"].take()}});
        let collection = place.resource.path(place.namespace.as_deref(), None);
        // Until the second request has been answered, the operator's own `managedFields` would be lost.
        self.scene.weather.send_modify(|weather| weather.is_frozen = true);
        let created = async {
            let path = format!("{collection}?fieldManager={MANAGER}");
            self.stage.call(Method::POST, &path, "application/json", &object).await?;
            self.stage.call(Method::PATCH, &place.path(), MERGE, &managers).await
        };
        let created = created.await;
        self.scene.weather.send_modify(|weather| weather.is_frozen = false);
        created.map(drop)
    }
}

/// Whether the garbage collector has removed the dependents' owner references, and then its own finalizer.
fn is_orphaning_done(world: &World, place: &Place) -> bool {
    world.get(place).is_none_or(|object| {
        let mut finalizers = object["metadata"]["finalizers"].as_array().into_iter().flatten();
        object["metadata"]["deletionTimestamp"].is_string() && !finalizers.any(|name| name == "orphan")
    })
}

/// The object as the user's manifest has it: without the labels, annotations and finalizers of the operator.
fn manifest(live: &Value) -> Value {
    let mut object = live.clone();
    reset(&mut object);
    let mut managers = live["metadata"]["managedFields"].as_array().cloned().unwrap_or_default();
    managers.retain(|entry| entry["manager"] == MANAGER && entry["subresource"] != "status");
    let is_users = |section: &str, member: String| {
        managers.iter().any(|entry| entry["fieldsV1"]["f:metadata"][section][&member].is_object())
    };
    let metadata = &mut object["metadata"];
    for section in ["labels", "annotations"] {
        if let Some(members) = metadata[section].as_object_mut() {
            members.retain(|name, _| is_users(&format!("f:{section}"), format!("f:{name}")));
        }
    }
    if let Some(finalizers) = metadata["finalizers"].as_array_mut() {
        finalizers.retain(|name| is_users("f:finalizers", format!("v:{name}")));
    }
    metadata["managedFields"] = json!(managers);
    object
}

fn describe(object: &Value) -> String {
    [&object["kind"], &object["metadata"]["name"]].map(|word| word.as_str().unwrap_or_default()).join(" ")
}
