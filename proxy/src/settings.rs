//! What the process has been told to do.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ipnet::IpNet;
use rdmux_client::Config;
use rdmux_diagnose::units::show_exact_size;
use rdmux_engine::{self as engine, Thresholds};
use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::Limits;
use rdmux_protocol::session::Login;
use rdmux_transport::{Address, HostPort, Options, Polling, RingSize, TlsClient, TlsServer, Usage};

use crate::logging::Verbosity;
use crate::login::LoginFile;
use crate::mapping::Mapping;
use crate::upstream::Upstream;

/// How often each route is probed.
pub(crate) const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// The `--upstream` list, in order of preference. A reload that does not change it keeps the same allocation,
/// which is how the threads that watch it know that they are still wanted.
pub(crate) type Upstreams = Arc<[Arc<Upstream>]>;

#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) listen: Vec<Address>,
    pub(crate) socket_mode: u32,
    /// The networks whose clients are admitted. With none, remote clients are admitted only while the server demands a
    /// password.
    pub(crate) allow: Vec<IpNet>,
    /// The file that holds the key of `--upstream-cert`.
    pub(crate) upstream_key: Option<PathBuf>,
    /// Whether to take the listeners from the process that has them.
    pub(crate) take_over: bool,
    pub(crate) metrics: Option<Address>,
    pub(crate) log_level: Verbosity,
    pub(crate) upstreams: Upstreams,
    /// With discovery, the upstreams are a cluster's nodes or sentinels, and are only asked where the servers are.
    pub(crate) discovery: Option<Discovery>,
    pub(crate) mapping: Mapping,
    /// The address that cluster-aware clients are given.
    pub(crate) announce: Option<HostPort>,
    pub(crate) read_from: engine::ReadFrom,
    pub(crate) splits_writes: bool,
    /// How long an earlier upstream must stay well before it is gone back to.
    pub(crate) return_after: Duration,
    /// The login for rdmux's own requests to the server, such as probes.
    pub(crate) control_login: Option<Arc<LoginFile>>,
    /// The transport's options, both for links and for the connections that listeners accept.
    pub(crate) link: Options,
    pub(crate) mode: Mode,
    pub(crate) threads: usize,
    pub(crate) polling: Polling,
    /// The processor that each worker is bound to, or empty if they are not bound.
    pub(crate) cpus: Vec<usize>,
    pub(crate) max_clients: usize,
    pub(crate) max_upgraded_clients: usize,
    /// The most bytes that all clients' buffers may hold together.
    pub(crate) max_total_buffer: usize,
    /// How long a client may read nothing while Valkey is waiting to send to it.
    pub(crate) stall_timeout: Duration,
    pub(crate) request_timeout: Option<Duration>,
    pub(crate) shutdown_delay: Duration,
    pub(crate) shutdown_timeout: Duration,
    pub(crate) sharing: SharingSettings,
    pub(crate) valkey: ValkeySettings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Mode {
    /// Clients share a few links, and get one of their own only while they need it
    Shared,
    /// Each client has a link of its own, and its bytes pass unchanged
    Dedicated,
}

#[derive(Debug)]
pub(crate) enum Discovery {
    Cluster,
    Sentinel(Service),
}

/// A primary that sentinels watch.
#[derive(Debug)]
pub(crate) struct Service {
    pub(crate) name: String,
    /// For the sentinels themselves.
    pub(crate) login: Option<Arc<LoginFile>>,
}

/// What only [`Mode::Shared`] uses.
#[derive(Debug)]
pub(crate) struct SharingSettings {
    pub(crate) name: String,
    pub(crate) side_ring_size: RingSize,
    /// The main lanes of each pool.
    pub(crate) links: usize,
    /// How many of each worker's clients keep a link of their own for the sake of their names.
    pub(crate) named_links: usize,
    pub(crate) share_subscriptions: bool,
    /// For all workers together, or zero.
    pub(crate) cache_size: usize,
    pub(crate) cache_staleness: Duration,
    pub(crate) commons: engine::Commons,
    pub(crate) spare_timeout: Duration,
    /// Commands that the operator has classified.
    pub(crate) overrides: Vec<(String, Behaviour)>,
    pub(crate) limits: Limits,
    pub(crate) max_nesting: usize,
    pub(crate) max_client_buffer: usize,
    pub(crate) max_shared_links: usize,
    pub(crate) max_side_links: usize,
}

/// How Valkey's RDMA port is spared. Its limit on locked memory is among the transport's options.
#[derive(Debug)]
pub(crate) struct ValkeySettings {
    /// Where leases, pins and the checker go, if not to the upstream in use, and the links that overflow.
    pub(crate) side: Option<Arc<Upstream>>,
    pub(crate) may_overflow: bool,
    /// For each worker.
    pub(crate) max_rdma_links: Option<usize>,
}

