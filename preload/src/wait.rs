//! The loop behind `poll`, `select` and `epoll_wait`, when a connection that they wait for is upgraded.

use std::time::Duration;

use rustix::io::Result;

use crate::spin::Spin;

/// What a wait is about to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Return at once. The library does not promise to poll, since the program may really wait
    /// elsewhere.
    Check,
    /// Start to poll the rings.
    Start,
    /// Go on polling them.
    Spin,
    /// Sleep in the kernel, unless a ring has something.
    Sleep,
}

/// What a look at the rings has found.
#[derive(Clone, Copy, Default)]
pub(crate) struct Readiness {
    pub(crate) is_ready: bool,
    /// A reply may come by a ring, with no wake-up.
    pub(crate) is_polling: bool,
}

pub(crate) trait Wait {
    fn look(&mut self, phase: Phase) -> Readiness;

    /// Makes the real call, and adds what the rings have. Returns how many descriptors are ready, or `None` if the
    /// call has timed out and the rings have nothing.
    fn call(&mut self, timeout: Option<Duration>) -> Result<Option<usize>>;
}

/// Waits until a ring or a descriptor is ready. The real call is made even if a ring is ready, so
/// that other descriptors, errors and signals are never passed over.
pub(crate) fn run(wait: &mut impl Wait, timeout: Option<Duration>) -> Result<usize> {
    if timeout == Some(Duration::ZERO) {
        let was_ready = wait.look(Phase::Check).is_ready;
        return match wait.call(timeout)?.unwrap_or(0) {
            // The ring's bytes have just moved to the socket.
            0 if was_ready => Ok(wait.call(timeout)?.unwrap_or(0)),
            count => Ok(count),
        };
    }
    let spin = Spin::new();
    let mut readiness = wait.look(Phase::Start);
    loop {
        let is_brief = readiness.is_ready
            || readiness.is_polling && spin.is_on()
            || wait.look(Phase::Sleep).is_ready;
        let left = timeout.map(|it| it.saturating_sub(spin.elapsed()));
        let found = wait.call(if is_brief { Some(Duration::ZERO) } else { left })?;
        // The real call is the judge of its own timeout, which another library may have scaled.
        let (count, has_timed_out) = (
            found.unwrap_or(0),
            found.is_none() && !is_brief && left.is_some(),
        );
        if count > 0 || has_timed_out || timeout.is_some_and(|it| spin.elapsed() >= it) {
            // After a sleep, every ring that has lately been busy is polled again, so that one
            // connection's wake-up serves for all.
            if !is_brief && count > 0 {
                wait.look(Phase::Start);
            }
            spin.end(count > 0);
            return Ok(count);
        }
        spin.again();
        readiness = wait.look(Phase::Spin);
    }
}

/// A timeout in milliseconds, where a negative one is none.
pub(crate) fn from_millis(timeout: i32) -> Option<Duration> {
    u64::try_from(timeout).ok().map(Duration::from_millis)
}

/// Returns `None` for a timeout that the kernel would refuse.
///
/// # Safety
///
/// The pointer is null or valid.
pub(crate) unsafe fn from_timespec(timeout: *const libc::timespec) -> Option<Option<Duration>> {
    // SAFETY: The caller's promise.
    let Some(timeout) = (unsafe { timeout.as_ref() }) else {
        return Some(None);
    };
    let nanoseconds = u32::try_from(timeout.tv_nsec)
        .ok()
        .filter(|&it| it < 1_000_000_000)?;
    Some(Some(Duration::new(
        timeout.tv_sec.try_into().ok()?,
        nanoseconds,
    )))
}

/// Gives `call` a pointer to the timeout, or null for none.
pub(crate) fn with_timespec<T>(
    timeout: Option<Duration>,
    call: impl FnOnce(*const libc::timespec) -> T,
) -> T {
    let timeout = timeout.map(|it| libc::timespec {
        tv_sec: it.as_secs().try_into().unwrap_or(libc::time_t::MAX),
        tv_nsec: it.subsec_nanos() as _,
    });
    call(
        timeout
            .as_ref()
            .map_or(std::ptr::null(), std::ptr::from_ref),
    )
}
