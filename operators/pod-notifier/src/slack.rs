//! Slack's incoming webhook. Its URL is a credential, and appears in no log line or error.

use std::time::Duration;

use reqwest::{
    Client, StatusCode, Url,
    header::{CONTENT_TYPE, RETRY_AFTER},
    redirect,
};
use windvane::{Error, Result, serde_json::json, tracing};

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);

pub(crate) struct Slack {
    client: Client,
    url: Url,
}

pub(crate) enum Delivery {
    /// Slack has taken the message, or never will.
    Settled,
    RetryAfter(Duration),
}

impl Slack {
    pub fn new(url: &str) -> Result<Self> {
        let url = Url::parse(url.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or_else(|| Error::invalid("SLACK_WEBHOOK_URL is not an http or https URL"))?;
        // This fails only if a provider is installed already.
        #[allow(deprecated, reason = "kube uses ring, and a second provider beside it makes rustls panic")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        Ok(Self {
            client: Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none()).build()?,
            url,
        })
    }

    /// `failures` is how many attempts in a row have come back for a retry.
    pub async fn post(&self, text: &str, failures: u32) -> Delivery {
        let backoff = Duration::from_secs(2u64.saturating_pow(failures)).min(MAX_BACKOFF);
        // With `mrkdwn` off, the `_` and `*` in names and images stay as they are.
        let message = json!({"text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false});
        let request = self.client.post(self.url.clone()).header(CONTENT_TYPE, "application/json");
        let response = match request.body(message.to_string()).send().await {
            Ok(response) => response,
            Err(error) => {
                tracing::warn!(
                    "cannot reach Slack: {}; trying again in {backoff:?}",
                    Error::from(error.without_url())
                );
                return Delivery::RetryAfter(backoff);
            }
        };
        let status = response.status();
        if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() {
            let asked =
                response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
            let delay = asked
                .map_or(backoff, |seconds: u64| Duration::from_secs(seconds.max(1)).min(MAX_RETRY_AFTER));
            tracing::warn!("Slack answered {status}; trying again in {delay:?}");
            return Delivery::RetryAfter(delay);
        }
        if !status.is_success() {
            // Slack answers with one word. Anything else is a proxy's page, which may quote the URL.
            let body = response.text().await.unwrap_or_default();
            let is_word = body.len() < 64 && body.chars().all(|c| c.is_ascii_lowercase() || c == '_');
            tracing::error!(
                "Slack refused a message, which is dropped: {status} {}",
                if is_word { &body } else { "" }
            );
        }
        Delivery::Settled
    }
}
