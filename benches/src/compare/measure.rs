//! One run of one load over one route.

use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rdmux_client::{Connection, Resp3Frame};
use rdmux_harness::{Process, eventually};
use serde::Serialize;

use super::arm::{Arm, Route, Target};
use super::report::Spread;
use crate::load::{KEY, Load};

/// Times are in microseconds, and processor times are for each request.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// Requests a second.
    pub rate: f64,
    pub(super) p50: f64,
    pub(super) p99: f64,
    pub(super) server_cpu: f64,
    /// The proxies' processor time.
    pub proxy_cpu: f64,
    pub(super) gateway_cpu: f64,
    pub(super) client_cpu: f64,
}

/// What a route costs on verbs. Every figure but the locked memory is for one request. A figure is `None` if it cannot
/// be counted from outside the program.
#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Counts {
    pub(super) work_requests: Option<f64>,
    pub(super) completions: Option<f64>,
    pub(super) server_reads: f64,
    /// In the proxy, or where there is none in the benchmark.
    pub(super) system_calls: Option<f64>,
    pub(super) pinned_kib: u64,
}

/// Stores the value, warms the route up, and returns how many requests take about `seconds`.
pub fn calibrate(route: &Route, target: &Target, load: Load, seconds: f64) -> Result<usize> {
    if target.other_nodes.is_empty() {
        Connection::open(&target.place)?.call([b"SET", KEY.as_bytes(), &vec![b'x'; load.size]])?;
    }
    // Against a cluster, redis-benchmark has threads, and stops its clock only at their next tick of
    // 250 ms. Short runs would measure that tick.
    let seconds = match target.other_nodes.is_empty() {
        true => seconds,
        false => seconds.max(6.0),
    };
    let unit = load.clients * load.pipeline;
    let mut requests = unit * 4;
    loop {
        let rate = sample(route, target, load, requests)?.rate / load.proxies as f64;
        if requests as f64 > rate * seconds / 10.0 {
            // Enough that connecting, and starting many benchmarks, are a small part of the run.
            let least = if load.proxies > 1 { 3000 } else { unit * 30 };
            return Ok(((rate * seconds) as usize)
                .max(least)
                .next_multiple_of(unit));
        }
        requests *= 4;
    }
}

/// `requests` is for each of the load's benchmarks.
pub fn sample(route: &Route, target: &Target, load: Load, requests: usize) -> Result<Sample> {
    let places = target.other_nodes.iter().chain([&target.place]);
    let mut servers = places
        .map(Connection::open)
        .collect::<Result<Vec<_>, _>>()?;
    let mut cpu_times = || -> Result<[f64; 4]> {
        let seconds =
            |processes: &[Process]| processes.iter().map(|p| p.cpu_time().as_secs_f64()).sum();
        let used =
            |server: &mut _| Ok(info(server, "used_cpu_sys")? + info(server, "used_cpu_user")?);
        let server = servers.iter_mut().map(used).sum::<Result<f64>>()?;
        Ok([
            server,
            seconds(&route.proxies),
            seconds(route.gateway.as_slice()),
            ended_children_seconds()?,
        ])
    };
    let (before, start) = (cpu_times()?, Instant::now());
    let benchmarks = route
        .urls
        .iter()
        .map(|url| spawn(route.arm.benchmark(url, target, load, requests)?));
    let results = benchmarks
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .map(finish);
    let results = results.collect::<Result<Vec<_>>>()?;
    let (elapsed, after) = (start.elapsed().as_secs_f64(), cpu_times()?);

    let total = (requests * load.proxies) as f64;
    let cpu = |index: usize| (after[index] - before[index]) * 1e6 / total;
    let median =
        |index: usize| Spread::of(results.iter().map(|result| result[index]).collect()).median;
    Ok(Sample {
        rate: if load.proxies == 1 {
            median(0).min(1e9)
        } else {
            total / elapsed
        },
        p50: median(1) * 1e3,
        p99: median(2) * 1e3,
        server_cpu: cpu(0),
        proxy_cpu: cpu(1),
        gateway_cpu: cpu(2),
        client_cpu: cpu(3),
    })
}

/// The processor time of the children that have ended, which during a run are the benchmarks. The kernel counts it
/// in ticks of 10 ms.
fn ended_children_seconds() -> Result<f64> {
    let statistics = std::fs::read_to_string("/proc/self/stat")?;
    let fields = statistics
        .rsplit(')')
        .next()
        .unwrap_or_default()
        .split_whitespace();
    let ticks = fields
        .skip(13)
        .take(2)
        .map(str::parse::<f64>)
        .sum::<Result<f64, _>>()?;
    Ok(ticks / 100.0)
}

