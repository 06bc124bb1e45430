//! A pass's share of `--concurrency`.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// How many passes in the process may wait aside. Each holds a thread, of a pool of 512.
static BENCHES: Semaphore = Semaphore::const_new(128);

#[derive(Default)]
pub(crate) struct Place(Mutex<Option<OwnedSemaphorePermit>>);

impl Place {
    pub(super) async fn take(places: &Arc<Semaphore>) -> Self {
        Self(places.clone().acquire_owned().await.ok().into())
    }

    pub(super) fn give_up(&self) {
        self.0.lock().take();
    }

    /// Lets another pass have it for the length of a wait that takes no work.
    pub async fn lend_during<T>(&self, wait: impl Future<Output = T>) -> T {
        let bench = BENCHES.try_acquire();
        let places = bench.as_ref().ok().and_then(|_| Some(self.0.lock().take()?.semaphore().clone()));
        let output = wait.await;
        if let Some(places) = places {
            let place = places.acquire_owned().await.ok();
            *self.0.lock() = place;
        }
        output
    }
}
