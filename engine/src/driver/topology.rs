//! Where the servers are. One server is a topology with one shard.

use std::sync::Arc;

use rdmux_protocol::cluster::{Owners, is_unnamed};
use rdmux_protocol::command::Table;

use super::NodeId;

/// The most nodes that a cluster may have. Redis advises against more.
pub const MAX_NODES: usize = 1024;

/// The servers that links can be opened to, as the driver last learned of them.
#[derive(Clone, Debug)]
pub struct Topology {
    /// By the index of each node's id.
    nodes: Vec<Option<Node>>,
    /// The node that takes logins, pub/sub, and commands with no key.
    home: NodeId,
    /// `None` if there is one server, which never redirects.
    shards: Option<Shards>,
    /// By the index of a primary, its replicas that are fit to read from.
    readers: Vec<Vec<NodeId>>,
    /// The index at which [`Self::guess_importer`] starts to look.
    guess: usize,
}

/// One server, at one address.
#[derive(Clone, Debug)]
pub struct Node {
    /// What [`Streams::connect`](crate::Streams::connect) is given.
    pub id: NodeId,
    /// Its address, for messages.
    pub address: Arc<str>,
    /// The hosts that a redirect may call it by. The first is what the cluster prefers.
    pub names: Vec<String>,
    /// The port that a redirect gives for it.
    pub port: u16,
    /// Whether its links are rings, whose size depends on their [`LinkKind`](crate::LinkKind).
    pub has_rings: bool,
    /// False for a replica.
    pub is_primary: bool,
    /// Its primary, if it is a replica that is fit to read from.
    pub reads_for: Option<NodeId>,
    /// It has just lost its link to that primary, so it is read from only while the primary is down.
    pub is_cut_off: bool,
    /// What the cluster says of it.
    pub health: Health,
    /// rdmux has failed to use it a moment ago.
    pub has_just_failed: bool,
}

/// What a cluster says of one of its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It answers.
    Well,
    /// The node that was asked has not heard from it for `cluster-node-timeout`.
    Suspected,
    /// Most primaries agree that it is down.
    Failed,
}

/// How a cluster's keys are spread over its nodes.
#[derive(Clone, Debug)]
pub struct Shards {
    /// For each slot, the index of its node.
    pub owners: Owners,
    /// In the order of their lowest slots, which every proxy agrees on. There is at least one.
    pub primaries: Vec<NodeId>,
    /// It changes when a slot changes hands.
    pub fingerprint: u64,
    /// The commands that the nodes have.
    pub commands: Arc<Table>,
}

/// How the server of a new topology is related to that of the topology before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Succession {
    /// It is the same process, so nothing has been lost.
    Seamless,
    /// It is another route to the server, which may have restarted.
    Rerouted,
    /// It is another server, or may be: a new primary, or one that a reload has named. In a cluster, it is another
    /// cluster.
    Replaced,
}

impl Node {
    /// A server that is not in a cluster.
    pub fn standalone(id: NodeId, address: &str) -> Self {
        Self {
            id,
            address: address.into(),
            names: Vec::new(),
            port: 0,
            has_rings: false,
            is_primary: true,
            reads_for: None,
            is_cut_off: false,
            health: Health::Well,
            has_just_failed: false,
        }
    }

    fn is_well(&self) -> bool {
        self.health == Health::Well && !self.has_just_failed
    }
}

impl Topology {
    /// One server, and the replicas that may serve its reads.
    pub fn single(server: Node, replicas: Vec<Node>) -> Self {
        let home = server.id;
        Self::new([server].into_iter().chain(replicas), home, None)
    }

    /// A Redis Cluster.
    pub fn cluster(nodes: Vec<Node>, shards: Shards) -> Self {
        let mut topology = Self::new(nodes, shards.primaries[0], Some(shards));
        topology.choose_home();
        topology
    }

