//! A second cluster, reached through a kubeconfig in a Secret.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Secret;

use super::{Context, Site};
use crate::{
    Error, Key, Result,
    access::{Access, Declared, Reads},
    cache::Subscription,
    child::{DEFAULT_NAMESPACE, ParentRecord},
    cluster::{self, Cluster, Health, Server},
    names,
};

impl<A> Context<A> {
    /// A context for the cluster whose kubeconfig is under `field` of a Secret, with the access
    /// that `R` declares. That access adds nothing to the operator's own role: the kubeconfig's
    /// user needs it, in all namespaces.
    ///
    /// It applies, reads, watches and prunes like any other context, and when the Secret changes,
    /// the parent runs again with the new kubeconfig. One that names a file or a program is refused.
    ///
    /// A child there that a parent of the same name in another management cluster has made is a `Conflict`.
    ///
    /// Children there are not deleted with their parent, since the cluster may be gone by then.
    /// Where they should be, call [`prune`](Self::prune) on this context in `cleanup`, if the Secret
    /// is still there: deleting a namespace removes it first, and this would wait for it for ever.
    pub async fn remote<R: Declared>(&self, secret: impl Into<Key>, field: &str) -> Result<Context<R>>
    where
        A: Reads<Secret>,
    {
        let secret: Secret = self.require(secret).await?;
        let about = format!("`{field}` of Secret {}", Key::of(&secret));
        let kubeconfig = secret.data.unwrap_or_default().remove(field);
        let kubeconfig = kubeconfig.ok_or_else(|| Error::waiting(format_args!("there is no {about}")))?;
        let site = self.site.connect(&kubeconfig.0, Access::of::<R>()).await;
        site.map(Context::new).map_err(|error| error.context(format_args!("cannot use {about}")))
    }
}

impl Site {
    /// Names the cluster that the parent is in, and then those that it was in before a restore.
    ///
    /// A cluster has no name of its own, so the UID of a Namespace stands for it. An operator with `--namespaces` may
    /// read only the parent's.
    async fn management_clusters(&self) -> Result<Vec<String>> {
        let watches_all = self.pass.controller.runtime.settings.scope.namespaces().is_empty();
        let namespace = if watches_all { DEFAULT_NAMESPACE } else { self.lineage.home_namespace() };
        let mut clusters = vec![self.pass.namespace_uid(namespace).await?];
        clusters.extend(self.pass.recorded(ParentRecord::ManagementClusters).await);
        Ok(clusters)
    }

    /// Parents with the same kubeconfig share one connection and cache, for as long as any uses it.
    async fn connect(&self, kubeconfig: &[u8], access: Access) -> Result<Site> {
        let runtime = &self.pass.controller.runtime;
        let config = cluster::from_secret(kubeconfig).await?;
        let management_clusters = self.management_clusters().await?;
        let (mut remotes, digest) = (runtime.remotes.lock(), names::digest(kubeconfig));
        remotes.retain(|_, cluster| cluster.strong_count() > 0);
        let cluster = match remotes.get(&digest).and_then(|cluster| cluster.upgrade()) {
            Some(cluster) => cluster,
            None => {
                let server = Server {
                    url: config.cluster_url.to_string().into(),
                    client: cluster::wrap(
                        cluster::connect(config).map_err(Error::invalid)?,
                        runtime.fence.clone(),
                        &runtime.metrics,
                        // Not its address, of which there could be thousands.
                        "remote",
                    ),
                    operator: runtime.cluster.server.operator.clone(),
                    health: Health::default(),
                    thread: tokio::runtime::Handle::current(),
                    exemplars: Default::default(),
                    terminating: Default::default(),
                };
                Cluster::new(server, &[], access.optional.clone())
            }
        };
        remotes.insert(digest, Arc::downgrade(&cluster));
        let held = cluster.clone();
        self.pass.hold(Subscription::new(move || drop(held)));
        let lineage = Arc::new(Site::home(&self.pass).lineage.abroad(management_clusters));
        Ok(Site {
            pass: self.pass.clone(),
            cluster,
            access: Arc::new(access),
            lineage,
            is_lent: self.is_lent,
        })
    }
}
