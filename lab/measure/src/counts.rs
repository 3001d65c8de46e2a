//! `rdmux-measure counts`: what a request costs each process, in counts that a busy machine does not blur.
//!
//! A count is the difference between a short run and a long one, each of new processes, so starting and connecting
//! cancel out.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use rdmux_bench::{Load, own_build};
use rdmux_testkit::{Cluster, Process, Rdmux, Server, redis_program};

use crate::find_program;

#[derive(Debug, clap::Args)]
pub(crate) struct Counts {
    /// The routes to count
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "run,sockets,gateway,cluster"
    )]
    route: Vec<Route>,
    /// The loads, as `COMMAND:SIZE:CLIENTS:PIPELINE`
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "get:64:50:1,set:64:50:16,get:16384:8:1"
    )]
    load: Vec<Load>,
    /// What to count
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "instructions,copies,calls"
    )]
    count: Vec<Tool>,
    /// The rdmux to count, if not the one that was built beside this program
    #[arg(long)]
    rdmux: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Route {
    /// Under `rdmux run`, and by a Unix socket to Redis
    Run,
    /// By TCP on both sides
    Sockets,
    /// By TCP, shared memory and the gateway
    Gateway,
    /// By TCP, to three primaries
    Cluster,
    /// By TCP, in dedicated mode
    Dedicated,
    /// Under `rdmux run`, and by RDMA to Valkey. Run it under lab/card
    Rdma,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Tool {
    /// Instructions outside the kernel, by callgrind
    Instructions,
    /// Bytes copied outside the kernel, by valgrind's DHAT
    Copies,
    /// System calls and wake-ups, by perf, and work requests
    Calls,
}

impl Tool {
    /// The words that go before a program's.
    fn words(self) -> &'static str {
        match self {
            Self::Instructions => "valgrind --tool=callgrind",
            Self::Copies => "valgrind --tool=dhat --mode=copy",
            Self::Calls => "perf stat -x; -e raw_syscalls:sys_enter,context-switches --",
        }
    }

    /// Each count's name, and a text that is on its line of the output.
    fn counts(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Instructions => &[("instructions", "Collected :")],
            Self::Copies => &[("bytes copied", "Total:")],
            Self::Calls => &[
                ("system calls", ";raw_syscalls"),
                ("wake-ups", ";context-switches"),
                ("work requests", "work_requests="),
            ],
        }
    }
}

/// The number that follows `label` in a process's output, or else starts its line.
fn find_count(output: &str, label: &str) -> Option<f64> {
    let (before, after) = output.lines().find_map(|it| it.split_once(label))?;
    let number = |text: &str| {
        let word = text.trim_start().split([' ', ';']).next()?;
        word.replace(',', "").parse().ok()
    };
    number(after).or_else(|| number(before))
}

impl Counts {
    pub(crate) fn run(&self) -> Result<()> {
        let program = find_program(&self.rdmux.clone().map_or_else(own_build, Ok)?)?;
        for &route in &self.route {
            let servers = match route {
                Route::Cluster => Cluster::redis(0, &[]).nodes,
                Route::Rdma => vec![Server::valkey_unlimited(&[])],
                _ => vec![Server::redis(&["--unixsocket", "redis.sock"])],
            };
            for &load in &self.load {
                println!("{route:?}: {load}, for each request");
                let value = vec![b'x'; load.size];
                (servers[0].client()).call_with(&[b"SET", b"key:__rand_int__", &value]);
                for &tool in &self.count {
                    let (program, server) = (&program, &servers[0]);
                    Trial {
                        program,
                        server,
                        route,
                        load,
                        tool,
                    }
                    .report()?;
                }
            }
        }
        Ok(())
    }
}

struct Trial<'a> {
    program: &'a Path,
    server: &'a Server,
    route: Route,
    load: Load,
    tool: Tool,
}

impl Trial<'_> {
    fn report(&self) -> Result<()> {
        // Valgrind is many times slower, and its counts are steadier.
        let rounds = if self.tool == Tool::Calls { 2000 } else { 200 };
        let requests = rounds * self.load.clients * self.load.pipeline;
        let (short, long) = (
            self.outputs(requests / 4)?,
            self.outputs(requests / 4 + requests)?,
        );
        for (name, label) in self.tool.counts() {
            print!("  {name:14}");
            for ((process, short), (_, long)) in short.iter().zip(&long) {
                if let Some((short, long)) = find_count(short, label).zip(find_count(long, label)) {
                    print!("  {process} {:9.2}", (long - short) / requests as f64);
                }
            }
            println!();
        }
        Ok(())
    }

    /// Runs the load, and returns what each process and its tool have printed.
    fn outputs(&self, requests: usize) -> Result<Vec<(&'static str, String)>> {
        let socket = self.server.process.folder().join("redis.sock");
        let unix = format!("unix://{}", socket.display());
        let gateway = (self.route == Route::Gateway).then(|| {
            self.start(
                "gateway",
                &format!("shm://{}.ring", socket.display()),
                &unix,
            )
        });
        let (role, upstream) = match (self.route, &gateway) {
            (_, Some(gateway)) => ("proxy", gateway.url.clone()),
            (Route::Run, _) => ("proxy", unix),
            (Route::Rdma, _) => ("proxy --valkey-memlock unlimited", self.server.rdma_url()),
            (Route::Cluster, _) => ("proxy --cluster", self.server.url()),
            (Route::Dedicated, _) => ("proxy --mode dedicated", self.server.url()),
            _ => ("proxy", self.server.url()),
        };
        let proxy = self.start(role, ":0", &upstream);

        let is_upgraded = matches!(self.route, Route::Run | Route::Rdma);
        let mut command = Command::new(if is_upgraded {
            self.program
        } else {
            "env".as_ref()
        });
        command.args(is_upgraded.then_some("run")).arg("--");
        command.args(self.tool.words().split(' '));
        command.arg(redis_program("benchmark").get_program());
        command
            .args(proxy.host_and_port())
            .args(self.load.to_arguments(requests));
        // Keys that are set are random, so that they spread over a cluster.
        command.args(
            (self.load.command == "set")
                .then_some(["-r", "100000"])
                .into_iter()
                .flatten(),
        );
        let mut client = Process::spawn(&mut command);
        ensure!(client.wait().success(), "{}", client.output());

        let mut outputs = vec![("client", client.output()), ("proxy", stop(proxy.process)?)];
        if let Some(gateway) = gateway {
            outputs.push(("gateway", stop(gateway.process)?));
        }
        Ok(outputs)
    }

    fn start(&self, role: &str, listen: &str, upstream: &str) -> Rdmux {
        let mut command = Command::new("env");
        command.args(self.tool.words().split(' ')).arg(self.program);
        command.args(role.split(' '));
        command.args(["--listen", listen, "--upstream", upstream]);
        // How long it spins depends on the time, which valgrind distorts.
        command.args((self.tool != Tool::Calls).then_some("--poll=event"));
        let mut rdmux = Rdmux::start(&mut command);
        rdmux.process.await_output("connected to");
        rdmux
    }
}

/// Stops rdmux, which under perf is the process's child, and returns the output.
fn stop(mut process: Process) -> Result<String> {
    let id = process.id().to_string();
    let child = fs::read_to_string(format!("/proc/{id}/task/{id}/children"))?;
    let id = child.split_whitespace().next().unwrap_or(&id).parse()?;
    let id = rustix::process::Pid::from_raw(id).context("a process has an id")?;
    rustix::process::kill_process(id, rustix::process::Signal::TERM)?;
    process.wait();
    Ok(process.output())
}
