//! Redis and Valkey.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Client, Process, free_port, rdma_host};

/// A server with no data, on a TCP port of its own.
#[derive(Debug)]
pub struct Server {
    /// Its process.
    pub process: Process,
    /// Its TCP port on loopback, and for Valkey its RDMA port too.
    pub port: u16,
    command: Command,
}

impl Server {
    /// Starts the system's Redis.
    pub fn redis(arguments: &[&str]) -> Self {
        Self::start(redis_program("server"), arguments)
    }

    /// Starts Valkey with an RDMA port, and TCP at the same address and on loopback. It has the usual 8 MiB of
    /// lockable memory, and on the software card its queues count against that.
    pub fn valkey(arguments: &[&str]) -> Self {
        let mut command = with_locked_memory(8192, &valkey_program("server"));
        command.env("CARD_LOCKS_QUEUES", "1");
        Self::with_rdma(command, arguments)
    }

    /// The same with this process's own limit, which must be ample.
    pub fn valkey_unlimited(arguments: &[&str]) -> Self {
        Self::with_rdma(valkey_program("server"), arguments)
    }

    /// The same for any command that runs Valkey.
    pub fn with_rdma(command: Command, arguments: &[&str]) -> Self {
        let (host, port) = (rdma_host(), free_port());
        let own = format!(
            "--rdma-bind {host} --rdma-port {port} --bind 127.0.0.1 {host} --protected-mode no"
        );
        let own: Vec<_> = own.split(' ').collect();
        Self::start_on(command, port, &[&own, arguments].concat())
    }

    /// Starts any server program.
    pub fn start(command: Command, arguments: &[&str]) -> Self {
        Self::start_on(command, free_port(), arguments)
    }

    fn start_on(mut command: Command, port: u16, arguments: &[&str]) -> Self {
        command.args([
            "--port",
            &port.to_string(),
            "--bind",
            "127.0.0.1",
            "--save",
            "",
        ]);
        command
            .args(["--enable-debug-command", "yes"])
            .args(arguments);
        Self {
            process: Self::spawn(&mut command),
            port,
            command,
        }
    }

    fn spawn(command: &mut Command) -> Process {
        let mut process = Process::spawn(command);
        process.await_output("Ready to accept connections");
        process
    }

    /// Kills it, and starts it again on the same port.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Self::spawn(&mut self.command);
    }

    /// Its TCP address.
    pub fn url(&self) -> String {
        format!("tcp://127.0.0.1:{}", self.port)
    }

    /// Valkey's RDMA address.
    pub fn rdma_url(&self) -> String {
        format!("rdma://{}:{}", rdma_host(), self.port)
    }

    /// A direct connection.
    pub fn client(&self) -> Client {
        Client::connect(&self.url())
    }
}

/// `command`, with a locked-memory limit of `kib` that it cannot ignore even as root.
pub fn with_locked_memory(kib: u32, command: &Command) -> Command {
    let drop_root = "$( ((EUID)) || echo setpriv --bounding-set=-all --inh-caps=-all)";
    let mut shell = Command::new("bash");
    shell.args([
        "-c",
        &format!("ulimit -l {kib} && exec {drop_root} \"$@\""),
        "-",
    ]);
    shell.arg(command.get_program()).args(command.get_args());
    shell
}

/// One of the system's `redis-*` programs.
pub fn redis_program(name: &str) -> Command {
    Command::new(format!("redis-{name}"))
}

/// One of the `valkey-*` programs that were built with RDMA.
pub fn valkey_program(name: &str) -> Command {
    Command::new(valkey_folder().join(format!("src/valkey-{name}")))
}

fn valkey_folder() -> PathBuf {
    let folder = std::env::var_os("VALKEY_DIR")
        .expect("VALKEY_DIR must name a Valkey source tree that was built with RDMA");
    Path::new(&folder).canonicalize().unwrap()
}
