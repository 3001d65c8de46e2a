//! All of rdmux-harness, and the helpers that only tests need. Everything here panics on failure.

#![forbid(unsafe_code)]

mod balancer;
mod module;

use std::path::PathBuf;

pub use balancer::Balancer;
pub use module::Module;
pub use rdmux_harness::*;

/// Bytes that depend only on the length.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

/// Another package's command, which `cargo test --workspace` builds beside the running test.
pub fn built(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let path = test.ancestors().nth(2).unwrap().join(name);
    assert!(
        path.exists(),
        "there is no {}; test with --workspace",
        path.display()
    );
    path
}
