//! The agent's files on a member's volume. Later releases must go on reading them.
//!
//! Valkey saves `nodes.conf` by renaming a new file over the old one, often without `fsync`. On XFS a power cut then
//! leaves an empty file. So that file is in a folder of its own, whose files the kernel writes synchronously. For file
//! systems without that attribute, the agent also keeps a synced copy.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use windvane_stateful::files::{self, if_present};

use super::decide::{Space, Start, Stored, VolumeContents};

pub const CLUSTER_FOLDER: &str = "cluster";
pub const NODES_CONF: &str = "nodes.conf";
const NODES_CONF_COPY: &str = "nodes-copy.conf";
/// The ids in [`Stored::in_sync`], one on each line.
const IN_SYNC: &str = "in-sync-replicas";
const IDENTITY_LOST: &str = "identity-lost";
/// These two are at the top of the volume.
const HAS_SYNCED: &str = "has-synced";
const RESERVE: &str = "reserve";

#[derive(Clone)]
pub struct Volume {
    root: PathBuf,
    cluster: PathBuf,
    /// False for a cache, whose folder is an `emptyDir`.
    is_durable: bool,
}

impl Volume {
    pub fn new(root: impl Into<PathBuf>, is_durable: bool) -> Self {
        let root = root.into();
        Self { cluster: root.join(CLUSTER_FOLDER), root, is_durable }
    }

    /// Readies the volume for a start of Valkey, and says what is on it.
    pub fn inspect(&self) -> io::Result<VolumeContents> {
        self.remove_temporary_files()?;
        if self.space()?.is_some_and(Space::is_exhausted) {
            remove(&self.root.join(RESERVE))?;
        }
        fs::create_dir_all(&self.cluster)?;
        write_synchronously(&self.cluster);
        self.move_old_nodes_conf()?;
        Ok(VolumeContents {
            has_data: self.is_durable && self.root.join("appendonlydir").try_exists()?,
            has_nodes_conf: read_nodes_conf(&self.cluster.join(NODES_CONF))?.is_some(),
            has_nodes_conf_copy: read_nodes_conf(&self.cluster.join(NODES_CONF_COPY))?.is_some(),
        })
    }

    pub fn prepare(&self, start: Start) -> io::Result<Stored> {
        match start {
            Start::Resume => {}
            Start::RestoreNodesConf => {
                files::replace(&self.cluster, NODES_CONF, &fs::read(self.cluster.join(NODES_CONF_COPY))?)?;
            }
            Start::NewNode | Start::IdentityLost => {
                self.store(&Stored { is_identity_lost: start == Start::IdentityLost, ..Stored::default() })?;
                remove(&self.cluster.join(NODES_CONF_COPY))?;
                remove(&self.cluster.join(NODES_CONF))?;
            }
        }
        if !self.is_durable {
            // An `emptyDir` outlasts the container, with the copy that the member last had from its primary.
            remove(&self.root.join("dump.rdb"))?;
        }
        self.stored()
    }

    /// Writes whatever has changed, and returns the space that is left.
    pub fn update(&self, stored: &Stored, is_full: bool) -> io::Result<Option<Space>> {
        let Some(space) = self.space()? else { return Ok(None) };
        if is_full || space.is_exhausted() {
            remove(&self.root.join(RESERVE))?;
        } else if !space.has_reserve {
            self.create_reserve(space.reserve())?;
        }
        self.store(stored)?;
        if let Some(nodes_conf) = read_nodes_conf(&self.cluster.join(NODES_CONF))? {
            write_if_changed(&self.cluster, NODES_CONF_COPY, Some(&nodes_conf))?;
        }
        self.space()
    }

    pub fn store(&self, stored: &Stored) -> io::Result<()> {
        let in_sync = String::from_iter(stored.in_sync.iter().map(|id| format!("{id}\n")));
        write_if_changed(&self.cluster, IN_SYNC, (!in_sync.is_empty()).then_some(in_sync.as_bytes()))?;
        write_if_changed(&self.cluster, IDENTITY_LOST, stored.is_identity_lost.then_some(b""))?;
        write_if_changed(&self.root, HAS_SYNCED, stored.has_synced.then_some(b""))
    }

    pub fn space(&self) -> io::Result<Option<Space>> {
        if !self.is_durable {
            return Ok(None);
        }
        let stats = statvfs(&self.root)?;
        let size = stats.f_blocks.saturating_mul(stats.f_frsize);
        let free = stats.f_bavail.saturating_mul(stats.f_frsize);
        Ok(Some(Space { size, free, has_reserve: self.root.join(RESERVE).try_exists()? }))
    }

    fn stored(&self) -> io::Result<Stored> {
        let in_sync = if_present(fs::read_to_string(self.cluster.join(IN_SYNC)))?.unwrap_or_default();
        Ok(Stored {
            in_sync: in_sync.lines().map(str::to_owned).collect(),
            has_synced: self.root.join(HAS_SYNCED).try_exists()?,
            is_identity_lost: self.cluster.join(IDENTITY_LOST).try_exists()?,
        })
    }

