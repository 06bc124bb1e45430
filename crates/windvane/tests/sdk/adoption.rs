//! Objects that an older operator or a Helm release has made are adopted whole, and strangers' are not.

use windvane::{
    PARENT_ANNOTATION, PreviousOperator,
    kube::{
        Api, Resource,
        api::{Patch, PatchParams, PostParams},
    },
};

use crate::fixture::*;

const OLD_MANAGER: &str = "old-operator";
const OLD_FINALIZER: &str = "old.example.com/cleanup";

scriptable!(Shop for Widget: (owns(Deployment, Service, Secret, PersistentVolumeClaim, ConfigMap)));

/// Creates an object as an operator that uses POST does. That operator owns the defaults too.
async fn create<K>(cluster: &TestCluster, mut object: K, owner: Option<&Widget>) -> K
where
    K: Object<Scope = windvane::k8s_openapi::NamespaceResourceScope> + Clone + std::fmt::Debug,
{
    object.owner_references_mut().extend(owner.and_then(|owner| owner.controller_owner_ref(&())));
    let params = PostParams { field_manager: Some(OLD_MANAGER.into()), ..PostParams::default() };
    Api::namespaced(cluster.client(), cluster.namespace()).create(&params, &object).await.unwrap()
}

async fn hand_over<K: Object>(cluster: &TestCluster, name: &str) {
    let parent = format!("test.windvane.dev/Widget/{}/w", cluster.namespace());
    cluster.patch::<K>(name, json!({"metadata": {"annotations": {PARENT_ANNOTATION: parent}}})).await;
}

fn replacing(operator: impl Fn() -> Operator + Send + Sync) -> impl Fn() -> Operator + Send + Sync {
    move || operator().replaces(PreviousOperator::new(OLD_MANAGER).finalizer(OLD_FINALIZER))
}

/// A parent that the old operator has reconciled, before ours runs.
async fn old_parent(cluster: &TestCluster) -> Widget {
    drop(cluster.run(script!(Shop, |_, _| Ok(Next::Done))).await);
    cluster.apply(widget("w", "")).await;
    cluster.patch("w", json!({"metadata": {"finalizers": [OLD_FINALIZER, "other.example.com/keep"]}})).await
}

fn web(parent: &Widget) -> Workload {
    let server = Process::new("server", "app:1").port("http", 80);
    let server =
        if parent.spec.mode.is_empty() { server.ready_when_http("http", "/").env("A", "1") } else { server };
    Workload::new(parent, "").container(server)
}

#[tokio::test]
async fn a_retained_child_loses_the_owner_reference_that_somebody_else_has_set() {
    let (cluster, _operator) = start(script!(Shop, |widget, cx| {
        if widget.spec.mode == "data" {
            cx.credentials("login").password("password").retained().await?;
            cx.apply(build::volume_claim("data", "1Gi")).retained().await?;
        }
        cx.apply(config_map("settings", "")).await.map(|_| Next::Done)
    }))
    .await;
    let parent = cluster.ready::<Widget>("w").await;
    let secret = create(&cluster, build::secret("login", [("password", "the-old-one")]), Some(&parent)).await;
    let volume = create(&cluster, build::volume_claim("data", "1Gi"), Some(&parent)).await;
    hand_over::<Secret>(&cluster, "login").await;
    hand_over::<PersistentVolumeClaim>(&cluster, "data").await;
    respec(&cluster, json!({"mode": "data"})).await;
    cluster.ready::<Widget>("w").await;
    assert_eq!(cluster.exists::<Secret>("login").await.owner_references(), []);
    assert_eq!(cluster.exists::<PersistentVolumeClaim>("data").await.owner_references(), []);

    // Release 0.1.0 has left such references behind, also on children that the reconciler no longer applies.
    respec(&cluster, json!({"mode": ""})).await;
    cluster.ready::<Widget>("w").await;
    let owned = json!({"metadata": {"ownerReferences": [parent.owner_ref(&())]}});
    cluster.patch::<PersistentVolumeClaim>("data", owned).await;
    cluster.until::<PersistentVolumeClaim>("data", |volume| volume.owner_references().is_empty()).await;

    cluster.delete::<Widget>("w").await;
    cluster.gone::<ConfigMap>("settings").await;
    assert_eq!(cluster.get::<Secret>("login").await.unwrap().data, secret.data);
    let kept = cluster.get::<PersistentVolumeClaim>("data").await.unwrap();
    assert_eq!((kept.uid(), kept.metadata.deletion_timestamp), (volume.uid(), None));
}

