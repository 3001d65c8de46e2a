//! The model's nodes and their ends of the links, and the faults that strike them.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use fastrand::Rng;
use rdmux_engine::{
    Health, LinkId, Node, NodeId, OpenFailure, Owners, SLOTS, Shards, Stream, Succession, Time,
    Topology,
};
use rdmux_protocol::command::Table;

use crate::messages::{EVENTS, Sequences};
use crate::model::{
    COMMON_USERS, Connection, FIRST_PORT, Flavour, Model, REPLICA, TAGS, describe_all,
};
use crate::network::{Dial, Network};
use crate::scenario::Scenario;
use crate::trace::event;
use crate::valkey::Route;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The server closes a link.
    Kill,
    /// A link breaks, and loses what is on the way.
    Reset,
    /// A node does nothing for a while.
    Stall,
    /// A node takes no new link for a while.
    Refuse,
    /// A node takes new links only to say that it has too many.
    Full,
    /// A node dies, and is back after a while.
    Restart,
    /// The one server hangs for good, and new connections reach its replica.
    Swap,
    /// New connections reach another server, and the old one still answers on those that it has.
    Move,
    /// The one server restarts with no password.
    Unlock,
    /// The server closes every connection of one user.
    KillUser(usize),
    /// A user's password is withdrawn.
    Rotate,
    /// The one server is to be reached by another route.
    Reroute,
    /// A node is replaced by its replica. With one server, a reload may have named another, and the old one lives on.
    Failover,
    /// A primary of a cluster hands its slots to another node, and lives on as a replica.
    Demote,
    /// A slot starts to move, or ends its move.
    MoveSlot,
    /// Some keys of the slots that are on the move go over.
    Migrate,
    /// The replica loads its data for a while.
    Load,
}

impl Fault {
    /// Those that need no replica to read from.
    pub(crate) const COMMON: [Self; 17] = [
        Self::Kill,
        Self::Reset,
        Self::Stall,
        Self::Refuse,
        Self::Full,
        Self::Restart,
        Self::Swap,
        Self::Move,
        Self::Unlock,
        Self::KillUser(0),
        Self::KillUser(1),
        Self::Rotate,
        Self::Reroute,
        Self::Failover,
        Self::Demote,
        Self::MoveSlot,
        Self::Migrate,
    ];

    pub(crate) fn is_possible(self, is_cluster: bool) -> bool {
        match self {
            Self::Swap | Self::Move | Self::Unlock | Self::Reroute => !is_cluster,
            Self::Demote | Self::MoveSlot | Self::Migrate => is_cluster,
            _ => true,
        }
    }
}

/// What a fault has done.
#[derive(Debug)]
pub(crate) struct Strike {
    /// How the one server's new topology follows its old one, if it has a new one.
    pub(crate) succession: Option<Succession>,
    /// The links that it has ended, or left on a server or a route that is no longer in use.
    pub(crate) links: Vec<LinkId>,
    /// The one user that it concerns, if it concerns no other.
    pub(crate) user: Option<usize>,
    /// When its node recovers.
    pub(crate) until: Time,
}

/// Why a link does not open, when the cause is not in the engine's own process.
pub(crate) const UNREACHABLE: &str = "cannot reach the server";

/// How long a link to a server that hangs for good lasts, until its transport gives up.
const LINGER: Duration = Duration::from_secs(25);

/// Three primaries and a replica. With one server, only the first primary is used.
const NODES: usize = 4;

#[derive(Debug)]
pub(crate) struct Servers {
    model: Model,
    flavour: Flavour,
    /// The driver cannot count RDMA links until it has had a login that works.
    needs_login: bool,
    has_rings: bool,
    has_replica: bool,
    has_events: bool,
    has_cache: bool,
    published: Sequences,
    nodes: [Condition; NODES],
    /// The number of the route to the one server.
    route: u32,
    /// The links that are opening, and when each does or fails.
    opening: Vec<(Dial, Time)>,
    links: BTreeMap<LinkId, Connection>,
    /// The links to a server that hangs for good, and when each breaks.
    hung: Vec<(LinkId, Time)>,
    swapped_at: Time,
}

/// Until when a node suffers from each fault.
#[derive(Clone, Copy, Debug, Default)]
struct Condition {
    stalled: Time,
    refusing: Time,
    full: Time,
    down: Time,
    loading: Time,
}

impl Servers {
    pub(crate) fn new(scenario: &Scenario) -> Self {
        Self {
            model: match scenario.is_cluster {
                true => scenario.server().into_cluster(),
                false => scenario.server(),
            },
            flavour: scenario.script.flavour,
            needs_login: scenario.settings.control_login.is_none(),
            has_rings: scenario.rdma.is_some(),
            has_replica: scenario.has_replica(),
            has_events: scenario.script.has_extra_habits,
            has_cache: scenario.has_cache(),
            published: Sequences::default(),
            nodes: Default::default(),
            route: 0,
            opening: Vec::new(),
            links: BTreeMap::new(),
            hung: Vec::new(),
            swapped_at: Time::default(),
        }
    }

