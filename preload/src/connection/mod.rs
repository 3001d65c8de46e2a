//! A connection that the program has made, from its `connect` until it is known not to lead to rdmux.

mod identity;
mod last_byte;
mod receive;
mod send;
pub(crate) mod socket;

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::time::Duration;

use rdmux_channel::{Reader, Recipient, Segment, State};
use rustix::io::Errno;
use rustix::net::{SocketType, sockopt};

use identity::Identity;
pub(crate) use identity::note_opening;
pub(crate) use receive::Receiver;
pub(crate) use send::Sender;

use crate::wait::Phase;
use crate::{clock, host, seccomp, spin, verbose};

/// How long the library waits for the answer to its offer. rdmux has just replied, so it seldom takes a millisecond.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) struct Connection {
    fd: c_int,
    pub(crate) identity: Identity,
    is_tcp: bool,
    segment: OnceLock<Segment>,
    has_offered: AtomicBool,
    /// It will get no segment that it does not have, either because the offer is over, or because the
    /// library may have missed some bytes.
    is_decided: AtomicBool,
    held_error: HeldError,
    pub(crate) receiver: Receiver,
    pub(crate) sender: Sender,
}

/// An upgraded connection, or one that has been offered a segment.
#[derive(Clone, Copy)]
pub(crate) struct Upgraded<'a> {
    pub(crate) fd: c_int,
    pub(crate) segment: &'a Segment,
    held_error: &'a HeldError,
}

/// The error that ended a connection, if the library met it in a call that had moved some bytes already. The kernel
/// reports such an error only once, and would have kept it for the next call.
#[derive(Default)]
struct HeldError(AtomicI32);

impl HeldError {
    fn hold(&self, error: Errno) {
        if ![Errno::AGAIN, Errno::INTR, Errno::FAULT, Errno::PIPE].contains(&error) {
            self.0.store(error.raw_os_error(), Ordering::Relaxed);
        }
    }

    fn is_held(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0
    }

    fn take(&self) -> Option<Errno> {
        let error = self.is_held().then(|| self.0.swap(0, Ordering::Relaxed));
        error.filter(|&it| it != 0).map(Errno::from_raw_os_error)
    }
}

pub(crate) fn borrow(fd: c_int) -> BorrowedFd<'static> {
    // SAFETY: The program has passed it to the call that is under way. If it is not open, the kernel says so.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

impl Connection {
    /// Returns `None` unless `fd` is a stream socket.
    pub(crate) fn new(fd: c_int, is_tcp: bool) -> Option<Self> {
        (sockopt::socket_type(borrow(fd)) == Ok(SocketType::STREAM)).then_some(())?;
        Some(Self {
            fd,
            identity: Identity::of(fd)?,
            is_tcp,
            segment: OnceLock::new(),
            has_offered: AtomicBool::new(false),
            is_decided: AtomicBool::new(false),
            held_error: HeldError::default(),
            receiver: Receiver::default(),
            sender: Sender::default(),
        })
    }

    pub(crate) fn fd(&self) -> c_int {
        self.fd
    }

    /// Whether its descriptor is still that socket.
    pub(crate) fn is_open(&self) -> bool {
        self.identity.check()
    }

    /// As `is_open`, before a read. Trust goes only as far as the replies that are in the ring already.
    pub(crate) fn may_read(&self) -> bool {
        self.identity.note_use();
        self.identity.is_trusted() && self.readable().is_some() || self.is_open()
    }

