//! Reading a cluster's objects, its agents and its etcd into a [`View`].

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use serde::Deserialize;
use tokio::time::sleep;
use windvane::{futures::future::join_all, jiff::Timestamp, prelude::*};
use windvane_stateful::{
    agent::{Caller, within},
    members,
    pods::PodReading,
    program,
};

use crate::{
    agent::protocol::{AGENT_PORT, CLIENT_PORT, PEER_PORT, REPORT},
    client::{self, Client},
    cluster::Cx,
    heritage::Heritage,
    objects::Objects,
    plan::{self, Data, Member, Place, Seat, View, Vitals, Volume},
    pod_health,
    rollout::Rollout,
    security::Identities,
    version::Version,
};

/// For each question. A member that is slower counts as silent, which never makes a step less safe.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_SEATS: Seat = 9;
/// Both kinds of alarm for each member, with as many again for members that have been removed.
const MAX_ALARMS: usize = 4 * MAX_SEATS as usize;

/// A cluster's pods and claims.
pub type Holdings = members::Holdings<Seat>;

/// A view, and what acting on it and reporting it need besides.
pub struct Observation {
    pub view: View,
    pub lines: BTreeMap<Seat, Line>,
    /// The oldest that answers.
    pub version: Option<Version>,
}

/// The connections to one pod.
pub struct Line {
    pub agent: Caller,
    pub etcd: Client,
}

#[derive(Default)]
struct Answers {
    report: Option<plan::Report>,
    status: Option<client::MemberStatus>,
    members: Option<Vec<client::Member>>,
}

fn place(
    held: &Holdings,
    seat: Seat,
    objects: &Objects,
    heritage: &Heritage,
    rollout: &Rollout,
    now: Timestamp,
) -> Place {
    let claim = held.claims.get(&seat);
    let volume = claim.map_or(Volume::Absent, |claim| Volume::of(claim, &heritage.storage));
    // After an outage of all, the last to come back has as long as if it alone had gone.
    let ready = held.pods.values().filter(|pod| pod.is_ready()).map(Pod::readiness_since).min();
    let patience = objects.cluster.spec.replace_after_seconds;
    let first_alike = held.pods.keys().find(|other| rollout.have_same_settings(seat, **other));
    let pod = held.pods.get(&seat).map(|pod| plan::Pod {
        is_outdated: !rollout.has_desired_settings(seat) && !rollout.is_refused(seat),
        is_refused: rollout.is_refused(seat),
        settings: first_alike.copied().unwrap_or(seat).into(),
        has_last_good_settings: rollout.has_last_good_settings(seat),
        is_ready: pod.is_ready(),
        is_running: pod.is_running(),
        is_unschedulable: pod.is_unschedulable(),
        is_ending: pod.is_deleted(),
        has_finished: pod.has_finished(),
        is_overdue: pod.is_overdue(ready.unwrap_or(now), now, patience),
        is_long_unready: pod.is_overdue(Timestamp::MIN, now, patience),
        is_node_lost: pod_health::is_node_lost(pod, now),
        fault: pod_health::fault(pod, now),
    });
    Place { volume, pod, ..Place::default() }
}

pub async fn observe(
    cx: &Cx,
    objects: &Objects<'_>,
    held: &Holdings,
    identities: &Identities,
    heritage: &Heritage,
    rollout: &Rollout<'_>,
) -> Result<Observation> {
    // By address, since DNS lags. Whoever has taken the address over lacks the certificate, or the name.
    let mut lines = BTreeMap::new();
    for (seat, address) in held.pods.iter().filter_map(|(seat, pod)| Some((*seat, pod.address()?))) {
        let host = objects.member_host(seat);
        let etcd =
            Client::new(&identities.client, &SocketAddr::new(address, CLIENT_PORT).to_string(), &host)?;
        lines.insert(seat, Line { agent: Caller::new(&identities.peer, &host, Some(address))?, etcd });
    }
    let answers = join_all(lines.iter().map(|(seat, line)| line.ask(objects.member(*seat)))).await;
    let answers = BTreeMap::from_iter(lines.keys().copied().zip(answers));

    let epochs = answers.values().filter_map(|answers| Some(answers.report.as_ref()?.epoch));
    let mut view = View { epoch: epochs.fold(cx.status(|status| status.epoch), u32::max), ..View::default() };
    let seats = held.pods.keys().chain(held.claims.keys());
    view.places =
        seats.map(|seat| (*seat, place(held, *seat, objects, heritage, rollout, cx.now()))).collect();
    let mut oldest = None;
    for (seat, Answers { report, status, members }) in answers {
        let is_current = report.as_ref().is_some_and(|report| report.epoch == view.epoch);
        let place = view.places.entry(seat).or_default();
        place.report = report;
        let Some(status) = status.filter(|_| is_current) else { continue };
        oldest = oldest.into_iter().chain(Version::parse(&status.version)).min();
        place.vitals = Some(Vitals {
            id: status.header.member_id,
            leads: status.leader == status.header.member_id,
            is_in_sync: members.is_some(),
            size: status.size,
            size_in_use: status.size_in_use,
            quota: status.quota,
        });
        if let Some(members) = members.filter(|_| view.roster.is_none()) {
            view.roster = Some(roster(objects, members)?);
            // Listing the alarms goes through the log, so it also shows that a write can be committed.
            let alarms = patiently(lines[&seat].etcd.alarms()).await;
            view.commits = alarms.is_some();
            view.alarms = alarms.unwrap_or_default();
            view.alarms.truncate(MAX_ALARMS);
        }
    }
    if let Some(leader) = view.leader() {
        for seat in Vec::from_iter(view.learners().filter(|seat| view.vitals(*seat).is_some())) {
            let follows = patiently(lines[&seat].follows(&lines[&leader])).await == Some(true);
            view.places
                .entry(seat)
                .or_default()
                .vitals
                .iter_mut()
                .for_each(|vitals| vitals.is_in_sync = follows);
        }
    }
    // It costs more to ask, and matters only if some data is gone or the cluster has yet to form.
    let is_short = view.places.values().any(Place::is_gone)
        || view.places.len() < usize::from(cx.status(|status| status.replicas));
    if view.roster.is_none() && (is_short || cx.status(|status| status.epoch == 0)) {
        let survivors = view.places.iter_mut().filter(|(_, place)| place.data() == Some(Data::Present));
        join_all(survivors.map(|(seat, place)| lines[seat].ask_survivor(objects, *seat, place))).await;
    }
    Ok(Observation { view, lines, version: oldest })
}

