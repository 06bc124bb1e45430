//! DataRevisions and DataResets. Their container carries them out, one at a time, and deletes them when it is
//! deleted. Here they are only accepted, and told how it went.

use copies_api::{
    DataContainer, DataContainerStatus, DataImage, DataReset, DataResetStatus, DataRevision,
    DataRevisionStatus, Home, Operation, Phase, Recorded, Stage,
};
use windvane::{access::Reads, k8s_openapi::apimachinery::pkg::apis::meta::v1::Time, prelude::*};

use crate::{
    container::Ledger,
    link::{Linking, unready},
    record::{self, RecordedKind, RecordedStatus, Recorder, Unrecorded},
    teardown,
};

/// The images that are being built, by the record ID of their revision.
const BY_REVISION: Index<DataImage> = Index::new("revision", |image| {
    let building = image.status.iter().filter(|status| status.phase == Phase::Running);
    building.filter_map(|status| Some(status.revision.as_ref()?.uid.clone())).collect()
});

pub struct Revisions;

#[windvane::reconciler(reads(DataContainer, DataImage), uses(Linking))]
impl Reconciler for Revisions {
    type Resource = DataRevision;

    async fn reconcile(&self, revision: &DataRevision, cx: &Context<Self>) -> Result<Next> {
        reconcile_request(revision, &revision.spec.container, cx).await
    }

    async fn cleanup(&self, revision: &DataRevision, cx: &Context<Self>) -> Result<Next> {
        let name = &revision.spec.container;
        let container = cx.fetch::<DataContainer>(name).await?;
        open_for_deletion(revision, container.as_ref(), cx).await?;
        let id = record::id(revision, cx);
        let status = container.and_then(|container| container.status);
        let needed_by = if status.is_some_and(|status| Ledger::of(&status).pins(&id)) {
            Some(format!("it stays until DataContainer {name} saves or loads another"))
        } else {
            let images = cx.fetch_list(Query::all().indexed(&BY_REVISION, &id)).await?;
            images.first().map(|image| format!("it stays until DataImage {} is built", image.name_any()))
        };
        let observed =
            teardown::Observed { needed_by, ..teardown::Observed::of(teardown::Kind::Revision, cx) };
        for step in teardown::plan_and_log(&observed) {
            teardown::execute(step, revision, cx).await?;
        }
        Ok(Next::Done)
    }
}

pub struct Resets;

#[windvane::reconciler(reads(DataContainer), uses(Linking))]
impl Reconciler for Resets {
    type Resource = DataReset;

    async fn reconcile(&self, reset: &DataReset, cx: &Context<Self>) -> Result<Next> {
        reconcile_request(reset, &reset.spec.container, cx).await
    }

    /// Deletes the reset's record, so that a new DataReset of the same name runs.
    async fn cleanup(&self, reset: &DataReset, cx: &Context<Self>) -> Result<Next> {
        let container = cx.get::<DataContainer>(&reset.spec.container).await?;
        open_for_deletion(reset, container.as_ref(), cx).await?;
        for step in teardown::plan_and_log(&teardown::Observed::of(teardown::Kind::Reset, cx)) {
            teardown::execute(step, reset, cx).await?;
        }
        Ok(Next::Done)
    }
}

/// The status of a save or a reset.
trait RequestStatus: RecordedStatus {
    /// The record ID of the container that has accepted the request.
    fn container_id(&self) -> Option<&String>;
    /// That container's epoch at the time.
    fn epoch(&self) -> Option<u32>;
    fn failure(&self) -> Option<&String>;
    fn set_pool(&mut self, pool: Option<Home>);
    fn accept(&mut self, container_id: String, container: &DataContainerStatus);
    fn finish(&mut self, operation: Operation, now: Time);
}

impl RequestStatus for DataRevisionStatus {
    fn container_id(&self) -> Option<&String> {
        self.container_uid.as_ref()
    }

    fn epoch(&self) -> Option<u32> {
        self.epoch
    }

    fn failure(&self) -> Option<&String> {
        self.failure.as_ref()
    }

    fn set_pool(&mut self, pool: Option<Home>) {
        self.pool = pool;
    }

    fn accept(&mut self, container_id: String, container: &DataContainerStatus) {
        self.container_uid = Some(container_id);
        self.epoch = Some(container.epoch);
        self.contents = container.image.as_ref().map(|image| image.contents.clone());
    }

    fn finish(&mut self, operation: Operation, now: Time) {
        self.phase = final_phase(&operation);
        self.failure = operation.failure;
        self.parent = operation.revision;
        self.saved_at = Some(now);
    }
}

impl RequestStatus for DataResetStatus {
    fn container_id(&self) -> Option<&String> {
        self.container_uid.as_ref()
    }

    fn epoch(&self) -> Option<u32> {
        self.epoch
    }

    fn failure(&self) -> Option<&String> {
        self.failure.as_ref()
    }

    fn set_pool(&mut self, pool: Option<Home>) {
        self.pool = pool;
    }

    fn accept(&mut self, container_id: String, container: &DataContainerStatus) {
        self.container_uid = Some(container_id);
        self.epoch = Some(container.epoch);
    }

    fn finish(&mut self, operation: Operation, _: Time) {
        self.phase = final_phase(&operation);
        self.failure = operation.failure;
        self.revision = operation.revision;
    }
}

