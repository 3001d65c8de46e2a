//! The functions that the library stands in front of, and `errno`.

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use libc::{
    FILE, epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t, off64_t, pollfd, sigset_t, sockaddr,
    socklen_t, timespec, timeval,
};
use rustix::io::{Errno, Result};

macro_rules! real {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(; $extra:ident: $extra_type:ty)?) -> $result:ty = $failure:expr;)*) => {
        mod places {
            $(#[allow(non_upper_case_globals)]
            pub(super) static $name: super::Place = super::Place::new(concat!(stringify!($name), "\0"));)*
        }

        /// Looking a function up is not safe in a signal handler, so it is done at the start.
        pub(crate) fn find_all() {
            $(places::$name.address();)*
            // SAFETY: It only clears the message about a function that this C library lacks.
            unsafe { libc::dlerror() };
        }

        $(pub(crate) unsafe fn $name($($argument: $type),* $(, $extra: $extra_type)?) -> $result {
            type Function = real!(@type ($($type),*) $($extra_type)? => $result);
            // SAFETY: This is the function's type in its manual page, and the caller keeps that page's rules.
            match unsafe { std::mem::transmute::<*mut c_void, Option<Function>>(places::$name.address()) } {
                // SAFETY: As above.
                Some(function) => unsafe { function($($argument),* $(, $extra)?) },
                None => {
                    set_errno(libc::ENOSYS);
                    $failure
                }
            }
        })*
    };
    (@type ($($type:ty),*) => $result:ty) => { unsafe extern "C" fn($($type),*) -> $result };
    (@type ($($type:ty),*) $extra:ty => $result:ty) => { unsafe extern "C" fn($($type),*, ...) -> $result };
}

// What follows a semicolon is a variadic argument.
real! {
    fn connect(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int = -1;
    fn close(fd: c_int) -> c_int = -1;
    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int = -1;
    fn closefrom(first: c_int) -> () = ();
    fn dup(fd: c_int) -> c_int = -1;
    fn dup2(fd: c_int, new: c_int) -> c_int = -1;
    fn dup3(fd: c_int, new: c_int, flags: c_int) -> c_int = -1;
    fn fcntl(fd: c_int, command: c_int; argument: usize) -> c_int = -1;
    fn fcntl64(fd: c_int, command: c_int; argument: usize) -> c_int = -1;
    fn ioctl(fd: c_int, request: c_ulong; argument: *mut c_void) -> c_int = -1;
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, size: socklen_t) -> c_int = -1;
    fn shutdown(fd: c_int, how: c_int) -> c_int = -1;
    fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE = std::ptr::null_mut();
    fn sendfile(to: c_int, from: c_int, offset: *mut libc::off_t, count: usize) -> isize = -1;
    fn sendfile64(to: c_int, from: c_int, offset: *mut off64_t, count: usize) -> isize = -1;
    fn splice(from: c_int, from_at: *mut off64_t, to: c_int, to_at: *mut off64_t, count: usize, flags: c_uint) -> isize = -1;
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int = -1;
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int = -1;
    fn read(fd: c_int, buffer: *mut c_void, length: usize) -> isize = -1;
    fn readv(fd: c_int, vectors: *const iovec, count: c_int) -> isize = -1;
    fn recv(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize = -1;
    fn recvfrom(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int, from: *mut sockaddr, size: *mut socklen_t) -> isize = -1;
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize = -1;
    fn write(fd: c_int, buffer: *const c_void, length: usize) -> isize = -1;
    fn writev(fd: c_int, vectors: *const iovec, count: c_int) -> isize = -1;
    fn send(fd: c_int, buffer: *const c_void, length: usize, flags: c_int) -> isize = -1;
    fn sendto(fd: c_int, buffer: *const c_void, length: usize, flags: c_int, to: *const sockaddr, size: socklen_t) -> isize = -1;
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize = -1;
    fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int = -1;
    fn ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int = -1;
    fn select(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *mut timeval) -> c_int = -1;
    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int = -1;
    fn epoll_create(size: c_int) -> c_int = -1;
    fn epoll_create1(flags: c_int) -> c_int = -1;
    fn epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int = -1;
    fn epoll_wait(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int = -1;
    fn epoll_pwait(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int = -1;
    fn epoll_pwait2(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int = -1;
    fn __chk_fail() -> () = std::process::abort();
}

struct Place {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Place {
    const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            unreachable!()
        };
        Self {
            name,
            address: AtomicPtr::new(std::ptr::null_mut()),
        }
    }

    /// Another library's start-up code may call before ours has run.
    #[inline]
    fn address(&self) -> *mut c_void {
        let mut address = self.address.load(Ordering::Relaxed);
        if address.is_null() {
            // SAFETY: The name ends with a zero.
            address = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()) };
            self.address.store(address, Ordering::Relaxed);
        }
        address
    }
}

fn errno() -> c_int {
    // SAFETY: It is this thread's own variable.
    unsafe { *libc::__errno_location() }
}

fn set_errno(value: c_int) {
    // SAFETY: As above.
    unsafe { *libc::__errno_location() = value };
}

/// Runs the library's own work, and then restores `errno` for the program.
pub(crate) fn keeping_errno<T>(job: impl FnOnce() -> T) -> T {
    let before = errno();
    let result = job();
    set_errno(before);
    result
}

/// Reads a C function's result.
pub(crate) fn check(result: impl TryInto<usize>) -> Result<usize> {
    result
        .try_into()
        .map_err(|_| Errno::from_raw_os_error(errno()))
}

/// Gives a result as a C function does, which leaves `errno` alone unless it fails.
pub(crate) fn report(job: impl FnOnce() -> Result<usize>) -> isize {
    keeping_errno(job).map_or_else(
        |error| {
            set_errno(error.raw_os_error());
            -1
        },
        usize::cast_signed,
    )
}
