//! Nothing is destroyed, or taken over, by accident.

use windvane::{
    PARENT_ANNOTATION, REGENERATE_ANNOTATION,
    kube::{Api, api::DeleteParams},
};

use crate::fixture::*;

async fn names(cluster: &TestCluster) -> Vec<String> {
    let all = cluster.list::<ConfigMap>().await.into_iter().map(|map| map.name_any());
    all.filter(|name| name != "kube-root-ca.crt").collect()
}

/// One ConfigMap for each of `names`. `mode` picks a way to go wrong.
fn pruner() -> impl Fn() -> Operator + Send + Sync {
    script!(Maps, |widget, cx| {
        let mut names = widget.spec.names.clone();
        names.extend(
            cx.get::<Secret>("more").await?.and_then(|secret| secret.data).unwrap_or_default().into_keys(),
        );
        for name in &names {
            cx.apply(config_map(name, "ours")).await?;
        }
        match &*widget.spec.mode {
            "early" => return Ok(Next::Done),
            "error" => return Err(Error::invalid("stop")),
            "swallow" => drop(cx.apply(config_map("Not A Name", "")).await),
            "keep" => cx.keep::<ConfigMap>("b")?,
            _ => {}
        }
        cx.prune().await?;
        let children = cx.children::<ConfigMap>().await?;
        cx.status(|status| status.note = children.iter().map(ResourceExt::name_any).collect());
        Ok(Next::Done)
    })
}

#[tokio::test]
async fn only_a_prune_that_is_reached_deletes_and_only_this_parents_children() {
    let (cluster, operator) = start(pruner()).await;
    cluster
        .apply(Widget::new("other", WidgetSpec { names: vec!["others".into()], ..WidgetSpec::default() }))
        .await;
    respec(&cluster, json!({"names": ["a", "b", "c"]})).await;
    noted(&cluster, "abc").await;
    cluster.ready::<Widget>("other").await;
    let mut copy = cluster.exists::<ConfigMap>("c").await;
    (copy.metadata.name, copy.metadata.uid) = (Some("copy".into()), None);
    cluster.apply(copy).await;

    for mode in ["early", "error", "swallow"] {
        let generation = cluster
            .patch::<Widget>("w", json!({"spec": {"names": ["a"], "mode": mode}}))
            .await
            .metadata
            .generation;
        cluster
            .until::<Widget>("w", |widget| widget.status.as_ref().unwrap().observed_generation == generation)
            .await;
        assert_eq!(names(&cluster).await, ["a", "b", "c", "copy", "others"], "{mode}");
    }
    let uid = cluster.exists::<ConfigMap>("c").await.uid();
    respec(&cluster, json!({"mode": "keep"})).await;
    noted(&cluster, "ab").await;
    assert_eq!(names(&cluster).await, ["a", "b", "copy", "others"]);
    let deletes: Vec<_> = operator.writes().into_iter().filter(|write| write.method == "DELETE").collect();
    assert_eq!(
        deletes.iter().map(|delete| &delete.body["preconditions"]["uid"]).collect::<Vec<_>>(),
        [&json!(uid)]
    );
}

#[tokio::test]
async fn a_pass_on_a_lagging_cache_destroys_nothing_that_is_wanted_again() {
    for (way, revive) in [("prune", "spec"), ("prune", "named"), ("prune", "listed"), ("delete", "named")] {
        let gate = Gate::default();
        let (cluster, operator) = start(script!(Maps, [gate], |widget, cx| {
            let listed = cx.list::<Secret>(Query::all().label("listed", "yes")).await?;
            if cx.get::<Secret>("named").await?.is_some() || !listed.is_empty() || widget.spec.mode.is_empty()
            {
                return cx.apply(config_map("precious", "1")).await.map(|_| Next::Done);
            }
            gate.pass().await;
            match cx.child::<ConfigMap>("precious").await? {
                Some(child) if way == "delete" => cx.delete(&child).await?,
                _ => cx.prune().await?,
            }
            Ok(Next::Done)
        }))
        .await;
        let uid = cluster.exists::<ConfigMap>("precious").await.uid();
        respec(&cluster, json!({"mode": "drop"})).await;
        gate.reached(&cluster).await;

        operator.link().lag_watches();
        match revive {
            "spec" => respec(&cluster, json!({"mode": ""})).await,
            name => drop(
                cluster
                    .try_apply::<Secret>(&json!({"metadata": {"name": name, "labels": {name: "yes"}}}))
                    .await
                    .unwrap(),
            ),
        }
        gate.open();
        let has_failed = async || {
            operator.passes::<Widget>("w").iter().any(|ending| matches!(ending, Ending::Failed { .. }))
        };
        cluster.eventually("the stale pass to fail", has_failed).await;
        operator.link().heal();
        cluster.ready::<Widget>("w").await;
        assert_eq!(cluster.exists::<ConfigMap>("precious").await.uid(), uid, "{way} {revive}");
    }
}