    fn new(nodes: impl IntoIterator<Item = Node>, home: NodeId, shards: Option<Shards>) -> Self {
        let mut by_index = Vec::new();
        for node in nodes {
            let index = node.id.index();
            by_index.resize(by_index.len().max(index + 1), None);
            by_index[index] = Some(node);
        }
        let mut topology = Self {
            nodes: by_index,
            readers: Vec::new(),
            home,
            shards,
            guess: 0,
        };
        topology.list_readers();
        topology
    }

    fn list_readers(&mut self) {
        let mut readers = vec![Vec::new(); self.nodes.len()];
        for node in self.nodes().filter(|it| !it.has_just_failed) {
            if let Some(primary) = node.reads_for.and_then(|it| self.node(it))
                && !(node.is_cut_off && primary.is_well())
            {
                readers[primary.id.index()].push(node.id);
            }
        }
        self.readers = readers;
    }

    /// A primary's replicas that are fit to read from.
    pub(crate) fn readers(&self, primary: NodeId) -> &[NodeId] {
        self.readers.get(primary.index()).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn is_replica(&self, node: NodeId) -> bool {
        self.node(node).is_some_and(|it| !it.is_primary)
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.shards.is_some()
    }

    /// A number for a node's *shard*, the keys that it serves. One server's routes and replicas all have the same.
    pub(crate) fn shard_of(&self, node: NodeId) -> usize {
        if self.is_cluster() { node.index() } else { 0 }
    }

    /// The node that now leads to a primary's shard. It is another if the route to the one server has changed.
    pub(crate) fn route_to(&self, primary: NodeId) -> NodeId {
        match self.shard_of(primary) == self.shard_of(self.home) {
            true => self.home,
            false => primary,
        }
    }

    /// Whether a client can do nothing without this node, which is so of the one server. Its outage closes clients,
    /// while that of any other node fails only the requests that are for it.
    pub(crate) fn is_vital(&self, node: NodeId) -> bool {
        !self.is_cluster() && !self.is_replica(node)
    }

    pub(crate) fn home(&self) -> NodeId {
        self.home
    }

    /// Returns `None` for a node that has left, or a route that has been left.
    pub(crate) fn node(&self, id: NodeId) -> Option<&Node> {
        let node = self.nodes.get(id.index())?.as_ref()?;
        (node.id == id).then_some(node)
    }

    pub(crate) fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().flatten()
    }

    pub(crate) fn primaries(&self) -> &[NodeId] {
        (self.shards.as_ref()).map_or(std::slice::from_ref(&self.home), |it| &it.primaries)
    }

    /// The primaries that have not failed, with those that have no slot yet.
    pub(crate) fn live_primaries(&self) -> impl Iterator<Item = NodeId> {
        let is_live = |node: &&Node| node.is_primary && node.health != Health::Failed;
        self.nodes().filter(is_live).map(|node| node.id)
    }

    pub(crate) fn fingerprint(&self) -> u64 {
        self.shards.as_ref().map_or(0, |shards| shards.fingerprint)
    }

    pub(crate) fn commands(&self) -> Option<&Table> {
        self.shards.as_ref().map(|shards| &*shards.commands)
    }

    /// A slot that nobody serves goes to the home node, which says so.
    pub(crate) fn owner(&self, slot: u16) -> NodeId {
        let index = (self.shards.as_ref()).and_then(|shards| shards.owners.get(slot));
        let node = index.and_then(|index| self.nodes.get(usize::from(index))?.as_ref());
        node.map_or(self.home, |node| node.id)
    }

    /// Takes a redirect's word until the driver gives a newer topology.
    pub(crate) fn move_slot(&mut self, slot: u16, to: NodeId) {
        if let Some(shards) = &mut self.shards {
            shards.owners.set(slot, to.index() as u16);
        }
    }