#[tokio::test]
async fn after_a_handover_a_field_that_is_no_longer_set_goes_and_one_that_was_never_set_stays() {
    let cluster = TestCluster::new().await;
    let parent = widget("w", "");
    create(&cluster, web(&parent).deployment(), None).await;
    let settings = build::config_map("settings", [("shared", "1"), ("theirs", "2")]);
    let maps = Api::<ConfigMap>::namespaced(cluster.client(), cluster.namespace());
    maps.patch("settings", &PatchParams::apply(OLD_MANAGER), &Patch::Apply(settings)).await.unwrap();
    hand_over::<Deployment>(&cluster, "w").await;
    hand_over::<ConfigMap>(&cluster, "settings").await;
    let _operator = cluster
        .run(script!(Shop, |widget, cx| {
            let data = widget.spec.mode.is_empty().then_some(("shared", "1"));
            cx.apply(build::config_map("settings", data)).await?;
            cx.apply(web(widget).deployment()).await.map(|_| Next::Done)
        }))
        .await;
    cluster.apply(parent).await;
    cluster.ready::<Widget>("w").await;

    respec(&cluster, json!({"mode": "less"})).await;
    cluster.ready::<Widget>("w").await;
    assert_eq!(json!(cluster.exists::<ConfigMap>("settings").await.data), json!({"theirs": "2"}));
    let deployment = json!(cluster.exists::<Deployment>("w").await);
    let server = &deployment["spec"]["template"]["spec"]["containers"][0];
    assert!(server["env"].is_null() && server["readinessProbe"]["httpGet"].is_null(), "{server}");
}

#[tokio::test]
async fn a_declared_operator_is_replaced_with_no_annotation_and_no_rollout() {
    let cluster = TestCluster::new().await;
    let parent = old_parent(&cluster).await;
    let workload = |parent: &Widget| web(parent).named("old-name").keep_selector([("app", "old")]);
    let mut deployment = workload(&parent).replicas(6).deployment();
    deployment.labels_mut().insert("leftover".into(), "yes".into());
    deployment.finalizers_mut().push(OLD_FINALIZER.into());
    deployment.spec.as_mut().unwrap().min_ready_seconds = Some(1);
    let before = create(&cluster, deployment, Some(&parent)).await;
    cluster.patch::<Deployment>("old-name", json!({"metadata": {"labels": {"team": "a"}}})).await;
    let login = build::secret("login", [("password", "the-old-one"), ("admin", "unknown-to-us")]);
    let login = create(&cluster, login, Some(&parent)).await;
    let mut volume = build::volume_claim("data", "1Gi");
    volume.spec.as_mut().unwrap().storage_class_name = Some("fast".into());
    create(&cluster, volume, Some(&parent)).await;
    create(&cluster, config_map("unwanted", "precious"), Some(&parent)).await;
    let stranger = create(&cluster, config_map("stranger", ""), None).await;

    let mut operator = cluster
        .run(replacing(script!(Shop, |widget, cx| {
            let maps = cx.children::<ConfigMap>().await?;
            cx.status(|status| status.note = maps.iter().map(ResourceExt::name_any).collect());
            cx.credentials("login").password("password").retained().await?;
            cx.apply(build::volume_claim("data", "1Gi")).retained().await?;
            cx.apply(workload(widget).deployment()).await?;
            cx.prune().await.map(|()| Next::Done)
        })))
        .await;
    noted(&cluster, "unwanted").await;
    assert_eq!(cluster.ready::<Widget>("w").await.finalizers(), ["other.example.com/keep"]);
    let after = cluster.exists::<Deployment>("old-name").await;
    assert_eq!((after.uid(), after.finalizers()), (before.uid(), &[][..]));
    assert!(after.labels().contains_key("team") && !after.labels().contains_key("leftover"));
    let mut expected = before.spec.unwrap();
    expected.min_ready_seconds = None;
    assert_eq!(after.spec.unwrap(), expected);
    let secret = cluster.exists::<Secret>("login").await;
    assert_eq!((&secret.data, secret.owner_references()), (&login.data, &[][..]));
    assert_eq!(cluster.exists::<PersistentVolumeClaim>("data").await.owner_references(), []);
    assert_eq!(value(&cluster.get("unwanted").await.unwrap()), "precious");
    assert_eq!(cluster.get::<ConfigMap>("stranger").await, Some(stranger));

    operator.restart();
    operator.has_passed::<Widget>("w", 1).await;
    assert_eq!(operator.writes(), []);
}

