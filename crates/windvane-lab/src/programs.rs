//! Which programs the lab runs, and where they are on this machine.

use std::{
    env, fmt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    str::FromStr,
};

use crate::{Error, Result};

/// The environment variable that names a folder of the user's own programs, for work offline.
pub const PROGRAMS_VARIABLE: &str = "WINDVANE_LAB_PROGRAMS";

/// The folder for installed programs and named labs: `WINDVANE_HOME`, or else the user's cache.
///
/// Root gets `/var/cache/windvane`, because databases refuse to run as root and no other user can
/// enter root's home.
pub fn home() -> Result<PathBuf> {
    match env::var_os("WINDVANE_HOME").filter(|home| !home.is_empty()) {
        Some(home) => std::path::absolute(home).map_err(|_| Error::NoHome),
        None if rustix::process::geteuid().is_root() => Ok("/var/cache/windvane".into()),
        None => Ok(dirs::cache_dir().ok_or(Error::NoHome)?.join("windvane")),
    }
}

/// A set of programs that are installed together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Toolset {
    /// etcd, and the servers and kubectl of Kubernetes 1.34.
    Kubernetes,
    /// The same for Kubernetes 1.33.
    Kubernetes1_33,
    /// What nodes need besides: runc, the CNI plugins and CoreDNS.
    Nodes,
    /// What spare hosts need besides: OpenSSH.
    Hosts,
    /// The PostgreSQL server and its clients.
    Postgres,
    /// What an operator is shipped to: Helm, Argo CD's command and Prometheus.
    #[doc(hidden)]
    Delivery,
}

impl Toolset {
    /// Every toolset.
    pub const ALL: &[Toolset] =
        &[Self::Kubernetes, Self::Kubernetes1_33, Self::Nodes, Self::Hosts, Self::Postgres, Self::Delivery];

    /// The version of its main program.
    pub fn version(self) -> &'static str {
        match self {
            Self::Kubernetes => "1.34.3",
            Self::Kubernetes1_33 => "1.33.4",
            Self::Nodes => "1.4.1",
            Self::Hosts => "10.5p1",
            Self::Postgres => "18.6",
            Self::Delivery => "4.2.0",
        }
    }

    /// The conda-forge packages that it is made of, as match specs.
    #[doc(hidden)]
    pub fn packages(self) -> Vec<String> {
        let version = self.version();
        match self {
            Self::Nodes => {
                vec![format!("runc=={version}"), "cni-plugins>=1.3".into(), "coredns>=1.8.4".into()]
            }
            Self::Kubernetes | Self::Kubernetes1_33 => vec![
                format!("kubernetes-server=={version}"),
                format!("kubernetes-client=={version}"),
                "etcd>=3.4.16,<4".to_owned(),
            ],
            Self::Hosts => vec![format!("openssh=={version}")],
            Self::Postgres => vec![format!("postgresql=={version}")],
            Self::Delivery => {
                vec![format!("kubernetes-helm=={version}"), "argocd-cli>=3".into(), "prometheus>=2.34".into()]
            }
        }
    }

    /// The folder that it is installed into.
    #[doc(hidden)]
    pub fn prefix(self) -> Result<PathBuf> {
        Ok(home()?.join("programs").join(format!("{self}-{}", self.version())))
    }

    /// The file that an installer writes last, so that half an installation is never used.
    #[doc(hidden)]
    pub fn receipt(self) -> Result<PathBuf> {
        Ok(self.prefix()?.join("installed.txt"))
    }

    fn required(self) -> &'static [&'static str] {
        match self {
            Self::Nodes => &["runc", "coredns", "../lib/cni/ptp"],
            Self::Kubernetes | Self::Kubernetes1_33 => &["etcd", "kube-apiserver", "kube-controller-manager"],
            Self::Hosts => &["sshd", "ssh-keygen"],
            Self::Postgres => &["initdb", "postgres", "pg_isready"],
            Self::Delivery => &["helm", "argocd", "prometheus"],
        }
    }
}

impl fmt::Display for Toolset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kubernetes => "kubernetes",
            Self::Kubernetes1_33 => "kubernetes1.33",
            Self::Nodes => "nodes",
            Self::Hosts => "hosts",
            Self::Postgres => "postgres",
            Self::Delivery => "delivery",
        })
    }
}

impl FromStr for Toolset {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.iter().copied().find(|toolset| toolset.to_string() == name).ok_or_else(|| {
            let known: Vec<String> = Self::ALL.iter().map(Self::to_string).collect();
            format!("choose one of {}", known.join(", "))
        })
    }
}

/// A folder that holds the programs of a [`Toolset`].
#[derive(Clone, Debug)]
pub struct Programs {
    bin: PathBuf,
}

impl Programs {
    /// The programs in a folder of the caller's.
    pub fn in_folder(toolset: Toolset, folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let bin = std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned());
        match toolset.required().iter().find(|program| !bin.join(program).is_file()) {
            Some(program) => Err(Error::MissingProgram { folder: bin, program }),
            None => Ok(Self { bin }),
        }
    }

    /// The programs in [`PROGRAMS_VARIABLE`] if that is set, or else the installed ones, if any.
    #[doc(hidden)]
    pub fn find(toolset: Toolset) -> Result<Option<Self>> {
        if let Some(folder) = env::var_os(PROGRAMS_VARIABLE).filter(|folder| !folder.is_empty()) {
            return Self::in_folder(toolset, folder).map(Some);
        }
        let bin = toolset.prefix()?.join("bin");
        Ok(toolset.receipt()?.exists().then_some(Self { bin }))
    }

    /// Finds the programs, and has `windvane lab fetch` install them first if need be.
    pub fn obtain(toolset: Toolset) -> Result<Self> {
        if let Some(programs) = Self::find(toolset)? {
            return Ok(programs);
        }
        let failed = |cause: String| Error::NotInstalled { toolset, cause };
        let windvane = windvane_command().ok_or_else(|| failed("`windvane` is not on PATH".into()))?;
        let status = Command::new(&windvane)
            .args(["lab", "fetch", &toolset.to_string()])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .status()
            .map_err(|error| failed(format!("{} did not start: {error}", windvane.display())))?;
        Self::find(toolset)?
            .ok_or_else(|| failed(format!("{} did not install them ({status})", windvane.display())))
    }

    /// The folder, for `PATH`.
    pub fn folder(&self) -> &Path {
        &self.bin
    }

    /// A command that runs one of the programs.
    pub fn command(&self, program: &str) -> Command {
        Command::new(self.bin.join(program))
    }
}

/// The `windvane` that cargo built beside this test, as in Windvane's own checkout, or the installed one.
pub fn windvane_command() -> Option<PathBuf> {
    let built = env::current_exe().ok().and_then(|test| Some(test.parent()?.parent()?.join("windvane")));
    built.filter(|path| path.is_file()).or_else(|| which::which("windvane").ok())
}
