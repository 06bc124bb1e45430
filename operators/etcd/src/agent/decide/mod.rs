//! Every choice of the agent's that deletes or replaces data, as pure functions.
//!
//! 1. etcd's data directory is emptied only for an order that etcd has not begun, so it holds no acknowledged write.
//! 2. Restored data replaces the old only once it is complete and synced.
//! 3. An order is closed, durably, before the member is reported to have data. A member that then loses its WAL
//!    therefore never starts again under the same ID.
//! 4. A WAL segment is deleted only if etcd has released it and a snapshot covers all its entries.

#[cfg(test)]
mod tests;

use super::protocol::{Data, Task};

/// How many times in a row etcd must fail on damaged files. One failure is not enough to give data up.
pub const SURELY_DAMAGED: u32 = 2;

/// What the agent knows of its volume.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct VolumeState {
    /// The order that has been accepted and is not yet closed.
    pub task: Option<Task>,
    /// Whether this process has tried that order, and the attempt has ended.
    pub has_task_failed: bool,
    /// Whether the restored data directory is complete, and only has to be moved into place.
    pub is_restored: bool,
    pub has_staged_snapshot: bool,
    pub wal: Wal,
    /// Whether etcd's data directory has anything in it.
    pub has_files: bool,
    /// How many times in a row etcd has failed on damaged files.
    pub damage: u32,
}

/// How far etcd has come with its write-ahead log.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Wal {
    #[default]
    Absent,
    /// etcd has created it and saved no entry. From now on etcd ignores `--initial-cluster`, so a first member
    /// that restarts on this WAL knows of no voter, not even itself, and never elects a leader.
    Blank,
    Written,
}

/// What the agent does next.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    AwaitOrder,
    /// Run etcd on the data that is there.
    Start,
    /// Empty the data directory, and run etcd as the only member of a new cluster.
    Bootstrap,
    /// Empty the data directory, and run etcd as a learner of this `--initial-cluster`.
    Join(String),
    /// Record that etcd has begun what was ordered.
    CloseOrder,
    /// Empty the data directory and forget the order, since the members may have changed.
    AbandonJoin,
    /// Build a new data directory beside the old one, from the staged snapshot of this name.
    RestoreSnapshot(String),
    /// Build a new data directory beside the old one, from the member's own database.
    RestoreOwnData,
    /// Forget the order and the staged snapshot, since the operator may have chosen another. The old data stays.
    AbandonRestore,
    /// Delete the old data directory, and move the new one into its place.
    ReplaceData,
}

pub fn next(volume: &VolumeState) -> Action {
    match &volume.task {
        None if data(volume).is_gone() => Action::AwaitOrder,
        None => Action::Start,
        Some(Task::Found) if volume.wal == Wal::Written => Action::CloseOrder,
        Some(Task::Found) => Action::Bootstrap,
        // A learner with a blank WAL has its ID, and the leader sends it the rest.
        Some(Task::Join { .. }) if volume.wal != Wal::Absent => Action::CloseOrder,
        Some(Task::Join { .. }) if volume.has_task_failed => Action::AbandonJoin,
        Some(Task::Join { cluster }) => Action::Join(cluster.clone()),
        Some(Task::Restore { .. } | Task::Rebuild) if volume.is_restored => Action::ReplaceData,
        Some(Task::Restore { .. }) if volume.has_task_failed => Action::AbandonRestore,
        Some(Task::Restore { from }) => Action::RestoreSnapshot(from.clone()),
        Some(Task::Rebuild) => Action::RestoreOwnData,
    }
}

/// What to tell the operator, which replaces a member whose data is empty or damaged.
pub fn data(volume: &VolumeState) -> Data {
    match volume.wal {
        _ if volume.task.is_some() => Data::Arriving,
        _ if volume.damage >= SURELY_DAMAGED => Data::Damaged,
        Wal::Blank | Wal::Written => Data::Present,
        Wal::Absent if volume.has_files => Data::Damaged,
        Wal::Absent => Data::Empty,
    }
}

/// Whether an order can be carried out without deleting data that etcd could start on.
pub fn accepts(volume: &VolumeState, task: &Task) -> bool {
    let data = data(volume);
    match task {
        Task::Found | Task::Join { .. } => data == Data::Empty,
        Task::Restore { .. } => data.is_gone() && volume.has_staged_snapshot,
        Task::Rebuild => data == Data::Present,
    }
}

/// One file of the WAL.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Segment {
    /// The Raft index that the segment's name gives for its first entry.
    pub first_index: u64,
    /// etcd locks each segment that it would need for a restart, and holds no lock while it is not running.
    pub is_locked: bool,
}

/// How many of the oldest `segments` to delete. `keep` is etcd's `--max-wals`, where 0 keeps all.
///
/// Neither sign suffices alone. etcd also drops its locks when it stops, and it writes a snapshot's file before the
/// WAL record that makes the snapshot valid.
pub fn obsolete_segments(segments: &[Segment], snapshot_index: u64, keep: usize) -> usize {
    let released = segments.iter().position(|segment| segment.is_locked).unwrap_or(0);
    let covered = segments.iter().skip(1).take_while(|next| next.first_index <= snapshot_index).count();
    let surplus = if keep == 0 { 0 } else { segments.len().saturating_sub(keep) };
    released.min(covered).min(surplus)
}