    pub(crate) fn model(&mut self) -> &mut Model {
        &mut self.model
    }

    pub(crate) fn link(&self, id: LinkId) -> Option<&Connection> {
        self.links.get(&id)
    }

    /// Since when every new connection to the one server has been served.
    pub(crate) fn well_since(&self) -> Time {
        let Condition {
            stalled,
            refusing,
            full,
            down,
            ..
        } = self.nodes[0];
        stalled
            .max(refusing)
            .max(full)
            .max(down)
            .max(self.swapped_at)
    }

    /// The one server, by the route in use.
    pub(crate) fn node(&self) -> NodeId {
        NodeId::new(0, self.route)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.links.is_empty() && self.opening.is_empty()
    }

    /// The next time at which a link opens or a node recovers.
    pub(crate) fn deadline(&self, now: Time) -> Option<Time> {
        let recoveries = self
            .nodes
            .iter()
            .flat_map(|it| [it.stalled, it.down, it.loading]);
        let openings = self.opening.iter().map(|&(.., at)| at);
        let breaks = self.hung.iter().map(|&(_, at)| at);
        recoveries
            .chain(openings)
            .chain(breaks)
            .filter(|&at| at > now)
            .min()
    }

    /// What the driver would tell the engine now.
    pub(crate) fn topology(&mut self, now: Time) -> Topology {
        static TABLES: LazyLock<[Arc<Table>; 2]> = LazyLock::new(|| {
            [Flavour::Redis, Flavour::Valkey].map(|flavour| {
                let mut table = Table::default();
                table.learn(&[], &describe_all(flavour));
                Arc::new(table)
            })
        });
        let Condition {
            stalled,
            down,
            loading,
            ..
        } = self.nodes[REPLICA];
        let is_replica_fit = self.has_replica && stalled.max(down).max(loading) <= now;
        let Some(slots) = self.model.slots().map(|slots| slots.owners()) else {
            let server = Node {
                has_rings: self.has_rings,
                ..Node::standalone(self.node(), "server")
            };
            let replica = self.has_replica.then(|| Node {
                is_primary: false,
                reads_for: is_replica_fit.then_some(server.id),
                ..Node::standalone(NodeId::new(REPLICA, 0), "replica")
            });
            return Topology::single(server, replica.into_iter().collect());
        };
        let (mut owners, mut primaries) = (vec![None; SLOTS], Vec::new());
        for (slot, node) in slots {
            owners[usize::from(slot)] = Some(node as u16);
            if !primaries.contains(&NodeId::new(node, 0)) {
                primaries.push(NodeId::new(node, 0));
            }
        }
        let nodes = self
            .nodes
            .iter()
            .enumerate()
            .map(|(index, condition)| Node {
                names: vec!["node".into()],
                port: FIRST_PORT + index as u16,
                is_primary: primaries.contains(&NodeId::new(index, 0)),
                reads_for: Some(NodeId::new(0, 0)).filter(|first| {
                    index == REPLICA
                        && is_replica_fit
                        && primaries.contains(first)
                        && !primaries.contains(&NodeId::new(index, 0))
                }),
                health: match () {
                    _ if condition.down > now => Health::Failed,
                    _ if condition.stalled > now => Health::Suspected,
                    _ => Health::Well,
                },
                ..Node::standalone(NodeId::new(index, 0), "node")
            });
        let (nodes, commands) = (nodes.collect(), TABLES[self.flavour as usize].clone());
        Topology::cluster(
            nodes,
            Shards {
                owners: Owners::new(owners),
                primaries,
                fingerprint: 0,
                commands,
            },
        )
    }

