//! The two system calls that only Linux has. Both act on the calling thread alone.

use std::{
    io,
    path::{Path, PathBuf},
};

/// Moves into new network and mount namespaces, and returns the folder by which others can join.
///
/// They have no name anywhere, so they end with their last process and leave nothing to clear up.
#[cfg(target_os = "linux")]
pub(crate) fn isolate() -> io::Result<PathBuf> {
    use nix::sched::{CloneFlags, unshare};
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)?;
    Ok(std::fs::canonicalize("/proc/thread-self")?.join("ns"))
}

#[cfg(target_os = "linux")]
pub(crate) fn join(folder: &Path) -> io::Result<()> {
    use nix::sched::{CloneFlags, setns, unshare};
    let open = |name| std::fs::File::open(folder.join(name));
    let (network, mounts, here) = (open("net")?, open("mnt")?, std::env::current_dir()?);
    // Threads share a root and a working folder until told not to, and joining resets both.
    unshare(CloneFlags::CLONE_FS)?;
    setns(network, CloneFlags::CLONE_NEWNET)?;
    setns(mounts, CloneFlags::CLONE_NEWNS)?;
    std::env::set_current_dir(here)
}

#[cfg(target_os = "linux")]
pub(crate) fn join_network(network: &Path) -> io::Result<()> {
    Ok(nix::sched::setns(std::fs::File::open(network)?, nix::sched::CloneFlags::CLONE_NEWNET)?)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn join_network(_: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn isolate() -> io::Result<PathBuf> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn join(_: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
