//! The thread that reads a cluster's topology.

use std::net::IpAddr;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use rdmux_client::{Connection, Error, Resp3Frame, RingSize};
use rdmux_engine::ReadFrom;
use rdmux_protocol::command::Table;
use redis_protocol::resp3::encode::complete::extend_encode;

use super::dedup::ErrorDedup;
use super::frames::items;
use super::replicas;
use crate::routes::{Layout, Routes, Viewpoint};
use crate::upstream::Upstream;

/// The pause between two readings. While all is well, the slow interval is added, unless a worker asks for a refresh.
const FAST_INTERVAL: Duration = Duration::from_millis(200);
const SLOW_INTERVAL: Duration = Duration::from_secs(2);

/// A node that takes longer is passed over, so that one that hangs does not hide its own failover.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// How long the command table is good for. Until then, the engine asks about a new module's commands.
const COMMAND_TABLE_TTL: Duration = Duration::from_secs(300);

/// A node that is being asked.
#[derive(Debug)]
struct Source {
    upstream: Arc<Upstream>,
    connection: Connection,
    host: String,
    prefers_names: bool,
    commands: Arc<Table>,
    /// Remembered, since each refusal of `CLUSTER INFO` would be counted in the node's `ACL LOG`.
    may_ask_state: bool,
    opened_at: Instant,
}

pub(super) fn run(routes: &Arc<Routes>) {
    let (mut source, mut known) = (None::<Source>, None::<Arc<Layout>>);
    let (mut errors, mut turn) = (ErrorDedup::default(), 0);
    let mut asked_seeds = Arc::clone(&routes.settings().upstreams);
    loop {
        let settings = routes.settings();
        // The seeds that a reload has brought may belong to another cluster, so only they are asked.
        let has_new_seeds = !Arc::ptr_eq(&asked_seeds, &settings.upstreams);
        source.take_if(|_| has_new_seeds);
        // The nodes that are known come first, since the seeds may have left the cluster.
        let mut candidates: Vec<(&Arc<Upstream>, &str)> = Vec::new();
        if let Some(known) = known.as_ref().filter(|_| !has_new_seeds) {
            candidates.extend(known.nodes().map(|(_, node)| (&node.upstream, node.host())));
            let first = turn % candidates.len().max(1);
            candidates.rotate_left(first);
        }
        let seeds = settings.upstreams.iter();
        candidates.extend(seeds.map(|seed| {
            (
                seed,
                seed.address.host_port().map_or("127.0.0.1", |at| &at.host),
            )
        }));
        candidates.sort_by_key(|(upstream, _)| upstream.has_just_failed());

        let mut candidates = candidates.into_iter();
        let found = loop {
            let (upstream, opened) = match (source.take(), candidates.as_slice().first()) {
                (Some(open), _) => (Arc::clone(&open.upstream), Ok(open)),
                (None, Some(&(upstream, host))) => {
                    candidates.next();
                    (Arc::clone(upstream), Source::open(upstream, host, routes))
                }
                (None, None) => break None,
            };
            match opened.and_then(|mut open| Ok((open.ask(routes, known.as_deref())?, open))) {
                Ok((layout, open)) => {
                    errors.clear(&upstream);
                    // A node that has lost most of the others may be the one that is cut off.
                    let is_sound = 2 * layout.unwell_primaries() <= layout.primaries.len();
                    source =
                        (is_sound && open.opened_at.elapsed() < COMMAND_TABLE_TTL).then_some(open);
                    break Some(Arc::new(layout));
                }
                Err(error) => {
                    upstream.note_failure();
                    errors.report(&upstream, "cannot learn the cluster from", &error);
                }
            }
        };
        turn += 1;
        asked_seeds = Arc::clone(&settings.upstreams);
        if let Some(layout) = &found {
            if known
                .as_ref()
                .is_none_or(|old| old.primaries != layout.primaries)
            {
                announce(layout);
            }
            routes.publish_cluster(layout);
            if settings.read_from != ReadFrom::Primary {
                let nodes = layout.nodes().map(|(_, node)| node);
                (nodes.filter(|it| !it.is_primary && it.is_well()))
                    .for_each(|it| replicas::watch(&it.upstream, routes));
            }
            if known
                .as_ref()
                .is_some_and(|old| old.fingerprint != layout.fingerprint)
            {
                tracing::info!("slots have moved");
            }
        }
        routes.note_first_contact();
        let pause = if source.is_some() {
            FAST_INTERVAL
        } else {
            REPLY_TIMEOUT
        };
        known = found.or(known);
        thread::sleep(pause);
        if known
            .as_ref()
            .is_some_and(|known| known.unwell_primaries() == 0 && !known.is_down())
        {
            routes.await_refresh_request(SLOW_INTERVAL);
        }
    }
}

fn announce(layout: &Layout) {
    let nodes = layout.primaries.iter().filter_map(|&at| layout.node(at));
    let addresses: Vec<_> = nodes
        .map(|node| node.upstream.address.to_string())
        .collect();
    tracing::info!("the cluster's primaries are {}", addresses.join(", "));
}

impl Source {
    fn open(upstream: &Arc<Upstream>, host: &str, routes: &Routes) -> Result<Self, Error> {
        let mut config = routes.settings().control_config(&upstream.address);
        config.link.ring_size = RingSize::new(64 << 10).unwrap_or(RingSize::MIN);
        config.reply_timeout = Some(REPLY_TIMEOUT);
        let mut connection = Connection::open(config)?;
        upstream.report_success(connection.overflow_address().as_ref());
        // Only this shows which of a node's names the cluster would have clients use.
        let slots = connection.call(["CLUSTER", "SLOTS"])?;
        let endpoint = items(items(items(Some(&slots)).first()).get(2)).first();
        let is_name = |text: &str| !text.is_empty() && text.parse::<IpAddr>().is_err();
        connection.set_reply_timeout(Some(routes.settings().link.connect_timeout));
        let (mut commands, mut reply) = (Table::default(), BytesMut::new());
        extend_encode(&mut reply, &connection.call(["COMMAND"])?, false)
            .map_err(|error| Error::Reply(error.to_string()))?;
        commands.learn(&[], &reply);
        connection.set_reply_timeout(Some(REPLY_TIMEOUT));
        Ok(Self {
            upstream: Arc::clone(upstream),
            connection,
            host: host.into(),
            prefers_names: endpoint.and_then(Resp3Frame::as_str).is_some_and(is_name),
            commands: Arc::new(commands),
            may_ask_state: true,
            opened_at: Instant::now(),
        })
    }

    fn ask(&mut self, routes: &Routes, old: Option<&Layout>) -> Result<Layout, Error> {
        let info = self
            .may_ask_state
            .then(|| self.connection.call(["CLUSTER", "INFO"]));
        let is_down = match info {
            Some(Err(Error::Server(_))) | None => {
                self.may_ask_state = false;
                false
            }
            Some(info) => info?
                .as_str()
                .is_some_and(|it| it.contains("cluster_state:fail")),
        };
        let settings = routes.settings();
        let from = Viewpoint {
            is_down,
            mapping: &settings.mapping,
            own_host: &self.host,
            prefers_names: self.prefers_names,
            commands: &self.commands,
        };
        let nodes = self.connection.call(["CLUSTER", "NODES"])?;
        Layout::parse(nodes.as_str().unwrap_or_default(), &from, old).map_err(Error::Server)
    }
}
