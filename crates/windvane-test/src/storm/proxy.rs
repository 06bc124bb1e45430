//! What stands between the operator and the API server, and springs the faults.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{AsyncBufReadExt, StreamExt, TryStreamExt, stream};
use http::{HeaderValue, Method, Request, Response, StatusCode, header, request::Parts};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    time::{Instant, sleep},
};
use tower::BoxError;
use windvane::kube::client::Body;

use super::{
    fault::Sort,
    route::{Query, Route, param},
    scene::{Scene, Weather},
    stage::{MANAGER, MERGE},
    world::Origin,
};

/// The annotation by which another writer gets in first.
pub(super) const TOUCH: &str = "storm.windvane.dev/touched";
const RETRY_AFTER: Duration = Duration::from_secs(1);
const ERROR_BURST: Duration = Duration::from_millis(200);
/// What the slow server adds to an event, and at the least to an answer.
const SLOW_DELAY: Duration = Duration::from_millis(30);

/// An error closes the connection with no answer.
type Reply = Result<Response<UnsyncBoxBody<Bytes, BoxError>>, BoxError>;

struct Exchange {
    scene: Arc<Scene>,
    head: Parts,
    body: Bytes,
    path: String,
    query: Query,
    route: Option<Route>,
}

pub(super) async fn serve(listener: TcpListener, scene: Arc<Scene>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(SLOW_DELAY).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let (over, scene) = (scene.over.clone(), scene.clone());
        let service = service_fn(move |request| receive(scene.clone(), request));
        tokio::spawn(over.run_until_cancelled_owned(
            http1::Builder::new().serve_connection(TokioIo::new(stream), service).with_upgrades(),
        ));
    }
}

async fn receive(scene: Arc<Scene>, request: Request<Incoming>) -> Reply {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    scene.weather.subscribe().wait_for(|weather| !weather.is_frozen).await?;
    let path = {
        let mut state = scene.state();
        let path = head
            .uri
            .path()
            .strip_prefix(&state.key)
            .filter(|_| !state.key.is_empty())
            .ok_or("not this operator")?
            .to_owned();
        if !std::mem::replace(&mut state.has_spoken, true) {
            state.stir();
        }
        state.in_flight += 1;
        path
    };
    let query =
        form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
    let exchange = Exchange {
        route: Route::parse(&head.method, &path, &query),
        scene: scene.clone(),
        head,
        body,
        path,
        query,
    };
    // A write whose sender has died lands all the same, and must be seen to.
    let finish = async move {
        let reply = exchange.run().await;
        scene.state().in_flight -= 1;
        reply
    };
    tokio::spawn(finish).await?
}

impl Exchange {
    async fn run(mut self) -> Reply {
        let scene = self.scene.clone();
        let Some(route) = self.route.clone() else { return self.relay().await };
        if param(&self.query, "sendInitialEvents").is_some() {
            // As a server does that has no streaming lists. The client then asks for a plain one.
            return refusal(
                422,
                "Invalid",
                "sendInitialEvents is forbidden for watch unless the WatchList feature gate is enabled",
            );
        }
        let is_write =
            !route.is_read() && !route.resource.is_chatter() && param(&self.query, "dryRun").is_none();
        let sprung = self.count(&route, is_write);
        if !route.is_read()
            && route.namespace.as_ref() != Some(&scene.namespace)
            && (is_write || route.resource.plural == "leases")
        {
            scene.state().has_strayed = true;
        }
        if is_write {
            let _ = scene.follow(&route.resource, route.namespace.as_deref()).await;
        }
        let uid = route.name.as_ref().and_then(|name| {
            Some(scene.state().world.get(&route.place(name))?["metadata"]["uid"].as_str()?.to_owned())
        });
        if route.resource.plural == "secrets" {
            scene.stage.note_secrets("Secret", &serde_json::from_slice(&self.body).unwrap_or_default());
        }
        if let Some(refused) = self.obstruct(&route, sprung).await {
            scene.note("operator", &route, refused.as_ref().ok().map(|refusal| refusal.status().as_u16()));
            return refused;
        }
        self.redirect(&route).await;

        let (weather, started) = (scene.weather.subscribe(), Instant::now());
        let response = self.send().await?;
        let status = response.status();
        scene.stage.permissions.note(&route, status == StatusCode::CREATED);
        if scene.state().is_slow {
            sleep(SLOW_DELAY.max(started.elapsed() * 2)).await;
        }
        if is_write {
            scene.state().stir();
        }
        if !route.resource.is_chatter() {
            scene.note("operator", &route, Some(status.as_u16()));
        }
        if route.verb == "watch" && status.is_success() {
            scene.state().is_watching = true;
            return Ok(response.map(|body| gate(scene, &route, body, weather)));
        }
        if !is_write && route.resource.plural != "secrets" || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(self.pass_on(response));
        }

