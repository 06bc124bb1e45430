//! Installs the lab's programs from conda-forge.
//!
//! A platform with a lock under `locks/` gets exactly the files named there, checked against their
//! hashes, and reads no index. Any other platform has the toolset's pinned versions solved once.
//!
//! rattler takes minutes to build, so only the `windvane` command links this crate.

mod lock;
mod solve;

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use rattler::{
    install::{IndicatifReporter, Installer},
    package_cache::PackageCache,
};
use rattler_conda_types::{Channel, ChannelConfig, Subdir};
use windvane_lab::{PROGRAMS_VARIABLE, Programs, Toolset};

/// Why programs could not be installed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The lab's folders could not be found, or the user's own folder is incomplete.
    #[error(transparent)]
    Lab(#[from] windvane_lab::Error),
    /// A file could not be written.
    #[error("cannot write {path}: {1}", path = .0.display())]
    Write(PathBuf, io::Error),
    /// conda-forge has no packages for this system.
    #[error(
        "conda-forge has no packages for this system; set {PROGRAMS_VARIABLE} to a folder of your own programs"
    )]
    Platform,
    /// A line of a lock is malformed.
    #[error("this line of a lock is not `subdir/file size sha256`: {0}")]
    Lock(String),
    /// Packages could not be chosen, downloaded or unpacked.
    #[error(
        "cannot get {0} from conda-forge (offline, set {PROGRAMS_VARIABLE} to a folder of your own programs)"
    )]
    Fetch(String, #[source] Box<dyn std::error::Error + Send + Sync>),
}

/// Finds a toolset's programs, and installs them first if need be, with progress on a terminal.
///
/// Several processes may call this at once: one installs, and the others wait for it.
pub async fn ensure(toolset: Toolset) -> Result<Programs, Error> {
    if let Some(programs) = Programs::find(toolset)? {
        return Ok(programs);
    }
    let (prefix, receipt) = (toolset.prefix()?, toolset.receipt()?);
    let turn = prefix.with_added_extension("lock");
    let _turn = fs::create_dir_all(&prefix)
        .and_then(|()| File::create(&turn))
        .and_then(|file| file.lock().map(|()| file))
        .map_err(|error| Error::Write(turn, error))?;

    if !receipt.exists() {
        let platform = Subdir::current().ok_or(Error::Platform)?;
        let records = match lock::for_platform(toolset, platform) {
            Some(text) => lock::parse(text)?,
            None => solve::solve(&toolset.packages(), platform).await?,
        };
        let installed = lock::render(&records);
        // What an interrupted installation left is not to be trusted.
        fs::remove_dir_all(&prefix).map_err(|error| Error::Write(prefix.clone(), error))?;
        installer()?
            .install(&prefix, records)
            .await
            .map_err(|error| Error::Fetch(toolset.to_string(), error.into()))?;
        fs::write(&receipt, installed).map_err(|error| Error::Write(receipt, error))?;
    }
    Ok(Programs::in_folder(toolset, prefix.join("bin"))?)
}

/// Solves a toolset afresh for this platform, and returns the text of its lock.
pub async fn lock(toolset: Toolset) -> Result<String, Error> {
    Ok(lock::render(&solve::solve(&toolset.packages(), Subdir::current().ok_or(Error::Platform)?).await?))
}

/// Installs packages into `folder`, made to work from `prefix` in an image.
pub async fn install_for_image(packages: &[String], folder: &Path, prefix: &Path) -> Result<(), Error> {
    let records = solve::solve(packages, Subdir::current().ok_or(Error::Platform)?).await?;
    let installed = installer()?.with_alternative_target_prefix(prefix).install(folder, records).await;
    installed.map(drop).map_err(|error| Error::Fetch(packages.join(", "), error.into()))
}

fn installer() -> Result<Installer, Error> {
    Ok(Installer::new()
        .with_download_client(client()?)
        .with_package_cache(PackageCache::new(windvane_lab::home()?.join("packages")))
        .with_reporter(IndicatifReporter::builder().clear_when_done(true).finish()))
}

fn channel() -> Channel {
    Channel::from_name("conda-forge", &ChannelConfig::default_with_root_dir(PathBuf::from("/")))
}

fn client() -> Result<reqwest::Client, Error> {
    const STALL: std::time::Duration = std::time::Duration::from_secs(120);
    // This fails only if a provider is installed already.
    #[allow(deprecated, reason = "kube uses ring, and a second provider beside it makes rustls panic")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder()
        .user_agent(concat!("windvane/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(STALL)
        .read_timeout(STALL)
        .build()
        .map_err(|error| Error::Fetch("anything".into(), error.into()))
}
