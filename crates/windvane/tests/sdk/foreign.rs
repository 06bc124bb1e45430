//! Reconcilers for kinds that are somebody else's.

use windvane::PAUSED_ANNOTATION;

use crate::fixture::*;

scriptable!(Shadowing for Service: (foreign, owns(ConfigMap, ClusterRole)));
scriptable!(Guarding for Service: (foreign)
    async fn cleanup(&self, _: &Service, cx: &Context<Self>) -> Result<Next> {
        cx.event("CleanedUp", "gone");
        Ok(Next::Done)
    }
);

fn service() -> Service {
    Workload::new(&widget("web", ""), "").container(Process::new("app", "app:1").port("http", 80)).service()
}

#[tokio::test]
async fn a_built_in_parent_gets_children_and_events_but_is_never_written() {
    let cluster = TestCluster::new().await;
    let shadowing = script!(Shadowing, |service, cx| {
        if service.labels().contains_key("sprawl") {
            cx.apply(ClusterRole { metadata: build::metadata("never"), ..ClusterRole::default() }).await?;
        }
        cx.apply(config_map(&service.name_any(), service.labels().get("say").map_or("", |say| say)))
            .await
            .map(|_| Next::Done)
    });
    let operator = cluster.run(shadowing).await;
    assert_eq!(operator.manifests().crds, []);
    let before = cluster.apply(service()).await;
    assert_eq!(cluster.exists::<ConfigMap>("web").await.owner_references()[0].kind, "Service");
    assert_eq!(cluster.get::<Service>("web").await, Some(before));

    let change = async |labels, paused: Option<&str>| {
        cluster
            .patch::<Service>(
                "web",
                json!({"metadata": {"labels": labels, "annotations": {PAUSED_ANNOTATION: paused}}}),
            )
            .await;
    };
    change(json!({"say": "hello"}), Some("true")).await;
    cluster
        .eventually("a paused pass", async || operator.passes::<Service>("web").contains(&Ending::Paused))
        .await;
    assert_eq!(value(&cluster.exists("web").await), "");
    change(json!({}), None).await;
    cluster.until::<ConfigMap>("web", |map| value(map) == "hello").await;
    change(json!({"sprawl": "yes"}), None).await;
    assert!(cluster.event("Invalid").await.message.unwrap().contains("`cleanup`"));

    cluster.delete::<Service>("web").await;
    cluster.gone::<ConfigMap>("web").await;
    assert!(operator.writes().iter().all(|write| !write.path.contains("/services")));
}

#[tokio::test]
async fn a_built_in_parent_gets_a_finalizer_when_there_is_a_cleanup() {
    let cluster = TestCluster::new().await;
    let _operator = cluster.run(script!(Guarding, |_, _| Ok(Next::Done))).await;
    let before = cluster.apply(service()).await;
    assert_eq!(
        cluster
            .until::<Service>("web", |service| service.finalizers() == ["windvane.dev/widgets"])
            .await
            .status,
        before.status
    );
    cluster.delete::<Service>("web").await;
    cluster.gone::<Service>("web").await;
    cluster.event("CleanedUp").await;
}

scriptable!(Sharing for Widget: (owns(ConfigMap))
    fn stance(&self, widget: &Widget) -> windvane::Stance {
        match &*widget.spec.mode {
            "guest" => windvane::Stance::Guest,
            "aloof" => windvane::Stance::Aloof,
            _ => windvane::Stance::Host,
        }
    }
);

#[tokio::test]
async fn another_operators_object_is_left_alone_and_a_guest_writes_no_status() {
    let cluster = TestCluster::new().await;
    let sharing = script!(Sharing, |widget, cx| {
        cx.status(|status| status.count = 1);
        cx.checkpoint().await?;
        cx.apply(config_map(&widget.name_any(), "")).await.map(|_| Next::Done)
    });
    let operator = cluster.run(sharing).await;
    for mode in ["guest", "aloof"] {
        let before = cluster.apply(widget(mode, mode)).await;
        operator.has_passed::<Widget>(mode, 1).await;
        assert_eq!(cluster.get::<Widget>(mode).await, Some(before));
        assert_eq!(cluster.get::<ConfigMap>(mode).await.is_some(), mode == "guest");
    }
}
