//! The calls that wait.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};

use crate::epoll::EpollWait;
use crate::poll::{Poll, Select};
use crate::wait::{self, Wait, from_millis, from_timespec, with_timespec};
use crate::{clock, descriptors, real};

fn run(mut wait: impl Wait, timeout: Option<Duration>) -> c_int {
    real::report(move || wait::run(&mut wait, timeout)) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    // SAFETY: The program's own call.
    unsafe {
        let call = |fds, timeout| real::poll(fds, count, millis(timeout));
        match Poll::new(fds, count as usize, call) {
            Some(poll) => run(poll, from_millis(timeout)),
            None => real::poll(fds, count, timeout),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ppoll(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: The program's own call.
    unsafe {
        let call = |fds, timeout| with_timespec(timeout, |it| real::ppoll(fds, count, it, mask));
        match Poll::new(fds, count as usize, call)
            .and_then(|it| Some((it, from_timespec(timeout)?)))
        {
            Some((poll, timeout)) => run(poll, timeout),
            None => real::ppoll(fds, count, timeout, mask),
        }
    }
}

/// For the forms that `_FORTIFY_SOURCE` calls, which are also given the size of the list.
fn check_room(count: nfds_t, room: usize) {
    if room / size_of::<pollfd>() < count as usize {
        // SAFETY: It ends the process.
        unsafe { real::__chk_fail() };
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __poll_chk(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: c_int,
    room: usize,
) -> c_int {
    check_room(count, room);
    // SAFETY: The program's own call.
    unsafe { poll(fds, count, timeout) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __ppoll_chk(
    fds: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
    room: usize,
) -> c_int {
    check_room(count, room);
    // SAFETY: The program's own call.
    unsafe { ppoll(fds, count, timeout, mask) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn select(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    let length = |it: &timeval| {
        Duration::from_secs(it.tv_sec.try_into().ok()?)
            .checked_add(Duration::from_micros(it.tv_usec.try_into().ok()?))
    };
    // SAFETY: The program's own call.
    unsafe {
        let select = Select::new(count, [read, write, except], ptr::null());
        let limit = |it| {
            Some((
                it,
                timeout
                    .as_ref()
                    .map_or(Some(None), |it| length(it).map(Some))?,
            ))
        };
        let Some((select, limit)) = select.and_then(limit) else {
            return real::select(count, read, write, except, timeout);
        };
        let (start, result) = (clock::now(), run(select, limit));
        // Linux says how much time was left.
        if let Some(limit) = limit {
            let left = limit.saturating_sub(if result == 0 {
                limit
            } else {
                clock::since(start)
            });
            *timeout = timeval {
                tv_sec: left.as_secs() as _,
                tv_usec: left.subsec_micros() as _,
            };
        }
        result
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pselect(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: The program's own call.
    unsafe {
        match Select::new(count, [read, write, except], mask)
            .and_then(|it| Some((it, from_timespec(timeout)?)))
        {
            Some((select, timeout)) => run(select, timeout),
            None => real::pselect(count, read, write, except, timeout, mask),
        }
    }
}

fn follow_epoll(fd: c_int) -> c_int {
    if fd >= 0 {
        real::keeping_errno(|| descriptors::add_epoll(fd, Arc::default));
    }
    fd
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_create(size: c_int) -> c_int {
    // SAFETY: The program's own call.
    follow_epoll(unsafe { real::epoll_create(size) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_create1(flags: c_int) -> c_int {
    // SAFETY: The program's own call.
    follow_epoll(unsafe { real::epoll_create1(flags) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_ctl(
    epoll_fd: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
) -> c_int {
    // SAFETY: The program's own call.
    let original = || unsafe { real::epoll_ctl(epoll_fd, operation, fd, event) };
    if !descriptors::is_followed(fd) {
        return original();
    }
    real::report(|| {
        // Only the kernel's events make an epoll readable.
        descriptors::epoll(fd).inspect(|inner| inner.expose());
        let Some(connection) = descriptors::last_connection(fd) else {
            return real::check(original());
        };
        let Some(epoll) =
            descriptors::epoll(epoll_fd).filter(|it| descriptors::claim(&connection, it))
        else {
            connection.receiver.never_promise(connection.upgraded());
            return real::check(original());
        };
        // SAFETY: The kernel would read it too, except for a removal.
        let event = (operation != libc::EPOLL_CTL_DEL && !event.is_null())
            .then(|| unsafe { event.read_unaligned() });
        epoll.control(epoll_fd, operation, connection, event, original)
    }) as c_int
}

/// `call` makes the real call with other events and another timeout. Returns `None` if the program's own call will do.
unsafe fn wait_on_epoll(
    fd: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: Option<Duration>,
    call: impl Fn(*mut epoll_event, Option<Duration>) -> c_int,
) -> Option<c_int> {
    let epoll = descriptors::epoll(fd).filter(|_| !events.is_null() && room > 0)?;
    // SAFETY: The program has made room for that many.
    let events = unsafe { std::slice::from_raw_parts_mut(events, room as usize) };
    Some(run(EpollWait::new(&epoll, fd, events, call), timeout))
}

/// Rounds up, so that a wait never ends early.
fn millis(timeout: Option<Duration>) -> c_int {
    timeout.map_or(-1, |it| {
        it.as_nanos()
            .div_ceil(1_000_000)
            .try_into()
            .unwrap_or(c_int::MAX)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_wait(
    fd: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: c_int,
) -> c_int {
    // SAFETY: The program's own call.
    unsafe {
        let call = |events, timeout| real::epoll_wait(fd, events, room, millis(timeout));
        wait_on_epoll(fd, events, room, from_millis(timeout), call)
            .unwrap_or_else(|| real::epoll_wait(fd, events, room, timeout))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_pwait(
    fd: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: c_int,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: The program's own call.
    unsafe {
        let call = |events, timeout| real::epoll_pwait(fd, events, room, millis(timeout), mask);
        let result = wait_on_epoll(fd, events, room, from_millis(timeout), call);
        result.unwrap_or_else(|| real::epoll_pwait(fd, events, room, timeout, mask))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_pwait2(
    fd: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: The program's own call.
    unsafe {
        let call = |events, timeout| {
            with_timespec(timeout, |it| real::epoll_pwait2(fd, events, room, it, mask))
        };
        let result = from_timespec(timeout)
            .and_then(|timeout| wait_on_epoll(fd, events, room, timeout, call));
        result.unwrap_or_else(|| real::epoll_pwait2(fd, events, room, timeout, mask))
    }
}
