//! Who may have a host, and when it may be wiped. Nothing here does I/O.
//!
//! A tenant has had root on every host that it has used, so such a host goes to no other tenant until an admin
//! has reinstalled it. The [`HostRecord`] says who that tenant is. A restored record may be older than the
//! tenant, so it is checked against the *marker*: a file on the host with a random value, which the operator
//! replaces just before each Machine gets the host. A tenant can delete or change the marker, but never sees an
//! earlier value. So it can make a record look outdated, and cannot make an outdated record look current.

use hosted_cluster_api::{MachinePhase, Reference, SshHostStatus};
use serde::{Deserialize, Serialize};
use windvane::names;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostRecord {
    #[serde(flatten)]
    pub status: SshHostStatus,
    /// A digest of the marker that the operator last wrote.
    pub marker_digest: Option<String>,
    /// The UID of the SshHost for which this record is known to be current.
    pub verified_for: Option<String>,
}

/// What a host says about itself. A tenant may have written any of it.
#[derive(Clone, Default)]
pub struct Found {
    pub marker: Option<String>,
    /// The Machine whose kubelet is installed.
    pub node: Option<String>,
    pub addresses: Vec<String>,
}

/// A Machine that names the host as its own, or asks for it.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub machine: Reference,
    pub cluster: Reference,
    pub phase: MachinePhase,
}

/// The tenant of a host that somebody may have had root on. No cluster can have this name.
pub fn unknown_tenant() -> Reference {
    Reference { name: "(unknown)".into(), uid: String::new() }
}

pub fn is_open_to(host: &SshHostStatus, cluster: Option<&Reference>) -> bool {
    host.used_by.is_none() || host.used_by.as_ref() == cluster
}

/// The first word of a marker. One tenant cannot guess the word of another.
pub fn marker_label(tenant: Option<&Reference>) -> String {
    tenant.map_or("fresh".into(), |tenant| names::digest(&tenant.uid))
}

impl Found {
    pub fn marker_label(&self) -> Option<&str> {
        self.marker.as_ref()?.split_whitespace().next()
    }

    fn has_kubelet_of(&self, machine: &Reference) -> bool {
        self.node.as_ref() == Some(&machine.name)
    }
}

impl HostRecord {
    /// The record of an SshHost that has none, from what the Machines have recorded.
    pub fn from_machines(candidates: &[Candidate]) -> Self {
        let mut record = Self::default();
        let installed = candidates.iter().filter(|candidate| candidate.phase != MachinePhase::Pending);
        if let Some(holder) = installed.min_by_key(|candidate| candidate.phase == MachinePhase::Releasing) {
            record.grant(holder);
        }
        record
    }

    pub fn is_tenant_unknown(&self) -> bool {
        self.status.used_by == Some(unknown_tenant())
    }

    pub fn grant(&mut self, candidate: &Candidate) {
        self.status.machine = Some(candidate.machine.clone());
        self.status.used_by = Some(candidate.cluster.clone());
        self.status.dirty = true;
    }

    /// Ends a Machine's use of the host, which may then be wiped. `word` becomes `lastUse`.
    pub fn release(&mut self, word: String) {
        if self.status.machine.take().is_some() {
            self.status.uses += 1;
            self.status.last_use = Some(word);
        }
    }

    /// Makes the host fresh if the admin says that it was reinstalled after its last use.
    pub fn confirm_reinstall(&mut self, fresh_after: Option<&str>) {
        let status = &mut self.status;
        if status.machine.is_none() && fresh_after.is_some() && fresh_after == status.last_use.as_deref() {
            status.used_by = None;
        }
    }

    /// Whether the host has had no Machine since this record was written.
    pub fn is_current(&self, found: &Found) -> bool {
        let expected = marker_label(self.status.used_by.as_ref());
        match (&self.marker_digest, &self.status.used_by) {
            (Some(digest), _) => found.marker.as_ref().is_some_and(|marker| names::digest(marker) == *digest),
            (None, Some(_)) => found.marker_label() == Some(&expected),
            // A new SshHost. Nothing but the host itself can say that it is not fresh.
            (None, None) => {
                found.node.is_none() && found.marker_label().is_none_or(|label| label == expected)
            }
        }
    }

