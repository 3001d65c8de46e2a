//! The link that stands for one client's connection to the server.
//!
//! A server ends a connection when it restarts, when it is told to kill it, when its user is deleted and when it has
//! been idle for too long. A client that shares links must end then too, even if it is idle. So it has an *anchor*:
//! the link that it used last, or once that has gone to another client or been let go, the main lane of its pool.
//!
//! When the anchor is lost, the client is held until a main lane to that node has opened or failed. It goes on only
//! if that shows a cause that rdmux exists to hide: a route has failed and another has taken over, or a node of a
//! cluster is down.

use std::sync::Arc;
use std::time::Duration;

use crate::context::Context;
use crate::driver::{ClientId, LinkId, NodeId, PoolId, Time, Topology};
use crate::io::{Refusal, Stop, Wait};
use crate::links::{Demand, Lane, Link, Links, Need, Role, Signature, Ticket, main_lane};

/// A server that dies loses all its links, and by this long after the first the others have been seen to end.
const SETTLING: Duration = Duration::from_millis(20);

#[derive(Debug, Default)]
pub(crate) struct Anchor {
    has_used_server: bool,
    /// The link to a primary that was used last, and that primary.
    last: Option<LinkId>,
    node: Option<NodeId>,
    signature: Option<Arc<Signature>>,
    loss: Option<Box<Loss>>,
}

#[derive(Debug)]
struct Loss {
    node: NodeId,
    at: Time,
    ticket: Ticket,
}

/// What becomes of a client whose anchor was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    GoesOn,
    Waits(Wait),
    Ends,
}

impl Anchor {
    pub(crate) fn is(&self, link: LinkId) -> bool {
        self.last == Some(link)
    }

    /// Returns whether the link has become the anchor.
    #[inline]
    pub(crate) fn note_use(&mut self, link: &Link, topology: &Topology) -> bool {
        self.has_used_server = true;
        if topology.is_replica(link.node()) {
            return false;
        }
        (self.last, self.node) = (Some(link.id()), Some(link.node()));
        // A blind user's link says nothing, so the last word on the server stands.
        if let Some(signature) = link
            .signature()
            .filter(|it| !it.is_blank() || self.signature.is_none())
        {
            self.signature = Some(Arc::clone(signature));
        }
        true
    }

    pub(crate) fn let_go(&mut self) {
        self.last = None;
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.loss.is_some()
    }

    pub(crate) fn has_used_server(&self) -> bool {
        self.has_used_server
    }

    /// The signature of the server that the client has used, if there is one server and that has given one.
    pub(crate) fn signature(&self) -> Option<&Arc<Signature>> {
        self.signature.as_ref()
    }

    /// Takes the news that a link has ended against our will. Returns whether it was the anchor.
    pub(crate) fn handle_loss(
        &mut self,
        lost: &Link,
        client: ClientId,
        pool: PoolId,
        cx: &Context,
    ) -> bool {
        let (last, Some(node)) = (self.last, self.node) else {
            return false;
        };
        let topology = &cx.io.topology;
        let is_anchor = match lost.role() {
            _ if Some(lost.id()) == last && lost.stands_for(client) => true,
            Role::Lane(of, Lane::Main(_)) if of == pool => {
                !is_standing(last, client, &cx.links)
                    && topology.shard_of(lost.node()) == topology.shard_of(node)
            }
            // Where links are scarce, a pool's main lane may have been given up for another's. Without a `run_id`,
            // the end of any link is then the only sign of a restart.
            _ => {
                cx.server.has_scarce_links()
                    && !self.signature.as_ref().is_some_and(|it| it.has_run_id())
                    && !is_standing(last, client, &cx.links)
                    && (cx.links.lane(pool, node, main_lane(client, &cx.io)))
                        .is_none_or(|it| !cx.links[it].is_set_up())
                    && lost.node() == node
                    && topology.is_vital(node)
            }
        };
        if is_anchor && self.loss.is_none() {
            let (node, at, ticket) = (lost.node(), cx.io.now, Ticket::default());
            self.loss = Some(Box::new(Loss { node, at, ticket }));
        }
        is_anchor
    }

    #[inline]
    pub(crate) fn poll_fate(&mut self, client: ClientId, pool: PoolId, cx: &mut Context) -> Fate {
        let Some(loss) = &mut self.loss else {
            return Fate::GoesOn;
        };
        let fate = loss.fate(client, pool, cx);
        if fate == Fate::GoesOn {
            self.loss = None;
        }
        fate
    }
}

impl Loss {
    #[cold]
    fn fate(&mut self, client: ClientId, pool: PoolId, cx: &mut Context) -> Fate {
        let (node, topology) = (self.node, &cx.io.topology);
        if !topology.node(node).is_some_and(|it| it.is_primary) {
            return Fate::GoesOn;
        } else if cx.io.now < self.at + SETTLING {
            cx.io.timers.wake_at(client, self.at + SETTLING);
            return Fate::Waits(Wait::Delay);
        }
        let demand = Demand {
            client,
            pool,
            node,
            need: Need::Lane(main_lane(client, &cx.io)),
        };
        match (cx.links).acquire(demand, &mut self.ticket, &mut cx.io) {
            Err(Stop::Wait(wait)) => Fate::Waits(wait),
            Err(Stop::Refused(Refusal::Unreachable(_))) if !cx.io.topology.is_vital(node) => {
                Fate::GoesOn
            }
            Ok(_) | Err(Stop::Refused(_)) => Fate::Ends,
        }
    }
}

fn is_standing(link: Option<LinkId>, client: ClientId, links: &Links) -> bool {
    (link.and_then(|it| links.get(it))).is_some_and(|it| it.stands_for(client))
}
