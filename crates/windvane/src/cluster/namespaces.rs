//! Namespaces that are being deleted, in which the API server refuses every create.

use std::{collections::HashMap, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Namespace;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Call, Fault, Server};
use crate::{Key, Kind, cache::Stored};

/// How often to check whether such a namespace has been created again.
pub(super) const RECHECK: Duration = Duration::from_secs(5);

/// A namespace in which nothing has tried to create an object for this long is forgotten.
const FORGET_AFTER: Duration = Duration::from_secs(600);

/// The namespaces that are known to be terminating, and when each was last checked.
#[derive(Clone, Default)]
pub(crate) struct TerminatingNamespaces(Arc<Mutex<HashMap<Arc<str>, Instant>>>);

impl TerminatingNamespaces {
    pub(super) fn insert(&self, namespace: Arc<str>) {
        let mut known = self.0.lock();
        known.retain(|_, checked| checked.elapsed() < FORGET_AFTER);
        known.insert(namespace, Instant::now());
    }
}

impl Server {
    /// Reads a Namespace from the API server. A Role in that namespace is enough to allow this.
    pub async fn namespace(&self, name: &str) -> Result<Arc<Stored>, Fault> {
        let kind = Kind::of::<Namespace>();
        self.transmit(Call::get(&kind, &Key::from(name)), move |server, answer| server.parse(&kind, &answer))
            .await
    }

    /// Whether an earlier create was refused because this namespace is terminating, and it still is.
    pub(super) async fn is_terminating(&self, namespace: &str) -> bool {
        match self.terminating.0.lock().get_mut(namespace) {
            None => return false,
            Some(checked) if checked.elapsed() < RECHECK => return true,
            Some(checked) => *checked = Instant::now(),
        }
        let is_terminating = self.namespace(namespace).await.is_ok_and(|namespace| namespace.deleting);
        if !is_terminating {
            self.terminating.0.lock().remove(namespace);
        }
        is_terminating
    }
}
