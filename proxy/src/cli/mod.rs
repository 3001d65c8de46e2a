//! The command line.

mod serve;
mod values;

use anyhow::Result;
use clap::{Parser, Subcommand};
use tracing::Level;

use crate::server;
use crate::settings::Settings;
use serve::{Role, Serve};

const ADDRESSES: &str = "\
Addresses:
  rdma://HOST[:PORT]   InfiniBand or RoCE, as Valkey's --rdma-port speaks it
  shm:///PATH          the same ring over shared memory, on one host
  tcp://HOST[:PORT]    also redis://HOST[:PORT], HOST:PORT, or :PORT for loopback
  unix:///PATH         a Unix socket";

/// Carries Redis traffic over RDMA.
#[derive(Debug, Parser)]
#[command(version, after_help = ADDRESSES)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// The least serious messages to log: error, warn, info or debug
    #[arg(long, global = true, default_value = "info", value_name = "LEVEL")]
    log_level: Level,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Runs beside Redis clients, and takes their traffic to Valkey or to a gateway
    #[command(after_help = ADDRESSES)]
    Proxy(Serve),
    /// Runs beside a stock Redis, and gives it an RDMA port
    #[command(after_help = ADDRESSES)]
    Gateway(Serve),
}

pub(crate) fn run() -> Result<()> {
    let cli = Cli::parse();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_max_level(cli.log_level)
        .init();
    server::run(cli.command.into_settings()?)
}

impl Command {
    fn into_settings(self) -> Result<Settings> {
        match self {
            Self::Proxy(serve) => serve.into_settings(Role::Proxy),
            Self::Gateway(serve) => serve.into_settings(Role::Gateway),
        }
    }
}

#[cfg(test)]
pub(crate) fn parse(arguments: &[&str]) -> Settings {
    let cli = Cli::parse_from([&["rdmux"], arguments].concat());
    cli.command.into_settings().unwrap()
}