impl Line {
    async fn ask(&self, name: String) -> Answers {
        let Some(report) = self.report(&name, "").await else { return Answers::default() };
        let (status, members) = match report.data {
            Data::Present => tokio::join!(patiently(self.etcd.status()), patiently(self.etcd.members())),
            _ => (None, None),
        };
        Answers { report: Some(report), status, members }
    }

    async fn report(&self, name: &str, query: &str) -> Option<plan::Report> {
        let report: plan::Report = patiently(self.agent.get(AGENT_PORT, &format!("{REPORT}{query}"))).await?;
        Some(report.bounded()).filter(|report| report.name == name)
    }

    /// Whether a learner applies what is committed now. etcd's own test for a promotion, that it has
    /// nine tenths of the log, is also passed by one that has long been cut off.
    async fn follows(&self, leader: &Self) -> Result<bool> {
        leader.etcd.alarms().await?;
        let mark = leader.etcd.status().await?.applied;
        for _ in 0..5 {
            if self.etcd.status().await?.applied >= mark {
                return Ok(true);
            }
            sleep(Duration::from_millis(50)).await;
        }
        Ok(false)
    }

    async fn ask_survivor(&self, objects: &Objects<'_>, seat: Seat, place: &mut Place) {
        /// As etcd tells a member that joins, which it does with no quorum too.
        #[derive(Deserialize)]
        struct Peer {
            #[serde(rename = "peerURLs")]
            urls: Vec<String>,
            #[serde(rename = "isLearner", default)]
            is_learner: bool,
        }

        let peers = patiently(self.agent.get::<Option<Vec<Peer>>>(PEER_PORT, "/members")).await;
        place.voters = peers.and_then(|peers| {
            let voters = peers.into_iter().flatten().filter(|peer| !peer.is_learner);
            voters.map(|peer| seat_at(objects, &peer.urls)).collect::<Option<BTreeSet<Seat>>>()
        });
        let again = self.report(&objects.member(seat), "?revision").await;
        if let Some((report, again)) =
            place.report.as_mut().zip(again).filter(|(one, other)| one.nonce == other.nonce)
        {
            report.revision = again.revision;
        }
    }
}

async fn patiently<T>(question: impl Future<Output = Result<T>>) -> Option<T> {
    within(PATIENCE, question)
        .await
        .inspect_err(|error| windvane::tracing::debug!("a member is silent: {error}"))
        .ok()
}

fn roster(objects: &Objects, members: Vec<client::Member>) -> Result<BTreeMap<Seat, Member>> {
    let seated = |member: client::Member| {
        let seat = seat_at(objects, &member.peer_urls).ok_or_else(|| {
            let why = format!(
                "member {:x} at {} was added by hand: remove it",
                member.id,
                program::shortened(&member.peer_urls.join(","))
            );
            Error::failed(why).with_reason("ForeignMember")
        })?;
        Ok((seat, Member { id: member.id, votes: !member.is_learner, has_started: !member.name.is_empty() }))
    };
    members.into_iter().map(seated).collect()
}

fn seat_at(objects: &Objects, peer_urls: &[String]) -> Option<Seat> {
    (0..MAX_SEATS).find(|seat| peer_urls == [objects.peer_url(*seat)])
}
