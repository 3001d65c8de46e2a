//! The command line.

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use rdmux_transport::Memlock;

use crate::{compare, fleet, library};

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
    /// Runs one load with a Rust client library, and prints it as `redis-benchmark --csv` does. `host` and `verbs`
    /// start it in that program's place
    #[command(hide = true)]
    Library(library::Run),
    /// Writes the man pages into a folder
    #[command(hide = true)]
    Man { folder: std::path::PathBuf },
}

/// Does what this process's arguments ask.
pub fn run() -> Result<()> {
    rdmux_harness::raise_descriptor_limit();
    match Cli::parse() {
        Cli::Host(plan) => compare::on_host(&plan),
        Cli::Verbs {
            server,
            valkey_memlock,
            plan,
        } => compare::on_verbs(server.zip(valkey_memlock), &plan),
        Cli::Run(run) => run.run(),
        Cli::Agent(agent) => agent.run(),
        Cli::Man { folder } => clap_mangen::generate_to(Cli::command(), folder).map_err(Into::into),
        Cli::Library(run) => run.run(),
    }
}

/// Prints the error, if there is one.
pub fn exit_code(outcome: Result<()>) -> ExitCode {
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
