//! The flags of `rdmux proxy` and `rdmux gateway`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use ipnet::IpNet;
use rdmux_engine::ReadFrom;
use rdmux_protocol::session::Login;
use rdmux_transport::{Address, Options, Polling, RingSize};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::discover::Discover;
use super::memory::{default_ring_size, default_total_buffer};
use super::share::Share;
use super::tls::Tls;
use super::valkey::Valkey;
use super::{urls, values};
use crate::logging::{Format, Verbosity};
use crate::login::LoginFile;
use crate::settings::{Discovery, Mode, Settings, Upstreams};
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
    /// Spin briefly after traffic, where that is likely to help
    Adaptive,
    /// Never sleep; for a thread with a processor to itself
    Busy,
}

#[derive(Debug, Args)]
pub(super) struct Serve {
    /// Where clients connect; may be repeated [default for the proxy: tcp://127.0.0.1:6379]
    #[arg(long, value_name = "URL", num_args = 1.., value_parser = urls::ADDRESSES)]
    listen: Vec<Vec<Address>>,

    /// The server, such as rdma://192.0.2.1. Repeat it to give other addresses of that server, to try in order if one fails. A login in the URL
    /// serves as --control-login; clients still log in for themselves
    #[arg(long, value_name = "URL", num_args = 1.., value_parser = urls::SERVERS)]
    upstream: Vec<Vec<urls::Server>>,

    /// A TOML file whose keys are these flags. Variables such as RDMUX_RING_SIZE override it, and
    /// flags override both. SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Check the settings and exit, without listening or connecting
    #[arg(long)]
    pub(super) check: bool,

    /// How clients use links [default: shared for the proxy, dedicated for the gateway]
    #[arg(long, ignore_case = true)]
    mode: Option<Mode>,

    /// How many threads serve clients
    #[arg(long, value_name = "N", default_value = "1", value_parser = values::count)]
    threads: usize,

    /// Serve /metrics, /healthz and /readyz over HTTP here
    #[arg(long, value_name = "HOST:PORT", value_parser = urls::ADDRESS, help_heading = "Operation")]
    metrics: Option<Address>,

    /// The least serious messages to log
    #[arg(
        long,
        default_value = "info",
        value_name = "LEVEL",
        ignore_case = true,
        help_heading = "Operation"
    )]
    pub(super) log_level: Verbosity,

    /// How to write the log, which goes to standard error
    #[arg(
        long,
        default_value = "text",
        value_name = "FORMAT",
        ignore_case = true,
        help_heading = "Operation"
    )]
    pub(super) log_format: Format,

    /// The login for rdmux's own requests, such as health checks. The file has a user on its first line and a
    /// password on its second, or a password alone
    #[arg(long, value_name = "FILE", help_heading = "Operation")]
    control_login: Option<PathBuf>,

    /// How long an earlier --upstream must keep answering before traffic goes back to it
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = values::delay, help_heading = "Operation")]
    return_after: Duration,

    /// Replace the rdmux process that listens on the same addresses, if there is one, without refusing a connection
    #[arg(long, value_parser = clap::builder::BoolishValueParser::new(), help_heading = "Operation")]
    take_over: bool,

    /// How long to keep serving after SIGTERM while /readyz fails, so that a load balancer can notice
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = values::delay, help_heading = "Operation")]
    shutdown_delay: Duration,

    /// How long to wait after --shutdown-delay for the replies that clients are owed
    #[arg(long, value_name = "TIME", default_value = "8s", value_parser = values::delay, help_heading = "Operation")]
    shutdown_timeout: Duration,

    /// How a thread waits for work
    #[arg(
        long,
        ignore_case = true,
        default_value = "adaptive",
        help_heading = "Tuning"
    )]
    poll: Poll,

    /// The processors to bind the threads to, one for each
    #[arg(
        long,
        value_name = "N,...",
        value_delimiter = ',',
        help_heading = "Tuning"
    )]
    cpus: Vec<usize>,

    /// Which of the card's interrupts (completion vectors) wakes the first thread. The other threads take those after it
    #[arg(long, value_name = "N", default_value = "0", help_heading = "Tuning")]
    completion_vector: u32,

    /// Admit remote clients from this network only; may be repeated. Without it, they are admitted
    /// only while the server demands a password. Every RDMA peer is remote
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

    /// How long an RDMA card waits before it sends a lost packet again. A link ends after eight tries
    /// [default: 268ms, or 1s on Soft-RoCE]
    #[arg(long, value_name = "TIME", value_parser = values::duration, help_heading = "Links")]
    ack_timeout: Option<Duration>,

    /// Whether small RDMA writes are copied into the send queue [default: true, except on Broadcom's cards]
    #[arg(long, value_name = "BOOL", value_parser = clap::builder::BoolishValueParser::new(), help_heading = "Links")]
    inline_sends: Option<bool>,

    /// The device for urma:// [default: the first]
    #[arg(long, value_name = "NAME", help_heading = "Links")]
    urma_device: Option<String>,

    /// The priority of URMA traffic [default: the highest that allows reliable connections]
    #[arg(long, value_name = "0-15", value_parser = clap::value_parser!(u8).range(..=15), help_heading = "Links")]
    urma_priority: Option<u8>,

    /// The size of each of a link's two rings [default: 512KiB if shared, or up to 2MiB with --valkey-memlock;
    /// 256KiB if dedicated; for the gateway, what its client asks for, up to 1MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::ring_size, help_heading = "Links")]
    ring_size: Option<RingSize>,

    /// How long a link may take to open
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = values::duration, help_heading = "Links")]
    connect_timeout: Duration,

    /// The most clients at once
    #[arg(long, value_name = "N", default_value = "65536", value_parser = values::count, help_heading = "Limits")]
    max_clients: usize,

    /// The most clients under `rdmux run` that use shared memory, which is up to 1 MiB each. Others use their
    /// sockets [default: one for each 2 MiB of --max-total-buffer]
    #[arg(long, value_name = "N", help_heading = "Limits")]
    max_upgraded_clients: Option<usize>,

    /// The most bytes to hold for all clients together [default: 2GiB, or what fits the cgroup's
    /// memory limit]
    #[arg(long, value_name = "SIZE", value_parser = values::size, help_heading = "Limits")]
    max_total_buffer: Option<usize>,

    /// Close a client that has read nothing for this long. (Valkey uses a whole core while it waits
    /// to send.)
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = values::duration, help_heading = "Limits")]
    stall_timeout: Duration,

    /// Answer a non-blocking command with an error if the server has not answered it by then. The
    /// command may still run. 0s waits for ever
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = values::delay, help_heading = "Limits")]
    request_timeout: Duration,

    #[command(flatten)]
    valkey: Valkey,

    #[command(flatten)]
    sharing: Share,

    #[command(flatten)]
    discover: Discover,

    #[command(flatten)]
    tls: Tls,
}

