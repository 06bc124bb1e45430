//! The pods and claims of a cluster's members.
//!
//! A member has a *seat*, which is in the labels of its pod and its claim. A pod is never changed: it is
//! deleted in its turn, and made anew.

use std::collections::BTreeMap;

use windvane::{Object, WritesStatus, access::Owns, k8s_openapi::api::core::v1::PodSpec, prelude::*};

use crate::volume::{self, Storage};

const SIZED: &str = "VolumesSized";

/// Those of an object.
pub type Labels = BTreeMap<String, String>;

/// A cluster's pods and claims, by seat.
pub struct Holdings<S> {
    /// The members' pods.
    pub pods: BTreeMap<S, Pod>,
    /// Their claims, retained ones too.
    pub claims: BTreeMap<S, PersistentVolumeClaim>,
    /// The pods that have no seat.
    pub errands: Vec<Pod>,
}

impl<S: Copy + Ord> Holdings<S> {
    /// Reads them from the cache.
    pub async fn read(
        cx: &Context<impl Owns<Pod> + Owns<PersistentVolumeClaim>>,
        seat_of: fn(&Labels) -> Option<S>,
    ) -> Result<Self> {
        let (pods, claims) = (cx.children::<Pod>().await?, cx.children::<PersistentVolumeClaim>().await?);
        let (pods, errands): (Vec<_>, _) = pods.into_iter().partition(|pod| seat_of(pod.labels()).is_some());
        Ok(Self {
            pods: pods.into_iter().filter_map(|pod| Some((seat_of(pod.labels())?, pod))).collect(),
            claims: claims.into_iter().filter_map(|claim| Some((seat_of(claim.labels())?, claim))).collect(),
            errands,
        })
    }

    /// Has a cluster with pods reconciled again within `period`, however this reconcile ends.
    ///
    /// While the API server refuses writes, the backoff after failures grows to two minutes. For that long no lease would
    /// be renewed and no failover would begin, even after the API server has recovered.
    pub fn keep_watching<A>(&self, cx: &Context<A>, period: Duration) {
        if !self.pods.is_empty() {
            cx.wake_by(cx.now() + period);
        }
    }

    /// Whether the PVCs' annotations say that a database was initialized on them. If their volumes turn out to be empty,
    /// data has been lost, and a new database must not be created in its place.
    ///
    /// PVCs of release 0.1.0 have no annotation. They count if they are `inherited` from an earlier parent.
    pub fn were_initialized(&self, inherited: bool) -> bool {
        let mut pvcs = self.claims.values().filter(|pvc| !pvc.is_deleted());
        pvcs.any(|pvc| volume::is_initialized(pvc).unwrap_or(inherited && volume::may_have_data(pvc)))
    }

    /// Gives each seat its pod and, with `storage`, its claim. Volumes that cannot have the size that is asked for show
    /// in the condition `VolumesSized`.
    ///
    /// One that is refused, as by a quota, does not keep the others from theirs. Of several errors it returns a
    /// `Conflict`, since a claim that is in the way may have data on it.
    pub async fn provide(
        &self,
        cx: &Context<impl Owns<Pod> + Owns<PersistentVolumeClaim> + WritesStatus>,
        seats: impl IntoIterator<Item = S>,
        storage: Option<&Storage>,
        claim: impl Fn(S) -> PersistentVolumeClaim,
        pod: impl Fn(S) -> Result<Pod>,
    ) -> Result<()> {
        let Seating { errors, missized } = self.seat(cx, seats, storage, claim, |seat| Some(pod(seat))).await;
        match missized {
            Some(why) => cx.condition(SIZED, false, "SizeRefused", why),
            None => cx.remove_condition(SIZED),
        }
        errors.into_iter().min_by_key(|error| error.reason() != "Conflict").map_or(Ok(()), Err)
    }

    /// The same, for a caller that reports by itself. A seat for which `pod` has none gets only its claim.
    pub async fn seat(
        &self,
        cx: &Context<impl Owns<Pod> + Owns<PersistentVolumeClaim>>,
        seats: impl IntoIterator<Item = S>,
        storage: Option<&Storage>,
        claim: impl Fn(S) -> PersistentVolumeClaim,
        pod: impl Fn(S) -> Option<Result<Pod>>,
    ) -> Seating {
        let (asked, storage) = (storage, storage.map(|asked| asked.no_less_than(self.claims.values())));
        let larger = storage.as_ref().filter(|storage| Some(&storage.size) != asked.map(|asked| &asked.size));
        let mut missized =
            larger.map(|storage| format!("the volumes have {}, and cannot shrink", storage.size));
        let mut errors = Vec::new();
        for seat in seats {
            let provide = async {
                if let Some(storage) = &storage {
                    missized =
                        storage.provide(cx, claim(seat), self.claims.get(&seat)).await?.or(missized.take());
                }
                if !self.pods.contains_key(&seat)
                    && let Some(pod) = pod(seat)
                {
                    cx.apply(pod?).await?;
                }
                Ok::<_, Error>(())
            };
            errors.extend(provide.await.err());
        }
        Seating { errors, missized }
    }
}

/// What has gone wrong in giving seats their pods and claims.
pub struct Seating {
    /// For each seat that lacks one.
    pub errors: Vec<Error>,
    /// Why the volumes do not have the size that is asked for.
    pub missized: Option<String>,
}

/// A member's name in DNS.
pub fn host(cluster: &impl Object, member: &str) -> String {
    names::service_host(&format!("{member}.{}", domain(cluster)), cluster)
}

/// The Service that leads to the members that are ready, and the one that gives each its name. Each has the ports of
/// its process.
pub fn services(cluster: &impl Object, clients: Process, peers: Process) -> [Service; 2] {
    let mut members = Workload::new(cluster, "").container(peers).headless_service();
    members.metadata.name = Some(domain(cluster));
    // Members need each other in order to become ready, and DNS remembers a name that it has missed.
    members.spec.get_or_insert_default().publish_not_ready_addresses = Some(true);
    [Workload::new(cluster, "").container(clients).service(), members]
}

/// Makes a pod answer to [`host`].
pub fn name(pod: &mut PodSpec, cluster: &impl Object, member: &str) {
    (pod.hostname, pod.subdomain) = (Some(member.into()), Some(domain(cluster)));
}

/// The name of the Service that gives the members theirs.
pub fn domain(cluster: &impl Object) -> String {
    names::child(&cluster.name_any(), "members")
}
