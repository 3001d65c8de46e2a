//! Finding out whether the seccomp filters that the process has inherited allow the library's system calls.
//!
//! A process cannot read its filters, and one may kill it for asking. So a child makes each call, and dies in its place.
//! Until then, the library makes only such calls as the dynamic loader has just made.

use std::ffi::c_long;
use std::sync::atomic::{AtomicU32, Ordering};

use libc::*;
use rdmux_channel::text;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use crate::connection::socket::READ_OPTIONS;
use crate::{environment, real};

/// How many filters the process had when the library started.
static INHERITED: AtomicU32 = AtomicU32::new(0);

/// No descriptor. A filter judges a call before the kernel finds that.
const NONE: c_int = -1;

/// Every kind of system call that the library makes, with the arguments that a filter may look at.
#[rustfmt::skip]
const CALLS: &[(c_long, &[c_int])] = &[
    (SYS_brk, &[]),
    (SYS_clock_gettime, &[CLOCK_MONOTONIC]),
    (SYS_close, &[NONE]),
    (SYS_connect, &[NONE]),
    (SYS_epoll_create1, &[EPOLL_CLOEXEC]),
    (SYS_epoll_ctl, &[NONE, EPOLL_CTL_ADD]),
    (SYS_epoll_ctl, &[NONE, EPOLL_CTL_DEL]),
    (SYS_epoll_ctl, &[NONE, EPOLL_CTL_MOD]),
    (SYS_fcntl, &[NONE, F_ADD_SEALS]),
    (SYS_fcntl, &[NONE, F_GET_SEALS]),
    (SYS_fcntl, &[NONE, F_GETFL]),
    (SYS_fgetxattr, &[NONE]),
    (SYS_fstat, &[NONE]),
    (SYS_fstatfs, &[NONE]),
    (SYS_ftruncate, &[NONE]),
    (SYS_futex, &[0, FUTEX_WAIT_BITSET | FUTEX_PRIVATE_FLAG, 0, 0, 0, NONE]),
    (SYS_futex, &[0, FUTEX_WAKE | FUTEX_PRIVATE_FLAG]),
    (SYS_getgid, &[]),
    (SYS_getpeername, &[NONE]),
    (SYS_getpid, &[]),
    (SYS_getrandom, &[0, 0, GRND_NONBLOCK as c_int]),
    (SYS_getsockname, &[NONE]),
    (SYS_getsockopt, &[NONE, IPPROTO_TCP, TCP_INFO]),
    (SYS_getsockopt, &[NONE, IPPROTO_TCP, TCP_NODELAY]),
    (SYS_getsockopt, &[NONE, SOL_SOCKET, SO_COOKIE]),
    (SYS_getsockopt, &[NONE, SOL_SOCKET, SO_PEERCRED]),
    (SYS_getsockopt, &[NONE, SOL_SOCKET, SO_RCVTIMEO]),
    (SYS_getsockopt, &[NONE, SOL_SOCKET, SO_RCVTIMEO_NEW]),
    (SYS_getsockopt, &[NONE, SOL_SOCKET, SO_TYPE]),
    (SYS_getuid, &[]),
    (SYS_ioctl, &[NONE, FIONREAD as c_int]),
    (SYS_ioctl, &[NONE, TIOCOUTQ as c_int]),
    (SYS_memfd_create, &[0, (MFD_CLOEXEC | MFD_ALLOW_SEALING) as c_int]),
    (SYS_mmap, &[0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, NONE]),
    (SYS_mmap, &[0, 0, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, NONE]),
    (SYS_munmap, &[0, 4096]),
    (SYS_newfstatat, &[AT_FDCWD]),
    (SYS_ppoll, &[0, 0, 1]),
    (SYS_prlimit64, &[0, RLIMIT_FSIZE as c_int]),
    (SYS_pselect6, &[0, 0, 0, 0, 1]),
    (SYS_recvfrom, &[NONE, 0, 0, MSG_DONTWAIT]),
    (SYS_recvmsg, &[NONE, 0, MSG_DONTWAIT]),
    (SYS_sched_getaffinity, &[0, size_of::<cpu_set_t>() as c_int]),
    (SYS_sched_yield, &[]),
    (SYS_sendmmsg, &[NONE, 0, 1, MSG_NOSIGNAL]),
    (SYS_sendmsg, &[NONE, 0, MSG_DONTWAIT | MSG_NOSIGNAL]),
    (SYS_sendto, &[NONE, 0, 0, MSG_NOSIGNAL]),
    (SYS_socket, &[AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG]),
    (SYS_socket, &[AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK]),
];

