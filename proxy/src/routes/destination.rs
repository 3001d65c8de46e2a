//! Where traffic goes at one time, and the same in the engine's terms.

use std::sync::Arc;

use rdmux_engine::{Node, NodeId, Succession, Topology};

use rdmux_transport::Address;

use super::layout::Layout;
use crate::settings::Settings;
use crate::upstream::Upstream;

/// The indexes of one server's two routes in a topology.
const MAIN: usize = 0;
const SIDE: usize = 1;

#[derive(Clone, Debug)]
pub(crate) struct Destination {
    /// Where new links go, or in a cluster the node that is probed.
    pub(super) route: Arc<Upstream>,
    /// Counts the changes after which earlier writes may be missing.
    pub(super) breaks: u64,
    pub(super) cluster: Option<Arc<Layout>>,
}

impl Destination {
    pub(crate) fn to_topology(&self, settings: &Settings) -> Topology {
        let node = |upstream: &Upstream, index| Node {
            has_rings: !matches!(upstream.address, Address::Tcp(_) | Address::Unix(_)),
            ..Node::standalone(upstream.node_id(index), &upstream.address.to_string())
        };
        match &self.cluster {
            Some(layout) => layout.to_topology(),
            None => {
                let side = settings.sharing.side.as_ref().map(|side| node(side, SIDE));
                Topology::single(node(&self.route, MAIN), side)
            }
        }
    }

    /// The address of a node of its topology.
    pub(crate) fn upstream<'a>(
        &'a self,
        node: NodeId,
        settings: &'a Settings,
    ) -> Option<&'a Arc<Upstream>> {
        let upstream = match (&self.cluster, node.index()) {
            (Some(layout), index) => &layout.node(index)?.route,
            (None, MAIN) => &self.route,
            (None, _) => settings.sharing.side.as_ref()?,
        };
        (upstream.node_id(node.index()) == node).then_some(upstream)
    }

    pub(crate) fn succeeds(&self, earlier: &Self, settings: &Settings) -> Succession {
        match settings.discovery {
            _ if self.breaks == earlier.breaks => Succession::Seamless,
            Some(_) => Succession::Failover,
            None => Succession::Rerouted,
        }
    }
}
