//! Making one child be as wanted.

use std::{marker::PhantomData, sync::Arc};

use futures::future::BoxFuture;
use http::Method;
use kube::{api::PropagationPolicy, core::Status};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Context, Site, contention::Repair, read::Purpose};
use crate::{
    Error, Key, Kind, Object, Result,
    access::Owns,
    cache::{Stored, Version},
    child::{Bond, CREATE_ONLY, Marks, ParentRecord, drift, fold::fold, inline_string_data},
    cluster::{Call, Deletion, Fault, Manner},
};

/// Each attempt follows a lost race or a repair, so few are ever needed.
const ATTEMPTS: usize = 8;

impl<A> Context<A> {
    /// Makes a child be as `child` says, and returns it as the server has it.
    ///
    /// This is server-side apply. Drift is repaired, a field that is no longer set goes away, one
    /// that was never set stays whoever's it is, and nothing is sent if nothing would change. The
    /// namespace defaults to the parent's. An object of that name that is not this parent's is left
    /// alone, and reported as a `Conflict`.
    ///
    /// The child is deleted with its parent, unless it is [`retained`](Apply::retained).
    pub fn apply<K: Object>(&self, child: K) -> Apply<'_, K>
    where
        A: Owns<K>,
    {
        Apply::new(&self.site, self.site.want(Kind::of::<K>(), Key::of(&child), &child))
    }

    /// Makes a child, such as a Job, once. It is never repaired or pruned.
    ///
    /// Returns `None` if it was made and has since been deleted: an annotation on the parent remembers the
    /// names asked for lately. A foreign parent has no such memory, so there it is made again.
    ///
    /// Name the child after what it acts on, such as a version. `metadata.generation` starts again at 1 in a restore.
    pub async fn run_once<K: Object>(&self, child: K) -> Result<Option<K>>
    where
        A: Owns<K>,
    {
        let site = &self.site;
        let wish = Wish { once: true, ..site.want(Kind::of::<K>(), Key::of(&child), &child)? };
        let (kind, key) = (wish.kind.clone(), wish.key.clone());
        let child = match site.pass.has_run(&kind, &key) {
            true => site.child(&kind, &wish.key).await.inspect(|_| site.settle())?,
            false => Some(site.grant(wish).await?),
        };
        site.pass.note_run(&kind, &key);
        site.hand_out_any(&kind, child)
    }
}

/// An apply, sent when awaited. See [`Context::apply`].
#[must_use = "an apply does nothing until it is awaited"]
pub struct Apply<'a, K> {
    site: &'a Site,
    wish: Result<Wish>,
    output: PhantomData<fn() -> K>,
}

/// One child, as wanted.
pub(super) struct Wish {
    pub kind: Kind,
    pub key: Key,
    pub body: Value,
    pub retained: bool,
    pub once: bool,
    /// Whether it is a Secret with generated values.
    pub holds_credentials: bool,
    pub replace: Option<PropagationPolicy>,
    /// The paths of maps to which nobody else may add.
    pub exclusive: Vec<Vec<String>>,
    /// If set, the body was made from this state of the child, and must not be applied to another.
    pub based_on: Option<Option<Version>>,
}

impl<'a, K> Apply<'a, K> {
    pub(super) fn new(site: &'a Site, wish: Result<Wish>) -> Self {
        Self { site, wish, output: PhantomData }
    }

    /// For data: the child is never pruned or replaced, and outlives its parent. A new parent of the
    /// same kind, namespace and name takes it back.
    pub fn retained(self) -> Self {
        Self { wish: self.wish.map(|wish| Wish { retained: true, ..wish }), ..self }
    }

    /// As [`retained`](Self::retained), for when that is the user's choice.
    pub fn retained_if(self, retained: bool) -> Self {
        if retained { self.retained() } else { self }
    }

    /// Makes this a compare-and-swap: the child is written only if it is still as it was read, or still
    /// absent. Otherwise the pass starts over. Where nothing would change, only the cache is asked.
    pub fn based_on(self, read: Option<&K>) -> Self
    where
        K: Object,
    {
        let version = read.map(|read| read.meta().resource_version.as_deref().unwrap_or_default().parse());
        let wish = self.wish.and_then(|wish| {
            let unread = |_| {
                Error::invalid(format_args!("{} {} has no version: pass what was read", wish.kind, wish.key))
            };
            Ok(Wish { based_on: Some(version.transpose().map_err(unread)?), ..wish })
        });
        Self { wish, ..self }
    }

