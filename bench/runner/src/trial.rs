//! The trials, and what each measures.

use std::{
    collections::HashMap,
    iter::repeat_with,
    path::Path,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{TryStreamExt, future::try_join_all};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{sleep, timeout};
use widgets::{SECRET, Widget};
use windvane::{
    jiff::Timestamp,
    k8s_openapi::ByteString,
    kube::api::{ListParams, Patch, WatchEvent},
    prelude::{ConfigMap, ResourceExt, Secret, build},
};

use crate::{
    bench::{Bench, widget_name},
    process::Process,
};

pub const SMALL: usize = 1000;
pub const LARGE: usize = 10_000;
/// How many Widgets there are beside the Secrets.
pub const FEW: usize = 100;
pub const SECRETS: usize = 8000;
pub const SECRET_BYTES: usize = 10_000;
const EDITS: usize = 100;
const EDIT_EVERY: Duration = Duration::from_millis(50);
/// Restarts are cheap beside converging, so each trial has several.
const RESTARTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Subject {
    Windvane,
    ControllerRuntime,
    KubeRs,
    Floor,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Measure {
    Writes,
    /// Gets, lists and watches.
    Reads,
    Seconds,
    CpuSeconds,
    Megabytes,
    /// From a restart until it has been at rest for a while.
    RestartWrites,
    RestartMegabytes,
    EditSeconds,
    /// What the Secrets that it does not read add.
    SecretMegabytes,
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub subject: Subject,
    pub widgets: usize,
    pub measure: Measure,
    pub value: f64,
}

impl Subject {
    pub fn name(self) -> &'static str {
        match self {
            Self::Windvane => "Windvane",
            Self::ControllerRuntime => "controller-runtime",
            Self::KubeRs => "kube-rs",
            Self::Floor => "floor",
        }
    }
}

/// The Widgets are there before the program starts.
pub async fn converge(subject: Subject, widgets: usize, programs: &Path) -> Result<Vec<Sample>> {
    let mut bench = Bench::start(widgets).await?;
    let (mut command, began) = (bench.command(subject, programs)?, Timestamp::now());
    let mut operator = Process::start(&mut command)?;
    bench.rest(&mut operator, widgets).await?;
    let writes = bench.audit.writes;
    let mut found = vec![
        (Measure::Writes, writes as f64),
        (Measure::Reads, bench.audit.reads as f64),
        (Measure::Seconds, bench.audit.last_write.duration_since(began).as_secs_f64()),
        (Measure::CpuSeconds, operator.cpu_seconds()?),
        (Measure::Megabytes, operator.peak_megabytes()?),
    ];
    drop(operator);
    bench.verify(widgets).await?;

    if subject != Subject::Floor {
        let mut operator = Process::start(&mut command)?;
        bench.rest(&mut operator, widgets).await?;
        found.push((Measure::RestartWrites, (bench.audit.writes - writes) as f64));
        found.push((Measure::RestartMegabytes, operator.peak_megabytes()?));
    }
    for restart in (0..RESTARTS).filter(|_| widgets == LARGE) {
        let mut operator = Process::start(&mut command)?;
        found.push((Measure::EditSeconds, edit(&bench, widgets, &format!("edit {restart}")).await?));
        bench.rest(&mut operator, widgets).await?;
    }
    Ok(found.into_iter().map(|(measure, value)| Sample { subject, widgets, measure, value }).collect())
}

/// Edits Widgets from all over the fleet, at a steady rate from now on. Returns the 99th percentile
/// of the time until a Widget's ConfigMap follows.
async fn edit(bench: &Bench, widgets: usize, message: &str) -> Result<f64> {
    let maps = bench.api::<ConfigMap>();
    let now = maps.list_metadata(&ListParams::default().limit(1)).await?.metadata.resource_version;
    let mut events = pin!(maps.watch(&Default::default(), &now.unwrap_or_default()).await?);
    let send = async |n: usize| {
        sleep(EDIT_EVERY * n as u32).await;
        // A step that shares no factor with their number visits each hundredth once, in no order.
        let (name, sent) = (widget_name(n * 37 % EDITS * (widgets / EDITS)), Instant::now());
        bench
            .api::<Widget>()
            .patch(&name, &Default::default(), &Patch::Merge(json!({"spec": {"message": message}})))
            .await?;
        anyhow::Ok((name, sent))
    };
    let hear = async {
        let mut heard = HashMap::new();
        while heard.len() < EDITS {
            if let WatchEvent::Modified(map) = events.try_next().await?.context("the watch has ended")?
                && map.data.iter().any(|data| data["message"] == message)
            {
                heard.entry(map.name_any()).or_insert_with(Instant::now);
            }
        }
        anyhow::Ok(heard)
    };
    let both = async { tokio::try_join!(try_join_all((0..EDITS).map(send)), hear) };
    let (sent, heard) =
        timeout(Duration::from_secs(280), both).await.context("some edits are not followed")??;
    let mut delays = Vec::from_iter(sent.iter().map(|(name, sent)| heard[name] - *sent));
    delays.sort();
    Ok(delays[EDITS * 99 / 100 - 1].as_secs_f64())
}

/// The larger of two rises in peak memory: as the Secrets are made beside it, and at a start with them there.
pub async fn secrets(programs: &Path) -> Result<Vec<Sample>> {
    // Each is different, or a cache that held them all could pack them into next to nothing.
    let secret = |name: &str| Secret {
        metadata: build::metadata(name),
        data: Some(
            [("value".into(), ByteString(repeat_with(|| fastrand::u8(..)).take(SECRET_BYTES).collect()))]
                .into(),
        ),
        ..Secret::default()
    };
    let mut bench = Bench::start(FEW).await?;
    bench.create([secret(SECRET)].into_iter()).await?;
    let mut command = bench.command(Subject::Windvane, programs)?;
    command.env("WIDGETS_READ_SECRET", "1");
    bench.rest(&mut Process::start(&mut command)?, FEW).await?;

    let mut operator = Process::start(&mut command)?;
    bench.rest(&mut operator, FEW).await?;
    let before = operator.peak_megabytes()?;
    bench.create((0..SECRETS).map(|n| secret(&format!("other-{n}")))).await?;
    bench.rest(&mut operator, FEW).await?;
    let meanwhile = operator.peak_megabytes()?;
    drop(operator);
    let mut operator = Process::start(&mut command)?;
    bench.rest(&mut operator, FEW).await?;
    let value = meanwhile.max(operator.peak_megabytes()?) - before;
    Ok(vec![Sample { subject: Subject::Windvane, widgets: FEW, measure: Measure::SecretMegabytes, value }])
}
