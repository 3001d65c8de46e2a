//! The flags of `rdmux proxy` and `rdmux gateway`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use ipnet::IpNet;
use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::Limits;
use rdmux_transport::{Address, Options, Polling, RingSize};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::values::{self, AddressParser};
use crate::settings::{Mode, Settings, SharingSettings};
use crate::sharing::Login;
use crate::upstream::Upstream;

/// The two commands are one engine with different defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Proxy,
    Gateway,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Poll {
    /// Sleep whenever there is no work
    Event,
    /// Spin briefly while traffic flows and that pays
    Adaptive,
    /// Never sleep; for a thread with a processor to itself
    Busy,
}

#[derive(Debug, Args)]
pub(super) struct Serve {
    /// Where clients connect; may be repeated [default for the proxy: tcp://127.0.0.1:6379]
    #[arg(long, value_name = "URL", num_args = 1.., value_parser = AddressParser)]
    listen: Vec<Address>,

    /// The server
    #[arg(long, value_name = "URL", value_parser = AddressParser)]
    upstream: Address,

    /// How clients use links [default: shared for the proxy, dedicated for the gateway]
    #[arg(long)]
    mode: Option<Mode>,

    /// How many event loops to run
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::count)]
    threads: usize,

    /// How a thread waits for work
    #[arg(long, default_value = "adaptive", help_heading = "Tuning")]
    poll: Poll,

    /// The processors to pin the threads to, one for each
    #[arg(
        long,
        value_name = "N,...",
        value_delimiter = ',',
        help_heading = "Tuning"
    )]
    cpus: Vec<usize>,

    /// The card's completion vector for the first thread; the others take those after it
    #[arg(long, value_name = "N", default_value = "0", help_heading = "Tuning")]
    completion_vector: u32,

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

    /// The size of each of a link's two rings [default: 512KiB if shared, 256KiB if dedicated;
    /// for the gateway, what its client asks for, up to 1MiB]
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

    #[command(flatten)]
    sharing: Share,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Sharing")]
struct Share {
    /// Another route to the same server, usually TCP, for leases, pins and login checks
    #[arg(long, value_name = "URL", value_parser = AddressParser)]
    side_upstream: Option<Address>,

    /// The size of the rings of leased and pinned links
    #[arg(long, value_name = "SIZE", default_value = "32KiB", value_parser = values::ring_size)]
    side_ring_size: RingSize,

    /// How many links each thread spreads the clients of one login, protocol and database over
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=256))]
    links: u16,

    /// How many clients with a name keep a link of their own in each thread, so that CLIENT LIST,
    /// CLIENT KILL and SLOWLOG know them by it [default: 4, or 0 with --side-upstream]
    #[arg(long, value_name = "N")]
    named_links: Option<usize>,

    /// How long a link that nobody needs stays open
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = values::duration)]
    spare_timeout: Duration,

    /// What shared links are called in CLIENT LIST and SLOWLOG [default: rdmux:HOST:PID]
    #[arg(long, value_parser = values::client_name)]
    name: Option<String>,

    /// A file with a user on its first line and a password on its second, or a password alone, with
    /// which to ask the server about unknown commands [default: the client's own login]
    #[arg(long, value_name = "FILE")]
    control_login: Option<PathBuf>,

    /// A command that may block although the server does not flag it; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    lease_command: Vec<String>,

    /// A command that leaves state on its connection, or pushes; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pin_command: Vec<String>,

    /// The most shared links
    #[arg(long, value_name = "N", default_value = "1024", value_parser = values::count)]
    max_shared_links: usize,

    /// The most leased, spare and pinned links
    #[arg(long, value_name = "N", default_value = "10000", value_parser = values::count)]
    max_side_links: usize,

    /// The largest argument of a request
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = values::size)]
    max_value_size: usize,

    /// The most arguments in a request
    #[arg(long, value_name = "N", default_value = "2147483647", value_parser = clap::value_parser!(u32).range(1..=i32::MAX as i64))]
    max_arguments: u32,

    /// The deepest that a reply may nest
    #[arg(long, value_name = "N", default_value = "16384", value_parser = values::count)]
    max_nesting: usize,

    /// The most bytes to hold for one client, of requests and replies together
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = values::size)]
    max_client_buffer: usize,
}

