//! The programs and privileges that nodes need of the machine.

use std::{
    collections::BTreeSet,
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use crate::{Error, Result, error::IoContext};

/// Each with its Debian package. conda-forge has none of these.
const PROGRAMS: [(&str, &str); 12] = [
    ("containerd", "containerd"),
    ("ctr", "containerd"),
    ("ip", "iproute2"),
    ("nft", "nftables"),
    ("mkfs.xfs", "xfsprogs"),
    ("xfs_io", "xfsprogs"),
    ("xfs_growfs", "xfsprogs"),
    ("busybox", "busybox-static"),
    ("unshare", "util-linux"),
    ("nsenter", "util-linux"),
    ("losetup", "mount"),
    ("mount", "mount"),
];

/// `PATH`, and the folders that `su` leaves out of it.
pub(super) fn path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin");
    path
}

/// A busybox that needs no libraries, from which the lab makes its own images.
pub fn static_busybox() -> Result<PathBuf> {
    find("busybox").ok_or_else(|| {
        Error::Unfit("a static `busybox` is missing: run `sudo apt-get install busybox-static`".into())
    })
}

fn find(program: &str) -> Option<PathBuf> {
    let is_dynamic =
        |file: &PathBuf| Command::new("ldd").arg(file).output().is_ok_and(|output| output.status.success());
    which::which_in(program, Some(path()), "/").ok().filter(|file| program != "busybox" || !is_dynamic(file))
}

pub(crate) fn preflight() -> Result<()> {
    if cfg!(not(target_os = "linux")) {
        return Err(Error::Unfit("nodes need Linux".into()));
    }
    let mut lacks = Vec::new();
    if !rustix::process::geteuid().is_root() {
        lacks.push("nodes need root: run the same command under `sudo -E env \"PATH=$PATH\"`".to_owned());
    } else if find("unshare").is_some()
        && run(tool("unshare").args(["--net", "--mount", "--pid", "--fork", "true"])).is_err()
    {
        lacks.push("nodes need CAP_SYS_ADMIN: in a container, start that with `--privileged`".to_owned());
    } else if !Path::new("/dev/loop-control").exists() {
        lacks.push("volumes need loop devices: run `sudo modprobe loop`".to_owned());
    }
    lacks.extend(undelegated_controllers());
    let missing: BTreeSet<&str> =
        PROGRAMS.iter().filter(|(program, _)| find(program).is_none()).map(|(_, package)| *package).collect();
    if !missing.is_empty() {
        lacks.push(format!(
            "system packages are missing: run `sudo apt-get install {}`",
            Vec::from_iter(missing).join(" ")
        ));
    }
    if lacks.is_empty() { Ok(()) } else { Err(Error::Unfit(lacks.join("; and "))) }
}

/// On cgroup v2 the kubelet demands these controllers, and systemd does not hand all of them down.
/// Doing so is a setting of the host, and so the user's to make.
fn undelegated_controllers() -> Option<String> {
    const HANDED_DOWN: &str = "/sys/fs/cgroup/cgroup.subtree_control";
    let (all, handed) = (
        fs::read_to_string("/sys/fs/cgroup/cgroup.controllers").ok()?,
        fs::read_to_string(HANDED_DOWN).ok()?,
    );
    let has = |list: &str, name: &str| list.split_whitespace().any(|listed| listed == name);
    let needed = ["cpu", "cpuset", "hugetlb", "memory", "pids"].into_iter();
    let missing: Vec<String> =
        needed.filter(|name| has(&all, name) && !has(&handed, name)).map(|name| format!("+{name}")).collect();
    (!missing.is_empty()).then(|| {
        format!(
            "nodes need more cgroup controllers: run `echo {} | sudo tee {HANDED_DOWN}`",
            missing.join(" ")
        )
    })
}

pub(super) fn tool(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", path());
    command
}

/// Runs a short command, and returns what it printed.
pub(super) fn run(command: &mut Command) -> Result<String> {
    let output = command
        .stdin(Stdio::null())
        .output()
        .doing(|| format!("start {}", command.get_program().display()))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    Err(Error::Refused(format!(
        "{} failed: {}",
        command.get_program().display(),
        String::from_utf8_lossy(&output.stderr).trim()
    )))
}
