//! What a user has just changed, and a timer that is due, go ahead of start-up work.

use std::sync::Arc;

use parking_lot::Mutex;

use windvane::{Change, futures::StreamExt};

use crate::fixture::*;

/// Reads the same cache as the reconciler, so it can tell the test that an edit has arrived.
#[derive(Clone, Default)]
struct Spy {
    edits: Counter,
}

#[windvane::task(reads(Widget))]
impl Task for Spy {
    async fn run(&self, cx: &TaskContext<Self>) -> Result<()> {
        let mut changes = cx.changes(Query::<Widget>::all())?;
        while let Some(change) = changes.next().await {
            if matches!(change, Change::Changed { new, .. } if new.spec.mode == "edited") {
                self.edits.add();
            }
        }
        Ok(())
    }
}

#[tokio::test]
async fn an_edit_and_a_due_timer_overtake_the_start_up_backlog() {
    let (cluster, clock) = (TestCluster::new().await, Clock::default());
    let (order, gate) = (Arc::new(Mutex::new(Vec::new())), Gate::default());
    let restarted = Counter::default();
    let recording = script!(Maps, [order, gate, restarted], |widget, _| {
        if restarted.get() > 0 {
            let turn = {
                let mut order = order.lock();
                order.push(widget.name_any());
                order.len()
            };
            // The first to run sets a timer, and the second holds the only slot.
            match turn {
                1 => return Ok(Next::After(Duration::from_secs(600))),
                2 => gate.pass().await,
                _ => {}
            }
        }
        Ok(Next::Done)
    });
    let spy = Spy::default();
    let edits = spy.edits.clone();
    let mut operator = cluster
        .run(move || recording().task(spy.clone()))
        .flags(["--concurrency=1", "--reconcile-timeout=1h"])
        .clock(&clock)
        .await;
    let names: Vec<String> = (0..30).map(|n| format!("w{n}")).collect();
    for name in &names {
        cluster.apply(widget(name, "")).await;
    }
    for name in &names {
        cluster.ready::<Widget>(name).await;
    }
    operator.stop().await;
    restarted.add();
    operator.restart();
    gate.reached(&cluster).await;

    let timed = order.lock()[0].clone();
    let edited = names.iter().find(|name| !order.lock().contains(name)).unwrap();
    cluster.apply(widget(edited, "edited")).await;
    cluster.eventually("the edit to reach the operator", async || edits.get() > 0).await;
    clock.advance(Duration::from_secs(600));
    gate.open();

    cluster.eventually("the backlog", async || order.lock().len() > names.len()).await;
    let next = order.lock()[2..5].to_vec();
    assert!(next.contains(&timed) && next.contains(edited), "{next:?} lacks {timed} or {edited}");
}

#[tokio::test]
async fn edits_reach_their_children_before_those_are_listed_and_still_take_turns() {
    let (cluster, gate) = (TestCluster::new().await, Gate::default());
    let gated = script!(Maps, [gate], |widget, cx| {
        cx.apply(config_map(&widget.name_any(), &widget.spec.mode)).await?;
        cx.prune().await?;
        if widget.spec.mode == "edited" {
            gate.pass().await;
        }
        Ok(Next::Done)
    });
    let mut operator = cluster.run(gated).flags(["--concurrency=1", "--reconcile-timeout=1h"]).await;
    for name in ["a", "b", "idle"] {
        cluster.apply(widget(name, "")).await;
        cluster.ready::<Widget>(name).await;
    }
    operator.stop().await;

    let link = windvane_test::Link::default();
    link.lag_lists("configmaps");
    operator.restart_on(link.clone());
    for name in ["a", "b"] {
        cluster.apply(widget(name, "edited")).await;
        cluster.until::<ConfigMap>(name, |map| value(map) == "edited").await;
    }
    assert!(!link.requests().iter().any(|request| request.path.ends_with("/idle")));

    link.heal();
    gate.reached(&cluster).await;
    cluster.apply(config_map("time", "passes")).await;
    assert_eq!(gate.arrivals.get(), 1);
    gate.open();
    cluster.ready::<Widget>("a").await;
    cluster.ready::<Widget>("b").await;
    operator.has_passed::<Widget>("idle", 1).await;
}
