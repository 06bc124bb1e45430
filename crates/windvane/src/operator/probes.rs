//! `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;

use http::{Request, StatusCode};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::net::TcpListener;

use crate::{
    controller::Controller,
    listen::{self, Answer, Routes},
    operator::Runtime,
};

/// Why the process is not ready. It is once each reason has been dropped.
#[derive(Clone, Default)]
pub(crate) struct Probes(Arc<Mutex<Vec<String>>>);

/// One such reason.
pub(crate) struct Unready(Probes, String);

impl Probes {
    pub fn unready(&self, why: impl Into<String>) -> Unready {
        let why = why.into();
        self.0.lock().push(why.clone());
        Unready(self.clone(), why)
    }
}

impl Drop for Unready {
    fn drop(&mut self) {
        self.0.0.lock().retain(|why| *why != self.1);
    }
}

impl Routes for Probes {
    async fn answer(&self, request: Request<Incoming>) -> Answer {
        let reasons = self.0.lock().join("; ");
        match request.uri().path() {
            "/readyz" if !reasons.is_empty() => listen::text(StatusCode::SERVICE_UNAVAILABLE, reasons),
            // Trouble with the cluster is no reason to be restarted.
            "/healthz" | "/readyz" => listen::text(StatusCode::OK, "ok"),
            _ => listen::text(StatusCode::NOT_FOUND, "try /healthz or /readyz"),
        }
    }
}

pub(super) struct Scrapes {
    runtime: Arc<Runtime>,
    /// Held for a whole scrape, since each clears what the last has counted.
    controllers: Arc<Mutex<Vec<Arc<Controller>>>>,
}

impl Scrapes {
    pub fn new(runtime: &Arc<Runtime>, controllers: &[Arc<Controller>]) -> Self {
        Self { runtime: runtime.clone(), controllers: Arc::new(Mutex::new(controllers.to_vec())) }
    }
}

impl Routes for Scrapes {
    async fn answer(&self, request: Request<Incoming>) -> Answer {
        const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
        if request.uri().path() != "/metrics" {
            return listen::text(StatusCode::NOT_FOUND, "try /metrics");
        }
        let (runtime, controllers) = (self.runtime.clone(), self.controllers.clone());
        let render = move || {
            let controllers = controllers.lock();
            let Runtime { metrics, cluster, .. } = &*runtime;
            cluster.sizes().into_iter().for_each(|(resource, count)| metrics.cached(resource, count));
            metrics.render(|| controllers.iter().for_each(|controller| controller.sample()))
        };
        match tokio::task::spawn_blocking(render).await {
            Ok(text) => listen::answer(StatusCode::OK, OPEN_METRICS, text),
            Err(error) => listen::text(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

pub(super) async fn serve(listener: TcpListener, routes: impl Routes) {
    let routes = Arc::new(routes);
    listen::accept(listener, |stream| listen::converse(stream, routes.clone())).await;
}
