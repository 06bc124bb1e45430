//! An operator that tells a Slack channel when Pods are created, changed or deleted.
//!
//! ```text
//! changes to Pods ──▶ news (one line, or none) ──▶ backlog (bounded) ──▶ slack (in batches)
//! ```
//!
//! It only reads Pods, and remembers nothing across a restart.

mod backlog;
mod news;
mod slack;

use std::num::NonZeroUsize;

use backlog::Backlog;
use slack::{Delivery, Slack};
use tokio::time::sleep;
use windvane::{Change, futures::StreamExt, kube::core::Selector, prelude::*, tracing};

/// The operator, with its flags.
pub fn operator() -> Operator {
    Operator::new("pod-notifier").task_with(Notifier::new)
}

#[derive(clap::Args)]
struct Flags {
    /// The URL of a Slack incoming webhook. Prefer the variable: others can read a command line
    #[arg(long, env = "SLACK_WEBHOOK_URL", hide_env_values = true, value_name = "URL")]
    slack_webhook_url: String,

    /// Tell only of Pods whose labels match, such as `tier=web`
    #[arg(long, env = "WINDVANE_LABELS", default_value = "", hide_default_value = true, value_parser = windvane::parse_selector, value_name = "SELECTOR")]
    labels: Selector,

    /// How long to gather news before each message. Slack allows about one a second
    #[arg(long, env = "WINDVANE_BATCH_WINDOW", default_value = "2s", value_parser = windvane::parse_duration, value_name = "TIME")]
    batch_window: Duration,

    /// How many lines may wait for Slack. Past that, the oldest are dropped, and counted
    #[arg(long, env = "WINDVANE_BACKLOG", default_value = "1000", value_name = "N")]
    backlog: NonZeroUsize,
}

struct Notifier {
    slack: Slack,
    labels: Selector,
    batch_window: Duration,
    backlog: Backlog,
}

impl Notifier {
    fn new(flags: Flags) -> Result<Self> {
        let Flags { slack_webhook_url, labels, batch_window, backlog } = flags;
        Ok(Self {
            slack: Slack::new(&slack_webhook_url)?,
            labels,
            batch_window,
            backlog: Backlog::new(backlog),
        })
    }

    async fn listen(&self, cx: &TaskContext<Self>) -> Result<()> {
        let since = (!self.labels.selects_all()).then(|| cx.now());
        let mut changes = cx.changes(Query::<Pod>::all().selector(self.labels.clone()))?;
        changes.started().await;
        tracing::info!("watching Pods");
        while let Some(change) = changes.next().await {
            let line = match &change {
                Change::Created(pod) => Some(news::created(pod, since)),
                Change::Changed { old, new, .. } => news::changed(old, new),
                Change::Deleted(pod) => Some(news::line(pod, self.fate(pod, cx).await)),
                _ => None,
            };
            if let Some(line) = line {
                self.backlog.push(line.clone());
                tracing::debug!("{line}");
            }
        }
        Ok(())
    }

    /// To a filtered watch, a Pod whose label was removed looks deleted.
    async fn fate(&self, pod: &Pod, cx: &TaskContext<Self>) -> &'static str {
        if self.labels.selects_all() || pod.is_deleted() {
            return "was deleted";
        }
        match cx.fetch::<Pod>(Key::of(pod)).await {
            Ok(Some(now)) if now.uid() == pod.uid() => "no longer matches the filter",
            Ok(_) => "was deleted",
            Err(_) => "was deleted, or no longer matches the filter",
        }
    }

    /// Sends batches until shutdown, and then what is left, for as long as Slack takes it.
    async fn tell(&self, cx: &TaskContext<Self>) {
        let mut failures = 0;
        loop {
            tokio::select! {
                () = cx.stopping() => {}
                () = async { self.backlog.has_news().await; sleep(self.batch_window).await } => {}
            }
            let Some(batch) = self.backlog.peek() else { return };
            let Delivery::RetryAfter(delay) = self.slack.post(&batch.text, failures).await else {
                self.backlog.settle(&batch);
                failures = 0;
                continue;
            };
            failures += 1;
            tokio::select! {
                () = cx.stopping() => return tracing::warn!("shutting down with {} lines unsent", self.backlog.len()),
                () = sleep(delay) => {}
            }
        }
    }
}

#[windvane::task(reads(Pod))]
impl Task for Notifier {
    async fn run(&self, cx: &TaskContext<Self>) -> Result<()> {
        tokio::select! {
            result = self.listen(cx) => result,
            () = self.tell(cx) => Ok(()),
        }
    }
}
