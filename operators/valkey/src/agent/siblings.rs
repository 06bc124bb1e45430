//! Polling the other members of the shard, each in a task of its own, so that a silent one delays no decision.

use std::{collections::BTreeMap, convert::Infallible, net::IpAddr, time::Instant};

use tokio::{net::TcpStream, sync::watch, task::JoinHandle, time::sleep};
use windvane::{Error, Result, prelude::Duration};
use windvane_stateful::{agent::within, certificates::Identity};

use super::{
    ROUND,
    config::{PORT, SECRET_FOLDER, Secrets},
    decide::Sibling,
};
use crate::{
    client::{Client, cluster},
    plan::{Id, Node},
};

const TIMEOUT: Duration = Duration::from_secs(3);

pub struct Siblings {
    started: Instant,
    own_address: IpAddr,
    pollers: BTreeMap<Id, Poller>,
}

struct Poller {
    address: IpAddr,
    answer: watch::Receiver<Option<Sibling>>,
    task: JoinHandle<Infallible>,
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Siblings {
    pub fn new(started: Instant, own_address: IpAddr) -> Self {
        Self { started, own_address, pollers: BTreeMap::new() }
    }

    /// Polls the siblings that `node` knows from now on, and returns the latest answer of each.
    pub fn answers(&mut self, node: &Node) -> BTreeMap<Id, Sibling> {
        let addresses =
            BTreeMap::from_iter(node.siblings().filter_map(|(id, peer)| Some((id, peer.address?))));
        self.pollers.retain(|id, poller| addresses.get(id) == Some(&poller.address));
        for (id, address) in addresses {
            if !self.pollers.contains_key(id) {
                let (sender, answer) = watch::channel(None);
                let task = tokio::spawn(poll(id.clone(), address, self.own_address, self.started, sender));
                self.pollers.insert(id.clone(), Poller { address, answer, task });
            }
        }
        let latest = |(id, poller): (&Id, &Poller)| Some((id.clone(), poller.answer.borrow().clone()?));
        self.pollers.iter().filter_map(latest).collect()
    }

    pub async fn connect(&self, id: &Id) -> Result<Client> {
        let poller = self.pollers.get(id).ok_or_else(|| Error::failed("the sibling has no address"))?;
        within(TIMEOUT, connect(id, poller.address)).await
    }
}

async fn poll(
    id: Id,
    address: IpAddr,
    own_address: IpAddr,
    started: Instant,
    answers: watch::Sender<Option<Sibling>>,
) -> Infallible {
    loop {
        if let Ok(client) = within(TIMEOUT, connect(&id, address)).await {
            while let Ok(answer) = within(TIMEOUT, client.as_sibling(own_address, started.elapsed())).await {
                answers.send_replace(Some(answer));
                sleep(ROUND).await;
            }
        }
        sleep(ROUND).await;
    }
}

async fn connect(id: &Id, address: IpAddr) -> Result<Client> {
    let tls = Identity::from_folder(SECRET_FOLDER, "")?.client()?.into();
    let stream = TcpStream::connect((address, PORT)).await?;
    // All members share one certificate, which has this name.
    let client = Client::secure(stream, tls, "localhost", &Secrets::read()?.admin_password).await?;
    if client.ask::<Id>(&cluster("MYID")).await? != *id {
        return Err(Error::failed("another node has the sibling's address"));
    }
    Ok(client)
}
