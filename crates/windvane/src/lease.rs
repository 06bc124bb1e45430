//! Who leads, by a Lease that several deployments of one operator may share.
//!
//! Deployments that differ in `--namespaces` may lead at the same time, but never for the same namespace. Each leader
//! has an entry in an annotation of the one Lease, so a compare-and-swap of the Lease settles who leads for what.
//! `holderIdentity` lists all the leaders. Release 0.1.0 knows nothing of the annotation: it stands by while
//! `holderIdentity` names anybody else, and when it holds the Lease itself it counts as leading for every namespace.
//!
//! No clock is compared with another machine's. A leader's term has run out once its entry has been *seen* to stay the
//! same for its whole duration.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use k8s_openapi::api::coordination::v1::Lease;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

const LEADERS_ANNOTATION: &str = "windvane.dev/leaders";

/// Stands for the parents that have no namespace. No namespace can have this name.
const CLUSTER_SCOPED: &str = "(cluster-scoped)";

/// Some namespaces, or all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Namespaces(Option<BTreeSet<String>>);

impl Namespaces {
    /// Those whose parents an operator serves. An empty `--namespaces` means all.
    pub fn served(namespaces: Vec<String>, has_cluster_scoped_parents: bool) -> Self {
        if namespaces.is_empty() {
            return Self(None);
        }
        let cluster_scoped = has_cluster_scoped_parents.then(|| CLUSTER_SCOPED.to_owned());
        Self(Some(namespaces.into_iter().chain(cluster_scoped).collect()))
    }

    /// Whether a parent in this namespace, or a cluster-scoped one, is among them.
    pub fn contains(&self, namespace: Option<&str>) -> bool {
        self.0.as_ref().is_none_or(|names| names.contains(namespace.unwrap_or(CLUSTER_SCOPED)))
    }

    /// What is left for us when `other` is taken, or `None` if nothing is. "All" cannot be shared.
    pub fn without(self, other: &Self) -> Option<Self> {
        let rest = self.0.as_ref()? - other.0.as_ref()?;
        (!rest.is_empty()).then_some(Self(Some(rest)))
    }
}

impl fmt::Display for Namespaces {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(names) => f.write_str(&Vec::from_iter(names.iter().map(String::as_str)).join(", ")),
            None => f.write_str("all namespaces"),
        }
    }
}

/// One leader's entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Leader {
    /// The namespaces that its deployment serves.
    pub serves: Namespaces,
    /// Those of them for which it leads.
    pub leads: Namespaces,
    pub lease_duration_seconds: u64,
    /// Changes with each renewal. It is never read as a time.
    pub renewed: String,
}

/// Leaders by their identity.
pub(crate) type Leaders = BTreeMap<String, Leader>;

/// Reads the leaders of a Lease. `usual` is the duration of a Lease that states none.
pub(crate) fn leaders(lease: &Lease, usual: Duration) -> Leaders {
    let spec = lease.spec.clone().unwrap_or_default();
    let Some(holder) = spec.holder_identity.filter(|holder| !holder.is_empty()) else {
        return Leaders::new();
    };
    let annotation = lease.metadata.annotations.as_ref().and_then(|all| all.get(LEADERS_ANNOTATION));
    if let Some(leaders) = annotation.and_then(|json| serde_json::from_str(json).ok())
        && holder_identity(&leaders) == holder
    {
        return leaders;
    }
    let seconds = spec.lease_duration_seconds.and_then(|seconds| u64::try_from(seconds).ok());
    let leader = Leader {
        lease_duration_seconds: seconds.unwrap_or(usual.as_secs().max(1)),
        renewed: lease.metadata.resource_version.clone().unwrap_or_default(),
        ..Leader::default()
    };
    Leaders::from([(holder, leader)])
}

/// Writes the leaders into a Lease.
pub(crate) fn set_leaders(lease: &mut Lease, leaders: &Leaders) {
    let annotations = lease.metadata.annotations.get_or_insert_default();
    annotations.insert(LEADERS_ANNOTATION.into(), serde_json::json!(leaders).to_string());
    let spec = lease.spec.get_or_insert_default();
    spec.holder_identity = (!leaders.is_empty()).then(|| holder_identity(leaders));
    if let Some(longest) = leaders.values().map(|leader| leader.lease_duration_seconds).max() {
        spec.lease_duration_seconds = Some(i32::try_from(longest).unwrap_or(i32::MAX));
    }
}

fn holder_identity(leaders: &Leaders) -> String {
    Vec::from_iter(leaders.keys().map(String::as_str)).join(",")
}

/// The entries of one Lease as they were last read, and since when each has been the same.
#[derive(Default)]
pub(crate) struct Sighting {
    lease_uid: Option<String>,
    entries: BTreeMap<String, SeenEntry>,
}

struct SeenEntry {
    leader: Leader,
    since: Instant,
    /// The Lease was deleted while it had this entry, and the leader may not have noticed.
    has_vanished: bool,
}

impl Sighting {
    /// Notes a reading of the Lease, and returns the leaders whose terms have not run out.
    pub fn live_leaders(&mut self, lease: &Lease, usual: Duration) -> Leaders {
        let now = Instant::now();
        if self.lease_uid != lease.metadata.uid {
            self.lease_uid.clone_from(&lease.metadata.uid);
            for entry in self.entries.values_mut() {
                entry.has_vanished = true;
                entry.since = now;
            }
        }
        let is_live =
            |entry: &SeenEntry| now - entry.since < Duration::from_secs(entry.leader.lease_duration_seconds);
        let listed = leaders(lease, usual);
        self.entries
            .retain(|identity, entry| listed.contains_key(identity) || entry.has_vanished && is_live(entry));
        for (identity, leader) in listed {
            let unchanged = self.entries.get(&identity).filter(|entry| entry.leader == leader);
            let since = unchanged.map_or(now, |entry| entry.since);
            self.entries.insert(identity, SeenEntry { leader, since, has_vanished: false });
        }
        let live = self.entries.iter().filter(|(_, entry)| is_live(entry));
        live.map(|(identity, entry)| (identity.clone(), entry.leader.clone())).collect()
    }
}
