//! Kinds that may be absent, and kinds that are known only at run time.

use windvane::kube::{CustomResourceExt, core::DynamicObject};

use crate::fixture::*;

#[windvane::resource(group = "optional.windvane.dev", version = "v1")]
struct MonitorSpec {}

#[windvane::resource(group = "optional.windvane.dev", version = "v1")]
struct PolicySpec {}

scriptable!(Monitored for Widget: (owns(ConfigMap, optional(Monitor)), reads(optional(Policy))));

#[tokio::test]
async fn an_absent_optional_kind_holds_up_only_the_objects_that_use_it() {
    let (cluster, operator) = start(script!(Monitored, |widget, cx| {
        match &*widget.spec.mode {
            "owner" => drop(cx.apply(Monitor::new("monitor", MonitorSpec {})).await?),
            "reader" => drop(cx.get::<Policy>("policy").await?),
            _ => {
                let installed = cx.is_installed::<Monitor>().await?;
                cx.status(|status| status.note = installed.to_string());
            }
        }
        cx.prune().await.map(|()| Next::Done)
    }))
    .await;
    assert_eq!(cluster.ready::<Widget>("w").await.status.unwrap().note, "false");
    for (mode, crd) in [("owner", Monitor::crd()), ("reader", Policy::crd())] {
        cluster.apply(widget(mode, mode)).await;
        assert!(
            cluster.condition::<Widget>(mode, "Reconciling", "KindMissing").await.contains(&crd.name_any())
        );
        cluster.install_crd(crd).await;
        cluster.ready::<Widget>(mode).await;
    }
    noted(&cluster, "true").await;
    assert!(!operator.log().contains("ERROR") && !operator.log().contains("WARN"));

    cluster.apply(widget("owner", "")).await;
    cluster.gone::<Monitor>("monitor").await;
}

#[windvane::resource(group = "dynamic.windvane.dev", version = "v1", plural = "geese")]
struct GooseSpec {
    honk: String,
}

scriptable!(Generic for Widget: (owns(any("dynamic.windvane.dev")), edits(any("dynamic.windvane.dev")), deletes(any("dynamic.windvane.dev"))));

#[tokio::test]
async fn a_run_time_kind_is_applied_read_edited_and_pruned_even_after_a_restart() {
    let (cluster, clock) = (TestCluster::new().await, Clock::default());
    let generic = script!(Generic, |widget, cx| {
        if let Some((api_version, kind)) = widget.spec.mode.rsplit_once(' ') {
            let kind = cx.kind(api_version, kind).await?;
            cx.apply_dynamic(
                &kind,
                DynamicObject::new("ours", kind.resource()).data(json!({"spec": {"honk": "loud"}})),
            )
            .await?;
            if cx.get_dynamic(&kind, "theirs").await?.is_some() {
                cx.edit_dynamic(&kind, "theirs", |_| Fields::new().set(["spec", "honk"], "edited")).await?;
            }
            if let Some(doomed) = cx.get_dynamic(&kind, "doomed").await? {
                cx.delete_dynamic(&kind, &doomed).await?;
            }
            let all = cx.list_dynamic(&kind, Query::all()).await?;
            cx.status(|status| {
                status.note = all.iter().map(|goose| goose.data["spec"]["honk"].to_string()).collect()
            });
        }
        cx.prune().await.map(|()| Next::Done)
    });
    let mut operator = cluster.run(generic).clock(&clock).await;
    cluster.apply(widget("w", "v1 Secret")).await;
    assert!(cluster.condition::<Widget>("w", "Stalled", "Undeclared").await.contains(r#"reads(any(""))"#));
    respec(&cluster, json!({"mode": "dynamic.windvane.dev/v1 Goose"})).await;
    cluster.condition::<Widget>("w", "Reconciling", "KindMissing").await;

    cluster.install_crd(Goose::crd()).await;
    clock.advance(Duration::from_secs(30));
    noted(&cluster, r#""loud""#).await;
    cluster.apply(Goose::new("theirs", GooseSpec { honk: "soft".into() })).await;
    noted(&cluster, r#""loud""edited""#).await;
    cluster.patch::<Goose>("ours", json!({"spec": {"honk": "drift"}})).await;
    cluster.until::<Goose>("ours", |goose| goose.spec.honk == "loud").await;

    cluster.apply(Goose::new("doomed", GooseSpec { honk: "last".into() })).await;
    cluster.gone::<Goose>("doomed").await;

    operator.kill();
    respec(&cluster, json!({"mode": ""})).await;
    operator.restart();
    cluster.gone::<Goose>("ours").await;
    assert!(cluster.get::<Goose>("theirs").await.is_some());
}
