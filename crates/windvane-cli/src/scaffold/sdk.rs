//! Where a new project gets the SDK, which is on no registry.
//!
//! A command that was installed from git points at that repository and commit, which works for
//! everyone who can reach it. Any other unpacks the sources that it was built with, so that it does
//! not matter what has become of its checkout.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use toml_edit::{Array, DocumentMut, InlineTable, Value};

/// Paths and contents. See `build.rs`.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sdk.rs"));

pub(super) enum Source {
    Git { url: String, commit: Option<String> },
    Folder(PathBuf),
}

impl Source {
    pub fn choose(wanted: Option<&str>) -> Result<Self> {
        match wanted {
            Some(url) if url.contains("://") => Ok(Self::Git { url: url.to_owned(), commit: None }),
            Some(folder) => {
                let is_checkout = Path::new(folder).join("crates/windvane/Cargo.toml").is_file();
                ensure!(is_checkout, "--sdk {folder} is neither a checkout of Windvane nor a URL with `://`");
                Ok(Self::Folder(fs::canonicalize(folder)?))
            }
            None => installed_from_git().map_or_else(|| unpack().map(Self::Folder), Ok),
        }
    }

    /// The value of a line in `[dependencies]`.
    pub fn dependency(&self, package: &str) -> String {
        let mut table = InlineTable::new();
        match self {
            Self::Git { url, commit } => {
                table.extend([("git", url)].into_iter().chain(commit.iter().map(|commit| ("rev", commit))))
            }
            Self::Folder(root) => {
                table.extend([("path", &*root.join("crates").join(package).to_string_lossy())])
            }
        }
        table.to_string()
    }
}

/// The lock that the SDK was tested with. Cargo drops from it what a project does not use.
pub(super) fn lock() -> &'static str {
    FILES.iter().find(|(path, _)| *path == "Cargo.lock").map_or("", |(_, text)| text)
}

/// `cargo install` records its sources as `name version (git+URL?branch=…#commit)`, beside `bin`.
fn installed_from_git() -> Option<Source> {
    let program = env::current_exe().and_then(fs::canonicalize).ok()?;
    let records: DocumentMut =
        fs::read_to_string(program.parent()?.parent()?.join(".crates.toml")).ok()?.parse().ok()?;
    let prefix = concat!(env!("CARGO_PKG_NAME"), " ", env!("CARGO_PKG_VERSION"), " (git+");
    let source = records.get("v1")?.as_table()?.iter().find_map(|(record, _)| record.strip_prefix(prefix))?;
    let (url, commit) = source.strip_suffix(')')?.rsplit_once('#')?;
    Some(Source::Git { url: url.split('?').next()?.to_owned(), commit: Some(commit.to_owned()) })
}

/// Into the user's data folder: a cache may be cleared, and projects depend on this.
fn unpack() -> Result<PathBuf> {
    let parent = dirs::data_dir()
        .context("this user has no data folder: set HOME, or give --sdk")?
        .join("windvane/sdk");
    let digest =
        windvane::names::digest(FILES.iter().flat_map(|&(path, text)| [path, text]).collect::<String>());
    let root = parent.join(format!("{}-{}", env!("CARGO_PKG_VERSION"), &digest[..12]));
    let write = || -> Result<()> {
        fs::create_dir_all(&parent)?;
        let staging = tempfile::tempdir_in(&parent)?;
        for &(name, text) in FILES {
            let path = staging.path().join(name);
            fs::create_dir_all(path.parent().unwrap_or(staging.path()))?;
            fs::write(path, if name == "Cargo.toml" { sdk_only(text)? } else { text.to_owned() })?;
        }
        // If this fails and it is there all the same, another command was quicker.
        fs::rename(staging.path(), &root)
            .or_else(|error| if root.exists() { Ok(()) } else { Err(error.into()) })
    };
    if !root.exists() {
        write().with_context(|| format!("cannot unpack the SDK into {}", root.display()))?;
    }
    Ok(root)
}

/// The workspace's manifest without the members that are not embedded.
fn sdk_only(manifest: &str) -> Result<String> {
    let mut manifest: DocumentMut = manifest.parse()?;
    let workspace = manifest["workspace"].as_table_mut().context("the SDK's manifest has no workspace")?;
    workspace.remove("default-members");
    workspace.insert("members", Value::from(Array::from_iter(["crates/*"])).into());
    Ok(manifest.to_string())
}
