//! Backs up, removes and re-creates the operator's own objects one at a time, so that a test can choose the
//! order in which they arrive and what each of them keeps.

use copies_api::{DataContainer, DataImage, DataPool, DataReset, DataRevision};
use windvane::{
    Kind,
    kube::{
        Api,
        api::{DeleteParams, DynamicObject, Patch},
        core::ObjectMeta,
    },
    prelude::*,
};
use windvane_test::json;

use crate::rig::Rig;

/// An object as a backup tool re-creates it: with no UID, status, generation or creation time.
#[derive(Clone)]
pub struct SavedObject {
    kind: Kind,
    pub object: DynamicObject,
}

/// Saves every object of the five kinds. Each comes after the objects that it depends on.
pub async fn save_all(rig: &Rig) -> Vec<SavedObject> {
    let kinds = [
        Kind::of::<DataPool>(),
        Kind::of::<DataImage>(),
        Kind::of::<DataContainer>(),
        Kind::of::<DataRevision>(),
        Kind::of::<DataReset>(),
    ];
    let mut saved = Vec::new();
    for kind in kinds {
        let api = Api::<DynamicObject>::all_with(rig.client(), kind.resource());
        for live in api.list(&Default::default()).await.unwrap() {
            let ObjectMeta { name, namespace, labels, annotations, finalizers, .. } = live.metadata.clone();
            let mut object = DynamicObject::new("", kind.resource()).data(json!({"spec": live.data["spec"]}));
            object.metadata =
                ObjectMeta { name, namespace, labels, annotations, finalizers, ..ObjectMeta::default() };
            saved.push(SavedObject { kind: kind.clone(), object });
        }
    }
    saved
}

/// Returns a copy of the saved object of this name.
pub fn find(saved: &[SavedObject], name: &str) -> SavedObject {
    saved.iter().find(|saved| saved.object.name_any() == name).unwrap().clone()
}

/// Removes the objects without any cleanup, as the loss of etcd would. Their children stay, without owner
/// references, as a restore brings them back before their parents.
pub async fn lose(rig: &Rig, objects: &[SavedObject]) {
    rig.operator.borrow_mut().kill();
    for saved in objects {
        saved.delete(rig, DeleteParams::orphan()).await;
    }
    for saved in objects {
        let api = saved.api(rig);
        let name = saved.object.name_any();
        rig.eventually("the garbage collector to orphan the children", async || {
            let live = api.get_opt(&name).await.unwrap();
            live.is_none_or(|live| !live.finalizers().iter().any(|finalizer| finalizer == "orphan"))
        })
        .await;
        if api.get_opt(&name).await.unwrap().is_some() {
            let patch = Patch::Merge(json!({"metadata": {"finalizers": []}}));
            api.patch(&name, &Default::default(), &patch).await.unwrap();
        }
        saved.gone(rig).await;
    }
    rig.operator.borrow_mut().restart();
}

/// Waits until each of the objects is Ready.
pub async fn all_ready(rig: &Rig, objects: &[SavedObject]) {
    for saved in objects {
        let name = saved.object.name_any();
        match &*saved.kind.resource().kind {
            "DataPool" => drop(rig.ready::<DataPool>(name).await),
            "DataImage" => drop(rig.ready::<DataImage>(name).await),
            "DataContainer" => drop(rig.ready::<DataContainer>(name).await),
            "DataRevision" => drop(rig.ready::<DataRevision>(name).await),
            _ => drop(rig.ready::<DataReset>(name).await),
        }
    }
}

impl SavedObject {
    /// The object as its user wrote it, without the annotations and finalizers that the operator added.
    pub fn manifest(&self) -> Self {
        let mut manifest = self.clone();
        manifest.object.metadata.annotations = None;
        manifest.object.metadata.finalizers = None;
        manifest
    }

    /// Creates the object, and waits until the operator has reconciled it once.
    pub async fn create(&self, rig: &Rig) {
        let api = self.api(rig);
        let name = api.create(&Default::default(), &self.object).await.unwrap().name_any();
        rig.eventually(&format!("the first reconcile of {name}"), async || {
            api.get(&name).await.unwrap().data["status"]["conditions"].is_array()
        })
        .await;
    }

    pub async fn delete(&self, rig: &Rig, params: DeleteParams) {
        self.api(rig).delete(&self.object.name_any(), &params).await.unwrap();
    }

    pub async fn gone(&self, rig: &Rig) {
        let name = self.object.name_any();
        let is_gone = async || self.api(rig).get_opt(&name).await.unwrap().is_none();
        rig.eventually(&format!("{name} to be deleted"), is_gone).await;
    }

    fn api(&self, rig: &Rig) -> Api<DynamicObject> {
        match self.object.namespace() {
            Some(namespace) => Api::namespaced_with(rig.client(), &namespace, self.kind.resource()),
            None => Api::all_with(rig.client(), self.kind.resource()),
        }
    }
}
