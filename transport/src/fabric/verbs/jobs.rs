//! The calls that make, change or destroy a device's objects. On a card each is a firmware command of up to a
//! millisecond, and a link needs about ten, so they run on other threads.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use mio::{Interest, Registry};
use rustix::event::{EventfdFlags, eventfd};

use super::objects::{CompletionQueue, Context};
use super::queue_pair::QueuePair;
use super::{Source, WorkId};
use crate::fabric::blocking_pool::BlockingPool;
use crate::{Error, socket};

/// How many links are being built at once. As many again may be being destroyed.
pub(super) const AT_ONCE: usize = 8;

/// What a job has done.
#[derive(Debug)]
pub(super) enum Done {
    /// It has opened the device that this link needs.
    Opened(WorkId, Result<Arc<Context>, Error>),
    /// It has made a completion queue of this capacity, for a link that found no room.
    Queue(WorkId, u32, Result<Arc<CompletionQueue>, Error>),
    Built(WorkId, Reservation, Result<QueuePair, Error>),
    Activated(WorkId, Result<(), Error>),
    Stopped(WorkId),
    Destroyed(Option<Reservation>),
}

/// A link's share of a completion queue.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reservation {
    /// The [`CompletionQueue::key`].
    pub(super) queue: usize,
    pub(super) entries: u32,
}

#[derive(Debug)]
pub(super) struct Jobs {
    /// There are two pools, so that a wave of closes does not delay an open.
    openers: BlockingPool,
    closers: BlockingPool,
    results: (Sender<Done>, Receiver<Done>),
    waker: Arc<OwnedFd>,
    /// How many results have yet to be taken, and how many of those are of closes.
    pending: usize,
    closing: usize,
}

impl Jobs {
    pub(super) fn new(registry: &Registry) -> Result<Self, Error> {
        let waker = eventfd(0, EventfdFlags::CLOEXEC).map_err(Error::at("create an eventfd"))?;
        socket::watch(
            registry,
            waker.as_fd(),
            Source::Jobs.token(),
            Interest::READABLE,
        )?;
        Ok(Self {
            openers: BlockingPool::new("rdma-open", AT_ONCE),
            closers: BlockingPool::new("rdma-close", AT_ONCE),
            results: mpsc::channel(),
            waker: Arc::new(waker),
            pending: 0,
            closing: 0,
        })
    }

    pub(super) fn run(&mut self, job: impl FnOnce() -> Done + Send + 'static) {
        let job = self.reported(job);
        self.openers.add(job);
    }

    pub(super) fn destroy(
        &mut self,
        object: impl Send + 'static,
        reservation: Option<Reservation>,
    ) {
        self.closing += 1;
        let job = self.reported(move || {
            drop(object);
            Done::Destroyed(reservation)
        });
        self.closers.add(job);
    }

    fn reported<J: FnOnce() -> Done + Send>(&mut self, job: J) -> impl FnOnce() + Send + use<J> {
        self.pending += 1;
        let (results, waker) = (self.results.0.clone(), Arc::clone(&self.waker));
        move || {
            // The receiver waits for every job before it goes, and no count of jobs fills an eventfd.
            let _ = results.send(job());
            let _ = rustix::io::write(&waker, &1u64.to_ne_bytes());
        }
    }

    pub(super) fn poll(&mut self) -> Option<Done> {
        let done = self.results.1.try_recv().ok()?;
        self.pending -= 1;
        self.closing -= usize::from(matches!(done, Done::Destroyed(_)));
        Some(done)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.pending == 0
    }

    /// Whether locked memory is about to be freed.
    pub(super) fn is_closing(&self) -> bool {
        self.closing > 0
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        self.openers.wait_for_all();
        self.closers.wait_for_all();
    }
}