    /// Keys that others add to the map at this path, such as `["data"]`, are drift too, and removed.
    pub fn exclusive<'p>(mut self, path: impl IntoIterator<Item = &'p str>) -> Self {
        if let Ok(wish) = &mut self.wish {
            wish.exclusive.push(path.into_iter().map(str::to_owned).collect());
        }
        self
    }

    /// If a change can't be made in place, deletes the child with this policy and makes it anew.
    /// Without this, the parent stalls with the reason `Immutable`.
    ///
    /// Nothing is deleted unless the server would accept the new child.
    pub fn replace_if_immutable(self, policy: PropagationPolicy) -> Self {
        Self { wish: self.wish.map(|wish| Wish { replace: Some(policy), ..wish }), ..self }
    }
}

impl<'a, K: DeserializeOwned + 'a> IntoFuture for Apply<'a, K> {
    type Output = Result<K>;
    type IntoFuture = BoxFuture<'a, Result<K>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let wish = self.wish?;
            self.site.hand_out(&wish.kind.clone(), &*self.site.grant(wish).await?)
        })
    }
}

/// Where one attempt has left a child.
enum Attempt {
    Done(Arc<Stored>),
    /// Another controller keeps changing it, and it is left as it is for now.
    Deferred(Arc<Stored>),
    /// A patch of ours has prepared it for the apply, on the condition that nobody else had changed it.
    Prepared(Arc<Stored>),
    Again(Option<Arc<Stored>>),
}

impl Site {
    /// Notes that a child is wanted. Until it has been granted, nothing can be pruned.
    pub(super) fn want(&self, kind: Kind, key: Key, child: &impl Serialize) -> Result<Wish> {
        self.pass.ledger().unsettled += 1;
        let key = self.keep(&kind, key)?;
        let mut body = serde_json::to_value(child)?;
        if kind.is_core("Secret") {
            self.pass.secrets.learn_data(&inline_string_data(&mut body)?);
        }
        Ok(Wish {
            kind,
            key,
            body,
            retained: false,
            once: false,
            holds_credentials: false,
            replace: None,
            exclusive: Vec::new(),
            based_on: None,
        })
    }

    fn settle(&self) {
        self.pass.ledger().unsettled -= 1;
    }

    pub(super) async fn grant(&self, mut wish: Wish) -> Result<Arc<Stored>> {
        let bond = match wish.retained {
            true => Bond::Retained,
            false if self.is_home() && self.lineage.can_own(&wish.key) => Bond::OwnerReference,
            false => Bond::Cleanup,
        };
        let mut live = self.cached_child(&wish.kind, &wish.key).await?;
        // Whatever is needed to find the child again is written before the child is.
        if bond == Bond::Cleanup && self.is_home() {
            self.pass.guard_deletion().await?;
        }
        if let Some(cluster) = self.lineage.management_cluster()
            && self.pass.controller.outline.may_mark_parent()
        {
            self.pass.record(ParentRecord::ManagementClusters, cluster).await?;
        }
        if !self.access.owned().any(|kind| *kind == wish.kind) {
            self.pass.record_kind(&wish.kind).await?;
        }
        let fingerprint = self.lineage.fingerprint((&wish.body, bond, wish.once, &wish.exclusive));
        let is_fulfilled = |live: &mut Arc<Stored>| {
            live.fulfils.get() == Some(&fingerprint)
                && wish.based_on.is_none_or(|at| at == Some(live.version))
        };
        if let Some(child) = live.take_if(is_fulfilled) {
            self.settle();
            return Ok(child);
        }
        wish.body = self.lineage.stamp(&wish.kind, &wish.key, wish.body, bond, wish.once);
        for _ in 0..ATTEMPTS {
            let mut attempt = match live {
                Some(live) => self.update(&wish, live).await?,
                None => self.create(&wish).await?,
            };
            // After the apply, so that one that is refused has removed nothing.
            if let Attempt::Done(child) = &attempt
                && !wish.exclusive.is_empty()
                && let Some(mut patch) = drift::strays(&wish.body, &child.decode()?, &wish.exclusive)
            {
                patch["metadata"]["resourceVersion"] = json!(child.version.to_string());
                attempt = match self.must_back_off(&wish).await? {
                    true => Attempt::Deferred(child.clone()),
                    false => self.mend(&wish, &patch).await.inspect(|_| self.count_repair(wish.repair()))?,
                };
            }
            match attempt {
                Attempt::Done(child) => {
                    // A run-once child that exists is left as it is, and so may not be as wanted.
                    if !child.deleting && !wish.once {
                        let _ = child.fulfils.set(fingerprint);
                    }
                    self.settle();
                    return Ok(child);
                }
                Attempt::Deferred(child) => {
                    self.settle();
                    return Ok(child);
                }
                Attempt::Prepared(child) => {
                    wish.based_on = wish.based_on.map(|_| Some(child.version));
                    live = Some(child);
                }
                Attempt::Again(now) => live = now,
            }
        }
        Err(wish.stale())
    }

