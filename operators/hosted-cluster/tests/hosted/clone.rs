//! A cluster that is restored under another name, beside its original.

use std::fs;

use etcd_api::EtcdCluster;
use hosted_cluster_api::{HostedCluster, HostedClusterBackup};
use windvane::{
    Credentials,
    kube::config::Kubeconfig,
    prelude::*,
    serde_json::{self, Value},
};
use windvane_test::json;

use crate::rig::{Kubectl, Rig};

const BOOTSTRAP_TOKEN: &str = "abcdef.0123456789abcdef";

fn create(kubectl: &Kubectl, object: Value) {
    kubectl.ask("create --validate=false -f -", &object.to_string()).unwrap();
}

/// Waits for the token in a Secret of the type `kubernetes.io/service-account-token`.
async fn legacy_token(rig: &Rig, kubectl: &Kubectl, name: &str) -> String {
    let read = || {
        let secret: Secret =
            serde_json::from_str(&kubectl.run(&format!("get secret {name} -o json"))).unwrap();
        Credentials::from(secret).text("token").map(str::to_owned)
    };
    rig.eventually("a token in the Secret", async || read().is_ok()).await;
    read().unwrap()
}

/// Whether the API server of `target` accepts a token, or without one the client certificate of `holder`.
fn opens(holder: &Kubectl, token: Option<&str>, target: &Kubectl) -> bool {
    let mut config = Kubeconfig::read_from(&holder.file).unwrap();
    config.clusters[0].cluster = Kubeconfig::read_from(&target.file).unwrap().clusters.remove(0).cluster;
    let mut config = json!(config);
    if let Some(token) = token {
        config["users"][0]["user"] = json!({"token": token});
    }
    let file = holder.file.with_extension("mixed");
    fs::write(&file, config.to_string()).unwrap();
    let Err(refusal) = holder.ask(&format!("get --raw /api --kubeconfig={}", file.display()), "") else {
        return true;
    };
    assert!(["logged in", "anonymous"].iter().any(|words| refusal.contains(words)), "{refusal}");
    false
}

#[tokio::test]
async fn a_cluster_restored_under_another_name_has_the_data_and_none_of_the_credentials() {
    let Some(rig) = Rig::new().await else { return };
    let mut vault = rig.s3().await;
    rig.make::<HostedCluster>("original", json!({"version": "1.34.3"})).await;
    let original = rig.kubectl("original").await;
    original.run("create secret generic hidden --from-literal=word=in-a-secret");
    for name in ["legacy", "frozen"] {
        let metadata =
            json!({"name": name, "annotations": {"kubernetes.io/service-account.name": "default"}});
        let type_ = "kubernetes.io/service-account-token";
        create(&original, json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": type_}));
    }
    let legacy = legacy_token(&rig, &original, "legacy").await;
    let frozen = legacy_token(&rig, &original, "frozen").await;
    original.run(r#"patch secret frozen -p {"immutable":true}"#);
    let (id, secret) = BOOTSTRAP_TOKEN.split_once('.').unwrap();
    let bootstrap = json!({
        "apiVersion": "v1", "kind": "Secret", "type": "bootstrap.kubernetes.io/token",
        "metadata": {"name": format!("bootstrap-token-{id}"), "namespace": "kube-system", "finalizers": ["example.com/keep"]},
        "stringData": {"token-id": id, "token-secret": secret, "usage-bootstrap-authentication": "true"},
    });
    create(&original, bootstrap);
    let bound = original.run("create token default");
    let request = rcgen::CertificateParams::default().serialize_request(&rcgen::KeyPair::generate().unwrap());
    let request = json!({
        "request": windvane::k8s_openapi::ByteString(request.unwrap().pem().unwrap().into()),
        "signerName": "kubernetes.io/kube-apiserver-client", "usages": ["client auth"],
    });
    let kind = "CertificateSigningRequest";
    create(
        &original,
        json!({"apiVersion": "certificates.k8s.io/v1", "kind": kind, "metadata": {"name": "a"}, "spec": request}),
    );
    // A policy engine's webhook has no pod to answer it in a cluster that has no nodes yet.
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"], "operations": ["*"]});
    let webhook = json!({
        "name": "policy.example.com", "clientConfig": {"service": {"namespace": "default", "name": "absent"}},
        "rules": [rule], "sideEffects": "None", "admissionReviewVersions": ["v1"],
    });
    let webhooks = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": "policy"}, "webhooks": [webhook],
    });
    create(&original, webhooks);

    vault["s3"]["endpoint"] = json!(rig.bucket().await.0);
    vault["passphraseSecret"] = json!("seal");
    rig.apply(build::secret("seal", [("passphrase", "correct horse")])).await;
    rig.make::<HostedClusterBackup>("nightly", json!({"clusterName": "original", "to": vault})).await;
    let file = rig.ready::<HostedClusterBackup>("nightly").await.status.unwrap().fields.file.unwrap();
    let spec = json!({"version": "1.34.3", "restore": {"from": vault, "file": file}});
    rig.make::<HostedCluster>("clone", spec).await;
    let clone = rig.kubectl("clone").await;

    let data = "get secret hidden -o jsonpath={..uid}{..word}";
    assert_eq!(clone.run(data), original.run(data));
    for token in [None, Some(&*bound), Some(&*legacy), Some(&*frozen), Some(BOOTSTRAP_TOKEN)] {
        assert!(opens(&original, token, &original), "{token:?} does not open the original");
        assert!(!opens(&original, token, &clone), "{token:?} of the original opens the clone");
    }
    assert_eq!(clone.run("get secrets -n kube-system -o name"), "");
    assert_eq!(clone.run("get certificatesigningrequests -o name"), "");
    let etcd = rig.exists::<EtcdCluster>(("hosted-clone", "etcd")).await;
    let restored = etcd.status.unwrap().fields.origin.unwrap().resumed_revision + 1;
    let history = format!("get --raw /api/v1/secrets?resourceVersion={restored}&resourceVersionMatch=Exact");
    assert!(
        clone.ask(&history, "").is_err_and(|refusal| refusal.contains("too old")),
        "etcd has the old tokens"
    );
    // Aggregated API servers trust every CA in this ConfigMap.
    let trusted = "get configmap extension-apiserver-authentication -n kube-system -o jsonpath={.data}";
    assert_eq!(clone.run(trusted).matches("BEGIN CERTIFICATE").count(), 2);
    assert_ne!(clone.run(trusted), original.run(trusted));

    // Admission is on again once the original's credentials are gone.
    assert!(clone.ask("create secret generic new", "").unwrap_err().contains("policy.example.com"));
    clone.run("delete validatingwebhookconfiguration policy");
    let bound = clone.run("create token default");
    let legacy = legacy_token(&rig, &clone, "legacy").await;
    let frozen = legacy_token(&rig, &clone, "frozen").await;
    for token in [None, Some(&*bound), Some(&*legacy), Some(&*frozen)] {
        assert!(opens(&clone, token, &clone), "{token:?} does not open the clone");
        assert!(!opens(&clone, token, &original), "{token:?} of the clone opens the original");
    }
}
