//! The `foreground` fault: the user deletes with the foreground policy.
//!
//! With that policy the garbage collector deletes an object's children while the object still exists,
//! and so races with the operator's cleanup. Storm holds the operator back, so that it always loses.

use serde_json::Value;
use tokio::time::sleep;
use windvane::kube::api::PropagationPolicy;

use super::{Flow, Player, disturb::LAG};
use crate::storm::{fault::Sort, scenario::Action, stage::Place, world::World};

impl Player<'_> {
    pub(super) fn is_foreground_deletion(&self) -> bool {
        self.sort() == Sort::Foreground
            && matches!(self.stage.scenario.steps[self.step].action, Action::Delete(_))
    }

    pub(super) fn freeze_operator(&self) {
        self.scene.weather.send_modify(|weather| weather.is_frozen = true);
        self.scene.strike("the deletion is in the foreground, and the operator is held back");
    }

    /// Waits until the garbage collector has done all that it can do alone, and lets the operator go on.
    pub(super) async fn let_garbage_collector_go_first(&self) -> Flow {
        let (scene, stage) = (self.scene, self.stage);
        for target in stage.scenario.steps[self.step].action.targets() {
            let place = stage.locate(&target, &scene.namespace).await?;
            self.wait_for_world(|world| world.get(&place).is_none_or(is_terminating)).await;
            // The garbage collector does not wait for a child without `blockOwnerDeletion`, and so deletes it early
            // only some of the time. Storm makes sure that it happens.
            let children = non_blocking_children(&scene.state().world, &place);
            for child in children {
                // The garbage collector may have been first.
                let _ = stage.delete(&child, &PropagationPolicy::Background).await;
            }
        }
        self.wait_for_world(|world| !has_garbage(world)).await;
        // The pods of a workload are deleted next, and storm does not watch those.
        sleep(LAG).await;
        scene.note("storm", "the garbage collector has acted, and the operator goes on", None);
        scene.weather.send_modify(|weather| weather.is_frozen = false);
        scene.state().stir();
        Ok(())
    }
}

fn is_terminating(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

/// The objects whose only owner is `parent`, and that do not block its deletion.
fn non_blocking_children(world: &World, parent: &Place) -> Vec<Place> {
    let Some(parent) = world.entries.get(parent) else { return Vec::new() };
    let is_child = |object: &Value| {
        matches!(
            object["metadata"]["ownerReferences"].as_array().map(Vec::as_slice),
            Some([owner]) if owner["uid"] == parent.object["metadata"]["uid"] && owner["blockOwnerDeletion"] != true
        )
    };
    let children = world.ours().filter(|(_, entry)| entry.exists && is_child(&entry.object));
    children.map(|(place, _)| place.clone()).collect()
}

/// Whether the garbage collector has yet to delete an object, or to remove one of its owner references.
fn has_garbage(world: &World) -> bool {
    let is_collected = |owner: &Value| {
        world.ours().any(|(_, entry)| {
            let metadata = &entry.object["metadata"];
            let mut finalizers = metadata["finalizers"].as_array().into_iter().flatten();
            metadata["uid"] == owner["uid"]
                && (!entry.exists || finalizers.any(|name| name == "foregroundDeletion"))
        })
    };
    let mut live = world.ours().filter(|(_, entry)| entry.exists && !is_terminating(&entry.object));
    live.any(|(_, entry)| {
        entry.object["metadata"]["ownerReferences"].as_array().into_iter().flatten().any(is_collected)
    })
}
