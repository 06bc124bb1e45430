//! Trouble with the cluster gives one clear line, and passes by itself; shutdown is graceful.

use windvane::{
    k8s_openapi::{
        api::rbac::v1::Role, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    },
    kube::CustomResourceExt,
};

use crate::fixture::*;

fn errors(operator: &RunningOperator) -> Vec<String> {
    operator.log().lines().filter_map(|line| Some(line.split_once("ERROR ")?.1.to_owned())).collect()
}

/// Waits until the operator has asked for this resource a few more times.
async fn retried(cluster: &TestCluster, operator: &RunningOperator, plural: &str) {
    let count = || operator.link().requests().iter().filter(|request| request.path.ends_with(plural)).count();
    let enough = count() + 2;
    cluster.eventually("retries", async || count() >= enough).await;
}

#[windvane::resource(group = "late.windvane.dev", version = "v1")]
pub struct LatecomerSpec {}

scriptable!(Late for Latecomer: ());

#[tokio::test]
async fn a_missing_crd_is_named_once_and_found_when_it_comes_even_a_second_time() {
    let cluster = TestCluster::new().await;
    let mut operator = cluster.run(script!(Late, |_, _| Ok(Next::Done))).uninstalled().await;
    operator.kill();
    let mut roles = operator.manifests().clone();
    roles.crds.clear();
    cluster.install(&roles).await;
    let before = errors(&operator).len();
    operator.restart();

    for round in 1..=2 {
        cluster.eventually("the error", async || errors(&operator).len() >= before + round).await;
        retried(&cluster, &operator, "latecomers").await;
        let said = errors(&operator).split_off(before);
        assert_eq!(said.len(), round, "{said:?}");
        assert!(
            said[round - 1].starts_with("the CRD latecomers.late.windvane.dev is not installed"),
            "{said:?}"
        );

        cluster.install_crd(Latecomer::crd()).await;
        cluster.apply(Latecomer::new("l", LatecomerSpec {})).await;
        cluster.ready::<Latecomer>("l").await;
        cluster.delete::<CustomResourceDefinition>(Latecomer::crd_name()).await;
        cluster.gone::<CustomResourceDefinition>(Latecomer::crd_name()).await;
    }
}

fn one_child() -> impl Fn() -> Operator + Send + Sync {
    script!(Maps, |widget, cx| cx.apply(config_map("child", &widget.spec.mode)).await.map(|_| Next::Done))
}

#[tokio::test]
async fn a_refused_permission_is_named_once_and_work_resumes_when_it_is_granted() {
    let cluster = TestCluster::new().await;
    let mut operator = cluster.run(one_child()).await;
    let role = cluster
        .list::<Role>()
        .await
        .into_iter()
        .find(|role| role.name_any().ends_with(cluster.namespace()))
        .unwrap();
    let mut rules = role.rules.clone().unwrap();
    rules.retain(|rule| rule.resources != Some(vec!["configmaps".into()]));
    operator.kill();
    cluster.patch::<Role>(role.name_any(), json!({"rules": rules})).await;
    cluster.apply(widget("w", "")).await;
    operator.restart();

    let message = cluster.condition::<Widget>("w", "Reconciling", "Forbidden").await;
    assert!(message.contains(r#"cannot list resource "configmaps""#), "{message}");
    retried(&cluster, &operator, "configmaps").await;
    assert_eq!(errors(&operator), [format!("{message}; trying again until that is mended")]);

    cluster.install(operator.manifests()).await;
    cluster.ready::<Widget>("w").await;
    operator.logged("mended").await;
}

#[tokio::test]
async fn an_unreachable_server_is_one_line_for_all_the_watches() {
    let (cluster, operator) = start(one_child()).await;
    cluster.ready::<Widget>("w").await;
    operator.link().cut();
    operator.logged("cannot reach the API server at https://127.0.0.1:").await;
    respec(&cluster, json!({"mode": "meanwhile"})).await;
    operator.link().heal();
    cluster.until::<ConfigMap>("child", |map| value(map) == "meanwhile").await;
    operator.logged("mended").await;
    assert_eq!(errors(&operator).len(), 1);
}

#[tokio::test]
async fn shutdown_lets_a_running_pass_finish_and_starts_no_other() {
    let gate = Gate::default();
    let (cluster, mut operator) = start(script!(Maps, [gate], |_, cx| {
        gate.pass().await;
        cx.event("Finished", "just in time");
        Ok(Next::Done)
    }))
    .await;
    gate.reached(&cluster).await;
    let meanwhile = async {
        cluster.apply(widget("late", "")).await;
        gate.open();
    };
    tokio::join!(operator.stop(), meanwhile);
    assert!(cluster.exists::<Widget>("w").await.is_ready());
    assert_eq!(cluster.exists::<Widget>("late").await.status.unwrap().conditions, []);
    cluster.event("Finished").await;
}

#[tokio::test]
async fn shutdown_cuts_off_a_pass_that_outlasts_the_grace_period() {
    let (cluster, gate) = (TestCluster::new().await, Gate::default());
    let stuck = script!(Maps, [gate], |_, _| {
        gate.pass().await;
        Ok(Next::Done)
    });
    let mut operator = cluster.run(stuck).flags(["--shutdown-grace=100ms"]).await;
    cluster.apply(widget("w", "")).await;
    gate.reached(&cluster).await;
    operator.stop().await;
    assert!(operator.log().contains("cut off"));
}
