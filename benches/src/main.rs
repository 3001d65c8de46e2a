//! The `rdmux-bench` command. docs/performance.md and docs/congestion.md say how it is used.

#![forbid(unsafe_code)]

mod compare;
mod fairness;
mod fleet;
mod library;
mod load;
mod ring;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use rdmux_transport::Memlock;

/// Measures rdmux beside its peers, and drives load from many hosts at once.
#[derive(Debug, Parser)]
#[command(name = "rdmux-bench", version)]
enum Cli {
    /// Runs a scenario's flows, on its agents or on this host
    Run(fleet::Run),
    /// Waits to run flows for `rdmux-bench run`
    Agent(fleet::Agent),
    /// Compares direct TCP, HAProxy, twemproxy and rdmux on this host
    Host(compare::Plan),
    /// Compares TCP and RDMA routes to Valkey, which it starts unless --server is given
    Verbs {
        /// Another host's Valkey, as HOST:PORT. It must listen there by both TCP and RDMA, with no
        /// password. Its key `key:__rand_int__` is overwritten
        #[arg(long, requires = "valkey_memlock")]
        server: Option<String>,
        /// That Valkey's limit on locked memory, or `unlimited`. valkey-benchmark locks over 3 MiB there for
        /// each client, and crashes a Valkey that cannot hold them
        #[arg(long, value_name = "SIZE", requires = "server")]
        valkey_memlock: Option<Memlock>,
        #[command(flatten)]
        plan: compare::Plan,
    },
    /// Compares the proxy's processor time for each request with that of another build of rdmux
    Cpu(compare::Builds),
    /// Compares the proxy's cost in a cluster with its cost with one server, and times a pipeline on one hash tag
    Cluster(compare::ClusterCosts),
    /// Compares the server's cost for a message to many subscribers, directly and with --share-subscriptions
    Subscribers(compare::Subscribers),
    /// Compares each route's rate with TLS and without
    Tls(compare::TlsCosts),
    /// Times one client's GETs beside another that pipelines large values, directly and through rdmux
    Neighbour(fairness::Neighbour),
    /// Runs greedy loads against a proxy whose address space is capped, and fails if it dies
    Memory(fairness::Memory),
    /// Times one client's GETs while many RDMA links open and close
    Opening(fairness::Opening),
    /// Measures the ring alone, against loopback TCP and memcpy
    Ring,
    /// Runs one load with a Rust client library, and prints it as `redis-benchmark --csv` does
    Library(library::Run),
    /// Writes the man pages into a folder
    #[command(hide = true)]
    Man { folder: std::path::PathBuf },
}

fn main() -> ExitCode {
    rdmux_testkit::raise_descriptor_limit();
    let outcome = match Cli::parse() {
        Cli::Host(plan) => compare::on_host(&plan),
        Cli::Verbs {
            server,
            valkey_memlock,
            plan,
        } => compare::on_verbs(server.zip(valkey_memlock), &plan),
        Cli::Cpu(builds) => builds.run(),
        Cli::Cluster(costs) => costs.run(),
        Cli::Subscribers(subscribers) => subscribers.run(),
        Cli::Tls(costs) => costs.run(),
        Cli::Neighbour(neighbour) => neighbour.run(),
        Cli::Memory(memory) => memory.run(),
        Cli::Opening(opening) => opening.run(),
        Cli::Run(run) => run.run(),
        Cli::Agent(agent) => agent.run(),
        Cli::Man { folder } => clap_mangen::generate_to(Cli::command(), folder).map_err(Into::into),
        Cli::Ring => ring::run(),
        Cli::Library(run) => run.run(),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
