//! One DataImage: a pod that fills a volume, of which a snapshot is then taken.

mod build;

use build::Plan;
use copies_api::{DEFAULT_POOL, DataContainer, DataImage, DataRevision, Phase, Recorded, Reference};
use windvane::prelude::*;
use windvane_stateful::errand::{self, Progress};

use crate::{
    link::{Link, Linking, unready},
    pool::PoolFlags,
    protocol::{Built, Shelf, Task},
    record::{self, Unrecorded},
    sizes::{bytes, human},
    teardown,
    volume::{self, Volume, Volumes},
};

/// With the kubelet's delays, that is two and a half minutes for a source that is still starting.
const ATTEMPTS: i32 = 5;
const DEFAULT_SPACE: &str = "100Gi";
const BY_IMAGE: Index<DataContainer> = Index::new("image", |copy| {
    copy.status.iter().filter_map(|it| Some(it.image.as_ref()?.uid.clone())).collect()
});

pub struct Images {
    pub flags: PoolFlags,
}

type Cx = Context<Images>;

#[windvane::reconciler(
    owns(Pod),
    reads(ConfigMap, DataContainer, DataRevision, Secret),
    uses(Linking, Volumes)
)]
impl Reconciler for Images {
    type Resource = DataImage;

    async fn reconcile(&self, image: &DataImage, cx: &Context<Self>) -> Result<Next> {
        let unrecorded = record::open(image, cx, |_| Ok(true)).await?;
        if cx.status(|status| status.phase) == Phase::Running {
            self.build(image, unrecorded, cx).await?;
            // Once the pod is gone, only the status has its report.
            cx.checkpoint().await?;
        }
        record::save(image, cx).await?;
        let tidied = tidy(image, cx).await;
        record::save(image, cx).await?;
        match cx.status(|status| status.failure.clone()) {
            Some(why) => {
                if tidied.is_err() {
                    cx.wake_by(cx.now() + Duration::from_secs(2));
                }
                Err(Error::invalid(why).with_reason("BuildFailed"))
            }
            None => tidied.map(|()| Next::Done),
        }
    }

    async fn cleanup(&self, image: &DataImage, cx: &Context<Self>) -> Result<Next> {
        record::open_for_deletion(image, cx, |_| Ok(true)).await?;
        let id = record::id(image, cx);
        let copies = cx.fetch_list(Query::all().everywhere().indexed(&BY_IMAGE, &id)).await?;
        // The names in other namespaces are not for this one's users.
        let user = match copies.iter().find(|copy| copy.namespace() == image.namespace()) {
            Some(copy) => Some(format!("DataContainer {}", copy.name_any())),
            None => (!copies.is_empty()).then(|| "a copy in another namespace".to_owned()),
        };
        let observed = teardown::Observed {
            needed_by: user.map(|user| format!("it stays while {user} needs it")),
            has_pod: volume::has_pod(&cx.using()).await?,
            ..teardown::Observed::of(teardown::Kind::Image, cx)
        };
        for step in teardown::plan_and_log(&observed) {
            match step {
                teardown::Step::DeletePods => volume::delete(&cx.using()).await?,
                step => teardown::execute(step, image, cx).await?,
            }
        }
        Ok(Next::Done)
    }
}

impl Images {
    /// Returns once it has succeeded or failed.
    async fn build(&self, image: &DataImage, unrecorded: Option<Unrecorded>, cx: &Cx) -> Result<()> {
        let revision = match image.spec.source.as_ref().and_then(|source| source.revision.as_ref()) {
            Some(name) => Some(pin(name, cx).await?),
            None => None,
        };
        let plan = Plan::new(image, revision.as_ref())?;
        let revisions_pool = revision.as_ref().and_then(|revision| revision.status.as_ref()?.pool.clone());
        let home = match cx.status(|status| status.pool.clone()).or(revisions_pool) {
            Some(home) => home,
            None => {
                let name = image.spec.pool.as_deref().unwrap_or(DEFAULT_POOL);
                Link::choose(cx, name, self.flags.namespace(cx)).await?
            }
        };
        let id = record::id(image, cx);
        let (link, limit) = (
            Link::open(cx, &home).await?,
            bytes(image.spec.build_space.as_deref().unwrap_or(DEFAULT_SPACE))?,
        );
        let (volume, settings) =
            (Volume::new(image, &id, &link, limit)?, link.admit(image.spec.pods.as_ref()));
        let pod = plan.pod(&id, &self.flags.agent, &volume, &settings)?;
        if let Some(unrecorded) = unrecorded {
            unrecorded.begin(image, &home, cx).await?;
        }
        cx.status(|status| (status.pool, status.pod) = (Some(home), Some(pod.name_any())));
        cx.checkpoint().await?;
        record::save(image, cx).await?;

        let pods = cx.children::<Pod>().await?;
        if !pods.iter().any(|live| live.name_any() == pod.name_any()) {
            plan.require_inputs(cx).await?;
        }
        let owner = self.flags.agent.users.user(&settings).or(pods.iter().find_map(volume::user_of));
        let from = revision.map(|revision| (Shelf::Snapshots, revision.record_id()));
        link.order(Task::Place { volume: id.clone(), from, epoch: 1, limit, owner }).await?;
        volume.provide(cx).await?;
        cx.keep::<Pod>(pod.name_any())?;
        cx.prune().await?;

        let failure = match errand::run::<Built>(cx, pod).await? {
            Progress::Done(built) => {
                link.order(Task::Snapshot { volume: id.clone(), name: id }).await?;
                cx.status(|status| {
                    (status.phase, status.size) = (Phase::Succeeded, Some(human(built.bytes)));
                    status.contents = Some(plan.contents(built));
                });
                return Ok(());
            }
            Progress::Refused(why) => why,
            Progress::Running { failures, trouble: Some(why) } if failures >= ATTEMPTS => why,
            // At once for a pod that is new, whose user the platform may have picked.
            Progress::Running { .. } if pods.is_empty() => {
                return Err(Error::poll("it is being built", Duration::ZERO));
            }
            Progress::Running { trouble, .. } => {
                return Err(Error::waiting(trouble.as_deref().unwrap_or("it is being built")));
            }
        };
        cx.status(|status| (status.phase, status.failure) = (Phase::Failed, Some(failure)));
        Ok(())
    }
}

/// The revision that an image is made of. The pin holds from when the image has its pool.
async fn pin(name: &str, cx: &Cx) -> Result<DataRevision> {
    let revision = cx.require::<DataRevision>(name).await?;
    let reference = Some(Reference { name: name.into(), uid: revision.record_id() });
    if cx.status(|status| status.pool.is_some() && status.revision == reference) {
        return Ok(revision);
    }
    let saved =
        revision.status.as_ref().filter(|status| status.phase == Phase::Succeeded && !revision.is_deleted());
    cx.status(|status| status.revision = saved.and(reference));
    saved.ok_or_else(|| unready(&revision))?;
    cx.checkpoint().await?;
    if cx.fetch::<DataRevision>(name).await?.is_none_or(|now| now.uid() != revision.uid() || now.is_deleted())
    {
        cx.status(|status| status.revision = None);
        return Err(Error::waiting(format_args!("DataRevision {name} is being deleted")));
    }
    Ok(revision)
}

/// Removes all that the build had.
async fn tidy(image: &DataImage, cx: &Cx) -> Result<()> {
    volume::remove(&cx.using()).await?;
    if cx.status(|status| status.pod.is_some()) {
        record::delete_subvolume(image, Shelf::Volumes, cx).await?;
        cx.status(|status| status.pod = None);
    }
    Ok(())
}
