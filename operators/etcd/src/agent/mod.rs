//! What the operator's program does in other pods: beside etcd, and on errands.

pub mod decide;
mod disk;
mod errands;
mod etcd;
mod member;
pub mod protocol;
mod server;
mod wal;

use clap::{Args, Subcommand};
use windvane::Result;
use windvane_stateful::errand::conclude;

#[derive(Subcommand)]
pub enum Command {
    /// Run a member
    Member(Options),
    /// Store a snapshot of the cluster at a host
    BackUp { host: String, file: String },
    /// Check a stored snapshot
    Verify { file: String, sha256: Option<String> },
    /// Send a stored snapshot to the member at a host
    Deliver { host: String, id: String, file: String, sha256: Option<String> },
    /// Delete a stored snapshot
    Discard { file: String },
}

#[derive(Args)]
pub struct Options {
    name: String,
    /// Its name in DNS
    host: String,
    /// More flags for etcd
    #[arg(last = true)]
    settings: Vec<String>,
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Member(options) => {
            tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
            server::run(options).await
        }
        Command::BackUp { host, file } => conclude(errands::back_up(&host, &file).await),
        Command::Verify { file, sha256 } => {
            conclude(errands::verify(&file, sha256.as_deref()).await.map(drop))
        }
        Command::Deliver { host, id, file, sha256 } => {
            conclude(errands::deliver(&file, sha256.as_deref(), &host, &id).await)
        }
        Command::Discard { file } => conclude(errands::discard(&file).await),
    }
}
