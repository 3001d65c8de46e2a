//! What the engine has been told to do.

use std::time::Duration;

use ipnet::IpNet;
use rdmux_transport::{Address, Options};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) listen: Vec<Address>,
    pub(crate) socket_mode: u32,
    /// The remote clients to admit. Without any, the upstream's password decides.
    pub(crate) allow: Vec<IpNet>,
    pub(crate) upstream: Address,
    pub(crate) options: Options,
    pub(crate) threads: usize,
    pub(crate) max_clients: usize,
    /// The most bytes that all clients' buffers may hold together.
    pub(crate) max_total_buffer: usize,
    /// How long a client may leave its buffer full while Valkey waits on it.
    pub(crate) stall_timeout: Duration,
}
