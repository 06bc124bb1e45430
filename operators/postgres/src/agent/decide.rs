//! What an agent does with its instance's data, and whether its primary may serve. Nothing here does I/O.
//!
//! The operator's `plan` assigns tasks. These functions decide how a task is carried out, and everything that the agent
//! does without being told. The model tests call both.

use std::time::Duration;

use super::protocol::{LEASE, Task};
use crate::ledger::{Holder, Ledger, Phase};

/// A replica stands still when it has neither received nor replayed WAL for this long.
pub const STANDSTILL: Duration = Duration::from_secs(5);
/// Until PostgreSQL accepts connections, only a change of WAL segment shows progress, and one segment can take long.
const STANDSTILL_IN_RECOVERY: Duration = Duration::from_secs(900);
const FAILED_RECOVERIES: u32 = 5;

/// The data on an instance's volume.
#[derive(Clone, Copy, Debug)]
pub struct Data {
    pub holder: Holder,
    /// `None` if the volume has no usable data.
    pub term: Option<u32>,
    pub is_replica: bool,
    /// Whether the data directory has the files without which PostgreSQL cannot start.
    pub has_files: bool,
    pub is_running: bool,
}

/// The role in which PostgreSQL runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Duty {
    /// It is stopped.
    Rest,
    Lead,
    Follow,
    /// It runs as a replica with no upstream.
    Detach,
}

/// What has to be done to the volume before PostgreSQL can run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Preparation {
    /// Report that the volume has no usable data. Its files stay until a new copy is complete.
    SetAside,
    /// Delete the data of a new cluster, to which no client has been sent yet.
    Discard,
    /// Create the data of a new cluster.
    Bootstrap,
}

/// How a [`Task`] is carried out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    Restart,
    Attach,
    Rewind,
    /// Copy the primary to another folder, and replace the old data once the copy is complete.
    CopyBeside,
    /// Delete the old data first, because the volume has no room for two copies.
    CopyInPlace,
}

/// The room on a volume, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub free: u64,
    /// The size of the old data, which is the estimate for the new copy.
    pub data: u64,
    /// Whether the last copy filled the volume all the same.
    pub has_run_out: bool,
}

/// What a replica has been doing lately.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    /// How long ago it last received or replayed WAL. `None` if PostgreSQL is not running.
    pub still_for: Option<Duration>,
    pub accepts_connections: bool,
    /// Whether it has replayed all the WAL that it has, and is asking its upstream for more.
    pub is_waiting_for_wal: bool,
    /// How many starts in a row have failed in WAL replay. OOM kills and bad settings do not count.
    pub failed_recoveries: u32,
    pub is_volume_full: bool,
}

pub fn duty(ledger: &Ledger, data: &Data) -> Duty {
    let Some(term) = data.term else { return Duty::Rest };
    if ledger.primary == data.holder && !ledger.is_electing() {
        Duty::Lead
    } else if !data.is_replica || term < ledger.earliest {
        Duty::Rest
    } else if term == ledger.term && ledger.phase == Phase::Ruling {
        Duty::Follow
    } else {
        Duty::Detach
    }
}

/// `major` is the version of PostgreSQL in the pod's image.
pub fn preparation(ledger: &Ledger, data: &Data, major: u8) -> Option<Preparation> {
    let is_new_cluster = ledger.phase == Phase::Founding;
    if data.is_running {
        None
    } else if data.term.is_none() {
        (is_new_cluster && ledger.primary == data.holder && ledger.major == major)
            .then_some(Preparation::Bootstrap)
    } else if is_new_cluster && ledger.major != major {
        Some(Preparation::Discard)
    } else {
        (!data.has_files).then_some(Preparation::SetAside)
    }
}

