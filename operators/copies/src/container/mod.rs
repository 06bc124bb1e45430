//! One pass of a DataContainer: pin its image, then take the plan's steps until it rests.

mod act;
mod objects;
mod observe;
mod plan;

use act::Actor;
use copies_api::{DataContainer, DataImage, DataReset, DataRevision, Home, Origin, Recorded};
pub use plan::Ledger;
use plan::Step;
use windvane::{
    jiff::SignedDuration, k8s_openapi::apimachinery::pkg::apis::meta::v1::Time, prelude::*, tracing,
};

use crate::{
    link::{Link, Linking},
    pool::PoolFlags,
    protocol::EngineState,
    record::{self, Unrecorded},
    teardown,
    volume::{self, Volumes},
};

pub struct Containers {
    pub flags: PoolFlags,
}

type Cx = Context<Containers>;

#[windvane::reconciler(
    owns(Pod, Secret, Service),
    reads(DataImage, DataReset, DataRevision),
    deletes(DataContainer, DataReset, DataRevision),
    uses(Linking, Volumes)
)]
impl Reconciler for Containers {
    type Resource = DataContainer;

    async fn reconcile(&self, container: &DataContainer, cx: &Context<Self>) -> Result<Next> {
        let opened = record::open(container, cx, |_| Ok(true)).await;
        // A copy whose data cannot be found expires too.
        expire(container, cx).await?;
        let (origin, home) = pin(container, opened?, self.flags.namespace(cx), cx).await?;
        let id = &record::id(container, cx);
        let link = &Link::open(cx, &home).await?;
        let actor = Actor { cx, container, id, flags: &self.flags.agent, origin: &origin, link };
        let (mut queue, mut running) = (observe::queue(container, cx, false).await?, None::<act::Running>);
        loop {
            record::save(container, cx).await?;
            let (ledger, engine) =
                (cx.status(|status| Ledger::of(status)), running.as_ref().map(|it| &it.engine));
            let step = plan::next(&ledger, &queue, engine);
            if matches!(step, Step::Record(_) | Step::Save(..)) {
                queue = observe::queue(container, cx, true).await?;
                if plan::next(&ledger, &queue, engine) != step {
                    continue;
                }
            }
            let next = match (step, &running) {
                (Step::Record(next), _) if next.epoch != ledger.epoch => {
                    let missing = actor.missing_source(next.revision.as_ref()).await?;
                    tracing::info!(?ledger, requests = ?queue.requests, ?next, ?missing, "a reset has its turn");
                    missing.map_or(next, |why| plan::refuse(&ledger, why))
                }
                (Step::Record(next), _) => next,
                (Step::Save(name, next), Some(running)) => actor.save(running, name).await.map(|()| next)?,
                (Step::Rest, Some(act::Running { engine: EngineState::Failed(why), .. })) => {
                    return Err(Error::poll(why, Duration::from_secs(5)).with_reason("EngineFailed"));
                }
                (Step::Rest, _) if link.is_full(id) => {
                    let message = format!(
                        "the copy refuses writes, because it has reached its `size` or its share of DataPool {}: \
                         reset the copy, or raise the `size` of the copy or of the pool",
                        home.name
                    );
                    return Err(Error::stuck(message, Duration::from_secs(30)).with_reason("QuotaExceeded"));
                }
                (Step::Rest, _) => return Ok(Next::Done),
                (Step::Start | Step::Save(..), _) => {
                    running = Some(actor.start().await?);
                    continue;
                }
            };
            running.take_if(|_| next.epoch != ledger.epoch);
            cx.status(|status| {
                (status.epoch, status.revision, status.operation) =
                    (next.epoch, next.revision, next.operation);
                // A request takes its outcome from this status only once the pool's record has that outcome too.
                if let Some(record) = &mut status.record {
                    record.digest = None;
                }
            });
            cx.checkpoint().await?;
        }
    }

