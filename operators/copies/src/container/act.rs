//! Starting a copy, and saving it. Each is safe to repeat, and to cut off.

use std::net::IpAddr;

use copies_api::{Binding, DataContainer, Origin, Placement, Reference};
use tokio::time::{Instant, sleep, timeout};
use windvane::prelude::*;
use windvane_stateful::{
    agent::{Caller, Flags},
    certificates::{Identity, Subject},
    pods::PodReading,
    replacement,
};

use super::{
    Cx,
    objects::{self, INCARNATION, Objects},
};
use crate::{
    engine::{self, Login},
    link::Link,
    protocol::{AUTHORITY, CopyState, EngineState, HOST, PORT, Shelf, Task},
    sizes::{bytes, human},
    volume::{self, Volume},
};

/// What a copy may add to its image, unless it has a size.
const ROOM: u64 = 10 << 30;
/// For how long one pass asks a pod that is starting.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub struct Actor<'a> {
    pub cx: &'a Cx,
    pub container: &'a DataContainer,
    /// The ID of the container's record, which names its subvolume.
    pub id: &'a str,
    pub flags: &'a Flags,
    pub origin: &'a Origin,
    pub link: &'a Link,
}

/// A pod whose agent has the volume, and answers at the Service's address.
pub struct Running {
    pub engine: EngineState,
    agent: Caller,
    incarnation: String,
}

impl Actor<'_> {
    pub async fn start(&self) -> Result<Running> {
        let Self { cx, container, id, flags, origin, link } = *self;
        let (spec, contents, settings) =
            (&container.spec, &origin.contents, link.admit(container.spec.pods.as_ref()));
        let facts = engine::of(contents.engine).facts();
        if let Some(name) = spec.settings.iter().flat_map(|it| it.keys()).find(|name| facts.reserves(name)) {
            return Err(Error::invalid(format_args!("the setting {name} is the operator's own")));
        }
        let limit = spec.size.as_deref().map_or(Ok(contents.bytes + ROOM), bytes)?;
        if limit <= contents.bytes {
            return Err(Error::invalid(format_args!(
                "its size must be above the image's {}",
                human(contents.bytes)
            )));
        }

        let (pods, (epoch, placed)) =
            (cx.children::<Pod>().await?, cx.status(|status| (status.epoch, status.placed)));
        let owner = flags
            .users
            .user(&settings)
            .or(pods.iter().find_map(volume::user_of))
            .or(placed.and_then(|it| it.owner));
        let wanted = Placement { epoch, limit, owner };
        if placed != Some(wanted) {
            if placed.is_some_and(|placed| placed.epoch < epoch) {
                halt(cx, epoch).await?;
            }
            self.place(wanted).await?;
        }

        let (volume, (login, identity)) = (Volume::new(container, id, link, limit)?, self.keys().await?);
        let objects = Objects::new(container, contents, &volume, &login, &identity);
        let is_replaced =
            |pod: &&Pod| pod.name_any() != objects.pod_name() && pod.is_running() && !pod.is_deleted();
        if let Some(old) = pods.iter().find(is_replaced) {
            replacement::check(cx, old, objects.pod(flags, &settings)?).await?;
        }
        let door = cx.child::<Service>(objects::name(container, "")).await?.and_then(|service| service.spec);
        let selects = door.is_some_and(|spec| spec.selector.is_some())
            || pods.iter().any(|pod| pod.address().is_some());
        let entries = objects.binding(&login, &identity);
        let (bound, service, secret, binding) = tokio::join!(
            volume.provide(cx),
            cx.apply(objects.service(selects)),
            cx.apply(objects.secret.clone()),
            Binding::provide(cx, objects::name(container, "binding"), facts.type_, entries),
        );
        let (service, binding, name) = (secret.and(service)?, binding?, objects.pod_name());
        cx.status(|status| (status.binding, status.pod) = (Some(binding), Some(name.clone())));
        bound?;

        // The old pod goes first, or a quota might never let the new one in. A pod is never changed.
        let live = pods.iter().find(|pod| pod.name_any() == name);
        if let Some(evicted) = live.filter(|pod| pod.has_finished()) {
            cx.delete(evicted).await?;
        }
        cx.keep::<Pod>(&name)?;
        cx.prune().await?;
        let Some(pod) = live else {
            let pod = cx.apply(objects.pod(flags, &settings)?).await?;
            let is_owner = volume::user_of(&pod).is_none_or(|user| Some(user) == owner);
            return Err(if is_owner {
                Error::waiting(STARTING)
            } else {
                Error::poll(STARTING, Duration::ZERO)
            });
        };
        if pod.is_deleted() || pod.address().is_none() || !pod.is_running() {
            return Err(Error::waiting(pod.obstacle().as_deref().unwrap_or(STARTING)));
        }
        let address = service.spec.and_then(|spec| spec.cluster_ip).unwrap_or_default().parse()?;
        ask(address, &identity, objects.incarnation, epoch).await
    }

    pub async fn save(&self, running: &Running, name: String) -> Result<()> {
        let tell = |order: &str| format!("/{order}/{}", running.incarnation);
        let held = running.agent.post::<()>(PORT, &tell("hold"), "").await;
        held.map_err(|error| Error::poll(error.context("cannot be saved yet"), PATIENCE))?;
        let taken = self.link.order(Task::Snapshot { volume: self.id.into(), name }).await;
        let was_still = running.agent.post(PORT, &tell("release"), "").await.unwrap_or(false);
        taken.and(if was_still { Ok(()) } else { Err(Error::poll("its save is taken again", PATIENCE / 10)) })
    }

    /// Returns why the copy cannot be reset to `revision`, or with `None` to its image. Either can have been
    /// deleted while the container was orphaned or not yet restored.
    pub async fn missing_source(&self, revision: Option<&Reference>) -> Result<Option<String>> {
        let Self { cx, origin, link, .. } = *self;
        if let Some(revision) = revision {
            let exists = link.has(Shelf::Snapshots, &revision.uid).await?;
            return Ok(
                (!exists).then(|| format!("the data of DataRevision {} has been deleted", revision.name))
            );
        }
        let mut exists = origin.pool != link.home && link.has(Shelf::Replicas, &origin.uid).await?;
        if !exists && let Some(source) = Link::find(cx, &origin.pool).await? {
            exists = source.has(Shelf::Snapshots, &origin.uid).await?;
        }
        Ok((!exists).then(|| format!("the data of DataImage {} has been deleted", origin.name)))
    }

    async fn place(&self, placement: Placement) -> Result<()> {
        let (Self { cx, id, origin, link, .. }, Placement { epoch, limit, owner }) = (*self, placement);
        let from = match cx.status(|status| status.revision.clone()) {
            Some(revision) => (Shelf::Snapshots, revision.uid),
            None if origin.pool == link.home => (Shelf::Snapshots, origin.uid.clone()),
            None => {
                let from = Link::open(cx, &origin.pool).await?.as_peer(origin.contents.bytes).await?;
                link.order(Task::Fetch { image: origin.uid.clone(), from }).await?;
                (Shelf::Replicas, origin.uid.clone())
            }
        };
        link.order(Task::Place { volume: id.into(), from: Some(from), epoch, limit, owner }).await?;
        cx.status(|status| status.placed = Some(placement));
        Ok(())
    }

    /// The agent sets the password at each start, so no data depends on these.
    async fn keys(&self) -> Result<(Login, Identity)> {
        let (cx, container, now) = (self.cx, self.container, self.cx.now());
        let admin = engine::of(self.origin.contents.engine).facts().default_admin;
        let keys = cx.credentials(objects::name(container, "keys")).password("password").in_use(false);
        let keys = keys.generate(AUTHORITY.keys, || AUTHORITY.generate(now)).await?;
        let login = match &container.spec.credentials_secret {
            None => Login::new(admin, keys.text("password")?)?,
            Some(name) => {
                let given = windvane::Credentials::from(cx.require::<Secret>(name).await?);
                let login = Login::new(given.text("username").unwrap_or(admin), given.text("password")?);
                login.map_err(|error| error.context(format_args!("Secret {name}")))?
            }
        };
        let mut hosts = self.flags.hosts(&objects::name(container, ""), container);
        hosts.extend([HOST, "localhost"].map(String::from));
        let subject = Subject { name: "copy", group: None, hosts: &hosts };
        Ok((login, AUTHORITY.renew(&keys, identity(cx).await?, &subject, now)?))
    }
}

