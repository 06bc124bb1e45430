//! What a manifest asks for, in plain values.
//!
//! A part that cannot be had becomes a complaint. That refuses a new cluster. One that has data does
//! without the part, since a typing error must not stop its failovers.

use std::collections::BTreeMap;

use postgres_api::{FORCE_FAILOVER_ANNOTATION, Postgresql, SWITCHOVER_ANNOTATION, WHEN_DELETED_ANNOTATION};
use windvane::prelude::*;
use windvane_stateful::{
    pods::text,
    volume::{self, Storage, WhenDeleted},
};

use crate::{
    agent::protocol::Settings,
    catalog::Catalog,
    history::History,
    objects,
    plan::{DEFAULT_MAX_LAG, Durability, Wish},
    record::Record,
};

const MAJORS: std::ops::RangeInclusive<u8> = 14..=18;
const MAX_INSTANCES: u8 = 9;
/// With `-repl`, a Service's 63.
const MAX_NAME: usize = 58;
const LEAST_VOLUME: u64 = 256 << 20;

/// Replication, durability or the agent rests on these, and on all that start with one of the second.
const RESERVED: [&str; 24] = [
    "allow_alter_system",
    "archive_command",
    "archive_library",
    "archive_mode",
    "config_file",
    "data_directory",
    "external_pid_file",
    "fsync",
    "full_page_writes",
    "hba_file",
    "hot_standby",
    "listen_addresses",
    "port",
    "promote_trigger_file",
    "restart_after_crash",
    "restore_command",
    "ssl",
    "ssl_ca_file",
    "ssl_cert_file",
    "ssl_key_file",
    "synchronous_standby_names",
    "wal_log_hints",
    "wal_receiver_status_interval",
    "wal_retrieve_retry_interval",
];
const RESERVED_STEMS: [&str; 6] =
    ["include", "primary_", "recovery_min_apply", "recovery_target", "unix_socket_", "windvane."];

/// `md5` is SCRAM for every password that is set here. Those of a copied database may be older.
const DEFAULT_HBA: [&str; 5] = [
    "local all all trust",
    "host all all 127.0.0.1/32 md5",
    "host all all ::1/128 md5",
    "hostnossl all all all reject",
    "hostssl all all all md5",
];

pub struct Wanted {
    pub wish: Wish,
    pub image: String,
    pub storage: Storage,
    pub settings: Settings,
    pub catalog: Catalog,
    /// The paths of what is set and not acted on.
    pub unheeded: Vec<String>,
}

/// Reasons and messages.
#[derive(Default)]
pub struct Complaints(pub Vec<(String, String)>);

impl Complaints {
    pub fn add(&mut self, reason: &str, message: impl ToString) {
        self.0.push((reason.to_owned(), message.to_string()));
    }

    pub fn invalid(&mut self, message: impl ToString) {
        self.add("Invalid", message);
    }

    pub fn absorb<T>(&mut self, result: Result<T>) -> Option<T> {
        result.inspect_err(|error| self.add(error.reason(), error)).ok()
    }

    /// The same for a write that has no effect on this reconcile's result. If it has lost a race, the change that won
    /// starts another reconcile.
    pub fn absorb_unless_outdated(&mut self, result: Result<()>) {
        if !result.as_ref().is_err_and(Error::is_outdated) {
            self.absorb(result);
        }
    }

    /// All in one, under the reason of the first.
    pub fn summary(&self) -> Option<(String, String)> {
        let mut messages = Vec::from_iter(self.0.iter().map(|(_, message)| &**message));
        messages.dedup();
        Some((self.0.first()?.0.clone(), messages.join("; ")))
    }
}

impl Wanted {
    pub fn of(
        cluster: &Postgresql,
        record: &Record,
        history: Option<History>,
        complaints: &mut Complaints,
    ) -> Self {
        let (spec, name, mut unheeded) = (&cluster.spec, cluster.name_any(), cluster.spec.unheeded());
        let founded = record.founded();
        if name.len() > MAX_NAME || !names::is_dns_label(&name) || !name.starts_with(char::is_alphabetic) {
            complaints.invalid("the name is also a Service's: start it with a letter, and use at most 58 letters, digits and `-`");
        }
        let mut instances = spec.number_of_instances.min(MAX_INSTANCES.into()) as u8;
        if spec.number_of_instances > instances.into() {
            complaints.invalid(format_args!("numberOfInstances can be at most {MAX_INSTANCES}"));
        }

        let version = text(&spec.postgresql.version);
        let asked = version.trim().parse().ok().filter(|major| MAJORS.contains(major));
        let major = founded.map(|ledger| ledger.major).or(asked).unwrap_or(*MAJORS.end());
        match founded {
            _ if asked == Some(major) => {}
            Some(_) => complaints.add(
                "VersionKept",
                format_args!("the data is of PostgreSQL {major}, which goes on serving: to get {version}, move the data to a new cluster"),
            ),
            None => complaints.invalid(format_args!("postgresql.version is {version:?}: the major versions 14 to 18 are supported")),
        }
        let own_image = given(&spec.docker_image).filter(|image| !image.contains("spilo"));
        unheeded.extend((given(&spec.docker_image) != own_image).then(|| "dockerImage".to_owned()));
        // The release of Debian is named, since another's collations would corrupt indexes.
        let image = own_image.map_or(format!("postgres:{major}-trixie"), str::to_owned);
        let image = record.image.clone().filter(|_| asked != Some(major)).unwrap_or(image);

        let follows = spec.standby.is_some() && founded.is_none_or(|ledger| ledger.is_standby);
        if spec.standby.is_some() && !follows {
            complaints.invalid("a cluster that takes writes cannot become a standby: make a new one");
        }
        let switchover = cluster.annotations().get(SWITCHOVER_ANNOTATION).map(|request| {
            let is_named =
                |seat: &u8| request.split_whitespace().next() == Some(&objects::pod_name(&name, *seat));
            (request.clone(), (0..MAX_INSTANCES).find(is_named))
        });
        let durability = durability(cluster);
        if instances == 1 && matches!(durability, Durability::Synchronous { is_strict: true, .. }) {
            complaints
                .invalid("with synchronous_mode_strict and one instance, no commit is ever acknowledged");
            instances = 2;
        }
        // Or a restore over retained volumes would seem to have worked.
        if spec.clone.is_some() && history.is_some_and(|history| history.inherited) {
            unheeded
                .push("clone (the retained claims have data: delete them and the manifest first)".to_owned());
        }
        Self {
            wish: Wish {
                instances,
                durability,
                follows,
                major,
                uid: cluster.uid().unwrap_or_default(),
                switchover,
                forced_revision: forced_revision(cluster, complaints),
            },
            image,
            storage: storage(cluster, complaints),
            settings: settings(cluster, durability, &mut unheeded, complaints),
            catalog: Catalog::of(cluster, &mut unheeded, complaints),
            unheeded,
        }
    }
}

