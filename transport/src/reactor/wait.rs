//! Waiting: spin briefly while traffic flows, and sleep when it stops.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use mio::{Registry, Token};

use super::dial::TCP_CHECK;
use super::spin::{Polling, Spinner};
use super::{Event, Io, Reactor, State, StreamId, upgrades};
use crate::Error;
use crate::fabric::{self, Kind};

const WAKER: Token = Token(usize::MAX << fabric::TOKEN_BITS);

/// How many events one call to epoll may return.
const MAX_EVENTS: usize = 1024;

/// While there is no socket to watch, a spin looks at descriptors only this often.
const DESCRIPTOR_INTERVAL: Duration = Duration::from_micros(500);

#[derive(Debug)]
pub(super) struct Waiter {
    poll: mio::Poll,
    events: Option<mio::Events>,
    pub(super) waker: Waker,
    spinner: Spinner,
    /// When epoll was last called.
    polled_at: Instant,
    /// Whether any socket has ever had an event.
    has_sockets: bool,
    /// Whether the fabrics are armed, and nothing has been done since.
    pub(super) is_parked: bool,
}

/// Makes a [`Reactor::poll`] return, from any thread.
#[derive(Clone, Debug)]
pub struct Waker(Arc<(mio::Waker, AtomicBool)>);

impl Waker {
    /// Makes the current or the next poll return. Repeated calls cost one system call.
    pub fn wake(&self) {
        let (waker, is_woken) = &*self.0;
        if !is_woken.swap(true, Ordering::AcqRel) {
            // Writing to an eventfd that we own cannot fail.
            let _ = waker.wake();
        }
    }

    fn take(&self) -> bool {
        let is_woken = &self.0.1;
        is_woken.load(Ordering::Relaxed) && is_woken.swap(false, Ordering::AcqRel)
    }
}

impl Waiter {
    pub(super) fn new() -> io::Result<Self> {
        let poll = mio::Poll::new()?;
        let waker = mio::Waker::new(poll.registry(), WAKER)?;
        Ok(Self {
            poll,
            events: Some(mio::Events::with_capacity(MAX_EVENTS)),
            waker: Waker(Arc::new((waker, AtomicBool::new(false)))),
            spinner: Spinner::new(Polling::default()),
            polled_at: Instant::now(),
            has_sockets: false,
            is_parked: false,
        })
    }

    pub(super) fn registry(&self) -> &Registry {
        self.poll.registry()
    }
}

impl AsFd for Reactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.waiter.registry().as_fd()
    }
}

impl Reactor {
    /// Flushes, then waits until a stream is worth trying, the [`Waker`] is used, `timeout`
    /// passes, or the last stream has been freed. It replaces the contents of `events`.
    pub fn poll(&mut self, events: &mut Vec<Event>, timeout: Option<Duration>) -> io::Result<()> {
        events.clear();
        self.now = Instant::now();
        let deadline = timeout.and_then(|timeout| self.now.checked_add(timeout));
        let had_streams = !self.is_empty();
        self.waiter.spinner.begin(self.now);
        loop {
            self.flush_links();
            self.upgrades.poll(&mut self.slots, false);
            let is_spinning = self.waiter.spinner.is_spinning(self.now);
            let has_time = deadline.is_none_or(|deadline| self.now < deadline);
            let has_emptied = had_streams && self.is_empty();
            if !is_spinning && has_time && !has_emptied && self.prepare_to_sleep() {
                self.poll_descriptors(self.sleep_limit(deadline))?;
            } else if self.waiter.has_sockets
                || !is_spinning
                || !has_time
                || self.now > self.waiter.polled_at + DESCRIPTOR_INTERVAL
            {
                self.poll_descriptors(Some(Duration::ZERO))?;
            } else {
                self.now = Instant::now();
            }
            self.upgrades.resume(&mut self.slots);
            for &kind in Kind::ALL {
                self.fabrics.get(kind).poll(&mut self.fabric_events);
            }
            // A peer that has filled its window is waiting for the next, and Valkey spins meanwhile.
            if self.handle_fabric_events() {
                self.flush_links();
            }
            self.handle_timers();
            self.upgrades.sweep(&mut self.slots, self.now);

            let is_woken = self.waiter.waker.take();
            while is_woken && let Some((ids, found)) = self.resolver.poll() {
                for id in ids {
                    self.handle_resolved(id, found.clone());
                }
            }
            self.advance_admissions();
            self.collect_ready(events);
            self.advance_encryption(events);
            let is_over = deadline.is_some_and(|deadline| self.now >= deadline);
            if !events.is_empty() || is_woken || is_over || had_streams && self.is_empty() {
                let has_links = self.statistics.work_requests > 0 || self.upgrades.are_awake();
                self.waiter.spinner.end(events.len(), has_links, self.now);
                return Ok(());
            }
            if is_spinning {
                self.waiter.spinner.pause();
            }
        }
    }

