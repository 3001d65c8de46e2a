//! Lending links to one client at a time, and taking them back.

use std::time::Duration;

use rdmux_protocol::session::Identity;

use super::{Demand, Label, Link, Links, Need, Role, Ticket, main_lane};
use crate::driver::{ClientId, LinkId, LinkKind, PoolId, Time};
use crate::io::{Io, Refusal, Stop};

/// How many links with large rings carry large requests. With two, one is filled while the other's reply is
/// on its way.
const LARGE_LINKS: usize = 2;

/// If the holders of the large links send less than this many bytes in this long, the queue is
/// taken to be stuck, and the clients in it take ordinary leases.
const LARGE_PROGRESS: (usize, Duration) = (256 << 10, Duration::from_secs(1));

/// How the queue for the large links is moving.
#[derive(Debug, Default)]
pub(super) struct LargeQueue {
    /// When it last moved, and how many bytes have been sent since.
    moved_at: Time,
    sent: usize,
    /// A large link has failed to open, so none is tried before this time.
    closed_until: Time,
}

impl LargeQueue {
    pub(super) fn note_failure(&mut self, now: Time) {
        self.closed_until = now + LARGE_PROGRESS.1;
    }
}

fn lease(pool: PoolId, client: ClientId, is_kept: bool) -> Role {
    Role::Lease {
        pool,
        client,
        is_kept,
    }
}

impl Links {
    /// Leases a link with large rings, or queues the client for one. Returns `None` if the client
    /// should take an ordinary lease instead.
    pub(super) fn take_large_link(
        &mut self,
        demand: Demand,
        io: &mut Io,
    ) -> Result<Option<LinkId>, Stop> {
        let (pool, node) = (demand.pool, demand.node);
        if io.now < self.large.closed_until
            || !io.topology.node(node).is_some_and(|it| it.has_rings)
        {
            return Ok(None);
        }
        let is_large = |link: &Link| link.kind() == LinkKind::Bulk && link.node() == node;
        let leased = self.select(|it| is_large(it) && matches!(it.role(), Role::Lease { .. }));
        // A holder that is waiting for the server is not stalling the queue, so that counts as progress.
        let is_served = |&it: &LinkId| !self[it].is_set_up() || self[it].backlog() > 0;
        if leased.len() < LARGE_LINKS || leased.iter().any(is_served) {
            self.large.moved_at = io.now;
        }
        if leased.len() < LARGE_LINKS {
            let role = lease(pool, demand.client, false);
            let spare = self.take_spare(demand, LinkKind::Bulk, role, io);
            return Ok(Some(spare.unwrap_or_else(|| {
                // A large spare of another pool is given up to make room.
                let spares = self.select(|it| is_large(it) && matches!(it.role(), Role::Spare(_)));
                if let Some(&other) = spares.first() {
                    self.recycle(other, io);
                }
                self.open_for(pool, role, LinkKind::Bulk, node, io)
            })));
        }
        // Another client's slowness must not make this one time out.
        let patience = io.settings.request_timeout.unwrap_or(Duration::MAX) / 2;
        let deadline = self.large.moved_at + patience.min(LARGE_PROGRESS.1);
        if io.now >= deadline {
            return Ok(None);
        }
        io.timers.wake_at(demand.client, deadline);
        Err(self.await_change(demand.client))
    }

    /// Counts bytes of a large request that have gone to a lease.
    pub(crate) fn note_streamed(&mut self, id: LinkId, bytes: usize, now: Time) {
        if self[id].kind() == LinkKind::Bulk {
            self.large.sent += bytes;
            if self.large.sent >= LARGE_PROGRESS.0 {
                (self.large.moved_at, self.large.sent) = (now, 0);
            }
        }
    }

    /// A pool's spares, the latest last.
    pub(super) fn spares(&self, pool: PoolId) -> impl DoubleEndedIterator<Item = &Link> {
        self.pools[pool].spares().iter().map(|&id| &self[id])
    }

    fn take_spare(
        &mut self,
        demand: Demand,
        kind: LinkKind,
        role: Role,
        io: &mut Io,
    ) -> Option<LinkId> {
        // A lease may end with its link being closed, which leaks in Valkey. So its RDMA links are lent only
        // if they were opened for that.
        let is_lent = |link: &Link| {
            kind == LinkKind::Side
                && link.kind() != LinkKind::Bulk
                && link.is_set_up()
                && !io.streams.must_drain(link.id())
        };
        let is_fit = |link: &&Link| {
            link.node() == demand.node
                && (link.kind() == kind || is_lent(link))
                && !link.is_stale(io)
        };
        let id = self.spares(demand.pool).rfind(is_fit)?.id();
        if self[id].lessee().is_some_and(|it| it != demand.client) {
            self.refresh_anchor(demand.pool, demand.node, io);
        }
        self.set_role(id, role, io);
        Some(id)
    }

