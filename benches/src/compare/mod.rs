//! Running each load over each route, in interleaved rounds.

pub(crate) mod arm;
mod chart;
pub(crate) mod measure;
pub(crate) mod report;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rdmux_harness::{Cluster, Server, rdma_host};
use rdmux_protocol::capacity::{Memlock, USUAL_GRANT};

use crate::load::Load;
use arm::{Arm, Target};
use report::{Report, Row, Section};

const HOST_LOADS: &str = "get:64:1:1 get:64:50:1 get:64:50:16 get:16384:8:1 get:262144:8:1 set:64:50:1 set:1024:50:16 \
                          set:262144:8:1 get:4194304:8:1 set:4194304:8:1 get:64:1000:1 get:64:10000:1 get:64:2:1:20";
const QUICK_LOADS: &str = "get:64:1:1 get:64:50:1 get:64:50:16 get:262144:8:1 set:262144:8:1 get:4194304:8:1 \
                           set:4194304:8:1";
/// Their keys are random, so a GET would find nothing.
const CLUSTER_LOADS: &str = "set:64:50:1 set:64:50:16";
const VERBS_LOADS: &str = "get:64:1:1 get:64:8:1 get:64:50:1 get:64:50:16 set:1024:50:1 get:16384:8:1 \
                           set:16384:8:1 get:262144:8:1 set:262144:8:1 get:4194304:8:1 set:4194304:8:1";

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct Plan {
    /// A load, as `COMMAND:SIZE:CLIENTS:PIPELINE[:PROXIES]`; may be repeated [default: a selection]
    #[arg(long)]
    load: Vec<Load>,
    /// Add GET and SET of 64 B, 1 KiB and 256 KiB, from 1, 50 and 1,000 clients, pipelined and not
    #[arg(long)]
    grid: bool,
    /// Take about two minutes: the main loads and routes, in three short rounds
    #[arg(long, conflicts_with_all = ["grid", "only", "load", "rounds", "seconds"])]
    quick: bool,
    /// Run only the routes whose names hold one of these
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// How many times to run each load over each route
    #[arg(long, default_value = "5", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// About how many seconds one run takes
    #[arg(long, default_value = "1")]
    seconds: f64,
    /// Where to write the table, the JSON and the chart
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
}

pub(crate) fn on_host(plan: &Plan) -> Result<()> {
    let plan = &plan.or_quick(&[
        "direct",
        "HAProxy",
        "twemproxy",
        "rdmux to shm",
        "run to TCP",
    ])?;
    let server = Server::redis(&["--unixsocket", "redis.sock", "--maxclients", "12000"]);
    let target = Target {
        socket: Some(server.process.folder().join("redis.sock")),
        ..Target::of_server(&server)
    };
    let mut sections = plan.run(plan.loads(HOST_LOADS)?, Arm::ON_HOST, &target)?;
    drop(server);
    if plan.load.is_empty() && Arm::ON_CLUSTER.iter().any(|&arm| plan.wants(arm)) {
        let cluster = Cluster::redis(0, &[]);
        let target = Target::of_cluster(&cluster);
        sections.extend(plan.run(parse_loads(CLUSTER_LOADS)?, Arm::ON_CLUSTER, &target)?);
    }
    Report::new(
        "host",
        "TCP, Unix sockets and shared memory on one host; no RDMA",
        sections,
    )
    .write(&plan.out)
}

/// `remote` is the place of another host's Valkey, and its limit on locked memory.
pub(crate) fn on_verbs(remote: Option<(String, Memlock)>, plan: &Plan) -> Result<()> {
    let (plan, mut server) = (&plan.or_quick(&["direct", "RDMA"])?, None);
    let (place, memlock) = remote.unwrap_or_else(|| {
        let valkey = server.insert(Server::valkey_unlimited(&[]));
        (
            format!("{}:{}", rdma_host(), valkey.port),
            Memlock::Unlimited,
        )
    });
    let loads = plan.loads(VERBS_LOADS)?;
    // Each route that uses RDMA has a few links beside valkey-benchmark's, and none may overflow to TCP.
    let links = loads
        .iter()
        .map(|it| it.clients.min(1000) + 16 * it.proxies)
        .max()
        .unwrap_or(0);
    ensure!(
        links <= memlock.capacity(USUAL_GRANT).budget(),
        "these loads need {links} RDMA links, which {memlock} of locked memory cannot hold. Raise Valkey's limit"
    );
    let transport = describe_devices()?;
    let sections = plan.run(
        loads,
        Arm::ON_VERBS,
        &Target {
            place,
            memlock,
            is_valkey: true,
            socket: None,
            other_nodes: Vec::new(),
        },
    )?;
    Report::new("verbs", &transport, sections).write(&plan.out)
}

