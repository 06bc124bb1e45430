//! What the operator's program does in other pods.

mod build;
mod copy;
mod inputs;
mod loopback;
mod pool;

use std::{
    fs::{File, TryLockError},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::Subcommand;
use tokio::signal::unix::{SignalKind, signal};
use windvane::{Result, serde_json::from_str};
use windvane_stateful::{certificates::Identity, errand::conclude};

use crate::protocol::{KEYS, LIVE, OWN, VOLUME, epoch_of};

#[derive(Subcommand)]
pub enum Command {
    /// Keep a pool, on a device or else in a file
    Pool { name: String, device: Option<PathBuf> },
    /// Fill the volume of an image
    Build { json: String },
    /// Run a copy's engine
    Copy { json: String },
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Pool { name, device } => pool::run(name, device).await,
        Command::Build { json } => conclude(build::run(from_str(&json)?).await),
        Command::Copy { json } => copy::run(from_str(&json)?).await,
    }
}

fn identity() -> Result<Identity> {
    Identity::from_folder(KEYS, "")
}

/// A first process ignores the signal until this is called.
fn termination() -> Result<impl Future<Output = ()>> {
    let mut signal = signal(SignalKind::terminate())?;
    Ok(async move {
        signal.recv().await;
    })
}

/// Waits until the agent before this one has let go.
async fn lock(file: File) -> Result<File> {
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(20)).await,
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
    }
}

/// Locks the pod's data once that is of epoch `least` or later, and returns which. Where the platform picks the pod's
/// user, the data is given to that a little later.
async fn take_volume(least: impl Fn() -> u32) -> Result<(File, u32)> {
    let live = Path::new(VOLUME).join(LIVE);
    loop {
        let (epoch, own) = (epoch_of(&live), File::open(live.join(OWN))?);
        // It may have been exchanged between any two of these.
        if own.metadata()?.uid() == rustix::process::getuid().as_raw()
            && let Some(epoch) = epoch.filter(|epoch| *epoch >= least())
            && own.try_lock().is_ok()
            && epoch_of(&live) == Some(epoch)
        {
            return Ok((own, epoch));
        }
        drop(own);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
