//! Checks of what the clients have seen. Nothing here does I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

/// A write that the database has acknowledged.
#[derive(Clone, Debug)]
pub struct Ack {
    pub key: String,
    /// Names the primary that has acknowledged it. A member that is promoted again has another name.
    pub primary: String,
    pub sent: Instant,
    pub answered: Instant,
}

/// The time during which a primary has certainly been taking writes.
struct Tenure {
    first_answer: Instant,
    last_request: Instant,
    last_answer: Instant,
}

fn tenures(acks: &[Ack]) -> BTreeMap<&str, Tenure> {
    let mut tenures = BTreeMap::new();
    for ack in acks {
        let first = Tenure { first_answer: ack.answered, last_request: ack.sent, last_answer: ack.answered };
        let tenure = tenures.entry(ack.primary.as_str()).or_insert(first);
        tenure.first_answer = tenure.first_answer.min(ack.answered);
        tenure.last_request = tenure.last_request.max(ack.sent);
        tenure.last_answer = tenure.last_answer.max(ack.answered);
    }
    tenures
}

/// Fails if a primary has acknowledged a write that was sent after its successor's first acknowledgement.
pub fn check_one_primary(acks: &[Ack]) -> Result<(), String> {
    let mut tenures = Vec::from_iter(tenures(acks));
    tenures.sort_by_key(|(_, tenure)| tenure.first_answer);
    for ((earlier, before), (later, after)) in tenures.iter().zip(tenures.iter().skip(1)) {
        if before.last_request > after.first_answer {
            let overlap = before.last_request - after.first_answer;
            return Err(format!(
                "the primary {earlier} went on acknowledging writes for {overlap:.1?} beside {later}"
            ));
        }
    }
    Ok(())
}

/// Fails if an acknowledged write is not among the keys `found`, unless it was acknowledged within `window` of its
/// primary's last. Returns the keys of those that are excused in this way.
pub fn check_losses(
    acks: &[Ack],
    found: &BTreeSet<String>,
    window: Option<Duration>,
) -> Result<Vec<String>, String> {
    let tenures = tenures(acks);
    let newest = acks.iter().max_by_key(|ack| ack.answered).map(|ack| &ack.primary);
    let age = |ack: &Ack| tenures[ack.primary.as_str()].last_answer - ack.answered;
    let is_excused =
        |ack: &&Ack| Some(&ack.primary) != newest && window.is_some_and(|window| age(ack) <= window);
    let (excused, lost): (Vec<_>, Vec<_>) =
        acks.iter().filter(|ack| !found.contains(&ack.key)).partition(is_excused);
    match lost.first() {
        None => Ok(excused.into_iter().map(|ack| ack.key.clone()).collect()),
        Some(first) => Err(format!(
            "{} of {} acknowledged writes are lost. The first is {}, which {} acknowledged {:.1?} ago and {:.1?} before its last",
            lost.len(),
            acks.len(),
            first.key,
            first.primary,
            first.answered.elapsed(),
            age(first),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each write is its primary and the second at which it was sent, which is also its key. It takes half a second.
    fn acks(writes: &[(&str, u64)]) -> Vec<Ack> {
        let start = Instant::now();
        let ack = |(primary, second): &(&str, u64)| {
            let sent = start + Duration::from_secs(*second);
            Ack {
                key: second.to_string(),
                primary: primary.to_string(),
                sent,
                answered: sent + Duration::from_millis(500),
            }
        };
        writes.iter().map(ack).collect()
    }

    #[test]
    fn a_primary_that_goes_on_beside_its_successor_is_found() {
        assert!(check_one_primary(&acks(&[("b", 1), ("b", 2), ("a", 2), ("a", 3)])).is_ok());
        assert!(check_one_primary(&acks(&[("b", 1), ("a", 2), ("b", 3)])).is_err());
    }

    #[test]
    fn only_the_last_writes_of_a_replaced_primary_may_be_lost() {
        let acks = acks(&[("a", 1), ("a", 8), ("a", 9), ("b", 20)]);
        let without = |lost: &str, window: Option<u64>| {
            let found = acks.iter().map(|ack| ack.key.clone()).filter(|key| key != lost).collect();
            check_losses(&acks, &found, window.map(Duration::from_secs)).map(|excused| excused.len()).ok()
        };
        assert_eq!([without("none", None), without("9", None)], [Some(0), None]);
        assert_eq!(
            [without("8", Some(2)), without("1", Some(2)), without("20", Some(2))],
            [Some(1), None, None]
        );
    }
}
