//! What a member's agent answers the operator, and the kubelet.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use http_body_util::BodyExt;
use tokio::{
    fs::File,
    signal::unix::{SignalKind, signal},
    sync::Mutex,
};
use windvane::{Error, Result, futures::TryStreamExt};
use windvane_stateful::{
    agent::{self, Answer, Request, answer},
    certificates::Identity,
};

use super::{
    Options,
    disk::Disk,
    etcd::LOCAL_URL,
    member::Member,
    protocol::{AGENT_PORT, DATA_FOLDER, ORDER, PEER, PROBE_PORT, REPORT, Report, STAGE, TLS_FOLDER},
};
use crate::snapshot;

const MAX_ORDER: usize = 64 * 1024;
const LOCAL_LIMIT: Duration = Duration::from_secs(2);

struct Server {
    member: Member,
    local: reqwest::Client,
    /// Until then it may be waiting for a quorum, or replaying a long log.
    has_been_ready: AtomicBool,
    staging: Mutex<()>,
}

pub async fn run(options: Options) -> Result<()> {
    // The pod's image may have no root certificates, which a default client would insist on.
    let local = reqwest::Client::builder().no_proxy().tls_backend_preconfigured(identity()?.client()?);
    let server = Arc::new(Server {
        member: Member::open(options, Disk(DATA_FOLDER.into()))?,
        local: local.timeout(LOCAL_LIMIT).build()?,
        has_been_ready: AtomicBool::new(false),
        staging: Mutex::default(),
    });
    let (for_operator, for_kubelet, mut terminate) =
        (server.clone(), server.clone(), signal(SignalKind::terminate())?);
    let end = async {
        terminate.recv().await;
        server.member.end();
        std::future::pending().await
    };
    tokio::select! {
        () = server.member.run() => Ok(()),
        never = end => never,
        Err(error) = agent::serve(AGENT_PORT, identity, move |request| for_operator.clone().obey(request)) => Err(error),
        Err(error) = agent::serve_plain(PROBE_PORT, move |request| for_kubelet.clone().probe(request)) => Err(error),
    }
}

fn identity() -> Result<Identity> {
    Identity::from_folder(TLS_FOLDER, PEER)
}

impl Server {
    async fn obey(self: Arc<Self>, request: Request) -> Answer {
        let path = request.uri().path().to_owned();
        match (&*path, path.strip_prefix(STAGE)) {
            (REPORT, _) => answer(self.report(request.uri().query() == Some("revision")).await),
            (ORDER, _) => answer(self.take(request).await),
            (_, Some(id)) => answer(self.stage(id, request).await),
            _ => answer(Err::<(), _>(Error::failed(format_args!("this agent has no {path}")))),
        }
    }

    async fn probe(self: Arc<Self>, request: Request) -> Answer {
        let result = match request.uri().path() {
            "/readyz" => {
                self.ask("/readyz").await.inspect(|_| self.has_been_ready.store(true, Ordering::Relaxed))
            }
            _ if self.member.is_settled() && self.has_been_ready.load(Ordering::Relaxed) => {
                self.ask("/livez").await
            }
            _ => Ok(String::new()),
        };
        answer(result.map(drop))
    }

    async fn report(&self, with_revision: bool) -> Result<Report> {
        let mut report = self.member.report()?;
        // etcd serves no client until it has seen a quorum, but its metrics it does.
        if with_revision
            && self.member.is_settled()
            && let Ok(metrics) = self.ask("/metrics").await
        {
            let value =
                metrics.lines().find_map(|line| line.strip_prefix("etcd_debugging_mvcc_current_revision "));
            report.revision = value.and_then(|value| value.parse::<f64>().ok()).map(|value| value as i64);
        }
        Ok(report)
    }

    async fn take(&self, request: Request) -> Result<()> {
        self.member.take(agent::body(request, MAX_ORDER).await?)
    }

    async fn stage(&self, id: &str, request: Request) -> Result<()> {
        let (_turn, file) = (self.staging.lock().await, self.member.disk.staged());
        // With nothing staged no order can use the file, so it is free to be written.
        self.member.stage(None)?;
        let mut file = File::create(file).await?;
        snapshot::copy(request.into_body().into_data_stream().map_err(Error::from), &mut file).await?;
        tokio::io::AsyncWriteExt::flush(&mut file).await?;
        file.sync_all().await?;
        self.member.stage(Some(id.to_owned()))
    }

    async fn ask(&self, path: &str) -> Result<String> {
        Ok(self.local.get(format!("{LOCAL_URL}{path}")).send().await?.error_for_status()?.text().await?)
    }
}