scriptable!(Cleaning for Widget: (owns(ConfigMap))
    async fn cleanup(&self, _: &Widget, cx: &Context<Self>) -> Result<Next> {
        let settings = cx.child::<ConfigMap>("settings").await?;
        let found = settings.as_ref().map_or("nothing", value);
        cx.event("CleanedUp", format!("{found} under {:?}", cx.deletion_policy()));
        Ok(Next::Done)
    }
);

#[tokio::test]
async fn a_parent_that_waits_for_the_old_finalizer_gets_our_cleanup() {
    let cluster = TestCluster::new().await;
    let parent = old_parent(&cluster).await;
    create(&cluster, config_map("settings", "old"), Some(&parent)).await;
    cluster.delete::<Widget>("w").await;
    let _operator = cluster.run(replacing(script!(Cleaning, |_, _| Ok(Next::Done)))).await;
    cluster.until::<Widget>("w", |parent| parent.finalizers() == ["other.example.com/keep"]).await;
    assert_eq!(cluster.event("CleanedUp").await.message.unwrap(), "old under Some(Background)");
}

#[tokio::test]
async fn a_parent_that_was_orphaned_while_no_operator_ran_is_cleaned_up_under_that_policy() {
    let cluster = TestCluster::new().await;
    let parent = old_parent(&cluster).await;
    create(&cluster, config_map("settings", "old"), Some(&parent)).await;
    cluster.delete_with::<Widget>("w", PropagationPolicy::Orphan).await;
    cluster.until::<Widget>("w", |parent| !parent.finalizers().contains(&"orphan".to_owned())).await;
    let _operator = cluster.run(replacing(script!(Cleaning, |_, _| Ok(Next::Done)))).await;
    assert_eq!(cluster.event("CleanedUp").await.message.unwrap(), "nothing under Some(Orphan)");
}

#[tokio::test]
async fn a_takeover_that_stalls_generates_no_password_and_its_parent_can_be_deleted_without_the_data() {
    let cluster = TestCluster::new().await;
    let parent = old_parent(&cluster).await;
    let login =
        create(&cluster, build::secret("login", [("pass", "under another key")]), Some(&parent)).await;
    create(&cluster, build::volume_claim("data", "1Gi"), Some(&parent)).await;
    create(&cluster, build::volume_claim("cache", "1Gi"), Some(&parent)).await;
    let _operator = cluster
        .run(replacing(script!(Shop, |_, cx| {
            cx.apply(build::volume_claim("cache", "1Gi")).await?;
            cx.credentials("login").password("password").retained().await?;
            cx.apply(build::volume_claim("data", "1Gi")).retained().await.map(|_| Next::Done)
        })))
        .await;
    cluster.condition::<Widget>("w", "Stalled", "CredentialsLost").await;

    cluster.patch::<Widget>("w", json!({"metadata": {"finalizers": null}})).await;
    cluster.delete::<Widget>("w").await;
    cluster.gone::<PersistentVolumeClaim>("cache").await;
    let secret = cluster.get::<Secret>("login").await.unwrap();
    assert_eq!((&secret.data, secret.owner_references()), (&login.data, &[][..]));
    assert_eq!(cluster.get::<PersistentVolumeClaim>("data").await.unwrap().owner_references(), []);
}

#[tokio::test]
async fn a_conflict_over_an_undeclared_operators_child_says_how_to_declare_it() {
    let cluster = TestCluster::new().await;
    let parent = old_parent(&cluster).await;
    create(&cluster, config_map("settings", "old"), Some(&parent)).await;
    let _operator = cluster
        .run(script!(Shop, |_, cx| cx.apply(config_map("settings", "")).await.map(|_| Next::Done)))
        .await;
    let message = cluster.condition::<Widget>("w", "Stalled", "Conflict").await;
    assert!(message.contains("Operator::replaces"), "{message}");
}

