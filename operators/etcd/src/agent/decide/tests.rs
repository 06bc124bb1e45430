//! The real decisions against models of a volume and of etcd's WAL, with a power cut possible between any two writes.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;
use crate::log_limits::{DEFAULT_MAX_REQUEST, LogLimits};

/// A volume, and the truth about it that the agent does not know.
#[derive(Debug, Default)]
struct Model {
    volume: VolumeState,
    /// Whether the data directory holds acknowledged writes, and etcd could start on it.
    has_sound_data: bool,
    is_corrupted: bool,
    has_complete_copy: bool,
    /// Whether the order was to bootstrap, so that no leader will fill a blank WAL.
    is_first_member: bool,
    /// Whether the operator has been told that this member has data, so that it may have been given a vote.
    may_vote: bool,
}

impl Model {
    fn order(&mut self, task: Task) {
        if accepts(&self.volume, &task) {
            self.is_first_member = task == Task::Found;
            self.may_vote = false;
            self.volume.task = Some(task);
            self.volume.has_task_failed = false;
            self.volume.damage = 0;
        }
    }

    fn empty_data_directory(&mut self) {
        assert!(!self.has_sound_data, "acknowledged writes are deleted: {self:?}");
        self.is_corrupted = false;
        self.volume.wal = Wal::Absent;
        self.volume.has_files = false;
    }

    /// Carries out the first `progress` writes of an action. Three complete any action.
    fn act(&mut self, action: &Action, progress: u8) {
        match action {
            Action::Bootstrap | Action::Join(_) => {
                assert!(!self.may_vote, "a member that may have voted starts afresh: {self:?}");
                self.empty_data_directory();
                self.volume.has_files = progress > 0;
                self.volume.wal = [Wal::Absent, Wal::Absent, Wal::Blank, Wal::Written][usize::from(progress)];
                self.has_sound_data = self.volume.wal == Wal::Written;
                self.volume.has_task_failed = true;
            }
            Action::Start if self.is_corrupted => self.volume.damage += 1,
            Action::Start => {
                assert!(self.volume.wal != Wal::Absent, "etcd is started with no WAL: {self:?}");
                assert!(self.has_sound_data || !self.is_first_member, "etcd would know no voter: {self:?}");
                self.volume.wal = Wal::Written;
                self.has_sound_data = true;
            }
            Action::CloseOrder if progress > 0 => self.volume.task = None,
            Action::AbandonJoin => {
                self.empty_data_directory();
                self.volume.task.take_if(|_| progress > 1);
            }
            Action::RestoreSnapshot(_) | Action::RestoreOwnData => {
                self.has_complete_copy = progress > 1;
                self.volume.is_restored = progress > 2;
                self.volume.has_task_failed = !self.volume.is_restored;
            }
            Action::AbandonRestore => {
                self.volume.task = None;
                self.volume.has_staged_snapshot = false;
            }
            Action::ReplaceData => self.replace_data(progress),
            Action::CloseOrder | Action::AwaitOrder => {}
        }
    }

    fn replace_data(&mut self, progress: u8) {
        assert!(self.has_complete_copy, "data is deleted before its replacement is complete: {self:?}");
        let is_snapshot = matches!(self.volume.task, Some(Task::Restore { .. }));
        assert!(!(is_snapshot && self.has_sound_data), "a snapshot replaces sound data: {self:?}");
        self.has_sound_data = false;
        self.empty_data_directory();
        if progress == 3 {
            self.volume = VolumeState { wal: Wal::Written, has_files: true, ..VolumeState::default() };
            self.has_sound_data = true;
            self.has_complete_copy = false;
        }
    }

    fn suffer(&mut self, rng: &mut Rng) {
        match rng.u8(..8) {
            0 => self.order(Task::Found),
            1 => self.order(Task::Join { cluster: String::new() }),
            2 => self.order(Task::Restore { from: String::new() }),
            3 => self.order(Task::Rebuild),
            4 => self.volume.has_staged_snapshot |= data(&self.volume).is_gone(),
            5 if self.volume.has_files && self.volume.task.is_none() => {
                self.has_sound_data = false;
                self.is_corrupted = true;
            }
            6 if self.volume.task.is_none() => {
                self.has_sound_data = false;
                self.empty_data_directory();
            }
            // A power cut loses what the agent keeps in memory.
            _ => {
                self.volume.has_task_failed = false;
                self.volume.damage = 0;
            }
        }
    }
}

