//! Backing objects up and restoring them as Velero does, for authors' tests and for storm.
//!
//! | Module | Job |
//! |---|---|
//! | `selection` | finds the objects |
//! | `reset` | decides what a restore keeps of each; it is pure |
//! | `destroy` | removes the originals, as a disaster would |
//! | `recreate` | creates the objects again |
//! | `volumes` | keeps the data of a PVC for the PVC that replaces it |

mod destroy;
mod recreate;
mod reset;
mod selection;
mod volumes;

use std::sync::atomic::Ordering;

use futures::future::LocalBoxFuture;
use serde_json::Value;
use windvane::{Key, Kind, Object, Result, kube::Client};

pub(crate) use reset::{PVC_BINDING_ANNOTATIONS, is_completed, reset};
use selection::Item;
pub(crate) use selection::Selection;

use crate::{TestCluster, cluster::expect};

/// The user as whom a test restores. The operator is stopped then, so its webhooks let this user through.
pub(crate) const RESTORE_USER: &str = "windvane-test:restore";

/// A copy of some objects at one moment. See [`TestCluster::back_up`].
#[derive(Clone)]
pub struct Backup {
    selection: Selection,
    items: Vec<Item>,
}

/// What to back up. The backup is taken when this is awaited.
#[must_use = "the backup is not taken until this is awaited"]
pub struct BackupRequest<'a> {
    cluster: &'a TestCluster,
    selection: Selection,
    keeps_managed_fields: bool,
}

impl Backup {
    pub(crate) async fn take(client: &Client, selection: Selection) -> Result<Self> {
        let mut items = selection.list(client).await?;
        items.retain(|item| reset::is_restored(&item.object));
        for item in &mut items {
            reset(&mut item.object);
        }
        items.sort_by_cached_key(|item| reset::restore_order(&item.resource));
        Ok(Self { selection, items })
    }

    pub(crate) async fn destroy(&self, client: &Client) -> Result<()> {
        volumes::retain(client, &self.items).await?;
        destroy::destroy(client, &self.selection).await
    }

    pub(crate) async fn recreate(&self, client: &Client) -> Result<()> {
        recreate::recreate(client, &self.items).await
    }

    /// The objects as they will be created, in that order.
    pub fn objects(&self) -> impl Iterator<Item = &Value> {
        self.items.iter().map(|item| &item.object)
    }

    /// The same, to change them: for example to restore one under another name.
    pub fn objects_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.items.iter_mut().map(|item| &mut item.object)
    }

    /// Keeps only the objects for which `keep` is true. A restore still destroys the others.
    pub fn retain(&mut self, mut keep: impl FnMut(&Value) -> bool) {
        self.items.retain(|item| keep(&item.object));
    }
}

impl TestCluster {
    /// Backs up every object in the test's namespace, except the operator's own roles.
    ///
    /// ```no_run
    /// # use windvane::prelude::*;
    /// # use windvane_test::TestCluster;
    /// # fn operator() -> Operator { Operator::new("shop") }
    /// # async fn test(cluster: TestCluster) {
    /// let mut operator = cluster.run(operator).await;
    /// let backup = cluster.back_up().await;
    /// operator.kill();
    /// cluster.restore(&backup).await;
    /// operator.restart();
    /// # }
    /// ```
    pub fn back_up(&self) -> BackupRequest<'_> {
        let mut selection = Selection::default();
        selection.add_contents_of(&self.namespace);
        BackupRequest { cluster: self, selection, keeps_managed_fields: true }
    }

    /// Restores a backup after a disaster: [`destroy`](Self::destroy), and then [`recreate`](Self::recreate).
    pub async fn restore(&self, backup: &Backup) {
        self.destroy(backup).await;
        self.recreate(backup).await;
    }

    /// Removes all that the backup covers, newer objects too, without running any finalizer.
    ///
    /// The volumes of the backup's PVCs keep their data. The garbage collector deletes dependents
    /// that the backup does not cover.
    ///
    /// # Panics
    ///
    /// If an operator of this test is running, since it would react to the deletions.
    pub async fn destroy(&self, backup: &Backup) {
        let running =
            self.traces.lock().iter().find(|trace| trace.is_running.load(Ordering::SeqCst)).cloned();
        if let Some(trace) = running {
            panic!("the operator {} is running: call `kill` or `stop` on it before a restore", trace.name);
        }
        expect("destroy the objects", backup.destroy(&self.restore_client()).await);
    }

    /// Creates the backup's objects in Velero's order, with new UIDs and no status or owner references.
    ///
    /// An object that exists is left as it is. The operator may be running.
    pub async fn recreate(&self, backup: &Backup) {
        expect("restore the objects", backup.recreate(&self.restore_client()).await);
    }

    fn restore_client(&self) -> Client {
        let mut config = self.config();
        config.auth_info.impersonate = Some(RESTORE_USER.into());
        config.auth_info.impersonate_groups = Some(vec!["system:masters".into()]);
        expect("make a client", Client::try_from(config))
    }
}

impl BackupRequest<'_> {
    /// Adds the objects in another namespace. The Namespace itself stays as it is.
    pub fn also_in(mut self, namespace: &str) -> Self {
        self.selection.add_contents_of(namespace);
        self
    }

    /// Adds one object, such as a cluster-scoped one. A Namespace comes with all the objects in it.
    pub fn object<K: Object>(mut self, key: impl Into<Key>) -> Self {
        let (kind, key) = (Kind::of::<K>(), key.into());
        let namespace = key.namespace().unwrap_or(&self.cluster.namespace);
        let namespace = kind.is_namespaced().then_some(namespace);
        self.selection.add_object(kind.resource().clone(), Key::new(namespace, key.name()));
        self
    }

    /// Leaves out `managedFields`, as some backup tools do. The restore then owns every field.
    pub fn without_managed_fields(self) -> Self {
        Self { keeps_managed_fields: false, ..self }
    }

    /// Takes the backup and [restores](TestCluster::restore) it at once.
    pub async fn and_restore(self) {
        let cluster = self.cluster;
        cluster.restore(&self.await).await;
    }
}

impl<'a> IntoFuture for BackupRequest<'a> {
    type Output = Backup;
    type IntoFuture = LocalBoxFuture<'a, Backup>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let mut backup =
                expect("take a backup", Backup::take(&self.cluster.client, self.selection).await);
            if !self.keeps_managed_fields {
                for object in backup.objects_mut() {
                    reset::remove(object, "/metadata", &["managedFields"]);
                }
            }
            backup
        })
    }
}
