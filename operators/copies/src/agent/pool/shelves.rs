//! The subvolumes of a mounted pool.
//!
//! Each gets its name in one step, when it is complete. Until then it is loose, as it is again when it is deleted, and
//! the next sweep removes it.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use rustix::fs::{CWD, RenameFlags, renameat_with, statvfs};
use tokio::process::Command;
use windvane::{Error, Result};

use super::tenant::{self, Pinned};
use crate::{
    files,
    program::{command, output, run},
    protocol::{EPOCH, LIVE, OWN, PROGRAM, PoolState, ROOM_TO_START, Shelf, epoch_of},
    sizes::human,
};

const LOOSE: &str = "loose";
/// Where other pools' images arrive.
const INCOMING: &str = "incoming";

#[derive(Clone)]
pub struct Shelves(PathBuf);

impl Shelves {
    pub fn new(mount_point: &Path) -> Self {
        Self(mount_point.to_owned())
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// Makes the pool ready for this agent.
    pub async fn furnish(&self, filesystem: &str) -> Result<()> {
        for folder in Shelf::ALL.map(Shelf::folder).into_iter().chain([INCOMING, LOOSE]) {
            fs::create_dir_all(self.0.join(folder))?;
        }
        run(btrfs(["quota", "enable"]).arg(&self.0)).await?;
        // By default a kernel that has this setting stops counting when a large subvolume is deleted.
        let _ = fs::write(format!("/sys/fs/btrfs/{filesystem}/qgroups/drop_subtree_threshold"), "8");
        for name in files::names(self.incoming())? {
            delete(&self.incoming().join(name)).await?;
        }
        let (program, draft) = (self.0.join(PROGRAM), self.0.join(PROGRAM).with_extension("new"));
        let own = fs::read(std::env::current_exe()?)?;
        if fs::read(&program).ok().as_ref() != Some(&own) {
            // A full pool must open all the same, or nothing could be deleted from it.
            let renewed = fs::copy(std::env::current_exe()?, &draft).and_then(|_| files::sync(&draft));
            match renewed {
                Ok(()) => {
                    // Each copy takes the new agent when its container next starts.
                    for volume in self.list(Shelf::Volumes)? {
                        if let Err(error) = self.install_agent(&draft, &volume) {
                            eprintln!("volume {volume} keeps its agent: {error}");
                        }
                    }
                    fs::rename(&draft, &program)?;
                }
                Err(error) if !program.exists() => return Err(error.into()),
                Err(_) => fs::remove_file(&draft)?,
            }
        }
        Ok(())
    }

    fn install_agent(&self, agent: &Path, volume: &str) -> Result<()> {
        let draft = self.loose()?;
        files::reflink(agent, &draft)?;
        files::sync(&draft)?;
        Ok(fs::rename(draft, self.path(Shelf::Volumes, volume)?.join(PROGRAM))?)
    }

    /// What one user has made of a volume must not stop the pool.
    pub async fn sweep(&self) -> Result<()> {
        for name in files::names(self.0.join(LOOSE))? {
            let path = self.0.join(LOOSE).join(name);
            let is_deleted = tenant::is_subvolume(&path) && delete(&path).await.is_ok();
            if !is_deleted && let Err(error) = delete_by_hand(&path).await {
                eprintln!("cannot delete {}: {error}", path.display());
            }
        }
        Ok(())
    }

    fn loose(&self) -> Result<PathBuf> {
        Ok(self.0.join(LOOSE).join(UNIX_EPOCH.elapsed()?.as_nanos().to_string()))
    }

    /// Its size, and what is free.
    pub fn space(&self) -> Result<(u64, u64)> {
        let disk = statvfs(&self.0)?;
        Ok((disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize))
    }

    /// Why it cannot take something new of this size.
    pub fn lacks(&self, bytes: u64) -> Result<Option<String>> {
        let (capacity, free) = self.space()?;
        let is_full = PoolState::is_nearly_full(capacity, free.saturating_sub(bytes));
        Ok(is_full.then(|| format!("it is nearly full, with {} of {} free", human(free), human(capacity))))
    }

    pub fn list(&self, shelf: Shelf) -> Result<Vec<String>> {
        Ok(files::names(self.0.join(shelf.folder()))?)
    }

    pub fn has(&self, shelf: Shelf, name: &str) -> Result<bool> {
        Ok(self.path(shelf, name)?.try_exists()?)
    }

    pub fn path(&self, shelf: Shelf, name: &str) -> Result<PathBuf> {
        child_path(&self.0.join(shelf.folder()), name)
    }

    pub fn incoming(&self) -> PathBuf {
        self.0.join(INCOMING)
    }

    /// False if an engine still has the data that is to be replaced.
    pub async fn place(
        &self,
        name: &str,
        from: Option<(Shelf, String)>,
        epoch: u32,
        limit: u64,
        owner: Option<u32>,
    ) -> Result<bool> {
        let volume = self.path(Shelf::Volumes, name)?;
        let (live, draft) = (volume.join(LIVE), self.loose()?);
        let current = Pinned::open(&live).ok();
        match &current {
            Some(current) if epoch_of(&current.path()) >= Some(epoch) => {
                fit(&current.path(), limit, owner).await?
            }
            _ => {
                let own = current.as_ref().and_then(|current| Pinned::open(&current.path().join(OWN)).ok());
                if own.as_ref().is_some_and(|own| !own.try_lock()) {
                    return Ok(false);
                }
                self.draft(&draft, from, epoch).await?;
                fit(&draft, limit, owner).await?;
                if current.is_none() {
                    fs::create_dir_all(&volume)?;
                    self.install_agent(&self.0.join(PROGRAM), name)?;
                }
                let flags = if current.is_some() { RenameFlags::EXCHANGE } else { RenameFlags::NOREPLACE };
                renameat_with(CWD, &draft, CWD, &live, flags)?;
            }
        }
        drop(current);
        self.sweep().await?;
        self.commit(Some(volume)).await.and(Ok(true))
    }

    async fn draft(&self, draft: &Path, from: Option<(Shelf, String)>, epoch: u32) -> Result<()> {
        match from {
            Some((shelf, name)) => {
                run(btrfs(["subvolume", "snapshot"]).arg(self.path(shelf, &name)?).arg(draft)).await?;
                // A snapshot inherits the limit on exclusive bytes that its source had.
                run(btrfs(["qgroup", "limit", "-e", "none"]).arg(draft)).await?;
                fs::remove_file(draft.join(EPOCH))?;
            }
            None => {
                run(btrfs(["subvolume", "create"]).arg(draft)).await?;
                fs::create_dir(draft.join(OWN))?;
            }
        }
        Ok(symlink(epoch.to_string(), draft.join(EPOCH))?)
    }

    pub async fn snapshot(&self, volume: &str, name: &str) -> Result<()> {
        let live = Pinned::open(&self.path(Shelf::Volumes, volume)?.join(LIVE))?;
        self.shelve(&live.path(), Shelf::Snapshots, name).await
    }

    /// The kernel writes out what `source` has in memory, and commits.
    pub async fn shelve(&self, source: &Path, shelf: Shelf, name: &str) -> Result<()> {
        let target = self.path(shelf, name)?;
        delete(&target).await?;
        run(btrfs(["subvolume", "snapshot", "-r"]).arg(source).arg(target)).await
    }

    pub async fn remove(&self, shelf: Shelf, name: &str) -> Result<()> {
        let path = self.path(shelf, name)?;
        match shelf == Shelf::Volumes && path.try_exists()? {
            true => {
                // Apart, since by itself it is deleted in one step.
                let _ = fs::rename(path.join(LIVE), self.loose()?);
                fs::rename(path, self.loose()?)?;
            }
            false => delete(&path).await?,
        }
        self.sweep().await?;
        self.commit(None).await?;
        tokio::spawn(self.clean());
        Ok(())
    }

    /// Whether an engine could not start now, and could once the kernel has freed what is deleted.
    pub async fn awaits_room(&self) -> Result<bool> {
        if self.space()?.1 >= ROOM_TO_START {
            return Ok(false);
        }
        let deleted = output(btrfs(["subvolume", "list", "-d"]).arg(&self.0)).await?;
        self.clean().await?;
        Ok(!deleted.is_empty())
    }

    /// Commits, and wakes the kernel's cleaner, which would otherwise come within half a minute.
    pub fn clean(&self) -> impl Future<Output = Result<()>> + use<> {
        let root = self.0.clone();
        async move { run(btrfs(["filesystem", "sync"]).arg(root)).await }
    }

    /// Makes all changes of names durable. Unlike a sync of the file system, it waits for no copy's data.
    async fn commit(&self, volume: Option<PathBuf>) -> Result<()> {
        let mut folders = volume.into_iter().chain(Shelf::ALL.map(|shelf| self.0.join(shelf.folder())));
        Ok(tokio::task::spawn_blocking(move || folders.try_for_each(files::sync)).await??)
    }
}

/// Joins a folder and a UID, and refuses any name that could lead out of the folder.
pub fn child_path(folder: &Path, name: &str) -> Result<PathBuf> {
    if name.is_empty() || !windvane::names::is_dns_label(&format!("u{name}")) {
        return Err(Error::failed(format_args!("{name:?} is no UID")));
    }
    Ok(folder.join(name))
}

async fn fit(subvolume: &Path, limit: u64, owner: Option<u32>) -> Result<()> {
    if let Some(owner) = owner {
        tenant::give(&subvolume.join(OWN), owner)?;
    }
    run(btrfs(["qgroup", "limit", &limit.to_string()]).arg(subvolume)).await
}

pub async fn delete(subvolume: &Path) -> Result<()> {
    if subvolume.try_exists()? { run(btrfs(["subvolume", "delete"]).arg(subvolume)).await } else { Ok(()) }
}

/// For all but a subvolume that has no other in it. An empty one goes like a folder.
async fn delete_by_hand(path: &Path) -> Result<()> {
    if !path.symlink_metadata()?.is_dir() {
        return Ok(fs::remove_file(path)?);
    }
    for nested in tenant::subvolumes(path)? {
        run(btrfs(["property", "set", "-f", "-t", "subvol"]).arg(nested.path()).args(["ro", "false"]))
            .await?;
    }
    Ok(files::remove(path)?)
}

pub fn btrfs<const N: usize>(args: [&str; N]) -> Command {
    let mut btrfs = command("btrfs");
    btrfs.args(args);
    btrfs
}
