//! A member's volume. Every change is safe against a power cut at any point.
//!
//! | Path | Holds |
//! |---|---|
//! | `record.json` | the [`Record`] |
//! | `etcd/` | etcd's data |
//! | `staged.db` | a snapshot that has been delivered |
//! | `next/` | restored data, until it takes the place of `etcd/` |

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use etcd_api::Origin;
use serde::{Deserialize, Serialize};
use windvane::{Result, serde_json};
use windvane_stateful::files::{self, if_present};

use super::protocol::Task;

const RECORD: &str = "record.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    pub epoch: u32,
    /// To go back to, if the task is given up.
    pub earlier_epoch: u32,
    pub origin: Option<Origin>,
    /// What has been ordered and is not yet done.
    pub task: Option<Task>,
    /// Whether `next/` is whole, so that only putting it in place is left of the task.
    pub is_restored: bool,
    pub staged: Option<String>,
}

#[derive(Clone)]
pub struct Disk(pub PathBuf);

impl Disk {
    pub fn data(&self) -> PathBuf {
        self.0.join("etcd")
    }

    pub fn wal(&self) -> PathBuf {
        self.data().join("member/wal")
    }

    pub fn snapshots(&self) -> PathBuf {
        self.data().join("member/snap")
    }

    pub fn database(&self) -> PathBuf {
        self.snapshots().join("db")
    }

    pub fn staged(&self) -> PathBuf {
        self.0.join("staged.db")
    }

    pub fn next(&self) -> PathBuf {
        self.0.join("next")
    }

    /// How many more bytes the member's user may write.
    pub fn free_bytes(&self) -> io::Result<u64> {
        let volume = rustix::fs::statvfs(&self.0)?;
        Ok(volume.f_bavail.saturating_mul(volume.f_frsize))
    }

    /// Deletes the partial copies of a database that an interrupted restore or defragmentation has left. Each can
    /// take a quarter of the volume. etcd must not be running, and no restore may be pending.
    pub fn remove_leftovers(&self) -> io::Result<()> {
        files::remove_folder(self.next())?;
        if_present(fs::remove_file(self.staged()))?;
        for entry in if_present(fs::read_dir(self.snapshots()))?.into_iter().flatten() {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with("db.tmp.") {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    pub fn read(&self) -> io::Result<Record> {
        let bytes = if_present(fs::read(self.0.join(RECORD)))?;
        Ok(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?.unwrap_or_default())
    }

    pub fn write(&self, record: &Record) -> Result<()> {
        Ok(files::replace(&self.0, RECORD, &serde_json::to_vec(record)?)?)
    }

    /// Puts `next/` in the place of `etcd/`, unless that has been done.
    pub fn swap(&self) -> Result<()> {
        if self.next().try_exists()? {
            files::remove_folder(self.data())?;
            fs::rename(self.next(), self.data())?;
        }
        if_present(fs::remove_file(self.staged()))?;
        Ok(files::sync(&self.0)?)
    }
}

pub fn sync_tree(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| sync_tree(&entry?.path()))?;
    }
    files::sync(path)
}

#[cfg(test)]
mod tests {
    use stateful_rig::stored;

    use super::*;

    #[test]
    fn the_record_of_every_release_is_read() {
        for folder in stored::releases() {
            assert_eq!(
                Disk(folder.clone()).read().unwrap(),
                stored::decode_whole(&stored::read(folder.join(RECORD)))
            );
        }
    }

    #[test]
    fn a_swap_that_is_repeated_keeps_the_restored_data() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk(folder.path().into());
        fs::create_dir_all(disk.data().join("member/wal")).unwrap();
        fs::create_dir_all(disk.next().join("member/wal")).unwrap();
        fs::write(disk.next().join("member/wal/0-0.wal"), "").unwrap();
        for _ in 0..2 {
            disk.swap().unwrap();
            assert!(disk.wal().join("0-0.wal").exists());
        }
    }
}
