//! Carrying out one step. Each is safe to repeat, and to be cut off.

use redis::cmd;
use tokio::time::sleep;
use windvane::{
    futures::future::{join_all, try_join_all},
    prelude::*,
    tracing::{debug, info},
};
use windvane_stateful::agent::within;

use crate::{
    agent::api::LEASE_PATH,
    agent::config::{ADMIN, AGENT_PORT, BUS_PORT, PEER_RIGHTS, PORT, replicator},
    client::{Client, GUARDS, cluster},
    cluster::Cx,
    decision_log, history,
    objects::Objects,
    observe::{Holdings, Observation},
    plan::{self, Id, Move, Seat, Step},
    security::Login,
};

/// Valkey gives up a handover after five seconds.
const HANDOVER_CHECKS: usize = 60;
const KEYS_AT_ONCE: usize = 100;
/// A slot with more keys is finished over several reconciles, so that a server cannot hold one up for ever.
const BATCHES_AT_ONCE: usize = 100;
const LEASE_TIMEOUT: Duration = Duration::from_secs(1);
const MIGRATE_MILLISECONDS: u32 = 20_000;

pub struct Actor<'a> {
    pub cx: &'a Cx,
    pub objects: &'a Objects<'a>,
    pub held: &'a Holdings,
    pub seen: &'a Observation,
    pub login: &'a Login,
}

