//! What a `postgresql` remembers of its data, in an annotation that survives a restore.

use postgres_api::Postgresql;
use serde::{Deserialize, Serialize};
use windvane::prelude::*;
use windvane_stateful::annotations;

use crate::cluster::Cx;

const ANNOTATION: &str = "postgres.windvane.dev/history";

/// Exists once the cluster has data. A cluster that has a history never runs `initdb` or its `clone` again.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct History {
    /// Whether the data comes from the retained PVCs of an earlier manifest, so that this one's `clone` was not run.
    pub inherited: bool,
}

impl History {
    pub fn read(cluster: &Postgresql) -> Result<Option<Self>> {
        annotations::read(cluster, ANNOTATION)
    }

    /// The history of a cluster that has none recorded. `founder` is the UID of the manifest that created the data.
    pub fn new(cluster: &Postgresql, founder: &str) -> Self {
        Self { inherited: cluster.metadata.uid.as_ref().is_none_or(|uid| !founder.starts_with(uid)) }
    }

    pub async fn record(&self, cx: &Cx, cluster: &Postgresql) -> Result<()> {
        annotations::write(cx, cluster, ANNOTATION, self).await
    }
}
