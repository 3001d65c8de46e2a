//! The program's requests. They go in the ring while rdmux reads it, and otherwise on the socket, behind the ring's.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use rdmux_channel::span::{self, Source, Target};
use rdmux_channel::{Reader, Ring, Segment, WORTH_SPLITTING};
use rustix::io::Result;

use super::last_byte::LastByte;
use super::{Connection, Upgraded, socket};
use crate::spin::{Spin, retry_briefly};
use crate::{descriptors, real};

/// When requests have been unread for this long, later ones go on the socket. If rdmux has been killed, that is how a
/// program that only writes finds out.
const MAX_UNREAD_TIME: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(crate) struct Sender {
    /// The lock is held during a send. Its value is when the ring last stopped being empty.
    lock: Mutex<Option<Duration>>,
    /// How many bytes the library has seen go on the socket.
    sent: AtomicU64,
    /// Something else may write to the socket at any time, so the ring must not be used.
    is_ring_forbidden: AtomicBool,
    last_byte: LastByte,
}

impl Sender {
    /// The flags that mean the same for a ring as for a socket.
    pub(crate) const FLAGS: c_int =
        libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_MORE | libc::MSG_EOR;

    pub(super) fn adopt(&self, segment: &Segment) {
        if self.is_ring_forbidden.load(Ordering::SeqCst) {
            segment.end();
        }
    }

    pub(super) fn forbid_ring(&self) {
        self.is_ring_forbidden.store(true, Ordering::SeqCst);
    }

    fn sent(&self) -> u64 {
        self.sent.load(Ordering::Relaxed)
    }

    /// Whether the socket is empty, so that a write surely finds room.
    pub(crate) fn is_drained(&self, upgraded: Upgraded<'_>) -> bool {
        upgraded.is_live() && upgraded.segment.requests().socket_taken() == self.sent()
    }

    /// Sends as `sendmsg` does. `original` makes the program's own call, which is all that is done with no `sources`.
    /// The descriptor may by now be another file's.
    pub(crate) fn send(
        &self,
        connection: &Connection,
        sources: Option<&[Source<'_>]>,
        flags: c_int,
        original: impl FnOnce() -> isize,
    ) -> Result<usize> {
        connection.identity.note_use();
        if let Some(error) = connection.held_error.take()
            && connection.is_open()
        {
            return Err(error);
        }
        let Some(mut filled_at) = self.try_lock() else {
            descriptors::fall_back(connection.fd(), "two threads wrote to it at once");
            if let Some(upgraded) = connection.upgraded().filter(|_| connection.is_open()) {
                real::keeping_errno(|| self.last_byte.settle(upgraded, flags));
            }
            return real::check(original());
        };
        let (sources, upgraded) = (sources.unwrap_or_default(), connection.upgraded());
        let total = span::total(sources);
        let usable = upgraded.filter(|&it| self.may_use_ring(connection, it, total));
        let Some(upgraded) = usable else {
            return self.count(real::check(original()));
        };
        match self.place(upgraded.segment.requests(), sources, total, &mut filled_at) {
            Placed::AllButLast => {
                upgraded.after(total - 1, self.count(self.last_byte.send(upgraded, flags)))
            }
            Placed::First(0) => self.count(real::check(original())),
            Placed::First(count) => self.send_rest(upgraded, sources, count, flags),
        }
    }

    /// Gives up after a short while, since the lock's holder may be blocked in the kernel, or be
    /// the thread that a signal handler has interrupted.
    fn try_lock(&self) -> Option<MutexGuard<'_, Option<Duration>>> {
        retry_briefly(|| self.lock.try_lock().ok())
    }

