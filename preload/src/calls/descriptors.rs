//! The calls that make, copy and close descriptors, and those that move bytes where the library cannot see.

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};
use std::ops::RangeInclusive;
use std::sync::Arc;

use libc::{FILE, mmsghdr, off_t, off64_t, sockaddr, socklen_t, timespec};
use rustix::io::Errno;

use crate::connection::socket;
use crate::descriptors::{self, fall_back, forget};
use crate::real::{self, keeping_errno};
use crate::spin::retry_briefly;

#[unsafe(no_mangle)]
unsafe extern "C" fn connect(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    // SAFETY: The program's own call.
    let result = unsafe { real::connect(fd, address, length) };
    if matches!(real::check(result), Ok(_) | Err(Errno::INPROGRESS)) && !address.is_null() {
        // SAFETY: The kernel has just read the address.
        match c_int::from(unsafe { address.cast::<libc::sa_family_t>().read_unaligned() }) {
            family @ (libc::AF_INET | libc::AF_INET6 | libc::AF_UNIX) => {
                keeping_errno(|| descriptors::add_connection(fd, family != libc::AF_UNIX))
            }
            _ => forget(fd),
        }
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close(fd: c_int) -> c_int {
    forget(fd);
    // SAFETY: The program's own call.
    unsafe { real::close(fd) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
    // SAFETY: The program's own call.
    close_among(first..=last, flags, || unsafe {
        real::close_range(first, last, flags)
    })
}

pub(super) fn close_among(
    range: RangeInclusive<c_uint>,
    flags: c_int,
    call: impl FnOnce() -> c_int,
) -> c_int {
    if flags == 0 {
        keeping_errno(|| descriptors::among(range.clone()).for_each(descriptors::prepare_to_close));
    }
    let result = call();
    if result == 0 && flags == 0 {
        descriptors::among(range).for_each(forget);
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn closefrom(first: c_int) {
    descriptors::among(first.max(0).cast_unsigned()..=u32::MAX).for_each(forget);
    // SAFETY: The program's own call.
    unsafe { real::closefrom(first) }
}

/// Makes a call that returns a copy of `fd`. An epoll is followed under both numbers.
fn copy(fd: c_int, call: impl FnOnce() -> c_int) -> c_int {
    let epoll = descriptors::epoll(fd);
    if epoll.is_none() {
        fall_back(fd, "the program has copied the descriptor");
    }
    let new = call();
    if new >= 0 && new != fd {
        forget(new);
        epoll.inspect(|epoll| keeping_errno(|| descriptors::add_epoll(new, || Arc::clone(epoll))));
    }
    new
}

/// The same, for a call that closes `new` first, unless it fails.
fn copy_over(fd: c_int, new: c_int, call: impl FnOnce() -> c_int) -> c_int {
    if fd == new {
        return call();
    }
    if descriptors::is_followed(new) {
        keeping_errno(|| descriptors::prepare_to_close(new));
    }
    copy(fd, call)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dup(fd: c_int) -> c_int {
    // SAFETY: The program's own call.
    copy(fd, || unsafe { real::dup(fd) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dup2(fd: c_int, new: c_int) -> c_int {
    // SAFETY: The program's own call.
    copy_over(fd, new, || unsafe { real::dup2(fd, new) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dup3(fd: c_int, new: c_int, flags: c_int) -> c_int {
    // SAFETY: The program's own call.
    copy_over(fd, new, || unsafe { real::dup3(fd, new, flags) })
}

fn control(fd: c_int, command: c_int, call: impl FnOnce() -> c_int) -> c_int {
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => copy(fd, call),
        _ => call(),
    }
}

// These three are variadic. On Linux's 64-bit ABIs the one word that follows arrives as a fixed argument would.

#[unsafe(no_mangle)]
unsafe extern "C" fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
    // SAFETY: The program's own call.
    control(fd, command, || unsafe {
        real::fcntl(fd, command, argument)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int {
    // SAFETY: The program's own call.
    control(fd, command, || unsafe {
        real::fcntl64(fd, command, argument)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    // SAFETY: The program's own call.
    let original = || unsafe { real::ioctl(fd, request, argument) };
    let connection = (request as u32 == libc::FIONREAD as u32)
        .then(|| descriptors::connection(fd))
        .flatten();
    let Some((connection, upgraded)) = connection
        .as_ref()
        .and_then(|it| Some((it, it.upgraded()?)))
    else {
        return original();
    };
    let place = argument.cast::<c_int>();
    real::report(|| {
        // SAFETY: The kernel has just written an integer there.
        let in_socket =
            || real::check(original()).map(|_| unsafe { place.read_unaligned() } as usize);
        let count = connection.receiver.unread(upgraded, in_socket)?;
        // SAFETY: As above.
        unsafe { place.write_unaligned(count.try_into().unwrap_or(c_int::MAX)) };
        Ok(0)
    }) as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    size: socklen_t,
) -> c_int {
    // SAFETY: The program's own call.
    let result = unsafe { real::setsockopt(fd, level, name, value, size) };
    if descriptors::is_followed(fd) && socket::is_read_option(level, name) {
        leave_rings(fd, socket::UNUSUAL_OPTION);
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn shutdown(fd: c_int, how: c_int) -> c_int {
    // A socket that is shut for reading keeps the replies that it has, and refuses those that rdmux moves there.
    let leave = if how == libc::SHUT_WR {
        fall_back
    } else {
        leave_rings
    };
    leave(fd, "the program has called shutdown");
    // SAFETY: The program's own call.
    unsafe { real::shutdown(fd, how) }
}

/// As `fall_back`, and waits for rdmux to move any unread replies to the socket.
fn leave_rings(fd: c_int, reason: &str) {
    fall_back(fd, reason);
    keeping_errno(|| retry_briefly(|| descriptors::last_connection(fd).is_none().then_some(())));
}

/// Defines calls that send their descriptors' connections back to the socket first.
macro_rules! by_socket {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty, for $($fd:ident),*;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            $(fall_back($fd, concat!("the program has called ", stringify!($name)));)*
            // SAFETY: The program's own call.
            unsafe { real::$name($($argument),*) }
        }
    )*};
}

by_socket! {
    fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE, for fd;
    fn sendfile(to: c_int, from: c_int, offset: *mut off_t, count: usize) -> isize, for to, from;
    fn sendfile64(to: c_int, from: c_int, offset: *mut off64_t, count: usize) -> isize, for to, from;
    fn splice(from: c_int, from_at: *mut off64_t, to: c_int, to_at: *mut off64_t, count: usize, flags: c_uint) -> isize, for to, from;
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int, for fd;
}