#[tokio::test]
async fn a_child_that_is_orphaned_on_purpose_is_not_claimed_back() {
    let gate = Gate::default();
    let (cluster, operator) = start(script!(Maps, [gate], |widget, cx| {
        if widget.spec.mode == "slow" {
            gate.pass().await;
        }
        cx.apply(config_map("kept", &widget.spec.mode)).await.map(|_| Next::Done)
    }))
    .await;
    cluster.ready::<Widget>("w").await;
    respec(&cluster, json!({"mode": "slow"})).await;
    gate.reached(&cluster).await;
    let widgets = Api::<Widget>::namespaced(cluster.client(), cluster.namespace());
    widgets.delete("w", &DeleteParams::orphan()).await.unwrap();
    cluster.gone::<Widget>("w").await;
    let passes = operator.passes::<Widget>("w").len();
    gate.open();
    operator.has_passed::<Widget>("w", passes + 1).await;
    assert_eq!(cluster.get::<ConfigMap>("kept").await.unwrap().owner_references(), []);
}

#[windvane::access(owns(Secret))]
struct Library;

scriptable!(Copying for Widget: (owns(ConfigMap), reads(Widget), uses(Library)));

#[tokio::test]
async fn neither_a_library_nor_a_pass_with_a_gap_in_its_list_can_prune() {
    let (cluster, _operator) = start(script!(Copying, |widget, cx| {
        if widget.spec.mode == "library" {
            cx.using::<Library>().prune().await?;
        }
        if widget.name_any() == "w" {
            for source in cx.list::<Widget>(Query::all()).await? {
                cx.apply(config_map(&source.name_any(), "1")).await?;
            }
        }
        cx.prune().await.map(|()| Next::Done)
    }))
    .await;
    cluster.apply(widget("source", "")).await;
    cluster.exists::<ConfigMap>("source").await;
    cluster
        .patch::<windvane::kube::core::PartialObjectMeta<Widget>>("source", json!({"spec": {"small": 300}}))
        .await;
    cluster.condition::<Widget>("w", "Stalled", "Undecodable").await;
    respec(&cluster, json!({"mode": "library"})).await;
    assert!(cluster.condition::<Widget>("w", "Stalled", "Invalid").await.contains("a library cannot prune"));
    assert_eq!(names(&cluster).await, ["source", "w"]);
}

#[tokio::test]
async fn a_strangers_object_is_a_conflict_until_it_goes_or_is_handed_over() {
    let (cluster, _operator) = start(pruner()).await;
    let strangers =
        [cluster.apply(config_map("a", "theirs")).await, cluster.apply(config_map("b", "theirs")).await];
    respec(&cluster, json!({"names": ["a", "b"]})).await;
    let message = cluster.condition::<Widget>("w", "Stalled", "Conflict").await;
    assert!(message.contains("/a exists and was not made for this Widget"), "{message}");
    assert_eq!(cluster.get::<ConfigMap>("a").await.as_ref(), Some(&strangers[0]));

    cluster.delete::<ConfigMap>("a").await;
    cluster.until::<ConfigMap>("a", |map| value(map) == "ours").await;
    assert_eq!(cluster.get::<ConfigMap>("b").await.as_ref(), Some(&strangers[1]));
    let identity = message.rsplit_once('=').unwrap().1;
    cluster
        .patch::<ConfigMap>("b", json!({"metadata": {"annotations": {PARENT_ANNOTATION: identity}}}))
        .await;
    noted(&cluster, "ab").await;

    // Another parent's child is a stranger too.
    cluster
        .apply(Widget::new("rival", WidgetSpec { names: vec!["a".into()], ..WidgetSpec::default() }))
        .await;
    cluster.condition::<Widget>("rival", "Stalled", "Conflict").await;
}

