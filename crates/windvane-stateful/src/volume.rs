//! Claims that grow, never shrink, and outlive their parent.

use windvane::{access::Owns, prelude::*};

/// On a member's PVC: `"true"` once the PVC has had a volume while the database was initialized, and `"false"` until
/// then. Release 0.1.0 did not write it.
const INITIALIZED_ANNOTATION: &str = "windvane.dev/initialized";

/// The phase of a PVC that has its volume.
pub(crate) const BOUND: &str = "Bound";
/// The phase of a PVC whose volume is missing, or is bound to another PVC.
pub(crate) const LOST: &str = "Lost";

/// The persistent storage of a cluster. Each member has its own PVC.
#[windvane::schema]
pub struct Storage {
    /// The size of each member's PVC, such as `10Gi`. Raising the size expands the PVCs, if their StorageClass allows
    /// expansion. PVCs never shrink.
    #[schemars(length(max = 16), regex(pattern = r"^[0-9]+(\.[0-9]+)?([KMGT]i|[kMGT])$"))]
    pub size: String,
    /// The StorageClass of new PVCs. Default: the Kubernetes cluster's default StorageClass.
    pub storage_class_name: Option<String>,
    /// Whether the PVCs and the credentials are kept or deleted when this object is deleted. With `Retain`, a new
    /// object with the same name reuses them.
    #[default(WhenDeleted::Retain)]
    pub when_deleted: WhenDeleted,
}

/// What happens to an object's PVCs and credentials when the object is deleted.
#[windvane::schema]
#[derive(Copy)]
pub enum WhenDeleted {
    /// The PVCs and the credentials are kept, and a new object with the same name reuses them.
    Retain,
    /// The PVCs and the credentials are deleted with the object.
    Delete,
}

/// What has become of a member's claim.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ClaimState {
    /// There is none.
    #[default]
    Absent,
    /// It has never had a volume.
    Unbound,
    /// The same, and it is larger than is now asked for, or of another class. Neither can be changed.
    Mistaken,
    /// It has its volume, or was restored from a backup and is waiting for it.
    Bound,
    /// It is being deleted, and lasts as long as the pod.
    Leaving,
    /// Its volume has been deleted.
    Lost,
}

impl ClaimState {
    /// Of a claim that exists.
    pub fn of(claim: &PersistentVolumeClaim, storage: &Storage) -> Self {
        match () {
            () if claim.is_deleted() => Self::Leaving,
            () if phase(claim) == Some(LOST) => Self::Lost,
            () if may_have_data(claim) => Self::Bound,
            () if storage.is_mistaken(claim) => Self::Mistaken,
            () => Self::Unbound,
        }
    }
}

impl Storage {
    /// Whether data outlives the object.
    pub fn is_retained(&self) -> bool {
        self.when_deleted == WhenDeleted::Retain
    }

    /// The same, with the size of the largest bound claim if that is more. A new member must fit the others' data.
    pub fn no_less_than<'a>(&self, claims: impl IntoIterator<Item = &'a PersistentVolumeClaim>) -> Self {
        let sizes = claims
            .into_iter()
            .filter(|claim| may_have_data(claim))
            .filter_map(requested)
            .map(str::to_owned)
            .chain([self.size.clone()]);
        Self { size: sizes.max_by_key(|size| bytes(size)).unwrap_or_default(), ..self.clone() }
    }

    fn is_mistaken(&self, claim: &PersistentVolumeClaim) -> bool {
        let class = &self.storage_class_name;
        class.is_some() && claim.spec.iter().any(|spec| spec.storage_class_name != *class)
            || requested(claim).and_then(bytes) > bytes(&self.size)
    }

    /// Makes or updates a claim, with the metadata and the selector of `template`. `existing` is the child
    /// of that name, if there is one.
    ///
    /// Returns why it cannot grow, if so. That is no reason to fail a pass
    /// that may have a member to heal.
    pub async fn provide(
        &self,
        cx: &Context<impl Owns<PersistentVolumeClaim>>,
        template: PersistentVolumeClaim,
        existing: Option<&PersistentVolumeClaim>,
    ) -> Result<Option<String>> {
        let (PersistentVolumeClaim { metadata, spec, .. }, held) =
            (template, existing.and_then(|claim| claim.spec.as_ref()));
        let selector = held.or(spec.as_ref()).and_then(|spec| spec.selector.clone());
        let apply = async |size: &str| {
            let mut claim =
                PersistentVolumeClaim { metadata: metadata.clone(), ..build::volume_claim("", size) };
            let spec = claim.spec.get_or_insert_default();
            spec.selector.clone_from(&selector);
            spec.storage_class_name =
                held.map_or(&self.storage_class_name, |spec| &spec.storage_class_name).clone();
            cx.apply(claim).retained_if(self.is_retained()).await.map(drop)
        };
        let Some(requested) = existing.and_then(requested) else {
            return apply(&self.size).await.map(|()| None);
        };
        let mut trouble = None;
        // The API lets only a bound claim change.
        if bytes(&self.size) > bytes(requested) && existing.is_some_and(is_bound) {
            match apply(&self.size).await {
                Ok(()) => return Ok(None),
                Err(refusal) => trouble = Some(refusal.to_string()),
            }
        }
        apply(requested).await.map(|()| trouble)
    }

    /// How many bytes a member may count on: what is asked for, unless its volume has yet to grow to that.
    pub fn usable(&self, claim: Option<&PersistentVolumeClaim>) -> u64 {
        let capacity =
            claim.and_then(|claim| bytes(&claim.status.as_ref()?.capacity.as_ref()?.get("storage")?.0));
        bytes(&self.size).into_iter().chain(capacity).min().unwrap_or(0)
    }
}

