//! One pass of a `postgresql`: provide, observe, plan, act.

use postgres_api::{CONTROLLER, CONTROLLER_ANNOTATION, PostgresArchive, Postgresql};
use windvane::{Stance, StatusOf, prelude::*};
use windvane_stateful::{agent::Flags, inventory::Inventory, replacement, schedule, store::Location, volume};

use crate::{
    act::Actor,
    catalog::{REPLICATOR, SUPERUSER},
    history::History,
    ledger::Seat,
    objects::{Objects, seat_of},
    observe::{Holdings, observe},
    origin::{self, Seed},
    plan::{self, Change, Step, View},
    record::Kept,
    report::{Findings, Reporter},
    secrets, spilo,
    wanted::{Complaints, Wanted},
};

/// Half of a primary's lease.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub type Cx = Context<Clusters>;

pub struct Clusters {
    pub flags: Flags,
}

#[windvane::reconciler(
    owns(Pod, PersistentVolumeClaim, Secret, ConfigMap, Service, PodDisruptionBudget),
    edits(Pod),
    reads(Node, PostgresArchive),
    calls(Postgresql: StatusOf)
)]
impl Reconciler for Clusters {
    type Resource = Postgresql;

    /// A cluster that has data stays ours whatever its annotation says, or it would get no more failovers.
    fn stance(&self, cluster: &Postgresql) -> Stance {
        let has_served = cluster.status.as_ref().is_some_and(|status| status.version.is_some());
        let has_data = has_served || matches!(History::read(cluster), Ok(Some(_)));
        match (has_data || is_assigned_to_us(cluster), is_under_our_crd(cluster)) {
            (true, true) => Stance::Host,
            (true, false) => Stance::Guest,
            (false, _) => Stance::Aloof,
        }
    }

    async fn reconcile(&self, cluster: &Postgresql, cx: &Context<Self>) -> Result<Next> {
        let mut findings = Findings::default();
        let ending = self.pass(cluster, cx, &mut findings).await;
        findings.publish(cx, cluster, self.stance(cluster), ending).await
    }
}

/// Our CRD gives every object an `observedGeneration`, and Zalando's has no place for one.
fn is_under_our_crd(cluster: &Postgresql) -> bool {
    cluster.status.as_ref().is_some_and(|status| status.observed_generation.is_some())
}

fn is_assigned_to_us(cluster: &Postgresql) -> bool {
    match cluster.annotations().get(CONTROLLER_ANNOTATION).map(|name| name.trim()) {
        None | Some("") => is_under_our_crd(cluster),
        Some(name) => name == CONTROLLER,
    }
}

