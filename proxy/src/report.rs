//! A worker's answer, and the JSON of `rdmux status`.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdmux_engine::{CommandTotals, Counters, ERROR_KINDS, LinkUse, Samples, SlowReply};
use rdmux_transport::{LinkState, Statistics, ValkeyBudget};
use serde::{Deserialize, Serialize};

/// How much a worker is to tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    Totals,
    /// Also each client and link.
    Everything,
    /// Also the samples, and the clients that are furthest behind.
    Top,
}

#[derive(Debug, Default)]
pub(crate) struct Report {
    pub(crate) commands: Vec<(String, CommandTotals)>,
    pub(crate) errors: [u64; ERROR_KINDS.len()],
    pub(crate) samples: Samples,
    pub(crate) counters: Counters,
    pub(crate) connections: u64,
    pub(crate) statistics: Statistics,
    pub(crate) buffered: usize,
    pub(crate) cached: usize,
    /// How many clients a pause would have to wait for.
    pub(crate) busy: usize,
    /// How many clients use shared memory under `rdmux run`.
    pub(crate) upgraded: u64,
    /// By transport.
    pub(crate) client_counts: BTreeMap<&'static str, u64>,
    pub(crate) link_counts: BTreeMap<(&'static str, LinkUse), u64>,
    /// The two lists are empty unless they were asked for.
    pub(crate) links: Vec<LinkView>,
    pub(crate) clients: Vec<ClientView>,
}

/// Fields may be added, and a missing one is read as empty, so that releases can ask each other.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    pub(crate) version: String,
    pub(crate) pid: u32,
    pub(crate) name: String,
    /// `None` if it is not paused.
    pub(crate) pause_seconds_left: Option<f64>,
    pub(crate) upstreams: Vec<UpstreamView>,
    pub(crate) sentinels: Vec<SentinelView>,
    pub(crate) valkey_budgets: Vec<BudgetView>,
    /// The first and last slot of each range that a cluster is not serving.
    pub(crate) unserved_slots: Vec<(u16, u16)>,
    pub(crate) cache: Option<CacheView>,
    pub(crate) links: Vec<LinkView>,
    pub(crate) clients: Vec<ClientView>,
}

/// The counts are totals since the process started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct CacheView {
    pub(crate) limit_bytes: u64,
    pub(crate) used_bytes: u64,
    pub(crate) hits: u64,
    pub(crate) misses: u64,
    pub(crate) saved_bytes: u64,
}

impl CacheView {
    /// Returns `None` if `--cache`, which is `size`, is off.
    pub(crate) fn of(reports: &[Report], size: usize) -> Option<Self> {
        let total = |figure: fn(&Report) -> u64| reports.iter().map(figure).sum();
        (size > 0).then(|| Self {
            limit_bytes: size as u64,
            used_bytes: total(|it| it.cached as u64),
            hits: total(|it| it.counters.cache_hits),
            misses: total(|it| it.counters.cache_misses),
            saved_bytes: total(|it| it.counters.cache_saved_bytes),
        })
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct UpstreamView {
    pub(crate) address: String,
    pub(crate) transport: String,
    pub(crate) active: bool,
    /// `None` if it is not being probed.
    pub(crate) up: Option<bool>,
    pub(crate) same_server: Option<bool>,
    pub(crate) connect_failures: u64,
    /// When the certificate that it last showed expires, in seconds since 1970.
    pub(crate) certificate_expires_at: Option<u64>,
    pub(crate) last_error: Option<Arc<str>>,
}

/// The fields of [`ValkeyBudget`].
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct BudgetView {
    pub(crate) address: String,
    pub(crate) memlock: String,
    pub(crate) budget: Option<usize>,
    pub(crate) links: usize,
    pub(crate) other_links: Option<usize>,
    pub(crate) links_past_budget: usize,
    pub(crate) tcp: Option<String>,
    pub(crate) shortage: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SentinelView {
    pub(crate) address: String,
    /// The server that it names as the primary. `None` while it does not answer.
    pub(crate) names: Option<String>,
    pub(crate) epoch: Option<u64>,
    /// What that server says it is.
    pub(crate) role: Option<String>,
    pub(crate) last_error: Option<Arc<str>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LinkView {
    pub(crate) id: String,
    #[serde(rename = "use")]
    pub(crate) usage: String,
    pub(crate) address: String,
    pub(crate) ring: Option<RingView>,
    /// Why the link that was last in its place ended, or failed to open.
    pub(crate) last_error: Option<Arc<str>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ClientView {
    pub(crate) id: String,
    pub(crate) transport: String,
    /// Whether it runs under `rdmux run`, and uses shared memory beside that socket.
    pub(crate) upgraded: bool,
    pub(crate) address: Option<String>,
    pub(crate) age_seconds: u64,
    /// That of its own connection, if it came by a ring.
    pub(crate) ring: Option<RingView>,
    pub(crate) link: Option<String>,
    pub(crate) name: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) database: Option<u32>,
    pub(crate) in_flight: u64,
    /// Of its requests and replies together.
    pub(crate) buffered_bytes: u64,
    /// Of the replies that it has yet to read.
    pub(crate) unread_bytes: u64,
    pub(crate) pinned_for: Option<String>,
    /// Only `rdmux top` is told.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) slowest_reply: Option<SlowReplyView>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SlowReplyView {
    pub(crate) command: String,
    pub(crate) is_script: bool,
    pub(crate) micros: u64,
}

impl From<&SlowReply> for SlowReplyView {
    fn from(reply: &SlowReply) -> Self {
        Self {
            command: reply.command.clone(),
            is_script: reply.is_script,
            micros: reply.time.as_micros() as u64,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct RingView {
    pub(crate) queue_pair: Option<u32>,
    pub(crate) tx_offset: u64,
    pub(crate) tx_posted: u64,
    pub(crate) rx_offset: u64,
    pub(crate) rx_pos: u64,
}

/// All the workers' totals for each command.
pub(crate) fn commands(reports: &[Report]) -> BTreeMap<&str, CommandTotals> {
    let mut all = BTreeMap::<_, CommandTotals>::new();
    for (name, part) in reports.iter().flat_map(|it| &it.commands) {
        let totals = all.entry(name.as_str()).or_default();
        totals.requests += part.requests;
        totals.errors += part.errors;
        totals.latency.add(&part.latency);
    }
    all
}

impl From<LinkState> for RingView {
    fn from(state: LinkState) -> Self {
        Self {
            queue_pair: state.queue_pair,
            tx_offset: state.counters.tx_offset,
            tx_posted: state.counters.tx_posted,
            rx_offset: state.counters.rx_offset,
            rx_pos: state.counters.rx_pos,
        }
    }
}

impl From<ValkeyBudget> for BudgetView {
    fn from(budget: ValkeyBudget) -> Self {
        Self {
            address: format!("rdma://{}", budget.address),
            memlock: budget.memlock.to_string(),
            budget: budget.budget,
            links: budget.links,
            other_links: budget.other_links,
            links_past_budget: budget.links_past_budget,
            tcp: budget.tcp.map(|it| it.to_string()),
            shortage: budget.shortage.map(|it| it.to_string()),
        }
    }
}
