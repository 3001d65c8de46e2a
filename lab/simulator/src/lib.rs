//! A deterministic simulator for the engine.
//!
//! A seed chooses a scenario: the settings, one server or a cluster, the
//! clients and their requests, and which faults may strike. The run then interleaves the engine, the
//! clients and the servers at random on a fake clock, and checks these invariants as it goes:
//!
//! - Each client's replies are those of a direct connection, in order, or an error that says that a
//!   request has not run, or the client has been closed. Only a limit, or a fault that could have touched the client
//!   and has yet to pass, excuses such an error or a close.
//! - Reads and writes of shared keys are linearizable, also against a writer that goes round the proxy, and against
//!   expiries and flushes when the cache is on. With `--cache-staleness`, a read is no older than that.
//! - No write runs twice, out of order, on the wrong node or under another identity.
//! - A transaction commits all that the client queued, or nothing, and none of it runs outside.
//! - A subscriber gets the messages of its own channels only, in order and with no gap.
//! - A script that a client has sent is known on every node.
//! - A link that others will use has no state, and a spare owes no reply.
//! - Every waiting client has something that will wake it, and in the end is answered.
//! - Links and buffers stay within their limits, and return to zero. At a limit on buffers, a
//!   client that has little outstanding is not closed.
//! - One server that cannot be reached shows as a close, and never as an error. Except across a pause, no
//!   client has writes run on two servers or two starts of one, whatever its user may ask of them. No link outlives a reload to another.
//! - No client gains a right. One that the server has killed runs nothing more. A remote one runs nothing that is
//!   kept for local clients, and without `--allow` nothing on a server that has no password.
//! - No new client waits while a new connection would be served, and no request on a lane outlives
//!   `--request-timeout`.
//! - Valkey's RDMA links fit in its locked memory. A link is recycled only if `RESET` would make it as good as new, and
//!   with no fault, only a client that leaves something unfinished costs Valkey a link.
//! - Once a pause has found nothing in flight, no client's write runs until it ends. A client with no state at the server
//!   is neither refused nor closed if the server is then replaced or restarted.
//! - After a password has been withdrawn, ordinary commands go on, and any other is served or is told to
//!   log in again.

#![forbid(unsafe_code)]

mod cases;
mod client;
mod history;
mod messages;
pub mod model;
mod network;
mod oracle;
mod pauses;
mod scenario;
pub mod script;
mod servers;
mod tally;
mod trace;
mod troubles;
mod valkey;
mod world;

use std::fmt;
use std::panic::{self, AssertUnwindSafe};

pub use cases::{CASES, Case};
pub use tally::Tally;
use world::World;

/// How many of a failed run's last events are shown.
const TRACE_LENGTH: usize = 60;

/// A broken invariant, and how to see it again.
#[derive(Debug)]
pub struct Failure {
    /// The seed of the run.
    pub seed: u64,
    /// What went wrong.
    pub violation: String,
    /// The scenario, and then the events that led up to it.
    pub trace: Vec<String>,
}

/// Runs one seed. If that fails, it is run again to record the trace.
pub fn run(seed: u64) -> Result<Tally, Failure> {
    attempt(seed, None).map_err(|violation| {
        let (_, mut trace) = trace::record(|| attempt(seed, None));
        if trace.len() > TRACE_LENGTH {
            trace.drain(1..trace.len() - TRACE_LENGTH + 1);
        }
        Failure {
            seed,
            violation,
            trace,
        }
    })
}

/// Runs one seed, and returns its outcome with every event.
pub fn replay(seed: u64) -> (Result<Tally, String>, Vec<String>) {
    trace::record(|| attempt(seed, None))
}

fn attempt(seed: u64, case: Option<&'static Case>) -> Result<Tally, String> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| World::new(seed, case).run()));
    outcome.unwrap_or_else(|_| Err("it panicked".into()))
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            seed,
            violation,
            trace,
        } = self;
        writeln!(f, "{}\nseed {seed}: {violation}", trace.join("\n"))?;
        write!(
            f,
            "`make simulate ARGS='--replay {seed}'` shows the whole run."
        )
    }
}