    async fn create(&self, wish: &Wish) -> Result<Attempt> {
        if wish.based_on.flatten().is_some() {
            // What it was made from is outside the children's watch, or has gone since.
            return self.look_again(wish).await;
        }
        self.pass.confirm_alive().await?;
        let call = self.apply_call(wish, json!({"resourceVersion": CREATE_ONLY}));
        match self.write(&wish.key, call.creating(&wish.key)).await? {
            Ok(child) => Ok(Attempt::Done(child)),
            Err(fault) if fault.code() == Some(409) => self.look_again(wish).await,
            Err(fault) => Err(wish.refused(fault)),
        }
    }

    async fn update(&self, wish: &Wish, live: Arc<Stored>) -> Result<Attempt> {
        let Wish { kind, key, .. } = wish;
        if !self.is_usable(&live) {
            // It may be outside the children's watch, and we must hear when it goes.
            let now = self.read_unrecorded(kind, key).await??;
            let is_still_there = now.is_some_and(|now| now.revision() == live.revision());
            return if is_still_there {
                Err(self.obstacle(kind, &live).await)
            } else {
                self.look_again(wish).await
            };
        }
        if wish.based_on.is_some_and(|version| version != Some(live.version)) {
            return Err(wish.stale());
        }
        if !wish.once
            && let Some(owners) = self.lineage.without_unwanted_owners(&live, &wish.body)
        {
            if self.must_back_off(wish).await? {
                return Ok(Attempt::Deferred(live));
            }
            self.count_repair(wish.repair());
            let patch =
                json!({"metadata": {"resourceVersion": live.version.to_string(), "ownerReferences": owners}});
            return self.mend(wish, &patch).await;
        }
        if wish.once || Marks::of(&live).records(&wish.body) && self.damage(wish, &live)?.is_empty() {
            return Ok(Attempt::Done(live));
        }
        if self.must_back_off(wish).await? {
            return Ok(Attempt::Deferred(live));
        }
        if let Some(patch) = self.field_ownership_patch(wish, &live).await? {
            return self.mend(wish, &patch).await;
        }
        if wish.body["metadata"]["ownerReferences"].is_array() && !self.lineage.owns(&live) {
            // The collector takes the reference off for `--cascade=orphan`, and we may hear of that
            // before we hear that the parent is being deleted. Putting it back would doom the child.
            self.pass.confirm_parent().await?;
        }
        // Every check above was made on this version. A later one may have been orphaned or given to another parent.
        let call =
            self.apply_call(wish, json!({"uid": live.uid, "resourceVersion": live.version.to_string()}));
        match self.write(key, call).await? {
            Ok(child) => {
                if child.version != live.version {
                    self.count_repair(wish.repair());
                }
                Ok(Attempt::Done(child))
            }
            Err(fault) if fault.code() == Some(409) => self.look_again(wish).await,
            Err(Fault::Refused(status)) if status.code == 422 => self.overcome(wish, &live, status).await,
            Err(fault) => Err(wish.refused(fault)),
        }
    }

    /// Whether the child is to be left as it is for now, because another controller keeps changing it.
    async fn must_back_off(&self, wish: &Wish) -> Result<bool> {
        match wish.based_on {
            // The author relies on a compare-and-swap having been written.
            Some(_) => self.repair_pause(wish.repair()).await?.map_or(Ok(false), Err),
            None => self.defers(wish.repair()).await,
        }
    }

