//! The functions that the library stands in front of, and `errno`.

use std::ffi::{CStr, c_char, c_int, c_long, c_uint, c_ulong, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use libc::{
    FILE, epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t, off64_t, pid_t, pollfd, sigset_t,
    sockaddr, socklen_t, timespec, timeval,
};
use rustix::io::{Errno, Result};

use crate::arch;
use crate::environment::List;

macro_rules! real {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(; $($extra:ident: $extra_type:ty),+)?) -> $result:ty = $failure:expr;)*) => {
        mod places {
            $(#[allow(non_upper_case_globals)]
            pub(super) static $name: super::Place = super::Place::new(concat!(stringify!($name), "\0"));)*
        }

        /// Looking a function up is not safe in a signal handler, so it is done at the start.
        pub(crate) fn find_all() {
            $(places::$name.address();)*
            if exists(libc::dlerror as *const c_void) {
                // SAFETY: It only clears the message about a function that this C library lacks.
                unsafe { libc::dlerror() };
            }
        }

        $(pub(crate) unsafe fn $name($($argument: $type),* $($(, $extra: $extra_type)+)?) -> $result {
            type Function = real!(@type ($($type),*) $($($extra_type)+)? => $result);
            // SAFETY: This is the function's type in its manual page, and the caller keeps that page's rules.
            match unsafe { std::mem::transmute::<*mut c_void, Option<Function>>(places::$name.address()) } {
                // SAFETY: As above.
                Some(function) => unsafe { function($($argument),* $($(, $extra)+)?) },
                None => {
                    set_errno(libc::ENOSYS);
                    $failure
                }
            }
        })*
    };
    (@type ($($type:ty),*) => $result:ty) => { unsafe extern "C" fn($($type),*) -> $result };
    (@type ($($type:ty),*) $($extra:ty)+ => $result:ty) => { unsafe extern "C" fn($($type),*, ...) -> $result };
}

// What follows a semicolon is variadic.
real! {
    fn connect(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int = -1;
    fn close(fd: c_int) -> c_int = -1;
    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int = -1;
    fn closefrom(first: c_int) -> () = close_each_from(first);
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
    fn execv(path: *const c_char, words: List) -> c_int = -1;
    fn execvp(name: *const c_char, words: List) -> c_int = -1;
    fn execve(path: *const c_char, words: List, list: List) -> c_int = -1;
    fn execvpe(name: *const c_char, words: List, list: List) -> c_int = -1;
    fn fexecve(fd: c_int, words: List, list: List) -> c_int = -1;
    fn execveat(fd: c_int, path: *const c_char, words: List, list: List, flags: c_int) -> c_int = -1;
    fn posix_spawn(child: *mut pid_t, path: *const c_char, actions: *const c_void, settings: *const c_void, words: List, list: List) -> c_int = libc::ENOSYS;
    fn posix_spawnp(child: *mut pid_t, name: *const c_char, actions: *const c_void, settings: *const c_void, words: List, list: List) -> c_int = libc::ENOSYS;
    fn system(command: *const c_char) -> c_int = -1;
    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE = std::ptr::null_mut();
    fn prctl(option: c_int; a: c_long, b: c_long, c: c_long, d: c_long) -> c_int = -1;
    fn syscall(number: c_long; a: c_long, b: c_long, c: c_long, d: c_long, e: c_long, f: c_long) -> c_long = -1;
    fn __chk_fail() -> () = std::process::abort();
}

/// Calls `syscall`, with no look-up before the library has started. Allocators call it as they start, so as to be safe
/// from libraries like this one, and a look-up may allocate.
///
/// # Safety
///
/// The arguments are valid for the call.
#[inline]
pub(crate) unsafe fn system_call(number: c_long, arguments: [c_long; 6]) -> c_long {
    let is_found = !places::syscall.address.load(Ordering::Relaxed).is_null();
    let [a, b, c, d, e, f] = arguments;
    // SAFETY: The caller's promise.
    match (!is_found).then(|| unsafe { arch::system_call(number, arguments) }) {
        Some(Some(error @ -4095..0)) => {
            set_errno(-error as c_int);
            -1
        }
        Some(Some(result)) => result,
        // SAFETY: As above.
        _ => unsafe { syscall(number, a, b, c, d, e, f) },
    }
}

/// For a program that has found the library's `closefrom`, where its C library has none. That call cannot fail.
fn close_each_from(first: c_int) {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    for fd in first.max(0)
        ..limit
            .and_then(|it| it.try_into().ok())
            .unwrap_or(c_int::MAX)
    {
        // SAFETY: The program has asked for it.
        unsafe { close(fd) };
    }
}

/// Where a real function is.
pub(crate) struct Place {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Place {
    pub(crate) const fn new(name: &'static str) -> Self {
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
    pub(crate) fn address(&self) -> *mut c_void {
        let mut address = self.address.load(Ordering::Relaxed);
        if address.is_null() {
            address = find_next(self.name);
            self.address.store(address, Ordering::Relaxed);
        }
        address
    }
}

#[cold]
fn find_next(name: &CStr) -> *mut c_void {
    unsafe extern "C" {
        // Before 2.34, glibc has `dlsym` in libdl, which a chroot may lack. It has these for its own use.
        fn __libc_dlopen_mode(file: *const c_char, mode: c_int) -> *mut c_void;
        fn __libc_dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    }
    // SAFETY: The names end with zeroes, and the C library is loaded.
    unsafe {
        if exists(libc::dlsym as *const c_void) {
            return libc::dlsym(libc::RTLD_NEXT, name.as_ptr());
        }
        __libc_dlsym(
            __libc_dlopen_mode(c"libc.so.6".as_ptr(), libc::RTLD_LAZY),
            name.as_ptr(),
        )
    }
}

/// Whether the process has this symbol. Each that the library imports is weak, and so is null if it is missing.
pub(crate) fn exists(symbol: *const c_void) -> bool {
    !std::hint::black_box(symbol).is_null()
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

/// As [`keeping_errno`], for work that opens descriptors. Closing one must not act on a `pthread_cancel`.
pub(crate) fn uncancelled<T>(job: impl FnOnce() -> T) -> T {
    const PTHREAD_CANCEL_DISABLE: c_int = 1;
    unsafe extern "C" {
        fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
    }
    let mut before = 0;
    // SAFETY: It writes one integer.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before) };
    let result = keeping_errno(job);
    // SAFETY: As above.
    unsafe { pthread_setcancelstate(before, &mut before) };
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
