//! Reading the state of etcd's write-ahead log (WAL), and deleting the segments that etcd has released.
//!
//! etcd deletes those itself only every 30 seconds, and large writes fill a small volume in less. The agent turns
//! that off, because etcd exits if another process deletes a segment first.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use rustix::process::{Flock, FlockType, fcntl_getlk};
use windvane::tracing::info;
use windvane_stateful::files::{self, if_present};

use super::{
    decide::{self, Segment, Wal},
    disk::Disk,
};

const FIRST_SEGMENT: &str = "0000000000000000-0000000000000000.wal";
/// A new WAL has a checksum, the member's ID and an empty snapshot.
const RECORDS_OF_BLANK_WAL: usize = 3;
/// Each record follows a word with its length in the low seven bytes, and is padded to a multiple of eight.
const LENGTH_MASK: u64 = (1 << 56) - 1;

/// Whatever is not recognised as blank counts as written, and so is kept.
pub fn state(disk: &Disk) -> io::Result<Wal> {
    Ok(match &list(&disk.wal(), "wal")?[..] {
        [] => Wal::Absent,
        [only] if only.ends_with(FIRST_SEGMENT) && is_blank(only)? => Wal::Blank,
        _ => Wal::Written,
    })
}

fn is_blank(segment: &Path) -> io::Result<bool> {
    let file = File::open(segment)?;
    let mut offset = 0;
    for records in 0..=RECORDS_OF_BLANK_WAL {
        let mut word = [0; 8];
        match file.read_exact_at(&mut word, offset) {
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::InvalidInput) => break,
            result => result?,
        }
        let length = u64::from_le_bytes(word) & LENGTH_MASK;
        if length == 0 {
            return Ok(records == RECORDS_OF_BLANK_WAL);
        }
        offset += 8 + length.next_multiple_of(8);
    }
    Ok(false)
}

/// Makes the WAL durable, with the directories above it. The agent may see a record before etcd has synced it.
pub fn sync(disk: &Disk) -> io::Result<()> {
    for segment in list(&disk.wal(), "wal")? {
        if_present(files::sync(segment))?;
    }
    disk.wal().ancestors().take_while(|folder| *folder != disk.0).try_for_each(files::sync)
}

/// Deletes what [`decide::obsolete_segments`] allows.
pub fn purge(disk: &Disk, keep: usize) -> io::Result<()> {
    let paths = list(&disk.wal(), "wal")?;
    // Newest first. etcd takes its locks oldest first, so a segment that it is about to lock is not seen as released.
    let mut segments = Vec::new();
    for path in paths.iter().rev() {
        let Some(first_index) = index_in_name(path) else { return Ok(()) };
        let is_locked = fcntl_getlk(File::open(path)?, &Flock::from(FlockType::WriteLock))?.is_some();
        segments.insert(0, Segment { first_index, is_locked });
    }
    if segments.first().is_none_or(|oldest| oldest.is_locked) {
        return Ok(());
    }
    let snapshots = list(&disk.snapshots(), "snap")?;
    let snapshot_index = snapshots.iter().filter_map(|path| index_in_name(path)).max().unwrap_or(0);
    for path in &paths[..decide::obsolete_segments(&segments, snapshot_index, keep)] {
        info!(?path, snapshot_index, ?segments, keep, "deleting a WAL segment that etcd has released");
        // etcd leaves this copy when it repairs a segment after a power cut, and never deletes it.
        if_present(fs::remove_file(path.with_extension("wal.broken")))?;
        fs::remove_file(path)?;
        // A power cut must leave no gap between the segments.
        files::sync(disk.wal())?;
    }
    Ok(())
}

/// The files with this extension, oldest first.
fn list(folder: &Path, extension: &str) -> io::Result<Vec<PathBuf>> {
    let entries = if_present(fs::read_dir(folder))?.into_iter().flatten();
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    Ok(paths)
}

/// The names of segments and of snapshots both end in a Raft index.
fn index_in_name(path: &Path) -> Option<u64> {
    u64::from_str_radix(path.file_stem()?.to_str()?.split_once('-')?.1, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wal_with_exactly_the_first_three_records_is_blank() {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk(folder.path().into());
        assert_eq!(state(&disk).unwrap(), Wal::Absent);
        fs::create_dir_all(disk.wal()).unwrap();
        let record = [&(0x84_u64 << 56 | 4).to_le_bytes()[..], &[8, 4, 16, 0, 0, 0, 0, 0]].concat();
        let state_with = |records: usize, rest: &[u8]| {
            fs::write(disk.wal().join(FIRST_SEGMENT), [&record.repeat(records), rest].concat()).unwrap();
            state(&disk).unwrap()
        };
        assert_eq!(state_with(3, &[0; 64]), Wal::Blank);
        assert_eq!(state_with(4, &[0; 64]), Wal::Written);
        assert_eq!(state_with(0, &[0; 64]), Wal::Written);
        assert_eq!(state_with(1, &[0xff; 64]), Wal::Written);
    }
}