    /// The server calls our update invalid. The fault may be a race, a hand edit, an immutable
    /// field, or the author's.
    async fn overcome(&self, wish: &Wish, live: &Arc<Stored>, status: Box<Status>) -> Result<Attempt> {
        let (Wish { kind, key, .. }, server) = (wish, &self.cluster.server);
        // The cache drops `managedFields`, so this reads past it.
        let text = match server.send(Call::get(kind, key)).await {
            Err(fault) if fault.code() == Some(404) => return self.look_again(wish).await,
            answer => answer?,
        };
        let now = server.parse(kind, &text)?;
        if now.revision() != live.revision() {
            return self.look_again(wish).await;
        }
        // A create is validated before its name is found to be taken.
        let trial = Call::list(kind, key.namespace()).json(Method::POST, &wish.body).param("dryRun", "All");
        let objection = server.send(trial).await.err().filter(|fault| fault.code() != Some(409));

        let marks = Marks::of(&now);
        if objection.is_none() || marks.records(&wish.body) {
            let causes = status.details.iter().flat_map(|details| &details.causes);
            let causes: Vec<&str> = causes.map(|cause| &*cause.field).collect();
            let mut whole: Value = serde_json::from_str(&text)?;
            let mut entries = Vec::deserialize(whole["metadata"]["managedFields"].take()).unwrap_or_default();
            if fold(&mut entries, &server.operator, &self.damage(wish, &now)?, &causes) {
                let patch = json!({"metadata": {"resourceVersion": now.version.to_string(), "managedFields": entries}});
                return self.mend(wish, &patch).await;
            }
        }
        let refusal = wish.refused(Fault::Refused(status));
        match objection {
            Some(fault) if matches!(fault.code(), Some(400 | 422)) => return Err(refusal),
            // A full quota, or a webhook that is down: there is no telling yet whose fault it is.
            Some(fault) => {
                return Err(Error::failed(format_args!(
                    "{refusal}; and a trial of a new one failed: {fault}"
                )));
            }
            None => {}
        }
        match wish.replace.clone().filter(|_| !wish.retained && !marks.is_retained() && !self.is_orphaning())
        {
            None => Err(refusal.with_reason("Immutable")),
            Some(_) if !self.is_usable(&now) => Ok(Attempt::Again(Some(now))),
            Some(policy) => {
                self.confirm_view(Purpose::Delete(&now.uid)).await?;
                self.confirm_lists().await?;
                Ok(Attempt::Again(match self.remove(kind, &now, Manner::if_unchanged(policy)).await? {
                    Deletion::Gone => None,
                    Deletion::Lingering(remains) => Some(remains),
                }))
            }
        }
    }

    /// Sends a merge patch that prepares the child for another attempt.
    async fn mend(&self, wish: &Wish, patch: &Value) -> Result<Attempt> {
        match self.write(&wish.key, Call::get(&wish.kind, &wish.key).merge_patch(patch)).await? {
            Err(fault) if matches!(fault.code(), Some(404 | 409)) => self.look_again(wish).await,
            answer => Ok(Attempt::Prepared(answer.map_err(|fault| wish.refused(fault))?)),
        }
    }

    fn damage(&self, wish: &Wish, live: &Stored) -> Result<Vec<drift::Damage>> {
        let owned = live.applied_by(&self.cluster.server.operator);
        // With no entry at all, every field counts as lost.
        let owned = owned.unwrap_or_else(|| json!({"f:": {}}));
        Ok(drift::damage(&wish.body, &live.decode()?, &owned))
    }

    async fn look_again(&self, wish: &Wish) -> Result<Attempt> {
        Ok(Attempt::Again(self.cluster.sources(&wish.kind).fetch(&wish.key).await?))
    }

    /// `preconditions` are fields of `metadata`.
    fn apply_call(&self, wish: &Wish, preconditions: Value) -> Call {
        let mut body = wish.body.clone();
        json_patch::merge(&mut body["metadata"], &preconditions);
        Call::apply(&wish.kind, &wish.key, &self.cluster.server.operator, &body)
    }
}

impl Wish {
    fn repair(&self) -> Repair<'_> {
        Repair { kind: &self.kind, key: &self.key, desired: &self.body }
    }

    fn stale(&self) -> Error {
        Error::stale(format_args!("{} {}", self.kind, self.key))
    }

    fn refused(&self, fault: Fault) -> Error {
        Error::from(fault).context(format_args!("cannot apply {} {}", self.kind, self.key))
    }
}
