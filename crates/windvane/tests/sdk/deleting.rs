//! Background, foreground and orphan deletion of a parent.

use windvane::{
    k8s_openapi::api::{apps::v1::ControllerRevision, core::v1::Namespace},
    kube::{
        Api,
        api::{DeleteParams, ListParams},
    },
};

use crate::fixture::*;

const FINALIZER: &str = "windvane.dev/widgets";

// Its cleanup needs a child, and waits while the Secret `hold` exists.
scriptable!(Cleaning for Widget: (owns(ConfigMap, ClusterRole), reads(Secret))
    async fn cleanup(&self, widget: &Widget, cx: &Context<Self>) -> Result<Next> {
        let settings = cx.require::<ConfigMap>("settings").await?;
        let policy = cx.deletion_policy();
        if cx.get::<Secret>("hold").await?.is_some() {
            return Ok(Next::wait(format!("held under {policy:?}")));
        }
        cx.event("CleanedUp", format!("{policy:?}"));
        if widget.spec.mode == "zealous" {
            cx.delete(&settings).await?;
            cx.prune().await?;
            return Ok(Next::wait("the children are being deleted"));
        }
        Ok(Next::Done)
    }
);

scriptable!(Plain for Widget: (owns(ConfigMap, ClusterRole)));

/// Applies one child of each sort: owned, in another namespace, cluster-scoped and retained.
async fn apply_all<A>(cx: &Context<A>, far: &str) -> Result<Next>
where
    A: windvane::access::Owns<ConfigMap> + windvane::access::Owns<ClusterRole>,
{
    let mut elsewhere = config_map("elsewhere", "");
    elsewhere.metadata.namespace = Some(far.into());
    cx.apply(config_map("settings", "")).await?;
    cx.apply(config_map("data", "")).retained().await?;
    cx.apply(elsewhere).await?;
    cx.apply(ClusterRole { metadata: build::metadata(far), ..ClusterRole::default() }).await?;
    Ok(Next::Done)
}

struct Fixture {
    cluster: TestCluster,
    operator: RunningOperator,
    far: String,
}

impl Fixture {
    async fn start(has_cleanup: bool, mode: &str) -> Self {
        let cluster = TestCluster::new().await;
        let far = cluster.add_namespace("far").await;
        let launch = match has_cleanup {
            true => cluster.run(script!(Cleaning, [far], |_, cx| apply_all(cx, &far).await)),
            false => cluster.run(script!(Plain, [far], |_, cx| apply_all(cx, &far).await)),
        };
        let operator = launch.also_in(&far).await;
        cluster.apply(widget("w", mode)).await;
        cluster.ready::<Widget>("w").await;
        Self { cluster, operator, far }
    }

    /// With `is_down`, the operator returns only when the garbage collector has done all that it will do.
    async fn delete(&mut self, params: DeleteParams, is_down: bool) {
        if is_down {
            self.operator.kill();
        }
        delete(&self.cluster, params).await;
        if is_down {
            self.cluster.until::<Widget>("w", |parent| parent.finalizers() == [FINALIZER]).await;
            self.operator.restart();
        }
    }

    /// The UIDs of `settings`, `elsewhere`, the ClusterRole and `data`.
    async fn children(&self) -> [Option<String>; 4] {
        let map = async |key: Key| self.cluster.get::<ConfigMap>(key).await.and_then(|map| map.uid());
        let role = self.cluster.get::<ClusterRole>(&self.far).await.and_then(|role| role.uid());
        [
            map("settings".into()).await,
            map((&self.far, "elsewhere").into()).await,
            role,
            map("data".into()).await,
        ]
    }

    async fn only_the_data_remains(&self) {
        self.cluster.gone::<Widget>("w").await;
        let is_done = async || {
            matches!(self.children().await, [None, None, None, Some(_)])
                && self.cluster.list::<ControllerRevision>().await.is_empty()
        };
        self.cluster.eventually("all but the retained child to be deleted", is_done).await;
    }
}

async fn delete(cluster: &TestCluster, params: DeleteParams) {
    Api::<Widget>::namespaced(cluster.client(), cluster.namespace()).delete("w", &params).await.unwrap();
}

