//! What the engine has been told to do.

use std::time::Duration;

use rdmux_protocol::command::Behaviour;
use rdmux_protocol::resp::Limits;
use rdmux_protocol::session::Login;

use super::Commons;

/// How clients use links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Clients share a few links, and get one of their own only while they need it.
    Shared,
    /// Each client has a link of its own, and its bytes pass unchanged.
    Dedicated,
}

/// `--read-from`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadFrom {
    /// Replicas serve no reads.
    Primary,
    /// A read goes to a replica if one is fit, unless it is pipelined behind a request to the primary.
    PreferReplica,
    /// A read goes to a replica, or fails.
    Replica,
}

/// One engine's settings. Where a flag limits the whole process, this holds one engine's share.
#[derive(Clone, Debug)]
pub struct Settings {
    /// `--mode`
    pub mode: Mode,
    /// What lanes are called in `CLIENT LIST`.
    pub name: String,
    /// The login for rdmux's own questions about commands.
    pub control_login: Option<Login>,
    /// How many main lanes a pool has to each node.
    pub main_lanes: usize,
    /// How many clients keep a lease so that the server lists them under their names.
    pub named_links: usize,
    /// `--share-subscriptions`
    pub share_subscriptions: bool,
    /// `--read-from`
    pub read_from: ReadFrom,
    /// `--sentinel`
    pub sentinel_service: Option<String>,
    /// `--sentinel-login`
    pub sentinel_login: Option<Login>,
    /// Commands that the operator has classified.
    pub overrides: Vec<(String, Behaviour)>,
    /// What all the engines of a process share.
    pub commons: Commons,
    /// `--split-writes`
    pub splits_writes: bool,
    /// What one request may hold.
    pub request_limits: Limits,
    /// `--max-nesting`
    pub max_nesting: usize,
    /// `--max-client-buffer`
    pub max_client_buffer: usize,
    /// `--max-total-buffer`
    pub max_total_buffer: usize,
    /// `--max-shared-links`
    pub max_shared_links: usize,
    /// `--max-side-links`
    pub max_side_links: usize,
    /// `--connect-timeout`
    pub connect_timeout: Duration,
    /// `--request-timeout`
    pub request_timeout: Option<Duration>,
    /// `--spare-timeout`
    pub spare_timeout: Duration,
    /// `--stall-timeout`
    pub stall_timeout: Duration,
    /// `--cache`, or zero.
    pub cache_size: usize,
    /// `--cache-staleness`
    pub cache_staleness: Duration,
    /// Limits that no flag sets.
    pub thresholds: Thresholds,
}

/// Sizes and counts that no flag sets. The simulator shrinks them, so that small inputs cross them.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    /// The most bytes in one read. Most values then take one read and one write, and the buffer
    /// still fits the cache.
    pub read_size: usize,
    /// The largest request that a lane takes. No server can be set to refuse one this small, which
    /// would close the lane. A larger one goes on a lease.
    pub shared_request: usize,
    /// How much of a client's input is read ahead of a request that has to wait.
    pub read_ahead: usize,
    /// A request or a reply this large moves its client to the bulk lane.
    pub bulk: usize,
    /// With this much waiting to be written, a link takes no more requests.
    pub full_link: usize,
    /// A client with this much of its replies unread has no more requests sent. It is what Redis
    /// lets a subscriber fall behind by.
    pub unread: usize,
    /// A write of at least this many bytes is offered to its stream at once, which saves copying
    /// it.
    pub write_through: usize,
    /// Once a link has gathered this many requests, they are written without waiting for the turn
    /// to end, so that the server works on them while the proxy reads the next.
    pub batch: usize,
    /// With less than this of a value to come, copying costs less than the system calls of a splice.
    pub splice: usize,
    /// A client that holds no more than this is never closed for the sake of the total.
    pub min_evictable: usize,
    /// A client that awaits this many replies moves to the bulk lane.
    pub main_window: usize,
    /// So does one that is expected to have this many bytes of requests or replies in flight.
    pub main_window_bytes: usize,
    /// The most replies that a client may await.
    pub bulk_window: usize,
    /// The most bytes that it may be expected to have in flight.
    pub bulk_window_bytes: usize,
    /// The most commands that the proxy wraps in one transaction for a node of a cluster. The node
    /// serves nobody else while it runs them.
    pub run: usize,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            read_size: 512 << 10,
            shared_request: (1 << 20) - (64 << 10),
            read_ahead: 1 << 20,
            bulk: 64 << 10,
            full_link: 1 << 20,
            unread: 32 << 20,
            write_through: 16 << 10,
            batch: 256,
            splice: 32 << 10,
            min_evictable: 64 << 10,
            main_window: 64,
            main_window_bytes: 128 << 10,
            bulk_window: 1024,
            bulk_window_bytes: 2 << 20,
            run: 512,
        }
    }
}
