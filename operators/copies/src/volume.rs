//! How a `restricted` pod gets one subvolume of a pool, and no other: a local PersistentVolume that only one
//! claim can have. Neither holds the data, so both are simply replaced when the size or the node changes.

use windvane::{
    Object,
    access::Uses,
    k8s_openapi::{
        api::core::v1::{
            LocalVolumeSource, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PersistentVolume,
            PersistentVolumeSpec, VolumeNodeAffinity,
        },
        apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::LabelSelector},
    },
    kube::Resource,
    prelude::*,
};
use windvane_stateful::pods::PodReading;

use crate::{
    link::Link,
    pool::HOSTNAME,
    protocol::{Shelf, mount_point},
};

#[windvane::access(owns(Pod, PersistentVolumeClaim, PersistentVolume))]
pub struct Volumes;

/// The way to a parent's subvolume.
pub struct Volume {
    pub claim: String,
    name: String,
    path: String,
    hostname: String,
    bytes: u64,
}

impl Volume {
    /// `id` is that of the parent's record, so a restored parent keeps its PVC and its PersistentVolume.
    pub fn new<K: Object>(parent: &K, id: &str, link: &Link, bytes: u64) -> Result<Self> {
        let hostname = link.hostname()?;
        let shape = &names::digest(format!("{id} {hostname} {bytes}"))[..8];
        Ok(Self {
            claim: names::child(&parent.name_any(), &format!("data-{shape}")),
            name: format!("copies-{id}-{shape}"),
            path: format!("{}/{}/{id}", mount_point(&link.home.name), Shelf::Volumes.folder()),
            hostname,
            bytes,
        })
    }

    /// Returns once a pod can have it. The scheduler backs off from one that comes too early.
    pub async fn provide(&self, cx: &Context<impl Uses<Volumes>>) -> Result<()> {
        let cx = &cx.using::<Volumes>();
        let (claims, volumes) =
            (cx.children::<PersistentVolumeClaim>().await?, cx.children::<PersistentVolume>().await?);
        let is_leaving =
            claims.iter().any(|it| it.name_any() == self.claim && (it.is_deleted() || phase(it) == "Lost"))
                || volumes.iter().any(|it| it.name_any() == self.name && it.is_deleted());
        if is_leaving {
            // Each lasts as long as what uses it.
            return remove(cx).await.and(Err(Error::poll("its volume is being made anew", Duration::ZERO)));
        }

        // The claim comes first, with no volume's name: only so are they bound at once, and not at the
        // controller's next round. Its selector keeps it from any other volume.
        let mut claim = build::volume_claim(&self.claim, &self.bytes.to_string());
        let spec = claim.spec.get_or_insert_default();
        let match_labels = Some([("copies.windvane.dev/volume".to_owned(), self.name.clone())].into());
        spec.selector = Some(LabelSelector { match_labels: match_labels.clone(), match_expressions: None });
        spec.storage_class_name = Some(String::new());
        let claim = cx.apply(claim).await?;
        let mut volume = self.for_claim(&claim);
        volume.metadata.labels = match_labels;
        cx.apply(volume).await?;
        if phase(&claim) == "Bound" { Ok(()) } else { Err(Error::waiting("its volume is being bound")) }
    }

    fn for_claim(&self, claim: &PersistentVolumeClaim) -> PersistentVolume {
        let on_node = NodeSelectorRequirement {
            key: HOSTNAME.into(),
            operator: "In".into(),
            values: Some(vec![self.hostname.clone()]),
        };
        let node_selector_terms =
            vec![NodeSelectorTerm { match_expressions: Some(vec![on_node]), match_fields: None }];
        let spec = PersistentVolumeSpec {
            access_modes: Some(vec!["ReadWriteOnce".into()]),
            capacity: Some([("storage".to_owned(), Quantity(self.bytes.to_string()))].into()),
            claim_ref: Some(claim.object_ref(&())),
            local: Some(LocalVolumeSource { path: self.path.clone(), fs_type: None }),
            node_affinity: Some(VolumeNodeAffinity { required: Some(NodeSelector { node_selector_terms }) }),
            persistent_volume_reclaim_policy: Some("Retain".into()),
            ..PersistentVolumeSpec::default()
        };
        PersistentVolume { metadata: build::metadata(&self.name), spec: Some(spec), status: None }
    }
}

/// As [`delete`], and returns once the pods are gone.
pub async fn remove(cx: &Context<Volumes>) -> Result<()> {
    let had_pod = has_pod(cx).await?;
    delete(cx).await?;
    if had_pod { Err(Error::waiting("its pod is stopping")) } else { Ok(()) }
}

pub async fn has_pod(cx: &Context<Volumes>) -> Result<bool> {
    Ok(!cx.children::<Pod>().await?.is_empty())
}

/// Deletes the parent's pods, PVCs and PersistentVolumes.
pub async fn delete(cx: &Context<Volumes>) -> Result<()> {
    for pod in cx.children::<Pod>().await? {
        cx.delete(&pod).await?;
    }
    for claim in cx.children::<PersistentVolumeClaim>().await? {
        cx.delete(&claim).await?;
    }
    for volume in cx.children::<PersistentVolume>().await? {
        cx.delete(&volume).await?;
    }
    Ok(())
}

/// Fits a pod to a volume whose owner the pool sets. With `fsGroup` the kubelet would touch every file.
pub fn fit(mut pod: Pod) -> Pod {
    pod.spec.get_or_insert_default().security_context.get_or_insert_default().fs_group = None;
    pod
}

/// The user that the platform has given a pod.
pub fn user_of(pod: &Pod) -> Option<u32> {
    let spec = pod.spec.as_ref().filter(|_| !pod.has_finished())?;
    let own = spec.containers.first()?.security_context.as_ref().and_then(|context| context.run_as_user);
    own.or(spec.security_context.as_ref().and_then(|context| context.run_as_user))?.try_into().ok()
}

fn phase(claim: &PersistentVolumeClaim) -> &str {
    claim.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}