        let (head, body) = response.into_parts();
        let body = body.collect_bytes().await?;
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        scene.stage.note_secrets(if route.resource.plural == "secrets" { "Secret" } else { "" }, &answer);
        if is_write && status.is_success() {
            self.record(&route, status, &answer, uid);
        }
        match sprung {
            Some(Sort::Kill) => {
                scene.kill();
                scene.strike("the operator is killed before it hears the answer");
                Err("killed".into())
            }
            Some(Sort::LostReply) => {
                scene.strike("the answer is lost");
                Err("lost".into())
            }
            _ => Ok(Response::from_parts(head, whole(body))),
        }
    }

    /// Returns the fault that was waiting for this request.
    fn count(&self, route: &Route, is_write: bool) -> Option<Sort> {
        let state = &mut *self.scene.state();
        let is_read = route.is_read() && !route.resource.is_chatter();
        // Other reads are left out, or an operator that polls would never be at rest.
        if is_write || route.verb == "watch" {
            state.stir();
        }
        (state.writes, state.reads) =
            (state.writes + usize::from(is_write), state.reads + usize::from(is_read));
        if is_read && route.verb == "watch" {
            state.watched.insert(route.resource.to_string());
            state.expired.remove(&route.resource.to_string());
        }
        let (writes, reads) = (state.writes, state.reads);
        let is_due = |(sort, place): &mut (Sort, usize)| match sort {
            Sort::ReadError => is_read && reads == *place,
            _ => is_write && writes == *place,
        };
        state.trap.take_if(is_due).map(|(sort, _)| sort)
    }

    /// Does what a fault does before the request goes on. Returns an answer if it doesn't.
    async fn obstruct(&self, route: &Route, sprung: Option<Sort>) -> Option<Reply> {
        let scene = &self.scene;
        match sprung {
            Some(Sort::Throttle) => {
                scene.strike("the server is overloaded");
                // A client that waits as it is told has not come to rest.
                scene.state().stirred = Instant::now() + RETRY_AFTER;
                return Some(refusal(429, "TooManyRequests", "Too many requests, please try again later."));
            }
            Some(Sort::ServerError | Sort::ReadError) => {
                scene.strike("the server fails");
                scene.state().failing_until =
                    Some(Instant::now() + if route.is_read() { Duration::ZERO } else { ERROR_BURST });
            }
            Some(Sort::RolesDeleted) => {
                scene.strike("the operator's roles are deleted");
                let _ = scene.stage.bind(&scene.namespace, false).await;
                scene.state().lacks_roles_since = Some(Instant::now());
            }
            Some(Sort::Conflict) if route.name.is_some() => {
                let path = format!(
                    "{}?fieldManager={MANAGER}",
                    route.resource.path(route.namespace.as_deref(), route.name.as_deref())
                );
                let touch = async |value: Value| {
                    scene
                        .stage
                        .call(
                            Method::PATCH,
                            &path,
                            MERGE,
                            &json!({"metadata": {"annotations": {TOUCH: value}}}),
                        )
                        .await
                };
                if touch(json!("yes")).await.is_ok() {
                    scene.strike("somebody else sets an annotation on the object, and removes it");
                    let _ = touch(Value::Null).await;
                }
            }
            _ => {}
        }
        let state = &mut *scene.state();
        let is_failing = sprung == Some(Sort::ReadError)
            || state.failing_until.is_some_and(|until| Instant::now() < until);
        is_failing.then(|| match state.rng.u8(..3) {
            0 => refusal(500, "InternalError", "etcdserver: leader changed"),
            1 => refusal(503, "ServiceUnavailable", "the server is currently unable to handle the request"),
            _ => refusal(504, "Timeout", "the server was unable to return a response in the time allotted"),
        })
    }

    /// Narrows a list or a watch to the run's namespace, and has a stale list answered from the past.
    async fn redirect(&mut self, route: &Route) {
        let (scene, resource) = (&self.scene, route.resource.to_string());
        if scene.is_confined
            && matches!(route.verb, "list" | "watch")
            && route.namespace.is_none()
            && scene.stage.describe(&route.resource).await.is_some_and(|served| served["namespaced"] == true)
        {
            self.path = route.resource.path(Some(&scene.namespace), None);
        }
        // Only this version lets a server answer from a cache that lags.
        if route.verb == "list"
            && param(&self.query, "resourceVersion") == Some("0")
            && !route.resource.is_chatter()
        {
            let stale = scene.state().stale.clone().filter(|(stale, _)| *stale == resource);
            if let Some((_, revision)) = stale {
                self.query.retain(|(name, _)| !name.starts_with("resourceVersion") && name != "limit");
                self.query.extend([
                    ("resourceVersion".into(), revision),
                    ("resourceVersionMatch".into(), "Exact".into()),
                ]);
                scene.note(
                    "storm",
                    format_args!("the list of {resource} comes from a server that is a step behind"),
                    None,
                );
            }
            scene.state().listed_loosely.insert(resource);
        }
    }

    /// Notes whose a written object is. `uid` is what had its name before the write.
    fn record(&self, route: &Route, status: StatusCode, answer: &Value, uid: Option<String>) {
        let text = |object: &Value, field: &str| object["metadata"][field].as_str().map(str::to_owned);
        let written = match answer["items"].as_array() {
            Some(deleted) => deleted.iter().map(|item| (text(item, "name"), text(item, "uid"))).collect(),
            None => vec![(route.name.clone().or_else(|| text(answer, "name")), uid)],
        };
        let (part, sent) = (
            route.subresource.as_deref(),
            Arc::<Value>::new(serde_json::from_slice(&self.body).unwrap_or_default()),
        );
        let state = &mut *self.scene.state();
        for (name, uid) in written.into_iter().filter_map(|(name, uid)| Some((name?, uid))) {
            let is_made = status == StatusCode::CREATED && part.is_none();
            let entry = state
                .world
                .claim(&route.place(&name), if is_made { Origin::Operator } else { Origin::Touched });
            // Where a CRD has no status subresource, the status is written with the rest.
            entry.has_our_status |=
                part == Some("status") || entry.origin == Some(Origin::User) && sent["status"].is_object();
            if route.verb.starts_with("delete") || part == Some("eviction") {
                entry.destroyed.extend(uid);
            } else if part.is_none() {
                entry.sent = sent.clone();
            }
        }
        state.has_written = true;
        state.stir();
    }

    async fn send(&self) -> Result<Response<Body>, BoxError> {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.query).finish();
        let mut request = Request::builder().method(&self.head.method).uri(format!("{}?{query}", self.path));
        for (name, value) in &self.head.headers {
            let is_ours_to_set =
                [header::HOST, header::AUTHORIZATION, header::ACCEPT_ENCODING, header::TRANSFER_ENCODING]
                    .contains(name);
            if name == header::ACCEPT {
                // Clients go by the answer's content type, and we must be able to read it.
                request = request.header(
                    name,
                    value.to_str()?.replace("vnd.kubernetes.protobuf", "json").replace("/cbor", "/json"),
                );
            } else if !is_ours_to_set && !name.as_str().starts_with("impersonate-") {
                request = request.header(name, value);
            }
        }
        Ok(self.scene.upstream.send(request.body(self.body.clone().into())?).await?)
    }

    async fn relay(self) -> Reply {
        let response = self.send().await?;
        Ok(self.pass_on(response))
    }

    /// An `exec` or a port forward becomes a plain tunnel.
    fn pass_on(mut self, mut response: Response<Body>) -> Response<UnsyncBoxBody<Bytes, BoxError>> {
        if let Some((near, far)) =
            self.head.extensions.remove::<OnUpgrade>().zip(response.extensions_mut().remove::<OnUpgrade>())
        {
            tokio::spawn(self.scene.over.clone().run_until_cancelled_owned(async move {
                let (mut near, mut far) = (TokioIo::new(near.await?), TokioIo::new(far.await?));
                Ok::<_, BoxError>(tokio::io::copy_bidirectional(&mut near, &mut far).await?)
            }));
        }
        response.map(|body| body.map_err(Into::into).boxed_unsync())
    }
}

