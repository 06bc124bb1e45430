//! One pass of a ValkeyCluster: provide, observe, plan, act.

use windvane::prelude::*;
use windvane_stateful::{agent::Flags, inventory::Inventory, pods::PodReading};

use crate::{
    act::Actor,
    api::ValkeyCluster,
    history,
    objects::{Objects, seat_of},
    observe::{Holdings, Returns, observe},
    plan::{self, Awaited, Step, Wish},
    report::{Notice, Reporter},
    security,
};

/// No watch tells of what happens inside Valkey, so it is asked: after a step, while waiting, and at rest.
const AT_ONCE: Duration = Duration::from_millis(100);
const SOON: Duration = Duration::from_millis(500);
const NOW_AND_THEN: Duration = Duration::from_secs(10);
/// For how long after a pod has changed it is `SOON`.
const BUSY: Duration = Duration::from_secs(60);

pub type Cx = Context<Clusters>;

pub struct Clusters {
    pub flags: Flags,
    pub returns: Returns,
}

#[windvane::reconciler(owns(Pod, PersistentVolumeClaim, Secret, Service, PodDisruptionBudget))]
impl Reconciler for Clusters {
    type Resource = ValkeyCluster;

    async fn reconcile(&self, cluster: &ValkeyCluster, cx: &Context<Self>) -> Result<Next> {
        let (spec, objects) = (&cluster.spec, &Objects { cluster, flags: &self.flags });
        let held = &Holdings::read(cx, seat_of).await?;
        let had_formed = history::has_formed(cluster)?;
        cx.status(|status| status.formed = had_formed);
        let inventory = Inventory::of(held.claims.values());
        inventory.check_restored(cluster)?;
        history::check_version(cluster, held)?;
        if let (None, Some(claim)) = (&spec.storage, held.claims.values().next()) {
            let why = format!(
                "an earlier cluster has left {}: add storage, or delete its claims",
                claim.name_any()
            );
            return Err(Error::invalid(why).with_reason("VolumesInTheWay"));
        }
        // The binding is made before any PVC, so PVCs that are here without it come from an earlier ValkeyCluster.
        let inherits = cx.status(|status| status.binding.is_none());
        let is_in_use = had_formed || !held.claims.is_empty() || !held.pods.is_empty();
        let login = &security::provide(cx, objects, is_in_use).await?;
        if held.were_initialized(inherits) {
            cx.status(|status| status.formed = true);
        }
        for service in objects.services() {
            cx.apply(service).await?;
        }

        let seen = &observe(cx, objects, held, login, &self.returns).await;
        let recovers = spec.recover_lost_shards || spec.storage.is_none();
        let wish = &Wish { shards: spec.shards, replicas: spec.replicas_per_shard, recovers };
        let reporter = Reporter { objects, held, seen, wish };
        reporter.status(cx);

        // A pod or a claim that is refused, as by a quota, must not keep the others from being healed.
        let seats = plan::seats(wish, &seen.view);
        let budget = cx.apply(objects.budget(seats.len().max(held.pods.len()))).await.map(drop);
        let has_formed = cx.status(|status| status.formed);
        let claim = |seat| {
            let mut pvc = objects.claim(seat);
            history::annotate_pvc(&mut pvc, held, &seen.versions, has_formed);
            pvc
        };
        let seated = held.provide(cx, seats, spec.storage.as_ref(), claim, |seat| objects.pod(seat)).await;
        let mut recorded = Ok(());
        if has_formed {
            recorded = history::record_formed(cx, cluster).await;
            recorded = recorded.and(inventory.record(cx, cluster).await);
        }
        let provided = match seated.and(budget).and(recorded) {
            // A claim that is in the way may be about to be handed over, with a shard on it.
            Err(error) if error.reason() == "Conflict" && !has_formed => {
                return Err(error);
            }
            provided => provided,
        };
        let step = plan::next(wish, &seen.view);
        let (notice, message) = reporter.describe(&step);
        if let (Step::Stuck(_), Notice::Warning(reason)) = (&step, &notice) {
            return Err(Error::stuck(message, NOW_AND_THEN / 2).with_reason(*reason));
        }
        if let (Step::Move(_), Some((when, why))) = (&step, &seen.setback)
            && (cx.now().as_second() - when).unsigned_abs() < NOW_AND_THEN.as_secs()
        {
            return Ok(Next::poll(
                format_args!("{message}; a move has been undone: {why}"),
                NOW_AND_THEN / 4,
            ));
        }
        match ((Actor { cx, objects, held, seen, login }).take(&step).await, notice) {
            (Ok(()), Notice::None) => {}
            (Ok(()), Notice::Normal(reason)) => cx.event(reason, &message),
            (Ok(()), Notice::Warning(reason)) => cx.warning(reason, &message),
            (Err(error), _) if error.is_waiting() => {
                return Ok(Next::poll(format_args!("{message}: {error}"), SOON));
            }
            (Err(error), _) => return Err(error),
        }
        if let (Err(error), Step::Wait(_) | Step::Done) = (provided, &step) {
            return Ok(Next::poll(error, NOW_AND_THEN / 4));
        }

        let changed = held.pods.values().map(Pod::readiness_since).max();
        let is_busy = changed.is_none_or(|last| cx.now().duration_since(last).unsigned_abs() < BUSY);
        Ok(match (step, held.pods.values().find(|pod| !pod.is_ready())) {
            (Step::Done, None) => Next::After(NOW_AND_THEN),
            (Step::Done, Some(pod)) => Next::poll(format_args!("{} is not ready", pod.name_any()), SOON),
            (Step::Wait(Awaited::ToServe(_) | Awaited::ToGo(_)), _) if !is_busy => {
                Next::poll(message, NOW_AND_THEN / 4)
            }
            (Step::Wait(Awaited::ToServe(_) | Awaited::ToGo(_)) | Step::Meet(_), _) => {
                Next::poll(message, SOON)
            }
            _ => Next::poll(message, AT_ONCE),
        })
    }
}