/// Describes this host's RDMA devices, so that results from an emulated one cannot be taken for a real card's.
pub fn describe_devices() -> Result<String> {
    if std::env::var_os("CARD_FABRIC").is_some() {
        return Ok("verbs on the software card, which is shared memory and no RDMA card".into());
    }
    let devices =
        std::fs::read_dir("/sys/class/infiniband").context("this host has no RDMA device")?;
    let devices: Vec<_> = devices
        .flatten()
        .map(|device| device.file_name().display().to_string())
        .collect();
    let caveat = if devices.iter().any(|name| name.starts_with("rxe")) {
        ", which is Soft-RoCE and no card"
    } else {
        ""
    };
    Ok(format!("verbs on {}{caveat}", devices.join(", ")))
}

fn parse_loads(text: &str) -> Result<Vec<Load>> {
    text.split_whitespace().map(str::parse).collect()
}

impl Plan {
    /// Applies `--quick`, which runs the routes whose names hold one of these.
    fn or_quick(&self, routes: &[&str]) -> Result<Self> {
        let mut plan = self.clone();
        if self.quick {
            (plan.load, plan.rounds, plan.seconds) = (parse_loads(QUICK_LOADS)?, 3, 0.6);
            plan.only = routes.iter().map(|&it| it.into()).collect();
        }
        Ok(plan)
    }

    fn loads(&self, usual: &str) -> Result<Vec<Load>> {
        let mut loads = self.load.clone();
        if loads.is_empty() {
            loads = parse_loads(usual)?;
        }
        let extra = Load::grid()
            .into_iter()
            .filter(|load| self.grid && !loads.contains(load));
        loads.extend(extra.collect::<Vec<_>>());
        Ok(loads)
    }

    fn wants(&self, arm: Arm) -> bool {
        self.only.is_empty() || self.only.iter().any(|part| arm.name().contains(part))
    }

    fn run(&self, mut loads: Vec<Load>, arms: &[Arm], target: &Target) -> Result<Vec<Section>> {
        let arms_for = |load: Load| {
            arms.iter()
                .filter(|&&arm| self.wants(arm))
                .filter(move |arm| arm.takes(load))
        };
        loads.retain(|&load| arms_for(load).next().is_some());
        let runs = loads.iter().flat_map(|&load| arms_for(load)).count() * usize::from(self.rounds);
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}, {eta} left: {msg}")?;
        let progress = ProgressBar::new(runs as u64).with_style(style);

        let mut sections = Vec::new();
        for load in loads {
            if progress.is_hidden() {
                eprintln!("{}/{runs}: {load}", progress.position());
            }
            let mut routes = Vec::new();
            for arm in arms_for(load) {
                let route = arm.start(target, load)?;
                let requests = measure::calibrate(&route, target, load, self.seconds)?;
                routes.push((route, requests, Vec::new()));
            }
            for _ in 0..self.rounds {
                for (route, requests, samples) in &mut routes {
                    progress.set_message(format!("{load}, {}", route.arm.name()));
                    samples.push(measure::sample(route, target, load, *requests)?);
                    progress.inc(1);
                }
                // Rotate the order, so that no route always runs first, or always inherits what another has left
                // behind.
                let shift = routes.len().min(1);
                routes.rotate_left(shift);
            }
            routes.sort_by_key(|(route, ..)| arms.iter().position(|arm| *arm == route.arm));
            let rows = routes.into_iter().map(|(route, requests, samples)| {
                let arm = route.arm;
                drop(route);
                let counts =
                    (arms == Arm::ON_VERBS).then(|| measure::count(arm, target, load, requests));
                Ok(Row::new(arm, &samples, counts.transpose()?))
            });
            sections.push(Section::new(load, rows.collect::<Result<_>>()?));
        }
        progress.finish_and_clear();
        Ok(sections)
    }
}
