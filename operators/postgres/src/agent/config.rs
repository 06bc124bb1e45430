//! PostgreSQL's configuration. It is kept off the volume, so that a full one does not stop a change.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use windvane::{Error, Result, names};

use super::{
    Options,
    disk::{self, data},
    programs::{Control, Source},
    protocol::{IDENTITY_FOLDER, PORT, RUN_FOLDER, Settings, Standing},
};
use crate::ledger::{Holder, Ledger, Quorum};

/// Tells a session which configuration it has.
pub const MARK: &str = "windvane.configuration";
const FILE: &str = "postgresql.conf";
/// A replica's only way to its primary. Once it is gone, no new WAL receiver can log in.
const PASSWORD: &str = "pgpass";
const CERTIFICATES: [&str; 3] = ["server.crt", "server.key", "clients.crt"];

/// Exists once the operator has sent an order to this pod. A pod that was restored from a backup has the ledger of the
/// original cluster on its volume, and must not write to that cluster's folder in the archive.
pub const ORDERED: &str = "ordered";

/// Those that a replica needs as high as the WAL's writer had them: each with its default, and with its
/// name in the control file.
const LIMITS: [(&str, u32, &str); 5] = [
    ("max_connections", 100, "max_connections"),
    ("max_locks_per_transaction", 64, "max_locks_per_xact"),
    ("max_prepared_transactions", 0, "max_prepared_xacts"),
    ("max_wal_senders", 20, "max_wal_senders"),
    ("max_worker_processes", 8, "max_worker_processes"),
];

pub struct Config<'a> {
    pub options: &'a Options,
    pub standing: &'a Standing,
    pub settings: &'a Settings,
    /// Without this, `pg_hba` has only the lines for the agent and the replicas.
    pub admits_clients: bool,
    pub holder: Holder,
    /// Of a replica.
    pub control: Option<&'a Control>,
    pub upstream: Option<Source<'a>>,
    /// These go before all others.
    pub overrides: &'a [(&'a str, String)],
}

/// Files by name, and their digest.
pub struct Files {
    contents: BTreeMap<&'static str, Vec<u8>>,
    pub mark: String,
}

