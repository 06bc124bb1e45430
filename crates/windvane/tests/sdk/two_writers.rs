//! Somebody else writes too: another deployment of the operator, another controller, or the namespace controller.

use std::sync::Arc;

use tokio::sync::Mutex;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use windvane::{
    k8s_openapi::api::coordination::v1::Lease,
    kube::{
        Api,
        api::{Patch, PatchParams},
    },
};

use crate::fixture::*;

/// A deployment that has its Lease in the test's namespace, whichever namespaces it serves.
struct Elected {
    stop: CancellationToken,
    process: AbortOnDropHandle<Result<()>>,
}

/// Which deployment has reconciled a Widget in which namespace.
type Reconciles = Arc<Mutex<Vec<(&'static str, String)>>>;

impl Elected {
    fn start(
        cluster: &TestCluster,
        name: &'static str,
        namespaces: &[&str],
        reconciles: &Reconciles,
    ) -> Self {
        let operator = script!(Maps, [reconciles], |widget, cx| {
            reconciles.lock().await.push((name, widget.namespace().unwrap()));
            cx.status(|status| status.note = name.into());
            Ok(Next::Done)
        });
        let flags = [
            "--leader-elect".to_owned(),
            "--lease-duration=10s".to_owned(),
            "--health-probe-bind-address=0".to_owned(),
            format!("--own-namespace={}", cluster.namespace()),
            format!("--namespaces={}", namespaces.join(",")),
        ];
        let stop = CancellationToken::new();
        let run = operator().configure(flags).unwrap().run(cluster.config(), stop.clone().cancelled_owned());
        Self { stop, process: AbortOnDropHandle::new(tokio::spawn(run)) }
    }

    async fn stop(self) {
        self.stop.cancel();
        self.process.await.unwrap().unwrap();
    }
}

async fn served_by(cluster: &TestCluster, namespace: &str, deployment: &str) {
    let is_served = |widget: &Widget| widget.status.as_ref().is_some_and(|status| status.note == deployment);
    cluster.until::<Widget>((namespace, "w"), is_served).await;
}

/// Namespaces that have one Widget each.
async fn namespaces<const N: usize>(cluster: &TestCluster, names: [&str; N]) -> [String; N] {
    drop(cluster.run(script!(Maps, |_, _| Ok(Next::Done))).await);
    for name in names {
        let mut parent = widget("w", "");
        parent.metadata.namespace = Some(cluster.add_namespace(name).await);
        cluster.apply(parent).await;
    }
    names.map(|name| cluster.unique(name))
}

#[tokio::test]
async fn deployments_for_different_namespaces_both_lead_and_never_for_the_same_one() {
    let cluster = TestCluster::new().await;
    let [a, b, c] = namespaces(&cluster, ["a", "b", "c"]).await;
    let reconciles = Reconciles::default();
    let first = Elected::start(&cluster, "first", &[&a], &reconciles);
    let _second = Elected::start(&cluster, "second", &[&b], &reconciles);
    served_by(&cluster, &a, "first").await;
    served_by(&cluster, &b, "second").await;

    // A rolling update adds a namespace to the first deployment.
    let _wider = Elected::start(&cluster, "wider", &[&a, &c], &reconciles);
    served_by(&cluster, &c, "wider").await;
    cluster.patch::<Widget>((&a, "w"), json!({"spec": {"mode": "changed"}})).await;
    cluster.ready::<Widget>((&a, "w")).await;
    assert!(!reconciles.lock().await.contains(&("wider", a.clone())));
    first.stop().await;
    served_by(&cluster, &a, "wider").await;
}

#[tokio::test]
async fn an_upgrade_from_release_0_1_0_never_has_two_leaders() {
    let cluster = TestCluster::new().await;
    let [a, b] = namespaces(&cluster, ["a", "b"]).await;
    // This is all that 0.1.0 writes, and it stands by while another holder's Lease keeps changing.
    let old = json!({"holderIdentity": "release-0.1.0", "leaseDurationSeconds": 3600});
    cluster.try_apply::<Lease>(&json!({"metadata": {"name": "widgets"}, "spec": old})).await.unwrap();
    let reconciles = Reconciles::default();
    let launch = cluster.run(script!(Maps, |_, _| Ok(Next::Done))).also_in(&a);
    let mut first = launch.flags(["--leader-elect", "--lease-duration=7s"]).await;
    let second = Elected::start(&cluster, "second", &[&b], &reconciles);
    let looks = || first.link().requests().iter().filter(|request| request.path.contains("/leases/")).count();
    cluster.eventually("several looks at the Lease", async || looks() > 3).await;
    assert_eq!((first.writes(), reconciles.lock().await.len()), (vec![], 0));

    cluster.patch::<Lease>("widgets", json!({"spec": {"holderIdentity": null}})).await;
    cluster.ready::<Widget>((&a, "w")).await;
    served_by(&cluster, &b, "second").await;
    let holder = |lease: &Lease| lease.spec.as_ref()?.holder_identity.clone();
    first.stop().await;
    let held = cluster.exists::<Lease>("widgets").await;
    assert!(
        holder(&held).is_some(),
        "a standby of 0.1.0 would take the Lease from under the second deployment"
    );
    cluster.until::<Lease>("widgets", |lease| lease.resource_version() != held.resource_version()).await;
    second.stop().await;
    assert_eq!(holder(&cluster.exists("widgets").await), None);
}

#[tokio::test]
async fn a_delete_starts_over_if_a_child_that_was_read_has_changed() {
    for (read, step) in
        [("child", "delete"), ("children", "delete"), ("children", "prune"), ("child", "confirm")]
    {
        let gate = Gate::default();
        let destroyed = Counter::default();
        let (cluster, operator) = start(script!(Maps, [gate, destroyed], |widget, cx| {
            if widget.spec.mode.is_empty() {
                cx.apply(config_map("state", "")).await?;
                return cx.apply(config_map("volume", "")).await.map(|_| Next::Done);
            }
            let state = match read {
                "child" => cx.child::<ConfigMap>("state").await?,
                _ => cx.children::<ConfigMap>().await?.into_iter().find(|map| map.name_any() == "state"),
            };
            if state.unwrap().data.unwrap().contains_key("in-use") {
                return Ok(Next::wait("the volume is in use"));
            }
            gate.pass().await;
            cx.keep::<ConfigMap>("state")?;
            match step {
                "delete" => cx.delete(&cx.require::<ConfigMap>("volume").await?).await?,
                "prune" => cx.prune().await?,
                _ => cx.confirm().await?,
            }
            destroyed.add();
            Ok(Next::Done)
        }))
        .await;
        cluster.ready::<Widget>("w").await;
        respec(&cluster, json!({"mode": "drop"})).await;
        gate.reached(&cluster).await;
        operator.link().lag_watches();
        cluster.patch::<ConfigMap>("state", json!({"data": {"in-use": "yes"}})).await;
        let reconciles = operator.passes::<Widget>("w").len();
        gate.open();
        operator.has_passed::<Widget>("w", reconciles + 1).await;
        assert_eq!(destroyed.get(), 0, "{read}, {step}");
        operator.link().heal();
        assert_eq!(cluster.condition::<Widget>("w", "Reconciling", "Waiting").await, "the volume is in use");

        cluster.patch::<ConfigMap>("state", json!({"data": {"in-use": null}})).await;
        cluster.eventually("the step to be taken", async || destroyed.get() > 0).await;
    }
}

#[tokio::test]
async fn a_fight_over_a_child_slows_down_and_names_the_other_manager() {
    let cluster = TestCluster::new().await;
    let clock = Clock::default();
    let fighting = script!(Maps, |widget, cx| {
        cx.apply(config_map("contested", "ours")).await?;
        cx.apply(config_map("other", widget.labels().get("say").map_or("", |say| say)))
            .await
            .map(|_| Next::Done)
    });
    let operator = cluster.run(fighting).clock(&clock).await;
    cluster.apply(widget("w", "")).await;
    cluster.ready::<Widget>("w").await;
    let maps = Api::<ConfigMap>::namespaced(cluster.client(), cluster.namespace());
    let rival = PatchParams { field_manager: Some("rival-controller".into()), ..PatchParams::default() };
    let theirs = Patch::Merge(json!({"data": {"key": "theirs"}}));
    let repairs = || operator.writes().iter().filter(|write| write.path.ends_with("/contested")).count();
    // After each round the operator has either repaired the child or backed off. The clock ends each pause.
    let mut pauses = 0;
    while pauses < 6 {
        assert!(repairs() < 20, "the operator does not back off");
        maps.patch("contested", &rival, &theirs).await.unwrap();
        let is_paused = || operator.log().matches("the next repair is in").count() > pauses;
        let is_repaired = async || value(&cluster.exists("contested").await) == "ours";
        cluster.eventually("a repair or a pause", async || is_paused() || is_repaired().await).await;
        if is_paused() {
            pauses += 1;
            if pauses < 6 {
                clock.advance(Duration::from_secs(20));
                cluster.eventually("the repair after the pause", is_repaired).await;
            }
        }
    }
    assert!(cluster.event("Contested").await.message.unwrap().contains("\"rival-controller\""));
    assert!(cluster.condition::<Widget>("w", "Reconciling", "Contested").await.contains("/contested"));
    cluster.patch::<Widget>("w", json!({"metadata": {"labels": {"say": "meanwhile"}}})).await;
    cluster.until::<ConfigMap>("other", |map| value(map) == "meanwhile").await;

    clock.advance(Duration::from_secs(40));
    cluster.ready::<Widget>("w").await;
    assert_eq!(value(&cluster.exists("contested").await), "ours");
}

scriptable!(Labelling for Widget: (edits(ConfigMap)));

#[tokio::test]
async fn a_fight_over_an_edited_field_slows_down_too() {
    let (cluster, operator) = start(script!(Labelling, |_, cx| {
        cx.edit::<ConfigMap>("theirs", |_| Fields::new().label("tier", "gold")).await.map(|_| Next::Done)
    }))
    .await;
    cluster.apply(config_map("theirs", "")).await;
    let is_paused = || operator.log().contains("the field manager \"by-hand\" keeps changing ConfigMap");
    let is_repaired = async || cluster.exists::<ConfigMap>("theirs").await.labels()["tier"] == "gold";
    for round in 0.. {
        assert!(round < 20, "the operator does not back off");
        cluster.patch::<ConfigMap>("theirs", json!({"metadata": {"labels": {"tier": "tin"}}})).await;
        cluster.eventually("a repair or a pause", async || is_paused() || is_repaired().await).await;
        if is_paused() {
            break;
        }
    }
    cluster.eventually("the repair after the pause", is_repaired).await;
}

#[tokio::test]
async fn nothing_is_created_in_a_terminating_namespace_until_it_exists_again() {
    let cluster = TestCluster::new().await;
    let far = cluster.add_namespace("far").await;
    let mut blocker = config_map("blocker", "");
    (blocker.metadata.namespace, blocker.metadata.finalizers) =
        (Some(far.clone()), Some(vec!["test.windvane.dev/slow".into()]));
    cluster.apply(blocker).await;
    cluster.delete::<Namespace>(&far).await;
    let sprawling = script!(Maps, [far], |widget, cx| {
        let mut map = config_map(&widget.name_any(), "");
        map.metadata.namespace = Some(far);
        cx.apply(map).await.map(|_| Next::Done)
    });
    let operator = cluster.run(sprawling).all_namespaces().await;
    for name in ["w", "second", "third"] {
        cluster.apply(widget(name, "")).await;
        operator.has_passed::<Widget>(name, 1).await;
        nudge(&cluster, &operator).await;
    }
    let refused = || operator.writes().iter().filter(|write| write.path.contains(&far)).count();
    assert_eq!(refused(), 1);
    let message = cluster.condition::<Widget>("third", "Reconciling", "NamespaceTerminating").await;
    assert!(message.contains(&format!("the namespace {far} is being deleted")), "{message}");
    operator.has_passed::<Widget>("third", 3).await;
    assert_eq!(refused(), 1);

    cluster.patch::<ConfigMap>((&far, "blocker"), json!({"metadata": {"finalizers": null}})).await;
    cluster.gone::<Namespace>(&far).await;
    cluster.add_namespace("far").await;
    cluster.ready::<Widget>("third").await;
}
