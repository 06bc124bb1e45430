//! One pass of a ValkeyCluster: provide, observe, plan, act.

use windvane::prelude::*;
use windvane_stateful::{agent::Flags, inventory::Inventory, pods::PodReading, replacement};

use crate::{
    act::Actor,
    api::ValkeyCluster,
    decision_log, history,
    objects::{Objects, seat_of},
    observe::{Holdings, Returns, observe},
    plan::{self, Awaited, Seat, Step, View, Wish},
    primaries::Primaries,
    report::{Notice, Reporter},
    security,
};

/// No watch tells of what happens inside Valkey, so it is asked: after a step, while waiting, and at rest.
const AT_ONCE: Duration = Duration::from_millis(100);
const SOON: Duration = Duration::from_millis(500);
/// A primary's lease lasts for ten seconds, and each observation can take three.
const NOW_AND_THEN: Duration = Duration::from_secs(4);
const WHILE_BLOCKED: Duration = Duration::from_secs(2);
/// Half of a primary's lease.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// For how long a slot migration that has failed is not tried again.
const MIGRATION_BACKOFF: Duration = Duration::from_secs(10);
/// For how long after a pod has changed it is `SOON`.
const BUSY: Duration = Duration::from_secs(60);

pub type Cx = Context<Clusters>;

pub struct Clusters {
    flags: Flags,
    returns: Returns,
    primaries: Primaries,
}

impl Clusters {
    pub fn new(flags: Flags) -> Self {
        Self { flags, returns: Returns::default(), primaries: Primaries::default() }
    }
}

#[windvane::reconciler(owns(Pod, PersistentVolumeClaim, Secret, Service, PodDisruptionBudget))]
impl Reconciler for Clusters {
    type Resource = ValkeyCluster;

    async fn reconcile(&self, cluster: &ValkeyCluster, cx: &Context<Self>) -> Result<Next> {
        let (spec, objects) = (&cluster.spec, &Objects { cluster, flags: &self.flags });
        let held = &Holdings::read(cx, seat_of).await?;
        held.keep_watching(cx, LONGEST_PAUSE);
        let had_formed = history::has_formed(cluster)?;
        cx.status(|status| status.formed = had_formed);
        let inventory = Inventory::of(held.claims.values());
        inventory.check_restored(cluster)?;
        history::check_version(cluster, held)?;
        if let (None, Some(claim)) = (&spec.storage, held.claims.values().next()) {
            let why = format!(
                "an earlier cluster has left the PVC {}: to keep the data, delete this ValkeyCluster and create it \
                 again with `storage`; otherwise delete the PVCs",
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

        let stale = history::stale_members(cluster)?;
        let mut seen = observe(cx, objects, held, login, &self.returns).await;
        seen.view.stale = stale;
        let recovers = spec.recover_lost_shards || spec.storage.is_none();
        let wish = &Wish { shards: spec.shards, replicas: spec.replicas_per_shard, recovers };
        let (step, refusal) = plan_with_dry_run(cx, objects, held, wish, &mut seen.view).await;
        let seen = &seen;
        let reporter = Reporter { objects, held, seen, wish, primaries: &self.primaries };
        reporter.status(cx);
        let uid = cluster.uid().unwrap_or_default();
        for change in self.primaries.update(&uid, held, &seen.view, cx.now()) {
            decision_log::change(objects, &seen.view, &change);
            reporter.change(cx, &change);
        }
        let actor = Actor { cx, objects, held, seen, login };
        actor.renew_leases(&step).await.map_err(|error| error.retry_after(SOON))?;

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
        let (notice, message) = reporter.describe(&step);
        if let (Step::Stuck(_), Notice::Warning(reason)) = (&step, &notice) {
            return Err(Error::stuck(message, WHILE_BLOCKED).with_reason(*reason));
        }
        if let (Step::Move(_), Some((when, why))) = (&step, &seen.setback)
            && cx.now().as_second().abs_diff(*when) < MIGRATION_BACKOFF.as_secs()
        {
            return Ok(Next::poll(format_args!("{message}; a move has been undone: {why}"), WHILE_BLOCKED));
        }
        decision_log::step(objects, wish, &seen.view, &step, &message);
        if let Step::TakeOver(seat) | Step::HandOverTo(seat) = step {
            self.primaries.expect(&uid, seat);
        }
        match (actor.take(&step).await, notice) {
            (Ok(()), Notice::None) => {}
            (Ok(()), Notice::Normal(reason)) => cx.event(reason, &message),
            (Ok(()), Notice::Warning(reason)) => cx.warning(reason, &message),
            (Err(error), _) if error.is_waiting() => {
                return Ok(Next::poll(format_args!("{message}: {error}"), SOON));
            }
            (Err(error), _) if error.is_outdated() => return Err(error),
            // The backoff after a failure would soon outlast the primaries' leases.
            (Err(error), _) => return Err(error.retry_after(WHILE_BLOCKED)),
        }
        if let (Some(refusal), Step::Wait(_) | Step::Done) = (refusal, &step) {
            return Err(Error::stuck(refusal, WHILE_BLOCKED).with_reason(replacement::POD_REFUSED));
        }
        if let (Err(error), Step::Wait(_) | Step::Done) = (provided, &step) {
            return Ok(Next::poll(error, WHILE_BLOCKED));
        }

        let changed = held.pods.values().map(Pod::readiness_since).max();
        let is_busy = changed.is_none_or(|last| cx.now().duration_since(last).unsigned_abs() < BUSY);
        Ok(match (step, held.pods.values().find(|pod| !pod.is_ready())) {
            (Step::Done, None) => Next::After(NOW_AND_THEN),
            (Step::Done, Some(pod)) => Next::poll(format_args!("{} is not ready", pod.name_any()), SOON),
            (Step::Wait(Awaited::ToServe(_) | Awaited::ToGo(_)), _) if !is_busy => {
                Next::poll(message, WHILE_BLOCKED)
            }
            (Step::Wait(Awaited::ToServe(_) | Awaited::ToGo(_)) | Step::Meet(_), _) => {
                Next::poll(message, SOON)
            }
            _ => Next::poll(message, AT_ONCE),
        })
    }
}

/// Plans the next step. If the API server would refuse an updated pod, it returns that refusal too, and the step
/// leaves every outdated pod running.
async fn plan_with_dry_run(
    cx: &Cx,
    objects: &Objects<'_>,
    held: &Holdings,
    wish: &Wish,
    view: &mut View,
) -> (Step, Option<Error>) {
    let step = plan::next(wish, view);
    // The first outdated pod stands for the others, so that no handover or extra member is wasted on a refused update.
    let is_outdated = |seat: &&Seat| view.place(**seat).pod.as_ref().is_some_and(|pod| pod.is_outdated);
    let checked = match &step {
        Step::DeletePod(seat) => Some(seat),
        _ => view.places.keys().find(is_outdated),
    };
    let Some((seat, old)) = checked.and_then(|seat| held.pods.get_key_value(seat)) else {
        return (step, None);
    };
    let check = async { replacement::check(cx, old, objects.pod(*seat)?).await };
    let Err(refusal) = check.await else { return (step, None) };
    view.refuses_new_pods = true;
    (plan::next(wish, view), Some(refusal))
}
