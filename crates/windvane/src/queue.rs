//! Which object runs next.
//!
//! An object is queued at most once, and never handed out while it is running: a wake-up that comes
//! meanwhile is remembered, and queues it when it finishes.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, histogram::Histogram};
use tokio::{sync::Notify, time::Instant};

use crate::{Clock, Key, cache::Revision};

/// One turn in this many goes to whatever has waited longest, so that no priority starves.
const FAIR_TURN: u64 = 10;

/// Earlier variants go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// The object itself was changed, or its author's timer is due.
    Urgent,
    /// A child or an input changed, or a retry is due.
    Normal,
    /// Start-up and periodic work.
    Background,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timer {
    pub due: Instant,
    pub priority: Priority,
}

pub(crate) struct Queue {
    state: Mutex<State>,
    changed: Notify,
    clock: Clock,
}

pub(crate) struct QueueMeter {
    pub adds: Counter,
    pub wait_time: Histogram,
    pub work_time: Histogram,
}

impl Default for QueueMeter {
    /// One that nobody reads.
    fn default() -> Self {
        Self { adds: Counter::default(), wait_time: Histogram::new([]), work_time: Histogram::new([]) }
    }
}

pub(crate) struct Load {
    pub waiting: usize,
    /// How long each running object has run.
    pub running: Vec<Duration>,
}

#[derive(Default)]
struct State {
    meter: QueueMeter,
    slots: HashMap<Key, Slot>,
    ready: BTreeMap<(Priority, Ticket), Key>,
    timers: BTreeMap<(Instant, Ticket), Key>,
    tickets: Ticket,
    turns: u64,
    holds_background: bool,
}

type Ticket = u64;

enum Slot {
    Sleeping(Timer, Ticket),
    Ready(Priority, Ticket, Instant),
    /// With the wake-ups that have come since it started, and the write behind each.
    Running(Vec<(Priority, Option<Revision>)>, Instant),
}

impl Queue {
    pub fn new(clock: Clock, meter: QueueMeter) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State { meter, ..State::default() }),
            changed: Notify::new(),
            clock,
        })
    }

    pub fn load(&self) -> Load {
        let state = self.state.lock();
        let age = |slot: &Slot| if let Slot::Running(_, since) = slot { Some(since.elapsed()) } else { None };
        Load { waiting: state.ready.len(), running: state.slots.values().filter_map(age).collect() }
    }

    pub fn wake(&self, key: &Key, priority: Priority, cause: Option<Revision>) {
        self.state.lock().wake(key, priority, cause);
        self.changed.notify_one();
    }

    /// While this is set, background work is not handed out.
    pub fn hold_background(&self, hold: bool) {
        self.state.lock().holds_background = hold;
        self.changed.notify_one();
    }

    /// Waits for an object to run. One task may wait at a time; cancelling it loses nothing.
    pub async fn next(&self) -> Key {
        self.until(State::take).await
    }

    /// Waits until [`Self::next`] would not.
    pub async fn has_work(&self) {
        self.until(|state| state.first()).await;
    }

    async fn until<T>(&self, find: impl Fn(&mut State) -> Option<T>) -> T {
        loop {
            let due = {
                let mut state = self.state.lock();
                state.fire_timers(self.clock.after(Duration::ZERO));
                if let Some(found) = find(&mut state) {
                    return found;
                }
                state.timers.first_key_value().map(|(&(due, _), _)| due)
            };
            tokio::select! {
                () = self.changed.notified() => {}
                () = self.clock.sleep_until(due.unwrap_or_else(|| self.clock.after(Duration::MAX))) => {}
            }
        }
    }

    /// Ends an object's turn. Wake-ups caused by the writes in `own` are its own echo, and dropped.
    pub fn finish(&self, key: &Key, own: &[Revision], timer: Option<Timer>) {
        let mut state = self.state.lock();
        let Some(Slot::Running(wakes, since)) = state.slots.remove(key) else { return };
        state.meter.work_time.observe(since.elapsed().as_secs_f64());
        let foreign = wakes.iter().filter(|(_, cause)| cause.is_none_or(|cause| !own.contains(&cause)));
        if let Some(&(priority, _)) = foreign.min_by_key(|(priority, _)| priority) {
            state.wake(key, priority, None);
        } else if let Some(timer) = timer {
            let ticket = state.ticket();
            state.timers.insert((timer.due, ticket), key.clone());
            state.slots.insert(key.clone(), Slot::Sleeping(timer, ticket));
        }
        self.changed.notify_one();
    }
}

impl State {
    fn wake(&mut self, key: &Key, mut priority: Priority, cause: Option<Revision>) {
        let mut queued_at = None;
        match self.slots.get_mut(key) {
            Some(Slot::Running(wakes, _)) => {
                if !wakes.contains(&(priority, cause)) {
                    wakes.push((priority, cause));
                }
                return;
            }
            Some(&mut Slot::Ready(queued, ..)) if queued <= priority => return,
            Some(&mut Slot::Ready(queued, ticket, since)) => {
                self.ready.remove(&(queued, ticket));
                queued_at = Some(since);
            }
            Some(&mut Slot::Sleeping(timer, ticket)) => {
                self.timers.remove(&(timer.due, ticket));
                // The timer is spent by this turn, so the turn must not come later than it would have.
                priority = priority.min(timer.priority);
            }
            None => {}
        }
        let ticket = self.ticket();
        self.ready.insert((priority, ticket), key.clone());
        self.meter.adds.inc_by(queued_at.is_none().into());
        self.slots.insert(key.clone(), Slot::Ready(priority, ticket, queued_at.unwrap_or_else(Instant::now)));
    }

