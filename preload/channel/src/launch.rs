//! Starting a program as if `rdmux run` had not come between it and its parent.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// What the parent chose for `SIGPIPE`. Rust ignores that signal before `main`, and restores its default at an `exec`.
/// But a program that systemd starts, for one, may rely on its being ignored.
static INHERITED: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

/// Which standard descriptors the parent left closed. Rust opens `/dev/null` in their place before `main`.
static WAS_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: It installs no handler, and Rust is about to do the same.
        INHERITED.store(
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) },
            Ordering::Relaxed,
        );
        for (fd, was_closed) in (0..).zip(&WAS_CLOSED) {
            // SAFETY: This command takes no pointer, and changes nothing.
            let flags = unsafe { libc::fcntl(fd, libc::F_GETFD) };
            was_closed.store(flags < 0, Ordering::Relaxed);
        }
    }
    note
};

/// Replaces this process with `command`, and returns only if that fails.
pub fn exec(command: &mut Command) -> io::Error {
    // SAFETY: There is no fork, and the closure only makes system calls, which take no pointer.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGPIPE, INHERITED.load(Ordering::Relaxed));
            for (fd, was_closed) in (0..).zip(&WAS_CLOSED) {
                if was_closed.load(Ordering::Relaxed) {
                    libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
                }
            }
            Ok(())
        })
    }
    .exec()
}
