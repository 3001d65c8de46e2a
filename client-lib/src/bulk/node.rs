//! One server: its links, the tasks that wait for one, and the count of its workers.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::batch::Task;
use super::lock;
use crate::{Address, Config, Pool};

/// A run ends at this many bytes of values, or keys. So large values go on different links, and the server never holds
/// many replies for one.
const RUN_BYTES: usize = 1 << 20;
const RUN_KEYS: usize = 1024;

/// A worker ends once it has had nothing to do for this long. Its link stays open.
const WORKER_LIFE: Duration = Duration::from_secs(10);

pub(super) struct Node {
    address: Address,
    links: Pool,
    max_workers: usize,
    /// It had slots when it was first used. One that imports its first slot has none.
    was_primary: bool,
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    /// The waiting tasks, by batch. Batches take turns, so that a lookup does not wait for the whole of a large store.
    queue: VecDeque<VecDeque<Task>>,
    workers: usize,
    /// The workers that have no run.
    free_workers: usize,
    /// The router no longer has it.
    is_retired: bool,
}

impl Node {
    pub(super) fn new(config: Config, was_primary: bool) -> Self {
        Self {
            was_primary,
            address: config.address.clone(),
            max_workers: config.max_links.max(1),
            links: Pool::new(config),
            state: Mutex::default(),
            has_work: Condvar::new(),
        }
    }

    pub(super) fn address(&self) -> &Address {
        &self.address
    }

    pub(super) fn was_primary(&self) -> bool {
        self.was_primary
    }

    pub(super) fn links(&self) -> &Pool {
        &self.links
    }

    /// Queues tasks of one batch.
    pub(super) fn push(&self, tasks: Vec<Task>) {
        lock(&self.state).queue.push_back(tasks.into());
    }

    /// Wakes a worker if a task is waiting. Returns true if the caller must start a new one instead.
    pub(super) fn call_worker(&self) -> bool {
        let mut state = lock(&self.state);
        if state.queue.is_empty() {
            return false;
        } else if state.free_workers > 0 {
            drop(state);
            self.has_work.notify_one();
            return false;
        }
        let has_room = state.workers < self.max_workers;
        state.workers += usize::from(has_room);
        state.free_workers += usize::from(has_room);
        has_room
    }

    /// Notes that a new worker could not be started. Returns the tasks that nobody is left to serve.
    pub(super) fn forget_worker(&self) -> Vec<Vec<Task>> {
        let mut state = lock(&self.state);
        state.workers -= 1;
        state.free_workers -= 1;
        match state.workers {
            0 => state.queue.drain(..).map(Vec::from).collect(),
            _ => Vec::new(),
        }
    }

    /// Waits for a free worker's next run, which is not empty. Returns `None` if the worker is to end.
    pub(super) fn await_run(&self) -> Option<Vec<Task>> {
        let is_idle = |state: &mut State| state.queue.is_empty() && !state.is_retired;
        let waited = (self.has_work).wait_timeout_while(lock(&self.state), WORKER_LIFE, is_idle);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.free_workers -= 1;
        let Some(mut tasks) = state.queue.pop_front() else {
            state.workers -= 1;
            return None;
        };
        let (mut run, mut bytes) = (Vec::new(), 0);
        while bytes < RUN_BYTES
            && run.len() < RUN_KEYS
            && let Some(task) = tasks.pop_front()
        {
            bytes += task.size();
            run.push(task);
        }
        if !tasks.is_empty() {
            state.queue.push_back(tasks);
        }
        Some(run)
    }

    pub(super) fn note_free_worker(&self) {
        lock(&self.state).free_workers += 1;
    }

    /// Takes all the waiting tasks, by batch.
    pub(super) fn drain(&self) -> Vec<Vec<Task>> {
        lock(&self.state).queue.drain(..).map(Vec::from).collect()
    }

    /// Closes the idle links. The workers end once the waiting tasks have been served, and the other links with them.
    pub(super) fn retire(&self) {
        lock(&self.state).is_retired = true;
        self.has_work.notify_all();
        self.links.close_idle();
    }

    pub(super) fn is_retired(&self) -> bool {
        lock(&self.state).is_retired
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
