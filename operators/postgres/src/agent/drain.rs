//! Freeing a volume that unarchived WAL has filled.
//!
//! PostgreSQL stops when it cannot write WAL, and cannot start again on a full volume. Its archiver then never runs, so
//! the agent archives in its place. It also deletes archived segments, which PostgreSQL does only at a checkpoint.

use std::{fs, time::Duration};

use tokio::time::sleep;
use windvane::Result;
use windvane_stateful::files;

use super::{archive, disk, programs::Control, wal};

const PERIOD: Duration = Duration::from_secs(2);
/// Enough to recover and reach a checkpoint. PostgreSQL does the rest, and spares the segments that replicas need.
const ENOUGH_FREE: u64 = 96 << 20;

/// `folder` is the cluster's folder in the archive.
pub async fn keep_draining(folder: String) {
    loop {
        if disk::is_full() {
            // `archive_command` has left the cause for the report.
            let _ = drain(&folder).await;
        }
        sleep(PERIOD).await;
    }
}

async fn drain(folder: &str) -> Result<()> {
    let control = Control::read().await?;
    let redo_segment = control.redo_segment().unwrap_or_default();
    let statuses = disk::data("pg_wal/archive_status");
    for status in disk::names("pg_wal/archive_status")? {
        let Some((name, state)) = status.rsplit_once('.') else { continue };
        if disk::free_bytes()? >= ENOUGH_FREE {
            break;
        }
        let file = disk::data("pg_wal").join(name);
        let done = statuses.join(format!("{name}.done"));
        if state == "ready" && file.try_exists()? {
            archive::archive_command(folder, &file).await?;
            // PostgreSQL's own archiver may have been quicker.
            files::if_present(fs::rename(statuses.join(&status), &done))?;
        }
        // Crash recovery reads nothing from before the last checkpoint's redo segment.
        if done.try_exists()? && wal::is_segment(name) && wal::is_before(name, redo_segment) {
            eprintln!("agent: the volume is full, so the archived segment {name} is deleted");
            disk::remove(file)?;
            disk::remove(done)?;
        }
    }
    Ok(())
}
