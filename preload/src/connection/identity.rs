//! Whether a descriptor is still the socket that the program connected.
//!
//! A program may close a descriptor by an instruction of its own, and the number may then go to another file. Only the
//! kernel can tell, and it is asked before every write to a ring. It is not asked about a descriptor that is *trusted*:
//! an epoll has just reported it, and the library has seen nothing opened since the kernel was last asked.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::net::sockopt::socket_cookie;

use super::borrow;
use crate::host;

/// Counts the calls that may have given a descriptor's number to a new file.
static OPENINGS: AtomicU64 = AtomicU64::new(1);

/// Call after such a call.
pub(crate) fn note_opening() {
    OPENINGS.fetch_add(1, Release);
}

pub(crate) struct Identity {
    fd: c_int,
    /// The kernel's name for the socket, which is never used again.
    cookie: u64,
    /// What [`OPENINGS`] was when the kernel last vouched for the descriptor, or zero.
    vouched_at: AtomicU64,
    /// An epoll's latest wait has reported it.
    is_reported: AtomicBool,
    /// The program has read it or written to it since it was last reported.
    is_used: AtomicBool,
}

impl Identity {
    pub(super) fn of(fd: c_int) -> Option<Self> {
        Some(Self {
            fd,
            cookie: socket_cookie(borrow(fd)).ok()?,
            vouched_at: AtomicU64::new(0),
            is_reported: AtomicBool::new(false),
            is_used: AtomicBool::new(false),
        })
    }

    /// Asks the kernel. Once the library has withdrawn it cannot, but then puts nothing in a ring.
    pub(super) fn check(&self) -> bool {
        !host::may_tend() || self.check_by(|| socket_cookie(borrow(self.fd)) == Ok(self.cookie))
    }

    /// As `check`, by another question whose answer proves as much.
    pub(super) fn check_by(&self, ask: impl FnOnce() -> bool) -> bool {
        let (openings, is_same) = (OPENINGS.load(Acquire), ask());
        self.vouched_at
            .store(if is_same { openings } else { 0 }, Relaxed);
        is_same
    }

    fn is_vouched(&self) -> bool {
        self.vouched_at.load(Relaxed) == OPENINGS.load(Acquire)
    }

    pub(crate) fn is_trusted(&self) -> bool {
        self.is_reported.load(Relaxed) && self.is_vouched()
    }

    pub(super) fn note_use(&self) {
        self.is_used.store(true, Relaxed);
    }

    /// Call as an epoll reports it. Returns whether it may be taken to be open. A close removes the kernel's
    /// registration, so the kernel is asked whenever the program has ignored the last report.
    pub(crate) fn report(&self) -> bool {
        let is_open = self.is_used.load(Relaxed) && self.is_vouched() || self.check();
        self.is_used.store(false, Relaxed);
        self.is_reported.store(is_open, Relaxed);
        is_open
    }

    /// Call as that epoll's next wait begins.
    pub(crate) fn end_report(&self) {
        self.is_reported.store(false, Relaxed);
    }
}
