//! What the operator and the agent say to each other over HTTPS. The agent of release 0.1.0 has no such API.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use windvane::{
    Error, Result,
    serde::{Deserialize, Serialize},
};
use windvane_stateful::{
    agent::{self, Request, answer},
    certificates::Identity,
};

use super::config::{AGENT_PORT, SECRET_FOLDER};

pub const REPORT_PATH: &str = "/report";
/// Takes a [`LeaseToken`].
pub const LEASE_PATH: &str = "/lease";
const MAX_REQUEST: usize = 1024;

#[derive(Serialize, Deserialize)]
#[serde(crate = "windvane::serde", rename_all = "camelCase")]
pub struct Report {
    pub token: LeaseToken,
    pub is_volume_full: bool,
}

/// A moment on the agent's own clock. The operator returns it to grant a lease, which then counts from that moment.
/// So a grant that the network has delayed extends nothing.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(crate = "windvane::serde")]
pub struct LeaseToken {
    /// Tells this run of the agent from earlier ones.
    run: SystemTime,
    time: Duration,
}

/// What the agent's servers share with its main loop.
pub struct Shared {
    pub started: Instant,
    run: SystemTime,
    pub status: Mutex<Status>,
}

#[derive(Default)]
pub struct Status {
    pub leased_at: Option<Duration>,
    pub is_volume_full: bool,
    /// The latest round in which the member was fit to serve clients, unless a later round has found it unfit.
    pub ready_at: Option<Instant>,
}

impl Shared {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { started: Instant::now(), run: SystemTime::now(), status: Mutex::default() })
    }

    fn report(&self) -> Report {
        let token = LeaseToken { run: self.run, time: self.started.elapsed() };
        Report { token, is_volume_full: self.status.lock().is_volume_full }
    }

    async fn take_lease(&self, request: Request) -> Result<()> {
        let token: LeaseToken = agent::body(request, MAX_REQUEST).await?;
        if token.run != self.run || token.time > self.started.elapsed() {
            return Err(Error::failed("the lease is for another run of the agent"));
        }
        let mut status = self.status.lock();
        status.leased_at = status.leased_at.max(Some(token.time));
        Ok(())
    }
}

pub async fn serve(shared: Arc<Shared>) -> Result<Infallible> {
    let handle = move |request: Request| {
        let shared = shared.clone();
        async move {
            match request.uri().path() {
                REPORT_PATH => answer(Ok(shared.report())),
                LEASE_PATH => answer(shared.take_lease(request).await),
                _ => answer(Err::<(), _>(Error::failed("there is no such path"))),
            }
        }
    };
    agent::serve(AGENT_PORT, || Identity::from_folder(SECRET_FOLDER, ""), handle).await
}