    pub(crate) fn strike(
        &mut self,
        fault: Fault,
        network: &mut Network,
        now: Time,
        rng: &mut Rng,
    ) -> Strike {
        let is_cluster = self.model.slots().is_some();
        let node = match is_cluster {
            true => rng.usize(..NODES),
            false if self.has_replica && rng.bool() => REPLICA,
            false => 0,
        };
        let until = now + Duration::from_millis(1 << rng.u8(..13));
        let link = rng.choice(self.links.keys().copied());
        event!(
            "fault: {fault:?}, at node {node} for {:?} or at link {:?}",
            until.since(now),
            link.map(LinkId::index)
        );
        let (before, mut user, mut succession) =
            (Vec::from_iter(self.links.keys().copied()), None, None);
        match fault {
            Fault::Kill | Fault::Reset => {
                if let Some(link) = link {
                    user = self.links[&link].user();
                    self.close(link, fault == Fault::Reset, network);
                }
            }
            Fault::Stall => self.nodes[node].stalled = until,
            Fault::Refuse => self.nodes[node].refusing = until,
            Fault::Full => self.nodes[node].full = until,
            Fault::Load => self.nodes[REPLICA].loading = until,
            Fault::Restart => self.crash(node, until, network, rng),
            Fault::Unlock => {
                self.crash(0, until, network, rng);
                self.model.drop_password();
            }
            Fault::KillUser(killed) => {
                user = Some(killed);
                let links = self.links.iter().filter(|(_, it)| it.user() == user);
                for link in links.map(|(&id, _)| id).collect::<Vec<_>>() {
                    self.close(link, false, network);
                }
            }
            Fault::Move => self.model.replace(rng.usize(..40)),
            Fault::Swap => {
                self.model.replace(rng.usize(..40));
                self.swapped_at = now;
                let links = std::mem::take(&mut self.links).into_keys();
                self.hung.extend(links.map(|link| (link, now + LINGER)));
            }
            Fault::Rotate => {
                (self.model).withdraw_password(*user.insert(rng.usize(..COMMON_USERS)))
            }
            // A real node would end the subscriptions to the shard channel, which is in the last slot.
            Fault::Demote
                if self
                    .model
                    .slots()
                    .is_some_and(|it| it.owners()[TAGS.len() - 1].1 == node) => {}
            Fault::Failover | Fault::Demote if is_cluster => {
                if fault == Fault::Failover {
                    self.crash(node, until, network, rng);
                }
                let links = self.links.values_mut().filter(|it| it.node() == node);
                links.for_each(Connection::demote);
                (self.model.slots().into_iter())
                    .for_each(|it| it.replace(node, rng.usize(..NODES)));
            }
            Fault::Reroute | Fault::Failover | Fault::Demote => {
                self.route += 1;
                succession = Some(match fault {
                    Fault::Failover => {
                        self.model.replace(rng.usize(..40));
                        self.links.values_mut().for_each(Connection::stop_tracking);
                        Succession::Replaced
                    }
                    _ if rng.bool() => Succession::Rerouted,
                    _ => Succession::Seamless,
                });
            }
            // The last slot has the shard channel, whose move would unsubscribe its clients.
            Fault::MoveSlot => self.model.move_slot(rng.usize(..TAGS.len() - 1), node),
            Fault::Migrate => {
                for (database, key) in self.model.keys().into_iter().filter(|_| rng.bool()) {
                    self.model.migrate(database, &key);
                }
            }
        }
        let is_left = succession.is_some() || fault == Fault::Move;
        let is_struck =
            |id: &LinkId| is_left || self.links.get(id).is_none_or(Connection::is_closed);
        Strike {
            succession,
            links: before.into_iter().filter(is_struck).collect(),
            user,
            until: if user.is_some() { now } else { until },
        }
    }

