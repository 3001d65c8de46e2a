//! Where traffic goes at one time, and the same in the engine's terms.

use std::sync::Arc;

use rdmux_engine::{Node, NodeId, Succession, Topology};
use rdmux_transport::Address;

use super::layout::Layout;
use crate::upstream::{Upstream, has_rings};

/// The index of the one server in a topology. Its replicas come after it.
const MAIN: usize = 0;
const FIRST_REPLICA: usize = 1;

#[derive(Clone, Debug)]
pub(crate) struct Destination {
    /// Where new links go, or in a cluster the node that is probed.
    pub(super) main: Arc<Upstream>,
    /// Counts the changes of `main` to another route, during which the server may have restarted.
    pub(super) reroutes: u64,
    /// Counts the changes to another server or cluster.
    pub(super) replacements: u64,
    pub(super) cluster: Option<Arc<Layout>>,
    /// The replicas that the sentinels know. Each keeps its place for as long as it is known.
    pub(super) replicas: Vec<Option<Arc<Upstream>>>,
}

impl Destination {
    pub(crate) fn address(&self) -> &Address {
        &self.main.address
    }

    pub(super) fn goes_to(&self, upstream: &Arc<Upstream>) -> bool {
        Arc::ptr_eq(&self.main, upstream)
    }

    pub(crate) fn to_topology(&self) -> Topology {
        let node = |upstream: &Upstream, index| Node {
            has_rings: has_rings(&upstream.address),
            ..Node::standalone(upstream.node_id(index), &upstream.address.to_string())
        };
        match &self.cluster {
            Some(layout) => layout.to_topology(),
            None => {
                let primary = node(&self.main, MAIN);
                let replicas = (FIRST_REPLICA..).zip(&self.replicas);
                let replicas = replicas.filter_map(|(index, replica)| {
                    let replica = replica.as_ref()?;
                    Some(Node {
                        is_primary: false,
                        reads_for: (replica.is_fit() && !self.main.is_nowhere())
                            .then_some(primary.id),
                        has_just_failed: replica.has_just_failed(),
                        ..node(replica, index)
                    })
                });
                let replicas = replicas.collect();
                Topology::single(primary, replicas)
            }
        }
    }

    /// The address of a node of its topology.
    pub(crate) fn upstream(&self, node: NodeId) -> Option<&Arc<Upstream>> {
        let upstream = match (&self.cluster, node.index()) {
            (Some(layout), index) => &layout.node(index)?.upstream,
            (None, MAIN) => &self.main,
            (None, index) => self.replicas.get(index - FIRST_REPLICA)?.as_ref()?,
        };
        (upstream.node_id(node.index()) == node).then_some(upstream)
    }

    /// Whether links may go to this address.
    pub(crate) fn has(&self, address: &Address) -> bool {
        self.upstreams().any(|it| it.address == *address)
    }

    /// The servers that links may go to.
    pub(crate) fn upstreams(&self) -> impl Iterator<Item = &Arc<Upstream>> {
        let nodes = self
            .cluster
            .iter()
            .flat_map(|it| it.nodes().map(|(_, node)| &node.upstream));
        nodes
            .chain([&self.main])
            .chain(self.replicas.iter().flatten())
    }

    /// Returns whether that is a change.
    pub(super) fn set_replicas(&mut self, addresses: &[Address]) -> bool {
        let mut has_changed = false;
        for place in &mut self.replicas {
            has_changed |= place
                .take_if(|it| !addresses.contains(&it.address))
                .is_some();
        }
        for address in addresses {
            if !self
                .replicas
                .iter()
                .flatten()
                .any(|it| it.address == *address)
            {
                let replica = Some(Upstream::new(address.clone()));
                match self.replicas.iter().position(Option::is_none) {
                    Some(free) => self.replicas[free] = replica,
                    None => self.replicas.push(replica),
                }
                has_changed = true;
            }
        }
        has_changed
    }

    pub(crate) fn succeeds(&self, earlier: &Self) -> Succession {
        match () {
            _ if self.replacements != earlier.replacements => Succession::Replaced,
            _ if self.reroutes != earlier.reroutes => Succession::Rerouted,
            _ => Succession::Seamless,
        }
    }
}
