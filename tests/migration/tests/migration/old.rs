//! The operator that is replaced: plain kube-rs, with a finalizer, and an owner reference on every child.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{PersistentVolumeClaim, Secret, Service},
};
use kube::{
    Api, Client, CustomResource, Resource, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use kube_runtime::{
    Controller,
    controller::Action,
    finalizer::{self, Event, finalizer},
    watcher,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, from_value, json};

pub const MANAGER: &str = "notebook-controller";
pub const FINALIZER: &str = "notebooks.example.com/cleanup";

#[derive(Clone, CustomResource, Debug, Deserialize, JsonSchema, Serialize)]
#[kube(group = "example.com", version = "v1", kind = "Notebook", namespaced)]
pub struct NotebookSpec {
    pub image: String,
}

/// The pod serves its volume over HTTP. At each start it adds a line there, and writes the password that it was given.
pub fn deployment(name: &str, image: &str) -> Deployment {
    let labels = json!({"app": "notebook", "notebook": name});
    let script =
        r#"echo started >>/data/starts; echo "$PASSWORD" >/data/password; exec httpd -f -p 8080 -h /data"#;
    let password = json!({"secretKeyRef": {"name": format!("{name}-login"), "key": "password"}});
    typed(json!({
        "metadata": {"name": name},
        "spec": {
            "replicas": 1,
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels},
                "spec": {
                    "terminationGracePeriodSeconds": 1,
                    "containers": [{
                        "name": "server",
                        "image": image,
                        "command": ["sh", "-c", script],
                        "env": [{"name": "PASSWORD", "valueFrom": password}],
                        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
                        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
                    }],
                    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": format!("{name}-data")}}],
                },
            },
        },
    }))
}

pub fn service(name: &str) -> Service {
    let spec = json!({"selector": {"app": "notebook", "notebook": name}, "ports": [{"port": 8080}]});
    typed(json!({"metadata": {"name": name}, "spec": spec}))
}

pub async fn run(client: Client, namespace: String) {
    Controller::new(Api::<Notebook>::namespaced(client.clone(), &namespace), watcher::Config::default())
        .owns(Api::<Deployment>::namespaced(client.clone(), &namespace), watcher::Config::default())
        .run(reconcile, |_, _, _| Action::requeue(Duration::from_secs(1)), Arc::new(client))
        .for_each(async |_| {})
        .await;
}

async fn reconcile(
    notebook: Arc<Notebook>,
    client: Arc<Client>,
) -> Result<Action, finalizer::Error<kube::Error>> {
    let notebooks = Api::namespaced((*client).clone(), &notebook.namespace().unwrap());
    finalizer(&notebooks, FINALIZER, notebook, async |event| {
        if let Event::Apply(notebook) = event {
            create_children(&notebook, &client).await?;
        }
        Ok(Action::await_change())
    })
    .await
}

/// Creates the Secret and the PVC once with POST, and applies the rest, as such operators commonly do.
async fn create_children(notebook: &Notebook, client: &Client) -> kube::Result<()> {
    let name = notebook.name_any();
    let namespace = notebook.namespace().unwrap();
    let metadata = |name: &str| json!({"name": name, "labels": {"managed-by": MANAGER}, "ownerReferences": [notebook.controller_owner_ref(&())]});
    let create = PostParams { field_manager: Some(MANAGER.into()), ..PostParams::default() };
    let apply = PatchParams::apply(MANAGER).force();

    let secrets = Api::<Secret>::namespaced(client.clone(), &namespace);
    let login = format!("{name}-login");
    if secrets.get_opt(&login).await?.is_none() {
        let data = json!({"password": fastrand::u64(..).to_string()});
        secrets.create(&create, &typed(json!({"metadata": metadata(&login), "stringData": data}))).await?;
    }
    let volumes = Api::<PersistentVolumeClaim>::namespaced(client.clone(), &namespace);
    let data = format!("{name}-data");
    if volumes.get_opt(&data).await?.is_none() {
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "512Mi"}}});
        volumes.create(&create, &typed(json!({"metadata": metadata(&data), "spec": spec}))).await?;
    }
    let deployment =
        Deployment { metadata: typed(metadata(&name)), ..deployment(&name, &notebook.spec.image) };
    Api::<Deployment>::namespaced(client.clone(), &namespace)
        .patch(&name, &apply, &Patch::Apply(deployment))
        .await?;
    let service = Service { metadata: typed(metadata(&name)), ..service(&name) };
    Api::<Service>::namespaced(client.clone(), &namespace)
        .patch(&name, &apply, &Patch::Apply(service))
        .await?;
    Ok(())
}

fn typed<T: serde::de::DeserializeOwned>(json: Value) -> T {
    from_value(json).unwrap()
}