#[test]
fn no_history_of_orders_and_power_cuts_deletes_sound_data_or_leaves_a_bootstrap_unfinished() {
    let mut reached = BTreeSet::new();
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let mut model = Model::default();
        for _ in 0..40 {
            model.suffer(&mut rng);
            let action = next(&model.volume);
            model.act(&action, rng.u8(..=3));
            reached.insert(format!("{action:?}"));
            let reported = data(&model.volume);
            model.may_vote |= reported == Data::Present;
            assert!(!(model.has_sound_data && reported.is_gone()), "seed {seed}: {model:?}");
        }
        for _ in 0..6 {
            model.act(&next(&model.volume), 3);
        }
        let is_serving = next(&model.volume) == Action::Start && model.has_sound_data;
        assert!(is_serving || next(&model.volume) == Action::AwaitOrder, "seed {seed}: {model:?}");
    }
    let all = [
        Action::AwaitOrder,
        Action::Start,
        Action::Bootstrap,
        Action::Join(String::new()),
        Action::CloseOrder,
        Action::AbandonJoin,
        Action::RestoreSnapshot(String::new()),
        Action::RestoreOwnData,
        Action::AbandonRestore,
        Action::ReplaceData,
    ];
    assert_eq!(reached, all.iter().map(|action| format!("{action:?}")).collect());
}

/// etcd's `SegmentSizeBytes`. It preallocates the current segment and the next.
const SEGMENT_BYTES: u64 = 64_000_000;

/// Writes entries of up to the largest size as etcd does, and returns the most bytes that the WAL has taken.
fn peak_wal_bytes(snapshot_count: u64, rng: &mut Rng) -> u64 {
    let mut segments = vec![Segment { first_index: 0, is_locked: true }];
    let mut tail_bytes = 0;
    let mut valid_snapshot = 0;
    let mut peak = 0;
    for index in 1..=30_000 {
        tail_bytes += rng.u64(DEFAULT_MAX_REQUEST * 9 / 10..=DEFAULT_MAX_REQUEST);
        if tail_bytes >= SEGMENT_BYTES {
            segments.push(Segment { first_index: index + 1, is_locked: true });
            tail_bytes = 0;
        }
        let is_snapshot_due = index - valid_snapshot > snapshot_count;
        // The agent may look between the snapshot's file and its WAL record, or while etcd is stopped.
        let newest_file = if is_snapshot_due { index } else { valid_snapshot };
        let is_stopped = rng.u8(..100) == 0;
        let seen = segments
            .iter()
            .map(|segment| Segment { is_locked: segment.is_locked && !is_stopped, ..*segment });
        let obsolete = obsolete_segments(&Vec::from_iter(seen), newest_file, 1);
        segments.drain(..obsolete);
        assert!(segments[0].first_index <= valid_snapshot, "etcd could not restart at index {index}");

        if is_snapshot_due {
            valid_snapshot = index;
            let needed = segments.iter().rposition(|segment| segment.first_index < index).unwrap();
            for segment in &mut segments[..needed] {
                segment.is_locked = false;
            }
        }
        peak = peak.max((segments.len() as u64 + 1) * SEGMENT_BYTES);
    }
    peak
}

#[test]
fn the_wal_leaves_room_for_the_database_and_its_copy_whatever_the_size_of_the_writes() {
    let mut rng = Rng::with_seed(13);
    for gibibytes in [1, 2, 3, 8, 32, 200] {
        let volume: u64 = gibibytes << 30;
        // The quota and its copy take a half, and the file system up to a tenth.
        let room = volume / 10 * 4;
        let limits = LogLimits::new(volume, None, DEFAULT_MAX_REQUEST);
        let peak = peak_wal_bytes(limits.snapshot_count, &mut rng);
        assert!(peak < room, "{peak} bytes of WAL on {gibibytes}Gi");
    }
    assert!(peak_wal_bytes(10_000, &mut rng) > 1 << 30, "etcd's own default would fit too");
}

#[test]
fn segments_are_kept_while_etcd_closes_them_and_as_max_wals_asks() {
    let segments = [(0, false), (10, false), (20, false), (30, true)]
        .map(|(first_index, is_locked)| Segment { first_index, is_locked });
    assert_eq!(obsolete_segments(&segments, 15, 1), 1);
    assert_eq!([0, 1, 3, 5].map(|keep| obsolete_segments(&segments, 35, keep)), [0, 3, 1, 0]);
}
