//! The `rdmux` command: a proxy and a gateway that carry Redis traffic over RDMA.

#![forbid(unsafe_code)]

mod admission;
mod buffer;
mod cli;
mod guard;
mod io;
mod opening;
mod relay;
mod server;
mod settings;
mod sharing;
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
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
