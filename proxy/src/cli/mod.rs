//! The command line.

mod values;

use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Parser, Subcommand, ValueEnum};
use ipnet::IpNet;
use rdmux_transport::{Address, Options, RingSize};
use tracing::Level;

use crate::server;
use crate::settings::Settings;
use values::AddressParser;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Mode {
    /// Each client has a link of its own
    Dedicated,
}

#[derive(Debug, Args)]
struct Serve {
    /// Where clients connect; may be repeated [default for the proxy: tcp://127.0.0.1:6379]
    #[arg(long, value_name = "URL", num_args = 1.., value_parser = AddressParser)]
    listen: Vec<Address>,

    /// The server
    #[arg(long, value_name = "URL", value_parser = AddressParser)]
    upstream: Address,

    /// How clients use links
    #[arg(long, default_value = "dedicated")]
    mode: Mode,

    /// How many event loops to run
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::count)]
    threads: usize,

    /// Admit remote clients from this network only; may be repeated. Without it, they are admitted
    /// only while the server demands a password
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = values::network, help_heading = "Access")]
    allow: Vec<IpNet>,

    /// The permissions of socket files, in octal
    #[arg(long, value_name = "MODE", default_value = "600", value_parser = values::mode, help_heading = "Access")]
    socket_mode: u32,

    /// The local address that RDMA connections leave from, which chooses the card
    #[arg(long, value_name = "IP", help_heading = "Links")]
    source: Option<std::net::IpAddr>,

    /// The traffic class of RDMA packets (DSCP × 4 + ECN), for a network's lossless class
    #[arg(long, value_name = "0-255", help_heading = "Links")]
    tos: Option<u8>,

    /// The size of each of a link's two rings [default: 256KiB for the proxy; for the gateway, what
    /// its client asks for, up to 1MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::ring_size, help_heading = "Links")]
    ring_size: Option<RingSize>,

    /// How long a link may take to open
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = values::duration, help_heading = "Links")]
    connect_timeout: Duration,

    /// The most clients at once
    #[arg(long, value_name = "N", default_value = "65536", value_parser = values::count, help_heading = "Limits")]
    max_clients: usize,

    /// The most bytes to hold for all clients together
    #[arg(long, value_name = "SIZE", default_value = "2GiB", value_parser = values::size, help_heading = "Limits")]
    max_total_buffer: usize,

    /// How long a client may leave its buffer full while Valkey spins, waiting on it
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = values::duration, help_heading = "Limits")]
    stall_timeout: Duration,
}

pub(crate) fn run() -> Result<()> {
    let cli = Cli::parse();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_max_level(cli.log_level)
        .init();
    server::run(match cli.command {
        Command::Proxy(mut serve) => {
            if serve.listen.is_empty() {
                serve.listen.push("127.0.0.1".parse()?);
            }
            serve.ring_size = serve.ring_size.or(RingSize::new(256 << 10));
            serve.into_settings()?
        }
        Command::Gateway(serve) => serve.into_settings()?,
    })
}

impl Serve {
    fn into_settings(self) -> Result<Settings> {
        let is_rdma = |address: &Address| matches!(address, Address::Rdma(_));
        if self.listen.is_empty() {
            bail!("say where clients connect, as in --listen rdma://192.0.2.1:6379");
        }
        if self.source.is_some() && !is_rdma(&self.upstream) {
            bail!(
                "--source chooses the card for an rdma:// upstream, and this one is {}",
                self.upstream
            );
        }
        if self.tos.is_some() && !is_rdma(&self.upstream) && !self.listen.iter().any(is_rdma) {
            bail!("--tos applies to RDMA, and no address here starts with rdma://");
        }
        let mut options = Options::default();
        options.ring_size = self.ring_size.unwrap_or(options.ring_size);
        options.connect_timeout = self.connect_timeout;
        options.source = self.source;
        options.tos = self.tos;
        Ok(Settings {
            listen: self.listen,
            socket_mode: self.socket_mode,
            allow: self.allow,
            upstream: self.upstream,
            options,
            threads: self.threads,
            max_clients: self.max_clients,
            max_total_buffer: self.max_total_buffer,
            stall_timeout: self.stall_timeout,
        })
    }
}
