//! Small operators on plain kube-rs, each with one planted bug: `planted NAME [mended]`.
//!
//! This file is the part that they share, and has no bug. Theirs are in `operators`.

mod operators;

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    Api, Client, CustomResource, Resource, ResourceExt, Result,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams},
};
use kube_runtime::{Controller, WatchStreamExt, controller::Action, reflector, utils::Backoff, watcher};
use serde::{Deserialize, Serialize};
use serde_json::json;

const RETRY: Duration = Duration::from_millis(100);
const OWNER_LABEL: &str = "planted.windvane.dev/owner";
const FINALIZER: &str = "planted.windvane.dev/held";

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(
    group = "planted.windvane.dev",
    version = "v1",
    kind = "Thing",
    namespaced,
    status = "ThingStatus",
    schema = "disabled"
)]
struct ThingSpec {
    text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct ThingStatus {
    note: String,
}

struct Operator {
    name: String,
    is_mended: bool,
    client: Client,
    cached_maps: reflector::Store<ConfigMap>,
}

/// One reconcile.
struct Pass<'a> {
    operator: &'a Operator,
    thing: Thing,
    things: Api<Thing>,
    maps: Api<ConfigMap>,
    secrets: Api<Secret>,
}

/// The watches' backoff. kube's own soon outlasts a campaign's patience.
struct Briskly;

impl Iterator for Briskly {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        Some(RETRY)
    }
}

impl Backoff for Briskly {
    fn reset(&mut self) {}
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (client, (cached_maps, writer)) = (Client::try_default().await?, reflector::store());
    let (name, is_mended) = (std::env::args().nth(1).unwrap_or_default(), std::env::args().nth(2).is_some());
    let operator = Arc::new(Operator { name, is_mended, client: client.clone(), cached_maps });
    let (things, maps, config) =
        (Api::<Thing>::all(client.clone()), Api::<ConfigMap>::all(client.clone()), watcher::Config::default);
    // As client-go does, this one takes its first list from any cache.
    let parents = if operator.name == "time-travel" {
        watcher::Config { page_size: None, ..config().any_semantic() }
    } else {
        config()
    };
    let mut controller = Controller::new(things.clone(), parents).trigger_backoff(Briskly);
    controller = match &*operator.name {
        "error-as-absent" | "trusts-its-status" => controller.owns(Api::<Secret>::all(client), config()),
        _ => controller.watches(maps.clone(), config(), |map| {
            Some(reflector::ObjectRef::new(map.labels().get(OWNER_LABEL)?).within(&map.namespace()?))
        }),
    };
    if operator.name == "stale-cache" {
        tokio::spawn(watcher(maps, config()).backoff(Briskly).reflect(writer).for_each(|_| async {}));
    }
    if operator.name == "edge-triggered" && !is_mended {
        tokio::spawn(operators::clean_up_on_delete_events(things, operator.client.clone()));
    }
    controller.run(reconcile, operators::on_error, operator).for_each(|_| async {}).await;
    Ok(())
}

async fn reconcile(cached: Arc<Thing>, operator: Arc<Operator>) -> Result<Action> {
    let (client, namespace) = (|| operator.client.clone(), cached.namespace().unwrap_or_default());
    let things = Api::<Thing>::namespaced(client(), &namespace);
    let is_trusted =
        operator.name == "time-travel" && !operator.is_mended && cached.metadata.deletion_timestamp.is_some();
    let thing = match is_trusted {
        true => Some(Thing::clone(&cached)),
        false => things.get_opt(&cached.name_any()).await?,
    };
    // A Thing that is being deleted needs a reconcile only if the operator has something to clean up.
    let is_released = |thing: &Thing| {
        thing.metadata.deletion_timestamp.is_some()
            && !thing.finalizers().iter().any(|name| name == FINALIZER)
    };
    if let Some(thing) = thing.filter(|thing| !is_released(thing)) {
        let (maps, secrets) = (Api::namespaced(client(), &namespace), Api::namespaced(client(), &namespace));
        operators::reconcile(&Pass { operator: &operator, thing, things, maps, secrets }).await?;
    }
    Ok(Action::await_change())
}

impl Pass<'_> {
    fn is_mended(&self) -> bool {
        self.operator.is_mended
    }

    fn note(&self) -> Option<&str> {
        self.thing.status.as_ref().map(|status| &*status.note)
    }

    /// A child that holds the text. A name that ends in `-` is the start of a random one.
    fn map(&self, name: &str) -> ConfigMap {
        let is_random = name.ends_with('-');
        let metadata = ObjectMeta {
            name: (!is_random).then(|| name.to_owned()),
            generate_name: is_random.then(|| name.to_owned()),
            labels: Some([(OWNER_LABEL.into(), self.thing.name_any())].into()),
            owner_references: self.thing.controller_owner_ref(&()).map(|owner| vec![owner]),
            ..ObjectMeta::default()
        };
        ConfigMap {
            metadata,
            data: Some([("text".into(), self.thing.spec.text.clone())].into()),
            ..ConfigMap::default()
        }
    }

    /// The same, but for the operator to delete itself.
    fn unowned_map(&self, name: &str) -> ConfigMap {
        let mut map = self.map(name);
        map.metadata.owner_references = None;
        map
    }

    async fn apply(&self, map: ConfigMap) -> Result<()> {
        self.maps
            .patch(&map.name_any(), &PatchParams::apply("planted").force(), &Patch::Apply(&map))
            .await
            .map(drop)
    }

    async fn delete(&self, name: &str) -> Result<()> {
        match self.maps.delete(name, &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            answer => answer.map(drop),
        }
    }

    /// The names of its children, from the server.
    async fn children(&self) -> Result<Vec<String>> {
        let all = self.maps.list(&ListParams::default().labels(OWNER_LABEL)).await?;
        Ok(all.iter().filter(|map| self.owns(map)).map(ResourceExt::name_any).collect())
    }

    /// Whether it is a child of this Thing, or a child that has lost its owner reference.
    fn owns(&self, map: &ConfigMap) -> bool {
        let is_orphan = map.owner_references().is_empty()
            && map.labels().get(OWNER_LABEL) == self.thing.metadata.name.as_ref();
        is_orphan || self.has_owner_reference(map)
    }

    fn has_owner_reference(&self, map: &ConfigMap) -> bool {
        map.owner_references().iter().any(|owner| Some(&owner.uid) == self.thing.metadata.uid.as_ref())
    }

    async fn report(&self, note: &str) -> Result<()> {
        if self.note() != Some(note) {
            let patch =
                Patch::Merge(json!({"metadata": {"uid": self.thing.uid()}, "status": {"note": note}}));
            self.things.patch_status(&self.thing.name_any(), &PatchParams::default(), &patch).await?;
        }
        Ok(())
    }

    async fn hold(&self, is_held: bool) -> Result<()> {
        let mut finalizers = Vec::from_iter(self.thing.finalizers().iter().map(String::as_str));
        if finalizers.contains(&FINALIZER) != is_held {
            finalizers.retain(|name| *name != FINALIZER);
            finalizers.extend(is_held.then_some(FINALIZER));
            let patch = json!({"metadata": {"resourceVersion": self.thing.resource_version(), "finalizers": finalizers}});
            self.things.patch(&self.thing.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
        Ok(())
    }
}
