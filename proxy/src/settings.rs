//! What the engine has been told to do.

use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use rdmux_client::Config;
use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::Limits;
use rdmux_transport::{Address, HostPort, Options, Polling, RingSize};

use crate::routing::Mapping;
use crate::routing::sentinel::Service;
use crate::sharing::Login;
use crate::upstream::Upstream;

#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) listen: Vec<Address>,
    pub(crate) socket_mode: u32,
    /// The remote clients to admit. Without any, the upstream's password decides.
    pub(crate) allow: Vec<IpNet>,
    /// Whether to take the listeners from the process that has them.
    pub(crate) take_over: bool,
    pub(crate) metrics: Option<Address>,
    /// In order of preference.
    pub(crate) upstreams: Vec<Arc<Upstream>>,
    /// With it, the upstreams are only asked where the servers are.
    pub(crate) discovery: Option<Discovery>,
    pub(crate) mapping: Mapping,
    /// The address that cluster-aware clients are given.
    pub(crate) announce: Option<HostPort>,
    /// How long an earlier upstream must stay well before it is gone back to.
    pub(crate) return_after: Duration,
    /// For the process's own questions.
    pub(crate) control_login: Option<Arc<Login>>,
    /// For accepted links too.
    pub(crate) link: Options,
    pub(crate) mode: Mode,
    pub(crate) threads: usize,
    pub(crate) polling: Polling,
    /// The processor for each worker, if they are pinned.
    pub(crate) cpus: Vec<usize>,
    pub(crate) max_clients: usize,
    /// The most bytes that all clients' buffers may hold together.
    pub(crate) max_total_buffer: usize,
    /// How long a client may leave its buffer full while Valkey waits on it.
    pub(crate) stall_timeout: Duration,
    pub(crate) shutdown_delay: Duration,
    pub(crate) shutdown_timeout: Duration,
    pub(crate) sharing: SharingSettings,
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
    Sentinel(Arc<Service>),
}

/// What only [`Mode::Shared`] uses.
#[derive(Debug)]
pub(crate) struct SharingSettings {
    pub(crate) name: String,
    /// Where leases, pins and the checker go, if not to the upstream in use.
    pub(crate) side: Option<Arc<Upstream>>,
    pub(crate) side_ring_size: RingSize,
    /// The main lanes of each pool.
    pub(crate) links: usize,
    /// How many of each worker's clients keep a link of their own for the sake of their names.
    pub(crate) named_links: usize,
    pub(crate) spare_timeout: Duration,
    /// Commands that the operator has classified.
    pub(crate) overrides: Vec<(String, Behaviour)>,
    pub(crate) limits: Limits,
    pub(crate) max_nesting: usize,
    pub(crate) max_client_buffer: usize,
    pub(crate) max_shared_links: usize,
    pub(crate) max_side_links: usize,
}

impl Settings {
    /// One worker's part of a limit for the whole process.
    pub(crate) fn share_of(&self, limit: usize) -> usize {
        (limit / self.threads).max(1)
    }

    /// Whether probes go on after the first. Each keeps a link open, so they need a reason.
    pub(crate) fn has_probes(&self) -> bool {
        self.has_fallback() || self.metrics.is_some()
    }

    pub(crate) fn has_fallback(&self) -> bool {
        self.discovery.is_none() && self.upstreams.len() > 1
    }

    /// How to connect for the process's own questions.
    pub(crate) fn control_config(&self, address: &Address) -> Config {
        let mut config = Config::new(address.clone());
        config.link = self.link.clone();
        if let Some(login) = &self.control_login {
            (config.user, config.password) = login.texts();
        }
        config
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
        let (listeners, ring) = (listeners.join(" and "), self.link.ring_size.bytes() >> 10);
        let mode = format!("{:?}", self.mode).to_lowercase();
        format!(
            "from {listeners} to {}, with mode={mode} threads={} ring-size={ring}KiB",
            self.destination(),
            self.threads
        )
    }
}