    /// Release 0.1.0 has `nodes.conf` at the top of the volume. A link stays there, so that its agent can still start.
    /// Valkey replaces the link with a file when it saves, so a file there is always the newer one.
    fn move_old_nodes_conf(&self) -> io::Result<()> {
        let old = self.root.join(NODES_CONF);
        if old.is_symlink() {
            return Ok(());
        }
        if let Some(contents) = if_present(fs::read(&old))? {
            remove(&self.cluster.join(NODES_CONF_COPY))?;
            remove(&self.cluster.join(IN_SYNC))?;
            files::replace(&self.cluster, NODES_CONF, &contents)?;
            files::sync(&self.root)?;
            fs::remove_file(&old)?;
        }
        // Only the older agent needs the link, and some file systems have none.
        let _ = symlink(Path::new(CLUSTER_FOLDER).join(NODES_CONF), &old);
        files::sync(&self.root)
    }

    /// A rewrite or a full sync that was killed leaves a file as large as the database, and Valkey never deletes it.
    fn remove_temporary_files(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.root)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with("temp-") && (name.ends_with(".aof") || name.ends_with(".rdb")) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    fn create_reserve(&self, size: u64) -> io::Result<()> {
        let mut file = File::create(self.root.join(RESERVE))?;
        if fallocate(&file, FallocateFlags::empty(), 0, size).is_err() {
            io::copy(&mut io::Read::take(io::repeat(0), size), &mut file)?;
        }
        file.flush()
    }
}

/// Sets the attribute of `chattr +S`, which new files inherit on XFS and ext4. The copy covers other file systems.
fn write_synchronously(folder: &Path) {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
        let set = |folder: File| Ok(ioctl_setflags(&folder, ioctl_getflags(&folder)? | IFlags::SYNC)?);
        if let Err(error) = File::open(folder).and_then(set) {
            windvane::tracing::info!(%error, "the file system cannot write nodes.conf synchronously");
        }
    }
    #[cfg(not(target_os = "linux"))]
    let _ = folder;
}

/// `None` unless the file is whole. Valkey writes the line of variables last.
fn read_nodes_conf(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let is_whole = |contents: &Vec<u8>| {
        let text = String::from_utf8_lossy(contents);
        let has_last_line =
            text.ends_with('\n') && text.lines().last().is_some_and(|line| line.starts_with("vars "));
        has_last_line && text.contains("myself") && !text.contains('\0')
    };
    Ok(if_present(fs::read(path))?.filter(is_whole))
}

/// Gives a file these contents durably, or with `None` deletes it.
fn write_if_changed(folder: &Path, name: &str, contents: Option<&[u8]>) -> io::Result<()> {
    let path = folder.join(name);
    if if_present(fs::read(&path))?.as_deref() == contents {
        return Ok(());
    }
    match contents {
        Some(contents) => files::replace(folder, name, contents),
        None => remove(&path).and_then(|()| files::sync(folder)),
    }
}

fn remove(path: &Path) -> io::Result<()> {
    if_present(fs::remove_file(path)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::{super::decide::decide_start, *};

    const SAVED: &str = "a 10.0.0.1:6379@16379 myself,master - 0 0 1 connected 0-16383\nvars currentEpoch 1 lastVoteEpoch 0\n";

    fn start(volume: &Volume) -> (Start, Stored) {
        let start = decide_start(volume.inspect().unwrap());
        (start, volume.prepare(start).unwrap())
    }

    #[test]
    fn a_volume_of_0_1_0_opens_and_survives_the_loss_of_its_nodes_conf() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        fs::create_dir(root.join("appendonlydir")).unwrap();
        for (name, contents) in [(NODES_CONF, SAVED), (HAS_SYNCED, ""), ("temp-rewriteaof-7.aof", "left")] {
            fs::write(root.join(name), contents).unwrap();
        }
        let volume = Volume::new(root, true);
        assert_eq!(start(&volume), (Start::Resume, Stored { has_synced: true, ..Stored::default() }));
        assert!(!root.join("temp-rewriteaof-7.aof").exists());

        let stored = Stored { in_sync: ["b".into()].into(), has_synced: true, is_identity_lost: false };
        volume.update(&stored, true).unwrap();
        for damaged in ["", &SAVED[..70], "\0\0\0"] {
            fs::write(volume.cluster.join(NODES_CONF), damaged).unwrap();
            assert_eq!(start(&volume), (Start::RestoreNodesConf, stored.clone()));
            // This is the path that the agent of 0.1.0 reads.
            assert_eq!(fs::read_to_string(root.join(NODES_CONF)).unwrap(), SAVED);
        }

        // The older agent has run again, and a power cut has emptied its file. The copy is out of date by then.
        fs::remove_file(root.join(NODES_CONF)).unwrap();
        fs::write(root.join(NODES_CONF), "").unwrap();
        assert_eq!(start(&volume).0, Start::IdentityLost);
        fs::write(volume.cluster.join(NODES_CONF), SAVED).unwrap();
        assert_eq!(start(&volume), (Start::Resume, Stored { is_identity_lost: true, ..Stored::default() }));
    }
}
