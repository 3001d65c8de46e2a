//! The `rdmux` command: a proxy and a gateway that carry Redis traffic over RDMA.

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
