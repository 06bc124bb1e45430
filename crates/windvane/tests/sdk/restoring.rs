//! A restore from a backup gives every object a new UID, and drops its status and its owner references.

use crate::fixture::*;

scriptable!(Migrating for Widget: (owns(Job, ConfigMap, Secret)));

fn migrating() -> impl Fn() -> Operator + Send + Sync {
    script!(Migrating, |widget, cx| {
        let job = Workload::new(widget, "migrate").container(Process::new("migrate", "app:1")).job();
        let note = if cx.run_once(job).await?.is_some() { "there" } else { "gone" };
        cx.status(|status| status.note = note.into());
        Ok(Next::Done)
    })
}

#[tokio::test]
async fn a_finished_run_once_job_does_not_run_again() {
    for is_from_first_release in [false, true] {
        let (cluster, mut operator) = start(migrating()).await;
        noted(&cluster, "there").await;
        if is_from_first_release {
            // Release 0.1.0 kept the record in the status alone.
            operator.kill();
            cluster.delete::<Job>("w-migrate").await;
            cluster.patch::<Widget>("w", json!({"metadata": {"annotations": null}})).await;
            operator.restart();
            noted(&cluster, "gone").await;
        }
        operator.kill();
        let mut backup = cluster.back_up().await;
        backup.retain(|object| object["kind"] == "Widget");
        cluster.restore(&backup).await;
        operator.restart();
        assert_eq!(cluster.ready::<Widget>("w").await.status.unwrap().note, "gone");
        assert_eq!(cluster.get::<Job>("w-migrate").await, None);
    }
}

/// Applies one ConfigMap for each name, or only keeps those that exist already.
fn keeping() -> impl Fn() -> Operator + Send + Sync {
    script!(Migrating, |widget, cx| {
        let existing = Vec::from_iter(cx.children::<ConfigMap>().await?.iter().map(ResourceExt::name_any));
        cx.status(|status| status.note = existing.concat());
        cx.credentials("login").password("password").retained().await?;
        for name in &widget.spec.names {
            match existing.contains(name) {
                true => cx.keep::<ConfigMap>(name)?,
                false => drop(cx.apply(config_map(name, "new")).retained_if(name == "data").await?),
            }
        }
        let mut keys = build::secret("keys", widget.spec.data.clone());
        keys.data.get_or_insert_default();
        cx.apply(keys).await?;
        cx.prune().await.map(|()| Next::Done)
    })
}

#[tokio::test]
async fn restored_children_are_seen_adopted_changed_and_pruned_and_copies_are_not() {
    for keeps_managed_fields in [true, false] {
        let (cluster, mut operator) = start(keeping()).await;
        respec(&cluster, json!({"names": ["a", "b", "data"], "data": {"x": "1", "y": "2"}})).await;
        cluster.ready::<Widget>("w").await;
        let login = cluster.exists::<Secret>("login").await;
        cluster.patch::<ConfigMap>("data", json!({"data": {"rows": "many"}})).await;
        let mut copy = cluster.exists::<ConfigMap>("a").await;
        (copy.metadata.name, copy.metadata.uid) = (Some("copy".into()), None);
        cluster.apply(copy).await;

        operator.kill();
        let request = cluster.back_up();
        (if keeps_managed_fields { request } else { request.without_managed_fields() }).and_restore().await;
        operator.restart();
        let parent = cluster.ready::<Widget>("w").await;
        assert_eq!(parent.status.as_ref().unwrap().note, "abdata", "managedFields: {keeps_managed_fields}");
        assert_eq!(cluster.exists::<Secret>("login").await.data, login.data);
        assert_eq!(
            cluster.exists::<ConfigMap>("a").await.owner_references().first().map(|owner| &owner.uid),
            parent.metadata.uid.as_ref()
        );

        respec(&cluster, json!({"names": ["a"], "data": {"x": null}})).await;
        cluster.gone::<ConfigMap>("b").await;
        assert!(cluster.exists::<Secret>("keys").await.data.unwrap().keys().eq(["y"]));
        cluster.delete::<Widget>("w").await;
        cluster.gone::<ConfigMap>("a").await;
        assert_eq!(cluster.get::<ConfigMap>("data").await.unwrap().data.unwrap()["rows"], "many");
        assert!(cluster.get::<ConfigMap>("copy").await.is_some());
    }
}

#[tokio::test]
async fn a_backup_that_release_0_1_0_has_taken_shows_its_data_to_the_first_reconcile() {
    let (cluster, mut operator) = start(keeping()).await;
    respec(&cluster, json!({"names": ["data"]})).await;
    cluster.ready::<Widget>("w").await;
    operator.kill();
    let mut backup = cluster.back_up().without_managed_fields().await;
    for annotations in
        backup.objects_mut().filter_map(|object| object["metadata"].get_mut("annotations")?.as_object_mut())
    {
        annotations.remove("windvane.dev/applied-as");
    }
    cluster.restore(&backup).await;
    operator.restart();
    assert_eq!(cluster.ready::<Widget>("w").await.status.unwrap().note, "data");
    nudge(&cluster, &operator).await;
    assert!(operator.writes().iter().all(|write| write.body["data"]["key"] != "new"));
}

#[tokio::test]
async fn a_parent_does_not_prune_the_restored_copies_of_its_children_in_another_namespace() {
    let cluster = TestCluster::new().await;
    let clone = cluster.add_namespace("clone").await;
    let operator = cluster.run(keeping()).also_in(&clone).await;
    cluster.apply(Widget::new("w", WidgetSpec { names: vec!["a".into()], ..WidgetSpec::default() })).await;
    cluster.ready::<Widget>("w").await;
    let mut backup = cluster.back_up().await;
    backup.retain(|object| object["metadata"]["name"] == "a");
    backup.objects_mut().for_each(|object| object["metadata"]["namespace"] = json!(clone));
    cluster.recreate(&backup).await;
    nudge(&cluster, &operator).await;
    nudge(&cluster, &operator).await;
    assert_eq!(cluster.get::<ConfigMap>((&clone, "a")).await.unwrap().owner_references(), []);
}

#[tokio::test]
async fn what_a_reconciler_remembers_survives_a_restore() {
    const FACT: &str = "example.com/seeded";
    let seeds = Counter::default();
    let (cluster, mut operator) = start(script!(Migrating, [seeds], |widget, cx| {
        if widget.spec.mode == "forget" {
            return cx.forget(FACT).await.map(|()| Next::Done);
        }
        if !widget.annotations().contains_key(FACT) {
            cx.remember(FACT, "yes").await?;
            seeds.add();
        }
        Ok(Next::Done)
    }))
    .await;
    cluster.ready::<Widget>("w").await;
    operator.kill();
    cluster.back_up().and_restore().await;
    operator.restart();
    cluster.ready::<Widget>("w").await;
    assert_eq!(seeds.get(), 1);
    respec(&cluster, json!({"mode": "forget"})).await;
    assert!(!cluster.ready::<Widget>("w").await.annotations().contains_key(FACT));
}
