//! Deleting one object.

use std::sync::Arc;

use futures::future::BoxFuture;
use kube::{ResourceExt, api::PropagationPolicy};

use super::{Context, Site, read::Purpose};
use crate::{
    Error, Key, Kind, Object, Result,
    access::{Deletes, Role},
    cache::{Revision, Stored},
    child::Claim,
    cluster::{Deletion, Manner},
};

impl<A> Context<A> {
    /// Deletes an object that was read: that very object, and none that has since taken its name.
    /// One that is gone already is no error.
    ///
    /// With `owns(K)` it must be this parent's child, retained or not. `deletes(K)` allows any.
    ///
    /// It first reads the parent again, and all that the reconcile has read by name or as its children. If any of those
    /// has changed, nothing is deleted and the reconcile starts over.
    pub fn delete<K: Object>(&self, object: &K) -> Delete<'_>
    where
        A: Deletes<K>,
    {
        Delete::new(&self.site, Kind::of::<K>(), object)
    }
}

/// A delete, sent when awaited. See [`Context::delete`].
#[must_use = "a delete does nothing until it is awaited"]
pub struct Delete<'a> {
    site: &'a Site,
    kind: Kind,
    key: Key,
    uid: Option<String>,
    manner: Manner,
}

impl<'a> Delete<'a> {
    pub(super) fn new(site: &'a Site, kind: Kind, object: &impl ResourceExt) -> Self {
        let manner = Manner { propagation: PropagationPolicy::Background, unchanged: false, forced: false };
        Self { site, kind, key: Key::of(object), uid: object.uid(), manner }
    }

    /// What happens to the object's own dependents. Default: they are deleted in the background,
    /// also a Job's pods, which the API alone would leave behind.
    pub fn propagation(mut self, policy: PropagationPolicy) -> Self {
        self.manner.propagation = policy;
        self
    }

    /// Removes a pod at once, without waiting for its node to say that it has ended. On a node that is
    /// cut off it goes on running, so use this only once it can do no more harm.
    pub fn forced(mut self) -> Self {
        self.manner.forced = true;
        self
    }

    async fn send(self) -> Result<()> {
        let Self { site, kind, key, uid, manner } = self;
        let key = site.locate(&kind, key)?;
        let uid =
            uid.ok_or_else(|| Error::invalid(format_args!("{kind} {key} has no UID: delete what was read")))?;
        let Some(live) = site.cluster.sources(&kind).fetch(&key).await?.filter(|live| *live.uid == uid)
        else {
            site.pass.ledger().deleted.insert(uid.into());
            return Ok(());
        };
        let is_child = site.access.allows(Role::Owns, &kind) && site.lineage.claim(&live) == Claim::Ours;
        if !is_child && !site.access.allows(Role::Deletes, &kind) {
            return Err(Error::invalid(format_args!(
                "{kind} {key} is not a child, and `deletes({kind})` is not declared"
            )));
        }
        if is_child && site.is_orphaning() {
            site.pass.ledger().has_spared_child = true;
            return Ok(());
        }
        if !live.deleting || manner.forced {
            site.confirm_view(Purpose::Delete(&uid)).await?;
            site.remove(&kind, &live, manner).await?;
        }
        site.pass.ledger().deleted.insert(uid.into());
        Ok(())
    }
}

impl<'a> IntoFuture for Delete<'a> {
    type Output = Result<()>;
    type IntoFuture = BoxFuture<'a, Result<()>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}

impl Site {
    pub(super) async fn remove(&self, kind: &Kind, object: &Arc<Stored>, manner: Manner) -> Result<Deletion> {
        self.pass.check_running()?;
        let what = format!("{kind} {}", object.key);
        let deletion =
            self.cluster.delete(kind, object, manner).await.map_err(|fault| match fault.code() {
                Some(409) => Error::stale(&what),
                _ => Error::from(fault).context(format_args!("cannot delete {what}")),
            })?;
        let mut ledger = self.pass.ledger();
        ledger.inputs.retain(|input| input.key != object.key || input.kind != *kind);
        ledger.deleted.insert(object.uid.clone());
        ledger.own_writes.push(match &deletion {
            Deletion::Gone => Revision::removal(&object.uid),
            Deletion::Lingering(remains) => remains.revision(),
        });
        Ok(deletion)
    }
}
