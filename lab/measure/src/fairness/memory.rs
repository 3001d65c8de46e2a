//! `rdmux-measure memory`: whether the proxy survives greedy loads with its address space capped.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use indicatif::ProgressIterator;
use rdmux_diagnose::page::Table;
use rdmux_diagnose::units;
use rdmux_testkit::{Cluster, Process, Rdmux, Server, encode, eventually, noise};

use super::crowd::Crowd;
use super::loads::{LOADS, Load};
use crate::find_program;

/// The cap is this, and twice `--max-total-buffer`.
const OVERHEAD: usize = 200 << 20;

/// What the proxy leaves unread piles up in the server, which must not take the whole host.
const SERVER_FLAGS: [&str; 2] = ["--maxmemory-clients", "4gb"];

const TICK: Duration = Duration::from_millis(10);

/// A proxy that uses under a twentieth of a processor for this long has taken in its load.
const QUIET: Duration = Duration::from_millis(500);

#[derive(Debug, clap::Args)]
pub(crate) struct Memory {
    /// The rdmux to measure
    program: PathBuf,
    /// Multiply each load's clients or requests by this
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=20))]
    scale: u16,
    /// Run only these loads
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(LOADS.map(|load| load.name)))]
    only: Vec<String>,
    /// How long a load may take. Requests that are unanswered by then have failed
    #[arg(long, value_name = "TIME", default_value = "300s", value_parser = units::duration)]
    timeout: Duration,
}

/// Follows a proxy's use of resources, which cannot be read once it has died.
#[derive(Debug)]
struct Gauge {
    process: Process,
    deadline: Instant,
    peak_kib: u64,
    cpu_time: Duration,
    fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Alive,
    /// It was alive at the deadline, and was killed to end the load.
    TimedOut,
    Died,
}

impl Memory {
    pub(crate) fn run(&self) -> Result<()> {
        let program = find_program(&self.program)?;
        (Command::new("prlimit").arg("--version").output())
            .context("cannot run prlimit, which sets the cap. Install util-linux")?;
        let is_wanted =
            |load: &&Load| self.only.is_empty() || self.only.iter().any(|it| it == load.name);
        let loads: Vec<_> = LOADS.iter().filter(is_wanted).collect();
        let mut table = Table::new("Load|Cap MiB|Survived|Peak MiB|CPU s|Failed|Of");
        let mut deaths = Vec::new();
        for load in loads.into_iter().progress() {
            let count = load.count * usize::from(self.scale);
            let (gauge, (failures, requests)) = self.measure(&program, load, count)?;
            let survived = match gauge.fate {
                Fate::Alive => "yes",
                Fate::TimedOut => "yes, timed out",
                Fate::Died => {
                    deaths.push(format!("{}: {}", load.name, gauge.last_words()));
                    "NO"
                }
            };
            table.push(vec![
                format!("{}: {count} {}", load.name, load.what),
                (cap(load) >> 20).to_string(),
                survived.into(),
                (gauge.peak_kib >> 10).to_string(),
                format!("{:.2}", gauge.cpu_time.as_secs_f64()),
                failures.to_string(),
                requests.to_string(),
            ]);
        }
        table.write(&mut io::stdout().lock())?;
        ensure!(
            deaths.is_empty(),
            "the proxy died under\n{}",
            deaths.join("\n")
        );
        Ok(())
    }

    /// Returns how many requests failed too, and of how many.
    fn measure(
        &self,
        program: &Path,
        load: &Load,
        count: usize,
    ) -> Result<(Gauge, (usize, usize))> {
        let servers = match load.is_on_cluster {
            true => Cluster::redis(0, &SERVER_FLAGS).nodes,
            false => vec![Server::redis(&SERVER_FLAGS)],
        };
        let Rdmux { process, url } = start(program, load, &servers[0])?;
        let (crowd, mut direct) = (Crowd::new(&url), servers[0].client());
        let mut gauge = Gauge::new(process, self.timeout);
        let stayers = gauge.during(|| (load.run)(&crowd, &mut direct, count));
        gauge.await_quiet();
        let request = encode(&[&b"SET"[..], b"bystander", &noise(200_000)]);
        gauge.during(|| crowd.connect().call(&request, "+OK"));
        // The proxy may have been quiet only because the server was still writing the replies.
        gauge.await_quiet();
        drop(stayers);
        // A proxy that is dying closes its sockets before it can be seen to have ended.
        gauge.await_quiet();
        Ok((gauge, crowd.tally()))
    }
}

fn cap(load: &Load) -> usize {
    2 * load.max_total_buffer + OVERHEAD
}

fn start(program: &Path, load: &Load, server: &Server) -> Result<Rdmux> {
    let mut command = Command::new("prlimit");
    command
        .args(["--core=0", &format!("--as={}", cap(load))])
        .arg(program);
    command.args(["proxy", "--listen", ":0", "--upstream", &server.url()]);
    command.args(["--max-total-buffer", &load.max_total_buffer.to_string()]);
    command.args(load.is_on_cluster.then_some("--cluster"));
    let mut process = Process::spawn(command.env("RUST_BACKTRACE", "0"));
    let is_listening = |process: &Process| process.output().contains("listening on ");
    eventually("it starts", || {
        process.has_exited() || is_listening(&process)
    });
    ensure!(
        is_listening(&process),
        "{} does not start under a cap of {} MiB. It printed: {}",
        program.display(),
        cap(load) >> 20,
        process.output()
    );
    Ok(Rdmux::adopt(process))
}

impl Gauge {
    fn new(process: Process, timeout: Duration) -> Self {
        Self {
            process,
            deadline: Instant::now() + timeout,
            peak_kib: 0,
            cpu_time: Duration::ZERO,
            fate: Fate::Alive,
        }
    }

    fn during<T: Send>(&mut self, job: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let job = scope.spawn(job);
            while !job.is_finished() {
                self.tick();
            }
            job.join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn await_quiet(&mut self) {
        while self.fate == Fate::Alive {
            let (start, before) = (Instant::now(), self.cpu_time);
            while start.elapsed() < QUIET {
                self.tick();
            }
            if self.cpu_time - before < QUIET / 20 {
                return;
            }
        }
    }

    fn tick(&mut self) {
        thread::sleep(TICK);
        if self.fate != Fate::Alive {
            return;
        }
        if self.process.has_exited() {
            self.fate = Fate::Died;
            return;
        }
        self.cpu_time = self.cpu_time.max(self.process.cpu_time());
        self.peak_kib = self.read_peak().unwrap_or(self.peak_kib);
        if Instant::now() >= self.deadline {
            self.process.kill();
            self.fate = Fate::TimedOut;
        }
    }

    /// Returns `None` for a process that is ending.
    fn read_peak(&self) -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).ok()?;
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))?;
        line.split_whitespace().next()?.parse().ok()
    }

    fn last_words(&self) -> String {
        let output = self.process.output();
        let last = output.lines().rfind(|line| !line.starts_with("note: "));
        last.unwrap_or_default().into()
    }
}
