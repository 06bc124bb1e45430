//! The API's limits are the SDK's job.

use windvane::{k8s_openapi::api::core::v1::Event, tracing};

use crate::fixture::*;

#[tokio::test]
async fn parents_with_the_longest_names_get_valid_children_of_their_own() {
    let cluster = TestCluster::new().await;
    let serving = script!(Workloads, |widget, cx| {
        let workload = Workload::new(widget, "web").container(Process::new("app", "app:1").port("http", 80));
        cx.apply(workload.headless_service()).await?;
        cx.event("Served", "a long name");
        let set = cx.apply(workload.stateful_set()).await?;
        cx.prune().await?;
        Ok(if set.is_ready() { Next::Done } else { Next::wait("starting") })
    });
    let _operator = cluster.run(serving).await;
    let names = ["1", "2"].map(|end| "9.a-b.".repeat(42) + end);
    assert_eq!(names[0].len(), 253);
    for name in &names {
        cluster.apply(widget(name, "")).await;
        cluster.ready::<Widget>(name).await;
    }
    assert_eq!((cluster.list::<Service>().await.len(), cluster.list::<Pod>().await.len()), (2, 2));
    assert!(names.contains(&cluster.event("Served").await.involved_object.name.unwrap()));
}

#[tokio::test]
async fn a_50_kb_error_is_cut_to_fit_the_status_and_the_event() {
    let (cluster, _operator) = start(script!(Maps, |_, _| Err(
        Error::failed("é".repeat(25 * 1024)).with_reason("way too long! ".repeat(50))
    )))
    .await;
    let reason = &"WayTooLong".repeat(13)[..128];
    let message = cluster.condition::<Widget>("w", "Reconciling", reason).await;
    assert!(message.len() <= 4096 && message.starts_with("éé") && message.ends_with("é…"));
    let note = cluster.event(reason).await.message.unwrap();
    assert!(note.len() <= 1024 && note.ends_with("é…"));
}

#[tokio::test]
async fn a_repeated_event_is_one_event_with_a_count() {
    let (cluster, _operator) = start(script!(Maps, |_, cx| {
        (0..3).for_each(|_| cx.warning("Again", "and again"));
        Ok(Next::Done)
    }))
    .await;
    let name = cluster.event("Again").await.name_any();
    cluster
        .until::<Event>(name, |event| event.series.as_ref().and_then(|series| series.count) == Some(3))
        .await;
    assert_eq!(cluster.list::<Event>().await.len(), 1);
}

scriptable!(Farewell for Widget: ()
    async fn cleanup(&self, _: &Widget, cx: &Context<Self>) -> Result<Next> {
        cx.event("Farewell", "this namespace takes no more events");
        Ok(Next::Done)
    }
);

#[tokio::test]
async fn a_namespace_can_be_deleted_although_cleanup_posts_an_event() {
    let cluster = TestCluster::new().await;
    let doomed = cluster.add_namespace("doomed").await;
    let operator = cluster
        .run(script!(Farewell, |_, _| Ok(Next::Done)))
        .all_namespaces()
        .flags(["--log=windvane=debug"])
        .await;
    cluster
        .try_apply::<Widget>(&json!({"metadata": {"name": "w", "namespace": doomed}, "spec": {}}))
        .await
        .unwrap();
    cluster.ready::<Widget>((&doomed, "w")).await;
    cluster.delete::<Namespace>(&doomed).await;
    cluster.gone::<Namespace>(&doomed).await;
    operator.logged(&format!("the namespace {doomed} is being deleted")).await;
    assert!(!operator.log().contains("WARN"));
}

#[tokio::test]
async fn a_throttled_write_waits_as_told_and_fails_nothing() {
    let cluster = TestCluster::new().await;
    let operator = cluster
        .run(script!(Maps, |_, cx| cx.apply(config_map("child", "1")).await.map(|_| Next::Done)))
        .await;
    operator.link().throttle("/configmaps/child", 2);
    let start = std::time::Instant::now();
    cluster.apply(widget("w", "")).await;
    operator.has_passed::<Widget>("w", 1).await;
    assert!(start.elapsed() >= Duration::from_secs(2));
    assert_eq!(operator.passes::<Widget>("w")[0], Ending::Next(Next::Done));
}

#[tokio::test]
async fn secrets_stay_out_of_logs_events_and_status() {
    for format in ["--log-format=text", "--log-format=json"] {
        let cluster = TestCluster::new().await;
        let careless = script!(Workloads, |_, cx| {
            let read = cx.require::<Secret>("theirs").await?;
            let made = cx.credentials("ours").password("password").await?;
            cx.conceal("from-the-environment");
            let theirs = windvane::Credentials::from(read.clone());
            let all =
                format!("db-host {} {} from-the-environment", theirs.text("token")?, made.text("password")?);
            tracing::info!("{all} {read:?} {made:?}");
            cx.event("Careless", &all);
            cx.condition("Careless", true, "Careless", &all);
            cx.status(|status| status.note = made.text("password").unwrap().to_owned());
            Err(Error::invalid(all))
        });
        let operator = cluster.run(careless).flags([format, "--log=trace"]).await;
        cluster.apply(build::secret("theirs", [("token", "s3cr\"et-token"), ("host", "db-host")])).await;
        cluster.apply(widget("w", "")).await;
        assert_eq!(
            cluster.condition::<Widget>("w", "Stalled", "Invalid").await,
            "db-host [redacted] [redacted] [redacted]"
        );

        let events = [cluster.event("Careless").await, cluster.event("Invalid").await];
        let said =
            format!("{} {} {}", operator.log(), json!(events), json!(cluster.exists::<Widget>("w").await));
        let password = cluster.exists::<Secret>("ours").await.data.unwrap()["password"].0.clone();
        for secret in ["et-token", "115, 51, 99", "from-the-environment", str::from_utf8(&password).unwrap()]
        {
            assert!(!said.contains(secret), "{format}: {secret}");
        }
        assert!(operator.log().contains("db-host [redacted]"));
    }
}
