//! When a backup is due, and which have expired.

use croner::parser::{CronParser, Seconds, Year};
use windvane::{
    Error, Result,
    jiff::{Timestamp, tz::TimeZone},
};

/// The times of a schedule on either side of now.
#[derive(Debug, PartialEq)]
pub struct Times {
    /// The latest that has come.
    pub last: Timestamp,
    /// The first that has not.
    pub next: Timestamp,
}

/// `schedule` is cron's five fields in UTC, or a name such as `@daily`.
pub fn around(schedule: &str, now: Timestamp) -> Result<Times> {
    let find = || -> Result<Times> {
        let parser =
            CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true);
        let cron = parser.build().parse(&schedule.trim().replace("@midnight", "@daily"))?;
        let now = Timestamp::from_second(now.as_second())?.to_zoned(TimeZone::UTC);
        Ok(Times {
            last: cron.find_previous_occurrence(&now, true)?.timestamp(),
            next: cron.find_next_occurrence(&now, false)?.timestamp(),
        })
    };
    find().map_err(|error| Error::invalid(format_args!("the schedule {schedule:?}: {error}")))
}

/// All but the `keep` that were taken last. Only the time counts: names and revisions sort otherwise.
pub fn expired<T>(backups: impl IntoIterator<Item = (Timestamp, T)>, keep: usize) -> Vec<T> {
    let mut backups = Vec::from_iter(backups);
    backups.sort_by_key(|(taken, _)| *taken);
    backups.truncate(backups.len().saturating_sub(keep));
    backups.into_iter().map(|(_, backup)| backup).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(time: &str) -> Timestamp {
        format!("2030-01-{time}:00Z").parse().unwrap()
    }

    #[test]
    fn a_schedule_is_read_as_people_type_it() {
        for schedule in ["0 0 * * *", " 0  0\t* * *\n", "@daily", "@midnight"] {
            let times = Times { last: at("02T00:00"), next: at("03T00:00") };
            assert_eq!(around(schedule, at("02T12:00")).unwrap(), times);
        }
        for schedule in ["daily", "0 0 0 * * *", "0 0 30 2 *"] {
            assert_eq!(around(schedule, at("02T12:00")).unwrap_err().reason(), "Invalid");
        }
    }

    #[test]
    fn the_oldest_expire_whatever_they_are_called() {
        let backups = [(at("03T00:00"), "100"), (at("01T00:00"), "98"), (at("02T00:00"), "99")];
        assert_eq!(expired(backups, 2), ["98"]);
        assert!(expired(backups, 4).is_empty());
    }
}
