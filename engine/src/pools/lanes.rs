//! One pool's lanes to each node: which link each has, and how opening it has gone.

use std::sync::Arc;

use super::failures::Failure;
use crate::io::Io;
use crate::link::Lane;
use crate::outcome::Refusal;
use crate::timers::Backoff;
use crate::{LinkId, NodeId, Time};

#[derive(Debug, Default)]
pub(super) struct LaneTable {
    /// By the index of each node that the pool has used.
    nodes: Vec<Option<NodeLanes>>,
}

/// One pool's lanes to one node.
#[derive(Debug)]
pub(super) struct NodeLanes {
    node: NodeId,
    /// The script lane, the bulk lane, and then the main lanes.
    states: Vec<LaneState>,
    /// The last failure to open a lease or a feed.
    pub(super) side_failure: Option<Failure>,
}

/// What is known of one lane. It outlasts each link that serves as that lane.
#[derive(Debug, Default)]
pub(super) struct LaneState {
    pub(super) link: Option<LinkId>,
    pub(super) backoff: Backoff,
    pub(super) failure: Option<Failure>,
    /// Its link has ended without our closing it, and has not been replaced.
    pub(super) is_lost: bool,
    pub(super) last_error: Option<(Time, Arc<str>)>,
}

impl LaneTable {
    #[inline]
    pub(super) fn get(&self, node: NodeId) -> Option<&NodeLanes> {
        let lanes = self.nodes.get(node.index())?.as_ref()?;
        (lanes.node == node).then_some(lanes)
    }

    pub(super) fn get_mut(&mut self, node: NodeId) -> Option<&mut NodeLanes> {
        let lanes = self.nodes.get_mut(node.index())?.as_mut()?;
        (lanes.node == node).then_some(lanes)
    }

    /// A node that has taken over an index starts afresh. Its predecessor's lanes have been retired.
    pub(super) fn get_or_insert(&mut self, node: NodeId, io: &Io) -> &mut NodeLanes {
        if self.nodes.len() <= node.index() {
            self.nodes.resize_with(node.index() + 1, || None);
        }
        let entry = &mut self.nodes[node.index()];
        entry.take_if(|lanes| lanes.node != node);
        entry.get_or_insert_with(|| NodeLanes::new(node, io.settings.main_lanes))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut NodeLanes> {
        self.nodes.iter_mut().flatten()
    }
}

impl NodeLanes {
    fn new(node: NodeId, main_lanes: usize) -> Self {
        Self {
            node,
            states: (0..2 + main_lanes).map(|_| LaneState::default()).collect(),
            side_failure: None,
        }
    }

    pub(super) fn node(&self) -> NodeId {
        self.node
    }

    #[inline]
    pub(super) fn state(&self, lane: Lane) -> &LaneState {
        &self.states[index_of(lane)]
    }

    pub(super) fn state_mut(&mut self, lane: Lane) -> &mut LaneState {
        &mut self.states[index_of(lane)]
    }

    pub(super) fn states_mut(&mut self) -> impl Iterator<Item = (Lane, &mut LaneState)> {
        let names = [Lane::Script, Lane::Bulk].into_iter();
        names.chain((0..).map(Lane::Main)).zip(&mut self.states)
    }
}

impl LaneState {
    /// In a cluster, requests for a node that could not be reached are refused at once until an attempt
    /// succeeds. A client's requests for other nodes would otherwise wait behind each attempt.
    pub(super) fn outage(&self, io: &Io) -> Option<Refusal> {
        let refusal = self.failure.as_ref()?.refusal();
        (io.topology.is_cluster() && refusal.is_link_failure()).then(|| refusal.clone())
    }
}

#[inline]
fn index_of(lane: Lane) -> usize {
    match lane {
        Lane::Script => 0,
        Lane::Bulk => 1,
        Lane::Main(number) => 2 + usize::from(number),
    }
}