    /// The node that a redirect from the node `from` names, if it is known and there is no doubt which.
    ///
    /// Only known nodes are followed. A script can return any error, and must not be able to send
    /// other clients' logins elsewhere.
    pub(crate) fn find(&self, host: &str, port: u16, from: NodeId) -> Option<NodeId> {
        let on_port = || self.nodes().filter(move |node| node.port == port);
        if is_unnamed(host) {
            let mut others = on_port().filter(|node| node.id != from);
            let first = others.next()?;
            return others.next().is_none().then_some(first.id);
        }
        let host = host.trim_matches(['[', ']']);
        // A node that has been replaced may linger under the same address.
        let named = on_port().filter(|node| node.names.iter().any(|it| it == host));
        Some(named.min_by_key(|node| node.health != Health::Well)?.id)
    }

    /// Guesses which primary is importing a slot from `from`, when an `ASK` gives only a port that several use.
    /// A wrong guess does no harm, since that node answers `MOVED`. The guess stands until then.
    pub(crate) fn guess_importer(&mut self, port: u16, from: NodeId) -> Option<NodeId> {
        let candidates = || {
            let fits = move |it: &&Node| it.port == port && it.is_primary && it.id != from;
            let well = self.nodes().filter(|it| it.health == Health::Well);
            well.filter(fits).map(|it| it.id)
        };
        let next = candidates().find(|it| it.index() >= self.guess);
        let guess = next.or_else(|| candidates().next())?;
        self.guess = guess.index();
        Some(guess)
    }

    /// Notes that a node has answered `MOVED`, so that it is not the next guess.
    pub(crate) fn rule_out(&mut self, node: NodeId) {
        self.guess += usize::from(self.guess == node.index());
    }

    /// Notes that a node cannot be used, which may make another the home node.
    pub(crate) fn note_failure(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.iter_mut().flatten().find(|node| node.id == id) {
            node.has_just_failed = true;
        }
        self.choose_home();
        self.list_readers();
    }

    fn choose_home(&mut self) {
        let is_well = |id: &&NodeId| self.node(**id).is_some_and(Node::is_well);
        let primaries = self.primaries();
        self.home = *primaries.iter().find(is_well).unwrap_or(&primaries[0]);
    }
}

#[cfg(test)]
mod tests {
    use rdmux_protocol::cluster::SLOTS;

    use super::*;

    fn node(index: usize, names: &[&str], port: u16) -> Node {
        Node {
            names: names.iter().map(|&name| name.into()).collect(),
            port,
            ..Node::standalone(NodeId::new(index, 1), "")
        }
    }

    fn cluster(nodes: Vec<Node>) -> Topology {
        let shards = Shards {
            owners: Owners::new([None; SLOTS]),
            primaries: nodes.iter().rev().map(|node| node.id).collect(),
            fingerprint: 0,
            commands: Arc::default(),
        };
        Topology::cluster(nodes, shards)
    }

    #[test]
    fn a_redirect_leads_only_to_a_known_node_and_a_failure_moves_the_home() {
        let nodes = vec![node(0, &["two", "::1"], 2), node(2, &["one"], 1)];
        let [two, one] = [nodes[0].id, nodes[1].id];
        let mut topology = cluster(nodes);
        let found = [
            ("two", 2),
            ("[::1]", 2),
            ("", 2),
            ("elsewhere", 2),
            ("two", 1),
        ]
        .map(|(host, port)| topology.find(host, port, one));
        assert_eq!(found, [Some(two), Some(two), Some(two), None, None]);
        assert_eq!(topology.owner(7), one);
        topology.note_failure(one);
        assert_eq!(topology.home(), two);
    }

    #[test]
    fn nodes_that_share_a_port_are_guessed_in_turn_until_one_is_right() {
        let nodes: Vec<_> = (0..4).map(|index| node(index, &["any"], 1)).collect();
        let ids: Vec<_> = nodes.iter().map(|node| node.id).collect();
        let mut topology = cluster(nodes);
        assert_eq!(topology.find("", 1, ids[1]), None);
        for expected in [ids[0], ids[2], ids[3], ids[0]] {
            for _ in 0..2 {
                assert_eq!(topology.guess_importer(1, ids[1]), Some(expected));
            }
            topology.rule_out(expected);
            topology.rule_out(expected);
        }
    }
}
