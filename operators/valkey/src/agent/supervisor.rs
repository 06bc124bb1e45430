//! The agent's main loop for one Valkey process: observe, [`decide`], log, and carry out.

use std::{collections::BTreeMap, io, time::Instant};

use redis::cmd;
use tokio::{
    net::UnixStream,
    task::{JoinHandle, spawn_blocking},
    time::sleep,
};
use windvane::{
    Result,
    tracing::{info, warn},
};
use windvane_stateful::agent::within;

use super::{
    Options, ROUND,
    api::Shared,
    config::{self, SECRET_FOLDER, SOCKET, Secrets},
    decide::{Action, AgentState, Decision, Observed, Sibling, Space, Stored, decide, has_saved_everything},
    siblings::Siblings,
    volume::Volume,
};
use crate::{
    client::{Client, cluster},
    objects::seat_at,
    plan::{Id, Link, Node},
};

/// Valkey must be started again under a new id.
pub struct RestartAsNewNode;

pub struct Supervisor<'a> {
    options: &'a Options,
    shared: &'a Shared,
    volume: &'a Volume,
    /// The credentials that Valkey knows, which lag behind the Secret.
    secrets: Secrets,
    /// It is kept open, so that a primary with too many clients can still be fenced.
    client: Option<Client>,
    siblings: Siblings,
    state: AgentState,
    space: Option<Space>,
    /// The volume is written on another thread, so that a slow disk does not delay a fence.
    volume_update: Option<JoinHandle<io::Result<Option<Space>>>>,
    last_seen: Option<Node>,
    last_logged: String,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        options: &'a Options,
        shared: &'a Shared,
        volume: &'a Volume,
        secrets: Secrets,
        stored: Stored,
    ) -> Result<Self> {
        Ok(Self {
            options,
            shared,
            volume,
            secrets,
            client: None,
            siblings: Siblings::new(shared.started, options.address),
            state: AgentState::new(stored),
            space: volume.space()?,
            volume_update: None,
            last_seen: None,
            last_logged: String::new(),
        })
    }

    pub async fn run(&mut self) -> RestartAsNewNode {
        let mut last_error = String::new();
        loop {
            match self.round().await {
                Ok(Some(restart)) => return restart,
                Ok(None) => last_error.clear(),
                // Valkey refuses connections while it starts, and commands while it loads its data.
                Err(error) if self.last_seen.is_some() && error.to_string() != last_error => {
                    warn!(%error, "cannot supervise Valkey");
                    last_error = error.to_string();
                }
                Err(_) => {}
            }
            self.update_volume().await;
            sleep(if self.last_seen.is_some() { ROUND } else { ROUND / 5 }).await;
        }
    }

    /// Waits for the last write to the volume. After an orderly shutdown, it records that no replica has more.
    pub async fn finish(mut self, has_shut_down: bool) -> Result<()> {
        if let Some(update) = self.volume_update.take() {
            let _ = update.await;
        }
        if has_shut_down && self.last_seen.as_ref().is_some_and(has_saved_everything) {
            info!("the primary has shut down with all its writes saved, so it resumes at its next start");
            self.state.stored.in_sync.clear();
            self.volume.store(&self.state.stored)?;
        }
        Ok(())
    }

    async fn round(&mut self) -> Result<Option<RestartAsNewNode>> {
        let client = match self.client.take() {
            Some(client) => client,
            None => Client::over(UnixStream::connect(SOCKET).await?, &self.secrets.admin_password).await?,
        };
        let node = client.statement(self.options.shard, seat_at).await?.node;
        self.client = Some(client.clone());
        let siblings = self.siblings.answers(&node);
        let leased_at = self.shared.status.lock().leased_at;
        let now = self.shared.started.elapsed();
        let observed = Observed { now, node: &node, siblings: &siblings, leased_at, space: self.space };
        let decision = decide(&mut self.state, &observed);
        self.log(&observed, &decision);
        self.publish(&node, &decision);
        self.last_seen = Some(node.clone());

        if node.is_fenced != decision.fence.is_some() {
            client.configure(config::write_guard(self.options, decision.fence.is_some())).await?;
        }
        let priority = config::replica_priority(decision.behind);
        if priority != config::replica_priority(node.behind) {
            client.configure(("replica-priority", priority)).await?;
        }
        match &decision.action {
            None => {}
            Some(Action::RestartAsNewNode) => return Ok(Some(RestartAsNewNode)),
            Some(Action::Open) => client.open(self.options.shard).await?,
            Some(Action::Elect) => client.tell(cluster("FAILOVER").arg("FORCE")).await?,
            Some(Action::Yield(id)) => {
                let replica = self.siblings.connect(id).await?;
                within(ROUND * 4, replica.tell(cluster("FAILOVER").arg("FORCE"))).await?;
            }
            Some(Action::Compact) => client.tell(&cmd("BGREWRITEAOF")).await?,
        }
        self.reload_secrets(&client)
            .await
            .map_err(|error| error.context("the changed Secret is not in use yet"))?;
        Ok(None)
    }

    /// Logs each action, and each change of the standing decisions, with the inputs.
    fn log(&mut self, observed: &Observed, decision: &Decision) {
        let node = observed.node;
        let standing = format!(
            "primary={} fence={:?} promotable={} volume_full={} in_sync={:?}",
            node.is_primary(),
            decision.fence,
            decision.behind.is_some(),
            decision.is_volume_full,
            self.state.stored.in_sync
        );
        if decision.action.is_none() && standing == self.last_logged {
            return;
        }
        let silence = BTreeMap::from_iter(node.peers.iter().map(|(id, peer)| (id, peer.silent_for)));
        let siblings: &BTreeMap<Id, Sibling> = observed.siblings;
        info!(
            action = ?decision.action, behind = ?decision.behind, now = ?observed.now, leased_at = ?observed.leased_at,
            node = %node.summary(), ?siblings, ?silence, space = ?observed.space,
            "decided: {standing}"
        );
        self.last_logged = standing;
    }

    fn publish(&self, node: &Node, decision: &Decision) {
        let has_role = if node.is_primary() { decision.fence.is_none() } else { node.link == Link::Up };
        let mut status = self.shared.status.lock();
        status.ready_at = (node.is_up && node.is_open && has_role).then(Instant::now);
        status.is_volume_full = decision.is_volume_full;
    }

    async fn update_volume(&mut self) {
        if let Some(update) = self.volume_update.take_if(|update| update.is_finished()) {
            match update.await.map_err(io::Error::from).flatten() {
                Ok(space) => self.space = space,
                Err(error) => {
                    warn!(%error, "cannot write to the volume");
                    // The next update then deletes the reserve, and the primary is fenced until an update succeeds.
                    self.space = self.space.map(|space| Space { free: 0, ..space });
                }
            }
        }
        if self.volume_update.is_none() {
            let volume = self.volume.clone();
            let stored = self.state.stored.clone();
            let is_full = self.shared.status.lock().is_volume_full;
            self.volume_update = Some(spawn_blocking(move || volume.update(&stored, is_full)));
        }
    }

    /// Hands renewed certificates and changed passwords to Valkey.
    async fn reload_secrets(&mut self, client: &Client) -> Result<()> {
        let latest = Secrets::read()?;
        if latest == self.secrets {
            return Ok(());
        }
        // Setting one file reads them all again.
        let certificate = format!("{SECRET_FOLDER}/tls.crt");
        client.configure(&["tls-cert-file", &certificate, "primaryauth", &latest.admin_password]).await?;

        // Among them are the users of the shards that have given slots to this one.
        let mut users: Vec<String> = client.ask(cmd("ACL").arg("USERS")).await?;
        // The agent's own user comes last, so that an attempt that fails can be repeated.
        users.sort_by_key(|user| user == config::ADMIN);
        for user in users {
            let password = if user == "default" { &latest.password } else { &latest.admin_password };
            client.tell(cmd("ACL").arg(&["SETUSER", &user, "resetpass", &format!(">{password}")])).await?;
        }
        self.secrets = latest;
        Ok(())
    }
}
