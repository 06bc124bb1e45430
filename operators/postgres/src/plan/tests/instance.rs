//! The model of one instance: its volume, its pod and its agent. The agent's choices are made by the real `decide`.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    agent::decide::{self, Data, Duty, Progress},
    ledger::{Holder, Ledger, Quorum, Seat},
    plan::{State, Task},
};

#[derive(Clone, Default)]
pub struct Instance {
    pub seat: Seat,
    pub life: u32,
    pub term: Option<u32>,
    /// Each record is a number that no other has.
    pub wal: Vec<u32>,
    pub is_replica: bool,
    pub is_shut_down_cleanly: bool,
    pub ledger: Option<Ledger>,
    pub needs_lease: bool,
    /// An order or a task that has come, and is not yet carried out.
    pub order: Option<(Ledger, bool)>,
    pub task: Option<Task>,
    /// As a primary: how far each replica is known to have flushed, and where its WAL ended when `required` came.
    pub flushed: BTreeMap<Holder, usize>,
    pub mark: usize,
    /// As a primary: what its lease rests on.
    pub renewal: Option<(u32, Duration)>,
    pub replies: BTreeMap<Holder, Duration>,
    pub last_attached: Duration,
    pub is_down: bool,
    /// It is cut off from the operator.
    pub is_unseen: bool,
    /// It is cut off from the other instances.
    pub is_cut: bool,
    /// Its replay is paused and its stream has broken, which leaves its data sound.
    pub is_paused: bool,
    /// The primary has removed WAL that it needs.
    pub has_gap: bool,
    pub is_short_of_room: bool,
    /// Its next copy or rewind fails.
    pub fails_next_task: bool,
    pub is_outdated: bool,
    pub is_unwelcome: bool,
    pub has_pod: bool,
    pub is_ending: bool,
}

impl Instance {
    pub fn holder(&self) -> Holder {
        Holder { seat: self.seat, life: self.life }
    }

    pub fn data(&self) -> Data {
        let is_running = self.term.is_some() && self.is_replica;
        Data {
            holder: self.holder(),
            term: self.term,
            is_replica: self.is_replica,
            has_files: true,
            is_running,
        }
    }

    pub fn state(&self) -> State {
        match self.ledger.as_ref().map_or(Duty::Rest, |ledger| decide::duty(ledger, &self.data())) {
            Duty::Rest => State::Stopped,
            Duty::Lead => State::Leading,
            Duty::Follow => State::Following,
            Duty::Detach => State::Detached,
        }
    }

    pub fn leads(&self) -> bool {
        !self.is_down && self.state() == State::Leading
    }

    pub fn takes_writes(&self, now: Duration) -> bool {
        let Some(ledger) = self.ledger.as_ref().filter(|_| self.leads() && !self.is_replica) else {
            return false;
        };
        !self.needs_lease
            || decide::lease_end(ledger, self.renewal, self.replies.clone()).is_some_and(|end| now <= end)
    }

    pub fn can_stream(&self) -> bool {
        self.state() == State::Following && !self.is_paused && !self.has_gap
    }

    pub fn is_stalled(&self) -> bool {
        let is_still = self.state() == State::Following && !self.can_stream();
        decide::is_stalled(&Progress {
            still_for: Some(if is_still { Duration::from_secs(3600) } else { Duration::ZERO }),
            accepts_connections: true,
            is_waiting_for_wal: !self.is_paused,
            ..Progress::default()
        })
    }

    pub fn required(&self) -> Quorum {
        self.ledger.clone().unwrap_or_default().required
    }

    /// Whether a commit that ends at `end` has the acknowledgements that it waits for.
    pub fn reaches(&self, end: usize) -> bool {
        let Quorum { members, acks } = self.required();
        members.iter().filter(|member| self.flushed.get(member).is_some_and(|at| *at >= end)).count() >= acks
    }

    /// Its processes end, and it forgets what was only in memory.
    pub fn stop(&mut self) {
        self.is_down = true;
        self.order = None;
        self.task = None;
        self.renewal = None;
        self.flushed.clear();
        self.replies.clear();
    }
}
