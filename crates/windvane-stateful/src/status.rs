//! What the statuses of several kinds have.

use windvane::kube::ResourceExt;

/// How far something is that happens once.
#[windvane::schema]
#[derive(Copy, Default)]
pub enum Phase {
    /// It is under way, or waits for its turn.
    #[default]
    Running,
    /// It is done, and stored.
    Succeeded,
    /// It will not be tried again.
    Failed,
}

/// One object, and no later one of its name.
#[windvane::schema]
pub struct Reference {
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
}

impl Reference {
    /// To this object.
    pub fn to(object: &impl ResourceExt) -> Self {
        Self { name: object.name_any(), uid: object.uid().unwrap_or_default() }
    }
}
