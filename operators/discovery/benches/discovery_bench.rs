//! A benchmark: the time for one composition, as the cluster and then the tree grow. `bench/operator discovery`
//! runs it, and `docs/operators/discovery.md` has the method.

#![allow(clippy::unwrap_used, dead_code, reason = "it uses a part of the tests' rig")]

#[path = "../tests/discovery/rig.rs"]
mod rig;

use std::time::Instant;

use rig::{CRD, Rig};
use stateful_rig::Figures;
use windvane::{
    futures::{StreamExt, stream},
    kube::core::Request,
    prelude::*,
    serde_json::Value,
};
use windvane_test::json;

async fn milliseconds(rig: &Rig, instance: &str, children: usize) -> Figures {
    let path = format!(
        "/apis/platform-as-code/v1/composition?kind=Moodle&instance={instance}&namespace={}",
        rig.namespace()
    );
    let mut figures = Figures::default();
    for round in 0..12 {
        let (mut request, began) =
            (Request::new("").list(&Default::default()).unwrap_or_default(), Instant::now());
        *request.uri_mut() = path.parse().unwrap();
        let tree: Value = rig.client().request(request).await.unwrap();
        assert_eq!(tree[0]["Children"].as_array().unwrap().len(), children);
        if round > 0 {
            figures.add(began.elapsed().as_secs_f64() * 1000.0);
        }
    }
    figures
}

async fn report(rig: &Rig, others: usize, instance: &str, children: usize) {
    tokio::time::sleep(Duration::from_secs(3)).await;
    rig.annotate("platform-as-code/composition", Some("ConfigMap, Deployment, Secret, Service"));
    let narrowed = milliseconds(rig, instance, children).await;
    rig.kubectl(&format!("label crd {CRD} windvane.dev/part-of=school"));
    let anywhere = milliseconds(rig, instance, children).await;
    rig.kubectl(&format!("label crd {CRD} windvane.dev/part-of-"));
    rig.annotate("platform-as-code/composition", None);
    println!(
        "{others} | {children} | {narrowed} | {} | {anywhere}",
        milliseconds(rig, instance, children).await
    );
}

async fn plant(rig: &Rig, name: &str, children: usize) {
    let moodle = &rig.moodle(name, json!({}));
    // It counts only while the CRD is labelled as the SDK's.
    rig.kubectl(&format!(
        r#"patch moodle {name} --type=merge -p {{"metadata":{{"finalizers":["windvane.dev/school"]}}}}"#
    ));
    let child = async |number| {
        drop(rig.owned(build::config_map(&format!("{name}-{number}"), [("a", "b")]), &[moodle]).await)
    };
    stream::iter(0..children).for_each_concurrent(8, child).await;
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let rig = &Rig::new().await.expect("this machine can run nodes");
    println!(
        "ConfigMaps elsewhere | children | ms with the annotation | ms without | ms if children can be in any namespace"
    );
    plant(rig, "small", 10).await;
    let (elsewhere, mut made) = (&rig.add_namespace("elsewhere").await, 0);
    for others in [0, 2000, 20_000] {
        let add = async |number| {
            let mut object = build::config_map(&format!("other-{number}"), [("a", "b")]);
            object.metadata.namespace = Some(elsewhere.clone());
            rig.apply(object).await;
        };
        stream::iter(made..others).for_each_concurrent(16, add).await;
        made = others;
        report(rig, others, "small", 10).await;
    }
    for (name, children) in [("medium", 100), ("large", 1000)] {
        plant(rig, name, children).await;
        report(rig, made, name, children).await;
    }
    rig.kubectl(r#"patch moodle small medium large --type=merge -p {"metadata":{"finalizers":null}}"#);
}