scriptable!(Sprawling for Widget: (owns(ConfigMap, ClusterRole)));

#[tokio::test]
async fn children_that_can_have_no_owner_reference_go_with_their_parent() {
    let cluster = TestCluster::new().await;
    let (far, role) = (cluster.add_namespace("far").await, cluster.unique("role"));
    let sprawling = script!(Sprawling, [far, role], |widget, cx| {
        let elsewhere = |name| {
            let mut map = config_map(name, "1");
            map.metadata.namespace =
                Some(if widget.spec.mode.is_empty() { far.clone() } else { widget.spec.mode.clone() });
            map
        };
        cx.apply(elsewhere("cache")).await?;
        cx.apply(elsewhere("data")).retained().await?;
        cx.apply(ClusterRole { metadata: build::metadata(&role), ..ClusterRole::default() }).await?;
        Ok(Next::Done)
    });
    let mut operator = cluster.run(sprawling).also_in(&far).await;
    cluster.apply(widget("w", "")).await;
    cluster.ready::<Widget>("w").await;
    assert!(cluster.exists::<ClusterRole>(&role).await.owner_references().is_empty());
    respec(&cluster, json!({"mode": "default"})).await;
    cluster.condition::<Widget>("w", "Stalled", "NamespaceNotWatched").await;

    cluster
        .patch::<ConfigMap>((&far, "cache"), json!({"metadata": {"finalizers": ["test.windvane.dev/slow"]}}))
        .await;
    operator.kill();
    cluster.delete::<Widget>("w").await;
    operator.restart();
    assert!(
        cluster
            .condition::<Widget>("w", "Reconciling", "Waiting")
            .await
            .contains("cache is still being deleted")
    );
    cluster.patch::<ConfigMap>((&far, "cache"), json!({"metadata": {"finalizers": null}})).await;
    cluster.gone::<Widget>("w").await;
    assert_eq!(cluster.get::<ClusterRole>(&role).await, None);
    assert!(cluster.get::<ConfigMap>((&far, "data")).await.is_some());
}

scriptable!(Stateful for Widget: (owns(Secret, PersistentVolumeClaim, ConfigMap)));

fn database() -> impl Fn() -> Operator + Send + Sync {
    script!(Stateful, |widget, cx| {
        if widget.spec.mode != "nothing" {
            cx.credentials("login").value("username", "app").password("password").retained().await?;
            cx.apply(build::volume_claim("data", "1Gi")).retained().await?;
            cx.apply(config_map("settings", "1")).await?;
        }
        cx.prune().await.map(|()| Next::Done)
    })
}

async fn password(cluster: &TestCluster) -> Vec<u8> {
    cluster.exists::<Secret>("login").await.data.unwrap()["password"].0.clone()
}

#[tokio::test]
async fn retained_children_outlive_pruning_and_their_parent_and_are_taken_back() {
    let (cluster, _operator) = start(database()).await;
    cluster.ready::<Widget>("w").await;
    let (first, volume) = (password(&cluster).await, cluster.exists::<PersistentVolumeClaim>("data").await);
    assert!(first.len() == 32 && volume.owner_references().is_empty());
    assert_eq!(
        volume.annotations()[PARENT_ANNOTATION],
        format!("test.windvane.dev/Widget/{}/w", cluster.namespace())
    );

    respec(&cluster, json!({"mode": "nothing"})).await;
    cluster.gone::<ConfigMap>("settings").await;
    respec(&cluster, json!({"mode": ""})).await;
    let old = cluster.exists::<ConfigMap>("settings").await;
    cluster.delete::<Widget>("w").await;
    cluster.apply(widget("w", "again")).await;
    cluster.ready::<Widget>("w").await;
    assert_ne!(cluster.exists::<ConfigMap>("settings").await.uid(), old.uid());
    assert_eq!(cluster.exists::<PersistentVolumeClaim>("data").await.uid(), volume.uid());
    assert_eq!(password(&cluster).await, first);
}

