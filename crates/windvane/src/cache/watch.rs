//! The loop that keeps a source of the cache in step with the API server.

use std::{borrow::Cow, pin::pin, sync::Arc, time::Duration};

use futures::AsyncBufReadExt;
use kube::core::{ListMeta, Status};
use serde::Deserialize;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Raw, Stored, Version};
use crate::{
    Kind,
    backoff::{Backoff, jitter},
    cluster::{Call, Fault, Server, Sufferer},
};

pub(crate) const PAGE: usize = 500;
const USUAL_LINE: usize = 4096;
const WATCH_LIFE: Duration = Duration::from_secs(300);
/// A watch that the server has not ended this long after its time is on a dead connection.
const WATCH_SLACK: Duration = Duration::from_secs(10);
const RETRY: Backoff = Backoff { first: Duration::from_millis(200), last: Duration::from_secs(5) };

/// What is watched.
#[derive(Clone)]
pub(crate) struct Target {
    pub server: Server,
    pub kind: Kind,
    pub namespace: Option<Arc<str>>,
    pub selector: String,
    /// Whether the kind may be absent without that being an error.
    pub optional: bool,
}

pub(super) enum Event {
    Written(Arc<Stored>),
    Removed(Arc<Stored>),
    Bookmark(Version),
}

/// What a watch feeds.
pub(super) trait Sink: Send + Sync + 'static {
    /// If so, it is told of changes by metadata alone, and its lists are empty.
    const SPARSE: bool;

    fn listing(&self) {}
    fn listed(&self, objects: Vec<Arc<Stored>>, version: Version);
    fn event(&self, event: Event);
    fn failed(&self, fault: &Fault);
}

/// A running watch, which ends when dropped.
pub(super) struct Watch {
    relist: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

impl Watch {
    pub fn start<S: Sink>(target: Target, sink: Arc<S>) -> Self {
        let relist = Arc::new(Notify::new());
        let asked = relist.clone();
        let task = target.server.thread.clone().spawn(async move {
            let mut health = target.server.health.sufferer();
            loop {
                tokio::select! {
                    biased;
                    () = asked.notified() => {}
                    () = follow(&target, &*sink, &mut health) => {}
                }
            }
        });
        Self { relist, _task: AbortOnDropHandle::new(task) }
    }

    /// Starts over from a new list.
    pub fn relist(&self) {
        self.relist.notify_one();
    }
}

async fn follow<S: Sink>(target: &Target, sink: &S, health: &mut Sufferer) {
    let (mut position, mut failures) = (None, 0);
    loop {
        let started = Instant::now();
        let result = match &mut position {
            Some(version) => watch(target, sink, version, health).await,
            None => {
                sink.listing();
                match list(target, S::SPARSE).await {
                    Ok((objects, version)) => {
                        sink.listed(objects, version);
                        position = Some(version);
                        continue;
                    }
                    Err(fault) => Err(fault),
                }
            }
        };
        if let Err(fault) = &result {
            // After a broken connection the watch can resume. After a refusal, who knows.
            if !matches!(fault, Fault::Unreachable { .. }) {
                position = None;
            }
            // 410 is routine: the server has forgotten that far back.
            if fault.code() != Some(410) {
                health.failed(fault, target.optional && fault.is_missing_kind());
                sink.failed(fault);
            }
        }
        failures = if started.elapsed() > RETRY.last { 0 } else { failures + 1 };
        if failures > 0 {
            sleep(RETRY.delay(failures)).await;
        }
    }
}

/// Lists in pages, as of now: with no `resourceVersion`, the server may not answer from the past.
pub(crate) async fn list(target: &Target, version_only: bool) -> Result<(Vec<Arc<Stored>>, Version), Fault> {
    #[derive(Deserialize)]
    struct Page<'a> {
        metadata: ListMeta,
        #[serde(borrow)]
        items: Option<Vec<Raw<'a>>>,
    }

    let Target { server, kind, .. } = target;
    let (mut objects, mut next) = (Vec::new(), String::new());
    loop {
        let call = match version_only {
            true => target.call().param("limit", 1).only("PartialObjectMetadataList"),
            false => target.call().param("limit", PAGE).param("continue", &next),
        };
        let text = server.send(call).await?;
        let page: Page = serde_json::from_str(&text).map_err(|error| server.garbled(&error))?;
        let version = page.metadata.resource_version.and_then(|version| version.parse().ok()).unwrap_or(0);
        if version_only {
            return Ok((objects, version));
        }
        for item in page.items.into_iter().flatten() {
            objects.push(server.store(kind, &item, true)?);
        }
        next = page.metadata.continue_.unwrap_or_default();
        if next.is_empty() {
            return Ok((objects, version));
        }
    }
}

/// One watch request, from `position`, which it moves along.
async fn watch<S: Sink>(
    target: &Target,
    sink: &S,
    position: &mut Version,
    health: &mut Sufferer,
) -> Result<(), Fault> {
    #[derive(Deserialize)]
    struct Line<'a, T> {
        #[serde(borrow)]
        r#type: Cow<'a, str>,
        object: T,
    }

    let Target { server, kind, .. } = target;
    let life = jitter(WATCH_LIFE);
    let call = target.call().param("watch", true).param("allowWatchBookmarks", true);
    let call = call.param("resourceVersion", *position).param("timeoutSeconds", life.as_secs());
    let mut lines =
        pin!(server.stream(if S::SPARSE { call.only("PartialObjectMetadata") } else { call }).await?);
    health.recovered();

    let deadline = Instant::now() + life + WATCH_SLACK;
    loop {
        let mut text = String::with_capacity(USUAL_LINE);
        // However the stream ends, the next request will tell whether anything is wrong.
        if !matches!(timeout_at(deadline, lines.read_line(&mut text)).await, Ok(Ok(_)))
            || !text.ends_with('\n')
        {
            return Ok(());
        }
        let line: Line<Raw> = serde_json::from_str(&text).map_err(|error| server.garbled(&error))?;
        if line.r#type == "ERROR" {
            let status = serde_json::from_str::<Line<Box<Status>>>(&text).map(|line| line.object);
            return Err(status.map_or_else(|error| server.garbled(&error), Fault::Refused));
        }
        let object = server.store(kind, &line.object, !S::SPARSE && line.r#type != "BOOKMARK")?;
        *position = object.version;
        sink.event(match &*line.r#type {
            "BOOKMARK" => Event::Bookmark(object.version),
            "DELETED" => Event::Removed(object),
            _ => Event::Written(object),
        });
    }
}

impl Target {
    fn call(&self) -> Call {
        Call::list(&self.kind, self.namespace.as_deref()).param("labelSelector", &self.selector)
    }
}
