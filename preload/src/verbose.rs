//! Saying what became of each connection, if `RDMUX_RUN_VERBOSE` is set.

use std::ffi::c_int;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

static IS_ON: AtomicBool = AtomicBool::new(false);

pub(crate) fn start() {
    let is_on = std::env::var_os("RDMUX_RUN_VERBOSE").is_some_and(|it| !it.is_empty() && it != "0");
    IS_ON.store(is_on, Ordering::Relaxed);
}

pub(crate) fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

pub(crate) fn say(fd: c_int, news: impl Display) {
    if is_on() {
        let line = format!(
            "rdmux run: process {}, descriptor {fd}: {news}\n",
            std::process::id()
        );
        // std's standard error takes a lock, which a forked child may find held.
        let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
    }
}
