//! The `rdmux` command.

use std::process::Command;

use crate::{Client, Process};

/// A proxy or a gateway that is listening.
#[derive(Debug)]
pub struct Rdmux {
    /// Its process.
    pub process: Process,
    /// Its first listener's address.
    pub url: String,
}

impl Rdmux {
    /// Starts `command`, whose arguments are complete, and waits until it listens.
    pub fn start(command: &mut Command) -> Self {
        Self::adopt(Process::spawn(command))
    }

    /// Waits until a process that is starting listens.
    pub fn adopt(mut process: Process) -> Self {
        process.await_output("listening on ");
        let output = process.output();
        let rest = output.split_once("listening on ").unwrap().1;
        let url = rest.split_whitespace().next().unwrap().to_owned();
        Self { process, url }
    }

    /// A connection through it.
    pub fn client(&self) -> Client {
        Client::connect(&self.url)
    }

    /// Its listener's host and port, as the arguments that redis-cli and its kin take.
    pub fn host_and_port(&self) -> [&str; 4] {
        let (host, port) = self
            .url
            .split_once("://")
            .unwrap()
            .1
            .rsplit_once(':')
            .unwrap();
        ["-h", host, "-p", port]
    }
}
