//! What one run's objects really are, from watches that no fault touches.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::Arc,
};

use futures::{AsyncBufReadExt, StreamExt};
use serde_json::Value;
use windvane::Result;

use super::{
    route::Resource,
    scene::Scene,
    stage::{Place, Stage},
};

#[derive(Clone, Default)]
pub(super) struct World {
    pub entries: BTreeMap<Place, Entry>,
    /// Rises with each change to an object that counts.
    pub version: u64,
}

/// One name, through all the objects that have had it.
#[derive(Clone, Default)]
pub(super) struct Entry {
    /// `None` for an object that nobody of ours has written, which does not count.
    pub origin: Option<Origin>,
    /// Whether the operator writes its status. If not, that is Kubernetes' business.
    pub has_our_status: bool,
    /// The last state that it had.
    pub object: Arc<Value>,
    pub exists: bool,
    pub uids: BTreeSet<String>,
    /// The UIDs of the objects that storm has re-created, each with the UID of its replacement.
    pub replacements: BTreeMap<String, String>,
    /// Whether the next object of this name is storm's replacement of the present one.
    pub is_being_replaced: bool,
    /// Whether it had run to its end, so that a restore has left it out.
    pub is_not_restored: bool,
    /// How often a value of a Secret was replaced by another.
    pub rewrites: usize,
    /// The UIDs that the operator has deleted or evicted.
    pub destroyed: BTreeSet<String>,
    /// The last thing that the operator sent for it, if that was JSON.
    pub sent: Arc<Value>,
}

/// A later variant wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    /// Somebody else's, which the operator has changed.
    Touched,
    Operator,
    User,
}

impl Entry {
    /// Kubernetes' controllers make as many of these as the timing has it.
    pub fn is_chancy(&self) -> bool {
        self.origin == Some(Origin::Touched) && self.object["metadata"]["generateName"].is_string()
    }

    /// How many objects have had this name. One that storm has re-created counts once.
    pub fn times_created(&self) -> usize {
        self.uids.len() - self.replacements.len()
    }

    pub fn times_deleted(&self) -> usize {
        self.times_created() - usize::from(self.exists || self.is_being_replaced || self.is_not_restored)
    }

    /// Whether the object with this UID exists, itself or as storm's replacement of it.
    pub fn lives_on(&self, uid: &String) -> bool {
        let latest = std::iter::successors(Some(uid), |uid| self.replacements.get(*uid)).last();
        (self.exists || self.is_not_restored)
            && latest.is_some_and(|uid| self.object["metadata"]["uid"] == *uid)
    }
}

impl World {
    pub fn claim(&mut self, place: &Place, origin: Origin) -> &mut Entry {
        self.version += 1;
        let entry = self.entries.entry(place.clone()).or_default();
        entry.origin = entry.origin.max(Some(origin));
        entry
    }

    pub fn get(&self, place: &Place) -> Option<&Value> {
        self.entries.get(place).filter(|entry| entry.exists).map(|entry| &*entry.object)
    }

    /// Those that count, and have existed.
    pub fn ours(&self) -> impl Iterator<Item = (&Place, &Entry)> {
        let counts =
            |entry: &Entry| entry.origin.is_some() && (!entry.is_chancy() || !entry.destroyed.is_empty());
        self.entries.iter().filter(move |(_, entry)| !entry.uids.is_empty() && counts(entry))
    }

    /// The user's objects that the operator serves: those of custom kinds, or all if there are none such.
    pub fn parents(&self, stage: &Stage) -> Vec<(&Place, &Entry)> {
        let is_custom =
            |entry: &Entry| stage.crds.iter().any(|crd| crd["spec"]["names"]["kind"] == entry.object["kind"]);
        let mut parents = Vec::from_iter(self.ours().filter(|(_, entry)| entry.origin == Some(Origin::User)));
        if parents.iter().any(|(_, entry)| is_custom(entry)) {
            parents.retain(|(_, entry)| is_custom(entry));
        }
        parents
    }

    /// Returns whether it counts.
    fn see(&mut self, resource: &Resource, mut object: Value, exists: bool) -> bool {
        let text = |field: &str| object["metadata"][field].as_str().map(str::to_owned);
        let place = Place {
            resource: resource.clone(),
            namespace: text("namespace"),
            name: text("name").unwrap_or_default(),
        };
        let entry = self.entries.entry(place).or_default();
        let uid = text("uid").unwrap_or_default();
        let is_new = entry.uids.insert(uid.clone());
        let is_replacement = is_new && std::mem::take(&mut entry.is_being_replaced);
        if is_replacement {
            let original = entry.object["metadata"]["uid"].as_str().unwrap_or_default();
            entry.replacements.insert(original.to_owned(), uid);
        }
        entry.is_not_restored &= !is_new;
        // A restore drops `generateName`, which tells that the name is a random one.
        if !is_new || is_replacement {
            object["metadata"]["generateName"] = entry.object["metadata"]["generateName"].clone();
        }
        if !is_new && object["kind"] == "Secret" {
            let mut values = object["data"].as_object().into_iter().flatten();
            entry.rewrites += usize::from(
                values.any(|(key, new)| entry.object["data"].get(key).is_some_and(|old| old != new)),
            );
        }
        (entry.object, entry.exists) = (Arc::new(object), exists);
        self.version += u64::from(entry.origin.is_some());
        entry.origin.is_some()
    }
}

impl Scene {
    /// Watches a resource from now on. Called before the first write to it, so that nothing is missed.
    pub async fn follow(self: &Arc<Self>, resource: &Resource, namespace: Option<&str>) -> Result<()> {
        let (mut followed, path) = (self.followed.lock().await, resource.path(namespace, None));
        if followed.contains(&path) {
            return Ok(());
        }
        let (list, served) =
            (self.stage.get(&path).await?, self.stage.describe(resource).await.unwrap_or_default());
        for mut object in list["items"].as_array().into_iter().flatten().cloned() {
            object["kind"] = served["kind"].clone();
            object["apiVersion"] = resource.api_version().into();
            self.see(resource, object, true);
        }
        followed.insert(path.clone());
        let (scene, resource) = (self.clone(), resource.clone());
        let mut version = list["metadata"]["resourceVersion"].as_str().unwrap_or_default().to_owned();
        tokio::spawn(self.over.clone().run_until_cancelled_owned(async move {
            loop {
                let _ = watch(&scene.stage, &path, &mut version, |object, exists| {
                    scene.see(&resource, object, exists)
                })
                .await;
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
        }));
        Ok(())
    }

    fn see(&self, resource: &Resource, object: Value, exists: bool) {
        self.stage.note_secrets(object["kind"].as_str().unwrap_or_default(), &object);
        let mut state = self.state();
        if state.world.see(resource, object, exists) {
            state.stir();
        }
    }
}

async fn watch(stage: &Stage, path: &str, version: &mut String, see: impl Fn(Value, bool)) -> Result<()> {
    let request =
        http::Request::get(format!("{path}?watch=true&allowWatchBookmarks=true&resourceVersion={version}"))
            .body(Vec::new())?;
    let mut lines = pin!(stage.client.request_stream(request).await?.lines());
    while let Some(line) = lines.next().await {
        let mut event: Value = serde_json::from_str(&line?)?;
        let Some(seen) = event["object"]["metadata"]["resourceVersion"].as_str() else { break };
        seen.clone_into(version);
        if event["type"] != "BOOKMARK" {
            see(event["object"].take(), event["type"] != "DELETED");
        }
    }
    Ok(())
}
