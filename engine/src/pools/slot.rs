//! The places for links that one pool has at one node, and how opening each has gone.

use std::sync::Arc;

use crate::link::Lane;
use crate::outcome::Refusal;
use crate::timers::Backoff;
use crate::{LinkId, NodeId, Time};

/// The number of the last failure to open a link, when a client began to wait for one. A request is
/// refused only for a later failure, so it never suffers for one that has passed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ticket(pub(super) Option<u64>);

#[derive(Debug)]
pub(super) struct Shard {
    pub(super) node: NodeId,
    /// The script lane, the bulk lane, and then the main lanes.
    lanes: Vec<Slot>,
    /// The last failure to open a lease or a feed.
    pub(super) side_failure: Option<Failure>,
}

/// A place for one lane.
#[derive(Debug, Default)]
pub(super) struct Slot {
    pub(super) link: Option<LinkId>,
    pub(super) backoff: Backoff,
    pub(super) failure: Option<Failure>,
    /// Its link has ended unasked, and has not been replaced.
    pub(super) is_lost: bool,
    pub(super) last_error: Option<(Time, Arc<str>)>,
}

#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub(super) number: u64,
    pub(super) refusal: Refusal,
}

impl Failure {
    pub(super) fn is_after(&self, ticket: Ticket) -> bool {
        ticket.0.is_some_and(|before| self.number > before)
    }
}

impl Shard {
    pub(super) fn new(node: NodeId, main_lanes: usize) -> Self {
        Self {
            node,
            lanes: (0..2 + main_lanes).map(|_| Slot::default()).collect(),
            side_failure: None,
        }
    }

    #[inline]
    pub(super) fn slot(&self, lane: Lane) -> &Slot {
        &self.lanes[place(lane)]
    }

    pub(super) fn slot_mut(&mut self, lane: Lane) -> &mut Slot {
        &mut self.lanes[place(lane)]
    }

    pub(super) fn slots(&mut self) -> impl Iterator<Item = (Lane, &mut Slot)> {
        let names = [Lane::Script, Lane::Bulk].into_iter();
        names.chain((0..).map(Lane::Main)).zip(&mut self.lanes)
    }
}

#[inline]
fn place(lane: Lane) -> usize {
    match lane {
        Lane::Script => 0,
        Lane::Bulk => 1,
        Lane::Main(number) => 2 + usize::from(number),
    }
}
