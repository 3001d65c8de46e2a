//! Real servers and a plain RESP client, for rdmux's benchmarks and tests. Everything here panics on failure.

#![forbid(unsafe_code)]

mod client;
mod cluster;
mod process;
mod rdmux;
mod server;

use std::time::{Duration, Instant};

pub use client::{Client, bulk, encode};
pub use cluster::Cluster;
pub use process::{Process, run};
pub use rdmux::Rdmux;
pub use server::{Server, redis_program, valkey_program, with_locked_memory};

/// How long anything may take before it counts as a failure. The emulated guest is slow.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(
            (start.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(100)),
        );
    }
}

/// The address of this host's RDMA interface.
pub fn rdma_host() -> String {
    std::env::var("RDMA_ADDR").expect("RDMA_ADDR must name an address of an RDMA interface")
}

/// A loopback port that is free, and that the kernel will not hand to anyone by chance.
pub fn free_port() -> u16 {
    use std::sync::atomic::{AtomicU32, Ordering};
    static NEXT: AtomicU32 = AtomicU32::new(0);
    loop {
        let number = std::process::id() * 997 + NEXT.fetch_add(1, Ordering::Relaxed);
        let port = 11_000 + (number % 10_000) as u16;
        if std::net::TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// Lets this process open as many descriptors as its hard limit allows.
pub fn raise_descriptor_limit() {
    use rustix::process::{Resource, getrlimit, setrlimit};
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
}