impl Clusters {
    async fn pass(&self, cluster: &Postgresql, cx: &Cx, findings: &mut Findings) -> Result<Next> {
        let (held, complaints) = (&Holdings::read(cx, seat_of).await?, &mut Complaints::default());
        held.keep_watching(cx, LONGEST_PAUSE);
        let history = History::read(cluster)?;
        let may_have_data = history.is_some() || !held.claims.is_empty();
        let mut kept = Kept::read(cx, cluster, may_have_data).await?;
        let history = history.or(kept.record.founded().map(|ledger| History::new(cluster, &ledger.founder)));
        // PVCs of release 0.1.0 need not count: they come with a ledger, in the ConfigMap or on their volumes.
        let had_data = history.is_some() || held.were_initialized(false);
        if !is_assigned_to_us(cluster) {
            complaints.add(
                "ControllerChanged",
                format_args!(
                    "set the annotation {CONTROLLER_ANNOTATION} to {CONTROLLER}: no other operator can take over this \
                     cluster's volumes, so this one goes on serving it"
                ),
            );
        }
        let wanted = &Wanted::of(cluster, &kept.record, history, complaints);
        let archive = cx.get::<PostgresArchive>(cluster.name_any()).await?;
        let objects = &Objects { cluster, wanted, archive: archive.as_ref(), flags: &self.flags };
        let (wish, is_retained) = (&wanted.wish, wanted.storage.is_retained());
        let spilo = spilo::Requests::read(cx, cluster).await?;
        findings.begin(had_data, &[wanted.unheeded.clone(), spilo.variables()].concat());

        // Without the ledger, lost passwords would be generated again. Without the archive, pods would be replaced by
        // ones that discard their WAL.
        let mut inventory = Inventory::of(held.claims.values());
        if let Some(config_map) = kept.config_map() {
            inventory.add(config_map);
        }
        if let Some(archive) = &archive {
            inventory.add(archive);
        }
        inventory.check_restored(cluster)?;

        if let Some(archive) = &archive {
            complaints.absorb(schedule::around(&archive.spec.schedule, cx.now()));
        }
        if !had_data {
            complaints.absorb(spilo.check_origin(cluster));
        }
        let seed = if had_data { None } else { complaints.absorb(Seed::of(cx, cluster, wish.major).await) };
        let source = cluster
            .spec
            .standby
            .as_ref()
            .filter(|_| wish.follows)
            .and_then(|it| complaints.absorb(origin::source(it)));
        // No pod is replaced by one that lacks a part.
        let mut left_out = Complaints::default();
        let is_renderable =
            complaints.absorb(objects.pod(0, None, &mut left_out)).is_some() && left_out.0.is_empty();
        complaints.0.extend(left_out.0);
        if held.claims.is_empty() && kept.record.ledger.is_none() {
            check_names_are_free(cx, objects, complaints).await?;
            if let Some((reason, message)) = complaints.summary() {
                return Err(Error::invalid(message).with_reason(reason));
            }
            kept.save(cx, cluster, is_retained).await?;
        }

        if archive.is_none() {
            complaints.absorb(spilo.check_backups(cluster));
        }
        let identity = secrets::identity(cx, objects, may_have_data, complaints).await?;
        let logins = &secrets::logins(cx, objects, &mut kept.record, complaints).await;
        let store = seed.as_ref().and_then(Seed::store);
        let mut seen = observe(cx, objects, held, &kept.record, &identity, store).await?;
        seen.view.had_data = had_data;
        let origin = seed.as_ref().and_then(|seed| seed.origin(logins.get(REPLICATOR)));
        let good_settings = kept.record.good_settings.clone();
        let mut actor = Actor { cx, objects, held, logins, origin, source, good_settings };
        actor.note_who_is_informed(kept.record.ledger.as_ref(), &mut seen.view);
        if let Some(good) = plan::good_settings(&seen.view, &wanted.settings, actor.good_settings.as_ref()) {
            kept.record.good_settings = Some(good.clone());
            actor.good_settings = Some(good);
            actor.note_who_is_informed(kept.record.ledger.as_ref(), &mut seen.view);
        }
        if !is_renderable
            || complaints.absorb(check_new_pods(cx, objects, held, &seen.view, store).await).is_none()
        {
            for pod in seen.view.places.values_mut().filter_map(|place| place.pod.as_mut()) {
                pod.is_outdated = false;
            }
        }

        let step = plan::next(wish, &seen.view);
        if let Step::Record(ledger, change) = &step {
            let deposed = kept.record.ledger.replace(ledger.clone()).map(|last| last.primary.seat);
            let is_lost = |seat: &Seat| {
                matches!(change, Change::Promoted(_)) && seen.view.place(*seat).report.is_none()
            };
            (kept.record.since, kept.record.deposed) = (cx.now(), deposed.filter(is_lost));
        }
        kept.record.last_seen = plan::last_seen(wish, &seen.view, &step).unwrap_or(0);
        kept.record.image = Some(wanted.image.clone());
        if kept.record.restored.is_none() {
            kept.record.restored = seen.view.reports().find_map(|report| report.restored.clone());
        }
        // No agent hears of a ledger before the server has it.
        kept.save(cx, cluster, is_retained).await?;
        if let Some(ledger) = &kept.record.ledger {
            actor.renew_lease(ledger, &seen).await;
            actor.inform(ledger, &seen).await;
            complaints.absorb(actor.label(ledger).await);
        }
        let taken = actor.take(&step, &seen).await;

        // Nothing that is refused here, as by a quota, keeps the next pass from its failover.
        if let Some(superuser) = logins.get(SUPERUSER) {
            complaints.absorb(secrets::bind(cx, objects, &identity, superuser).await);
        }
        if let Some(Seed::Archived { keys: Some(keys), .. }) = &seed {
            complaints.absorb(cx.apply(Secret::clone(keys)).await);
        } else if let Some(spent) = cx.child::<Secret>(objects.own_name("origin")).await? {
            complaints.absorb_unless_outdated(cx.delete(&spent).await);
        }
        let mut seats = plan::seats(wish, &seen.view);
        seats.retain(|seat| step != Step::DeleteVolume(*seat));
        provide(cx, objects, held, seats, store, had_data, complaints).await;
        if let Some(history) = history {
            complaints.absorb_unless_outdated(history.record(cx, cluster).await);
            complaints.absorb_unless_outdated(inventory.record(cx, cluster).await);
        }
        let restored = kept.record.restored.as_ref();
        Reporter { cx, objects, held, view: &seen.view, restored }
            .conclude(&step, taken, complaints, findings)
    }
}

