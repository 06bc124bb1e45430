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
