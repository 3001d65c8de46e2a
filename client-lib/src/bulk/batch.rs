//! A batch's requests and their outcomes, as its caller and the workers share them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rdmux_protocol::cluster::{Redirect, Refusals, slot_of};
use rdmux_transport::Owner;

use super::loan::{Loan, Source, Target};
use crate::{Address, Error};

/// What to do with one key.
#[derive(Debug)]
pub struct Request {
    key: Vec<u8>,
    action: Action,
}

#[derive(Debug)]
pub(super) enum Action {
    Get {
        room: Loan<Target>,
        is_exact: bool,
    },
    Set {
        value: Loan<Source>,
        seconds: Option<i64>,
    },
    Exists,
    Delete,
    Probe,
}

/// The outcome of a request that the server has carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// A value of this size is in the caller's memory.
    Value(usize),
    /// The value has this size, which does not suit the caller's memory. That is unchanged.
    WrongSize(usize),
    /// There is no such key.
    Missing,
    /// The key exists, or has been stored or deleted.
    Done,
}

/// Why a request has no answer.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The node that it was for.
    pub address: Address,
    /// What went wrong there.
    pub error: Error,
}

impl Request {
    /// Reads a value into the start of `room`. If `is_exact`, the value must fill it.
    pub fn get(key: Vec<u8>, room: Vec<Target>, is_exact: bool) -> Self {
        let room = Loan::of_targets(room);
        let action = Action::Get { room, is_exact };
        Self { key, action }
    }

    /// Stores the pieces as one value, for so many seconds or for ever.
    pub fn set(key: Vec<u8>, value: Vec<Source>, seconds: Option<i64>) -> Self {
        let value = Loan::of_sources(value);
        let action = Action::Set { value, seconds };
        Self { key, action }
    }

    /// Asks whether there is such a key.
    pub fn exists(key: Vec<u8>) -> Self {
        let action = Action::Exists;
        Self { key, action }
    }

    /// Removes a key.
    pub fn delete(key: Vec<u8>) -> Self {
        let action = Action::Delete;
        Self { key, action }
    }

    /// Opens a link, and finds out whether the server is a cluster. It must be alone in its batch.
    pub fn probe() -> Self {
        let (key, action) = (Vec::new(), Action::Probe);
        Self { key, action }
    }
}

/// The caller's handle on a batch. Dropping it cancels the batch.
#[derive(Debug)]
pub struct Batch {
    shared: Arc<Shared>,
    /// For each request, the one that is sent for it: itself, or a later store to the same key.
    stand_ins: Vec<usize>,
    owner: Owner,
}

#[derive(Debug)]
struct Shared {
    requests: Vec<Request>,
    outcomes: Vec<OnceLock<Result<Answer, Failure>>>,
    is_cancelled: AtomicBool,
    submitted_at: Instant,
}

type OnDone = Box<dyn FnOnce() + Send + Sync>;

/// A batch's tasks share this, so the batch is done when the last is dropped.
struct Progress {
    shared: Arc<Shared>,
    on_done: Option<OnDone>,
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(on_done) = self.on_done.take() {
            on_done();
        }
    }
}

impl Batch {
    pub(super) fn new(requests: Vec<Request>, on_done: OnDone) -> (Self, Vec<Task>) {
        let (mut last_stores, mut stand_ins) = (HashMap::new(), Vec::from_iter(0..requests.len()));
        for (index, request) in requests.iter().enumerate().rev() {
            if matches!(request.action, Action::Set { .. }) {
                stand_ins[index] = *last_stores.entry(&request.key).or_insert(index);
            }
        }
        let shared = Arc::new(Shared {
            outcomes: requests.iter().map(|_| OnceLock::new()).collect(),
            requests,
            is_cancelled: AtomicBool::new(false),
            submitted_at: Instant::now(),
        });
        let progress = Arc::new(Progress {
            shared: Arc::clone(&shared),
            on_done: Some(on_done),
        });
        let tasks = (0..stand_ins.len()).filter(|&index| stand_ins[index] == index);
        let tasks = tasks.map(|index| Task {
            progress: Arc::clone(&progress),
            index,
            refusals: None,
            importer: None,
        });
        let (tasks, owner) = (tasks.collect(), Owner::current());
        (
            Self {
                shared,
                stand_ins,
                owner,
            },
            tasks,
        )
    }

    /// Each request's key, and its outcome if it has one yet.
    pub fn outcomes(&self) -> impl Iterator<Item = (&[u8], Option<&Result<Answer, Failure>>)> {
        let Shared {
            requests, outcomes, ..
        } = &*self.shared;
        (self.stand_ins.iter()).map(|&index| (&requests[index].key[..], outcomes[index].get()))
    }

    /// Takes the caller's memory back, which is never touched once this has returned. A store that has been sent in
    /// full may still be carried out.
    pub fn cancel(&self) {
        // A forked child has no workers, and one of the parent's may have held a loan's lock.
        if !self.owner.is_current() {
            return;
        }
        self.shared.is_cancelled.store(true, Ordering::Relaxed);
        for request in &self.shared.requests {
            match &request.action {
                Action::Get { room, .. } => room.recall(),
                Action::Set { value, .. } => value.recall(),
                _ => {}
            }
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// A request that is on its way.
pub(super) struct Task {
    progress: Arc<Progress>,
    index: usize,
    /// Its redirects, and when the first came.
    refusals: Option<(Refusals, Instant)>,
    /// The node that an `ASK` has named.
    importer: Option<Address>,
}

impl Task {
    pub(super) fn key(&self) -> &[u8] {
        &self.progress.shared.requests[self.index].key
    }

    pub(super) fn slot(&self) -> u16 {
        slot_of(self.key())
    }

    pub(super) fn action(&self) -> &Action {
        &self.progress.shared.requests[self.index].action
    }

    /// The most bytes of value that it moves.
    pub(super) fn size(&self) -> usize {
        match self.action() {
            Action::Get { room, .. } => room.size(),
            Action::Set { value, .. } => value.size(),
            _ => 0,
        }
    }

    pub(super) fn importer(&self) -> Option<&Address> {
        self.importer.as_ref()
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.progress.shared.is_cancelled.load(Ordering::Relaxed)
    }

    pub(super) fn age(&self) -> Duration {
        self.progress.shared.submitted_at.elapsed()
    }

    /// Counts a redirect. Returns the pause before the next try, or `None` if there have been too many.
    pub(super) fn follow(
        &mut self,
        redirect: Redirect<'_>,
        importer: Option<Address>,
    ) -> Option<Duration> {
        self.importer = importer;
        let (refusals, since) =
            (self.refusals).get_or_insert_with(|| (Refusals::default(), Instant::now()));
        refusals.count(redirect, since.elapsed())
    }

    pub(super) fn finish(self, address: &Address, outcome: Result<Answer, Error>) {
        self.progress.shared.outcomes[self.index].get_or_init(|| {
            outcome.map_err(|error| Failure {
                address: address.clone(),
                error,
            })
        });
    }
}
