//! A connection that the program has made, from its `connect` until it is known not to lead to rdmux.

mod receive;
mod send;
pub(crate) mod socket;

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rdmux_channel::{Reader, Recipient, Segment, State};
use rustix::net::{SocketType, sockopt};

pub(crate) use receive::Receiver;
pub(crate) use send::Sender;

use crate::wait::Phase;
use crate::{spin, verbose};

/// How long a verbose library waits to hear whether its offer was taken.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Connection {
    fd: c_int,
    /// The kernel's name for the socket, which is never used again.
    cookie: u64,
    is_marked: AtomicBool,
    is_tcp: bool,
    segment: OnceLock<Segment>,
    /// No offer is to be made, either because one has been, or because the library may have missed
    /// some bytes.
    is_decided: AtomicBool,
    pub(crate) receiver: Receiver,
    pub(crate) sender: Sender,
}

/// An upgraded connection, or one that has been offered a segment.
#[derive(Clone, Copy)]
pub(crate) struct Upgraded<'a> {
    pub(crate) fd: c_int,
    pub(crate) segment: &'a Segment,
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
            cookie: sockopt::socket_cookie(borrow(fd)).ok()?,
            is_marked: AtomicBool::new(false),
            is_tcp,
            segment: OnceLock::new(),
            is_decided: AtomicBool::new(false),
            receiver: Receiver::default(),
            sender: Sender::default(),
        })
    }

    pub(crate) fn fd(&self) -> c_int {
        self.fd
    }

    /// Whether its descriptor is still that socket. Some programs, such as Node, close by a raw system call, and
    /// the number may since have gone to a file whose bytes must not reach a ring.
    pub(crate) fn is_open(&self) -> bool {
        self.is_marked.load(Ordering::Relaxed) && socket::is_marked(self.fd)
            || sockopt::socket_cookie(borrow(self.fd)) == Ok(self.cookie)
    }

    pub(crate) fn upgraded(&self) -> Option<Upgraded<'_>> {
        self.segment.get().map(|segment| Upgraded {
            fd: self.fd,
            segment,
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
    /// accepted the connection and that the library sees the program's reads. It does not wait.
    pub(crate) fn offer(&self) {
        if self.is_decided.swap(true, Ordering::SeqCst) {
            return;
        }
        match self.try_offer() {
            Ok(()) => verbose::say(self.fd, "upgraded to shared memory"),
            Err(error) => verbose::say(self.fd, format_args!("not upgraded: {error}")),
        }
    }

    fn try_offer(&self) -> io::Result<()> {
        let recipient = Recipient::find(borrow(self.fd))?;
        if socket::has_unusual_option(self.fd) {
            return Err(io::Error::other(socket::UNUSUAL_OPTION));
        }
        spin::count_processors();
        let (segment, file) = Segment::create()?;
        segment.set_uses_nagle(sockopt::tcp_nodelay(borrow(self.fd)) == Ok(false));
        let segment = self.segment.get_or_init(|| segment);
        self.sender.adopt(segment);
        recipient
            .offer(file.as_fd())
            .inspect_err(|_| segment.end())?;
        self.is_marked
            .store(socket::mark(self.fd), Ordering::Relaxed);
        if verbose::is_on() {
            recipient.await_answer(ANSWER_TIMEOUT)
        } else {
            Ok(())
        }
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
        self.unmark();
        if let Some(segment) = self
            .segment
            .get()
            .filter(|it| !it.requests().state().is_ended)
        {
            segment.end();
            verbose::say(self.fd, format_args!("back on its socket: {reason}"));
        }
    }

    /// Removes the socket's [mark](socket::mark). Call this only while the connection is open,
    /// since the descriptor may otherwise be another file's.
    fn unmark(&self) {
        if self.is_marked.swap(false, Ordering::Relaxed) {
            socket::unmark(self.fd);
        }
    }

    /// Whether the library has nothing more to do for it.
    pub(crate) fn is_finished(&self) -> bool {
        match self.segment.get().map(|it| it.replies().state()) {
            Some(replies) => replies.is_ended && replies.is_empty() && !replies.is_moving,
            None => self.is_decided.load(Ordering::SeqCst),
        }
    }
}

impl Upgraded<'_> {
    /// Whether rdmux has taken the offer, and the upgrade has not ended.
    pub(crate) fn is_live(self) -> bool {
        let requests = self.segment.requests().state();
        requests.reader != Reader::Away && !requests.is_ended
    }
}
