//! The clients that write all along.
//!
//! Each node has two, in that node's network, so a partition leaves them on its side. One writes through the Service,
//! and the other straight to the node's own members. One more writes through the Service from outside the nodes.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use stateful_rig::{Inside, Lab, NODES};
use tokio::time::{sleep, timeout};
use windvane::{futures::future::BoxFuture, prelude::*};

use crate::{Database, history::Ack};

const PACE: Duration = Duration::from_millis(400);
const AFTER_A_FAILURE: Duration = Duration::from_millis(700);
const TO_CONNECT: Duration = Duration::from_secs(2);
const TO_WRITE: Duration = Duration::from_secs(5);

/// Opens connections to a database.
pub trait Connector: Send + Sync {
    /// `address` is that of the Service or of a pod.
    fn connect(&self, address: IpAddr) -> BoxFuture<'_, Result<Box<dyn Session>>>;
}

/// One connection.
pub trait Session: Send {
    /// Stores a new key, and returns a name for the primary that has acknowledged it.
    fn write<'a>(&'a mut self, key: &'a str) -> BoxFuture<'a, Result<String>>;
}

#[derive(Clone, Copy)]
enum Target {
    Service,
    MembersOn(&'static str),
}

struct Shared {
    connector: Arc<dyn Connector>,
    service: IpAddr,
    /// The members' addresses, each with its node.
    members: Mutex<Vec<(String, IpAddr)>>,
    keys: AtomicU64,
    acks: Mutex<Vec<Ack>>,
    last_ack_outside: Mutex<Instant>,
}

pub struct Clients {
    shared: Arc<Shared>,
    on_nodes: Mutex<BTreeMap<&'static str, Inside>>,
    _outside: Inside,
}

impl Clients {
    pub async fn start(lab: &Lab, database: &Database) -> Self {
        let service = lab.exists::<Service>(&database.service).await.spec.unwrap();
        let shared = Arc::new(Shared {
            connector: database.connector.clone(),
            service: service.cluster_ip.unwrap().parse().unwrap(),
            members: Mutex::default(),
            keys: AtomicU64::new(0),
            acks: Mutex::default(),
            last_ack_outside: Mutex::new(Instant::now()),
        });
        let outside = Inside::new(lab);
        outside.spawn(keep_writing(shared.clone(), Target::Service, true));
        let clients = Self { shared, on_nodes: Mutex::default(), _outside: outside };
        for node in NODES {
            clients.start_on(lab, node);
        }
        clients
    }

    /// A node has a new network each time it starts.
    pub fn start_on(&self, lab: &Lab, node: &'static str) {
        let runtime = Inside::on_node(lab, node);
        for target in [Target::Service, Target::MembersOn(node)] {
            runtime.spawn(keep_writing(self.shared.clone(), target, false));
        }
        self.on_nodes.lock().unwrap().insert(node, runtime);
    }

    pub fn stop_on(&self, node: &str) {
        self.on_nodes.lock().unwrap().remove(node);
    }

    pub fn set_members(&self, members: Vec<(String, IpAddr)>) {
        *self.shared.members.lock().unwrap() = members;
    }

    pub fn acks(&self) -> Vec<Ack> {
        self.shared.acks.lock().unwrap().clone()
    }

    /// When any client last had a write acknowledged.
    pub fn last_ack(&self) -> Instant {
        let latest = self.shared.acks.lock().unwrap().last().map(|ack| ack.answered);
        latest.unwrap_or_else(|| self.last_ack_outside())
    }

    /// When the client outside the nodes last had a write acknowledged.
    pub fn last_ack_outside(&self) -> Instant {
        *self.shared.last_ack_outside.lock().unwrap()
    }
}

impl Shared {
    fn address(&self, target: Target) -> Option<IpAddr> {
        let Target::MembersOn(node) = target else { return Some(self.service) };
        let members = self.members.lock().unwrap();
        fastrand::choice(Vec::from_iter(
            members.iter().filter(|(on, _)| on == node).map(|(_, address)| *address),
        ))
    }
}

async fn keep_writing(shared: Arc<Shared>, target: Target, is_outside: bool) {
    loop {
        if let Some(address) = shared.address(target)
            && let Ok(Ok(mut session)) = timeout(TO_CONNECT, shared.connector.connect(address)).await
        {
            loop {
                let key = format!("k{}", shared.keys.fetch_add(1, Ordering::Relaxed));
                let sent = Instant::now();
                let Ok(Ok(primary)) = timeout(TO_WRITE, session.write(&key)).await else { break };
                shared.acks.lock().unwrap().push(Ack { key, primary, sent, answered: Instant::now() });
                if is_outside {
                    *shared.last_ack_outside.lock().unwrap() = Instant::now();
                }
                sleep(PACE).await;
            }
        }
        // A client that has chosen a replica on purpose is in no hurry.
        sleep(if matches!(target, Target::Service) { AFTER_A_FAILURE } else { AFTER_A_FAILURE * 4 }).await;
    }
}