/// What `/proc` says of a process.
struct Status {
    parent: u32,
    threads: u32,
    /// How many filters it has, if the kernel says. It does from Linux 5.9.
    filters: Option<u32>,
}

impl Status {
    fn of(process: &str) -> Option<Self> {
        let status = text::read(&format!("/proc/{process}/status")).ok()?;
        let field = |name| {
            let value = status.lines().find_map(|it| it.strip_prefix(name))?;
            value.trim().parse().ok()
        };
        Some(Self {
            parent: field("PPid:")?,
            threads: field("Threads:")?,
            filters: match field("Seccomp:") {
                None | Some(0) => Some(0),
                Some(_) => field("Seccomp_filters:"),
            },
        })
    }

    /// Whether the filters surely let the process have a child. They do if they let its parent have it. A container's
    /// first process, whose parent is out of sight, has the one filter under which the whole container must run.
    fn may_fork(&self) -> bool {
        let expected = match self.parent {
            0 => Some(1),
            parent => Self::of(&parent.to_string()).and_then(|it| it.filters),
        };
        self.filters.is_some() && self.filters == expected
    }
}

/// An error says why the library must make no system call of its own.
pub(crate) fn check_inherited() -> Result<(), &'static str> {
    let status = Status::of("thread-self").ok_or("it cannot read /proc")?;
    INHERITED.store(status.filters.unwrap_or(u32::MAX), Ordering::Relaxed);
    if status.filters == Some(0) {
        return Ok(());
    }
    if !status.may_fork() && !environment::is_set(c"RDMUX_RUN_MAY_FORK") {
        return Err(
            "it has a seccomp filter, which only a child could safely try. If the filter allows `clone`, set RDMUX_RUN_MAY_FORK=1",
        );
    }
    // After an `unshare`, the first child would be the new namespace's init, and its exit would end the namespace.
    let (path, flags) = (c"/proc/thread-self/ns/pid_for_children", OFlags::CLOEXEC);
    if fs::openat(fs::CWD, path, flags, Mode::empty()).is_err() {
        return Err("it has a seccomp filter, and cannot have a child to try that");
    }
    match child_survives() {
        true => Ok(()),
        false => Err("its seccomp filter forbids a system call that the library needs"),
    }
}

/// Whether the thread has gained a filter by a call that the library has not seen.
pub(crate) fn has_new_filter() -> bool {
    let filters = Status::of("thread-self").and_then(|it| it.filters);
    filters.is_some_and(|it| it != INHERITED.load(Ordering::Relaxed))
}

/// Whether a new filter could catch another thread in the middle of a step.
pub(crate) fn may_catch_others() -> bool {
    Status::of("thread-self").is_none_or(|it| it.threads > 1)
}

fn child_survives() -> bool {
    // The child's end sends no signal, and neither the program's `wait` nor a debugger sees it.
    let child = match call(SYS_clone, &[CLONE_UNTRACED]) {
        Ok(0) => {
            let status = c_int::from(!are_calls_allowed());
            loop {
                let _ = call(SYS_exit_group, &[status]);
            }
        }
        Ok(child) => child,
        Err(_) => return false,
    };
    let mut status = -1;
    // SAFETY: The kernel writes one integer.
    let mut wait = || real::check(unsafe { waitpid(child as pid_t, &mut status, __WCLONE) });
    while wait() == Err(Errno::INTR) {}
    status == 0
}

fn are_calls_allowed() -> bool {
    // A kill is to leave no core dump.
    let _ = call(SYS_prctl, &[PR_SET_DUMPABLE, 0]);
    // The kernel's own complaints are about the arguments. Any other error is a filter's.
    let is_allowed = |number, arguments: &[c_int]| {
        matches!(
            call(number, arguments),
            Ok(_) | Err(Errno::BADF | Errno::FAULT | Errno::INVAL)
        )
    };
    CALLS.iter().all(|it| is_allowed(it.0, it.1))
        && (READ_OPTIONS.iter()).all(|it| is_allowed(SYS_getsockopt, &[NONE, it.0, it.1]))
}

fn call(number: c_long, arguments: &[c_int]) -> rustix::io::Result<usize> {
    let arguments = std::array::from_fn(|at| arguments.get(at).map_or(0, |&it| it.into()));
    // SAFETY: No caller passes an address that is mapped, or has the child share anything with its parent.
    real::check(unsafe { real::system_call(number, arguments) })
}
