//! Reading a cluster's objects and its nodes into a [`View`].

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use parking_lot::Mutex;
use tokio::net::TcpStream;
use windvane::{futures::future::join_all, jiff::Timestamp, prelude::*};
use windvane_stateful::{
    agent::{Caller, within},
    members,
    pods::PodReading,
};

use crate::{
    agent::{
        api::{LeaseToken, REPORT_PATH, Report},
        config::{AGENT_PORT, PORT},
    },
    client::{Client, Statement},
    cluster::Cx,
    objects::{Objects, seat_at},
    plan::{self, Place, Seat, View, Volume},
    pod_status::{self, Exit},
    security::Login,
};

/// A member that is slower counts as silent.
const PATIENCE: Duration = Duration::from_secs(3);
/// For the agent, after its Valkey has answered.
const AGENT_PATIENCE: Duration = Duration::from_secs(2);
const BLIND: Duration = Duration::from_secs(60);

/// A cluster's pods and claims.
pub type Holdings = members::Holdings<Seat>;

/// A view, and what acting on it and reporting it need besides.
#[derive(Default)]
pub struct Observation {
    pub view: View,
    pub clients: BTreeMap<Seat, Client>,
    /// The agents that have answered, each with the token that renews its lease.
    pub agents: BTreeMap<Seat, (Caller, LeaseToken)>,
    /// Why a member, or its agent, did not answer.
    pub troubles: BTreeMap<Seat, String>,
    pub versions: Vec<String>,
    /// When the latest migration failed, and why.
    pub setback: Option<(i64, String)>,
}

enum Answer {
    Given(Client, Box<Statement>),
    Refused(Error),
    None(Error),
}

fn place(held: &Holdings, seat: Seat, objects: &Objects, now: Timestamp, last_return: Timestamp) -> Place {
    let spec = &objects.cluster.spec;
    let storage = spec.storage.as_ref().map(|storage| storage.no_less_than(held.claims.values()));
    let claim = held.claims.get(&seat).zip(storage);

    let seconds = |since: Timestamp| u64::try_from(now.as_second() - since.as_second()).unwrap_or(0);
    let pod = held.pods.get(&seat).map(|pod| plan::Pod {
        address: pod.address(),
        host: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default(),
        is_outdated: objects.is_outdated(pod),
        is_running: pod.is_running(),
        is_node_lost: pod_status::is_node_lost(pod),
        is_unschedulable: pod.is_unschedulable() && !pod_status::lacks_resources(pod),
        is_ending: pod.is_deleted(),
        has_finished: pod.has_finished(),
        has_crashed: pod_status::last_exit(pod) == Some(Exit::Failed),
        was_never_ready: pod_status::was_never_ready(pod),
        unready_for: (!pod.is_ready()).then(|| seconds(pod.readiness_since())),
        is_overdue: pod.is_overdue(last_return, now, spec.replace_after_seconds),
    });
    let volume = claim.map_or(Volume::Absent, |(claim, storage)| Volume::of(claim, &storage));
    Place { volume, pod, ..Place::default() }
}

/// When a member of each cluster last came back, by the cluster's UID. After an outage of many, the last to
/// return has as long as if it alone had gone. To forget this only makes the wait longer.
#[derive(Default)]
pub struct Returns(Mutex<HashMap<String, Return>>);

struct Return {
    at: Timestamp,
    answering: usize,
    looked: Timestamp,
}

impl Returns {
    fn note(&self, uid: String, answering: usize, now: Timestamp) -> Timestamp {
        let mut all = self.0.lock();
        // Anything may have happened while nobody looked.
        all.retain(|_, last| now.duration_since(last.looked).unsigned_abs() < BLIND);
        let at = all.get(&uid).filter(|last| answering <= last.answering).map_or(now, |last| last.at);
        all.insert(uid, Return { at, answering, looked: now });
        at
    }
}