/// Returns `None` for a task that would replace the primary's data, or a replica's during an election.
pub fn work(task: Task, ledger: &Ledger, data: &Data, space: &Space) -> Option<Work> {
    let has_room = space.free > space.data && !space.has_run_out;
    let copy = if has_room { Work::CopyBeside } else { Work::CopyInPlace };
    match task {
        Task::Restart => Some(Work::Restart),
        _ if ledger.primary == data.holder || ledger.phase != Phase::Ruling => None,
        _ if data.term.is_none() => Some(copy),
        Task::Attach => Some(Work::Attach),
        // A stopped replica may have WAL that it has not replayed, which `pg_rewind` would overlook.
        Task::Rewind if data.is_replica && !data.is_running => Some(copy),
        Task::Rewind => Some(Work::Rewind),
        Task::Copy => Some(copy),
    }
}

/// Whether a replica cannot go on with its data. One that has WAL left to replay can, however slow or paused it is:
/// PostgreSQL connects to its upstream again only after it has replayed everything.
pub fn is_stalled(progress: &Progress) -> bool {
    let stands_still = progress.still_for.is_some_and(|still_for| match progress.accepts_connections {
        true => still_for > STANDSTILL && progress.is_waiting_for_wal,
        false => still_for > STANDSTILL_IN_RECOVERY,
    });
    !progress.is_volume_full && (stands_still || progress.failed_recoveries >= FAILED_RECOVERIES)
}

/// When a primary's lease ends. All times are on the agent's own clock.
///
/// `renewal` is the term and the time of the operator's last renewal. `replies` says when each replica last replied.
pub fn lease_end(
    ledger: &Ledger,
    renewal: Option<(u32, Duration)>,
    replies: impl IntoIterator<Item = (Holder, Duration)>,
) -> Option<Duration> {
    let by_operator = renewal.filter(|(term, _)| *term == ledger.term).map(|(_, time)| time);
    let by_replicas = replies.into_iter().filter(|(replica, _)| ledger.witnesses.counts(replica));
    by_replicas.map(|(_, time)| time).chain(by_operator).max().map(|time| time + LEASE)
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPLICA: Data = Data {
        holder: Holder { seat: 1, life: 1 },
        term: Some(1),
        is_replica: true,
        has_files: true,
        is_running: true,
    };

    #[test]
    fn a_replica_with_wal_left_to_replay_is_never_stalled() {
        let hour = Some(Duration::from_secs(3600));
        let paused = Progress { still_for: hour, accepts_connections: true, ..Progress::default() };
        assert!(!is_stalled(&paused));
        assert!(is_stalled(&Progress { is_waiting_for_wal: true, ..paused }));
        assert!(!is_stalled(&Progress { is_waiting_for_wal: true, is_volume_full: true, ..paused }));
        assert!(!is_stalled(&Progress { still_for: Some(Duration::from_secs(600)), ..Progress::default() }));
    }

    #[test]
    fn old_data_is_deleted_first_only_where_there_is_no_room() {
        let ledger = Ledger { phase: Phase::Ruling, ..Ledger::default() };
        let roomy = Space { free: 6, data: 4, has_run_out: false };
        let copy = |data: Data, space: Space| work(Task::Copy, &ledger, &data, &space);
        assert_eq!(copy(REPLICA, roomy), Some(Work::CopyBeside));
        assert_eq!(copy(Data { term: None, ..REPLICA }, roomy), Some(Work::CopyBeside));
        assert_eq!(copy(REPLICA, Space { free: 3, ..roomy }), Some(Work::CopyInPlace));
        assert_eq!(copy(REPLICA, Space { has_run_out: true, ..roomy }), Some(Work::CopyInPlace));
        assert_eq!(copy(Data { holder: ledger.primary, ..REPLICA }, roomy), None);
    }

    #[test]
    fn only_the_data_of_a_cluster_that_has_never_served_is_discarded() {
        let stopped = Data { is_running: false, ..REPLICA };
        let new = Ledger { major: 17, ..Ledger::default() };
        let serving = Ledger { phase: Phase::Ruling, ..new.clone() };
        assert_eq!(preparation(&new, &stopped, 18), Some(Preparation::Discard));
        assert_eq!(preparation(&serving, &stopped, 18), None);
        let damaged = Data { has_files: false, ..stopped };
        assert_eq!(preparation(&serving, &damaged, 17), Some(Preparation::SetAside));
        assert_eq!(preparation(&serving, &Data { holder: serving.primary, term: None, ..stopped }, 17), None);
    }
}
