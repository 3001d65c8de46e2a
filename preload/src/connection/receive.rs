//! The program's replies. Those on the socket always come before those in the ring, so reading the socket is never
//! wrong, and no lock is needed.

use std::ffi::c_int;
use std::mem;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL};
use rdmux_channel::span::{self, Target};
use rdmux_channel::{Reader, State};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, Result};
use rustix::net::sockopt::{self, Timeout};

use super::{Upgraded, borrow};
use crate::spin::{Spin, retry_briefly};
use crate::wait::with_timespec;
use crate::{host, real};

/// The most waits that are skipped after a broken promise. A skipped wait makes no promise to poll.
const MAX_PENALTY: u32 = 4096;

/// After this many promises in a row have been kept, the broken ones are forgotten.
const PENALTY_RESET: u32 = 64;

#[derive(Default)]
pub(crate) struct Receiver {
    /// How many bytes have been taken from the socket.
    received: AtomicU64,
    has_promised: AtomicBool,
    /// How many waits to skip after the next broken promise. A promise to poll is broken when the
    /// program goes on to wait in a way that the library does not see. That delays a reply by up to
    /// 10 ms, so the penalty grows each time.
    penalty: AtomicU32,
    waits_to_skip: AtomicU32,
    /// How many promises have been kept since the last broken one.
    kept: AtomicU32,
    /// The program also waits for this connection in a way that cannot look at the ring, so every
    /// promise would be broken.
    never_promises: AtomicBool,
}

impl Receiver {
    /// The flags that mean the same for a ring as for a socket.
    pub(crate) const FLAGS: c_int =
        MSG_DONTWAIT | MSG_PEEK | MSG_WAITALL | libc::MSG_NOSIGNAL | libc::MSG_CMSG_CLOEXEC;

    /// Counts the bytes that a read has taken from the socket, and passes its result on.
    pub(crate) fn count(&self, result: Result<usize>, flags: c_int) -> Result<usize> {
        if flags & MSG_PEEK == 0 {
            self.received.fetch_add(result.unwrap_or(0) as u64, AcqRel);
        }
        result
    }

    /// The ring's state, if it has bytes and they are the next after `peeked` more of the socket's.
    pub(crate) fn next_in_ring(&self, upgraded: Upgraded<'_>, peeked: usize) -> Option<State> {
        let ring = upgraded.segment.replies();
        let is_next =
            |_: &State| self.received.load(Acquire) + peeked as u64 == ring.socket_before();
        // The program may have been told of bytes that are on their way to the socket.
        let settled = retry_briefly(|| Some(ring.state()).filter(|state| !state.is_moving));
        if settled.is_none() {
            ring.end_move();
        }
        settled.filter(|state| !state.is_empty()).filter(is_next)
    }

    /// How many bytes could be read. `in_socket` asks the kernel.
    pub(crate) fn unread(
        &self,
        upgraded: Upgraded<'_>,
        in_socket: impl Fn() -> Result<usize>,
    ) -> Result<usize> {
        let count = in_socket()?;
        match self.next_in_ring(upgraded, count) {
            Some(state) => Ok(count + state.len()),
            // The ring's bytes may just have moved.
            None => in_socket(),
        }
    }