    fn crash(&mut self, node: usize, until: Time, network: &mut Network, rng: &mut Rng) {
        self.nodes[node].down = until;
        if let Some(ports) = network.ports() {
            ports.restart(node);
        }
        if node == 0 {
            self.model.restart();
        }
        let links = self.links.iter().filter(|(_, link)| link.node() == node);
        for link in links.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.close(link, rng.bool(), network);
        }
    }

    fn close(&mut self, link: LinkId, is_reset: bool, network: &mut Network) {
        self.links.remove(&link);
        let wire = network.wire(Stream::Link(link));
        wire.stop_reading();
        if is_reset {
            wire.reset()
        } else {
            wire.end()
        }
        if wire.is_closed() {
            network.remove(Stream::Link(link));
        }
    }

    /// Takes the engine's new links, and returns the outcomes of those whose time has come.
    pub(crate) fn open_links(
        &mut self,
        network: &mut Network,
        now: Time,
        rng: &mut Rng,
    ) -> Vec<(LinkId, Result<(), OpenFailure>)> {
        for mut dial in network.take_dialled() {
            if self.model.slots().is_none() && dial.node != REPLICA {
                dial.node = 0;
            }
            self.opening
                .push((dial, now + Duration::from_micros(rng.u64(..300))));
        }
        let mut outcomes = Vec::new();
        for (
            Dial {
                link,
                node,
                route,
                login,
            },
            _,
        ) in self.opening.extract_if(.., |(_, at)| *at <= now)
        {
            let (condition, wire) = (self.nodes[node], network.wire(Stream::Link(link)));
            let refusal = self
                .model
                .login_refusal(login.as_ref())
                .filter(|_| self.needs_login && route == Route::Rdma);
            let failure = match refusal {
                _ if wire.is_closed() => continue,
                _ if now < condition.down => Some(OpenFailure::Unreachable(UNREACHABLE.into())),
                _ if route == Route::NoRoom => {
                    Some(OpenFailure::NoRoom("has no room at Valkey".into()))
                }
                _ if now < condition.refusing => Some(match rng.bool() {
                    true => OpenFailure::Shortage("has no descriptors".into()),
                    false => OpenFailure::Unreachable(UNREACHABLE.into()),
                }),
                Some(reply) => Some(OpenFailure::Login(
                    String::from_utf8_lossy(&reply[1..]).trim_end().into(),
                )),
                None => None,
            };
            if let Some(failure) = failure {
                outcomes.push((link, Err(failure)));
                continue;
            }
            self.needs_login &= route != Route::Rdma;
            wire.open();
            outcomes.push((link, Ok(())));
            if now < condition.full {
                wire.send(b"-ERR max number of clients reached\r\n", usize::MAX);
                wire.stop_reading();
                wire.end();
            } else {
                self.links.insert(link, self.model.connect(node));
            }
        }
        outcomes
    }

    pub(crate) fn has_links_due(&self, now: Time) -> bool {
        self.opening.iter().any(|&(.., at)| at <= now)
    }

    /// Lets each link's server do some of what it can. Returns whether there was anything to do.
    pub(crate) fn step(
        &mut self,
        network: &mut Network,
        now: Time,
        rng: &mut Rng,
    ) -> Result<bool, String> {
        let (capacity, mut has_acted, mut finished) = (network.capacity(), false, Vec::new());
        for (&id, connection) in &mut self.links {
            let wire = network.wire(Stream::Link(id));
            if now < self.nodes[connection.node()].stalled {
                continue;
            } else if !wire.is_quiet() && rng.u8(..3) == 0 {
                has_acted = true;
                continue;
            }
            // A server reads on while a connection is blocked, and while its output waits.
            let input = wire.receive(usize::MAX);
            connection.receive(&input);
            connection.set_loading(now < self.nodes[connection.node()].loading);
            let (limit, mut steps) = (rng.usize(1..20), 0);
            while steps < limit && self.model.step(connection) {
                steps += 1;
            }
            if wire.is_recycled()
                && wire.is_at_end()
                && steps < limit
                && connection.outlasts_reset()
            {
                return Err(format!(
                    "link {} was recycled, and RESET would not make it as good as new",
                    id.index()
                ));
            }
            let has_timed_out = steps < limit && connection.time_out();
            let sent = wire.send(connection.output(), capacity);
            connection.output().drain(..sent);
            has_acted |= !input.is_empty() || steps > 0 || has_timed_out || sent > 0;
            let is_over =
                connection.is_closed() || wire.is_at_end() && steps < limit && !has_timed_out;
            if is_over && connection.output().is_empty() {
                finished.push(id);
            }
        }
        finished.extend(
            self.hung
                .extract_if(.., |&mut (_, at)| at <= now)
                .map(|(link, _)| link),
        );
        for &link in &finished {
            self.close(link, false, network);
        }
        Ok(has_acted || !finished.is_empty())
    }

    /// Does what clients that do not go through the proxy do, and what the replica does.
    pub(crate) fn bustle(&mut self, rng: &mut Rng) {
        let tag = TAGS[rng.usize(..TAGS.len())];
        match rng.u8(..8) {
            0 => self.model.push(format!("{tag}queue").as_bytes(), b"job"),
            1 => self.model.set(0, format!("{tag}w").as_bytes(), b"changed"),
            2 => self.model.acknowledge(),
            6 | 7 => {
                let (key, value) = (
                    format!("{tag}k"),
                    format!("outsider{}", self.model.offset()),
                );
                self.model.set(0, key.as_bytes(), value.as_bytes());
                if self.has_cache && rng.bool() {
                    self.model
                        .expire_in(key.as_bytes(), Duration::from_millis(1 << rng.u8(..6)));
                }
            }
            5 if self.has_cache && rng.u8(..3) == 0 => {
                let node = if self.model.slots().is_some() {
                    rng.usize(..NODES)
                } else {
                    0
                };
                event!("node {node} is flushed");
                self.model.flush(node);
            }
            kind => {
                let (channel, size) = (
                    ["news", "sport", "{a}feed"][usize::from(kind - 3)],
                    rng.usize(..300),
                );
                let message = self.published.compose(channel, 0, size);
                (self.links.values_mut()).for_each(|it| it.publish(channel.as_bytes(), &message));
            }
        }
        if self.has_events {
            let node = rng.usize(..REPLICA);
            let message = self.published.compose(EVENTS, node, 0);
            let links = self.links.values_mut().filter(|it| it.node() == node);
            links.for_each(|it| it.publish(EVENTS.as_bytes(), &message));
        }
    }
}
