//! The names of WAL files, and timeline histories. Nothing here does I/O.

use crate::ledger::Lsn;

/// Segments have 16 MiB, which `patroni.initdb` cannot change.
const SEGMENT_BITS: u32 = 24;
const SEGMENTS_PER_LOG: u64 = 256;
const SEGMENT_NAME_LENGTH: usize = 24;

/// A timeline, and where each of its ancestors ended.
#[derive(Clone, Debug, Default)]
pub struct TimelineHistory {
    timeline: u32,
    switch_points: Vec<(u32, Lsn)>,
}

impl TimelineHistory {
    /// Reads a file such as `00000002.history`.
    pub fn parse(name: &str, text: &str) -> Self {
        let switch_point = |line: &str| {
            let mut fields = line.split_whitespace();
            Some((fields.next()?.parse().ok()?, parse_lsn(fields.next()?)?))
        };
        Self {
            timeline: timeline(name).unwrap_or_default(),
            switch_points: text.lines().filter_map(switch_point).collect(),
        }
    }

    /// Whether this timeline has the WAL of `timeline` up to `position`. It lacks what a deposed primary went on to write.
    pub fn includes(&self, timeline: u32, position: Lsn) -> bool {
        timeline >= self.timeline
            || self.switch_points.iter().any(|(ancestor, end)| *ancestor == timeline && position <= *end)
    }

    /// Whether recovery along this timeline never reads the segment. It reads the one in which a timeline ended from
    /// the next timeline's file.
    pub fn supersedes(&self, segment: &str) -> bool {
        let end = number(segment).map(|number| (number + 1) << SEGMENT_BITS);
        timeline(segment).zip(end).is_some_and(|(timeline, end)| !self.includes(timeline, end))
    }
}

/// Reads a position such as `1/A0000028`.
pub fn parse_lsn(text: &str) -> Option<Lsn> {
    let (high, low) = text.split_once('/')?;
    Some(Lsn::from_str_radix(high, 16).ok()? << 32 | Lsn::from_str_radix(low, 16).ok()?)
}

pub fn is_segment(name: &str) -> bool {
    name.len() == SEGMENT_NAME_LENGTH && number(name).is_some()
}

pub fn is_history(name: &str) -> bool {
    name.ends_with(".history")
}

pub fn timeline(name: &str) -> Option<u32> {
    u32::from_str_radix(name.get(..8)?, 16).ok()
}

/// The position at which a segment starts.
pub fn start(segment: &str) -> Option<Lsn> {
    Some(number(segment)? << SEGMENT_BITS)
}

/// Whether a file is a segment, or about one, from before `first`. The timeline does not count, and its history stays.
pub fn is_before(name: &str, first: &str) -> bool {
    number(name).zip(number(first)).is_some_and(|(number, first)| number < first)
}

/// Whether there is a whole segment between two. The last may hold no more than the start of a record.
pub fn has_gap(reached: &str, last: &str) -> bool {
    number(reached).zip(number(last)).is_some_and(|(reached, last)| reached + 1 < last)
}

/// Whether a primary that is now writing the segment `current` has yet to produce the file `name`.
pub fn is_in_the_future(name: &str, current: &str) -> bool {
    timeline(name) > timeline(current) || is_segment(name) && name >= current
}

fn number(name: &str) -> Option<u64> {
    let part = |range| u64::from_str_radix(name.get(range)?, 16).ok();
    Some(part(8..16)? * SEGMENTS_PER_LOG + part(16..24)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_segments_before_a_backups_first_expire_on_any_timeline() {
        let expires = |name| is_before(name, "0000000200000001000000A0");
        assert!(expires("00000001000000010000009F") && expires("0000000300000000000000FF.partial"));
        assert!(!expires("0000000100000001000000A0") && !expires("000000010000000200000000"));
        assert!(!expires("00000002.history"));
    }

    #[test]
    fn a_restore_that_ends_early_is_noticed() {
        let ends_early = |last| has_gap("0000000100000000000000FF", last);
        assert!(!ends_early("000000010000000100000000") && ends_early("000000020000000100000001"));
    }

    #[test]
    fn a_rolled_back_primary_finds_its_future_in_the_archive() {
        let is_ahead = |name| is_in_the_future(name, "000000020000000000000007");
        assert!(is_ahead("000000020000000000000007") && is_ahead("00000003.history"));
        assert!(!is_ahead("000000020000000000000006") && !is_ahead("00000002.history"));
        assert!(!is_ahead("000000020000000000000007.00000028.backup"));
        // A deposed primary went on in its own timeline.
        assert!(!is_ahead("000000010000000000000009"));
    }

    #[test]
    fn segments_from_the_end_of_a_timeline_on_are_superseded() {
        let history =
            TimelineHistory::parse("00000003.history", "1\t0/5000A00\tno reason\n\n2\t0/9000000\tnone\n");
        assert!(
            !history.supersedes("000000010000000000000004") && history.supersedes("000000010000000000000005")
        );
        assert!(
            !history.supersedes("000000020000000000000008") && history.supersedes("000000020000000000000009")
        );
        assert!(!history.supersedes("000000030000000000000009") && !history.supersedes("00000002.history"));
    }
}