impl Serve {
    /// `earlier` are the settings that these are to replace.
    pub(super) fn into_settings(self, role: Role, earlier: Option<&Settings>) -> Result<Settings> {
        ensure!(
            !self.upstream.is_empty(),
            "say where the server is, as in --upstream rdma://192.0.2.1"
        );
        self.build(role, true, earlier)
    }

    /// The settings for `rdmux doctor`, which needs no upstream. `server` replaces any that are configured.
    pub(super) fn into_doctor_settings(mut self, server: Option<&Address>) -> Result<Settings> {
        // The doctor does not listen. The default listener, or one at the address to be checked, would fail the test
        // that rdmux is not its own upstream.
        if self.listen.is_empty()
            || server.is_some_and(|server| self.listen.concat().contains(server))
        {
            self.listen = vec![vec![":0".parse()?]];
        }
        if let Some(address) = server.cloned() {
            self.upstream = vec![vec![urls::Server {
                address,
                login: None,
            }]];
            self.valkey.side_upstream = None;
        }
        let is_gateway = self.listen.iter().flatten().any(Address::is_rdma)
            && !self
                .upstream
                .iter()
                .flatten()
                .any(|it| it.address.is_rdma());
        self.build(
            if is_gateway {
                Role::Gateway
            } else {
                Role::Proxy
            },
            false,
            None,
        )
    }