impl Actor<'_> {
    /// Records which members are stale, and only then lets the primaries go on without those members.
    pub async fn renew_leases(&self, step: &Step) -> Result<()> {
        let view = &self.seen.view;
        let record = plan::stale_record(view, step);
        if record != view.stale {
            let changed =
                view.shards().into_iter().filter(|shard| record.get(shard) != view.stale.get(shard));
            let members = decision_log::members(self.objects, view, &Vec::from_iter(changed));
            info!(before = ?view.stale, after = ?record, members, "recording which members are stale");
            history::record_stale_members(self.cx, self.objects.cluster, record).await?;
        }
        let renew = async |seat: Seat| {
            let Some((agent, token)) = self.seen.agents.get(&seat) else { return };
            if let Err(error) = within(LEASE_TIMEOUT, agent.send::<()>(AGENT_PORT, LEASE_PATH, token)).await {
                debug!(%error, member = self.objects.member(seat), "cannot renew the lease");
            }
        };
        join_all(plan::lease_holders(view).into_iter().map(renew)).await;
        Ok(())
    }

    pub async fn take(&self, step: &Step) -> Result<()> {
        let Self { cx, held, .. } = *self;
        let pod = |seat| held.pods.get(seat).ok_or_else(unplanned);
        if matches!(step, Step::Retire(_) | Step::DeleteVolume(_) | Step::Assign(_) | Step::Forget(_)) {
            // None may rest on an old spec or status.
            cx.checkpoint().await?;
        }
        let may_lose_keys = matches!(step, Step::Retire(_) | Step::DeleteVolume(_) | Step::AbandonPod(_))
            || matches!(step, Step::Assign(_) | Step::Forget(_) | Step::TakeOver(_));
        if may_lose_keys {
            // These rest on the state of the pods and PVCs. A delete alone does not read its own target again.
            cx.confirm().await?;
        }
        match step {
            Step::DeletePod(seat) => cx.delete(pod(seat)?).await,
            Step::AbandonPod(seat) => cx.delete(pod(seat)?).forced().await,
            Step::DeleteVolume(seat) => cx.delete(held.claims.get(seat).ok_or_else(unplanned)?).await,
            Step::Retire(seats) => {
                for seat in seats {
                    // The claim first, or it would be given a new pod.
                    if let Some(claim) = held.claims.get(seat) {
                        cx.delete(claim).await?;
                    }
                    if let Some(pod) = held.pods.get(seat) {
                        cx.delete(pod).await?;
                    }
                }
                Ok(())
            }
            // Valkey refuses much for a moment after any change, so a refusal is a reason to wait.
            _ => self.command(step).await.map_err(Error::waiting),
        }
    }

    async fn command(&self, step: &Step) -> Result<()> {
        match step {
            Step::Meet(pairs) => try_join_all(pairs.iter().map(|pair| self.meet(*pair))).await.map(drop),
            Step::Open(seat) => self.client(*seat)?.open(seat.shard).await,
            Step::Follow(seat, head) => {
                self.client(*seat)?.tell(cluster("REPLICATE").arg(self.id(*head)?)).await
            }
            Step::Assign(grants) => {
                for (seat, slots) in grants {
                    // Or a former owner that turned up would win them back.
                    self.client(*seat)?.tell(&cluster("BUMPEPOCH")).await?;
                    self.client(*seat)?.tell(cluster("ADDSLOTSRANGE").arg(slots.bounds())).await?;
                }
                Ok(())
            }
            Step::TakeOver(seat) => self.take_over(*seat).await,
            Step::HandOverTo(seat) => self.hand_over(*seat).await,
            Step::Forget(id) => {
                let mindful = self.seen.view.nodes().filter(|(_, node)| node.peers.contains_key(id));
                for (seat, _) in mindful {
                    self.client(seat)?.tell(cluster("FORGET").arg(id)).await?;
                }
                Ok(())
            }
            Step::Move(moves) => {
                for it in moves {
                    self.start(it).await?;
                }
                Ok(())
            }
            Step::Relax(seat) => {
                self.client(*seat)?.tell(cmd("CONFIG").arg("SET").arg(self.objects.unguarded())).await
            }
            Step::Finish { slot, from, to } => self.finish(*slot, *from, *to).await,
            Step::Close { slot, at } => {
                self.client(*at)?.tell(cluster("SETSLOT").arg(slot).arg("STABLE")).await
            }
            _ => Ok(()),
        }
    }

    async fn meet(&self, (seat, other): (Seat, Seat)) -> Result<()> {
        self.client(seat)?.tell(cluster("MEET").arg(self.address(other)?).arg(PORT).arg(BUS_PORT)).await
    }

    /// The observation is some seconds old. If the old primary is back by now, its agent is about to lift its fence.
    async fn take_over(&self, seat: Seat) -> Result<()> {
        let client = self.client(seat)?;
        let is_suspect = |node: &plan::Node| node.primary().is_some_and(|(_, primary)| primary.is_suspect);
        let was_suspect = self.seen.view.node(seat).is_some_and(is_suspect);
        if was_suspect && !is_suspect(&client.statement(seat.shard, |_| None).await?.node) {
            return Err(Error::failed("its primary has answered again"));
        }
        client.tell(cluster("FAILOVER").arg("TAKEOVER")).await
    }

    /// It is waited for, since asking again would begin it anew.
    async fn hand_over(&self, seat: Seat) -> Result<()> {
        let client = self.client(seat)?;
        client.tell(&cluster("FAILOVER")).await?;
        for _ in 0..HANDOVER_CHECKS {
            sleep(Duration::from_millis(100)).await;
            if client.statement(seat.shard, |_| None).await?.node.is_primary() {
                return Ok(());
            }
        }
        Err(Error::failed("it has not caught up in time, or was not elected"))
    }

    async fn start(&self, Move { from, to, slots }: &Move) -> Result<()> {
        let (giver, taker) = (self.client(*from)?, self.client(*to)?);
        // The giver comes as the user of its shard. Within one shard that has its rights already.
        if from.shard != to.shard {
            let user =
                ["SETUSER", &replicator(from.shard), "resetpass", &format!(">{}", self.login.password)];
            taker.tell(cmd("ACL").arg(&user).arg(&PEER_RIGHTS)).await?;
        }
        // Functions belong to no slot, so a new shard would lack them.
        if taker.ask::<Vec<redis::Value>>(cmd("FUNCTION").arg("LIST")).await?.is_empty() {
            let libraries: Vec<u8> = giver.ask(cmd("FUNCTION").arg("DUMP")).await?;
            taker.tell(cmd("FUNCTION").arg("RESTORE").arg(libraries)).await?;
        }
        taker.tell(cmd("CONFIG").arg("SET").arg(&GUARDS.map(|guard| (guard.name, guard.meanwhile)))).await?;
        giver
            .tell(
                cluster("MIGRATESLOTS").arg("SLOTSRANGE").arg(slots.bounds()).arg("NODE").arg(self.id(*to)?),
            )
            .await
    }

    async fn finish(&self, slot: u16, from: Seat, to: Seat) -> Result<()> {
        let (giver, taker) = (self.client(from)?, self.client(to)?);
        let set = async |client: &Client, state: &str, seat| {
            client.tell(cluster("SETSLOT").arg(slot).arg(state).arg(self.id(seat)?)).await
        };
        set(taker, "IMPORTING", from).await?;
        set(giver, "MIGRATING", to).await?;
        for batch in 0.. {
            if batch == BATCHES_AT_ONCE {
                return Err(Error::failed("more keys are left to move"));
            }
            let keys: Vec<Vec<u8>> = giver.ask(cluster("GETKEYSINSLOT").arg(slot).arg(KEYS_AT_ONCE)).await?;
            if keys.is_empty() {
                break;
            }
            let mut migrate = cmd("MIGRATE");
            migrate.arg(self.address(to)?).arg(PORT).arg("").arg(0).arg(MIGRATE_MILLISECONDS);
            // While the giver has a key, that is the one which clients write.
            giver
                .tell(migrate.arg(&["REPLACE", "AUTH2", ADMIN, &self.login.password, "KEYS"]).arg(keys))
                .await?;
        }
        set(taker, "NODE", to).await?;
        set(giver, "NODE", to).await
    }

    fn client(&self, seat: Seat) -> Result<&Client> {
        self.seen.clients.get(&seat).ok_or_else(unplanned)
    }

    fn id(&self, seat: Seat) -> Result<&Id> {
        self.seen.view.node(seat).map(|node| &node.id).ok_or_else(unplanned)
    }

    fn address(&self, seat: Seat) -> Result<String> {
        let address = self.seen.view.place(seat).pod.as_ref().and_then(|pod| pod.address);
        address.map(|address| address.to_string()).ok_or_else(unplanned)
    }
}

fn unplanned() -> Error {
    Error::failed("the step does not fit what was observed")
}
