//! A control plane from its making to its end, with no workers.

use std::{cell::RefCell, collections::BTreeSet, fs};

use hosted_cluster_api::{HostedCluster, HostedClusterBackup};
use tokio::time::sleep;
use windvane::{
    Credentials,
    k8s_openapi::api::core::v1::PersistentVolume,
    kube::{Api, config::Kubeconfig},
    prelude::*,
    serde_json,
};
use windvane_stateful::object_store::ObjectStoreExt;
use windvane_test::json;

use crate::rig::Rig;

#[tokio::test]
#[ignore = "the long run"]
async fn with_the_operator_killed_at_each_write_it_ends_as_one_cluster_with_one_authority() {
    let Some(rig) = Rig::new().await else { return };
    let (authorities, mut kills) = (RefCell::new(BTreeSet::new()), 0);
    let harass = async {
        loop {
            rig.operator.borrow_mut().restart();
            while rig.operator.borrow().writes().is_empty() {
                sleep(Duration::from_millis(1)).await;
            }
            sleep(Duration::from_millis(kills % 4 * 10)).await;
            rig.operator.borrow_mut().kill();
            kills += 1;
            let secrets = Api::<Secret>::namespaced(rig.client(), "hosted-team-a")
                .list(&Default::default())
                .await
                .unwrap();
            let own = secrets.into_iter().filter(|it| !it.name_any().starts_with("etcd"));
            authorities
                .borrow_mut()
                .extend(own.map(|it| Credentials::from(it).text("ca.crt").unwrap().to_owned()));
        }
    };
    rig.apply_yaml::<HostedCluster>(include_str!("../../samples/hosted-cluster.yaml")).await;
    let kubectl = tokio::select! {
        () = harass => unreachable!(),
        kubectl = rig.kubectl("team-a") => kubectl,
    };
    assert!(kills >= 8 && authorities.borrow().len() == 1, "{kills} {authorities:?}");
    rig.operator.borrow_mut().restart();
    kubectl.run("create deployment web --image=none");
    rig.eventually("its pod to be unschedulable", async || {
        kubectl.run("get events").contains("no nodes available")
    })
    .await;

    rig.remove::<HostedCluster>("team-a").await;
    assert!(rig.get::<Namespace>("hosted-team-a").await.is_none());
    let is_its = |volume: &PersistentVolume| json!(volume.spec)["claimRef"]["namespace"] == "hosted-team-a";
    rig.eventually("its volume to go", async || !rig.list::<PersistentVolume>().await.iter().any(is_its))
        .await;
}

#[tokio::test]
#[ignore = "the long run"]
async fn it_hibernates_is_restored_with_its_keys_and_opens_no_other_cluster() {
    let Some(rig) = Rig::new().await else { return };
    let mut vault = rig.s3().await;
    rig.make::<HostedCluster>("first", json!({"version": "1.34.3"})).await;
    let first = rig.kubectl("first").await;
    first.run("create secret generic hidden --from-literal=word=in-a-secret");
    first.run("create configmap open --from-literal=word=in-a-config-map");
    first.ask("create -f -", r#"{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "old"}}"#).unwrap();
    let token = first.run("create token default");
    let objects = "get secret/hidden configmap/open -o jsonpath={..uid}{..word}";
    let before = first.run(objects);

    rig.patch::<HostedCluster>("first", json!({"spec": {"hibernate": true}})).await;
    rig.condition::<HostedCluster>("first", "Hibernating", "Asleep").await;
    let pods = Api::<Pod>::namespaced(rig.client(), "hosted-first").list(&Default::default()).await;
    assert!(pods.unwrap().items.is_empty());
    rig.patch::<HostedCluster>("first", json!({"spec": {"hibernate": false}})).await;
    rig.settled::<HostedCluster>("first").await;
    assert_eq!(first.run(objects), before);

    let (endpoint, bucket) = rig.bucket().await;
    (vault["s3"]["endpoint"], vault["passphraseSecret"]) = (json!(endpoint), json!("seal"));
    rig.apply(build::secret("seal", [("passphrase", "correct horse\n")])).await;
    rig.make::<HostedClusterBackup>("nightly", json!({"clusterName": "first", "to": vault})).await;
    let file = rig.ready::<HostedClusterBackup>("nightly").await.status.unwrap().fields.file.unwrap();
    let (snapshot, inside) =
        (format!("files/{}", file.replace(".json", ".db")), stateful_rig::Inside::new(&rig));
    let snapshot = inside
        .spawn(async move { bucket.get(&snapshot.into()).await?.bytes().await })
        .await
        .unwrap()
        .unwrap();
    let snapshot = String::from_utf8_lossy(&snapshot);
    assert!(snapshot.contains("in-a-config-map") && !snapshot.contains("in-a-secret"));

    rig.make::<HostedCluster>("other", json!({"version": "1.34.3"})).await;
    let other = rig.kubectl("other").await;
    let management = format!("https://10.240.0.1:{}", rig.config().cluster_url.port().unwrap());
    let server =
        Kubeconfig::read_from(&other.file).unwrap().clusters.remove(0).cluster.unwrap().server.unwrap();
    let mut anonymous = Kubeconfig::read_from(&first.file).unwrap();
    anonymous.auth_infos[0].auth_info = Some(Default::default());
    fs::write(first.file.with_extension("token"), serde_json::to_string(&anonymous).unwrap()).unwrap();
    let by_token = format!("--kubeconfig={} --token={token}", first.file.with_extension("token").display());
    first.run(&format!("get --raw /api {by_token}"));
    for (server, login) in
        [&server, &management].into_iter().flat_map(|server| [(server, "-v0"), (server, &*by_token)])
    {
        let refusal = first
            .ask(&format!("get --raw /api {login} --server={server} --insecure-skip-tls-verify"), "")
            .unwrap_err();
        assert!(["logged in", "anonymous"].iter().any(|words| refusal.contains(words)), "{refusal}");
    }
    tokio::join!(rig.remove::<HostedCluster>("first"), rig.remove::<HostedCluster>("other"));

    rig.apply(build::secret("seal", [("passphrase", "battery staple")])).await;
    rig.make::<HostedCluster>(
        "first",
        json!({"version": "1.34.3", "restore": {"from": vault, "file": file}}),
    )
    .await;
    rig.says::<HostedCluster>("first", "the passphrase is wrong").await;
    rig.apply(build::secret("seal", [("passphrase", "correct horse")])).await;
    // The kubeconfig of the restored cluster gets the same file name.
    let mut first = first;
    let original = first.file.with_extension("original");
    fs::rename(&first.file, &original).unwrap();
    first.file = original;
    let second = rig.kubectl("first").await;
    assert_eq!([second.run(objects), second.run("get nodes -o name")], [&*before, ""]);
    let server =
        Kubeconfig::read_from(&second.file).unwrap().clusters.remove(0).cluster.unwrap().server.unwrap();
    first.run(&format!("get --raw /api {by_token} --server={server}"));
    assert_eq!(first.run(&format!("{objects} --server={server}")), before);

    // It needs the backup no more.
    rig.delete::<Secret>("seal").await;
    rig.delete::<Secret>("s3").await;
    second.run("delete configmap open");
    for hibernate in [true, false] {
        rig.patch::<HostedCluster>("first", json!({"spec": {"hibernate": hibernate}})).await;
        rig.settled::<HostedCluster>("first").await;
    }
    assert!(second.ask("get configmap open", "").unwrap_err().contains("NotFound"));
}