#[tokio::test]
async fn credentials_are_made_once_and_never_silently_anew_beside_data() {
    let cluster = TestCluster::new().await;
    let operator = cluster.run(database()).await;
    watching(&cluster, &operator, "secrets").await;
    operator.link().lose_reply("/secrets/login");
    cluster.apply(widget("w", "")).await;
    cluster.ready::<Widget>("w").await;
    assert_eq!(operator.writes().iter().filter(|write| write.path.ends_with("/secrets/login")).count(), 1);

    cluster
        .patch::<Secret>("login", json!({"stringData": {"password": "rotated", "username": "drift"}}))
        .await;
    cluster.until::<Secret>("login", |secret| secret.data.as_ref().unwrap()["username"].0 == b"app").await;
    assert_eq!(password(&cluster).await, b"rotated");

    let mut backup = cluster.exists::<Secret>("login").await;
    (backup.metadata.uid, backup.metadata.labels) = (None, None);
    cluster.delete::<Secret>("login").await;
    let message = cluster.condition::<Widget>("w", "Stalled", "CredentialsLost").await;
    assert!(message.contains("retained PersistentVolumeClaim"), "{message}");
    assert_eq!(cluster.get::<Secret>("login").await, None);
    cluster.apply(backup).await;
    cluster.ready::<Widget>("w").await;
    assert_eq!(password(&cluster).await, b"rotated");

    cluster.patch::<Secret>("login", json!({"data": {"password": null}})).await;
    cluster.condition::<Widget>("w", "Stalled", "CredentialsLost").await;
    cluster
        .patch::<Widget>("w", json!({"metadata": {"annotations": {REGENERATE_ANNOTATION: "other, login"}}}))
        .await;
    cluster.ready::<Widget>("w").await;
    assert_eq!(password(&cluster).await.len(), 32);
}

#[tokio::test]
async fn data_restored_from_a_backup_or_known_to_the_author_also_stops_new_credentials() {
    let (cluster, _operator) = start(script!(Stateful, |widget, cx| {
        let login = cx.credentials(widget.name_any()).password("password");
        match widget.spec.mode.parse() {
            Ok(in_use) => login.in_use(in_use).await?,
            Err(_) => login.await?,
        };
        Ok(Next::Done)
    }))
    .await;
    let identity = format!("test.windvane.dev/Widget/{}/restored", cluster.namespace());
    let mut volume = build::volume_claim("data", "1Gi");
    let marks = |pairs: [(&str, &str); 2]| {
        Some(pairs.map(|(key, value)| (format!("windvane.dev/{key}"), value.to_owned())).into())
    };
    volume.metadata.labels = marks([("operator", "widgets"), ("parent-id", &names::digest(&identity))]);
    volume.metadata.annotations = marks([("parent", &identity), ("retained", "true")]);
    cluster.apply(volume).await;
    for (name, mode) in [("restored", ""), ("external", "true")] {
        cluster.apply(widget(name, mode)).await;
        cluster.condition::<Widget>(name, "Stalled", "CredentialsLost").await;
        cluster.apply(widget(name, "false")).await;
        cluster.ready::<Widget>(name).await;
    }
}

scriptable!(Deleting for Widget: (owns(ConfigMap), deletes(Deployment)));