    /// Gets a lease or a feed.
    pub(super) fn take_side_link(
        &mut self,
        demand: Demand,
        ticket: Ticket,
        io: &mut Io,
    ) -> Result<LinkId, Stop> {
        let (client, pool, node) = (demand.client, demand.pool, demand.node);
        let role = match demand.need {
            Need::SharedFeed => Role::Feed(pool, None),
            Need::OwnFeed => Role::Feed(pool, Some(client)),
            _ => lease(pool, client, false),
        };
        let open = match demand.need {
            Need::SharedFeed => self.pools[pool].use_node(node, io).feed(),
            _ => self.take_spare(demand, LinkKind::Side, role, io),
        };
        if let Some(id) = open {
            return Ok(id);
        }
        let links = self.pools[pool].use_node(node, io);
        let failure = (links.side_failure.as_ref()).and_then(|it| it.refusal_for(ticket));
        let main = links.record(main_lane(client, io));
        let outage = || main.failure.as_ref()?.outage(io);
        if let Some(refusal) = failure.or_else(outage) {
            return Err(refusal.into());
        } else if !self.make_side_room(io) {
            let error = "ERR rdmux has as many leased and pinned links as --max-side-links allows";
            return Err(Refusal::NoLink(error.into()).into());
        }
        Ok(self.open_for(pool, role, LinkKind::Side, node, io))
    }

    /// At `--max-side-links`, lets go of the spares. Returns whether there is room for one more side link.
    fn make_side_room(&mut self, io: &mut Io) -> bool {
        if self.side() >= io.settings.max_side_links {
            for pool in self.pools.ids() {
                for spare in self.pools[pool].spares().clone() {
                    self.recycle(spare, io);
                }
            }
        }
        self.side() < io.settings.max_side_links
    }

    /// Finds out where the server's address now leads, by opening a spare, which learns its signature. That may pass
    /// the limit, so that an outage is still noticed.
    pub(crate) fn recheck_server(&mut self, pool: PoolId, io: &mut Io) {
        self.make_side_room(io);
        let home = io.topology.home();
        self.open_for(pool, Role::Spare(pool), LinkKind::Side, home, io);
    }

    /// Makes a lease of one of a pool's lanes or spares, if that is idle. Returns whether it has.
    pub(crate) fn lease_idle_link(
        &mut self,
        id: LinkId,
        client: ClientId,
        pool: PoolId,
        io: &mut Io,
    ) -> bool {
        let is_free = self.get(id).is_some_and(|link| {
            matches!(link.role(), Role::Lane(of, _) | Role::Spare(of) if of == pool)
                && link.is_idle()
                && !link.has_tracked()
                && !link.is_stale(io)
        });
        if is_free {
            self.set_role(id, lease(pool, client, false), io);
        }
        is_free
    }

    /// Whether `--named-links` allows one more [kept](Role::Lease) lease.
    pub(crate) fn may_keep(&self, io: &Io) -> bool {
        self.table.kept() < io.settings.named_links
    }

    /// Keeps a lease after its use has ended, if that is allowed.
    pub(crate) fn keep(&mut self, id: LinkId, io: &mut Io) {
        if let Role::Lease { pool, client, .. } = self[id].role()
            && self.may_keep(io)
            && self[id].kind() != LinkKind::Bulk
        {
            self.set_role(id, lease(pool, client, true), io);
        }
    }

    /// Gives a lease to its client for good.
    pub(crate) fn pin(&mut self, id: LinkId, client: ClientId, io: &mut Io) {
        self.set_role(id, Role::Relay(client), io);
    }

    /// Has a client's own feed follow it from one identity to another, with its subscriptions.
    pub(crate) fn switch_feed(&mut self, id: LinkId, from: &Identity, to: &Identity, io: &mut Io) {
        if let Role::Feed(_, owner) = self[id].role() {
            let pool = self.pools.join(to.clone(), io);
            self.set_role(id, Role::Feed(pool, owner), io);
            self.pools.leave(pool, false);
            self[id].switch(from, to, io);
        }
    }

    /// Takes back a lease or a feed, which must have no state and owe its client nothing. It becomes a spare if it can.
    pub(crate) fn release(&mut self, id: LinkId, io: &mut Io) {
        let link = &self[id];
        let is_fit = !link.is_stale(io) && link.feed().is_none_or(|it| it.is_silent());
        match link.role().pool().filter(|_| is_fit) {
            None => drop(self.recycle(id, io)),
            Some(pool) => {
                self.set_role(id, Role::Spare(pool), io);
                self[id].note_activity(io.now);
                // The spare must lose its client's name, since job-queue libraries count their workers by
                // the names in `CLIENT LIST`.
                self[id].relabel(Label::Name, b"", io);
            }
        }
    }
}
