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

use super::protocol::{DATA_FOLDER, Settings, Standing, VOLUME_FOLDER};

const MEMO: &str = "windvane.json";
/// Room for two segments of WAL.
const LEAST_FREE: u64 = 32 << 20;

/// What outlasts the pod. Later releases must go on reading it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memo {
    pub life: u32,
    /// That of the data. With none, whatever is in PostgreSQL's folder is unfinished.
    pub term: Option<u32>,
    pub standing: Option<Standing>,
    /// The last that PostgreSQL is known to run with.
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
        if disk.memo.term.is_none() {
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
        self.note(|memo| (memo.life, memo.term) = (fastrand::u32(1..), None))?;
        clear()
    }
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
    rustix::fs::statvfs(VOLUME_FOLDER).is_ok_and(|space| space.f_bavail * space.f_frsize < LEAST_FREE)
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
