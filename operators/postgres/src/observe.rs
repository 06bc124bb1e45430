//! Reading a cluster's objects and its agents into a [`View`].

use std::collections::BTreeMap;

use tokio::time::timeout;
use windvane::{futures::future::join_all, prelude::*};
use windvane_stateful::{
    agent::Caller, certificates::Identity, members, pods::PodReading, store::Location, volume::ClaimState,
};

use crate::{
    agent::protocol::{AGENT_PORT, REPORT},
    cluster::Cx,
    ledger::{Phase, Seat},
    objects::Objects,
    plan::{self, Closed, Place, Report, View},
    record::Record,
};

/// An agent that is slower counts as silent, which never makes a step less safe.
const PATIENCE: Duration = Duration::from_millis(1000);
/// While a failover is under way, each pass would otherwise wait for the one that is lost.
const HASTE: Duration = Duration::from_millis(150);
const FAILOVER: Duration = Duration::from_secs(3);
const MAX_MESSAGE: usize = 2048;

/// A cluster's pods and claims.
pub type Holdings = members::Holdings<Seat>;

pub struct Observation {
    pub view: View,
    /// Those that have answered.
    pub agents: BTreeMap<Seat, Caller>,
}

pub async fn observe(
    cx: &Cx,
    objects: &Objects<'_>,
    held: &Holdings,
    record: &Record,
    identity: &Identity,
    origin: Option<&Location>,
) -> Result<Observation> {
    let age = cx.now().duration_since(record.since).unsigned_abs();
    let mut view = View {
        ledger: record.ledger.clone(),
        age,
        last_seen: Some(record.last_seen).filter(|position| *position > 0),
        shares_archive: record.is_restored_copy && objects.archive.is_some() && record.founded().is_some(),
        ..View::default()
    };
    let storage = objects.wanted.storage.no_less_than(held.claims.values());
    for (seat, claim) in &held.claims {
        view.places.entry(*seat).or_default().volume = ClaimState::of(claim, &storage);
    }
    let mut agents = BTreeMap::new();
    for (seat, pod) in &held.pods {
        view.places.entry(*seat).or_default().pod = Some(plan::Pod {
            is_ready: pod.is_ready(),
            is_running: pod.is_running(),
            is_outdated: objects.is_outdated(pod, origin),
            is_ending: pod.is_deleted(),
            has_finished: pod.has_finished(),
            is_unwelcome: is_unwelcome(cx, pod).await,
        });
        // By address, since DNS lags.
        if let Some(address) = pod.address() {
            agents.insert(*seat, Caller::new(identity, &objects.pod_host(*seat), Some(address))?);
        }
    }

    let is_urgent = |seat: Seat| {
        let ledger = record.ledger.as_ref().filter(|_| age < FAILOVER);
        ledger.is_some_and(|ledger| {
            ledger.phase == Phase::Electing { heir: None } && ledger.primary.seat == seat
        }) || ledger.is_some() && record.deposed == Some(seat)
    };
    let ask = async |(seat, agent): (&Seat, &Caller)| {
        let report =
            timeout(if is_urgent(*seat) { HASTE } else { PATIENCE }, agent.get::<Report>(AGENT_PORT, REPORT))
                .await;
        // Another of this cluster may have taken the address over.
        report.ok()?.ok().filter(|report| report.holder.seat == *seat)
    };
    for report in join_all(Vec::from_iter(agents.iter().map(ask))).await.into_iter().flatten() {
        let place: &mut Place = view.places.entry(report.holder.seat).or_default();
        place.report = Some(shorten_messages(report));
    }
    agents.retain(|seat, _| view.place(*seat).report.is_some());
    Ok(Observation { view, agents })
}

/// A tenant chooses the agent's image, and these texts go into the status, events and the operator's log.
fn shorten_messages(mut report: Report) -> Report {
    let mut texts = vec![report.refusal.as_mut(), report.trouble.as_mut()];
    texts.push(report.catalog.as_mut().and_then(|catalog| catalog.as_mut().err()));
    texts.push(report.restored.as_mut().map(|restored| &mut restored.archive_uid));
    if let Some(Closed::Collations(indexes) | Closed::Reindexing(indexes)) = &mut report.closed {
        texts.push(Some(indexes));
    }
    if let Some(archive) = &mut report.archive {
        texts.extend([archive.wal_trouble.as_mut(), archive.backup_trouble.as_mut()]);
        texts.push(archive.conflict.as_mut().map(|conflict| &mut conflict.file));
    }
    for text in texts.into_iter().flatten() {
        text.truncate(text.floor_char_boundary(MAX_MESSAGE));
    }
    report
}

async fn is_unwelcome(cx: &Cx, pod: &Pod) -> bool {
    const TAINTS: [&str; 2] = ["node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"];
    let Some(name) = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()) else { return false };
    let spec = cx.get::<Node>(name).await.ok().flatten().and_then(|node| node.spec).unwrap_or_default();
    spec.unschedulable == Some(true)
        || spec.taints.iter().flatten().any(|taint| TAINTS.contains(&&*taint.key))
}
