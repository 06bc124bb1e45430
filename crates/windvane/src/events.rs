//! Posts events in the background, so that no reconcile waits for one or fails with one.

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::Method;
use jiff::Timestamp;
use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1::Event},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use serde_json::json;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Key, Kind,
    cache::Stored,
    child::DEFAULT_NAMESPACE,
    cluster::{Call, Fault, Server},
    names,
};

const MAX_NOTE: usize = 1024;
/// Past this many waiting to be sent, new events are dropped.
const BACKLOG: usize = 1024;
/// An event that repeats within this long raises the count of the first.
const SERIES_WINDOW: Duration = Duration::from_secs(600);
const MAX_SERIES: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Severity {
    Normal,
    Warning,
}

pub(crate) struct Events {
    outbox: mpsc::Sender<Message>,
    _task: AbortOnDropHandle<()>,
}

enum Message {
    Post(Box<Notice>),
    Flush(oneshot::Sender<()>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Notice {
    kind: Kind,
    key: Key,
    uid: Box<str>,
    severity: Severity,
    reason: String,
    note: String,
}

struct Series {
    event: Key,
    count: i32,
    last: Instant,
}

impl Events {
    pub fn start(server: Server) -> Arc<Self> {
        let (outbox, messages) = mpsc::channel(BACKLOG);
        Arc::new(Self { outbox, _task: AbortOnDropHandle::new(tokio::spawn(deliver(server, messages))) })
    }

    pub fn post(&self, kind: &Kind, about: &Stored, severity: Severity, reason: &str, note: String) {
        let (kind, key, uid) = (kind.clone(), about.key.clone(), about.uid.clone());
        let notice = Notice {
            kind,
            key,
            uid,
            severity,
            reason: names::reason(reason),
            note: names::cut(note, MAX_NOTE),
        };
        if self.outbox.try_send(Message::Post(Box::new(notice))).is_err() {
            tracing::debug!("dropped an event: {BACKLOG} are waiting already");
        }
    }

    /// Waits until all that was posted so far has been sent, or has failed.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let _ = self.outbox.send(Message::Flush(done)).await;
        let _ = flushed.await;
    }
}

async fn deliver(server: Server, mut messages: mpsc::Receiver<Message>) {
    let mut recent: HashMap<Notice, Series> = HashMap::new();
    while let Some(message) = messages.recv().await {
        let notice = match message {
            Message::Post(notice) => *notice,
            Message::Flush(done) => {
                let _ = done.send(());
                continue;
            }
        };
        let series = recent.remove(&notice).filter(|series| series.last.elapsed() < SERIES_WINDOW);
        if recent.len() >= MAX_SERIES {
            recent.clear();
        }
        match send(&server, &notice, series).await {
            Ok(series) => drop(recent.insert(notice, series)),
            Err(fault) => {
                tracing::debug!("cannot post an event about {} {}: {fault}", notice.kind, notice.key)
            }
        }
    }
}

async fn send(server: &Server, notice: &Notice, series: Option<Series>) -> Result<Series, Fault> {
    let (kind, now) = (Kind::of::<Event>(), MicroTime(Timestamp::now()));
    if let Some(Series { event, count, .. }) = series {
        let patch = json!({"series": {"count": count + 1, "lastObservedTime": now}});
        match server.send(Call::get(&kind, &event).merge_patch(&patch)).await {
            // Events expire.
            Err(fault) if fault.code() == Some(404) => {}
            answer => return answer.map(|_| Series { event, count: count + 1, last: Instant::now() }),
        }
    }
    let name = format!("{}.{:016x}", names::child(notice.key.name(), ""), fastrand::u64(..));
    let key = Key::new(notice.key.namespace().or(Some(DEFAULT_NAMESPACE)), &name);
    let event = Event {
        metadata: crate::build::metadata(&name),
        event_time: Some(now),
        type_: Some(if notice.severity == Severity::Warning { "Warning" } else { "Normal" }.into()),
        action: Some("Reconcile".into()),
        reason: Some(notice.reason.clone()),
        note: Some(notice.note.clone()),
        reporting_controller: Some(server.operator.to_string()),
        reporting_instance: Some(server.operator.to_string()),
        regarding: Some(ObjectReference {
            api_version: Some(notice.kind.resource().api_version.clone()),
            kind: Some(notice.kind.to_string()),
            namespace: notice.key.namespace().map(Into::into),
            name: Some(notice.key.name().into()),
            uid: Some(notice.uid.to_string()),
            ..Default::default()
        }),
        ..Default::default()
    };
    server.send(Call::list(&kind, key.namespace()).json(Method::POST, &json!(event)).creating(&key)).await?;
    Ok(Series { event: key, count: 1, last: Instant::now() })
}