    /// Gives up on a record that is not current: the host goes to no cluster, and whatever runs on it is not
    /// wiped. A Machine whose kubelet is still there keeps the host. `word` becomes `lastUse`.
    pub fn quarantine(&mut self, found: &Found, word: String) {
        let status = &mut self.status;
        status.machine.take_if(|machine| !found.has_kubelet_of(machine));
        status.dirty = status.machine.is_some();
        status.used_by = Some(unknown_tenant());
        status.last_use = Some(word);
    }

    /// Gives a host whose tenant is unknown back to a Machine, if each of the two names the other.
    pub fn rejoin(&mut self, found: &Found, candidates: &[Candidate]) {
        if self.status.machine.is_some() || !self.is_tenant_unknown() {
            return;
        }
        let Some(holder) = candidates.iter().find(|candidate| found.has_kubelet_of(&candidate.machine))
        else {
            return;
        };
        self.grant(holder);
        if found.marker_label() != Some(&marker_label(Some(&holder.cluster))) {
            self.status.used_by = Some(unknown_tenant());
        }
    }

    /// Whether the marker must be written again. That of an unknown tenant is kept, for [`Self::rejoin`].
    pub fn needs_marker(&self, found: &Found) -> bool {
        let is_intact = found.marker.as_ref().map(names::digest) == self.marker_digest
            && found.marker_label() == Some(&marker_label(self.status.used_by.as_ref()));
        !is_intact && !self.is_tenant_unknown()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn candidate(cluster: &str, phase: MachinePhase) -> Candidate {
        Candidate {
            machine: Reference { name: format!("{cluster}-1"), uid: format!("machine of {cluster}") },
            cluster: Reference { name: cluster.into(), uid: format!("id of {cluster}") },
            phase,
        }
    }

    fn marker(tenant: Option<&Candidate>, random: &str) -> String {
        format!("{} {random}", marker_label(tenant.map(|tenant| &tenant.cluster)))
    }

    #[test]
    fn no_file_that_a_tenant_can_write_opens_its_host_to_another_after_a_restore() {
        let victim = candidate("victim", MachinePhase::Running);
        let tenant = candidate("tenant", MachinePhase::Running);
        let fresh = HostRecord {
            marker_digest: Some(names::digest(marker(None, "secret"))),
            ..HostRecord::default()
        };
        let mut victims = HostRecord {
            marker_digest: Some(names::digest(marker(Some(&victim), "secret"))),
            ..HostRecord::default()
        };
        victims.grant(&victim);
        let from_machines = HostRecord::from_machines(std::slice::from_ref(&victim));
        let markers = [None, Some(marker(None, "guess")), Some(marker(Some(&tenant), "own"))];
        for outdated in [fresh, victims, from_machines] {
            for marker in markers.clone() {
                for node in [None, Some("tenant-1"), Some("victim-1")] {
                    let found =
                        Found { marker: marker.clone(), node: node.map(Into::into), addresses: vec![] };
                    assert!(!outdated.is_current(&found), "{outdated:?} {marker:?} {node:?}");
                    let mut record = outdated.clone();
                    record.quarantine(&found, "word".into());
                    record.rejoin(&found, std::slice::from_ref(&victim));
                    assert!(!is_open_to(&record.status, Some(&victim.cluster)), "{record:?}");
                    assert_eq!(record.status.dirty, node == Some("victim-1"), "{record:?}");
                }
            }
        }
    }

    #[test]
    fn a_new_sshhost_is_fresh_unless_its_host_says_otherwise() {
        let tenant = candidate("tenant", MachinePhase::Running);
        let is_fresh = |marker, node: Option<&str>| {
            HostRecord::default().is_current(&Found { marker, node: node.map(Into::into), addresses: vec![] })
        };
        assert!(is_fresh(None, None) && is_fresh(Some(marker(None, "any")), None));
        assert!(!is_fresh(Some(marker(Some(&tenant), "any")), None));
        assert!(!is_fresh(None, Some("tenant-1")));
    }

    #[test]
    fn an_earlier_fresh_after_does_not_end_a_later_use() {
        let mut record = HostRecord::default();
        record.grant(&candidate("first", MachinePhase::Pending));
        record.release("one".into());
        record.confirm_reinstall(Some("one"));
        assert_eq!(record.status.used_by, None);
        record.grant(&candidate("second", MachinePhase::Pending));
        record.confirm_reinstall(Some("one"));
        record.release("two".into());
        record.confirm_reinstall(Some("one"));
        assert_eq!(record.status.used_by.unwrap().name, "second");
    }
}
