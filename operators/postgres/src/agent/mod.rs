//! What the operator's program does in an instance's pod: run PostgreSQL, and archive its WAL.

mod archive;
mod backups;
mod catalog;
mod collations;
mod config;
pub mod decide;
mod disk;
mod drain;
mod fallback;
mod instance;
mod job;
mod leading;
mod lease;
mod metrics;
mod postmaster;
mod preflight;
mod programs;
pub mod protocol;
mod restore;
mod running;
mod server;
mod session;
mod tasks;
mod wal;

use std::path::PathBuf;

use clap::{Args, Subcommand};
use windvane::Result;

use crate::ledger::Seat;

#[derive(Subcommand)]
pub enum Command {
    /// Run an instance
    Instance(Options),
    /// Store a file of WAL, as PostgreSQL's archive_command
    Archive { folder: String, file: PathBuf },
    /// Get one back, as its restore_command
    Fetch { folder: String, name: String, to: PathBuf },
}

#[derive(Args, Clone)]
pub struct Options {
    seat: Seat,
    /// The cluster's folder in its archive, if it has one
    #[arg(long)]
    archive: Option<String>,
    /// The server's certificate and key, if they are the user's own
    #[arg(long, num_args = 2)]
    certificate: Option<Vec<PathBuf>>,
    /// The authority of clients' certificates
    #[arg(long)]
    authority: Option<PathBuf>,
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Instance(options) => server::run(options).await,
        Command::Archive { folder, file } => archive::archive_command(&folder, &file).await,
        Command::Fetch { folder, name, to } => archive::restore_command(&folder, &name, &to).await,
    }
}
