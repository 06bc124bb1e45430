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
    version::Version,
};

const BY_CLUSTER: Index<EtcdBackup> = Index::new("cluster", |backup| {
    BackupRecord::of(backup).into_iter().flat_map(|record| record.status.cluster_uid).collect()
});

pub struct Source {
    pub location: Location,
    pub file: String,
}

/// One errand of the agent's.
pub struct Errand<'a> {
    /// The agent's command and its arguments, but for the file.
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
            return Ok(Self { location, file });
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
        Some(Self { location: backup.spec.to.clone(), file: status.file.clone()? })
    }

    pub fn id(&self) -> String {
        pods::digest(json!([self.location, self.file]))
    }

    /// Its name comes from what it does, so another snapshot or command makes another pod.
    pub fn pod(&self, parent: &impl Object, flags: &Flags, errand: Errand) -> Result<Pod> {
        let Errand { command, secret, settings } = errand;
        let (verb, file) = (command[0], store::path(&self.file)?.to_string());
        let mut process =
            flags.errand(verb, &[&[verb, "--"], &command[1..], &[&file]].concat())?.scratch(ATTEMPT_FOLDER);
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
