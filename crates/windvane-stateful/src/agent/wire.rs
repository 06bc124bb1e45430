//! HTTP between an operator and its agents.

use std::{
    convert::Infallible,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use windvane::{
    Error, Result,
    serde::{Serialize, de::DeserializeOwned},
    serde_json,
};

use crate::certificates::Identity;

const HANDSHAKE: Duration = Duration::from_secs(10);
/// The longest honest answer is a pool's list of subvolumes, and this has room for 15,000 of them.
const MAX_ANSWER: usize = 4 << 20;
/// An agent's error message goes into a status, an event and the log.
const MAX_MESSAGE: usize = 2048;

/// What an agent is asked.
pub type Request = http::Request<Incoming>;

/// What it answers.
pub type Answer = http::Response<Full<Bytes>>;

/// A value as JSON, or an error's message.
pub fn answer(result: Result<impl Serialize>) -> Answer {
    let (status, body) = match result.and_then(|value| Ok(serde_json::to_string(&value)?)) {
        Ok(json) => (StatusCode::OK, json),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
    };
    let mut answer = Answer::new(body.into());
    *answer.status_mut() = status;
    answer
}

/// A page for Prometheus, or an error's message.
pub fn metrics(page: Result<String>) -> Answer {
    const FORMAT: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let Ok(page) = page else { return answer(page) };
    let mut answer = Answer::new(page.into());
    answer.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(FORMAT));
    answer
}

/// A request's JSON, of at most `limit` bytes.
pub async fn body<T: DeserializeOwned>(request: Request, limit: usize) -> Result<T> {
    let body = Limited::new(request.into_body(), limit).collect().await.map_err(Error::failed)?;
    Ok(serde_json::from_slice(&body.to_bytes())?)
}

/// Serves those who have a certificate of our authority. `identity` is read for each connection, so
/// that a renewed one is used.
pub async fn serve<F: Future<Output = Answer> + Send + 'static>(
    port: u16,
    identity: fn() -> Result<Identity>,
    handle: impl Fn(Request) -> F + Clone + Send + Sync + 'static,
) -> Result<Infallible> {
    serve_streams(port, identity, move |stream| converse(stream, handle.clone())).await
}

/// The same, for what is not HTTP.
pub async fn serve_streams<F: Future<Output = Result<()>> + Send + 'static>(
    port: u16,
    identity: fn() -> Result<Identity>,
    handle: impl Fn(TlsStream<TcpStream>) -> F + Clone + Send + Sync + 'static,
) -> Result<Infallible> {
    accept(port, move |stream| {
        let handle = handle.clone();
        async move {
            let handshake = TlsAcceptor::from(std::sync::Arc::new(identity()?.server()?)).accept(stream);
            let stream = timeout(HANDSHAKE, handshake).await??;
            handle(stream).await
        }
    })
    .await
}

/// Serves anyone. For the kubelet's probes, which have no certificate.
pub async fn serve_plain<F: Future<Output = Answer> + Send + 'static>(
    port: u16,
    handle: impl Fn(Request) -> F + Clone + Send + Sync + 'static,
) -> Result<Infallible> {
    accept(port, move |stream| converse(stream, handle.clone())).await
}

async fn accept<F: Future<Output = Result<()>> + Send + 'static>(
    port: u16,
    meet: impl Fn(TcpStream) -> F,
) -> Result<Infallible> {
    // The first serves both families, where the pod has IPv6 at all.
    let any: [SocketAddr; 2] = [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    let listener = TcpListener::bind(&any[..]).await?;
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let _ = stream.set_nodelay(true);
                tokio::spawn(meet(stream));
            }
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn converse<F: Future<Output = Answer>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    handle: impl Fn(Request) -> F,
) -> Result<()> {
    let service = service_fn(|request| {
        let answer = handle(request);
        async { Ok::<_, Infallible>(answer.await) }
    });
    Ok(http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service).await?)
}

/// A client for one pod. A tenant chooses the agent's image, so it follows no redirect and reads at most 4 MiB.
pub struct Caller {
    client: reqwest::Client,
    host: String,
}