#[tokio::test]
async fn a_delete_takes_a_policy_and_spares_namesakes_and_undeclared_strangers() {
    let gate = Gate::default();
    let (cluster, _operator) = start(script!(Deleting, [gate], |widget, cx| {
        if widget.spec.mode == "map" {
            cx.delete(&cx.require::<ConfigMap>("theirs").await?).await?;
        } else if let Some(doomed) =
            cx.get::<Deployment>("w").await?.filter(|found| found.labels().contains_key("doomed"))
        {
            gate.pass().await;
            cx.delete(&doomed).propagation(PropagationPolicy::Orphan).await?;
            cx.status(|status| status.count += 1);
        }
        Ok(Next::Done)
    }))
    .await;
    let deployment = Workload::new(&widget("w", ""), "").container(Process::new("app", "app:1")).deployment();
    let doom =
        async || cluster.patch::<Deployment>("w", json!({"metadata": {"labels": {"doomed": "yes"}}})).await;
    cluster.apply(deployment.clone()).await;
    doom().await;
    gate.reached(&cluster).await;
    cluster.delete::<Deployment>("w").await;
    let namesake = cluster.apply(deployment).await;
    gate.open();
    cluster
        .until::<Widget>("w", |widget| widget.status.as_ref().is_some_and(|status| status.count == 1))
        .await;
    assert_eq!(cluster.until::<Deployment>("w", Readiness::is_ready).await.uid(), namesake.uid());

    doom().await;
    cluster.gone::<Deployment>("w").await;
    let sets = cluster.list::<windvane::k8s_openapi::api::apps::v1::ReplicaSet>().await;
    assert!(sets.iter().any(|set| set.owner_references().is_empty()));

    cluster.apply(config_map("theirs", "1")).await;
    respec(&cluster, json!({"mode": "map"})).await;
    assert!(
        cluster
            .condition::<Widget>("w", "Stalled", "Invalid")
            .await
            .contains("`deletes(ConfigMap)` is not declared")
    );
    assert_eq!(names(&cluster).await, ["theirs"]);
}

#[tokio::test]
async fn a_child_does_not_inherit_what_would_have_argo_cd_flux_or_helm_prune_it() {
    let cluster = TestCluster::new().await;
    let copy_all = script!(Maps, |widget, cx| {
        let mut map = config_map("copy", "");
        (map.metadata.labels, map.metadata.annotations) =
            (widget.metadata.labels.clone(), widget.metadata.annotations.clone());
        cx.apply(map).retained().await.map(|_| Next::Done)
    });
    let _operator = cluster.run(copy_all).await;
    let labels =
        json!({"app.kubernetes.io/instance": "app", "kustomize.toolkit.fluxcd.io/name": "app", "team": "a"});
    let annotations =
        json!({"argocd.argoproj.io/tracking-id": "app", "meta.helm.sh/release-name": "app", "note": "b"});
    let parent = json!({"metadata": {"name": "w", "labels": labels, "annotations": annotations}, "spec": {}});
    let status = cluster.try_apply::<Widget>(&parent).await.unwrap().status.unwrap();
    assert_eq!(status.observed_generation, Some(-1), "or Flux would take it for ready");

    let child = cluster.exists::<ConfigMap>("copy").await;
    let marks = child.labels().keys().chain(child.annotations().keys());
    assert_eq!(Vec::from_iter(marks.filter(|name| !name.contains("windvane.dev/"))), ["team", "note"]);
}

#[tokio::test]
async fn a_child_that_the_collector_took_is_not_made_again_for_a_parent_that_only_the_cache_has() {
    let gate = Gate::default();
    let (cluster, operator) = start(script!(Maps, [gate], |widget, cx| {
        if widget.spec.mode == "late" {
            gate.pass().await;
        }
        cx.apply(config_map(&format!("map{}", widget.spec.mode), "")).await.map(|_| Next::Done)
    }))
    .await;
    cluster.ready::<Widget>("w").await;
    respec(&cluster, json!({"mode": "late"})).await;
    gate.reached(&cluster).await;
    operator.link().lag_watches();
    cluster.delete::<Widget>("w").await;
    let passes = operator.passes::<Widget>("w").len();
    gate.open();
    operator.has_passed::<Widget>("w", passes + 1).await;
    assert!(!operator.writes().iter().any(|write| write.path.ends_with("maplate")));
}

#[tokio::test]
async fn a_dry_run_reports_a_refusal_and_changes_nothing() {
    let (cluster, _operator) = start(script!(Maps, |_, cx| {
        cx.apply(config_map("taken", "old")).await?;
        cx.dry_run(config_map("taken", "new")).await?;
        cx.dry_run(config_map("free", "new")).await?;
        // The name is taken too, which must not hide the invalid key.
        cx.dry_run(build::config_map("taken", [("not a key", "")])).await?;
        Ok(Next::Done)
    }))
    .await;
    let message = cluster.condition::<Widget>("w", "Stalled", "Rejected").await;
    assert!(message.contains("the API server would refuse") && message.contains("not a key"), "{message}");
    assert_eq!(names(&cluster).await, ["taken"]);
    assert_eq!(value(&cluster.exists::<ConfigMap>("taken").await), "old");
}
