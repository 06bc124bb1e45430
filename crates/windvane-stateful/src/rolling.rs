//! The order in which members may be disturbed, as by a restart: one at a time, and the leader last.

/// One member of a replicated database.
#[derive(Clone, Copy, Debug)]
pub struct Member<K> {
    /// Which.
    pub key: K,
    /// Whether it needs its turn.
    pub is_due: bool,
    /// Whether it is up to date, and takes requests.
    pub serves: bool,
    /// Whether it is the leader or primary.
    pub leads: bool,
}

/// What to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn<K> {
    /// Disturb this one.
    Of(K),
    /// Only the leader is left: make this one lead first.
    HandOverTo(K),
    /// Do nothing until this one serves.
    Await(K),
}

/// `None` if no member is due.
pub fn next<K: Copy>(members: &[Member<K>]) -> Option<Turn<K>> {
    let due = members.iter().filter(|member| member.is_due).min_by_key(|member| member.leads)?;
    if let Some(absent) = members.iter().find(|member| !member.serves) {
        return Some(Turn::Await(absent.key));
    }
    let heir = members.iter().find(|member| due.leads && !member.leads);
    Some(heir.map_or(Turn::Of(due.key), |heir| Turn::HandOverTo(heir.key)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each member is a word of `d` for due, `s` for serving and `l` for leading.
    fn next_of(members: &str) -> Option<Turn<usize>> {
        let member = |(key, word): (usize, &str)| Member {
            key,
            is_due: word.contains('d'),
            serves: word.contains('s'),
            leads: word.contains('l'),
        };
        next(&Vec::from_iter(members.split(' ').enumerate().map(member)))
    }

    #[test]
    fn members_go_one_at_a_time_and_the_leader_last() {
        assert_eq!(next_of("dsl ds ds"), Some(Turn::Of(1)));
        assert_eq!(next_of("dsl - ds"), Some(Turn::Await(1)));
        assert_eq!(next_of("dsl s ds"), Some(Turn::Of(2)));
        assert_eq!(next_of("dsl s s"), Some(Turn::HandOverTo(1)));
        assert_eq!(next_of("ds sl s"), Some(Turn::Of(0)));
        assert_eq!(next_of("s sl -"), None);
        assert_eq!(next_of("dsl"), Some(Turn::Of(0)));
    }
}
