//! The last byte of a write whose others are in the ring. It goes on the socket, to wake rdmux.
//!
//! Nothing may come between it and them, not even a write by a signal handler. Blocking signals would take two more
//! system calls. Instead such a handler sends the byte itself, and empties the message that the interrupted call is
//! about to send. `sendmmsg` shows whether that is still to do, since it records its result before any handler runs.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::time::Duration;
use std::{mem, ptr};

use libc::{MSG_NOSIGNAL, mmsghdr};
use rustix::io::Result;

use super::Upgraded;
use crate::spin::retry_briefly;
use crate::{clock, real};

/// How long another thread is given to send its last byte. It may have lost its processor.
const PATIENCE: Duration = Duration::from_secs(1);

/// The byte is owed while the ring of requests [is moving](rdmux_channel::State::is_moving).
pub(super) struct LastByte {
    byte: AtomicU8,
    /// The thread that owes it.
    thread: AtomicUsize,
    /// An `iovec`: the byte's address, and a length that a handler sets to zero.
    vector: [AtomicUsize; 2],
    message: UnsafeCell<mmsghdr>,
}

// SAFETY: The message points only to its neighbours, and is used only by the thread that holds the sender's lock.
unsafe impl Send for LastByte {}
// SAFETY: As above.
unsafe impl Sync for LastByte {}

impl Default for LastByte {
    fn default() -> Self {
        // SAFETY: It is all integers and pointers.
        unsafe { mem::zeroed() }
    }
}

impl LastByte {
    /// Call with the sender's lock held, before the other bytes are committed.
    pub(super) fn prepare(&self, byte: u8) {
        self.byte.store(byte, SeqCst);
        self.thread.store(this_thread(), SeqCst);
        self.vector[0].store(self.byte.as_ptr().expose_provenance(), SeqCst);
        self.vector[1].store(1, SeqCst);
        // SAFETY: A handler reads the message only while the byte is owed, which it is not yet.
        let message = unsafe { &mut *self.message.get() };
        message.msg_hdr.msg_iov = self.vector.as_ptr().cast_mut().cast();
        (message.msg_hdr.msg_iovlen, message.msg_len) = (1, 0);
    }

    /// Sends the byte, unless a handler has.
    pub(super) fn send(&self, upgraded: Upgraded<'_>, flags: c_int) -> Result<usize> {
        let (message, flags) = (self.message.get(), flags | MSG_NOSIGNAL);
        // SAFETY: The message has been prepared.
        let result = real::check(unsafe { real::sendmmsg(upgraded.fd, message, 1, flags) });
        upgraded.segment.requests().end_move();
        if self.is_revoked() { Ok(1) } else { result }
    }

    /// For a writer that could not get the sender's lock, and has ended the upgrade: lets an owed byte go first.
    pub(super) fn settle(&self, upgraded: Upgraded<'_>, flags: c_int) {
        let is_owed = || upgraded.segment.requests().state().is_moving;
        let start = clock::now();
        while is_owed() && self.thread.load(SeqCst) != this_thread() {
            if clock::since(start) > PATIENCE {
                return;
            }
            retry_briefly(|| (!is_owed()).then_some(()));
        }
        // SAFETY: The thread that uses the message is this one, and has been interrupted.
        let is_sent = || unsafe { (&raw const (*self.message.get()).msg_len).read_volatile() } > 0;
        if is_owed() && !is_sent() && !self.is_revoked() {
            let (byte, flags) = (self.byte.as_ptr().cast(), flags | MSG_NOSIGNAL);
            // SAFETY: The kernel reads that one byte.
            if unsafe { real::send(upgraded.fd, byte, 1, flags) } == 1 {
                self.vector[1].store(0, SeqCst);
            }
        }
    }

    fn is_revoked(&self) -> bool {
        self.vector[1].load(SeqCst) == 0
    }
}

fn this_thread() -> usize {
    thread_local! {
        static MARK: u8 = const { 0 };
    }
    MARK.with(|it| ptr::from_ref(it).addr())
}
