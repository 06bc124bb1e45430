//! The trait that an author implements, and its form with the types erased.

use std::sync::Arc;

use futures::{FutureExt, Stream, StreamExt, future::BoxFuture, stream::BoxStream};

use crate::{
    Context, Key, Kind, Managed, Next, Object, Result,
    access::{Access, Declared},
    context::Site,
    controller::{CLAIM_PREFIX, Pass},
    ship::Definition,
    status::StatusCodec,
};

/// Says what should exist for each object of one kind.
///
/// Put [`#[windvane::reconciler]`](crate::reconciler) on the `impl`, with the kinds that it uses.
pub trait Reconciler: Outlined + Sized {
    /// The kind of the objects, called *parents* here.
    type Resource: Object;

    /// Brings one object's world in line with it. Runs when the object, a child of it, or anything
    /// that its last pass read has changed, and never twice at once for one object.
    ///
    /// It is told nothing of what changed, and may be cut off at any `await` and run again.
    /// [`Next`] and [`Error`](crate::Error) say what each way of returning does.
    fn reconcile(
        &self,
        object: &Self::Resource,
        cx: &Context<Self>,
    ) -> impl Future<Output = Result<Next>> + Send;

    /// Undoes what `reconcile` did outside the cluster. Children need no cleanup.
    ///
    /// Writing this method puts a finalizer on each object before its first reconcile. A deleted
    /// object then stays until this returns something other than a wait or an error. Its children
    /// stay as long, in foreground deletion too.
    ///
    /// It also runs for `--cascade=orphan`, where it should destroy nothing: ask [`Context::deletion_policy`].
    fn cleanup(
        &self,
        object: &Self::Resource,
        cx: &Context<Self>,
    ) -> impl Future<Output = Result<Next>> + Send {
        let _ = (object, cx);
        async { Ok(Next::Done) }
    }

    /// Whose an object is, where several operators serve one kind. Default: [`Stance::Host`].
    fn stance(&self, object: &Self::Resource) -> Stance {
        let _ = object;
        Stance::Host
    }

    /// Wake-ups from outside the cluster, such as a database's notifications. Called each time this
    /// process starts to lead. Default: none.
    fn wakeups(&self) -> impl Stream<Item = Wake> + Send {
        futures::stream::empty()
    }
}

/// See [`Reconciler::stance`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stance {
    /// It is reconciled, and its status is written.
    #[default]
    Host,
    /// It is reconciled, and the SDK writes no status: its CRD is another operator's, with no place for ours.
    Guest,
    /// It is another operator's. Nothing is done for it, but a `cleanup` that it is owed from before.
    Aloof,
}

/// Which objects to reconcile again.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wake {
    /// This one, if it exists.
    Object(Key),
    /// All of them.
    All,
}

/// What `#[windvane::reconciler]` learns from an `impl`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has not declared what it may access",
    note = "put `#[windvane::reconciler]` on `impl Reconciler for {Self}`"
)]
#[doc(hidden)]
pub trait Outlined: Declared {
    fn outline() -> Outline;
}

/// A reconciler whose kind is this operator's own, so that its status is too.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no status of its own",
    label = "only the reconciler of a `#[windvane::resource]` kind writes status",
    note = "a `foreign` reconciler reports with `cx.event(…)`, and a library leaves status to its caller"
)]
pub trait WritesStatus {
    /// The author's part of the status.
    type Status: serde::Serialize + serde::de::DeserializeOwned;

    /// Only the attribute implements this trait, so it may grow.
    #[doc(hidden)]
    const BY_MACRO: ();
}

#[doc(hidden)]
#[derive(Clone)]
pub struct Outline {
    pub(crate) kind: Kind,
    pub(crate) access: Access,
    pub(crate) has_cleanup: bool,
    /// `None` for a foreign kind.
    pub(crate) own: Option<OwnKind>,
}

#[derive(Clone, Copy)]
pub(crate) struct OwnKind {
    pub definition: fn() -> Definition,
    pub status: StatusCodec,
}

impl Outline {
    pub fn own<A: Declared, K: Managed>(has_cleanup: bool) -> Self {
        let own = OwnKind { definition: Definition::of::<K>, status: StatusCodec::of::<K::Status>() };
        Self { own: Some(own), ..Self::foreign::<A, K>(has_cleanup) }
    }

    pub fn foreign<A: Declared, K: Object>(has_cleanup: bool) -> Self {
        Self { kind: Kind::of::<K>(), access: Access::of::<A>(), has_cleanup, own: None }
    }

    /// Whether the SDK may write a finalizer or an annotation on the parents.
    pub(crate) fn may_mark_parent(&self) -> bool {
        self.own.is_some() || self.has_cleanup
    }
}

/// A [`Reconciler`] without its types, so that the runtime is compiled once.
pub(crate) trait Erased: Send + Sync {
    fn reconcile(&self, pass: Arc<Pass>) -> BoxFuture<'_, Result<Next>>;
    fn stance(&self, pass: &Pass) -> Stance;
    fn cleanup(&self, site: Site) -> BoxFuture<'_, Result<Next>>;
    fn wakeups(&self) -> BoxStream<'_, Wake>;
}

impl<R: Reconciler> Erased for R {
    fn reconcile(&self, pass: Arc<Pass>) -> BoxFuture<'_, Result<Next>> {
        async move {
            let parent = parent(&pass);
            let stance = stance(self, &parent, &pass);
            pass.ledger().stance = stance;
            if stance == Stance::Aloof {
                return Ok(Next::Done);
            }
            pass.before_reconcile().await?;
            let result = match parent {
                Ok(parent) => Reconciler::reconcile(self, &parent, &Context::new(Site::home(&pass))).await,
                Err(error) => Err(error),
            };
            pass.after_reconcile(result).await
        }
        .boxed()
    }

    fn stance(&self, pass: &Pass) -> Stance {
        stance(self, &parent(pass), pass)
    }

    fn cleanup(&self, site: Site) -> BoxFuture<'_, Result<Next>> {
        async move { Reconciler::cleanup(self, &parent(&site.pass)?, &Context::new(site)).await }.boxed()
    }

    fn wakeups(&self) -> BoxStream<'_, Wake> {
        Reconciler::wakeups(self).boxed()
    }
}

fn stance<R: Reconciler>(reconciler: &R, parent: &Result<R::Resource>, pass: &Pass) -> Stance {
    match parent {
        Ok(parent) => Reconciler::stance(reconciler, parent),
        Err(_) if pass.has_our_crd() => Stance::Host,
        Err(_) => Stance::Guest,
    }
}

/// Without a shard's claim, which an author who copies the labels would pass on to pods.
fn parent<K: Object>(pass: &Pass) -> Result<K> {
    let mut parent: K = pass.parent.decode()?;
    parent
        .meta_mut()
        .labels
        .iter_mut()
        .for_each(|labels| labels.retain(|name, _| !name.starts_with(CLAIM_PREFIX)));
    Ok(parent)
}
