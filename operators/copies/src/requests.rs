//! DataRevisions and DataResets. Their container carries them out, one at a time: here they are only accepted,
//! told how it went, and deleted with it.

use copies_api::{DataContainer, DataImage, DataReset, DataRevision, Operation, Phase, Stage};
use windvane::{
    Object,
    access::{Deletes, Reads},
    k8s_openapi::apimachinery::pkg::apis::meta::v1::Time,
    prelude::*,
};

use crate::{
    container::Ledger,
    link::{Link, Linking, unready},
    protocol::{Shelf, Task},
};

/// Those that are being built, by the UID of their revision.
const BY_REVISION: Index<DataImage> = Index::new("revision", |image| {
    let building = image.status.iter().filter(|status| status.phase == Phase::Running);
    building.filter_map(|status| Some(status.revision.as_ref()?.uid.clone())).collect()
});

pub struct Revisions;

#[windvane::reconciler(reads(DataContainer, DataImage), deletes(DataRevision), uses(Linking))]
impl Reconciler for Revisions {
    type Resource = DataRevision;

    async fn reconcile(&self, revision: &DataRevision, cx: &Context<Self>) -> Result<Next> {
        let accepted = cx.status(|status| status.container_uid.clone());
        let container = container_of(revision, &revision.spec.container, accepted, cx).await?;
        let (held, ended) =
            (container.status.clone().unwrap_or_default().fields, ended(revision, &container));
        cx.status(|status| {
            (status.container_uid, status.pool) = (container.uid(), held.pool);
            status.contents = held.image.map(|image| image.contents);
            if let Some(Operation { revision, failure, .. }) =
                ended.filter(|_| status.phase == Phase::Running)
            {
                (status.phase, status.parent) = (phase(failure.as_ref()), revision);
                (status.failure, status.saved_at) = (failure, Some(Time(cx.now())));
            }
            conclude(status.phase, status.failure.as_ref(), &container)
        })
    }

    async fn cleanup(&self, revision: &DataRevision, cx: &Context<Self>) -> Result<Next> {
        let (name, container) = (revision.uid().unwrap_or_default(), &revision.spec.container);
        let in_use = |why: String| Err(Error::waiting(why).with_reason("InUse"));
        if cx
            .fetch::<DataContainer>(container)
            .await?
            .and_then(|it| it.status)
            .is_some_and(|it| Ledger::of(&it).pins(&name))
        {
            return in_use(format!("it stays until DataContainer {container} saves or loads another"));
        }
        if let Some(image) = cx.fetch_list(Query::all().indexed(&BY_REVISION, &name)).await?.first() {
            return in_use(format!("it stays until DataImage {} is built", image.name_any()));
        }
        if let Some(home) = cx.status(|status| status.pool.clone())
            && let Some(link) = Link::find(cx, &home).await?
        {
            link.order(Task::Remove { shelf: Shelf::Snapshots, name }).await?;
        }
        Ok(Next::Done)
    }
}

pub struct Resets;

#[windvane::reconciler(reads(DataContainer), deletes(DataReset))]
impl Reconciler for Resets {
    type Resource = DataReset;

    async fn reconcile(&self, reset: &DataReset, cx: &Context<Self>) -> Result<Next> {
        let accepted = cx.status(|status| status.container_uid.clone());
        let container = container_of(reset, &reset.spec.container, accepted, cx).await?;
        cx.status(|status| {
            status.container_uid = container.uid();
            if let Some(Operation { revision, failure, .. }) = ended(reset, &container) {
                (status.phase, status.failure) = (phase(failure.as_ref()), failure);
                status.revision = revision;
            }
            conclude(status.phase, status.failure.as_ref(), &container)
        })
    }
}

/// `accepted` is the UID of the container that the request has been given to.
async fn container_of<K: Object>(
    request: &K,
    name: &str,
    accepted: Option<String>,
    cx: &Context<impl Reads<DataContainer> + Deletes<K>>,
) -> Result<DataContainer> {
    if accepted.is_none() {
        let container = cx.require::<DataContainer>(name).await?;
        let is_placed = container.status.iter().any(|status| status.pool.is_some());
        return if is_placed && !container.is_deleted() { Ok(container) } else { Err(unready(&container)) };
    }
    match cx.get::<DataContainer>(name).await?.filter(|it| it.uid() == accepted && !it.is_deleted()) {
        Some(container) => Ok(container),
        None => cx.delete(request).await.and(Err(Error::waiting("it goes with its container"))),
    }
}

fn ended(request: &impl ResourceExt, container: &DataContainer) -> Option<Operation> {
    let operation = container.status.as_ref()?.operation.clone()?;
    (operation.stage == Stage::Ended && Some(&operation.uid) == request.uid().as_ref()).then_some(operation)
}

fn phase(failure: Option<&String>) -> Phase {
    failure.map_or(Phase::Succeeded, |_| Phase::Failed)
}

fn conclude(phase: Phase, failure: Option<&String>, container: &DataContainer) -> Result<Next> {
    match (phase, failure) {
        (_, Some(why)) => Err(Error::invalid(why).with_reason("Refused")),
        (Phase::Running, _) if container.is_ready() => Ok(Next::wait("it is under way")),
        (Phase::Running, _) => Err(unready(container)),
        _ => Ok(Next::Done),
    }
}
