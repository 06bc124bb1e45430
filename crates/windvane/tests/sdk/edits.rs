//! Changing what others own: fields, eviction and other subresources.

use windvane::{Eviction, Scale, StatusOf, k8s_openapi::api::autoscaling};

use crate::fixture::*;

scriptable!(Editing for Widget: (edits(Deployment))
    async fn cleanup(&self, _: &Widget, cx: &Context<Self>) -> Result<Next> {
        cx.withdraw::<Deployment>("theirs").await.map(|()| Next::Done)
    }
);

fn theirs() -> Workload {
    Workload::new(&widget("theirs", ""), "").container(Process::new("app", "app:1")).replicas(1)
}

#[tokio::test]
async fn each_parent_sets_repairs_and_withdraws_only_its_own_fields() {
    let (cluster, mut operator) = start(script!(Editing, |widget, cx| {
        let fields = |_: &Deployment| {
            let fields = Fields::new().label(&widget.name_any(), "here");
            let sidecar = json!([{"name": "sidecar", "image": widget.spec.mode}]);
            if widget.spec.mode.is_empty() {
                fields
            } else {
                fields.set(["spec", "template", "spec", "containers"], sidecar)
            }
        };
        cx.edit("theirs", fields).await.map(|_| Next::Done)
    }))
    .await;
    cluster.condition::<Widget>("w", "Reconciling", "InputMissing").await;
    let original = cluster.apply(theirs().deployment()).await;
    cluster.apply(widget("second", "")).await;
    let is = async |labels: &[&str], images: &[&str]| {
        let check = |deployment: &Deployment| {
            let containers = json!(deployment)["spec"]["template"]["spec"]["containers"].take();
            deployment.labels().keys().filter(|key| !key.contains('/')).eq(labels)
                && containers.as_array().unwrap().iter().map(|container| &container["image"]).eq(images)
        };
        cluster.until::<Deployment>("theirs", check).await
    };
    is(&["second", "w"], &["app:1"]).await;
    for image in ["mesh:1", "mesh:2"] {
        respec(&cluster, json!({"mode": image})).await;
        is(&["second", "w"], &["app:1", image]).await;
    }
    cluster.patch::<Deployment>("theirs", json!({"metadata": {"labels": {"w": null}}})).await;
    is(&["second", "w"], &["app:1", "mesh:2"]).await;

    cluster.ready::<Widget>("w").await;
    cluster.apply(widget("second", "rival:1")).await;
    cluster.condition::<Widget>("second", "Stalled", "Conflict").await;
    cluster.apply(widget("second", "")).await;
    cluster.ready::<Widget>("second").await;
    operator.restart();
    operator.has_passed::<Widget>("w", 1).await;
    operator.has_passed::<Widget>("second", 1).await;
    assert_eq!(operator.writes(), []);

    respec(&cluster, json!({"mode": ""})).await;
    is(&["second", "w"], &["app:1"]).await;
    cluster.delete::<Widget>("w").await;
    is(&["second"], &["app:1"]).await;
    cluster.delete::<Widget>("second").await;
    let left = is(&[], &["app:1"]).await;
    assert_eq!((left.spec, left.metadata.owner_references), (original.spec, None));
}

#[tokio::test]
async fn an_edit_made_from_an_old_view_is_made_again_from_the_new() {
    let gate = Gate::default();
    let (cluster, operator) = start(script!(Editing, [gate], |_, cx| {
        cx.require::<Deployment>("theirs").await?;
        gate.pass().await;
        let copy = |deployment: &Deployment| {
            Fields::new().label("copy", deployment.labels().get("source").map_or("none", |source| source))
        };
        let edited = cx.edit("theirs", copy).await?;
        cx.status(|status| status.note.push_str(&edited.labels()["copy"]));
        Ok(Next::Done)
    }))
    .await;
    cluster.apply(theirs().deployment()).await;
    gate.reached(&cluster).await;
    operator.link().lag_watches();
    cluster.patch::<Deployment>("theirs", json!({"metadata": {"labels": {"source": "new"}}})).await;
    gate.open();
    assert!(cluster.ready::<Widget>("w").await.status.unwrap().note.starts_with("new"));
    assert!(operator.passes::<Widget>("w").iter().all(|ending| matches!(ending, Ending::Next(_))));
}

scriptable!(Draining for Widget: (reads(Pod, Deployment), calls(Pod: Eviction, Pod: StatusOf, Deployment: Scale)));

#[tokio::test]
async fn an_eviction_waits_for_the_disruption_budget() {
    let (cluster, clock) = (TestCluster::new().await, Clock::default());
    let draining = script!(Draining, |widget, cx| {
        if let Some(pod) = cx.get::<Pod>(&widget.spec.mode).await? {
            cx.evict(&pod).await?;
            assert_eq!(cx.get::<Pod>(&widget.spec.mode).await?, None);
        }
        Ok(Next::Done)
    });
    let _operator = cluster.run(draining).clock(&clock).await;
    cluster.apply(theirs().deployment()).await;
    let budget = json!({"metadata": {"name": "budget"}, "spec": {"minAvailable": 1, "selector": {"matchLabels": theirs().labels()}}});
    cluster.try_apply::<PodDisruptionBudget>(&budget).await.unwrap();
    cluster
        .until::<PodDisruptionBudget>("budget", |budget| json!(budget)["status"]["currentHealthy"] == 1)
        .await;
    let pod = cluster.list::<Pod>().await[0].name_any();

    cluster.apply(widget("w", &pod)).await;
    assert!(
        cluster
            .condition::<Widget>("w", "Reconciling", "EvictionBlocked")
            .await
            .contains("disruption budget")
    );
    assert!(cluster.get::<Pod>(&pod).await.is_some());
    cluster.delete::<PodDisruptionBudget>("budget").await;
    clock.advance(Duration::from_secs(30));
    cluster.ready::<Widget>("w").await;
    assert_eq!(cluster.get::<Pod>(&pod).await, None);
}

#[tokio::test]
async fn scale_and_status_can_be_read_and_set() {
    let (cluster, _operator) = start(script!(Draining, |_, cx| {
        let deployment = cx.require::<Deployment>("theirs").await?;
        let scale = cx.subresource(&deployment, Scale);
        if scale.get::<autoscaling::v1::Scale>().await?.spec.and_then(|spec| spec.replicas) != Some(2) {
            scale.set::<autoscaling::v1::Scale>(Fields::new().set(["spec", "replicas"], 2)).await?;
        }
        let pods = cx.list::<Pod>(Query::all()).await?;
        for pod in pods.iter().filter(|pod| pod.is_ready() && json!(pod)["status"]["message"].is_null()) {
            cx.subresource(pod, StatusOf)
                .set::<Pod>(Fields::new().set(["status", "message"], "seen"))
                .await?;
        }
        Ok(Next::Done)
    }))
    .await;
    cluster.apply(theirs().deployment()).await;
    let seen = async || {
        cluster.list::<Pod>().await.iter().filter(|pod| json!(pod)["status"]["message"] == "seen").count()
    };
    cluster.eventually("two marked pods", async || seen().await == 2).await;
}