    fn build(self, role: Role, will_serve: bool, earlier: Option<&Settings>) -> Result<Settings> {
        let (mut listen, servers) = (self.listen.concat(), self.upstream.concat());
        if listen.is_empty() {
            match role {
                Role::Proxy => listen.push("127.0.0.1".parse()?),
                Role::Gateway => {
                    bail!("say where clients connect, as in --listen rdma://192.0.2.1")
                }
            }
        }
        let mut url_login = servers.iter().find_map(|it| it.login.clone());
        ensure!(
            servers
                .iter()
                .all(|it| it.login.is_none() || it.login == url_login),
            "the --upstream URLs hold different logins, and rdmux has one for them all. Keep one"
        );
        let upstream: Vec<_> = servers.into_iter().map(|it| it.address).collect();
        let (read_from, splits_writes) = (self.discover.read_from(), self.discover.split_writes);
        let (discovery, mapping, announce) =
            self.discover
                .into_settings(upstream.first(), &mut url_login, earlier)?;
        let may_use_rdma =
            upstream.is_empty() || discovery.is_some() || upstream.iter().any(Address::is_rdma);
        if self.source.is_some() && !may_use_rdma {
            bail!("--source chooses the card for an rdma:// upstream, and there is none");
        }
        if self
            .metrics
            .as_ref()
            .is_some_and(|at| !matches!(at, Address::Tcp(_)))
        {
            bail!("--metrics takes a TCP address, such as 127.0.0.1:8379");
        }
        for (at, address) in upstream.iter().enumerate() {
            ensure!(
                !upstream[..at].contains(address),
                "--upstream {address} is given twice"
            );
        }
        if self.tos.is_some() && !may_use_rdma && !listen.iter().any(Address::is_rdma) {
            bail!("--tos applies to RDMA, and no address here starts with rdma://");
        }
        let (mode, ring_size) = match (role, self.mode) {
            (Role::Proxy, None | Some(Mode::Shared)) => {
                (Mode::Shared, default_ring_size(self.valkey.valkey_memlock))
            }
            (Role::Proxy, Some(mode)) => (mode, RingSize::new(256 << 10)),
            (Role::Gateway, mode) => (mode.unwrap_or(Mode::Dedicated), None),
        };
        if discovery.is_some() && self.valkey.side_upstream.is_some() {
            bail!("--side-upstream names one server, so it cannot go with --cluster or --sentinel");
        }
        if mode == Mode::Dedicated && read_from != ReadFrom::Primary {
            bail!("--read-from needs --mode shared, since a dedicated link reaches one server");
        }
        if mode == Mode::Dedicated && self.sharing.share_subscriptions {
            bail!("--share-subscriptions needs --mode shared");
        }
        if self.sharing.cache > 0 {
            ensure!(mode == Mode::Shared, "--cache needs --mode shared");
            ensure!(
                read_from == ReadFrom::Primary,
                "--cache answers as the primary would, so it cannot go with --read-from. Use one of the two"
            );
        }
        let is_cluster = matches!(discovery, Some(Discovery::Cluster));
        if is_cluster && mode == Mode::Dedicated {
            bail!("--cluster needs --mode shared, since a dedicated link reaches one node");
        }
        let own: Vec<_> = listen.iter().chain(&self.metrics).collect();
        for (at, address) in own.iter().enumerate() {
            let is_any_port = address.host_port().is_some_and(|place| place.port == 0);
            ensure!(
                is_any_port || !own[..at].contains(address),
                "{address} is given twice in --listen and --metrics. Give each address once"
            );
            ensure!(
                !upstream.contains(address),
                "{address} is the upstream too, so rdmux would connect to itself. Choose another with --listen"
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
        options.valkey_memlock = self.valkey.valkey_memlock;
        options.tos = self.tos;
        (options.ack_timeout, options.inline_sends) = (self.ack_timeout, self.inline_sends);
        (options.urma_device, options.urma_priority) = (self.urma_device, self.urma_priority);
        let accepts_tls = listen.iter().any(Address::is_encrypted);
        let dials_tls = mapping.may_encrypt()
            || upstream
                .iter()
                .chain(&self.valkey.side_upstream)
                .any(Address::is_encrypted);
        if will_serve {
            self.tls.check_use(accepts_tls, dials_tls)?;
        }
        options.tls_server = self.tls.server(accepts_tls)?;
        options.tls_client = self.tls.client(dials_tls)?;
        let max_total_buffer = self.max_total_buffer.unwrap_or_else(default_total_buffer);
        Ok(Settings {
            listen,
            socket_mode: self.socket_mode,
            allow: self.allow,
            upstream_key: self.tls.upstream_key_file(),
            take_over: self.take_over,
            metrics: self.metrics,
            upstreams: upstreams(upstream, earlier),
            return_after: self.return_after,
            control_login: own_login(
                "--control-login",
                self.control_login.as_deref(),
                url_login,
                earlier.and_then(|it| it.control_login.as_ref()),
            )?,
            log_level: self.log_level,
            link: options,
            shutdown_delay: self.shutdown_delay,
            shutdown_timeout: self.shutdown_timeout,
            sharing: (self.sharing).into_settings(self.valkey.side_upstream.is_some(), earlier),
            valkey: self.valkey.into_settings(earlier),
            discovery,
            mapping,
            announce,
            read_from,
            splits_writes,
            mode,
            threads: self.threads,
            polling: match self.poll {
                Poll::Event => Polling::Event,
                Poll::Adaptive => Polling::Adaptive,
                Poll::Busy => Polling::Busy,
            },
            cpus: self.cpus,
            max_clients: self.max_clients,
            max_upgraded_clients: self
                .max_upgraded_clients
                .unwrap_or(max_total_buffer / (2 << 20)),
            max_total_buffer,
            stall_timeout: self.stall_timeout,
            request_timeout: Some(self.request_timeout).filter(|it| !it.is_zero()),
        })
    }
}

/// One of rdmux's own logins, from the file that `flag` names or from a URL.
pub(super) fn own_login(
    flag: &str,
    file: Option<&Path>,
    from_url: Option<Login>,
    earlier: Option<&Arc<LoginFile>>,
) -> Result<Option<Arc<LoginFile>>> {
    match (file, from_url) {
        (Some(_), Some(_)) => bail!("both {flag} and an --upstream URL give a login. Keep one"),
        (Some(path), None) => LoginFile::open(path, earlier).map(Some),
        (None, login) => Ok(login.map(LoginFile::fixed)),
    }
}

fn upstreams(addresses: Vec<Address>, earlier: Option<&Settings>) -> Upstreams {
    let known = earlier
        .map(|it| Arc::clone(&it.upstreams))
        .unwrap_or_default();
    match known.iter().map(|it| &it.address).eq(&addresses) {
        true => known,
        false => addresses
            .into_iter()
            .map(|it| Upstream::reuse(it, &*known))
            .collect(),
    }
}