/// Passes a watch's events on as the weather allows. `weather` is from before the watch was opened.
fn gate(
    scene: Arc<Scene>,
    route: &Route,
    body: Body,
    weather: tokio::sync::watch::Receiver<Weather>,
) -> UnsyncBoxBody<Bytes, BoxError> {
    let (resource, era) = (Arc::new(route.resource.to_string()), weather.borrow().era);
    let lines = Box::pin(body.into_data_stream().map_err(std::io::Error::other).into_async_read().lines());
    let events = stream::unfold(Some((lines, weather)), move |state| {
        let (scene, resource) = (scene.clone(), resource.clone());
        async move {
            let (mut lines, mut weather) = state?;
            let is_hit = |target: &String| target.is_empty() || *target == *resource;
            let is_expired = |weather: &Weather| weather.era != era && is_hit(&weather.expired);
            let line = tokio::select! {
                line = lines.next() => Some(line?.ok()?),
                _ = weather.wait_for(is_expired) => None,
            };
            let is_held = |now: &Weather| now.is_frozen || now.held.iter().any(is_hit);
            let now = weather.wait_for(|now| is_expired(now) || !is_held(now)).await.ok()?.clone();
            let Some(line) = line.filter(|_| !is_expired(&now)) else {
                scene.state().expired.insert(resource.to_string());
                let gone =
                    json!({"type": "ERROR", "object": status(410, "Expired", "too old resource version")});
                return Some((format!("{gone}\n"), None));
            };
            if *resource == "secrets" {
                scene.stage.note_secrets(
                    "Secret",
                    &serde_json::from_str::<Value>(&line).unwrap_or_default()["object"],
                );
            }
            if scene.state().is_slow {
                sleep(SLOW_DELAY).await;
            }
            Some((line + "\n", Some((lines, weather))))
        }
    });
    StreamBody::new(events.map(|line| Ok(Frame::data(Bytes::from(line))))).boxed_unsync()
}

fn status(code: u16, reason: &str, message: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure", "code": code, "reason": reason, "message": message})
}

fn refusal(code: u16, reason: &str, message: &str) -> Reply {
    let mut response = Response::builder().status(code).header(header::CONTENT_TYPE, "application/json");
    if code == 429 {
        response = response.header(header::RETRY_AFTER, HeaderValue::from(RETRY_AFTER.as_secs()));
    }
    Ok(response.body(whole(status(code, reason, message).to_string().into()))?)
}

fn whole(body: Bytes) -> UnsyncBoxBody<Bytes, BoxError> {
    Full::new(body).map_err(Into::into).boxed_unsync()
}
