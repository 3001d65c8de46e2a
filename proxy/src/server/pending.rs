//! Connections to `--metrics` or a control socket that have yet to be served. They hold no thread, so idle ones cannot
//! keep others from being answered.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{io, thread};

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{RecvFlags, recv};

use super::listen::TOKEN;

/// How many may wait. Each newcomer beyond that replaces the one that has been idle longest.
const CAPACITY: usize = 128;

/// How long a caller has to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// A caller that has been connected for less than this is not taken for idle, since its request may be on its way.
const GRACE: Duration = Duration::from_millis(50);

/// A request this long is served, whole or not.
const MAX_REQUEST: usize = 16 << 10;

/// `T` is what serving a caller needs besides its socket.
#[derive(Debug)]
pub(super) struct PendingCallers<T> {
    /// The oldest is first.
    callers: VecDeque<Caller<T>>,
    is_whole_request: fn(&[u8]) -> bool,
}

#[derive(Debug)]
struct Caller<T> {
    socket: OwnedFd,
    tag: T,
    arrived_at: Instant,
}

impl<T> PendingCallers<T> {
    pub(super) fn new(is_whole_request: fn(&[u8]) -> bool) -> Self {
        Self {
            callers: VecDeque::new(),
            is_whole_request,
        }
    }

    /// Has the main loop woken when the caller sends anything.
    pub(super) fn admit(&mut self, socket: OwnedFd, tag: T, registry: &Registry) -> io::Result<()> {
        if self.callers.len() >= CAPACITY && !self.evict(Duration::ZERO) {
            dismiss(socket);
            return Ok(());
        }
        registry.register(
            &mut SourceFd(&socket.as_raw_fd()),
            TOKEN,
            Interest::READABLE,
        )?;
        self.callers.push_back(Caller {
            socket,
            tag,
            arrived_at: Instant::now(),
        });
        Ok(())
    }

    /// Closes an idle caller for the sake of its descriptor. Returns whether there was one.
    pub(super) fn make_room(&mut self) -> bool {
        self.evict(GRACE)
    }

    /// Takes out at most `limit` callers that can be served without waiting for them.
    pub(super) fn take_ready(&mut self, limit: usize) -> Vec<(OwnedFd, T)> {
        let mut ready = Vec::new();
        for caller in std::mem::take(&mut self.callers) {
            if ready.len() < limit && self.is_ready(&caller) {
                ready.push((caller.socket, caller.tag));
            } else if caller.arrived_at.elapsed() < REQUEST_TIMEOUT {
                self.callers.push_back(caller);
            } else {
                dismiss(caller.socket);
            }
        }
        ready
    }

    /// How soon [`take_ready`](Self::take_ready) has a caller to give up on.
    pub(super) fn timeout(&self) -> Option<Duration> {
        let oldest = self.callers.front()?;
        Some(REQUEST_TIMEOUT.saturating_sub(oldest.arrived_at.elapsed()))
    }

    fn evict(&mut self, least_age: Duration) -> bool {
        let is_idle = |it: &Caller<T>| it.arrived_at.elapsed() >= least_age && !self.is_ready(it);
        let found = self.callers.iter().position(is_idle);
        let evicted = found.and_then(|at| self.callers.remove(at));
        evicted.map(|it| dismiss(it.socket)).is_some()
    }

    /// Whether the caller can be served without waiting: its whole request has come, or it has closed.
    fn is_ready(&self, caller: &Caller<T>) -> bool {
        let (mut bytes, flags) = ([0; MAX_REQUEST], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        match recv(&caller.socket, &mut bytes, flags) {
            Ok((0 | MAX_REQUEST, _)) => true,
            Ok((length, _)) => (self.is_whole_request)(&bytes[..length]),
            Err(error) => error != Errno::AGAIN,
        }
    }
}

/// Closes a caller. One that has sent something may have sent a descriptor with it, whose own close can take as
/// long as the caller likes. So that is left to another thread.
fn dismiss(caller: OwnedFd) {
    if ioctl_fionread(&caller) != Ok(0) {
        let thread = thread::Builder::new().name("rdmux-dismiss".into());
        let _ = thread.spawn(move || drop(caller));
    }
}
