//! A software device with liburma's interface, for tests. No shipped program depends on it.
//!
//! It moves real bytes between processes, on threads of its own and some time after they are posted, and
//! raises real events. What hardware would refuse gets an error record. A call that the guides forbid gets
//! an error, a line on standard error, and a place in `urma_test_misuses`.
//!
//! `URMA_TEST_FAULT` can be `init` or `no-device`, and `urma_test_inject` fails a Jetty or its device.

#![allow(unsafe_code)]

#[allow(
    dead_code,
    reason = "the device reads other fields than the transport does"
)]
#[path = "../../../transport/src/fabric/urma/abi.rs"]
mod abi;
mod control;
mod data;
mod engine;
mod objects;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

/// Where the shared library is, for a test program of a crate that depends on this one.
pub fn library() -> PathBuf {
    let program = std::env::current_exe().expect("a program has a path");
    program.with_file_name("librdmux_urma_device.so")
}
