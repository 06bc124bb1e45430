//! A volume: XFS on a loop file.
//!
//! XFS, because it can be shut down without flushing, which loses just what a power cut would, and
//! because it grows while mounted.

use std::{
    fs::{self, File},
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use super::{
    node::Node,
    system::{run, tool},
};
use crate::{Error, Result, error::IoContext};

/// mkfs.xfs makes nothing smaller.
pub(super) const MIN_SIZE: u64 = 300 << 20;

const CRASH: &str = include_str!("crash.sh");
const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Disk {
    pub name: String,
    file: PathBuf,
}

impl Disk {
    /// The file is sparse, so only what is written takes room.
    pub fn format(node: &Node, name: &str, size: u64) -> Result<Self> {
        let disk = Self { name: name.to_owned(), file: node.folder().join(format!("{name}.xfs")) };
        File::create(&disk.file)
            .and_then(|file| file.set_len(size))
            .doing(|| format!("make a disk of {size} bytes"))?;
        run(tool("mkfs.xfs").args(["-q", "-l", "size=64m"]).arg(&disk.file))?;
        Ok(disk)
    }

    /// Where the node has it.
    pub fn path(&self) -> String {
        format!("/var/lib/volumes/{}", self.name)
    }

    /// The loop device goes with the mount, and the mount with the node's namespace.
    pub fn mount(&self, node: &Node) -> Result<()> {
        run(node.inside("mount")?.args(["-o", "loop,X-mount.mkdir"]).arg(&self.file).arg(self.path()))?;
        // It may have grown while the node was off.
        self.fill_device(node)
    }

    pub fn grow(&self, node: &Node, size: u64) -> Result<()> {
        let file = File::options().write(true).open(&self.file);
        file.and_then(|file| file.set_len(size.max(file.metadata()?.len())))
            .doing(|| format!("grow a disk to {size} bytes"))?;
        if !node.is_on() {
            return Ok(());
        }
        self.devices()?
            .lines()
            .try_for_each(|device| run(tool("losetup").args(["--set-capacity", device])).map(drop))?;
        self.fill_device(node)
    }

    /// Fails all further writes, and flushes nothing.
    pub fn crash(&self, node: &Node) -> Result<()> {
        run(node.inside("sh")?.args(["-c", CRASH, "crash", &self.path()])).map(drop)
    }

    pub fn destroy(&self, node: &Node) -> Result<()> {
        if node.is_on() {
            run(node.inside("umount")?.arg(self.path()))?;
        }
        fs::remove_file(&self.file).doing(|| format!("remove {}", self.file.display()))
    }

    /// Waits until the last process that had it mounted is gone.
    pub fn wait_until_free(&self) -> Result<()> {
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        while !self.devices()?.is_empty() {
            if Instant::now() > deadline {
                return Err(Error::Refused(format!(
                    "volume {} is still mounted after {RELEASE_TIMEOUT:?}",
                    self.name
                )));
            }
            thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    fn fill_device(&self, node: &Node) -> Result<()> {
        run(node.inside("xfs_growfs")?.arg(self.path())).map(drop)
    }

    fn devices(&self) -> Result<String> {
        run(tool("losetup")
            .args(["--noheadings", "--raw", "--output", "NAME", "--associated"])
            .arg(&self.file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_that_is_not_mounted_takes_no_other_file_system_down() {
        // `echo` stands in for the real request, so that a failure here harms nothing.
        let harmless = CRASH.replace("exec xfs_io", "exec echo");
        assert!(!harmless.contains("xfs_io"));
        let folder = tempfile::tempdir().unwrap();
        for path in [folder.path(), &folder.path().join("absent"), "/proc".as_ref()] {
            assert_eq!(run(tool("sh").args(["-c", &harmless, "crash"]).arg(path)).unwrap(), "");
        }
    }
}
