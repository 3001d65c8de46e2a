//! A worker's answer, and the JSON of `rdmux status`.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdmux_transport::{LinkState, Statistics, StreamId};
use serde::{Deserialize, Serialize};

use super::Counters;
use crate::admission::Visitor;
use crate::io::Io;
use crate::upstream::Upstream;

#[derive(Debug)]
pub(crate) struct Report {
    pub(crate) counters: Counters,
    pub(crate) statistics: Statistics,
    pub(super) buffered: usize,
    /// By transport.
    pub(super) client_counts: BTreeMap<&'static str, u64>,
    pub(super) link_counts: BTreeMap<(&'static str, Use), u64>,
    /// Whether the two lists are filled.
    is_detailed: bool,
    pub(super) links: Vec<LinkView>,
    pub(super) clients: Vec<ClientView>,
}

/// What a link is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    Shared,
    Leased,
    Spare,
    Pinned,
    Dedicated,
    Checker,
}

/// Fields may be added, and a missing one is read as empty, so that releases can ask each other.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    pub(super) version: String,
    pub(super) pid: u32,
    pub(super) name: String,
    pub(super) upstreams: Vec<UpstreamView>,
    pub(super) links: Vec<LinkView>,
    pub(super) clients: Vec<ClientView>,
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
    pub(crate) last_error: Option<Arc<str>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LinkView {
    pub(super) id: String,
    #[serde(rename = "use")]
    pub(super) usage: String,
    pub(super) address: String,
    pub(super) ring: Option<RingView>,
    /// Why the link that was last in its place ended, or failed to open.
    pub(crate) last_error: Option<Arc<str>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ClientView {
    pub(super) id: String,
    pub(super) transport: String,
    pub(super) address: Option<String>,
    pub(super) age_seconds: u64,
    /// That of its own connection, if it came by a ring.
    pub(super) ring: Option<RingView>,
    pub(super) link: Option<String>,
    pub(crate) name: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) database: Option<u32>,
    pub(crate) in_flight: u64,
    pub(crate) pinned_for: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct RingView {
    pub(super) queue_pair: Option<u32>,
    pub(super) tx_offset: u64,
    pub(super) tx_posted: u64,
    pub(super) rx_offset: u64,
    pub(super) rx_pos: u64,
}

impl Report {
    pub(crate) fn new(io: &Io, is_detailed: bool) -> Self {
        Self {
            counters: io.counters.clone(),
            statistics: io.reactor.statistics(),
            buffered: io.pool.lent(),
            client_counts: BTreeMap::new(),
            link_counts: BTreeMap::new(),
            is_detailed,
            links: Vec::new(),
            clients: Vec::new(),
        }
    }

    /// Counts a link. Returns its entry, to be completed, if the report lists them.
    pub(crate) fn add_link(
        &mut self,
        io: &mut Io,
        stream: StreamId,
        route: &Upstream,
        usage: Use,
    ) -> Option<&mut LinkView> {
        let key = (route.address.transport(), usage);
        *self.link_counts.entry(key).or_default() += 1;
        if self.is_detailed {
            self.links.push(LinkView {
                id: name(io, stream),
                usage: usage.name().into(),
                address: route.address.to_string(),
                ring: io.reactor.inspect(stream).map(Into::into),
                last_error: None,
            });
        }
        self.links.last_mut()
    }

    /// Likewise for a client.
    pub(crate) fn add_client(
        &mut self,
        io: &mut Io,
        stream: StreamId,
        visitor: &Visitor,
        link: Option<StreamId>,
    ) -> Option<&mut ClientView> {
        *self.client_counts.entry(visitor.transport).or_default() += 1;
        if self.is_detailed {
            self.clients.push(ClientView {
                id: name(io, stream),
                transport: visitor.transport.into(),
                address: visitor.address.map(|address| address.to_string()),
                age_seconds: visitor.since.elapsed().as_secs(),
                ring: io.reactor.inspect(stream).map(Into::into),
                link: link.map(|link| name(io, link)),
                ..ClientView::default()
            });
        }
        self.clients.last_mut()
    }
}

fn name(io: &Io, stream: StreamId) -> String {
    format!("{}.{stream}", io.number)
}

impl Use {
    pub(super) const ALL: [Self; 6] = [
        Self::Shared,
        Self::Leased,
        Self::Spare,
        Self::Pinned,
        Self::Dedicated,
        Self::Checker,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Shared => "shared",
            Self::Leased => "leased",
            Self::Spare => "spare",
            Self::Pinned => "pinned",
            Self::Dedicated => "dedicated",
            Self::Checker => "checker",
        }
    }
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
