//! The `restore` fault: every object is lost, and then restored from a backup that was taken just before.

use serde_json::Value;
use windvane::{
    Key,
    kube::api::{ApiResource, GroupVersionKind},
};

use super::{Flow, Player, Stop, disturb::LAG};
use crate::{
    Backup,
    backup::{Selection, is_completed},
    storm::{
        Oracle,
        fault::WITHOUT_MANAGED_FIELDS,
        oracle::Finding,
        stage::{MANAGER, Place},
        world::Origin,
    },
};

impl Player<'_> {
    pub(super) async fn restore(&self) -> Flow {
        let (scene, client) = (self.scene, &self.stage.client);
        self.stop_operator().await;
        let mut backup = Backup::take(client, self.selection()).await?;
        if self.fault.target == WITHOUT_MANAGED_FIELDS {
            // The user's objects keep theirs, or a later `apply` step could not remove a field.
            for object in backup.objects_mut().filter(|object| !is_written_by_user(object)) {
                object["metadata"]["managedFields"].take();
            }
        }
        for (place, entry) in scene.state().world.entries.iter_mut().filter(|(_, entry)| entry.exists) {
            let is_in_backup = backup.objects().any(|object| is_at(object, &entry.object["kind"], place));
            entry.is_being_replaced = is_in_backup;
            let is_covered =
                place.namespace.as_ref() == Some(&scene.namespace) || entry.origin >= Some(Origin::Operator);
            entry.is_not_restored = is_covered && is_completed(&entry.object);
        }

        scene.strike("the operator is stopped, and every object is lost");
        backup.destroy(client).await.map_err(|error| error.context("cannot prepare the restore"))?;
        scene.note("storm", format_args!("{} objects are restored", backup.objects().count()), None);
        backup.recreate(client).await.map_err(|error| Stop::Found(Finding::new(Oracle::EndState, error)))?;
        self.wait_for_replacements().await?;
        // If the operator writes no status, all looks right before it has even seen the objects.
        self.rest(LAG, self.stage.patience()).await
    }

    /// The run's namespace, and what the user or the operator has created outside it.
    fn selection(&self) -> Selection {
        let mut selection = Selection::default();
        selection.add_contents_of(&self.scene.namespace);
        let state = self.scene.state();
        let created =
            state.world.ours().filter(|(_, entry)| entry.exists && entry.origin >= Some(Origin::Operator));
        for (Place { resource, namespace, name }, entry) in created {
            let kind = entry.object["kind"].as_str().unwrap_or_default();
            let kind = GroupVersionKind::gvk(&resource.group, &resource.version, kind);
            selection.add_object(
                ApiResource::from_gvk_with_plural(&kind, &resource.plural),
                Key::new(namespace.as_deref(), name),
            );
        }
        selection
    }
}

fn is_written_by_user(object: &Value) -> bool {
    object["metadata"]["managedFields"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|entry| entry["manager"] == MANAGER)
}

fn is_at(object: &Value, kind: &Value, place: &Place) -> bool {
    let api_version = object["apiVersion"].as_str().unwrap_or_default();
    let group = api_version.split_once('/').map_or("", |(group, _)| group);
    group == place.resource.group
        && object["kind"] == *kind
        && object["metadata"]["name"] == place.name
        && object["metadata"]["namespace"].as_str() == place.namespace.as_deref()
}
