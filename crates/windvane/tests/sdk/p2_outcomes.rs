//! A reconcile ends in one of six ways, and whatever it does harms only its own object.

use windvane::PAUSED_ANNOTATION;

use crate::fixture::*;

/// Each condition as `type=status/reason`.
fn conditions(widget: &Widget) -> Vec<String> {
    let conditions = &widget.status.as_ref().unwrap().conditions;
    conditions
        .iter()
        .map(|condition| format!("{}={}/{}", condition.type_, condition.status, condition.reason))
        .collect()
}

fn by_mode() -> impl Fn() -> Operator + Send + Sync {
    script!(Maps, |widget, cx| {
        cx.status(|status| (status.note, status.ratio) = (widget.spec.mode.clone(), Some(1.0)));
        cx.condition("Seen", true, "it was seen", "");
        match &*widget.spec.mode {
            "after" => Ok(Next::After(Duration::from_secs(600))),
            "wait" => Ok(Next::wait("for a sign")),
            "fail" => Err(Error::failed("no luck")),
            "invalid" => Err(Error::invalid("no sense").with_reason("Nonsense")),
            "stuck" => Err(Error::stuck("no room", Duration::from_secs(600))),
            "panic" => panic!("the sky fell"),
            "hang" => std::future::pending().await,
            "overflow" => Ok(Next::Done).inspect(|_| cx.status(|status| status.count = 101)),
            _ => Ok(Next::Done),
        }
    })
}

#[tokio::test]
async fn each_ending_shows_in_the_conditions_and_saves_the_status_once() {
    let (cluster, operator) = start(by_mode()).await;
    cluster.ready::<Widget>("w").await;
    for (mode, [ready, reconciling, stalled], reason, message) in [
        ("after", ["True", "False", "False"], "Reconciled", ""),
        ("wait", ["False", "True", "False"], "Waiting", "for a sign"),
        ("fail", ["False", "True", "False"], "Failed", "no luck"),
        ("panic", ["False", "True", "False"], "Panicked", "panicked: the sky fell"),
        ("invalid", ["False", "False", "True"], "Nonsense", "no sense"),
        ("done", ["True", "False", "False"], "Reconciled", ""),
    ] {
        let status_writes =
            || operator.writes().iter().filter(|write| write.path.ends_with("/status")).count();
        let before = status_writes();
        respec(&cluster, json!({"mode": mode})).await;
        noted(&cluster, mode).await;
        nudge(&cluster, &operator).await;

        let widget = cluster.exists::<Widget>("w").await;
        let expected = [
            format!("Ready={ready}/{reason}"),
            format!("Reconciling={reconciling}/{reason}"),
            format!("Stalled={stalled}/{reason}"),
        ];
        assert_eq!(conditions(&widget), [&expected[..], &["Seen=True/ItWasSeen".into()]].concat());
        let status = widget.status.unwrap();
        assert_eq!(status.conditions[0].message, message);
        assert_eq!(status.observed_generation, widget.metadata.generation);
        assert!(
            status
                .conditions
                .iter()
                .all(|condition| condition.observed_generation == widget.metadata.generation)
        );
        assert_eq!(status_writes() - before, 1, "{mode}");
    }
    assert_eq!(cluster.event("Nonsense").await.type_.as_deref(), Some("Warning"));
}

#[tokio::test]
async fn a_failure_backs_off_a_timer_fires_and_an_invalid_object_rests() {
    let (cluster, clock) = (TestCluster::new().await, Clock::default());
    let operator = cluster.run(by_mode()).clock(&clock).await;
    for mode in ["fail", "after", "invalid", "done"] {
        cluster.apply(widget(mode, mode)).await;
        operator.has_passed::<Widget>(mode, 1).await;
    }
    let passes = || ["after", "invalid", "done"].map(|name| operator.passes::<Widget>(name).len());

    // Timers fire in order, so once the failing object has been retried, any earlier one has fired.
    let advance = async |seconds| {
        let failures = operator.passes::<Widget>("fail").len();
        clock.advance(Duration::from_secs(seconds));
        operator.has_passed::<Widget>("fail", failures + 1).await;
    };
    advance(300).await;
    assert_eq!(passes(), [1, 1, 1]);
    advance(300).await;
    operator.has_passed::<Widget>("after", 2).await;
    advance(11 * 3600).await;
    operator.has_passed::<Widget>("done", 2).await;
    advance(300).await;
    assert_eq!(passes()[1..], [1, 2]);
    assert_eq!(operator.log().matches("no luck").count(), 1);
}

