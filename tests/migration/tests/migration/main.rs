//! Follows `docs/replacing.md`: an operator on plain kube-rs is replaced under a running pod, on real nodes.

#![allow(clippy::unwrap_used, reason = "clippy's exemption for tests does not reach their helpers")]

mod new;
mod old;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;
use windvane::prelude::*;
use windvane_test::{BUSYBOX_IMAGE, TestCluster, json};

/// Reads a file of the notebook's volume through its Service.
async fn read(cluster: &TestCluster, file: &str) -> String {
    let mut stream = cluster.connect(&format!("notes.{}.svc.cluster.local:8080", cluster.namespace())).await;
    stream.write_all(format!("GET /{file} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    assert!(response.contains(" 200 "), "{response}");
    response.split_once("\r\n\r\n").unwrap().1.to_owned()
}

async fn pod_uids(cluster: &TestCluster) -> Vec<String> {
    cluster.list::<Pod>().await.iter().filter_map(ResourceExt::uid).collect()
}

#[test]
fn the_manual_shows_the_operator_that_is_tested() {
    assert!(include_str!("../../../../docs/replacing.md").contains(include_str!("new.rs")));
}

#[tokio::test]
async fn no_pod_restarts_and_the_data_and_the_password_outlive_the_parent() {
    let Some(cluster) = TestCluster::with_nodes().await else { return };
    cluster.install_crd(old::Notebook::crd()).await;
    let old_operator =
        AbortOnDropHandle::new(tokio::spawn(old::run(cluster.client(), cluster.namespace().into())));
    let manifest = json!({"metadata": {"name": "notes"}, "spec": {"image": BUSYBOX_IMAGE}});
    cluster.try_apply::<old::Notebook>(&manifest).await.unwrap();
    let before = cluster.until::<Deployment>("notes", Readiness::is_ready).await;
    let password = read(&cluster, "password").await;
    let pods = pod_uids(&cluster).await;
    assert_eq!(cluster.exists::<old::Notebook>("notes").await.finalizers(), [old::FINALIZER]);

    drop(old_operator);
    let handover = json!({"metadata": {"labels": {"windvane.dev/part-of": "notebooks"}}});
    cluster.patch::<CustomResourceDefinition>("notebooks.example.com", handover).await;
    let _operator = cluster.run(new::operator).await;
    assert!(cluster.ready::<new::Notebook>("notes").await.finalizers().is_empty());
    let after = cluster.exists::<Deployment>("notes").await;
    assert_eq!(after.spec, before.spec);
    assert!(before.labels().contains_key("managed-by") && !after.labels().contains_key("managed-by"));
    assert_eq!(pod_uids(&cluster).await, pods);
    assert_eq!(read(&cluster, "starts").await, "started\n");

    cluster.delete::<new::Notebook>("notes").await;
    cluster.gone::<Service>("notes").await;
    cluster.eventually("the pod to be deleted", async || pod_uids(&cluster).await.is_empty()).await;
    cluster.try_apply::<new::Notebook>(&manifest).await.unwrap();
    cluster.ready::<new::Notebook>("notes").await;
    assert_eq!(read(&cluster, "starts").await, "started\nstarted\n");
    assert_eq!(read(&cluster, "password").await, password);
}