impl Config<'_> {
    pub fn render(&self) -> Result<Files> {
        let identity = ["tls.crt", "tls.key"].map(|name| Path::new(IDENTITY_FOLDER).join(name));
        let pair = self.options.certificate.as_deref().unwrap_or(&identity);
        // PostgreSQL refuses a key that others can read, as one in a Secret is.
        let copies = CERTIFICATES.into_iter().zip(pair.iter().chain(&self.options.authority));
        let mut contents = BTreeMap::from([
            (FILE, self.parameters().into_bytes()),
            ("pg_hba.conf", self.hba().into_bytes()),
        ]);
        for (name, path) in copies {
            contents
                .insert(name, fs::read(path).map_err(|error| Error::from(error).context(path.display()))?);
        }
        if let Some(Source { login, .. }) = &self.upstream {
            let password = login.password.replace('\\', r"\\").replace(':', r"\:");
            contents.insert(PASSWORD, format!("*:*:*:*:{password}\n").into_bytes());
        }
        let mark = names::digest(Vec::from_iter(contents.values().map(names::digest)).concat());
        contents.entry(FILE).or_default().extend(line(MARK, &mark).into_bytes());
        Ok(Files { contents, mark })
    }

    fn parameters(&self) -> String {
        let Self { options, standing, settings, .. } = *self;
        let (ledger, path) = (&standing.ledger, |name| run(name).display().to_string());
        let share =
            |part: u64, most: u64| format!("{}MB", ((standing.volume_bytes / part) >> 20).clamp(32, most));
        let defaults = [
            ("max_replication_slots", "20".to_owned()),
            // A replica that stays away must not fill the primary's volume.
            ("max_slot_wal_keep_size", share(4, u32::MAX.into())),
            ("max_wal_size", share(8, 8192)),
            ("min_wal_size", share(32, 80)),
            // For the slower replicas of a new primary, and for rewinding an old one.
            ("wal_keep_size", share(16, 1024)),
            ("archive_timeout", "60s".to_owned()),
        ];
        let limits = LIMITS.map(|(name, default, in_control)| {
            let wanted = settings.parameters.get(name).cloned().unwrap_or(default.to_string());
            let floor =
                self.control.and_then(|it| it.field(&format!("{in_control} setting"))?.parse::<u32>().ok());
            (
                name,
                wanted
                    .parse()
                    .ok()
                    .zip(floor)
                    .map_or(wanted, |(wanted, floor)| floor.max(wanted).to_string()),
            )
        });
        let on = ["ssl", "fsync", "full_page_writes", "hot_standby", "wal_log_hints", "restart_after_crash"];
        let mut fixed = Vec::from(on.map(|name| (name, "on".to_owned())));
        fixed.extend([
            ("listen_addresses", "*".to_owned()),
            ("port", PORT.to_string()),
            ("unix_socket_directories", RUN_FOLDER.to_owned()),
            ("hba_file", path("pg_hba.conf")),
            ("ssl_cert_file", path("server.crt")),
            ("ssl_key_file", path("server.key")),
            ("synchronous_standby_names", standby_names(&ledger.required)),
            // Silence is how a primary and its replicas miss each other.
            ("wal_receiver_status_interval", "1s".to_owned()),
            ("wal_retrieve_retry_interval", "1s".to_owned()),
        ]);
        fixed.extend(options.authority.as_ref().map(|_| ("ssl_ca_file", path("clients.crt"))));
        fixed.extend((ledger.major >= 17).then(|| ("allow_alter_system", "off".to_owned())));
        // The last good settings may be from before commits had to wait.
        let applies = settings
            .parameters
            .get("synchronous_commit")
            .is_some_and(|it| it.eq_ignore_ascii_case("remote_apply"));
        fixed.extend((ledger.required.acks > 0 && !applies).then(|| ("synchronous_commit", "on".to_owned())));
        // No reader may hold up a promotion.
        let leads = self.holder == ledger.primary && !ledger.is_standby;
        let delays =
            ["max_standby_archive_delay", "max_standby_streaming_delay"].into_iter().filter(|_| leads);
        fixed.extend(delays.map(|name| (name, "0".to_owned())));
        // Replicas too, or what an old primary had yet to archive would be missing.
        fixed.extend(options.archive.as_ref().map(|_| ("archive_mode", "always".to_owned())));
        if let Some(folder) = archive_folder(options, ledger) {
            fixed.push(("archive_command", own_command(&format!("archive {folder} %p"))));
        }
        if let Some(upstream) = &self.upstream {
            let (name, passfile) = (self.holder.to_string(), path(PASSWORD));
            fixed.push((
                "primary_conninfo",
                upstream.conninfo(&[("application_name", &name), ("passfile", &passfile)]),
            ));
            fixed.extend(upstream.address.slot.clone().map(|slot| ("primary_slot_name", slot)));
            // It asks for a sign of life after half of this.
            fixed.extend((self.holder != ledger.primary).then(|| ("wal_receiver_timeout", "6s".to_owned())));
        }

        // The last line for a name counts.
        let given = settings.parameters.iter().map(|(name, value)| (&**name, value.clone()));
        let all = defaults
            .into_iter()
            .chain(given)
            .chain(limits)
            .chain(fixed)
            .chain(self.overrides.iter().cloned());
        all.map(|(name, value)| line(name, &value)).collect()
    }

    fn hba(&self) -> String {
        let mut lines = own_hba_lines(self.standing);
        if self.admits_clients {
            lines.extend(self.settings.hba.iter().cloned());
        }
        lines.join("\n") + "\n"
    }
}

/// The lines for the agent and the replicas, which come before the user's.
pub fn own_hba_lines(standing: &Standing) -> Vec<String> {
    let mut lines = vec![format!("local all,replication \"{}\" trust", superuser(standing))];
    if let Some(login) = &standing.replication {
        // `md5` means SCRAM, unless a standby cluster's source has stored the password otherwise. Rewinding needs a
        // database.
        lines.push(format!("hostssl replication,postgres \"{}\" all md5", login.name));
    }
    lines
}