    /// Promises to poll the ring, so that rdmux need not wake us through the socket. Returns
    /// whether the promise was made.
    pub(crate) fn start_polling(&self, upgraded: Upgraded<'_>) -> bool {
        let ring = upgraded.segment.replies();
        if ring.state().reader == Reader::Away && self.has_promised.swap(false, Relaxed) {
            let earlier = if self.kept.swap(0, Relaxed) < PENALTY_RESET {
                self.penalty.load(Relaxed)
            } else {
                0
            };
            self.penalty
                .store((4 * earlier + 1).min(MAX_PENALTY), Relaxed);
            self.waits_to_skip.store(earlier, Relaxed);
        }
        let is_skipped = self
            .waits_to_skip
            .fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1))
            .is_ok();
        if is_skipped || self.never_promises.load(Relaxed) || !upgraded.is_live() {
            return false;
        }
        self.has_promised.store(true, Relaxed);
        ring.promise(Reader::Polling)
    }

    /// Tells rdmux to wake us through the socket from now on. Returns false, and changes nothing,
    /// if the ring has bytes.
    pub(crate) fn stop_polling(&self, upgraded: Upgraded<'_>) -> bool {
        let ring = upgraded.segment.replies();
        let mut is_empty = true;
        ring.update(|state| {
            is_empty = state.is_empty();
            mem::replace(&mut state.reader, Reader::Asleep) == Reader::Polling && is_empty
        });
        is_empty
    }

    /// Has every reply go on the socket, as soon as the ring is empty.
    fn step_away(&self, upgraded: Upgraded<'_>) -> bool {
        self.has_promised.store(false, Relaxed);
        upgraded.segment.replies().promise(Reader::Away)
    }

    /// For a call that only the kernel can answer. It gives rdmux time to move any unread replies to the socket.
    pub(crate) fn leave_to_kernel(&self, upgraded: Upgraded<'_>) {
        let has_moved = || !upgraded.segment.replies().state().is_moving;
        retry_briefly(|| (self.step_away(upgraded) && has_moved()).then_some(()));
    }

    /// Has replies go on the socket for good, since the program waits in a way that cannot look at
    /// the ring.
    pub(crate) fn never_promise(&self, upgraded: Option<Upgraded<'_>>) {
        self.never_promises.store(true, Relaxed);
        if let Some(upgraded) = upgraded {
            self.leave_to_kernel(upgraded);
        }
    }

    /// Receives as `recvmsg` does. `original` makes the program's own call.
    pub(crate) fn receive(
        &self,
        upgraded: Upgraded<'_>,
        targets: &[Target<'_>],
        flags: c_int,
        original: impl FnOnce() -> isize,
    ) -> Result<usize> {
        let count = match host::may_tend() {
            true => self.gather(upgraded, targets, flags)?,
            false => match self.take_from_ring(upgraded, targets, 0, 0, flags & MSG_PEEK) {
                0 => self.count(real::check(original()), flags)?,
                count => count,
            },
        };
        let error = (count == 0).then(|| upgraded.held_error.take());
        error.flatten().map_or(Ok(count), Err)
    }

    fn gather(
        &self,
        upgraded: Upgraded<'_>,
        targets: &[Target<'_>],
        flags: c_int,
    ) -> Result<usize> {
        let (total, peek) = (span::total(targets), flags & MSG_PEEK);
        let wanted = if flags & MSG_WAITALL == 0 { 1 } else { total };
        let (mut done, mut waited) = (0, Duration::ZERO);
        while done < wanted {
            // The library has withdrawn while this thread slept, and so leaves the waiting to the kernel.
            if !host::may_tend() && upgraded.segment.replies().state().is_empty() {
                let result = self.count(read_socket(upgraded.fd, targets, done, flags), flags);
                return upgraded.after(done, result);
            }
            let result = match self.take(upgraded, targets, done, peek) {
                Ok(count)
                    if peek != 0 && (1..wanted).contains(&count) && blocks(upgraded, flags) =>
                {
                    self.wait(upgraded, targets, 0, flags, &mut waited)
                }
                Err(Errno::AGAIN) if blocks(upgraded, flags) => {
                    self.wait(upgraded, targets, done, flags, &mut waited)
                }
                result => result.map(Outcome::More),
            };
            match result {
                Ok(Outcome::Again) => {}
                Ok(Outcome::More(count @ 1..)) if peek == 0 => done += count,
                Ok(Outcome::More(count) | Outcome::Last(count)) => return Ok(done + count),
                Err(error) => return upgraded.after(done, Err(error)),
            }
        }
        Ok(done)
    }

    /// Takes what has come, into what follows `done` bytes of the targets.
    fn take(
        &self,
        upgraded: Upgraded<'_>,
        targets: &[Target<'_>],
        done: usize,
        peek: c_int,
    ) -> Result<usize> {
        match self.take_from_ring(upgraded, targets, done, 0, peek) {
            0 => self.take_from_both(upgraded, targets, done, peek | MSG_DONTWAIT),
            count => Ok(count),
        }
    }

    /// Reads the socket and then the ring. Many programs take a short read to mean that nothing
    /// more has come, so the ring's bytes must be returned by the same call.
    fn take_from_both(
        &self,
        upgraded: Upgraded<'_>,
        targets: &[Target<'_>],
        done: usize,
        flags: c_int,
    ) -> Result<usize> {
        let result = self.count(read_socket(upgraded.fd, targets, done, flags), flags);
        let (count, peek) = (result.unwrap_or(0), flags & MSG_PEEK);
        let peeked = if peek == 0 { 0 } else { count };
        let more = self.take_from_ring(upgraded, targets, done + count, peeked, peek);
        upgraded.after(more, result)
    }

    fn take_from_ring(
        &self,
        upgraded: Upgraded<'_>,
        targets: &[Target<'_>],
        done: usize,
        peeked: usize,
        peek: c_int,
    ) -> usize {
        let ring = upgraded.segment.replies();
        while let Some(state) = self.next_in_ring(upgraded, peeked) {
            let count = span::copy(span::skip(targets, done), ring.filled(state), usize::MAX);
            if count == 0 || ring.consume(state, if peek == 0 { count } else { 0 }) {
                self.kept.fetch_add(1, Relaxed);
                return count;
            }
        }
        0
    }

    /// Blocks in the kernel, which knows the socket's timeout and the program's signal handlers.
    fn wait(
        &self,
        upgraded: Upgraded<'_>,
        targets: &[Target<'_>],
        done: usize,
        flags: c_int,
        waited: &mut Duration,
    ) -> Result<Outcome> {
        let (spin, ring) = (Spin::new(), upgraded.segment.replies());
        if flags & MSG_PEEK != 0 && flags & MSG_WAITALL != 0 {
            // The kernel can wait for a count only of its own bytes, so rdmux is left to move the ring's there.
            self.step_away(upgraded);
            return read_socket(upgraded.fd, targets, 0, flags).map(Outcome::Last);
        }
        if self.start_polling(upgraded) {
            while ring.state().is_empty() && spin.again() {}
        }
        let result = match !self.stop_polling(upgraded) && self.next_in_ring(upgraded, 0).is_some()
        {
            true => Ok(Outcome::Again),
            false if done > 0 => await_more(upgraded.fd, *waited).map(|()| Outcome::Again),
            false => self
                .take_from_both(upgraded, targets, done, flags & MSG_PEEK)
                .map(Outcome::More),
        };
        *waited += spin.elapsed();
        spin.end(result.is_ok());
        result
    }
}

enum Outcome {
    /// There may be bytes to take.
    Again,
    /// This many have been read, and more may be waited for.
    More(usize),
    /// The kernel has done all the waiting.
    Last(usize),
}

/// Waits as the kernel does in the middle of a `MSG_WAITALL`. Any signal ends that, the socket's timeout is for the whole
/// call, and an error is left for the next.
fn await_more(fd: c_int, waited: Duration) -> Result<()> {
    let left =
        sockopt::socket_timeout(borrow(fd), Timeout::Recv)?.map(|it| it.saturating_sub(waited));
    let mut entry = libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: The list has one entry.
    real::check(with_timespec(left, |it| unsafe {
        real::ppoll(&mut entry, 1, it, std::ptr::null())
    }))?;
    let has_bytes = || rustix::io::ioctl_fionread(borrow(fd)).is_ok_and(|count| count > 0);
    (entry.revents == libc::POLLIN || has_bytes())
        .then_some(())
        .ok_or(Errno::AGAIN)
}

fn blocks(upgraded: Upgraded<'_>, flags: c_int) -> bool {
    flags & MSG_DONTWAIT == 0
        && fcntl_getfl(borrow(upgraded.fd)).is_ok_and(|it| !it.contains(OFlags::NONBLOCK))
}

fn read_socket(fd: c_int, targets: &[Target<'_>], done: usize, flags: c_int) -> Result<usize> {
    let rest = span::skip(targets, done).find(|it| !it.is_empty());
    let targets = if done == 0 { targets } else { rest.as_slice() };
    // SAFETY: A header of zeroes asks for no address or control data. The targets are the program's buffers, and
    // are laid out as `iovec`s.
    real::check(unsafe {
        if let [target] = targets {
            return real::check(real::recv(
                fd,
                target.as_iovec().iov_base,
                target.len(),
                flags,
            ));
        }
        let mut header: libc::msghdr = mem::zeroed();
        (header.msg_iov, header.msg_iovlen) =
            (targets.as_ptr().cast_mut().cast(), targets.len() as _);
        real::recvmsg(fd, &mut header, flags)
    })
}