    /// The ring's bytes can be put in order only if the library knows of every byte on the socket. The kernel is asked,
    /// since stdio and raw system calls write unseen.
    fn may_use_ring(&self, connection: &Connection, upgraded: Upgraded<'_>, total: usize) -> bool {
        let ring = upgraded.segment.requests();
        let state = ring.state();
        let is_wanted = match state.reader {
            Reader::Polling => total > 0,
            Reader::Asleep => total >= WORTH_SPLITTING,
            Reader::Away => false,
        };
        if !is_wanted || state.is_ended {
            return false;
        }
        let is_known = match connection.is_tcp {
            // A new socket with this number would have no bytes yet, so this also shows that it is the same one.
            true => (connection.identity).check_by(|| {
                self.sent() > 0 && socket::tcp_bytes_written(upgraded.fd) == Some(self.sent())
            }),
            // A Unix socket counts only its unread bytes, so those must be none, and then rdmux's count is asked.
            false if !connection.is_open() => false,
            false => match socket::is_all_read(upgraded.fd).then(|| ring.socket_taken()) {
                None | Some(u64::MAX) => return false,
                taken => taken == Some(self.sent()),
            },
        };
        if !is_known {
            descriptors::fall_back(
                upgraded.fd,
                "the program has written to it by a call that the library does not see",
            );
        }
        is_known
    }

    fn count(&self, result: Result<usize>) -> Result<usize> {
        self.sent
            .fetch_add(result.unwrap_or(0) as u64, Ordering::Relaxed);
        result
    }

    /// Sends what follows the first `done` bytes, and returns how many have gone in all.
    fn send_rest(
        &self,
        upgraded: Upgraded<'_>,
        sources: &[Source<'_>],
        mut done: usize,
        flags: c_int,
    ) -> Result<usize> {
        for source in span::skip(sources, done).filter(|it| !it.is_empty()) {
            let vector = source.as_iovec();
            // SAFETY: The bytes are the program's, and it has asked for them to be sent.
            let sent = unsafe {
                real::send(
                    upgraded.fd,
                    vector.iov_base,
                    vector.iov_len,
                    flags | libc::MSG_NOSIGNAL,
                )
            };
            match self.count(real::check(sent)) {
                Ok(count) if count == source.len() => done += count,
                result => return upgraded.after(done, result),
            }
        }
        Ok(done)
    }

    /// Puts the first bytes in the ring. If that is all of them, rdmux is polling.
    ///
    /// A write that the ring can hold goes there in one step or not at all, so that no other can come in its middle.
    fn place(
        &self,
        ring: Ring<'_>,
        sources: &[Source<'_>],
        total: usize,
        filled_at: &mut Option<Duration>,
    ) -> Placed {
        let (mut done, mut spin) = (0, Spin::eager());
        while done < total {
            let (state, rest) = (ring.state(), total - done);
            if state.is_empty() {
                ring.set_socket_before(self.sent());
            }
            if state.is_empty() || done > 0 {
                *filled_at = Some(spin.began_at());
            }
            let is_stale = filled_at.is_some_and(|at| spin.began_at() > at + MAX_UNREAD_TIME);
            let limit = match state.reader {
                // The socket has bytes that follow the ring's.
                _ if ring.socket_before() != self.sent() || is_stale => break,
                Reader::Polling => rest,
                // The last byte goes on the socket, to wake rdmux.
                Reader::Asleep if rest >= WORTH_SPLITTING => rest - 1,
                Reader::Asleep | Reader::Away => break,
            };
            let least = if total <= Ring::SIZE { limit } else { 1 };
            if Ring::SIZE - state.len() < least {
                if state.reader == Reader::Polling && spin.again() {
                    continue;
                }
                break;
            }
            let count = span::copy(ring.room(state), span::skip(sources, done), limit);
            let owes_last = state.reader == Reader::Asleep && count == limit;
            if owes_last {
                let mut byte = [0];
                span::copy(
                    [Target::from(&mut byte[..])],
                    span::skip(sources, total - 1),
                    1,
                );
                self.last_byte.prepare(byte[0]);
            }
            if !ring.commit(state, count, |state| state.is_moving = owes_last) {
                break;
            }
            done += count;
            match state.reader {
                _ if owes_last => return Placed::AllButLast,
                Reader::Polling if done < total => spin = Spin::eager(),
                _ => break,
            }
        }
        Placed::First(done)
    }
}

/// Which bytes of a write are in the ring.
enum Placed {
    First(usize),
    AllButLast,
}
