//! Carrying out one step. Each is safe to repeat, and to be cut off.

use tokio::time::timeout;
use windvane::{futures::future::join_all, prelude::*};
use windvane_stateful::{
    agent::within,
    errand::{self, Progress},
};

use crate::{
    agent::protocol::{AGENT_PORT, ORDER, Order, Task},
    client::Client,
    cluster::Cx,
    objects::Objects,
    observe::{Holdings, Line, Observation},
    plan::{Impasse, Seat, Seed, Step},
    source::{Errand, Source},
};

const CALL_LIMIT: Duration = Duration::from_secs(10);
/// etcd goes on past this, and the member does not count as serving until it is through.
const DEFRAGMENT_LIMIT: Duration = Duration::from_secs(30);

pub struct Actor<'a> {
    pub cx: &'a Cx,
    pub objects: &'a Objects<'a>,
    pub held: &'a Holdings,
    pub seen: &'a Observation,
    pub source: Option<&'a Source>,
}

impl Actor<'_> {
    pub async fn take(&self, step: &Step) -> Result<()> {
        let Self { cx, objects, held, seen, .. } = *self;
        let id = |seat| seen.view.member(seat).map(|member| member.id).ok_or_else(unplanned);
        let pod = |seat| held.pods.get(&seat).ok_or_else(unplanned);
        if matches!(step, Step::Found(..) | Step::AddLearner(_) | Step::Remove(..)) {
            // None may rest on an old spec or status, and the epoch must be on record before the cluster grows.
            cx.checkpoint().await?;
        }
        if matches!(step, Step::Found(..) | Step::Remove(..) | Step::DeleteVolume(..) | Step::AbandonPod(_)) {
            // These rest on the state of the pods and PVCs. A delete alone does not read its own target again.
            cx.confirm().await?;
        }
        match *step {
            Step::Deliver(seat) => self.deliver(seat).await,
            Step::Found(seat, seed) => {
                let task = match seed {
                    Seed::Nothing => Task::Found,
                    Seed::OwnData => Task::Rebuild,
                    Seed::Snapshot => Task::Restore { from: self.source.ok_or_else(unplanned)?.file.clone() },
                };
                self.order(seat, seen.view.epoch.saturating_add(1), task).await
            }
            Step::Join(seat) => {
                let entry = |(seat, _)| format!("{}={}", objects.member(seat), objects.peer_url(seat));
                let cluster = Vec::from_iter(seen.view.members().map(entry)).join(",");
                self.order(seat, seen.view.epoch, Task::Join { cluster }).await
            }
            Step::AddLearner(seat) => call(self.leader()?.add_learner(objects.peer_url(seat))).await,
            Step::Promote(seat) => call(self.leader()?.promote(id(seat)?)).await,
            Step::HandOverTo(seat) => call(self.leader()?.hand_over(id(seat)?)).await,
            Step::Remove(seat, _) => call(self.leader()?.remove(id(seat)?)).await,
            Step::Disarm(alarm) => call(self.leader()?.disarm(alarm)).await,
            Step::Defragment(seat) => {
                timeout(DEFRAGMENT_LIMIT, self.line(seat)?.etcd.defragment()).await.unwrap_or(Ok(()))
            }
            Step::DeleteVolume(seat, _) => cx.delete(held.claims.get(&seat).ok_or_else(unplanned)?).await,
            Step::DeletePod(seat, _) => cx.delete(pod(seat)?).await,
            Step::AbandonPod(seat) => cx.delete(pod(seat)?).forced().await,
            Step::Stuck(Impasse::NoSpace) => {
                // etcd counts what a compaction has freed only at its next commit, and a full one makes
                // none. Beginning a snapshot does.
                join_all(
                    seen.lines.values().map(|line| call(async { line.etcd.snapshot().await.map(drop) })),
                )
                .await;
                Ok(())
            }
            Step::Wait(_) | Step::Stuck(_) | Step::Done => Ok(()),
        }
    }

    /// Reads the whole snapshot, before anything is made for it.
    pub async fn verify(cx: &Cx, objects: &Objects<'_>, source: &Source) -> Result<()> {
        run(cx, objects, source, &["verify"], None).await.map(drop)
    }

    async fn deliver(&self, seat: Seat) -> Result<()> {
        let (cx, objects, source) = (self.cx, self.objects, self.source.ok_or_else(unplanned)?);
        let command = ["deliver", &objects.member_host(seat), &source.id()];
        let name = run(cx, objects, source, &command, Some(objects.name("tls"))).await?;
        // The plan will see the snapshot if it is still there, and otherwise ask again.
        match self.held.errands.iter().find(|pod| pod.name_any() == name) {
            Some(pod) => cx.delete(pod).await,
            None => Ok(()),
        }
    }

    async fn order(&self, seat: Seat, epoch: u32, task: Task) -> Result<()> {
        let nonce = self.seen.view.place(seat).report.as_ref().ok_or_else(unplanned)?.nonce;
        call(self.line(seat)?.agent.send(AGENT_PORT, ORDER, &Order { nonce, epoch, task })).await
    }

    fn leader(&self) -> Result<&Client> {
        let leader = self.seen.view.leader().ok_or_else(|| Error::waiting("no leader answers"))?;
        Ok(&self.line(leader)?.etcd)
    }

    fn line(&self, seat: Seat) -> Result<&Line> {
        self.seen.lines.get(&seat).ok_or_else(unplanned)
    }
}

/// Returns the name of the pod, once it has succeeded.
async fn run(
    cx: &Cx,
    objects: &Objects<'_>,
    source: &Source,
    command: &[&str],
    secret: Option<String>,
) -> Result<String> {
    let settings = objects.cluster.spec.pods.as_ref();
    let pod = source.pod(objects.cluster, objects.flags, Errand { command, secret, settings })?;
    let name = pod.name_any();
    match errand::run(cx, pod).await? {
        Progress::Done(()) => Ok(name),
        Progress::Refused(why) => Err(Error::invalid(format_args!("{why}; to try again, delete Pod {name}"))
            .with_reason("SnapshotRefused")),
        Progress::Running { trouble, .. } => {
            let trouble = trouble.map(|trouble| format!(": {trouble}")).unwrap_or_default();
            Err(Error::waiting(format_args!("Pod {name} is reading the snapshot{trouble}")))
        }
    }
}

/// etcd refuses much for a few seconds after any change, so a refusal is a reason to wait.
async fn call(request: impl Future<Output = Result<()>>) -> Result<()> {
    within(CALL_LIMIT, request).await.map_err(Error::waiting)
}

fn unplanned() -> Error {
    Error::failed("the step does not fit what was observed")
}