    async fn cleanup(&self, container: &DataContainer, cx: &Context<Self>) -> Result<Next> {
        record::open_for_deletion(container, cx, |_| Ok(true)).await?;
        let revisions = own_revisions(container, cx).await?;
        let observed = teardown::Observed {
            has_pod: volume::has_pod(&cx.using()).await?,
            revision: revisions.first().map(ResourceExt::name_any),
            ..teardown::Observed::of(teardown::Kind::Container, cx)
        };
        for step in teardown::plan_and_log(&observed) {
            match step {
                teardown::Step::DeleteRequests => delete_requests(container, &revisions, cx).await?,
                teardown::Step::DeletePods => {
                    act::halt(cx, u32::MAX).await?;
                    volume::delete(&cx.using()).await?;
                }
                step => teardown::execute(step, container, cx).await?,
            }
        }
        Ok(Next::Done)
    }
}

/// The DataRevisions of this container, and not of an earlier one of its name.
async fn own_revisions(container: &DataContainer, cx: &Cx) -> Result<Vec<DataRevision>> {
    let id = Some(record::id(container, cx));
    let mut revisions = cx.fetch_list(observe::revisions(container)).await?;
    revisions.retain(|revision| revision.status.as_ref().is_some_and(|status| status.container_uid == id));
    Ok(revisions)
}

/// Deletes the container's DataResets and DataRevisions.
///
/// They do not delete themselves when the container is absent, because it may be orphaned or not yet restored.
async fn delete_requests(container: &DataContainer, revisions: &[DataRevision], cx: &Cx) -> Result<()> {
    cx.status(|status| (status.revision, status.operation) = (None, None));
    let id = Some(record::id(container, cx));
    for reset in cx.fetch_list(observe::resets(container)).await? {
        if !reset.is_deleted() && reset.status.as_ref().is_some_and(|status| status.container_uid == id) {
            cx.delete(&reset).await?;
        }
    }
    for revision in revisions.iter().filter(|revision| !revision.is_deleted()) {
        cx.delete(revision).await?;
    }
    Ok(())
}

async fn expire(container: &DataContainer, cx: &Cx) -> Result<()> {
    let lifetime = container.spec.lifetime.as_deref().map(str::parse::<SignedDuration>).transpose();
    let recorded = cx.status(|status| status.record.as_ref().map(|record| record.created_at.clone()));
    let created = recorded.or(container.creation_timestamp());
    let end = lifetime.map_err(Error::invalid)?.zip(created).map(|(life, created)| created.0 + life);
    cx.status(|status| status.expires_at = end.map(Time));
    match end {
        Some(end) if end <= cx.now() => {
            cx.delete(container).await.and(Err(Error::waiting("its lifetime is over")))
        }
        _ => {
            end.into_iter().for_each(|end| cx.wake_by(end));
            Ok(())
        }
    }
}

/// Its image and its pool. The pin holds from when it has the pool.
async fn pin(
    container: &DataContainer,
    unrecorded: Option<Unrecorded>,
    pool_namespace: &str,
    cx: &Cx,
) -> Result<(Origin, Home)> {
    if let Some(pinned) = cx.status(|status| status.image.clone().zip(status.pool.clone())) {
        return Ok(pinned);
    }
    cx.status(|status| status.image = None);
    let origin = observe::origin(container, cx).await?;
    let home =
        Link::choose(cx, container.spec.pool.as_ref().unwrap_or(&origin.pool.name), pool_namespace).await?;
    cx.status(|status| status.image = Some(origin.clone()));
    cx.checkpoint().await?;
    let image = cx.fetch::<DataImage>((&*origin.namespace, &*origin.name)).await?;
    if image.is_none_or(|image| image.record_id() != origin.uid || image.is_deleted()) {
        cx.status(|status| status.image = None);
        return Err(Error::waiting("its image is being deleted"));
    }
    if let Some(unrecorded) = unrecorded {
        unrecorded.begin(container, &home, cx).await?;
    }
    cx.status(|status| (status.pool, status.epoch) = (Some(home.clone()), 1));
    cx.checkpoint().await?;
    Ok((origin, home))
}