    pub(crate) fn upgraded(&self) -> Option<Upgraded<'_>> {
        self.segment.get().map(|segment| Upgraded {
            fd: self.fd,
            segment,
            held_error: &self.held_error,
        })
    }

    /// The state of its ring of replies, if the next bytes are there.
    pub(crate) fn readable(&self) -> Option<State> {
        self.receiver.next_in_ring(self.upgraded()?, 0)
    }

    /// Tells rdmux how a wait will learn of replies. Returns whether that is by polling the ring.
    pub(crate) fn enter_phase(&self, phase: Phase) -> bool {
        self.upgraded().is_some_and(|upgraded| {
            match phase {
                Phase::Start => drop(self.receiver.start_polling(upgraded)),
                Phase::Sleep => drop(self.receiver.stop_polling(upgraded)),
                Phase::Check | Phase::Spin => {}
            }
            upgraded.segment.replies().state().reader == Reader::Polling
        })
    }

    /// Offers rdmux a segment, once. It is called when the first bytes have come, which shows that the peer has
    /// accepted the connection and that the library sees the program's reads.
    pub(crate) fn offer(&self) {
        if self.is_decided.load(Ordering::SeqCst) || self.has_offered.swap(true, Ordering::SeqCst) {
            return;
        }
        if host::may_call() && seccomp::has_new_filter() {
            host::prepare_for_filter();
        }
        let result = self.try_offer();
        if self.is_decided.swap(true, Ordering::SeqCst) {
            // Meanwhile another thread has done what the library cannot follow, and has said so.
            self.segment.get().inspect(|it| it.end());
            return;
        }
        match result {
            Ok(()) => verbose::say(self.fd, "upgraded to shared memory"),
            Err(error) => verbose::say(self.fd, format_args!("not upgraded: {error}")),
        }
    }

    fn try_offer(&self) -> io::Result<()> {
        if !host::may_follow() {
            return Err(io::Error::other("the program has confined itself"));
        }
        let recipient = Recipient::find(borrow(self.fd))?;
        if socket::has_unusual_option(self.fd) {
            return Err(io::Error::other(socket::UNUSUAL_OPTION));
        }
        spin::count_processors();
        let (segment, file) = Segment::create()?;
        segment.set_uses_nagle(sockopt::tcp_nodelay(borrow(self.fd)) == Ok(false));
        let start = clock::now();
        let time_left = || ANSWER_TIMEOUT.saturating_sub(clock::since(start));
        (recipient.offer(file.as_fd(), time_left)).inspect_err(|_| segment.end())?;
        self.sender.adopt(self.segment.get_or_init(|| segment));
        Ok(())
    }

    /// Keeps a connection on its socket, if it has yet to be upgraded.
    pub(crate) fn skip_upgrade(&self, reason: &str) {
        if !self.is_decided.swap(true, Ordering::SeqCst) {
            verbose::say(self.fd, format_args!("not upgraded: {reason}"));
        }
    }

    /// Sends it back to its socket, since the program is about to use that in a way that the library cannot follow.
    pub(crate) fn end(&self, reason: &str) {
        self.sender.forbid_ring();
        self.skip_upgrade(reason);
        if let Some(segment) = self
            .segment
            .get()
            .filter(|it| !it.requests().state().is_ended)
        {
            segment.end();
            verbose::say(self.fd, format_args!("back on its socket: {reason}"));
        }
    }

    /// Whether the library has nothing more to do for it.
    pub(crate) fn is_finished(&self) -> bool {
        match self.segment.get().map(|it| it.replies().state()) {
            Some(replies) => {
                replies.is_ended
                    && replies.is_empty()
                    && !replies.is_moving
                    && !self.held_error.is_held()
            }
            None => self.is_decided.load(Ordering::SeqCst),
        }
    }
}

impl Upgraded<'_> {
    /// The result of a call that has moved `done` bytes besides those of a system call, which gave `result`.
    fn after(self, done: usize, result: rustix::io::Result<usize>) -> rustix::io::Result<usize> {
        match result {
            Err(error) if done > 0 => {
                self.held_error.hold(error);
                Ok(done)
            }
            result => result.map(|count| done + count),
        }
    }

    /// Whether rdmux has taken the offer, and the upgrade has not ended.
    pub(crate) fn is_live(self) -> bool {
        let requests = self.segment.requests().state();
        requests.reader != Reader::Away && !requests.is_ended
    }
}