const STARTING: &str = "its pod is starting";

/// The one that was last given to a pod.
async fn identity(cx: &Cx) -> Result<Option<Identity>> {
    let mut secrets = cx.children::<Secret>().await?;
    secrets.sort_by_key(ResourceExt::creation_timestamp);
    Ok(secrets.iter().rev().find_map(|secret| Identity::from_secret(secret, "")))
}

/// Asks by way of the Service, since only that tells whether clients get through. Until each node has heard of
/// the pod, a call may go unanswered.
async fn ask(service: IpAddr, identity: &Identity, incarnation: String, epoch: u32) -> Result<Running> {
    let (began, mut why) = (Instant::now(), "its Service does not lead to its agent yet");
    while began.elapsed() < PATIENCE {
        let agent = Caller::new(identity, HOST, Some(service))?;
        let answer =
            timeout(Duration::from_millis(100).max(began.elapsed() / 2), agent.get::<CopyState>(PORT, "/"))
                .await;
        match answer.ok().and_then(Result::ok).filter(|state| state.incarnation == incarnation) {
            Some(state) if state.engine == EngineState::Starting || state.epoch != epoch => {
                why = "its engine is starting"
            }
            Some(CopyState { engine, .. }) => return Ok(Running { engine, agent, incarnation }),
            None => {}
        }
        sleep(Duration::from_millis(20).max(began.elapsed() / 20)).await;
    }
    Err(Error::poll(why, PATIENCE / 10))
}

/// Has the engine killed, if its data is from before this epoch. Until it is, the pool replaces nothing, so a pod
/// that does not obey is deleted.
pub async fn halt(cx: &Cx, epoch: u32) -> Result<()> {
    let identity = identity(cx).await?;
    for pod in cx.children::<Pod>().await?.iter().filter(|pod| !pod.is_deleted()) {
        let order = async {
            let (agent, incarnation) = (
                Caller::new(identity.as_ref()?, HOST, Some(pod.address()?)).ok()?,
                pod.labels().get(INCARNATION)?,
            );
            agent.post::<()>(PORT, &format!("/halt/{incarnation}"), epoch.to_string()).await.ok()
        };
        if timeout(PATIENCE, order).await != Ok(Some(())) {
            cx.delete(pod).await?;
        }
    }
    Ok(())
}
