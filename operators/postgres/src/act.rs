//! Carrying out one step, and bringing agents and labels in line with the ledger. All of it is safe to
//! repeat, and to be cut off.

use std::collections::{BTreeMap, BTreeSet};

use windvane::{futures::future::join_all, prelude::*, serde::Serialize, serde_json};
use windvane_stateful::{agent::within, pods::PodReading};

use crate::{
    agent::protocol::{
        AGENT_PORT, ASSIGNMENT, Address, Assignment, Backups, Login, ORDER, Order, Origin, PORT, RENEWAL,
        Renewal, Settings, Standing,
    },
    catalog::{REPLICATOR, SUPERUSER},
    cluster::Cx,
    ledger::{Ledger, Phase, Seat},
    objects::{self, MASTER, Objects, ROLE_LABEL},
    observe::{Holdings, Observation},
    plan::{self, Step, View},
};

const CALL_LIMIT: Duration = Duration::from_secs(2);

pub struct Actor<'a> {
    pub cx: &'a Cx,
    pub objects: &'a Objects<'a>,
    pub held: &'a Holdings,
    pub logins: &'a BTreeMap<String, Login>,
    pub origin: Option<Origin>,
    /// Of a standby cluster.
    pub source: Option<Address>,
    pub good_settings: Option<Settings>,
}

impl Actor<'_> {
    /// A step that changes the ledger has been taken once the record is saved.
    pub async fn take(&self, step: &Step, seen: &Observation) -> Result<()> {
        let unplanned = || Error::failed("the step does not fit what was observed");
        match *step {
            Step::Assign(seat, task) => {
                let report = seen.view.place(seat).report.as_ref().ok_or_else(unplanned)?;
                call(
                    seen,
                    seat,
                    ASSIGNMENT,
                    &Assignment { nonce: report.nonce, revision: report.revision(), task },
                )
                .await
            }
            Step::DeletePod(seat) => self.cx.delete(self.held.pods.get(&seat).ok_or_else(unplanned)?).await,
            Step::DeleteVolume(seat) => {
                // A delete reads the ledger again, but not its own target, which may have been bound meanwhile.
                self.cx.confirm().await?;
                self.cx.delete(self.held.claims.get(&seat).ok_or_else(unplanned)?).await
            }
            Step::Record(..) | Step::Wait(_) | Step::Stuck(_) | Step::Done => Ok(()),
        }
    }

    /// Sets `is_informed` for each instance that has the order which it would be sent under `ledger`.
    pub fn note_who_is_informed(&self, ledger: Option<&Ledger>, view: &mut View) {
        for (seat, place) in &mut view.places {
            let order = ledger.map(|ledger| self.order(ledger, *seat).id);
            place.is_informed =
                place.report.as_ref().is_some_and(|report| order.is_some() && report.order == order);
        }
    }

    /// It comes before the orders, so that a replica that is promoted has its lease from the start.
    pub async fn renew_lease(&self, ledger: &Ledger, seen: &Observation) {
        if let Some(primary) = plan::lease_holder(&seen.view, ledger)
            && let Some(clock) = primary.clock
        {
            let _ = call(seen, primary.holder.seat, RENEWAL, &Renewal { term: ledger.term, clock }).await;
        }
    }

    /// One that does not take its order is sent it again in the next pass.
    pub async fn inform(&self, ledger: &Ledger, seen: &Observation) {
        let send = async |seat: Seat| {
            let (order, has) = (self.order(ledger, seat), seen.view.place(seat).report.as_ref());
            if has.is_some_and(|report| report.order.as_ref() != Some(&order.id))
                && plan::may_inform(&seen.view, ledger, seat)
            {
                let _ = call(seen, seat, ORDER, &order).await;
            }
        };
        join_all(Vec::from_iter(seen.agents.keys().copied().map(send))).await;
    }

    /// The old primary's first, so that the Service never leads to two.
    pub async fn label(&self, ledger: &Ledger) -> Result<()> {
        let mut pods =
            Vec::from_iter(self.held.pods.iter().map(|(seat, pod)| (objects::role(ledger, *seat), pod)));
        pods.retain(|(role, pod)| pod.labels().get(ROLE_LABEL).is_none_or(|has| has != role));
        pods.sort_by_key(|(role, _)| *role == MASTER);
        for (role, pod) in pods {
            self.cx.edit::<Pod>(pod.name_any(), |_| Fields::new().label(ROLE_LABEL, role)).await?;
        }
        Ok(())
    }

    pub fn order(&self, ledger: &Ledger, seat: Seat) -> Order {
        let (Objects { wanted, archive, .. }, primary) = (self.objects, ledger.primary.seat);
        // The name is for when the pods get new addresses while no operator runs.
        let address = self.held.pods.get(&primary).and_then(Pod::address).map(|address| address.to_string());
        let hosts = address.into_iter().chain([self.objects.pod_host(primary)]).collect();
        let of_replica = Address { hosts, port: PORT, slot: Some(ledger.slot(seat)) };
        let seats = BTreeSet::from_iter((0..wanted.wish.instances).chain(self.held.claims.keys().copied()));
        let standing = Standing {
            ledger: ledger.clone(),
            replication: self.logins.get(REPLICATOR).cloned(),
            superuser: self.logins.get(SUPERUSER).map(|login| login.name.clone()),
            upstream: if seat == primary { self.source.clone() } else { Some(of_replica) },
            needs_lease: plan::needs_lease(ledger, &seats),
            seats,
            good_settings: self.good_settings.clone(),
            settings: wanted.settings.clone(),
            volume_bytes: wanted
                .storage
                .no_less_than(self.held.claims.values())
                .usable(self.held.claims.get(&seat)),
            backups: archive.map(|it| Backups { schedule: it.spec.schedule.clone(), keep: it.spec.keep }),
        };
        let mut order = Order {
            id: String::new(),
            standing,
            origin: self.origin.clone().filter(|_| seat == primary && ledger.phase == Phase::Founding),
            catalog: if seat == primary { wanted.catalog.statements(self.logins) } else { Vec::new() },
        };
        order.id = names::digest(serde_json::json!(order).to_string());
        order
    }
}

async fn call(seen: &Observation, seat: Seat, path: &str, body: &impl Serialize) -> Result<()> {
    let agent = seen.agents.get(&seat).ok_or_else(|| Error::waiting("its agent is silent"))?;
    within(CALL_LIMIT, agent.send(AGENT_PORT, path, body)).await.map_err(Error::waiting)
}
