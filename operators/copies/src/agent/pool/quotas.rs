//! Keeping the quotas of a pool's volumes up to date, so that no volume fills the pool.
//!
//! The kernel enforces each limit. The limits themselves come from [`volume_limits`], and change with the free space.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use windvane::{Error, Result};

use super::{
    decide::{Usage, volume_limits},
    records::Records,
    shelves::{Shelves, btrfs},
};
use crate::{
    files,
    program::{output, run},
    protocol::{LIVE, Shelf},
};

/// Deleting a save changes what a copy shares, and may leave the free space as it is.
const REFRESH: Duration = Duration::from_secs(10);
/// The subvolume at the top of every btrfs.
const TOP_LEVEL: u64 = 5;
/// A limit of 0 would mean no limit.
const NO_ROOM: u64 = 4096;
/// A volume counts as full with less room than this, because btrfs reserves metadata for a write beside its data.
const LEAST_ROOM: u64 = 4 << 20;

pub struct Quotas {
    shelves: Shelves,
    records: Records,
    /// The folder in sysfs that has a folder `0_<id>` for each subvolume.
    qgroups: PathBuf,
    volumes: BTreeMap<String, Volume>,
    /// The subvolumes that need no more attention.
    known: BTreeSet<u64>,
    has_checked: bool,
    /// When the limits were last set, and how many bytes were free then.
    last: Option<(Instant, u64)>,
}

struct Volume {
    subvolume: u64,
    limit: Option<u64>,
}

impl Quotas {
    pub fn new(shelves: Shelves, records: Records, filesystem: &str) -> Result<Self> {
        let qgroups = PathBuf::from(format!("/sys/fs/btrfs/{filesystem}/qgroups"));
        if !qgroups.try_exists()? {
            return Err(Error::failed(
                "the node's kernel has no btrfs quotas in sysfs: use Linux 5.9 or later",
            ));
        }
        let known = [TOP_LEVEL].into();
        Ok(Self {
            shelves,
            records,
            qgroups,
            volumes: BTreeMap::new(),
            known,
            has_checked: false,
            last: None,
        })
    }

    /// Runs no command unless the pool has changed.
    pub async fn check(&mut self) -> Result<()> {
        self.confine_nested_subvolumes().await?;
        let (_, free) = self.shelves.space()?;
        match self.last {
            Some((time, before)) if !differs(free, before) && time.elapsed() < REFRESH => return Ok(()),
            // The kernel counts a subvolume's bytes when it commits, and free space at once.
            Some((_, before)) if differs(free, before) => self.shelves.clean().await?,
            _ => {}
        }
        self.set_limits().await
    }

    /// After a volume has been created or has got other data. It keeps its limit through a reset.
    pub async fn placed(&mut self, name: &str) -> Result<()> {
        let subvolume = self.subvolume_of(name).await?;
        let limit = self.volumes.get(name).and_then(|volume| volume.limit);
        self.volumes.insert(name.to_owned(), Volume { subvolume, limit });
        self.set_limits().await
    }

    /// Saves a volume. Its bytes are then shared with the save, so its limit is lowered by as many.
    pub async fn snapshot(&mut self, volume: &str, name: &str) -> Result<()> {
        let written = match self.volumes.get(volume) {
            Some(volume) => {
                self.read(volume.subvolume, "exclusive")? + self.read(volume.subvolume, "rsv_data")?
            }
            None => 0,
        };
        self.shelves.snapshot(volume, name).await?;
        if let Some(limit) = self.volumes.get_mut(volume).and_then(|volume| volume.limit.as_mut()) {
            *limit = limit.saturating_sub(written);
        }
        self.set_limits().await
    }

    /// The names of the volumes that have reached their size, or their share of the pool.
    pub fn full_volumes(&self) -> Vec<String> {
        let has_reached = |subvolume: u64, counter: &str| {
            let used = self.read(subvolume, counter).ok()?;
            let limit = self.read(subvolume, &format!("max_{counter}")).ok()?;
            Some(limit > 0 && limit.saturating_sub(used) < LEAST_ROOM)
        };
        // A volume that has just been deleted has no counters.
        let is_full = |volume: &Volume| {
            ["referenced", "exclusive"]
                .iter()
                .any(|counter| has_reached(volume.subvolume, counter) == Some(true))
        };
        self.volumes.iter().filter(|(_, volume)| is_full(volume)).map(|(name, _)| name.clone()).collect()
    }

