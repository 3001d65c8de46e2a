//! Saying what became of each connection, if `RDMUX_RUN_VERBOSE` is set.

use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{environment, host};

static IS_ON: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    static mut program_invocation_name: *const c_char;
}

pub(crate) fn start() {
    IS_ON.store(environment::is_set(c"RDMUX_RUN_VERBOSE"), Ordering::Relaxed);
}

pub(crate) fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

pub(crate) fn say(fd: c_int, news: impl Display) {
    if is_on() && host::may_tend() {
        let process = std::process::id();
        write(format_args!("process {process}, descriptor {fd}: {news}"));
    }
}

pub(crate) fn cannot_serve(program: &[u8], reason: &str) {
    if is_on() {
        let program = String::from_utf8_lossy(program);
        write(format_args!("cannot serve {program}: {reason}"));
    }
}

pub(crate) fn cannot_serve_host(reason: &str) {
    if is_on() {
        // SAFETY: glibc and musl keep the first of the program's words there, or a null.
        let name = unsafe {
            program_invocation_name
                .as_ref()
                .map(|it| CStr::from_ptr(it))
        };
        cannot_serve(name.unwrap_or(c"this program").to_bytes(), reason);
    }
}

fn write(news: impl Display) {
    // std's standard error takes a lock, which a forked child may find held.
    let line = format!("rdmux run: {news}\n");
    let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
}