    /// For running inside another event loop, after a poll with no timeout. It flushes, and arranges
    /// for the reactor's descriptor to become readable at the next event. Returns when to poll again
    /// even if it does not, which may be now.
    pub fn park(&mut self) -> Option<Instant> {
        self.flush_links();
        self.waiter.is_parked = self.prepare_to_sleep();
        match self.waiter.is_parked {
            true => self.next_timer(),
            false => Some(self.now),
        }
    }

    /// Whether something has been done since [`park`](Self::park) that calls for another poll.
    pub fn needs_poll(&self) -> bool {
        !self.waiter.is_parked || !self.dirty.is_empty()
    }

    /// A handle with which other threads interrupt [`poll`](Self::poll).
    pub fn waker(&self) -> Waker {
        self.waiter.waker.clone()
    }

    /// Sets how [`poll`](Self::poll) waits.
    pub fn set_polling(&mut self, polling: Polling) {
        self.waiter.spinner = Spinner::new(polling);
    }

    /// Arms the fabrics, and says whether nothing at all is left to do.
    fn prepare_to_sleep(&mut self) -> bool {
        if self.slots.has_ready() || !self.fabric_events.is_empty() {
            return false;
        }
        for &kind in Kind::ALL {
            self.fabrics.get(kind).arm(&mut self.fabric_events);
        }
        self.upgrades
            .poll(&mut self.slots, self.fabric_events.is_empty());
        self.fabric_events.is_empty() && !self.slots.has_ready()
    }

    fn next_timer(&self) -> Option<Instant> {
        let timer = self.timers.earliest();
        [
            timer,
            self.upgrades.next_timer(),
            self.encryption.next_timer(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    fn sleep_limit(&self, deadline: Option<Instant>) -> Option<Duration> {
        let until = self.next_timer().into_iter().chain(deadline).min()?;
        Some(until.saturating_duration_since(self.now))
    }

    fn poll_descriptors(&mut self, wait: Option<Duration>) -> io::Result<()> {
        let mut events =
            (self.waiter.events.take()).unwrap_or_else(|| mio::Events::with_capacity(MAX_EVENTS));
        match self.waiter.poll.poll(&mut events, wait) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => self.now = Instant::now(),
        }
        self.waiter.polled_at = self.now;
        for event in &events {
            if let Some(kind) = Kind::of(event.token()) {
                let registry = self.waiter.poll.registry();
                (self.fabrics.get(kind)).handle_ready(event, registry, &mut self.fabric_events);
            } else {
                self.handle_socket_event(event);
            }
        }
        self.waiter.events = Some(events);
        Ok(())
    }

    fn handle_socket_event(&mut self, event: &mio::event::Event) {
        let Some(slot) = self.slots.at_index(fabric::key(event.token())) else {
            return;
        };
        let id = slot.id;
        match &mut slot.io {
            Io::Socket(socket) => socket.handle_event(event),
            Io::Upgraded(listed) => listed.stream.socket.handle_event(event),
            _ => return,
        }
        self.waiter.has_sockets = true;
        upgrades::flush(slot);
        let Io::Socket(socket) = &mut slot.io else {
            return self.requeue(id);
        };
        match slot.state {
            State::Connecting(_) => match socket.is_connected() {
                Ok(true) => self.open(id),
                Ok(false) => {}
                Err(error) => self.fail_attempt(id, error),
            },
            State::Closing(_) if socket.discard_input() => self.abort(id),
            _ => self.requeue(id),
        }
    }

    fn handle_timers(&mut self) {
        while let Some(id) = self.timers.first_due(self.now) {
            self.set_timer(id, None);
            self.handle_timeout(id);
        }
    }

    fn handle_timeout(&mut self, id: StreamId) {
        let slot = &mut self.slots[id];
        match (&slot.state, &slot.io) {
            (State::Connecting(_), _) => self.handle_dial_timeout(id),
            (State::Closing(deadline), _) if *deadline <= self.now => self.abort(id),
            (_, Io::Socket(socket)) if socket.is_cut_off() => {
                let reason = "the peer's host stopped answering. Check the network and that host";
                slot.io = Io::Lost(Box::new(Error::LinkLost(reason.into())));
                self.requeue(id);
            }
            (_, Io::Socket(_)) => self.set_timer(id, Some(self.now + TCP_CHECK)),
            _ => self.mark_dirty(id),
        }
    }

    fn collect_ready(&mut self, events: &mut Vec<Event>) {
        self.slots.drain_ready(|slot| {
            let (stream, tag) = (slot.id, slot.tag);
            if slot.tls.is_some() && matches!(slot.state, State::Open) {
                self.encryption.note_ready(stream);
            } else if !matches!(slot.state, State::Closing(_) | State::Parked) {
                events.push(Event { stream, tag });
            }
        });
    }
}
