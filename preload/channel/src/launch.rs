//! Starting a program as if `rdmux run` had not come between it and its parent.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

/// What the parent chose for `SIGPIPE`. Rust ignores that signal before `main`, and restores its default at an `exec`.
/// But a program that systemd starts, for one, may rely on its being ignored.
static INHERITED: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: It installs no handler, and Rust is about to do the same.
        INHERITED.store(
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) },
            Ordering::Relaxed,
        );
    }
    note
};

/// Replaces this process with `command`, and returns only if that fails.
pub fn exec(command: &mut Command) -> io::Error {
    // SAFETY: There is no fork, and the closure makes one system call.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGPIPE, INHERITED.load(Ordering::Relaxed));
            Ok(())
        })
    }
    .exec()
}