pub async fn observe(
    cx: &Cx,
    objects: &Objects<'_>,
    held: &Holdings,
    login: &Login,
    returns: &Returns,
) -> Observation {
    let staying = held.pods.iter().filter(|(_, pod)| !pod.is_deleted());
    let asked = Vec::from_iter(staying.filter_map(|(seat, pod)| Some((*seat, pod.address()?))));
    let ask_both = async |(seat, address): &(Seat, IpAddr)| {
        let answer = ask(objects, login, *seat, *address).await;
        let report = match &answer {
            Answer::Given(_, statement) if statement.node.me.has_fencing => {
                Some(ask_agent(objects, login, *seat, *address).await)
            }
            _ => None,
        };
        (answer, report)
    };
    let answers = join_all(asked.iter().map(ask_both)).await;
    let answering = answers.iter().filter(|(answer, _)| matches!(answer, Answer::Given(..))).count();
    let last_return = returns.note(objects.cluster.uid().unwrap_or_default(), answering, cx.now());

    let mut seen = Observation::default();
    let seats = held.pods.keys().chain(held.claims.keys());
    seen.view.places =
        seats.map(|seat| (*seat, place(held, *seat, objects, cx.now(), last_return))).collect();
    for ((seat, _), (answer, report)) in asked.into_iter().zip(answers) {
        let place = seen.view.places.entry(seat).or_default();
        place.is_busy = matches!(answer, Answer::Refused(_));
        match answer {
            Answer::Given(client, statement) => {
                place.node = Some(statement.node);
                seen.clients.insert(seat, client);
                seen.versions.push(statement.version);
                seen.setback = seen.setback.take().max(statement.setback);
            }
            Answer::Refused(why) | Answer::None(why) => drop(seen.troubles.insert(seat, why.to_string())),
        }
        match (report, &mut place.node) {
            (Some(Ok((caller, report))), Some(node)) => {
                node.is_volume_full |= report.is_volume_full;
                seen.agents.insert(seat, (caller, report.token));
            }
            (Some(Err(why)), _) => {
                seen.troubles.insert(seat, format!("its agent does not answer on port {AGENT_PORT}: {why}"));
            }
            _ => {}
        }
    }
    // Retained volumes tell of a cluster that this object has never seen.
    let has_keys = seen.view.nodes().any(|(_, node)| node.keys > 0);
    seen.view.has_formed = has_keys || cx.status(|status| status.formed);
    seen
}

/// By address, since DNS lags.
async fn ask(objects: &Objects<'_>, login: &Login, seat: Seat, address: IpAddr) -> Answer {
    let stream = match within(PATIENCE, async { Ok(TcpStream::connect((address, PORT)).await?) }).await {
        Ok(stream) => stream,
        Err(error) => return Answer::None(error),
    };
    // From here on it is alive, though it may have too many clients to take another.
    let answer = within(PATIENCE, async {
        let client =
            Client::secure(stream, login.tls.clone(), &objects.member_host(seat), &login.password).await?;
        let mut statement = client.statement(seat.shard, seat_at).await?;
        if statement.node.me.seat != Some(seat) {
            return Ok(Answer::None(Error::failed("another member has its address")));
        }
        if seat.shard >= objects.cluster.spec.shards && statement.node.is_primary() {
            statement.node.memory.keys_by_slot = client.keys_by_slot().await?;
        }
        if statement.node.is_primary() && !statement.node.me.slots.is_empty() {
            statement.node.write_refusal = client.write_refusal().await?;
        }
        statement.node.is_volume_full = statement.node.has_disk_error;
        statement.node.is_guarded = statement.settings != objects.unguarded();
        Ok(Answer::Given(client, statement.into()))
    });
    answer.await.unwrap_or_else(Answer::Refused)
}

async fn ask_agent(
    objects: &Objects<'_>,
    login: &Login,
    seat: Seat,
    address: IpAddr,
) -> Result<(Caller, Report)> {
    let caller = Caller::new(&login.identity, &objects.member_host(seat), Some(address))?;
    let report = within(AGENT_PATIENCE, caller.get(AGENT_PORT, REPORT_PATH)).await?;
    Ok((caller, report))
}
