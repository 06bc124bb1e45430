//! Background work that is not about one object.

use std::{marker::PhantomData, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{
    Changes, Key, Kind, Object, Query, Result,
    access::{Declared, Reads, UsesRawClient},
    backoff::Backoff,
    controller::panic_text,
    operator::Runtime,
};

const RESTART: Backoff = Backoff { first: Duration::from_millis(500), last: Duration::from_secs(60) };

/// Work that runs for as long as this process leads, and in no standby.
///
/// Put [`#[windvane::task]`](crate::task) on the `impl`, with the kinds that it reads.
pub trait Task: Declared + Sized {
    /// Does the work. After an error or a panic it is called again, with backoff; after `Ok`, not
    /// until this process next becomes the leader.
    ///
    /// It is dropped when leadership is lost. At shutdown it is dropped too, unless it is waiting on
    /// [`TaskContext::stopping`], which gives it the grace period to finish.
    fn run(&self, cx: &TaskContext<Self>) -> impl Future<Output = Result<()>> + Send;
}

/// A task's way to the cluster, limited to what `A` has declared.
pub struct TaskContext<A> {
    shift: Shift,
    access: PhantomData<fn() -> A>,
}

/// One run of a task.
#[derive(Clone)]
pub(crate) struct Shift {
    runtime: Arc<Runtime>,
    stop: CancellationToken,
    /// Set once the task has asked to hear of shutdown, and so will end by itself.
    attentive: CancellationToken,
}

impl<A> TaskContext<A> {
    /// The objects that match a query, and then every change to them.
    pub fn changes<K: Object>(&self, query: Query<K>) -> Result<Changes<K>>
    where
        A: Reads<K>,
    {
        let mut filter = query.filter;
        Ok(Changes::new(filter.mirrors(&self.shift.runtime.cluster, &Kind::of::<K>(), None)?, filter))
    }

    /// Reads one object from the API server.
    pub async fn fetch<K: Object>(&self, key: impl Into<Key>) -> Result<Option<K>>
    where
        A: Reads<K>,
    {
        let (cluster, kind) = (&self.shift.runtime.cluster, Kind::of::<K>());
        let object = cluster.sources(&kind).fetch(&cluster.locate(&kind, key.into(), None)?).await?;
        object.map(|object| object.decode()).transpose()
    }

    /// See [`Context::client`](crate::Context::client).
    pub fn client(&self) -> kube::Client
    where
        A: UsesRawClient,
    {
        self.shift.runtime.cluster.server.client.clone()
    }

    /// The time, by a clock that tests can set.
    pub fn now(&self) -> Timestamp {
        self.shift.runtime.clock.now()
    }

    /// Waits, by the same clock.
    pub async fn sleep(&self, delay: Duration) {
        let clock = &self.shift.runtime.clock;
        clock.sleep_until(clock.after(delay)).await;
    }

    /// Ends when the operator is asked to shut down.
    pub async fn stopping(&self) {
        self.shift.attentive.cancel();
        self.shift.stop.cancelled().await;
    }
}

/// A [`Task`] without its type.
pub(crate) trait ErasedTask: Send + Sync {
    fn name(&self) -> &'static str;
    fn run(&self, shift: Shift) -> BoxFuture<'_, Result<()>>;
}

impl<T: Task> ErasedTask for T {
    fn name(&self) -> &'static str {
        std::any::type_name::<T>()
    }

    fn run(&self, shift: Shift) -> BoxFuture<'_, Result<()>> {
        async move { Task::run(self, &TaskContext { shift, access: PhantomData }).await }.boxed()
    }
}

pub(crate) async fn supervise(task: Arc<dyn ErasedTask>, runtime: Arc<Runtime>, stop: CancellationToken) {
    let mut failures = 0;
    while !stop.is_cancelled() {
        let started = Instant::now();
        let shift =
            Shift { runtime: runtime.clone(), stop: stop.clone(), attentive: CancellationToken::new() };
        let dismissed = async {
            stop.cancelled().await;
            if shift.attentive.is_cancelled() {
                std::future::pending::<()>().await;
            }
        };
        let cause = tokio::select! {
            () = dismissed => return,
            ended = AssertUnwindSafe(task.run(shift.clone())).catch_unwind() => match ended {
                Ok(Ok(())) => return,
                Ok(Err(error)) => error.to_string(),
                Err(panic) => format!("panicked: {}", panic_text(&*panic)),
            },
        };
        failures = if started.elapsed() > RESTART.last { 1 } else { failures + 1 };
        tracing::warn!(task = task.name(), "{cause}; starting the task again");
        stop.run_until_cancelled(tokio::time::sleep(RESTART.delay(failures))).await;
    }
}