#[tokio::test]
async fn orphaning_deletes_nothing_and_a_new_parent_takes_everything_back() {
    for (has_cleanup, is_down) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut fixture = Fixture::start(has_cleanup, "zealous").await;
        let before = fixture.children().await;
        fixture.delete(DeleteParams::orphan(), is_down).await;
        let cluster = &fixture.cluster;
        cluster.gone::<Widget>("w").await;
        assert_eq!(fixture.children().await, before, "cleanup: {has_cleanup}, down: {is_down}");
        assert_eq!(cluster.exists::<ConfigMap>("settings").await.owner_references(), []);
        if has_cleanup {
            assert_eq!(cluster.event("CleanedUp").await.message.unwrap(), "Some(Orphan)");
        }
        cluster
            .eventually("the marker to be deleted", async || {
                cluster.list::<ControllerRevision>().await.is_empty()
            })
            .await;

        cluster.apply(widget("w", "")).await;
        cluster.ready::<Widget>("w").await;
        assert_eq!(fixture.children().await, before);
        cluster.delete::<Widget>("w").await;
        fixture.only_the_data_remains().await;
    }
}

#[tokio::test]
async fn a_parent_with_no_marker_yet_is_known_to_be_orphaned_by_its_children() {
    let mut fixture = Fixture::start(false, "").await;
    let before = fixture.children().await;
    fixture.operator.kill();
    for marker in fixture.cluster.list::<ControllerRevision>().await {
        fixture.cluster.delete::<ControllerRevision>(marker.name_any()).await;
    }
    fixture.delete(DeleteParams::orphan(), true).await;
    fixture.cluster.gone::<Widget>("w").await;
    assert_eq!(fixture.children().await, before);
}

scriptable!(Outside for Widget: (owns(ConfigMap, ClusterRole))
    async fn cleanup(&self, widget: &Widget, cx: &Context<Self>) -> Result<Next> {
        if widget.labels().contains_key("held") {
            return Ok(Next::wait("held"));
        }
        cx.prune().await.map(|()| Next::Done)
    }
);

#[tokio::test]
async fn deleting_the_namespace_afterwards_does_not_change_the_policy() {
    // The policy that the parent is deleted with first, if any, and whether the operator sees that in time.
    let cases = [
        (Some(DeleteParams::orphan()), true),
        (Some(DeleteParams::orphan()), false),
        (Some(DeleteParams::background()), true),
        (None, false),
    ];
    let cases = cases.map(async |(params, is_seen)| {
        let cluster = TestCluster::new().await;
        let far = cluster.add_namespace("far").await;
        let home = cluster.add_namespace("home").await;
        let outside = script!(Outside, [far], |_, cx| apply_all(cx, &far).await);
        // A Role would be deleted with the namespace.
        let mut operator = cluster.run(outside).all_namespaces().await;
        let key = || Key::from((&home, "w"));
        let mut parent = widget("w", "");
        parent.metadata.namespace = Some(home.clone());
        parent.labels_mut().insert("held".into(), "yes".into());
        cluster.apply(parent).await;
        cluster.ready::<Widget>(key()).await;
        if !is_seen {
            operator.kill();
        }
        if let Some(params) = &params {
            Api::<Widget>::namespaced(cluster.client(), &home).delete("w", params).await.unwrap();
            let parent = cluster.until::<Widget>(key(), |parent| parent.finalizers() == [FINALIZER]).await;
            if is_seen {
                cluster.condition::<Widget>(key(), "Reconciling", "Waiting").await;
            }
            // Kubernetes stores the time of a deletion in whole seconds.
            let next_second = parent.metadata.deletion_timestamp.unwrap().0.as_second() + 1;
            let has_passed = async || windvane::jiff::Timestamp::now().as_second() >= next_second;
            cluster.eventually("the next second", has_passed).await;
        }
        operator.kill();
        cluster.delete::<Namespace>(home.as_str()).await;
        cluster.gone::<ConfigMap>((&home, "settings")).await;
        let markers = Api::<ControllerRevision>::namespaced(cluster.client(), &home);
        let has_no_marker = async || markers.list(&ListParams::default()).await.unwrap().items.is_empty();
        cluster.eventually("the marker to be deleted", has_no_marker).await;
        cluster
            .until::<Widget>(key(), |parent| parent.finalizers() == [FINALIZER] && parent.is_deleted())
            .await;
        cluster.patch::<Widget>(key(), json!({"metadata": {"labels": {"held": null}}})).await;

        operator.restart();
        cluster.gone::<Widget>(key()).await;
        let is_kept = cluster.get::<ConfigMap>((&far, "elsewhere")).await.is_some();
        assert_eq!(is_kept, params == Some(DeleteParams::orphan()), "{params:?}, seen: {is_seen}");
    });
    windvane::futures::future::join_all(cases).await;
}

