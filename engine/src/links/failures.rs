//! What the end of a link, or its failure to open, means for later requests.
//!
//! A request is refused only for a failure that came after it did, so that it never suffers for one
//! that has passed. Failures are numbered for that purpose.

use super::{Lane, Link, Links, Role};
use crate::driver::{Health, LinkId, LinkKind, NodeId, PoolId, Time, Topology};
use crate::io::{Io, Refusal, Timer};

#[derive(Debug, Default)]
pub(super) struct Failures {
    /// How many links have failed to open.
    count: u64,
    /// How many have been lost, by the index of their node.
    losses: Vec<u32>,
}

/// How many failures there had been when a client began to wait, if it is waiting.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ticket(Option<u64>);

#[derive(Debug)]
pub(super) struct Failure {
    number: u64,
    refusal: Refusal,
}

impl Failures {
    fn record(&mut self, refusal: Refusal) -> Failure {
        self.count += 1;
        let number = self.count;
        Failure { number, refusal }
    }

    /// Does nothing to a ticket whose wait has begun already.
    pub(super) fn begin_wait(&self, ticket: &mut Ticket) {
        ticket.0.get_or_insert(self.count);
    }

    pub(super) fn losses(&self, node: NodeId) -> u32 {
        self.losses.get(node.index()).copied().unwrap_or(0)
    }

    fn note_loss(&mut self, node: NodeId) {
        self.losses
            .resize(self.losses.len().max(node.index() + 1), 0);
        self.losses[node.index()] = self.losses(node).wrapping_add(1);
    }
}

impl Failure {
    /// Its refusal, if it came during this wait.
    pub(super) fn refusal_for(&self, ticket: Ticket) -> Option<Refusal> {
        (self.number > ticket.0?).then(|| self.refusal.clone())
    }

    /// In a cluster, requests for a node that could not be reached are refused at once until an attempt
    /// succeeds. A client's requests for other nodes would otherwise wait behind each attempt.
    pub(super) fn outage(&self, io: &Io) -> Option<Refusal> {
        (io.topology.is_cluster() && self.refusal.is_link_failure()).then(|| self.refusal.clone())
    }

    /// Whether the server has refused the pool's login or database, so that another attempt would fare no better.
    pub(super) fn is_for_identity(&self) -> bool {
        matches!(self.refusal, Refusal::Revoked | Refusal::Server(_))
    }
}

impl Links {
    /// Notes why a lane is about to be lost.
    pub(crate) fn note_error(&mut self, id: LinkId, message: &str, now: Time) {
        if let Some(link) = self.table.get(id)
            && let (Role::Lane(_, lane), Some(links)) = (link.role(), self.pools.beside(link))
        {
            let record = links.record_mut(lane);
            record.last_error = Some((now, message.into()));
            record.is_lost |= link.is_set_up();
        }
    }

    /// Learns from a link that has had to be closed. `refusal` is why it never became ready, and is `None` if it did.
    /// Returns the refusal, unless the link is worth another try.
    pub(crate) fn handle_loss(
        &mut self,
        link: &Link,
        mut refusal: Option<Refusal>,
        io: &mut Io,
    ) -> Option<Refusal> {
        let (node, is_vital) = (link.node(), io.topology.is_vital(link.node()));
        // The link may have failed for want of room, so idle links are closed and it is tried again. One node of
        // several that cannot be reached is more likely to be down.
        refusal.take_if(|it| {
            (matches!(it, Refusal::NoLink(_)) || is_vital && it.is_link_failure())
                && self.make_room(io)
        });
        // A script or bulk lane may have failed for want of memory while the main lane works, so its
        // failure says nothing of the node.
        let has_failed = match &refusal {
            Some(refusal) => refusal.is_link_failure() && !link.kind().has_substitute(),
            None => io.topology.is_replica(node) && !link.is_idle(),
        };
        if has_failed && !is_vital {
            io.note_failure(node);
        }
        if !is_vital && !link.is_shut_down() {
            // A node that refuses a login or a database has ended no link, so that is no sign of a restart.
            if refusal.as_ref().is_none_or(Refusal::is_link_failure) {
                self.failures.note_loss(node);
            }
            io.request_topology_refresh();
        }
        match (link.role(), refusal.clone()) {
            (Role::Lane(pool, lane), refusal) => self.fail_lane(pool, node, lane, refusal, io),
            (Role::Lease { .. }, Some(_)) if link.kind() == LinkKind::Bulk => {
                self.large.note_failure(io.now)
            }
            (Role::Lease { .. } | Role::Feed(..), Some(refusal)) => {
                if let Some(links) = self.pools.beside(link) {
                    links.side_failure = Some(self.failures.record(refusal));
                }
            }
            _ => {}
        }
        refusal
    }

    pub(super) fn fail_lane(
        &mut self,
        pool: PoolId,
        node: NodeId,
        lane: Lane,
        refusal: Option<Refusal>,
        io: &mut Io,
    ) {
        if let Some(links) = self.pools[pool].node_mut(node) {
            let record = links.record_mut(lane);
            record.failure = refusal
                .map(|it| self.failures.record(it))
                .or(record.failure.take());
            io.timers
                .set(Timer::Retry, record.backoff.fail(io.now, &mut io.rng));
        }
    }

    /// Forgets the failures that a link has disproved by becoming ready.
    pub(super) fn handle_ready(&mut self, id: LinkId, io: &mut Io) {
        if let Some(link) = self.table.get(id) {
            match (link.role(), self.pools.beside(link)) {
                (Role::Lane(_, lane), Some(links)) => {
                    let record = links.record_mut(lane);
                    (record.backoff, record.failure) = Default::default();
                    io.counters.reconnects += u64::from(std::mem::take(&mut record.is_lost));
                }
                (Role::Lease { .. } | Role::Feed(..), Some(links)) => links.side_failure = None,
                _ => {}
            }
        }
        self.wake_waiters(io);
    }

    /// Forgets the failures of the nodes that have recovered or changed role since the `old` topology.
    pub(crate) fn follow_topology(&mut self, old: &Topology, io: &mut Io) {
        let has_changed = |id| {
            io.topology.node(id).is_some_and(|node| {
                old.node(id).is_none_or(|was| {
                    was.is_primary != node.is_primary
                        || node.health == Health::Well && was.health != Health::Well
                })
            })
        };
        self.forget_failures(has_changed);
        self.wake_waiters(io);
    }

    /// Has the lanes to these nodes tried again as soon as they are wanted.
    pub(crate) fn forget_failures(&mut self, of: impl Fn(NodeId) -> bool) {
        for id in self.pools.ids() {
            for (.., record) in self.pools[id].lanes().filter(|it| of(it.0)) {
                (record.backoff, record.failure) = Default::default();
            }
        }
    }
}
