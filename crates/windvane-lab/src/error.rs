use std::{io, path::PathBuf, time::Duration};

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a lab could not be started, found or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or process operation failed.
    #[error("cannot {action}: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was being done.
        action: String,
        /// What the system said.
        cause: io::Error,
    },
    /// The user's own folder of programs lacks one.
    #[error("the folder {} has no `{program}`: add it, or leave out {} and --bin to download it", folder.display(), crate::PROGRAMS_VARIABLE)]
    #[non_exhaustive]
    MissingProgram {
        /// The folder.
        folder: PathBuf,
        /// The program that is not in it.
        program: &'static str,
    },
    /// The programs are not installed, and could not be.
    #[error(
        "the lab's {toolset} programs are not installed, and {cause}. Run `windvane lab fetch {toolset}`, \
         or set {} to a folder that holds them",
        crate::PROGRAMS_VARIABLE
    )]
    #[non_exhaustive]
    NotInstalled {
        /// The programs wanted.
        toolset: crate::Toolset,
        /// Why they were not fetched.
        cause: String,
    },
    /// There is no folder to keep programs and labs in.
    #[error("this user has no cache folder: set HOME or WINDVANE_HOME")]
    NoHome,
    /// A program ended that should have gone on, or succeeded.
    #[error("{program} has ended. The end of its log:\n{log}")]
    #[non_exhaustive]
    Exited {
        /// The program.
        program: String,
        /// The last lines that it wrote.
        log: String,
    },
    /// A program took too long to become ready.
    #[error("{program} was not ready after {after:?}. The end of its log:\n{log}")]
    #[non_exhaustive]
    NotReady {
        /// The program.
        program: String,
        /// How long it was given.
        after: Duration,
        /// The last lines that it wrote.
        log: String,
    },
    /// A certificate could not be made.
    #[error("cannot make the lab's certificates: {0}")]
    Certificate(String),
    /// The lab's own kubeconfig could not be used.
    #[error("cannot connect to the lab: {0}")]
    Connect(String),
    /// The machine lacks something that nodes need.
    #[error("{0}")]
    Unfit(String),
    /// The lab could not do what was asked of it.
    #[error("{0}")]
    Refused(String),
    /// A lab's name is not usable as a file name.
    #[error("{0:?} cannot name a lab: use 1 to 63 letters, digits, `-` and `_`")]
    BadName(String),
    /// The process that holds a named lab reported a failure.
    #[error("lab `{name}` did not start: {cause}")]
    #[non_exhaustive]
    Holder {
        /// The lab.
        name: String,
        /// What its process said.
        cause: String,
    },
}

#[doc(hidden)]
impl From<rcgen::Error> for Error {
    fn from(error: rcgen::Error) -> Self {
        Self::Certificate(error.to_string())
    }
}

pub(crate) trait IoContext<T> {
    /// Says what was being done, as the rest of the sentence "cannot …".
    fn doing(self, action: impl FnOnce() -> String) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn doing(self, action: impl FnOnce() -> String) -> Result<T> {
        self.map_err(|cause| Error::Io { action: action(), cause })
    }
}
