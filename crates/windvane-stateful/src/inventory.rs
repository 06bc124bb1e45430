//! Waiting until a restore has brought back the objects that hold a database's data.
//!
//! A backup tool creates objects one at a time, and skips any that exists already. If the operator saw the parent
//! first and created an empty PVC in place of a missing one, the real PVC would never be restored. So the parent
//! carries a list of these objects, together with its own UID. A parent whose UID differs from the recorded one has
//! been restored, and the operator changes nothing until every listed object is back.

use std::collections::BTreeSet;

use windvane::{
    Object,
    prelude::*,
    serde::{Deserialize, Serialize},
};

use crate::{annotations, volume};

const ANNOTATION: &str = "windvane.dev/inventory";
/// A watch announces each object that arrives. The poll only keeps the warning current.
const POLL: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
#[serde(crate = "windvane::serde")]
struct Recorded {
    /// The parent's UID when the list was written.
    uid: String,
    objects: BTreeSet<String>,
}

/// The objects that hold a database's data now, each as `Kind/name`.
pub struct Inventory {
    objects: BTreeSet<String>,
    /// Whether a restored PVC is still waiting for its volume. Kubernetes may yet mark that PVC as `Lost`.
    has_pending_pvc: bool,
}

impl Inventory {
    /// Lists the PVCs that have a volume, or that a restore is about to give one.
    pub fn of<'a>(pvcs: impl IntoIterator<Item = &'a PersistentVolumeClaim>) -> Self {
        let mut inventory = Self { objects: BTreeSet::new(), has_pending_pvc: false };
        for pvc in pvcs {
            let phase = volume::phase(pvc);
            if !pvc.is_deleted() && phase != Some(volume::LOST) && volume::may_have_data(pvc) {
                inventory.add(pvc);
                inventory.has_pending_pvc |= phase != Some(volume::BOUND);
            }
        }
        inventory
    }

    /// Adds another object that the database must not start without.
    pub fn add<K: Object>(&mut self, object: &K) {
        self.objects.insert(format!("{}/{}", K::kind(&()), object.name_any()));
    }

    /// Fails with the reason `RestoreIncomplete` if `parent` has been restored and a recorded object has not.
    pub fn check_restored(&self, parent: &impl Object) -> Result<()> {
        let Some(recorded) = recorded_before_restore(parent)? else { return Ok(()) };
        let missing = Vec::from_iter(recorded.objects.difference(&self.objects).map(String::as_str));
        if missing.is_empty() {
            return Ok(());
        }
        let message = format!(
            "this object was restored, and these are missing, have lost their volume or belong to another \
             parent: {}. Restore them, or remove the annotation {ANNOTATION} to go on without them",
            missing.join(", ")
        );
        Err(Error::stuck(message, POLL).with_reason("RestoreIncomplete"))
    }

    /// Records the list on `parent`. Call it once the database has been initialized.
    pub async fn record<A>(&self, cx: &Context<A>, parent: &impl Object) -> Result<()> {
        if self.has_pending_pvc && recorded_before_restore(parent)?.is_some() {
            return Ok(());
        }
        let recorded = Recorded { uid: parent.uid().unwrap_or_default(), objects: self.objects.clone() };
        annotations::write(cx, parent, ANNOTATION, &recorded).await
    }
}

fn recorded_before_restore(parent: &impl Object) -> Result<Option<Recorded>> {
    let recorded: Option<Recorded> = annotations::read(parent, ANNOTATION)?;
    Ok(recorded.filter(|recorded| Some(&recorded.uid) != parent.meta().uid.as_ref()))
}