impl Caller {
    /// `host` is what its certificate must name. With an `address`, DNS is not asked.
    pub fn new(identity: &Identity, host: &str, address: Option<IpAddr>) -> Result<Self> {
        let mut client = client_builder().tls_backend_preconfigured(identity.client()?);
        if let Some(address) = address {
            client = client.resolve(host, (address, 0).into());
        }
        Ok(Self { client: client.build()?, host: host.to_owned() })
    }

    /// Reads JSON.
    pub async fn get<T: DeserializeOwned>(&self, port: u16, path: &str) -> Result<T> {
        read(self.client.get(self.url(port, path))).await
    }

    /// Sends a body, and reads JSON.
    pub async fn post<T: DeserializeOwned>(
        &self,
        port: u16,
        path: &str,
        body: impl Into<reqwest::Body>,
    ) -> Result<T> {
        read(self.client.post(self.url(port, path)).body(body)).await
    }

    /// Sends JSON, and reads JSON.
    pub async fn send<T: DeserializeOwned>(
        &self,
        port: u16,
        path: &str,
        value: &impl Serialize,
    ) -> Result<T> {
        self.post(port, path, serde_json::to_vec(value)?).await
    }

    fn url(&self, port: u16, path: &str) -> String {
        format!("https://{}:{port}{path}", self.host)
    }
}

/// Gives up a call to an agent or a database after `limit`.
pub async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, call).await.unwrap_or_else(|_| Err(Error::failed("no answer")))
}

fn client_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(HANDSHAKE)
}

async fn read<T: DeserializeOwned>(request: reqwest::RequestBuilder) -> Result<T> {
    let answer = request.send().await?;
    let status = answer.status();
    if status.is_redirection() {
        return Err(Error::failed("the agent has answered with a redirect, which is never followed"));
    }
    let body = Limited::new(reqwest::Body::from(answer), MAX_ANSWER).collect().await;
    let body =
        body.map_err(|error| Error::failed(error).context("cannot read the agent's answer"))?.to_bytes();
    let message = match status.is_success() {
        true => match serde_json::from_slice(&body) {
            Ok(value) => return Ok(value),
            Err(error) => format!("the agent's answer is malformed: {error}"),
        },
        false => String::from_utf8_lossy(&body).into_owned(),
    };
    Err(Error::failed(&message[..message.floor_char_boundary(MAX_MESSAGE)]))
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    };

    use super::*;

    /// Asks a server on loopback that always gives this answer. Returns the error, and how many requests were made.
    async fn error_from(status: StatusCode, body: String) -> (String, usize) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let url = format!("http://{}/report", listener.local_addr().unwrap());
        let requests = Arc::new(AtomicUsize::new(0));
        let counter = requests.clone();
        let handle = move |_| {
            counter.fetch_add(1, Ordering::Relaxed);
            let answer = http::Response::builder().status(status).header("location", "/elsewhere");
            std::future::ready(answer.body(body.clone().into()).unwrap())
        };
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(converse(stream, handle.clone()));
            }
        });
        let tls = rustls::ClientConfig::builder_with_provider(crate::certificates::provider());
        let tls = tls.with_safe_default_protocol_versions().unwrap();
        let tls = tls.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
        let client = client_builder().tls_backend_preconfigured(tls).build().unwrap();
        let error = read::<u32>(client.get(url)).await.unwrap_err();
        (error.to_string(), requests.load(Ordering::Relaxed))
    }

    #[tokio::test]
    async fn a_redirect_is_not_followed() {
        let (error, requests) = error_from(StatusCode::TEMPORARY_REDIRECT, String::new()).await;
        assert!(error.contains("redirect"), "{error}");
        assert_eq!(requests, 1);
    }

    #[tokio::test]
    async fn an_answer_and_an_error_message_are_bounded() {
        let (error, _) = error_from(StatusCode::OK, " ".repeat(MAX_ANSWER) + "1").await;
        assert!(error.contains("limit"), "{error}");
        let (error, _) = error_from(StatusCode::SERVICE_UNAVAILABLE, "é".repeat(MAX_MESSAGE)).await;
        assert_eq!(error.len(), MAX_MESSAGE);
        let (error, _) = error_from(StatusCode::OK, format!("{:?}", "a".repeat(MAX_MESSAGE * 2))).await;
        assert_eq!(error.len(), MAX_MESSAGE);
    }
}
