//! A stored snapshot, and the errands that are run on it.

use etcd_api::{BackupPhase, EtcdBackup, EtcdCluster, Restore};
use windvane::{Object, prelude::*, serde_json::json};
use windvane_stateful::{
    agent::Flags,
    pods::{self, PodSettings},
    store::{self, Location},
};

use crate::{agent::protocol::TLS_FOLDER, cluster::Cx, version::Version};

const BY_CLUSTER: Index<EtcdBackup> = Index::new("cluster", |backup| {
    backup.status.iter().flat_map(|status| status.cluster_uid.clone()).collect()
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
        let status = backup.status.clone().unwrap_or_default();
        if let Some(made_by) = status.snapshot.as_ref().and_then(|snapshot| Version::parse(&snapshot.version))
        {
            version.check_opens(made_by)?;
        }
        Self::of(&backup).ok_or_else(|| match status.phase {
            BackupPhase::Running => Error::waiting(format_args!("EtcdBackup {name} has not succeeded yet")),
            _ => Error::invalid(format_args!("EtcdBackup {name} has failed or expired")),
        })
    }

    /// Of this very cluster, and not of an earlier one with its name.
    pub async fn last_backup(cx: &Cx, cluster: &EtcdCluster) -> Result<Option<Self>> {
        let backups = cx.list(Query::all().indexed(&BY_CLUSTER, &cluster.uid().unwrap_or_default())).await?;
        let dated = backups.iter().filter_map(|backup| {
            let snapshot = backup.status.as_ref()?.snapshot.as_ref()?;
            Some(((snapshot.taken_at.0, snapshot.revision), Self::of(backup)?))
        });
        Ok(dated.max_by_key(|(taken, _)| *taken).map(|(_, source)| source))
    }

    fn of(backup: &EtcdBackup) -> Option<Self> {
        let status = backup.status.as_ref().filter(|status| status.phase == BackupPhase::Succeeded)?;
        Some(Self { location: backup.spec.to.clone(), file: status.file.clone()? })
            .filter(|_| !backup.spec.expired)
    }

    pub fn id(&self) -> String {
        pods::digest(json!([self.location, self.file]))
    }

    /// Its name comes from what it does, so another snapshot or command makes another pod.
    pub fn pod(&self, parent: &impl Object, flags: &Flags, errand: Errand) -> Result<Pod> {
        let Errand { command, secret, settings } = errand;
        let (verb, file) = (command[0], store::path(&self.file)?.to_string());
        let mut process = flags.errand(verb, &[&[verb, "--"], &command[1..], &[&file]].concat())?;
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
