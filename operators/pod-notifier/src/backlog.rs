//! The lines that Slack has yet to take.

use std::{collections::VecDeque, num::NonZeroUsize};

use tokio::sync::watch;

/// Slack advises at most 4,000 characters in a message. This leaves room for the count of dropped lines.
const MAX_MESSAGE: usize = 3900;

pub(crate) struct Backlog {
    capacity: usize,
    state: watch::Sender<State>,
}

/// Lines are numbered from the start, so that a batch in flight stays known while its lines are dropped.
#[derive(Default)]
struct State {
    lines: VecDeque<String>,
    /// The number of the first of `lines`.
    first: usize,
    /// All lines before this one have been told of, or counted as dropped.
    settled: usize,
}

pub(crate) struct Batch {
    pub text: String,
    end: usize,
}

impl Backlog {
    pub fn new(capacity: NonZeroUsize) -> Self {
        Self { capacity: capacity.get(), state: watch::Sender::default() }
    }

    pub fn push(&self, line: String) {
        self.state.send_modify(|state| {
            if state.lines.len() == self.capacity {
                state.lines.pop_front();
                state.first += 1;
            }
            state.lines.push_back(line);
        });
    }

    pub fn len(&self) -> usize {
        self.state.borrow().lines.len()
    }

    pub async fn has_news(&self) {
        let _ = self.state.subscribe().wait_for(|state| !state.lines.is_empty()).await;
    }

    /// The oldest lines that fit in a message. They stay until they are [settled](Self::settle).
    pub fn peek(&self) -> Option<Batch> {
        let state = self.state.borrow();
        let mut room = MAX_MESSAGE;
        let fits = |line: &&String| room.checked_sub(line.len() + 1).map(|left| room = left).is_some();
        let lines: Vec<String> = state.lines.iter().take_while(fits).cloned().collect();
        let (end, dropped) = (state.first + lines.len(), state.first - state.settled);
        let notice =
            (dropped > 0).then(|| format!("({dropped} earlier changes were dropped: the backlog was full)"));
        (!lines.is_empty())
            .then(|| Batch { text: Vec::from_iter(notice.into_iter().chain(lines)).join("\n"), end })
    }

    pub fn settle(&self, batch: &Batch) {
        self.state.send_modify(|state| {
            state.lines.drain(..batch.end.saturating_sub(state.first));
            (state.first, state.settled) = (state.first.max(batch.end), batch.end);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_is_either_told_or_counted_even_when_dropped_in_flight() {
        let backlog = Backlog::new(NonZeroUsize::new(2).unwrap());
        backlog.push("a".into());
        let in_flight = backlog.peek().unwrap();
        ["b", "c", "d"].into_iter().for_each(|line| backlog.push(line.into()));
        backlog.settle(&in_flight);

        let batch = backlog.peek().unwrap();
        assert_eq!(batch.text, "(1 earlier changes were dropped: the backlog was full)\nc\nd");
        backlog.settle(&batch);
        assert!(backlog.peek().is_none());
    }

    #[test]
    fn a_long_backlog_is_split_between_messages() {
        let backlog = Backlog::new(NonZeroUsize::MAX);
        (0..100).for_each(|_| backlog.push("x".repeat(99)));
        let batches = std::iter::from_fn(|| backlog.peek().inspect(|batch| backlog.settle(batch)));
        assert_eq!(batches.map(|batch| batch.text.lines().count()).collect::<Vec<_>>(), [39, 39, 22]);
    }
}