/// Fails if the API server would refuse the pod that is to replace an outdated one. All instances have the same settings.
async fn check_new_pods(
    cx: &Cx,
    objects: &Objects<'_>,
    held: &Holdings,
    view: &View,
    origin: Option<&Location>,
) -> Result<()> {
    let is_outdated = |seat: Seat| view.place(seat).pod.is_some_and(|pod| pod.is_outdated && !pod.is_ending);
    match held.pods.iter().find(|(seat, _)| is_outdated(**seat)) {
        Some((seat, old)) => {
            replacement::check(cx, old, objects.pod(*seat, origin, &mut Complaints::default())?).await
        }
        None => Ok(()),
    }
}

/// Another operator's cluster of this name must not be joined by an empty one.
async fn check_names_are_free(cx: &Cx, objects: &Objects<'_>, complaints: &mut Complaints) -> Result<()> {
    async fn is_taken<K: windvane::Object>(cx: &Cx, name: String) -> Result<Option<String>>
    where
        Clusters: windvane::access::Owns<K> + windvane::access::Reads<K>,
    {
        let is_taken = cx.child::<K>(&name).await?.is_none() && cx.get::<K>(&name).await?.is_some();
        Ok(is_taken.then(|| format!("{} {name}", K::kind(&()))))
    }

    let mut taken = vec![is_taken::<Pod>(cx, objects.pod_name(0)).await?];
    taken.push(is_taken::<PersistentVolumeClaim>(cx, objects.claim_name(0)).await?);
    for service in objects.services() {
        taken.push(is_taken::<Service>(cx, service.name_any()).await?);
    }
    for object in taken.into_iter().flatten() {
        complaints.add(
            "Conflict",
            format_args!("{object} is somebody else's, and is never taken over: choose another name"),
        );
    }
    Ok(())
}

/// A pod is never changed, but for its role: it is deleted in its turn, and made anew.
async fn provide(
    cx: &Cx,
    objects: &Objects<'_>,
    held: &Holdings,
    seats: impl IntoIterator<Item = Seat>,
    origin: Option<&Location>,
    had_data: bool,
    complaints: &mut Complaints,
) {
    for service in objects.services() {
        complaints.absorb(cx.apply(service).await);
    }
    for budget in objects.budgets() {
        complaints.absorb(cx.apply(budget).await);
    }
    // A claim that is being deleted goes only once its pod has.
    let seats = Vec::from_iter(
        seats.into_iter().filter(|seat| !held.claims.get(seat).is_some_and(|claim| claim.is_deleted())),
    );
    let pod = |seat| {
        (objects.wanted.wish.instances > 0).then(|| objects.pod(seat, origin, &mut Complaints::default()))
    };
    let claim = |seat| {
        let mut pvc = objects.claim(seat);
        volume::mark_initialized(&mut pvc, held.claims.get(&seat), had_data);
        pvc
    };
    let seating = held.seat(cx, seats, Some(&objects.wanted.storage), claim, pod).await;
    seating.missized.into_iter().for_each(|why| complaints.add("SizeRefused", why));
    seating.errors.into_iter().for_each(|error| complaints.add(error.reason(), &error));
}