    async fn set_limits(&mut self) -> Result<()> {
        self.find_volumes().await?;
        let (capacity, free) = self.shelves.space()?;
        self.last = Some((Instant::now(), free));
        let usage = |(name, volume): (&String, &Volume)| {
            let owner = self.records.get(name).ok().flatten().map(|record| record.owner);
            Ok(Usage {
                is_build: owner.as_ref().is_some_and(|owner| owner.kind == "DataImage"),
                namespace: owner.map(|owner| owner.namespace).unwrap_or_default(),
                exclusive: self.read(volume.subvolume, "exclusive")?,
                limit: volume.limit,
            })
        };
        let usages = self.volumes.iter().map(usage).collect::<Result<Vec<_>>>()?;
        let limits = volume_limits(capacity, free, &usages);
        for ((name, volume), (usage, limit)) in self.volumes.iter().zip(usages.iter().zip(&limits)) {
            let room = |limit: u64| limit.saturating_sub(usage.exclusive);
            let in_force = self.read(volume.subvolume, "max_exclusive")?;
            if in_force == 0 || differs(room(*limit), room(in_force)) {
                eprintln!("limiting volume {name} to {limit} bytes of its own, with {free} free: {usage:?}");
                self.limit(volume.subvolume, *limit).await?;
            }
        }
        for (volume, limit) in self.volumes.values_mut().zip(limits) {
            volume.limit = Some(limit);
        }
        Ok(())
    }

    async fn find_volumes(&mut self) -> Result<()> {
        let names = self.shelves.list(Shelf::Volumes)?;
        self.volumes.retain(|name, _| names.contains(name));
        for name in names {
            // A volume whose creation was interrupted has no subvolume yet.
            if !self.volumes.contains_key(&name)
                && let Ok(subvolume) = self.subvolume_of(&name).await
            {
                let limit = Some(self.read(subvolume, "max_exclusive")?).filter(|limit| *limit > 0);
                self.volumes.insert(name, Volume { subvolume, limit });
            }
        }
        Ok(())
    }

    /// Any user can create a subvolume in a folder of their own, and it has no quota and is in no save. A new one is
    /// deleted. One that was there before this agent started may hold data that is wanted, so it only stops growing.
    async fn confine_nested_subvolumes(&mut self) -> Result<()> {
        let names = files::names(&self.qgroups)?;
        let all =
            BTreeSet::from_iter(names.iter().filter_map(|name| name.strip_prefix("0_")?.parse::<u64>().ok()));
        self.known.retain(|id| all.contains(id));
        // The innermost of several is usually the newest, and must be deleted first.
        let unknown = Vec::from_iter(all.difference(&self.known).copied());
        for id in unknown.into_iter().rev() {
            let mut resolve = btrfs(["inspect-internal", "subvolid-resolve", &id.to_string()]);
            let path = output(resolve.arg(self.shelves.root())).await.ok();
            let is_nested = path.as_deref().is_some_and(is_nested);
            // A subvolume without a path has been deleted, or is nested too deeply to be named.
            if is_nested || path.is_none() && self.volumes.values().all(|volume| volume.subvolume != id) {
                let _ = self.limit(id, NO_ROOM).await;
            }
            if is_nested && self.has_checked {
                eprintln!("deleting the subvolume {path:?}, which a user has just created in a volume");
                let mut delete = btrfs(["subvolume", "delete", "--subvolid", &id.to_string()]);
                if run(delete.arg(self.shelves.root())).await.is_err() {
                    continue;
                }
                tokio::spawn(self.shelves.clean());
            }
            self.known.insert(id);
        }
        self.has_checked = true;
        Ok(())
    }

    async fn subvolume_of(&self, name: &str) -> Result<u64> {
        let live = self.shelves.path(Shelf::Volumes, name)?.join(LIVE);
        Ok(output(btrfs(["inspect-internal", "rootid"]).arg(live)).await?.trim().parse()?)
    }

    async fn limit(&self, subvolume: u64, bytes: u64) -> Result<()> {
        let bytes = bytes.max(NO_ROOM).to_string();
        run(btrfs(["qgroup", "limit", "-e", &bytes, &format!("0/{subvolume}")]).arg(self.shelves.root()))
            .await
    }

    fn read(&self, subvolume: u64, counter: &str) -> Result<u64> {
        Ok(fs::read_to_string(self.qgroups.join(format!("0_{subvolume}/{counter}")))?.trim().parse()?)
    }
}

/// Whether two amounts differ by enough to be worth a command.
fn differs(new: u64, old: u64) -> bool {
    new.abs_diff(old) > (old / 16).max(1 << 20)
}

/// Whether a subvolume's path is below `volumes/<id>/live`. No user can change those three parts.
fn is_nested(path: &str) -> bool {
    let parts = Vec::from_iter(path.splitn(4, '/'));
    matches!(parts[..], [shelf, _, LIVE, _] if shelf == Shelf::Volumes.folder())
}
