//! What the engine has been told to do.

use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::Limits;
use rdmux_transport::{Address, Polling};

use crate::sharing::Login;
use crate::upstream::Upstream;

#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) listen: Vec<Address>,
    pub(crate) socket_mode: u32,
    /// The remote clients to admit. Without any, the upstream's password decides.
    pub(crate) allow: Vec<IpNet>,
    /// Its options serve for accepted links too.
    pub(crate) upstream: Upstream,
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
    pub(crate) sharing: SharingSettings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Mode {
    /// Clients share a few links, and get one of their own only while they need it
    Shared,
    /// Each client has a link of its own, and its bytes pass unread
    Dedicated,
}

/// What only [`Mode::Shared`] uses.
#[derive(Debug)]
pub(crate) struct SharingSettings {
    pub(crate) name: String,
    /// Where leases, pins and probes go.
    pub(crate) side: Upstream,
    /// The main lanes of each pool.
    pub(crate) links: usize,
    /// How many of each worker's clients keep a link of their own for the sake of their names.
    pub(crate) named_links: usize,
    pub(crate) spare_timeout: Duration,
    pub(crate) control_login: Option<Arc<Login>>,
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
}
