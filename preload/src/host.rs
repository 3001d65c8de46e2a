//! What the library may do in the process that has loaded it.
//!
//! It starts by only passing calls on, which works with any C library and under any seccomp filter. It does more only
//! where it has found that to be safe, and stops for good before the program confines itself.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::real::exists;
use crate::{descriptors, environment, seccomp, spin, verbose};

/// The library may make system calls of its own.
const MAY_CALL: u8 = 1;
/// It may follow new descriptors.
const MAY_FOLLOW: u8 = 2;
/// It may make system calls for the descriptors that it follows already.
const MAY_TEND: u8 = 4;
/// The program has confined itself, perhaps before the library had started.
const IS_CONFINED: u8 = 8;

static LEAVE: AtomicU8 = AtomicU8::new(0);

unsafe extern "C" {
    /// glibc has this from 2.18, and by then has all else that the library needs. musl lacks the second.
    static __cxa_thread_atexit_impl: c_void;
    static gnu_get_libc_version: c_void;
    static __asan_init: c_void;
    static __msan_init: c_void;
    static __tsan_init: c_void;
}

pub(crate) fn start() {
    if has(IS_CONFINED) {
        return;
    }
    let result = seccomp::check_inherited().and_then(|()| {
        LEAVE.fetch_or(MAY_CALL, Ordering::SeqCst);
        check_libraries()
    });
    match result {
        Ok(()) => {
            descriptors::start();
            LEAVE.fetch_or(MAY_FOLLOW | MAY_TEND, Ordering::SeqCst);
        }
        Err(reason) => verbose::cannot_serve_host(reason),
    }
}

fn check_libraries() -> Result<(), &'static str> {
    let glibc = [
        &raw const __cxa_thread_atexit_impl,
        &raw const gnu_get_libc_version,
        libc::dlsym as *const c_void,
    ];
    if !glibc.into_iter().all(exists) {
        return Err("it uses musl or another C library than glibc 2.18 or later, or lacks libdl");
    }
    // They cannot see what orders the library's own accesses, and would report them.
    let sanitizers = [
        &raw const __asan_init,
        &raw const __msan_init,
        &raw const __tsan_init,
    ];
    match sanitizers.into_iter().any(exists) {
        true => Err("it is built with a sanitizer"),
        false => Ok(()),
    }
}

#[inline]
fn has(leave: u8) -> bool {
    LEAVE.load(Ordering::SeqCst) & leave != 0
}

pub(crate) fn may_call() -> bool {
    has(MAY_CALL)
}

pub(crate) fn may_follow() -> bool {
    has(MAY_FOLLOW)
}

#[inline]
pub(crate) fn may_tend() -> bool {
    has(MAY_TEND)
}

/// The loader unmaps memory, so only a filter that the program has installed since could forbid that.
pub(crate) fn may_free() -> bool {
    !has(IS_CONFINED) || may_tend()
}

/// Sends every connection back to its socket, and follows no more.
pub(crate) fn withdraw(reason: &str) {
    if LEAVE.fetch_and(!MAY_FOLLOW, Ordering::SeqCst) & MAY_FOLLOW != 0 {
        verbose::cannot_serve_host(reason);
    }
    // A child of `vfork` has its parent's memory, but cannot speak for its parent's descriptors.
    if may_tend() && !descriptors::is_vfork_child() {
        let was_busy = descriptors::leave_all(reason);
        LEAVE.fetch_and(!MAY_TEND, Ordering::SeqCst);
        if was_busy && seccomp::may_catch_others() {
            spin::let_other_threads_finish();
        }
    }
}

/// Call before the program installs a seccomp filter, which may kill it for any system call of the library's.
pub(crate) fn prepare_for_filter() {
    withdraw("it is installing a seccomp filter");
    environment::note_whether_loadable();
    LEAVE.fetch_and(!MAY_CALL, Ordering::SeqCst);
    LEAVE.fetch_or(IS_CONFINED, Ordering::SeqCst);
}
