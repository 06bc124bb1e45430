//! Work in the background of the agent's loop.

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

/// A task that starts again when its purpose changes, and ends when it is dropped.
pub struct Job<For, T> {
    purpose: For,
    result: watch::Receiver<T>,
    _task: AbortOnDropHandle<()>,
}

impl<For: PartialEq, T: Clone + Default> Job<For, T> {
    /// Makes sure that `job` is the one for `purpose`, and returns its latest result.
    pub fn keep<F: Future<Output = ()> + Send + 'static>(
        job: &mut Option<Self>,
        purpose: For,
        work: impl FnOnce(watch::Sender<T>) -> F,
    ) -> T {
        job.take_if(|job| job.purpose != purpose);
        let start = || {
            let (tell, result) = watch::channel(T::default());
            Self { purpose, result, _task: AbortOnDropHandle::new(tokio::spawn(work(tell))) }
        };
        job.get_or_insert_with(start).result.borrow().clone()
    }
}
