//! One pass of a ValkeyCluster: provide, observe, plan, act.

use windvane::prelude::*;
use windvane_stateful::{agent::Flags, pods::PodReading};

use crate::{
    act::Actor,
    api::ValkeyCluster,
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
        if let (None, Some(claim)) = (&spec.storage, held.claims.values().next()) {
            let why = format!(
                "an earlier cluster has left {}: add storage, or delete its claims",
                claim.name_any()
            );
            return Err(Error::invalid(why).with_reason("VolumesInTheWay"));
        }
        let login = &security::provide(cx, objects, !held.claims.is_empty() || !held.pods.is_empty()).await?;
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
        let (claim, pod) = (|seat| objects.claim(seat), |seat| objects.pod(seat));
        let provided = match held.provide(cx, seats, spec.storage.as_ref(), claim, pod).await.and(budget) {
            // A claim that is in the way may be about to be handed over, with a shard on it.
            Err(error) if error.reason() == "Conflict" && !cx.status(|status| status.formed) => {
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