fn requested(claim: &PersistentVolumeClaim) -> Option<&str> {
    Some(&claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?.get("storage")?.0)
}

fn is_bound(claim: &PersistentVolumeClaim) -> bool {
    claim.spec.iter().any(|spec| spec.volume_name.as_ref().is_some_and(|name| !name.is_empty()))
}

pub(crate) fn phase(pvc: &PersistentVolumeClaim) -> Option<&str> {
    pvc.status.as_ref()?.phase.as_deref()
}

/// A restored PVC is unbound until its volume has been provisioned from the backup, which can take hours. It may also
/// have another size or StorageClass than the spec asks for. It must not be taken for a new, empty PVC.
pub(crate) fn may_have_data(pvc: &PersistentVolumeClaim) -> bool {
    let has_source = pvc.spec.iter().any(|spec| spec.data_source.is_some() || spec.data_source_ref.is_some());
    is_bound(pvc) || has_source || is_initialized(pvc) == Some(true)
}

/// What the PVC's annotation says, if it has one.
pub(crate) fn is_initialized(pvc: &PersistentVolumeClaim) -> Option<bool> {
    pvc.annotations().get(INITIALIZED_ANNOTATION)?.parse().ok()
}

/// Annotates `wanted` with whether its volume is part of an initialized database. `existing` is the live PVC.
pub fn mark_initialized(
    wanted: &mut PersistentVolumeClaim,
    existing: Option<&PersistentVolumeClaim>,
    is_database_initialized: bool,
) {
    let value = is_database_initialized && existing.is_some_and(may_have_data);
    wanted.annotations_mut().insert(INITIALIZED_ANNOTATION.into(), value.to_string());
}

/// A quantity, such as `1.5Gi`, rounded up.
pub fn bytes(quantity: &str) -> Option<u64> {
    // Less a trifle, or 1.1 × 1000 would round up to 1101.
    Some((amount(quantity)? * (1.0 - f64::EPSILON * 2.0)).ceil() as u64)
}

/// Any quantity, such as `250m`.
pub fn amount(quantity: &str) -> Option<f64> {
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    const DECIMAL: [&str; 8] = ["m", "", "k", "M", "G", "T", "P", "E"];
    let number = quantity.trim_end_matches(char::is_alphabetic);
    let power =
        |units: &[&str]| Some(units.iter().position(|unit| **unit == quantity[number.len()..])? as i32);
    let scale =
        power(&BINARY).map(|at| 1024f64.powi(at + 1)).or(power(&DECIMAL).map(|at| 1000f64.powi(at - 1)))?;
    Some(number.parse::<f64>().ok()? * scale)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_size_is_the_same_as_typed_and_as_the_server_stores_it() {
        for (typed, stored, bytes) in [
            ("1.5Gi", "1536Mi", 3 << 29),
            ("1.1k", "1100", 1100),
            ("1.1Gi", "1181116006400m", 1_181_116_007),
            ("12M", "12e6", 12_000_000),
        ] {
            assert_eq!([typed, stored].map(super::bytes), [Some(bytes); 2], "{typed}");
        }
        assert_eq!(super::bytes("1GB"), None);
    }
}
