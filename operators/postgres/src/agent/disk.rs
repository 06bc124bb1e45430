//! An instance's volume: PostgreSQL's folder, and beside it the agent's memo.

use std::{
    fs::{self, File, Permissions},
    io::{ErrorKind, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use windvane::{Error, Result, serde_json};
use windvane_stateful::files;

use super::protocol::{DATA_FOLDER, Restored, Settings, Standing, VOLUME_FOLDER};

const MEMO: &str = "windvane.json";
/// Where a new copy of the primary is made, beside the data directory that it will replace.
pub const COPY_FOLDER: &str = "/home/postgres/pgdata/pgroot/copy";
/// Room for two segments of WAL.
const LEAST_FREE: u64 = 32 << 20;

/// What outlasts the pod. Later releases must go on reading it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memo {
    pub life: u32,
    /// That of the data. With none, PostgreSQL's folder is not fit to run on.
    pub term: Option<u32>,
    /// With no term: the folder has earlier data, which is kept until a new copy is complete.
    pub keeps_old_data: bool,
    /// `life` and `term` are those of the complete copy in [`COPY_FOLDER`], which has yet to be moved into place.
    pub is_swapping: bool,
    pub restored: Option<Restored>,
    /// A digest of the image and the `pg_hba` with which this data has last been served.
    pub served_with: Option<String>,
    pub standing: Option<Standing>,
    /// The last good settings as release 0.1.0 recorded them. They count until the operator sends the cluster's.
    pub good: Settings,
}

pub struct Disk {
    memo: Memo,
    /// PostgreSQL's own lock cannot tell whether another pod's server is alive.
    _lock: File,
}

impl Disk {
    pub fn open() -> Result<Self> {
        let lock = File::open(VOLUME_FOLDER)?;
        lock.try_lock().map_err(|error| Error::from(error).context("another pod is using the volume"))?;
        let memo = match fs::read(Path::new(VOLUME_FOLDER).join(MEMO)) {
            Ok(text) => serde_json::from_slice(&text).map_err(|error| Error::from(error).context(MEMO))?,
            Err(error) if error.kind() == ErrorKind::NotFound && !data("").exists() => Memo::default(),
            Err(error) => {
                return Err(Error::from(error).context(format_args!("the volume has data, but its {MEMO}")));
            }
        };
        let mut disk = Self { memo, _lock: lock };
        disk.tidy()?;
        if disk.memo.term.is_none() && !disk.memo.keeps_old_data {
            disk.discard()?;
        }
        remove(data("postmaster.pid"))?;
        Ok(disk)
    }

    pub fn memo(&self) -> &Memo {
        &self.memo
    }

    /// The change holds only once it is durable.
    pub fn note(&mut self, change: impl FnOnce(&mut Memo)) -> Result<()> {
        let mut memo = self.memo.clone();
        change(&mut memo);
        if memo != self.memo {
            files::replace(VOLUME_FOLDER, MEMO, &serde_json::to_vec(&memo)?)
                .map_err(|error| Error::from(error).context("cannot write to the volume"))?;
            self.memo = memo;
        }
        Ok(())
    }

    /// From now on this is another holder, with no data.
    pub fn discard(&mut self) -> Result<()> {
        // Unfinished data may be what fills the volume.
        if self.memo.term.is_none() {
            clear()?;
        }
        self.note(|memo| (memo.life, memo.term, memo.keeps_old_data) = (new_life(), None, false))?;
        clear()
    }

    /// The same, but the files stay until a new copy replaces them.
    pub fn set_aside(&mut self) -> Result<()> {
        self.note(|memo| (memo.life, memo.term, memo.keeps_old_data) = (new_life(), None, true))
    }

    /// Replaces the data with the complete and durable copy in [`COPY_FOLDER`]. A power cut leaves one of the two.
    pub fn swap_in_copy(&mut self, term: u32) -> Result<()> {
        self.note(|memo| {
            (memo.life, memo.term) = (new_life(), Some(term));
            (memo.keeps_old_data, memo.is_swapping) = (false, true);
            memo.served_with = None;
        })?;
        self.tidy()
    }

    /// Finishes a swap that has begun, or else deletes an unfinished copy.
    pub fn tidy(&mut self) -> Result<()> {
        if !self.memo.is_swapping {
            return Ok(files::remove_folder(COPY_FOLDER)?);
        }
        if Path::new(COPY_FOLDER).try_exists()? {
            clear()?;
            fs::rename(COPY_FOLDER, DATA_FOLDER)?;
        }
        files::sync(data(".."))?;
        self.note(|memo| memo.is_swapping = false)
    }
}

fn new_life() -> u32 {
    fastrand::u32(1..)
}

/// The names in a folder of the data directory, in order.
pub fn names(folder: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(data(folder))? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    names.sort();
    Ok(names)
}

/// Whether the data directory has the files without which PostgreSQL cannot start.
pub fn has_files() -> Result<bool> {
    Ok(data("base").try_exists()?
        && data("PG_VERSION").try_exists()?
        && data("global/pg_control").try_exists()?)
}

/// The size of the data directory, without its WAL.
pub async fn data_bytes() -> Result<u64> {
    let add_up = || {
        let entries = walkdir::WalkDir::new(DATA_FOLDER)
            .into_iter()
            .filter_entry(|entry| entry.file_name() != "pg_wal");
        entries.flatten().filter_map(|entry| entry.metadata().ok()).map(|file| file.len()).sum()
    };
    Ok(tokio::task::spawn_blocking(add_up).await?)
}

/// A path in PostgreSQL's folder.
pub fn data(name: &str) -> PathBuf {
    Path::new(DATA_FOLDER).join(name)
}

pub fn clear() -> Result<()> {
    Ok(files::remove_folder(DATA_FOLDER)?)
}

pub fn remove(file: impl AsRef<Path>) -> Result<()> {
    Ok(files::if_present(fs::remove_file(file)).map(drop)?)
}

/// The kubelet may have opened it to the group, which PostgreSQL refuses.
pub fn make_private() -> Result<()> {
    fs::create_dir_all(DATA_FOLDER)?;
    Ok(fs::set_permissions(DATA_FOLDER, Permissions::from_mode(0o700))?)
}

pub fn is_replica() -> bool {
    data("standby.signal").exists()
}

pub fn is_full() -> bool {
    free_bytes().is_ok_and(|free| free < LEAST_FREE)
}

pub fn free_bytes() -> Result<u64> {
    let volume = rustix::fs::statvfs(VOLUME_FOLDER)?;
    Ok(volume.f_bavail * volume.f_frsize)
}

/// Makes all that has been written to the volume durable.
pub async fn sync() -> Result<()> {
    Ok(tokio::task::spawn_blocking(|| {
        Ok::<_, std::io::Error>(rustix::fs::syncfs(File::open(VOLUME_FOLDER)?)?)
    })
    .await??)
}

pub fn write_private(path: &Path, bytes: impl AsRef<[u8]>) -> Result<File> {
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    file.write_all(bytes.as_ref())?;
    Ok(file)
}

#[cfg(test)]
#[test]
fn the_memo_of_every_release_is_read() {
    use stateful_rig::stored;

    for folder in stored::releases() {
        assert!(stored::decode_whole::<Memo>(&stored::read(folder.join(MEMO))).standing.is_some());
    }
}
