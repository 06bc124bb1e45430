//! Children are declared: drift is repaired, and nothing needless is sent.

use windvane::kube::{
    Api,
    api::{Patch, PatchParams},
};

use crate::fixture::*;

/// Children with all that servers default and normalise. `mode` turns parts on.
fn shop() -> impl Fn() -> Operator + Send + Sync {
    script!(Workloads, |widget, cx| {
        let has = |flag| widget.spec.mode.contains(flag);
        let server = Process::new("server", "app:1")
            .port("http", 80)
            .env("A", "1")
            .env("B", "")
            .requests("1000m", "1024Mi");
        let server =
            server.env_from_secret("C", "keys", "c").scratch("/tmp").mount_config_map("/etc/app", "settings");
        let workload = Workload::new(widget, "")
            .container(server)
            .pod(|pod| pod.host_network = has("host").then_some(true));

        let mut set = workload.clone().replicas(0).stateful_set();
        let claim = build::volume_claim("data", if has("bigger") { "2048Mi" } else { "1024Mi" });
        set.spec.as_mut().unwrap().volume_claim_templates = Some(vec![claim]);
        if has("broken") {
            set.spec.as_mut().unwrap().template.spec.as_mut().unwrap().containers[0].name =
                "Not A Name".into();
        }
        let set = cx.apply(set);
        let set = if has("replace") { set.replace_if_immutable(PropagationPolicy::Orphan) } else { set };
        let secret = Secret {
            metadata: build::metadata("keys"),
            string_data: Some(widget.spec.data.clone()),
            ..Secret::default()
        };
        let (deployment, ..) = tokio::try_join!(
            cx.apply(workload.deployment()),
            cx.apply(workload.service()),
            cx.apply(secret),
            set
        )?;
        cx.prune().await?;
        Ok(if deployment.is_ready() { Next::Done } else { Next::wait("starting") })
    })
}

async fn start_shop() -> (TestCluster, RunningOperator) {
    let (cluster, operator) = start(shop()).await;
    cluster.ready::<Widget>("w").await;
    (cluster, operator)
}

fn pod(deployment: &Deployment) -> Value {
    json!(deployment)["spec"]["template"]["spec"].take()
}

async fn edit_deployment(cluster: &TestCluster, change: impl Fn(&mut Value)) {
    let mut spec = pod(&cluster.exists("w").await);
    change(&mut spec);
    cluster.patch::<Deployment>("w", json!({"spec": {"template": {"spec": spec}}})).await;
}

#[tokio::test]
async fn each_child_is_written_once_and_a_restart_sends_no_write() {
    let (cluster, mut operator) = start_shop().await;
    let children: Vec<_> =
        operator.writes().into_iter().filter(|write| !write.path.ends_with("/status")).collect();
    assert_eq!(children.len(), 4, "{children:?}");
    let (parent, deployment) = (cluster.exists::<Widget>("w").await, cluster.exists::<Deployment>("w").await);
    assert_eq!(Some(&deployment.owner_references()[0].uid), parent.uid().as_ref());
    assert_eq!(
        pod(&deployment)["containers"][0]["resources"]["requests"],
        json!({"cpu": "1", "memory": "1Gi"})
    );

    operator.restart();
    operator.has_passed::<Widget>("w", 1).await;
    nudge(&cluster, &operator).await;
    operator.stop().await;
    assert_eq!(operator.writes(), []);
}

#[tokio::test]
async fn a_field_that_is_no_longer_set_goes_away() {
    let (cluster, _operator) = start_shop().await;
    respec(&cluster, json!({"mode": "host", "data": {"a": "1", "b": "2"}})).await;
    cluster.until::<Deployment>("w", |deployment| pod(deployment)["hostNetwork"] == true).await;
    cluster.until::<Secret>("keys", |secret| secret.data.as_ref().is_some_and(|data| data.len() == 2)).await;
    respec(&cluster, json!({"mode": "", "data": {"a": null}})).await;
    cluster.until::<Deployment>("w", |deployment| pod(deployment)["hostNetwork"].is_null()).await;
    cluster.until::<Secret>("keys", |secret| secret.data.as_ref().unwrap().keys().eq(["b"])).await;
}

