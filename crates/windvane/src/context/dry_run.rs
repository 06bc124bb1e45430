//! Asking the API server whether it would accept a child.

use http::Method;

use super::Context;
use crate::{Error, Key, Kind, Object, Result, access::Owns, child::Bond, cluster::Call};

impl<A> Context<A> {
    /// Fails if the API server would refuse to create `child`. Nothing is stored, and a child of the same name may exist.
    ///
    /// Call it before deleting an object, such as a pod, in order to create it again with other settings. Validation,
    /// Pod Security, LimitRanges and admission webhooks all see the request. So does a ResourceQuota, which counts
    /// `child` in addition to the object that it is to replace.
    pub async fn dry_run<K: Object>(&self, child: K) -> Result<()>
    where
        A: Owns<K>,
    {
        let site = &self.site;
        let kind = Kind::of::<K>();
        let key = site.locate(&kind, Key::of(&child))?;
        let can_own = site.is_home() && site.lineage.can_own(&key);
        let bond = if can_own { Bond::OwnerReference } else { Bond::Cleanup };
        let body = site.lineage.stamp(&kind, &key, serde_json::to_value(&child)?, bond, false);
        let call = Call::list(&kind, key.namespace()).json(Method::POST, &body).param("dryRun", "All");
        match site.cluster.server.send(call).await {
            // The name is found to be taken only after every check has passed.
            Err(fault) if fault.code() != Some(409) => {
                Err(Error::from(fault).context(format_args!("the API server would refuse {kind} {key}")))
            }
            _ => Ok(()),
        }
    }
}