#[tokio::test]
async fn one_conflict_lists_all_the_strangers_and_none_is_taken() {
    for names in [["w", "w-settings", "w-login"], ["web", "settings", "login"]] {
        let cluster = TestCluster::new().await;
        let service = create(&cluster, web(&widget("w", "")).named(names[0]).service(), None).await;
        create(&cluster, config_map(names[1], "theirs"), None).await;
        create(&cluster, build::secret(names[2], [("password", "theirs")]), None).await;
        cluster.apply(config_map("bystander", "")).await;
        let _operator = cluster
            .run(replacing(script!(Shop, |widget, cx| {
                cx.apply(web(widget).named(names[0]).service()).await?;
                cx.apply(config_map(names[1], "ours")).await?;
                cx.credentials(names[2]).password("password").await.map(|_| Next::Done)
            })))
            .await;
        cluster.apply(widget("w", "")).await;
        let message = cluster.condition::<Widget>("w", "Stalled", "Conflict").await;
        let expected = [
            format!("Service {}/{}", cluster.namespace(), names[0]),
            format!("ConfigMap {}", names[1]),
            format!("Secret {}", names[2]),
        ];
        assert!(
            expected.iter().all(|name| message.contains(name)) && !message.contains("bystander"),
            "{message}"
        );
        assert_eq!(cluster.get::<Service>(names[0]).await, Some(service));
    }
}

#[tokio::test]
async fn replicas_stay_until_an_autoscaler_acts() {
    let (cluster, _operator) = start(script!(Shop, |widget, cx| {
        let workload = Workload::new(widget, "").container(Process::new("server", "app:1"));
        let workload = if widget.spec.mode.is_empty() { workload.replicas(6) } else { workload };
        cx.apply(workload.deployment()).await?;
        cx.apply(config_map("settings", &widget.spec.mode)).await.map(|_| Next::Done)
    }))
    .await;
    let replicas_after = async |mode: &str| {
        respec(&cluster, json!({"mode": mode})).await;
        cluster.ready::<Widget>("w").await;
        let deployment = cluster.exists::<Deployment>("w").await;
        (deployment.spec.unwrap().replicas.unwrap(), deployment.metadata.generation.unwrap())
    };
    assert_eq!(replicas_after("").await.0, 6);
    let (replicas, generation) = replicas_after("autoscaled").await;
    assert_eq!(replicas, 6);
    assert!(generation <= 2, "the number has changed in between");

    let deployments = Api::<Deployment>::namespaced(cluster.client(), cluster.namespace());
    let three = Patch::Merge(json!({"spec": {"replicas": 3}}));
    deployments.patch_scale("w", &PatchParams::default(), &three).await.unwrap();
    assert_eq!(replicas_after("still autoscaled").await.0, 3);
    assert_eq!(replicas_after("").await.0, 6);
    assert_eq!(replicas_after("autoscaled again").await.0, 6);
}

#[windvane::resource(group = "test.windvane.dev", version = "v1")]
pub struct HeirloomSpec {}

scriptable!(Heir for Heirloom: ());

#[tokio::test]
async fn an_old_crd_without_the_status_subresource_is_reported() {
    let cluster = TestCluster::new().await;
    let mut crd = <Heirloom as windvane::kube::CustomResourceExt>::crd();
    crd.spec.versions[0].subresources = None;
    cluster.install_crd(crd).await;
    let operator = cluster.run(script!(Heir, |_, _| Ok(Next::Done))).await;
    cluster.apply(Heirloom::new("old", HeirloomSpec {})).await;
    operator.logged("has no status subresource").await;
}

#[windvane::resource(group = "test.windvane.dev", version = "v1")]
pub struct AntiqueSpec {}

scriptable!(Restorer for Antique: ());

#[tokio::test]
async fn conditions_that_only_the_old_crd_allowed_do_not_stop_the_reconcile() {
    let cluster = TestCluster::new().await;
    let crd = <Antique as windvane::kube::CustomResourceExt>::crd();
    let mut old_crd = crd.clone();
    let anything =
        json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    old_crd.spec.versions[0].schema = windvane::serde_json::from_value(anything).unwrap();
    cluster.install_crd(old_crd).await;
    cluster.apply(Antique::new("old", AntiqueSpec {})).await;
    let conditions = json!([{"type": "Ready", "status": "True"}, {"type": "Degraded", "status": "True"}]);
    cluster.patch_status::<Antique>("old", json!({"conditions": conditions})).await;

    cluster.install_crd(crd).await;
    let _operator = cluster.run(script!(Restorer, |_, _| Ok(Next::Done))).await;
    cluster.ready::<Antique>("old").await;
}
