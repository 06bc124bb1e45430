//! A context for a second cluster.

use windvane_lab::{Lab, LabOptions, Programs, Toolset};

use crate::fixture::*;

#[windvane::access(owns(ConfigMap), reads(Secret))]
struct Tenant;

scriptable!(Federating for Widget: (reads(Secret))
    async fn cleanup(&self, _: &Widget, cx: &Context<Self>) -> Result<Next> {
        if cx.get::<Secret>("tenant").await?.is_some() {
            cx.remote::<Tenant>("tenant", "value").await?.prune().await?;
        }
        Ok(Next::Done)
    }
);

#[tokio::test]
async fn it_applies_and_watches_there_and_follows_the_kubeconfig() {
    let lab = Lab::start(LabOptions::new(Programs::obtain(Toolset::Kubernetes).unwrap())).unwrap();
    let there = TestCluster::on(&lab).await;
    let (here, operator) = start(script!(Federating, |widget, cx| {
        let tenant = cx.remote::<Tenant>("tenant", "value").await?;
        let seen = tenant.get::<Secret>(("default", "signal")).await?.is_some();
        let mut map = config_map(&widget.uid().unwrap(), &seen.to_string());
        map.metadata.namespace = Some("default".into());
        tenant.apply(map).await?;
        tenant.prune().await.map(|()| Next::Done)
    }))
    .await;
    let point_at =
        async |kubeconfig: Vec<u8>| here.apply(build::secret("tenant", [("value", kubeconfig)])).await;
    let child = Key::new(Some("default"), &here.exists::<Widget>("w").await.uid().unwrap());
    here.condition::<Widget>("w", "Reconciling", "InputMissing").await;
    let mut own = operator.manifests().objects.iter().filter(|it| !it.name_any().ends_with(":usage"));
    assert!(own.all(|role| !role.data.to_string().contains("configmaps")));

    point_at(b"users: [{name: u, user: {tokenFile: /absent}}]".into()).await;
    assert!(here.condition::<Widget>("w", "Stalled", "Invalid").await.contains("`tokenFile`"));

    point_at(std::fs::read(there.kubeconfig()).unwrap()).await;
    here.ready::<Widget>("w").await;
    assert!(there.exists::<ConfigMap>(child.clone()).await.owner_references().is_empty());
    assert_eq!(here.get::<ConfigMap>(child.clone()).await, None);
    there
        .try_apply::<Secret>(&json!({"metadata": {"name": "signal", "namespace": "default"}}))
        .await
        .unwrap();
    there.until::<ConfigMap>(child.clone(), |map| value(map) == "true").await;
    there.delete::<ConfigMap>(child.clone()).await;
    there.exists::<ConfigMap>(child.clone()).await;

    point_at(std::fs::read(here.kubeconfig()).unwrap()).await;
    assert_eq!(value(&here.exists(child.clone()).await), "false");
    here.delete::<Widget>("w").await;
    here.gone::<Widget>("w").await;
    assert_eq!(here.get::<ConfigMap>(child).await, None);
}

#[tokio::test]
async fn parents_of_one_name_in_two_management_clusters_conflict_and_a_restored_one_takes_over() {
    let lab = Lab::start(LabOptions::new(Programs::obtain(Toolset::Kubernetes).unwrap())).unwrap();
    // The shared lab is the first management cluster, and also the second cluster of both.
    let first = TestCluster::new().await;
    let second = TestCluster::on(&lab).await;
    let shared = first.namespace().to_owned();
    second.apply(Namespace { metadata: build::metadata(&shared), ..Namespace::default() }).await;
    let federating = script!(Federating, |widget, cx| {
        let tenant = cx.remote::<Tenant>("tenant", "value").await?;
        for name in &widget.spec.names {
            tenant.apply(config_map(name, &widget.spec.mode)).await?;
        }
        tenant.prune().await.map(|()| Next::Done)
    });
    let _first = first.run(federating.clone()).await;
    let _second = second.run(federating).also_in(&shared).await;
    let parent = Key::from((&shared, "w"));
    let create = async |cluster: &TestCluster, mode: &str, names: &[&str]| {
        let mut secret = build::secret("tenant", [("value", std::fs::read(first.kubeconfig()).unwrap())]);
        secret.metadata.namespace = Some(shared.clone());
        cluster.apply(secret).await;
        let metadata = json!({"name": "w", "namespace": shared});
        cluster
            .try_apply::<Widget>(&json!({"metadata": metadata, "spec": {"mode": mode, "names": names}}))
            .await
            .unwrap();
    };
    create(&first, "first", &["both", "only-first"]).await;
    let original = first.ready::<Widget>("w").await;
    let children = first.list::<ConfigMap>().await;

    create(&second, "second", &[]).await;
    second.ready::<Widget>(parent.clone()).await;
    create(&second, "second", &["both"]).await;
    let message = second.condition::<Widget>(parent.clone(), "Stalled", "Conflict").await;
    assert!(message.contains("another management cluster"), "{message}");
    assert_eq!(first.list::<ConfigMap>().await, children);

    // A parent that is restored into the second cluster has the annotations of the original.
    second
        .patch::<Widget>(parent.clone(), json!({"metadata": {"annotations": original.annotations()}}))
        .await;
    second.ready::<Widget>(parent).await;
    first.condition::<Widget>("w", "Stalled", "Conflict").await;
    assert_eq!(value(&first.exists("both").await), "second");
}