#[tokio::test]
async fn a_panic_a_hang_and_an_undecodable_object_harm_only_themselves() {
    let cluster = TestCluster::new().await;
    let mut operator = cluster.run(by_mode()).flags(["--reconcile-timeout=2s"]).await;
    // Stored while the operator is down, so that it comes in the same list as the good ones.
    operator.kill();
    cluster
        .try_apply::<windvane::kube::core::PartialObjectMeta<Widget>>(
            &json!({"metadata": {"name": "w"}, "spec": {"small": 300}}),
        )
        .await
        .unwrap();
    for mode in ["panic", "hang", "good"] {
        cluster.apply(widget(mode, mode)).await;
    }
    operator.restart();

    cluster.ready::<Widget>("good").await;
    cluster.condition::<Widget>("panic", "Reconciling", "Panicked").await;
    cluster.condition::<Widget>("hang", "Reconciling", "TimedOut").await;
    let message = cluster.condition::<Widget>("w", "Stalled", "Undecodable").await;
    assert!(message.contains("spec.small: invalid value: integer `300`"), "{message}");
    respec(&cluster, json!({"small": 3})).await;
    cluster.ready::<Widget>("w").await;
}

#[tokio::test]
async fn blocked_threads_hold_up_nobody_and_their_objects_never_run_twice() {
    let gate = Gate::default();
    let cluster = TestCluster::new().await;
    let blocking = script!(Maps, [gate], |widget, cx| {
        if widget.spec.mode == "block" {
            gate.arrivals.add();
            while !gate.is_open() {
                std::thread::sleep(Duration::from_millis(10));
            }
            cx.apply(config_map("too-late", "1")).await?;
        }
        Ok(Next::Done)
    });
    let _operator = cluster.run(blocking).flags(["--reconcile-timeout=1s", "--concurrency=3"]).await;
    // More than the runtime has workers, and as many as may run at once.
    let blocked = ["a", "b", "c"];
    for name in blocked {
        cluster.apply(widget(name, "block")).await;
        cluster.condition::<Widget>(name, "Reconciling", "TimedOut").await;
        cluster.apply(widget(name, "fine")).await;
    }
    cluster.apply(widget("good", "")).await;
    cluster.ready::<Widget>("good").await;
    for name in blocked {
        assert!(!cluster.exists::<Widget>(name).await.is_ready());
    }

    gate.open();
    for name in blocked {
        cluster.ready::<Widget>(name).await;
    }
    assert_eq!(gate.arrivals.get(), 3);
    assert_eq!(cluster.get::<ConfigMap>("too-late").await, None);
}

#[tokio::test]
async fn on_an_old_view_a_checkpoint_saves_nothing_but_the_end_of_a_pass_does() {
    for (checkpoint, first) in [(true, "new"), (false, "old new")] {
        let gate = Gate::default();
        let (cluster, operator) = start(script!(Maps, [gate], |widget, cx| {
            cx.status(|status| {
                status.note.push_str(if widget.spec.mode.is_empty() { "old " } else { "new " })
            });
            gate.pass().await;
            if checkpoint {
                cx.checkpoint().await?;
            }
            Ok(Next::Done)
        }))
        .await;
        gate.reached(&cluster).await;
        respec(&cluster, json!({"mode": "changed"})).await;
        let theirs = json!({"type": "Theirs", "status": "True", "reason": "R", "message": "", "lastTransitionTime": "2030-01-01T00:00:00Z"});
        cluster.patch_status::<Widget>("w", json!({"conditions": [theirs]})).await;
        gate.open();

        let status = cluster.ready::<Widget>("w").await.status.unwrap();
        assert!(status.note.starts_with(first), "{}", status.note);
        assert!(status.condition("Theirs").is_some());
        assert_eq!(matches!(operator.passes::<Widget>("w")[0], Ending::Failed { .. }), checkpoint);
    }
}

#[tokio::test]
async fn more_hung_objects_than_may_run_at_once_hold_up_nobody() {
    let cluster = TestCluster::new().await;
    let operator = cluster.run(by_mode()).flags(["--concurrency=1", "--reconcile-timeout=36s"]).await;
    cluster.apply(widget("hang", "hang")).await;
    cluster.apply(widget("good", "")).await;
    cluster.ready::<Widget>("good").await;
    assert_eq!(operator.passes::<Widget>("hang"), []);
}

