//! What a reconcile can do. Each file adds one family of methods to [`Context`].
//!
//! The typed methods only check the declared access and convert. The work is in [`Site`], which has
//! no type parameters.

mod adopt;
mod apply;
mod cascade;
mod child_reads;
mod children;
mod conflict;
mod contention;
mod credentials;
mod delete;
mod dry_run;
mod dynamic;
mod edit;
mod field_ownership;
mod list;
mod read;
mod remote;
mod report;
mod subresource;

use std::{marker::PhantomData, sync::Arc};

use jiff::Timestamp;
use serde::de::DeserializeOwned;

pub use apply::Apply;
pub(crate) use child_reads::ChildRead;
pub(crate) use contention::Repairs;
pub use credentials::{Credentials, EnsureCredentials};
pub use delete::Delete;
pub use edit::Fields;
pub(crate) use list::{Filter, Listed};
pub use list::{Index, Query};
pub use subresource::{Eviction, Scale, StatusOf, Subresource, SubresourceCall};

use crate::{
    Key, Kind, Result,
    access::{Access, Uses, UsesRawClient},
    cache::Stored,
    child::Lineage,
    cluster::{Call, Cluster, Fault},
    controller::Pass,
};

/// One reconcile's way to the cluster, limited to what `A` has declared.
///
/// Calls take `&self`, so they can run side by side under `try_join!`.
///
/// | to | use | declare |
/// |---|---|---|
/// | say what should exist | [`apply`](Self::apply), [`keep`](Self::keep), [`prune`](Self::prune), [`credentials`](Self::credentials), [`run_once`](Self::run_once) | `owns` |
/// | read children | [`child`](Self::child), [`children`](Self::children) | `owns` |
/// | read anything | [`get`](Self::get), [`require`](Self::require), [`list`](Self::list), [`fetch`](Self::fetch) | `reads` |
/// | change others' objects | [`edit`](Self::edit), [`withdraw`](Self::withdraw) | `edits` |
/// | delete | [`delete`](Self::delete), [`confirm`](Self::confirm) | `owns` or `deletes` |
/// | call a subresource | [`evict`](Self::evict), [`subresource`](Self::subresource) | `calls` |
/// | report | [`status`](Self::status), [`condition`](Self::condition), [`checkpoint`](Self::checkpoint), [`event`](Self::event) | |
/// | store a fact on the parent | [`remember`](Self::remember), [`forget`](Self::forget) | |
/// | reach a second cluster | [`remote`](Self::remote) | `reads(Secret)` |
pub struct Context<A> {
    site: Site,
    access: PhantomData<fn() -> A>,
}

/// A pass, at work in one cluster.
#[derive(Clone)]
pub(crate) struct Site {
    pub pass: Arc<Pass>,
    cluster: Arc<Cluster>,
    access: Arc<Access>,
    lineage: Arc<Lineage>,
    /// Whether it is in a library's hands, which know only some of the children.
    is_lent: bool,
}

impl<A> Context<A> {
    pub(crate) fn new(site: Site) -> Self {
        Self { site, access: PhantomData }
    }

    /// The time, by a clock that tests can set.
    pub fn now(&self) -> Timestamp {
        self.site.pass.controller.runtime.clock.now()
    }

    /// Runs the parent again no later than `time`, however this pass ends: for a deadline that must
    /// hold for an invalid object too. Call it only while that time is ahead.
    pub fn wake_by(&self, time: Timestamp) {
        self.site.pass.wake_by(time);
    }

    /// The namespace that the operator is installed in, for the children of a cluster-scoped parent.
    pub fn own_namespace(&self) -> &str {
        self.site.pass.controller.runtime.own_namespace()
    }

    /// The parent's namespace and name.
    pub fn parent(&self) -> &Key {
        &self.site.pass.parent.key
    }

    /// The same context with the access of library `L`, for that library's code. It cannot prune.
    pub fn using<L>(&self) -> Context<L>
    where
        A: Uses<L>,
    {
        Context::new(Site { is_lent: true, ..self.site.clone() })
    }

    /// kube's own client: the way out, for what the context lacks.
    ///
    /// It honours Retry-After and stops writing when the operator stops leading. No other promise
    /// holds: its reads wake nothing, what it makes is no child, and the cache hears of its writes
    /// only from the watch, so a [`get`](Self::get) that follows may be older.
    pub fn client(&self) -> kube::Client
    where
        A: UsesRawClient,
    {
        self.site.cluster.server.client.clone()
    }
}

impl Site {
    pub fn home(pass: &Arc<Pass>) -> Self {
        let (cluster, access) = (pass.home().clone(), pass.controller.access.clone());
        let mut lineage = Lineage::new(&cluster.server.operator, pass.kind(), &pass.meta);
        lineage.shard = pass.controller.shard.as_ref().map(|shard| shard.name.clone());
        lineage.is_new = pass.is_new;
        lineage.is_own_kind = pass.controller.outline.own.is_some();
        lineage.previous_managers.clone_from(&pass.controller.runtime.previous.field_managers);
        let ledger = pass.ledger();
        lineage.second_owner_uid.clone_from(&ledger.second_owner_uid);
        lineage.deletion_policy.clone_from(&ledger.deletion_policy);
        Self { pass: pass.clone(), cluster, access, lineage: lineage.into(), is_lent: false }
    }

    pub fn lineage(&self) -> &Lineage {
        &self.lineage
    }

    fn is_home(&self) -> bool {
        Arc::ptr_eq(&self.cluster, self.pass.home())
    }

    fn locate(&self, kind: &Kind, key: Key) -> Result<Key> {
        self.cluster.locate(kind, key, self.pass.parent.key.namespace.as_ref())
    }

    /// Sends a write, whose echo will not wake this object.
    pub async fn write(&self, key: &Key, call: Call) -> Result<Result<Arc<Stored>, Fault>> {
        self.pass.check_running()?;
        let answer = self.cluster.write(key, call).await;
        Ok(answer.inspect(|object| self.pass.ledger().own_writes.push(object.revision())))
    }

    /// Every object goes to the author through this, so that no secret goes unnoticed.
    fn hand_out<K: DeserializeOwned>(&self, kind: &Kind, object: &Stored) -> Result<K> {
        if kind.is_core("Secret") {
            self.pass.secrets.learn_data(&object.member("data").unwrap_or_default());
        }
        object.decode()
    }

    fn hand_out_any<K: DeserializeOwned>(
        &self,
        kind: &Kind,
        object: Option<Arc<Stored>>,
    ) -> Result<Option<K>> {
        object.map(|object| self.hand_out(kind, &object)).transpose()
    }
}
