//! The records of a mounted pool: for each object, whose data a subvolume is and how far the object had got.
//!
//! A record is an extended attribute of the empty file `records/<id>`. Btrfs keeps it in metadata and replaces it
//! atomically. So a pool with no room left for data can still record the reset that frees space.

use std::{
    fs::{self, File},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{XattrFlags, fsetxattr, getxattr},
    io::Errno,
};
use windvane::{Error, Result, serde_json};

use super::shelves::child_path;
use crate::{files, protocol::Record};

const ATTRIBUTE: &str = "user.windvane.record";
/// Btrfs limits an attribute to the size of one tree node.
const MAX_RECORD: usize = 16 << 10;

#[derive(Clone)]
pub struct Records {
    folder: PathBuf,
}

impl Records {
    pub fn new(mount_point: &Path) -> Self {
        Self { folder: mount_point.join("records") }
    }

    /// Creates the folder, which a pool from release 0.1.0 does not have.
    pub fn create_folder(&self) -> Result<()> {
        Ok(fs::create_dir_all(&self.folder)?)
    }

    pub fn get(&self, id: &str) -> Result<Option<Record>> {
        let mut json = vec![0; MAX_RECORD];
        match getxattr(child_path(&self.folder, id)?, ATTRIBUTE, &mut json[..]) {
            Ok(length) => Ok(Some(serde_json::from_slice(&json[..length])?)),
            // The file has no attribute if the agent was killed just after creating it.
            Err(Errno::NOENT | Errno::NODATA) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub fn list(&self) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        for id in files::names(&self.folder)? {
            records.extend(self.get(&id).map_err(|error| error.context(format_args!("records/{id}")))?);
        }
        Ok(records)
    }

    /// Returns once the record is on disk. A record never changes its owner.
    pub fn write(&self, record: &Record) -> Result<()> {
        if self.get(&record.id)?.is_some_and(|stored| stored.owner != record.owner) {
            return Err(Error::failed(format_args!("the record {} belongs to another object", record.id)));
        }
        let file = File::options().create(true).append(true).open(child_path(&self.folder, &record.id)?)?;
        fsetxattr(&file, ATTRIBUTE, &serde_json::to_vec(record)?, XattrFlags::empty())?;
        // On btrfs, this also makes the name of a new file durable.
        Ok(file.sync_all()?)
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        match fs::remove_file(child_path(&self.folder, id)?) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(files::sync(&self.folder)?),
        }
    }
}
