//! The `rdmux` command: a proxy and a gateway that carry Redis traffic over RDMA.
//!
//! The main thread has the listeners, and gives each new connection to the *worker* thread with the fewest clients.
//! Workers share nothing on the request path. An RDMA port can have only one listener, so one thread listens for all
//! transports and hands connections over before they have a queue pair. Host names are looked up on short-lived
//! threads.
//!
//! Each upstream has a thread that probes it through the client library. Others ask a cluster or the sentinels where
//! the servers are, and check the role of a server that a sentinel names. One more reads the login files again, and
//! carries out reloads. A change of route or of settings raises a counter that workers read once a turn. A caller of
//! `--metrics` or of a control socket (`control.rs`) that has sent its request gets a short-lived thread, which puts
//! its question to the workers between their turns.
//!
//! While 512 new clients wait for the server, the main thread accepts no more.

#![forbid(unsafe_code)]

mod cgroup;
mod cli;
mod control;
mod discovery;
mod doctor;
mod logging;
mod login;
mod mapping;
mod memlock;
mod observe;
mod pause;
mod permit;
mod report;
mod routes;
mod server;
mod settings;
mod status;
mod top;
mod upstream;
mod worker;

use std::process::{self, ExitCode};

fn main() -> ExitCode {
    // A proxy that has lost a worker would accept clients and never answer them.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));

    match cli::run() {
        Ok(code) => code,
        // Whoever was reading, such as `head`, has seen enough.
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn is_broken_pipe(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::BrokenPipe
}