/// The cluster's folder in its archive, if it has an archive and this pod may write there.
pub fn archive_folder(options: &Options, ledger: &Ledger) -> Option<String> {
    let folder = options.archive.as_ref().filter(|_| run(ORDERED).exists())?;
    Some(format!("{folder}/{}", ledger.archive_uid()))
}

impl Files {
    pub fn write(&self) -> Result<()> {
        if !self.contents.contains_key(PASSWORD) {
            disk::remove(run(PASSWORD))?;
        }
        // The one with the mark comes last.
        let (marked, others): (Vec<_>, Vec<_>) = self.contents.iter().partition(|(name, _)| **name == FILE);
        replace_files(others.into_iter().chain(marked))
    }

    /// Writes the parameters to another `folder`, where a running PostgreSQL does not see them. They name the
    /// certificates, so those are written to their own place.
    pub fn write_for_trial(&self, folder: &Path) -> Result<()> {
        let mut certificates = self.contents.clone();
        certificates.retain(|name, _| CERTIFICATES.contains(name));
        replace_files(certificates.iter())?;
        disk::write_private(&folder.join(FILE), &self.contents[FILE]).map(drop)
    }
}

fn replace_files<'a>(files: impl Iterator<Item = (&'a &'static str, &'a Vec<u8>)>) -> Result<()> {
    for (name, bytes) in files {
        disk::write_private(&run("draft"), bytes)?;
        fs::rename(run("draft"), run(name))?;
    }
    Ok(())
}

/// Empties what `ALTER SYSTEM` or a restore has written, which would override ours. Returns whether there was any.
pub fn drop_alterations() -> Result<bool> {
    let file = data("postgresql.auto.conf");
    let is_altered = file.metadata().is_ok_and(|file| file.len() > 0);
    if is_altered {
        fs::write(file, "")?;
    }
    Ok(is_altered)
}

/// Whether the data directory's own configuration leads to ours, as it does in a copy of one of our clusters.
pub fn is_adopted() -> bool {
    fs::read(data(FILE)).is_ok_and(|text| text.ends_with(include().as_bytes()))
}

fn include() -> String {
    format!("\ninclude_if_exists '{}'\n", run(FILE).display())
}

/// Has the data directory's own configuration lead to ours, so that `pg_rewind` and the like find it too. Another
/// server's configuration is replaced by the lines in `defaults`, which the manifest's parameters override.
pub fn adopt(defaults: &str) -> Result<()> {
    if !is_adopted() {
        fs::write(data(FILE), defaults.to_owned() + &include())?;
    }
    // Debian keeps it elsewhere.
    fs::File::options().append(true).create(true).open(data("pg_ident.conf"))?;
    drop_alterations().map(drop)
}

/// The same after `initdb`, whose choices of locale and time zone are kept.
pub fn adopt_fresh() -> Result<()> {
    adopt(&fs::read_to_string(data(FILE))?)
}

pub fn superuser(standing: &Standing) -> &str {
    standing.superuser.as_deref().unwrap_or("postgres")
}

pub fn standby_names(quorum: &Quorum) -> String {
    let mut names = Vec::from_iter(quorum.members.iter().map(Holder::to_string));
    names.extend(names.is_empty().then(|| "nobody".to_owned()));
    if quorum.acks == 0 { String::new() } else { format!("ANY {} ({})", quorum.acks, names.join(", ")) }
}

/// For PostgreSQL's shell, so `arguments` must be plain words.
pub fn own_command(arguments: &str) -> String {
    format!("{} agent {arguments}", windvane_stateful::agent::PROGRAM)
}

pub fn run(name: &str) -> PathBuf {
    Path::new(RUN_FOLDER).join(name)
}

pub fn line(name: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('\'', "''").replace('\n', r"\n").replace('\r', r"\r");
    format!("{name} = '{value}'\n")
}
