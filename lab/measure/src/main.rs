//! The `rdmux-measure` command. docs/performance.md says how it is used.

#![forbid(unsafe_code)]

mod cache;
mod cluster;
mod counts;
mod cpu;
mod fairness;
mod ring;
mod subscribers;
mod tls;
mod turns;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

/// Measures what one feature or one change of rdmux costs.
#[derive(Debug, Parser)]
#[command(name = "rdmux-measure")]
enum Cli {
    /// Counts the instructions, copies, system calls, wake-ups and work requests of a request, in each process
    Counts(counts::Counts),
    /// Compares the proxy's processor time for each request with that of another build of rdmux
    Cpu(cpu::Builds),
    /// Compares the proxy's cost in a cluster with its cost with one server, and times a pipeline on one hash tag
    Cluster(cluster::ClusterCosts),
    /// Compares the server's cost for a message to many subscribers, directly and with --share-subscriptions
    Subscribers(subscribers::Subscribers),
    /// Compares the rate with --cache and without, for one hot key and for a million keys
    Cache(cache::CacheGains),
    #[command(hide = true)]
    Mix(cache::Mix),
    /// Compares each route's rate with TLS and without
    Tls(tls::TlsCosts),
    /// Times one client's GETs beside another that pipelines large values, directly and through rdmux
    Neighbour(fairness::Neighbour),
    /// Runs greedy loads against a proxy whose address space is capped, and fails if it dies
    Memory(fairness::Memory),
    /// Times one client's GETs while many RDMA links open and close
    Opening(fairness::Opening),
    /// Measures the ring alone, against loopback TCP and memcpy
    Ring,
}

fn main() -> ExitCode {
    rdmux_testkit::raise_descriptor_limit();
    rdmux_bench::exit_code(match Cli::parse() {
        Cli::Counts(counts) => counts.run(),
        Cli::Cpu(builds) => builds.run(),
        Cli::Cluster(costs) => costs.run(),
        Cli::Subscribers(subscribers) => subscribers.run(),
        Cli::Cache(gains) => gains.run(),
        Cli::Mix(mix) => mix.run(),
        Cli::Tls(costs) => costs.run(),
        Cli::Neighbour(neighbour) => neighbour.run(),
        Cli::Memory(memory) => memory.run(),
        Cli::Opening(opening) => opening.run(),
        Cli::Ring => ring::run(),
    })
}

/// The whole path, since each process starts in a folder of its own.
fn find_program(program: &Path) -> Result<PathBuf> {
    let whole = program.canonicalize().ok().filter(|path| path.is_file());
    whole.with_context(|| {
        format!(
            "there is no program {}. Build it with: cargo build --release -p rdmux",
            program.display()
        )
    })
}