async fn reconcile_request<K: RecordedKind<Status: RequestStatus>>(
    request: &K,
    container_name: &str,
    cx: &Context<impl Recorder<K> + Reads<DataContainer>>,
) -> Result<Next> {
    let container = cx.get::<DataContainer>(container_name).await?;
    // A record that an earlier container of this name has left is not for a request to the present one.
    let accepts = |recorded: &K::Status| match &container {
        Some(container) => placed(container).map(|_| is_for(recorded, container)),
        None => Ok(true),
    };
    if let Some(unrecorded) = record::open(request, cx, accepts).await? {
        accept(request, &unrecorded, &cx.require(container_name).await?, cx).await?;
    }
    if let Some(container) = &container
        && cx.status(|status| status.pool().is_none() && is_for(status, container))
    {
        // Release 0.1.0 did not store a reset's pool.
        cx.status(|status| status.set_pool(container.status.as_ref().and_then(|held| held.pool.clone())));
    }

    let before = cx.status(|status| status.clone());
    let mut waiting_for = None;
    if !before.is_finished() {
        let container = cx.require::<DataContainer>(container_name).await?;
        follow(request, &container, cx).await?;
        waiting_for = Some(container);
    }
    if let Err(error) = record::save(request, cx).await {
        // The container forgets the operation once this status says that it has ended, so the record must come first.
        cx.status(|status| *status = before);
        return Err(error);
    }

    let status = cx.status(|status| status.clone());
    match (status.failure(), waiting_for.filter(|_| !status.is_finished())) {
        (Some(why), _) => Err(Error::invalid(why).with_reason("Refused")),
        (None, Some(container)) if container.is_ready() => Ok(Next::wait("it is under way")),
        (None, Some(container)) => Err(unready(&container)),
        (None, None) => Ok(Next::Done),
    }
}

/// Gives a new request to its container.
async fn accept<K: RecordedKind<Status: RequestStatus>>(
    request: &K,
    unrecorded: &Unrecorded,
    container: &DataContainer,
    cx: &Context<impl Recorder<K>>,
) -> Result<()> {
    let (held, home) = placed(container)?;
    if container.is_deleted() {
        return Err(unready(container));
    }
    // A backup of release 0.1.0 has nothing that tells a finished DataReset from a new one.
    let taken_over_at = container.record().and_then(|record| record.taken_over_at.clone());
    if request.creation_timestamp() <= taken_over_at && !unrecorded.is_annotated_as_new() {
        let why = format!(
            "it was created before DataContainer {} took over its data, so it may come from a backup and have run",
            container.name_any()
        );
        return Err(record::not_found::<K>(&why, cx));
    }
    unrecorded.begin(request, home, cx).await?;
    cx.status(|status| {
        status.set_pool(Some(home.clone()));
        status.accept(container.record_id(), held);
    });
    cx.checkpoint().await
}

/// Ends an unfinished request if its container has carried it out, or never will.
async fn follow<K: RecordedKind<Status: RequestStatus>>(
    request: &K,
    container: &DataContainer,
    cx: &Context<impl Recorder<K> + Reads<DataContainer>>,
) -> Result<()> {
    placed(container)?;
    let id = record::id(request, cx);
    let own_operation = |container: &DataContainer| {
        container.status.as_ref()?.operation.clone().filter(|operation| operation.uid == id)
    };
    if !cx.status(|status| is_for(status, container)) {
        cx.status(|status| status.fail("the DataContainer that it was for has been replaced by another"));
        return Ok(());
    }
    let is_newly_restored = request.uid().as_ref() != Some(&id) && !record::is_saved(request);
    if is_newly_restored {
        // The container begins nothing until this request's record is saved, so what is read here still holds then.
        let container = cx.fetch::<DataContainer>(container.name_any()).await?;
        let epoch = container.as_ref().and_then(|container| Some(container.status.as_ref()?.epoch));
        if container.as_ref().and_then(own_operation).is_none() && cx.status(|status| status.epoch()) != epoch
        {
            cx.status(|status| status.fail("it was restored unfinished, and its copy has been reset since"));
            return Ok(());
        }
    }
    if let Some(operation) = own_operation(container)
        && operation.stage == Stage::Ended
        && record::is_saved(container)
    {
        cx.status(|status| status.finish(operation, Time(cx.now())));
    }
    Ok(())
}

async fn open_for_deletion<K: RecordedKind<Status: RequestStatus>>(
    request: &K,
    container: Option<&DataContainer>,
    cx: &Context<impl Recorder<K>>,
) -> Result<()> {
    let accepts = |recorded: &K::Status| Ok(container.is_none_or(|container| is_for(recorded, container)));
    record::open_for_deletion(request, cx, accepts).await
}

/// Returns the container's status and pool, and waits until it has them. Only then is its record ID final.
fn placed(container: &DataContainer) -> Result<(&DataContainerStatus, &Home)> {
    let status = container.status.as_ref().filter(|_| !record::has_restored_status(container));
    status.and_then(|status| Some((&status.fields, status.pool.as_ref()?))).ok_or_else(|| unready(container))
}

fn is_for(status: &impl RequestStatus, container: &DataContainer) -> bool {
    status.container_id() == Some(&container.record_id())
}

fn final_phase(operation: &Operation) -> Phase {
    if operation.failure.is_some() { Phase::Failed } else { Phase::Succeeded }
}