#[tokio::test]
async fn the_context_may_be_used_while_the_status_is_being_changed() {
    let (cluster, _operator) = start(script!(Maps, |widget, cx| {
        cx.status(|_| cx.condition("Inner", None, "Fine", ""));
        if widget.spec.mode == "nested" {
            cx.status(|_| cx.status(|_| ()));
        }
        Ok(Next::Done)
    }))
    .await;
    assert!(conditions(&cluster.ready("w").await).contains(&"Inner=Unknown/Fine".into()));
    respec(&cluster, json!({"mode": "nested"})).await;
    assert!(cluster.condition::<Widget>("w", "Reconciling", "Panicked").await.contains("inside `cx.status`"));
}

#[tokio::test]
async fn being_stuck_is_a_wait_that_warns() {
    let (cluster, _operator) = start(by_mode()).await;
    respec(&cluster, json!({"mode": "stuck"})).await;
    assert_eq!(cluster.condition::<Widget>("w", "Reconciling", "Stuck").await, "no room");
    assert_eq!(cluster.event("Stuck").await.type_.unwrap(), "Warning");
}

#[tokio::test]
async fn a_status_that_the_server_refuses_is_reported() {
    let (cluster, _operator) = start(by_mode()).await;
    respec(&cluster, json!({"mode": "overflow"})).await;
    let message = cluster.condition::<Widget>("w", "Reconciling", "Failed").await;
    assert!(message.contains("cannot save the status") && message.contains("count"), "{message}");
}

scriptable!(Tidy for Widget: ()
    async fn cleanup(&self, widget: &Widget, _: &Context<Self>) -> Result<Next> {
        if widget.spec.mode == "busy" { Ok(Next::wait("still busy")) } else { Ok(Next::Done) }
    }
);

#[tokio::test]
async fn a_paused_object_is_left_alone_and_a_deleted_one_waits_for_its_cleanup() {
    let (cluster, operator) = start(script!(Tidy, |widget, cx| {
        cx.status(|status| status.note.clone_from(&widget.spec.mode));
        Ok(Next::Done)
    }))
    .await;
    assert_eq!(cluster.ready::<Widget>("w").await.finalizers(), ["windvane.dev/widgets"]);
    let pause = async |paused: Option<&str>, mode: &str| {
        cluster
            .patch::<Widget>(
                "w",
                json!({"metadata": {"annotations": {PAUSED_ANNOTATION: paused}}, "spec": {"mode": mode}}),
            )
            .await;
    };

    pause(Some("true"), "ignored").await;
    cluster.condition::<Widget>("w", "Paused", "Paused").await;
    let status = cluster.exists::<Widget>("w").await.status.unwrap();
    assert_eq!((&*status.note, status.observed_generation), ("", Some(1)));
    pause(None, "resumed").await;
    let status = cluster.ready::<Widget>("w").await.status.unwrap();
    assert_eq!((&*status.note, status.condition("Paused")), ("resumed", None));

    pause(Some("true"), "busy").await;
    cluster.delete::<Widget>("w").await;
    cluster.condition::<Widget>("w", "Paused", "Paused").await;
    assert_eq!(operator.passes::<Widget>("w").last(), Some(&Ending::Paused));
    pause(None, "busy").await;
    assert_eq!(cluster.condition::<Widget>("w", "Reconciling", "Waiting").await, "still busy");
    respec(&cluster, json!({"mode": "idle"})).await;
    cluster.gone::<Widget>("w").await;
}

#[tokio::test]
async fn an_alarm_wakes_even_an_invalid_object() {
    let (cluster, clock) = (TestCluster::new().await, Clock::default());
    let due = clock.now() + Duration::from_secs(3600);
    let expiring = script!(Maps, [due], |_, cx| {
        if cx.now() >= due {
            return Ok(Next::Done);
        }
        cx.wake_by(due);
        cx.wake_by(due + Duration::from_secs(3600));
        Err(Error::invalid("not yet"))
    });
    let _operator = cluster.run(expiring).clock(&clock).await;
    cluster.apply(widget("w", "")).await;
    cluster.condition::<Widget>("w", "Stalled", "Invalid").await;
    clock.set(due);
    cluster.ready::<Widget>("w").await;
}
