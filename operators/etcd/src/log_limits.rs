//! How much of its Raft log a member may keep, on its volume and in memory.
//!
//! etcd counts its log in entries, whatever their size. Its defaults of 10,000 entries on disk and 5,000 in memory
//! come to 15 GiB and 7 GiB at the largest request that it accepts, and its quota covers neither.

/// etcd's default for `--max-request-bytes`, which bounds the size of an entry.
pub const DEFAULT_MAX_REQUEST: u64 = 1536 << 10;

const DEFAULT_SNAPSHOT_COUNT: u64 = 10_000;
const DEFAULT_CATCH_UP_ENTRIES: u64 = 5_000;
/// With fewer, a follower that is only one batch behind would be sent the whole database.
const MIN_CATCH_UP_ENTRIES: u64 = 100;
/// What the log may take of a member's memory, if the volume is small and the memory has no limit.
const MIN_MEMORY_SHARE: u64 = 512 << 20;

#[derive(Debug, PartialEq)]
pub struct LogLimits {
    /// etcd's `--snapshot-count`: after this many entries it releases the WAL segments before them.
    pub snapshot_count: u64,
    /// etcd's `--snapshot-catchup-entries`: how many entries it keeps in memory for slow followers.
    pub catch_up_entries: u64,
}

impl LogLimits {
    /// Gives the entries an eighth of the volume, and at most a quarter of the memory limit.
    pub fn new(volume: u64, memory_limit: Option<u64>, max_request: u64) -> Self {
        let entry = max_request.max(1);
        // Beyond the size of a full database, sending that database is cheaper than sending the log.
        let useful = (volume / 4).max(MIN_MEMORY_SHARE);
        let memory = memory_limit.map_or(useful, |limit| useful.min(limit / 4));
        Self {
            snapshot_count: (volume / 8 / entry).clamp(1, DEFAULT_SNAPSHOT_COUNT),
            catch_up_entries: (memory / entry).clamp(MIN_CATCH_UP_ENTRIES, DEFAULT_CATCH_UP_ENTRIES),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_follow_the_volume_the_memory_and_the_largest_request() {
        for (volume, memory_limit, max_request, snapshot_count, catch_up_entries) in [
            (1 << 30, None, DEFAULT_MAX_REQUEST, 85, 341),
            (8 << 30, None, DEFAULT_MAX_REQUEST, 682, 1365),
            (8 << 30, Some(1 << 30), DEFAULT_MAX_REQUEST, 682, 170),
            (1 << 30, Some(64 << 20), 10 << 20, 12, 100),
            (1 << 40, None, 0, 10_000, 5_000),
        ] {
            let limits = LogLimits::new(volume, memory_limit, max_request);
            assert_eq!(limits, LogLimits { snapshot_count, catch_up_entries });
        }
    }
}
