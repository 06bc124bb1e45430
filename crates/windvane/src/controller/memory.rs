//! What the operator keeps in memory about one parent between reconciles, to save requests and to pace itself.

use std::collections::HashMap;

use kube::api::PropagationPolicy;

use super::Pass;
use crate::{Key, Kind, Result, context::Repairs};

/// Losing this at a restart costs a few requests, and nothing else.
#[derive(Default)]
pub(crate) struct Memory {
    /// A parent that is created again under the same name starts with an empty memory.
    parent_uid: Box<str>,
    /// The UIDs of the parent's own namespace and of `default`. Neither can change while the parent exists.
    namespace_uids: HashMap<String, String>,
    /// Whether the children of the previous operator have been looked for.
    pub has_adopted: bool,
    /// The deletion policy that was last logged.
    pub(super) deletion_policy: Option<PropagationPolicy>,
    /// The objects that were updated recently.
    pub repairs: HashMap<(Kind, Key), Repairs>,
}

impl Pass {
    /// Reads or changes the memory of this parent.
    pub fn memory<T>(&self, access: impl FnOnce(&mut Memory) -> T) -> T {
        let mut records = self.controller.records.lock();
        let memory = &mut records.entry(self.parent.key.clone()).or_default().memory;
        memory.take_if(|memory| memory.parent_uid != self.parent.uid);
        access(memory.get_or_insert_with(|| {
            Box::new(Memory { parent_uid: self.parent.uid.clone(), ..Memory::default() })
        }))
    }

    /// The UID of the parent's own namespace, or of `default`.
    pub async fn namespace_uid(&self, name: &str) -> Result<String> {
        if let Some(uid) = self.memory(|memory| memory.namespace_uids.get(name).cloned()) {
            return Ok(uid);
        }
        let uid = self.home().server.namespace(name).await?.uid.to_string();
        self.memory(|memory| memory.namespace_uids.insert(name.to_owned(), uid.clone()));
        Ok(uid)
    }
}
