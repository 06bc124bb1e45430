//! Requests to one API server, as text in and text out, so that one copy serves every kind.

use std::sync::Arc;

use futures::AsyncBufRead;
use http::{Method, header};
use kube::Client;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

use super::{Fault, Health, TerminatingNamespaces, transport::WholeAnswer};
use crate::{
    Key, Kind,
    cache::{Exemplars, Raw, Stored},
    redact,
};

const JSON: &str = "application/json";

tokio::task_local! {
    /// Ends the requests of the pass that is running, even if its thread is stuck and cannot drop them.
    pub(crate) static UNTIL: CancellationToken;
}

#[derive(Clone)]
pub(crate) struct Server {
    pub client: Client,
    pub url: Arc<str>,
    /// The operator's name, which is its field manager.
    pub operator: Arc<str>,
    pub health: Health,
    /// Where its connections and watches are served.
    pub thread: Handle,
    pub exemplars: Exemplars,
    pub terminating: TerminatingNamespaces,
}

/// One request.
#[derive(Clone)]
pub(crate) struct Call {
    pub kind: Kind,
    method: Method,
    path: String,
    query: Vec<(&'static str, String)>,
    accept: String,
    body: Option<(&'static str, String)>,
    /// The namespace in which it creates an object, if it does.
    creates_in: Option<Arc<str>>,
}

impl Call {
    /// Lists or watches, in one namespace or in all.
    pub fn list(kind: &Kind, namespace: Option<&str>) -> Self {
        let mut call = Self::discover(kind);
        if let Some(namespace) = namespace {
            call = call.segment("namespaces").segment(namespace);
        }
        call.segment(&kind.resource().plural)
    }

    /// Asks which kinds are served at the group and version of `kind`.
    pub fn discover(kind: &Kind) -> Self {
        let resource = kind.resource();
        let path = if resource.group.is_empty() { "/api" } else { "/apis" }.to_owned();
        let call = Self {
            kind: kind.clone(),
            method: Method::GET,
            path,
            query: Vec::new(),
            accept: JSON.into(),
            body: None,
            creates_in: None,
        };
        if resource.group.is_empty() { call } else { call.segment(&resource.group) }
            .segment(&resource.version)
    }

    pub fn get(kind: &Kind, key: &Key) -> Self {
        Self::list(kind, key.namespace()).segment(key.name())
    }

    /// A forced server-side apply.
    pub fn apply(kind: &Kind, key: &Key, manager: &str, object: &Value) -> Self {
        let call = Self::get(kind, key).with_body(Method::PATCH, "application/apply-patch+yaml", object);
        // An apply is refused for an unknown field anyway. Validation would only have the server
        // parse it a second time, in search of repeated keys.
        call.param("fieldManager", manager).param("force", "true").param("fieldValidation", "Ignore")
    }

    pub fn merge_patch(self, patch: &Value) -> Self {
        self.with_body(Method::PATCH, "application/merge-patch+json", patch)
    }

    pub fn json_patch(self, patch: &Value) -> Self {
        self.with_body(Method::PATCH, "application/json-patch+json", patch)
    }

    /// A POST, a PUT or a DELETE.
    pub fn json(self, method: Method, body: &Value) -> Self {
        self.with_body(method, JSON, body)
    }

    /// Says that it creates this object, so that it is not sent to a namespace that is known to be terminating.
    pub fn creating(self, key: &Key) -> Self {
        Self { creates_in: key.namespace.clone(), ..self }
    }

    pub fn segment(mut self, segment: &str) -> Self {
        self.path.push('/');
        self.path.extend(form_urlencoded::byte_serialize(segment.as_bytes()).map(|part| match part {
            "+" => "%20",
            part => part,
        }));
        self
    }

    pub fn param(mut self, name: &'static str, value: impl ToString) -> Self {
        self.query.push((name, value.to_string()));
        self
    }

    /// Asks for `PartialObjectMetadata` or `PartialObjectMetadataList` in place of whole objects.
    pub fn only(self, form: &str) -> Self {
        Self { accept: format!("{JSON};as={form};g=meta.k8s.io;v=v1,{JSON}"), ..self }
    }

    fn with_body(self, method: Method, content_type: &'static str, body: &Value) -> Self {
        Self { method, body: Some((content_type, yaml_safe(body))), ..self }
    }

    fn into_request(mut self, operator: &str) -> kube::Result<http::Request<Vec<u8>>> {
        let names_a_manager = self.query.iter().any(|(name, _)| *name == "fieldManager");
        if ![Method::GET, Method::DELETE].contains(&self.method) && !names_a_manager {
            self = self.param("fieldManager", operator);
        }
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.query).finish();
        let request = http::Request::builder().method(self.method).uri(format!("{}?{query}", self.path));
        let request = request.header(header::ACCEPT, self.accept).header(header::USER_AGENT, operator);
        match self.body {
            Some((content_type, body)) => {
                request.header(header::CONTENT_TYPE, content_type).body(body.into())
            }
            None => request.body(Vec::new()),
        }
        .map_err(kube::Error::HttpError)
    }
}

/// JSON that means the same as YAML, which is how the server reads an apply. YAML refuses some
/// characters that JSON leaves bare, and takes others for line breaks.
fn yaml_safe(value: &Value) -> String {
    let is_special = |c: char| {
        matches!(c, '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
    };
    let json = value.to_string();
    if !json.contains(is_special) {
        return json;
    }
    json.chars().map(|c| if is_special(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}

impl Server {
    pub async fn send(&self, call: Call) -> Result<String, Fault> {
        self.exchange(call, |_, answer| Ok(answer)).await
    }

    async fn exchange<T: Send + 'static>(
        &self,
        call: Call,
        read: impl FnOnce(&Self, String) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let Some(namespace) = call.creates_in.clone() else { return self.transmit(call, read).await };
        if !self.is_terminating(&namespace).await {
            match self.transmit(call, read).await {
                Err(fault) if fault.has_cause("NamespaceTerminating") => {
                    self.terminating.insert(namespace.clone())
                }
                answer => return answer,
            }
        }
        Err(Fault::NamespaceTerminating(namespace))
    }

    /// Hands a whole request to the connections' thread. Awaited from a pass's own thread, each of
    /// its dozen steps would wake one or the other.
    pub(super) async fn transmit<T: Send + 'static>(
        &self,
        call: Call,
        read: impl FnOnce(&Self, String) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let (server, kind) = (self.clone(), call.kind.clone());
        let exchange = async move {
            let fault = |error| Fault::new(error, &kind, &server.url);
            let mut request = call.into_request(&server.operator).map_err(fault)?;
            request.extensions_mut().insert(WholeAnswer);
            read(&server, server.client.request_text(request).await.map_err(fault)?)
        };
        let exchange =
            redact::CURRENT.scope(redact::CURRENT.try_get().unwrap_or_default(), exchange.in_current_span());
        let exchange = UNTIL.try_get().unwrap_or_default().run_until_cancelled_owned(exchange);
        let answer = AbortOnDropHandle::new(self.thread.spawn(exchange)).await;
        answer
            .map_err(|error| self.garbled(&error))?
            .ok_or_else(|| self.garbled(&"the reconcile has ended"))?
    }

    pub async fn stream(&self, call: Call) -> Result<impl AsyncBufRead + use<>, Fault> {
        let kind = call.kind.clone();
        let fault = |error| Fault::new(error, &kind, &self.url);
        self.client.request_stream(call.into_request(&self.operator).map_err(fault)?).await.map_err(fault)
    }

    /// Sends a call whose answer is one object.
    pub async fn object(&self, call: Call) -> Result<Arc<Stored>, Fault> {
        let kind = call.kind.clone();
        self.exchange(call, move |server, answer| server.read(&kind, &answer, true)).await
    }

    /// For an answer that may not be of `kind` at all, as that to a delete.
    pub fn parse(&self, kind: &Kind, json: &str) -> Result<Arc<Stored>, Fault> {
        self.read(kind, json, false)
    }

    fn read(&self, kind: &Kind, json: &str, lasting: bool) -> Result<Arc<Stored>, Fault> {
        self.store(kind, &serde_json::from_str(json).map_err(|error| self.garbled(&error))?, lasting)
    }

    /// `lasting` is whether the cache may keep it, which makes it worth packing.
    pub fn store(&self, kind: &Kind, raw: &Raw<'_>, lasting: bool) -> Result<Arc<Stored>, Fault> {
        let stored = Stored::new(kind, raw, &self.operator, lasting.then_some(&self.exemplars));
        stored.map(Arc::new).map_err(|error| self.garbled(&error))
    }

    /// The fault for an answer that broke off or made no sense.
    pub fn garbled(&self, cause: &dyn std::fmt::Display) -> Fault {
        Fault::Unreachable { server: self.url.to_string(), cause: cause.to_string() }
    }
}
