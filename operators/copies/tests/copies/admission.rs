//! What is refused at `apply`, and what the role for CI allows. No pod runs here.

use copies_api::{DataContainer, DataImage, DataPool, DataReset};
use windvane::{Object, serde_json::Value};
use windvane_test::{TestCluster, json};

use crate::rig::AGENT;

async fn refusal<K: Object>(cluster: &TestCluster, name: &str, spec: Value) -> String {
    let answer = cluster.try_apply::<K>(&json!({"metadata": {"name": name}, "spec": spec})).await;
    answer.err().unwrap_or_default()
}

#[tokio::test]
async fn a_mistake_is_refused_with_its_cause() {
    let cluster = TestCluster::new().await;
    cluster.run(copies_operator::operator).flags(["--agent-image", AGENT]).await.kill();
    let mut answers = Vec::new();
    for (spec, cause) in [
        (json!({}), "give an engine"),
        (json!({"engine": "oracle"}), "postgresql"),
        (json!({"engine": "mysql", "source": {}}), "give one of"),
        (json!({"engine": "mysql", "source": {"script": "", "upload": true}}), "give one of"),
        (json!({"engine": "mysql", "source": {"live": {"bindingSecret": "b"}}}), "only PostgreSQL"),
        (json!({"source": {"revision": "r"}, "version": "17"}), "that revision's version"),
        (json!({"engine": "mysql", "database": "a;b"}), "database"),
        (json!({"engine": "mysql", "mask": {}}), "either script or configMap"),
        (json!({"engine": "mysql", "source": {"script": "x".repeat(65537)}}), "65536"),
        (json!({"engine": "mysql"}), ""),
        (json!({"engine": "mysql", "tags": ["latest"], "sharedWith": ["ci"]}), ""),
        (json!({"engine": "mysql", "source": {"script": "select 1"}}), "an image cannot change"),
        (json!({"engine": "valkey"}), "an image cannot change"),
    ] {
        answers.push((refusal::<DataImage>(&cluster, "shop", spec).await, cause));
    }
    for (spec, cause) in [
        (json!({"image": "a/b/c"}), "image"),
        (json!({"image": "shop", "lifetime": "2d"}), "lifetime"),
        (json!({"image": "shop", "lifetime": "0s"}), "above zero"),
        (json!({"image": "shop", "settings": {"a=b": "c"}}), "a setting's name"),
        (json!({"image": "shop", "size": "ten"}), "size"),
        (json!({"image": "shop", "lifetime": "1h30m"}), ""),
        (json!({"image": "other"}), "image cannot change"),
        (json!({"image": "shop", "pool": "other"}), "cannot move"),
    ] {
        answers.push((refusal::<DataContainer>(&cluster, "mine", spec).await, cause));
    }
    for (spec, cause) in [
        (json!({"container": "mine", "revision": "one", "toImage": true}), "not both"),
        (json!({"container": "mine"}), ""),
        (json!({"container": "mine", "revision": "one"}), "happens once"),
    ] {
        answers.push((refusal::<DataReset>(&cluster, "back", spec).await, cause));
    }
    for (spec, cause) in [
        (json!({"size": "500M"}), "at least 1G"),
        (json!({"volume": {}, "node": {"name": "n", "path": "/p"}}), "not both"),
        (json!({"node": {"name": "n", "path": "p"}}), "path"),
        (json!({"size": "2Gi"}), ""),
        (json!({"node": {"name": "n", "path": "/p"}}), "cannot move"),
    ] {
        answers.push((refusal::<DataPool>(&cluster, "fast", spec).await, cause));
    }
    for (answer, cause) in answers {
        assert!(answer.contains(cause) && answer.is_empty() == cause.is_empty(), "{cause:?}: {answer}");
    }
}