    fn fire_timers(&mut self, now: Instant) {
        while let Some(timer) = self.timers.first_entry().filter(|timer| timer.key().0 <= now) {
            let key = timer.remove();
            self.wake(&key, Priority::Background, None);
        }
    }

    fn is_free(&self, priority: Priority) -> bool {
        !(self.holds_background && priority == Priority::Background)
    }

    fn first(&self) -> Option<(Priority, Ticket)> {
        self.ready.keys().next().copied().filter(|(priority, _)| self.is_free(*priority))
    }

    fn take(&mut self) -> Option<Key> {
        let mut place = self.first()?;
        self.turns += 1;
        if self.turns.is_multiple_of(FAIR_TURN) {
            let heads = [Priority::Normal, Priority::Background]
                .into_iter()
                .filter_map(|priority| self.ready.range((priority, 0)..).next().map(|(&place, _)| place));
            place = heads
                .filter(|(priority, _)| self.is_free(*priority))
                .chain([place])
                .min_by_key(|&(_, ticket)| ticket)?;
        }
        let key = self.ready.remove(&place)?;
        if let Some(Slot::Ready(.., since)) =
            self.slots.insert(key.clone(), Slot::Running(Vec::new(), Instant::now()))
        {
            self.meter.wait_time.observe(since.elapsed().as_secs_f64());
        }
        Some(key)
    }

    fn ticket(&mut self) -> Ticket {
        self.tickets += 1;
        self.tickets
    }
}

/// Runs one object again when something that it depends on changes.
#[derive(Clone)]
pub(crate) struct Waker {
    pub queue: Arc<Queue>,
    pub key: Key,
}

impl Waker {
    pub fn wake(&self, cause: Option<Revision>) {
        self.queue.wake(&self.key, Priority::Normal, cause);
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use futures::FutureExt;

    use super::{Priority::*, *};

    /// The names that are ready now, in order. Each is finished as it is taken.
    pub fn drain(queue: &Queue) -> Vec<String> {
        let take = || queue.next().now_or_never().inspect(|key| queue.finish(key, &[], None));
        std::iter::from_fn(take).map(|key| key.name().to_owned()).collect()
    }

    fn queue_of(wakes: &[(&str, Priority)]) -> Arc<Queue> {
        let queue = Queue::new(Clock::default(), QueueMeter::default());
        wakes.iter().for_each(|&(name, priority)| queue.wake(&name.into(), priority, None));
        queue
    }

    #[tokio::test]
    async fn urgent_work_goes_first_and_each_object_once() {
        let queue =
            queue_of(&[("a", Background), ("b", Background), ("c", Normal), ("b", Urgent), ("b", Normal)]);
        assert_eq!(drain(&queue), ["b", "c", "a"]);
    }

    #[tokio::test]
    async fn a_running_object_is_not_handed_out_again_until_it_finishes() {
        let queue = queue_of(&[("a", Normal)]);
        let key = queue.next().await;
        queue.wake(&key, Urgent, None);
        assert!(drain(&queue).is_empty());
        queue.finish(&key, &[], None);
        assert_eq!(drain(&queue), ["a"]);
    }

    #[tokio::test]
    async fn only_its_own_writes_are_taken_for_an_echo() {
        let (own, other) = (Revision::new("uid", 1), Revision::new("uid", 2));
        for (cause, runs) in [(own, 0), (other, 1)] {
            let queue = queue_of(&[("a", Normal)]);
            let key = queue.next().await;
            queue.wake(&key, Normal, Some(cause));
            queue.finish(&key, &[own], None);
            assert_eq!(drain(&queue).len(), runs);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_due_timer_overtakes_background_work() {
        let queue = queue_of(&[("timed", Normal)]);
        let due = Instant::now() + Duration::from_secs(60);
        queue.finish(&queue.next().await, &[], Some(Timer { due, priority: Urgent }));
        assert!(drain(&queue).is_empty());
        queue.wake(&"old".into(), Background, None);
        tokio::time::sleep_until(due).await;
        assert_eq!(drain(&queue), ["timed", "old"]);
    }

    #[tokio::test]
    async fn setting_the_clock_fires_the_timers_it_passes() {
        let clock = Clock::default();
        let queue = Queue::new(clock.clone(), QueueMeter::default());
        queue.wake(&"a".into(), Normal, None);
        let due = clock.after(Duration::from_secs(3600));
        queue.finish(&queue.next().await, &[], Some(Timer { due, priority: Urgent }));
        clock.advance(Duration::from_secs(1800));
        assert!(drain(&queue).is_empty());
        clock.advance(Duration::from_secs(1800));
        assert_eq!(drain(&queue), ["a"]);
    }

    #[tokio::test]
    async fn background_work_that_is_held_gets_no_turn() {
        let queue = queue_of(&[("old", Background)]);
        queue.hold_background(true);
        (0..20).for_each(|n| queue.wake(&n.to_string().into(), Normal, None));
        assert_eq!(drain(&queue).len(), 20);
        queue.hold_background(false);
        assert_eq!(drain(&queue), ["old"]);
    }

    #[tokio::test]
    async fn background_work_is_not_starved() {
        let queue = queue_of(&[("old", Background)]);
        (0..100).for_each(|n| queue.wake(&n.to_string().into(), Urgent, None));
        assert_eq!(drain(&queue).iter().position(|name| name == "old"), Some(FAIR_TURN as usize - 1));
    }
}
