//! A stored snapshot, and the errands that are run on it.

use etcd_api::{BackupPhase, EtcdBackup, EtcdBackupStatus, Restore};
use windvane::{Object, prelude::*, serde_json::json};
use windvane_stateful::{
    agent::Flags,
    pods::{self, PodSettings},
    store::{self, Location},
};

use crate::{
    agent::protocol::{ATTEMPT_FOLDER, TLS_FOLDER},
    backup_record::BackupRecord,
    cluster::Cx,
    plan::{Data, View},
    version::Version,
};

const BY_CLUSTER: Index<EtcdBackup> = Index::new("cluster", |backup| {
    BackupRecord::of(backup).into_iter().flat_map(|record| record.status.cluster_uid).collect()
});

pub struct Source {
    pub location: Location,
    pub file: String,
    /// The hash that was recorded when the snapshot was taken, if there is a record.
    pub sha256: Option<String>,
}

/// One errand of the agent's.
pub struct Errand<'a> {
    /// The agent's command and its arguments, but for the file and its hash.
    pub command: &'a [&'a str],
    /// A Secret with the identity that it needs.
    pub secret: Option<String>,
    pub settings: Option<&'a PodSettings>,
}

impl Source {
    /// What a new cluster of this version is to start from.
    pub async fn to_restore(cx: &Cx, restore: &Restore, version: Version) -> Result<Self> {
        let Some(name) = &restore.backup else {
            let given = restore.from.clone().zip(restore.file.clone());
            let (location, file) =
                given.ok_or_else(|| Error::invalid("restore needs backup, or from and file"))?;
            return Ok(Self { location, file, sha256: None });
        };
        let backup = cx.require::<EtcdBackup>(name).await?;
        let status = BackupRecord::of(&backup)?.status;
        if let Some(made_by) = status.snapshot.as_ref().and_then(|snapshot| Version::parse(&snapshot.version))
        {
            version.check_opens(made_by)?;
        }
        Self::of(&backup, &status).ok_or_else(|| match status.phase {
            BackupPhase::Running => Error::waiting(format_args!("EtcdBackup {name} has not succeeded yet")),
            _ => Error::invalid(format_args!("EtcdBackup {name} has failed or expired")),
        })
    }

    /// The latest backup of this cluster's data. An earlier cluster of the same name has another `cluster_uid`.
    pub async fn last_backup(cx: &Cx, cluster_uid: &str) -> Result<Option<Self>> {
        let backups = cx.list(Query::all().indexed(&BY_CLUSTER, cluster_uid)).await?;
        let dated = backups.iter().filter_map(|backup| {
            let status = BackupRecord::of(backup).ok()?.status;
            let snapshot = status.snapshot.as_ref()?;
            Some(((snapshot.taken_at.0, snapshot.revision), Self::of(backup, &status)?))
        });
        Ok(dated.max_by_key(|(taken, _)| *taken).map(|(_, source)| source))
    }

    fn of(backup: &EtcdBackup, status: &EtcdBackupStatus) -> Option<Self> {
        if status.phase != BackupPhase::Succeeded || backup.spec.expired {
            return None;
        }
        let sha256 = status.snapshot.as_ref().map(|snapshot| snapshot.sha256.clone());
        Some(Self { location: backup.spec.to.clone(), file: status.file.clone()?, sha256 })
    }

    pub fn id(&self) -> String {
        let mut identity = vec![json!(self.location), json!(self.file)];
        identity.extend(self.sha256.as_ref().map(|sha256| json!(sha256)));
        pods::digest(identity.into())
    }

    /// Fails if a new cluster's data has come from anywhere but this snapshot. `spec.restore` can still be changed
    /// between the order to bootstrap and the moment at which the operator first sees the cluster.
    pub fn check_is_origin(&self, view: &View) -> Result<()> {
        let reports = view.places.values().filter_map(|place| place.report.as_ref());
        for report in reports.filter(|report| report.data == Data::Present) {
            let origin = report.origin.as_ref().map(|origin| &*origin.from);
            if origin != Some(&self.file) {
                let message = format!(
                    "{} was bootstrapped from {} before `restore` named {}: delete its PVC and its pod to restore, \
                     or put `restore` back as it was",
                    report.name,
                    origin.unwrap_or("no snapshot"),
                    self.file,
                );
                return Err(Error::invalid(message).with_reason("VolumesInTheWay"));
            }
        }
        Ok(())
    }

    /// Its name comes from what it does, so another snapshot or command makes another pod.
    pub fn pod(&self, parent: &impl Object, flags: &Flags, errand: Errand) -> Result<Pod> {
        let Errand { command, secret, settings } = errand;
        let (verb, file) = (command[0], store::path(&self.file)?.to_string());
        let mut args = [&[verb, "--"], &command[1..], &[&file]].concat();
        args.extend(self.sha256.as_deref());
        let mut process = flags.errand(verb, &args)?.scratch(ATTEMPT_FOLDER);
        if let Some(secret) = secret {
            process = process.mount_secret(TLS_FOLDER, &secret);
        }
        let workload = self.location.attach(Workload::new(parent, verb), process)?;
        let name = format!("{verb}-{}", &pods::digest(json!([self.id(), command]))[..6]);
        // What keeps members apart or together could keep this from the node of its volume.
        let mut settings = settings.cloned().unwrap_or_default();
        (settings.affinity, settings.topology_spread_constraints) = (None, None);
        Ok(flags.users.pod(workload, &names::child(&parent.name_any(), &name), &settings))
    }
}

#[cfg(test)]
mod tests {
    use windvane::serde_json::from_value;

    use super::*;
    use crate::plan::Place;

    #[test]
    fn data_from_another_snapshot_or_from_none_is_not_passed_off_as_the_restore() {
        let location = from_value(json!({"volume": {"claimName": "backups"}})).unwrap();
        let source = Source { location, file: "wanted.db".into(), sha256: None };
        let is_accepted = |data: &str, from: Option<&str>| {
            let origin = from.map(|from| json!({"from": from, "revision": 1, "resumedRevision": 2}));
            let report = from_value(json!({"data": data, "origin": origin})).unwrap();
            let places = [(0, Place { report: Some(report), ..Place::default() })].into();
            source.check_is_origin(&View { places, ..View::default() }).is_ok()
        };
        assert!(is_accepted("Empty", None));
        assert!(is_accepted("Present", Some("wanted.db")));
        assert!(!is_accepted("Present", Some("earlier.db")));
        assert!(!is_accepted("Present", None));
    }
}