#[tokio::test]
async fn every_kind_of_hand_edit_is_undone_and_others_fields_stay() {
    let (cluster, _operator) = start_shop().await;
    let deployments = Api::<Deployment>::namespaced(cluster.client(), cluster.namespace());
    deployments
        .patch_scale("w", &PatchParams::default(), &Patch::Merge(json!({"spec": {"replicas": 2}})))
        .await
        .unwrap();
    edit_deployment(&cluster, |pod| {
        pod["containers"].as_array_mut().unwrap().push(json!({"name": "sidecar", "image": "mesh:1"}))
    })
    .await;
    let wanted = pod(&cluster.exists("w").await);

    let edits: [fn(&mut Value); 6] = [
        |server| server["image"] = json!("app:2"),
        |server| server["resources"] = json!({}),
        |server| server["env"].as_array_mut().unwrap().reverse(),
        |server| {
            server["env"][0] = json!({"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}})
        },
        |server| server["readinessProbe"] = json!({"exec": {"command": ["true"]}}),
        |server| server["securityContext"]["capabilities"]["drop"] = json!(["NET_RAW"]),
    ];
    for edit in edits {
        edit_deployment(&cluster, |pod| edit(&mut pod["containers"][0])).await;
        let repaired = cluster.until::<Deployment>("w", |deployment| pod(deployment) == wanted).await;
        assert_eq!(json!(repaired)["spec"]["replicas"], 2);
    }
}

#[tokio::test]
async fn a_service_edited_by_hand_is_mended_in_place() {
    let (cluster, _operator) = start_shop().await;
    let before = cluster.exists::<Service>("w").await;
    let is_as_before = |now: &Service| {
        (&now.spec, now.labels(), now.owner_references())
            == (&before.spec, before.labels(), before.owner_references())
    };
    for edit in [
        json!({"spec": {"ports": [{"name": "http", "port": 81, "targetPort": "http"}]}}),
        json!({"spec": {"selector": {"one": "more"}}}),
        json!({"metadata": {"labels": null}}),
        json!({"metadata": {"ownerReferences": null}}),
        json!({"metadata": {"annotations": null, "labels": null}}),
    ] {
        cluster.patch::<Service>("w", edit).await;
        assert_eq!(cluster.until::<Service>("w", is_as_before).await.uid(), before.uid());
    }
    cluster.delete::<Service>("w").await;
    cluster.until::<Service>("w", |now| now.uid() != before.uid()).await;
}

#[tokio::test]
async fn an_immutable_change_is_reported_or_replaces_the_child_but_never_with_an_invalid_one() {
    let (cluster, _operator) = start_shop().await;
    let uid = cluster.exists::<StatefulSet>("w").await.uid();
    for (mode, reason, complaint) in
        [("bigger", "Immutable", "Forbidden"), ("bigger replace broken", "Rejected", "Not A Name")]
    {
        respec(&cluster, json!({"mode": mode})).await;
        let message = cluster.condition::<Widget>("w", "Stalled", reason).await;
        assert!(message.contains("StatefulSet") && message.contains(complaint), "{message}");
        assert_eq!(cluster.exists::<StatefulSet>("w").await.uid(), uid);
    }
    respec(&cluster, json!({"mode": "bigger replace"})).await;
    cluster.ready::<Widget>("w").await;
    let set = json!(cluster.exists::<StatefulSet>("w").await);
    assert_eq!(set["spec"]["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"], "2Gi");
}

#[tokio::test]
async fn a_run_once_child_is_not_repaired_pruned_or_made_again() {
    let (cluster, operator) = start(script!(Workloads, |widget, cx| {
        if widget.spec.mode != "skip" {
            let job = Workload::new(widget, "setup")
                .container(Process::new("setup", &format!("app:1{}", widget.spec.mode)))
                .job();
            let note = if cx.run_once(job).await?.is_some() { "there" } else { "gone" };
            cx.status(|status| status.note = note.into());
        }
        cx.prune().await.map(|()| Next::Done)
    }))
    .await;
    noted(&cluster, "there").await;
    for mode in ["newer", "skip", ""] {
        respec(&cluster, json!({"mode": mode})).await;
        cluster.ready::<Widget>("w").await;
    }
    cluster.delete::<Job>("w-setup").await;
    noted(&cluster, "gone").await;
    assert_eq!(operator.writes().iter().filter(|write| write.path.contains("/jobs/")).count(), 1);
}

scriptable!(Nested for Widget: (owns(Widget)));

#[tokio::test]
async fn a_custom_child_is_created_only_if_absent_and_left_in_peace() {
    let (cluster, mut operator) = start(script!(Nested, |parent, cx| {
        for name in &parent.spec.names {
            cx.apply(widget(name, "child")).await?;
        }
        Ok(Next::Done)
    }))
    .await;
    cluster.apply(widget("taken", "stranger")).await;
    respec(&cluster, json!({"names": ["inner", "taken"]})).await;
    cluster.condition::<Widget>("w", "Stalled", "Conflict").await;
    assert_eq!(cluster.ready::<Widget>("taken").await.spec.mode, "stranger");
    cluster.ready::<Widget>("inner").await;

    respec(&cluster, json!({"names": ["inner"]})).await;
    cluster.ready::<Widget>("w").await;
    operator.restart();
    operator.has_passed::<Widget>("w", 1).await;
    assert_eq!(operator.writes(), []);
}

#[tokio::test]
async fn an_apply_that_is_based_on_a_read_never_overwrites_a_later_write() {
    let gate = Gate::default();
    let appending = script!(Maps, [gate], |_, cx| {
        let read = cx.child::<ConfigMap>("list").await?;
        let old = read.as_ref().map_or("", value);
        if old == "a" {
            gate.pass().await;
        }
        let new = if old.is_empty() { "a".to_owned() } else { format!("{}z", old.trim_end_matches('z')) };
        cx.apply(config_map("list", &new)).based_on(read.as_ref()).await?;
        Ok(Next::After(Duration::from_millis(50)))
    });
    let (cluster, _operator) = start(appending).await;
    gate.reached(&cluster).await;
    cluster.patch::<ConfigMap>("list", json!({"data": config_map("", "ab").data})).await;
    gate.open();
    let list = cluster.until::<ConfigMap>("list", |list| value(list).ends_with('z')).await;
    assert_eq!(value(&list), "abz");
}