impl Serve {
    pub(super) fn into_settings(mut self, role: Role) -> Result<Settings> {
        let is_rdma = |address: &Address| matches!(address, Address::Rdma(_));
        if self.listen.is_empty() {
            match role {
                Role::Proxy => self.listen.push("127.0.0.1".parse()?),
                Role::Gateway => {
                    bail!("say where clients connect, as in --listen rdma://192.0.2.1")
                }
            }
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
        let (mode, ring_size) = match (role, self.mode) {
            (Role::Proxy, None | Some(Mode::Shared)) => (Mode::Shared, RingSize::new(512 << 10)),
            (Role::Proxy, Some(mode)) => (mode, RingSize::new(256 << 10)),
            (Role::Gateway, mode) => (mode.unwrap_or(Mode::Dedicated), None),
        };
        if mode == Mode::Dedicated && self.sharing.side_upstream.is_some() {
            bail!(
                "--side-upstream is for --mode shared; in dedicated mode every link is a client's own"
            );
        }
        if !self.cpus.is_empty() && self.cpus.len() != self.threads {
            bail!(
                "--cpus must name one processor for each of the {} --threads",
                self.threads
            );
        }
        let allowed = sched_getaffinity(None)?;
        if let Some(cpu) = self
            .cpus
            .iter()
            .find(|&&cpu| cpu >= CpuSet::MAX_CPU || !allowed.is_set(cpu))
        {
            bail!("this process may not use CPU {cpu}; see `taskset -cp $$` for those that it may");
        }
        let mut options = Options::default();
        options.completion_vector = self.completion_vector;
        options.ring_size = self.ring_size.or(ring_size).unwrap_or(options.ring_size);
        options.connect_timeout = self.connect_timeout;
        options.source = self.source;
        options.tos = self.tos;
        let upstream = Upstream::new(self.upstream, options);
        Ok(Settings {
            listen: self.listen,
            socket_mode: self.socket_mode,
            allow: self.allow,
            sharing: self.sharing.into_settings(&upstream)?,
            upstream,
            mode,
            threads: self.threads,
            polling: match self.poll {
                Poll::Event => Polling::Event,
                Poll::Adaptive => Polling::Adaptive,
                Poll::Busy => Polling::Busy,
            },
            cpus: self.cpus,
            max_clients: self.max_clients,
            max_total_buffer: self.max_total_buffer,
            stall_timeout: self.stall_timeout,
        })
    }
}

impl Share {
    fn into_settings(self, upstream: &Upstream) -> Result<SharingSettings> {
        // A kept link takes all of its client's traffic, which must not leave RDMA unasked.
        let named_links =
            self.named_links
                .unwrap_or(if self.side_upstream.is_some() { 0 } else { 4 });
        let mut side = match self.side_upstream {
            Some(address) => Upstream::new(address, upstream.options.clone()),
            None => upstream.clone(),
        };
        side.options.ring_size = self.side_ring_size;
        let mut limits = Limits::default();
        (limits.arguments, limits.value_size) = (self.max_arguments, self.max_value_size);
        let pins = self
            .pin_command
            .into_iter()
            .map(|name| (name, Behaviour::Pin));
        let leases = self
            .lease_command
            .into_iter()
            .map(|name| (name, Behaviour::Block));
        Ok(SharingSettings {
            name: self.name.unwrap_or_else(default_name),
            side,
            links: self.links.into(),
            named_links,
            spare_timeout: self.spare_timeout,
            control_login: self.control_login.as_deref().map(read_login).transpose()?,
            overrides: pins.chain(leases).collect(),
            limits,
            max_nesting: self.max_nesting,
            max_client_buffer: self.max_client_buffer,
            max_shared_links: self.max_shared_links,
            max_side_links: self.max_side_links,
        })
    }
}

fn default_name() -> String {
    let system = rustix::system::uname();
    let host = system
        .nodename()
        .to_string_lossy()
        .replace(|c: char| !c.is_ascii_graphic(), "-");
    format!("rdmux:{host}:{}", std::process::id())
}

fn read_login(path: &Path) -> Result<Arc<Login>> {
    let text = std::fs::read_to_string(path)
        .with_context(|| format!("cannot read --control-login {}", path.display()))?;
    let lines = text.trim_start_matches('\u{feff}').lines();
    match lines.filter(|line| !line.is_empty()).collect::<Vec<_>>()[..] {
        [password] => Ok(Login::new(None, password.as_bytes())),
        [user, password] => Ok(Login::new(Some(user.as_bytes()), password.as_bytes())),
        _ => bail!(
            "{} must hold a user and a password on two lines, or a password alone",
            path.display()
        ),
    }
}
