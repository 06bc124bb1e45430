//! What a pool's file system is on: a device, or one file.

use std::{
    fs::{self, File, OpenOptions},
    io::{Seek, SeekFrom},
    os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use rustix::fs::{FallocateFlags, OFlags, StatVfsMountFlags, fallocate, statvfs};
use windvane::{Error, Result};

use super::decide::{Backing, Request, SMALLEST_POOL, file_length};
use crate::{
    files,
    program::{command, run},
    protocol::{DISK, mount_point},
    sizes::human,
};

const SUPERBLOCK: u64 = 0x10000;
/// Partition tables, file systems, RAID and LVM all leave marks this near to a device's ends.
const EDGE: u64 = 4 << 20;

pub struct Disk {
    path: PathBuf,
    is_device: bool,
    label: String,
    mount_point: PathBuf,
    /// The size that the file system was last fitted to.
    fitted: u64,
}

impl Disk {
    pub fn new(pool: &str, device: Option<PathBuf>) -> Self {
        Self {
            is_device: device.is_some(),
            path: device.unwrap_or_else(|| format!("{DISK}/windvane-{pool}.btrfs").into()),
            label: format!("windvane:{pool}"),
            mount_point: mount_point(pool).into(),
            fitted: 0,
        }
    }

    pub fn mount_point(&self) -> &Path {
        &self.mount_point
    }

    /// The UUID of this pool's file system, if that is what the disk holds.
    pub fn filesystem(&self) -> Option<String> {
        let mut block = [0; 4096];
        File::open(&self.path).ok()?.read_exact_at(&mut block, SUPERBLOCK).ok()?;
        let label = block[0x12b..].split(|byte| *byte == 0).next()?;
        let uuid = [0x20..0x24, 0x24..0x26, 0x26..0x28, 0x28..0x2a, 0x2a..0x30]
            .map(|part| hex::encode(&block[part]));
        (block[0x40..].starts_with(b"_BHRfS_M") && label == self.label.as_bytes()).then(|| uuid.join("-"))
    }

    pub fn is_blank(&self) -> Result<bool> {
        if !self.is_device {
            return Ok(!self.path.try_exists()?);
        }
        let (device, mut edge) =
            (File::open(&self.path).map_err(|error| self.about(error))?, vec![0; EDGE as usize]);
        if !device.metadata()?.file_type().is_block_device() || self.size()? < SMALLEST_POOL {
            return Err(
                self.about(format_args!("it is no block device of at least {}", human(SMALLEST_POOL)))
            );
        }
        for start in [0, self.size()? - EDGE] {
            device.read_exact_at(&mut edge, start)?;
            if edge.iter().any(|byte| *byte != 0) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub async fn format_if_blank(&self, request: Request) -> Result<()> {
        if self.filesystem().is_some() {
            return Ok(());
        }
        if !self.is_blank()? {
            return Err(self.about("it holds something, and is left as it is"));
        }
        // Discarding would give back the space that the file has reserved.
        let mkfs = async |path: &Path| {
            run(command("mkfs.btrfs").args(["--nodiscard", "--label", &self.label]).arg(path)).await
        };
        if self.is_device {
            return mkfs(&self.path).await;
        }
        let draft = self.path.with_extension("new");
        let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        if let Err(error) = reserve(&file, request) {
            fs::remove_file(&draft)?;
            return Err(error);
        }
        mkfs(&draft).await?;
        file.sync_all()?;
        fs::rename(&draft, &self.path)?;
        Ok(files::sync(DISK)?)
    }

    /// Returns the file system's UUID.
    pub async fn mount(&self, expected: Option<&str>) -> Result<String> {
        let found = self.filesystem().filter(|found| expected.is_none_or(|expected| expected == found));
        let filesystem =
            found.ok_or_else(|| self.about("it does not hold this pool's data, and is left as it is"))?;
        // What is mounted may be an earlier pool of this name, whose agent was killed.
        if self.is_mounted()? && (self.is_broken()? || device_of(&filesystem).is_none()) {
            self.unmount().await?;
        }
        if !self.is_mounted()? {
            // Pods may still have it mounted. A second loop device on the same file would destroy it.
            let (source, options) = match device_of(&filesystem) {
                Some(device) => (device, "noatime,nodev,nosuid,nodiscard"),
                None if self.is_device => (self.path.clone(), "noatime,nodev,nosuid"),
                None => (self.path.clone(), "noatime,nodev,nosuid,nodiscard,loop"),
            };
            let mut mount = command("mount");
            mount.args(["-t", "btrfs", "-o", options]).arg(source).arg(&self.mount_point);
            run(&mut mount).await.map_err(|error| self.lack().map_or(error, Error::failed))?;
        }
        match self.is_broken()? {
            true => Err(self
                .about("the kernel has made it read-only after an error: see its log, and restart the node")),
            false => Ok(filesystem),
        }
    }

    /// Why the node cannot mount any pool.
    fn lack(&self) -> Option<&'static str> {
        if fs::read_to_string("/proc/filesystems").is_ok_and(|known| !known.contains("\tbtrfs")) {
            return Some("the node's kernel has no btrfs: load that module, or use another node");
        }
        (!self.is_device && !Path::new("/dev/loop-control").exists()).then_some(
            "the node's kernel has no loop devices: load the module `loop`, or give the pool a device",
        )
    }

    fn is_mounted(&self) -> Result<bool> {
        Ok(fs::metadata(&self.mount_point)?.dev() != fs::metadata(self.mount_point.join(".."))?.dev())
    }

    fn is_broken(&self) -> Result<bool> {
        Ok(statvfs(&self.mount_point)?.f_flag.contains(StatVfsMountFlags::RDONLY))
    }

    pub async fn unmount(&self) -> Result<()> {
        if self.is_mounted()? {
            run(command("umount").arg("-l").arg(&self.mount_point)).await
        } else {
            Ok(())
        }
    }

    pub async fn grow(&mut self, request: Request) -> Result<()> {
        if !self.is_device {
            reserve(&OpenOptions::new().write(true).open(&self.path)?, request)?;
        }
        let size = self.size()?;
        if size != self.fitted {
            if let Some(device) = self.filesystem().as_deref().and_then(device_of).filter(|_| !self.is_device)
            {
                run(command("losetup").arg("-c").arg(device)).await?;
            }
            run(command("btrfs").args(["filesystem", "resize", "max"]).arg(&self.mount_point)).await?;
            self.fitted = size;
        }
        Ok(())
    }

    /// Says how much the pool has taken, if its file is on a file system that holds other data too.
    pub fn sharing(&self) -> Result<Option<String>> {
        if self.is_device {
            return Ok(None);
        }
        let backing = backing(self.size()?)?;
        let taken = human(backing.file);
        Ok(backing
            .is_shared()
            .then(|| format!("the pool has taken {taken} of a file system that holds other data too")))
    }

    /// Leaves it blank.
    pub async fn erase(&self) -> Result<()> {
        self.unmount().await?;
        if !self.is_device {
            fs::remove_file(&self.path)?;
            return Ok(files::sync(DISK)?);
        }
        // Which fails while anything has it mounted.
        let exclusive = OFlags::EXCL.bits().cast_signed();
        let device = OpenOptions::new().write(true).custom_flags(exclusive).open(&self.path)?;
        for start in [self.size()? - EDGE, 0] {
            device.write_all_at(&vec![0; EDGE as usize], start)?;
        }
        Ok(device.sync_all()?)
    }

    fn size(&self) -> Result<u64> {
        Ok(File::open(&self.path)?.seek(SeekFrom::End(0))?)
    }

    fn about(&self, trouble: impl std::fmt::Display) -> Error {
        Error::failed(format_args!(
            "{}: {trouble}",
            self.path.strip_prefix(DISK).unwrap_or(&self.path).display()
        ))
    }
}

/// The file system that has the pool's file, which has `file` bytes.
fn backing(file: u64) -> Result<Backing> {
    let stats = statvfs(DISK)?;
    // In mountinfo, the fourth field is the folder of the file system that is mounted, and the fifth is where.
    let mounts = fs::read_to_string("/proc/self/mountinfo")?;
    let mut fields = mounts.lines().map(|line| Vec::from_iter(line.split(' ').skip(3).take(2)));
    let is_whole = fields.rfind(|fields| fields.last() == Some(&DISK)).is_some_and(|fields| fields[0] == "/");
    let used = (stats.f_blocks - stats.f_bfree) * stats.f_frsize;
    Ok(Backing { used, free: stats.f_bavail * stats.f_frsize, file, is_folder: !is_whole })
}

/// Makes the file longer, with all its blocks set aside: btrfs does not survive a disk that fills beneath it.
fn reserve(file: &File, request: Request) -> Result<()> {
    let backing = backing(file.metadata()?.len())?;
    let length = file_length(backing, request).map_err(Error::failed)?;
    if length > backing.file {
        eprintln!("growing the pool's file to {length} bytes: {request:?}, {backing:?}");
        let reserved = fallocate(file, FallocateFlags::empty(), backing.file, length - backing.file);
        reserved.map_err(|error| Error::from(error).context("its disk cannot set space aside for a file"))?;
        file.sync_all()?;
    }
    Ok(())
}

/// Where the kernel has this file system open.
fn device_of(filesystem: &str) -> Option<PathBuf> {
    Some(Path::new("/dev").join(files::names(format!("/sys/fs/btrfs/{filesystem}/devices")).ok()?.pop()?))
}
