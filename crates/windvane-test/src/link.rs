//! What stands between an operator under test and the API server.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Method, Response, header::RETRY_AFTER};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tower::BoxError;
use windvane::kube::{Client, client::Body};

/// One request of an operator's.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// The HTTP method.
    pub method: Method,
    /// The path, such as `/api/v1/namespaces/a/secrets/b`.
    pub path: String,
    /// The query's parameters.
    pub query: Vec<(String, String)>,
    /// The body, or null.
    pub body: Value,
}

impl Request {
    pub(crate) async fn read(request: http::Request<Body>) -> Result<(Self, http::Request<Body>), BoxError> {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        let query =
            form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
        let (method, path) = (head.method.clone(), head.uri.path().to_owned());
        let record = Self { method, path, query, body: serde_json::from_slice(&body).unwrap_or_default() };
        Ok((record, http::Request::from_parts(head, body.into())))
    }

    /// A parameter of the query.
    pub fn param(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(key, _)| key == name).map(|(_, value)| &**value)
    }

    /// Whether it could change anything.
    pub fn is_write(&self) -> bool {
        !self.method.is_safe() && self.param("dryRun").is_none()
    }

    /// Whether it opens a watch.
    pub fn is_watch(&self) -> bool {
        self.param("watch") == Some("true")
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.method, self.path)
    }
}

/// An operator's connection: it records requests, and fails in the ways that real ones do.
#[derive(Clone, Default)]
pub struct Link {
    requests: Arc<Mutex<Vec<Request>>>,
    weather: Arc<watch::Sender<Weather>>,
    mishaps: Arc<Mutex<Vec<(String, Mishap)>>>,
}

#[derive(Clone, Copy, Default)]
struct Weather {
    cut: bool,
    lagging: bool,
    /// The resource whose lists get no answer.
    unlisted: Option<&'static str>,
    /// Watches opened before this was last raised have expired.
    era: u64,
}

#[derive(Clone, Copy)]
enum Mishap {
    LoseReply,
    Throttle(u32),
}

type AnyBody = UnsyncBoxBody<Bytes, BoxError>;

impl Link {
    /// Every request so far.
    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().clone()
    }

    /// Breaks the watches and refuses new requests, until [`heal`](Self::heal).
    pub fn cut(&self) {
        self.weather.send_modify(|weather| weather.cut = true);
    }

    /// Holds back what the watches bring, until [`heal`](Self::heal). Other requests go through.
    pub fn lag_watches(&self) {
        self.weather.send_modify(|weather| weather.lagging = true);
    }

    /// Holds back the lists of a resource, such as `configmaps`, until [`heal`](Self::heal).
    pub fn lag_lists(&self, resource: &'static str) {
        self.weather.send_modify(|weather| weather.unlisted = Some(resource));
    }

    /// Ends the open watches with 410 Gone, and drops what they had held back.
    pub fn expire_watches(&self) {
        self.weather.send_modify(|weather| *weather = Weather { era: weather.era + 1, ..Weather::default() });
    }

    /// Ends a cut or a lag.
    pub fn heal(&self) {
        self.weather.send_modify(|weather| *weather = Weather { era: weather.era, ..Weather::default() });
    }

    /// The next write to a path that ends so will land, but its reply will be lost.
    pub fn lose_reply(&self, path: &str) {
        self.mishaps.lock().push((path.to_owned(), Mishap::LoseReply));
    }

    /// The next write to a path that ends so will get 429, with this `Retry-After`.
    pub fn throttle(&self, path: &str, seconds: u32) {
        self.mishaps.lock().push((path.to_owned(), Mishap::Throttle(seconds)));
    }

    pub(crate) fn wrap(self, inner: Client) -> Client {
        let namespace = inner.default_namespace().to_owned();
        Client::new(tower::service_fn(move |request| self.clone().send(inner.clone(), request)), namespace)
    }

    async fn send(self, inner: Client, request: http::Request<Body>) -> Result<Response<AnyBody>, BoxError> {
        let (record, request) = Request::read(request).await?;
        let Weather { cut, era, .. } = *self.weather.borrow();
        if cut {
            return Err("the link is cut".into());
        }
        self.requests.lock().push(record.clone());
        let is_held =
            |weather: &Weather| weather.unlisted.is_some_and(|resource| record.path.ends_with(resource));
        self.weather.subscribe().wait_for(|weather| !is_held(weather)).await?;
        let mishap = {
            let mut mishaps = self.mishaps.lock();
            let at = mishaps.iter().position(|(path, _)| record.is_write() && record.path.ends_with(path));
            at.map(|at| mishaps.remove(at).1)
        };
        if let Some(Mishap::Throttle(seconds)) = mishap {
            return Ok(Response::builder()
                .status(429)
                .header(RETRY_AFTER, seconds)
                .body(AnyBody::default())?);
        }
        let response = inner.send(request).await?;
        if mishap.is_some() {
            return Err("the reply was lost".into());
        }
        let is_stream = record.is_watch() && response.status().is_success();
        Ok(response.map(|body| {
            if is_stream { self.gate(body, era) } else { body.map_err(Into::into).boxed_unsync() }
        }))
    }

    /// Passes a watch's stream on as the weather allows.
    fn gate(&self, body: Body, era: u64) -> AnyBody {
        let start = (body.into_data_stream(), self.weather.subscribe(), false);
        let chunks = stream::unfold(Some(start), move |state| async move {
            let (mut body, mut weather, mid_line) = state?;
            let is_over = |weather: &Weather| weather.cut || weather.era != era;
            let chunk = tokio::select! {
                chunk = body.next() => Some(chunk?.ok()?),
                _ = weather.wait_for(is_over), if !mid_line => None,
            };
            let now = *weather.wait_for(|now| mid_line || !now.lagging || is_over(now)).await.ok()?;
            match chunk {
                Some(chunk) if mid_line || !is_over(&now) => {
                    let mid_line = !chunk.ends_with(b"\n");
                    Some((chunk, Some((body, weather, mid_line))))
                }
                _ if now.era == era => None,
                _ => {
                    let gone = json!({"type": "ERROR", "object": {"code": 410, "reason": "Expired"}});
                    Some((format!("{gone}\n").into(), None))
                }
            }
        });
        StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk)))).boxed_unsync()
    }
}