impl Settings {
    /// The settings of the worker of this number, with its part of each limit on the whole process.
    pub(crate) fn for_engine(&self, number: usize) -> engine::Settings {
        let (sharing, part) = (&self.sharing, |limit: usize| (limit / self.threads).max(1));
        engine::Settings {
            mode: match self.mode {
                Mode::Shared => engine::Mode::Shared,
                Mode::Dedicated => engine::Mode::Dedicated,
            },
            name: format!("{}:{number}", sharing.name),
            control_login: self.last_control_login(),
            main_lanes: sharing.links,
            named_links: sharing.named_links,
            share_subscriptions: sharing.share_subscriptions,
            commons: sharing.commons.clone(),
            read_from: self.read_from,
            sentinel_service: self.service().map(|it| it.name.clone()),
            sentinel_login: (self.service().and_then(|it| it.login.as_ref())).map(|it| it.last()),
            splits_writes: self.splits_writes,
            overrides: sharing.overrides.clone(),
            request_limits: sharing.limits,
            max_nesting: sharing.max_nesting,
            max_client_buffer: sharing.max_client_buffer,
            max_total_buffer: part(self.max_total_buffer),
            max_shared_links: part(sharing.max_shared_links),
            max_side_links: part(sharing.max_side_links),
            connect_timeout: self.link.connect_timeout,
            request_timeout: self.request_timeout,
            spare_timeout: sharing.spare_timeout,
            stall_timeout: self.stall_timeout,
            cache_size: sharing.cache_size / self.threads,
            cache_staleness: sharing.cache_staleness,
            thresholds: Thresholds::default(),
        }
    }

    /// The transport's options for a link to a server. The control login is as it was last read.
    pub(crate) fn link_options(&self, usage: Usage) -> Options {
        let (mut options, valkey) = (self.link.clone(), &self.valkey);
        options.side_address = valkey.side.as_ref().map(|it| it.address.clone());
        let claimant = &mut options.claimant;
        (claimant.usage, claimant.control_login) = (usage, self.last_control_login());
        (claimant.can_find_login, claimant.refuses_tcp) = (true, !valkey.may_overflow);
        let most = valkey.max_rdma_links.filter(|_| usage == Usage::Shared);
        claimant.max_links = most.map(|it| it.saturating_mul(self.threads));
        options
    }

    /// The size of the rings of the links for large values.
    pub(crate) fn bulk_ring_size(&self) -> RingSize {
        RingSize::new(2 * u64::from(self.link.ring_size.bytes())).unwrap_or(RingSize::MAX)
    }

    /// How many routes are probed. With discovery there is one, which is wherever the server is.
    pub(crate) fn probed_routes(&self) -> usize {
        if self.has_fallback() {
            self.upstreams.len()
        } else {
            1
        }
    }

    /// How long after its last answer a route is still taken to be up.
    pub(crate) fn max_probe_silence(&self) -> Duration {
        PROBE_INTERVAL + self.link.connect_timeout
    }

    /// Whether routes are probed after start-up. Each probe keeps a link open, so this is done only if fallback or
    /// `--metrics` uses the results.
    pub(crate) fn has_probes(&self) -> bool {
        self.has_fallback() || self.metrics.is_some()
    }

    pub(crate) fn has_fallback(&self) -> bool {
        self.discovery.is_none() && self.upstreams.len() > 1
    }

    /// The control login as it was last read. This does no I/O, so workers may call it.
    pub(crate) fn last_control_login(&self) -> Option<Login> {
        self.control_login.as_ref().map(|it| it.last())
    }

    /// How to connect for the process's own questions.
    pub(crate) fn control_config(&self, address: &Address) -> Config {
        self.config_with(address, self.control_login.as_deref())
    }

    /// Reads the login file again. The file is UTF-8, so converting the login to strings loses nothing.
    fn config_with(&self, address: &Address, file: Option<&LoginFile>) -> Config {
        let login = file.map(LoginFile::read);
        let login = login.as_ref();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let mut config = Config::new(address.clone());
        config.link = self.link_options(Usage::Control);
        // This address may be a sentinel's, which must not get the server's login.
        config.link.claimant.control_login = None;
        config.user = login
            .and_then(Login::user)
            .map(text)
            .filter(|it| it != "default");
        config.password = login.map(Login::password).map(text);
        config
    }

    /// The service that the sentinels are asked about.
    pub(crate) fn service(&self) -> Option<&Service> {
        match &self.discovery {
            Some(Discovery::Sentinel(service)) => Some(service),
            _ => None,
        }
    }

    /// How to connect to one of the `--upstream` addresses, which may be a sentinel's.
    pub(crate) fn upstream_config(&self, address: &Address) -> Config {
        match self.service() {
            Some(service) => self.config_with(address, service.login.as_deref()),
            None => self.control_config(address),
        }
    }

    /// The flag that names each of its own certificates, and when that expires.
    pub(crate) fn certificates(&self) -> impl Iterator<Item = (&'static str, SystemTime)> {
        let listener = self
            .link
            .tls_server
            .as_ref()
            .and_then(TlsServer::expires_at);
        let client = self
            .link
            .tls_client
            .as_ref()
            .and_then(TlsClient::expires_at);
        let all = [("tls-cert", listener), ("upstream-cert", client)];
        all.into_iter()
            .filter_map(|(flag, time)| Some((flag, time?)))
    }

    /// The upstreams, for the log.
    pub(crate) fn destination(&self) -> String {
        let upstreams = self.upstreams.iter().map(|route| route.address.to_string());
        let upstreams = upstreams.collect::<Vec<_>>().join(", or else ");
        match &self.discovery {
            Some(Discovery::Cluster) => format!("the cluster of {upstreams}"),
            Some(Discovery::Sentinel(service)) => {
                format!("the primary {} of the sentinel {upstreams}", service.name)
            }
            None => upstreams,
        }
    }

    pub(crate) fn summary(&self) -> String {
        let listeners: Vec<_> = self.listen.iter().map(ToString::to_string).collect();
        let mode = format!("{:?}", self.mode).to_lowercase();
        format!(
            "from {} to {}, with mode={mode} threads={} ring-size={}KiB max-total-buffer={}",
            listeners.join(" and "),
            self.destination(),
            self.threads,
            self.link.ring_size.bytes() >> 10,
            show_exact_size(self.max_total_buffer)
        )
    }
}