/// Takes the counts in a run of its own, with fresh processes, since counting would slow a timed run.
pub(super) fn count(arm: Arm, target: &Target, load: Load, requests: usize) -> Result<Counts> {
    let mut route = arm.start(target, Load { proxies: 1, ..load })?;
    let mut server = Connection::open(&target.place)?;
    let reads = info(&mut server, "total_reads_processed")?;
    // The benchmark waits for its input to close, so that the counting can start first.
    let (command, mut gated) = (
        arm.benchmark(&route.urls[0], target, load, requests)?,
        Command::new("sh"),
    );
    gated
        .args(["-c", "read -r _; exec \"$@\"", "-"])
        .arg(command.get_program());
    gated.args(command.get_args()).stdin(Stdio::piped());
    let mut benchmark = spawn(gated)?;
    let subject = route.proxies.first().map_or(benchmark.id(), Process::id);
    let perf = watch(subject);
    benchmark.stdin.take();
    let mut pinned_kib = 0;
    while benchmark.try_wait()?.is_none() {
        let status = std::fs::read_to_string(format!("/proc/{subject}/status")).unwrap_or_default();
        pinned_kib = pinned_kib.max(number_after(&status, "VmPin:").unwrap_or(0.0) as u64);
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    finish(benchmark)?;

    let mut log = String::new();
    if let Some(proxy) = route
        .proxies
        .first_mut()
        .filter(|_| matches!(arm, Arm::ProxyRdma | Arm::RunRdma))
    {
        proxy.terminate();
        proxy.wait();
        log = proxy.output();
    }
    drop(route);
    let each = |count: f64| count / requests as f64;
    let system_calls = perf.and_then(|mut perf| {
        perf.wait();
        perf.output()
            .lines()
            .find(|line| line.contains("sys_enter"))?
            .split(',')
            .next()?
            .parse()
            .ok()
    });
    Ok(Counts {
        work_requests: number_after(&log, "work_requests=").map(each),
        completions: number_after(&log, "completions=").map(each),
        server_reads: each(info(&mut server, "total_reads_processed")? - reads),
        system_calls: system_calls.map(each),
        pinned_kib,
    })
}

/// Counts a process's system calls until it ends, if perf is installed.
fn watch(process: u32) -> Option<Process> {
    Command::new("perf").arg("--version").output().ok()?;
    let arguments = [
        "stat",
        "-x,",
        "-e",
        "raw_syscalls:sys_enter",
        "-p",
        &process.to_string(),
    ];
    let mut perf = Process::spawn(Command::new("perf").args(arguments));
    let descriptors = format!("/proc/{}/fd", perf.id());
    eventually("perf is counting", || {
        let mut open = std::fs::read_dir(&descriptors)
            .into_iter()
            .flatten()
            .flatten();
        open.any(|fd| {
            fd.path()
                .read_link()
                .is_ok_and(|to| to.ends_with("anon_inode:[perf_event]"))
        }) || perf.has_exited()
    });
    Some(perf)
}

fn spawn(mut command: Command) -> Result<Child> {
    let child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    child.with_context(|| format!("cannot run {command:?}"))
}

/// The rate, and the median and 99th percentile in milliseconds.
fn finish(benchmark: Child) -> Result<[f64; 3]> {
    let output = benchmark.wait_with_output()?;
    let [text, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    ensure!(
        output.status.success(),
        "the benchmark failed: {text}{errors}"
    );
    let line = text
        .lines()
        .rfind(|line| line.starts_with('"'))
        .unwrap_or_default();
    let field = |index| line.split(',').nth(index)?.trim_matches('"').parse().ok();
    let figures = || Some([field(1)?, field(4)?, field(6)?]);
    figures().with_context(|| format!("the benchmark printed no result: {text}{errors}"))
}

fn info(server: &mut Connection, field: &str) -> Result<f64> {
    let info = server.call(["INFO"])?;
    number_after(info.as_str().unwrap_or_default(), &format!("{field}:"))
        .with_context(|| format!("INFO has no {field}"))
}

fn number_after(text: &str, label: &str) -> Option<f64> {
    text.split_once(label)?
        .1
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}
