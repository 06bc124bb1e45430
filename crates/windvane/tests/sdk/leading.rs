//! Wake-ups from outside, background tasks, and who may run them.

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc};
use windvane::{
    Wake,
    futures::{Stream, stream},
    k8s_openapi::api::coordination::v1::Lease,
};

use crate::fixture::*;

struct Ringing(Arc<Mutex<mpsc::Receiver<Wake>>>);

#[windvane::reconciler]
impl Reconciler for Ringing {
    type Resource = Widget;

    async fn reconcile(&self, _: &Widget, _: &Context<Self>) -> Result<Next> {
        Ok(Next::Done)
    }

    fn wakeups(&self) -> impl Stream<Item = Wake> + Send {
        stream::unfold((), |()| async { Some((self.0.lock().await.recv().await?, ())) })
    }
}

#[tokio::test]
async fn a_stream_wakes_one_object_or_all() {
    let (bell, rings) = mpsc::channel(8);
    let rings = Arc::new(Mutex::new(rings));
    let (cluster, operator) = start(move || Operator::new("ringing").control(Ringing(rings.clone()))).await;
    cluster.apply(widget("other", "")).await;
    operator.has_passed::<Widget>("w", 1).await;
    operator.has_passed::<Widget>("other", 1).await;

    for name in ["absent", "w"] {
        bell.send(Wake::Object((cluster.namespace(), name).into())).await.unwrap();
    }
    operator.has_passed::<Widget>("w", 2).await;
    assert_eq!(operator.passes::<Widget>("other").len(), 1);
    bell.send(Wake::All).await.unwrap();
    operator.has_passed::<Widget>("w", 3).await;
    operator.has_passed::<Widget>("other", 2).await;
}

/// Counts its starts and its ends. Its first run panics and its second fails.
#[derive(Clone, Default)]
struct Chore {
    starts: Counter,
    ends: Counter,
}

impl Chore {
    fn is_running(&self) -> bool {
        self.starts.get() > self.ends.get().max(2)
    }
}

#[windvane::task]
impl Task for Chore {
    async fn run(&self, _: &TaskContext<Self>) -> Result<()> {
        struct End<'a>(&'a Counter);
        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.add();
            }
        }

        let _end = End(&self.ends);
        match self.starts.add() {
            0 => panic!("a bad start"),
            1 => Err(Error::failed("another")),
            _ => std::future::pending().await,
        }
    }
}

async fn replica(cluster: &TestCluster, lease: &str) -> (RunningOperator, Chore) {
    let (chore, widgets) = (Chore::default(), script!(Maps, |_, _| Ok(Next::Done)));
    let its = chore.clone();
    let launch = cluster.run(move || widgets().task(its.clone()));
    (launch.flags(["--leader-elect", "--lease-duration", lease]).await, chore)
}

#[tokio::test]
async fn only_the_leader_works_and_it_hands_over_at_shutdown() {
    let cluster = TestCluster::new().await;
    // The standby looks every seventh of its own duration, but must respect the leader's hour.
    let (mut leader, leaders) = replica(&cluster, "1h").await;
    cluster.eventually("the task", async || leaders.is_running()).await;
    assert!(leader.log().contains("panicked: a bad start") && leader.log().contains("another"));
    let (standby, standbys) = replica(&cluster, "3s").await;
    watching(&cluster, &standby, "widgets").await;
    cluster.apply(widget("w", "")).await;
    cluster.ready::<Widget>("w").await;
    let looks =
        || standby.link().requests().iter().filter(|request| request.path.contains("/leases/")).count();
    cluster.eventually("the standby's own duration to pass", async || looks() > 10).await;
    assert_eq!((standbys.starts.get(), standby.writes(), standby.passes::<Widget>("w")), (0, vec![], vec![]));

    leader.stop().await;
    assert!(!leaders.is_running());
    cluster.eventually("the task to move", async || standbys.is_running()).await;
    standby.has_passed::<Widget>("w", 1).await;
    assert_eq!(cluster.exists::<Lease>("widgets").await.spec.unwrap().lease_transitions, Some(1));
}

#[tokio::test]
async fn a_leader_that_is_cut_off_stops_before_the_standby_starts_and_can_lead_again() {
    let cluster = TestCluster::new().await;
    let (first, firsts) = replica(&cluster, "8s").await;
    cluster.eventually("the task", async || firsts.is_running()).await;
    let (mut second, seconds) = replica(&cluster, "8s").await;

    first.link().cut();
    cluster.eventually("the task to move", async || seconds.starts.get() > 0).await;
    assert!(!firsts.is_running() && first.log().contains("lost Lease"));

    cluster.apply(widget("w", "")).await;
    cluster.ready::<Widget>("w").await;
    first.link().heal();
    second.stop().await;
    first.has_passed::<Widget>("w", 1).await;
    // Had it acted on the cache that it had while cut off, it would have written the status again.
    assert!(first.writes().iter().all(|write| write.path.contains("/leases")));
}

#[tokio::test]
async fn a_standby_hears_of_a_resignation_without_waiting_for_its_next_look() {
    let cluster = TestCluster::new().await;
    let (mut leader, _) = replica(&cluster, "1h").await;
    leader.logged("leading").await;
    let (standby, _) = replica(&cluster, "1h").await;
    watching(&cluster, &standby, "leases").await;
    leader.stop().await;
    standby.logged("leading").await;
}
