//! An aggregated API server inside an operator.
//!
//! ```text
//! client ──▶ API server, which authenticates and authorizes ──mutual TLS──▶ the webhooks' port ──▶ Extension
//! ```
//!
//! The API server says in headers who asks. They are believed only on a connection that has its certificate.

mod proxy;

use std::sync::Arc;

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use http::{Method, StatusCode, request::Parts};
use k8s_openapi::api::authentication::v1::UserInfo;
use kube::Client;
use serde_json::{Value, json};

pub(crate) use proxy::{CONFIG_MAP, FrontProxy, NAMESPACE};

use crate::{
    Error, Operator, Result,
    access::{Access, UsesRawClient},
    error::Class,
    listen::{self, Answer},
};

/// An API group that an operator serves, at `/apis/<GROUP>/<VERSION>/`. Every replica does, whether or not it leads.
///
/// Put [`#[windvane::access]`](macro@crate::access) on the type, with what its client may do. The SDK installs
/// the APIService, keeps its certificate, and answers the requests for discovery. Who may call is up to RBAC.
pub trait Extension: crate::access::Declared + UsesRawClient {
    /// The API group.
    const GROUP: &'static str;
    /// Its one version.
    const VERSION: &'static str;
    /// The resources that discovery lists. Others may be answered too.
    const RESOURCES: &'static [&'static str];

    /// An error becomes a Status: 404 or 403 for the reason `NotFound` or `Forbidden`, else 400 if it is
    /// [invalid](Error::invalid), else 500. `client` has the operator's rights, not the caller's.
    fn answer(&self, call: Call, client: Client) -> impl Future<Output = Result<Reply>> + Send;
}

/// A request to an [`Extension`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Call {
    /// Who asks.
    pub user: UserInfo,
    /// Its method.
    pub method: Method,
    /// What follows the version, with no slash at either end.
    pub path: String,
    /// The parameters, decoded, in their order. A name may come more than once.
    pub query: Vec<(String, String)>,
    /// At most 8 MiB.
    pub body: Vec<u8>,
}

impl Call {
    /// A GET of a path and its query, such as `man?kind=Shop`, by nobody. For tests.
    pub fn get(target: &str) -> Self {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let (path, query) = (path.trim_matches('/').into(), form_urlencoded::parse(query.as_bytes()));
        Self {
            user: UserInfo::default(),
            method: Method::GET,
            path,
            query: query.into_owned().collect(),
            body: Vec::new(),
        }
    }

    /// The first parameter of this name, as the API server too would take it.
    pub fn param(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(key, _)| key == name).map(|(_, value)| &**value)
    }
}

/// What an [`Extension`] answers.
#[derive(Debug)]
#[non_exhaustive]
pub enum Reply {
    /// As `application/json`.
    Json(Value),
    /// As `text/plain`.
    Text(String),
}

/// An [`Extension`] without its type.
pub(crate) struct Served {
    pub group: &'static str,
    pub version: &'static str,
    resources: &'static [&'static str],
    pub access: Access,
    answer: Box<dyn Fn(Call, Client) -> BoxFuture<'static, Result<Reply>> + Send + Sync>,
}

impl Operator {
    /// Serves an API group. The operator must then run in the cluster, where the API server can reach it.
    ///
    /// # Panics
    ///
    /// If it serves one already.
    pub fn serve<E: Extension>(mut self, extension: E) -> Self {
        assert!(self.webhooks.extension.is_none(), "an operator serves one API group");
        let extension = Arc::new(extension);
        self.webhooks.extension = Some(Served {
            group: E::GROUP,
            version: E::VERSION,
            resources: E::RESOURCES,
            access: Access::of::<E>(),
            answer: Box::new(move |call, client| {
                let extension = extension.clone();
                async move { extension.answer(call, client).await }.boxed()
            }),
        });
        self
    }
}

impl Served {
    /// That of its APIService.
    pub fn name(&self) -> String {
        format!("{}.{}", self.version, self.group)
    }

    pub async fn respond(&self, user: UserInfo, request: Parts, body: Bytes, client: Client) -> Answer {
        let (name, version) = (self.group, format!("{}/{}", self.group, self.version));
        let only = json!({"groupVersion": version, "version": self.version});
        let group = json!({"apiVersion": "v1", "kind": "APIGroup", "name": name, "versions": [only], "preferredVersion": only});
        let resource = |name: &&str| {
            let kind = name.get(..1).unwrap_or_default().to_uppercase() + name.get(1..).unwrap_or_default();
            json!({"name": name, "singularName": name, "kind": kind, "namespaced": false, "verbs": ["get"]})
        };
        let reply = match Vec::from_iter(request.uri.path().split('/').filter(|part| !part.is_empty()))[..] {
            ["apis", asked] if asked == name => Ok(Reply::Json(group)),
            ["apis", asked, at] if (asked, at) == (name, self.version) => Ok(Reply::Json(json!({
                "apiVersion": "v1", "kind": "APIResourceList", "groupVersion": version,
                "resources": Value::from_iter(self.resources.iter().map(resource)),
            }))),
            ["apis", asked, at, ref path @ ..] if (asked, at) == (name, self.version) => {
                let target = format!("{}?{}", path.join("/"), request.uri.query().unwrap_or_default());
                let call =
                    Call { user, method: request.method.clone(), body: body.into(), ..Call::get(&target) };
                // On a task of its own, so that a panic is an answer.
                let mut answering = tokio::task::JoinSet::from_iter([(self.answer)(call, client)]);
                let answer = answering.join_next().await.and_then(Result::ok);
                answer.unwrap_or_else(|| Err(Error::failed("the server has panicked")))
            }
            _ => Err(Error::invalid("there is no such path").with_reason("NotFound")),
        };
        match reply {
            Ok(Reply::Json(value)) => {
                listen::answer(StatusCode::OK, "application/json", format!("{value}\n"))
            }
            Ok(Reply::Text(text)) => listen::answer(StatusCode::OK, "text/plain; charset=utf-8", text),
            Err(error) => refusal(&error),
        }
    }
}

pub(crate) fn refusal(error: &Error) -> Answer {
    let (code, reason) = match error.reason() {
        reason @ "NotFound" => (StatusCode::NOT_FOUND, reason),
        reason @ "Forbidden" => (StatusCode::FORBIDDEN, reason),
        reason @ "Unauthorized" => (StatusCode::UNAUTHORIZED, reason),
        _ if error.class == Class::Invalid => (StatusCode::BAD_REQUEST, "BadRequest"),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "InternalError"),
    };
    let status = json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure",
        "code": code.as_u16(), "reason": reason, "message": error.to_string(),
    });
    listen::answer(code, "application/json", status.to_string())
}
