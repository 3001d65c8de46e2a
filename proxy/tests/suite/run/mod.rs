//! `rdmux run`, and its preload library. Real clients under it are in `clients`.

mod calls;
mod command;
mod confined;
mod faults;
mod hosts;
mod offers;

use std::path::PathBuf;
use std::process::Command;

use rdmux_testkit::{Process, Rdmux, eventually, redis_program, run};
use tempfile::TempDir;

use crate::operations::{rdmux, status};

/// `command`, under `rdmux run` with these flags.
pub(crate) fn preloaded(flags: &[&str], command: &Command) -> Command {
    let mut outer = rdmux(&["run"]);
    outer.args(flags).arg("--");
    outer.arg(command.get_program()).args(command.get_args());
    outer.envs(
        command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    outer
}

/// How many of its clients `rdmux status` shows as upgraded.
pub(crate) fn upgraded(proxy: &Rdmux) -> usize {
    let status = status(proxy);
    let clients = status["clients"].as_array().unwrap().iter();
    clients.filter(|it| it["upgraded"] == true).count()
}

/// What a verbose library says of one PING by redis-cli.
fn verdict(port: &str) -> String {
    let mut cli = preloaded(&["-v"], redis_program("cli").args(["-p", port, "PING"]));
    let output = printed(&mut cli);
    output.strip_suffix("PONG\n").expect(&output).into()
}

/// What a command that succeeds prints, on both its outputs.
fn printed(command: &mut Command) -> String {
    String::from_utf8(run(command, b"")).unwrap()
}

fn source(name: &str) -> String {
    format!("{}/tests/programs/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// One of the C programs in ../programs, compiled.
struct Program(TempDir);

impl Program {
    fn build(source: &str) -> Self {
        let flags = [
            "-O1",
            "-U_FORTIFY_SOURCE",
            "-D_FORTIFY_SOURCE=2",
            "-pthread",
        ];
        Self::build_with("cc", &flags, source)
    }

    fn build_with(compiler: &str, flags: &[&str], name: &str) -> Self {
        let (program, mut cc) = (Self(tempfile::tempdir().unwrap()), Command::new(compiler));
        cc.args(flags).args([&source(name), "-o"]);
        run(cc.arg(program.path()), b"");
        program
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("program")
    }

    fn command(&self, proxy: &Rdmux, argument: &str) -> Command {
        let mut command = Command::new(self.path());
        let address = proxy.url.strip_prefix("unix://");
        command.args([
            address.unwrap_or_else(|| proxy.host_and_port()[3]),
            argument,
        ]);
        command
    }
}

/// Starts a program that connects and then waits for a line, and sends that once it is the proxy's one upgraded client.
fn start_upgraded(proxy: &Rdmux, command: &Command) -> Process {
    eventually("earlier ones have gone", || upgraded(proxy) == 0);
    let mut process = Process::spawn(&mut preloaded(&[], command));
    process.await_output("ready");
    eventually("it is upgraded", || upgraded(proxy) == 1);
    process.feed(b"\n");
    process
}