/// In Zalando's manifests an empty text stands for none.
pub fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().map(str::trim).filter(|text| !text.is_empty())
}

fn forced_revision(cluster: &Postgresql, complaints: &mut Complaints) -> Option<u64> {
    let value = cluster.annotations().get(FORCE_FAILOVER_ANNOTATION)?;
    let revision = value.trim().parse().ok();
    if revision.is_none() {
        complaints.invalid(format_args!(
            "{FORCE_FAILOVER_ANNOTATION} is {value:?}: give the number from the message of NoSafePrimary, or remove it"
        ));
    }
    revision
}

fn durability(cluster: &Postgresql) -> Durability {
    let patroni = cluster.spec.patroni.clone().unwrap_or_default();
    if patroni.synchronous_mode == Some(false) {
        let max_lag = patroni.maximum_lag_on_failover.filter(|lag| *lag > 0).unwrap_or(DEFAULT_MAX_LAG);
        return Durability::Asynchronous { max_lag };
    }
    let is_strict = patroni.synchronous_mode_strict == Some(true);
    Durability::Synchronous { acks: patroni.synchronous_node_count.unwrap_or(1).max(1) as usize, is_strict }
}

fn storage(cluster: &Postgresql, complaints: &mut Complaints) -> Storage {
    let volume = &cluster.spec.volume;
    if volume::bytes(&volume.size).is_none_or(|bytes| bytes < LEAST_VOLUME) {
        complaints.invalid(format_args!("volume.size is {:?}: give at least 256Mi", volume.size));
    }
    let when_deleted = match cluster.annotations().get(WHEN_DELETED_ANNOTATION).map(|value| value.trim()) {
        Some(value) if value.eq_ignore_ascii_case("delete") => WhenDeleted::Delete,
        Some(value) if !value.eq_ignore_ascii_case("retain") => {
            complaints
                .invalid(format_args!("{WHEN_DELETED_ANNOTATION} is {value:?}: write Delete or Retain"));
            WhenDeleted::Retain
        }
        _ => WhenDeleted::Retain,
    };
    let storage_class_name = given(&volume.storage_class).map(str::to_owned);
    Storage { size: volume.size.clone(), storage_class_name, when_deleted }
}

fn settings(
    cluster: &Postgresql,
    durability: Durability,
    unheeded: &mut Vec<String>,
    complaints: &mut Complaints,
) -> Settings {
    let mut parameters = BTreeMap::new();
    for (typed, value) in cluster.spec.postgresql.parameters.iter().flatten() {
        let (name, value) = (typed.trim().to_ascii_lowercase(), text(value));
        let word = value.trim().to_ascii_lowercase();
        let is_reserved = match &*name {
            "synchronous_commit" => {
                matches!(durability, Durability::Synchronous { .. })
                    && !["on", "remote_apply"].contains(&&*word)
            }
            "password_encryption" if word != "scram-sha-256" => true,
            // Each replica takes a slot and a sender, and two while it is copied.
            "max_wal_senders" | "max_replication_slots" => word.parse().is_ok_and(|number: u32| number < 10),
            name => RESERVED.contains(&name) || RESERVED_STEMS.iter().any(|stem| name.starts_with(stem)),
        };
        let is_word = |part: &str| {
            part.starts_with(|c: char| !c.is_ascii_digit())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        match () {
            () if !name.split('.').all(is_word) => {
                complaints.invalid(format_args!("{typed:?} cannot name a parameter"))
            }
            () if is_reserved => unheeded.push(format!("postgresql.parameters.{typed}")),
            () => drop(parameters.insert(name, value)),
        }
    }
    let lines = cluster.spec.patroni.iter().flat_map(|patroni| patroni.pg_hba.iter().flatten());
    let hba = Vec::from_iter(lines.flat_map(|text| text.lines()).map(str::to_owned));
    Settings { parameters, hba: if hba.is_empty() { DEFAULT_HBA.map(str::to_owned).into() } else { hba } }
}
