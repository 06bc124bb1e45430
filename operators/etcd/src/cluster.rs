//! One pass of an EtcdCluster: provide, observe, plan, act.

use etcd_api::EtcdCluster;
use windvane::{prelude::*, tracing::info};
use windvane_stateful::{agent::Flags, inventory::Inventory, pods, volume};

use crate::{
    act::Actor,
    agent::protocol::CLIENT_PORT,
    heritage::Heritage,
    history::History,
    objects::{Objects, seat_of},
    observe::{Holdings, observe},
    plan::{self, Awaited, Step, Wish},
    report::{Reporter, stuck_reason},
    rollout::Rollout,
    security,
    source::Source,
};

/// No watch tells of what happens inside etcd, so it is asked: after a step, while waiting, and at rest.
const AT_ONCE: Duration = Duration::from_millis(50);
const SOON: Duration = Duration::from_millis(400);
const NOW_AND_THEN: Duration = Duration::from_secs(10);
/// For how long after a pod has changed it is `SOON`.
const BUSY: Duration = Duration::from_secs(60);

pub type Cx = Context<Clusters>;

pub struct Clusters {
    pub flags: Flags,
}

#[windvane::reconciler(
    owns(Pod, PersistentVolumeClaim, Secret, Service, PodDisruptionBudget),
    reads(etcd_api::EtcdBackup)
)]
impl Reconciler for Clusters {
    type Resource = EtcdCluster;

    async fn reconcile(&self, cluster: &EtcdCluster, cx: &Context<Self>) -> Result<Next> {
        let (spec, objects) = (&cluster.spec, &Objects { cluster, flags: &self.flags });
        let held = &Holdings::read(cx, seat_of).await?;
        held.keep_watching(cx, NOW_AND_THEN);
        let history = History::read(cluster)?;
        if let Some(history) = &history {
            history.restore_status(cx);
        }
        let inventory = Inventory::of(held.claims.values());
        inventory.check_restored(cluster)?;
        let heritage = Heritage::of(cluster, held, history.as_ref())?;
        let is_new = cx.status(|status| status.epoch == 0);
        // Inherited volumes have had their restore, unless the cluster never formed on them.
        let mut source = match spec.restore.as_ref().filter(|_| is_new && !heritage.is_inherited) {
            Some(restore) => Some(Source::to_restore(cx, restore, heritage.version).await?),
            None => None,
        };
        if let Some(source) = source.as_ref().filter(|_| held.claims.is_empty()) {
            Actor::verify(cx, objects, source).await?;
        }

        let endpoint = |seat| format!("https://{}:{CLIENT_PORT}", objects.member_host(seat));
        let endpoints = (0..spec.replicas).map(endpoint).collect();
        let identities =
            security::provide(cx, objects, !is_new || !held.claims.is_empty(), endpoints).await?;
        if is_new && held.were_initialized(heritage.is_inherited) {
            // The members will report the real epoch. If their volumes are empty, this rules out a new bootstrap.
            cx.status(|status| status.epoch = 1);
        }
        for service in objects.services() {
            cx.apply(service).await?;
        }

        let rollout = &Rollout::check(cx, objects, held, &heritage).await;
        let seen = &observe(cx, objects, held, &identities, &heritage, rollout).await?;
        if let Some(source) = source.as_ref().filter(|_| cx.status(|status| status.epoch == 0)) {
            source.check_is_origin(&seen.view)?;
        }
        let reporter = Reporter { cx, objects, held, seen, rollout };
        reporter.status(heritage.is_inherited);
        let has_formed = cx.status(|status| status.epoch > 0);
        if is_new && has_formed && heritage.is_inherited && spec.restore.is_some() {
            let note = "the retained PVCs were restored from this snapshot earlier, and keep the data that they have \
                        now; delete the EtcdCluster and its PVCs to restore again";
            cx.warning("RestoreSkipped", note);
        }
        if seen.view.roster.is_none() && seen.view.epoch > 0 && spec.recover_lost_quorum {
            source = Source::last_backup(cx, &heritage.cluster_uid).await?;
        }
        let is_blank = seen.view.epoch == 0 && seen.view.places.values().all(plan::Place::is_gone);
        if let Some(restore) = spec.restore.as_ref().filter(|_| is_blank && source.is_none()) {
            source = Some(Source::to_restore(cx, restore, heritage.version).await?);
        }
        let wish = Wish {
            replicas: spec.replicas,
            inherits: heritage.is_inherited,
            has_formed,
            recovers: spec.recover_lost_quorum,
            snapshot: source.as_ref().map(Source::id),
        };

        // A pod or a claim that is refused, as by a quota, must not keep the others from being healed.
        let claim = |seat| {
            let mut pvc = objects.claim(seat, heritage.annotations.clone());
            volume::mark_initialized(&mut pvc, held.claims.get(&seat), has_formed);
            pvc
        };
        let pod = |seat| rollout.pod(seat, &seen.view);
        let seated = held.provide(cx, plan::seats(&wish, &seen.view), Some(&spec.storage), claim, pod).await;
        let budget = cx.apply(objects.budget(cx.status(|status| status.replicas))).await.map(drop);
        let mut recorded = Ok(());
        if has_formed {
            recorded = History::record(cx, cluster, &heritage.cluster_uid).await;
            recorded = recorded.and(inventory.record(cx, cluster).await);
        }
        let provided = match seated.and(budget).and(recorded) {
            // A claim that is in the way may be about to be handed over, with a cluster on it.
            Err(error) if error.reason() == "Conflict" && seen.view.epoch == 0 => return Err(error),
            provided => provided,
        };
        let step = plan::next(&wish, &seen.view);
        if !matches!(step, Step::Deliver(_)) && !held.claims.is_empty() {
            for errand in &held.errands {
                cx.delete(errand).await?;
            }
        }
        let (event, message) = reporter.describe(&step);
        if step.is_change() {
            info!(?step, desired = ?wish, observed = ?seen.view, "{message}");
        }
        let taken = Actor { cx, objects, held, seen, source: source.as_ref() }.take(&step).await;
        match taken {
            Ok(()) => event.into_iter().for_each(|reason| cx.event(reason, &message)),
            Err(error) if error.is_waiting() => {
                return Ok(Next::poll(format_args!("{message}: {error}"), SOON));
            }
            Err(error) => return Err(error),
        }
        if let (Err(error), Step::Wait(_) | Step::Done) = (provided, &step) {
            return Ok(Next::poll(error, NOW_AND_THEN / 4));
        }

        if step == Step::Done {
            rollout.desired.record_as_good(cx, cluster).await?;
        }

        let changes = held.pods.values().map(pods::PodReading::readiness_since);
        let is_busy = changes.max().is_none_or(|last| cx.now().duration_since(last).unsigned_abs() < BUSY);
        Ok(match step {
            Step::Done => Next::After(NOW_AND_THEN),
            Step::Defragment(_) if seen.view.takes_writes() && cluster.is_ready() => Next::After(SOON),
            Step::Stuck(impasse) => {
                return Err(Error::stuck(message, NOW_AND_THEN / 2).with_reason(stuck_reason(impasse)));
            }
            Step::Wait(Awaited::ToCatchUp(_)) => Next::poll(message, SOON / 2),
            Step::Wait(Awaited::ToStart(_)) if is_busy => Next::poll(message, SOON / 2),
            Step::Wait(_) => Next::poll(message, if is_busy { SOON } else { NOW_AND_THEN / 4 }),
            _ => Next::poll(message, AT_ONCE),
        })
    }
}
