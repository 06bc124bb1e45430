//! Says each standing problem once, however many watches run into it, and once more when it is over.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::Fault;

#[derive(Clone, Default)]
pub(crate) struct Health {
    /// How many sufferers each topic has.
    topics: Arc<Mutex<HashMap<String, usize>>>,
}

/// One loop's part in [`Health`].
pub(crate) struct Sufferer {
    health: Health,
    topic: Option<String>,
    is_unreachable: bool,
}

impl Health {
    pub fn sufferer(&self) -> Sufferer {
        Sufferer { health: self.clone(), topic: None, is_unreachable: false }
    }
}

impl Sufferer {
    /// `expected` is for an optional kind that is absent, which is no error.
    pub fn failed(&mut self, fault: &Fault, expected: bool) {
        let topic = fault.topic();
        if self.topic.as_ref() == Some(&topic) {
            return;
        }
        // Any answer shows that the server is back, as one that has just started may refuse at first.
        if self.is_unreachable {
            self.recovered();
        }
        self.leave();
        self.is_unreachable = matches!(fault, Fault::Unreachable { .. });
        let mut topics = self.health.topics.lock();
        let count = topics.entry(topic.clone()).or_default();
        *count += 1;
        match (*count, expected) {
            (1, true) => tracing::info!("{fault}; only the objects that use it will wait"),
            (1, false) => tracing::error!("{fault}; trying again until that is mended"),
            _ => {}
        }
        self.topic = Some(topic);
    }

    pub fn recovered(&mut self) {
        if let Some(topic) = self.leave() {
            tracing::info!("mended: {topic}");
        }
    }

    /// Returns the topic if this was its last sufferer.
    fn leave(&mut self) -> Option<String> {
        let topic = self.topic.take()?;
        let mut topics = self.health.topics.lock();
        let count = topics.get_mut(&topic)?;
        *count -= 1;
        (*count == 0).then(|| topics.remove(&topic)).map(|_| topic)
    }
}

impl Drop for Sufferer {
    fn drop(&mut self) {
        self.leave();
    }
}
