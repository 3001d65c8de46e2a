//! A queue of rdma_cm events, with a descriptor that is readable while it has any.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{self, Errno, Result};

use super::Terms;
use crate::threads::lock;

#[derive(Debug)]
pub(crate) struct Event {
    pub(crate) id: u32,
    /// For a connection request, the listener.
    pub(crate) listener: Option<u32>,
    pub(crate) kind: u32,
    pub(crate) status: i32,
    pub(crate) terms: Terms,
}

impl Event {
    /// The identifier that the event is counted against, and moves with.
    pub(super) fn owner(&self) -> u32 {
        self.listener.unwrap_or(self.id)
    }
}

#[derive(Debug)]
pub(crate) struct Channel {
    signal: OwnedFd,
    events: Mutex<VecDeque<Event>>,
}

impl Channel {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let (signal, events) = (eventfd(0, EventfdFlags::CLOEXEC)?, Mutex::default());
        Ok(Arc::new(Self { signal, events }))
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.signal.as_raw_fd()
    }

    /// Waits for an event, unless the program has made the descriptor non-blocking.
    pub(crate) fn wait(&self) -> Result<()> {
        if fcntl_getfl(&self.signal)?.contains(OFlags::NONBLOCK) {
            return Err(Errno::AGAIN);
        }
        poll(&mut [PollFd::new(&self.signal, PollFlags::IN)], None).map(drop)
    }

    pub(super) fn push(&self, event: Event) {
        let mut events = lock(&self.events);
        events.push_back(event);
        // Valkey closes the descriptor itself as it shuts down.
        let _ = io::write(&self.signal, &1u64.to_ne_bytes());
    }

    /// Takes the first event that is wanted.
    pub(super) fn take(&self, is_wanted: impl FnMut(&Event) -> bool) -> Option<Event> {
        let mut events = lock(&self.events);
        let index = events.iter().position(is_wanted)?;
        if events.len() == 1 {
            io::read(&self.signal, &mut [0; 8]).expect("an event has raised the count");
        }
        events.remove(index)
    }
}