#[tokio::test]
async fn foreground_deletion_has_the_order_and_the_result_of_background_deletion() {
    for (params, policy) in
        [(DeleteParams::background(), "Background"), (DeleteParams::foreground(), "Foreground")]
    {
        for is_down in [false, true] {
            let mut fixture = Fixture::start(true, "").await;
            let before = fixture.children().await;
            fixture.cluster.apply(build::secret("hold", [("a", "b")])).await;
            fixture.delete(params.clone(), is_down).await;
            let cluster = &fixture.cluster;
            cluster.until::<Widget>("w", |parent| parent.finalizers() == [FINALIZER]).await;
            assert_eq!(fixture.children().await, before, "{policy}, down: {is_down}");
            let message = cluster.condition::<Widget>("w", "Reconciling", "Waiting").await;
            assert_eq!(message, format!("held under Some({policy})"));

            // A child that is slow to go must not have the cleanup run again without the others.
            let slow = json!({"metadata": {"finalizers": ["test.windvane.dev/slow"]}});
            cluster.patch::<ClusterRole>(&fixture.far, slow).await;
            cluster.delete::<Secret>("hold").await;
            cluster
                .until::<ClusterRole>(&fixture.far, |role| role.metadata.deletion_timestamp.is_some())
                .await;
            assert_eq!(fixture.children().await[0], before[0]);
            cluster.apply(build::secret("hold", [("a", "b")])).await;
            cluster.patch::<ClusterRole>(&fixture.far, json!({"metadata": {"finalizers": null}})).await;
            cluster.gone::<Widget>("w").await;
            if policy == "Foreground" {
                assert_eq!(fixture.children().await[0], None, "a child has outlasted its parent");
            }
            fixture.only_the_data_remains().await;
        }
    }
}

#[tokio::test]
async fn children_are_still_collected_when_a_stuck_finalizer_is_removed_by_hand() {
    let mut fixture = Fixture::start(true, "").await;
    fixture.cluster.apply(build::secret("hold", [("a", "b")])).await;
    fixture.delete(DeleteParams::background(), false).await;
    fixture.cluster.condition::<Widget>("w", "Reconciling", "Waiting").await;
    fixture.cluster.patch::<Widget>("w", json!({"metadata": {"finalizers": null}})).await;
    fixture.cluster.gone::<ConfigMap>("settings").await;
}

#[tokio::test]
async fn a_parent_that_is_created_again_adopts_the_children_that_it_does_not_apply() {
    let cluster = TestCluster::new().await;
    let far = cluster.add_namespace("far").await;
    let keeping = script!(Plain, [far], |widget, cx| {
        cx.run_once(config_map("once", "")).await?;
        match &*widget.spec.mode {
            "keep" => cx.keep::<ConfigMap>("settings").map(|()| Next::Done),
            _ => apply_all(cx, &far).await,
        }
    });
    let operator = cluster.run(keeping).also_in(&far).await;
    let mut fixture = Fixture { cluster, operator, far };
    fixture.cluster.apply(widget("w", "")).await;
    fixture.cluster.ready::<Widget>("w").await;
    fixture.delete(DeleteParams::orphan(), false).await;
    let cluster = &fixture.cluster;
    cluster.gone::<Widget>("w").await;

    cluster.apply(widget("w", "keep")).await;
    let parent = cluster.ready::<Widget>("w").await;
    for name in ["settings", "once"] {
        let owners = cluster.exists::<ConfigMap>(name).await.metadata.owner_references.unwrap_or_default();
        assert_eq!(Vec::from_iter(owners.into_iter().map(|owner| Some(owner.uid))), [parent.uid()], "{name}");
    }
    assert!(fixture.children().await.iter().all(Option::is_some));
    cluster.delete::<Widget>("w").await;
    fixture.only_the_data_remains().await;
    cluster.gone::<ConfigMap>("once").await;
}

#[tokio::test]
async fn an_apply_from_a_lagging_cache_does_not_give_an_orphan_its_owner_back() {
    let gate = Gate::default();
    let (cluster, operator) = start(script!(Plain, [gate], |widget, cx| {
        if widget.spec.mode == "slow" {
            gate.pass().await;
        }
        cx.apply(config_map("settings", &widget.spec.mode)).await.map(|_| Next::Done)
    }))
    .await;
    cluster.ready::<Widget>("w").await;
    respec(&cluster, json!({"mode": "slow"})).await;
    gate.reached(&cluster).await;
    operator.link().lag_watches();
    delete(&cluster, DeleteParams::orphan()).await;
    cluster.gone::<Widget>("w").await;
    let reconciles = operator.passes::<Widget>("w").len();
    gate.open();
    operator.has_passed::<Widget>("w", reconciles + 1).await;
    assert_eq!(cluster.get::<ConfigMap>("settings").await.unwrap().owner_references(), []);
}
